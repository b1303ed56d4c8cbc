"""The `grpc.health.v1.Health` service."""

import asyncio
from collections.abc import Collection
from typing import Any

from grpc_health.v1 import health_pb2

from ffm_model.serving.protocol import RequestError
from ffm_model.serving.service import Service

_WATCH_INTERVAL_SECONDS = 0.2

_Response = health_pb2.HealthCheckResponse


class HealthMethods:
    """Reports the readiness of a model by name, or of all models for "" and `api_names`.

    The status is computed on demand, so it always agrees with /healthz.
    """

    def __init__(self, service: Service, api_names: Collection[str]) -> None:
        self._service = service
        self._names = {"", *service.models, *api_names}

    async def check(self, message: bytes, context: Any) -> Any:
        """Implements Check."""
        name = health_pb2.HealthCheckRequest.FromString(message).service
        status = self._get_status(name)
        if status == _Response.SERVICE_UNKNOWN:
            raise RequestError(f"There is no service {name!r:.80}.", 404)
        return _Response(status=status)

    async def watch(self, message: bytes, context: Any) -> None:
        """Implements Watch. The stream ends at shutdown, so that it does not delay the exit."""
        name = health_pb2.HealthCheckRequest.FromString(message).service
        sent_status = None
        while True:
            is_last = self._service.is_stopping
            status = self._get_status(name)
            if status != sent_status:
                await context.write(_Response(status=status))
                sent_status = status
            if is_last:
                return
            await asyncio.sleep(_WATCH_INTERVAL_SECONDS)

    def _get_status(self, name: str) -> Any:
        if name not in self._names:
            return _Response.SERVICE_UNKNOWN
        service = self._service
        is_ready = service.models.get(name, service).is_ready and not service.is_stopping
        return _Response.SERVING if is_ready else _Response.NOT_SERVING
