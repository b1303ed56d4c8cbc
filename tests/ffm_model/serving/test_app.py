import asyncio
import gzip
import json

import httpx
import pytest

from ffm_model.config.errors import FfmError
from ffm_model.config.limits import MAX_REQUEST_BYTES
from ffm_model.serving.app import App
from ffm_model.serving.service import Service
from tests.ffm_model.serving.helpers import parse_metrics, publish_version

PREDICT_PATH = "/v1/models/m:predict"
BODY = json.dumps({"inputs": {"User Id": ["0", "7"], "amount": [9, 8]}}).encode()


def send_request(service, method, path, **options):
    async def send():
        transport = httpx.ASGITransport(App(service))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await client.request(method, path, **options)

    return asyncio.run(send())


def post_body(service, body, encoding=None):
    headers = {"Content-Encoding": encoding} if encoding else {}
    return send_request(service, "POST", PREDICT_PATH, content=body, headers=headers)


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("gzip", gzip.compress(BODY)),
        ("X-GZIP", gzip.compress(BODY)),
        ("gzip", gzip.compress(BODY[:9]) + gzip.compress(BODY[9:])),
        ("gzip", gzip.compress(BODY.ljust(MAX_REQUEST_BYTES))),
        ("identity", BODY),
    ],
    ids=["gzip", "alias", "two members", "at the limit", "identity"],
)
def test_an_encoded_body_scores_as_the_plain_body(service, encoding, body):
    expected = post_body(service, BODY).json()["outputs"]
    assert post_body(service, body, encoding).json()["outputs"] == expected


@pytest.mark.parametrize(
    ("encoding", "body", "status", "message"),
    [
        ("gzip", gzip.compress(BODY.ljust(MAX_REQUEST_BYTES + 1)), 413, "decompressed body"),
        ("gzip", gzip.compress(b" " * (1 << 20)) * 4096, 413, "decompressed body"),
        ("gzip", gzip.compress(BODY)[:-4], 400, "body is invalid"),
        ("gzip", gzip.compress(BODY)[:-8] + bytes(8), 400, "CRC"),
        ("gzip", gzip.compress(BODY)[:10] + b"\xff" * 20, 400, "body is invalid"),
        ("gzip", BODY, 400, "body is invalid"),
        ("br", BODY, 415, "'br' is not supported"),
    ],
    ids=["over the limit", "4 GiB", "truncated", "checksum", "corrupt", "plain", "unsupported"],
)
def test_a_bad_encoded_body_is_rejected(service, encoding, body, status, message):
    response = post_body(service, body, encoding)
    assert response.status_code == status
    assert message in response.json()["error"]


def test_a_regression_exports_the_count_and_sum_of_its_scores(service):
    before = parse_metrics(send_request(service, "GET", "/metrics").text)
    scores = post_body(service, BODY).json()["outputs"]
    after = parse_metrics(send_request(service, "GET", "/metrics").text)
    assert min(float(key[1]) for key in after if key[0] == "ffm_score_bucket") < 0
    assert after["ffm_score_count",] == before["ffm_score_count",] + 2
    assert after["ffm_score_count",] == after["ffm_score_bucket", "+Inf"]
    assert after["ffm_score_sum",] == pytest.approx(before["ffm_score_sum",] + sum(scores))


def test_a_missing_store_is_not_ready_until_a_version_loads(regression_model, tmp_path):
    store = tmp_path / "models/m"
    service = Service({"m": store}, 1, keeps_previous=True)
    for path in ("/healthz", "/v1/models/m", "/v1/models/m/metadata"):
        assert send_request(service, "GET", path).status_code == 503
    assert send_request(service, "GET", "/v1/models/other").status_code == 404
    assert send_request(service, "GET", "/metrics").status_code == 200
    response = post_body(service, BODY)
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert "x-model-version" not in response.headers

    (store / "1").mkdir(parents=True)
    (store / "1/saved_model.pb").write_bytes(b"truncated")
    service.models["m"].poll()
    assert "Version 1 failed to load" in post_body(service, BODY).json()["error"]

    publish_version(regression_model, store, 2)
    service.models["m"].poll()
    assert send_request(service, "GET", "/healthz").json() == {"status": "ok", "version": 2}
    assert post_body(service, BODY).headers["x-model-version"] == "2"


def test_a_store_whose_first_run_is_in_progress_is_accepted(tmp_path):
    for name in ("_unfinished", "1", "lost+found"):
        (tmp_path / name).mkdir()
    (tmp_path / ".lock").touch()
    assert not Service({"m": tmp_path}, 1, keeps_previous=True).is_ready


@pytest.mark.parametrize("path", ["data", "data/rows.csv", "data/rows.csv/m", "run", "run/model"])
def test_a_path_that_cannot_become_a_store_is_rejected(tmp_path, path):
    for file in (tmp_path / "data/rows.csv", tmp_path / "run/records/manifest.json"):
        file.parent.mkdir(parents=True)
        file.touch()
    with pytest.raises(FfmError, match="is not a model"):
        Service({"m": tmp_path / path}, 1, keeps_previous=True)
