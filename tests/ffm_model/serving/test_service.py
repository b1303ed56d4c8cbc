"""Several models in one server."""

import datetime
import math
import shutil
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from starlette.testclient import TestClient
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from ffm_model import load
from ffm_model.config.errors import FfmError
from ffm_model.serving.app import App
from ffm_model.serving.names import name_models
from ffm_model.serving.service import Service
from pipelines import versions
from tests.ffm_model.serving.helpers import parse_metrics, publish_version
from tests.ffm_model.serving.test_rpc import run_client

STORE = Path(__file__).parents[2] / "stored/2/store"
AMOUNT_INPUTS = {"User Id": ["0", "7"], "amount": [9, 8]}


@pytest.fixture(scope="module")
def two_models(regression_model):
    return Service({"clicks": STORE, "amounts": regression_model}, 1, keeps_previous=False)


def read_metrics(service):
    return parse_metrics(service.exporter.render_metrics().decode())


def test_each_model_is_scored_and_counted_under_its_name(two_models, regression_model):
    client = TestClient(App(two_models))
    click_inputs = {column: [None] for column in load(STORE).schema.input_names}

    amounts = client.post("/v1/models/amounts:predict", json={"inputs": AMOUNT_INPUTS})
    clicks = client.post("/v1/models/clicks:predict", json={"inputs": click_inputs})
    assert client.post("/v1/models/clicks:predict", json={"inputs": {}}).status_code == 400
    assert client.post("/v1/models/other:predict", json={"inputs": {}}).status_code == 404

    expected_amounts = load(regression_model).predict(AMOUNT_INPUTS)["prediction"]
    expected_clicks = load(STORE).predict(click_inputs)["probability"]
    assert amounts.json()["outputs"] == pytest.approx(expected_amounts)
    assert clicks.json()["outputs"] == pytest.approx(expected_clicks)
    metrics = read_metrics(two_models)
    assert metrics["ffm_score_count", "amounts"] == 2
    assert metrics["ffm_score_count", "clicks"] == 1
    assert metrics["ffm_requests_total", "clicks", "400"] == 1
    assert metrics["ffm_requests_total", "", "404"] == 1
    assert client.get("/metrics").text.count("# TYPE ffm_score ") == 1
    assert client.get("/healthz").json()["versions"].keys() == {"clicks", "amounts"}
    assert client.get("/v1/models/amounts/metadata").json()["model_spec"]["name"] == "amounts"


def test_metrics_have_the_publication_time_and_the_data_date(two_models, regression_model):
    record = versions(STORE)[-1]
    midnight = datetime.datetime.combine(record.date, datetime.time(), datetime.UTC)
    export_time = (regression_model / "saved_model.pb").stat().st_mtime

    metrics = read_metrics(two_models)

    published = "ffm_model_published_timestamp_seconds"
    assert metrics[published, "clicks"] == record.published.timestamp()
    assert metrics[published, "amounts"] == pytest.approx(export_time, abs=1)
    assert metrics["ffm_model_data_date_timestamp_seconds", "clicks"] == midnight.timestamp()
    assert math.isnan(metrics["ffm_model_data_date_timestamp_seconds", "amounts"])


def test_models_become_ready_independently(regression_model, tmp_path):
    service = Service({"a": regression_model, "b": tmp_path}, 1, keeps_previous=False)

    async def call_grpc(channel, port):
        with pytest.raises(grpc.aio.AioRpcError, match="'b' is not ready"):
            request = predict_pb2.PredictRequest(model_spec={"name": "b"})
            await prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request)
        stub = health_pb2_grpc.HealthStub(channel)
        requests = [health_pb2.HealthCheckRequest(service=name) for name in ("a", "b", "")]
        return [(await stub.Check(request)).status for request in requests]

    health = health_pb2.HealthCheckResponse
    assert run_client(service, call_grpc) == [health.SERVING, *[health.NOT_SERVING] * 2]
    assert read_metrics(service)["ffm_requests_total", "b", "503"] == 1

    publish_version(regression_model, tmp_path, 7)
    shutil.copy(__file__, tmp_path / "7/assets.extra/version.json")  # A corrupt record.
    service.models["b"].poll()
    client = TestClient(App(service))
    assert client.get("/healthz").json() == {"status": "ok", "versions": {"a": 1, "b": 7}}
    assert client.get("/v1/models/b").headers["x-model-version"] == "7"


def test_a_model_is_named_after_its_directory_by_default():
    paths = ["gs://bucket/clicks/", "my conversions"]
    assert list(name_models(paths, None)) == ["clicks", "my_conversions"]
    assert name_models(Path("run"), "m") == {"m": "run"}


@pytest.mark.parametrize(
    ("paths", "names", "message"),
    [
        (["a/model", "b/model"], None, "Several models are named 'model'"),
        (["a", "b"], "m", "--model has 2 values and --name has 1"),
        ("a", "m/n", "cannot be part of a URL"),
        ([], None, "is empty"),
    ],
)
def test_invalid_names_are_rejected(paths, names, message):
    with pytest.raises(FfmError, match=message):
        name_models(paths, names)
