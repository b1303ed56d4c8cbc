"""Finds a spreadsheet's total and subtotal rows, by their arithmetic rather than their caption.

In a regression or among weighted rows, such a row is valid input that outweighs all the others.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ffm_model.config.schema import Schema
from ffm_model.decoding.block import Block
from ffm_model.models.tasks.base import create_task

# A spreadsheet sums its values before it rounds them for export.
_RELATIVE_TOLERANCE = 1e-3
# A value equals the sum of fewer nonzero values too often by chance.
_MIN_SUMMED_VALUES = 5
# A value that exceeds every other by this factor is seldom their sum by chance. It may be in any
# row rather than the first or last, and has a wider tolerance.
_MIN_DOMINANCE = 5
_DOMINANT_TOLERANCE = 1e-2


class ColumnSummary(NamedTuple):
    """Summarizes one block's values of a column that a spreadsheet would sum.

    Attributes:
        total: Their sum.
        nonzero_count: The number that are not 0.
        largest: The one of the largest magnitude, which has `largest_index`.
        second_magnitude: The largest magnitude among the others.
        reject: How to report the row of `largest`, or None if it cannot be a total.
    """

    total: float
    nonzero_count: int
    largest: float
    largest_index: int
    second_magnitude: float
    reject: dict[str, Any] | None = None


def get_summed_columns(block: Block, schema: Schema) -> dict[str, np.ndarray]:
    """Returns the label, impression and weight columns in which a total would be valid."""
    if schema.label.impressions:
        return {schema.label.impressions: block.impressions}
    columns = {}
    if schema.label.column and not create_task(schema).is_binary:
        columns[schema.label.column] = block.labels
    if schema.weight:
        columns[schema.weight] = block.weights
    return columns


def summarize_column(values: np.ndarray) -> ColumnSummary:
    """Summarizes one or more values."""
    magnitudes = np.abs(values)
    index = int(magnitudes.argmax())
    magnitudes[index] = 0
    return ColumnSummary(
        total=float(values.sum()),
        nonzero_count=int(np.count_nonzero(values)),
        largest=float(values[index]),
        largest_index=index,
        second_magnitude=float(magnitudes.max()),
    )


def may_hold_total(values: np.ndarray, summary: ColumnSummary) -> bool:
    """Whether a block's largest value could be its file's total."""
    if abs(summary.largest) <= summary.second_magnitude:
        return False
    has_both_signs = values.min() < 0 < values.max()
    other_total = abs(summary.total - summary.largest)
    return bool(has_both_signs or abs(summary.largest) >= other_total * (1 - _DOMINANT_TOLERANCE))


def find_total_block(
    summaries: Sequence[ColumnSummary], last_index: int, rejected_count: int
) -> int | None:
    """Returns the index of the block whose largest value is the sum of a file's other values.

    Args:
        summaries: Those of the file's blocks, in order.
        last_index: The index of the last row in the last block.
        rejected_count: The file's rejected rows, whose unknown values a total includes.
    """
    magnitudes = [abs(summary.largest) for summary in summaries]
    block_index = int(np.argmax(magnitudes))
    candidate = summaries[block_index]
    magnitude = magnitudes.pop(block_index)
    second_magnitude = max([candidate.second_magnitude, *magnitudes])
    other_count = sum(summary.nonzero_count for summary in summaries) - 1
    if other_count < _MIN_SUMMED_VALUES or magnitude <= second_magnitude:
        return None
    other_total = sum(summary.total for summary in summaries) - candidate.largest
    tolerance = _RELATIVE_TOLERANCE * magnitude
    position = (block_index, candidate.largest_index)
    if magnitude >= _MIN_DOMINANCE * second_magnitude:
        tolerance = _DOMINANT_TOLERANCE * magnitude
        tolerance += 3 * rejected_count * abs(other_total) / other_count
    elif position not in ((0, 0), (len(summaries) - 1, last_index)):
        return None
    return block_index if abs(candidate.largest - other_total) <= tolerance else None


def find_subtotals(values: np.ndarray) -> list[int]:
    """Returns the indices of values that each sum the values since the previous one.

    They count as subtotals only if they partition all the values, apart from a last grand total.
    """
    if not len(values) or values.min() < 0:
        return []
    prefix_sums = np.concatenate([[0], np.cumsum(values)])
    for last_index in (len(values) - 1, len(values) - 2):
        indices = _trace_subtotals(values, prefix_sums, last_index)
        summed_count = np.count_nonzero(values[: last_index + 1]) - len(indices)
        if len(indices) > 1 and summed_count >= _MIN_SUMMED_VALUES * len(indices):
            return indices[::-1]
    return []


def _trace_subtotals(values: np.ndarray, prefix_sums: np.ndarray, index: int) -> list[int]:
    """Follows subtotals back from `index`. Returns none unless they reach the first value."""
    indices = []
    while index >= 0:
        tolerance = _RELATIVE_TOLERANCE * values[index]
        expected_prefix = prefix_sums[index] - values[index]
        start = int(np.searchsorted(prefix_sums, expected_prefix - tolerance))
        if start >= index or prefix_sums[start] > expected_prefix + tolerance:
            return []
        indices.append(index)
        index = start - 1
    return indices
