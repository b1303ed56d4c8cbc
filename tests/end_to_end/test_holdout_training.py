"""The exported model trains on the automatic holdout, after it was validated without it."""

import logging
import shutil

import numpy as np
import pandas as pd
import pytest

from ffm_model import load
from ffm_model.config.fields import Cross
from ffm_model.config.history import EvaluationStep, History
from ffm_model.config.settings import Settings
from ffm_model.storage.records import read_manifest
from ffm_model.training.dataset import Dataset
from ffm_model.training.loop import TrainingLoop
from ffm_model.training.train import train_and_validate, train_on_holdout, write_results
from pipelines import fit, preprocess, train
from pipelines.tuning.crosses import add_cross
from tests.helpers import load_features

SCHEMA = {"label": "y", "time": "t", "fields": {"promo": "categorical", "slot": "categorical"}}
RATES = {"old_good": 0.7, "old_bad": 0.1, "new_good": 0.9, "new_bad": 0.05}
PROMOS = pd.DataFrame({"promo": [*RATES, "never_seen"], "slot": "top"})
TRAINING_ROW_COUNT = 5400


@pytest.fixture(scope="module")
def log():
    """6,000 rows in time order. Two promotions occur only in the last tenth."""
    rng = np.random.default_rng(0)
    old = rng.choice(["old_good", "old_bad"], TRAINING_ROW_COUNT)
    promos = pd.Series([*old, *rng.choice(list(RATES), 600)])
    labels = rng.random(6000) < promos.map(RATES)
    slots = rng.choice(["top", "side"], 6000)
    return pd.DataFrame(
        {"t": 1.7e9 + np.arange(6000), "promo": promos, "slot": slots, "y": labels * 1}
    )


@pytest.fixture(scope="module")
def records(log, tmp_path_factory):
    directory = tmp_path_factory.mktemp("promos")
    preprocess(SCHEMA, log, directory)
    return directory


@pytest.fixture
def run(records, tmp_path):
    return shutil.copytree(records, tmp_path / "run")


def predict_promos(run):
    probabilities = load(run).predict(PROMOS)["probability"]
    return dict(zip(PROMOS.promo, probabilities, strict=True))


def assert_new_promos_are_learned(run):
    probabilities = predict_promos(run)
    assert probabilities["new_good"] > probabilities["new_bad"] + 0.4
    assert probabilities["old_good"] == pytest.approx(0.7, abs=0.1)


@pytest.mark.parametrize(
    ("settings", "is_large"),
    [
        ({}, False),
        ({}, True),
        ({"model": "blend", "epochs": 6}, True),
        ({"prune": 0.1}, False),
        ({"model": "boosted"}, True),
    ],
)
def test_the_model_learns_the_newest_rows_and_is_validated_without_them(
    run, settings, is_large, monkeypatch
):
    if is_large:
        monkeypatch.setattr("ffm_model.training.dataset._SMALL_ROWS", 0)
    metrics = train(run, l2=0.02, **settings)
    assert_new_promos_are_learned(run)
    assert metrics["trained_splits"] == ["train", "valid"]
    # A model that had trained on the holdout would have a loss of about 0.37 there.
    assert metrics["best"]["valid_loss"] > 0.5
    assert metrics["fields"]["promo"]["valid_unseen"] == pytest.approx(0.5, abs=0.06)


def test_large_data_adds_under_a_fifth_to_the_rows_trained_on(run, monkeypatch):
    monkeypatch.setattr("ffm_model.training.dataset._SMALL_ROWS", 0)
    row_counts = []

    def count_rows(*args, train_part=TrainingLoop._train_part):
        check = train_part(*args)
        row_counts.append(check.rows)
        return check

    monkeypatch.setattr(TrainingLoop, "_train_part", count_rows)
    metrics = train(run, l2=0.02)
    validated_row_count = sum(epoch["rows"] for epoch in metrics["epochs"])
    assert 600 <= sum(row_counts) - validated_row_count < validated_row_count / 5


def test_held_out_tokens_score_as_unseen_until_they_are_trained_on(run):
    result = train_and_validate(str(run), str(run), Settings(l2=0.02))
    metrics = write_results(str(run), result)
    probabilities = predict_promos(run)
    assert probabilities["new_good"] == pytest.approx(probabilities["never_seen"])
    final = train_on_holdout(str(run), result)
    assert write_results(str(run), final)["best"] == metrics["best"]
    assert_new_promos_are_learned(run)
    assert final.counts.sum() == 2 * 6000


def test_a_tuned_cross_has_the_combinations_of_the_holdout(records, tmp_path):
    data = Dataset(str(records), read_manifest(str(records)), Settings())
    add_cross(data, "both", Cross(cross=("promo", "slot")), str(tmp_path))
    assert len(load_features(tmp_path).fields["both"].tokens) == 8


def test_held_out_labels_do_not_choose_bins(log, tmp_path):
    prices = np.arange(6000) % 40
    rows = log.assign(price=prices, y=log.y.where(log.index < TRAINING_ROW_COUNT, prices % 2))
    schema = SCHEMA | {"fields": {"price": "numeric"}}
    preprocess(schema, rows, tmp_path / "holdout")
    preprocess(schema, rows[:TRAINING_ROW_COUNT], tmp_path / "valid", rows[TRAINING_ROW_COUNT:])
    assert load_features(tmp_path / "holdout").fields == load_features(tmp_path / "valid").fields


def test_a_valid_file_is_trained_on_only_with_refit(log, tmp_path, caplog):
    train_rows = log[:TRAINING_ROW_COUNT]
    valid_rows = log[TRAINING_ROW_COUNT:]
    plain = fit(SCHEMA, train_rows, tmp_path, valid_rows, l2=0.02)
    assert plain["trained_splits"] == ["train"]
    assert "new_good" not in set(load(tmp_path).features("promo").token)

    with caplog.at_level(logging.WARNING):
        train(tmp_path, l2=0.02, refit=True)
    assert "give --refit to `ffm preprocess`" in caplog.text

    refitted = fit(SCHEMA, train_rows, tmp_path, valid_rows, l2=0.02, refit=True)
    assert_new_promos_are_learned(tmp_path)
    assert refitted["best"]["valid_loss"] == pytest.approx(plain["best"]["valid_loss"], rel=0.02)


def test_the_best_check_is_not_before_the_minimum_length():
    checks = [
        EvaluationStep(rows=1, seconds=1, train_loss=1, valid_loss=loss) for loss in (1, 3, 2, 4)
    ]
    history = History(checks_per_epoch=2, min_length=2, checks=checks)
    assert history.best_step_count == 3
    assert [epoch["valid_loss"] for epoch in history.summarize_epochs()] == [3, 2]
