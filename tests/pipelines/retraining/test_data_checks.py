"""The data checks and their statistics, on arrays."""

import numpy as np
import pyarrow as pa
import pytest

from ffm_model.config.features import Features, FieldFeatures
from ffm_model.config.retraining import GateConfig
from ffm_model.config.schema import Schema
from ffm_model.config.version import FieldStatistics, Partition
from ffm_model.models.tasks.regression import TARGET_STD, Regression
from pipelines.retraining import data_checks
from pipelines.retraining.field_statistics import FieldDistributions, FieldMeasurement
from pipelines.retraining.importance import PermutationImportance, compute_importance
from pipelines.retraining.label_statistics import (
    compare_predicted_mean,
    compare_sample_means,
    estimate_label_magnitude,
)
from pipelines.retraining.scores import AucEstimate, ScoredSample
from tests.pipelines.retraining.samples import draw_labels, make_sample, score_binary
from tests.retraining_deployment import date

GATE = GateConfig()


def test_size_is_compared_with_the_median_and_with_the_same_weekday():
    partitions = {date(day): Partition(files={}, rows=1000) for day in range(1, 9)}
    partitions[date(8)] = Partition(files={}, rows=300)
    assert (
        "300 usable rows, which is 30%" in data_checks.check_size(date(8), partitions, GATE).reason
    )
    assert not data_checks.check_size(date(8), partitions | {date(1): partitions[date(8)]}, GATE)


def test_the_size_of_aggregated_rows_is_their_impressions():
    partitions = {
        date(day): Partition(files={}, rows=50, impressions=impressions)
        for day, impressions in enumerate([9000, 9000, 4000], 1)
    }
    assert "4,000 impressions" in data_checks.check_size(date(3), partitions, GATE).reason


def draw_revenue(rng, row_count):
    return (rng.random(row_count) < 0.03) * rng.lognormal(2, 1, row_count)


def check_regression_day(labels, training_labels):
    """Returns the failure of a day, for a champion that predicts the training mean."""
    task = Regression(training_labels.mean(), training_labels.std() / TARGET_STD)
    scored = ScoredSample(task, make_sample(labels), np.zeros(len(labels)))
    failure = data_checks.check_label_mean(compare_predicted_mean(scored), [], GATE)
    if not failure and (magnitude := estimate_label_magnitude(scored.sample)):
        history = [estimate_label_magnitude(make_sample(training_labels)).value] * 3
        failure = data_checks.check_label_magnitude(magnitude, history, GATE)
    return failure


@pytest.mark.parametrize("row_count", [5_000, 50_000])
@pytest.mark.parametrize("factor", [0, 0.3, 2, -1, 100])
def test_rescaled_zero_inflated_labels_fail(factor, row_count):
    rng = np.random.default_rng(0)
    training_labels = draw_revenue(rng, 50_000)
    assert (
        check_regression_day(draw_revenue(rng, row_count) * factor, training_labels).check == "rate"
    )


@pytest.mark.parametrize("row_count", [100, 1_000, 10_000])
def test_sampling_error_in_zero_inflated_labels_passes(row_count):
    rng = np.random.default_rng(1)
    training_labels = draw_revenue(rng, 50_000)
    days = [draw_revenue(rng, row_count) for _ in range(50)]
    assert sum(bool(check_regression_day(day, training_labels)) for day in days) == 0


@pytest.mark.parametrize(
    ("mean", "change", "fails"),
    [
        (0, lambda labels: labels + 0.1, False),
        (0, lambda labels: labels + 1, True),
        (0, lambda labels: labels * 2, True),
        (1e6, lambda labels: labels + 0.1, False),
        (1e6, lambda labels: labels + 1, True),
        (-50, lambda labels: labels * 0.3, True),
    ],
)
def test_centered_and_offset_labels_are_compared_with_their_spread(mean, change, fails):
    training_labels, labels = np.random.default_rng(0).normal(mean, 1, (2, 10_000))
    assert bool(check_regression_day(change(labels), training_labels)) == fails


def test_a_shift_in_the_positive_rate_fails_until_it_is_in_the_history():
    rng = np.random.default_rng(0)
    logits = np.full(20_000, -2.0)
    comparison = compare_predicted_mean(score_binary(logits, draw_labels(logits + 1, rng)))
    assert data_checks.check_label_mean(comparison, [0, 0, 0], GATE).check == "rate"
    assert not data_checks.check_label_mean(comparison, [0, 0, 0.15], GATE)


@pytest.mark.parametrize(("row_count", "fails"), [(300, False), (30_000, True)])
def test_a_day_without_positives_fails_if_many_were_expected(row_count, fails):
    reference = make_sample(np.arange(30_000) % 300 == 0)
    comparison = compare_sample_means(make_sample(np.zeros(row_count)), reference, is_binary=True)
    assert bool(data_checks.check_label_mean(comparison, [], GATE)) == fails


@pytest.mark.parametrize(
    ("auc", "history", "fails"),
    [
        (0.77, [0.8] * 10, False),
        (0.68, [0.8] * 10, True),
        (0.68, [0.8], False),
        (0.68, [0.8] * 9 + [0.68], False),
        (0.6, [], False),
        (0.5, [], True),
        (0.4, [0.5, 0.7, 0.9], True),
    ],
)
def test_the_auc_is_compared_with_its_history(auc, history, fails):
    failure = data_checks.check_auc(AucEstimate(auc, 0.005), history, 0.95, GATE)
    assert bool(failure) == fails


@pytest.mark.parametrize("inverted_count", [0, 600])
def test_labels_that_are_inverted_in_a_part_of_the_day_fail(inverted_count):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=6000)
    labels = draw_labels(logits, rng)
    labels[:inverted_count] = 1 - labels[:inverted_count]
    scored = score_binary(logits, labels)
    failure = data_checks.check_segment_aucs(scored.estimate_auc(), scored.estimate_segment_aucs())
    assert bool(failure) == bool(inverted_count)


@pytest.mark.parametrize("permuted_fraction", [0, 0.5, 1])
def test_the_importance_ratio_is_the_fraction_of_rows_whose_ids_are_intact(permuted_fraction):
    rng = np.random.default_rng(0)
    effects, other_effects, wrong_effects = rng.normal(0, 0.7, (3, 50_000))
    labels = draw_labels(effects + other_effects, rng)
    effects = np.where(rng.random(len(effects)) < permuted_fraction, wrong_effects, effects)
    importance = compute_importance(
        score_binary(effects + other_effects, labels),
        score_binary(rng.permutation(effects) + other_effects, labels),
    )
    assert importance.ratio == pytest.approx(1 - permuted_fraction, abs=0.08)
    failure = data_checks.check_importance("item", importance, [0.95] * 6, GATE)
    assert (failure and failure.check) == ("field:item" if permuted_fraction else None)


@pytest.mark.parametrize(
    ("importance", "history", "fails"),
    [
        (PermutationImportance(0.1, 0.0, 0.05), [], True),
        (PermutationImportance(0.1, 0.15, 0.08), [1.3, 0.6, 0.9], True),
        (PermutationImportance(0.1, 0.5, 0.01), [], False),
        (PermutationImportance(0.024, -0.4, 0.27), [], False),  # An overfitted noise field.
        (PermutationImportance(0.1, 0.0, 0.4), [1.0] * 5, False),
        (PermutationImportance(0.005, 0.0, 0.01), [1.0] * 5, False),
        (PermutationImportance(0.1, 0.0, 0.01), [0.05] * 5, False),
    ],
)
def test_lost_importance_must_be_significant_large_and_unusual(importance, history, fails):
    assert bool(data_checks.check_importance("item", importance, history, GATE)) == fails


@pytest.mark.parametrize(
    ("statistic", "history", "value", "fails"),
    [
        ("missing", [0.0] * 10, 0.1, False),
        ("missing", [0.0] * 10, 0.3, True),
        ("missing", [0.6] * 10, 0.0, True),
        ("missing", [0.95] * 10, 1.0, True),
        ("missing", [0.0] * 9 + [1.0], 1.0, False),
        ("unseen", [0.1] * 10, 0.4, True),
        ("unseen", [0.1], 0.4, False),
        ("unseen", [0.4] * 10, 0.0, False),
        ("unseen", [0.6] * 10, 1.0, False),
        ("unseen", [0.1, 0.5, 0.2] * 3, 0.7, False),
        ("unseen", [0.1, 0.5, 0.2] * 3, 1.0, True),
        ("drift", [0.05] * 10, 0.4, True),
        ("drift", [], 1.0, False),
    ],
)
def test_a_field_is_compared_with_its_own_history(statistic, history, value, fails):
    measurement = FieldMeasurement(FieldStatistics(**{statistic: value}), 20_000, 20_000)
    days = [FieldStatistics(**{statistic: earlier}) for earlier in history]
    failures = [
        data_checks.check_missing_rate("f", measurement, days, False, GATE),
        data_checks.check_distribution("f", measurement, days, GATE),
    ]
    assert [failure.check for failure in failures if failure] == (["field:f"] if fails else [])


def test_drift_counts_rare_tokens_that_have_become_frequent():
    schema = Schema.load({"label": "y", "fields": {"c": "categorical"}})
    features = Features(schema, {"c": FieldFeatures(pa.array(map(str, range(1000))))})
    flat, peaked = np.zeros((2, 1002), int)
    flat[2:] = 10
    flat[2:22] = 11
    peaked[-5:] = 2000
    snapshot = FieldDistributions(features, {"c": flat}, {}).take_snapshot()
    measurements = FieldDistributions(features, {"c": peaked}, {}).measure_fields(snapshot)
    assert measurements["c"].statistics.drift == pytest.approx(0.995, abs=0.001)
