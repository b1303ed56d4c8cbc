"""Writes scores as CSV, TSV or Parquet."""

import io
import os
from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ffm_model.config.errors import FfmError
from ffm_model.config.packing import NUMBER_PATTERN
from ffm_model.decoding.cells import as_display_text
from ffm_model.decoding.logical_types import is_mixed
from ffm_model.inference.predictor import REASON, Predictor
from ffm_model.storage import files
from pipelines.readers.read import BlockPosition, ReadBlock
from pipelines.readers.row_statistics import RowStatistics

# Against CSV injection: a spreadsheet evaluates a cell that matches _FORMULA but not _HARMLESS.
_FORMULA = r"^[=@+\-\t\r]"
_HARMLESS = rf"^({NUMBER_PATTERN}|-[\w-]*)$"
_NEEDS_QUOTES = '[",;\t\r\n]'


class ScoreWriter:
    """Writes part files in the format that `extension` names, and concatenates them.

    The columns are `leading_columns`, `score_name` and `reason`.
    """

    def __init__(self, extension: str, leading_columns: Sequence[str], score_name: str) -> None:
        self._is_parquet = extension == ".parquet"
        self._extension = extension if extension in (".parquet", ".tsv") else ".csv"
        self._delimiter = "\t" if extension == ".tsv" else ","
        self._names = [*leading_columns, score_name, REASON]
        header_cells = [pa.array([name]).dictionary_encode() for name in self._names]
        self._header = self._format_lines(header_cells)

    def write_scores(
        self, directory: str, predictors: list[Predictor], read: ReadBlock
    ) -> tuple[BlockPosition, str, RowStatistics]:
        """Scores a block and writes it as one part. Returns its position, path and row counts."""
        scores, reasons = predictors[0].score_block(read.decoded).values()
        typed_columns = {}
        if read.raw.is_typed and self._is_parquet:
            # A column that Parquet cannot store in its input type is written as text.
            typed_columns = {
                name: column
                for name, column in read.raw.columns.items()
                if name in read.decoded.kept and _has_parquet_type(column.type)
            }
        kept_columns = read.decoded.kept | typed_columns
        columns = [*kept_columns.values(), scores, reasons.dictionary_encode()]
        path = self.write_part(directory, str(read.position), columns, typed_columns.keys())
        return read.position, path, read.compute_statistics()

    def write_part(
        self,
        directory: str,
        part_name: str,
        columns: list[pa.Array],
        typed_names: Collection[str] = (),
    ) -> str:
        """Writes one part, and returns its path.

        A dictionary array is written as text, unless `typed_names` has its name.
        """
        if self._is_parquet:
            data = self._format_parquet(columns, typed_names)
        else:
            data = self._header + self._format_lines(columns)
        path = files.join(directory, f"part-{part_name}{self._extension}")
        files.write(path, data)
        return path

    def concatenate_parts(self, paths: Sequence[str], output: str) -> None:
        """Streams the parts at `paths` into one file, which atomically replaces `output`."""
        with files.stage_file(output) as staging_path, open(staging_path, "wb") as file:
            if self._is_parquet:
                schema = _unify_schemas(paths)
                with pq.ParquetWriter(file, schema) as writer:
                    for path in paths:
                        table = pq.ParquetFile(pa.BufferReader(files.read(path))).read()
                        writer.write_table(_cast_table(table, schema))
            else:
                file.write(self._header)
                for path in paths:
                    file.write(files.read(path)[len(self._header) :])

    def _format_parquet(self, columns: list[pa.Array], typed_names: Collection[str]) -> bytes:
        arrays = []
        for name, column in zip(self._names, columns, strict=True):
            is_text = isinstance(column, pa.DictionaryArray) and name not in typed_names
            arrays.append(column.cast(pa.string()) if is_text else column)
        buffer = io.BytesIO()
        pq.write_table(pa.table(arrays, self._names), buffer)
        return buffer.getvalue()

    def _format_lines(self, columns: list[pa.Array]) -> bytes:
        """Returns delimited lines. Arrow's CSV writer would quote either every string or none."""
        if not len(columns[0]):
            return b""
        cells = [
            _escape_cells(column.dictionary).take(column.indices)
            if isinstance(column, pa.DictionaryArray)
            else column.cast(pa.string())
            for column in columns
        ]
        lines = pc.binary_join_element_wise(*cells, self._delimiter, null_handling="replace")
        text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
        return bytes(text[0].as_buffer()) + b"\n"


def check_output(output: str, inputs: list[str], shards: bool) -> str:
    """Returns `output` with symbolic links resolved.

    Raises:
        FfmError: `output` is one of the `inputs`, or it exists and is not a regular file, or it
            exists and `shards` is set.
    """
    is_regular_file = not files.is_directory(output)
    if files.is_local(output):
        output = os.path.realpath(output)
        inputs = [os.path.realpath(path) for path in inputs]
        is_regular_file = os.path.isfile(output)
    if output in inputs:
        raise FfmError(f"{output} is also an input. Choose another output.")
    if files.exists(output) and (shards or not is_regular_file):
        raise FfmError(
            f"{output} exists, and only a regular file is replaced. Choose another output."
        )
    return output


def _escape_cells(cells: pa.Array) -> pa.Array:
    """Prefixes formulas with an apostrophe, and quotes the cells that need it."""
    is_formula = pc.and_not(
        pc.match_substring_regex(cells, _FORMULA), pc.match_substring_regex(cells, _HARMLESS)
    )
    cells = pc.if_else(is_formula, pc.binary_join_element_wise("'", cells, ""), cells)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(cells, _NEEDS_QUOTES), quoted, cells)


def _has_parquet_type(data_type: pa.DataType) -> bool:
    """False if a type is or contains a mixed type, a union or an interval (Avro's duration)."""
    if is_mixed(data_type) or pa.types.is_union(data_type) or pa.types.is_interval(data_type):
        return False
    members = map(data_type.field, range(data_type.num_fields))
    return all(_has_parquet_type(member.type) for member in members)


def _unify_schemas(paths: Sequence[str]) -> pa.Schema:
    """Returns each column's common type over the Parquet files, or string if it has none."""
    schemas = set()
    for path in paths:
        with files.report_errors(f"read {path}"), files.open_file(path) as file:
            schemas.add(pq.read_schema(file))
    fields = []
    for variants in zip(*schemas, strict=True):
        column_schemas = [pa.schema([field]) for field in variants]
        try:
            fields += pa.unify_schemas(column_schemas, promote_options="permissive")
        except pa.ArrowException:
            fields.append(variants[0].with_type(pa.string()))
    return pa.schema(fields)


def _cast_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = []
    for field, column in zip(schema, table.columns, strict=True):
        needs_text = field.type == pa.string() and column.type not in (pa.string(), pa.null())
        columns.append(
            as_display_text(column.combine_chunks(), field.name) if needs_text else column
        )
    return pa.table(columns, schema.names).cast(schema, safe=False)
