"""A model with joins and aggregates. `test_equivalence` compares its interfaces on keys alone."""

import json
import unicodedata

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf

from ffm_model import load
from ffm_model.config.fields import Cross
from ffm_model.config.manifest import TABLES_DIR
from ffm_model.config.settings import Settings
from ffm_model.inference.onnx_export import export_onnx
from ffm_model.serving.engine import Engine
from ffm_model.storage.records import read_manifest
from ffm_model.storage.tables import read_table
from ffm_model.training.dataset import Dataset
from ffm_model.training.train import train_and_validate
from pipelines import FFMClassifier, evaluate, explain, fit, preprocess, recommend
from pipelines.runtime.runner import Runner
from pipelines.scoring.files import FilesToScore
from pipelines.scoring.leakage import warn_about_aggregated_rows
from pipelines.tuning.crosses import add_cross

USERS = pd.DataFrame(
    {"user": ["José", *(f"u{index}" for index in range(1, 40))], "age": np.arange(40) + 20}
)
ITEMS = pd.DataFrame({"item": range(12), "brand": list("abc") * 4, "price": np.arange(12) * 1.5})
BRANDS = pd.DataFrame({"name": list("abc"), "tags": ["new|sale", "sale", ""]})
FIELDS = {
    "users.age": "numeric",
    "items.price": {"type": "numeric", "candidate": True},
    "items.brand": {"type": "categorical", "candidate": True},
    "brands.tags": {"type": "categorical", "separator": "|", "candidate": True},
    "item_rate": {"aggregate": "mean", "by": "item", "window_days": 2, "candidate": True},
    "user_views": {"aggregate": "count", "by": "user", "window_days": 1},
    "recent_brands": {"aggregate": "last", "of": "items.brand", "by": "user", "max_values": 3},
}
PAIRS = {"user": ["José", "u30", "stranger", None], "item": ["3", "10", "99", "4"]}


def make_log(row_count=3000):
    rng = np.random.default_rng(0)
    users = USERS.iloc[rng.integers(40, size=row_count)].reset_index(drop=True)
    items = ITEMS.iloc[rng.integers(12, size=row_count)].reset_index(drop=True)
    logits = (users.age - 40) / 8 + (8 - items.price) / 4 + 2 * (items.brand == "a")
    return pd.DataFrame(
        {
            "ts": pd.Timestamp("2027-01-01") + pd.to_timedelta(rng.random(row_count) * 6, "D"),
            "user": users.user,
            "item": items["item"],
            "y": (rng.logistic(size=row_count) < logits).astype(int),
        }
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("joins")
    ITEMS.to_parquet(directory / "items.parquet")
    BRANDS.to_json(directory / "brands.jsonl", orient="records", lines=True)
    joins = {
        "users": {"path": USERS, "key": "user"},
        "items": {"path": directory / "items.parquet", "key": "item"},
        "brands": {"path": directory / "brands.jsonl", "key": "items.brand", "table_key": "name"},
    }
    schema = {"label": "y", "time": "ts", "joins": joins, "fields": FIELDS}
    fit(schema, make_log(), directory / "run", k=2, epochs=4, l2=0.02, smooth=False, threads=1)
    (directory / "items.parquet").unlink()  # The export must not need the tables' files.
    (directory / "brands.jsonl").unlink()
    return directory / "run"


@pytest.fixture(scope="module")
def predictor(run):
    return load(run)


@pytest.fixture(scope="module")
def signatures(run):
    saved_model = tf.saved_model.load(str(run / "model"))
    yield saved_model.signatures


def predict(predictor, columns):
    return predictor.predict(columns)["probability"]


def to_tensors(columns):
    return {name: tf.constant([value or "" for value in columns[name]]) for name in columns}


def get_feature_names(run, columns):
    rows = explain(run, columns)["rows"]
    return [{term["name"] for term in row["terms"]} for row in rows]


def test_keys_select_joined_columns_and_the_latest_aggregates(run):
    log = make_log().sort_values("ts")
    recent_brands = ITEMS.brand[log["item"][log.user == "José"].tail(3)].unique()

    known, _, unknown, no_user = get_feature_names(run, PAIRS)

    assert {"items.brand=a", "brands.tags=new, brands.tags=sale"} <= known
    assert ", ".join(f"recent_brands={brand}" for brand in recent_brands) in known
    assert {f"{name} is missing" for name in FIELDS.keys() - {"user_views"}} <= unknown
    assert "user_views is missing" in no_user - unknown


def test_a_key_matches_in_any_spelling(predictor):
    users = ["José", unicodedata.normalize("NFD", " José "), "stranger"]

    scores = predict(predictor, {"user": users, "item": [3, "3.0", 3]})

    assert scores[0] == scores[1] != scores[2]


def test_the_signatures_take_only_keys(predictor, signatures):
    tensors = to_tensors(PAIRS)
    expected = predict(predictor, PAIRS)
    context = signatures["context_vector"](user=tensors["user"])["vector"]
    items = signatures["candidate_vector"](item=tensors["item"])["vector"]
    ranked = signatures["rank"](user=tensors["user"][:1], item=tensors["item"])["probability"]
    no_rows = {name: tensor[:0] for name, tensor in tensors.items()}

    scores = signatures["serving_default"](**tensors)["probability"]

    np.testing.assert_allclose(scores, expected, atol=1e-6)
    np.testing.assert_allclose(tf.sigmoid(tf.reduce_sum(context * items, 1)), expected, atol=1e-6)
    np.testing.assert_allclose(
        ranked, predict(predictor, PAIRS | {"user": ["José"] * 4}), atol=1e-6
    )
    assert signatures["serving_default"](**no_rows)["probability"].shape == [0]


def test_a_request_can_supply_joined_columns(run, predictor, signatures):
    keys = {"user": ["u5"] * 3, "item": ["new", "new", "1"]}
    supplied = {"items.price": [0.0, 15.0, None], "items.brand": ["a", "c", None]}
    expected = predict(predictor, keys | supplied)
    engine = Engine(load(run))

    def score_request(body):
        [outputs] = engine.run_calls([engine.protocol.parse(json.dumps(body).encode())])
        return outputs["probability"]

    instances = [
        {"user": "u5", "item": "new", "items.price": 0, "items.brand": "a"},
        {"user": "u5", "item": "new", "items": {"price": 15, "brand": "c"}},
        {"user": "u5", "item": 1},
    ]
    tensors = to_tensors(keys | {"items.brand": supplied["items.brand"], "brands.tags": [""] * 3})
    tensors["items.price"] = tf.constant([0, 15, np.nan], tf.float64)
    tensors["users.age"] = tf.constant([np.nan] * 3, tf.float64)
    for scores in [
        score_request({"instances": instances}),
        score_request({"inputs": keys | supplied | {"user": "u5"}, "signature_name": "rank"}),
        score_request({"inputs": keys | supplied, "signature_name": "explain"}),
        signatures["serving_default_with_joined"](**tensors)["probability"],
    ]:
        np.testing.assert_allclose(scores, expected, atol=1e-6)
    assert expected[0] > expected[1] + 0.1
    assert expected[2] == predict(predictor, keys)[2]


def test_recommend_uses_the_columns_that_a_catalog_supplies(run, predictor, tmp_path):
    catalog = {
        "item": ["2", "11", "new"],
        "items.price": [None, None, 0],
        "items.brand": ["", "", "a"],
    }

    recommend(run, {"user": ["u5"]}, catalog, tmp_path / "top.parquet")

    scores = pd.read_parquet(tmp_path / "top.parquet").set_index("item")["probability"]
    expected = predict(predictor, catalog | {"user": ["u5"] * 3})
    np.testing.assert_allclose(scores[catalog["item"]], expected, atol=1e-6)


def test_evaluate_counts_unknown_keys_and_slices_by_a_joined_field(run):
    metrics = evaluate(run, PAIRS | {"y": [1, 0, 1, 0]}, by="items.brand")

    assert metrics["unknown_keys"] == {"users": 1, "items": 1, "brands": 0}
    assert len(metrics["slices"]) == 3


def test_evaluate_warns_of_rows_that_the_aggregates_include(run, caplog):
    for day, is_included in (("2027-01-06T23:00", True), ("2027-01-07T00:00", False)):
        caplog.clear()
        path = run.parent / "rows.csv"
        pd.DataFrame(PAIRS).assign(ts=day).to_csv(path)

        warn_about_aggregated_rows(FilesToScore(Runner(), [str(run / "model")], path, False))

        assert ("include the days up to 2027-01-06" in caplog.text) == is_included


def test_records_that_gain_a_cross_keep_their_tables(run, tmp_path):
    manifest = read_manifest(str(run))
    data = Dataset(str(run), manifest, Settings(threads=1))

    add_cross(data, "cross", Cross(cross=("users.age", "item_rate")), str(tmp_path))

    for table in manifest.data_schema.tables:
        key_count = manifest.tables[table.name].key_count
        assert len(read_table(str(tmp_path / TABLES_DIR), table)) == key_count


def test_random_labels_cannot_be_predicted_from_aggregates(tmp_path):
    """With a few rows for each key, any leak of a row's own label would be evident."""
    rng = np.random.default_rng(0)
    row_count = 12_000
    log = {
        "ts": 1.8e9 + rng.integers(5 * 86_400, size=row_count),
        "user": rng.integers(3000, size=row_count),
        "y": rng.integers(2, size=row_count),
    }
    fields = {
        "user": "categorical",
        "rate": {"aggregate": "mean", "by": "user"},
        "views": {"aggregate": "count", "by": "user"},
    }
    schema = {"label": "y", "time": "ts", "fields": fields, "holdout": 0.4}
    preprocess(schema, log, tmp_path)
    settings = Settings(k=2, epochs=3, l2=0.02, smooth=False, threads=1)

    history = train_and_validate(str(tmp_path), str(tmp_path), settings).validation.trained.history

    assert history.best_step.valid_auc == pytest.approx(0.5, abs=0.03)
    assert history.checks[-1].valid_auc == pytest.approx(0.5, abs=0.03)


def test_the_onnx_export_holds_the_tables(predictor, tmp_path):
    export_onnx(predictor, f"{tmp_path}/model.onnx")
    inputs = {name: np.array([key or "" for key in keys], object) for name, keys in PAIRS.items()}

    [scores] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)

    np.testing.assert_allclose(scores, predict(predictor, PAIRS), atol=1e-6)


@pytest.mark.slow
def test_an_estimator_joins_a_frame():
    log = make_log()
    schema = {
        "joins": {"users": {"path": USERS, "key": "user"}},
        "fields": {"users.age": "numeric"},
    }
    estimator = FFMClassifier(schema, k=2, epochs=2, l2=0.02, smooth=False, threads=1)

    estimator.fit(log[["user"]], log.y)

    young, old = estimator.predict_proba(pd.DataFrame({"user": ["u1", "u39"]}))[:, 1]
    assert old > young + 0.3
