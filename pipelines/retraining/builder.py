"""Writes the candidates' records, trains them, and scores the gate rows."""

import dataclasses
import functools
from collections.abc import Sequence

import apache_beam as beam
import numpy as np

from ffm_model.config import manifest as layout
from ffm_model.config.errors import BadDay, FfmError, MachineError
from ffm_model.config.manifest import GATE, TRAIN, VALID
from ffm_model.config.settings import AUTO_TUNED_SETTINGS
from ffm_model.export.save import store_weights
from ffm_model.export.scoring import make_scorer
from ffm_model.inference.predictor import Predictor
from ffm_model.models.tasks.base import create_task
from ffm_model.storage import files
from ffm_model.storage.records import read_features, read_manifest
from ffm_model.training.train import (
    TrainingResult,
    train_and_validate,
    train_on_holdout,
    write_results,
)
from pipelines.preprocessing.analysis import AnalyzeParts
from pipelines.preprocessing.config import RecordsConfig
from pipelines.preprocessing.encode import Encode
from pipelines.preprocessing.parts import Holdout
from pipelines.preprocessing.records import WriteRecords, log_counts, reuse_records
from pipelines.preprocessing.stage import StagedDataset
from pipelines.retraining.candidates import CandidateSpec
from pipelines.retraining.columns import convert_block
from pipelines.retraining.ranking import CatalogRanker
from pipelines.retraining.reader import StagedWindow
from pipelines.retraining.sampling import Samples
from pipelines.retraining.scores import Sample, ScoredSample, encode_logged_values, score_rows
from pipelines.retraining.waivers import DATA_ADVICE
from pipelines.runtime.jobs import JobLauncher


def get_directory_name(candidate_name: str) -> str:
    """The underscore makes the training report take the store's name instead of this one."""
    return f"_{candidate_name}"


@dataclasses.dataclass
class Candidate:
    """A model that has been trained on the records in `directory`.

    Attributes:
        result: The trainer's weights and state.
        scores: Its scores on the gate rows, from before it was trained on them.
        mean_label: The mean label of its training rows.
    """

    spec: CandidateSpec
    directory: str
    result: TrainingResult
    scores: ScoredSample
    mean_label: float

    @property
    def model_directory(self) -> str:
        """Its SavedModel, once `export` has written it."""
        return files.join(self.directory, layout.MODEL_DIR)

    def export(self) -> None:
        """Writes its SavedModel, metrics and report. The gate needs none of them."""
        write_results(self.directory, self.result)

    def train_on_holdout(self) -> None:
        """Trains on the validation and gate rows too."""
        self.result = train_on_holdout(self.directory, self.result, (VALID, GATE))


class CandidateBuilder:
    """Builds each candidate in a directory of its own, inside `work_directory`."""

    def __init__(
        self,
        jobs: JobLauncher,
        window: StagedWindow,
        samples: Samples,
        work_directory: str,
    ) -> None:
        gate = samples.gate
        assert gate
        self._jobs = jobs
        self._schema = window.plan.schema
        self._fingerprint = window.plan.records_fingerprint + window.tables_fingerprint
        self._decimal = window.decimal
        self._holdout = samples.holdout
        self._gate = gate
        self._gate_sample = Sample.from_block(gate, self._schema.negative_rate)
        self._work_directory = work_directory
        self._ranker = None
        if self._schema.ranks_catalog:
            self._ranker = CatalogRanker(self._schema, gate, list(samples.days.values()))

    def write_records(self, specs: Sequence[CandidateSpec]) -> None:
        """Writes, in one job, the records that an interrupted run has not already written."""
        scratch = self._jobs.scratch
        pending = [
            spec
            for spec in specs
            if not reuse_records(self._get_directory(spec), self._fingerprint)
        ]
        if not pending:
            return

        def build_pipeline(pipeline: beam.Pipeline) -> beam.PCollection:
            holdout = pipeline | "Holdout" >> scratch.create_value(self._holdout, Holdout)
            manifests = []
            for spec in pending:
                staging = pipeline | f"Parts {spec.name}" >> scratch.create_value(
                    spec.staging, StagedDataset
                )
                config = self._make_records_config(spec)
                sizes = (staging, holdout) | f"Analyze {spec.name}" >> AnalyzeParts(config)
                encoded = (staging, holdout, sizes) | f"Transform {spec.name}" >> Encode(config)
                manifest = (staging, sizes, encoded) | f"Write {spec.name}" >> WriteRecords(config)
                manifests.append(manifest)
            return manifests | beam.Flatten() | beam.combiners.Count.Globally()

        try:
            self._jobs.run("preprocessing", build_pipeline, int)
        except MachineError:
            raise
        except FfmError as error:
            raise BadDay(f"{error}\n{DATA_ADVICE}") from None

    def train(self, spec: CandidateSpec) -> Candidate:
        """Trains a candidate without the held-out rows, and scores the gate rows."""
        directory = self._get_directory(spec)
        manifest = read_manifest(directory)
        log_counts(manifest, "the store, under _runs or _refused")
        settings = spec.settings
        load_state = None
        task = None
        if parent := spec.parent:
            tuned_values = parent.info.settings.model_dump(include=set(AUTO_TUNED_SETTINGS))
            settings = settings.model_copy(update=tuned_values)
            load_state = functools.partial(parent.load_state, read_features(directory, manifest))
            task = create_task(spec.schema, parent.info.label_scale)
        result = train_and_validate(directory, directory, settings, load_state, task)
        if self.has_gate_records(spec) and not self._ranker:
            scores = self._score_gate_records(result)
        else:
            write_results(directory, result)
            scores = self.measure_gate(Predictor(files.join(directory, layout.MODEL_DIR)))
        sampled_mean = manifest.splits[TRAIN].positive_rate
        mean_label = sampled_mean
        if spec.schema.negative_sampling:
            mean_label /= sampled_mean + (1 - sampled_mean) / spec.schema.negative_rate
        return Candidate(spec, directory, result, scores, mean_label)

    def measure_gate(self, predictor: Predictor) -> ScoredSample:
        """Returns what the gate compares: the rows' scores, or the ranks of their items."""
        return self._ranker.rank_items(predictor) if self._ranker else self.score_gate(predictor)

    def score_gate(self, predictor: Predictor) -> ScoredSample:
        """Scores the gate rows with any exported model."""
        block = convert_block(self._gate, self._schema, predictor.schema)
        return score_rows(predictor, encode_logged_values(predictor, block), self._gate_sample)

    def has_gate_records(self, spec: CandidateSpec) -> bool:
        """Whether a candidate's records hold the gate rows, and not another sample of negatives."""
        return spec.schema.rate_to_sample == self._schema.rate_to_sample

    def _score_gate_records(self, result: TrainingResult) -> ScoredSample:
        """Scores the gate rows as an export of `result` would."""
        data = result.validation.data
        family = result.validation.family
        rows = data.open_records([GATE]).read_all()
        stored = store_weights(family, data.manifest.data_schema, result.weights)
        logits = make_scorer(family, stored, rows)(rows)
        return ScoredSample(data.task, self._gate_sample, logits.astype(np.float64))

    def _get_directory(self, spec: CandidateSpec) -> str:
        return files.join(self._work_directory, get_directory_name(spec.name))

    def _make_records_config(self, spec: CandidateSpec) -> RecordsConfig:
        return RecordsConfig(
            self._jobs.scratch,
            spec.schema,
            self._get_directory(spec),
            self._fingerprint,
            self._decimal,
            frozen_path=spec.parent.features_path if spec.parent else None,
            convert=functools.partial(convert_block, source=self._schema, target=spec.schema),
            include_raw_graph=False,
            vocabulary_splits=(TRAIN, VALID, GATE),
        )
