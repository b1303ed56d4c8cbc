"""`ffm evaluate`: a model's metrics on labeled rows."""

from collections.abc import Sequence
from typing import Any

from ffm_model.config.estimator import ModelLike
from ffm_model.evaluation.coverage import get_unknown_key_counts, report_coverage
from ffm_model.evaluation.ranking import RankingMetrics
from ffm_model.models.tasks.base import Task
from pipelines.readers.spill import InputData
from pipelines.scoring.catalog_evaluation import CatalogOptions, measure_catalog
from pipelines.scoring.measuring import BucketStatistics, Summary, measure_models

_CALIBRATION_BINS = "calibration_bins"


def evaluate(
    model: ModelLike,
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
    """Returns a model's metrics on labeled rows.

    A delayed label is corrected for the conversions that had not arrived at `observation_time`.

    Args:
        model: A SavedModel, a run, a store or a fitted estimator.
        input: One or more paths, patterns or directories; or a frame.
        by: Columns or fields. The result's `slices` then holds the metrics for each value.
        group: A column or field. The result gains `gauc`, `ndcg` and `recall` over its groups.
        k: The number of top ranks in each group that `ndcg` and `recall` count (default: 10).
        catalog: The items to rank for each `group`. The input then holds positives, and the
            metrics are `ndcg`, `recall` and `coverage` at `k`, beside a most-popular `baseline`.
        exclude, key: With `catalog`, as for `recommend`.
        beam_args: Beam's command-line options.

    Raises:
        FfmError: With `group`, some rows are positive and no group's rows differ in label.

    Example:
        >>> evaluate("run", "new.csv", by="site", group="user")["gauc"]
    """
    options = CatalogOptions(catalog, exclude, key, group, k)
    if options.check_usage(by):
        return measure_catalog(model, input, options, beam_args).summarize()
    measured = measure_models(
        [model],
        input,
        by=by,
        group=group,
        k=k,
        beam_args=beam_args,
        summarize_slice=_summarize_slice,
        summarize_groups=_summarize_groups,
    )
    metrics = measured.drop_inapplicable_metrics(measured.overall | measured.grouped)
    metrics |= measured.describe_input()
    if by:
        metrics["slices"] = {
            name: {key: value for key, value in summary.items() if key != _CALIBRATION_BINS}
            for name, summary in measured.slices.items()
        }
    statistics = measured.statistics
    if unknown_counts := get_unknown_key_counts(measured.inputs.info, statistics.coverage_counts):
        metrics["unknown_keys"] = unknown_counts
    metrics["gaps"] = report_coverage(
        measured.inputs.info, statistics.coverage_counts, statistics.get_row_counts().used
    )
    return metrics


def _summarize_slice(task: Task, buckets: BucketStatistics) -> Summary:
    total = task.merge(metrics for (metrics,) in buckets)
    return total.summary() | {_CALIBRATION_BINS: total.calibration_bins() if total.weight else []}


def _summarize_groups(buckets: BucketStatistics) -> Summary:
    return RankingMetrics.merge(ranking for (ranking,) in buckets).summary()
