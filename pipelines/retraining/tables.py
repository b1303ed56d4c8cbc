"""Joins and aggregates in retraining: each day's snapshots, and the history before the window.

A run keeps no state for them. It rereads the key columns of those days, so a warm start, a cold
start and a rerun all give a row the same values.
"""

import collections
import dataclasses
import datetime
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import apache_beam as beam

from ffm_model.config.base import fingerprint
from ffm_model.config.errors import FfmError, MissingColumnError
from ffm_model.config.retraining import format_date_pattern, has_date_placeholder
from ffm_model.config.schema import Schema
from ffm_model.config.tables import Table
from ffm_model.decoding.decode import DecodeOptions
from pipelines.preprocessing.parts import Part
from pipelines.preprocessing.stage import StagedBlock, StagedTables, assign_ordinals
from pipelines.preprocessing.tables.fill import FilledGroups, FillTables
from pipelines.preprocessing.tables.job import PartGroup, TableJob
from pipelines.preprocessing.tables.paths import match_join_files
from pipelines.preprocessing.tables.side_tables import UNDATED, SideTable
from pipelines.readers.listing import list_files
from pipelines.readers.read import ReadBlock, ReadFiles
from pipelines.readers.sources.base import InputFile, Source
from pipelines.readers.sources.catalog import open_sources
from pipelines.retraining.plan import Plan
from pipelines.retraining.window import list_usable_files
from pipelines.runtime.jobs import JobLauncher
from pipelines.runtime.scratch import Scratch, save_batch

_DAY = datetime.timedelta(1)

_log = logging.getLogger(__name__)


class FilledWindow(NamedTuple):
    """The filled parts by first ordinal, the latest tables, and the fingerprint of their files."""

    parts: dict[int, Part]
    tables: StagedTables
    fingerprint: str


def fill_window(
    jobs: JobLauncher,
    plan: Plan,
    parts_by_date: Mapping[datetime.date, list[Part]],
    options: DecodeOptions,
    decimal: str | None,
) -> FilledWindow:
    """Runs one job that fills the columns of `plan.tables` in parts that `options` decoded."""
    scratch = jobs.scratch
    history_options = _select_history_columns(options, plan)
    history = _open_history(plan, history_options, decimal)
    history_dates = [date for date, _ in history]
    history_sources = [source for _, source in history]
    side_tables = {
        table: _open_side_table(plan, schema, table, history_dates)
        for table, schema in plan.tables.items()
        if not table.aggregation
    }
    job = TableJob(
        scratch,
        plan.schema,
        list(plan.tables),
        side_tables,
        plan.schema.input.decimal or decimal,
        default_window_days=plan.config.window_days,
        lag_days=plan.config.label_delay_days,
    )
    groups = [PartGroup(parts, date.toordinal()) for date, parts in parts_by_date.items()]

    def build_pipeline(pipeline: beam.Pipeline) -> beam.PCollection:
        staged_history = (
            pipeline
            | "ReadHistory" >> ReadFiles(scratch, history_sources, history_options)
            | "StageHistory" >> scratch.map(_stage_history, scratch)
        )
        return (
            pipeline
            | "Groups" >> scratch.create_value(groups, list[PartGroup])
            | "AddHistory"
            >> beam.Map(_add_history, beam.pvalue.AsIter(staged_history), history_dates)
            | FillTables(job)
        )

    filled = jobs.run("joining", build_pipeline, FilledGroups)
    sources = history_sources + [
        source
        for side_table in side_tables.values()
        for snapshot_sources in side_table.snapshots.values()
        for source in snapshot_sources
    ]
    return FilledWindow(
        {
            part.first_ordinal: part
            for group in filled.groups
            for part in group.parts
            if not group.is_history
        },
        filled.tables,
        fingerprint([source.file for source in sources], job.default_window_days, job.lag_days),
    )


def _select_history_columns(options: DecodeOptions, plan: Plan) -> DecodeOptions:
    """Returns options that decode only the label, the time and what the tables read."""
    needed = {column for table in plan.tables for column in table.input_columns}
    if plan.schema.time:
        needed.add(plan.schema.time.column)
    excluded = frozenset(plan.schema.column_names.keys() - needed)
    return dataclasses.replace(options, excluded_columns=excluded)


def _open_history(
    plan: Plan, options: DecodeOptions, decimal: str | None
) -> list[tuple[datetime.date, Source]]:
    """Opens the files that the aggregates need, and that the run does not train on."""
    config = plan.config
    windows = [
        table.aggregation.window_days or config.window_days
        for table in plan.tables
        if table.aggregation
    ]
    if not windows:
        return []
    # One more day, since a partition's date need not be in UTC.
    first_date = min(plan.files_to_read) - (max(windows) + config.label_delay_days + 1) * _DAY
    day_count = (plan.window.newest_date - first_date).days + 1
    read_paths = {file.path for day_files in plan.files_to_read.values() for file in day_files}
    history = []
    for date in (first_date + index * _DAY for index in range(day_count)):
        is_in_window = date >= plan.window.start_date
        day_files = (
            plan.window.days.get(date, {}).values()
            if is_in_window
            else list_usable_files(config, date)
        )
        unread_files = [file for file in day_files if file.path not in read_paths]
        try:
            sources = open_sources(unread_files, plan.schema.input, options.selection, decimal)
        except MissingColumnError as error:
            if is_in_window:
                raise
            _log.warning("Aggregates leave out %s. %s", date, error)
            continue
        history += [(date, source) for source in sources]
    return history


def _stage_history(read: ReadBlock, scratch: Scratch) -> StagedBlock:
    batch = read.decoded.block.to_arrow()
    path = save_batch(scratch.get_path(f"history-{read.position}"), batch)
    return StagedBlock(
        read.position, path, batch.get_total_buffer_size(), read.compute_statistics()
    )


def _add_history(
    groups: list[PartGroup], blocks: Iterable[StagedBlock], dates: Sequence[datetime.date]
) -> list[PartGroup]:
    """Adds a group for each date of the history. `dates` has that of each of its files."""
    blocks_by_date = collections.defaultdict(list)
    for block in blocks:
        blocks_by_date[dates[block.position.file]].append(block)
    return groups + [
        PartGroup(assign_ordinals(date_blocks), date.toordinal(), is_history=True)
        for date, date_blocks in sorted(blocks_by_date.items())
    ]


def _open_side_table(
    plan: Plan, schema: Schema, table: Table, history_dates: Sequence[datetime.date]
) -> SideTable:
    """Opens a join's snapshots. One that only the champion has may have lost files or columns."""
    pattern = str(schema.joins[table.name].path)
    is_required = table in plan.schema.tables
    if not has_date_placeholder(pattern):
        matches = match_join_files(schema, table.name) if is_required else list_files(pattern)
        return SideTable.open(schema, table, {UNDATED: matches} if matches else {}, is_required)

    def list_snapshot(date: datetime.date) -> list[InputFile]:
        return list_files(format_date_pattern(pattern, date))

    # With `label_delay_days`, the export can hold a snapshot that is newer than any labelled row.
    newest_date = plan.window.newest_date
    dates = {*plan.files_to_read}
    later_dates = [newest_date + days * _DAY for days in range(plan.config.label_delay_days, 0, -1)]
    dates.add(next(filter(list_snapshot, later_dates), newest_date))
    if any(set(table.columns) & set(other.input_columns) for other in plan.tables):
        dates.update(history_dates)
    snapshots = {}
    for date in sorted(dates):
        if matches := list_snapshot(date):
            snapshots[date.toordinal()] = matches
        elif is_required and date in plan.files_to_read:
            raise FfmError(
                f"Join {table.name!r} has no snapshot for {date}: no file matches "
                f"{format_date_pattern(pattern, date)}."
            )
    return SideTable.open(schema, table, snapshots, is_required)
