"""`ffm serve`: binds the ports and supervises the worker processes that answer on them."""

import contextlib
import ctypes
import logging
import signal
import socket
import threading
from collections.abc import Iterator

from ffm_model.config.errors import FfmError
from ffm_model.serving.names import ModelNames, ModelPaths, name_models
from ffm_model.serving.supervisor import Supervisor, WorkerConfig, format_address

_DEFAULT_GRPC_PORT = 8500
_MFD_CLOEXEC = 1

_log = logging.getLogger(__name__)


def serve(
    model: ModelPaths,
    name: ModelNames = None,
    port: int = 8501,
    host: str = "127.0.0.1",
    poll_seconds: float = 1.0,
    grpc_port: int | None = None,
    workers: int = 1,
    previous: bool = True,
) -> None:
    """Serves one or more models until the process receives SIGINT or SIGTERM.

    Args:
        model: A SavedModel, a run or a store, or a list of them. A store may be empty or absent.
        name: The model's name in URLs, or a list with one for each. By default, its directory's.
        port: The HTTP port. 0 selects a free one.
        host: The address to listen on.
        poll_seconds: The interval between checks for a new version.
        grpc_port: By default 8500 if that is free, or any free port if `port` is 0.
        workers: The number of worker processes. Each has its own copy of every model.
        previous: Keep the version before the newest callable by its number.

    Example:
        >>> serve("models/clicks", port=8501)
        >>> serve(["models/clicks", "conversion-run"], name=["clicks", "conversions"])
    """
    model_paths = name_models(model, name)
    if workers < 1:
        raise FfmError(f"--workers is {workers}. Make it 1 or more.")
    memfd_create = ctypes.CDLL(None).memfd_create  # conda-forge's Python has none in `os`.
    with (
        contextlib.suppress(KeyboardInterrupt),
        _interrupt_on_sigterm(),
        _listen(host, port) as listener,
        _reserve_grpc_port(host, port, grpc_port) as reserved_grpc_port,
        open(memfd_create(b"ffm-metrics", _MFD_CLOEXEC), "wb") as metrics_file,
    ):
        # Connections inherit this. Without it, a response's body waits 40 ms behind its header.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = WorkerConfig(
            model_paths=model_paths,
            poll_seconds=poll_seconds,
            keeps_previous=previous,
            host=host,
            grpc_port=reserved_grpc_port,
            listener_descriptor=listener.fileno(),
            metrics_descriptor=metrics_file.fileno(),
            worker_count=workers,
            log_level=_log.getEffectiveLevel(),
        )
        supervisor = Supervisor(config)
        try:
            supervisor.start_workers()
            if reserved_grpc_port is not None:
                _log.info("gRPC is at %s", format_address(host, reserved_grpc_port))
            http_address = format_address(host, listener.getsockname()[1])
            for model_name in model_paths:
                _log.info("Listening at http://%s/v1/models/%s", http_address, model_name)
            supervisor.monitor_workers()
        finally:
            listener.close()  # New connections are then refused, instead of queued and dropped.
            supervisor.stop_workers()


@contextlib.contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Makes SIGTERM raise KeyboardInterrupt, unless the application already handles it."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _get_address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=_get_address_family(host), backlog=2048)
    except (OSError, OverflowError) as error:
        raise FfmError(f"Cannot listen on {host} port {port}: {error}. Choose another.") from None


@contextlib.contextmanager
def _reserve_grpc_port(host: str, http_port: int, grpc_port: int | None) -> Iterator[int | None]:
    """Yields the gRPC port, or None if the default one is in use.

    gRPC cannot inherit a socket, so each worker binds the port with SO_REUSEPORT. A socket that is
    bound but not listening keeps other programs off the port while no worker is running.
    """
    port = _find_grpc_port(host, http_port, grpc_port)
    with socket.socket(_get_address_family(host)) as reservation:
        if port is not None:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            # Another program's connections in TIME_WAIT block this bind, but not the workers'.
            with contextlib.suppress(OSError):
                reservation.bind((host, port))
        yield port


def _find_grpc_port(host: str, http_port: int, grpc_port: int | None) -> int | None:
    default_port = _DEFAULT_GRPC_PORT if http_port else 0
    try:
        with _listen(host, default_port if grpc_port is None else grpc_port) as probe:
            return int(probe.getsockname()[1])
    except FfmError:
        if grpc_port is not None:
            raise
    _log.warning("Port %d is in use, so gRPC is off. Set another with --grpc-port.", default_port)
    return None
