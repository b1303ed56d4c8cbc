"""Reads Avro container files, splitting their blocks between workers."""

import dataclasses
import functools
import io
import re
from collections.abc import Iterator
from typing import Self

import fastavro
import numpy as np
from fastavro.schema import SchemaParseException

from ffm_model.decoding.nested import Path, find_paths, list_columns
from ffm_model.decoding.raw import ColumnSelection, RawBlock, format_rows_as_json
from pipelines.readers.sources.avro_blocks import MARKER_BYTES, BlockDecoder, Header
from pipelines.readers.sources.avro_internals import AvroError
from pipelines.readers.sources.avro_schema import list_arrow_fields
from pipelines.readers.sources.base import InputFile, Source, Span, get_block_row_count, split_range

# Every block follows a sync marker and starts with its row count, a varint of at most this size.
_COUNT_BYTES = 10
_TYPICAL_HEADER_BYTES = 64 << 10
_MAX_HEADER_BYTES = 4 << 20


@dataclasses.dataclass
class AvroSource(Source):
    """An Avro file whose blocks start at byte `start`. The selected columns are at `paths`."""

    file: InputFile
    names: list[str]
    paths: dict[str, Path]
    start: int

    @classmethod
    def open(cls, file: InputFile, selection: ColumnSelection) -> Self:
        """Reads the header. Raises if a required column is absent."""
        try:
            header, start = _read_header(file)
            fields = list_arrow_fields(header.schema)
        except (ValueError, EOFError, LookupError, SchemaParseException) as error:
            raise file.make_corruption_error(f"its Avro header cannot be used: {error}") from None
        return cls(file, list_columns(fields), find_paths(selection, fields, file.path), start)

    def is_known_column(self, column: str) -> bool:
        return column in self.paths or super().is_known_column(column)

    def get_full_span(self) -> Span:
        return Span(self.start, self.file.size)

    def get_unaligned_spans(self) -> list[Span]:
        spans = split_range(self.start, self.file.size, 2 * self.block_bytes)
        return spans if self.file.is_cheap_to_scan and len(spans) > 1 else [self.get_full_span()]

    def scan_boundaries(self, span: Span) -> tuple[int, int] | None:
        """Returns the first offset and the total row count of the blocks that start in `span`."""
        if span == self.get_full_span():
            return self.start, 0
        span_bytes = span.stop - span.start
        offset = span.start - MARKER_BYTES
        with self.file.open() as stream:
            marker = stream.read_at(MARKER_BYTES, self.start - MARKER_BYTES)
            data = stream.read_at(span_bytes + MARKER_BYTES + _COUNT_BYTES, offset)
        matches = re.finditer(re.escape(marker), data)
        starts = [match.end() for match in matches if match.start() < span_bytes]
        row_count = sum(_read_row_count(data[start : start + _COUNT_BYTES]) for start in starts)
        return (offset + starts[0], row_count) if starts else None

    def align_spans(self, scans: list[tuple[int, int] | None]) -> list[Span]:
        starts, row_counts = zip(*filter(None, scans), strict=True)
        lines = np.cumsum([1, *row_counts]).tolist()
        return list(map(Span, starts, (*starts[1:], self.file.size), lines))

    @property
    def can_find_row_start(self) -> bool:
        return not self.file.codec

    def find_row_start(self, offset: int) -> int | None:
        with self.file.open() as stream:
            marker = stream.read_at(MARKER_BYTES, self.start - MARKER_BYTES)
            index = stream.read_at(self.block_bytes, offset).find(marker)
        return offset + index + MARKER_BYTES if index >= 0 else None

    def read(self, span: Span) -> Iterator[RawBlock]:
        line = span.first_line
        remainder = b""
        batch_rows = 2 * get_block_row_count(len(self.paths))
        try:
            with self.file.open() as stream:
                header = Header.read(io.BytesIO(stream.read(self.start)))
                decoder = BlockDecoder(header, self.paths)
                for chunk in self.file.read_chunks(stream, span, 2 * self.block_bytes):
                    blocks, marker, remainder = (remainder + chunk).rpartition(header.marker)
                    for row_count, columns in decoder.decode(blocks + marker, batch_rows):
                        lines = np.arange(line, line + row_count)
                        format_rows = functools.partial(format_rows_as_json, columns)
                        yield RawBlock(columns, lines, format_rows, is_typed=True)
                        line += row_count
        except AvroError as error:
            raise self.file.make_corruption_error(f"{error}, after record {line - 1:,}") from None
        if remainder:  # The decoder would return the rows before the truncation, and no error.
            detail = f"it ends in the middle of a block, after record {line - 1:,}"
            raise self.file.make_corruption_error(detail)


def _read_header(file: InputFile) -> tuple[Header, int]:
    """Returns the header and its length in bytes."""
    stream = io.BytesIO(file.read_head(_TYPICAL_HEADER_BYTES))
    try:
        header = Header.read(stream)
    except (EOFError, IndexError):
        stream = io.BytesIO(file.read_head(_MAX_HEADER_BYTES))
        header = Header.read(stream)
    return header, stream.tell()


def _read_row_count(data: bytes) -> int:
    return int(fastavro.schemaless_reader(io.BytesIO(data + bytes(_COUNT_BYTES)), "long"))  # type: ignore[arg-type]
