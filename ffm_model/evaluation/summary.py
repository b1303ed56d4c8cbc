"""The summary that opens a training report, for readers who are not machine learning engineers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ffm_model.config.history import EvaluationStep
from ffm_model.evaluation.coverage import COVERAGE_FEATURES, find_baseline
from ffm_model.models.tasks.base import Task

_MAX_NAMED_FIELDS = 3


class LiftTable(NamedTuple):
    """The validation rows in groups, from the highest prediction down. Each array is [groups].

    The groups are deciles by weight, except that rows with equal predictions stay together.
    """

    fractions: np.ndarray
    observed: np.ndarray
    predicted: np.ndarray

    @classmethod
    def from_calibration(cls, points: Sequence[Mapping[str, float]]) -> "LiftTable | None":
        """Returns the table of a reliability diagram's points, or None if there are none."""
        if not points:
            return None
        weights, observed, predicted = (
            np.array([point[name] for point in reversed(points)])
            for name in ("weight", "observed", "predicted")
        )
        return cls(weights / weights.sum(), observed, predicted)

    @property
    def mean_label(self) -> float:
        """The mean label of all the groups."""
        return float(self.fractions @ self.observed)

    @property
    def lifts(self) -> np.ndarray | None:
        """Each group's mean label over the overall one, or None if signs make that meaningless."""
        if self.mean_label <= 0 or self.observed.min() < 0:
            return None
        return self.observed / self.mean_label


def list_findings(task: Task, metrics: Mapping[str, Any], evaluation: EvaluationStep) -> list[str]:
    """Returns sentences on the model's lift, accuracy, calibration, main fields and data issues."""
    findings: list[str] = []
    if lift_table := LiftTable.from_calibration(evaluation.calibration):
        findings += _describe_lift(lift_table, task)
    findings += _describe_accuracy(task, evaluation, metrics["base_loss"])
    findings += _describe_importance(metrics["fields"])
    findings += _describe_data_issues(metrics)
    return findings


def rank_fields(fields: Mapping[str, Mapping[str, float]]) -> list[str]:
    """Returns the names of the fields in a run's metrics, by descending importance."""
    return sorted(fields, key=lambda name: -fields[name]["importance"])


def list_coverage_flags(statistics: Mapping[str, float]) -> list[str]:
    """Returns a phrase for each of a field's missing and unseen rates that exceeds one half."""
    baselines = {kind: find_baseline(statistics, kind) for kind in COVERAGE_FEATURES}
    return [
        f"{kind} in {baseline.rate:.0%} of the {baseline.split_name} rows"
        for kind, baseline in baselines.items()
        if baseline.rate > 0.5
    ]


def format_mean(value: float, task: Task, resolution: float = math.inf) -> str:
    """Formats a mean label, with more than 3 digits if they are needed to show `resolution`."""
    if task.is_binary:
        return f"{100 * value:.3g}%"
    magnitude = min(abs(value) or 1, resolution or math.inf)
    decimal_count = max(0, 2 - math.floor(math.log10(magnitude)))
    return f"{value:,.{decimal_count}f}"


def _describe_lift(table: LiftTable, task: Task) -> Iterator[str]:
    quantity = "positive rate" if task.is_binary else "average label"
    resolution = 10 * float(np.ptp(table.observed))
    top_mean, mean_label, mean_prediction = (
        format_mean(value, task, resolution)
        for value in (table.observed[0], table.mean_label, table.fractions @ table.predicted)
    )
    if len(table.fractions) > 1:
        comparison = f"against {mean_label} overall."
        if table.lifts is not None:
            total = "all positives" if task.is_binary else "the label's total"
            comparison = (
                f"{table.lifts[0]:.3g} times the overall {mean_label}. They account for "
                f"{table.lifts[0] * table.fractions[0]:.0%} of {total}."
            )
        yield (
            f"In the {table.fractions[0]:.0%} of rows with the highest predictions, the {quantity} "
            f"is {top_mean}, {comparison}"
        )
    yield f"The average prediction is {mean_prediction}, and the actual {quantity} is {mean_label}."


def _describe_accuracy(task: Task, evaluation: EvaluationStep, base_loss: float) -> Iterator[str]:
    if evaluation.valid_auc is not None:
        yield (
            "Given one positive and one negative row, the model ranks the positive higher "
            f"{evaluation.valid_auc:.1%} of the time (AUC). Guessing would give 50%."
        )
    loss = evaluation.valid_loss or 0.0
    error = f"Its prediction error ({task.loss_name.replace('_', ' ')})"
    if loss < base_loss:
        yield f"{error} is {1 - loss / base_loss:.1%} lower than that of {task.baseline_action}."
    else:
        yield f"\N{WARNING SIGN} {error} is no lower than that of {task.baseline_action}."


def _describe_importance(fields: Mapping[str, Mapping[str, float]]) -> Iterator[str]:
    names = [name for name in rank_fields(fields) if fields[name]["importance"] > 0]
    if len(names) > 1:
        *first_names, last_name = map(repr, names[:_MAX_NAMED_FIELDS])
        yield f"Its predictions depend most on {', '.join(first_names)} and {last_name}."


def _describe_data_issues(metrics: Mapping[str, Any]) -> Iterator[str]:
    rows = metrics["rows"]
    if rows["rejected"]:
        yield (
            f"\N{WARNING SIGN} {rows['rejected']:,} of the {rows['read']:,} input rows could not "
            "be used. The reasons are under Fields."
        )
    fields = metrics["fields"]
    flagged_names = [name for name in rank_fields(fields) if list_coverage_flags(fields[name])]
    if flagged_names:
        name, *other_names = flagged_names
        others = f" {len(other_names):,} more are flagged under Fields." if other_names else ""
        flag = list_coverage_flags(fields[name])[0]
        yield f"\N{WARNING SIGN} The field {name!r} is {flag}.{others}"
