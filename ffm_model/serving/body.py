"""Receives and decompresses an HTTP request's body, within the size and time limits."""

import asyncio
import gzip
import io
import zlib

from starlette.types import Receive, Scope

from ffm_model.config.limits import MAX_BODY_SECONDS, MAX_REQUEST_BYTES
from ffm_model.serving.batching import Batcher
from ffm_model.serving.protocol import RequestError

_TOO_LARGE = f"is over the limit of {MAX_REQUEST_BYTES >> 20} MiB."


async def read_body(scope: Scope, receive: Receive, batcher: Batcher) -> bytes:
    """Returns the decoded body. It stops reading as soon as `batcher` has no capacity for it."""
    headers = dict(scope["headers"])
    size = int(headers.get(b"content-length", 0))
    body = bytearray()
    has_more = True
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            while has_more and size <= MAX_REQUEST_BYTES:
                batcher.check_capacity(size)
                message = await receive()
                if message["type"] != "http.request":
                    raise RequestError("The connection closed before the body was complete.")
                body += message.get("body", b"")
                size = max(size, len(body))
                has_more = message.get("more_body", False)
        if size > MAX_REQUEST_BYTES:
            raise RequestError(f"The body {_TOO_LARGE}", 413)
        if b"content-encoding" in headers:
            return await _decode_body(bytes(body), headers[b"content-encoding"])
    except TimeoutError:
        raise RequestError(
            f"The body took over {MAX_BODY_SECONDS} seconds to arrive.", 408
        ) from None
    except asyncio.CancelledError:
        raise RequestError("The server is shutting down.", 503) from None
    return bytes(body)


async def _decode_body(body: bytes, content_encoding: bytes) -> bytes:
    encoding = content_encoding.decode("latin-1").strip().lower()
    if encoding in ("", "identity"):
        return body
    if encoding in ("gzip", "x-gzip"):
        return await asyncio.to_thread(_decompress_gzip, body)
    raise RequestError(
        f"Content-Encoding {encoding!r:.80} is not supported. Use gzip, or none.", 415
    )


def _decompress_gzip(compressed: bytes) -> bytes:
    """Decompresses every member, but never more than one byte past MAX_REQUEST_BYTES."""
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(compressed)) as stream:
            body = stream.read(MAX_REQUEST_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise RequestError(f"Content-Encoding is gzip, but the body is invalid: {error}.") from None
    if len(body) > MAX_REQUEST_BYTES:
        raise RequestError(f"The decompressed body {_TOO_LARGE}", 413)
    return body
