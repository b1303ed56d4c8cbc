"""The three steps that fill the columns of some tables. Each is a function of one task.

1. *Scan* a group of parts, or a span of a side table. A group makes one *request* for each
   distinct key and day, so a frequent key costs no more than a rare one. Requests, side rows and
   aggregates' events are partitioned by key.
2. *Look up* one partition's requests, and write its share of the latest table.
3. *Fill* a group's parts with the responses.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from ffm_model.config.schema import Schema
from ffm_model.config.tables import KEY_COLUMN, Table
from ffm_model.decoding.block import TIMES
from ffm_model.storage.tables import write_partition
from pipelines.preprocessing.parts import Part
from pipelines.preprocessing.tables.aggregates import DAY, VALUE, Aggregator, to_days
from pipelines.preprocessing.tables.columns import BlockColumns, make_keys
from pipelines.preprocessing.tables.shuffle import (
    Segment,
    partition_by_key,
    read_segments,
    split_frame,
    write_segments,
)
from pipelines.preprocessing.tables.side_tables import UNDATED, SideTable
from pipelines.readers.row_statistics import RowStatistics
from pipelines.readers.sources.base import Source, Span
from pipelines.runtime.scratch import Scratch, save_batch

_SIDE_BLOCKS_PER_SCAN = 16
# The `group` of the requests for the values that the export holds.
_LATEST_GROUP = -1
_REQUESTS = pl.Schema(
    {
        KEY_COLUMN: pl.String,
        DAY: pl.Int64,
        "row_count": pl.Int64,
        "request": pl.Int64,
        "group": pl.Int64,
    }
)
# In the export, a fingerprint, a number and a text's offset each take this much.
_ENTRY_BYTES = 8


class PartGroup(NamedTuple):
    """Parts that are scanned and filled together.

    Attributes:
        date_ordinal: Selects the snapshot of each join that has them.
        is_history: Whether the rows only add to aggregates, and are not trained on.
    """

    parts: list[Part]
    date_ordinal: int = UNDATED
    is_history: bool = False


class GroupTask(NamedTuple):
    """A group to scan, and its index among the groups."""

    group_index: int
    group: PartGroup


class SpanTask(NamedTuple):
    """A span of a side table to scan."""

    table: Table
    snapshot: int
    source: Source
    span: Span


@dataclasses.dataclass
class Scan:
    """The result of scanning one table's keys in a group, or some rows of its side table.

    Attributes:
        requests: The requests of each partition.
        contents: The side rows, or the aggregate's events, of each partition.
        row_requests: The `request` that each of the group's rows is answered by, or null.
        day_counts: For an aggregate, the number of the group's rows on each day.
        statistics: Those of the side rows, by snapshot.
    """

    table: Table
    group_index: int | None = None
    requests: dict[int, Segment] = dataclasses.field(default_factory=dict)
    contents: dict[int, Segment] = dataclasses.field(default_factory=dict)
    row_requests: Segment | None = None
    day_counts: dict[int, int] = dataclasses.field(default_factory=dict)
    statistics: dict[int, RowStatistics] = dataclasses.field(default_factory=dict)


class LookupTask(NamedTuple):
    """One partition of a table. The export holds its snapshot, or its days, up to `last_day`."""

    table: Table
    partition: int
    requests: list[Segment]
    contents: list[Segment]
    last_day: int


class Lookup(NamedTuple):
    """The result of a LookupTask: each group's responses, and what TableStatistics sums."""

    table: Table
    last_day: int
    responses: dict[int, Segment]
    key_count: int
    byte_count: int
    requested_count: int
    unknown_count: int


class FillTask(NamedTuple):
    """A group, and for each table its `row_requests` and the responses to them."""

    group_index: int
    group: PartGroup
    segments: dict[Table, tuple[Segment, list[Segment]]]


@dataclasses.dataclass(frozen=True)
class TableJob:
    """What the steps share.

    Attributes:
        schema: The schema that the parts were decoded for.
        tables: Those of `schema` and, in retraining, of the champion.
        side_tables: The files of each join.
        decimal: The decimal mark of the parts' text.
        default_window_days: The window of an aggregate that states none. None is unbounded.
        lag_days: The number of days before a row's own that its aggregates leave out.
    """

    scratch: Scratch
    schema: Schema
    tables: Sequence[Table]
    side_tables: Mapping[Table, SideTable]
    decimal: str | None = None
    default_window_days: int | None = None
    lag_days: int = 0

    @property
    def directory(self) -> str:
        """Where the latest tables are written."""
        return self.scratch.get_path("tables")

    def scan_group(
        self, task: GroupTask, tables: Sequence[Table], partition_count: int
    ) -> Iterator[Scan]:
        """Writes a group's requests and events, for each of `tables` that needs them."""
        frames: dict[Table, list[pl.DataFrame]] = {
            table: [] for table in tables if table.aggregation or self._fills(table, task.group)
        }
        for part in task.group.parts if frames else ():
            columns = self._read_part(part)
            for table, table_frames in frames.items():
                table_frames.append(self._select_rows(columns, table, task.group))
        for table in list(frames):
            yield self._scan_rows(pl.concat(frames.pop(table)), table, task, partition_count)

    def scan_span(self, task: SpanTask, partition_count: int) -> Iterator[Scan]:
        """Writes the rows of a span of a side table."""
        blocks = self.side_tables[task.table].read_span(task.snapshot, task.source, task.span)
        for batch in itertools.batched(blocks, _SIDE_BLOCKS_PER_SCAN, strict=False):
            frames, statistics = zip(*batch, strict=True)
            yield Scan(
                task.table,
                contents=self._write(partition_by_key(pl.concat(frames), partition_count)),
                statistics={task.snapshot: RowStatistics.merge(statistics)},
            )

    def look_up(self, task: LookupTask) -> Lookup:
        """Answers a partition's requests, and writes its rows of the latest table."""
        table = task.table
        requests = read_segments(task.requests, _REQUESTS)
        unknown_count = 0
        if table.aggregation:
            responses, latest = self._aggregate(task, requests)
        else:
            side_table = self.side_tables[table]
            rows = read_segments(task.contents, side_table.row_schema)
            side_table.check_unique_keys(rows)
            responses = requests.join(rows, on=[KEY_COLUMN, DAY], how="left")
            unknown_count = int(
                responses.filter(pl.col(table.columns[0]).is_null())["row_count"].sum()
            )
            latest = rows.filter(pl.col(DAY) == task.last_day)
        latest = latest.select(KEY_COLUMN, *table.columns)
        write_partition(self.directory, table, task.partition, latest.to_arrow())
        text_bytes = sum(
            int(latest[column].str.len_bytes().cast(pl.Int64).sum())
            for column in table.text_columns
        )
        responses = responses.select("group", "request", *table.columns)
        return Lookup(
            table,
            task.last_day,
            self._write(split_frame(responses, pl.col("group"))),
            key_count=len(latest),
            byte_count=_ENTRY_BYTES * latest.height * latest.width + text_bytes,
            requested_count=int(requests["row_count"].sum()),
            unknown_count=unknown_count,
        )

    def fill_group(self, task: FillTask) -> tuple[int, PartGroup]:
        """Writes copies of a group's parts with the tables' columns filled."""
        values = {
            table: _Responses(table, row_requests, responses)
            for table, (row_requests, responses) in task.segments.items()
        }
        parts = []
        start = 0
        for part in task.group.parts:
            columns = BlockColumns(part.read_uncorrected(), self.schema, self.decimal)
            for responses in values.values():
                responses.fill_columns(columns, start)
            batch = columns.block.to_arrow()
            path = save_batch(self.scratch.get_path(), batch)
            parts.append(part._replace(paths=(path,), num_bytes=batch.get_total_buffer_size()))
            start += part.rows
        return task.group_index, task.group._replace(parts=parts)

    def _fills(self, table: Table, group: PartGroup) -> bool:
        """History needs only the columns that other tables read."""
        input_columns = {column for other in self.tables for column in other.input_columns}
        return not group.is_history or not input_columns.isdisjoint(table.columns)

    def _read_part(self, part: Part) -> BlockColumns:
        block = part.read_uncorrected()
        # The champion may have aggregates where the current schema has no time.
        block.extras.setdefault(TIMES, np.full(len(block), np.nan))
        return BlockColumns(block, self.schema, self.decimal)

    def _make_aggregator(self, table: Table) -> Aggregator:
        assert table.aggregation
        attribution_days = self.schema.label.attribution_days
        return Aggregator(table.aggregation, self.default_window_days, attribution_days)

    def _select_rows(self, columns: BlockColumns, table: Table, group: PartGroup) -> pl.DataFrame:
        """Returns each row's key and its day or snapshot, and any inputs of the aggregate."""
        rows = make_keys(list(map(columns.get_texts, table.key))).to_frame()
        if table.aggregation:
            inputs = self._make_aggregator(table).select_inputs(columns)
            return rows.with_columns(to_days(columns.block.extras[TIMES]), **inputs)
        snapshot = self.side_tables[table].choose_snapshot(group.date_ordinal)
        return rows.with_columns(pl.lit(snapshot, pl.Int64).alias(DAY))

    def _scan_rows(
        self, rows: pl.DataFrame, table: Table, task: GroupTask, partition_count: int
    ) -> Scan:
        scan = Scan(table, task.group_index)
        keyed_rows = rows.drop_nulls([KEY_COLUMN, DAY])
        if table.aggregation:
            events = self._make_aggregator(table).summarize_rows(keyed_rows)
            scan.contents = self._write(partition_by_key(events, partition_count))
            scan.day_counts = dict(rows[DAY].drop_nulls().value_counts().rows())
        if not self._fills(table, task.group):
            return scan
        requests = keyed_rows.group_by(KEY_COLUMN, DAY).len("row_count").with_row_index("request")
        row_requests = rows.select(KEY_COLUMN, DAY).join(
            requests, on=[KEY_COLUMN, DAY], how="left", maintain_order="left"
        )
        scan.row_requests = self._write({0: row_requests.select("request")})[0]
        requests = requests.with_columns(
            pl.col(DAY) - (self.lag_days if table.aggregation else 0),
            pl.col("row_count") * int(not task.group.is_history),
            group=pl.lit(task.group_index),
        )
        requests = requests.select(_REQUESTS.names()).cast(_REQUESTS)
        scan.requests = self._write(partition_by_key(requests, partition_count))
        return scan

    def _aggregate(
        self, task: LookupTask, requests: pl.DataFrame
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Returns the responses, and the values on the morning after `last_day`."""
        aggregator = self._make_aggregator(task.table)
        events = read_segments(task.contents, aggregator.event_schema)
        latest_requests = events.select(
            pl.col(KEY_COLUMN).unique(),
            pl.lit(task.last_day + 1, pl.Int64).alias(DAY),
            group=pl.lit(_LATEST_GROUP, pl.Int64),
        )
        requests = pl.concat([requests, latest_requests], how="diagonal")
        responses = aggregator.compute_values(events, requests)
        is_latest = pl.col("group") == _LATEST_GROUP
        names = {VALUE: task.table.columns[0]}
        return (
            responses.filter(~is_latest).rename(names),
            responses.filter(is_latest, aggregator.has_history()).rename(names),
        )

    def _write(self, frames: Mapping[int, pl.DataFrame]) -> dict[int, Segment]:
        return write_segments(self.scratch.get_path(), frames)


class _Responses:
    """One table's values for the rows of a group."""

    def __init__(self, table: Table, row_requests: Segment, segments: Sequence[Segment]) -> None:
        self._table = table
        schema = pl.Schema(
            {"group": pl.Int64, "request": pl.Int64}
            | dict.fromkeys(table.text_columns, pl.String)
            | dict.fromkeys(table.numeric_columns, pl.Float64)
        )
        # Every request has a response, so a request's number is its index here.
        self._responses = read_segments(segments, schema).sort("request")
        self._row_requests = row_requests.read().to_series()

    def fill_columns(self, columns: BlockColumns, start: int) -> None:
        """Fills the block whose first row is the group's row `start`."""
        requests = self._row_requests.slice(start, len(columns.block))
        for column in self._table.text_columns:
            texts = self._responses[column].gather(requests).fill_null("")
            columns.fill_texts(column, texts.to_arrow().cast(pa.string()).dictionary_encode())
        for column in self._table.numeric_columns:
            columns.fill_numbers(column, self._responses[column].gather(requests).to_numpy())
