"""Reads CSV, TSV and other delimited text with Arrow."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ffm_model.config.sections import Input
from ffm_model.decoding.cells import as_display_text
from ffm_model.decoding.numbers import find_decimal_mark
from ffm_model.decoding.raw import ColumnSelection, RawBlock, find_columns
from pipelines.readers.sources._text_scan import ESCAPE, QUOTE_AFTER_BACKSLASH
from pipelines.readers.sources.base import InputFile, Span
from pipelines.readers.sources.dialect import Sniffer
from pipelines.readers.sources.text import TextRows, TextSource, to_single_byte

# Arrow makes one pass over a parsed chunk for each column, so a chunk should fit in the cache.
_PARSE_CHUNK_BYTES = 1 << 20
_ESCAPED_QUOTE_REASON = (
    "a backslash comes before a quote; if it escapes it, set `input: {backslash: true}`"
)


@dataclasses.dataclass(kw_only=True)
class DelimitedSource(TextSource):
    """A delimited text file.

    Attributes:
        column_count: The number of cells in a well-formed row.
        column_indices: The index in a row of each selected column.
        decimal: The decimal mark, if it is known.
        includes_label: Whether the label is read, as it is in training and evaluation.
    """

    names: list[str]
    column_count: int
    column_indices: dict[str, int]
    decimal: str | None
    includes_label: bool

    @classmethod
    def open(
        cls, file: InputFile, sniffer: Sniffer, settings: Input, selection: ColumnSelection
    ) -> Self:
        """Detects the dialect and the decimal mark. Raises if a required column is absent."""
        dialect = sniffer.detect_dialect(selection)
        source = cls(
            file,
            settings.encoding,
            quotes=settings.quotes,
            column_indices=find_columns(selection, dialect.names, file.path),
            backslash=settings.backslash,
            multiline=settings.multiline,
            decimal=settings.decimal,
            includes_label=selection.includes_label,
            **dataclasses.asdict(dialect),
        )
        numeric_names = [name for name in selection.numeric if name in source.column_indices]
        if numeric_names and not source.decimal:
            for rows in source.split_rows([sniffer.get_body(dialect)], source.first_line):
                valid_rows = rows.filter(source._is_well_formed(rows.cell_counts))
                columns = source._parse_columns(valid_rows, numeric_names)
                values = [as_display_text(column, "").dictionary for column in columns.values()]
                source.decimal = find_decimal_mark(pa.chunked_array(values))
        return source

    def read_rows(self, span: Span) -> Iterator[TextRows]:
        for rows in super().read_rows(span):
            # A line of only delimiters is a spreadsheet's empty row. In a file to score it is
            # also a row with every value missing, which must have a prediction.
            if self.includes_label:
                rows = rows.drop_blank_rows(f' \t"{self._arrow_delimiter}')
            if len(rows.lines):
                yield rows

    def parse(self, rows: TextRows) -> RawBlock:
        is_well_formed = self._is_well_formed(rows.cell_counts)
        columns = self._parse_columns(rows.filter(is_well_formed), list(self.column_indices))
        malformed = {}
        if not self.backslash:
            malformed[_ESCAPED_QUOTE_REASON] = (rows.quote_flags & QUOTE_AFTER_BACKSLASH) > 0
        if not is_well_formed.all():
            indices = pa.array(np.cumsum(is_well_formed) - 1, mask=~is_well_formed)
            columns = {name: column.take(indices) for name, column in columns.items()}
            malformed[f"the row does not have {self.column_count} cells"] = ~is_well_formed
        format_rows = functools.partial(self._format_rows, rows)
        return RawBlock(columns, rows.lines, format_rows, malformed, self.decimal)

    @property
    def _arrow_delimiter(self) -> str:
        return to_single_byte(self.delimiter)

    def _format_rows(self, rows: TextRows, indices: np.ndarray) -> list[str]:
        """Returns rows with their original delimiters and backslashes."""
        texts = rows.format_rows(indices)
        texts = [text.replace(self._arrow_delimiter, self.delimiter) for text in texts]
        return [text.replace(chr(ESCAPE), "\\") if self.backslash else text for text in texts]

    def _is_well_formed(self, cell_counts: np.ndarray) -> np.ndarray:
        return cell_counts == self.column_count

    def _parse_columns(self, rows: TextRows, names: list[str]) -> dict[str, pa.Array]:
        """Returns the columns `names` of well-formed rows.

        They are dictionary-encoded, so that later steps process each distinct value only once.
        """
        if not len(rows.lines) or not names:
            return dict.fromkeys(names, pa.array([], pa.string()))
        table = self._read_table(rows, {self.column_indices[name] for name in names})
        columns = {}
        for name in names:
            column = table[str(self.column_indices[name])].combine_chunks().dictionary_encode()
            if self._arrow_delimiter != self.delimiter:
                values = pc.replace_substring(
                    column.dictionary, self._arrow_delimiter, self.delimiter
                )
                column = pa.DictionaryArray.from_arrays(column.indices, values)
            columns[name] = column
        return columns

    def _read_table(self, rows: TextRows, column_indices: set[int]) -> pa.Table:
        """Parses the columns at `column_indices` as binary, each named by its index."""
        names = [str(index) for index in range(self.column_count)]
        options = (
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=len(rows.get_buffer()) + 2
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._arrow_delimiter,
                quote_char='"' if self.quotes else False,
                escape_char=chr(ESCAPE) if self.backslash else False,
                newlines_in_values=True,
            ),
            pyarrow.csv.ConvertOptions(
                include_columns=[names[index] for index in column_indices],
                column_types=dict.fromkeys(names, pa.binary()),
            ),
        )
        # Arrow's chunking can change a quoted CRLF, so the text is split here. The leading line
        # break stops Arrow from skipping a byte-order mark at the start of a chunk.
        chunks = rows.split_buffer(max(_PARSE_CHUNK_BYTES, self.block_bytes // 8))
        table = pa.concat_tables(
            pyarrow.csv.read_csv(pa.BufferReader(b"".join([b"\n", chunk])), *options)
            for chunk in chunks
        )
        row_count = len(rows.lines)
        if len(table) != row_count:
            raise RuntimeError(f"Arrow found {len(table)} of {row_count} rows in {self.file.path}")
        return table
