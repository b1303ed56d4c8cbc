"""`init`: samples the data, and formats the inferred schema as commented YAML."""

import json
import logging
import os
import re
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.errors import FfmError
from ffm_model.config.schema import Schema
from ffm_model.config.sections import Input
from pipelines.readers.listing import Patterns, match_files
from pipelines.readers.sources.base import InputFile
from pipelines.readers.sources.catalog import detect_format
from pipelines.readers.sources.libsvm import FEATURES
from pipelines.readers.spill import InputData, spill_if_frame
from pipelines.schema_inference.columns import FieldDraft, InferredFields, Usage, infer_fields
from pipelines.schema_inference.joins import (
    JoinDraft,
    draft_joins,
    list_used_joins,
    make_keys_categorical,
    split_side_tables,
)
from pipelines.schema_inference.labels import LabelDraft, infer_label
from pipelines.schema_inference.sample import InputSample, read_sample

_SCAN_CHUNK_BYTES = 8 << 20

_log = logging.getLogger(__name__)


def init(
    data: InputData, label: str, columns: Sequence[str] | None = None, encoding: str = "utf-8"
) -> str:
    """Returns a commented schema for `data`, inferred from its first rows.

    Args:
        data: One or more paths, patterns or directories; or a frame. One whose files lack the
            label is a table to join.
        label: The column to predict. In a file with no header, this may be its 1-based number.
        columns: The names of the columns, if the file has no header.
        encoding: The encoding of text files.

    Example:
        >>> print(init("clicks.csv", label="click"))
    """
    with spill_if_frame(data, tempfile.gettempdir()) as patterns:
        return _draft_schema(patterns, label, columns, encoding)


def _draft_schema(data: Patterns, label: str, columns: Sequence[str] | None, encoding: str) -> str:
    settings = Input.from_user_input({"columns": columns, "encoding": encoding}, "the options")
    patterns = [data] if isinstance(data, str | os.PathLike) else data
    patterns, side_patterns = split_side_tables(patterns, label, settings)
    files = [file for file in match_files(patterns) if file.size]
    if not files:
        raise FfmError("The files hold no rows. Check that they are complete.")
    file, _, file_format = detect_format(files[0], settings)
    if file_format == "libffm":
        fields = _list_libffm_fields(file)
        return _draft_pairs("libffm's format, a field's cell", label, fields)
    if file_format == "libsvm":
        return _draft_pairs("libsvm's format, the cell `features`", label, [FEATURES])
    sample = read_sample(files, file_format, label, settings)
    cells = {name: column.cells for name, column in sample.columns.items()}
    label_draft = infer_label(sample.label, cells)
    is_labeled = ~np.isnan(label_draft.labels)
    inputs = {
        name: column.filter(is_labeled)
        for name, column in sample.columns.items()
        if name not in label_draft.columns
    }
    inferred = infer_fields(inputs, label_draft.labels[is_labeled])
    joins = list_used_joins(
        draft_joins(side_patterns, inputs, label_draft.labels[is_labeled], settings)
    )
    drafts = inferred.drafts | {
        name: draft for join in joins for name, draft in join.fields.items()
    }
    inferred = InferredFields(make_keys_categorical(drafts, joins), inferred.time)
    return _format_schema(sample, label_draft, inferred, joins, int(is_labeled.sum()))


def _format_schema(
    sample: InputSample,
    label_draft: LabelDraft,
    inferred: InferredFields,
    joins: Sequence[JoinDraft],
    row_count: int,
) -> str:
    """Returns the schema as YAML, after validating it."""
    lines = [f"# Drafted from {row_count:,} rows. Check each guess."]
    if sample.absent_from:
        difference = _describe_differences(sample)
        _log.warning("%s", difference)
        lines.append(f"# {_join_lines(difference)}")
    lines += [f"{key}: {_format_yaml(value)}" for key, value in label_draft.settings.items()]
    if label_draft.comment:
        lines[-1] += f"  # {label_draft.comment}"
    if input_settings := sample.settings.model_dump(exclude_defaults=True):
        lines.append(f"input: {_format_yaml(input_settings)}")
    if joins:
        lines.append("joins:")
    for join in joins:
        lines.append(
            f"  {_format_yaml(join.name)}: {_format_yaml(join.settings)}  # {join.comment}"
        )
    lines += _format_fields(sample, inferred)
    if not any(draft.usage is Usage.FIELD for draft in inferred.drafts.values()):
        raise FfmError("No column can serve as a field.\n" + "\n".join(lines))
    text = "\n".join(lines) + "\n"
    Schema.from_yaml(text.encode(), "the draft")
    return text


def _describe_differences(sample: InputSample) -> str:
    names = list(sample.absent_from)
    example_path = sample.absent_from[names[0]][0]
    return (
        f"The files have different columns: some lack {', '.join(map(repr, names))}. For example, "
        f"{example_path} has no {names[0]!r}. Their fields are optional."
    )


def _format_fields(sample: InputSample, inferred: InferredFields) -> list[str]:
    """Returns the lines of `time` and `fields`, with every column but the label's."""
    lines = []
    time_column = None
    if inferred.time:
        time_column = inferred.time["column"]
        lines.append(
            f"time: {_format_yaml(inferred.time)}  # without --valid, the newest rows are held out"
        )
    lines.append("fields:")
    drafts = inferred.drafts | {
        name: FieldDraft("categorical", reason, Usage.UNSUPPORTED)
        for name, reason in sample.unusable.items()
    }
    for name in dict.fromkeys([*sample.names, *drafts]):
        if name not in drafts:
            continue
        draft = drafts[name]
        field = draft.field
        comment = draft.comment
        column = time_column if field in ("hour", "weekday") else name
        if column in sample.absent_from:
            field = (field if isinstance(field, dict) else {"type": field}) | {"optional": True}
            comment += f"; absent from {len(sample.absent_from[column]):,} of the files"
        entry = f"{_format_yaml(name)}: {_format_yaml(field)}"
        if draft.usage is Usage.FIELD:
            lines.append(f"  {entry}  # {_join_lines(comment)}")
        else:
            lines.append(f"  # {entry}  # left out: {_join_lines(comment)}")
    return lines


def _join_lines(comment: str) -> str:
    return " ".join(comment.split())


def _list_libffm_fields(file: InputFile) -> list[str]:
    """Scans the entire file, since a rare field can first appear anywhere."""
    field_numbers: set[int] = set()
    remainder = b""
    with file.open() as stream:
        while chunk := stream.read(_SCAN_CHUNK_BYTES):
            text, _, remainder = (remainder + chunk).rpartition(b"\n")
            field_numbers |= _find_field_numbers(text)
    return [str(number) for number in sorted(field_numbers | _find_field_numbers(remainder))]


def _find_field_numbers(text: bytes) -> set[int]:
    words = pc.ascii_split_whitespace(pa.array([text.decode(errors="replace")])).values
    matches = pc.extract_regex(pc.unique(words), r"^(?P<field>\d+):").drop_null()
    return set(map(int, pc.unique(matches.field(0)).to_pylist()))


def _draft_pairs(cell_description: str, label: str, fields: list[str]) -> str:
    field = _format_yaml({"type": "categorical", "separator": " ", "weighted": True})
    lines = [
        f"# In {cell_description} holds feature:value pairs between spaces.",
        f"label: {_format_yaml('label' if label.isdigit() else label)}",
        "fields:",
        *(f"  {_format_yaml(name)}: {field}" for name in fields),
    ]
    return "\n".join(lines) + "\n"


def _format_yaml(value: Any) -> str:
    """Serializes a value as one line of YAML, quoting any string that is not a plain name."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_format_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_format_yaml, value)) + "]"
    if isinstance(value, str) and re.fullmatch(r"(?!(?i:null)$)[^\W\d][\w.-]*", value):
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
