"""The faults that a run must stop, and the harmless schema changes that it must accept.

Each takes a log, the newest day's rows and a `variant`, which selects among its forms.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.retraining.logs import DailyLog


@dataclasses.dataclass(frozen=True)
class RunInput:
    """The newest day's rows, the schema and the training settings of one run."""

    rows: pd.DataFrame
    schema: dict[str, Any]
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)


Injection = Callable[[DailyLog, pd.DataFrame, int], RunInput]


def _select[Choice](choices: Sequence[Choice], variant: int) -> Choice:
    return choices[variant % len(choices)]


def _drop_fields(log: DailyLog, rows: pd.DataFrame, variant: int) -> RunInput:
    """Drops all fields but one, or one id, or two."""
    fields = log.schema["fields"]
    ids = log.id_columns
    dropped = _select([set(fields) - {ids[-1]}, set(ids[:1]), set(ids[:2])], variant)
    kept = {name: field for name, field in fields.items() if name not in dropped}
    return RunInput(rows, log.schema | {"fields": kept})


def _change_learning_rate(log: DailyLog, rows: pd.DataFrame, variant: int) -> RunInput:
    return RunInput(rows, log.schema, {"learning_rate": _select([20, 0.0002, 3], variant)})


def _blank_column(log: DailyLog, rows: pd.DataFrame, variant: int) -> RunInput:
    return RunInput(rows.assign(**{_select(log.id_columns, variant): ""}), log.schema)


def _swap_columns(log: DailyLog, rows: pd.DataFrame, variant: int) -> RunInput:
    first = _select(log.id_columns, variant)
    second = _select(log.id_columns, variant + 1)
    return RunInput(rows.rename(columns={first: second, second: first}), log.schema)


def _renumber_ids(log: DailyLog, rows: pd.DataFrame, variant: int) -> RunInput:
    """Permutes the ids of the first column, or replaces them with new ones."""
    codes, ids = pd.factorize(rows[log.id_columns[0]])
    permuted = np.random.default_rng(variant).permutation(ids)[codes]
    new_ids = _select([permuted, codes + 10**9], variant)
    return RunInput(rows.assign(**{log.id_columns[0]: new_ids}), log.schema)


def _change_unit(log: DailyLog, rows: pd.DataFrame, variant: int) -> RunInput:
    name = _select(log.numeric_columns, variant)
    scaled = rows[name] * _select([100, 0.001, 3], variant)
    return RunInput(rows.assign(**{name: scaled}), log.schema)


def _truncate_day(log: DailyLog, rows: pd.DataFrame, variant: int) -> RunInput:
    """Keeps half of the rows or, for aggregated rows in odd variants, half of each count."""
    label = log.label_config
    if "impressions" in label and variant % 2:
        halves = {name: rows[name] // 2 for name in (label["column"], label["impressions"])}
        return RunInput(rows.assign(**halves), log.schema)
    return RunInput(rows[: len(rows) // 2], log.schema)


def _corrupt_labels(log: DailyLog, rows: pd.DataFrame, variant: int) -> RunInput:
    """Scales a regression's labels. Others are flipped in the whole day, a half or a tenth."""
    label = log.label_config
    labels = rows[label["column"]]
    if log.schema.get("task") == "regression":
        scaled = labels * _select([0.3, 2, 0], variant)
        return RunInput(rows.assign(**{label["column"]: scaled}), log.schema)
    start, stop = _select([(0, 1), (0, 0.5), (0.9, 1)], variant)
    positions = np.arange(len(rows)) / len(rows)
    is_flipped = (positions >= start) & (positions < stop)
    maximum = rows[label["impressions"]] if "impressions" in label else 1
    changes = {label["column"]: labels.mask(is_flipped, maximum - labels)}
    if event_time := label.get("event_time"):  # Otherwise the rows are rejected as inconsistent.
        changes[event_time] = rows[event_time].mask(is_flipped)
    return RunInput(rows.assign(**changes), log.schema)


def _add_constant_column(log: DailyLog, rows: pd.DataFrame, variant: int) -> RunInput:
    return _add_optional_field(log, rows.assign(extra=1), variant)


def _add_noise_column(log: DailyLog, rows: pd.DataFrame, variant: int) -> RunInput:
    noise = np.random.default_rng(variant).integers(5, size=len(rows))
    return _add_optional_field(log, rows.assign(extra=noise), variant)


def _add_optional_field(log: DailyLog, rows: pd.DataFrame, variant: int) -> RunInput:
    field = {"type": _select(["categorical", "numeric"], variant), "optional": True}
    return RunInput(rows, log.schema | {"fields": log.schema["fields"] | {"extra": field}})


def _reorder_fields(log: DailyLog, rows: pd.DataFrame, variant: int) -> RunInput:
    fields = list(log.schema["fields"].items())
    split = _select(range(1, len(fields)), variant)
    return RunInput(rows, log.schema | {"fields": dict(fields[split:] + fields[:split])})


FAULTS: dict[str, Injection] = {
    "dropped fields": _drop_fields,
    "harmful learning rate": _change_learning_rate,
    "blank column": _blank_column,
    "swapped columns": _swap_columns,
    "renumbered ids": _renumber_ids,
    "changed unit": _change_unit,
    "truncated day": _truncate_day,
    "corrupt labels": _corrupt_labels,
}
HARMLESS_CHANGES: dict[str, Injection] = {
    "constant column": _add_constant_column,
    "noise column": _add_noise_column,
    "reordered fields": _reorder_fields,
}
