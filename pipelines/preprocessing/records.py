"""The Write stage: writes the record shards, validates the splits and writes the manifest."""

import json
import logging
import operator
from collections.abc import Iterable, Mapping

import apache_beam as beam
from apache_beam.pvalue import AsSingleton
from apache_beam.typehints.decorators import no_annotations

from ffm_model.config import manifest as layout
from ffm_model.config.errors import FfmError
from ffm_model.config.manifest import TRAIN, VALID, Manifest, Shard, Split
from ffm_model.config.schema import Schema
from ffm_model.config.tables import TableStatistics
from ffm_model.models.tasks.base import create_task
from ffm_model.storage import files, runs
from ffm_model.storage.records import read_manifest
from ffm_model.storage.tables import copy_tables
from pipelines.preprocessing.config import RecordsConfig
from pipelines.preprocessing.delays import get_distribution
from pipelines.preprocessing.encode import WriteShardsFn
from pipelines.preprocessing.stage import StagedDataset

_OUTPUT_DIRECTORIES = (layout.RECORDS_DIR, layout.TRANSFORM_DIR, layout.REJECTED_DIR)

_log = logging.getLogger(__name__)


def reuse_records(directory: str, fingerprint: str) -> Manifest | None:
    """Returns the records that an interrupted run left, or else removes `directory`."""
    if files.exists(files.join(directory, layout.MANIFEST_FILE)):
        manifest = read_manifest(directory)
        if manifest.fingerprint == fingerprint:
            _log.info("Reusing the records of an interrupted run.")
            runs.clear_staging_directory(directory, keep=_OUTPUT_DIRECTORIES)
            _write_counts(manifest, directory)
            return manifest
    files.remove(directory)
    return None


class WriteRecords(beam.PTransform):
    """Writes the records and then the manifest, which marks them complete.

    The inputs are one StagedDataset and the outputs of `AnalyzeParts` and `Encode`. The output is
    the manifest.
    """

    def __init__(self, config: RecordsConfig) -> None:
        super().__init__()
        self._config = config

    @no_annotations  # Beam takes hints only from a single PCollection, and warns of others.
    def expand(self, inputs: tuple[beam.PCollection, ...]) -> beam.PCollection:
        staging, field_sizes, encoded = inputs
        config = self._config
        records_dir = files.join(config.directory, layout.RECORDS_DIR)
        write_shards = WriteShardsFn(config.scratch, config.schema, records_dir)
        shards = encoded | "WriteShards" >> beam.ParDo(write_shards)
        return staging | "WriteManifest" >> config.scratch.map(
            _write_manifest, AsSingleton(field_sizes), beam.pvalue.AsIter(shards), config
        )


def log_counts(manifest: Manifest, rejected_dir: str) -> None:
    """Logs the row counts, and the five most frequent reasons for rejection."""
    sizes = [f"{manifest.splits[split].rows:,}" for split in (TRAIN, VALID)]
    _log.info("%s; %s for training and %s for validation.", manifest.rows, *sizes)
    reasons = list(manifest.rows.rejected_by_reason.items())[:5]
    if reasons:
        lines = "".join(f"\n  {count:,}: {reason}" for reason, count in reasons)
        _log.warning("Rejected rows are in %s.%s", rejected_dir, lines)


def _write_manifest(
    staging: StagedDataset,
    field_sizes: list[int],
    written_groups: Iterable[tuple[dict[str, Shard], int]],
    config: RecordsConfig,
) -> Manifest:
    schema = config.schema
    splits, written_count = _collect_splits(written_groups)
    is_holdout = not any(part.split == VALID for part in staging.parts)
    _check_splits(splits, schema, is_holdout)
    sampled_out = staging.statistics.get_row_counts().used - written_count
    if sampled_out and schema.rate_to_sample == 1:
        raise RuntimeError(f"{sampled_out} rows were lost between reading and writing")
    impressions, _, weight_sum, _ = staging.statistics.totals
    has_row_sizes = schema.label.impressions or schema.label.event_time
    manifest = Manifest(
        data_schema=schema,
        field_sizes=field_sizes,
        rows=staging.statistics.get_row_counts(sampled_out),
        splits=splits,
        vocabulary_splits=list(config.vocabulary_splits),
        fingerprint=config.fingerprint,
        decimal=config.decimal,
        delays=get_distribution(staging),
        tables=_write_tables(staging, config),
        impression_weight=weight_sum / impressions if has_row_sizes else None,
    )
    _write_counts(manifest, config.directory)
    files.write(files.join(config.directory, layout.MANIFEST_FILE), manifest.to_json())
    return manifest


def _write_tables(
    staging: StagedDataset, config: RecordsConfig
) -> dict[str, TableStatistics] | None:
    """Copies the schema's tables into the run, and returns their statistics by name."""
    tables = config.schema.tables
    if not tables:
        return None
    assert staging.tables
    copy_tables(tables, staging.tables.directory, files.join(config.directory, layout.TABLES_DIR))
    return {table.name: staging.tables.statistics[table.directory_name] for table in tables}


def _collect_splits(
    written_groups: Iterable[tuple[dict[str, Shard], int]],
) -> tuple[dict[str, Split], int]:
    """Returns each split's shards in name order, and the number of input rows in all of them."""
    shards_by_split: dict[str, list[Shard]] = {TRAIN: [], VALID: []}
    written_count = 0
    for group_shards, row_count in written_groups:
        written_count += row_count
        for split, shard in group_shards.items():
            shards_by_split.setdefault(split, []).append(shard)
    splits = {
        split: Split(shards=sorted(shards, key=operator.attrgetter("name")))
        for split, shards in shards_by_split.items()
    }
    return splits, written_count


def _check_splits(splits: Mapping[str, Split], schema: Schema, is_holdout: bool) -> None:
    _check_split(splits[TRAIN], "training", schema)
    try:
        _check_split(splits[VALID], "validation", schema)
    except FfmError as error:
        if not is_holdout:
            raise
        raise FfmError(
            f"The input has too few rows, or too few of one class, for a `holdout` of "
            f"{schema.holdout:g}. Give more rows, or separate validation rows with --valid. {error}"
        ) from None


def _check_split(split: Split, split_description: str, schema: Schema) -> None:
    if not split.weight:
        raise FfmError(
            f"The {split_description} set is empty, or its rows all have weight 0. Give more rows."
        )
    create_task(schema).check_split(split, split_description, schema.label)


def _write_counts(manifest: Manifest, directory: str) -> None:
    metrics = {"rows": manifest.rows.model_dump(), "epochs": []}
    files.write(files.join(directory, layout.METRICS_FILE), json.dumps(metrics, indent=2).encode())
