import shutil

import pytest

from ffm_model import load
from ffm_model.config.errors import BadDay
from ffm_model.config.retraining import RetrainingConfig
from ffm_model.config.schema import Schema
from ffm_model.storage.versions import read_model_info
from pipelines.preprocessing.parts import Part
from pipelines.retraining.delays import choose_divided_parts, extend_default_window
from tests.delayed_log import DELAYED_SCHEMA, DelayedLog
from tests.retraining_deployment import CONFIG, Deployment, date

LOG = DelayedLog(8, 12_000)


def export_partitions(deployment, last_day, days=None, change_rows=lambda day, rows: rows):
    """Writes days, numbered from 1, as they are known at the end of `last_day`."""
    snapshot = LOG.get_snapshot(last_day)
    for day in days or range(1, last_day + 1):
        directory = deployment.directory / "logs" / str(date(day))
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        rows = change_rows(day, snapshot[LOG.click_days.astype(int) == day - 1])
        rows.to_csv(directory / f"export-{last_day}.csv", index=False)


def get_calibration(deployment):
    scores = load(deployment.store).predict({"shop": LOG.shops, "device": LOG.devices})[
        "probability"
    ]
    return sum(scores) / LOG.final_labels.sum()


@pytest.fixture(scope="module")
def initial_delayed_deployment(tmp_path_factory):
    deployment = Deployment(tmp_path_factory.mktemp("delayed-site"))
    deployment.configure(DELAYED_SCHEMA | {"negative_sampling": 0.5}, window_days=6)
    export_partitions(deployment, 6)
    deployment.retrain(6)
    return deployment


@pytest.fixture
def delayed_deployment(initial_delayed_deployment, tmp_path):
    """A site that serves version 1, from days 1 to 6."""
    return Deployment(shutil.copytree(initial_delayed_deployment.directory, tmp_path / "site"))


def test_warm_start_trains_on_the_increments_of_rewritten_partitions(delayed_deployment):
    assert get_calibration(delayed_deployment) == pytest.approx(1, abs=0.03)
    export_partitions(delayed_deployment, 7)
    record = delayed_deployment.retrain(7)
    assert record.start == "warm"
    assert record.waived == []
    assert get_calibration(delayed_deployment) == pytest.approx(1, abs=0.03)
    assert record.days[date(4)].rows == (LOG.click_days.astype(int) == 3).sum()
    assert record.days[date(4)].observation.format_time().startswith("2027-03-07T23:5")
    assert record.served_metrics["calibration"] == pytest.approx(1, abs=0.2)
    assert record.history[date(7)].metrics["calibration"] == pytest.approx(1, abs=0.1)
    assert "delays" in read_model_info(str(delayed_deployment.store / "2")).metrics
    assert delayed_deployment.retrain(7) is None


def test_removing_files_still_makes_a_rebuild_due(delayed_deployment):
    export_partitions(delayed_deployment, 7, days=[6, 7])
    plan = delayed_deployment.retrain(7, dry_run=True)
    assert plan.candidates == ("warm",)
    assert [plan.days[date(day)]["files_to_read"] for day in (5, 6, 7)] == [0, 1, 1]
    shutil.rmtree(delayed_deployment.directory / "logs" / str(date(5)))
    assert "have been corrected, removed" in delayed_deployment.retrain(7, dry_run=True).reason


def test_corrupt_rewrite_is_stopped_and_its_waiver_lasts(delayed_deployment):
    def lose_conversions(day, rows):
        return rows.assign(**{"bought": 0, "bought at": None}) if day == 5 else rows

    export_partitions(delayed_deployment, 7, change_rows=lose_conversions)
    with pytest.raises(BadDay, match=f"failed for {date(5)}:\n  rate"):
        delayed_deployment.retrain(7)
    delayed_deployment.retrain(7, force=True)
    export_partitions(delayed_deployment, 8, change_rows=lose_conversions)
    assert delayed_deployment.retrain(8).waived == []


def test_run_stops_if_no_conversion_has_arrived(delayed_deployment):
    export_partitions(delayed_deployment, 6, days=[6, 7])
    with pytest.raises(BadDay, match="too few new conversions"):
        delayed_deployment.retrain(7, as_large_data=False)


@pytest.mark.parametrize(
    ("attribution_days", "window_days", "expected"), [(3, None, 7), (7, None, 11), (30, 7, 7)]
)
def test_default_window_covers_the_attribution_window(attribution_days, window_days, expected):
    label = DELAYED_SCHEMA["label"] | {"attribution_days": attribution_days}
    config = RetrainingConfig.load(CONFIG | {"window_days": window_days})
    extended = extend_default_window(config, Schema.load(DELAYED_SCHEMA | {"label": label}))
    assert extended.window_days == expected


def test_large_days_hold_out_from_evenly_spaced_parts():
    parts = [Part((), 0, 10, 10 * index) for index in range(8)]
    assert choose_divided_parts(parts, 1000) == set(range(0, 80, 10))
    assert choose_divided_parts(parts, 2_500_000) == {10, 40, 70}
