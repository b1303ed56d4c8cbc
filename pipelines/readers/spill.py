"""Spills a data frame to a temporary Parquet file, so that commands only have to read files."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ffm_model.config.errors import FfmError
from ffm_model.decoding.frames import Frame, is_frame, make_frame_type_error, to_table
from ffm_model.decoding.logical_types import make_unconvertible, simplify
from ffm_model.storage import files
from pipelines.readers.listing import Patterns

# One or more paths, patterns or directories; or a pandas, Polars or Arrow frame.
InputData = Patterns | Frame

_ROW_GROUP_SIZE = 32_768


@contextlib.contextmanager
def spill_if_frame(data: InputData, directory: str) -> Iterator[Patterns]:
    """Yields the patterns in `data`, or for a frame the path of a temporary file in `directory`."""
    if not is_frame(data):
        patterns: list[Any] = (
            list(data) if isinstance(data, list | tuple | set | Iterator) else [data]
        )
        for pattern in patterns:
            if not isinstance(pattern, str | os.PathLike):
                raise make_frame_type_error(pattern)
        yield patterns
        return
    path = files.join(files.make_directory(directory), f"frame-{uuid.uuid4().hex[:12]}.parquet")
    table = to_table(data)
    table = pa.table([_make_writable(column) for column in table.columns], table.column_names)
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, _ROW_GROUP_SIZE)
    try:
        files.write(path, memoryview(sink.getvalue()))
        del sink
        yield path
    finally:
        files.remove(path)


def _make_writable(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Returns a column that Parquet can store, or else a placeholder that fails when read."""
    if _is_writable(column.type):
        return column
    with contextlib.suppress(FfmError):
        simplified = simplify(column.combine_chunks(), "")
        if _is_writable(simplified.type):
            return simplified
    reason = f"holds {column.type!s:.200}. Convert it to text or numbers"
    return make_unconvertible(len(column), reason)


def _is_writable(data_type: pa.DataType) -> bool:
    if pa.types.is_dictionary(data_type):  # Parquet rejects these only when it writes rows.
        value_type = data_type.value_type
        if pa.types.is_nested(value_type) or isinstance(value_type, pa.BaseExtensionType):
            return False
    try:
        pq.ParquetWriter(pa.MockOutputStream(), pa.schema({"": data_type})).close()
    except pa.ArrowException:
        return False
    return True
