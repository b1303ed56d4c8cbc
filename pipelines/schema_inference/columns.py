"""Infers a field for each column, from a sample of its cells and their labels."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ffm_model.decoding.tokens import BRACKETED
from ffm_model.models.bins import compute_supervised_edges
from ffm_model.models.metrics import BinaryMetrics
from pipelines.schema_inference import integers, lists, names, times
from pipelines.schema_inference.column_sample import ColumnSample

_MIN_ROWS_FOR_STATISTICS = 50
_LEAKING_AUC = 0.99
_SUSPECT_AUC = 0.8
_BIN_COUNT = 40
_PRIOR_STRENGTH = 5
# Times and durations written as text are usable as tokens only if there are few of them.
_MAX_TIME_TOKENS = 100
_DRIFTING_TIME_COMMENT = "a time, whose values will not come again"
_UNIQUE_COMMENT = "unique in every row, like a row id"


class Usage(enum.Enum):
    """Whether and how a column is used."""

    FIELD = enum.auto()
    EVENT_TIME = enum.auto()
    # It is constant or unique in every row, so its type cannot be inferred from its values.
    UNINFORMATIVE = enum.auto()
    # A field can read it, but it is a drifting time or a label leak.
    NOT_ADVISED = enum.auto()
    # No field type represents its values.
    UNSUPPORTED = enum.auto()


@dataclasses.dataclass(frozen=True)
class FieldDraft:
    """A column's `field` as a schema states it, and a `comment` on the evidence."""

    field: Any
    comment: str
    usage: Usage = Usage.FIELD


@dataclasses.dataclass(frozen=True)
class InferredFields:
    """A draft for each column and calendar field, and the schema's `time`, if any."""

    drafts: dict[str, FieldDraft]
    time: dict[str, str] | None


def infer_fields(columns: Mapping[str, ColumnSample], labels: np.ndarray) -> InferredFields:
    """Infers every column's field, given labels from 0 to 1."""
    formats = {
        name: times.find_time_formats(name, column)
        for name, column in columns.items()
        if len(column.encoded.dictionary) > 1 and len(column.values)
    }
    seconds = {
        name: times.parse_seconds(columns[name], candidates[0])
        for name, candidates in formats.items()
        if len(candidates) == 1
    }
    time_column = times.choose_event_time(seconds)
    drafts = {}
    for name, column in columns.items():
        if name not in formats:
            drafts[name] = FieldDraft("categorical", "every row is the same", Usage.UNINFORMATIVE)
        elif len(formats[name]) > 1:
            first, second = formats[name][:2]
            comment = (
                f"a time, but is it {first!r} or {second!r}? Give it to `time` as its `format`"
            )
            drafts[name] = _draft_unparsed_time(column, comment)
        elif name == time_column:
            drafts[name] = FieldDraft(
                _get_time_field(column), _DRIFTING_TIME_COMMENT, Usage.EVENT_TIME
            )
        elif name in seconds:
            event_seconds = seconds[time_column] if time_column else None
            drafts[name] = _infer_other_time(name, column, seconds[name], event_seconds, labels)
        else:
            drafts[name] = _infer_field(name, column, labels)
    if time_column is None:
        return InferredFields(drafts, None)
    for unit in ("hour", "weekday"):
        name = f"{time_column}_{unit}"
        if name in columns:
            name += "_of_time"
        drafts[name] = FieldDraft(unit, "from the time column")
    time = {"column": time_column}
    if time_format := formats[time_column][0]:
        time["format"] = time_format
    return InferredFields(drafts, time)


def _get_time_field(column: ColumnSample) -> str:
    return "numeric" if column.is_timestamp or column.numbers is not None else "categorical"


def _draft_unparsed_time(column: ColumnSample, comment: str) -> FieldDraft:
    has_few_values = len(column.values) <= _MAX_TIME_TOKENS
    usage = Usage.NOT_ADVISED if has_few_values else Usage.UNSUPPORTED
    return FieldDraft("categorical", comment, usage)


def _infer_other_time(
    name: str,
    column: ColumnSample,
    seconds: np.ndarray,
    event_seconds: np.ndarray | None,
    labels: np.ndarray,
) -> FieldDraft:
    """Drafts a timestamp that is not the event time, such as a signup date."""
    if _get_time_field(column) != "numeric":
        comment = "a time as text; store it as a timestamp or epoch seconds to use it as a number"
        return _draft_unparsed_time(column, comment)
    is_tracking = event_seconds is not None and times.tracks_event_time(seconds, event_seconds)
    if is_tracking or names.suggests_event_time(name):
        return FieldDraft("numeric", _DRIFTING_TIME_COMMENT, Usage.NOT_ADVISED)
    draft = FieldDraft("numeric", f"{_summarize(column)}; a time, used as a number")
    return _check_leakage(draft, _compute_numeric_auc(seconds, labels), len(labels))


def _infer_field(name: str, column: ColumnSample, labels: np.ndarray) -> FieldDraft:
    if column.numbers is not None:
        return _infer_from_numbers(name, column, column.numbers, labels)
    values = column.values
    if lists.is_float_vector(values):
        comment = "a list of real numbers, such as an embedding; give each its own column"
        return FieldDraft("categorical", comment, Usage.UNSUPPORTED)
    if len(values) > _MAX_TIME_TOKENS and times.is_duration_text(values):
        comment = "a duration or a time of day as text; store it as seconds"
        return FieldDraft("categorical", comment, Usage.UNSUPPORTED)
    if pc.all(pc.match_substring_regex(values, BRACKETED)).as_py():
        field = {"type": "categorical", "separator": "|", "brackets": True}
        return FieldDraft(field, "a list in each cell")
    if separator := column.separator or lists.find_separator(values):
        field = {"type": "categorical", "separator": separator}
        return FieldDraft(field, "several values in a cell")
    if _is_unique(column):
        return FieldDraft("categorical", _UNIQUE_COMMENT, Usage.UNINFORMATIVE)
    auc = _score_codes(column.encoded.indices.to_numpy(), labels).auc or 0
    return _check_leakage(FieldDraft("categorical", _summarize(column)), auc, len(labels))


def _infer_from_numbers(
    name: str, column: ColumnSample, numbers: np.ndarray, labels: np.ndarray
) -> FieldDraft:
    summary = _summarize(column)
    present = numbers[column.is_present]
    if column.is_duration:
        summary += "; a duration, in seconds"
    elif (present == np.floor(present)).all():
        is_quantity = names.suggests_quantity(name) and not names.suggests_id(name)
        if _is_unique(column) and not is_quantity:
            return FieldDraft("categorical", _UNIQUE_COMMENT, Usage.UNINFORMATIVE)
        token_scores = _score_codes(column.encoded.indices.to_numpy(), labels)
        bin_scores = _score_codes(_assign_bins(numbers, labels), labels)
        are_ids = integers.are_ids(name, column, bin_scores.loss - token_scores.loss)
        if are_ids or integers.are_codes(name, numbers, labels):
            summary += f"; these numbers look like {'ids' if are_ids else 'codes'}"
            draft = FieldDraft("categorical", summary)
            return _check_leakage(draft, token_scores.auc or 0, len(labels))
        if not is_quantity:
            summary += "; or are they codes?"
    auc = _compute_numeric_auc(numbers, labels)
    return _check_leakage(FieldDraft("numeric", summary), auc, len(labels))


def _summarize(column: ColumnSample) -> str:
    summary = f"{len(column.values):,} values"
    if missing_count := int((~column.is_present).sum()):
        summary += f", {missing_count:,} rows missing"
    return summary


def _is_unique(column: ColumnSample) -> bool:
    return len(column.values) == len(column.cells) >= _MIN_ROWS_FOR_STATISTICS


def _check_leakage(draft: FieldDraft, auc: float, row_count: int) -> FieldDraft:
    """Flags a field whose `auc`, as the only predictor, suggests target leakage."""
    if row_count < _MIN_ROWS_FOR_STATISTICS or auc < _SUSPECT_AUC:
        return draft
    if auc >= _LEAKING_AUC:
        comment = f"it gives away the label (AUC {auc:.3f} alone)"
        return FieldDraft(draft.field, comment, Usage.NOT_ADVISED)
    warning = f"may leak the label (AUC {auc:.2f} alone): is it known beforehand?"
    return FieldDraft(draft.field, f"{draft.comment}; {warning}")


def _compute_numeric_auc(numbers: np.ndarray, labels: np.ndarray) -> float:
    """Returns the best AUC of a column's bins, its ascending order and its descending order."""
    binned_auc = _score_codes(_assign_bins(numbers, labels), labels).auc or 0
    distinct, ranks = np.unique(numbers, return_inverse=True)
    rank_auc = (
        BinaryMetrics.from_logits(ranks / len(distinct), labels, np.ones(len(labels))).auc or 0.5
    )
    return max(binned_auc, rank_auc, 1 - rank_auc)


def _get_holdout_mask(row_count: int) -> np.ndarray:
    return np.arange(row_count) % 3 == 0


def _assign_bins(numbers: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns each row's bin, from edges fitted outside the holdout. Bin 0 is missing."""
    is_fitted = np.isfinite(numbers) & ~_get_holdout_mask(len(numbers))
    weights = np.ones(is_fitted.sum())
    edges = compute_supervised_edges(numbers[is_fitted], labels[is_fitted], weights, _BIN_COUNT)
    return np.where(np.isnan(numbers), 0, 1 + np.searchsorted(edges, numbers, side="right"))


def _score_codes(codes: np.ndarray, labels: np.ndarray) -> BinaryMetrics:
    """Scores target encoding: predicts each holdout row by its code's smoothed label rate."""
    is_holdout = _get_holdout_mask(len(codes))
    prior = (labels.sum() + 1) / (len(labels) + 2)
    positives = np.bincount(codes, np.where(is_holdout, 0, labels))
    counts = np.bincount(codes, ~is_holdout)
    rates = ((positives + _PRIOR_STRENGTH * prior) / (counts + _PRIOR_STRENGTH))[codes[is_holdout]]
    return BinaryMetrics.from_logits(
        np.log(rates / (1 - rates)), labels[is_holdout], np.ones(len(rates))
    )
