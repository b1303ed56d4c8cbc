import itertools
import os
import signal
import threading

import pytest
from werkzeug.wrappers import Response

from ffm_model.config.errors import MachineError
from ffm_model.storage import file_system, files, locking, objects, retries
from tests.store_emulator import S3_ROOT


@pytest.mark.parametrize("status", [429, 503])
def test_each_operation_survives_more_failures_than_the_default_retries(root, emulator, status):
    counter = itertools.count(1)
    emulator.intercept = lambda _, serve: Response(status=status) if next(counter) % 13 else serve()
    files.write(f"{root}/d/file", b"data")
    assert files.read(f"{root}/d/file") == b"data"
    assert files.list_directory(f"{root}/d") == ["file"]
    files.remove(f"{root}/d/file")
    assert not emulator.objects


def test_a_stalled_request_is_sent_again(root, emulator, stall, monkeypatch):
    monkeypatch.setattr(retries, "READ_TIMEOUT_SECONDS", 0.3)
    seen_requests = set()

    def stall_first_attempt(request, serve):
        if (request.method, request.url) in seen_requests:
            return serve()
        seen_requests.add((request.method, request.url))
        stall()
        return Response(status=400)

    emulator.intercept = stall_first_attempt
    files.write(f"{root}/file", b"data")
    assert files.read(f"{root}/file") == b"data"
    assert files.list_directory(root) == ["file"]


def test_a_stalled_response_body_is_resumed(root, emulator, stall, monkeypatch):
    monkeypatch.setattr(retries, "READ_TIMEOUT_SECONDS", 0.3)
    emulator.put_objects({"file": b"head,tail"})

    def yield_half():
        yield b"head,"
        stall()

    def stall_whole_reads(request, serve):
        response = serve()
        if "Range" not in request.headers:
            response.response = yield_half()
        return response

    emulator.intercept = stall_whole_reads
    assert files.read(f"{root}/file") == b"head,tail"


def test_a_signal_interrupts_a_stalled_request_and_cleanup_gives_up(emulator, stall, monkeypatch):
    monkeypatch.setattr(retries, "_CLEANUP_TIMEOUT_SECONDS", 0.1)
    counter = itertools.count()

    def interrupt_and_stall(request, serve):
        if next(counter) == 0:
            os.kill(os.getpid(), signal.SIGUSR1)
        stall()
        return Response(status=400)

    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), locking.lock_directory(f"{S3_ROOT}/run"):
            emulator.intercept = interrupt_and_stall
            objects.read_ranges(f"{S3_ROOT}/file", [(0, 1)])
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert emulator.objects["run/.lock"].data  # The release was abandoned.


def test_shutdown_ends_the_wait_of_any_thread(emulator, stall, monkeypatch):
    monkeypatch.setattr(retries, "_CLEANUP_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(retries, "_shutting_down", threading.Event())

    def shut_down_and_stall(request, serve):
        retries.begin_shutdown()
        stall()
        return Response(status=400)

    emulator.intercept = shut_down_and_stall
    with pytest.raises(MachineError, match="no response"):
        file_system.in_parallel(files.read, [f"{S3_ROOT}/file"])


def test_an_outage_ends_in_a_machine_error(root, emulator, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_SECONDS", 0.2)
    emulator.intercept = lambda *_: Response(status=503)
    for operation in (files.read, files.list_directory):
        with pytest.raises(MachineError, match=r"(?s)503.*retried for"):
            operation(f"{root}/file")
