"""Starts the worker processes and restarts any that exits. It does not import TensorFlow.

Each worker has a control connection to the supervisor. The worker receives its `WorkerConfig`,
and replies with `STARTED` once it accepts requests, or with an `FfmError`. Either side
reads end-of-file as the other's exit.

uvicorn's `Multiprocess` does not fit: it imports the caller's `__main__` again in each worker,
and its workers outlive a supervisor that is killed.
"""

import contextlib
import dataclasses
import logging
import math
import multiprocessing.connection
import os
import shutil
import subprocess
import sys
import tempfile
import time

from ffm_model.config.errors import FfmError
from ffm_model.config.limits import SHUTDOWN_SECONDS

STARTED = "started"
# A worker that has not exited this long after SIGTERM is killed.
EXIT_TIMEOUT_SECONDS = SHUTDOWN_SECONDS + 2
_MAX_BACKOFF_SECONDS = 30
_WORKER_COMMAND = (sys.executable, "-P", "-m", "ffm_model.serving.worker")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class WorkerConfig:
    """The arguments of `serve`, and the file descriptors that a worker inherits.

    Attributes:
        model_paths: Each model's path, by name.
        temporary_directory: The worker's TMPDIR, which holds its copies of remote models.
    """

    model_paths: dict[str, str]
    poll_seconds: float
    keeps_previous: bool
    host: str
    grpc_port: int | None
    listener_descriptor: int
    metrics_descriptor: int
    worker_count: int
    log_level: int
    worker_index: int = 0
    temporary_directory: str | None = None


def format_address(host: str, port: int) -> str:
    """Returns `host:port`, with an IPv6 host in brackets."""
    if ":" in host:
        return f"[{host}]:{port}"
    return f"{host or '0.0.0.0'}:{port}"


class _WorkerProcess:
    """One worker process and its control `connection`."""

    def __init__(self, config: WorkerConfig) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        self._temporary_directory = None
        with contextlib.suppress(OSError):  # A local model is served from a read-only system too.
            self._temporary_directory = tempfile.mkdtemp(prefix="ffm-worker-")
            environment["TMPDIR"] = self._temporary_directory
        self.connection, worker_connection = multiprocessing.Pipe()
        self.connection.send(
            dataclasses.replace(config, temporary_directory=self._temporary_directory)
        )
        with worker_connection:
            descriptor = worker_connection.fileno()
            self.process = subprocess.Popen(
                [*_WORKER_COMMAND, str(descriptor)],
                stdin=subprocess.DEVNULL,
                pass_fds=(descriptor, config.listener_descriptor, config.metrics_descriptor),
                env=environment,
                start_new_session=True,  # Ctrl-C reaches only the supervisor.
            )

    def reap(self, timeout: float) -> int:
        """Waits for the process, kills it after `timeout` seconds, and returns its exit status."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
        self.process.kill()
        status = self.process.wait()
        self.connection.close()
        if self._temporary_directory:
            shutil.rmtree(self._temporary_directory, ignore_errors=True)
        return status


class Supervisor:
    """Keeps `config.worker_count` workers running, with exponential backoff for failed starts."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._workers: dict[int, _WorkerProcess] = {}
        # For each worker index that has no process, the monotonic time at which to start one.
        self._start_times = dict.fromkeys(range(config.worker_count), -math.inf)
        self._backoff_seconds = [0] * config.worker_count
        self._starting_indices = set(range(config.worker_count))
        self._has_started = False

    def start_workers(self) -> None:
        """Returns once every worker has started.

        Raises:
            FfmError: The first worker to finish starting failed, so the configuration is wrong.
        """
        while self._starting_indices:
            self._handle_events()

    def monitor_workers(self) -> None:
        """Restarts workers until the calling thread is interrupted."""
        while True:
            self._handle_events()

    def stop_workers(self) -> None:
        """Lets the workers finish their requests, and waits until all have exited."""
        for worker in self._workers.values():
            worker.process.terminate()
        deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
        for worker in self._workers.values():
            worker.reap(deadline - time.monotonic())

    def _handle_events(self) -> None:
        for index, start_time in list(self._start_times.items()):
            if start_time <= time.monotonic():
                self._start_worker(index)
        timeout = None
        if self._start_times:
            timeout = min(self._start_times.values()) - time.monotonic()
        connections = [worker.connection for worker in self._workers.values()]
        readable_connections = multiprocessing.connection.wait(connections, timeout)
        for index, worker in list(self._workers.items()):
            if worker.connection in readable_connections:
                self._handle_message(index)

    def _start_worker(self, index: int) -> None:
        del self._start_times[index]
        config = dataclasses.replace(self._config, worker_index=index)
        try:
            self._workers[index] = _WorkerProcess(config)
        except OSError as error:
            self._handle_failure(index, FfmError(f"Cannot create a worker process: {error}."))

    def _handle_message(self, index: int) -> None:
        try:
            message = self._workers[index].connection.recv()
        except (EOFError, ConnectionError):
            message = None
        if message == STARTED:
            self._has_started = True
            self._backoff_seconds[index] = 0
            self._starting_indices.discard(index)
            return
        status = self._workers.pop(index).reap(EXIT_TIMEOUT_SECONDS)
        if isinstance(message, FfmError):
            self._handle_failure(index, message)
        elif status > 0:
            self._handle_failure(index, FfmError(f"The worker exited with status {status}."))
        elif status < 0:
            self._schedule_restart(index, f"It was killed by signal {-status}.")
        else:
            self._schedule_restart(index, "It was terminated.")

    def _handle_failure(self, index: int, error: FfmError) -> None:
        if not self._has_started:
            raise error
        self._schedule_restart(index, str(error))

    def _schedule_restart(self, index: int, cause: str) -> None:
        delay = self._backoff_seconds[index]
        _log.warning("Worker %d stopped, and restarts in %d s. %s", index, delay, cause)
        self._start_times[index] = time.monotonic() + delay
        self._backoff_seconds[index] = min(max(1, 2 * delay), _MAX_BACKOFF_SECONDS)
