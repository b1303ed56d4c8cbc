"""The Analyze stage: computes features from the rows that the model will train on."""

import dataclasses
import logging

import apache_beam as beam
import numpy as np
from apache_beam.pvalue import AsSingleton
from apache_beam.typehints.decorators import no_annotations

from ffm_model.config.errors import FfmError
from ffm_model.config.manifest import FEATURES_FILE, TRAIN, TRANSFORM_DIR
from ffm_model.config.schema import Schema
from ffm_model.decoding.block import Block
from ffm_model.progress import progress
from ffm_model.storage import files
from pipelines.preprocessing.config import RecordsConfig
from pipelines.preprocessing.features.analyze import Analyze
from pipelines.preprocessing.features.measure import IS_HELD_OUT
from pipelines.preprocessing.parts import Holdout, Part, PartLoader
from pipelines.preprocessing.stage import StagedDataset
from pipelines.readers.row_statistics import RowStatistics

_MIN_EFFECTIVE_SAMPLE_SIZE = 30
# Records hold weights as float32.
_MIN_MEAN_WEIGHT = 1e-30

_log = logging.getLogger(__name__)


class AnalyzeParts(beam.PTransform):
    """Takes one StagedDataset and one Holdout, writes the features, and yields the field sizes."""

    def __init__(self, config: RecordsConfig) -> None:
        super().__init__()
        self._config = config

    @no_annotations  # Beam takes hints only from a single PCollection, and warns of others.
    def expand(self, inputs: tuple[beam.PCollection, beam.PCollection]) -> beam.PCollection:
        staging, holdout = inputs
        config = self._config
        select = config.scratch.map(_start_analysis, AsSingleton(holdout), config)
        path = files.join(config.directory, FEATURES_FILE)
        analyze = Analyze(config.scratch, config.schema, path, config.frozen_path)
        return staging | "SelectParts" >> select | analyze


@dataclasses.dataclass(frozen=True)
class _TrainingDataset:
    """A BlockDataset of the rows in `splits`, of which the first is TRAIN."""

    parts: list[Part]
    holdout: Holdout
    loader: PartLoader
    splits: tuple[str, ...]

    @property
    def training_row_count(self) -> int:
        return sum(part.rows for part in self.parts if part.split == TRAIN)

    def load_block(self, part: Part) -> Block:
        block, row_counts = self.loader.load(part, self.holdout, *self.splits)
        block.extras[IS_HELD_OUT] = np.arange(len(block)) >= row_counts[0]
        return block


def _start_analysis(
    staging: StagedDataset, holdout: Holdout, config: RecordsConfig
) -> _TrainingDataset:
    _check_weights(staging.statistics, config.schema)
    files.make_directory(files.join(config.directory, TRANSFORM_DIR))
    _log.info("Choosing vocabularies and bins.")
    progress.start("Counting")
    parts = [part for part in staging.parts if part.split in config.vocabulary_splits]
    return _TrainingDataset(parts, holdout, config.make_loader(), config.vocabulary_splits)


def _check_weights(statistics: RowStatistics, schema: Schema) -> None:
    row_count, _, weight_sum, squared_weight_sum = statistics.totals
    if not schema.weight or not row_count:
        return
    mean_weight = weight_sum / row_count
    if mean_weight < _MIN_MEAN_WEIGHT:
        raise FfmError(
            f"The weights in {schema.weight!r} average {mean_weight:.2g}, which is too small to "
            "store. Scale them up."
        )
    effective_size = weight_sum**2 / squared_weight_sum  # Kish's effective sample size.
    if effective_size < min(_MIN_EFFECTIVE_SAMPLE_SIZE, row_count / 100):
        raise FfmError(
            f"The weights in {schema.weight!r} are so uneven that {row_count:,.0f} rows have an "
            f"effective sample size of {effective_size:.2g}. Cap the largest weights."
        )
