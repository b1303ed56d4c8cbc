"""Regression labels whose offset is far larger than their variation."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from ffm_model import load
from ffm_model.models.tasks.regression import Regression
from pipelines import evaluate, explain, fit, predict, read_records
from tests.helpers import answer

OFFSET = -4e12
SCHEMA = {"label": "meter", "task": "regression", "fields": {"site": "categorical"}}
SITES = pd.DataFrame({"site": [f"s{index}" for index in range(6)]})
EFFECTS = 3.0 * np.arange(6)


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    sites = rng.integers(6, size=3000)
    labels = OFFSET + EFFECTS[sites] + rng.normal(0, 0.5, len(sites))
    return SITES.iloc[sites].assign(meter=labels)


@pytest.fixture(scope="module")
def run(rows, tmp_path_factory):
    directory = tmp_path_factory.mktemp("offset")
    metrics = fit(SCHEMA, rows, directory, l2=0.02)
    assert metrics["best"]["valid_loss"] == pytest.approx(0.25, rel=0.25)
    return directory


def call_signature(run, name, output):
    signature = tf.saved_model.load(str(run / "model")).signatures[name]
    return signature(site=tf.constant(SITES.site))[output].numpy()


def predict_file(run):
    predict(run, SITES, run / "scores.csv")
    return pd.read_csv(run / "scores.csv").prediction


INTERFACES = {
    "frame": lambda run: predict(run, SITES)["prediction"],
    "file": predict_file,
    "load": lambda run: load(run).predict(SITES)["prediction"],
    "signature": lambda run: call_signature(run, "serving_default", "prediction"),
    "terms": lambda run: call_signature(run, "explain", "terms").sum(axis=1),
    "explain": lambda run: [row["prediction"] for row in explain(run, SITES)["rows"]],
    "server": lambda run: answer(run / "model", {"inputs": SITES.to_dict("list")})["outputs"],
}


@pytest.mark.parametrize("interface", INTERFACES)
def test_predictions_keep_the_precision_of_the_labels(run, interface):
    predictions = np.asarray(INTERFACES[interface](run), np.float64)
    np.testing.assert_allclose(predictions - OFFSET, EFFECTS, atol=0.2)


def test_evaluate_measures_the_variation_and_not_the_offset(run, rows):
    metrics = evaluate(run, rows)
    assert metrics["rmse"] == pytest.approx(0.5, rel=0.1)
    assert metrics["r2"] == pytest.approx(1 - metrics["mse"] / np.var(rows.meter - OFFSET))


def test_read_records_gives_float32_labels(run):
    labels = next(iter(read_records(run)))["label"].numpy()
    assert set(labels) == {np.float32(OFFSET)}


def test_outputs_stay_float32_without_a_large_offset():
    assert Regression(3.5, 0.5).compute_outputs(np.zeros(1, np.float32)).dtype == np.float32
