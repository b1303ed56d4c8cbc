"""Splits text files into rows: the shared base of CSV, JSON Lines, libffm and libsvm."""

import abc
import codecs
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.errors import FfmError
from ffm_model.config.limits import MAX_ROW_BYTES
from ffm_model.decoding.raw import RawBlock
from pipelines.readers.sources import _text_scan as scan
from pipelines.readers.sources.base import InputFile, Source, Span, split_range

_LINE_BREAK = re.compile(rb"\r\n|\n|\r")
# Arrow's delimiter is one byte, so a multi-byte delimiter is replaced with this character.
SUBSTITUTE_DELIMITER = "\x1f"
_DOS_END_OF_FILE = "\x1a"
# A quoted multi-line row is ambiguous if this fraction of its lines are well-formed rows.
_AMBIGUOUS_LINE_FRACTION = 0.8
_QUOTE_HINT = (
    "Fix the quote, or set `input: {quotes: false}` if quotes are literal text in this file, or "
    "`input: {backslash: true}` if a backslash escapes them."
)


@dataclasses.dataclass
class TextRows:
    """Complete rows of text. Each array has one element per row.

    Attributes:
        texts: The row's bytes, including its line break.
        cell_counts: The number of cells.
        lines: The number of the row's first line.
        quote_flags: The `QUOTE_FLAGS` of `scan_rows`.
    """

    texts: pa.LargeBinaryArray
    cell_counts: np.ndarray
    lines: np.ndarray
    quote_flags: np.ndarray

    def filter(self, mask: np.ndarray) -> "TextRows":
        """Returns the rows that `mask` selects."""
        if mask.all():
            return self
        return TextRows(
            self.texts.filter(mask),
            self.cell_counts[mask],
            self.lines[mask],
            self.quote_flags[mask],
        )

    def drop_blank_rows(self, blank_characters: str) -> "TextRows":
        """Drops the rows that hold only line breaks and the ASCII `blank_characters`."""
        characters = (blank_characters + "\r\n").encode()
        first_bytes = np.frombuffer(self.get_buffer(), np.uint8)[self._get_offsets()[:-1]]
        is_blank = np.isin(first_bytes, list(characters))
        # The regular expression runs only on the rows that start with a blank character.
        pattern = "^[{}]*$".format("".join(rf"\x{byte:02x}" for byte in characters))
        is_blank[is_blank] = pc.match_substring_regex(self.texts.filter(is_blank), pattern)
        return self.filter(~is_blank)

    def get_buffer(self) -> pa.Buffer:
        """Returns the concatenated text, without copying it."""
        return self.texts.buffers()[2][: self._get_offsets()[-1]]

    def split_buffer(self, chunk_size: int) -> list[pa.Buffer]:
        """Returns the text as chunks of complete rows, of about `chunk_size` bytes each."""
        offsets = self._get_offsets()
        starts = offsets[offsets.searchsorted(range(0, offsets[-1], chunk_size))]
        boundaries = np.unique([*starts, offsets[-1]]).tolist()
        buffer = self.get_buffer()
        return [buffer[start:stop] for start, stop in itertools.pairwise(boundaries)]

    def format_rows(self, indices: np.ndarray) -> list[str]:
        """Returns the rows at `indices` as strings, with invalid UTF-8 escaped."""
        texts = self.texts.take(indices).to_pylist()
        return [text.decode(errors="backslashreplace").rstrip("\r\n") for text in texts]

    def _get_offsets(self) -> np.ndarray:
        return np.frombuffer(self.texts.buffers()[1], np.int64)[: len(self.texts) + 1]


def to_single_byte(delimiter: str) -> str:
    """Returns `delimiter`, or its substitute if it has several bytes."""
    return SUBSTITUTE_DELIMITER if len(delimiter.encode()) > 1 else delimiter


def substitute_delimiter(text: bytes | bytearray, delimiter: str) -> tuple[np.ndarray, int]:
    """Returns `text` as a writable uint8 array with a single-byte delimiter, and that byte."""
    single_byte = to_single_byte(delimiter)
    if single_byte != delimiter:
        text = text.replace(delimiter.encode(), single_byte.encode())
    writable = text if isinstance(text, bytearray) else bytearray(text)
    return np.frombuffer(writable, np.uint8), ord(single_byte)


class _LineScan(NamedTuple):
    """The lines that start in an unaligned span. The first is at byte `start`."""

    start: int
    line_break_count: int
    # Whether the lines end inside quotes, indexed by whether they start inside quotes.
    ends_in_quotes: tuple[bool, bool]


@dataclasses.dataclass
class TextSource(Source):
    """A file of rows that end in line breaks. The data starts at byte `start` of its UTF-8 form."""

    file: InputFile
    encoding: str = "utf-8"
    delimiter: str = ","
    quotes: bool = True
    start: int = 0
    first_line: int = 1
    backslash: bool = False
    multiline: bool = False

    @abc.abstractmethod
    def parse(self, rows: TextRows) -> RawBlock:
        """Parses rows into the selected columns."""

    def get_full_span(self) -> Span:
        return Span(self.start, self.file.size, self.first_line)

    def get_unaligned_spans(self) -> list[Span]:
        if not self._is_split:
            return [self.get_full_span()]
        return split_range(self.start, self.file.size, self.block_bytes)

    def scan_boundaries(self, span: Span) -> _LineScan:
        """Scans speculatively: once as if `span` starts outside quotes, and once inside."""
        if not self._is_split:
            return _LineScan(span.start, 0, (False, False))
        with self.file.open() as stream:
            start = span.start
            if start != self.start:
                start = self._find_next_line(stream, start)
            stop = self._find_next_line(stream, span.stop)
            stream.seek(start)
            text = stream.read(stop - start)
        if b'"' not in text and b"\r" not in text:
            line_break_count = int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
            return _LineScan(start, line_break_count, (False, True))
        _, line_break_count, from_outside = self._scan(text, in_quotes=False)
        from_inside = b'"' not in text or self._scan(text, in_quotes=True)[2]
        return _LineScan(start, line_break_count, (from_outside, from_inside))

    def align_spans(self, scans: list[_LineScan]) -> list[Span]:
        spans: list[Span] = []
        in_quotes = False
        line = self.first_line
        for line_scan in scans:
            if not in_quotes:  # Otherwise the previous span extends over these lines.
                if spans:
                    spans[-1] = spans[-1]._replace(stop=line_scan.start)
                spans.append(Span(line_scan.start, self.file.size, line))
            in_quotes = line_scan.ends_in_quotes[in_quotes]
            line += line_scan.line_break_count
        return [span for span in spans if span.start < span.stop or not self._is_seekable]

    @property
    def can_find_row_start(self) -> bool:
        return self._is_seekable

    def find_row_start(self, offset: int) -> int | None:
        """Finds a boundary that holds whether or not the line after `offset` is inside quotes."""
        lookahead_bytes = MAX_ROW_BYTES + 2
        with self.file.open() as stream:
            start = self._find_next_line(stream, offset)
            if not self.quotes:
                return start
            stream.seek(start)
            text = stream.read(lookahead_bytes)

        def list_row_end_lines(in_quotes: bool) -> np.ndarray:
            rows, _, _ = self._scan(text, in_quotes, is_final=False)
            return np.cumsum(rows[:, scan.LINE_COUNT])

        ends_from_inside = list_row_end_lines(in_quotes=True)
        if not len(ends_from_inside) and len(text) == lookahead_bytes:
            return start  # A quoted cell cannot be that long, so `start` is outside quotes.
        common_ends = np.intersect1d(list_row_end_lines(in_quotes=False), ends_from_inside)
        if not len(common_ends):
            return None
        line_break = next(itertools.islice(_LINE_BREAK.finditer(text), common_ends[0] - 1, None))
        return start + line_break.end()

    def read(self, span: Span) -> Iterator[RawBlock]:
        return (self.parse(rows) for rows in self.read_rows(span))

    def read_rows(self, span: Span) -> Iterator[TextRows]:
        """Yields the rows of an aligned span, without blank lines."""
        return self.split_rows(self._read_chunks(span), span.first_line)

    def split_rows(self, chunks: Iterable[tuple[bytes, bool]], line: int) -> Iterator[TextRows]:
        """Yields the non-blank rows of `(text, is_final)` chunks that start on line `line`."""
        blank_characters = " " + _DOS_END_OF_FILE
        if self.delimiter != "\t":
            blank_characters += "\t"
        remainder = b""
        for chunk, is_final in chunks:
            self._check_reserved_characters(chunk)
            text = bytearray().join([remainder, chunk])
            data, delimiter = substitute_delimiter(text, self.delimiter)
            table, _, _ = scan.scan_rows(
                data, delimiter, self.quotes, self.backslash, False, is_final
            )
            offsets = np.concatenate([[0], table[:, scan.END_OFFSET]])
            lines = line + np.concatenate([[0], np.cumsum(table[:, scan.LINE_COUNT])])
            remainder = data[offsets[-1] :].tobytes()
            line = int(lines[-1])
            is_too_long = np.diff(offsets, append=len(data)) > MAX_ROW_BYTES
            if is_too_long.any():
                raise self._make_row_size_error(f"line {lines[is_too_long.argmax()]:,}")
            buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
            texts = pa.Array.from_buffers(pa.large_binary(), len(table), buffers)
            rows = TextRows(
                texts, table[:, scan.CELL_COUNT], lines[:-1], table[:, scan.QUOTE_FLAGS]
            )
            is_multiline = table[:, scan.LINE_COUNT] > 1
            if is_multiline.any():
                self._check_multiline_rows(rows.filter(is_multiline), chr(delimiter))
            rows = rows.drop_blank_rows(blank_characters)
            if len(rows.lines):
                yield rows

    def _decode_utf8(self, rows: TextRows) -> pa.Array:
        """Returns the rows as strings. Invalid UTF-8 fails the file, and not only its row."""
        try:
            return rows.texts.cast(pa.large_string())
        except pa.ArrowInvalid:
            detail = f"it is not UTF-8 text after line {rows.lines[0]:,}"
            raise self.file.make_corruption_error(detail) from None

    def _check_reserved_characters(self, chunk: bytes) -> None:
        """Raises if `chunk` has a character that is substituted for a delimiter or an escape."""
        is_reserved = {
            SUBSTITUTE_DELIMITER: to_single_byte(self.delimiter) != self.delimiter,
            chr(scan.ESCAPE): self.backslash,
        }
        for character in is_reserved:
            if is_reserved[character] and character.encode() in chunk:
                detail = f"it holds the control character {character!r}"
                raise self.file.make_corruption_error(detail)

    def _check_multiline_rows(self, rows: TextRows, delimiter: str) -> None:
        """Raises if one of these multi-line rows may be several rows joined by a stray quote."""
        has_unmatched_quote = (rows.quote_flags > 0) | ~self._is_well_formed(rows.cell_counts)
        if has_unmatched_quote.any():
            raise FfmError(
                f"{self.file.path} has an unmatched quote on line "
                f"{rows.lines[has_unmatched_quote.argmax()]:,}, which joins the following lines "
                f"into one row. {_QUOTE_HINT}"
            )
        if self.multiline:
            return
        lines = pc.split_pattern_regex(rows.texts, r"[\r\n]+")
        row_indices = lines.value_parent_indices()
        line_counts = np.bincount(row_indices, np.asarray(pc.binary_length(lines.values)) > 0)
        cell_counts = pc.count_substring(lines.values, delimiter).to_numpy() + 1
        is_valid_row = self._is_well_formed(cell_counts) & (cell_counts > 1)
        valid_counts = np.bincount(row_indices, is_valid_row)
        is_ambiguous = (valid_counts > 1) & (valid_counts >= _AMBIGUOUS_LINE_FRACTION * line_counts)
        if is_ambiguous.any():
            index = is_ambiguous.argmax()
            raise FfmError(
                f"{self.file.path} has a quote on line {rows.lines[index]:,} that joins "
                f"{valid_counts[index]:,.0f} lines, which each look like a complete row. If they "
                "are, fix the quote or set `input: {quotes: false}`. If they are one row, set "
                "`input: {multiline: true}`."
            )

    def _is_well_formed(self, cell_counts: np.ndarray) -> np.ndarray:
        """Returns a mask of the rows that have a valid number of cells."""
        return cell_counts > 0

    @property
    def _is_split(self) -> bool:
        is_large = self.file.size - self.start > self.block_bytes
        return is_large and self._is_seekable and self.file.is_cheap_to_scan

    @property
    def _is_seekable(self) -> bool:
        return self.encoding == "utf-8" and not self.file.codec

    def _read_chunks(self, span: Span) -> Iterator[tuple[bytes, bool]]:
        """Yields a span's bytes, a block at a time, and whether each block is the last."""
        with open_utf8(self.file, self.encoding) as stream:
            if self._is_seekable:
                stream.seek(span.start)
                remaining = span.stop - span.start
                while remaining:
                    size = remaining if remaining < 2 * self.block_bytes else self.block_bytes
                    chunk = stream.read(size)
                    if not chunk:
                        raise self.file.make_corruption_error("it shrank while it was being read")
                    remaining -= len(chunk)
                    yield chunk, not remaining
            else:
                stream.read(span.start)
                chunk = stream.read(self.block_bytes)
                while chunk:
                    next_chunk = stream.read(self.block_bytes)
                    yield chunk, not next_chunk
                    chunk = next_chunk

    def _scan(
        self, text: bytes, in_quotes: bool, is_final: bool = True
    ) -> tuple[np.ndarray, int, bool]:
        data, delimiter = substitute_delimiter(text, self.delimiter)
        return scan.scan_rows(data, delimiter, self.quotes, self.backslash, in_quotes, is_final)

    def _find_next_line(self, stream: pa.NativeFile, offset: int) -> int:
        """Returns the offset just after the first line break at or after `offset`."""
        for size in (1 << 14, MAX_ROW_BYTES + 2):
            stream.seek(offset)
            text = stream.read(size)
            match = _LINE_BREAK.search(text)
            if match and match.end() < size:
                return offset + match.end()
            if len(text) < size:
                return self.file.size
        raise self._make_row_size_error(f"byte {offset:,}")

    def _make_row_size_error(self, location: str) -> FfmError:
        return FfmError(
            f"{self.file.path} has a row at {location} that is over the limit of "
            f"{MAX_ROW_BYTES >> 20} MiB. Shorten it. An unmatched quote has the same effect. "
            + _QUOTE_HINT
        )


@contextlib.contextmanager
def open_utf8(file: InputFile, encoding: str) -> Iterator[pa.NativeFile]:
    """Opens a text file, transcoding it from `encoding` to UTF-8."""
    try:
        with file.open() as stream:
            yield pa.transcoding_input_stream(stream, encoding, "utf-8")
    except UnicodeError as error:
        raise make_encoding_error(file, encoding) from error


def make_encoding_error(file: InputFile, encoding: str) -> FfmError:
    """Returns the error for a file that is not valid in `encoding`."""
    return FfmError(
        f"{file.path} is not {encoding} text. Set its encoding in the schema, for example "
        "`input: {encoding: cp1252}` or `input: {encoding: utf-16}`."
    )


def get_bom_length(head: bytes) -> int:
    """Returns the length of the byte-order mark that starts `head`, or 0."""
    return len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
