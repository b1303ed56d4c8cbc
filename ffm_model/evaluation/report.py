"""Renders a training run's HTML report."""

import datetime
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ffm_model.config.delays import DelayDistribution
from ffm_model.config.features import CROSS_SEPARATOR, MISSING, RESERVED_FEATURE_COUNT, Features
from ffm_model.config.fields import Numeric
from ffm_model.config.history import EvaluationStep, History
from ffm_model.evaluation.effects import Effects
from ffm_model.evaluation.page import (
    elide_middle,
    escape_text,
    format_figure_label,
    render_figure,
    render_list,
    render_page,
    render_section,
    render_table,
)
from ffm_model.evaluation.summary import (
    LiftTable,
    format_mean,
    list_coverage_flags,
    list_findings,
    rank_fields,
)
from ffm_model.models.tasks.base import Task, create_task

_BAR_COLOR = "#1f77b4"
_MAX_IMPORTANCE_BARS = 15
_MAX_HEAT_MAP_FIELDS = 30
_MAX_NARROW_HEAT_MAP_FIELDS = 8
_OVERVIEW_FIGURE_HEIGHT = 380
_SMALL_FIGURE_HEIGHT = 280
_MAX_PLOTTED_TOKENS = 50
_MAX_LISTED_FEATURE_PAIRS = 12
_MAX_FEATURE_NAME_LENGTH = 150


def render_report(
    name: str,
    metrics: Mapping[str, Any],
    history: History,
    final_evaluation: EvaluationStep,
    features: Features,
    effects: Effects | None,
    train_counts: np.ndarray,
    pairs: Sequence[tuple[int, int]],
) -> bytes:
    """Returns the report's HTML.

    `train_counts` is each feature's count in the training rows, and `pairs` lists the field pairs
    that the model has.
    """
    task = create_task(features.schema)
    sections = [
        render_list(list_findings(task, metrics, final_evaluation)),
        render_section(
            "Lift and importance",
            "A useful model has tall bars on the left of the lift chart, and short ones on the "
            "right. Importance is how much a field moves the predictions, not whether it causes "
            "the outcome.",
            _render_lift(LiftTable.from_calibration(final_evaluation.calibration), task),
            _render_importance(metrics["fields"]),
        ),
        render_section(
            "Fit",
            f"{_describe_training(metrics, task)} The training loss is progressive: it is measured "
            "while the weights change. Validation uses the averaged weights.",
            _render_learning_curves(history),
            _render_calibration(final_evaluation.calibration),
        ),
    ]
    if "delays" in metrics:
        sections.append(_render_delays(DelayDistribution(**metrics["delays"])))
    if effects:
        sections.append(_render_interactions(metrics, features, effects, pairs))
        sections.append(
            render_section(
                "Numeric fields",
                "The line is what each bin adds to a typical row's logit. Bars show training rows. "
                "The most important fields come first.",
                *_render_numeric_fields(metrics, features, effects, train_counts),
                width=340,
            )
        )
    sections += [_render_fields(metrics), _render_settings(metrics["settings"])]
    schema = features.schema
    action = "ranks items" if schema.ranks_catalog else f"predicts {schema.label.column!r}"
    introduction = (
        f"This model {action} from {len(metrics['fields']):,} "
        f"fields. It was trained on {datetime.datetime.now(datetime.UTC):%Y-%m-%d at %H:%M} UTC. "
        "These results are from the validation rows, which were held out of training to test it."
    )
    return render_page(f"Training report: {name}", introduction, sections)


def _render_lift(table: LiftTable | None, task: Task) -> str:
    if not table:
        return ""
    bounds = np.concatenate([[0], 100 * np.cumsum(table.fractions)])
    resolution = 10 * float(np.ptp(table.observed))
    bars = {
        "type": "bar",
        "name": "actual",
        "x": ((bounds[:-1] + bounds[1:]) / 2).tolist(),
        "width": (0.9 * np.diff(bounds)).tolist(),
        "y": table.observed.tolist(),
        "hovertext": [format_mean(mean, task, resolution) for mean in table.observed],
        "hoverinfo": "text",
        "marker": {"color": _BAR_COLOR},
        "showlegend": False,
    }
    if table.lifts is not None:
        labels = [f"{lift:.2f}\N{MULTIPLICATION SIGN}" for lift in table.lifts]
        bars |= {"text": labels, "textposition": "outside", "cliponaxis": False}
    average = {
        "name": "overall",
        "x": [0, 100],
        "y": [table.mean_label] * 2,
        "mode": "lines",
        "line": {"dash": "dot", "color": "#999"},
    }
    y_axis: dict[str, Any] = {"title": {"text": "actual average label"}, "automargin": True}
    if task.is_binary:
        y_axis |= {"title": {"text": "actual positive rate"}, "tickformat": "~%"}
    x_title = "validation rows, from the highest prediction to the lowest"
    return render_figure(
        "Lift",
        [bars, average],
        _OVERVIEW_FIGURE_HEIGHT,
        showlegend=True,
        xaxis={"title": {"text": x_title}, "ticksuffix": "%", "showgrid": False},
        yaxis=y_axis,
    )


def _render_importance(fields: Mapping[str, Mapping[str, float]]) -> str:
    names = rank_fields(fields)[:_MAX_IMPORTANCE_BARS]
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": [fields[name]["importance"] for name in names],
        "y": list(range(len(names))),
        "customdata": list(map(escape_text, names)),
        "hovertemplate": "%{customdata}: %{x:.3f}<extra></extra>",
        "marker": {"color": _BAR_COLOR},
    }
    subset = f": top {len(names)} of {len(fields):,}" if len(names) < len(fields) else ""
    return render_figure(
        f"Field importance{subset}",
        [bars],
        _OVERVIEW_FIGURE_HEIGHT,
        yaxis=_make_field_axis(names) | {"autorange": "reversed"},
    )


def _make_field_axis(names: Sequence[str]) -> dict[str, Any]:
    """Returns an axis of indices into `names`. A category axis would merge equal elided names."""
    return {
        "tickvals": list(range(len(names))),
        "ticktext": list(map(format_figure_label, names)),
        "tickfont": {"size": 11},
        "automargin": True,
        "showgrid": False,
        "zeroline": False,
    }


def _describe_training(metrics: Mapping[str, Any], task: Task) -> str:
    best = metrics["best"]
    rows = metrics["rows"]
    model = metrics["model"]
    auc_text = f", AUC {best['valid_auc']:.4f}" if best["valid_auc"] else ""
    return (
        f"{model['kind'].upper()} with {model['features']:,} features and {model['pairs']:,} field "
        f"pairs. Validation {task.loss_name.replace('_', ' ')} {best['valid_loss']:.5g} against "
        f"{metrics['base_loss']:.5g} for {task.baseline_name}{auc_text}, "
        f"at epoch {best['epoch']:.3g}. "
        f"{rows['read']:,} rows read, {rows['used']:,} used, "
        f"{rows['rejected']:,} rejected, {rows['sampled_out']:,} sampled out."
    )


def _render_learning_curves(history: History) -> str:
    epochs = [(index + 1) / history.checks_per_epoch for index in range(len(history.checks))]
    traces: list[dict[str, Any]] = [
        {"x": epochs, "y": [step.train_loss for step in history.checks], "name": "training"},
        {"x": epochs, "y": [step.valid_loss for step in history.checks], "name": "validation"},
        {
            "x": [epochs[history.best_step_count - 1]],
            "y": [history.best_step.valid_loss],
            "name": "best",
            "mode": "markers",
            "marker": {"size": 12},
        },
    ]
    return render_figure("Loss", traces, xaxis={"title": {"text": "epoch"}})


def _render_calibration(points: list[dict[str, float]]) -> str:
    if not points:
        return ""
    predicted = [point["predicted"] for point in points]
    observed = [point["observed"] for point in points]
    limits = [min(0, *predicted, *observed), max(predicted + observed)]
    traces: list[dict[str, Any]] = [
        {"x": limits, "y": limits, "mode": "lines", "line": {"dash": "dot", "color": "#999"}},
        {"x": predicted, "y": observed, "name": "validation", "line": {"color": "#1f77b4"}},
    ]
    return render_figure(
        "Calibration",
        traces,
        showlegend=False,
        xaxis={"title": {"text": "predicted"}},
        yaxis={"title": {"text": "observed"}},
    )


def _render_delays(distribution: DelayDistribution) -> str:
    curve = {"x": distribution.delay_days, "y": distribution.fractions, "mode": "lines"}
    return render_section(
        "Conversion delays",
        f"Estimated from {distribution.conversion_count:,} conversions, allowing for those that "
        f"have not arrived. The longest {distribution.extrapolated_fraction:.1%} of the delays "
        "are extrapolated. Validation figures estimate their values on final labels.",
        render_figure(
            "Conversions that have arrived",
            [curve],
            xaxis={"title": {"text": "days after the row's time"}},
            yaxis={"tickformat": ".0%", "range": [0, 1.02]},
        ),
        render_table(
            ("conversions", "arrive within days"),
            (
                (f"{fraction:.0%}", f"{distribution.get_quantile(fraction):.3g}")
                for fraction in (0.25, 0.5, 0.75, 0.9, 0.99)
            ),
        ),
    )


def _render_interactions(
    metrics: Mapping[str, Any],
    features: Features,
    effects: Effects,
    pairs: Sequence[tuple[int, int]],
) -> str:
    if not pairs:
        return ""
    field_names = list(features.schema.fields)
    names = rank_fields(metrics["fields"])[:_MAX_HEAT_MAP_FIELDS]
    strengths = effects.tabulate_strengths(list(map(field_names.index, names)), pairs)
    heatmap = {
        "type": "heatmap",
        "z": np.ma.masked_invalid(strengths.round(4)).tolist(),
        "text": [
            [escape_text(f"{row}{CROSS_SEPARATOR}{column}") for column in names] for row in names
        ],
        "hovertemplate": "%{text}: %{z}<extra></extra>",
        "hoverongaps": False,
        "zmin": 0,
        "zmax": float(np.nanmax(strengths, initial=1e-4)),
        "colorscale": [[0, "#f7fbff"], [1, "#08306b"]],
    }
    axis = _make_field_axis(names)
    subset = f"the {len(names)} most important" if len(names) < len(field_names) else "all the"
    return render_section(
        "Interactions",
        "Strength is the standard deviation of what a pair adds to the logit beyond its two "
        f"fields' main effects. The map has {subset} fields. A pair is gray, and not listed, if "
        "the model lacks it or if one of its fields determines the other.",
        render_figure(
            "Strength of each field pair",
            [heatmap],
            height=360 + 18 * len(names),
            plot_bgcolor="#d5d5d5",
            xaxis=axis | {"tickangle": -90},
            yaxis=axis | {"autorange": "reversed"},
        ),
        render_table(
            ("strongest feature pairs", "effect", "rows"),
            (
                (_elide_pair_name(pair["name"]), f"{pair['effect']:+.3f}", f"{pair['share']:.1%}")
                for pair in metrics["strongest"]["feature_pairs"][:_MAX_LISTED_FEATURE_PAIRS]
            ),
        ),
        width=1000 if len(names) > _MAX_NARROW_HEAT_MAP_FIELDS else 480,
    )


def _elide_pair_name(name: str) -> str:
    parts = name.split(CROSS_SEPARATOR, 1)
    return CROSS_SEPARATOR.join(elide_middle(part, _MAX_FEATURE_NAME_LENGTH) for part in parts)


def _render_numeric_fields(
    metrics: Mapping[str, Any], features: Features, effects: Effects, train_counts: np.ndarray
) -> Iterator[str]:
    """Yields a figure of each numeric field's main effect."""
    field_names = list(features.schema.fields)
    for name in rank_fields(metrics["fields"]):
        field = features.schema.fields[name]
        if not isinstance(field, Numeric):
            continue
        field_index = field_names.index(name)
        field_features = features.fields[name]
        main_effects = effects.compute_main_effects(field_index)
        if field.encoding == "value":
            limits = np.array([-1, 1])
            x = field_features.center + limits * field_features.scale
            y = limits * main_effects[RESERVED_FEATURE_COUNT]
            yield render_figure(name, [{"x": x.tolist(), "y": y.tolist()}], _SMALL_FIGURE_HEIGHT)
            continue
        start, end = features.offsets[field_index : field_index + 2]
        counts = train_counts[start:end]
        if field.encoding == "token":  # The most frequent numbers, in increasing order.
            indices = RESERVED_FEATURE_COUNT + np.argsort(
                np.asarray(field_features.tokens[:_MAX_PLOTTED_TOKENS])
            )
        else:
            indices = np.arange(RESERVED_FEATURE_COUNT, end - start)
        indices = np.array([index for index in (*indices, MISSING) if counts[index]], int)
        centered_effects = main_effects[indices] - main_effects @ counts / counts.sum()
        suffixes = features.suffixes.take(start + indices).to_pylist()
        yield _render_bins(name, suffixes, counts[indices], centered_effects)


def _render_bins(name: str, suffixes: list[str], counts: np.ndarray, effects: np.ndarray) -> str:
    labels = [suffix.removeprefix(" in").removeprefix(" is").strip(" =") for suffix in suffixes]
    bars = {"type": "bar", "y": counts.tolist(), "name": "rows", "marker": {"color": "#dde5ee"}}
    line = {"y": effects.tolist(), "name": "effect", "yaxis": "y2", "line": {"color": "#1f77b4"}}
    return render_figure(
        name,
        [bars | {"x": labels}, line | {"x": labels}],
        _SMALL_FIGURE_HEIGHT,
        showlegend=False,
        xaxis={"type": "category", "automargin": True, "nticks": 8, "tickfont": {"size": 10}},
        yaxis={"visible": False},
        yaxis2={"overlaying": "y", "tickmode": "auto"},
    )


def _render_fields(metrics: Mapping[str, Any]) -> str:
    rate_keys = ("train_missing", "valid_missing", "train_unseen", "valid_unseen", "rejected")
    header = ("field", "importance", "features", *(key.replace("_", " ") for key in rate_keys))
    ranked = [(name, metrics["fields"][name]) for name in rank_fields(metrics["fields"])]
    rows = [
        (
            name,
            f"{statistics['importance']:.3f}",
            f"{statistics['features']:,}",
            *(f"{statistics[key]:.2%}" for key in rate_keys),
            ", ".join(f"\N{WARNING SIGN} {flag}" for flag in list_coverage_flags(statistics)),
        )
        for name, statistics in ranked
    ]
    tables = [render_table((*header, "flags"), rows)]
    reason_counts = metrics["rows"]["rejected_by_reason"]
    if reason_counts:
        reasons = [(reason, f"{count:,}") for reason, count in reason_counts.items()]
        tables.append(render_table(("rejected because", "rows"), reasons))
    return render_section(
        "Fields",
        "Importance is the standard deviation of what a field adds to the logit. Percentages "
        "are of rows. Unseen tokens are those outside the vocabulary.",
        *tables,
        width=1000,
    )


def _render_settings(settings: Mapping[str, Any]) -> str:
    rows = [(name, str(value)) for name, value in settings.items() if value is not None]
    return render_section(
        "Settings", "As training used them.", render_table(("setting", "value"), rows)
    )
