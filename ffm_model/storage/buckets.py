"""Clients for one bucket, which address objects by their exact keys.

obstore transfers the data, but it normalizes keys: it cannot tell the directory marker `dir/`
from the object `dir`, and one key with `//` or a control character fails a whole listing. So
botocore lists, deletes and reads such keys, through the XML API that S3 and GCS have in common.
"""

import contextlib
import errno
import re
from collections.abc import Callable, Iterator
from typing import Any

import botocore.exceptions
import google.auth.exceptions
import obstore
import tenacity

from ffm_model.storage import retries
from ffm_model.storage.file_system import Entry

_IRREGULAR_KEY = re.compile(r"(^|/)\.{0,2}(/|\Z)|[\x00-\x1f\x7f]")
_TRANSIENT_ERRORS = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    google.auth.exceptions.TransportError,
)
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class Bucket:
    """A bucket that only obstore accesses, so that all its keys are regular.

    Attributes:
        store: The obstore store.
        upload_store: The same, with the timeout for large uploads and server-side copies.
    """

    def __init__(self, store: Any, upload_store: Any) -> None:
        self.store = store
        self.upload_store = upload_store

    def list_keys(self, prefix: str, recursive: bool, page_size: int = 1000) -> Iterator[Entry]:
        """Yields entries named by their full keys. A subdirectory's key ends with a slash."""
        if recursive:
            for page in obstore.list(self.store, prefix or None, chunk_size=page_size):
                yield from map(_convert_metadata, page)
            return
        listing = obstore.list_with_delimiter(self.store, prefix or None)
        yield from map(_convert_metadata, listing["objects"])
        for subdirectory in listing["common_prefixes"]:
            yield Entry(f"{subdirectory}/")

    def get_entry(self, key: str) -> Entry:
        """Returns an object's metadata, or raises FileNotFoundError."""
        return _convert_metadata(obstore.head(self.store, key))

    def read_range(self, key: str, start: int, stop: int) -> tuple[bytes, Entry]:
        """Returns a non-empty range, and the metadata of the version that it came from."""
        response = obstore.get(self.store, key, options={"range": (start, stop)})
        entry = _convert_metadata(response.meta)
        return bytes(response.bytes()), entry

    def delete_object(self, key: str) -> None:
        """Deletes an object. It may raise FileNotFoundError if there is none."""
        obstore.delete(self.store, key)


class RemoteBucket(Bucket):
    """A bucket in S3 or GCS, where other tools may have written any key."""

    def __init__(self, name: str, client: Any, store: Any, upload_store: Any) -> None:
        super().__init__(store, upload_store)
        self._name = name
        self._client = client

    def list_keys(self, prefix: str, recursive: bool, page_size: int = 1000) -> Iterator[Entry]:
        parameters = {"Bucket": self._name, "Prefix": prefix, "MaxKeys": page_size}
        if not recursive:
            parameters["Delimiter"] = "/"
        while True:
            page = call_with_retries(lambda: self._client.list_objects_v2(**parameters))
            for item in page.get("Contents", ()):
                modified = item["LastModified"].timestamp()
                yield Entry(item["Key"], item["Size"], modified, _normalize_etag(item.get("ETag")))
            for item in page.get("CommonPrefixes", ()):
                yield Entry(item["Prefix"])
            if not page.get("NextContinuationToken"):
                return
            parameters["ContinuationToken"] = page["NextContinuationToken"]

    def get_entry(self, key: str) -> Entry:
        if is_regular_key(key):
            return super().get_entry(key)
        with _translate_not_found():
            response = call_with_retries(
                lambda: self._client.head_object(Bucket=self._name, Key=key)
            )
        return _convert_response(key, response["ContentLength"], response)

    def read_range(self, key: str, start: int, stop: int) -> tuple[bytes, Entry]:
        if is_regular_key(key):
            return super().read_range(key, start, stop)

        def fetch_range() -> tuple[bytes, Entry]:
            byte_range = f"bytes={start}-{stop - 1}"
            response = self._client.get_object(Bucket=self._name, Key=key, Range=byte_range)
            size = int(response["ContentRange"].rpartition("/")[2])
            return response["Body"].read(), _convert_response(key, size, response)

        with _translate_not_found():
            return call_with_retries(fetch_range)

    def delete_object(self, key: str) -> None:
        with _translate_not_found():
            call_with_retries(lambda: self._client.delete_object(Bucket=self._name, Key=key))


def is_regular_key(key: str) -> bool:
    """Whether a key has no control character, and no segment that is empty, `.` or `..`."""
    return not _IRREGULAR_KEY.search(key)


def call_with_retries[Result](request: Callable[[], Result]) -> Result:
    """Calls botocore or google-auth, and retries transient errors for as long as obstore does."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_delay(retries.RETRY_SECONDS),
        wait=tenacity.wait_random_exponential(
            retries.MIN_BACKOFF_SECONDS, retries.MAX_BACKOFF_SECONDS
        ),
        reraise=True,
    )
    return retrying(request)


def get_http_status(error: BaseException) -> int | None:
    """Returns the status of the response that botocore raised `error` for, if there was one."""
    if isinstance(error, botocore.exceptions.ClientError):
        return error.response["ResponseMetadata"].get("HTTPStatusCode")
    return None


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, _TRANSIENT_ERRORS):
        return "CERTIFICATE_VERIFY_FAILED" not in str(error)
    if isinstance(error, google.auth.exceptions.GoogleAuthError):
        return error.retryable
    return get_http_status(error) in TRANSIENT_STATUSES


@contextlib.contextmanager
def _translate_not_found() -> Iterator[None]:
    try:
        yield
    except botocore.exceptions.ClientError as error:
        if get_http_status(error) == 404:
            raise FileNotFoundError(errno.ENOENT, str(error)) from None
        raise


def _convert_metadata(metadata: Any) -> Entry:
    modified = metadata["last_modified"].timestamp()
    return Entry(metadata["path"], metadata["size"], modified, _normalize_etag(metadata["e_tag"]))


def _convert_response(key: str, size: int, response: Any) -> Entry:
    modified = response["LastModified"].timestamp()
    return Entry(key, size, modified, _normalize_etag(response.get("ETag")))


def _normalize_etag(etag: str | None) -> str | None:
    """Removes the quotes, which some stores send in a header but not in a listing."""
    return etag.removeprefix("W/").strip('"') if etag else None
