"""Decoded labels and weights."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ffm_model.decoding.cells import as_numbers
from ffm_model.decoding.raw import RawBlock
from ffm_model.decoding.row_errors import RowErrors

_MAX_WEIGHT = 1e15


class Outcomes(NamedTuple):
    """Each row's label and its weight, which includes its `impressions`.

    `negatives` holds which of 0 and -1 stood for a negative. A file with both has three classes.
    """

    labels: np.ndarray
    weights: np.ndarray
    negatives: frozenset[int] = frozenset()
    impressions: np.ndarray | None = None


def read_weights(raw: RawBlock, name: str, row_errors: RowErrors) -> np.ndarray:
    """Reads a column of weights or counts."""
    numbers = as_numbers(raw.columns[name], name, row_errors, raw.decimal)
    is_valid = (numbers >= 0) & (numbers <= _MAX_WEIGHT)
    reason = f"{name!r} is not a number from 0 to {_MAX_WEIGHT:g}"
    row_errors.reject_rows(~is_valid, reason, pa.array(numbers))
    return np.where(is_valid, numbers, 0)
