"""Clicks and conversions: a label of 0 or 1, or a fraction of impressions, and the log loss."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from ffm_model.config.errors import FfmError
from ffm_model.config.manifest import Split
from ffm_model.config.sections import Label, normalize_name
from ffm_model.decoding.cells import as_numbers, as_text
from ffm_model.decoding.labels import Outcomes, read_weights
from ffm_model.decoding.numbers import parse_numbers
from ffm_model.decoding.raw import RawBlock
from ffm_model.decoding.row_errors import RowErrors
from ffm_model.decoding.tokens import normalize_cells
from ffm_model.models.kernel_loss import LOG_LOSS, KernelLoss
from ffm_model.models.links import InverseLink
from ffm_model.models.metrics import BinaryMetrics, Metrics
from ffm_model.models.tasks.base import Task

# A smaller validation set can have only one class by chance.
_MIN_ROWS_FOR_BOTH_CLASSES = 30


class Binary(Task):
    """Predicts the probability of a positive. Labels are fractions of positives, from 0 to 1."""

    output_name = "probability"
    loss_name = "log_loss"
    is_binary = True

    @property
    def kernel_loss(self) -> KernelLoss | None:
        # A subclass that overrides the loss is not what the kernel computes.
        return LOG_LOSS if type(self).loss is Binary.loss else None

    def read_labels(self, raw: RawBlock, label: Label, row_errors: RowErrors) -> Outcomes:
        if label.soft:
            fractions = as_numbers(raw.columns[label.column], label.column, row_errors, raw.decimal)
            reason = f"the label {label.column!r} is not a number from 0 to 1"
            row_errors.reject_rows(
                ~((fractions >= 0) & (fractions <= 1)), reason, pa.array(fractions)
            )
            return Outcomes(np.where(row_errors.usable, fractions, 0), np.ones(len(fractions)))
        if not label.impressions:
            column = as_text(raw.columns[label.column], label.column, row_errors)
            return _read_classes(column, label, row_errors, raw.decimal)
        clicks = read_weights(raw, label.column, row_errors)
        impressions = read_weights(raw, label.impressions, row_errors)
        reason = f"{label.column!r} is more than {label.impressions!r}"
        row_errors.reject_rows(clicks > impressions, reason, pa.array(clicks))
        labels = clicks / np.where(impressions > 0, impressions, 1)
        return Outcomes(labels, impressions, impressions=impressions)

    def loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """Returns each row's log loss.

        This is log(1 + exp(-y z)) for labels y of -1 and 1. It is also two-class softmax
        cross-entropy, with z the difference of the two logits.
        """
        return tf.math.softplus(logits) - targets * logits

    @property
    def inverse_link(self) -> InverseLink:
        return InverseLink("sigmoid")

    def get_constant_logit(self, mean_label: float) -> float:
        return math.log(mean_label / (1 - mean_label))

    def get_baseline_gradient(self, mean_label: float) -> float:
        return 2 * mean_label * (1 - mean_label)

    def check_split(self, split: Split, role: str, label: Label) -> None:
        needs_both_classes = role == "training" or split.rows >= _MIN_ROWS_FOR_BOTH_CLASSES
        if needs_both_classes and not 0 < split.positive_rate < 1:
            raise FfmError(
                f"The {role} rows have only one class: all {split.rows:,} are "
                f"{'positive' if split.positive_rate else 'negative'}. Check the label column "
                f"{label.column!r}, or give rows of both classes. To recommend from positives "
                "alone, remove the label and set `task: retrieval`."
            )

    def compute_binning_targets(self, labels: np.ndarray) -> np.ndarray:
        return np.minimum(labels, 1)  # A corrected delayed label can exceed 1.

    def compute_metrics(
        self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> Metrics:
        return BinaryMetrics.from_logits(logits, labels, weights)

    def merge(self, parts: Iterable[Any]) -> Metrics:
        return BinaryMetrics.merge(parts)

    def compute_log_likelihood_ratio(self, loss: float, reference_loss: float) -> float:
        return loss - reference_loss


def _read_classes(
    column: pa.DictionaryArray, label: Label, row_errors: RowErrors, decimal: str | None
) -> Outcomes:
    """Classifies each distinct value of the label column, and rejects unrecognized ones."""
    texts = _normalize_texts(column.dictionary)
    negative_values: frozenset[int] = frozenset()
    if label.positive:
        is_positive = np.isin(texts, _normalize_texts(pa.array(label.positive)))
        is_negative = np.isin(texts, _normalize_texts(pa.array(label.negative)))
        problem = "is not listed under the label's `positive` or `negative`"
    else:
        numbers, _ = parse_numbers(column.dictionary, decimal)
        is_positive = numbers == 1
        is_negative = (numbers == 0) | (numbers == -1)
        negative_values = frozenset(map(int, numbers[is_negative]))
        problem = (
            "is not 0/1, -1/1 or true/false; name its values, as in "
            f"`label: {{column: {label.column}, positive: [yes], negative: [no]}}`, or give it "
            "`soft: true`, or set `task: regression`"
        )
    is_unknown = ~is_positive & ~is_negative
    row_errors.reject_cells(
        is_unknown & (texts == ""), f"the label {label.column!r} is missing", column
    )
    row_errors.reject_cells(is_unknown, f"the label {label.column!r} {problem}", column)
    labels = is_positive[column.indices.to_numpy()].astype(np.float64)
    return Outcomes(labels, np.ones(len(column)), negative_values)


def _normalize_texts(texts: pa.Array) -> np.ndarray:
    return np.array([normalize_name(text) for text in normalize_cells(texts).to_pylist()], object)
