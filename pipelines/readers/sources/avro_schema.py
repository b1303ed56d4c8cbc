"""Rewrites an Avro file's schema into forms that the Arrow decoder accepts.

A logical type only annotates an encoding, so the same blocks can be read under another one.
"""

import itertools
from collections.abc import Callable, Collection
from typing import Any

import fastavro
import pyarrow as pa

from ffm_model.decoding.nested import Path

# A parsed JSON schema: a type's name, a union as a list, or a dict.
AvroType = Any

_RECORD_TYPES = ("record", "error")
_CHILD_ATTRIBUTES = {"array": "items", "map": "values"}
_MAX_ARROW_PRECISION = 76
_MAX_DECIMAL_BYTES = 32
# BigQuery's BIGNUMERIC declares 77 digits, but its values fit in Arrow's 256 bits.
_BIGNUMERIC_PRECISION = 77
# Holds the scale of a decimal that is too wide for Arrow, and is therefore read as bytes.
_WIDE_SCALE = "wideDecimalScale"
_RECURSIVE = "recursive"


def normalize_logical_types(schema: AvroType) -> AvroType:
    """Keeps UUID strings as written, and brings decimals within Arrow's limits."""
    return _map_leaves(schema, _normalize_leaf)


def strip_logical_types(schema: AvroType) -> AvroType:
    """Returns the schema with only its underlying encodings."""
    return _map_leaves(schema, _strip_leaf)


def inline_named_types(schema: AvroType) -> AvroType:
    """Replaces each reference to a named type with a copy that has a name of its own.

    A recursive type is unrolled once, and the references that remain become `"recursive"`.
    """
    named_types: dict[str, Any] = {}
    parsed = fastavro.parse_schema(schema, named_types)
    serial_numbers = itertools.count()

    def visit(node: AvroType, ancestors: list[str]) -> AvroType:
        if isinstance(node, list):
            return [visit(member, ancestors) for member in node]
        if isinstance(node, str):
            return visit(named_types[node], ancestors) if node in named_types else node
        if attribute := _CHILD_ATTRIBUTES.get(node["type"]):
            return {"type": node["type"], attribute: visit(node[attribute], ancestors)}
        if "name" not in node:
            return node
        name = f"type{next(serial_numbers)}"
        if node["type"] not in _RECORD_TYPES:
            return node | {"name": name}
        ancestors = [*ancestors, node["name"]]
        if len(ancestors) - len(set(ancestors)) > 1:
            return _RECURSIVE
        fields = [
            {"name": field["name"], "type": visit(field["type"], ancestors)}
            for field in node["fields"]
        ]
        return {"type": "record", "name": name, "fields": fields}

    return visit(parsed, [])


def project_schema(schema: AvroType, paths: Collection[Path] = ((),)) -> AvroType:
    """Returns the record with only the members on `paths` that Arrow can hold, inlined."""
    projected = _project_node(inline_named_types(schema), paths)
    return projected or {"type": "record", "name": "empty", "fields": []}


def _project_node(node: AvroType, paths: Collection[Path]) -> AvroType:
    """An empty path selects every member. Returns None for a recursive type or an empty record."""
    if isinstance(node, list):
        members = [_project_node(member, paths) for member in node]
        return None if None in members else members
    if isinstance(node, str):
        return None if node == _RECURSIVE else node
    if attribute := _CHILD_ATTRIBUTES.get(node["type"]):
        if node["type"] == "map":
            paths = [path[1:] for path in paths]
        child = _project_node(node[attribute], paths)
        return node | {attribute: child} if child else None
    if node["type"] != "record":
        return node
    fields = []
    for field in node["fields"]:
        suffixes = [path[1:] for path in paths if not path or path[0] == field["name"]]
        if suffixes and (field_type := _project_node(field["type"], suffixes)):
            fields.append({"name": field["name"], "type": field_type})
    return node | {"fields": fields} if fields else None


def list_arrow_fields(schema: AvroType) -> list[pa.Field]:
    """Returns the nesting of a record's columns. Leaves are null, except for wide decimals."""
    if not isinstance(schema, dict) or schema["type"] not in _RECORD_TYPES:
        raise ValueError(f"its rows are {schema!s:.60}, not records")
    return list(_to_arrow_type(project_schema(schema)))


def _to_arrow_type(node: AvroType) -> pa.DataType:
    if isinstance(node, list):
        members = [member for member in node if member != "null"]
        return _to_arrow_type(members[0]) if len(members) == 1 else pa.null()
    if isinstance(node, str):
        return pa.null()
    if node["type"] == "record":
        return pa.struct((field["name"], _to_arrow_type(field["type"])) for field in node["fields"])
    if node["type"] == "array":
        return pa.list_(_to_arrow_type(node["items"]))
    if node["type"] == "map":
        return pa.map_(pa.string(), _to_arrow_type(node["values"]))
    if _WIDE_SCALE in node:
        return pa.decimal256(_MAX_ARROW_PRECISION, node[_WIDE_SCALE])
    return pa.null()


def _map_leaves(node: AvroType, rewrite: Callable[[dict[str, Any]], AvroType]) -> AvroType:
    """Rewrites each type that has no children. Defaults are dropped, as readers validate them."""
    if isinstance(node, list):
        return [_map_leaves(member, rewrite) for member in node]
    if not isinstance(node, dict):
        return node
    if not isinstance(node["type"], str):
        return _map_leaves(node["type"], rewrite)
    if node["type"] in _RECORD_TYPES:
        fields = [
            {"name": field["name"], "type": _map_leaves(field["type"], rewrite)}
            for field in node["fields"]
        ]
        return node | {"fields": fields}
    if attribute := _CHILD_ATTRIBUTES.get(node["type"]):
        return node | {attribute: _map_leaves(node[attribute], rewrite)}
    return rewrite(node)


def _strip_leaf(node: dict[str, Any]) -> AvroType:
    return {key: node[key] for key in node if key not in ("logicalType", "precision", "scale")}


def _normalize_leaf(node: dict[str, Any]) -> AvroType:
    logical_type = node.get("logicalType")
    if logical_type == "uuid" and node["type"] == "string":
        return "string"
    if logical_type != "decimal":
        return node
    precision = node.get("precision", -1)
    scale = node.get("scale", 0)
    is_valid = isinstance(precision, int) and isinstance(scale, int) and 0 <= scale <= precision
    if not is_valid or node["type"] not in ("bytes", "fixed"):
        return _strip_leaf(node)  # The Avro specification ignores an invalid logical type.
    if (
        precision > _BIGNUMERIC_PRECISION
        or scale > _MAX_ARROW_PRECISION
        or node.get("size", 0) > _MAX_DECIMAL_BYTES
    ):
        return _strip_leaf(node) | {_WIDE_SCALE: scale}
    return node | {"precision": min(precision, _MAX_ARROW_PRECISION)}
