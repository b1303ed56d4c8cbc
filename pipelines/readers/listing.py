"""Finds the files that patterns match, by the same rules on every file system."""

import fnmatch
import itertools
import os
import posixpath
import re
from collections.abc import Iterator, Sequence

from apache_beam.io.filesystem import BeamIOError
from apache_beam.io.filesystems import FileSystems

from ffm_model.config.base import PathLike
from ffm_model.config.errors import FfmError, MachineError
from ffm_model.storage import files
from ffm_model.storage.file_system import Entry
from pipelines.readers import delta
from pipelines.readers.sources.base import InputFile

Patterns = PathLike | Sequence[PathLike]

# These table formats keep deleted and uncommitted files in the same directories as live ones.
_TABLES = {
    delta.LOG_DIRECTORY: "a Delta table",
    ".hoodie": "a Hudi table",
    "metadata": "an Iceberg table",
}
_WILDCARD = re.compile(r"[*?[]")


def match_files(patterns: Patterns) -> list[InputFile]:
    """Lists each pattern's files by name, once each. A directory matches the files under it."""
    files_by_path: dict[str, InputFile] = {}
    for pattern in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        matches = list_files(os.fspath(pattern))
        if not matches:
            raise FfmError(f"No file matches {os.fspath(pattern)!r}. Check the path or pattern.")
        files_by_path |= {file.path: file for file in matches}
    return list(files_by_path.values())


def list_files(pattern: str) -> list[InputFile]:
    """Lists the files that one pattern matches, without markers such as `_SUCCESS`.

    In a Delta table, it lists the live files of the partitions that the pattern selects.
    """
    if not files.is_supported(pattern):
        return _list_with_beam(pattern.rstrip("/"))
    pattern = files.normalize(pattern)
    if entry := files.stat(pattern):
        return [_make_file(pattern, entry)]
    if files.is_local(pattern) and os.path.exists(pattern) and not os.path.isdir(pattern):
        return [_make_file(pattern, Entry("", -1))]
    segments = pattern.split("/")
    literal_segments = segments
    if not files.is_directory(pattern):  # A directory may have brackets in its name.
        literal_segments = list(itertools.takewhile(_is_literal, segments))
    root = "/".join(literal_segments).removesuffix("/") + "/"
    for ancestor in _list_ancestors(root.removesuffix("/")):
        if _is_table_log(posixpath.join(ancestor, delta.LOG_DIRECTORY)):
            return delta.list_table_files(ancestor, segments[ancestor.count("/") + 1 :])
    matches = list(dict.fromkeys(_match_segments(root, segments[len(literal_segments) :])))
    _reject_tables(matches)
    return matches


def _is_literal(segment: str) -> bool:
    return not _WILDCARD.search(segment)


def _match_segments(directory: str, segments: list[str]) -> Iterator[InputFile]:
    """Yields the files that `segments` match in `directory`, which ends with a slash.

    `**` matches any number of directories. Paths are concatenated and not joined, to preserve the
    empty segment of a key such as `logs//a.csv`.
    """
    segment, *remaining = segments or ["*"]
    if segment == "**":
        yield from _match_segments(directory, remaining)
        if not remaining:
            return
    for entry in files.list_entries(directory):
        is_wildcard_match = _is_data(entry.name) and fnmatch.fnmatchcase(entry.name, segment)
        if not is_wildcard_match and entry.name != segment:
            continue
        path = directory + entry.name
        if entry.size is None:
            yield from _match_segments(f"{path}/", segments if segment == "**" else remaining)
        elif not remaining:
            yield _make_file(path, entry)


def _make_file(path: str, entry: Entry) -> InputFile:
    if entry.size is None or entry.size < 0:
        raise MachineError(
            f"Cannot read {path}: it is not a file or a directory, and a pipe cannot be read twice"
        )
    return InputFile(path, entry.size, entry.modified, etag=entry.etag)


def _is_data(name: str) -> bool:
    """Whether a name is not hidden. A Hive partition such as `_day=1` is not."""
    if name.startswith("_"):
        return "=" in name
    return not name.startswith(".")


def _reject_tables(matches: list[InputFile]) -> None:
    """Raises if a file is inside a table whose log, not its directory, defines its rows."""
    ancestors: set[str] = set()
    for directory in {posixpath.dirname(file.path) for file in matches}:
        ancestors.update(_list_ancestors(re.sub(r"(/[^/]+=[^/]*)+$", "", directory)))
    for ancestor, (log_name, table_type) in itertools.product(sorted(ancestors), _TABLES.items()):
        if _is_table_log(posixpath.join(ancestor, log_name)):
            advice = "Export its rows to Parquet, or name each live file."
            if log_name == delta.LOG_DIRECTORY:
                advice = "Give that directory itself as the input."
            raise FfmError(
                f"{ancestor} is {table_type} (it has {log_name}/), so it can hold files that are "
                f"no longer part of the table. {advice}"
            )


def _list_ancestors(directory: str) -> Iterator[str]:
    """Yields `directory` and its ancestors, up to the bucket or the first level."""
    ancestor = directory
    while ancestor not in ("", "/") and not ancestor.endswith(":"):
        yield ancestor
        ancestor = posixpath.dirname(ancestor)


def _is_table_log(directory: str) -> bool:
    try:
        if not directory.endswith("/metadata"):
            return files.is_directory(directory)
        return any(name.endswith(".metadata.json") for name in files.list_directory(directory))
    except MachineError as error:
        # A reader of one directory may not be allowed to list its ancestors. Any other failure
        # must not be treated as the absence of a log.
        if isinstance(error.__cause__, PermissionError):
            return False
        raise


def _list_with_beam(pattern: str) -> list[InputFile]:
    """Lists files on a file system that only Beam supports, such as HDFS."""
    try:
        results = FileSystems.match([pattern, f"{pattern}/**"])
    except BeamIOError as error:
        raise MachineError(f"Cannot list {pattern}: {error}") from error
    except ValueError as error:
        raise FfmError(f"Cannot list {pattern}: {error}") from None
    metadata_by_path = {item.path: item for result in results for item in result.metadata_list}
    return [
        InputFile(path, metadata.size_in_bytes, metadata.last_updated_in_seconds)
        for path, metadata in sorted(metadata_by_path.items())
        if not path.endswith("/")
        and (path == pattern or all(map(_is_data, path.split("/")[pattern.count("/") :])))
    ]
