"""Timeouts and retries of object store requests, and waiting for a request interruptibly."""

import concurrent.futures
import contextlib
import contextvars
import errno
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

# obstore signs a request once for all its attempts, so this must stay below 5 minutes.
RETRY_SECONDS = 240.0
MIN_BACKOFF_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 10.0
# The longest silence on a connection before the request is sent again.
READ_TIMEOUT_SECONDS = 20.0
# obstore's read timeout includes the time to send the body, so large uploads need a longer one.
UPLOAD_TIMEOUT_SECONDS = 180.0
_CLEANUP_TIMEOUT_SECONDS = 3.0
_POLL_SECONDS = 0.1
_LOG_AFTER_SECONDS = 30.0

_shutting_down = threading.Event()
_is_cleanup = contextvars.ContextVar("is_cleanup", default=False)
_log = logging.getLogger(__name__)


class OutageError(OSError):
    """A store did not serve a request within its time limit."""


def begin_shutdown() -> None:
    """Applies the cleanup timeout to every pending and future request of this process."""
    _shutting_down.set()


@contextlib.contextmanager
def cleaning_up() -> Iterator[None]:
    """Applies the cleanup timeout to the block, if an interrupt or an outage is being handled."""
    token = _is_cleanup.set(_is_handling_interrupt_or_outage())
    try:
        yield
    finally:
        _is_cleanup.reset(token)


def get_timeout() -> float | None:
    """Returns the cleanup timeout in seconds if it applies to the caller, or else None."""
    if _is_cleanup.get() or _shutting_down.is_set():
        return _CLEANUP_TIMEOUT_SECONDS
    return None


def run_interruptibly[Result](request: Callable[[], Result], url: str) -> Result:
    """Returns `request()`, which runs in a daemon thread while the caller waits.

    Python handles no signal during a call into obstore, which can last `RETRY_SECONDS`. Cleanup
    after an interrupt or an outage abandons a request after `_CLEANUP_TIMEOUT_SECONDS`.
    """
    future = concurrent.futures.Future[Result]()
    start_time = time.monotonic()

    def run_request() -> None:
        try:
            future.set_result(request())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_request, name="ffm-storage", daemon=True).start()
    has_logged = False
    while not concurrent.futures.wait([future], _POLL_SECONDS).done:
        elapsed = time.monotonic() - start_time
        timeout = get_timeout()
        if timeout is not None and elapsed > timeout:
            raise OutageError(errno.ETIMEDOUT, f"no response in {elapsed:.0f} s")
        if elapsed > _LOG_AFTER_SECONDS and not has_logged:
            _log.info("Still waiting for %s after %.0f s.", url, elapsed)
            has_logged = True

    error = future.exception()
    elapsed = time.monotonic() - start_time
    if isinstance(error, OSError) and error.errno == errno.EIO and elapsed >= RETRY_SECONDS:
        raise OutageError(errno.EIO, f"{error.strerror} (retried for {elapsed:.0f} s)") from error
    return future.result()


def _is_handling_interrupt_or_outage() -> bool:
    """Whether the caller is in an `except` or `finally` block that one of the two has led to."""
    error = sys.exception()
    while error is not None:
        if isinstance(error, KeyboardInterrupt | OutageError):
            return True
        error = error.__context__
    return False
