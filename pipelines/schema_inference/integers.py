"""Distinguishes integer ids and category codes from quantities."""

import numpy as np
import pyarrow.compute as pc

from pipelines.schema_inference import names
from pipelines.schema_inference.column_sample import ColumnSample

_MAX_FEW_CODES = 12
_MIN_IDS_TO_COMPARE = 40
_MIN_LOG_LOSS_GAIN = 10


def are_ids(name: str, column: ColumnSample, log_loss_gain: float) -> bool:
    """Whether a column of integers identifies things.

    `log_loss_gain` is how much better its tokens predict the label than its bins do. Bins lose
    the differences between adjacent ids, but preserve the effect of a quantity.
    """
    assert column.numbers is not None
    is_padded_or_long = pc.match_substring_regex(column.values, r"^(0\d+|\d{16,})$")
    if names.suggests_id(name) or is_padded_or_long.true_count:
        return True
    if names.suggests_quantity(name):
        return False
    if _are_scattered(column.numbers[np.isfinite(column.numbers)]):
        return True
    return bool(
        len(column.values) > _MIN_IDS_TO_COMPARE
        and log_loss_gain > _MIN_LOG_LOSS_GAIN
        and not _has_smooth_histogram(column.numbers)
        and (column.numbers == 0).mean() < 0.5
    )


def are_codes(name: str, numbers: np.ndarray, labels: np.ndarray) -> bool:
    """Whether integers are category codes, so that their order is not meaningful."""
    if names.suggests_quantity(name):
        return False
    if names.suggests_code(name):
        return True
    is_known = np.isfinite(numbers)
    numbers = numbers[is_known]
    labels = labels[is_known]
    values, indices, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    # A count grows rarer as it rises from 0 or 1.
    is_count = values[0] in (0, 1) and counts[:2].max() == counts.max()
    if len(values) <= _MAX_FEW_CODES:
        return len(values) > 2 and not (is_count and (np.diff(counts[1:]) <= 0).all())
    if values[-1] - values[1] < values[1] / 100:  # Such as 100084, beside -1 for none.
        return True
    if is_count or _has_smooth_histogram(numbers):
        return False
    # Neighboring values of a quantity have similar label rates, and neighboring codes do not.
    rates = np.bincount(indices, labels) / counts
    chi_squared = (np.diff(rates) ** 2 / (1 / counts[1:] + 1 / counts[:-1])).sum() / labels.var()
    return bool(chi_squared > 1.5 * len(values) and len(values) < len(numbers) / 10)


def _are_scattered(numbers: np.ndarray) -> bool:
    """Whether a few large, unround values recur, with wide gaps that a quantity would fill."""
    values = np.unique(numbers)
    return bool(
        2 < len(values) < len(numbers) / 20
        and np.quantile(values, 0.1) >= 10_000
        and np.ptp(values) > 100 * len(values)
        and np.isin(values % 10, (0, 9)).mean() < 0.5
    )


def _has_smooth_histogram(numbers: np.ndarray) -> bool:
    """Whether neighboring numbers are about equally common, as years are and ids are not."""
    log_counts = np.log(np.unique(numbers, return_counts=True)[1])
    return bool(np.diff(log_counts).var() < log_counts.var() / 2)
