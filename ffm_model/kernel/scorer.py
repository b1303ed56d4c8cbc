"""Scores encoded rows with the kernel."""

from collections.abc import Sequence

import numpy as np

from ffm_model.config.rows import Rows
from ffm_model.kernel._buffers import FeatureTables, StepConstants, ThreadBuffers
from ffm_model.kernel._rows import run_rows
from ffm_model.kernel.table import TableLayout, copy_aligned, pack_table, to_float32_rows
from ffm_model.models.kernel_loss import LOG_LOSS, KernelLoss
from ffm_model.models.weights import Weights, get_pair_scale

FREQUENT_FEATURES = 512


class KernelRows:
    """Rows in the form that the kernel takes."""

    def __init__(self, rows: Rows) -> None:
        # One compiled kernel then serves arrays from any source.
        rows = rows._replace(labels=rows.labels.astype(np.float32, copy=False))
        self.rows = Rows(*(array.view() for array in rows))
        for array in self.rows:
            array.flags.writeable = False
        self.starts = rows.compute_row_offsets()
        self.max_entry_count = int(np.diff(self.starts).max(initial=0))


def make_step_constants(
    shape: TableLayout,
    optimizer_constants: Sequence[float] = (0, 0, 0, 0),
    loss: KernelLoss = LOG_LOSS,
) -> StepConstants:
    """Returns the kernel's constants. Only training needs `optimizer_constants` and `loss`."""
    values = [get_pair_scale(shape.num_fields), *optimizer_constants, *loss]
    return StepConstants(*np.array(values, np.float32))


def make_feature_tables(
    shape: TableLayout, table: np.ndarray, frequent: np.ndarray
) -> FeatureTables:
    """Copies the `frequent` rows contiguously. They stay in the cache, and need no prefetching."""
    ranks = np.full(len(table), -1, np.int16)
    ranks[frequent] = np.arange(len(frequent))
    return FeatureTables(table, ranks, copy_aligned(to_float32_rows(shape, table[frequent])))


class KernelScorer:
    """Scores rows against a table in any thread. A half-precision table's bias is `frequent`."""

    def __init__(self, shape: TableLayout, table: np.ndarray, frequent: np.ndarray) -> None:
        self._shape = shape
        self._tables = make_feature_tables(shape, table, frequent)

    @classmethod
    def from_weights(
        cls, field_sizes: Sequence[int], slots: int, k: int, weights: Weights
    ) -> "KernelScorer":
        """Makes a table of the weights, whose vectors may come in chunks."""
        shape = TableLayout.from_sizes(len(field_sizes), slots, k)
        frequent_per_field = FREQUENT_FEATURES // len(field_sizes)
        # A vocabulary starts with its most frequent tokens.
        indices_in_field = np.concatenate([np.arange(size) for size in field_sizes])
        return cls(
            shape,
            pack_table(shape, **weights),
            np.flatnonzero(indices_in_field < frequent_per_field),
        )

    def score_into(self, prepared: KernelRows, indices: np.ndarray, logits: np.ndarray) -> None:
        """Writes the logits of the rows at `indices` to the same indices of `logits`."""
        if len(indices):
            shape = self._shape
            rows = prepared.rows
            is_half_precision = self._tables.table.shape[1] < shape.row_size
            buffers = ThreadBuffers.allocate(
                shape, prepared.max_entry_count, widens=is_half_precision
            )
            constants = make_step_constants(shape)
            run_rows(
                shape, self._tables, constants, rows, prepared.starts, indices, buffers, logits
            )

    def score(self, rows: Rows) -> np.ndarray:
        """Returns float32 logits."""
        logits = np.empty(rows.num_rows, np.float32)
        self.score_into(KernelRows(rows), np.arange(rows.num_rows), logits)
        return logits
