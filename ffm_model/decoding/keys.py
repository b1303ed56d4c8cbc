"""The canonical form of a lookup table's keys, in Arrow for training and in TensorFlow for scoring.

A key is its columns' tokens, in Unicode's form NFD, joined by UNIT_SEPARATOR. It is missing if any
of them is empty.
"""

import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from ffm_model.decoding.string_ops import decompose_unicode, normalize_tensor
from ffm_model.decoding.tokens import normalize_cells


def normalize_key_cells(cells: pa.Array) -> pa.Array:
    """Returns strings as the parts of keys."""
    tokens = normalize_cells(cells)
    return pc.utf8_normalize(tokens, "NFD") if pc.string_is_ascii(tokens).false_count else tokens


def normalize_key_tensor(cells: tf.Tensor) -> tf.Tensor:
    """As `normalize_key_cells`, for strings [cells]."""
    return decompose_unicode(normalize_tensor(cells))
