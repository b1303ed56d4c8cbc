"""DeepFM, the blend, regression and soft labels, through whole commands."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from pipelines import BadDay, FFMRegressor, evaluate, explain, fit, predict
from tests.helpers import answer
from tests.retraining_deployment import SCHEMA, Deployment, make_day_rows

CANDIDATE_ITEM = {"item": {"type": "categorical", "candidate": True, "separator": "|"}}


def make_parity_frame(count, seed):
    """The label is a three-way interaction, so it is independent of every pair of fields."""
    rng = np.random.default_rng(seed)
    a, b, c = rng.integers(2, size=(3, count))
    labels = rng.random(count) < np.where(a ^ b ^ c, 0.85, 0.15)
    return pd.DataFrame({"a": a, "b": b, "c": c, "y": labels.astype(int)})


def make_regression_rows(day, unit=1.0):
    """The noise has a standard deviation of one `unit`."""
    rng = np.random.default_rng(day)
    rows = make_day_rows(day)
    for row in rows:
        has_same_parity = int(row["user"][1:]) % 2 == int(row["item"][1:]) % 2
        row["y"] = unit * (50 + 4 * row["x"] + 3 * has_same_parity + rng.normal())
    return rows


def test_deepfm_learns_a_three_way_interaction(tmp_path):
    schema = {"label": "y", "fields": dict.fromkeys("abc", "categorical")}
    fit(schema, make_parity_frame(6000, 0), tmp_path, model="deepfm", epochs=6)
    # The Bayes loss is 0.423, and an FFM's is 0.693.
    assert evaluate(tmp_path, make_parity_frame(3000, 1))["log_loss"] < 0.46


def test_a_blend_starts_warm_and_its_signatures_agree_with_predict(tmp_path):
    deployment = Deployment(tmp_path)
    schema = SCHEMA | {"fields": SCHEMA["fields"] | CANDIDATE_ITEM}
    deployment.configure(schema, settings={"model": "blend", "epochs": 4, "l2": 0.02})
    paths = [deployment.write(day) for day in (1, 2, 3)]
    assert [deployment.retrain(day).start for day in (1, 2)] == ["cold", "warm"]
    assert evaluate(deployment.store, paths[2])["auc"] > 0.8

    columns = {"user": ["u1", "u1"], "item": ["i1", "i2|i4"], "x": [0.5, 0.5]}
    expected = predict(deployment.store, columns)["probability"]
    rank_request = {"signature_name": "rank", "inputs": columns | {"user": ["u1"], "x": [0.5]}}
    for request in ({"inputs": columns}, rank_request):
        response = answer(deployment.store / "2", request)
        np.testing.assert_allclose(response["outputs"], expected, atol=1e-5)
    for row, probability in zip(explain(deployment.store, columns)["rows"], expected, strict=True):
        terms = {term["name"]: term["effect"] for term in row["terms"]}
        assert {"bias", "tower", "user=u1"} < set(terms)
        assert 1 / (1 + np.exp(-sum(terms.values()))) == pytest.approx(probability, abs=1e-5)


@pytest.mark.parametrize(("backend", "unit"), [("cpu", 1e9), ("xla", 1e-6)])
def test_regression_reaches_the_noise_floor_in_any_unit(tmp_path, backend, unit):
    schema = SCHEMA | {"task": "regression"}
    train_frame = pd.DataFrame(make_regression_rows(2, unit))
    valid_frame = pd.DataFrame(make_regression_rows(1, unit))
    result = fit(schema, train_frame, tmp_path, valid_frame, backend=backend, l2=0.02)
    predictions = predict(tmp_path, valid_frame)["prediction"]
    rmse = metrics.root_mean_squared_error(valid_frame.y, predictions)
    assert rmse < 1.08 * unit
    assert result["best"]["valid_loss"] / rmse**2 == pytest.approx(1, rel=1e-3)
    assert result["epochs"][-1]["train_loss"] / rmse**2 == pytest.approx(1, rel=0.25)
    if backend == "cpu":  # Scoring does not depend on the back end.
        evaluation = evaluate(tmp_path, valid_frame)
        mae = metrics.mean_absolute_error(valid_frame.y, predictions)
        assert evaluation["rmse"] == pytest.approx(rmse, rel=1e-4)
        assert evaluation["mae"] == pytest.approx(mae, rel=1e-4)
        [row] = explain(tmp_path, valid_frame, rows=1)["rows"]
        term_sum = sum(term["effect"] for term in row["terms"])
        assert term_sum == pytest.approx(predictions[0], rel=1e-5)


def test_a_regression_retrains_and_data_validation_rejects_corrupt_labels(tmp_path):
    deployment = Deployment(tmp_path)
    deployment.configure(SCHEMA | {"task": "regression"}, settings={"l2": 0.02})
    for day in (1, 2):
        deployment.write(day, make_regression_rows(day))
        record = deployment.retrain(day)
    assert record.start == "warm"
    assert record.metrics["rmse"] < 1.15

    rows = make_regression_rows(3)
    shuffled = [row | {"y": other["y"]} for row, other in zip(rows, rows[::-1], strict=True)]
    scaled = make_regression_rows(3, unit=1.1)
    for corrupt_rows, message in ((scaled, "rate: its mean label"), (shuffled, "skill")):
        deployment.write(3, corrupt_rows)
        with pytest.raises(BadDay, match=message):
            deployment.retrain(3)


def test_the_regressor_fits_and_scores_as_in_scikit_learn():
    frame = pd.DataFrame(make_regression_rows(1))
    X = frame[["user", "item", "x"]]
    regressor = FFMRegressor(l2=0.02).fit(X[:3000], frame.y[:3000])
    assert regressor.score(X[3000:], frame.y[3000:]) > 0.72


def test_a_linear_model_learns_soft_labels(tmp_path):
    columns = {"a": ["u", "v"] * 2000 + ["u"], "y": [0.2, 0.9] * 2000 + [1.5]}
    schema = {"label": {"column": "y", "soft": True}, "fields": {"a": "categorical"}}
    assert fit(schema, columns, tmp_path, model="linear")["rows"]["rejected"] == 1
    probabilities = predict(tmp_path, {"a": ["u", "v"]})["probability"]
    np.testing.assert_allclose(probabilities, [0.2, 0.9], atol=0.01)
