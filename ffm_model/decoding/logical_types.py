"""Reduces Arrow's many logical types to the few that `cells` converts to text or numbers.

Two extension types are ours. Both are `arrow.opaque`, which Parquet stores.

- A *mixed* column is a struct with a member for each type of its values, such as `7` and `"x"`.
  At most one member is valid in a row, so each value keeps its type.
- An *unconvertible* column stands for values that have no Arrow form. It fails only when read.
"""

import uuid
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.delays import SECONDS_PER_DAY
from ffm_model.config.errors import FfmError

_VENDOR = "ffm"
_MIXED = "mixed"
_PANDAS_EXTENSIONS = ("pandas.interval", "pandas.period")
_TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6}
_INTERVAL_LAYOUT = np.dtype([("months", "<i4"), ("days", "<i4"), ("nanoseconds", "<i8")])

# pandas registers its extension types at their first use. Until then, a Parquet file's periods
# would be read as integers.
pa.array(pd.PeriodIndex([], freq="D"))


def make_mixed(members: Sequence[pa.Array]) -> pa.Array:
    """Returns a mixed column, given `members` of equal length."""
    storage = pa.StructArray.from_arrays(members, list(map(str, range(len(members)))))
    return pa.opaque(storage.type, _MIXED, _VENDOR).wrap_array(storage)


def is_mixed(data_type: pa.DataType) -> bool:
    """Whether a type is that of a mixed column."""
    return _is_ours(data_type) and data_type.type_name == _MIXED


def get_members(column: pa.Array) -> list[pa.Array]:
    """Returns the members of a mixed column."""
    return list(column.storage.flatten())


def make_unconvertible(row_count: int, reason: str, is_null: np.ndarray | None = None) -> pa.Array:
    """Returns an unconvertible column. `reason` completes the sentence "Column 'x' ..."."""
    storage = pa.array(np.zeros(row_count, np.int8), mask=is_null)
    return pa.opaque(pa.int8(), reason, _VENDOR).wrap_array(storage)


def is_pandas_extension(data_type: pa.DataType) -> bool:
    """Whether a type, or a dictionary's value type, is pandas' interval or period."""
    if pa.types.is_dictionary(data_type):
        data_type = data_type.value_type
    return getattr(data_type, "extension_name", None) in _PANDAS_EXTENSIONS


def simplify(column: pa.Array, name: str) -> pa.Array:
    """Returns the same values in a plain type, a dictionary of text, or a mixed column.

    Durations become float64 seconds. UUIDs and pandas' intervals and periods become text.

    Raises:
        FfmError: The column called `name` is unconvertible, or has intervals of months.
    """
    data_type = column.type
    if pa.types.is_dictionary(data_type):
        values = simplify(column.dictionary, name)
        if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
            return pa.DictionaryArray.from_arrays(column.indices, values, safe=False)
        return values.take(column.indices)
    if isinstance(data_type, pa.BaseExtensionType):
        return _simplify_extension(column, name)
    if pa.types.is_union(data_type):
        return _union_to_mixed(column)
    if pa.types.is_run_end_encoded(data_type):
        return simplify(pc.run_end_decode(column), name)
    if pa.types.is_list_view(data_type) or pa.types.is_large_list_view(data_type):
        return make_lists(get_list_lengths(column), column.flatten())
    if pa.types.is_duration(data_type):
        return to_seconds(column)
    if pa.types.is_interval(data_type):
        return _interval_to_seconds(column, name)
    if pa.types.is_float16(data_type):  # By its shortest text, the float16 nearest 0.1 is 0.1.
        return pa.array(column.to_numpy(zero_copy_only=False).astype(str).astype(np.float64))
    return column


def to_seconds(column: pa.Array) -> pa.Array:
    """Returns durations, timestamps or dates as float64 seconds, equal in every unit."""
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    ticks = column.cast(pa.int64()).fill_null(0).to_numpy()
    if column.type.unit == "ns":  # A float64 holds only 104 days of nanoseconds exactly.
        microseconds, nanoseconds = np.divmod(ticks, 1000)
        seconds = microseconds / 1e6 + nanoseconds / 1e9
    else:
        seconds = ticks / _TICKS_PER_SECOND[column.type.unit]
    return pa.array(seconds, mask=np.asarray(column.is_null()))


def get_list_lengths(lists: pa.Array) -> np.ndarray:
    """Returns the length of each list, and 0 for null."""
    return np.asarray(pc.list_value_length(lists).fill_null(0))


def make_lists(lengths: Sequence[int] | np.ndarray, values: pa.Array) -> pa.Array:
    """Returns consecutive lists of `values`."""
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    return pa.ListArray.from_arrays(offsets, values)


def _is_ours(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.OpaqueType) and data_type.vendor_name == _VENDOR


def _simplify_extension(column: pa.Array, name: str) -> pa.Array:
    data_type = column.type
    if is_mixed(data_type):
        return column
    if _is_ours(data_type):
        raise FfmError(f"Column {name!r} {data_type.type_name}.")
    if data_type == pa.uuid():
        distinct = column.storage.dictionary_encode()
        texts = [str(uuid.UUID(bytes=value)) for value in distinct.dictionary.to_pylist()]
        return pa.array(texts, pa.string()).take(distinct.indices)
    if data_type == pa.bool8():
        return pc.not_equal(column.storage, 0)
    if is_pandas_extension(data_type):
        # The text that pandas writes to CSV. Beside a null, it would make integer bounds floats.
        is_valid = column.is_valid()
        texts = [str(value) for value in column.filter(is_valid).to_pandas()]
        all_null = pa.nulls(len(column), pa.string())
        return pc.replace_with_mask(all_null, is_valid, pa.array(texts, pa.string()))
    return simplify(column.storage, name)


def _union_to_mixed(column: pa.Array) -> pa.Array:
    row_count = len(column)
    # These buffers, unlike the array's properties of the same names, allow for a slice.
    rows = slice(column.offset, column.offset + row_count)
    type_codes = np.frombuffer(column.buffers()[1], np.int8)[rows]
    indices: np.ndarray = np.arange(row_count)
    if column.type.mode == "dense":
        indices = np.frombuffer(column.buffers()[2], np.int32, rows.stop)[rows]
    members = [
        column.field(index).take(pa.array(indices, mask=type_codes != type_code))
        for index, type_code in enumerate(column.type.type_codes)
    ]
    return make_mixed(members)


def _interval_to_seconds(column: pa.Array, name: str) -> pa.Array:
    end = column.offset + len(column)
    intervals = np.frombuffer(column.buffers()[1], _INTERVAL_LAYOUT, end)[column.offset :]
    is_null = np.asarray(column.is_null())
    if intervals["months"][~is_null].any():
        raise FfmError(
            f"Column {name!r} holds intervals of months, which have no fixed length. Convert it "
            "to a duration or a number."
        )
    nanoseconds = intervals["days"].astype(np.int64) * (SECONDS_PER_DAY * 10**9)
    nanoseconds += intervals["nanoseconds"]
    return to_seconds(pa.array(nanoseconds, pa.duration("ns"), mask=is_null))
