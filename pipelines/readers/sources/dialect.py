"""Detects a delimited file's delimiter and header from its first rows."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ffm_model.config.errors import FfmError
from ffm_model.config.limits import MAX_ROW_BYTES
from ffm_model.config.sections import Input, normalize_name
from ffm_model.decoding.raw import ColumnSelection
from pipelines.readers.sources import _text_scan as scan
from pipelines.readers.sources.base import InputFile
from pipelines.readers.sources.text import (
    get_bom_length,
    make_encoding_error,
    open_utf8,
    substitute_delimiter,
)

_DELIMITERS = (",", "\t", ";", "|", "\x01", "::")
_HEAD_BYTES = 256 << 10
# The header may follow some title rows, so it is searched for in this many rows.
_MAX_HEAD_ROWS = 30


@dataclasses.dataclass(frozen=True)
class Dialect:
    """The layout of a delimited file. Its data starts at byte `start`, on line `first_line`."""

    delimiter: str
    names: list[str]
    start: int
    first_line: int
    column_count: int


class HeadRow(NamedTuple):
    """One of a file's first rows, with the byte offset and line number of the next row."""

    cells: list[str]
    end: int
    next_line: int


class Sniffer:
    """Parses the first rows of a file with each candidate delimiter."""

    def __init__(self, file: InputFile, settings: Input) -> None:
        self._file = file
        self._settings = settings
        with open_utf8(file, settings.encoding) as stream:
            self._text = stream.read(_HEAD_BYTES)
            self._is_entire_file = len(self._text) < _HEAD_BYTES
            if not self._is_entire_file and self._text.count(b"\n") < _MAX_HEAD_ROWS:
                self._text += stream.read(MAX_ROW_BYTES)
                self._is_entire_file = len(self._text) < _HEAD_BYTES + MAX_ROW_BYTES
        if b"\0" in self._text[:4] or self._text[:2] in (b"\xff\xfe", b"\xfe\xff"):  # UTF-16 or 32.
            raise make_encoding_error(file, settings.encoding)
        self._start = get_bom_length(self._text)
        delimiters = [settings.delimiter] if settings.delimiter else _DELIMITERS
        # Delimiters that are absent from the text all give the same rows, so only one is tried.
        absent = [delimiter for delimiter in delimiters if delimiter.encode() not in self._text]
        self.rows_by_delimiter = {
            delimiter: list(itertools.islice(self._parse_rows(delimiter), _MAX_HEAD_ROWS))
            for delimiter in delimiters
            if delimiter not in absent[1:]
        }

    @property
    def is_empty(self) -> bool:
        """Whether the file holds only whitespace."""
        return self._is_entire_file and not self._text[self._start :].strip()

    @property
    def likely_delimiter(self) -> str:
        """The delimiter with the highest modal number of cells per row."""
        return max(self.rows_by_delimiter, key=self._get_modal_cell_count)

    @property
    def likely_column_count(self) -> int:
        """The modal number of cells per row, under `likely_delimiter`."""
        return self._get_modal_cell_count(self.likely_delimiter)

    @property
    def has_escaped_quotes(self) -> bool:
        """Whether a backslash comes before a quote in the middle of a cell."""
        pattern = rb'\\"[^\r\n%s]' % re.escape(self.likely_delimiter.encode())
        return bool(re.search(pattern, self._text))

    def detect_dialect(self, selection: ColumnSelection) -> Dialect:
        """Returns the dialect whose header is the first row with the most expected names."""
        if not any(self.rows_by_delimiter.values()):
            raise FfmError(
                f"The first row of {self._file.path} is over the limit of {MAX_ROW_BYTES >> 20} "
                "MiB. Check that this is the right file and that its quotes match."
            )
        declared_names = self._settings.columns
        expected_names = {normalize_name(name) for name in declared_names or selection.columns}
        match_count, delimiter, header_index = self._find_header(expected_names)
        if declared_names and 2 * match_count <= len(expected_names):
            return self._make_headerless_dialect(self._infer_names(declared_names, selection))
        header, *data_rows = self.rows_by_delimiter[delimiter][header_index:]
        if match_count < len(expected_names) and any("\ufffd" in name for name in header.cells):
            raise make_encoding_error(self._file, self._settings.encoding)
        if not match_count:
            first_row = self.rows_by_delimiter[self.likely_delimiter][0].cells
            raise FfmError(
                f"{self._file.path} has no column {selection.columns[0]!r}, nor any other "
                f"requested column. Its first row is {first_row!r:.300}. If it has no header, list "
                "its columns in the schema as `input: {columns: [...]}`. If it has an unusual "
                "separator, set `input: {delimiter: ...}`."
            )
        column_count = _count_columns(header.cells, data_rows)
        return Dialect(delimiter, header.cells, header.end, header.next_line, column_count)

    def get_body(self, dialect: Dialect) -> tuple[bytes, bool]:
        """Returns the buffered text after the header, and whether it reaches the end of file."""
        return self._text[dialect.start :], self._is_entire_file

    def _find_header(self, expected_names: set[str]) -> tuple[int, str, int]:
        """Returns the best header's number of `expected_names`, its delimiter and its row index."""

        def rank_candidate(candidate: tuple[int, str, int]) -> tuple[int, int, int]:
            match_count, delimiter, row_index = candidate
            return match_count, -row_index, self._get_modal_cell_count(delimiter)

        candidates = (
            (len(expected_names.intersection(map(normalize_name, row.cells))), delimiter, row_index)
            for delimiter, rows in self.rows_by_delimiter.items()
            for row_index, row in enumerate(rows)
        )
        return max(candidates, key=rank_candidate)

    def _make_headerless_dialect(self, names: Sequence[str]) -> Dialect:
        """Returns the dialect of a file whose columns are `names`, skipping one-cell title rows."""
        delimiter = self.likely_delimiter
        rows = self.rows_by_delimiter[delimiter]
        titles = list(itertools.takewhile(lambda row: len(row.cells) == 1 and len(names) > 2, rows))
        column_count = _count_columns(names, rows[len(titles) :])
        if 0 < len(titles) < len(rows):
            last_title = titles[-1]
            return Dialect(
                delimiter, list(names), last_title.end, last_title.next_line, column_count
            )
        return Dialect(delimiter, list(names), self._start, 1, column_count)

    def _infer_names(
        self, declared_names: Sequence[str], selection: ColumnSelection
    ) -> Sequence[str]:
        """Returns a headerless file's columns. It may lack the label or trailing optional ones."""
        column_count = self.likely_column_count
        layouts = [list(declared_names)]
        while len(layouts[-1]) > 1 and layouts[-1][-1] in selection.optional:
            layouts.append(layouts[-1][:-1])
        matches = [layout for layout in layouts if len(layout) == column_count]
        if not (matches and selection.includes_label):
            for layout in layouts:
                unlabeled = [name for name in layout if name not in selection.label]
                if len(unlabeled) == column_count and unlabeled not in matches:
                    matches.append(unlabeled)
        if len(matches) > 1:
            raise FfmError(
                f"{self._file.path} has no header, and its {column_count} columns could be "
                f"{matches[0]} or {matches[1]}. Add a header."
            )
        return matches[0] if matches else declared_names

    def _get_modal_cell_count(self, delimiter: str) -> int:
        cell_counts = [len(row.cells) for row in self.rows_by_delimiter[delimiter]]
        return max(cell_counts, key=lambda count: (cell_counts.count(count), count), default=0)

    def _parse_rows(self, delimiter: str) -> Iterator[HeadRow]:
        """Yields the non-blank rows of the buffered text."""
        settings = self._settings
        data, delimiter_byte = substitute_delimiter(self._text[self._start :], delimiter)
        table, _, _ = scan.scan_rows(
            data, delimiter_byte, settings.quotes, settings.backslash, False, self._is_entire_file
        )
        extra_bytes_per_delimiter = len(delimiter.encode()) - 1
        row_start = 0
        file_offset = self._start
        line = 1
        for row in table:
            row_bytes = data[row_start : row[scan.END_OFFSET]].tobytes()
            row_start += len(row_bytes)
            line += int(row[scan.LINE_COUNT])
            file_offset += len(row_bytes)
            file_offset += extra_bytes_per_delimiter * row_bytes.count(delimiter_byte)
            text = row_bytes.decode(errors="replace").rstrip("\r\n")
            if text.strip():
                cells = self._split_cells(text, chr(delimiter_byte), row[scan.CELL_COUNT])
                yield HeadRow(cells, file_offset, line)

    def _split_cells(self, text: str, delimiter: str, cell_count: int) -> list[str]:
        if not self._settings.quotes or cell_count < 1 or len(text) > csv.field_size_limit():
            return text.split(delimiter)
        return next(csv.reader([text], delimiter=delimiter, escapechar=chr(scan.ESCAPE)))


def _count_columns(names: Sequence[str], rows: list[HeadRow]) -> int:
    """Returns `len(names)`, unless only the header or only the rows have trailing delimiters."""
    named_count = max((index + 1 for index, name in enumerate(names) if name.strip()), default=1)
    cell_counts = {len(row.cells) for row in rows}
    has_unnamed_values = any(cell.strip() for row in rows for cell in row.cells[len(names) :])
    if len(cell_counts) == 1 and min(cell_counts) >= named_count and not has_unnamed_values:
        return min(cell_counts)
    return len(names)
