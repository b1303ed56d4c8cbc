"""Runs one worker's HTTP and gRPC servers on one event loop."""

import asyncio
import socket
from collections.abc import Callable

import uvicorn
import uvloop

from ffm_model.config.errors import FfmError
from ffm_model.config.limits import MAX_IDLE_SECONDS, SHUTDOWN_SECONDS
from ffm_model.serving.app import App
from ffm_model.serving.rpc import make_server
from ffm_model.serving.service import Service
from ffm_model.serving.supervisor import WorkerConfig, format_address
from ffm_model.serving.uvicorn_internals import IdleTimeoutServer


def run_listeners(config: WorkerConfig, on_started: Callable[[], None]) -> None:
    """Loads the models, calls `on_started`, and serves until a signal arrives."""
    service = Service(
        config.model_paths,
        config.poll_seconds,
        config.keeps_previous,
        config.metrics_descriptor,
        config.worker_index,
        config.worker_count,
    )

    async def serve() -> None:
        listener = socket.socket(fileno=config.listener_descriptor)
        await _Server(service, config, on_started).serve([listener])

    uvloop.run(serve())


class _Server(IdleTimeoutServer):
    """Starts and stops gRPC together with HTTP, so that they share one grace period."""

    def __init__(
        self, service: Service, config: WorkerConfig, on_started: Callable[[], None]
    ) -> None:
        http_config = uvicorn.Config(
            App(service),
            http="httptools",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=MAX_IDLE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        super().__init__(http_config)
        self._service = service
        self._on_started = on_started
        self._grpc_server = make_server(service)
        if config.grpc_port is not None:
            try:
                self._grpc_server.add_insecure_port(format_address(config.host, config.grpc_port))
            except RuntimeError:
                raise FfmError(f"Cannot listen on port {config.grpc_port} for gRPC.") from None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._grpc_server.start()
        await super().startup(sockets)
        self._on_started()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.is_stopping = True
        await asyncio.gather(super().shutdown(sockets), self._grpc_server.stop(SHUTDOWN_SECONDS))
