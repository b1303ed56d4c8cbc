"""Keeps two runs from writing to one directory at once."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import filelock

from ffm_model.config.errors import FfmError, MachineError
from ffm_model.storage import files, objects, retries

_RENEW_SECONDS = 20
_LEASE_SECONDS = 120
_MAX_WRITE_ATTEMPTS = 5
_RELEASED = b""
_LOCK_FILE = ".lock"
_BUSY_MESSAGE = "Another run is writing to {}. Wait for it to end."

# Raises unless the lock is still held.
ConfirmLock = Callable[[], None]


def lock_directory(directory: str) -> contextlib.AbstractContextManager[ConfirmLock]:
    """Locks a directory, or raises if another run has. A killed run's lock expires."""
    return _hold_file_lock(directory) if files.is_local(directory) else _hold_lease(directory)


@contextlib.contextmanager
def _hold_file_lock(directory: str) -> Iterator[ConfirmLock]:
    lock = filelock.FileLock(files.join(directory, _LOCK_FILE), blocking=False)
    with files.report_errors(f"lock {directory}"):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise FfmError(_BUSY_MESSAGE.format(directory)) from None
    try:
        yield lambda: None
    finally:
        lock.release()


class _Lease:
    """One object that only conditional writes change. It is free if it is empty or has expired."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._path = files.join(directory, _LOCK_FILE)
        self._owner_id = uuid.uuid4().hex.encode()
        self._version: dict[str, str] | None = None
        self._mutex = threading.Lock()

    def acquire(self) -> None:
        with files.report_errors(f"lock {self._directory}"):
            if snapshot := self._read_snapshot():
                is_expired = time.time() - snapshot.modified >= _LEASE_SECONDS
                if snapshot.data != _RELEASED and not is_expired:
                    raise self._make_busy_error()
                self._version = snapshot.version
            if not self._compare_and_swap(self._make_claim()):
                raise self._make_busy_error()

    def renew(self) -> None:
        with self._mutex, files.report_errors(f"lock {self._directory}"):
            is_held = self._compare_and_swap(self._make_claim())
        if not is_held:
            # MachineError keeps the unfinished work, which now belongs to the other run.
            raise MachineError(
                f"Another run has taken over {self._directory}, so nothing was published."
            )

    def release(self) -> None:
        """Frees the lease. If the store is unavailable, the lease expires instead."""
        with contextlib.suppress(OSError):
            self._compare_and_swap(_RELEASED)

    def _compare_and_swap(self, data: bytes) -> bool:
        """Writes `data` and returns True, unless another run has changed the object.

        A failed write may have landed, so the object's contents decide.
        """
        for _ in range(_MAX_WRITE_ATTEMPTS):
            try:
                self._version = objects.write_if_unchanged(self._path, data, self._version)
                return True
            except retries.OutageError:
                raise
            except (objects.WriteConflict, OSError) as error:
                write_error = error
            snapshot = self._read_snapshot()
            if snapshot and (snapshot.data == data or snapshot.data.startswith(self._owner_id)):
                self._version = snapshot.version
                if snapshot.data == data:
                    return True
            elif (snapshot.version if snapshot else None) != self._version:
                return False
        if isinstance(write_error, OSError):
            raise write_error
        raise OSError(f"the store rejected {_MAX_WRITE_ATTEMPTS} conditional writes")

    def _read_snapshot(self) -> objects.ObjectVersion | None:
        try:
            return objects.read_snapshot(self._path)
        except FileNotFoundError:
            return None

    def _make_busy_error(self) -> FfmError:
        message = _BUSY_MESSAGE.format(self._directory)
        return FfmError(f"{message} A killed run's lock expires in {_LEASE_SECONDS} s.")

    def _make_claim(self) -> bytes:
        """Each claim is unique, since S3 derives an object's version from its contents."""
        return self._owner_id + uuid.uuid4().hex.encode()


@contextlib.contextmanager
def _hold_lease(directory: str) -> Iterator[ConfirmLock]:
    lease = _Lease(directory)
    lease.acquire()
    finished = threading.Event()

    def renew_periodically() -> None:
        while not finished.wait(_RENEW_SECONDS):
            with contextlib.suppress(FfmError):  # The lease outlasts several failed renewals.
                lease.renew()

    renewer = threading.Thread(target=renew_periodically, daemon=True)
    renewer.start()
    try:
        yield lease.renew
    finally:
        finished.set()
        with retries.cleaning_up():
            renewer.join(retries.get_timeout())
            if not renewer.is_alive():
                lease.release()
