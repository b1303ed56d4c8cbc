import asyncio
import concurrent.futures
import json
import re
import shutil
import socket
import threading
import time
import weakref

import httpx
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import uvicorn

from ffm_model.config.schema import Schema
from ffm_model.inference.predictor import Predictor
from ffm_model.serving.batching import Batcher
from ffm_model.serving.engine import Engine
from ffm_model.serving.watcher import Watcher
from pipelines import fit, make_app, predict
from tests.ffm_model.serving.helpers import publish_version, run_server
from tests.helpers import MIXED_SCHEMA, make_mixed_rows, make_raw_tensors

RAW = make_raw_tensors(MIXED_SCHEMA, make_mixed_rows(8, seed=4, with_edge_cases=True))
INPUTS = json.loads(
    json.dumps({k: v.numpy().tolist() for k, v in RAW.items()}, default=bytes.decode)
)
INSTANCES = [dict(zip(INPUTS, row, strict=True)) for row in zip(*INPUTS.values(), strict=True)]
URL = "/v1/models/clicks"


def served(model):
    return tf.saved_model.load(model).signatures["serving_default"](**RAW)["probability"].numpy()


@pytest.fixture(scope="module")
def client(mixed_run):
    server = uvicorn.Server(
        uvicorn.Config(make_app(mixed_run / "model", "clicks"), log_level="error")
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        with httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
            yield client
        server.should_exit = True
        thread.join()


def post(client, body, url=URL):
    return client.post(
        f"{url}:predict", content=body if isinstance(body, bytes) else json.dumps(body)
    )


def test_both_request_forms_give_the_saved_models_scores(client, mixed_run):
    expected = pytest.approx(served(mixed_run / "model"), abs=1e-6)
    assert "NaN" in json.dumps(INPUTS)
    assert post(client, {"instances": INSTANCES}).json()["predictions"] == expected
    reply = post(client, {"inputs": INPUTS}, f"{URL}/versions/1").json()
    assert reply["outputs"] == expected
    rows = [INSTANCES[0] | {"user": user} for user in ("u1", {"b64": "dTE="})]
    assert len(set(post(client, {"instances": rows}).json()["predictions"])) == 1


def test_other_signatures_are_served(client):
    [row] = post(client, {"instances": INSTANCES[:1], "signature_name": "explain"}).json()[
        "predictions"
    ]
    assert row["names"][0] == "bias"
    assert sum(row["terms"]) == pytest.approx(row["logit"], abs=1e-5)
    schema = Schema.load(MIXED_SCHEMA)
    varying = {schema.input_names[column] for column in schema.candidate_columns}
    context = {name: cells[:1] for name, cells in INPUTS.items() if name not in varying}
    ranked = post(client, {"inputs": INPUTS | context, "signature_name": "rank"}).json()["outputs"]
    full = post(client, {"inputs": INPUTS | {name: cell * 8 for name, cell in context.items()}})
    np.testing.assert_allclose(ranked, full.json()["outputs"], atol=1e-6)


def test_status_metadata_health_and_metrics(client):
    status = {
        "version": "1",
        "state": "AVAILABLE",
        "status": {"error_code": "OK", "error_message": ""},
    }
    assert (
        client.get(URL).json()
        == client.get(f"{URL}/versions/1").json()
        == {"model_version_status": [status]}
    )
    metadata = client.get(f"{URL}/metadata").json()
    assert metadata["model_spec"] == {"name": "clicks", "signature_name": "", "version": "1"}
    inputs = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"]
    assert set(inputs) == set(INPUTS)
    assert (inputs["age"]["dtype"], inputs["age"]["tensor_shape"]["dim"][0]["size"]) == (
        "DT_DOUBLE",
        "-1",
    )
    assert client.get("/healthz").json() == {"status": "ok", "version": 1}

    def count():
        return float(
            re.search(r"^ffm_predict_seconds_count (\S+)", client.get("/metrics").text, re.M)[1]
        )

    before = count()
    post(client, {"inputs": INPUTS})
    assert count() == before + 1
    for path in ("/v1/models/other", f"{URL}/versions/2", f"{URL}/versions/2/metadata", "/nothing"):
        reply = client.get(path)
        assert (reply.status_code, list(reply.json())) == (404, ["error"])


def row(**cells):
    return {"instances": [INSTANCES[0] | cells]}


BAD_REQUESTS = [
    (b"{", 400, "not JSON"),
    (b"[" * 100_000, 400, "not JSON"),
    ({"instances": INSTANCES, "inputs": INPUTS}, 400, "either"),
    ({"instances": []}, 400, "one or more"),
    ({"instances": [7]}, 400, "Instance 0"),
    (
        {"instances": [{k: v for k, v in INSTANCES[0].items() if k != "genres"}]},
        400,
        "lacks the column 'genres'",
    ),
    (row(age="many"), 400, "'age' is not a number (it is 'many')"),
    (row(when="yesterday"), 400, "'when' is not a time"),
    (row(user=2.0**60), 400, "'user' is an id too long"),
    (row(user=["a", "b"]), 400, "'user' holds several values"),
    (row(user={"id": 1}), 400, "Column 'user' holds struct"),
    (row(user={"b64": "/w=="}), 400, "'user' is not UTF-8"),
    (row(genres="a|" * 10_000), 400, "'genres' holds more than the limit"),
    (row(words="a:1 b"), 400, "'words' has a value that is not token:weight"),
    ({"inputs": INPUTS | {"age": [1]}}, 400, "'age' has 1 values"),
    ({"inputs": INPUTS | {"age": 1}}, 400, "'age' must be a list"),
    ({"inputs": INPUTS, "signature_name": "rank"}, 400, "'user' has 8 values"),
    ({"inputs": INPUTS, "signature_name": "nope"}, 400, "no signature"),
    ({"instances": INSTANCES * 1300}, 413, "limit of 10,000"),
    (b" " * (17 << 20), 413, "limit of 16 MiB"),
]


@pytest.mark.parametrize(("body", "status", "message"), BAD_REQUESTS, ids=range(len(BAD_REQUESTS)))
def test_a_bad_request_gets_a_4xx_that_names_the_cause(client, body, status, message):
    reply = post(client, body)
    assert reply.status_code == status
    assert message in reply.json()["error"]


@pytest.fixture(scope="module")
def small_models(tmp_path_factory):
    runs = [tmp_path_factory.mktemp("small") for _ in range(2)]
    for run, labels in zip(runs, ([0, 1], [1, 0]), strict=True):
        rows = {"a": list("uv") * 50, "y": labels * 50}
        fit({"label": "y", "fields": {"a": "categorical"}}, rows, run, rows, model="linear")
    return [run / "model" for run in runs]


def test_a_broken_version_leaves_the_old_one_serving(small_models, tmp_path):
    publish_version(small_models[0], tmp_path, 1)
    watcher = Watcher(str(tmp_path))
    publish_version(small_models[0], tmp_path, 2)
    next((tmp_path / "2/variables").glob("*.data-*")).write_bytes(b"cut")
    watcher.poll()
    assert (watcher.current.servable.version, list(watcher.failures)) == (1, [2])
    assert Watcher(str(tmp_path)).current.servable.version == 1
    publish_version(small_models[0], tmp_path, 10)
    watcher.poll()
    assert (watcher.current.servable.version, watcher.failures) == (10, {})
    shutil.rmtree(tmp_path / "10")
    watcher.poll()
    assert watcher.current.servable.version == 1


def test_ordinary_json_scores_as_the_same_values_in_a_file_do(client, mixed_run):
    base_row = make_mixed_rows(1, seed=3)[0] | {
        "when": "2026-03-13T00:00:00",
        "item id": "7",
        "age": 1,
    }
    changes = [
        ({"user": None, "age": None, "genres": None}, {"user": "", "age": "", "genres": ""}),
        ({"item id": 7.0, "age": True, "when": 1773360000000}, {}),
        ({"item id": True, "age": "1", "spare": {}}, {"item id": "TRUE"}),
        ({"item id": 7, "genres": ["Drama", "Comedy"]}, {"genres": "Drama|Comedy"}),
        ({"words": ["w1:0.5\u00a0", "w2:1"], "genres": []}, {"words": "w1:0.5 w2:1", "genres": ""}),
    ]
    texts = [{k: str(cell) for k, cell in (base_row | item).items()} for _, item in changes]
    expected = predict(mixed_run, pd.DataFrame(texts))["probability"].tolist()
    rows = [base_row | item for item, _ in changes]
    assert post(client, {"instances": rows}).json()["predictions"] == expected
    assert [
        post(client, {"instances": [item]}).json()["predictions"][0] for item in rows
    ] == expected


def test_optional_and_nested_keys_and_the_shares_in_metrics(tmp_path):
    fields = {"user.id": "categorical", "site": {"type": "categorical", "optional": True}}
    rows = {"user.id": list("uv") * 50, "site": list("aabb") * 25, "y": [0, 1] * 50}
    fit({"label": "y", "fields": fields}, rows, tmp_path, rows, model="linear")
    expected = predict(tmp_path, {"user.id": ["v", "new"], "site": ["", ""]})["probability"]
    users = [{"id": "v"}, {"id": "new"}]

    async def call():
        transport = httpx.ASGITransport(make_app(tmp_path, "clicks"))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            rows = await post(client, {"instances": [{"user": item, "other": 1} for item in users]})
            columns = await post(client, {"inputs": {"user": users}})
            return rows, columns, await client.get("/metrics")

    rows, columns, metrics = asyncio.run(call())
    assert rows.json()["predictions"] == columns.json()["outputs"] == expected.tolist()
    assert rows.headers["x-model-version"] == metrics.headers["x-model-version"] == "1"
    for line in (
        "ffm_ignored_keys_total 2.0",
        "ffm_score_count 4.0",
        'ffm_field_missing_share{field="site",rows="served"} 1.0',
        'ffm_field_missing_share{field="site",rows="training"} 0.0',
        'ffm_field_unseen_share{field="user.id",rows="served"} 0.5',
    ):
        assert line in metrics.text


def test_a_bad_request_spares_its_batch_and_a_full_queue_refuses(mixed_run, monkeypatch):
    monkeypatch.setattr("ffm_model.serving.batching.MAX_QUEUED_REQUESTS", 7)
    engine, batcher, sizes = Engine(Predictor(str(mixed_run / "model"))), Batcher(), []
    engine.observe = lambda logits, _: sizes.append(len(logits))
    rows = [item | {"age": "x"} if index == 5 else item for index, item in enumerate(INSTANCES)]

    async def call():
        bodies = (json.dumps({"instances": [item]}).encode() for item in rows)
        calls = (
            batcher.handle_request(engine, b, 1, engine.protocol.parse, lambda _, x: x)
            for b in bodies
        )
        return await asyncio.gather(*calls, return_exceptions=True)

    actual = asyncio.run(call())
    assert (actual[5].status, actual[7].status) == (400, 503) and max(sizes) > 1
    scores = [actual[index]["probability"][0] for index in (0, 1, 2, 3, 4, 6)]
    assert scores == pytest.approx(served(mixed_run / "model")[[0, 1, 2, 3, 4, 6]], abs=1e-6)


def test_a_dropped_version_is_freed_and_the_previous_is_kept(small_models, tmp_path):
    for version in (1, 2):
        publish_version(small_models[0], tmp_path, version)
    watcher = Watcher(str(tmp_path), keeps_previous=True)
    first = weakref.ref(watcher.loaded[1].engine.model)
    publish_version(small_models[1], tmp_path, 3)
    watcher.poll()
    assert [item.servable.version for item in watcher.loaded] == [3, 2] and first() is None


def test_no_request_fails_while_versions_change_twenty_times_under_load(small_models, tmp_path):
    inputs, store = {"a": ["u", "v"]}, tmp_path / "clicks"
    expected = [predict(model, inputs)["probability"].tolist() for model in small_models]
    publish_version(small_models[1], store, 1)
    done, deadline = threading.Event(), time.monotonic() + 300
    with run_server(store, "--poll-seconds=0.05") as server:
        url = server.model_url

        def load():
            with httpx.Client(trust_env=False, timeout=60) as client:
                replies = []
                while not done.wait(0.02) and time.monotonic() < deadline:
                    replies.append(post(client, {"inputs": inputs}, url))
            return replies

        with (
            concurrent.futures.ThreadPoolExecutor(3) as pool,
            httpx.Client(trust_env=False, timeout=60) as client,
        ):
            loads = [pool.submit(load) for _ in range(3)]
            try:
                for version in range(2, 22):
                    publish_version(small_models[version % 2], store, version)
                    shutil.rmtree(store / str(version - 1))
                    while client.get(f"{url}/versions/{version}").is_error:
                        assert time.monotonic() < deadline
                        time.sleep(0.05)
            finally:
                done.set()
            pinned = [post(client, {"inputs": inputs}, f"{url}/versions/{n}") for n in (20, 19)]
    replies = [reply for future in loads for reply in future.result()]
    for reply in [*replies, pinned[0]]:
        assert reply.json()["outputs"] == expected[int(reply.headers["x-model-version"]) % 2]
    assert (pinned[0].headers["x-model-version"], pinned[1].status_code) == ("20", 404)
    assert server.process.returncode == 0
