"""`task: retrieval`, on a log in which each user prefers the items of one genre."""

import shutil

import numpy as np
import pandas as pd
import polars as pl
import pytest

from ffm_model.config.errors import BadDay
from ffm_model.config.schema import Schema
from pipelines import FfmError, compare, evaluate, fit, predict, recommend, train, tune
from pipelines.cli.display import FORMATTERS
from tests.retraining_deployment import Deployment

SCHEMA = {
    "task": "retrieval",
    "time": "ts",
    "fields": {
        "user": "categorical",
        "item": {"type": "categorical", "candidate": True},
        "genre": {"type": "categorical", "candidate": True},
        "price": {"type": "numeric", "candidate": True},
    },
}
SETTINGS = {"k": 8, "l2": 0.03, "epochs": 8}
USERS = pd.DataFrame({"user": range(40)})
# No row has the last 20 items.
ITEMS = pd.DataFrame({"item": range(140), "genre": [*"abcd"] * 35, "price": np.arange(140) % 7})


def generate_positives(row_count, seed):
    rng = np.random.default_rng(seed)
    users = rng.integers(40, size=row_count)
    items = 4 * (30 * rng.random(row_count) ** 2).astype(int) + users % 4
    return ITEMS.iloc[items].assign(user=users, ts=1_800_000_000 + np.arange(row_count))


TRAIN = generate_positives(2000, seed=0)
TEST = generate_positives(400, seed=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("retrieval")
    fit(SCHEMA, TRAIN, directory, **SETTINGS)
    return directory


@pytest.fixture
def run_copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


def test_recommendations_are_a_frame_with_the_inputs_types_and_the_scores_of_predict(run):
    top = recommend(run, USERS, ITEMS, top=5)
    assert list(top) == ["user", "item", "genre", "price", "rank", "score", "reason"]
    assert (top.item % 4 == top.user % 4).all()
    np.testing.assert_allclose(top.score, predict(run, top).score, atol=1e-5)


def test_items_without_training_rows_are_ranked_by_their_attributes(run):
    top = recommend(run, pl.from_pandas(USERS), ITEMS[120:], top=5)
    assert (top["item"] % 4 == top["user"] % 4).all()


@pytest.mark.parametrize("settings", [{"backend": "xla"}, {"model": "fm", "smooth": True}])
def test_each_back_end_beats_the_most_popular_items(run_copy, settings):
    metrics = train(run_copy, **SETTINGS | settings)
    assert 1 - metrics["best"]["valid_loss"] > 1.2 * (1 - metrics["base_loss"])


def test_tune_selects_by_ndcg_and_compare_prefers_it_to_a_linear_model(run, run_copy):
    result = tune(run_copy, trials=3, epochs=4, k=4)
    losses = {model["settings"]["model"]: model["valid_loss"] for model in result["models"]}
    assert losses["ffm"] < losses["linear"] and "fields" not in result["best"]
    (run_copy / "settings.yaml").unlink()
    train(run_copy, model="linear", epochs=2)
    comparison = compare(run_copy, run, TEST, group="user", catalog=ITEMS)
    assert comparison["verdict"] == "better"
    assert comparison["metrics"]["ndcg"]["new"] > 1.5 * comparison["baseline"]["ndcg"]
    assert "most popular" in FORMATTERS["compare"](comparison)


@pytest.mark.slow
def test_retraining_publishes_cold_and_warm_and_rejects_permuted_ids(tmp_path):
    deployment = Deployment(tmp_path)
    deployment.configure(SCHEMA, settings=SETTINGS)
    for day in (1, 2):
        deployment.write(day, generate_positives(2000, day).to_dict("records"))
        record = deployment.retrain(day)
    assert record.start == "warm" and record.metrics["auc"] > 0.8
    assert record.metrics["ndcg_loss"] == pytest.approx(1 - record.metrics["ndcg"])
    rows = generate_positives(2000, 3)
    deployment.write(3, rows.assign(user=(rows.user + 1) % 40).to_dict("records"))
    with pytest.raises(BadDay, match="skill: the champion's AUC"):
        deployment.retrain(3)


@pytest.mark.slow
def test_joined_and_aggregated_fields_describe_sampled_items_too(tmp_path):
    fields = {name: SCHEMA["fields"][name] for name in ("user", "item")} | {
        "items.genre": "categorical",
        "plays": {"aggregate": "count", "by": ["item"]},
        "recent": {"aggregate": "last", "of": "item", "by": ["user"]},
    }
    schema = SCHEMA | {"joins": {"items": {"path": ITEMS, "key": "item"}}, "fields": fields}
    rows = TRAIN[["user", "item"]].assign(ts=1_800_000_000 + 300 * np.arange(len(TRAIN)))
    fit(schema, rows, tmp_path, **SETTINGS)
    top = recommend(tmp_path, USERS, ITEMS[["item"]][120:], top=5)
    assert (top["item"] % 4 == top["user"] % 4).all()


def test_what_cannot_work_is_rejected(run, tmp_path):
    with pytest.raises(FfmError, match="Add --catalog"):
        evaluate(run, TEST)
    with pytest.raises(FfmError, match="retrieval task cannot rank a catalog with a deepfm"):
        train(run, model="deepfm")
    with pytest.raises(FfmError, match="`output` is required"):
        recommend(run, "users.csv", ITEMS)
    binary_schema = {"label": "y", "fields": SCHEMA["fields"]}
    with pytest.raises(FfmError, match="task: retrieval"):
        fit(binary_schema, TEST.assign(y=1), tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"label": "y"}, "has no label"),
        ({"task": "binary"}, "label: this setting is required"),
        ({"fields": {"user": "categorical"}}, "candidate: true"),
        ({"fields": {"item": SCHEMA["fields"]["item"]}}, "describes the context"),
        ({"fields": SCHEMA["fields"] | {"pair": {"cross": ["user", "genre"]}}}, "'pair' depends"),
        (
            {"fields": SCHEMA["fields"] | {"rate": {"aggregate": "mean", "by": ["user"]}}},
            "has no label",
        ),
    ],
)
def test_unusable_schemas_are_rejected(changes, message):
    with pytest.raises(FfmError, match=message):
        Schema.load(SCHEMA | changes)
