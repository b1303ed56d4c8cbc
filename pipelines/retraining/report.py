"""The HTML page that shows why a run published nothing."""

from collections.abc import Mapping
from typing import Any

from ffm_model.evaluation.page import (
    escape_text,
    render_figure,
    render_page,
    render_section,
    render_table,
)
from pipelines.retraining.field_statistics import FieldMeasurement

_METRIC_NAMES = (
    "log_loss",
    "auc",
    "normalized_entropy",
    "positive_rate",
    "mean_probability",
    "ndcg",
    "deviance",
    "gini",
    "rmse",
    "mae",
    "mean_label",
    "mean_prediction",
)


def render_rejection_report(
    message: str,
    model_metrics: Mapping[str, Mapping[str, Any]],
    measurements: Mapping[str, FieldMeasurement],
) -> bytes:
    """Returns the page, given each model's metrics on the same rows and each field's statistics."""
    sections = []
    if model_metrics:
        sections.append(_render_metrics(model_metrics))
    if measurements:
        sections.append(_render_fields(measurements))
    return render_page("Not published", message, sections)


def _render_metrics(model_metrics: Mapping[str, Mapping[str, Any]]) -> str:
    names = [
        name for name in _METRIC_NAMES if all(name in metrics for metrics in model_metrics.values())
    ]
    rows = [
        [model, f"{metrics['rows']:,}", *(_format_number(metrics[name], ".4f") for name in names)]
        for model, metrics in model_metrics.items()
    ]
    note = "On rows that no model was trained on."
    return render_section("Metrics", note, render_table(("", "rows", *names), rows), width=1000)


def _render_fields(measurements: Mapping[str, FieldMeasurement]) -> str:
    drifts = {name: measurement.statistics.drift for name, measurement in measurements.items()}
    names = sorted(drifts, key=lambda name: drifts[name] or 0, reverse=True)
    bars = {
        "type": "bar",
        "x": list(map(escape_text, names)),
        "y": [drifts[name] for name in names],
    }
    rows = []
    for name in names:
        statistics = measurements[name].statistics
        values = (
            statistics.missing,
            statistics.unseen,
            statistics.drift,
            statistics.importance_ratio,
        )
        cells = [_format_number(value, ".1%") for value in values]
        rows.append([name, *cells, measurements[name].largest_change])
    return render_section(
        "Fields",
        "Drift is the total variation or Kolmogorov distance from the previous day.",
        render_figure("Drift by field", [bars], xaxis={"type": "category", "automargin": True}),
        render_table(
            ("field", "missing", "unseen", "drift", "importance ratio", "largest change"), rows
        ),
        width=1000,
    )


def _format_number(number: float | None, format_spec: str) -> str:
    return "-" if number is None else format(number, format_spec)
