"""Converts the output of `recommend` to a frame."""

import contextlib

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ffm_model.decoding.frames import Frame, convert_table, is_frame, to_table
from ffm_model.storage import files
from pipelines.readers.spill import InputData


def read_result_frame(path: str, contexts: Frame, catalog: InputData) -> Frame:
    """Reads a Parquet file as a frame of the type of `contexts`.

    The file holds the kept columns as text. Each gets the type that it has in its input frame,
    unless Arrow cannot parse its text as that type, as for a list.
    """
    table = pq.ParquetFile(pa.BufferReader(files.read(path))).read()
    input_types = {
        field.name: field.type
        for data in (contexts, catalog)
        if is_frame(data)
        for field in to_table(data).schema
    }
    columns = {
        name: _restore_type(column, input_types.get(name))
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    return convert_table(pa.table(columns), contexts)


def _restore_type(column: pa.ChunkedArray, data_type: pa.DataType | None) -> pa.ChunkedArray:
    if data_type is None or not pa.types.is_string(column.type):
        return column
    if pa.types.is_dictionary(data_type):
        data_type = data_type.value_type
    with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return pc.if_else(pc.equal(column, ""), None, column).cast(data_type)
    return column
