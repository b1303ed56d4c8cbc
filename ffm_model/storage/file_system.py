"""The interface that the local file system and object stores implement.

Every failure is an OSError. Other packages call the functions of `files`, which select the
implementation for a path and turn its errors into messages.
"""

import abc
import concurrent.futures
import contextlib
import posixpath
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

# A directory is a model once it contains this file, so it is written last and removed first.
GRAPH_FILE = "saved_model.pb"
MAX_CONCURRENT_REQUESTS = 32


class Entry(NamedTuple):
    """A file or a directory.

    Attributes:
        name: Its name, or its path relative to the directory that was listed.
        size: The byte count, or None for a directory.
        modified: The modification time, in seconds since the epoch.
        etag: Identifies an object's contents. A local file has none.
    """

    name: str
    size: int | None = None
    modified: float = 0.0
    etag: str | None = None


class FileSystem(abc.ABC):
    """Operations on the paths of one type of storage."""

    @abc.abstractmethod
    def stat(self, path: str) -> Entry | None:
        """Returns a file's metadata, or None if `path` is a directory or does not exist."""

    @abc.abstractmethod
    def is_directory(self, path: str) -> bool:
        """Whether `path` is a directory."""

    @abc.abstractmethod
    def exists(self, path: str) -> bool:
        """Whether `path` is a file or a directory."""

    @abc.abstractmethod
    def list_entries(self, directory: str) -> list[Entry]:
        """Returns a directory's files and subdirectories, or nothing if it does not exist."""

    @abc.abstractmethod
    def list_names(self, directory: str) -> Iterable[str]:
        """Returns the distinct names that, joined to `directory`, are paths of its children."""

    @abc.abstractmethod
    def list_files_recursively(self, directory: str) -> list[Entry]:
        """Returns the files below a directory, named by their relative paths."""

    @abc.abstractmethod
    def open(self, path: str, size: int | None = None, etag: str | None = None) -> BinaryIO:
        """Opens a file for reading. `size` and `etag` are those of a listing, if there was one."""

    @abc.abstractmethod
    def read(self, path: str) -> bytes:
        """Returns a file's contents."""

    @abc.abstractmethod
    def write(self, path: str, data: bytes | memoryview) -> None:
        """Writes a file atomically."""

    @abc.abstractmethod
    def put_file(self, local_path: str, target: str) -> None:
        """Copies a local file to `target`."""

    @abc.abstractmethod
    def make_directory(self, path: str) -> None:
        """Creates a directory and its parents, unless they exist."""

    @abc.abstractmethod
    def stage_directory(self, directory: str) -> contextlib.AbstractContextManager[str]:
        """Yields a local directory whose files are in `directory` when the block has succeeded."""

    @abc.abstractmethod
    def remove(self, path: str) -> None:
        """Removes a file or a directory tree, if it exists."""

    @abc.abstractmethod
    def move(self, source: str, target: str) -> None:
        """Moves a file or a directory to an unused path in this file system."""

    @abc.abstractmethod
    def replace(self, source: str, target: str, backup: str) -> None:
        """Moves `source` over `target`. If interrupted, it completes when it is called again.

        It uses the path `backup` to record that the old target is gone. The caller removes it.
        """

    @contextlib.contextmanager
    def stage_file(self, path: str) -> Iterator[str]:
        """Yields a local path whose file replaces `path` atomically if the block succeeds."""
        staging_path = posixpath.join(self._get_staging_directory(path), f".{uuid.uuid4().hex}.tmp")
        try:
            yield staging_path
            self._commit_file(staging_path, path)
        finally:
            Path(staging_path).unlink(missing_ok=True)

    def copy(self, source: str, target: str, target_system: "FileSystem") -> None:
        """Copies a file or a directory tree to `target`, which is a path of `target_system`."""

        def copy_file(source_path: str, target_path: str, entry: Entry) -> None:
            target_system.make_directory(posixpath.dirname(target_path))
            self._copy_file(source_path, target_path, target_system, entry)

        def copy_entry(entry: Entry) -> None:
            copy_file(posixpath.join(source, entry.name), posixpath.join(target, entry.name), entry)

        if not self.is_directory(source):
            copy_file(source, target, Entry(source))
            return
        entries = self.list_files_recursively(source)
        target_system.make_directory(target)
        in_parallel(copy_entry, [entry for entry in entries if not is_graph_file(entry.name)])
        in_parallel(copy_entry, [entry for entry in entries if is_graph_file(entry.name)])

    @abc.abstractmethod
    def _copy_file(
        self, source: str, target: str, target_system: "FileSystem", entry: Entry
    ) -> None:
        """Copies one file. If `entry` has an ETag, it must be that version."""

    @abc.abstractmethod
    def _get_staging_directory(self, path: str) -> str:
        """Returns the local directory in which the new contents of `path` are written."""

    @abc.abstractmethod
    def _commit_file(self, staging_path: str, path: str) -> None:
        """Replaces `path` with a staged file, atomically."""


def is_graph_file(path: str) -> bool:
    """Whether `path` is a SavedModel's GRAPH_FILE."""
    return posixpath.basename(path) == GRAPH_FILE


def in_parallel[Item, Result](
    task: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Maps an I/O-bound task. An interrupt does not wait for the calls that are running."""
    pool = concurrent.futures.ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS)
    try:
        return list(pool.map(task, items))
    except Exception:
        pool.shutdown(cancel_futures=True)
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
