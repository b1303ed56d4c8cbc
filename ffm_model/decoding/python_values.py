"""Converts Python values to Arrow, each by its own type.

Arrow alone infers one type for the whole list, so that `True` beside `2.5` would become `1.0`.
"""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ffm_model.decoding.logical_types import make_lists, make_mixed, make_unconvertible

CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)

_NULL_TYPES = {type(None), type(pd.NA), type(pd.NaT)}
_LIST_TYPES = (list, tuple, set, frozenset, np.ndarray)
_ARROW_TIME_UNITS = ("s", "ms", "us", "ns")


def convert_values(values: Sequence[Any]) -> pa.Array:
    """Returns an array of any values: a mixed one if they have several types. Never raises."""
    value_types = set(map(type, values)) - _NULL_TYPES
    if value_types == {str, float}:  # pandas marks a missing string with NaN.
        with contextlib.suppress(*CONVERSION_ERRORS):
            return pa.array(values, pa.string(), from_pandas=True)
    if any(issubclass(value_type, _LIST_TYPES) for value_type in value_types):
        return _convert_lists(values)
    if len(value_types) <= 1:
        return _convert_one_type(values)
    members = [
        _convert_one_type([value if type(value) is value_type else None for value in values])
        for value_type in sorted(value_types, key=repr)
    ]
    members = [member for member in members if member.null_count < len(member)]
    if len(members) <= 1:  # The other types had only NaN.
        return members[0] if members else pa.nulls(len(values))
    return make_mixed(members)


def convert_ndarray(array: np.ndarray) -> pa.Array:
    """Returns a vector that has a NumPy type other than `object`."""
    if array.dtype.kind in "mM" and np.datetime_data(array.dtype)[0] not in _ARROW_TIME_UNITS:
        is_date = array.dtype == "datetime64[D]"
        array = array if is_date else array.astype(f"{array.dtype.char}8[s]")
    return pa.array(array, from_pandas=True)


def _convert_lists(values: Sequence[Any]) -> pa.Array:
    """A value that is not a list counts as a list of one, and a null as an empty one."""
    lists = [_as_list(value) for value in values]
    lengths = list(map(len, lists))
    arrays = [items for items in lists if len(items)]
    dtypes = {getattr(items, "dtype", None) for items in arrays}
    if len(dtypes) == 1 and dtypes.isdisjoint([None, np.dtype(object)]):
        with contextlib.suppress(*CONVERSION_ERRORS):
            return make_lists(lengths, convert_ndarray(np.concatenate(arrays)))
    return make_lists(lengths, convert_values(list(itertools.chain.from_iterable(lists))))


def _as_list(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.atleast_1d(value)
    if isinstance(value, _LIST_TYPES):
        return value
    is_null = type(value) in _NULL_TYPES or (isinstance(value, float) and np.isnan(value))
    return () if is_null else (value,)


def _convert_records(values: Sequence[Any]) -> pa.Array:
    is_null = _find_nulls(values)
    records: list[Mapping[Any, Any]] = [
        {} if type(value) in _NULL_TYPES else value for value in values
    ]
    keys = list(dict.fromkeys(itertools.chain.from_iterable(records)))
    if not keys:
        return make_unconvertible(len(values), "holds empty records, not text or numbers", is_null)
    members = [convert_values([record.get(key) for record in records]) for key in keys]
    names = [str(key).encode(errors="backslashreplace").decode() for key in keys]
    return pa.StructArray.from_arrays(members, names, mask=pa.array(is_null))


def _find_nulls(values: Sequence[Any]) -> np.ndarray:
    return np.array([type(value) in _NULL_TYPES for value in values], bool)


def _convert_one_type(values: Sequence[Any]) -> pa.Array:
    """Converts scalars or records of one type, and nulls."""
    first = next((value for value in values if type(value) not in _NULL_TYPES), None)
    if isinstance(first, Mapping):
        return _convert_records(values)
    with contextlib.suppress(*CONVERSION_ERRORS):
        if isinstance(first, np.timedelta64 | np.datetime64):  # Their units may differ.
            null = type(first)("NaT", "s")
            return convert_ndarray(
                np.array([null if type(value) in _NULL_TYPES else value for value in values])
            )
        return pa.array(values, from_pandas=True)
    value_type: Any = type(first)
    if value_type.__str__ is object.__str__ and value_type.__repr__ is object.__repr__:
        reason = f"holds {value_type.__name__} objects. Convert them to text or numbers"
        return make_unconvertible(len(values), reason, _find_nulls(values))
    # These include integers of over 64 bits. A lone surrogate stays invalid, and rejects its row.
    texts = [
        None if type(value) in _NULL_TYPES else str(value).encode(errors="surrogatepass")
        for value in values
    ]
    encoded = pa.array(texts, pa.binary())
    try:
        return encoded.cast(pa.string())
    except pa.ArrowInvalid:
        return encoded
