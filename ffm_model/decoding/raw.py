"""Undecoded rows, and the matching of a schema's columns to an input's."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ffm_model.config.base import format_suggestion
from ffm_model.config.errors import FfmError, MissingColumnError
from ffm_model.config.sections import normalize_name
from ffm_model.decoding.logical_types import get_list_lengths, get_members, is_mixed

_PLAIN_TYPES = {pa.string_view().id: pa.string(), pa.binary_view().id: pa.binary()}


@dataclasses.dataclass(frozen=True)
class ColumnSelection:
    """The columns to read from an input.

    Attributes:
        columns: All of them, in order.
        numeric: Those that hold numbers, and so may show the decimal mark.
        label: The schema's label and weight columns, which a file to score may leave out.
        optional: Those that the input may lack.
        fields: Those that only fields read, so that `optional: true` would apply to them.
    """

    columns: Sequence[str]
    numeric: Sequence[str] = ()
    label: Sequence[str] = ()
    optional: frozenset[str] = frozenset()
    fields: frozenset[str] = frozenset()

    @property
    def includes_label(self) -> bool:
        """Whether the label is read."""
        return bool(self.label) and self.label[0] in self.columns


@dataclasses.dataclass
class RawBlock:
    """Consecutive rows of one file, as the file holds them.

    Attributes:
        columns: An array of any type for each selected column that the file has, null in
            malformed rows.
        lines: Each row's line number, or record number in a binary format.
        get_row_texts: Returns the text of the rows at the given indices.
        malformed: For each reason, a mask of the rows that could not be split into cells.
        decimal: The file's decimal mark, where it is known.
        is_typed: Whether the columns' types are stored in the file.
    """

    columns: dict[str, pa.Array]
    lines: np.ndarray
    get_row_texts: Callable[[np.ndarray], list[str]]
    malformed: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    decimal: str | None = None
    is_typed: bool = False


def find_columns(selection: ColumnSelection, names: Sequence[str], origin: str) -> dict[str, int]:
    """Returns the index in `names` of each selected column. `origin` names the input in errors.

    An exact match takes precedence over one that ignores case.
    """
    exact: dict[str, list[int]] = {}
    folded: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        exact.setdefault(name.strip(), []).append(index)
        folded.setdefault(normalize_name(name), []).append(index)
    matches = {
        column: exact.get(column) or folded.get(normalize_name(column), [])
        for column in selection.columns
    }
    absent = [column for column in matches if not (matches[column] or column in selection.optional)]
    if absent:
        message = (
            f"{origin} has no column {', '.join(map(repr, absent[:8]))}."
            f"{format_suggestion(absent[0], list(names))} Its columns are {_format_names(names)}. "
            "Correct the name, or add the column to the file."
        )
        if selection.fields.issuperset(absent):
            message += " If some files lack it, train with `optional: true` on its field."
        raise MissingColumnError(message)
    for column, indices in matches.items():
        if len(indices) > 1:
            raise FfmError(f"{origin} has {len(indices)} columns named {column!r}. Rename one.")
    return {column: indices[0] for column, indices in matches.items() if indices}


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in names[:50]) + (", ..." if len(names) > 50 else "")


def format_rows_as_json(columns: dict[str, pa.Array], indices: np.ndarray) -> list[str]:
    """Returns the chosen rows of a binary format as JSON objects."""
    cells = [to_python(column.take(indices)) for column in columns.values()]
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True))
    return [json.dumps(row, ensure_ascii=False, default=_format_value) for row in rows]


def to_python(column: pa.Array) -> list[Any]:
    """Returns a column's values for display, with each mixed value as itself."""
    data_type = column.type
    if is_mixed(data_type):
        rows = zip(*map(to_python, get_members(column)), strict=True)
        return [next((value for value in row if value is not None), None) for row in rows]
    if pa.types.is_timestamp(data_type):  # Python's datetime cannot hold nanoseconds.
        return list(column.cast(pa.string()).to_pylist())
    if is_list(data_type):
        items = iter(to_python(column.flatten()))
        values: list[Any] = [list(itertools.islice(items, n)) for n in get_list_lengths(column)]
    elif pa.types.is_struct(data_type) and data_type.num_fields:
        rows = zip(*map(to_python, column.flatten()), strict=True)
        values = [dict(zip(data_type.names, row, strict=True)) for row in rows]
    else:
        return list(column.to_pylist(maps_as_pydicts="lossy"))
    validity = column.is_valid().to_pylist()
    return [value if is_valid else None for value, is_valid in zip(values, validity, strict=True)]


def _format_value(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def is_list(data_type: pa.DataType) -> bool:
    """Whether cells of a type are lists. A map is not one."""
    list_types = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    return isinstance(data_type, list_types) and not pa.types.is_map(data_type)


def replace_view_types(data_type: pa.DataType) -> pa.DataType:
    """Returns the type with plain text for views of text, which few of Arrow's functions take."""
    if is_list(data_type) and data_type.value_type.id in _PLAIN_TYPES:
        return pa.list_(_PLAIN_TYPES[data_type.value_type.id])
    if pa.types.is_dictionary(data_type) and data_type.value_type.id in _PLAIN_TYPES:
        return pa.dictionary(pa.int32(), _PLAIN_TYPES[data_type.value_type.id])
    return _PLAIN_TYPES.get(data_type.id, data_type)
