"""The decisions of a run, from the served version's record and a listing of files."""

import dataclasses
import shutil

import pytest

from ffm_model.config.retraining import RetrainingConfig
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.config.version import WarmStartGap
from ffm_model.storage.versions import read_model_info
from pipelines import BadDay, versions
from pipelines.retraining.plan import (
    COLD,
    PREVIOUS_CONFIG,
    WARM,
    Champion,
    Plan,
    choose_rebuild_interval,
)
from pipelines.retraining.waivers import Waivers
from pipelines.retraining.window import list_window
from tests.retraining_deployment import (
    CONFIG,
    SCHEMA,
    SETTINGS,
    apply_large_data_policy,
    date,
    make_day_rows,
)


@pytest.fixture
def make_plan(deployment):
    """Plans a run for day 4, with changes to the champion's record or to the configuration."""
    deployment.write(4)

    def make(day=4, schema=SCHEMA, settings=SETTINGS, record=None, **config_changes):
        data = str(deployment.directory / CONFIG["data"])
        config = RetrainingConfig.load(CONFIG | {"data": data} | config_changes)
        schema = Schema.load(schema)
        window = list_window(config, date(day), Waivers([], schema))
        served = versions(deployment.store)[-1].model_copy(update=record)
        champion = Champion(served, read_model_info(str(deployment.store / "1")))
        return Plan(config, schema, Settings(**settings), window, champion)

    return make


def make_gap(gap, age_days):
    return WarmStartGap(date=date(3), age_days=age_days, gap=gap, standard_error=0)


def test_small_data_trains_both_starts_and_large_data_only_a_warm_one(make_plan):
    plan = make_plan()
    assert (plan.candidate_names, plan.rebuild_reason) == ((COLD, WARM), None)
    assert list(plan.files_to_read) == [date(2), date(3), date(4)]
    with apply_large_data_policy():
        plan = make_plan()
        assert (plan.candidate_names, list(plan.files_to_read)) == ((WARM,), [date(4)])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"rebuild_every_days": 1}, "the last rebuild was for 2027-01-03"),
        ({"exclude_dates": ["2027-01-01"]}, "2027-01-01 have been corrected, removed or excluded"),
        ({"record": {"owed_rebuild": "it was due"}}, "it was due"),
        ({"record": {"warm_start_gap": make_gap(0.08, 7)}}, "gap was +8.0% after 7 days"),
    ],
)
def test_large_data_is_rebuilt_when_that_is_due(make_plan, changes, reason):
    with apply_large_data_policy():
        plan = make_plan(**changes)
        assert plan.candidate_names == (COLD, WARM)
        assert reason in plan.rebuild_reason


@pytest.mark.parametrize(
    ("gap", "best_epoch", "interval"),
    [
        (None, 1.5, 7),
        (None, 20, 1),
        (make_gap(0.25, 7), 1, 1),
        (make_gap(0.01, 7), 1, 3),
        (make_gap(0.001, 1), 20, 2),
        (make_gap(-0.01, 4), 20, 7),
    ],
)
def test_the_rebuild_interval_follows_the_gap(gap, best_epoch, interval):
    assert choose_rebuild_interval(gap, best_epoch, max_days=7) == interval


def test_a_late_file_is_new_and_a_rewritten_one_is_retracted(make_plan, deployment):
    deployment.write(2, make_day_rows(2, 100, seed=1), "late.csv")
    plan = make_plan()
    assert (list(plan.new_files), plan.retracted_dates) == ([date(2), date(4)], [])
    deployment.write(3, make_day_rows(3)[10:])
    assert make_plan().retracted_dates == [date(3)]
    assert make_plan(day=3).candidate_names == (COLD,)


def test_nothing_is_trained_twice_or_for_an_earlier_date(make_plan):
    assert "already published" in make_plan(day=3).skip_reason
    assert "the store is at 2027-01-03" in make_plan(day=2).skip_reason
    assert "trained on every file" in make_plan(exclude_dates=["2027-01-04"]).skip_reason


def test_label_delay_ends_the_window_earlier(make_plan):
    assert make_plan(day=6, label_delay_days=2).window.newest_date == date(4)


@pytest.mark.parametrize(
    ("settings", "has_changed"),
    [({"k": 8}, True), ({"smooth": False}, True), ({"seed": 0}, False), ({"threads": 1}, False)],
)
def test_an_explicit_default_is_a_change_if_it_turns_tuning_off(make_plan, settings, has_changed):
    plan = make_plan(settings=SETTINGS | settings)
    assert (PREVIOUS_CONFIG in plan.candidate_names) == has_changed


def test_the_baseline_keeps_an_explicit_default(make_plan):
    plan = make_plan(record={"explicit_settings": ["k", "l2"]})
    assert plan.champion_settings.model_fields_set == {"k", "l2"}
    assert plan.config_change == "the settings have changed"


def test_a_record_without_explicit_settings_is_compared_by_value(make_plan):
    record = {"explicit_settings": None}
    assert make_plan(record=record).config_change is None
    assert make_plan(record=record, settings=SETTINGS | {"k": 8}).config_change is None
    assert make_plan(record=record, settings=SETTINGS | {"k": 4}).config_change


def test_only_a_superset_of_the_fields_counts_as_adding_fields(make_plan):
    added = SCHEMA | {"fields": {"site": "numeric"} | SCHEMA["fields"]}
    assert make_plan(schema=added).only_adds_fields
    assert not make_plan(schema=added, settings={"l2": 5}).only_adds_fields
    assert not make_plan(schema=SCHEMA | {"fields": {"site": "numeric"}}).only_adds_fields


def test_an_explicit_holdout_applies_even_if_it_equals_the_default(make_plan):
    assert make_plan().choose_holdout_fraction(10_000) == 0.2
    explicit = make_plan(schema=SCHEMA | {"holdout": 0.1})
    assert explicit.choose_holdout_fraction(10_000) == 0.1
    assert explicit.records_fingerprint != make_plan().records_fingerprint
    assert make_plan(holdout=0.5).choose_holdout_fraction(4_000_000) == 0.1


def test_a_champion_without_a_checkpoint_is_not_continued(make_plan):
    plan = make_plan()
    champion = dataclasses.replace(plan.champion, has_checkpoint=False)
    assert dataclasses.replace(plan, champion=champion).candidate_names == (COLD,)


def test_the_newest_day_must_be_complete_and_an_older_one_is_skipped(make_plan, deployment):
    with pytest.raises(BadDay, match=r"2027-01-05 is missing.*--waive present"):
        make_plan(day=5)
    with pytest.raises(BadDay, match=r"no _SUCCESS.*--waive finished"):
        make_plan(require_success=True)
    shutil.rmtree(deployment.directory / "logs/2027-01-02")
    assert list(make_plan().window.days) == [date(3), date(4)]
    deployment.write(4).write_text("")
    with pytest.raises(BadDay, match="is empty"):
        make_plan()
