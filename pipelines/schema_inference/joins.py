"""Drafts a join for each table that `init` is given besides the labelled rows."""

import dataclasses
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.base import PathLike
from ffm_model.config.errors import FfmError
from ffm_model.config.fields import UNIT_SEPARATOR
from ffm_model.config.sections import Input, normalize_name
from ffm_model.storage import files
from pipelines.readers.listing import match_files
from pipelines.readers.sources.base import InputFile
from pipelines.readers.sources.catalog import detect_format, list_column_names
from pipelines.readers.sources.dialect import Sniffer
from pipelines.schema_inference.column_sample import ColumnSample
from pipelines.schema_inference.columns import FieldDraft, Usage, infer_fields
from pipelines.schema_inference.sample import read_sample

Columns = Mapping[str, ColumnSample]


class JoinDraft(NamedTuple):
    """A join's `settings` as a schema states them, and a draft of each of its fields."""

    name: str
    settings: dict[str, Any]
    comment: str
    fields: dict[str, FieldDraft]


class _Match(NamedTuple):
    """A candidate key, and for each labelled row the index of its table row, or null."""

    key: tuple[str, ...]
    table_key: tuple[str, ...]
    indices: pa.Array


def split_side_tables(
    patterns: Sequence[PathLike], label: str, settings: Input
) -> tuple[list[PathLike], list[str]]:
    """Returns the patterns of the labelled rows, and those whose files have no label."""
    if len(patterns) < 2 or settings.columns or label.isdigit():
        return list(patterns), []

    def lacks_label(pattern: PathLike) -> bool:
        names = _list_names(match_files(pattern), settings, label)
        return bool(names) and normalize_name(label) not in map(normalize_name, names)

    side_patterns = list(filter(lacks_label, patterns))
    labelled_patterns = [pattern for pattern in patterns if pattern not in side_patterns]
    if not labelled_patterns:  # Reading them reports the missing label.
        return list(patterns), []
    return labelled_patterns, [files.normalize(pattern) for pattern in side_patterns]


def draft_joins(
    patterns: Sequence[str], columns: Columns, labels: np.ndarray, settings: Input
) -> list[JoinDraft]:
    """Drafts a join for each pattern. Its key is among `columns`, or those of an earlier table."""
    columns = dict(columns)
    drafts: list[JoinDraft] = []
    for pattern in patterns:
        name = _choose_name(pattern, [draft.name for draft in drafts])
        table_columns, table_settings = _sample_table(pattern, settings)
        match = _find_key(name, columns, table_columns)
        if not match:
            raise FfmError(
                f"{pattern} has no label, so it must be a table to join, but no key was found. A "
                "key has a different value in each of its rows, and has the same name in the "
                f"labelled rows or is named id. Its columns are {', '.join(table_columns)}."
            )
        joined = {
            f"{name}.{column}": dataclasses.replace(
                sample, cells=sample.cells.take(match.indices).fill_null("")
            )
            for column, sample in table_columns.items()
            if column not in match.table_key
        }
        is_matched = np.asarray(match.indices.is_valid())
        matched = {column: sample.filter(is_matched) for column, sample in joined.items()}
        fields = infer_fields(matched, labels[is_matched]).drafts
        join_settings: dict[str, Any] = {"path": pattern, "key": list(match.key)}
        if match.table_key != match.key:
            join_settings["table_key"] = list(match.table_key)
        if input_settings := table_settings.model_dump(exclude_defaults=True):
            join_settings["input"] = input_settings
        comment = f"its first rows have the key of {is_matched.mean():.0%} of the sampled rows"
        drafts.append(
            JoinDraft(name, join_settings, comment, {column: fields[column] for column in joined})
        )
        columns |= joined
    return drafts


def list_used_joins(drafts: Sequence[JoinDraft]) -> list[JoinDraft]:
    """Returns the joins that have a field, or the key of a later one that does."""
    used: list[JoinDraft] = []
    for draft in reversed(drafts):
        later_keys = {column for other in used for column in other.settings["key"]}
        if any(
            field.usage is Usage.FIELD or name in later_keys for name, field in draft.fields.items()
        ):
            used.insert(0, draft)
    return used


def make_keys_categorical(
    fields: Mapping[str, FieldDraft], joins: Sequence[JoinDraft]
) -> dict[str, FieldDraft]:
    """Returns the drafts with each field that reads a join's key as plain categorical."""
    fields = dict(fields)
    for join in joins:
        for column in join.settings["key"]:
            if fields[column].field != "categorical":
                comment = f"the key of {join.name}"
                fields[column] = FieldDraft("categorical", comment, fields[column].usage)
    return fields


def _list_names(table_files: Sequence[InputFile], settings: Input, likely_name: str) -> list[str]:
    """Returns a table's columns. A header that lacks `likely_name` is the first full row."""
    try:
        return list_column_names(table_files, settings, [likely_name])
    except FfmError:
        file, _, file_format = detect_format(table_files[0], settings)
        if file_format != "csv":
            raise
    sniffer = Sniffer(file, settings)
    rows = (row.cells for row in sniffer.rows_by_delimiter[sniffer.likely_delimiter])
    header = next((cells for cells in rows if len(cells) == sniffer.likely_column_count), [""])
    return list_column_names(table_files, settings, header)


def _choose_name(pattern: str, taken_names: Sequence[str]) -> str:
    """Names a table after its file, or after the directory of a wildcard."""
    literal_prefix = re.split(r"[*?[]", pattern)[0].rstrip("/")
    stem = posixpath.basename(literal_prefix).partition(".")[0]
    name = re.sub(r"\W+", "_", stem).strip("_") or "table"
    while name in taken_names:
        name += "_2"
    return name


def _sample_table(pattern: str, settings: Input) -> tuple[Columns, Input]:
    """Returns the first rows of a table, and the settings that read them."""
    table_files = [file for file in match_files(pattern) if file.size]
    _, _, file_format = detect_format(table_files[0], settings)
    first_column = _list_names(table_files, settings, "id")[0]
    sample = read_sample(table_files, file_format, first_column, settings)
    return sample.columns, sample.settings


def _find_key(name: str, columns: Columns, table_columns: Columns) -> _Match | None:
    """Returns the best-matching unique column or, failing that, all the shared columns."""
    pairs = [
        (column, table_column)
        for table_column in table_columns
        for column in columns
        if _can_be_same_column(column, name, table_column)
    ]
    for candidates in ([[pair] for pair in pairs], [pairs] if pairs else []):
        matches = [_match_rows(candidate, columns, table_columns) for candidate in candidates]
        if usable := [match for match in matches if match]:
            return min(usable, key=lambda match: match.indices.null_count)
    return None


def _can_be_same_column(column: str, table_name: str, table_column: str) -> bool:
    """Whether the names are equal, or are like `user_id` and the `id` of the table `users`."""

    def get_stem(name: str) -> str:
        letters = re.sub(r"[\W_]", "", normalize_name(name.rpartition(".")[2]))
        return letters.removesuffix("id")

    if stem := get_stem(table_column):
        return stem == get_stem(column)
    singulars = {
        re.sub(*rule, get_stem(table_name)) for rule in (("e?s$", ""), ("s$", ""), ("ies$", "y"))
    }
    return get_stem(column) in singulars


def _match_rows(
    pairs: Sequence[tuple[str, str]], columns: Columns, table_columns: Columns
) -> _Match | None:
    """Returns None unless the key is unique in the table, and some labelled row has one of them."""
    key, table_key = zip(*pairs, strict=True)
    keys = pc.binary_join_element_wise(*(columns[name].cells for name in key), UNIT_SEPARATOR)
    table_keys = pc.binary_join_element_wise(
        *(table_columns[name].cells for name in table_key), UNIT_SEPARATOR
    )
    table_keys = pc.if_else(pc.equal(table_keys, ""), None, table_keys)
    indices = pc.index_in(keys, table_keys)
    is_unique = pc.count_distinct(table_keys).as_py() == len(table_keys) - table_keys.null_count
    return (
        _Match(key, table_key, indices) if is_unique and indices.null_count < len(indices) else None
    )
