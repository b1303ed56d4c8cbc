"""Lets the bins of a numeric field learn from each other, for `--smooth`.

In training, a bin stands for three features: its own, one that it shares with the neighbours
whose labels look alike, and one for the whole field, whose value rises with the bin's rank.
Their weighted sum then becomes the bin's weights, so the exported model is a plain one.
"""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ffm_model.config.features import RESERVED_FEATURE_COUNT
from ffm_model.config.rows import Rows, make_rows
from ffm_model.models.bins import compute_min_entropy_edges
from ffm_model.models.weights import (
    get_pair_scale,
    make_factorization_parameters,
    make_factorization_weights,
)
from ffm_model.training.backends.base import Backend
from ffm_model.training.optimizer import TrainingState, make_initial_accumulators

_BIN_VALUE = 0.4
_GROUP_VALUE = 1.0
_TREND_VALUE = 0.35

_get_arrays = operator.itemgetter("bias", "linear", "latent")


@dataclasses.dataclass(frozen=True)
class SmoothingBasis:
    """The `ids` and `values`, [num_features, 3], of the features that stand for each plain one.

    The first of the three is its own. A value of 0 marks one that it does not have.
    """

    ids: np.ndarray
    values: np.ndarray
    fields: np.ndarray
    field_sizes: list[int]

    @classmethod
    def from_sample(
        cls, field_sizes: Sequence[int], is_binned: Sequence[bool], sample: Rows
    ) -> "SmoothingBasis":
        """Groups the bins by their labels in a sample of the training rows."""
        lengths = np.diff(sample.compute_row_offsets())
        labels = np.repeat(sample.labels, lengths)
        weights = np.repeat(sample.weights, lengths)
        ids = []
        values = []
        sizes = list(field_sizes)
        for field, size in enumerate(field_sizes):
            field_ids = np.repeat(np.arange(size, dtype=np.int32)[:, None], 3, axis=1)
            field_values = np.tile(np.array([1, 0, 0], np.float32), (size, 1))
            bins = sample.ids - sum(field_sizes[:field]) - RESERVED_FEATURE_COUNT
            is_bin = (bins >= 0) & (bins < size - RESERVED_FEATURE_COUNT)
            if is_binned[field] and len(np.unique(bins[is_bin])) > 2:
                bins = bins[is_bin]
                edges = compute_min_entropy_edges(bins, labels[is_bin], weights[is_bin], size)
                field_ids[RESERVED_FEATURE_COUNT:, 1] = size + np.searchsorted(
                    edges, np.arange(size - RESERVED_FEATURE_COUNT), "right"
                )
                field_ids[RESERVED_FEATURE_COUNT:, 2] = size + len(edges) + 1
                counts = np.bincount(bins, minlength=size - RESERVED_FEATURE_COUNT)
                ranks = np.cumsum(counts) - counts / 2 - len(bins) / 2
                field_values[RESERVED_FEATURE_COUNT:] = _BIN_VALUE, _GROUP_VALUE, 0
                field_values[RESERVED_FEATURE_COUNT:, 2] = _TREND_VALUE * ranks / ranks[bins].std()
                sizes[field] += len(edges) + 2
            ids.append(field_ids + sum(sizes[:field]))
            values.append(field_values)
        fields = np.repeat(np.arange(len(sizes)), field_sizes)
        return cls(np.concatenate(ids), np.concatenate(values), fields, sizes)

    def expand_rows(self, rows: Rows) -> Rows:
        """Returns the rows with each feature replaced by those that stand for it."""
        num_fields = len(self.field_sizes)
        values = self.values[rows.ids]
        present = values != 0
        counts = present.sum(axis=1)
        if len(rows.values):
            values *= rows.values[:, None]
        if len(rows.counts):
            cell_sizes = rows.counts.ravel().astype(np.int64)
            counts = np.add.reduceat(counts, np.cumsum(cell_sizes) - cell_sizes)
        arrays = {"ids": self.ids[rows.ids][present], "values": values[present], "counts": counts}
        return make_rows(num_fields, labels=rows.labels, weights=rows.weights, **arrays)

    def distribute_totals(self, totals: np.ndarray, scales: np.ndarray | int = 1) -> np.ndarray:
        """Adds each plain feature's total, times `scales`, to the features that stand for it."""
        contributions = totals[:, None] * (self.values != 0) * scales
        return np.bincount(self.ids.ravel(), contributions.ravel(), sum(self.field_sizes))

    @property
    def _initial_accumulators(self) -> tuple[np.ndarray, ...]:
        return _get_arrays(
            make_initial_accumulators(make_factorization_parameters(0, 0), len(self.field_sizes), 1)
        )[1:]

    def expand_state(self, state: TrainingState) -> TrainingState:
        """Returns a state that scores expanded rows as `state` scores plain ones."""
        (bias, *tables), (bias_accumulator, *accumulators) = map(_get_arrays, state)
        size = sum(self.field_sizes)
        bin_values = self.values[:, 0]
        lifted = [np.zeros((size, *table.shape[1:]), np.float32) for table in tables]
        for target, table in zip(lifted, tables, strict=True):
            target[self.ids[:, 0]] = (table.T / bin_values).T
        lifted_accumulators = (
            (initial + self.distribute_totals(accumulator - initial, self.values**2)).astype(
                np.float32
            )
            for accumulator, initial in zip(accumulators, self._initial_accumulators, strict=True)
        )
        return TrainingState(
            make_factorization_weights(bias, *lifted),
            make_factorization_weights(bias_accumulator, *lifted_accumulators),
        )

    def collapse_state(self, state: TrainingState) -> TrainingState:
        """Undoes `lift`, for a state that has been trained since."""
        (bias, linear, latent), (bias_accumulator, *accumulators) = map(_get_arrays, state)
        plain = latent[self.ids[:, 0]]
        bins = np.flatnonzero(self.values[:, 1])
        parts = latent[self.ids[bins]] * self.values[bins, :, None, None]  # [bins, 3, slots, k]
        plain[bins] = parts.sum(axis=1)
        linear = (linear[self.ids] * self.values).sum(axis=1)
        slots = latent.shape[1]
        if slots:  # The three pair with each other, which adds a constant.
            same_field_vectors = parts[
                np.arange(len(bins)), :, self.fields[bins] % slots
            ]  # [bins, 3, k]
            pairs = (same_field_vectors * np.roll(same_field_vectors, 1, axis=1)).sum(axis=(1, 2))
            linear[bins] += pairs * get_pair_scale(len(self.field_sizes))
        plain_accumulators = (
            initial + (accumulator[self.ids[:, 0]] - initial) / self.values[:, 0] ** 2
            for accumulator, initial in zip(accumulators, self._initial_accumulators, strict=True)
        )
        return TrainingState(
            make_factorization_weights(bias, linear, plain),
            make_factorization_weights(bias_accumulator, *plain_accumulators),
        )


class SmoothBackend:
    """A back end that holds a lifted state, takes plain rows, and finishes with a plain state."""

    def __init__(self, backend: Backend, basis: SmoothingBasis) -> None:
        self._backend = backend
        self._basis = basis
        # Expanding takes several times the records' size.
        self.buffer_bytes = backend.buffer_bytes // 4
        self.window_bytes = backend.window_bytes // 4

    def load(self, rows: Rows) -> Any:
        return self._backend.load(self._basis.expand_rows(rows))

    def finish(self) -> TrainingState:
        return self._basis.collapse_state(self._backend.finish())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)
