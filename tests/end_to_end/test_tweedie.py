"""The Tweedie task and the non-negative regression, through whole commands."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import mean_tweedie_deviance

from ffm_model import load
from pipelines import BadDay, FfmError, FFMRegressor, evaluate, explain, fit
from tests.helpers import answer
from tests.retraining_deployment import SCHEMA, Deployment, make_day_rows

TWEEDIE_SCHEMA = SCHEMA | {"task": "tweedie", "weight": "exposure"}
FIELDS = list(SCHEMA["fields"])


def make_spend_frame(day, unit=1.0):
    """`y` is compound Poisson-gamma spend per unit of exposure, and `expected` is its mean."""
    rng = np.random.default_rng(day)
    frame = pd.DataFrame(make_day_rows(day))
    has_same_parity = frame.user.str[1:].astype(int) % 2 == frame.item.str[1:].astype(int) % 2
    rates = np.exp(2 * has_same_parity + frame.x - 2.5)
    exposures = rng.uniform(0.1, 2, len(frame))
    spend = rng.gamma(rng.poisson(rates * exposures), 30)
    return frame.assign(y=unit * spend / exposures, exposure=exposures, expected=unit * 30 * rates)


def compute_deviance(frame, predictions):
    return mean_tweedie_deviance(frame.y, predictions, sample_weight=frame.exposure, power=1.5)


def predict_frame(run, frame):
    return np.asarray(load(run).predict(frame[FIELDS])["prediction"])


TRAIN = make_spend_frame(2)
VALID = make_spend_frame(1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tweedie")
    fit(TWEEDIE_SCHEMA, TRAIN, directory, VALID, l2=0.02)
    return directory


def test_a_model_approaches_the_true_deviance_and_matches_the_training_mean(run):
    deviance = compute_deviance(VALID, predict_frame(run, VALID))
    assert deviance < 1.05 * compute_deviance(VALID, VALID.expected)
    assert evaluate(run, VALID)["deviance"] == pytest.approx(deviance, rel=1e-4)
    assert load(run).model.info.metrics["best"]["valid_loss"] == pytest.approx(deviance, rel=1e-4)
    total_spend = TRAIN.y @ TRAIN.exposure
    assert predict_frame(run, TRAIN) @ TRAIN.exposure == pytest.approx(total_spend, rel=1e-4)
    assert "prediction error (deviance)" in (run / "report.html").read_text()


def test_explanations_sum_to_the_logarithm_of_the_prediction(run):
    [row] = explain(run, VALID, rows=1)["rows"]
    term_sum = sum(term["effect"] for term in row["terms"])
    assert np.exp(term_sum) == pytest.approx(predict_frame(run, VALID)[0], rel=1e-4)


def test_the_regressor_gives_the_same_model_in_another_unit(run):
    model = clone(FFMRegressor({"fields": SCHEMA["fields"]}, power=1.5, l2=0.02))
    eval_set = (VALID[FIELDS], 1e9 * VALID.y, VALID.exposure)
    model.fit(TRAIN[FIELDS], 1e9 * TRAIN.y, TRAIN.exposure, eval_set)
    np.testing.assert_allclose(
        model.predict(VALID[FIELDS]), 1e9 * predict_frame(run, VALID), rtol=1e-3
    )


def test_xla_reaches_the_kernels_deviance(run, tmp_path):
    metrics = fit(TWEEDIE_SCHEMA, TRAIN, tmp_path, VALID, l2=0.02, backend="xla")
    kernel_deviance = compute_deviance(VALID, predict_frame(run, VALID))
    assert metrics["best"]["valid_loss"] == pytest.approx(kernel_deviance, rel=0.02)


@pytest.mark.parametrize(
    ("parameters", "shift", "message"),
    [
        ({"task": "tweedie"}, -1, "is negative"),
        ({"schema": TWEEDIE_SCHEMA | {"power": 2}}, 0, "needs a `power` below 2"),
        ({"task": "regression", "power": 1}, 0, "power needs `task: tweedie`"),
        ({"task": "binary"}, 0, "one of regression, tweedie"),
    ],
)
def test_labels_and_parameters_that_do_not_suit_the_task_are_rejected(parameters, shift, message):
    with pytest.raises(FfmError, match=message):
        FFMRegressor(**parameters).fit(TRAIN[FIELDS][:200], TRAIN.y[:200] + shift)


def test_a_tweedie_model_retrains_and_data_validation_rejects_corrupt_labels(tmp_path):
    deployment = Deployment(tmp_path)
    deployment.configure(TWEEDIE_SCHEMA)
    for day in (1, 2):
        deployment.write(day, make_spend_frame(day).to_dict("records"))
        record = deployment.retrain(day)
    frame = make_spend_frame(3)
    assert record.start == "warm"
    assert record.metrics["d2"] > 0.1
    assert predict_frame(deployment.store, frame).mean() == pytest.approx(
        frame.expected.mean(), rel=0.15
    )

    shuffled = frame.assign(y=frame.y.to_numpy()[::-1], exposure=frame.exposure.to_numpy()[::-1])
    for corrupt_frame, message in ((make_spend_frame(3, unit=100), "rate"), (shuffled, "skill")):
        deployment.write(3, corrupt_frame.to_dict("records"))
        with pytest.raises(BadDay, match=message):
            deployment.retrain(3)


def test_a_regression_on_non_negative_labels_predicts_no_negative_value(tmp_path):
    frame = TRAIN.assign(y=np.maximum(10 * TRAIN.x - 6, 0) * TRAIN.expected)
    fit(SCHEMA | {"task": "regression"}, frame, tmp_path, l2=0.02, epochs=5)
    predictions = predict_frame(tmp_path, frame)
    assert predictions.min() == 0
    assert predictions.mean() == pytest.approx(frame.y.mean(), rel=0.03)
    response = answer(tmp_path / "model", {"inputs": frame[FIELDS][:50].to_dict("list")})
    np.testing.assert_allclose(response["outputs"], predictions[:50], atol=1e-3)
    assert min(response["outputs"]) == 0
