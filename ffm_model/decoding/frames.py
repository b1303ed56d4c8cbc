"""Takes frames and Python rows as raw blocks, so that they are decoded as files are."""

import functools
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, Sized
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.internals import create_dataframe_from_blocks

from ffm_model.config.errors import FfmError
from ffm_model.config.sections import normalize_name
from ffm_model.decoding.logical_types import is_pandas_extension, make_unconvertible, simplify
from ffm_model.decoding.nested import Path, find_paths, follow_path
from ffm_model.decoding.python_values import CONVERSION_ERRORS, convert_ndarray, convert_values
from ffm_model.decoding.raw import (
    ColumnSelection,
    RawBlock,
    find_columns,
    format_rows_as_json,
    replace_view_types,
)

# A pandas or Polars DataFrame, an Arrow Table or RecordBatch, or a mapping of names to columns.
Frame = Any

_BLOCK_ROWS = 32_768
_PANDAS_STRING = pd.StringDtype("pyarrow", na_value=np.nan)


def is_frame(data: Any) -> bool:
    """Whether `data` holds columns, rather than naming files."""
    has_columns = hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns")
    return has_columns or isinstance(data, Mapping)


def make_frame_type_error(data: Any) -> FfmError:
    """Returns the error for `data` that is neither a frame nor a path."""
    return FfmError(
        f"A {type(data).__name__} is not a frame. Give a pandas or Polars DataFrame, an Arrow "
        "Table, or a mapping of names to columns."
    )


def to_table(frame: Frame, selection: ColumnSelection | None = None) -> pa.Table:
    """Returns the columns of `selection` under the names that it gives them, or else every column.

    A column that cannot be converted is returned as unconvertible, and fails only when it is read.
    """
    if not is_frame(frame):
        raise make_frame_type_error(frame)
    columns = _list_columns(frame)
    if not selection:
        return _convert_columns(columns)
    names = [name for name, _ in columns]
    paths = _find_paths(selection, names, lambda index: to_array(columns[index][1]), "The frame")
    if not paths:  # Every column is optional and absent, so only the row count matters.
        return pa.table({"": pa.nulls(len(_convert_columns(columns)))})
    top_names = {path[0] for path in paths.values()}
    table = _convert_columns([column for column in columns if column[0] in top_names])
    return pa.table({name: _follow_path(table, path) for name, path in paths.items()})


def _list_columns(frame: Frame) -> list[tuple[str, Any]]:
    """Returns each column's name and its values, unconverted."""
    if isinstance(frame, Mapping | pd.DataFrame):
        return [(str(name), cells) for name, cells in frame.items()]
    if is_polars(frame):
        return [(series.name, series) for series in frame.iter_columns()]
    table = pa.table(frame)
    return list(zip(table.column_names, table.columns, strict=True))


def _convert_columns(columns: Sequence[tuple[str, Any]]) -> pa.Table:
    """Converts the columns whose rows line up with most others'. The rest are unconvertible."""
    problems = [_describe_non_column(cells) for _, cells in columns]
    usable = [cells for (_, cells), problem in zip(columns, problems, strict=True) if not problem]
    if columns and not usable:
        raise FfmError(f"Column {columns[0][0]!r} {problems[0]}.")
    row_count = statistics.mode(map(len, usable)) if usable else 0
    indexes = [cells.index for cells in usable if isinstance(cells, pd.Series)]
    index = next((index for index in indexes if len(index) == row_count), None)
    arrays = []
    for (_, cells), problem in zip(columns, problems, strict=True):
        problem = problem or _describe_misalignment(cells, row_count, index)
        arrays.append(make_unconvertible(row_count, problem) if problem else to_array(cells))
    return pa.table(arrays, [name for name, _ in columns])


def _describe_non_column(cells: Any) -> str | None:
    """Says why a mapping's value is not a sequence of rows, if it is not."""
    if isinstance(cells, Mapping):
        return "is a mapping, not a list. Pass the columns to pandas.DataFrame first"
    if isinstance(cells, Set | Iterator | pd.DataFrame):
        return f"is a {type(cells).__name__}. Give a list, with a value for each row"
    is_scalar = isinstance(cells, str | bytes) or getattr(cells, "ndim", 1) == 0
    if is_scalar or not isinstance(cells, Sized):
        return "is one value. Give a list, with one for each row"
    return None


def _describe_misalignment(cells: Any, row_count: int, index: pd.Index | None) -> str | None:
    if len(cells) != row_count:
        return (
            f"has {len(cells):,} values and another has {row_count:,}. The columns have different "
            "lengths: give each a value for every row"
        )
    if isinstance(cells, pd.Series) and not cells.index.equals(index):
        return "has another index than an earlier Series. Align them with pandas.DataFrame first"
    return None


def _find_paths(
    selection: ColumnSelection,
    names: Sequence[str],
    get_column: Callable[[int], pa.Array],
    origin: str,
) -> dict[str, Path]:
    """Converts only the columns that a dotted name could lead into, to learn their types."""
    prefixes = {
        normalize_name(column[:index])
        for column in selection.columns
        for index, character in enumerate(column)
        if character == "."
    }
    fields = [
        pa.field(name, get_column(index).type if normalize_name(name) in prefixes else pa.null())
        for index, name in enumerate(names)
    ]
    return find_paths(selection, fields, origin)


def _follow_path(table: pa.Table, path: Path) -> pa.Array | pa.ChunkedArray:
    column = table[path[0]]
    return follow_path({path[0]: column.combine_chunks()}, path) if len(path) > 1 else column


def read_frame(frame: Frame, selection: ColumnSelection, decimal: str | None) -> Iterator[RawBlock]:
    """Yields a frame's rows in order. Their lines count from 1."""
    line = 1
    for batch in to_table(frame, selection).to_batches(_BLOCK_ROWS):
        if len(batch):
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            yield _make_raw_block(columns, np.arange(line, line + len(batch)), decimal)
            line += len(batch)


def read_rows(
    rows: Sequence[Mapping[str, Any]], selection: ColumnSelection, decimal: str | None
) -> RawBlock:
    """Takes dicts as one block. A row that lacks a column which is not optional is malformed."""
    key_lists = {tuple(row) for row in rows}
    keys_by_name = {str(key): key for keys in key_lists for key in keys}
    names = list(keys_by_name)

    @functools.cache
    def get_column(name: str) -> pa.Array:
        key = keys_by_name.get(name, name)
        return to_array([row.get(key) for row in rows])

    all_optional = ColumnSelection(selection.columns, optional=frozenset(selection.columns))
    paths = _find_paths(all_optional, names, lambda index: get_column(names[index]), "A row")
    columns = {}
    malformed = {}
    for column in selection.columns:
        # A record that is None in all these rows has no members to find.
        path = paths.get(column) or tuple(column.split("."))
        columns[column] = follow_path({path[0]: get_column(path[0])}, path)
        key = keys_by_name.get(path[0], path[0])
        if column not in selection.optional and not all(key in keys for keys in key_lists):
            reason = f"the row has no {column!r}; give None for a missing value"
            malformed[reason] = np.array([key not in row for row in rows])
    block = _make_raw_block(columns, np.arange(1, len(rows) + 1), decimal)
    block.malformed = malformed
    return block


def make_result_frame(frame: Frame, keep: Sequence[str], added: Mapping[str, pa.Array]) -> Frame:
    """Returns a frame of the same type and index, with the columns to `keep` and those `added`."""
    if not keep:
        names = []
    elif isinstance(frame, pa.Table | pa.RecordBatch):
        names = frame.column_names
    else:
        names = list(frame if isinstance(frame, Mapping) else frame.columns)
    indices = list(find_columns(ColumnSelection(keep), list(map(str, names)), "The frame").values())
    if isinstance(frame, pd.DataFrame):
        result = _make_pandas_frame(added, frame.index)
        if not keep:
            return result
        return frame.iloc[:, indices].assign(**{name: result[name].array for name in added})
    if isinstance(frame, Mapping):
        arrays = {name: array.to_numpy(zero_copy_only=False) for name, array in added.items()}
        return {names[index]: frame[names[index]] for index in indices} | arrays
    if is_polars(frame):
        polars = sys.modules["polars"]
        kept = [frame[names[index]] for index in indices]
        return polars.DataFrame(kept + [polars.Series(name, added[name]) for name in added])
    kept_columns = {names[index]: frame.column(index) for index in indices}
    return type(frame).from_pydict(kept_columns | dict(added))


def _make_pandas_frame(columns: Mapping[str, pa.Array], index: pd.Index) -> pd.DataFrame:
    """Wraps strings and floats. pandas' own constructors take longer than scoring a row."""
    blocks = []
    for position, array in enumerate(columns.values()):
        if pa.types.is_string(array.type):
            values = pd.arrays.ArrowStringArray(array, dtype=_PANDAS_STRING)
        else:
            values = array.to_numpy(zero_copy_only=False, writable=True)[None]
        blocks.append((values, np.array([position])))
    return create_dataframe_from_blocks(blocks, index.view(), _make_names(tuple(columns)).view())


@functools.cache
def _make_names(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)


def convert_table(table: pa.Table, frame: Frame) -> Frame:
    """Returns `table` as a frame of the same type as `frame`."""
    if isinstance(frame, pd.DataFrame):
        return table.to_pandas()
    if isinstance(frame, Mapping):
        return {name: table[name].to_numpy() for name in table.column_names}
    if is_polars(frame):
        return sys.modules["polars"].from_arrow(table)
    return table


def is_polars(frame: Frame) -> bool:
    """Whether `frame` is a Polars DataFrame. It does not import Polars."""
    return "polars" in sys.modules and isinstance(frame, sys.modules["polars"].DataFrame)


def _make_raw_block(
    columns: dict[str, pa.Array], lines: np.ndarray, decimal: str | None
) -> RawBlock:
    return RawBlock(
        columns, lines, functools.partial(format_rows_as_json, columns), decimal=decimal
    )


def to_array(cells: Any) -> pa.Array | pa.ChunkedArray:
    """Converts a column of any library, or a list of Python values of any types. Never raises."""
    try:
        array = _convert_typed(cells)
    except CONVERSION_ERRORS:
        array = None
    if array is None:
        values = cells.to_list() if hasattr(cells, "to_list") else cells
        return convert_values(values if isinstance(values, list) else list(values))
    if is_pandas_extension(array.type):
        return simplify(_combine_chunks(array), "")
    plain_type = replace_view_types(array.type)
    return array if plain_type == array.type else array.cast(plain_type)


def _convert_typed(cells: Any) -> pa.Array | pa.ChunkedArray | None:
    """Converts a column whose container states its type. Returns None for Python objects."""
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    dtype = getattr(cells, "dtype", None)
    if dtype is None or str(dtype).lower() == "object":
        return None
    if isinstance(dtype, pd.CategoricalDtype):
        categorical = pd.Categorical(cells)
        categories = _combine_chunks(to_array(categorical.categories))
        codes = pa.array(categorical.codes, mask=categorical.codes < 0)
        return pa.DictionaryArray.from_arrays(codes, categories)
    if isinstance(cells, np.ndarray):
        return convert_ndarray(cells)
    if isinstance(cells, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return pa.array(cells, from_pandas=True)
    if hasattr(cells, "__arrow_c_stream__"):
        return pa.chunked_array(cells)
    return convert_ndarray(np.asarray(cells))


def _combine_chunks(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
