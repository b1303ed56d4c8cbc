"""Stages a catalog and its exclusions, for `recommend` and for evaluation against a catalog."""

import dataclasses
import logging
from collections.abc import Sequence

import apache_beam as beam
import numpy as np
from apache_beam.pvalue import AsSingleton

from ffm_model.config.errors import FfmError
from ffm_model.config.manifest import ModelInfo
from ffm_model.decoding.decode import DecodeOptions
from pipelines.readers.read import ReadBlock, ReadFiles
from pipelines.readers.row_statistics import RowStatistics
from pipelines.readers.sources.base import InputFile
from pipelines.readers.sources.catalog import open_sources
from pipelines.runtime.elements import CollectToList
from pipelines.runtime.scratch import Scratch, save_block
from pipelines.scoring.exclusions import ExclusionKey, StagedPart, stage_exclusions
from pipelines.scoring.group_key import MISSING_KEY
from pipelines.scoring.identity import hash_columns
from pipelines.scoring.top import EXCLUSION_KEYS, ITEM_IDS, StagedCatalog

_log = logging.getLogger(__name__)


def check_has_items(info: ModelInfo) -> None:
    """Raises unless the model has candidate fields."""
    if not info.data_schema.candidate_columns:
        raise FfmError(
            "The model has no items. Mark their fields `candidate: true`, and train again."
        )


@dataclasses.dataclass(frozen=True)
class CatalogStager:
    """Decodes the items and the exclusions into scratch files.

    Attributes:
        catalog_key: Those of the `catalog_columns` that identify an item.
        exclusion_key: None if there are no exclusions.
        kept_columns: The catalog's columns whose text the staged items keep.
    """

    scratch: Scratch
    info: ModelInfo
    catalog_columns: list[str]
    catalog_key: list[str]
    exclusion_key: ExclusionKey | None
    kept_columns: Sequence[str] = ()

    def build(
        self,
        pipeline: beam.Pipeline,
        catalog_files: list[InputFile],
        exclusion_files: list[InputFile],
    ) -> AsSingleton:
        """Returns the StagedCatalog, as a side input."""
        scratch = self.scratch
        schema = self.info.data_schema
        model_columns = frozenset(schema.input_names)
        item_columns = [*self.catalog_columns, *self.kept_columns, *self.catalog_key]
        exclusions: list[StagedPart] | AsSingleton = []
        key = self.exclusion_key
        if key:
            item_columns += key.items
            options = DecodeOptions(
                schema, keep=(*key.contexts, *key.items), excluded_columns=model_columns
            )
            exclusions = AsSingleton(
                pipeline
                | "ReadExclusions" >> self._read_files(exclusion_files, options)
                | "StageExclusions" >> scratch.map(stage_exclusions, scratch, key)
                | "CollectExclusions" >> CollectToList()
            )
        options = DecodeOptions(
            schema,
            keep_if_present=tuple(dict.fromkeys(item_columns)),
            excluded_columns=model_columns - schema.candidate_columns,
            default_decimal=self.info.decimal,
        )
        return AsSingleton(
            pipeline
            | "ReadItems" >> self._read_files(catalog_files, options)
            | "StageItems" >> scratch.map(self._stage_items)
            | "CollectItems" >> CollectToList()
            | "CheckItems" >> scratch.map(self._make_catalog, exclusions)
        )

    def _read_files(self, matched_files: list[InputFile], options: DecodeOptions) -> ReadFiles:
        settings = self.info.data_schema.input
        sources = open_sources(matched_files, settings, options.selection, self.info.decimal)
        return ReadFiles(self.scratch, sources, options)

    def _stage_items(self, read: ReadBlock) -> StagedPart:
        block = read.decoded.block
        item_ids = hash_columns(block, self.catalog_key)
        is_missing = item_ids == MISSING_KEY
        if is_missing.any():  # Rows without an id are the same item only if they are equal.
            item_ids = np.where(is_missing, hash_columns(block, self.catalog_columns), item_ids)
        extras = {ITEM_IDS: item_ids}
        if self.exclusion_key:
            extras[EXCLUSION_KEYS] = hash_columns(block, self.exclusion_key.items)
        kept = {name: block.kept[name] for name in self.kept_columns}
        staged = dataclasses.replace(block, extras=extras, kept=kept)
        path = save_block(self.scratch.get_path(f"items-{read.position}"), staged)
        return StagedPart(read.position, path, read.path, read.compute_statistics())

    def _make_catalog(self, items: list[StagedPart], exclusions: list[StagedPart]) -> StagedCatalog:
        statistics = RowStatistics.merge(part.statistics for part in items)
        statistics.check_usable("catalog", self.info.data_schema.max_rejected_share)
        if statistics.reasons:
            _log.warning(
                "%d items are left out.%s",
                statistics.reasons.total(),
                statistics.describe_rejected_rows(),
            )
        exclusion_statistics = RowStatistics.merge(part.statistics for part in exclusions)
        if exclusion_statistics.reasons:
            raise FfmError(
                f"Some exclusions cannot be read.{exclusion_statistics.describe_rejected_rows()}"
            )
        items = sorted(items, key=lambda part: part.position)
        return StagedCatalog(
            item_paths=[part.path for part in items if part.statistics.get_row_counts().used],
            exclusions=exclusions,
            context_key=self.exclusion_key.contexts if self.exclusion_key else [],
        )
