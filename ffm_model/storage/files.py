"""Every file operation, on local paths and on object stores. TensorFlow gets only local paths.

Each function calls the `FileSystem` of its path, and reports a failure as a MachineError.
"""

import contextlib
import os
import posixpath
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any, BinaryIO, ClassVar

import tensorflow as tf

from ffm_model.config.base import PathLike
from ffm_model.config.errors import FfmError, MachineError
from ffm_model.storage import file_system, objects
from ffm_model.storage.file_system import Entry, FileSystem
from ffm_model.storage.local import LocalFileSystem

# The name prefix of a directory that is needed only while the command that created it runs.
SCRATCH_PREFIX = ".ffm-scratch-"
GRAPH_FILE = file_system.GRAPH_FILE

join = posixpath.join

_LOCAL_FILE_SYSTEM = LocalFileSystem()
_OBJECT_FILE_SYSTEM = objects.ObjectFileSystem()


def is_local(path: str) -> bool:
    """Whether a path is on this machine's file system."""
    return "://" not in path


def is_supported(path: str) -> bool:
    """Whether these functions accept a path. Beam may be able to read others."""
    return is_local(path) or path.startswith(objects.SCHEMES)


def _get_file_system(path: str) -> FileSystem:
    if not is_supported(path):
        raise FfmError(f"{path} must be a local path, or start with gs:// or s3://.")
    return _LOCAL_FILE_SYSTEM if is_local(path) else _OBJECT_FILE_SYSTEM


def normalize(path: PathLike) -> str:
    """Returns an absolute path, which does not depend on a worker's working directory."""
    text = os.fspath(path)
    if is_local(text):
        return os.path.abspath(os.path.expanduser(text))
    scheme, _, bucket_and_key = text.partition("://")
    return f"{scheme}://{posixpath.normpath(bucket_and_key)}"


def normalize_model_path(path: PathLike) -> str:
    """Normalizes the path of a SavedModel, and rejects one that TensorFlow cannot load."""
    path = normalize(path)
    if wildcard := re.search(r"[][*?]", path):
        raise FfmError(
            f"TensorFlow cannot load a model from {path}, as it takes the {wildcard[0]} for a "
            "pattern. Use a directory whose path has none of [ ] * ?."
        )
    return path


@contextlib.contextmanager
def report_errors(action: str) -> Iterator[None]:
    """Converts an I/O error, such as a full disk, to a MachineError that names `action`."""
    try:
        yield
    except (tf.errors.OpError, OSError) as error:
        raise MachineError(f"Cannot {action}: {getattr(error, 'message', error)}") from error


def stat(path: str) -> Entry | None:
    """Returns a file's metadata, or None if `path` is a directory or does not exist."""
    with report_errors(f"read {path}"):
        return _get_file_system(path).stat(path)


def is_directory(path: str) -> bool:
    """Whether a path is a directory. On an object store, an empty one needs a directory marker."""
    with report_errors(f"list {path}"):
        return _get_file_system(path).is_directory(path)


def exists(path: str) -> bool:
    """Whether a path is a file or a directory."""
    with report_errors(f"read {path}"):
        return _get_file_system(path).exists(path)


def list_entries(directory: str) -> list[Entry]:
    """Lists a directory, sorted by name. It need not exist. A special file has size -1."""
    with report_errors(f"list {directory}"):
        unsorted_entries = _get_file_system(directory).list_entries(directory)
    return sorted(unsorted_entries, key=lambda entry: entry.name)


def list_directory(path: str) -> list[str]:
    """Returns the sorted names in a directory, which need not exist."""
    with report_errors(f"list {path}"):
        return sorted(_get_file_system(path).list_names(path))


def open_file(path: str, size: int | None = None, etag: str | None = None) -> BinaryIO:
    """Opens a file for reading. Reading an object raises OSError once it has been replaced.

    Args:
        path: The file.
        size: An object's size from a listing, which saves a request.
        etag: Its ETag from the same listing, which pins every reader to that version.
    """
    return _get_file_system(path).open(path, size, etag)


def read(path: str) -> bytes:
    """Returns a file's contents."""
    with report_errors(f"read {path}"):
        return _get_file_system(path).read(path)


def write(path: str, data: bytes | memoryview) -> None:
    """Writes a file atomically, in a directory that exists."""
    with report_errors(f"write {path}"):
        _get_file_system(path).write(path, data)


@contextlib.contextmanager
def stage_file(path: str) -> Iterator[str]:
    """Yields a local path whose file replaces `path` atomically if the block succeeds."""
    with report_errors(f"write {path}"), _get_file_system(path).stage_file(path) as staging_path:
        yield staging_path


@contextlib.contextmanager
def stage_directory(path: str) -> Iterator[str]:
    """Yields a local directory whose files are in `path` when the block has succeeded."""
    with report_errors(f"write {path}"), _get_file_system(path).stage_directory(path) as directory:
        yield directory


def make_directory(path: str) -> str:
    """Creates a directory and its parents, and returns its path."""
    with report_errors(f"create {path}"):
        _get_file_system(path).make_directory(path)
    return path


def remove(path: str) -> None:
    """Removes a file or a directory tree, if it exists. A link is removed, not followed."""
    with report_errors(f"remove {path}"):
        _get_file_system(path).remove(path)


def move(source: str, target: str) -> None:
    """Moves a file or a directory to an unused path in the same file system.

    A local move is atomic. On an object store, an interrupted move can be repeated.
    """
    with report_errors(f"move {source} to {target}"):
        _get_file_system(source).move(source, target)


def replace(source: str, target: str, backup: str) -> None:
    """Moves `source` over `target`, so that it can be resumed. See `FileSystem.replace`."""
    with report_errors(f"move {source} to {target}"):
        _get_file_system(source).replace(source, target, backup)


def copy(source: str, target: str) -> None:
    """Copies a file or a directory. Within one bucket, no data passes through this process."""
    with report_errors(f"copy {source} to {target}"):
        _get_file_system(source).copy(source, target, _get_file_system(target))


class LocalCopy:
    """Makes a file or a directory available at a local `path` for the lifetime of this object.

    A local source is not copied.
    """

    _finalizers: ClassVar[list[Any]] = []

    def __init__(self, source: str) -> None:
        self.path = source
        if is_local(source):
            return
        with report_errors(f"copy {source}"):
            directory = tempfile.mkdtemp(prefix="ffm-")
        self._finalizers[:] = [finalizer for finalizer in self._finalizers if finalizer.alive]
        self._finalizers.append(
            weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        )
        self.path = join(directory, "copy")
        copy(source, self.path)

    @classmethod
    def remove_all(cls) -> None:
        """Removes every copy, for a process that is about to exit without running finalizers."""
        for finalizer in cls._finalizers:
            finalizer()
