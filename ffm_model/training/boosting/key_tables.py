"""Target encoding: the count and the smoothed label rate of each value of a key."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ffm_model.config.features import UNSEEN
from ffm_model.config.rows import Rows
from ffm_model.export.tree_scoring import encode_keys, get_feature_indices
from ffm_model.models.trees import ABSENT_STATISTICS, KEY_WIDTH, MAX_INPUT, MID_INPUT
from ffm_model.models.weights import Weights
from ffm_model.training.dataset import Dataset

FOLD_COUNT = 20
# A rate is smoothed towards the mean label, with the weight of this many rows.
_PRIOR_ROWS = 2.0
_COUNT_STEPS_PER_DOUBLING = 16
# Rates are quantized linearly within this many standard deviations, and logarithmically beyond.
_LINEAR_RATE_RANGE = 0.05
_RATE_STEPS = 20
_MAX_ENTRIES = 8_000_000

# The indices of a key's fields, in increasing order.
Key = tuple[int, ...]


class KeyTable(NamedTuple):
    """The totals of every key's values. A warm start adds its rows to them.

    Attributes:
        key_fields: int32 [keys, KEY_WIDTH].
        key_codes: Sorted int64 [entries].
        key_totals: float32 [2, entries], the sums of `compute_row_totals`.
        label_moments: The mean and the standard deviation that labels are standardized by.
    """

    key_fields: np.ndarray
    key_codes: np.ndarray
    key_totals: np.ndarray
    label_moments: np.ndarray

    @classmethod
    def create_empty(cls, keys: Sequence[Key], label_moments: np.ndarray) -> Self:
        """Returns a table that has counted no rows."""
        key_fields = np.array([_pad_key(key) for key in keys], np.int32).reshape(-1, KEY_WIDTH)
        return cls(key_fields, np.zeros(0, np.int64), np.zeros((2, 0), np.float32), label_moments)

    @classmethod
    def from_arrays(cls, weights: Weights, accumulators: Weights) -> Self:
        """Inverts `to_weights` and `to_accumulators`."""
        return cls(
            weights["key_fields"],
            weights["key_codes"][:-1],
            accumulators["key_totals"],
            accumulators["label_moments"],
        )

    def to_weights(self) -> Weights:
        """Returns the arrays that scoring reads."""
        return {
            "key_fields": self.key_fields,
            "key_codes": np.append(self.key_codes, np.iinfo(np.int64).max),
            "key_statistics": np.vstack([quantize_totals(*self.key_totals), ABSENT_STATISTICS]),
        }

    def to_accumulators(self) -> Weights:
        """Returns the arrays that only `add_rows` needs."""
        return {"key_totals": self.key_totals, "label_moments": self.label_moments}

    def add_rows(self, data: Dataset, rows: Rows) -> Self:
        """Returns the table with `rows` counted too, except where a part of a key is unseen."""
        indices = get_feature_indices(rows, data.manifest.field_sizes)
        row_totals = compute_row_totals(data, rows, self.label_moments)
        parts = [(self.key_codes, self.key_totals)]
        for key_index, fields in enumerate(self.key_fields):
            is_seen = (indices[fields] != UNSEEN).all(axis=0)
            codes = encode_keys(indices, fields[None], key_index)[0]
            parts.append(_sum_by_code(codes[is_seen], row_totals[:, is_seen]))
        codes, totals = _sum_by_code(*(np.hstack(arrays) for arrays in zip(*parts, strict=True)))
        if len(codes) > _MAX_ENTRIES:
            kept = np.sort(np.argsort(-totals[0], kind="stable")[:_MAX_ENTRIES])
            codes = codes[kept]
            totals = totals[:, kept]
        return self._replace(key_codes=codes, key_totals=totals)


class FoldedRows(NamedTuple):
    """Training rows, whose statistics come from the rows of the other folds.

    Attributes:
        indices: int32 [fields, rows] feature indices within each field.
        is_seen: [fields, rows], whether the vocabulary would have the feature without that row.
        totals: [2, rows], from `compute_row_totals`.
        folds: [rows], below FOLD_COUNT.
    """

    indices: np.ndarray
    is_seen: np.ndarray
    totals: np.ndarray
    folds: np.ndarray

    def take(self, row_indices: np.ndarray) -> Self:
        """Returns some of the rows."""
        return type(self)(*(array.take(row_indices, axis=-1) for array in self))

    def compute_statistics(self, key: Key) -> np.ndarray:
        """Returns each row's out-of-fold count and rate, as uint8 [rows, 2]."""
        groups, _ = pd.factorize(encode_keys(self.indices, np.array([_pad_key(key)]))[0])
        fold_groups, _ = pd.factorize(groups * FOLD_COUNT + self.folds)
        is_seen = self.is_seen[list(key)].all(axis=0)
        totals = [
            np.bincount(groups, values)[groups] - np.bincount(fold_groups, values)[fold_groups]
            for values in self.totals
        ]
        return quantize_totals(*(np.array(totals, np.float32) * is_seen))


def compute_label_moments(rows: Rows) -> np.ndarray:
    """Returns the weighted mean and standard deviation of the labels."""
    mean = np.average(rows.labels.astype(float), weights=rows.weights)
    variance = np.average((rows.labels - mean) ** 2, weights=rows.weights)
    return np.array([mean, variance**0.5 or 1])


def compute_row_totals(data: Dataset, rows: Rows, label_moments: np.ndarray) -> np.ndarray:
    """Returns [2, rows]: each row's weight, and that times its standardized label."""
    weights = normalize_weights(data, rows)
    mean, standard_deviation = label_moments
    return np.stack([weights, weights * (rows.labels - mean) / standard_deviation])


def normalize_weights(data: Dataset, rows: Rows) -> np.ndarray:
    """Returns the rows' weights, in units of one impression or else of the mean training row."""
    split = data.train.split
    return rows.weights.astype(float) / (
        data.manifest.impression_weight or split.weight / split.rows
    )


def compute_smoothed_rates(counts: np.ndarray, label_sums: np.ndarray) -> np.ndarray:
    """Returns the mean standardized labels, shrunk towards zero."""
    return label_sums / (counts + _PRIOR_ROWS)


def quantize_totals(counts: np.ndarray, label_sums: np.ndarray) -> np.ndarray:
    """Returns the counts and the rates as uint8 [values, 2]. Zeros give ABSENT_STATISTICS."""
    rates = compute_smoothed_rates(counts, label_sums)
    steps = [
        _COUNT_STEPS_PER_DOUBLING * np.log2(1 + counts),
        MID_INPUT + _RATE_STEPS * np.arcsinh(rates / _LINEAR_RATE_RANGE),
    ]
    return np.rint(np.stack(steps, axis=1)).clip(0, MAX_INPUT).astype(np.uint8)


def _pad_key(key: Key) -> Key:
    return key + key[-1:] * (KEY_WIDTH - len(key))


def _sum_by_code(codes: np.ndarray, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted distinct codes, and the sums of `totals` [2, codes] for each."""
    distinct_codes, groups = np.unique(codes, return_inverse=True)
    return distinct_codes, np.array([np.bincount(groups, values) for values in totals], np.float32)
