"""The entry point of a worker process. Its argument is the control connection's descriptor."""

import contextlib
import gc
import logging
import os
import shutil
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import NoReturn

from ffm_model.config.errors import FfmError
from ffm_model.serving.supervisor import EXIT_TIMEOUT_SECONDS, STARTED, WorkerConfig
from ffm_model.startup import fast_imports, import_tensorflow

# With the default threshold, each batch's few thousand objects would trigger a collection.
_GC_THRESHOLD = 50_000

_log = logging.getLogger(__name__)


def main() -> NoReturn:
    """Serves requests until SIGTERM arrives or the supervisor exits."""
    connection = Connection(int(sys.argv[1]))
    config: WorkerConfig = connection.recv()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ffm_model").setLevel(config.log_level)
    status = 0
    try:
        # uvicorn replaces this handler, drains its requests, and then raises the signal again.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        threading.Thread(target=_watch_supervisor, args=(connection, config), daemon=True).start()
        with fast_imports():
            import_tensorflow()
            from ffm_model.serving.listeners import run_listeners
        gc.set_threshold(_GC_THRESHOLD)
        run_listeners(config, on_started=lambda: connection.send(STARTED))
    except (KeyboardInterrupt, BrokenPipeError):
        pass
    except FfmError as error:
        status = error.exit_status
        connection.send(error)
    except (Exception, SystemExit):
        status = 1
        _log.exception("Worker %d failed.", config.worker_index)
    finally:
        _exit_process(config, status)


def _watch_supervisor(connection: Connection, config: WorkerConfig) -> None:
    """Stops this process when the supervisor exits, even if it was killed with SIGKILL."""
    with contextlib.suppress(EOFError, ConnectionError):
        connection.recv()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(EXIT_TIMEOUT_SECONDS)
    _exit_process(config, 1)


def _exit_process(config: WorkerConfig, status: int) -> NoReturn:
    """Exits without unloading TensorFlow, which takes most of a second."""
    if config.temporary_directory:
        shutil.rmtree(config.temporary_directory, ignore_errors=True)
    os._exit(status)


if __name__ == "__main__":
    main()
