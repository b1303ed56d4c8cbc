"""`Preprocess`: the Beam transform that turns raw rows into a run's records."""

import dataclasses
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.typehints.decorators import no_annotations

from ffm_model.config.base import PathLike
from ffm_model.config.errors import FfmError
from ffm_model.config.manifest import REJECTED_DIR, TRAIN, VALID, Manifest
from ffm_model.config.schema import Schema
from ffm_model.decoding.decode import DecodeOptions
from ffm_model.models.tasks.base import create_task
from ffm_model.storage import files, runs
from pipelines.preprocessing.analysis import AnalyzeParts
from pipelines.preprocessing.config import RecordsConfig
from pipelines.preprocessing.delays import CorrectDelays
from pipelines.preprocessing.encode import Encode
from pipelines.preprocessing.features.tracing import SchemaLike, load_schema
from pipelines.preprocessing.holdout import PlanHoldout
from pipelines.preprocessing.parts import Holdout
from pipelines.preprocessing.records import WriteRecords
from pipelines.preprocessing.stage import (
    REJECTED,
    StagedBlock,
    StagedDataset,
    StageFn,
    assign_ordinals,
    reject_total_rows,
)
from pipelines.readers.row_statistics import RowStatistics
from pipelines.readers.rows import increment_row_counters
from pipelines.runtime.elements import CollectToList
from pipelines.runtime.scratch import Scratch

_SPLIT_DESCRIPTIONS = {TRAIN: "training", VALID: "validation"}


class Preprocessed(NamedTuple):
    """The outputs of `Preprocess`."""

    manifest: beam.PCollection
    rejected: beam.PCollection


@dataclasses.dataclass(frozen=True)
class Workspace:
    """The staging `directory` for a job's results, and its `scratch`. The launcher manages both.

    Attributes:
        fingerprint: Identifies the input, so that an interrupted command can reuse the records.
        failed_dir: Where the rejected rows will be if there are too many.
        decimal: The decimal mark that was detected in the input files.
    """

    directory: str
    scratch: Scratch
    failed_dir: str
    fingerprint: str = ""
    decimal: str | None = None


def make_training_decode_options(schema: Schema, timed: bool) -> DecodeOptions:
    """Returns the decoding options for training. With `timed`, any time column is read too."""
    timed = timed or any(table.aggregation for table in schema.tables)
    return DecodeOptions(schema, create_task(schema).read_labels, timed, for_training=True)


@beam.typehints.with_input_types(Any)
class Preprocess(beam.PTransform):
    """Finds vocabularies and bins, and writes the records and transform that `train` takes.

    The input is a bounded PCollection of dicts, Beam Rows or Arrow RecordBatches, from which a
    fraction is held out; or `{"train": rows, "valid": rows}`. Rows are decoded as a file's are. The
    counters `rows_read`, `rows_used` and `rows_rejected` are in the namespace `ffm`.

    Args:
        schema: A schema file, or its contents as a mapping.
        output: The run directory. Its earlier results are replaced only if the pipeline succeeds.
        refit: Whether the model will train on the `valid` rows too, as it does on a holdout.

    Returns:
        Two PCollections. `manifest` has one element, once the run is complete. `rejected` has a
        dict for each unusable row, with its `reason`, the offending `value` and its `text`.

    Example:
        >>> with beam.Pipeline() as pipeline:
        ...     pipeline | beam.io.ReadFromBigQuery(table="logs.clicks") | Preprocess(schema, "run")
        >>> train("run")
    """

    def __init__(
        self,
        schema: SchemaLike,
        output: PathLike,
        *,
        refit: bool = False,
        workspace: Workspace | None = None,
    ) -> None:
        super().__init__()
        self._schema = load_schema(schema)
        self._run_directory = files.normalize_model_path(output)
        self._refit = refit
        self._workspace = workspace

    @no_annotations  # Beam takes hints only from a single PCollection, and warns of others.
    def expand(self, rows: beam.PCollection | Mapping[str, beam.PCollection]) -> Preprocessed:
        inputs = _check_inputs(rows)
        has_valid = VALID in inputs
        task = f"preprocess-{uuid.uuid4().hex}"
        workspace = self._workspace or _make_workspace(self._run_directory, task)
        config = self._make_config(workspace, has_valid)

        staging, rejected = self._read(inputs, workspace, task)
        if self._schema.tables:
            from pipelines.preprocessing.tables.dataset import FillDataset  # Imports Polars.

            staging |= "Join" >> FillDataset(workspace.scratch, self._schema, workspace.decimal)
        holdout = self._split(staging, workspace.scratch, has_valid)
        field_sizes = (staging, holdout) | "Analyze" >> AnalyzeParts(config)
        encoded = (staging, holdout, field_sizes) | "Transform" >> Encode(config)
        manifest = (staging, field_sizes, encoded) | "Write" >> WriteRecords(config)

        if not self._workspace:
            manifest |= "Publish" >> workspace.scratch.map(_publish, self._run_directory, task)
        manifest.element_type = Manifest
        rejected.element_type = beam.typehints.Dict[str, beam.typehints.Any]
        return Preprocessed(manifest, rejected)

    def _make_config(self, workspace: Workspace, has_valid: bool) -> RecordsConfig:
        trains_on_valid = self._refit or not has_valid
        return RecordsConfig(
            workspace.scratch,
            self._schema,
            workspace.directory,
            workspace.fingerprint,
            workspace.decimal,
            vocabulary_splits=(TRAIN, VALID) if trains_on_valid else (TRAIN,),
        )

    def _read(
        self, inputs: dict[str, beam.PCollection], workspace: Workspace, task: str
    ) -> tuple[beam.PCollection, beam.PCollection]:
        """Decodes rows into scratch blocks. Returns one StagedDataset, and the rejected rows."""
        schema = self._schema
        scratch = workspace.scratch
        request = make_training_decode_options(schema, timed=VALID not in inputs)
        rejected_dir = files.join(workspace.directory, REJECTED_DIR)
        prerequisites = []
        if not self._workspace:
            create = beam.Map(_create_directories, self._run_directory, task, scratch)
            created = inputs[TRAIN].pipeline | beam.Impulse() | "CreateDirectories" >> create
            prerequisites.append(beam.pvalue.AsSingleton(created))
        blocks = []
        rejects = []
        for split, rows in inputs.items():
            if not rows.windowing.is_default():
                rows |= f"Unwindow {split}" >> beam.WindowInto(beam.window.GlobalWindows())
            stage = beam.ParDo(StageFn(scratch, request, rejected_dir, split), *prerequisites)
            outputs = rows | f"Stage {split}" >> stage.with_outputs(REJECTED, main="staged")
            blocks.append(outputs.staged | f"Name {split}" >> beam.WithKeys(split))
            rejects.append(outputs[REJECTED])
        check = scratch.map(_check_rows, list(inputs), schema, rejected_dir, workspace.failed_dir)
        checked = _flatten(blocks, "Staged") | CollectToList() | "CheckRows" >> check
        staging = checked | "SelectStaging" >> beam.Map(lambda result: result[0])
        rejects.append(checked | "SelectTotals" >> beam.FlatMap(lambda result: result[1]))
        if schema.label.event_time:
            staging |= CorrectDelays(scratch, schema)
        return staging, _flatten(rejects, "Rejects")

    def _split(
        self, staging: beam.PCollection, scratch: Scratch, has_valid: bool
    ) -> beam.PCollection:
        """Returns one Holdout, which takes no rows if the validation rows are a separate input."""
        if has_valid:
            return staging | "Split" >> beam.Map(lambda _: Holdout())
        return staging | "Split" >> PlanHoldout(
            scratch, self._schema, {VALID: self._schema.holdout}
        )


def _check_inputs(
    rows: beam.PCollection | Mapping[str, beam.PCollection],
) -> dict[str, beam.PCollection]:
    """Returns the PCollections by split."""
    inputs = dict(rows) if isinstance(rows, Mapping) else {TRAIN: rows}
    if not {TRAIN} <= set(inputs) <= set(_SPLIT_DESCRIPTIONS):
        raise FfmError(f"The inputs are {list(inputs)}. Give `train`, and perhaps `valid`.")
    if not all(collection.is_bounded for collection in inputs.values()):
        raise FfmError("A vocabulary needs all the rows, so the input must be bounded.")
    return inputs


def _make_workspace(run_directory: str, task: str) -> Workspace:
    directory = runs.get_staging_directory(run_directory, task)
    scratch = Scratch(files.join(directory, files.SCRATCH_PREFIX))
    return Workspace(directory, scratch, files.join(directory, REJECTED_DIR))


def _create_directories(_impulse: bytes, run_directory: str, task: str, scratch: Scratch) -> str:
    runs.create_staging_directory(run_directory, task)
    return files.make_directory(scratch.directory)


def _flatten(collections: list[beam.PCollection], name: str) -> beam.PCollection:
    return (
        collections[0] if len(collections) == 1 else collections | f"Join{name}" >> beam.Flatten()
    )


def _check_rows(
    staged: list[tuple[str, StagedBlock]],
    splits: list[str],
    schema: Schema,
    rejected_dir: str,
    failed_dir: str,
) -> tuple[StagedDataset, list[dict[str, Any]]]:
    """Returns the numbered rows and the rejected totals. Raises if too many rows are rejected."""
    files.make_directory(rejected_dir)  # Even if empty, it replaces that of an earlier run.
    staging = StagedDataset([], RowStatistics())
    total_rows = []
    for split in sorted(splits):
        blocks, rejects = reject_total_rows(
            (block for name, block in staged if name == split), rejected_dir
        )
        total_rows += rejects
        statistics = RowStatistics.merge(block.statistics for block in blocks)
        statistics.check_usable(
            _SPLIT_DESCRIPTIONS[split], schema.max_rejected_share, f" They are in {failed_dir}."
        )
        parts = assign_ordinals(
            blocks, staging.statistics.get_row_counts().used, split=split, is_divided=True
        )
        staging = StagedDataset(
            staging.parts + parts, RowStatistics.merge([staging.statistics, statistics])
        )
    if total_rows:
        increment_row_counters(0, len(total_rows))
    return staging, total_rows


def _publish(manifest: Manifest, run_directory: str, task: str) -> Manifest:
    with runs.stage_results(run_directory, task):
        return manifest
