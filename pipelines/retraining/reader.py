"""Reads a run's files into scratch blocks, and keeps track of the day that each came from."""

import dataclasses
import datetime
from collections.abc import Sequence
from typing import NamedTuple

import apache_beam as beam
from apache_beam.pvalue import AsSingleton

from ffm_model.config.errors import BadDay, FfmError, MachineError, MissingColumnError
from ffm_model.config.version import Partition
from ffm_model.decoding.decode import DecodeOptions
from ffm_model.models.delays.correction import LabelCorrection
from ffm_model.storage import files
from pipelines.preprocessing.delays import describe_missing_event_times, log_distribution
from pipelines.preprocessing.parts import Part, join_small_parts
from pipelines.preprocessing.preprocess import make_training_decode_options
from pipelines.preprocessing.stage import (
    REJECTED,
    StagedBlock,
    StagedDataset,
    StagedTables,
    StageFn,
    assign_ordinals,
    reject_total_rows,
)
from pipelines.readers.read import ReadFiles
from pipelines.readers.row_statistics import RowStatistics
from pipelines.readers.sources.base import Source
from pipelines.readers.sources.catalog import open_files, resolve_decimal_mark
from pipelines.retraining.columns import list_extra_columns
from pipelines.retraining.delays import EstimateCorrection, choose_divided_parts
from pipelines.retraining.plan import Plan
from pipelines.retraining.waivers import DATA_ADVICE
from pipelines.runtime.elements import CollectToList
from pipelines.runtime.jobs import JobLauncher


class StagedFile(NamedTuple):
    """An input file that has been read. It `is_new` if the champion was not trained on it."""

    date: datetime.date
    is_new: bool
    source: Source
    parts: list[Part]
    statistics: RowStatistics


@dataclasses.dataclass(frozen=True)
class StagedWindow:
    """The files that a run has read, their `decimal` mark, and any label `correction`.

    With joins or aggregates, it has their latest `tables`, and the fingerprint of their inputs.
    """

    plan: Plan
    staged_files: Sequence[StagedFile]
    decimal: str | None
    correction: LabelCorrection | None = None
    tables: StagedTables | None = None
    tables_fingerprint: str = ""

    def select(self, date: datetime.date | None = None, only_new: bool = False) -> StagedDataset:
        """Returns the rows of one day or of all days."""
        selected = [
            file
            for file in self.staged_files
            if date in (None, file.date) and (file.is_new or not only_new)
        ]
        return _join_files(selected)

    def select_untrained(self) -> StagedDataset:
        """Returns what is new to the champion: new rows, and the increments of rewritten rows."""
        return _join_files([self._to_increment(file) for file in self.staged_files if file.is_new])

    def select_divided(self) -> StagedDataset:
        """Returns the rows to hold out from, as increments if the gate includes the champion."""
        divided_files = []
        for file in self.staged_files:
            if self.plan.is_new_day:
                file = self._to_increment(file)
            if parts := [part for part in file.parts if part.is_divided]:
                divided_files.append(file._replace(parts=parts))
        return _join_files(divided_files)

    def _to_increment(self, file: StagedFile) -> StagedFile:
        partition = self.plan.rewritten_partitions.get(file.date)
        if not partition or not self.correction:
            return file
        increment = dataclasses.replace(self.correction, previous_observation=partition.observation)
        parts = [part._replace(label_correction=increment) for part in file.parts]
        return file._replace(parts=parts)

    def describe_partition(self, date: datetime.date, waived: Sequence[str] = ()) -> Partition:
        """Returns a day's files and size, including the files that only an earlier run read.

        `waived` has the checks that this run has waived.
        """
        plan = self.plan
        statistics = self.select(date).statistics
        row_count = statistics.get_row_counts().used
        size = statistics.totals.impressions
        trained = plan.champion.record.days.get(date) if plan.champion else None
        is_rewritten = date in plan.rewritten_partitions
        if trained and not plan.reads_window and not is_rewritten:
            row_count += trained.rows
            size += trained.size
        partition = Partition(
            files=plan.window.get_stamps(date),
            rows=row_count,
            impressions=size if plan.schema.label.impressions else None,
        )
        if self.correction:
            partition.observation = self.correction.observation
            if trained and trained.observation and not is_rewritten:
                partition.observation = trained.observation
            previously_waived = trained.waived if trained else None
            partition.waived = sorted({*waived, *(previously_waived or ())})
        return partition

    def lacks_field(self, date: datetime.date, field: str) -> bool:
        """Returns whether a file of the day lacks an optional column of a field."""
        schema = self.plan.schema
        columns = schema.optional_columns.intersection(schema.get_raw_columns(field))
        sources = [file.source for file in self.staged_files if file.date == date]
        return any(source.lacks_column(column) for source in sources for column in columns)


def _join_files(staged_files: Sequence[StagedFile]) -> StagedDataset:
    parts = join_small_parts(part for file in staged_files for part in file.parts)
    return StagedDataset(parts, RowStatistics.merge(file.statistics for file in staged_files))


def read_window(jobs: JobLauncher, plan: Plan, rejected_directory: str) -> StagedWindow:
    """Stages the plan's files in one job.

    Raises:
        BadDay: A file cannot be read, or a day has too many rejected rows.
    """
    try:
        window = _stage_files(jobs, plan, rejected_directory)
        for date in plan.files_to_read:
            window.select(date).statistics.check_usable(str(date), plan.schema.max_rejected_share)
        if plan.tables:
            window = _fill_tables(jobs, window)
        if plan.schema.label.event_time:
            window = _correct_labels(window)
    except MachineError:
        raise
    except MissingColumnError as error:  # Excluding the day is no fix: the next would lack it too.
        raise BadDay(str(error)) from None
    except FfmError as error:
        raise BadDay(f"{error}\n{DATA_ADVICE}") from None
    return window


def _fill_tables(jobs: JobLauncher, window: StagedWindow) -> StagedWindow:
    """Gives every row its point-in-time joined columns and aggregates."""
    from pipelines.retraining.tables import fill_window  # Imports Polars.

    parts_by_date: dict[datetime.date, list[Part]] = {}
    for file in window.staged_files:
        parts_by_date.setdefault(file.date, []).extend(file.parts)
    options = _make_decode_options(window.plan)
    filled = fill_window(jobs, window.plan, parts_by_date, options, window.decimal)
    staged_files = [
        file._replace(parts=[filled.parts[part.first_ordinal] for part in file.parts])
        for file in window.staged_files
    ]
    return dataclasses.replace(
        window,
        staged_files=staged_files,
        tables=filled.tables,
        tables_fingerprint=filled.fingerprint,
    )


def _make_decode_options(plan: Plan) -> DecodeOptions:
    """Also keeps the text of the columns that only the champion has."""
    options = make_training_decode_options(plan.schema, timed=True)
    if not plan.champion:
        return options
    extra_columns = list_extra_columns(plan.schema, plan.champion.info.data_schema)
    return dataclasses.replace(options, keep_if_present=tuple(extra_columns))


def _correct_labels(window: StagedWindow) -> StagedWindow:
    """Corrects every part, and holds out from all the days that have new conversions."""
    correction = window.correction
    if not correction:
        raise FfmError(describe_missing_event_times(window.plan.schema.label))
    log_distribution(correction.distribution)
    newest_date = window.plan.window.newest_date
    new_files = [file for file in window.staged_files if file.is_new or file.date == newest_date]
    divided_ordinals = choose_divided_parts(
        [part for file in new_files for part in file.parts],
        window.select(newest_date).statistics.get_row_counts().used,
    )
    staged_files = []
    for file in window.staged_files:
        parts = [
            part._replace(
                label_correction=correction, is_divided=part.first_ordinal in divided_ordinals
            )
            for part in file.parts
        ]
        staged_files.append(file._replace(parts=parts))
    return dataclasses.replace(window, staged_files=staged_files)


def _stage_files(jobs: JobLauncher, plan: Plan, rejected_directory: str) -> StagedWindow:
    schema = plan.schema
    request = _make_decode_options(plan)
    champion_decimal = plan.champion.info.decimal if plan.champion else None
    dated_sources = [
        (date, source)
        for date, day_files in plan.files_to_read.items()
        for source in open_files(day_files, schema.input, request.selection)
    ]
    sources = [source for _, source in dated_sources]
    decimal = resolve_decimal_mark(sources, champion_decimal)
    stage_fn = StageFn(jobs.scratch, request, files.make_directory(rejected_directory))

    def build_pipeline(pipeline: beam.Pipeline) -> beam.PCollection:
        blocks = pipeline | ReadFiles(jobs.scratch, sources, request)
        outputs = blocks | beam.ParDo(stage_fn).with_outputs(REJECTED, main="staged")
        correction = None
        if schema.label.event_time:
            correction = AsSingleton(outputs.staged | EstimateCorrection(jobs.scratch, plan))
        add_correction = beam.Map(lambda staged, estimate: (staged, estimate), correction)
        return outputs.staged | CollectToList() | "AddCorrection" >> add_correction

    blocks_by_source: list[list[StagedBlock]] = [[] for _ in sources]
    all_blocks, correction = jobs.run(
        "reading", build_pipeline, tuple[list[StagedBlock], LabelCorrection | None]
    )
    all_blocks, _ = reject_total_rows(all_blocks, rejected_directory)
    for block in all_blocks:
        blocks_by_source[block.position.file].append(block)

    new_paths = {file.path for day_files in plan.new_files.values() for file in day_files}
    staged_files = []
    ordinal = 0
    for (date, source), blocks in zip(dated_sources, blocks_by_source, strict=True):
        parts = assign_ordinals(blocks, ordinal, is_divided=date == plan.window.newest_date)
        statistics = RowStatistics.merge(block.statistics for block in blocks)
        staged_files.append(
            StagedFile(date, source.file.path in new_paths, source, parts, statistics)
        )
        ordinal += statistics.read
    return StagedWindow(plan, staged_files, decimal, correction)
