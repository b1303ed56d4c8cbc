"""The Beam transform that plans and runs the steps of a TableJob."""

import collections
import datetime
import logging
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.pvalue import AsSingleton

from ffm_model.config.errors import FfmError
from ffm_model.config.limits import MAX_TABLE_BYTES
from ffm_model.config.tables import Table, TableStatistics
from ffm_model.machine import format_size
from ffm_model.progress import progress
from pipelines.preprocessing.stage import StagedTables
from pipelines.preprocessing.tables.job import (
    FillTask,
    GroupTask,
    Lookup,
    LookupTask,
    PartGroup,
    Scan,
    SpanTask,
    TableJob,
)
from pipelines.readers.row_statistics import RowStatistics
from pipelines.runtime.elements import CollectToList, DistributeItems
from pipelines.runtime.scratch import Scratch

# A task holds about this many keys and values, and this many bytes of a side table's files.
_VALUES_PER_TASK = 8_000_000
_FILE_BYTES_PER_TASK = 16 << 20
_MAX_ROWS_PER_TASK = 1_000_000
# A newer day with less than this fraction of the median day's rows is taken to be incomplete.
_MIN_DAY_FRACTION = 0.1
_MAX_UNKNOWN_FRACTION = 0.5
_EPOCH = datetime.date(1970, 1, 1)

_log = logging.getLogger(__name__)


class FilledGroups(NamedTuple):
    """Groups in which the columns of the `tables` have been filled."""

    groups: list[PartGroup]
    tables: StagedTables


class FillTables(beam.PTransform):
    """Takes one list of PartGroups of any sizes, and yields one FilledGroups."""

    def __init__(self, job: TableJob) -> None:
        super().__init__()
        self._job = job

    def expand(self, groups: beam.PCollection) -> beam.PCollection:
        filled = groups | "Regroup" >> beam.Map(_start_filling, self._job)
        for index, tables in enumerate(_list_levels(self._job.tables)):
            filled |= f"Level {index}" >> _FillLevel(self._job, tables)
        return filled


def _list_levels(tables: Sequence[Table]) -> list[list[Table]]:
    """Groups tables so that none reads a column that its own level or a later one fills."""
    levels: dict[int, list[Table]] = collections.defaultdict(list)
    column_levels: dict[str, int] = {}
    for table in tables:
        level = 1 + max(column_levels.get(column, -1) for column in table.input_columns)
        levels[level].append(table)
        column_levels |= dict.fromkeys(table.columns, level)
    return [levels[level] for level in sorted(levels)]


def _count_values_per_row(table: Table) -> int:
    max_values = table.aggregation.max_values if table.aggregation else None
    return 1 + (max_values or len(table.columns))


def _start_filling(groups: Iterable[PartGroup], job: TableJob) -> FilledGroups:
    progress.start("Joining")
    values_per_row = sum(map(_count_values_per_row, job.tables))
    max_rows = min(_MAX_ROWS_PER_TASK, _VALUES_PER_TASK // values_per_row)
    bounded_groups = []
    for group in groups:
        row_count = max_rows
        for part in group.parts:
            if row_count + part.rows > max_rows:
                bounded_groups.append(group._replace(parts=[]))
                row_count = 0
            bounded_groups[-1].parts.append(part)
            row_count += part.rows
    return FilledGroups(bounded_groups, StagedTables(job.directory, {}))


class _MapItems(beam.PTransform):
    """Takes one list, and yields one list of all that `function` yields for its items."""

    def __init__(
        self, scratch: Scratch, function: Callable[..., Iterable[Any]], *args: Any
    ) -> None:
        super().__init__()
        self._flat_map = scratch.flat_map(function, *args)

    def expand(self, items: beam.PCollection) -> beam.PCollection:
        return items | DistributeItems() | "Run" >> self._flat_map | CollectToList()


class _FillLevel(beam.PTransform):
    """Maps one FilledGroups to another, in which `tables` have been filled too."""

    def __init__(self, job: TableJob, tables: list[Table]) -> None:
        super().__init__()
        self._job = job
        self._tables = tables

    def expand(self, filled: beam.PCollection) -> beam.PCollection:
        job = self._job
        tables = self._tables
        scratch = job.scratch
        partition_count = AsSingleton(
            filled | "Partition" >> beam.Map(_count_partitions, job, tables)
        )
        scans = (
            filled
            | "PlanScans" >> scratch.map(_plan_scans, job, tables)
            | "Scan" >> _MapItems(scratch, _scan, job, tables, partition_count)
        )
        lookups = (
            scans
            | "PlanLookups" >> scratch.map(_plan_lookups, job, tables, partition_count)
            | "LookUp" >> _MapItems(scratch, lambda task: [job.look_up(task)])
        )
        checked = lookups | "Check" >> scratch.map(_add_statistics, AsSingleton(filled), job)
        groups = (
            checked
            | "PlanFills" >> beam.Map(_plan_fills, AsSingleton(scans), AsSingleton(lookups))
            | "Fill" >> _MapItems(scratch, lambda task: [job.fill_group(task)])
        )
        return groups | "Replace" >> beam.Map(_replace_groups, AsSingleton(checked))


def _count_partitions(filled: FilledGroups, job: TableJob, tables: list[Table]) -> int:
    row_count = sum(part.rows for group in filled.groups for part in group.parts)
    value_count = row_count * max(map(_count_values_per_row, tables))
    byte_counts = [job.side_tables[table].byte_count for table in tables if not table.aggregation]
    return math.ceil(
        max(
            row_count / _MAX_ROWS_PER_TASK,
            value_count / _VALUES_PER_TASK,
            max(byte_counts, default=0) / _FILE_BYTES_PER_TASK,
        )
    )


def _plan_scans(
    filled: FilledGroups, job: TableJob, tables: list[Table]
) -> list[GroupTask | SpanTask]:
    tasks: list[GroupTask | SpanTask] = [GroupTask(*item) for item in enumerate(filled.groups)]
    for table in tables:
        if not table.aggregation:
            tasks += [SpanTask(table, *span) for span in job.side_tables[table].list_spans()]
    return tasks


def _scan(
    task: GroupTask | SpanTask, job: TableJob, tables: list[Table], partition_count: int
) -> Iterator[Scan]:
    if isinstance(task, SpanTask):
        return job.scan_span(task, partition_count)
    return job.scan_group(task, tables, partition_count)


def _plan_lookups(
    all_scans: list[Scan], job: TableJob, tables: list[Table], partition_count: int
) -> list[LookupTask]:
    tasks = []
    for table in tables:
        scans = [scan for scan in all_scans if scan.table == table]
        if table.aggregation:
            day_counts = sum(
                (collections.Counter(scan.day_counts) for scan in scans), collections.Counter()
            )
            last_day = find_last_day(day_counts)
        else:
            side_table = job.side_tables[table]
            side_table.check_statistics(_merge_statistics(scans))
            last_day = max(side_table.snapshots, default=0)
        for partition in range(partition_count):
            requests = [scan.requests[partition] for scan in scans if partition in scan.requests]
            contents = [scan.contents[partition] for scan in scans if partition in scan.contents]
            tasks.append(LookupTask(table, partition, requests, contents, last_day))
    return tasks


def find_last_day(day_counts: Mapping[int, int]) -> int:
    """Returns the newest complete day. A few rows with later times must not empty the windows."""
    if not day_counts:
        return 0
    min_count = _MIN_DAY_FRACTION * statistics.median_high(day_counts.values())
    return max(day for day, row_count in day_counts.items() if row_count >= min_count)


def _merge_statistics(scans: Iterable[Scan]) -> dict[int, RowStatistics]:
    by_snapshot = collections.defaultdict(list)
    for scan in scans:
        for snapshot, row_statistics in scan.statistics.items():
            by_snapshot[snapshot].append(row_statistics)
    return {snapshot: RowStatistics.merge(items) for snapshot, items in by_snapshot.items()}


def _add_statistics(lookups: list[Lookup], filled: FilledGroups, job: TableJob) -> FilledGroups:
    """Adds the statistics of a level's tables. Raises if the export cannot hold them."""
    all_statistics = dict(filled.tables.statistics)
    for table in job.tables:
        if table_lookups := [lookup for lookup in lookups if lookup.table == table]:
            all_statistics[table.directory_name] = _summarize_table(table, table_lookups)
            if table in job.schema.tables:
                _log_table(table, all_statistics[table.directory_name])
    _check_size(job.schema.tables, all_statistics)
    return filled._replace(tables=StagedTables(job.directory, all_statistics))


def _summarize_table(table: Table, lookups: Sequence[Lookup]) -> TableStatistics:
    key_count = sum(lookup.key_count for lookup in lookups)
    byte_count = sum(lookup.byte_count for lookup in lookups)
    if table.aggregation:
        last_date = _EPOCH + datetime.timedelta(lookups[0].last_day)
        return TableStatistics(key_count=key_count, byte_count=byte_count, last_date=last_date)
    unknown_count = sum(lookup.unknown_count for lookup in lookups)
    requested_count = sum(lookup.requested_count for lookup in lookups)
    return TableStatistics(
        key_count=key_count,
        byte_count=byte_count,
        unknown_count=unknown_count,
        unknown_fraction=unknown_count / max(requested_count, 1),
    )


def _log_table(table: Table, summary: TableStatistics) -> None:
    key_count = f"{summary.key_count:,}"
    if table.aggregation:
        _log.info("Aggregate %r has %s keys, up to %s.", table.name, key_count, summary.last_date)
        return
    fraction = summary.unknown_fraction or 0
    _log.log(
        logging.WARNING if fraction > _MAX_UNKNOWN_FRACTION else logging.INFO,
        "Join %r has %s keys, and lacks the key of %s rows (%.1f%%).",
        table.name, key_count, f"{summary.unknown_count:,}", 100 * fraction,
    )  # fmt: skip


def _check_size(tables: Sequence[Table], all_statistics: Mapping[str, TableStatistics]) -> None:
    sizes = {
        table: all_statistics[table.directory_name]
        for table in tables
        if table.directory_name in all_statistics
    }
    total_bytes = sum(size.byte_count for size in sizes.values())
    if total_bytes <= MAX_TABLE_BYTES:
        return
    largest = max(sizes, key=lambda table: sizes[table].byte_count)
    kind = "aggregate" if largest.aggregation else "join"
    advice = (
        "a shorter window_days or a coarser key" if largest.aggregation else "fewer rows or columns"
    )
    raise FfmError(
        f"The joins and aggregates would take {format_size(total_bytes)}, over a model's limit of "
        f"{format_size(MAX_TABLE_BYTES)}. The largest is the {kind} {largest.name!r}, with "
        f"{sizes[largest].key_count:,} keys in {format_size(sizes[largest].byte_count)}. Give it "
        f"{advice}."
    )


def _plan_fills(filled: FilledGroups, scans: list[Scan], lookups: list[Lookup]) -> list[FillTask]:
    tasks: dict[int, FillTask] = {}
    for scan in scans:
        index = scan.group_index
        if index is not None and scan.row_requests:
            task = tasks.setdefault(index, FillTask(index, filled.groups[index], {}))
            task.segments[scan.table] = (scan.row_requests, [])
    for lookup in lookups:
        for index, responses in lookup.responses.items():
            tasks[index].segments[lookup.table][1].append(responses)
    return list(tasks.values())


def _replace_groups(replaced: list[tuple[int, PartGroup]], filled: FilledGroups) -> FilledGroups:
    groups = dict(enumerate(filled.groups)) | dict(replaced)
    return filled._replace(groups=list(groups.values()))
