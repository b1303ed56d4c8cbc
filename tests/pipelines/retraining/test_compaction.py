"""Retraining from a Delta table that is compacted between runs."""

import shutil

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from pipelines.retraining.compaction import _keeps_rows
from tests.retraining_deployment import Deployment, date, make_day_rows


def append_rows(deployment, day, seed):
    rows = [row | {"day": date(day)} for row in make_day_rows(day, 1000, seed)]
    path = deployment.directory / "events"
    write_deltalake(path, pa.Table.from_pylist(rows), partition_by="day", mode="append")


def open_table(deployment):
    return DeltaTable(deployment.directory / "events")


@pytest.fixture(scope="module")
def trained_deployment(tmp_path_factory):
    deployment = Deployment(tmp_path_factory.mktemp("delta"))
    for day, seed in ((1, 0), (2, 0), (2, 1), (3, 0), (3, 1), (4, 0), (4, 1)):
        append_rows(deployment, day, seed)
    deployment.configure(data="events/day={date}", require_success=True, exclude_dates=[date(1)])
    record = deployment.retrain(3)
    assert {day: part.rows for day, part in record.days.items()} == {date(2): 2000, date(3): 2000}
    return deployment


@pytest.fixture
def delta_deployment(trained_deployment, tmp_path):
    return Deployment(shutil.copytree(trained_deployment.directory, tmp_path / "site"))


def test_compaction_is_not_a_data_change(delta_deployment):
    open_table(delta_deployment).optimize.compact()
    open_table(delta_deployment).optimize.z_order(["user"])
    open_table(delta_deployment).vacuum(0, dry_run=False, enforce_retention_duration=False)

    assert delta_deployment.retrain(3) is None
    plan = delta_deployment.retrain(4, dry_run=True)
    assert plan.candidates == ("warm",)
    assert [day["new_files"] for day in plan.days.values()] == [0, 0, 1]

    assert delta_deployment.retrain(4).start == "warm"
    assert delta_deployment.retrain(4) is None


@pytest.mark.parametrize("change", ["delete", "append"])
def test_compaction_does_not_hide_a_data_change(delta_deployment, change):
    if change == "delete":
        open_table(delta_deployment).delete("day = '2027-01-02' AND x < 0.01")
    else:
        append_rows(delta_deployment, 2, seed=2)
    open_table(delta_deployment).optimize.compact()

    plan = delta_deployment.retrain(4, dry_run=True)

    assert plan.candidates[0] == "cold"
    assert "files of 2027-01-02" in plan.reason
    assert plan.days[date(3)]["new_files"] == 0


def test_purging_a_deletion_vector_is_a_data_change():
    removal = {"dataChange": False, "partitionValues": {}}
    assert _keeps_rows(removal)
    assert not _keeps_rows(removal | {"deletionVector": {"cardinality": 1}})
