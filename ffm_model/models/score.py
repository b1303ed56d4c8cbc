"""The factorization models' score: the definition that every other scorer is tested against.

    logit = bias + sum_i w[i] x[i] + scale * sum_{i<j} dot(V[i, f(j)], V[j, f(i)]) x[i] x[j]

Here i and j are a row's features, x[i] is a feature's value and f(i) its field. The `entries`
axis lists every feature of every row of a batch, row by row and then field by field.
"""

import dataclasses
from typing import Self

import numpy as np
import tensorflow as tf

from ffm_model.config.rows import Rows
from ffm_model.models.weights import Weights, get_pair_scale


@dataclasses.dataclass(frozen=True)
class RowMajorBatch:
    """Encoded rows as tensors, in row-major order.

    Attributes:
        ids: int [entries] feature ids.
        values: float32 [entries], or None if all are 1.
        segment_ids: int [entries] `row * num_fields + field`, or None if every field has one
            feature.
        num_rows: The size of the `batch` axis.
        num_fields: The size of the `num_fields` axis.
    """

    ids: tf.Tensor
    values: tf.Tensor | None
    segment_ids: tf.Tensor | None
    num_rows: tf.Tensor | int
    num_fields: int

    @classmethod
    def from_rows(cls, rows: Rows) -> Self:
        """Converts NumPy arrays to tensors."""
        counts = rows.counts.ravel()
        segment_ids = None
        if len(counts):
            segment_ids = tf.constant(np.repeat(np.arange(len(counts)), counts))
        values = tf.constant(rows.values) if len(rows.values) else None
        return cls(tf.constant(rows.ids), values, segment_ids, rows.num_rows, rows.counts.shape[1])

    def multiply_by_values(self, gathered: tf.Tensor) -> tf.Tensor:
        """Multiplies [entries, ...] by each entry's value."""
        if self.values is None:
            return gathered
        return gathered * tf.reshape(self.values, [-1] + [1] * (len(gathered.shape) - 1))

    def pool(self, entries: tf.Tensor) -> tf.Tensor:
        """Sum-pools [entries, ...] within each field, to [batch, num_fields, ...]."""
        if self.segment_ids is not None:
            segment_count = self.num_rows * self.num_fields
            entries = tf.math.unsorted_segment_sum(entries, self.segment_ids, segment_count)
        return tf.reshape(entries, [self.num_rows, self.num_fields, *entries.shape[1:]])


def compute_logits(weights: Weights, batch: RowMajorBatch) -> tf.Tensor:
    """Returns float32 [batch] logits."""
    gathered = {name: tf.gather(weights[name], batch.ids) for name in ("linear", "latent")}
    return score_gathered(weights | gathered, batch)


def score_gathered(gathered: Weights, batch: RowMajorBatch) -> tf.Tensor:
    """Returns float32 [batch] logits, given `linear` [entries] and `latent` [entries, slots, k]."""
    linear_terms = batch.pool(batch.multiply_by_values(gathered["linear"]))  # [batch, num_fields]
    logits = gathered["bias"] + tf.reduce_sum(linear_terms, axis=1)
    slot_count = gathered["latent"].shape[1]
    if slot_count == 0:
        return logits
    if slot_count == 1:
        return logits + _sum_fm_pairs(gathered["latent"][:, 0], batch)
    return logits + tf.reduce_sum(compute_pair_terms(gathered["latent"], batch), axis=[1, 2])


def _sum_fm_pairs(latent: tf.Tensor, batch: RowMajorBatch) -> tf.Tensor:
    """Returns an FM's pair sum [batch] by Rendle's identity, (|sum v|^2 - sum |v|^2) / 2."""
    vectors = batch.multiply_by_values(latent)  # [entries, k]
    square_of_sum = tf.reduce_sum(batch.pool(vectors), axis=1) ** 2
    sum_of_squares = tf.reduce_sum(batch.pool(vectors**2), axis=1)
    pair_sum = tf.reduce_sum(square_of_sum - sum_of_squares, axis=1)
    return pair_sum * (get_pair_scale(batch.num_fields) / 2)


def compute_pair_terms(latent: tf.Tensor, batch: RowMajorBatch) -> tf.Tensor:
    """Returns each field pair's term of the logit, [batch, num_fields, num_fields].

    `latent` is [entries, num_fields, k]. With S[f] the sum of x[i] V[i] over field f's features,
    [f, g] and [g, f] each hold half of dot(S[f][g], S[g][f]). The diagonal holds the pairs within
    one field. Pooling first makes the cost linear in the number of a row's features.
    """
    vectors = batch.multiply_by_values(latent)
    pooled = batch.pool(vectors)  # [batch, num_fields, num_fields, k]
    dots = tf.reduce_sum(pooled * tf.transpose(pooled, [0, 2, 1, 3]), axis=3)
    identity = np.eye(batch.num_fields, dtype=np.float32)
    if batch.segment_ids is None:
        dots *= 1 - identity
    else:  # Subtract each feature's product with itself.
        entry_fields = batch.segment_ids % batch.num_fields
        same_field_vectors = tf.gather(vectors, entry_fields, batch_dims=1)  # [entries, k]
        dots -= batch.pool(tf.reduce_sum(same_field_vectors**2, axis=1))[:, :, None] * identity
    return dots * (get_pair_scale(batch.num_fields) / 2)
