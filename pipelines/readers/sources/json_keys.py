"""The keys of a block of JSON lines: their paths, spellings and Arrow types."""

import collections
import functools
import json
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ffm_model.config.sections import normalize_name
from ffm_model.decoding.nested import Path
from pipelines.readers.sources import _json_scan as scan

BIG_INTEGER_TYPE = pa.decimal256(76, 0)
# Keys nested deeper than this are not listed as columns.
_MAX_LISTED_DEPTH = 32
# The first entry whose bits cover a key's value types gives its Arrow type.
_SCALAR_TYPES = {
    scan.STRING: pa.string(),
    scan.BOOLEAN: pa.bool_(),
    scan.INTEGER | scan.LONG_INTEGER: pa.int64(),
    scan.INTEGER | scan.FLOAT: pa.float64(),
    scan.INTEGER | scan.LONG_INTEGER | scan.BIG_INTEGER: BIG_INTEGER_TYPE,
}


class KeyNode:
    """One key in every row of a block. The root stands for the rows themselves.

    A key has several `indices` in the node table if rows escape its characters differently.
    """

    def __init__(self, data: np.ndarray, table: np.ndarray, indices: Sequence[int]) -> None:
        self._data = data
        self._table = table
        self._indices = indices

    @property
    def has_big_integers(self) -> bool:
        """Whether any key of the block has an integer that an int64 may not hold."""
        return bool((self._table[:, scan.TYPES] & scan.BIG_INTEGER).any())

    def list_columns(self, path: Path = (), depth: int = 0) -> Iterator[str]:
        """Yields the dotted name of each key that has no members, in order of appearance."""
        if depth > _MAX_LISTED_DEPTH:
            return
        if path and not self._children:
            yield ".".join(path)
        for key, child in self._children.items():
            yield from child.list_columns(path if key is None else (*path, key), depth + 1)

    def find_paths(self, column: str) -> list[Path]:
        """Returns every path that matches a dotted `column`, ignoring case and outer spaces.

        Exact spellings come first, and a key that contains a dot precedes a nested key.
        """
        paths = set(self._match_paths(column.split(".")))
        return sorted(paths, key=lambda path: (".".join(path) != column, len(path), path))

    def get_arrow_type(self, paths: Sequence[Path]) -> pa.DataType | None:
        """Returns a type with only the members on `paths`, or None if no type fits every row."""
        value_types = int(np.bitwise_or.reduce(self._table[self._indices, scan.TYPES]))
        if value_types == scan.ARRAY:
            item_type = self._children[None].get_arrow_type(paths)
            return None if item_type is None else pa.list_(item_type)
        if not any(paths):
            matches = (dtype for bits, dtype in _SCALAR_TYPES.items() if not value_types & ~bits)
            return next(matches, None)
        if value_types != scan.OBJECT or not all(paths):
            return None
        member_paths = collections.defaultdict(list)
        for path in paths:
            member_paths[path[0]].append(path[1:])
        members = {
            key: self._children[key].get_arrow_type(suffixes)
            for key, suffixes in member_paths.items()
        }
        if any(dtype is None for dtype in members.values()):
            return None
        return pa.struct(members)

    def _match_paths(self, segments: list[str]) -> Iterator[Path]:
        if not segments:
            yield ()
            return
        if items := self._children.get(None):
            yield from items._match_paths(segments)
        for count in range(1, len(segments) + 1):
            for key in self._spellings.get(normalize_name(".".join(segments[:count])), ()):
                for suffix in self._children[key]._match_paths(segments[count:]):
                    yield key, *suffix

    @functools.cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings = collections.defaultdict(list)
        for key in self._children:
            if key is not None:
                spellings[normalize_name(key)].append(key)
        return spellings

    @functools.cached_property
    def _children(self) -> dict[str | None, "KeyNode"]:
        """Maps each member's key to its node, and None to the node of an array's items."""
        children = []
        for index in self._indices:
            child = self._table[index, scan.FIRST_CHILD]
            while child:
                children.append(child)
                child = self._table[child, scan.NEXT_SIBLING]
        indices = collections.defaultdict(list)
        for child in sorted(children):
            start, stop = self._table[child, [scan.KEY_START, scan.KEY_STOP]]
            indices[_decode_key(self._data[start:stop].tobytes())].append(child)
        return {key: KeyNode(self._data, self._table, group) for key, group in indices.items()}


def scan_keys(lines: pa.LargeBinaryArray) -> tuple[KeyNode, np.ndarray]:
    """Returns the keys of the lines that hold one balanced object, and a mask of those lines."""
    _, offset_buffer, data_buffer = lines.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[lines.offset :][: len(lines) + 1]
    data = np.frombuffer(data_buffer or b"", np.uint8)
    # Numba would compile the scan again for each combination of these flags.
    offsets.setflags(write=False)
    data.setflags(write=False)
    table, is_object = scan.scan_lines(data, offsets)
    if not is_object.all():
        return scan_keys(lines.filter(is_object))[0], is_object
    return KeyNode(data, table, [0]), is_object


def _decode_key(quoted_key: bytes) -> str | None:
    """Returns a key as valid Unicode, or None for the empty key of an array's items."""
    if not quoted_key:
        return None
    text = quoted_key.decode(errors="replace")
    try:
        key = json.loads(text)
    except ValueError:  # The parser rejects the row.
        return text
    return key.encode(errors="replace").decode()
