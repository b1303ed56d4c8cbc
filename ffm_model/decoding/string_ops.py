"""String operations for the transform graph."""

import functools
import unicodedata
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import tensorflow as tf

from ffm_model.decoding.tokens import NEEDS_NORMALIZATION, NORMALIZATION_RULES

_MAX_DECOMPOSITION_LENGTH = 4
_FINGERPRINT_CHUNK_SIZE = 1 << 16


def normalize_tensor(cells: tf.Tensor) -> tf.Tensor:
    """Applies the token rules to strings [cells]."""
    return rewrite_matches(cells, NEEDS_NORMALIZATION, NORMALIZATION_RULES)


def rewrite_matches(
    cells: tf.Tensor, cell_pattern: str, rules: Iterable[tuple[str, str]]
) -> tf.Tensor:
    """Applies pairs of a pattern and its replacement to the cells that `cell_pattern` matches."""

    def apply_rules(matches: tf.Tensor) -> tf.Tensor:
        for pattern, replacement in rules:
            matches = tf.strings.regex_replace(matches, pattern, replacement)
        return matches

    return convert_matches(cells, cell_pattern, apply_rules, cells)


def decompose_unicode(texts: tf.Tensor) -> tf.Tensor:
    """Returns strings [cells] in Unicode's form NFD, for which TensorFlow has no operation."""
    return convert_matches(texts, r"(?s).*[^\x00-\x7f].*", _decompose_non_ascii, texts)


def _decompose_non_ascii(texts: tf.Tensor) -> tf.Tensor:
    """Applies canonical decomposition, and then canonical ordering."""
    tables = _build_unicode_tables()
    row_splits, code_points = tf.raw_ops.UnicodeDecode(input=texts, input_encoding="UTF-8")
    is_composed, decompositions = _look_up(tables.composed, tables.decompositions, code_points)
    unchanged = tf.pad(code_points[:, None] + 1, [[0, 0], [0, _MAX_DECOMPOSITION_LENGTH - 1]])
    padded = tf.where(is_composed[:, None], decompositions, unchanged)
    present = tf.where(padded > 0)
    code_points = tf.gather_nd(padded, present) - 1
    row_splits = tf.searchsorted(present[:, 0], row_splits, out_type=tf.int64)

    # The marks after each letter are sorted by combining class.
    is_mark, combining_classes = _look_up(tables.marks, tables.combining_classes, code_points)
    starts_string = tf.math.bincount(tf.cast(row_splits, tf.int32))[:-1] > 0
    letter_indices = tf.cumsum(tf.cast(~is_mark | starts_string, tf.int64))
    sort_keys = letter_indices * 256 + tf.where(is_mark, combining_classes, 0)
    code_points = tf.gather(code_points, tf.argsort(sort_keys, stable=True))
    return tf.raw_ops.UnicodeEncode(
        input_values=code_points, input_splits=row_splits, output_encoding="UTF-8"
    )


def _look_up(
    sorted_keys: np.ndarray, values: np.ndarray, queries: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns whether each query is a key, and its value if so."""
    indices = tf.minimum(tf.searchsorted(sorted_keys, queries), len(sorted_keys) - 1)
    return tf.equal(tf.gather(sorted_keys, indices), queries), tf.gather(values, indices)


class _UnicodeTables(NamedTuple):
    """Sorted code points and their values. A decomposition is code points plus 1, padded with 0."""

    composed: np.ndarray
    decompositions: np.ndarray
    marks: np.ndarray
    combining_classes: np.ndarray


@functools.cache
def _build_unicode_tables() -> _UnicodeTables:
    characters = list(map(chr, range(0xC0, 0x30000)))
    composed = [letter for letter in characters if not unicodedata.is_normalized("NFD", letter)]
    decompositions = np.zeros((len(composed), _MAX_DECOMPOSITION_LENGTH), np.int32)
    for row, letter in zip(decompositions, composed, strict=True):
        parts = unicodedata.normalize("NFD", letter)
        row[: len(parts)] = [ord(part) + 1 for part in parts]
    marks = list(filter(unicodedata.combining, characters))
    return _UnicodeTables(
        np.array(list(map(ord, composed)), np.int32),
        decompositions,
        np.array(list(map(ord, marks)), np.int32),
        np.array(list(map(unicodedata.combining, marks)), np.int64),
    )


def fingerprint_tensor(texts: tf.Tensor) -> tf.Tensor:
    """Returns a 63-bit hash of each string, which is the same on every machine."""
    return tf.strings.to_hash_bucket_fast(texts, 2**63 - 1)


def convert_matches(
    cells: tf.Tensor, pattern: str, convert: Callable[[tf.Tensor], tf.Tensor], defaults: tf.Tensor
) -> tf.Tensor:
    """Returns `defaults`, except for `convert` of each cell that the whole pattern matches."""
    matching = tf.where(tf.strings.regex_full_match(cells, pattern))
    return tf.tensor_scatter_nd_update(defaults, matching, convert(tf.gather_nd(cells, matching)))


def split_strings(cells: tf.Tensor, separator: str) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the substrings of the cells [cells], and the int64 index of each one's cell."""
    indices, substrings, _ = tf.raw_ops.StringSplitV2(input=cells, sep=separator)
    return substrings, indices[:, 0]


def fingerprint_array(texts: pa.Array) -> np.ndarray:
    """As `fingerprint`, for Arrow's strings or bytes, of which it copies one chunk at a time."""
    hashes = []
    for start in range(0, len(texts) + 1, _FINGERPRINT_CHUNK_SIZE):
        chunk = texts.slice(start, _FINGERPRINT_CHUNK_SIZE).cast(pa.binary())
        hashes.append(fingerprint_tensor(tf.constant(np.asarray(chunk), tf.string)))
    return np.concatenate(hashes)
