"""The limits on training and tuning, and the crosses that tuning finds."""

import itertools
import shutil
import types

import numpy as np
import pandas as pd
import pytest
import yaml

from pipelines import evaluate, preprocess, train, tune
from tests.helpers import read_record_rows
from tests.retraining_deployment import SCHEMA, Deployment, make_day_rows


@pytest.fixture(scope="module")
def preprocessed_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("preprocessed")
    preprocess(SCHEMA, pd.DataFrame(make_day_rows(1)), directory)
    return directory


@pytest.fixture
def run(preprocessed_run, tmp_path):
    return shutil.copytree(preprocessed_run, tmp_path / "run")


def make_repeat_visits(count, seed):
    """Each of 900 user-item pairs has an independent effect, which no low-rank model predicts."""
    population_rng = np.random.default_rng(0)
    rng = np.random.default_rng(seed)
    users, items = population_rng.integers(40, size=(2, 900))
    effects = population_rng.normal(0, 2, 900)
    pairs = rng.integers(900, size=count)
    labels = rng.random(count) < 1 / (1 + np.exp(-effects[pairs]))
    tags = rng.choice(["a|b", "b", ""], count)
    columns = {"user": users[pairs], "item": items[pairs], "x": rng.random(count), "tags": tags}
    return pd.DataFrame(columns | {"y": labels.astype(int)})


def test_reaching_the_epoch_limit_is_logged(run, caplog):
    train(run, epochs=1, learning_rate=0.02, l2=0.02)
    assert "still falling at the limit of 1 epochs" in caplog.text


def test_tuning_stops_at_its_time_limit(run, monkeypatch):
    timestamps = itertools.count(step=60.0)
    clock = types.SimpleNamespace(monotonic=lambda: next(timestamps))
    monkeypatch.setattr("ffm_model.training.deadline.time", clock)
    result = tune(run, trials=10_000, minutes=1)
    assert result["models"] == result["changes"] == []
    assert evaluate(run, pd.DataFrame(make_day_rows(1, seed=1)))["auc"] > 0.8


def test_tuning_finds_a_cross_and_saves_settings_that_retraining_can_use(tmp_path):
    tags = {"tags": {"type": "categorical", "separator": "|"}}
    schema = SCHEMA | {"fields": tags | SCHEMA["fields"]}
    run = tmp_path / "run"
    train_frame = make_repeat_visits(9000, 1)
    valid_frame = make_repeat_visits(3000, 2)
    preprocess(schema, train_frame, run, valid_frame)

    result = tune(run, trials=2, model="ffm", k=2, l2=0.02, smooth=False)

    change = next(change for change in result["changes"] if change["kept"])
    assert change["change"] == "the cross user_x_item"
    assert change["gain"] > 0.05 and change["size"] > 1
    crosses = yaml.safe_load((run / "settings.yaml").read_text())["fields"]
    assert crosses["user_x_item"]["cross"] == ["user", "item"]
    loss = evaluate(run, valid_frame)["log_loss"]
    assert train(run)["best"]["valid_loss"] == pytest.approx(loss, rel=1e-4)

    crossed_schema = schema | {"fields": schema["fields"] | crosses}
    preprocess(crossed_schema, train_frame, tmp_path / "crossed", valid_frame)
    assert read_record_rows(tmp_path / "crossed", "valid") == read_record_rows(run, "valid")
    deployment = Deployment(tmp_path)
    deployment.configure(schema, settings_file="run/settings.yaml")
    deployment.write(1, train_frame.to_dict("records"))
    assert "user_x_item" in deployment.retrain(1).profile
