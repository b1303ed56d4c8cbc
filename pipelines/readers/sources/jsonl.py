"""Reads JSON Lines, one object a line, with Arrow."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.json

from ffm_model.config.limits import MAX_ROW_BYTES
from ffm_model.config.sections import normalize_name
from ffm_model.decoding.frames import to_array
from ffm_model.decoding.nested import Path, follow_json_path, follow_path
from ffm_model.decoding.raw import ColumnSelection, RawBlock
from pipelines.readers.sources.base import InputFile
from pipelines.readers.sources.json_keys import BIG_INTEGER_TYPE, KeyNode, scan_keys
from pipelines.readers.sources.text import TextRows, TextSource, get_bom_length, open_utf8

_HEAD_BYTES = 1 << 20
_LINES_TO_IDENTIFY = 60
_NOT_AN_OBJECT = "the line is not a JSON object"
_OBJECT_START = rb'\s*\{\s*["}]'
_LEADING_COMMENTS = re.compile(rb"(?s)(\s*((#|//|--)[^\r\n]*|/\*.*?\*/)[ \t]*(\r\n|\r|\n))*")


def is_jsonl(head: bytes) -> bool:
    """Whether a file starts with an object, or at least half of its first lines are objects."""
    head = head[get_bom_length(head) :]
    if re.match(_OBJECT_START, head):
        return True
    lines = head[_measure_comments(head) :].splitlines()
    lines = [line for line in lines if line.strip()][:_LINES_TO_IDENTIFY]
    object_count = sum(bool(_load_object(line)) for line in lines if re.match(_OBJECT_START, line))
    return object_count > 0 and 2 * object_count >= len(lines)


@dataclasses.dataclass(kw_only=True)
class JsonlSource(TextSource):
    """A JSON Lines file.

    Attributes:
        columns: The requested columns, which are matched against the keys of each row.
        scalar_columns: Those that the model reads, in which an object rejects its row.
        has_all_names: Whether `names` covers every row.
    """

    names: list[str]
    columns: list[str]
    scalar_columns: list[str]
    has_all_names: bool
    sparse = True

    @classmethod
    def open(cls, file: InputFile, encoding: str, selection: ColumnSelection) -> Self:
        """Skips leading comments and lists the keys of the first rows."""
        with open_utf8(file, encoding) as stream:
            head = stream.read(_HEAD_BYTES)
            if b"\n" not in head:
                head += stream.read(MAX_ROW_BYTES)
            is_entire_file = not stream.read(1)
        start = get_bom_length(head)
        start += _measure_comments(head[start:])
        keys, is_object = scan_keys(pa.array(head[start:].splitlines(), pa.large_binary()))
        if head[start:].split(None, 1)[:1] == [b"{"] and not is_object[:1].any():
            raise file.make_unsupported_error("JSON with an object over several lines")
        return cls(
            file,
            encoding,
            quotes=False,
            start=start,
            first_line=1 + len(re.findall(rb"\r\n|\r|\n", head[:start])),
            names=list(dict.fromkeys(keys.list_columns())),
            columns=list(selection.columns),
            scalar_columns=sorted({*selection.fields, *selection.label}),
            has_all_names=is_entire_file,
        )

    def is_known_column(self, column: str) -> bool:
        """An object counts as a column, though `names` has only its members."""
        prefix = normalize_name(column) + "."
        is_object = (normalize_name(name).startswith(prefix) for name in self.names)
        return super().is_known_column(column) or any(is_object)

    def discover_names(self) -> Iterator[int]:
        if self.has_all_names:
            return
        for rows in self.read_rows(self.get_full_span()):
            keys, _ = scan_keys(rows.texts)
            self.names = list(dict.fromkeys([*self.names, *keys.list_columns()]))
            yield len(rows.get_buffer())
        self.has_all_names = True

    def parse(self, rows: TextRows) -> RawBlock:
        keys, is_object = scan_keys(rows.texts)
        paths = self._find_paths(keys)
        columns = _parse_with_arrow(rows.filter(is_object), keys, paths)
        if columns is None:
            return self._parse_in_python(rows, paths, keys.has_big_integers)
        if not is_object.all():
            indices = pa.array(np.cumsum(is_object) - 1, mask=~is_object)
            columns = {name: column.take(indices) for name, column in columns.items()}
        return RawBlock(
            columns, rows.lines, rows.format_rows, {_NOT_AN_OBJECT: ~is_object}, is_typed=True
        )

    def _parse_in_python(
        self, rows: TextRows, paths: Mapping[str, Sequence[Path]], has_big_integers: bool
    ) -> RawBlock:
        """Converts each value by its own type, and matches each row's own keys."""
        objects = [_load_object(line, has_big_integers) for line in rows.texts.to_pylist()]
        malformed = {_NOT_AN_OBJECT: np.array([row is None for row in objects])}
        columns = {}
        for name, spellings in paths.items():
            values = _extract_values(objects, spellings)
            value_types = set(map(type, values)) - {type(None)}
            if dict in value_types and name in self.scalar_columns:
                reason = f"{name!r} holds an object; name one of its members, as in '{name}.id'"
                malformed[reason] = np.array([isinstance(value, dict) for value in values])
                values = [None if isinstance(value, dict) else value for value in values]
            elif dict in value_types and len(value_types) > 1:
                values = [
                    json.dumps(value) if isinstance(value, dict) else value for value in values
                ]
            columns[name] = to_array(values)
        return RawBlock(columns, rows.lines, rows.format_rows, malformed, is_typed=True)

    def _find_paths(self, keys: KeyNode) -> dict[str, list[Path]]:
        """Maps each column to its spellings, less those that are another column's exact name."""
        exact_names = set(self.columns)
        return {
            column: [
                path
                for path in keys.find_paths(column)
                if ".".join(path) == column or ".".join(path) not in exact_names
            ]
            for column in self.columns
        }


def _measure_comments(head: bytes) -> int:
    """Returns the length of the comment lines that start `head`."""
    match = _LEADING_COMMENTS.match(head)
    return match.end() if match else 0


def _parse_with_arrow(
    rows: TextRows, keys: KeyNode, paths: Mapping[str, Sequence[Path]]
) -> dict[str, pa.Array] | None:
    """Returns the columns, or None unless each has one spelling and one type in valid JSON."""
    if any(len(spellings) > 1 for spellings in paths.values()):
        return None
    present = {name: spellings[0] for name, spellings in paths.items() if spellings}
    row_type = keys.get_arrow_type(list(present.values())) if present else None
    if row_type is None:
        return None
    text = rows.get_buffer()
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(text),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pyarrow.json.ParseOptions(pa.schema(row_type), unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
    except pa.ArrowException:
        return None
    [batch] = table.combine_chunks().to_batches()
    if len(batch) != len(rows.lines):
        return None
    columns = dict.fromkeys(paths, pa.nulls(len(batch), pa.string()))
    for name, path in present.items():
        column = follow_path(batch, path)
        columns[name] = column.cast(pa.string()) if column.type == BIG_INTEGER_TYPE else column
    return columns


def _load_object(line: bytes, has_big_integers: bool = False) -> dict[str, Any] | None:
    """Returns the object on a line, or None if the line holds anything else."""
    value = None
    if not has_big_integers:  # orjson would round them to floats.
        with contextlib.suppress(orjson.JSONDecodeError):
            value = orjson.loads(line)
    if value is None:
        # Unlike orjson, this accepts NaN, Infinity and invalid Unicode, which may be unused.
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(line.decode(errors="surrogateescape"))
    return value if isinstance(value, dict) else None


def _extract_values(objects: Sequence[Any], paths: Sequence[Path]) -> list[Any]:
    """Returns each row's value at the first of `paths` that the row has, even if it is null."""
    if len(paths) == 1:
        return [follow_json_path(row, paths[0]) for row in objects]
    return [
        next((follow_json_path(row, path) for path in paths if _has_path(row, path)), None)
        for row in objects
    ]


def _has_path(value: Any, path: Path) -> bool:
    if not path:
        return True
    if isinstance(value, list):
        return any(_has_path(item, path) for item in value)
    return isinstance(value, dict) and path[0] in value and _has_path(value[path[0]], path[1:])
