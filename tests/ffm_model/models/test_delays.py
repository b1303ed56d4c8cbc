import numpy as np
import pytest

from ffm_model.config.delays import SECONDS_PER_DAY, DelayDistribution, Observation
from ffm_model.decoding.block import EVENT_TIMES, MATURITIES, TIMES, Block
from ffm_model.models.delays.conversions import Conversions, estimate_observation
from ffm_model.models.delays.correction import LabelCorrection
from ffm_model.models.delays.distribution import estimate_distribution
from ffm_model.models.metrics import undo_negative_sampling
from tests.delayed_log import (
    ATTRIBUTION_DAYS,
    DELAY_SAMPLERS,
    START_TIME,
    DelayedLog,
    to_epoch_seconds,
)

UNIFORM_DELAYS = DelayDistribution(
    delay_days=(0, 4), fractions=(0, 1), conversion_count=1, extrapolated_fraction=0
)


def make_block(times, event_times, labels):
    block = Block.from_columns([], [], np.array(labels, float), np.ones(len(labels)))
    block.extras = {TIMES: np.array(times, float), EVENT_TIMES: np.array(event_times, float)}
    return block


def sample_conversions(snapshot):
    block = make_block(snapshot["clicked at"], snapshot["bought at"], snapshot["bought"])
    return Conversions.from_block(block, np.random.default_rng(0).random(len(block)))


def estimate(snapshot, fallback=None):
    conversions = sample_conversions(snapshot)
    samples = [(conversions, estimate_observation(conversions))]
    return estimate_distribution(samples, ATTRIBUTION_DAYS, fallback)


def assert_matches_delays(distribution, delay_days, tolerance):
    ages = np.array([0.1, 0.5, 1, 2, 3, 4, 5])
    expected = (delay_days <= ages[:, None]).mean(axis=1)
    np.testing.assert_allclose(distribution.get_arrived_fractions(ages), expected, atol=tolerance)


@pytest.mark.parametrize("delays", DELAY_SAMPLERS)
@pytest.mark.parametrize(("day_count", "max_extrapolated"), [(8, 0), (5, 0.02), (3, 0.2)])
def test_distribution_is_estimated_from_truncated_delays(delays, day_count, max_extrapolated):
    log = DelayedLog(day_count, 100_000, delays)
    distribution = estimate(log.get_snapshot(day_count))
    assert_matches_delays(distribution, log.delay_days, 0.02)
    assert distribution.extrapolated_fraction <= max_extrapolated


def test_distribution_does_not_assume_constant_traffic():
    log = DelayedLog(7, 60_000)
    is_kept = np.random.default_rng(1).random(len(log.click_days)) < (1 + log.click_days) / 8
    assert_matches_delays(estimate(log.get_snapshot(7)[is_kept]), log.delay_days, 0.02)


def test_times_without_a_clock_give_whole_day_delays():
    log = DelayedLog(9, 30_000)
    log.click_days = np.floor(log.click_days)
    log.delay_days = np.floor(log.delay_days)
    assert_matches_delays(estimate(log.get_snapshot(9)), log.delay_days, 0.01)


def test_delays_that_end_before_the_attribution_window_are_not_extended():
    log = DelayedLog(8, 20_000)
    log.delay_days %= 2
    assert_matches_delays(estimate(log.get_snapshot(8)), log.delay_days, 0.01)


def test_partitions_that_stopped_being_rewritten_do_not_shorten_the_delays():
    log = DelayedLog(8, 40_000)
    snapshot = log.get_snapshot(8)
    is_stale = (log.click_days >= 3) & (log.click_days < 5)
    snapshot[is_stale] = log.get_snapshot(5)[is_stale]
    observation = estimate_observation(sample_conversions(snapshot))
    observed_days = observation.get_times(to_epoch_seconds(np.array([3.5, 4.5, 5.5]))) - START_TIME
    np.testing.assert_allclose(observed_days / SECONDS_PER_DAY, [5, 5, 8], atol=0.02)
    assert_matches_delays(estimate(snapshot), log.delay_days, 0.02)


def test_outlying_event_times_do_not_move_the_observation_time():
    snapshot = DelayedLog(6, 2000).get_snapshot(6)
    snapshot.loc[snapshot.index[-2:], ["bought", "bought at"]] = [1, to_epoch_seconds(10)]
    observation = estimate_observation(sample_conversions(snapshot))
    assert observation.time == pytest.approx(to_epoch_seconds(6), abs=3600)


def test_fallback_supplies_the_delays_that_the_rows_cannot_measure():
    log = DelayedLog(1, 100_000)
    mature = estimate(log.get_snapshot())
    assert_matches_delays(estimate(log.get_snapshot(1), mature), log.delay_days, 0.02)
    assert estimate(log.get_snapshot(1)[:100], mature) == mature


def test_merged_sample_is_bounded_and_independent_of_order(monkeypatch):
    monkeypatch.setattr("ffm_model.models.delays.conversions._MAX_SAMPLE_SIZE", 30)
    samples = [Conversions(*np.random.default_rng(seed).random((4, 20))) for seed in range(3)]
    merged = Conversions.merge(samples)
    regrouped = Conversions.merge([samples[2], Conversions.merge(samples[1::-1])])
    assert len(merged) == 30
    np.testing.assert_array_equal(merged.event_times, regrouped.event_times)


def make_example_block():
    """Returns a negative, three conversions, one with no event time, and a row in the future."""
    days = np.array([[0, 9, 8, 9, 8, 11], [np.nan, 9.5, 8.5, 10.5, np.nan, np.nan]])
    return make_block(*days * SECONDS_PER_DAY, labels=[0, 1, 1, 1, 1, 0])


def observe_at(day):
    return Observation(time=day * SECONDS_PER_DAY)


def test_correction_weights_rows_by_maturity():
    corrected = LabelCorrection(UNIFORM_DELAYS, observe_at(10)).apply(make_example_block())
    assert corrected.weights.tolist() == [1, 0.25, 0.5, 0.25, 0.5, 0]
    assert corrected.labels.tolist() == [0, 4, 2, 0, 2, 0]
    np.testing.assert_array_equal(corrected.extras[MATURITIES], corrected.weights)


def test_increment_has_what_arrived_since_the_previous_observation():
    correction = LabelCorrection(UNIFORM_DELAYS, observe_at(10), previous_observation=observe_at(9))
    increment = correction.apply(make_example_block())
    assert increment.weights.tolist() == [0, 0.25, 0.25, 0.25, 0.25, 0]
    assert (increment.weights * increment.labels).tolist() == [0, 1, 0, 0, 0.5, 0]


def test_restoring_sampled_negatives_gives_the_unsampled_correction():
    block = make_example_block()
    expected = LabelCorrection(UNIFORM_DELAYS, observe_at(10)).apply(block)
    sampled = LabelCorrection(UNIFORM_DELAYS, observe_at(10), negative_rate=0.1).apply(block)
    labels, weights = undo_negative_sampling(sampled.labels, sampled.weights, 0.1)
    np.testing.assert_allclose(labels, expected.labels)
    # Only the negatives stand for rows that were sampled out.
    np.testing.assert_allclose(weights, expected.weights * np.where(block.labels, 1, 10))
