"""TensorFlow Serving's REST routes, as an ASGI application."""

import contextlib
import logging
import re
import time
from collections.abc import AsyncIterator
from typing import Any

import orjson
import prometheus_client as prometheus
from google.protobuf import json_format
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ffm_model.serving.body import read_body
from ffm_model.serving.engine import Outputs
from ffm_model.serving.names import ModelNames, ModelPaths, name_models
from ffm_model.serving.protocol import Call, RequestError, write_reply
from ffm_model.serving.service import VERSION_HEADER, Service

_PREDICT_PATH = re.compile(r"/v1/models/([^/]+)(?:/versions/([0-9]{1,18}))?:predict$")
_JSON_HEADER = (b"content-type", b"application/json")
_VERSION_KEY = VERSION_HEADER.encode()
_ERROR_HEADERS = {
    408: (b"connection", b"close"),
    415: (b"accept-encoding", b"gzip"),
    503: (b"retry-after", b"1"),
}

_log = logging.getLogger(__name__)


def make_app(
    model: ModelPaths, name: ModelNames = None, poll_seconds: float = 1.0, previous: bool = True
) -> Starlette:
    """Loads the models and returns the ASGI application.

    Args:
        model, name, poll_seconds, previous: As for `serve`.

    Example:
        >>> uvicorn.run(make_app("models/clicks"))
    """
    return App(Service(name_models(model, name), poll_seconds, previous))


class App(Starlette):
    """The routes of a service."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._predict = _PredictEndpoint(service)
        routes = [
            Route("/healthz", self._get_health),
            Route("/metrics", self._get_metrics),
            Route("/monitoring/prometheus/metrics", self._get_metrics),
        ]
        for base in ("/v1/models/{name}/versions/{version:int}", "/v1/models/{name}"):
            routes += [
                Route(f"{base}:predict", self._predict, methods=["POST"]),
                Route(f"{base}/metadata", self._get_metadata),
                Route(base, self._get_status),
            ]
        handlers = dict.fromkeys((HTTPException, RequestError, Exception), self._handle_error)
        super().__init__(routes=routes, exception_handlers=handlers, lifespan=self._run_lifespan)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Routing takes as long as scoring a row, so it is skipped unless there is middleware.
        if (
            scope.get("method") == "POST"
            and not self.user_middleware
            and _PREDICT_PATH.match(scope["path"])
        ):
            await self._predict(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)

    @contextlib.asynccontextmanager
    async def _run_lifespan(self, app: Starlette) -> AsyncIterator[None]:
        with self._service.watch_versions():
            yield

    async def _get_status(self, request: Request) -> Response:
        status = self._service.get_status(*_get_model_spec(request))
        return self._add_version_header(request, JSONResponse(status))

    async def _get_metadata(self, request: Request) -> Response:
        loaded = self._service.find_version(*_get_model_spec(request))
        version = loaded.servable.version
        spec = {"name": request.path_params["name"], "signature_name": "", "version": str(version)}
        signatures = {name: _to_json(proto) for name, proto in loaded.signature_defs.items()}
        body = {"model_spec": spec, "metadata": {"signature_def": {"signature_def": signatures}}}
        return self._add_version_header(request, JSONResponse(body), version)

    async def _get_health(self, request: Request) -> Response:
        service = self._service
        versions = {name: service.get_current_version(name) for name in service.models}
        body: dict[str, Any] = {"status": "ok" if service.is_ready else "not ready"}
        if len(versions) == 1:
            [body["version"]] = versions.values()
        else:
            body["versions"] = versions
        response = JSONResponse(body, 200 if body["status"] == "ok" else 503)
        return self._add_version_header(request, response, body.get("version"))

    async def _get_metrics(self, request: Request) -> Response:
        text = self._service.exporter.render_metrics()
        return self._add_version_header(
            request, Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)
        )

    async def _handle_error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, RequestError):
            error = HTTPException(error.status, str(error))
        elif not isinstance(error, HTTPException):
            error = HTTPException(500)
        self._service.get_metrics(_get_model_name(request)).count_response(error.status_code)
        response = JSONResponse({"error": error.detail}, error.status_code, error.headers)
        return self._add_version_header(request, response)

    def _add_version_header(
        self, request: Request, response: Response, version: int | None = None
    ) -> Response:
        if version is None:
            version = self._service.get_current_version(_get_model_name(request))
        if version is not None:
            response.headers[VERSION_HEADER] = str(version)
        return response


class _PredictEndpoint:
    """`:predict` as a bare ASGI application, which avoids Starlette's request objects."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()
        service = self._service
        headers = [_JSON_HEADER]
        name = ""
        version = None
        status = 200
        try:
            match = _PREDICT_PATH.search(scope["path"])
            if not match:
                raise RequestError("There is no such version.", 404)
            name = match[1]
            requested_version = int(match[2]) if match[2] else None
            service.find_version(name, requested_version)
            body = await read_body(scope, receive, service.batcher)
            # The version is chosen after the upload, so a slow client cannot retain an old model.
            loaded = service.find_version(name, requested_version)
            version = loaded.servable.version
            engine = loaded.engine
            response_body, ignored_key_count = await service.batcher.handle_request(
                engine, body, len(body), engine.protocol.parse, _serialize_outputs
            )
            seconds = time.perf_counter() - start_time
            service.get_metrics(name).count_response(200, seconds, ignored_key_count)
        except Exception as error:
            if not isinstance(error, RequestError):
                _log.exception("A request failed.")
                error = RequestError("Internal Server Error", 500)
            status = error.status
            response_body = orjson.dumps({"error": str(error)})
            if status in _ERROR_HEADERS:
                headers.append(_ERROR_HEADERS[status])
            if version is None:
                version = service.get_current_version(name)
            service.get_metrics(name).count_response(status)
        headers.append((b"content-length", b"%d" % len(response_body)))
        if version is not None:
            headers.append((_VERSION_KEY, b"%d" % version))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": response_body})


def _serialize_outputs(call: Call, outputs: Outputs) -> tuple[bytes, int]:
    return write_reply(call.by_row, outputs), call.ignored_key_count


def _get_model_name(request: Request) -> str:
    return request.path_params.get("name", "")


def _get_model_spec(request: Request) -> tuple[str, int | None]:
    return request.path_params["name"], request.path_params.get("version")


def _to_json(message: Any) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
