"""Lists the live files of a Delta table, which the Parquet reader then reads."""

import dataclasses
import fnmatch
import functools
import json
import posixpath
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from ffm_model.config.errors import FfmError
from ffm_model.config.extras import import_optional
from ffm_model.config.sections import normalize_name
from ffm_model.decoding.cells import as_display_text
from ffm_model.decoding.raw import ColumnSelection
from ffm_model.storage import files
from ffm_model.storage.file_system import Entry
from pipelines.readers.sources.base import InputFile

LOG_DIRECTORY = "_delta_log"

# Column mapping and deletion vectors may be enabled. They are rejected where they are in use.
_ACCEPTED_READER_FEATURES = {
    "columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"
}  # fmt: skip
_ALL_FILES_PATTERNS = ("*", "**", "*.parquet")
_VERSION_DIGITS = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaFile(InputFile):
    """A live file of the table at `table_path`. The log has its `partition_values`."""

    table_path: str
    table_columns: tuple[str, ...]
    partition_values: tuple[tuple[str, str | None], ...]

    @property
    def partition(self) -> dict[str, str | None]:
        return dict(self.partition_values)

    def get_partition_values(self, selection: ColumnSelection) -> dict[str, str | None]:
        """Also has None for each other column, which a file lacks if it was added later."""
        table_columns = set(map(normalize_name, self.table_columns))
        selected = [name for name in selection.columns if normalize_name(name) in table_columns]
        return dict.fromkeys(selected) | super().get_partition_values(selection)


class _Snapshot(NamedTuple):
    """A version of a table.

    Attributes:
        add_actions: A row for each live file.
        partitions: The text of each partition column, for each live file.
    """

    columns: tuple[str, ...]
    add_actions: pa.Table
    partitions: dict[str, pa.DictionaryArray]


def list_table_files(table_path: str, filters: Sequence[str]) -> list[InputFile]:
    """Lists the live files in the partitions that match every filter, such as `day=2027-01-*`."""
    log_entries = files.list_entries(files.join(table_path, LOG_DIRECTORY))
    snapshot = _read_snapshot(table_path, tuple(log_entries))
    is_selected = np.ones(len(snapshot.add_actions), bool)
    for partition_filter in filters:
        if partition_filter not in _ALL_FILES_PATTERNS:
            is_selected &= _match_partitions(table_path, snapshot, partition_filter)
    partitions = {
        column: values.filter(is_selected).to_pylist()
        for column, values in snapshot.partitions.items()
    }
    live_files: list[InputFile] = []
    for index, action in enumerate(snapshot.add_actions.filter(is_selected).to_pylist()):
        _check_file_features(table_path, action)
        live_files.append(
            DeltaFile(
                resolve_path(table_path, action["path"]),
                action["size_bytes"],
                action["modification_time"] / 1000,
                table_path=table_path,
                table_columns=snapshot.columns,
                partition_values=tuple(
                    (column, values[index] or None) for column, values in partitions.items()
                ),
            )
        )
    live_files.sort(key=lambda file: (posixpath.dirname(file.path), file.modified, file.path))
    return live_files


def resolve_path(table_path: str, action_path: str) -> str:
    """Returns the path of the file that an action names by a relative URI."""
    return files.join(table_path, unquote(action_path))


def read_commits(table_path: str) -> Iterator[list[dict[str, Any]]]:
    """Lazily yields the actions of each commit that the log retains, from the newest."""
    log_directory = files.join(table_path, LOG_DIRECTORY)
    for name in reversed(files.list_directory(log_directory)):
        if name[_VERSION_DIGITS:] == ".json":
            lines = files.read(files.join(log_directory, name)).splitlines()
            yield [json.loads(line) for line in lines if line.strip()]


@functools.lru_cache(1)  # Retraining lists one table for each day of its window.
def _read_snapshot(table_path: str, log_entries: tuple[Entry, ...]) -> _Snapshot:
    """Opens a local copy of the log, so that `deltalake` needs no credentials of its own."""
    deltalake = import_optional("deltalake", "delta", f"{table_path} is a Delta table. Reading it")
    with tempfile.TemporaryDirectory() as directory:
        _copy_log(table_path, [entry.name for entry in log_entries], directory)
        try:
            table = deltalake.DeltaTable(directory)
            _check_table_features(table_path, table)
            add_actions = pa.table(table.get_add_actions(flatten=False))
        except (deltalake.exceptions.DeltaError, OSError) as error:
            raise FfmError(f"{table_path} is a Delta table that cannot be read: {error}") from None
        columns = tuple(field.name for field in table.schema().fields)
        partition_columns = table.metadata().partition_columns
    partitions = {
        column: as_display_text(add_actions["partition"].combine_chunks().field(column), column)
        for column in partition_columns
        if len(add_actions)
    }
    used_names = {"path", "size_bytes", "modification_time", "deletion_vector"}
    add_actions = add_actions.select(sorted(used_names.intersection(add_actions.column_names)))
    return _Snapshot(columns, add_actions, partitions)


def _copy_log(table_path: str, names: Sequence[str], output_directory: str) -> None:
    """Copies the last checkpoint and the later commits."""
    source = files.join(table_path, LOG_DIRECTORY)
    target = files.make_directory(files.join(output_directory, LOG_DIRECTORY))
    first_version = 0
    if "_last_checkpoint" in names:
        first_version = json.loads(files.read(files.join(source, "_last_checkpoint")))["version"]
    for name in names:
        version = name[:_VERSION_DIGITS]
        if name == "_sidecars" or (version.isdecimal() and int(version) >= first_version):
            files.copy(files.join(source, name), files.join(target, name))


def _check_table_features(table_path: str, table: Any) -> None:
    unsupported = set(table.protocol().reader_features or ()) - _ACCEPTED_READER_FEATURES
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        unsupported.add("columnMapping")
    if unsupported:
        raise FfmError(
            f"The Delta table {table_path} uses the feature {', '.join(sorted(unsupported))}, "
            "which is not supported. Copy its rows to a table without it, or to Parquet files."
        )


def _check_file_features(table_path: str, action: dict[str, Any]) -> None:
    if action.get("deletion_vector"):
        raise FfmError(
            f"The Delta table {table_path} uses the feature deletionVectors on {action['path']}, "
            "which is not supported. Rewrite such files with `REORG TABLE ... APPLY (PURGE)`."
        )
    if action["path"].startswith("/") or ":/" in action["path"]:
        raise FfmError(
            f"The Delta table {table_path} is a shallow clone: it refers to {action['path']}. "
            "That is not supported. Read its source table, or a deep clone."
        )


def _match_partitions(table_path: str, snapshot: _Snapshot, partition_filter: str) -> np.ndarray:
    """Returns a mask of the live files that match `column=pattern`."""
    if not len(snapshot.add_actions):
        return np.zeros(0, bool)
    column, equals_sign, pattern = partition_filter.partition("=")
    if not equals_sign or column not in snapshot.partitions:
        raise FfmError(
            f"{partition_filter!r} does not select partitions of the Delta table {table_path}. "
            f"Write COLUMN=VALUE, with one of its partition columns: {list(snapshot.partitions)}."
        )
    values = snapshot.partitions[column]
    is_match = [
        fnmatch.fnmatchcase(text, unquote(pattern)) for text in values.dictionary.to_pylist()
    ]
    return np.array(is_match, bool)[values.indices.to_numpy()]
