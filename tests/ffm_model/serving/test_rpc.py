import asyncio
import contextlib

import grpc
import numpy as np
import pytest
import tensorflow as tf
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from ffm_model import load
from ffm_model.serving.rpc import make_server
from ffm_model.serving.service import Service
from pipelines import fit
from tests.ffm_model.serving.helpers import (
    CHANNEL_OPTIONS,
    IDS,
    TIMEOUT_SECONDS,
    parse_metrics,
    publish_version,
)

PREDICT_METHOD = "/tensorflow.serving.PredictionService/Predict"
NUMERIC_TYPES = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64"),
]
Health = health_pb2.HealthCheckResponse


def run_client(service, client):
    """Returns the result of `client(channel, port)`, run against an in-process gRPC server."""

    async def run():
        server = make_server(service)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", CHANNEL_OPTIONS) as channel:
                return await asyncio.wait_for(client(channel, port), TIMEOUT_SECONDS)
        finally:
            await server.stop(None)

    return asyncio.run(run())


def predict_tensors(service, ids, amounts, **other_inputs):
    inputs = {"User Id": ids, "amount": amounts, **other_inputs}
    request = predict_pb2.PredictRequest(model_spec={"name": "m"}, inputs=inputs)

    async def client(channel, port):
        return await prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request)

    return list(run_client(service, client).outputs["prediction"].float_val)


@pytest.fixture(scope="module")
def predict_text(regression_model):
    predictor = load(regression_model)

    def predict(ids, amounts):
        frame = {"User Id": list(map(str, ids)), "amount": list(map(str, amounts))}
        return pytest.approx(list(predictor.predict(frame)["prediction"]), abs=1e-6)

    return predict


def make_tensor(dtype, shape, **values):
    dimensions = [{"size": size} for size in shape]
    return TensorProto(dtype=dtype, tensor_shape={"dim": dimensions}, **values)


@pytest.mark.parametrize("type_name", NUMERIC_TYPES)
def test_every_numeric_type_and_shape_scores_as_text(service, predict_text, type_name):
    dtype = tf.as_dtype(type_name).as_numpy_dtype
    # One value is stored in the type's own field, and several usually in `tensor_content`.
    for values, shape in (([7, 100], [2]), ([7, 100], [2, 1]), ([7], [1]), ([7], [])):
        tensor = tf.make_tensor_proto(np.array(values, dtype).reshape(shape))
        assert predict_tensors(service, tensor, tensor) == predict_text(values, values)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_narrow_float_stands_for_its_shortest_decimal(service, predict_text, dtype):
    amounts = tf.make_tensor_proto(np.array([4.1, np.nan], dtype))
    scores = predict_tensors(service, tf.make_tensor_proto(["7", "7"]), amounts)
    assert scores == predict_text([7, 7], ["4.1", ""])


def test_float64_predictions_keep_their_precision(tmp_path):
    rows = {"a": ["u", "v"] * 50, "y": [1.8e9, 1.8e9 + 30] * 50}
    schema = {"label": "y", "task": "regression", "fields": {"a": "categorical"}}
    fit(schema, rows, tmp_path, rows, model="linear")
    service = Service({"m": tmp_path}, 1, keeps_previous=False)
    inputs = {"a": tf.make_tensor_proto(["u", "v"])}
    request = predict_pb2.PredictRequest(model_spec={"name": "m"}, inputs=inputs)

    async def client(channel, port):
        return await prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request)

    scores = tf.make_ndarray(run_client(service, client).outputs["prediction"])
    assert scores.dtype == np.float64
    assert scores - 1.8e9 == pytest.approx([0, 30], abs=10)
    metrics = parse_metrics(service.exporter.render_metrics().decode())
    assert {count for key, count in metrics.items() if key[0] == "ffm_score_bucket"} == {0, 1, 2}


def test_uint64_ids_beyond_the_signed_range_stay_distinct(service, predict_text):
    amounts = [1] * len(IDS)
    packed_ids = tf.make_tensor_proto(np.array(IDS, np.uint64))
    listed_ids = make_tensor("DT_UINT64", [len(IDS)], uint64_val=IDS)
    for ids in (packed_ids, listed_ids):
        scores = predict_tensors(service, ids, tf.make_tensor_proto(amounts))
        assert scores == predict_text(IDS, amounts)
        assert len(set(scores)) == len(IDS)


def test_the_last_value_fills_the_shape_and_an_unused_input_is_not_read(service, predict_text):
    ids = make_tensor("DT_STRING", [3, 1], string_val=[b"1", b"7"])
    amounts = make_tensor("DT_FLOAT", [3], float_val=[0.1])
    scores = predict_tensors(service, ids, amounts, unused=make_tensor("DT_VARIANT", [-1, 5]))
    assert scores == predict_text([1, 7, 7], [0.1] * 3)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (make_tensor("DT_COMPLEX64", [1], scomplex_val=[1, 0]), "has type DT_COMPLEX64"),
        (make_tensor(99, [1]), "has type 99"),
        (make_tensor("DT_INT32", [1, 2], int_val=[1, 2]), "has shape [1, 2]"),
        (make_tensor("DT_INT32", [-1], int_val=[1]), "has shape [-1]"),
        (make_tensor("DT_INT32", [1], int_val=[1, 2]), "has 2 values"),
        (make_tensor("DT_UINT64", [1], int64_val=[1]), "no values in uint64_val"),
        (make_tensor("DT_STRING", [1], tensor_content=b"a"), "no values in string_val"),
        (make_tensor("DT_INT8", [1], int_val=[300]), "not a valid DT_INT8 tensor"),
        (make_tensor("DT_INT64", [1], tensor_content=b"abc"), "not a valid DT_INT64 tensor"),
        (make_tensor("DT_STRING", [1], string_val=[b"\xff"]), "not UTF-8: b'\\xff'"),
        (make_tensor("DT_STRING", [10_000], string_val=[b"a" * 2000]), "limit of 16 MiB"),
        (make_tensor("DT_FLOAT", [1], float_val=[2**24 + 2]), "too long for the float"),
    ],
    ids=range(12),
)
def test_a_bad_tensor_is_rejected_by_name(service, ids, message):
    with pytest.raises(grpc.RpcError) as raised:
        predict_tensors(service, ids, tf.make_tensor_proto([1.0]))
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "'User Id'" in raised.value.details()
    assert message in raised.value.details()


def test_metadata_status_and_malformed_messages(service):
    async def client(channel, port):
        request = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec={"name": "m"}, metadata_field=["signature_def"]
        )
        stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        metadata = await stub.GetModelMetadata(request)
        signatures = get_model_metadata_pb2.SignatureDefMap()
        metadata.metadata["signature_def"].Unpack(signatures)
        assert metadata.model_spec.version.value == 1
        assert "amount" in signatures.signature_def["serving_default"].inputs

        request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "m"})
        response = await model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(request)
        [status] = response.model_version_status
        assert status.state == status.AVAILABLE

        call = channel.unary_unary(PREDICT_METHOD)(b"\xff")
        assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT

    run_client(service, client)


def test_health_follows_readiness(regression_model, tmp_path):
    service = Service({"m": tmp_path}, 1, keeps_previous=False)

    async def client(channel, port):
        stub = health_pb2_grpc.HealthStub(channel)
        request = health_pb2.HealthCheckRequest()
        updates = stub.Watch(request)
        assert (await updates.read()).status == Health.NOT_SERVING
        assert (await stub.Check(request)).status == Health.NOT_SERVING
        predict_request = predict_pb2.PredictRequest(model_spec={"name": "m"})
        call = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(predict_request)
        assert await call.code() == grpc.StatusCode.UNAVAILABLE

        publish_version(regression_model, tmp_path, 1)
        service.models["m"].poll()
        assert (await updates.read()).status == Health.SERVING
        for name in ("", "m", "tensorflow.serving.PredictionService"):
            response = await stub.Check(health_pb2.HealthCheckRequest(service=name))
            assert response.status == Health.SERVING
        call = stub.Check(health_pb2.HealthCheckRequest(service="other"))
        assert await call.code() == grpc.StatusCode.NOT_FOUND

        service.is_stopping = True
        assert (await updates.read()).status == Health.NOT_SERVING
        assert await updates.read() is grpc.aio.EOF

    run_client(service, client)


def test_stalled_calls_and_connections_time_out(service, monkeypatch):
    monkeypatch.setattr("ffm_model.serving.rpc.MAX_BODY_SECONDS", 2)
    preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    empty_settings_frame = b"\0\0\0\x04" + bytes(5)

    async def send_and_wait_for_close(port, data):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(data)
        with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
            await reader.read()

    async def client(channel, port):
        call = channel.stream_unary(PREDICT_METHOD)()
        prefixes = (b"", preface[:9], preface + empty_settings_frame + b"\0")
        await asyncio.gather(*(send_and_wait_for_close(port, data) for data in prefixes))
        assert await call.code() == grpc.StatusCode.DEADLINE_EXCEEDED

    run_client(service, client)
