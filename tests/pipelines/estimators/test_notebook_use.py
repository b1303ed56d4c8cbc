"""What a fitted estimator offers beyond scoring, on one model with awkward column names."""

import contextlib
import html
import io
import logging
import pickle
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss

from ffm_model.config.schema import Schema
from pipelines import FFMClassifier, FfmError, FFMRegressor, evaluate, explain, read_report

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "noise-1": RNG.choice(["a", "b"], 1500),
        "user.segment": RNG.integers(30, size=1500),
        "2nd Price": RNG.random(1500),
    }
)
Y = pd.Series(
    np.where(RNG.random(1500) < np.where(X["user.segment"] % 2, 0.4, 0.02), "yes", "no"),
    name="bought",
)


@pytest.fixture(scope="module")
def fitted():
    """The model, and the warnings and the stderr of fitting and using it."""
    model = FFMClassifier(
        cat_features=[1], class_weight="balanced", verbose=2, k=2, l2=0.02, epochs=6, smooth=False
    )
    records = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = records.append
    with contextlib.ExitStack() as stack:
        stderr = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        # TensorFlow stops warning after five in a process.
        limit = "tensorflow.core.function.polymorphism.function_type.MAX_SANITIZATION_WARNINGS"
        stack.enter_context(mock.patch(limit, np.inf))
        for name in ("absl", "tensorflow"):
            logger = logging.getLogger(name)
            stack.enter_context(mock.patch.multiple(logger, filters=[], handlers=[handler]))
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        model.fit(X, Y).predict(X)
    return model, [record.getMessage() for record in records], stderr.getvalue()


@pytest.fixture
def model(fitted):
    return fitted[0]


def test_tensorflow_logs_no_warning(fitted):
    assert fitted[1] == []


def test_verbose_shows_a_bar_and_the_log_only_while_fitting(fitted):
    assert "\rEpoch 1:   0%|" in fitted[2]
    assert "Epoch 1: training loss" in fitted[2]
    assert not logging.getLogger("ffm_model").handlers
    assert logging.getLogger("ffm_model").propagate


def test_importances_follow_the_columns_of_x(model):
    assert model.feature_importances_.shape == (3,)
    assert model.feature_importances_.sum() == pytest.approx(1)
    assert model.feature_importances_.argmax() == 1
    assert not hasattr(clone(model), "feature_importances_")


def test_balanced_classes_move_the_mean_probability_to_a_half(model):
    probabilities = model.predict_proba(X)[:, 1]
    class_means = [probabilities[name == Y].mean() for name in ("no", "yes")]
    assert (Y == "yes").mean() < 0.25
    assert np.mean(class_means) == pytest.approx(0.5, abs=0.06)


def test_cat_features_are_categorical(model):
    assert model.schema_.fields["user.segment"].type == "categorical"
    assert (
        FFMRegressor(cat_features=["2nd Price"])
        ._choose_schema(model.convert_input((X, Y)), np.arange(1500.0))
        .fields["2nd Price"]
        .type
        == "categorical"
    )


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"cat_features": ["user.segmnt"]}, "Did you mean 'user.segment'"),
        ({"cat_features": [3]}, "index from 0 to 2"),
        ({"cat_features": [0], "schema": {"fields": {"noise-1": "categorical"}}}, "be ignored"),
        ({"class_weight": "equal"}, "class_weight"),
    ],
)
def test_invalid_parameters_are_rejected(parameters, message):
    with pytest.raises(ValueError, match=message):
        FFMClassifier(**parameters).fit(X, Y)


def test_evaluate_takes_the_estimator_with_the_original_labels(model, tmp_path):
    expected = log_loss(Y, model.predict_proba(X))
    X.assign(bought=Y).to_csv(tmp_path / "rows.csv", index=False)
    for rows in ((X, Y.to_numpy()), tmp_path / "rows.csv"):
        assert evaluate(model, rows)["log_loss"] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(NotFittedError):
        evaluate(clone(model), (X, Y))


def test_explain_takes_an_unpickled_estimator(model):
    copy = pickle.loads(pickle.dumps(model))
    [row] = explain(copy, X, rows=1)["rows"]
    assert row["probability"] == pytest.approx(model.predict_proba(X[:1])[0, 1], abs=1e-5)
    assert explain(copy)["field_pairs"]


def test_the_schema_prints_as_yaml(model):
    assert "  user.segment: categorical\n" in str(model.schema_)
    assert Schema.load(yaml.safe_load(str(model.schema_))) == model.schema_


def test_the_report_displays_inline(model, mixed_run, tmp_path):
    frame, _, document = model.report_._repr_html_().partition(' srcdoc="')
    assert 'sandbox="allow-scripts"' in frame
    assert html.unescape(document.partition('"')[0]) == model.report_.html
    assert "user.segment" in model.report_.html

    read_report(mixed_run).save(tmp_path / "copy.html")
    assert (tmp_path / "copy.html").read_bytes() == (mixed_run / "report.html").read_bytes()
    with pytest.raises(FfmError, match=r"has no report\.html"):
        read_report(tmp_path)
