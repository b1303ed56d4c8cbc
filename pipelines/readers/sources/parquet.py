"""Reads Parquet files, splitting their row groups between workers."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Self

import numpy as np
import pyarrow.parquet as pq

from ffm_model.decoding.nested import Path, find_paths, follow_path, list_columns
from ffm_model.decoding.raw import ColumnSelection, RawBlock, format_rows_as_json
from ffm_model.storage import files
from pipelines.readers.sources.base import InputFile, Source, Span, get_block_row_count

_LOCAL_BUFFER_BYTES = 256 << 10


@dataclasses.dataclass
class ParquetSource(Source):
    """A Parquet file, whose spans are row groups. The selected columns are at `paths`."""

    file: InputFile
    names: list[str]
    paths: dict[str, Path]
    row_group_sizes: list[int]

    @classmethod
    def open(cls, file: InputFile, selection: ColumnSelection) -> Self:
        """Reads the footer. Raises if a required column is absent."""
        if file.codec:
            raise file.make_unsupported_error(f"Parquet inside {file.codec}")
        with file.open() as stream:
            parquet = pq.ParquetFile(stream)
            fields = list(parquet.schema_arrow)
            groups = range(parquet.num_row_groups)
            sizes = [parquet.metadata.row_group(group).num_rows for group in groups]
        return cls(file, list_columns(fields), find_paths(selection, fields, file.path), sizes)

    def is_known_column(self, column: str) -> bool:
        return column in self.paths or super().is_known_column(column)

    def get_full_span(self) -> Span:
        return Span(0, len(self.row_group_sizes))

    def get_unaligned_spans(self) -> list[Span]:
        """Joins row groups into spans of at least a block. These are already aligned."""
        min_row_count = get_block_row_count(len(self.paths))
        spans = []
        start = 0
        row_count = 0
        line = 1
        for stop, row_group_size in enumerate(self.row_group_sizes, 1):
            row_count += row_group_size
            if row_count >= min_row_count or stop == len(self.row_group_sizes):
                spans.append(Span(start, stop, line))
                start = stop
                line += row_count
                row_count = 0
        return spans

    def read(self, span: Span) -> Iterator[RawBlock]:
        line = span.first_line
        # Unbuffered, each column chunk of a remote object is fetched in one request.
        buffer_size = _LOCAL_BUFFER_BYTES if files.is_local(self.file.path) else 0
        with self.file.open() as stream:
            batches = pq.ParquetFile(
                stream,
                buffer_size=buffer_size,
                pre_buffer=False,
                page_checksum_verification=True,
            ).iter_batches(
                get_block_row_count(len(self.paths)),
                row_groups=range(span.start, span.stop),
                columns=sorted({path[0] for path in self.paths.values()}),
                use_threads=False,
            )
            for batch in batches:
                columns = {name: follow_path(batch, path) for name, path in self.paths.items()}
                lines = np.arange(line, line + len(batch))
                format_rows = functools.partial(format_rows_as_json, columns)
                yield RawBlock(columns, lines, format_rows, is_typed=True)
                line += len(batch)
