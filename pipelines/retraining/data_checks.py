"""The checks on a day's data, as functions of its statistics and of earlier days' statistics.

Corrupt data harms every candidate alike, so the gate, which compares models, cannot detect it.
Each function returns its failure, or None. A `history` is in date order.
"""

import dataclasses
import datetime
import math
import statistics
from collections.abc import Mapping, Sequence

from ffm_model.config.retraining import GateConfig
from ffm_model.config.version import FieldStatistics, Partition
from pipelines.retraining.field_statistics import FieldMeasurement
from pipelines.retraining.importance import PermutationImportance
from pipelines.retraining.label_statistics import LabelMagnitude, MeanComparison
from pipelines.retraining.scores import Z_SCORE, AucEstimate
from pipelines.retraining.waivers import FIELD_CHECK_PREFIX, CheckFailure

# The fractions of its AUC lift and of a field's importance that the champion must retain, however
# short the history is. Its own holdout overestimates both on a later day.
_MIN_RETAINED_LIFT = 0.1
_MIN_RETAINED_IMPORTANCE = 0.3
# A field fails only if the importance that it lost is this fraction of the loss.
_MIN_LOST_IMPORTANCE = 0.01
# With no history, a field that the champion overfitted looks the same as one that has collapsed.
_MIN_LOST_IMPORTANCE_WITHOUT_HISTORY = 0.04
# Each segment and each field is another chance of a false alarm.
_MULTIPLE_TEST_Z_SCORE = 4
_MIN_EXPECTED_VALUES = 30


def check_size(
    date: datetime.date, partitions: Mapping[datetime.date, Partition], gate: GateConfig
) -> CheckFailure | None:
    """Compares a day's size with the median of the other days, and with the same weekday."""
    sizes = {other: part.size for other, part in partitions.items() if other != date and part.size}
    if not sizes:
        return None
    weekday_sizes = [size for other, size in sizes.items() if abs((other - date).days) == 7]
    expected_size = min([statistics.median(sizes.values()), *weekday_sizes])
    partition = partitions[date]
    if partition.size >= gate.min_day_share * expected_size:
        return None
    unit = "usable rows" if partition.impressions is None else "impressions"
    return CheckFailure(
        "size",
        f"it has {partition.size:,.0f} {unit}, which is {partition.size / expected_size:.0%} of "
        f"the {expected_size:,.0f} of other days (gate.min_day_share is {gate.min_day_share:g})",
    )


def check_label_mean(
    comparison: MeanComparison, bias_history: Sequence[float], gate: GateConfig
) -> CheckFailure | None:
    """Compares the mean label with its prediction.

    Args:
        comparison: The day's observed and predicted means.
        bias_history: `observed - predicted` on earlier days. The prediction may be corrected by
            their median or by the last, so that a lasting shift needs only one waiver.
        gate: The thresholds.
    """
    for bias in (0.0, *_get_median_and_last(bias_history)):
        corrected = dataclasses.replace(comparison, predicted=comparison.predicted + bias)
        if corrected.compute_relative_error() <= gate.max_rate_shift:
            return None
    return CheckFailure(
        "rate",
        f"its {comparison.name} is {comparison.observed:.5g} ± {comparison.standard_error:.2g}, "
        f"where {comparison.predicted:.5g} is expected "
        f"(gate.max_rate_shift is {gate.max_rate_shift:g})",
    )


def check_label_magnitude(
    magnitude: LabelMagnitude, history: Sequence[float], gate: GateConfig
) -> CheckFailure | None:
    """Compares the magnitude of a regression's labels with that of earlier days."""
    if not history:
        return None
    log_history = [math.log(value) for value in history]
    # The earlier days have about the same sampling error.
    standard_error = magnitude.log_standard_error * math.sqrt(1 + 1 / len(history))
    allowance = Z_SCORE * max(standard_error, estimate_robust_std(log_history))
    log_value = math.log(magnitude.value)
    shift = min(abs(log_value - expected) for expected in _get_median_and_last(log_history))
    if shift <= math.log1p(gate.max_rate_shift) + allowance:
        return None
    return CheckFailure(
        "rate",
        f"the geometric mean of its non-zero absolute labels is {magnitude.value:.5g}, against "
        f"{statistics.median(history):.5g} on earlier days "
        f"(gate.max_rate_shift is {gate.max_rate_shift:g})",
    )


def check_auc(
    estimate: AucEstimate, history: Sequence[float], holdout_auc: float | None, gate: GateConfig
) -> CheckFailure | None:
    """Compares the champion's AUC lift, `AUC - 0.5`, with that of champions on earlier days.

    `holdout_auc` is the champion's AUC at its own gate, which is used if there is no history.
    """
    allowance = Z_SCORE * estimate.standard_error
    if history:
        lifts = [auc - 0.5 for auc in history]
        expected_lift = min(_get_median_and_last(lifts))
        retained = max(_MIN_RETAINED_LIFT, 1 - _widen_limit(gate.max_skill_loss, len(lifts)))
        min_lift = expected_lift * retained - max(allowance, Z_SCORE * estimate_robust_std(lifts))
        # However much the days vary, a significantly negative lift fails.
        min_lift = max(min_lift, min(0, *lifts) - allowance)
        source = "on earlier days"
    else:
        expected_lift = (holdout_auc or 0.5) - 0.5
        min_lift = min(
            expected_lift * _MIN_RETAINED_LIFT + allowance,
            expected_lift / 2 - allowance,
            max(0, expected_lift) - allowance,
        )
        source = "on its holdout"
    if estimate.auc - 0.5 >= min_lift:
        return None
    return CheckFailure(
        "skill",
        f"the champion's AUC is {estimate.auc:.3f}, against {expected_lift + 0.5:.3f} {source}",
    )


def check_segment_aucs(
    day: AucEstimate, segments: Mapping[int, AucEstimate]
) -> CheckFailure | None:
    """Detects labels that are inverted in a part of a day, too small to move the day's AUC."""
    lift = day.auc - 0.5
    if lift <= Z_SCORE * day.standard_error:
        return None
    for index, segment in segments.items():
        if 0.5 - segment.auc > max(lift / 2, _MULTIPLE_TEST_Z_SCORE * segment.standard_error):
            return CheckFailure(
                "skill",
                f"the champion's AUC is {segment.auc:.3f} in time segment {index + 1}, against "
                f"{day.auc:.3f} on the whole day, so labels there may be inverted",
            )
    return None


def check_importance(
    name: str, importance: PermutationImportance, history: Sequence[float], gate: GateConfig
) -> CheckFailure | None:
    """Compares a field's importance ratio with the ratios of earlier days."""
    # A ratio above 1 only means that the champion was underfitted.
    ratios = [min(ratio, 1.0) for ratio in history]
    expected_ratio = min(_get_median_and_last(ratios), default=1.0)
    decrease = expected_ratio - importance.ratio
    min_lost_importance = _MIN_LOST_IMPORTANCE if ratios else _MIN_LOST_IMPORTANCE_WITHOUT_HISTORY
    if min(decrease, 1) * importance.expected < min_lost_importance:
        return None
    has_collapsed = (
        importance.ratio < _MIN_RETAINED_IMPORTANCE * expected_ratio
        and decrease > _MULTIPLE_TEST_Z_SCORE * importance.standard_error
    )
    has_fallen = False
    if ratios:
        allowance = Z_SCORE * max(importance.standard_error, estimate_robust_std(ratios))
        max_decrease = _widen_limit(gate.max_skill_loss, len(ratios)) * abs(expected_ratio)
        has_fallen = decrease > max_decrease + allowance
    if not (has_collapsed or has_fallen):
        return None
    return CheckFailure(
        FIELD_CHECK_PREFIX + name,
        f"{name!r} has {max(0, importance.ratio):.0%} of the permutation importance that the "
        f"champion predicts, where {expected_ratio:.0%} is expected, so its values may have "
        "changed meaning",
    )


def check_missing_rate(
    name: str,
    measurement: FieldMeasurement,
    history: Sequence[FieldStatistics],
    is_optional: bool,
    gate: GateConfig,
) -> CheckFailure | None:
    """Compares a field's missing rate with its range on earlier days."""
    rate = measurement.statistics.missing
    rates = [day.missing for day in history if day.missing is not None]
    if rate is None or not rates:
        return None
    low = min(rates)
    high = max(rates)
    margin = _widen_limit(gate.max_field_shift, len(rates))
    has_risen = rate > _compute_upper_limit(rates, margin)
    # An optional column is expected to fill in over time.
    has_fallen = not is_optional and rate < low - max(margin, high - low)
    has_emptied = rate == 1 and (1 - high) * measurement.row_count > _MIN_EXPECTED_VALUES
    if not (has_risen or has_fallen or has_emptied):
        return None
    return CheckFailure(
        FIELD_CHECK_PREFIX + name,
        f"{rate:.0%} of {name!r} is missing, against {low:.0%} to {high:.0%} on earlier days",
    )


def check_distribution(
    name: str, measurement: FieldMeasurement, history: Sequence[FieldStatistics], gate: GateConfig
) -> CheckFailure | None:
    """Compares a field's out-of-vocabulary rate and its drift with their range on earlier days."""
    unseen_rates = [day.unseen for day in history if day.unseen is not None]
    drifts = [day.drift for day in history if day.drift is not None]
    if unseen_rates and statistics.median(unseen_rates) > 0.5:  # Most tokens last only a day.
        return None

    def exceeds_range(value: float | None, earlier_values: list[float]) -> bool:
        if value is None or not earlier_values:
            return False
        margin = _widen_limit(gate.max_field_shift, len(earlier_values))
        sampling_error = 2 / math.sqrt(measurement.value_count)
        return value > _compute_upper_limit(earlier_values, margin + sampling_error)

    today = measurement.statistics
    if exceeds_range(today.unseen, unseen_rates):
        return CheckFailure(
            FIELD_CHECK_PREFIX + name,
            f"{today.unseen:.0%} of {name!r} is unseen, against at most {max(unseen_rates):.0%} "
            "on earlier days",
        )
    if exceeds_range(today.drift, drifts):
        return CheckFailure(
            FIELD_CHECK_PREFIX + name,
            f"the drift of {name!r} is {today.drift:.2f}, against at most {max(drifts):.2f} on "
            f"earlier days: {measurement.largest_change}",
        )
    return None


def estimate_robust_std(values: Sequence[float]) -> float:
    """Returns the scaled median absolute deviation, or 0 for fewer than three values."""
    if len(values) < 3:
        return 0.0
    median = statistics.median(values)
    return 1.48 * statistics.median(abs(value - median) for value in values)


def _get_median_and_last(history: Sequence[float]) -> tuple[float, ...]:
    return (statistics.median(history), history[-1]) if history else ()


def _widen_limit(limit: float, day_count: int) -> float:
    """A short history says little about how days vary, so a limit starts three times as wide."""
    return limit * (1 + 2 / day_count)


def _compute_upper_limit(fractions: Sequence[float], min_margin: float) -> float:
    """Returns the maximum plus a margin that grows with the range, but stays short of 1."""
    high = max(fractions)
    return high + max(min_margin, min(high - min(fractions), 0.75 * (1 - high)))
