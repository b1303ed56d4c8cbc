"""Whole runs: what they train, publish and record."""

import json
import os
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from ffm_model import load
from ffm_model.config.errors import InsufficientMemoryError
from ffm_model.storage import checkpoint
from ffm_model.storage.versions import list_versions
from ffm_model.training.hardware import Hardware
from pipelines import BadDay, CandidateRefused, FfmError, rollback, versions
from pipelines.cli.main import main
from pipelines.retraining.warm_start import expand_state
from tests.retraining_deployment import ROWS, SCHEMA, SETTINGS, Deployment, date, make_day_rows


def run_command(deployment, day, *options):
    return main(["retrain", "--config", str(deployment.config), "--date", str(date(day)), *options])


def compute_log_loss(model_path, rows):
    frame = pd.DataFrame(rows)
    probabilities = load(model_path).predict(frame)["probability"].astype(float)
    return -np.log(np.where(frame.y, probabilities, 1 - probabilities)).mean()


def test_a_warm_start_trains_on_every_new_row_and_keeps_its_features(deployment):
    last_rows = [row | {"user": "last", "y": 1} for row in make_day_rows(4, 60, seed=1)]
    deployment.write(4, make_day_rows(4) + last_rows)
    deployment.write(2, make_day_rows(2, 500, seed=1), "late.csv")
    record = deployment.retrain(4)
    assert (record.version, record.parent, record.start, record.rebuilt) == (2, 1, "warm", date(3))
    assert [partition.rows for partition in record.days.values()] == [ROWS + 500, ROWS, ROWS + 60]
    assert deployment.read_metrics(2)["rows"]["used"] == ROWS + 560
    assert record.metrics["rows"] == record.served_metrics["rows"] == pytest.approx(812, abs=1)
    assert record.parent_next_day_loss == pytest.approx(
        compute_log_loss(deployment.store / "1", make_day_rows(4) + last_rows)
    )
    # The gate rows are the day's last, so the user is in no other rows.
    assert compute_log_loss(deployment.store, last_rows) < 0.8 * compute_log_loss(
        deployment.store / "1", last_rows
    )
    test_rows = make_day_rows(4, seed=2)
    assert compute_log_loss(deployment.store, test_rows) < compute_log_loss(
        deployment.store / "1", test_rows
    )

    old, new = (load(deployment.store / version).model for version in "12")
    old_tokens, new_tokens = (
        model.features.fields["item"].tokens.to_pylist() for model in (old, new)
    )
    assert (new_tokens[:16], set(new_tokens[16:])) == (old_tokens, {"i16", "i17"})
    assert new.features.fields["x"].edges == old.features.fields["x"].edges
    groups = checkpoint.load(str(deployment.store / "_runs/1/checkpoint"))
    state, _ = expand_state(groups, old.info, new.features)
    old_weights = {
        old.features.get_feature_name(i): w for i, w in enumerate(old.read_weights()["linear"])
    }
    for index, weight in enumerate(state.weights["linear"]):
        name = new.features.get_feature_name(index)
        assert weight == old_weights.get(name, old_weights.get(f"{name.split('=')[0]} is unseen"))


def test_a_warm_start_on_a_large_day_takes_one_epoch(deployment, monkeypatch):
    monkeypatch.setattr("ffm_model.training.dataset._SMALL_ROWS", ROWS // 2)
    deployment.write(4)
    deployment.retrain(4)
    assert len(deployment.read_metrics(2)["epochs"]) == 1


def test_small_data_publishes_the_better_start_and_prints_the_plan_and_the_record(
    deployment, capsys
):
    deployment.write(4, sorted(make_day_rows(4), key=lambda row: row["y"]))
    entries = sorted(os.listdir(deployment.store))
    assert run_command(deployment, 4, "--dry-run") == 0
    assert "Candidates: cold, warm" in capsys.readouterr().out
    assert run_command(deployment, 4, "--dry-run", "--json") == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["days"]["2027-01-03"] == {"files": 1, "new_files": 0, "files_to_read": 1}
    assert sorted(os.listdir(deployment.store)) == entries

    assert run_command(deployment, 4, "--json") == 0
    record = json.loads(capsys.readouterr().out)
    losses = [record[name]["log_loss"] for name in ("metrics", "rival_metrics")]
    warm_loss, cold_loss = losses if record["start"] == "warm" else losses[::-1]
    gap = record["warm_start_gap"]
    assert gap["gap"] == pytest.approx(warm_loss / cold_loss - 1)
    assert (record["start"] == "warm") == (gap["gap"] < -2 * gap["standard_error"])
    # The last rows of a day that is sorted by label are not its newest.
    positive_rate = np.mean([row["y"] for row in make_day_rows(4)])
    assert record["metrics"]["positive_rate"] == pytest.approx(positive_rate, abs=0.01)

    assert run_command(deployment, 4, "--json") == 0
    assert json.loads(capsys.readouterr().out) is None
    assert deployment.retrain(2, force=True) is None
    assert main(["versions", str(deployment.store)]) == 0
    cells = capsys.readouterr().out.splitlines()[-1].split()
    assert cells[:2] == ["2", "(served)"] and cells[6] == f"{losses[0]:.5f}"


def test_a_rebuild_that_loses_to_the_warm_start_stays_due(deployment):
    deployment.configure(rebuild_every_days=1, window_days=1)
    deployment.write(4, make_day_rows(4, 500))
    record = deployment.retrain(4, waive=["size"])
    assert (record.start, record.rebuilt) == ("warm", date(3))
    assert record.reason.startswith("the rebuild was refused")
    assert record.owed_rebuild and record.warm_start_gap.gap < 0


def test_a_refused_schema_publishes_the_baseline_once_and_can_be_waived(deployment, capsys):
    deployment.write(4)
    deployment.configure(SCHEMA | {"fields": {"user": "categorical", "x": "numeric"}})
    assert run_command(deployment, 4, "--json") == 3
    output = capsys.readouterr()
    assert "Published version 2 instead" in output.err
    record = json.loads(output.out)
    assert (record["date"], record["start"]) == ("2027-01-04", "cold")
    assert record["metrics"]["log_loss"] < 0.9 * record["rival_metrics"]["log_loss"]
    assert list(load(deployment.store).schema.fields) == ["user", "item", "x"]
    assert list(load(deployment.store / "_refused/2027-01-04/model").schema.fields) == ["user", "x"]

    with pytest.raises(CandidateRefused) as refusal:
        deployment.retrain(4)
    assert refusal.value.published is None
    assert list_versions(str(deployment.store)) == [1, 2]
    assert deployment.retrain(4, waive=["loss"]).waived == ["loss"]
    assert list(load(deployment.store).schema.fields) == ["user", "x"]


def test_settings_that_diverge_publish_the_baseline(deployment):
    deployment.write(4)
    deployment.configure(settings={"learning_rate": 1e30, "l2": 0})
    with pytest.raises(CandidateRefused, match="diverged") as refusal:
        deployment.retrain(4)
    assert refusal.value.published.settings.learning_rate == 0.2
    deployment.configure()
    assert deployment.retrain(4) is None


def test_users_who_last_one_session_do_not_flatter_the_gate(tmp_path):
    def draw_sessions(day):
        rng = np.random.default_rng(day)
        users = np.arange(ROWS) // 50
        items = rng.integers(40, size=ROWS)
        logits = rng.normal(0, 1.5, ROWS)[users] + 1.3 * np.sin(items)
        columns = {
            "y": (rng.random(ROWS) < 1 / (1 + np.exp(-logits))).astype(int),
            "user": users + 1000 * day,
            "item": items,
            "day": day,
            "t": 1_798_761_600 + 86_400 * day + 20 * np.arange(ROWS),
        }
        return pd.DataFrame(columns).sample(frac=1, random_state=day).to_dict("records")

    deployment = Deployment(tmp_path)
    fields = dict.fromkeys(("user", "item", "day"), "categorical")
    deployment.configure({"label": "y", "time": "t", "fields": fields})
    for day in (1, 2, 3):
        deployment.write(day, draw_sessions(day))
    records = [deployment.retrain(day) for day in (1, 2, 3)]
    gate_loss = np.mean([record.metrics["log_loss"] for record in records])
    next_day_loss = np.mean([record.parent_next_day_loss for record in records[1:]])
    assert gate_loss == pytest.approx(next_day_loss, rel=0.1)


def test_adding_a_column_needs_no_backfill(deployment):
    rows = [
        row | {"hint": row["y"] if index % 2 else 2} for index, row in enumerate(make_day_rows(4))
    ]
    deployment.write(4, rows)
    deployment.configure(SCHEMA | {"fields": SCHEMA["fields"] | {"hint": "categorical"}})
    with pytest.raises(BadDay, match=r"no column 'hint'.*`optional: true` on its field.$"):
        deployment.retrain(4)
    optional = {"hint": {"type": "categorical", "optional": True}}
    deployment.configure(SCHEMA | {"fields": SCHEMA["fields"] | optional})
    record = deployment.retrain(4)
    assert record.metrics["log_loss"] < 0.9 * record.rival_metrics["log_loss"]
    deployment.write(5)
    assert deployment.retrain(5).start == "warm"


@pytest.mark.parametrize("can_load_champion", [True, False])
def test_a_smaller_model_replaces_one_that_no_longer_fits_in_memory(
    deployment, monkeypatch, can_load_champion
):
    def check_memory(hardware, manifest, settings, announce=True):
        if settings.k > 2:
            raise InsufficientMemoryError("Lower --k.")

    monkeypatch.setattr(Hardware, "check_memory", check_memory)
    if not can_load_champion:
        monkeypatch.setattr("pipelines.retraining.retrain.get_available_memory", lambda: 1)
    deployment.write(4)
    if can_load_champion:
        with pytest.raises(InsufficientMemoryError):
            deployment.retrain(4)
    deployment.configure(settings=SETTINGS | {"k": 2})
    record = deployment.retrain(4)
    assert (record.settings.k, record.rival_metrics) == (2, None)
    assert bool(record.served_metrics) == can_load_champion


def test_a_warm_start_that_does_not_fit_in_memory_falls_back_to_a_cold_start(deployment):
    deployment.write(4)
    out_of_memory = InsufficientMemoryError("Lower --k.")
    with mock.patch("pipelines.retraining.warm_start.expand_state", side_effect=out_of_memory):
        record = deployment.retrain(4)
    assert (record.start, record.reason) == (
        "cold",
        "a warm start from version 1 does not fit in memory",
    )


def test_an_export_that_differs_from_the_trainer_is_refused_even_with_force(
    deployment, monkeypatch
):
    from ffm_model.models.families.factorization import Factorization

    store = Factorization.store
    monkeypatch.setattr(
        Factorization,
        "store",
        lambda family, weights: store(family, weights | {"bias": weights["bias"] + 0.1}),
    )
    deployment.write(4)
    with pytest.raises(CandidateRefused, match="differ from the trainer's"):
        deployment.retrain(4, force=True)


def test_a_rollback_is_a_higher_version_and_the_parent_of_the_next_run(deployment):
    deployment.configure(keep_versions=2)
    deployment.write(4)
    deployment.write(5)
    deployment.retrain(4)
    record = rollback(deployment.store)
    assert (record.version, record.date) == (3, date(3))
    np.testing.assert_array_equal(
        *(load(deployment.store / n).model.read_weights()["latent"] for n in "13")
    )
    assert deployment.retrain(4) is None  # A scheduler's retry must not undo the rollback.
    assert deployment.retrain(5).parent == 3
    assert deployment.read_metrics(4)["rows"]["used"] == 2 * ROWS
    assert [record.version for record in versions(deployment.store)] == [3, 4]
    assert sorted(os.listdir(deployment.store / "_runs")) == ["3", "4"]
    with pytest.raises(FfmError, match="no earlier version 1"):
        rollback(deployment.store, to=1)


def test_older_records_are_migrated(deployment):
    """Format 1 has no history, and metrics from a random holdout."""
    path = deployment.store / "1/assets.extra/version.json"
    record = json.loads(path.read_text())
    for name in ("history", "quantiles", "waived", "explicit_settings"):
        del record[name]
    record["metrics"] |= {"auc": 0.999, "normalized_entropy": 0.05, "log_loss": 0.03}
    path.write_text(json.dumps(record | {"format_version": 1, "expected_loss": 0.4}))
    assert versions(deployment.store)[0].parent_next_day_loss == 0.4
    deployment.write(4, [row | {"x": ""} for row in make_day_rows(4)])
    with pytest.raises(BadDay, match=r"'x' is missing.*\n.*--waive field:x\."):
        deployment.retrain(4)


def test_refit_is_refused(deployment):
    deployment.configure(settings={"refit": True})
    with pytest.raises(FfmError, match="cannot refit"):
        deployment.retrain(4)
