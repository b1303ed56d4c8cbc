"""The gRPC server: TensorFlow Serving's Predict, GetModelMetadata and GetModelStatus."""

import asyncio
import contextvars
import functools
import logging
import operator
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, predict_pb2

from ffm_model.config.limits import (
    MAX_BODY_SECONDS,
    MAX_IDLE_SECONDS,
    MAX_QUEUED_REQUESTS,
    MAX_REQUEST_BYTES,
)
from ffm_model.serving.engine import Outputs
from ffm_model.serving.health import HealthMethods
from ffm_model.serving.protocol import Call, RequestError
from ffm_model.serving.service import VERSION_HEADER, Service
from ffm_model.serving.tensors import read_request, write_tensor
from ffm_model.serving.watcher import Loaded

_PREDICTION_API = "tensorflow.serving.PredictionService"
_MODEL_API = "tensorflow.serving.ModelService"
_HEALTH_API = "grpc.health.v1.Health"
# By HTTP status. Any other rejection is INVALID_ARGUMENT.
_STATUS_CODES = {
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
}

# Takes a serialized request and the call's context.
Method = Callable[[bytes, Any], Awaitable[Any]]

# The model that the current call names, once its request is parsed. Each call is a separate task.
_requested_model = contextvars.ContextVar("requested_model", default="")

_log = logging.getLogger(__name__)


def make_server(service: Service) -> grpc.aio.Server:
    """Returns a server for the running event loop, which has no port yet."""
    peer_timeout_ms = int(1000 * MAX_BODY_SECONDS)
    options = {
        "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
        "grpc.so_reuseport": 1,
        "grpc.server_handshake_timeout_ms": peer_timeout_ms,
        "grpc.max_connection_idle_ms": int(1000 * MAX_IDLE_SECONDS),
        # Pings detect a peer that has vanished, or that stopped in the middle of a frame.
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.keepalive_time_ms": peer_timeout_ms,
        "grpc.keepalive_timeout_ms": peer_timeout_ms,
        "grpc.http2.ping_timeout_ms": peer_timeout_ms,
    }
    serving = _ServingMethods(service)
    health = HealthMethods(service, (_PREDICTION_API, _MODEL_API))
    make_handler = functools.partial(_make_handler, service)
    apis = {
        _PREDICTION_API: {
            "Predict": make_handler(serving.predict),
            "GetModelMetadata": make_handler(serving.get_metadata),
        },
        _MODEL_API: {"GetModelStatus": make_handler(serving.get_status)},
        _HEALTH_API: {
            "Check": make_handler(health.check),
            "Watch": make_handler(health.watch, grpc.stream_stream_rpc_method_handler),
        },
    }
    return grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(*api) for api in apis.items()],
        options=list(options.items()),
        maximum_concurrent_rpcs=2 * MAX_QUEUED_REQUESTS,
    )


def _make_handler(
    service: Service,
    method: Method,
    handler_factory: Callable[..., Any] = grpc.stream_unary_rpc_method_handler,
) -> Any:
    """Wraps `method` with a receive timeout, and maps its errors to status codes.

    A unary handler waits for its request forever. A streaming handler is the same on the wire, and
    reads the request itself.
    """

    async def handle_call(request_iterator: Any, context: Any) -> Any:
        try:
            return await method(await _receive_message(context), context)
        except RequestError as error:
            refusal = error
        except DecodeError as error:
            refusal = RequestError(f"The request is not a valid protocol buffer: {error}.")
        except Exception:
            if context.done():  # The client cancelled the call, so no status can be sent.
                raise
            _log.exception("A request failed.")
            refusal = RequestError("Internal Server Error", 500)
        service.get_metrics(_requested_model.get()).count_response(refusal.status)
        code = _STATUS_CODES.get(refusal.status, grpc.StatusCode.INVALID_ARGUMENT)
        await context.abort(code, str(refusal))

    serialize = operator.methodcaller("SerializeToString")
    return handler_factory(handle_call, response_serializer=serialize)


async def _receive_message(context: Any) -> bytes:
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            message = await context.read()
    except TimeoutError:
        raise RequestError(
            f"The request took over {MAX_BODY_SECONDS} seconds to arrive.", 408
        ) from None
    if not isinstance(message, bytes):
        raise RequestError("The call ended without a request.")
    return message


class _ServingMethods:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def predict(self, message: bytes, context: Any) -> Any:
        start_time = time.perf_counter()
        request = predict_pb2.PredictRequest.FromString(message)
        response = predict_pb2.PredictResponse()
        loaded = self._select_version(request, response, context)

        def write_outputs(call: Call, outputs: Outputs) -> int:
            response.model_spec.signature_name = call.signature
            for name in dict.fromkeys(request.output_filter) or outputs:
                if name not in outputs:
                    raise RequestError(
                        f"There is no output {name!r:.80}. Use any of {list(outputs)}."
                    )
                write_tensor(response.outputs[name], outputs[name])
            return call.ignored_key_count

        read_inputs = functools.partial(read_request, loaded)
        ignored_key_count = await self._service.batcher.handle_request(
            loaded.engine, request, len(message), read_inputs, write_outputs
        )
        metrics = self._service.get_metrics(request.model_spec.name)
        metrics.count_response(200, time.perf_counter() - start_time, ignored_key_count)
        return response

    async def get_metadata(self, message: bytes, context: Any) -> Any:
        request = get_model_metadata_pb2.GetModelMetadataRequest.FromString(message)
        response = get_model_metadata_pb2.GetModelMetadataResponse()
        loaded = self._select_version(request, response, context)
        if list(request.metadata_field) != ["signature_def"]:
            raise RequestError("The only metadata_field is 'signature_def'.")
        signatures = get_model_metadata_pb2.SignatureDefMap(signature_def=loaded.signature_defs)
        response.metadata["signature_def"].Pack(signatures)
        return response

    async def get_status(self, message: bytes, context: Any) -> Any:
        request = get_model_status_pb2.GetModelStatusRequest.FromString(message)
        status = self._service.get_status(*_read_model_spec(request.model_spec))
        return json_format.ParseDict(status, get_model_status_pb2.GetModelStatusResponse())

    def _select_version(self, request: Any, response: Any, context: Any) -> Loaded:
        """Returns the requested version, and names it in `response` and the trailing metadata."""
        loaded = self._service.find_version(*_read_model_spec(request.model_spec))
        response.model_spec.name = request.model_spec.name
        response.model_spec.version.value = loaded.servable.version
        context.set_trailing_metadata([(VERSION_HEADER, str(loaded.servable.version))])
        return loaded


def _read_model_spec(spec: Any) -> tuple[str, int | None]:
    _requested_model.set(spec.name)
    if spec.version_label:
        raise RequestError("version_label is not supported. Request a version by its number.")
    version = spec.version.value if spec.HasField("version") else None
    return spec.name, version
