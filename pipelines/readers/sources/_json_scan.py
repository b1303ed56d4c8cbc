"""Builds a trie of the keys in JSON lines, with the value types at each key.

Arrow parses only the keys that it is given, as the types that it is given. This scan supplies
both from every row. It checks that brackets balance, and leaves other validation to the parser.
"""

import numba
import numpy as np

from ffm_model.kernel.caching import compile_cached

# The columns of the node table. Node 0 is the root, so 0 as a child or sibling means none.
PARENT, FIRST_CHILD, NEXT_SIBLING, KEY_START, KEY_STOP, TYPES = range(6)
_COLUMN_COUNT = 6
# The bits of TYPES. A float64 may round a LONG_INTEGER, and an int64 may not hold a BIG_INTEGER.
BOOLEAN, INTEGER, LONG_INTEGER, BIG_INTEGER, FLOAT, STRING, OBJECT, ARRAY = (
    1 << bit for bit in range(8)
)

_SPACE, _QUOTE, _BACKSLASH, _COMMA, _COLON, _MINUS, _ZERO, _NINE = b' "\\,:-09'
_OPEN_BRACE, _CLOSE_BRACE, _OPEN_BRACKET, _CLOSE_BRACKET = b"{}[]"
_TRUE, _FALSE, _NULL = b"tfn"
_FLOAT64_DIGITS = 15
# Just below 2**63, to allow for rounding in the scan.
_INT64_LIMIT = 9.223372036854e18
_FNV_PRIME = 0x100000001B3


@numba.njit(inline="always")
def _find_string_end(data: np.ndarray, position: int, stop: int) -> int:
    """Returns the offset after the closing quote of the string whose content is at `position`."""
    while position < stop:
        byte = data[np.uint64(position)]
        position += 1
        if byte == _QUOTE:
            return position
        if byte == _BACKSLASH:
            position += 1
    return stop


@numba.njit(inline="always")
def _find_literal_end(data: np.ndarray, position: int, stop: int) -> int:
    while position < stop:
        byte = data[np.uint64(position)]
        if byte <= _SPACE or byte == _COMMA or byte == _CLOSE_BRACE or byte == _CLOSE_BRACKET:  # noqa: SIM109
            break
        position += 1
    return position


@numba.njit(inline="always")
def _classify_literal(data: np.ndarray, start: int, stop: int) -> int:
    """Returns the type bit of an unquoted value, or 0 for null."""
    first = data[start]
    if first == _NULL:
        return 0
    if first == _TRUE or first == _FALSE:  # noqa: SIM109
        return BOOLEAN
    if first == _MINUS:
        start += 1
    for position in range(start, stop):
        if not _ZERO <= data[np.uint64(position)] <= _NINE:
            return FLOAT
    if stop - start <= _FLOAT64_DIGITS:
        return INTEGER
    magnitude = 0.0
    for position in range(start, stop):
        magnitude = 10 * magnitude + (data[position] - _ZERO)
    return LONG_INTEGER if magnitude < _INT64_LIMIT else BIG_INTEGER


@numba.njit(inline="always")
def _has_key(data: np.ndarray, nodes: np.ndarray, node: int, start: int, stop: int) -> bool:
    key_start = nodes[node, KEY_START]
    if nodes[node, KEY_STOP] - key_start != stop - start:
        return False
    for index in range(stop - start):
        if data[np.uint64(key_start + index)] != data[np.uint64(start + index)]:
            return False
    return True


@numba.njit
def _find_or_add_child(
    data: np.ndarray, nodes: np.ndarray, slots: np.ndarray, parent: int, start: int, stop: int
) -> int:
    """Returns the child of `parent` with the key `data[start:stop]`, or 0 if `nodes` is full.

    `slots` is a hash table of nodes with linear probing. Its last element is the last node added.
    """
    key_hash = parent + 1
    for position in range(start, stop):
        key_hash = (key_hash ^ data[position]) * _FNV_PRIME
    mask = len(slots) - 2
    slot = (key_hash ^ (key_hash >> 32)) & mask
    while slots[slot]:
        node = slots[slot]
        if nodes[node, PARENT] == parent and _has_key(data, nodes, node, start, stop):
            return node
        slot = (slot + 1) & mask
    node = slots[-1] + 1
    if node == len(nodes):
        return 0
    slots[-1] = node
    slots[slot] = node
    nodes[node, PARENT] = parent
    nodes[node, KEY_START] = start
    nodes[node, KEY_STOP] = stop
    nodes[node, NEXT_SIBLING] = nodes[parent, FIRST_CHILD]
    nodes[parent, FIRST_CHILD] = node
    return node


@compile_cached([])
def _scan_lines(
    data: np.ndarray, offsets: np.ndarray, nodes: np.ndarray, is_object: np.ndarray
) -> bool:
    """Fills `nodes` and `is_object`. Returns False if `nodes` is too small."""
    slots = np.zeros(2 * len(nodes) + 1, np.int64)
    # The key that last followed each key. Rows repeat their key order, which saves the hash.
    successors = np.zeros(len(nodes), np.int64)
    for row in range(len(is_object)):
        position = offsets[row]
        stop = offsets[row + 1]
        depth = 0
        container = 0
        node = 0  # The node that the next value belongs to.
        last_key = 0
        is_closed = False
        while position < stop:
            start = position
            byte = data[np.uint64(position)]
            position += 1
            if byte <= _SPACE or byte == _COMMA or byte == _COLON:  # noqa: SIM109
                continue
            if depth == 0 and (is_closed or byte != _OPEN_BRACE):
                is_closed = False
                break
            if byte == _QUOTE:
                position = _find_string_end(data, position, stop)
                colon = position
                while colon < stop and data[np.uint64(colon)] <= _SPACE:
                    colon += 1
                if colon == stop or data[np.uint64(colon)] != _COLON:
                    nodes[node, TYPES] |= STRING
                    continue
                node = successors[last_key]
                if nodes[node, PARENT] != container or not _has_key(
                    data, nodes, node, start, position
                ):
                    node = _find_or_add_child(data, nodes, slots, container, start, position)
                    if not node:
                        return False
                    successors[last_key] = node
                last_key = node
                position = colon + 1
            elif byte == _OPEN_BRACE:
                nodes[node, TYPES] |= OBJECT
                container = node
                depth += 1
            elif byte == _OPEN_BRACKET:
                nodes[node, TYPES] |= ARRAY
                container = node
                depth += 1
                node = _find_or_add_child(data, nodes, slots, container, 0, 0)
                if not node:
                    return False
            elif byte == _CLOSE_BRACE or byte == _CLOSE_BRACKET:  # noqa: SIM109
                node = container
                container = nodes[node, PARENT]
                depth -= 1
                is_closed = depth == 0
            else:
                position = _find_literal_end(data, position, stop)
                nodes[node, TYPES] |= _classify_literal(data, start, position)
        is_object[row] = is_closed
    return True


def scan_lines(data: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scans the lines that `offsets` delimits in the uint8 `data`.

    Returns:
        The int64 node table, and a mask of the lines that hold exactly one balanced object.
        A node's key includes its quotes. The items of an array are a child with an empty key.
    """
    is_object = np.zeros(len(offsets) - 1, bool)
    capacity = 1 << 10
    while True:
        nodes = np.zeros((capacity, _COLUMN_COUNT), np.int64)
        if _scan_lines(data, offsets, nodes, is_object):
            return nodes, is_object
        capacity *= 16
