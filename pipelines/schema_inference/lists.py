"""Recognizes text cells that hold several values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.packing import NUMBER_PATTERN
from ffm_model.decoding.tokens import split_cells

_SEPARATORS = "|;,^\x01\x02 "
# More distinct fractions than this are measurements, and not tokens such as half-star ratings.
_MAX_FRACTIONAL_TOKENS = 100
_MAX_CELLS_TO_SPLIT = 1000


def find_separator(values: pa.Array) -> str | None:
    """Returns the separator of the distinct cells `values`, if they are lists of tokens."""
    return next((separator for separator in _SEPARATORS if _is_separator(values, separator)), None)


def is_float_vector(values: pa.Array) -> bool:
    """Whether the distinct cells `values` are lists of real numbers, such as embeddings."""
    values = pc.replace_substring_regex(values[:_MAX_CELLS_TO_SPLIT], r"[\[\]{}()\s|;,^]+", " ")
    items, _ = split_cells(values, " ")
    is_number = pc.match_substring_regex(items, f"(?i)^({NUMBER_PATTERN}|nan)$")
    if len(items) < 1.5 * len(values) or not pc.all(is_number).as_py():
        return False
    distinct = pc.unique(items)
    fraction_count = pc.match_substring_regex(distinct, r"\.\d|[eE]-").true_count
    precise_count = pc.match_substring_regex(distinct, r"\.\d{3}").true_count
    if 2 * fraction_count <= len(distinct):
        return False
    return fraction_count > _MAX_FRACTIONAL_TOKENS or 2 * precise_count > len(distinct)


def _is_separator(values: pa.Array, separator: str) -> bool:
    tokens, cell_indices = split_cells(values, separator)
    if len(tokens) <= 1.1 * len(values):
        return False
    vocabulary_size = len(pc.unique(tokens))
    uses_per_token = len(tokens) / vocabulary_size
    if separator == " ":
        return uses_per_token > 2.5 and vocabulary_size < len(values)
    if uses_per_token > 1.5 and (separator == "|" or vocabulary_size < len(values)):
        return True
    # With few distinct cells or many distinct tokens, the evidence is that lengths vary. Prose has
    # a space after its punctuation, and a comma may be part of a number.
    has_varied_lengths = np.ptp(np.bincount(cell_indices, minlength=len(values))) > 0
    is_prose = pc.match_substring(values, separator + " ").true_count > 0
    return bool(has_varied_lengths and not is_prose and (separator != "," or uses_per_token > 1.2))
