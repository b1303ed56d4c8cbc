"""The exported layout of the latent vectors, which holds only the field pairs that a model uses.

A feature keeps one vector for each field that its field is paired with, so a pruned pair costs
neither space nor arithmetic. All vectors share one [vectors, k] table. As in `score.py`, S[f][g]
is the sum of x[i] V[i, g] over the features i of field f.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from ffm_model.machine import run_in_chunks
from ffm_model.models.field_major import FieldMajorBatch
from ffm_model.models.weights import allocate_aligned_rows, count_slots, get_pair_scale

_CHUNK_FLOATS = 100_000


@dataclasses.dataclass(frozen=True)
class PairLayout:
    """Locates each feature's vectors in the table of a `linear`, `fm` or `ffm` model."""

    model_type: str
    field_sizes: Sequence[int]
    pairs: Sequence[tuple[int, int]]

    @property
    def slot_count(self) -> int:
        """The number of vectors that each feature has in training."""
        return count_slots(self.model_type, len(self.field_sizes))

    @functools.cached_property
    def slot_mask(self) -> np.ndarray:
        """Whether field f keeps a vector for slot g, [num_fields, slots]."""
        mask = np.full((len(self.field_sizes), self.slot_count), self.model_type == "fm")
        if self.model_type == "ffm":
            left, right = self.pair_fields
            mask[left, right] = True
            mask[right, left] = True
        return mask

    @functools.cached_property
    def pair_fields(self) -> np.ndarray:
        """The left and the right field of each pair, [2, pairs]."""
        return np.array(self.pairs, np.int64).reshape(-1, 2).T

    @functools.cached_property
    def _strides(self) -> np.ndarray:
        """The number of vectors that a feature of each field keeps, [num_fields]."""
        return self.slot_mask.sum(axis=1)

    @functools.cached_property
    def _feature_offsets(self) -> np.ndarray:
        """Each field's first feature id, followed by the number of features."""
        return np.cumsum([0, *self.field_sizes])

    @functools.cached_property
    def _vector_offsets(self) -> np.ndarray:
        """Each field's first row of the table, followed by the number of rows."""
        return np.cumsum([0, *(self.field_sizes * self._strides)])

    @property
    def _scale(self) -> float:
        return get_pair_scale(len(self.field_sizes))

    def count_bytes(self, k: int, half: bool) -> int:
        """Returns the size of the linear weights and the table, which is float16 if `half`."""
        vector_bytes = (2 if half else 4) * k
        return int(4 * self._feature_offsets[-1] + vector_bytes * self._vector_offsets[-1])

    def compress(self, latent: np.ndarray, dtype: type) -> np.ndarray:
        """Converts [num_features, slots, k] to the table, aligned as TensorFlow requires."""
        table = allocate_aligned_rows(self._vector_offsets[-1], latent.shape[2], dtype)
        chunks = list(self._iterate_chunks(table))

        def copy_chunks(chunk_range: slice) -> None:
            for first_id, kept_slots, view in chunks[chunk_range]:
                view[...] = latent[first_id : first_id + len(view)].take(kept_slots, axis=1)

        run_in_chunks(copy_chunks, len(chunks), 4 * _CHUNK_FLOATS)
        return table

    def expand(
        self, table: np.ndarray, feature_mask: np.ndarray | None = None
    ) -> Iterator[np.ndarray]:
        """Yields the table as consecutive chunks [features, slots, k], with pruned pairs zero.

        Given a `feature_mask` [num_features], it yields only the selected features.
        """
        for first_id, kept_slots, vectors in self._iterate_chunks(table):
            if feature_mask is not None:
                vectors = vectors[feature_mask[first_id : first_id + len(vectors)]]
                if not len(vectors):
                    continue
            # Pruned slots read a zero vector, which is appended after the kept ones.
            padded = np.pad(vectors, [(0, 0), (0, 1), (0, 0)])
            sources = np.full(self.slot_count, len(kept_slots))
            sources[kept_slots] = np.arange(len(kept_slots))
            yield padded.take(sources, axis=1).astype(np.float32)

    def get_field_vectors(self, table: np.ndarray, field: int) -> np.ndarray:
        """Returns a view of one field's part of the table, [features, kept slots, k]."""
        vectors = table[self._vector_offsets[field] : self._vector_offsets[field + 1]]
        return vectors.reshape(self.field_sizes[field], self._strides[field], table.shape[1])

    def _iterate_chunks(self, table: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields cache-sized chunks: first feature id, kept slots, view [features, kept, k]."""
        chunk_size = max(1, _CHUNK_FLOATS // max(1, self.slot_count * table.shape[1]))
        for field, field_size in enumerate(self.field_sizes):
            kept_slots = np.flatnonzero(self.slot_mask[field])
            view = self.get_field_vectors(table, field)
            for start in range(0, field_size, chunk_size):
                first_id = self._feature_offsets[field] + start
                yield first_id, kept_slots, view[start : start + chunk_size]

    def pool_vectors(
        self,
        table: tf.Tensor,
        batch: FieldMajorBatch,
        fields: np.ndarray,
        partners: np.ndarray,
        squared: bool = False,
    ) -> tf.Tensor:
        """Returns S[f][g] for each (f, g) of `zip(fields, partners)`, [len(fields), batch, k]."""
        strides = self._strides[fields]
        offsets = self._vector_offsets[fields] - self._feature_offsets[fields] * strides
        if self.model_type == "ffm":
            offsets += self.slot_mask.cumsum(axis=1)[fields, partners] - 1
        return batch.pool_strided(table, fields, strides, offsets, squared)

    def sum_fm_vectors(
        self, table: tf.Tensor, batch: FieldMajorBatch, fields: np.ndarray, squared: bool = False
    ) -> tf.Tensor:
        """Returns the sum of an FM's vectors over `fields`, [batch, k]."""
        return tf.reduce_sum(self.pool_vectors(table, batch, fields, fields, squared), axis=0)

    def compute_pair_terms(
        self, table: tf.Tensor, batch: FieldMajorBatch, pair_fields: np.ndarray
    ) -> tf.Tensor:
        """Returns the logit's term for each pair in `pair_fields` [2, pairs], as [pairs, batch]."""
        left, right = pair_fields
        pool = functools.partial(self.pool_vectors, table, batch)
        terms = tf.reduce_sum(pool(left, right) * pool(right, left), axis=2)
        diagonal = np.flatnonzero(left == right)
        if len(diagonal):
            # Within a field, |S|^2 counts each pair twice and each feature with itself.
            squares = pool(left[diagonal], left[diagonal], squared=True)
            excess = (tf.gather(terms, diagonal) + tf.reduce_sum(squares, axis=2)) / 2
            terms -= tf.math.unsorted_segment_sum(excess, diagonal, len(left))
        return terms * self._scale

    def sum_pairs_within(
        self, table: tf.Tensor, batch: FieldMajorBatch, fields: np.ndarray
    ) -> tf.Tensor:
        """Returns the sum of the terms whose two fields are both in `fields`, [batch]."""
        if self.model_type == "fm":
            sums = self.sum_fm_vectors(table, batch, fields)
            sums_of_squares = self.sum_fm_vectors(table, batch, fields, squared=True)
            return tf.reduce_sum(sums**2 - sums_of_squares, axis=1) * (self._scale / 2)
        pair_fields = self.pair_fields[:, np.isin(self.pair_fields, fields).all(axis=0)]
        if not pair_fields.size:
            return tf.zeros([batch.num_rows])
        return tf.reduce_sum(self.compute_pair_terms(table, batch, pair_fields), axis=0)

    def sum_pairs_with_context(
        self,
        table: tf.Tensor,
        candidates: FieldMajorBatch,
        candidate_fields: np.ndarray,
        context: FieldMajorBatch,
        context_fields: np.ndarray,
    ) -> tf.Tensor:
        """Returns the sum of the candidate-context terms, [batch]. `context` has one row."""
        if self.model_type == "linear" or not len(context_fields):
            return tf.zeros([candidates.num_rows])
        if self.model_type == "fm":
            candidate_sums = self.sum_fm_vectors(table, candidates, candidate_fields)
            context_sum = self.sum_fm_vectors(table, context, context_fields)
            return tf.reduce_sum(candidate_sums * context_sum, axis=1) * self._scale
        fields = candidate_fields[
            self.slot_mask[np.ix_(candidate_fields, context_fields)].any(axis=1)
        ]
        if not len(fields):
            return tf.zeros([candidates.num_rows])
        # For each kept slot g of each field f: the context's S[g][f], or zeros if g is a candidate
        # field. A feature's term is then one dot product over all its vectors.
        field_indices, slots = np.nonzero(self.slot_mask[fields])
        queries = self.pool_vectors(table, context, slots, fields[field_indices])
        queries = tf.reduce_sum(queries, axis=1) * np.isin(slots, context_fields)[:, None]
        query_sizes = self._strides[fields] * table.shape[1]
        field_queries = tf.split(tf.reshape(queries, [-1, 1]), query_sizes)
        terms = [
            candidates.pool_distinct(field, functools.partial(self._dot_rows, table, field, query))
            for field, query in zip(fields, field_queries, strict=True)
        ]
        return tf.add_n(terms) * self._scale

    def _dot_rows(
        self, table: tf.Tensor, field: int, query: tf.Tensor, ids: tf.Tensor
    ) -> tf.Tensor:
        """Returns the dot product of each feature's vectors with `query` [kept slots * k, 1]."""
        # A gather costs about the same for any row length, so the table is viewed with long rows.
        vectors_per_row = np.gcd.reduce(self._strides)
        wide_table = tf.reshape(table, [-1, vectors_per_row * table.shape[1]])
        stride = self._strides[field] // vectors_per_row
        first_row = self._vector_offsets[field] // vectors_per_row
        offsets = first_row - self._feature_offsets[field] * stride + np.arange(stride)
        vectors = tf.cast(tf.gather(wide_table, ids[:, None] * stride + offsets), tf.float32)
        return tf.matmul(tf.reshape(vectors, [-1, query.shape[0]]), query)[:, 0]
