"""Runs that a day's data stops."""

import numpy as np
import pandas as pd
import pytest

from pipelines import BadDay, CandidateRefused, evaluate, versions
from pipelines.cli.main import main
from tests.retraining_deployment import ROWS, SCHEMA, Deployment, date, flip_labels, make_day_rows


def change_rows(day, change):
    return [row | change(row) for row in make_day_rows(day)]


def test_every_failure_of_every_new_day_is_named(deployment, capsys):
    shuffled_labels = [row["y"] for row in make_day_rows(4, seed=1)]
    items = {f"i{index}": f"i{index ^ 1}" for index in range(100)}
    bad_days = {
        "size: it has 2,000 usable rows": make_day_rows(4, ROWS // 2),
        "rate: its positive rate is 0 ": change_rows(4, lambda row: {"y": 0}),
        "skill: the champion's AUC is 0.": [
            row | {"y": label} for row, label in zip(make_day_rows(4), shuffled_labels, strict=True)
        ],
        "100% of 'x' is missing": change_rows(4, lambda row: {"x": ""}),
        "100% of 'item' is unseen": change_rows(4, lambda row: {"item": row["item"] + "'"}),
        "the drift of 'x' is 0.9": change_rows(4, lambda row: {"x": row["x"] * 100}),
        "are 'user=u1'": change_rows(4, lambda row: {"user": "u1"}),
        "'item' has 0% of the permutation": change_rows(
            4, lambda row: {"item": items[row["item"]]}
        ),
        "'x' has 0% of the permutation": change_rows(4, lambda row: {"x": 1 - row["x"]}),
    }
    for day, rows in enumerate(bad_days.values(), 4):
        deployment.write(day, rows)
    deployment.configure(window_days=30)
    before = deployment.read_published_files()

    assert main(["retrain", "--config", str(deployment.config), "--date", str(date(day))]) == 4
    message = capsys.readouterr().err
    sections = message.split("Data validation failed for ")[1:]
    for reason, section in zip(bad_days, sections, strict=True):
        assert reason in section
    assert "exclude_dates" in message and "--waive size rate" in message
    assert (deployment.store / f"_refused/{date(day)}/report.html").exists()
    assert deployment.read_published_files() == before


def test_unusable_rows_stop_the_run_even_with_force(deployment):
    deployment.write(4).write_text("y,user,item,x\n")
    with pytest.raises(BadDay, match="hold no rows"):
        deployment.retrain(4, force=True)
    deployment.write(4, make_day_rows(4) + [make_day_rows(4, 1)[0] | {"y": 7}] * 99)
    with pytest.raises(BadDay, match="cannot be used"):
        deployment.retrain(4, force=True)
    assert list((deployment.store / "_refused/2027-01-04/rejected").iterdir())


def test_a_failed_day_stops_later_runs_until_it_is_fixed_or_excluded(deployment, monkeypatch):
    deployment.write(4, make_day_rows(4, ROWS // 2))
    deployment.write(5, flip_labels(make_day_rows(5)))
    deployment.write(6)
    with pytest.raises(BadDay, match="2027-01-05"):
        deployment.retrain(5)
    with monkeypatch.context() as patch:  # A later run's statistics may differ.
        patch.setattr("pipelines.retraining.data_checks.check_size", lambda *_: None)
        with pytest.raises(BadDay, match="2027-01-04:\n  size"):
            deployment.retrain(6)
    deployment.write(4)
    deployment.configure(exclude_dates=["2027-01-05"])
    assert list(deployment.retrain(6).days) == [date(4), date(6)]
    assert [path.name for path in (deployment.store / "_quarantine").iterdir()] == [
        "2027-01-05.json"
    ]


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"y": 0}, "rate: its positive rate is 0 "), ({"item": ""}, "100% of 'item' is missing")],
)
def test_an_empty_store_checks_its_newest_day_and_remembers_a_failure(deployment, change, reason):
    deployment.write(4, change_rows(4, lambda row: change))
    deployment.write(5)
    deployment.configure(store="empty", window_days=4)
    with pytest.raises(BadDay, match=reason):
        deployment.retrain(4)
    deployment.configure(SCHEMA | {"max_rejected_share": 0.5}, store="empty", window_days=4)
    with pytest.raises(BadDay, match=f"2027-01-04:\n.*{reason}"):
        deployment.retrain(5)


def test_a_day_on_which_every_candidate_fails_the_gate_stops_later_runs(deployment):
    deployment.configure(gate={"max_loss_increase": -0.9})
    deployment.write(4)
    deployment.write(5)
    with pytest.raises(CandidateRefused, match="for the champion"):
        deployment.retrain(4)
    with pytest.raises(BadDay, match="2027-01-04:\n  loss: the model that was trained on it"):
        deployment.retrain(5)


def test_a_waiver_covers_one_check_and_a_lasting_change_needs_only_one(deployment):
    deployment.write(4, [row | {"x": ""} for row in make_day_rows(4, ROWS // 3)])
    with pytest.raises(BadDay, match=r"--waive size field:x\."):
        deployment.retrain(4, waive="size")
    assert "100.0%" in (deployment.store / "_refused/2027-01-04/report.html").read_text()
    assert deployment.retrain(4, waive=["size", "field:x"]).waived == ["size", "field:x"]
    deployment.write(5, change_rows(5, lambda row: {"x": ""}))
    assert deployment.retrain(5).waived == []


def test_aggregated_rows_are_checked_and_every_key_is_trained_on(tmp_path):
    deployment = Deployment(tmp_path)
    rng = np.random.default_rng(0)
    rates = 1 / (1 + np.exp(3 - rng.normal(size=500)))
    deployment.configure(
        {"label": {"column": "c", "impressions": "v"}, "fields": {"ad": "categorical"}}
    )
    for day in (1, 2, 3):
        rows = pd.DataFrame({"ad": range(500), "c": rng.binomial(1000, rates), "v": 1000})
        path = deployment.write(day, rows.to_dict("records"))
    deployment.retrain(1)
    deployment.retrain(2)
    best_loss = -np.mean(rates * np.log(rates) + (1 - rates) * np.log1p(-rates))
    assert evaluate(deployment.store, path)["log_loss"] < best_loss * 1.01
    assert versions(deployment.store)[-1].metrics["log_loss"] == pytest.approx(best_loss, rel=0.04)
    deployment.write(
        3, rows.assign(c=rows.c.mask(rows.ad >= 450, 1000 - rows.c)).to_dict("records")
    )
    with pytest.raises(BadDay, match="rate: its positive rate"):
        deployment.retrain(3)
