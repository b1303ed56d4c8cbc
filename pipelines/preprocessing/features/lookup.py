"""One table that maps the tokens of every field to feature ids."""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from ffm_model.config.features import (
    MISSING,
    RESERVED_FEATURE_COUNT,
    UNSEEN,
    Features,
    FieldFeatures,
)
from ffm_model.config.fields import Categorical, Cross, Field
from ffm_model.decoding.string_ops import (
    decompose_unicode,
    fingerprint_array,
    fingerprint_tensor,
    normalize_tensor,
)
from ffm_model.decoding.tokens import list_aliases
from pipelines.runtime.hashing import mix_bits

# With this multiplier, no two pairs of indices below 2^31 have the same key.
_GOLDEN_RATIO_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class FeatureLookup:
    """Looks tokens up by a 63-bit fingerprint, mixed with their field.

    Text vocabulary files would drop a token that holds a line break, and would merge numbers
    that print alike. If `only` names a field, the table holds that field alone.
    """

    def __init__(self, features: Features, only: str | None = None) -> None:
        fields = list(features.schema.fields.items())
        self._offsets = features.offsets[:-1]
        self._salts = mix_bits(np.arange(len(fields), dtype=np.uint64)).view(np.int64)
        self._bucket_counts = np.array(
            [getattr(field, "hash_buckets", 0) or 0 for _, field in fields]
        )
        self._hashes_text = any(isinstance(f, Categorical) and f.hash_buckets for _, f in fields)
        with tf.init_scope():
            keys = [np.array([0])]  # A table cannot be empty.
            ids = [np.array([-1])]
            for index, (name, field) in enumerate(fields):
                if len(features.fields[name].tokens) and only in (None, name):
                    field_keys, indices = _list_keys(field, features.fields[name])
                    keys.append(field_keys.numpy() ^ self._salts[index])
                    ids.append(self._offsets[index] + RESERVED_FEATURE_COUNT + indices)
            entries = tf.lookup.KeyValueTensorInitializer(np.concatenate(keys), np.concatenate(ids))
            self.table = tf.lookup.StaticHashTable(entries, -1)

    def look_up_raw_tokens(self, raw_tokens: tf.Tensor, fields: tf.Tensor) -> tf.Tensor:
        """As `look_up_tokens`, before normalization. That is slow, so only misses go through it."""
        ids = self._look_up(fingerprint_tensor(raw_tokens), fields)
        miss_indices = tf.where(ids < 0)
        retried_ids = self.look_up_tokens(
            normalize_tensor(tf.gather_nd(raw_tokens, miss_indices)),
            tf.gather_nd(fields, miss_indices),
        )
        return tf.tensor_scatter_nd_update(ids, miss_indices, retried_ids)

    def look_up_tokens(self, tokens: tf.Tensor, fields: tf.Tensor) -> tf.Tensor:
        """Returns the int64 id of each normalized token, given the index of its field."""
        offsets = tf.gather(self._offsets, fields)
        ids = self._look_up_or_unseen(fingerprint_tensor(tokens), fields, offsets)
        if self._hashes_text:
            keys = fingerprint_tensor(decompose_unicode(tokens))
            bucket_count = tf.gather(self._bucket_counts, fields)
            ids = tf.where(
                bucket_count > 0,
                offsets + RESERVED_FEATURE_COUNT + keys % tf.maximum(bucket_count, 1),
                ids,
            )
        return tf.where(tf.equal(tokens, ""), offsets + MISSING, ids)

    def look_up_numbers(self, numbers: tf.Tensor, fields: list[int]) -> tf.Tensor:
        """Returns the int64 id of each float64 in [batch, len(fields)]."""
        offsets = self._offsets[fields]
        ids = self._look_up_or_unseen(_compute_number_keys(numbers), fields, offsets)
        return tf.where(tf.math.is_nan(numbers), offsets + MISSING, ids)

    def look_up_cross(self, indices: Iterable[tf.Tensor], field: int) -> tf.Tensor:
        """Returns the int64 ids of a cross, given each part's feature index within its field."""
        keys = _compute_cross_keys(indices)
        offset = self._offsets[field]
        bucket_count = self._bucket_counts[field]
        if bucket_count:  # A product's high bits are the well-mixed ones.
            return offset + RESERVED_FEATURE_COUNT + tf.bitwise.right_shift(keys, 24) % bucket_count
        return self._look_up_or_unseen(keys, field, offset)

    def _look_up_or_unseen(
        self, keys: tf.Tensor, fields: tf.Tensor, offsets: tf.Tensor
    ) -> tf.Tensor:
        ids = self._look_up(keys, fields)
        return tf.where(ids < 0, offsets + UNSEEN, ids)

    def _look_up(self, keys: tf.Tensor, fields: tf.Tensor) -> tf.Tensor:
        return self.table.lookup(tf.bitwise.bitwise_xor(keys, tf.gather(self._salts, fields)))


def _list_keys(field: Field, features: FieldFeatures) -> tuple[tf.Tensor, np.ndarray]:
    """Returns the keys of a vocabulary, and the vocabulary index of each."""
    indices = np.arange(len(features.tokens))
    if isinstance(field, Cross):
        return _compute_cross_keys(features.get_part_indices(len(field.cross)).T), indices
    if not isinstance(field, Categorical):
        return _compute_number_keys(tf.constant(features.tokens.to_numpy())), indices
    aliases, alias_indices = list_aliases(features.tokens)
    keys = np.concatenate([fingerprint_array(features.tokens), fingerprint_array(aliases)])
    return tf.constant(keys), np.concatenate([indices, alias_indices])


def _compute_cross_keys(part_indices: Iterable[tf.Tensor]) -> tf.Tensor:
    keys = tf.constant(0, tf.uint64)
    for indices in part_indices:
        keys = (keys + tf.cast(indices + 1, tf.uint64)) * _GOLDEN_RATIO_MULTIPLIER
    return tf.bitcast(keys, tf.int64)


def _compute_number_keys(numbers: tf.Tensor) -> tf.Tensor:
    # -0.0 and 0.0 have different bit patterns.
    return tf.bitcast(tf.where(tf.equal(numbers, 0), np.float64(0), numbers), tf.int64)
