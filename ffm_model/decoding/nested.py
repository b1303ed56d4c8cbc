"""Finds the columns that dotted paths name in nested records."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.sections import normalize_name
from ffm_model.decoding.logical_types import get_list_lengths, get_members, is_mixed, make_mixed
from ffm_model.decoding.raw import ColumnSelection, find_columns, is_list, replace_view_types

Path = tuple[str, ...]


def list_columns(fields: Iterable[pa.Field]) -> list[str]:
    """Names every column that is not itself a record, such as `user.id`."""
    leaves = [path for path, data_type in _walk_fields(fields) if not _list_members(data_type)]
    return list(dict.fromkeys(map(".".join, leaves)))


def find_paths(
    selection: ColumnSelection, fields: Sequence[pa.Field], origin: str
) -> dict[str, Path]:
    """Returns the path of each selected column. `origin` names the input in errors.

    A top-level name with a dot in it takes precedence over a nested path that reads the same.
    """
    paths: list[Path] = [(field.name,) for field in fields]
    dotted_names = {field.name for field in fields}
    for path, data_type in _walk_fields(fields):
        candidates = [path]
        if pa.types.is_map(data_type):  # Any key can follow a map's name.
            prefix = ".".join(path) + "."
            candidates += [
                (*path, name[len(prefix) :])
                for name in selection.columns
                if normalize_name(name).startswith(normalize_name(prefix))
            ]
        paths += [candidate for candidate in candidates if ".".join(candidate) not in dotted_names]
        dotted_names.update(map(".".join, candidates))
    indices = find_columns(selection, list(map(".".join, paths)), origin)
    return {name: paths[index] for name, index in indices.items()}


def follow_path(columns: Mapping[str, pa.Array] | pa.RecordBatch, path: Path) -> pa.Array:
    """Returns the values at a path. Below a list of records, each is a list."""
    values = _descend(columns[path[0]], path[1:])
    plain_type = replace_view_types(values.type)
    return values if plain_type == values.type else values.cast(plain_type)


def _descend(values: pa.Array, path: Path) -> pa.Array:
    if not path:
        return values
    if is_mixed(values.type):
        return make_mixed([_descend(member, path) for member in get_members(values)])
    if pa.types.is_struct(values.type) and values.type.get_field_index(path[0]) >= 0:
        return _descend(pc.struct_field(values, [path[0]]), path[1:])
    if pa.types.is_map(values.type):
        return _descend(_look_up_key(values, path[0]), path[1:])
    if not is_list(values.type):
        return pa.nulls(len(values))
    items = _descend(values.flatten(), path)
    offsets = _get_offsets(values)
    if is_list(items.type):  # Lists within a list are concatenated.
        offsets = _get_offsets(items)[offsets]
        items = items.flatten()
    return pa.ListArray.from_arrays(offsets, items)


def _look_up_key(maps: pa.MapArray, key: str) -> pa.Array:
    """Returns each map's value for `key`. Arrow's `map_lookup` crashes on a union's values."""
    offsets = maps.offsets.to_numpy()
    is_key = pc.equal(maps.keys[offsets[0] : offsets[-1]].cast(pa.string()), key)
    matches = offsets[0] + np.flatnonzero(is_key)
    item_indices = np.full(len(maps), -1)
    item_indices[np.searchsorted(offsets, matches, side="right") - 1] = matches
    return maps.items.take(pa.array(item_indices, mask=item_indices < 0))


def _get_offsets(lists: pa.Array) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(get_list_lengths(lists))])


def _list_members(data_type: pa.DataType) -> list[pa.Field]:
    """Returns the members of a record, or of the records in a list or a mixed column."""
    while is_list(data_type):
        data_type = data_type.value_type
    if is_mixed(data_type):
        return [field for member in data_type.storage_type for field in _list_members(member.type)]
    return list(data_type) if pa.types.is_struct(data_type) else []


def _walk_fields(
    fields: Iterable[pa.Field], parent: Path = ()
) -> Iterator[tuple[Path, pa.DataType]]:
    for field in fields:
        path = (*parent, field.name)
        yield path, field.type
        yield from _walk_fields(_list_members(field.type), path)


def flatten_lists(values: Any) -> Iterator[Any]:
    """Yields the values of lists within lists."""
    for value in values:
        yield from flatten_lists(value) if isinstance(value, list) else [value]


def follow_json_path(value: Any, path: Sequence[str]) -> Any:
    """Returns what is at a path in a parsed JSON value. Below a list of records, it is a list."""
    if not path:
        return value
    if isinstance(value, list):
        members = flatten_lists(follow_json_path(item, path) for item in value)
        return [member for member in members if member is not None]
    return follow_json_path(value.get(path[0]), path[1:]) if isinstance(value, dict) else None
