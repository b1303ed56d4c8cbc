"""Opens and reads the files of a join's side table."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa

from ffm_model.config.errors import FfmError
from ffm_model.config.fields import UNIT_SEPARATOR
from ffm_model.config.schema import Schema
from ffm_model.config.tables import KEY_COLUMN, Table
from ffm_model.decoding.block import Block
from ffm_model.decoding.cells import as_text
from ffm_model.decoding.decode import DecodeResult, read_cells, read_numbers
from ffm_model.decoding.raw import ColumnSelection, RawBlock
from ffm_model.decoding.row_errors import RowErrors
from pipelines.preprocessing.tables.aggregates import DAY
from pipelines.preprocessing.tables.columns import make_keys
from pipelines.readers import splitting
from pipelines.readers.read import BlockPosition, ReadBlock
from pipelines.readers.row_statistics import RowStatistics
from pipelines.readers.sources.base import InputFile, Source, Span
from pipelines.readers.sources.catalog import open_sources

# The snapshot of a table whose path has no date. Others are numbered by their date's ordinal.
UNDATED = 0

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SideTable:
    """The `table` of one of the joins of `schema`, and the sources of each of its snapshots."""

    schema: Schema
    table: Table
    selection: ColumnSelection
    snapshots: Mapping[int, Sequence[Source]]

    @classmethod
    def open(
        cls,
        schema: Schema,
        table: Table,
        files_by_snapshot: Mapping[int, Sequence[InputFile]],
        is_required: bool = True,
    ) -> Self:
        """Checks the files' columns. Unless the table `is_required`, only its key must be there."""
        join = schema.joins[table.name]
        key = join.table_key or join.key
        names = {column: column.partition(".")[2] for column in table.columns}
        optional = {
            names[column] for column in names if not is_required or _is_optional(schema, column)
        }
        selection = ColumnSelection(
            list(dict.fromkeys([*key, *names.values()])),
            numeric=[names[column] for column in table.numeric_columns],
            optional=frozenset(optional.difference(key)),
        )
        with _name_join(table):
            snapshots = {
                snapshot: open_sources(input_files, join.input, selection, schema.input.decimal)
                for snapshot, input_files in files_by_snapshot.items()
            }
        return cls(schema, table, selection, snapshots)

    @property
    def row_schema(self) -> pl.Schema:
        """The columns that `read_span` yields. DAY is the snapshot."""
        return pl.Schema(
            {KEY_COLUMN: pl.String, DAY: pl.Int64}
            | dict.fromkeys(self.table.text_columns, pl.String)
            | dict.fromkeys(self.table.numeric_columns, pl.Float64)
        )

    @property
    def byte_count(self) -> int:
        """The size of its files."""
        return sum(source.file.size for sources in self.snapshots.values() for source in sources)

    def choose_snapshot(self, date_ordinal: int) -> int:
        """Returns the snapshot that the rows of a date are joined with."""
        return UNDATED if UNDATED in self.snapshots else date_ordinal

    def list_spans(self) -> Iterator[tuple[int, Source, Span]]:
        """Yields each span of complete rows, after its snapshot and its source."""
        for snapshot, sources in self.snapshots.items():
            for source in sources:
                spans = splitting.split_file(source)
                if len(spans) > 1:
                    scans = [splitting.scan_span(source, span) for span in spans]
                    spans = splitting.align_spans(source, scans)
                yield from ((snapshot, source, span) for span in spans)

    def read_span(
        self, snapshot: int, source: Source, span: Span
    ) -> Iterator[tuple[pl.DataFrame, RowStatistics]]:
        """Yields each block's usable rows that have a key, and the statistics of all its rows."""
        with _name_join(self.table):
            for raw in source.read_with_partitions(span, self.selection):
                errors = RowErrors(len(raw.lines))
                rows = self._decode_block(raw, errors).with_columns(
                    pl.lit(snapshot, pl.Int64).alias(DAY)
                )
                rows = rows.filter(errors.usable).drop_nulls(KEY_COLUMN)
                empty_block = Block.from_columns([], [], np.zeros(0), np.zeros(0))
                decoded = DecodeResult(empty_block, errors, {}, frozenset())
                read = ReadBlock(BlockPosition(0, span.origin, 0), source.file.path, raw, decoded)
                yield rows.select(self.row_schema.names()), read.compute_statistics()

    def check_statistics(self, statistics_by_snapshot: Mapping[int, RowStatistics]) -> None:
        """Raises if a snapshot is empty, or too many of its rows are rejected."""
        for snapshot in self.snapshots:
            statistics = statistics_by_snapshot.get(snapshot, RowStatistics())
            with _name_join(self.table):
                statistics.check_usable("side table's", self.schema.max_rejected_share)
            if statistics.reasons:
                _log.warning(
                    "Join %r leaves out %s rows.%s",
                    self.table.name,
                    f"{statistics.reasons.total():,}",
                    statistics.describe_rejected_rows(),
                )

    def check_unique_keys(self, rows: pl.DataFrame) -> None:
        """Raises if a key appears twice in one snapshot."""
        duplicates = rows.group_by(DAY, KEY_COLUMN).len().filter(pl.col("len") > 1)
        if duplicates.is_empty():
            return
        snapshot, key, row_count = duplicates.sort(DAY, KEY_COLUMN).row(0)
        parts = zip(self._key_names, key.split(UNIT_SEPARATOR), strict=False)
        sources = self.snapshots[snapshot]
        location = sources[0].file.path + (" and the other files" if len(sources) > 1 else "")
        raise FfmError(
            f"Join {self.table.name!r} has a duplicate key: {row_count:,} rows of {location} have "
            f"{' and '.join(f'{name} = {token!r}' for name, token in parts)}. Keep one row for "
            "each key, or add a column to the join's key."
        )

    @property
    def _key_names(self) -> tuple[str, ...]:
        join = self.schema.joins[self.table.name]
        return join.table_key or join.key

    def _decode_block(self, raw: RawBlock, errors: RowErrors) -> pl.DataFrame:
        for reason, is_malformed in raw.malformed.items():
            errors.reject_rows(is_malformed, reason)
        arrays = dict.fromkeys(self.selection.optional, pa.nulls(len(raw.lines))) | raw.columns
        decimal = raw.decimal or self.schema.joins[self.table.name].input.decimal
        columns = [make_keys([as_text(arrays[name], name, errors) for name in self._key_names])]
        for column in self.table.columns:
            array = arrays[column.partition(".")[2]]
            if column in self.table.text_columns:
                values = read_cells(array, column, self.schema, errors).dictionary_decode()
            else:
                values = read_numbers(
                    array, column, self.schema, errors, decimal or self.schema.input.decimal
                )
            columns.append(pl.Series(column, values))
        return pl.DataFrame(columns)


def _is_optional(schema: Schema, column: str) -> bool:
    """Whether a table may lack a column, since every field that reads it is optional."""
    fields = [field for name, field in schema.fields.items() if schema.get_column(name) == column]
    return bool(fields) and all(getattr(field, "optional", False) for field in fields)


@contextlib.contextmanager
def _name_join(table: Table) -> Iterator[None]:
    """Prefixes an error's message with the name of the join."""
    try:
        yield
    except FfmError as error:
        error.args = (f"Join {table.name!r}: {error}",)
        raise
