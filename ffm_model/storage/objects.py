"""The file system of `gs://` and `s3://` URLs, and of `memory://`, which stays in one process.

Directory markers (`dir/`, `dir_$folder$`, or an empty object `dir` beside `dir/file`) are never
reported as files. Conditional writes and range reads have no local equivalent, and are functions.
"""

import contextlib
import errno
import functools
import io
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, cast

import botocore.exceptions
import botocore.parsers
import google.auth.exceptions
import obstore
from obstore import exceptions

from ffm_model.storage import connections, retries
from ffm_model.storage.buckets import Bucket, get_http_status, is_regular_key
from ffm_model.storage.file_system import Entry, FileSystem, in_parallel, is_graph_file
from ffm_model.storage.local import LocalFileSystem

SCHEMES = ("gs://", "s3://", "memory://")
_S3_CREDENTIAL_OPTIONS = ("s3_access_key_id", "s3_secret_access_key", "s3_session_token")
# Those of Beam's options that configure access to a store.
ACCESS_OPTIONS = (
    *_S3_CREDENTIAL_OPTIONS,
    "s3_endpoint_url",
    "s3_region_name",
    "impersonate_service_account",
)

_PART_BYTES = 32 << 20
_DOWNLOAD_CHUNK_BYTES = 8 << 20
_MAX_READ_AHEAD_BYTES = 16 << 20
_SMALL_UPLOAD_BYTES = 256 << 10
_HADOOP_MARKER_SUFFIX = "_$folder$"
_CLIENT_ERRORS = (
    exceptions.BaseError,
    botocore.exceptions.BotoCoreError,
    botocore.exceptions.ClientError,
    botocore.parsers.ResponseParserError,
    google.auth.exceptions.GoogleAuthError,
    ValueError,
)

_access_options: dict[str, str] = {}
_log = logging.getLogger(__name__)


class WriteConflict(Exception):
    """The precondition of a conditional write did not hold."""


class ObjectVersion(NamedTuple):
    """An object's contents and modification time, and its `version` for a conditional write."""

    data: bytes
    modified: float
    version: dict[str, str]


def set_access_options(options: Mapping[str, str]) -> None:
    """Makes this process use the ACCESS_OPTIONS among `options` from now on."""
    new_options = {name: options[name] for name in ACCESS_OPTIONS if name in options}
    merged = dict(_access_options)
    if "s3_access_key_id" in new_options:  # An earlier key's secret and token do not apply to it.
        for name in _S3_CREDENTIAL_OPTIONS:
            merged.pop(name, None)
    merged |= new_options
    if merged != _access_options:
        _access_options.clear()
        _access_options.update(merged)
        _open_bucket.cache_clear()


def get_worker_access_options() -> dict[str, str]:
    """Returns the options in use, except impersonation: workers have their own service account."""
    return {name: value for name, value in _access_options.items() if name.startswith("s3_")}


class ObjectFileSystem(FileSystem):
    """URLs with one of the SCHEMES. A directory is a key prefix, and a move is not atomic."""

    def stat(self, path: str) -> Entry | None:
        key = _get_key(path)
        if not key or key.endswith("/"):
            return None
        try:
            entry = _request(path, lambda bucket: bucket.get_entry(key))
        except FileNotFoundError:
            return None
        if entry.size == 0 and self.is_directory(path):
            return None
        return entry._replace(name=key.rpartition("/")[2])

    def is_directory(self, path: str) -> bool:
        """Whether any key is below `path`, even if only its directory marker."""
        prefix = _get_prefix(path)
        return _request(
            path, lambda bucket: any(bucket.list_keys(prefix, recursive=True, page_size=1))
        )

    def exists(self, path: str) -> bool:
        return self.stat(path) is not None or self.is_directory(path)

    def list_entries(self, directory: str) -> list[Entry]:
        """The subdirectory in `a//b` is named ''."""
        entries = _list_relative(directory, recursive=False)
        subdirectories = [Entry(entry.name[:-1]) for entry in entries if entry.size is None]
        return _exclude_markers(entries) + subdirectories

    def list_names(self, directory: str) -> set[str]:
        return {entry.name for entry in self.list_entries(directory)} - {"", ".", ".."}

    def list_files_recursively(self, directory: str) -> list[Entry]:
        entries = []
        for entry in _exclude_markers(_list_relative(directory, recursive=True)):
            if is_regular_key(entry.name):
                entries.append(entry)
            else:  # A name such as `/a` or `../a` would be copied outside the target directory.
                _log.warning(
                    "Skipping %r in %s: its key is not a valid path.", entry.name, directory
                )
        return entries

    def open(self, path: str, size: int | None = None, etag: str | None = None) -> BinaryIO:
        return cast(BinaryIO, self._open_reader(path, size, etag))

    def read(self, path: str) -> bytes:
        return read_snapshot(path).data

    def write(self, path: str, data: bytes | memoryview) -> None:
        payload = bytes(data)
        _upload(path, payload, len(payload))

    def put_file(self, local_path: str, target: str) -> None:
        _upload(target, Path(local_path), os.path.getsize(local_path))

    def make_directory(self, path: str) -> None:
        """A prefix exists as soon as an object has it."""

    @contextlib.contextmanager
    def stage_directory(self, directory: str) -> Iterator[str]:
        with tempfile.TemporaryDirectory() as staging_directory:
            yield staging_directory
            LocalFileSystem().copy(staging_directory, directory, self)

    def remove(self, path: str) -> None:
        directory_url = f"{_get_bucket_url(path)}/{_get_prefix(path)}"
        with retries.cleaning_up():
            urls = [directory_url + entry.name for entry in _list_relative(path, recursive=True)]
        _delete_objects([url for url in urls if is_graph_file(url)])
        _delete_objects([url for url in urls if not is_graph_file(url)] + [path])

    def move(self, source: str, target: str) -> None:
        self.copy(source, target, self)
        self.remove(source)

    def replace(self, source: str, target: str, backup: str) -> None:
        # Without this marker, a second attempt could remove the objects that the first one moved.
        if not self.exists(backup):
            self.remove(target)
            self.write(backup, b"")
        self.move(source, target)

    def _copy_file(self, source: str, target: str, target_system: FileSystem, entry: Entry) -> None:
        if _get_bucket_url(source) == _get_bucket_url(target):
            _copy_on_server(source, target)
            return
        with target_system.stage_file(target) as staging_path:
            self._open_reader(source, entry.size, entry.etag).download(staging_path)

    def _get_staging_directory(self, path: str) -> str:
        return tempfile.gettempdir()

    def _commit_file(self, staging_path: str, path: str) -> None:
        self.put_file(staging_path, path)

    def _open_reader(self, url: str, size: int | None, etag: str | None) -> "_ObjectReader":
        """Opens the version that a listing gave `size` and `etag` for, or else the current one."""
        if size is not None:
            return _ObjectReader(url, size, etag)
        entry = self.stat(url)
        if entry is None:
            raise FileNotFoundError(errno.ENOENT, "there is no such object")
        return _ObjectReader(url, entry.size or 0, entry.etag)


def read_snapshot(url: str) -> ObjectVersion:
    """Returns an object's contents and version, from one response."""

    def fetch_object(bucket: Bucket) -> ObjectVersion:
        response = obstore.get(bucket.store, _get_key(url))
        modified = response.meta["last_modified"].timestamp()
        version = _extract_version(response.meta)
        return ObjectVersion(bytes(response.bytes()), modified, version)

    return _request(url, fetch_object)


def read_ranges(url: str, bounds: Iterable[tuple[int, int]]) -> list[bytes]:
    """Fetches non-empty `(start, stop)` ranges in parallel, all from one version of an object."""
    responses = in_parallel(lambda bound: _read_range(url, *bound), bounds)
    if len({entry.etag for _, entry in responses}) > 1:
        raise _make_replaced_error()
    return [data for data, _ in responses]


def write_if_unchanged(url: str, data: bytes, version: dict[str, str] | None) -> dict[str, str]:
    """Replaces `version` or, if it is None, creates the object. Returns the new version.

    The write may have succeeded even if this raises: when its response is lost, the retry
    conflicts with the first attempt.
    """

    def upload(bucket: Bucket) -> dict[str, str]:
        mode: Any = version or "create"
        try:
            return _extract_version(obstore.put(bucket.store, _get_key(url), data, mode=mode))
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError) as error:
            raise WriteConflict from error

    return _request(url, upload)


def _upload(url: str, payload: bytes | Path, size: int) -> None:
    """Writes `size` bytes, from memory or from a local file, atomically."""

    def put_object(bucket: Bucket) -> None:
        store = bucket.store if size <= _SMALL_UPLOAD_BYTES else bucket.upload_store
        obstore.put(store, _get_key(url), payload, chunk_size=_PART_BYTES, max_concurrency=4)

    _request(url, put_object)


def _copy_on_server(source: str, target: str) -> None:
    source_key = _get_key(source)
    target_key = _get_key(target)
    _request(source, lambda bucket: obstore.copy(bucket.upload_store, source_key, target_key))


def _delete_objects(urls: list[str]) -> None:
    """Deletes the objects that exist among `urls`."""

    def delete_object(url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            _request(url, lambda bucket: bucket.delete_object(_get_key(url)))

    in_parallel(delete_object, [url for url in urls if _get_key(url)])


class _ObjectReader(io.RawIOBase):
    """Reads one version of an object by range requests, and raises if it is replaced.

    The version is `etag`, or else that of the first response. The reader reads ahead by an eighth
    of the bytes read sequentially so far, so small reads take few requests and waste few bytes.
    """

    def __init__(self, url: str, size: int, etag: str | None = None) -> None:
        self._url = url
        self._size = size
        self._etag = etag
        self._position = 0
        self._sequential_bytes = 0
        self._buffer = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        position = origins[whence] + offset
        if position != self._position:
            self._position = position
            self._sequential_bytes = 0
            self._buffer = memoryview(b"")
        return position

    def read(self, size: int | None = -1) -> bytes:
        """Unlike the base class, allocates no more than remains, and fetches that at once."""
        remaining = max(0, self._size - self._position)
        if size is None or not 0 <= size <= remaining:
            size = remaining
        return super().read(size) or b""

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        count = max(0, min(len(target), self._size - self._position))
        buffered_count = min(count, len(self._buffer))
        target[:buffered_count] = self._buffer[:buffered_count]
        if buffered_count == count:
            self._buffer = self._buffer[count:]
        else:
            read_ahead = min(self._sequential_bytes // 8, _MAX_READ_AHEAD_BYTES)
            stop = min(self._size, self._position + count + read_ahead)
            data = memoryview(self._fetch_range(self._position + buffered_count, stop))
            missing_count = count - buffered_count
            target[buffered_count:count] = data[:missing_count]
            self._buffer = data[missing_count:]
        self._position += count
        self._sequential_bytes += count
        return count

    def download(self, path: str) -> None:
        """Writes the whole object to a local file. Each chunk has its own retries."""
        with open(path, "wb") as file:
            for start in range(0, self._size, _DOWNLOAD_CHUNK_BYTES):
                file.write(self._fetch_range(start, min(start + _DOWNLOAD_CHUNK_BYTES, self._size)))

    def _fetch_range(self, start: int, stop: int) -> bytes:
        data, entry = _read_range(self._url, start, stop)
        self._etag = self._etag or entry.etag
        if entry.etag != self._etag or entry.size != self._size:
            raise _make_replaced_error()
        return data


def _read_range(url: str, start: int, stop: int) -> tuple[bytes, Entry]:
    return _request(url, lambda bucket: bucket.read_range(_get_key(url), start, stop))


def _make_replaced_error() -> OSError:
    return OSError(
        errno.ESTALE, "the object was replaced while it was being read. Run the command again"
    )


def _list_relative(url: str, recursive: bool) -> list[Entry]:
    prefix = _get_prefix(url)
    entries = _request(url, lambda bucket: list(bucket.list_keys(prefix, recursive)))
    return [entry._replace(name=entry.name.removeprefix(prefix)) for entry in entries]


def _exclude_markers(entries: list[Entry]) -> list[Entry]:
    """Returns the files among the entries of one listing."""
    directories = {entry.name.rpartition("/")[0] for entry in entries}
    for directory in list(directories):
        directories.update(map(str, PurePosixPath(directory).parents))

    def is_marker(entry: Entry) -> bool:
        if not entry.name or entry.name.endswith("/"):
            return True
        is_directory_name = entry.name in directories or entry.name.endswith(_HADOOP_MARKER_SUFFIX)
        return entry.size == 0 and is_directory_name

    return [entry for entry in entries if not is_marker(entry)]


def _extract_version(metadata: Any) -> dict[str, str]:
    return {name: metadata[name] for name in ("e_tag", "version") if metadata[name]}


def _get_bucket_url(url: str) -> str:
    """Returns `scheme://bucket`."""
    return "/".join(url.split("/", 3)[:3])


def _get_key(url: str) -> str:
    return url[len(_get_bucket_url(url)) + 1 :]


def _get_prefix(url: str) -> str:
    key = _get_key(url)
    return key if not key or key.endswith("/") else f"{key}/"


def _request[Result](url: str, operation: Callable[[Bucket], Result]) -> Result:
    """Applies `operation` to the bucket of `url`."""

    def run_operation() -> Result:
        with _translate_errors():
            bucket = _open_bucket(_get_bucket_url(url))
            try:
                return operation(bucket)
            except (FileNotFoundError, exceptions.NotFoundError):
                raise FileNotFoundError(errno.ENOENT, "there is no such object") from None

    return retries.run_interruptibly(run_operation, url)


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except _CLIENT_ERRORS as error:
        is_denied = isinstance(error, exceptions.PermissionDeniedError)
        error_number = errno.EACCES if is_denied or get_http_status(error) == 403 else errno.EIO
        # obstore appends a debug dump after a blank line.
        raise OSError(error_number, str(error).partition("\n\n")[0]) from error


@functools.cache
def _open_bucket(bucket_url: str) -> Bucket:
    scheme, _, name = bucket_url.partition("://")
    if scheme == "memory":
        return connections.connect_memory(name)
    if scheme == "gs":
        return connections.connect_gcs(name, dict(_access_options))
    return connections.connect_s3(name, dict(_access_options))


# A forked child must not share its parent's connections.
os.register_at_fork(after_in_child=_open_bucket.cache_clear)
