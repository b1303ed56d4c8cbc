"""The stored form of the tables of joins and aggregates.

A table is a directory of Parquet files with the same columns: the string `key`, and each column
that the table fills, as string or float64. No key repeats. A missing value is "" or NaN.
"""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from ffm_model.config.tables import KEY_COLUMN, Table
from ffm_model.storage import files


def make_arrow_schema(table: Table) -> pa.Schema:
    """Returns the columns of a table's files."""
    types = dict.fromkeys([KEY_COLUMN, *table.text_columns], pa.large_string())
    return pa.schema(types | dict.fromkeys(table.numeric_columns, pa.float64()))


def write_partition(directory: str, table: Table, index: int, rows: pa.Table) -> None:
    """Writes one of a table's files under `directory`, which holds all the tables."""
    table_directory = files.make_directory(files.join(directory, table.directory_name))
    sink = pa.BufferOutputStream()
    pq.write_table(rows.cast(make_arrow_schema(table)), sink, compression="zstd")
    files.write(files.join(table_directory, f"{index:05}.parquet"), memoryview(sink.getvalue()))


def read_table(directory: str, table: Table) -> pa.Table:
    """Reads a table from a run's TABLES_DIR or a model's MODEL_TABLES_DIR."""
    table_directory = files.join(directory, table.directory_name)
    partitions = [
        pq.ParquetFile(pa.BufferReader(files.read(files.join(table_directory, name)))).read()
        for name in files.list_directory(table_directory)
        if name.endswith(".parquet")
    ]
    return pa.concat_tables(partitions)


def copy_tables(tables: Iterable[Table], source_directory: str, target_directory: str) -> None:
    """Copies the files of some tables."""
    for table in tables:
        source = files.join(source_directory, table.directory_name)
        target = files.join(files.make_directory(target_directory), table.directory_name)
        files.remove(target)
        files.copy(source, target)
