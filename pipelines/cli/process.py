"""The entry point. It imports little, so that Ctrl-C is handled from the start."""

import contextlib
import logging
import os
import signal
import sys
from typing import Any, NoReturn

_INTERRUPTED_STATUS = 128 + signal.SIGINT


class _InterruptHandler:
    """The first SIGINT or SIGTERM lets the command clean up, and a second exits immediately."""

    def __init__(self) -> None:
        self.was_interrupted = False
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, self._handle_signal)

    def _handle_signal(self, *_: Any) -> None:
        if self.was_interrupted:
            _exit_interrupted()
        self.was_interrupted = True
        # Libraries would report the KeyboardInterrupt, or its consequences, on stderr or in logs.
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        logging.disable()
        sys.unraisablehook = _exit_interrupted  # Python ignores an exception in a finalizer.
        if retries := sys.modules.get("ffm_model.storage.retries"):
            with contextlib.suppress(AttributeError):  # Its import may be in progress.
                retries.begin_shutdown()
        raise KeyboardInterrupt


def _exit_interrupted(*_: Any) -> NoReturn:
    """Reports the interrupt and exits. Every command is safe to kill."""
    os.write(2, b"ffm: interrupted. Earlier results are unchanged.\n")
    _exit_process(_INTERRUPTED_STATUS)


def _exit_process(status: int) -> NoReturn:
    """Removes temporary copies, terminates child processes, and skips interpreter shutdown."""
    if files := sys.modules.get("ffm_model.storage.files"):
        with contextlib.suppress(AttributeError):  # Its import may have been interrupted.
            files.LocalCopy.remove_all()
    if psutil := sys.modules.get("psutil"):
        with contextlib.suppress(Exception):
            for child in psutil.Process().children(recursive=True):  # Such as Beam's job server.
                child.terminate()
    os._exit(status)


def run() -> None:
    """Sets up the process, runs the command line and exits."""
    handler = _InterruptHandler()
    try:
        from pipelines.cli.main import main

        logging.basicConfig(format="%(message)s")
        for package in ("pipelines", "ffm_model"):
            logging.getLogger(package).setLevel(logging.INFO)
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        status = main()
        sys.stdout.flush()
        if status and handler.was_interrupted:
            _exit_interrupted()
        # Every file is closed by now, and unloading TensorFlow would take most of a second.
        _exit_process(status)
    except BrokenPipeError:
        _exit_process(128 + signal.SIGPIPE)
    except BaseException:
        if handler.was_interrupted:  # A library may have wrapped the interrupt in another error.
            _exit_interrupted()
        raise
