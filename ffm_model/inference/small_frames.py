"""Takes a small frame as lists of Python values, which are scored as a request's are.

Converting a column to Arrow and decoding it has a fixed cost, which exceeds that of scoring a row.
"""

import itertools
from collections.abc import Iterable, Sequence, Set
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ffm_model.config.sections import normalize_name
from ffm_model.decoding.frames import Frame, is_polars
from ffm_model.inference.pandas_internals import iterate_column_arrays

_MAX_ROWS = 16
_PLAIN_TYPES = {str, float, int, bool, type(None)}
_LIST_TYPES = {list, tuple}
# The types whose values convert to Python without loss. A float32, for one, is read as its text.
_INTEGER_TYPES = [f"{prefix}Int{bits}" for prefix in ("", "U") for bits in (8, 16, 32, 64)]
_EXACT_POLARS_TYPES = {"Boolean", "Float64", "Null", "String", *_INTEGER_TYPES}
_EXACT_ARROW_TYPE_IDS = {
    pa.type_for_alias(name.lower()).id
    for name in ("bool", "float64", "null", "string", "large_string", *_INTEGER_TYPES)
}


def read_small_frame(
    frame: Frame, columns: Sequence[str], optional_columns: Set[str] = frozenset()
) -> list[Sequence[Any]] | None:
    """Returns the values of `columns`, or None if the frame must be decoded as a block.

    It must have a few rows, those exact names, and only strings, numbers, booleans and nulls.
    """
    values_by_name = _convert_columns(frame)
    absent_columns = set(columns).difference(values_by_name)
    if not absent_columns <= optional_columns or _may_match(absent_columns, values_by_name):
        return None
    lists = [values_by_name[column] for column in columns if column not in absent_columns]
    if not set(map(type, lists)) <= _LIST_TYPES:
        return None
    row_counts = set(map(len, lists))
    if len(row_counts) != 1 or not 0 < max(row_counts) <= _MAX_ROWS:
        return None
    values = list(itertools.chain.from_iterable(lists))
    if not set(map(type, values)) <= _PLAIN_TYPES:
        return None
    try:
        "".join(value for value in values if type(value) is str).encode()
    except UnicodeEncodeError:
        return None
    nulls = [None] * max(row_counts)
    return [values_by_name.get(column, nulls) for column in columns]


def _may_match(columns: Set[str], names: Iterable[Any]) -> bool:
    """Whether one of `names` could be one of `columns` in another case, or a record with it."""

    def get_root_name(name: Any) -> str:
        return normalize_name(str(name)).partition(".")[0].strip()

    root_names = set(map(get_root_name, columns))
    return bool(columns) and not root_names.isdisjoint(map(get_root_name, names))


def _convert_columns(frame: Frame) -> dict[Any, Any]:
    """Returns a small frame's columns as lists, or None for each whose type is not exact."""
    if isinstance(frame, dict):
        return frame
    if isinstance(frame, pd.DataFrame) and len(frame) <= _MAX_ROWS:
        names = frame.columns.tolist()
        lists = list(map(_convert_pandas_array, iterate_column_arrays(frame)))
    elif isinstance(frame, pa.Table | pa.RecordBatch) and len(frame) <= _MAX_ROWS:
        names = frame.schema.names
        lists = list(map(_convert_arrow_array, frame.columns))
    elif is_polars(frame) and len(frame) <= _MAX_ROWS:
        names = frame.columns
        lists = list(map(_convert_polars_series, frame.get_columns()))
    else:
        return {}
    values_by_name = dict(zip(names, lists, strict=True))
    return values_by_name if len(values_by_name) == len(names) else {}


def _convert_pandas_array(array: Any) -> list[Any] | None:
    if isinstance(array, np.ndarray):
        return array.tolist() if array.dtype.kind in "biuO" or array.dtype == np.float64 else None
    if isinstance(array, pd.Categorical):
        return list(map(array.__getitem__, range(len(array))))
    if isinstance(array, pd.arrays.ArrowExtensionArray):
        return _convert_arrow_array(array.__arrow_array__())
    return None


def _convert_arrow_array(array: pa.Array | pa.ChunkedArray) -> list[Any] | None:
    return array.to_pylist() if array.type.id in _EXACT_ARROW_TYPE_IDS else None


def _convert_polars_series(series: Any) -> list[Any] | None:
    return series.to_list() if type(series.dtype).__name__ in _EXACT_POLARS_TYPES else None
