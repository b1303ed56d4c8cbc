"""`ffm compare`: whether one model is better than another on the same rows."""

from collections.abc import Callable, Sequence
from typing import Any

from ffm_model.config.errors import FfmError
from ffm_model.config.estimator import ModelLike
from ffm_model.evaluation.comparison import LOWER_IS_BETTER, MetricDifference, compare_buckets
from ffm_model.evaluation.ranking import RankingMetrics
from ffm_model.models.tasks.base import Task
from pipelines.readers.spill import InputData
from pipelines.scoring.catalog_evaluation import CatalogOptions, measure_catalog
from pipelines.scoring.catalog_metrics import CatalogMeasurements
from pipelines.scoring.measuring import BucketStatistics, measure_models
from pipelines.scoring.score_column import ScoreColumn

_VERDICT_SENTENCES = {
    "better": "The new model is better",
    "worse": "The new model is worse",
    "unclear": "These rows do not show which model is better",
}


def compare(
    old: ModelLike,
    new: ModelLike,
    input: InputData,
    by: str | Sequence[str] | None = None,
    group: str | None = None,
    k: int | None = None,
    *,
    catalog: InputData | None = None,
    exclude: InputData | None = None,
    key: str | Sequence[str] = (),
    beam_args: Sequence[str] = (),
) -> dict[str, Any]:
    """Scores two models on the rows that both can score.

    Args:
        old, new: Each a SavedModel, a run, a store or a fitted estimator. One may be `column:NAME`,
            an input column of scores. Files and labels are read by the last model's schema.
        input: One or more paths, patterns or directories; or a frame.
        by: Columns or fields. The result's `slices` then compares the rows of each value.
        group: A column or field whose rows are related, such as a user's. The intervals allow
            for that, and `gauc`, `ndcg` and `recall` are compared too.
        k: The number of top ranks in each group that `ndcg` and `recall` count (default: 10).
        catalog: The items to rank for each `group`. The input then holds positives, and the
            verdict is on `ndcg`. The result gains `coverage` and a most-popular `baseline`.
        exclude, key: With `catalog`, as for `recommend`.
        beam_args: Beam's command-line options.

    Returns:
        The `verdict` on the loss, `better`, `worse` or `unclear`; the names of all the
        `worse_metrics`; a `summary` of both in words; and under `metrics`, each one's `old`, `new`,
        `difference`, paired 95% `interval` and `verdict`. The intervals cover the sampling of the
        rows, and not the variance between training runs.

    Example:
        >>> compare("models/clicks", "run", "new.csv", group="user")["verdict"]
    """
    options = CatalogOptions(catalog, exclude, key, group, k)
    if options.check_usage(by):
        if ScoreColumn.find([old, new]):
            raise FfmError("A column has no scores for the rest of the catalog. Remove --catalog.")
        return _compare_on_catalog(
            *(measure_catalog(model, input, options, beam_args) for model in (old, new))
        )
    measured = measure_models(
        [old, new],
        input,
        by=by,
        group=group,
        k=k,
        beam_args=beam_args,
        summarize_slice=_compare_slice,
        summarize_groups=_compare_groups,
    )
    metrics = measured.drop_inapplicable_metrics(measured.overall["metrics"] | measured.grouped)
    loss_name = measured.inputs.task.loss_name
    result = _make_verdict(measured.overall["rows"], metrics, loss_name)
    result["summary"] = _format_summary(result, loss_name)
    result |= measured.describe_input()
    if by:
        result["slices"] = measured.slices
    return result


def _compare_on_catalog(old: CatalogMeasurements, new: CatalogMeasurements) -> dict[str, Any]:
    summary = new.summarize()
    metrics = _compare_groups(old.pair_buckets(new))
    if not metrics:
        raise FfmError("No group has a row that both models can score.")
    result = _make_verdict(summary["rows"], metrics, "ndcg")
    return result | {
        "summary": _format_summary(result, "ndcg"),
        "coverage": {"old": old.summarize()["coverage"], "new": summary["coverage"]},
        **{name: summary[name] for name in ("groups", "baseline", "rejected")},
    }


def _compare_slice(task: Task, buckets: BucketStatistics) -> dict[str, Any]:
    weighted_buckets = [bucket for bucket in buckets if bucket[0].weight]
    metrics = _compare_metrics(weighted_buckets, task.merge)
    return _make_verdict(sum(old.rows for old, _ in buckets), metrics, task.loss_name)


def _compare_groups(buckets: BucketStatistics) -> dict[str, Any]:
    return _compare_metrics(buckets, RankingMetrics.merge)


def _make_verdict(row_count: int, metrics: dict[str, Any], loss_name: str) -> dict[str, Any]:
    return {
        "rows": row_count,
        "verdict": metrics[loss_name]["verdict"] if metrics else "unclear",
        "worse_metrics": [name for name in metrics if metrics[name]["verdict"] == "worse"],
        "metrics": metrics,
    }


def _format_summary(result: dict[str, Any], loss_name: str) -> str:
    """States the verdict on the loss, and names every other metric that is worse."""
    loss = result["metrics"][loss_name]
    summary = f"{_VERDICT_SENTENCES[result['verdict']]} on {loss_name}, {_format_change(loss)}."
    other_changes = [
        f"{name}, {_format_change(result['metrics'][name])}"
        for name in result["worse_metrics"]
        if name != loss_name
    ]
    if not other_changes:
        return summary
    subject = "It is also" if result["verdict"] == "worse" else "But the new model is"
    return f"{summary} {subject} worse on {'; '.join(other_changes)}."


def _format_change(metric: dict[str, Any]) -> str:
    change = f"which changes by {metric['difference']:+.3g}"
    if metric["interval"] is None:
        return change
    low, high = metric["interval"]
    return f"{change} (95% interval {low:+.3g} to {high:+.3g})"


def _compare_metrics(buckets: BucketStatistics, merge: Callable[..., Any]) -> dict[str, Any]:
    differences = compare_buckets([(old, new) for old, new in buckets], merge)
    return {
        name: {
            "old": difference.old,
            "new": difference.new,
            "difference": difference.new - difference.old,
            "interval": difference.compute_interval(),
            "verdict": _classify_difference(name, difference),
        }
        for name, difference in differences.items()
    }


def _classify_difference(metric_name: str, difference: MetricDifference) -> str:
    interval = difference.compute_interval()
    if interval is None or interval[0] <= 0 <= interval[1]:
        return "unclear"
    if metric_name == "calibration":
        is_better = abs(difference.new - 1) < abs(difference.old - 1)
    elif metric_name in LOWER_IS_BETTER:
        is_better = difference.new < difference.old
    else:
        is_better = difference.new > difference.old
    return "better" if is_better else "worse"
