import numpy as np
import pandas as pd
import pytest

from ffm_model import load
from ffm_model.config.errors import BadDay
from ffm_model.storage.tables import read_table
from pipelines.retraining import reader
from tests.retraining_deployment import SETTINGS, Deployment, date, make_day_rows

SCHEMA = {
    "label": "y",
    "time": "ts",
    "joins": {"users": {"path": "users/{date}.csv", "key": "user"}},
    "fields": {
        "item": "categorical",
        "x": "numeric",
        "users.parity": "categorical",
        "users.day": {"type": "numeric", "edges": [100]},
        "views": {"aggregate": "count", "by": "user", "window_days": 3},
    },
}


def make_day(day):
    return pd.DataFrame(make_day_rows(day, 1500)).assign(ts=f"{date(day)}T12:00:00")


def write_day(deployment, day):
    deployment.write(day, make_day(day).to_dict("records"))
    users = {"user": [f"u{index}" for index in range(20)], "parity": np.arange(20) % 2, "day": day}
    (deployment.directory / "users").mkdir(exist_ok=True)
    pd.DataFrame(users).to_csv(deployment.directory / f"users/{date(day)}.csv", index=False)


def count_views(*days):
    return pd.concat(map(make_day, days)).user.value_counts()


def read_exported_column(deployment, version, field):
    directory = deployment.store / str(version)
    schema = load(directory).schema
    column = schema.get_column(field)
    rows = read_table(str(directory / "assets.extra/tables"), schema.table_columns[column])
    return rows.to_pandas().set_index("key")[column]


@pytest.fixture
def staged_days(monkeypatch):
    """Collects the numeric columns of each day that the latest run has staged for training."""
    days = {}
    fill_tables = reader._fill_tables

    def record_days(jobs, window):
        window = fill_tables(jobs, window)
        days.clear()
        for file in window.staged_files:
            numbers = np.concatenate([part.read().numbers for part in file.parts], axis=1)
            days[file.date.day] = dict(
                zip(window.plan.schema.numeric_columns, numbers, strict=True)
            )
        return window

    monkeypatch.setattr(reader, "_fill_tables", record_days)
    return days


@pytest.mark.slow
def test_each_run_has_point_in_time_rows_and_exports_the_latest_tables(tmp_path, staged_days):
    deployment = Deployment(tmp_path / "site")
    deployment.directory.mkdir()
    deployment.configure(SCHEMA, window_days=2, settings=SETTINGS | {"k": 2})
    for day in range(1, 6):
        write_day(deployment, day)

    def check_day(day):
        columns = staged_days[day]
        expected_views = count_views(*range(max(1, day - 3), day))[make_day(day).user]
        np.testing.assert_equal(columns["count by user over 3d"], expected_views.to_numpy(float))
        assert set(columns["users.day"]) == {day}

    assert deployment.retrain(4).start == "cold"
    check_day(3)
    check_day(4)

    deployment = Deployment(deployment.directory.rename(tmp_path / "moved"))
    record = deployment.retrain(5)
    assert (record.start, list(staged_days)) == ("warm", [5])
    check_day(5)
    assert set(read_exported_column(deployment, 2, "users.day")) == {5}
    assert read_exported_column(deployment, 2, "views").to_dict() == count_views(3, 4, 5).to_dict()

    # The champion and the baseline still get the join and the aggregate that the schema drops.
    write_day(deployment, 6)
    fields = {name: SCHEMA["fields"][name] for name in ("item", "x")} | {"user": "categorical"}
    deployment.configure({"label": "y", "time": "ts", "fields": fields}, window_days=2)
    (tmp_path / "site").symlink_to(deployment.directory)
    record = deployment.retrain(6, waive=["loss"])
    assert record.served_metrics["auc"] > 0.75
    assert record.rival_metrics["auc"] > 0.75


def test_a_missing_snapshot_fails_the_day(tmp_path):
    deployment = Deployment(tmp_path)
    deployment.configure(SCHEMA)
    write_day(deployment, 1)
    deployment.write(2, make_day(2).to_dict("records"))

    with pytest.raises(BadDay, match="Join 'users' has no snapshot for 2027-01-02"):
        deployment.retrain(2)


@pytest.mark.slow
def test_a_path_without_a_date_joins_every_day_with_one_table(tmp_path):
    deployment = Deployment(tmp_path)
    joins = {"users": {"path": f"users/{date(1)}.csv", "key": "user"}}
    fields = {name: field for name, field in SCHEMA["fields"].items() if name != "views"}
    deployment.configure(
        {"label": "y", "joins": joins, "fields": fields}, settings=SETTINGS | {"k": 2}
    )
    write_day(deployment, 1)
    write_day(deployment, 2)

    assert deployment.retrain(2).metrics["auc"] > 0.75
    assert set(read_exported_column(deployment, 1, "users.day")) == {1}
