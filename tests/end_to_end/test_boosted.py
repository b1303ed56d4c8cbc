"""The boosted model through whole commands, on a log whose signal an FFM cannot represent."""

import logging
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from ffm_model import load
from ffm_model.config.settings import Settings
from ffm_model.storage.records import read_manifest
from ffm_model.training.dataset import Dataset
from ffm_model.training.trainer import create_trainer
from pipelines import FFMRegressor, evaluate, explain, preprocess, train, tune
from tests.helpers import answer
from tests.retraining_deployment import Deployment

FIELDS = {
    "user": "categorical",
    "item": {"type": "categorical", "candidate": True},
    "tags": {"type": "categorical", "separator": "|"},
    "x": {"type": "numeric", "encoding": "value"},
}
SCHEMA = {"label": "y", "fields": FIELDS}
SETTINGS = {"k": 2, "l2": 0.02, "epochs": 4, "threads": 1}


def make_repeat_visits(count, seed):
    """Each user-item pair has an independent effect, and `x` has one that is not monotonic."""
    effects = np.random.default_rng(0).normal(0, 2, (25, 25))
    rng = np.random.default_rng(seed)
    users, items = rng.integers(25, size=(2, count))
    x = rng.normal(size=count)
    logits = effects[users, items] + np.where(np.abs(x) > 1, 1.5, -1)
    labels = (rng.logistic(size=count) < logits).astype(int)
    tags = rng.choice(["a|b", "b", ""], count)
    columns = {"user": users.astype(str), "item": items.astype(str), "tags": tags, "x": x}
    return pd.DataFrame(columns | {"y": labels})


TEST_ROWS = make_repeat_visits(3000, seed=9)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A boosted model, with negative sampling and an automatic holdout."""
    directory = tmp_path_factory.mktemp("boosted")
    preprocess(SCHEMA | {"negative_sampling": 0.5}, make_repeat_visits(10_000, 1), directory)
    train(directory, model="boosted", **SETTINGS)
    return directory


def test_trees_learn_a_key_and_a_value_that_the_ffm_cannot(run, tmp_path):
    summary = load(run).model.info.metrics["model"]
    assert summary["keys"][0] == ["user", "item"] and summary["trees"] > 20
    ffm_run = shutil.copytree(run, tmp_path / "run")
    assert summary["bytes"] > train(ffm_run, **SETTINGS)["model"]["bytes"]
    metrics = evaluate(run, TEST_ROWS)
    assert metrics["log_loss"] < 0.8 * evaluate(ffm_run, TEST_ROWS)["log_loss"]
    mean_probability = load(run).predict(TEST_ROWS)["probability"].mean()
    assert mean_probability == pytest.approx(TEST_ROWS.y.mean(), abs=0.03)


def test_the_signatures_agree_with_predict(run):
    rows = TEST_ROWS.drop(columns="y")
    rows.loc[:9, "user"] = "new"
    rows.loc[5:20, "x"] = np.nan
    expected = load(run).predict(rows)["probability"]
    saved_model = tf.saved_model.load(str(run / "model"))
    inputs = {name: tf.constant(np.array(column.tolist())) for name, column in rows.items()}
    for signature in ("serving_default", "explain"):
        outputs = saved_model.signatures[signature](**inputs)
        np.testing.assert_allclose(outputs["probability"], expected, atol=1e-5)
    no_rows = {name: tensor[:0] for name, tensor in inputs.items()}
    assert saved_model.signatures["serving_default"](**no_rows)["probability"].shape == (0,)

    request = {"user": ["3"], "item": ["1", "2", "new"], "tags": ["a|b"], "x": [0.5]}
    pairs = {name: values * (3 // len(values)) for name, values in request.items()}
    response = answer(run / "model", {"signature_name": "rank", "inputs": request})
    np.testing.assert_allclose(response["outputs"], load(run).predict(pairs)["probability"], 1e-5)


def test_an_explanation_has_a_term_for_the_trees_and_sums_to_the_logit(run):
    [row] = explain(run, TEST_ROWS, rows=1)["rows"]
    effects = {term["name"]: term["effect"] for term in row["terms"]}
    assert effects["trees"] != 0
    assert 1 / (1 + np.exp(-sum(effects.values()))) == pytest.approx(
        load(run).predict(TEST_ROWS[:1])["probability"][0], abs=1e-5
    )


@pytest.mark.slow
def test_scoring_does_not_import_lightgbm(run):
    program = (
        "import sys, ffm_model; "
        "ffm_model.load(sys.argv[1]).predict({'user': [1], 'item': [1], 'tags': [''], 'x': [0]}); "
        "assert 'lightgbm' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, run], check=True)


def test_a_warm_start_keeps_the_trees_and_counts_new_tokens(tmp_path):
    deployment = Deployment(tmp_path)
    deployment.configure(SCHEMA, settings={"model": "boosted", **SETTINGS})
    second_day = make_repeat_visits(5000, 2)
    second_day["user"] = second_day.user.replace("0", "new")
    deployment.write(1, make_repeat_visits(5000, 1).to_dict("records"))
    deployment.write(2, second_day.to_dict("records"))
    assert [deployment.retrain(day).start for day in (1, 2)] == ["cold", "warm"]

    cold, warm = (load(deployment.store / version) for version in "12")
    np.testing.assert_array_equal(*(model.stored_weights["leaf_values"] for model in (cold, warm)))
    new_user_rows = TEST_ROWS[TEST_ROWS.user == "0"].assign(user="new")
    for rows, max_ratio in ((TEST_ROWS[TEST_ROWS.user != "0"], 0.99), (new_user_rows, 0.9)):
        cold_loss, warm_loss = (
            evaluate(deployment.store / name, rows)["log_loss"] for name in "12"
        )
        assert warm_loss < max_ratio * cold_loss


def test_large_data_trains_trees_on_a_sample_that_one_more_ffm_omits(tmp_path, monkeypatch, caplog):
    """The task is Tweedie, whose derivatives are neither the log loss's nor the squared loss's."""
    monkeypatch.setattr("ffm_model.training.boosting.trainer._TREE_ROWS", 1000)
    monkeypatch.setattr("ffm_model.training.boosting.trainer._MAX_SAMPLE_ROWS", 16_000)
    monkeypatch.setattr("ffm_model.training.backends.cpu.CpuBackend.buffer_bytes", 1)
    rows = make_repeat_visits(30_000, 1)
    preprocess(SCHEMA | {"task": "tweedie"}, rows.assign(y=rows.y * 30.0), tmp_path)
    settings = Settings(model="boosted", **SETTINGS)
    data = Dataset(str(tmp_path), read_manifest(str(tmp_path)), settings)
    records = data.train.choose_sample_records(16_000)
    sample = data.train.read(records)
    assert sample.num_rows < data.train.split.rows

    row_indices = data.train.list_row_indices(records)
    np.testing.assert_array_equal(data.train.read_all().take(row_indices).ids, sample.ids)
    weights = data.train.exclude_rows(row_indices).read_all().weights
    np.testing.assert_array_equal(np.flatnonzero(weights == 0), row_indices)

    with caplog.at_level(logging.INFO, "ffm_model"):
        trained = create_trainer(data, settings).train()
    [tree_row_count] = re.findall(r"Training trees on (\d+) rows", caplog.text.replace(",", ""))
    assert int(tree_row_count) == pytest.approx(sample.num_rows / 5, abs=4)
    assert trained.loss < 0.9 * trained.parts["base"].loss


def test_a_regressor_follows_the_sample_weights():
    rows = make_repeat_visits(4000, 1)
    labels = 100.0 + 10 * (rows.x.abs() > 1)
    is_trusted = np.arange(4000) % 2 == 0
    regressor = FFMRegressor({"fields": FIELDS}, model="boosted", **SETTINGS)
    regressor.fit(
        rows[list(FIELDS)], labels.where(is_trusted, 210 - labels), np.where(is_trusted, 1, 1e-3)
    )
    errors = regressor.predict(TEST_ROWS[list(FIELDS)]) - (100 + 10 * (TEST_ROWS.x.abs() > 1))
    assert np.abs(errors).mean() < 1.5  # Without the weights, or without trees, it is about 5.


def test_tuning_keeps_the_trees_and_tries_a_blend_with_them(run, tmp_path):
    tuned_run = shutil.copytree(run, tmp_path / "run")
    result = tune(tuned_run, trials=1, model="boosted_blend", deep_l2=200, **SETTINGS)
    changes = {change["change"]: change for change in result["changes"]}
    assert changes["the boosted model"]["gain"] > 0.1
    assert changes["the boosted_blend model"]["gain"] >= 0
    assert result["best"]["model"] == "boosted_blend" and "fields" not in result["best"]
    loss = evaluate(run, TEST_ROWS)["log_loss"]
    assert evaluate(tuned_run, TEST_ROWS)["log_loss"] < 1.02 * loss
