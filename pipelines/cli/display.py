"""Formats the results of commands as text."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ffm_model.config.version import Version, get_loss, get_loss_name

_UNLISTED_METRICS = (
    "mean_probability",
    "rejected",
    "calibration_bins",
    "slices",
    "gaps",
    "baseline",
    "unknown_keys",
)
_MISSING_SLICE = "(missing)"
_MAX_TERMS = 12


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Returns a table in which text is left-aligned and numbers are right-aligned."""
    rows = list(rows)
    text_rows = [[_format_cell(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    first_row = rows[0] if rows else header
    aligners = [str.ljust if isinstance(cell, str) else str.rjust for cell in first_row]
    lines = []
    for row in text_rows:
        cells = [align(text, n) for align, text, n in zip(aligners, row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _format_cell(cell: Any) -> str:
    if isinstance(cell, str):  # repr escapes any terminal control sequence in a token.
        return cell if cell.isprintable() else repr(cell)
    if cell is None:
        return "-"
    if isinstance(cell, int):
        return f"{cell:,}"
    if cell == 0 or 1e-4 <= abs(cell) < 1e7:
        return f"{cell:.5f}"
    return f"{cell:.3g}"


def _format_evaluation(metrics: Mapping[str, Any]) -> str:
    names = [name for name in metrics if name not in _UNLISTED_METRICS]
    lines = [f"{name:<19}{_format_cell(metrics[name])}" for name in (*names, "rejected")]
    tables = ["\n".join(lines)]
    tables += _format_baseline(metrics)
    if metrics.get("calibration_bins"):
        bin_rows = [
            (number, entry["predicted"], entry["observed"])
            for number, entry in enumerate(metrics["calibration_bins"], 1)
        ]
        tables.append(format_table(("group", "predicted", "observed"), bin_rows))
    if slices := metrics.get("slices"):
        names = [name for name in names if any(name in summary for summary in slices.values())]
        slice_rows = [
            [name or _MISSING_SLICE, *map(summary.get, names)] for name, summary in slices.items()
        ]
        tables.append(format_table(("slice", *names), slice_rows))
    return "\n\n".join(tables)


def _format_baseline(result: Mapping[str, Any]) -> list[str]:
    """Returns the table of the most-popular baseline, if the result has one."""
    baseline = result.get("baseline")
    if not baseline:
        return []
    return [format_table(("baseline", *baseline), [("most popular", *baseline.values())])]


def _format_comparison(result: Mapping[str, Any]) -> str:
    def get_cells(metric: Mapping[str, Any]) -> list[Any]:
        low, high = metric["interval"] or (None, None)
        return [metric["old"], metric["new"], metric["difference"], low, high, metric["verdict"]]

    header = ("old", "new", "difference", "95% low", "95% high", "verdict")
    metric_rows = [[name, *get_cells(metric)] for name, metric in result["metrics"].items()]
    if coverage := result.get("coverage"):
        difference = coverage["new"] - coverage["old"]
        metric_rows.append(["coverage", *coverage.values(), difference, None, None, None])
    tables = [format_table(("metric", *header), metric_rows), *_format_baseline(result)]
    if slices := result.get("slices"):
        loss_name = next(iter(result["metrics"]))
        slice_rows = [
            [name or _MISSING_SLICE, summary["rows"], *get_cells(summary["metrics"][loss_name])]
            for name, summary in slices.items()
            if summary["metrics"]
        ]
        tables.append(format_table((f"{loss_name} of slice", "rows", *header), slice_rows))
    return "\n\n".join([*tables, f"On {result['rows']:,} rows: {result['summary']}"])


def _format_demo(metrics: Mapping[str, Any]) -> str:
    directory = metrics["folder"]
    base_loss = metrics["log_loss"] / metrics["normalized_entropy"]
    return (
        f"On {metrics['rows']:,} unseen rows, log loss is {metrics['log_loss']:.4f} and AUC is "
        f"{metrics['auc']:.4f}.\nThe model that generated them has {metrics['planted_loss']:.4f}, "
        f"and predicting the base rate has {base_loss:.4f}.\n\n"
        f"Next, open {directory}/run/report.html, or try:\n"
        f"  ffm predict --model {directory}/run --input {directory}/test.csv "
        f"--output {directory}/scores.csv"
    )


def _format_tuning(result: Mapping[str, Any]) -> str:
    keys = ("valid_loss", "valid_auc", "bytes", "rows_per_second")
    model_rows = [
        [model["settings"]["model"], *(model[key] for key in keys)] for model in result["models"]
    ]
    tables = [format_table(("model", "valid_loss", "valid_auc", "bytes", "rows/s"), model_rows)]
    change_rows = [
        (
            change["change"],
            f"{-change['gain']:+.2%} ± {change['gain_error'] or 0:.2%}",
            f"{change['size']:.2f}x",
            f"{change['serving_time']:.2f}x",
            "kept" if change["kept"] else "left out",
        )
        for change in result["changes"]
    ]
    if change_rows:
        tables.append(format_table(("with", "loss", "size", "serving time", ""), change_rows))
    best_settings = ", ".join(
        f"{name}={list(value) if name == 'fields' else value}"
        for name, value in result["best"].items()
    )
    return "\n\n".join([*tables, f"Best: {best_settings}"])


def _format_explanation(result: Mapping[str, Any]) -> str:
    if "rows" in result:
        return "\n\n".join(map(_format_explained_row, result["rows"]))
    field_rows = [list(pair.values()) for pair in result["field_pairs"]]
    feature_rows = [list(pair.values()) for pair in result["feature_pairs"]]
    tables = [
        format_table(("field pair", "strength"), field_rows),
        format_table(("feature pair", "effect", "share of rows"), feature_rows),
    ]
    return "\n\n".join(tables)


def _format_explained_row(row: Mapping[str, Any]) -> str:
    location = f"{row['file']} line {row['line']}"
    if "reason" in row:
        return f"{location} cannot be scored: {row['reason']}"
    table_rows = [(term["name"], term["effect"]) for term in row["terms"][:_MAX_TERMS]]
    other_effects = [term["effect"] for term in row["terms"][_MAX_TERMS:]]
    if other_effects:
        table_rows.append((f"{len(other_effects):,} smaller terms", sum(other_effects)))
    table = format_table(("term", "effect"), [*table_rows, ("logit", row["logit"])])
    [score_name] = row.keys() - {"file", "line", "logit", "terms"}
    return f"{location}: {score_name} {row[score_name]:.5f}\n{table}"


def _format_versions(records: Sequence[Version]) -> str:
    rows = []
    for record in records:
        gap = record.warm_start_gap
        gate_metrics = (record.metrics, record.served_metrics, record.rival_metrics)
        rows.append(
            (
                f"{record.version} (served)" if record is records[-1] else str(record.version),
                str(record.date),
                record.start,
                record.parent_next_day_loss,
                record.metrics["rows"],
                *(get_loss(metrics) if metrics else None for metrics in gate_metrics),
                f"{gap.gap:+.2%}" if gap and gap.date == record.date else "-",
                "; waived ".join([record.reason, *record.waived]),
            )
        )
    loss_name = get_loss_name(records[-1].metrics)
    header = ("version", "date", "start", "parent_next_day_loss", "gate_rows", loss_name)
    return format_table((*header, "served_loss", "rival_loss", "warm_start_gap", "why"), rows)


def _format_retraining_plan(plan: Any) -> str:
    """Only a dry run has a plan to print. A real run has logged its outcome."""
    if plan is None or isinstance(plan, Version):
        return ""
    if not plan.candidates:
        return f"Nothing to publish: {plan.reason}."
    rows = [(str(date), *counts.values()) for date, counts in plan.days.items()]
    return (
        f"Champion:   {'none' if plan.champion is None else f'version {plan.champion}'}\n"
        f"Candidates: {', '.join(plan.candidates)}\n"
        f"Reason:     {plan.reason}\n\n"
        + format_table(("date", "files", "new_files", "files_to_read"), rows)
    )


FORMATTERS: dict[str, Callable[[Any], str]] = {
    "compare": _format_comparison,
    "demo": _format_demo,
    "evaluate": _format_evaluation,
    "explain": _format_explanation,
    "init": str.rstrip,
    "retrain": _format_retraining_plan,
    "tune": _format_tuning,
    "versions": _format_versions,
}
