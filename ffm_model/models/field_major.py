"""Encoded rows in field-major order: the input of the exported score."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from ffm_model.models.score import RowMajorBatch


class FieldMajorBatch(NamedTuple):
    """Encoded rows indexed by field, so that one gather fetches a field for the whole batch.

    In the dense form every field has one feature: `ids` and `values` are [num_fields, batch], and
    `starts` and `counts` are None. In the ragged form `ids` and `values` are [entries], and field f
    of row r has `counts[f, r]` entries from `starts[f, r]`. `values` is None if all are 1.
    """

    ids: tf.Tensor
    values: tf.Tensor | None
    starts: tf.Tensor | None = None
    counts: tf.Tensor | None = None

    @classmethod
    def from_encoded(cls, encoded: Mapping[str, tf.Tensor], num_fields: int) -> Self:
        """Converts flat, row-major `ids` and optional `values` and `counts`."""

        def to_field_major(flat: tf.Tensor) -> tf.Tensor:
            return tf.transpose(tf.reshape(flat, [-1, num_fields]))

        ids = encoded["ids"]
        values = encoded.get("values")
        if "counts" not in encoded:
            return cls(to_field_major(ids), None if values is None else to_field_major(values))
        starts = tf.cumsum(encoded["counts"], exclusive=True)
        return cls(ids, values, to_field_major(starts), to_field_major(encoded["counts"]))

    @property
    def num_rows(self) -> tf.Tensor:
        """The size of the batch."""
        return tf.shape(self.ids if self.counts is None else self.counts)[1]

    def slice_rows(self, start: tf.Tensor, stop: tf.Tensor) -> Self:
        """Returns the rows from `start` to `stop`."""
        if self.starts is None or self.counts is None:
            values = None if self.values is None else self.values[:, start:stop]
            return self._replace(ids=self.ids[:, start:stop], values=values)
        return self._replace(starts=self.starts[:, start:stop], counts=self.counts[:, start:stop])

    def to_row_major(self, num_fields: int) -> RowMajorBatch:
        """Returns the same rows in row-major order."""

        def flatten(field_major: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tf.transpose(field_major), [-1])

        if self.counts is None:
            values = None if self.values is None else flatten(self.values)
            return RowMajorBatch(flatten(self.ids), values, None, self.num_rows, num_fields)
        ids, values, segment_ids = self._gather_segments(flatten(self.starts), flatten(self.counts))
        return RowMajorBatch(ids, values, segment_ids, self.num_rows, num_fields)

    def pool_rows(self, table: tf.Tensor, fields: np.ndarray) -> tf.Tensor:
        """As `pool_strided`, for a table with one row a feature, such as the linear weights."""
        return self.pool_strided(table, fields, np.ones_like(fields), np.zeros_like(fields))

    def pool_strided(
        self,
        table: tf.Tensor,
        fields: np.ndarray,
        strides: np.ndarray,
        offsets: np.ndarray,
        squared: bool = False,
    ) -> tf.Tensor:
        """Sums `x * table[id * stride + offset]` over the features of each of `fields`.

        `strides` and `offsets` have one element for each of `fields`. If `squared`, each term is
        squared before the sum. Returns float32 [len(fields), batch, ...].
        """
        if self.counts is None:
            indices = tf.gather(self.ids, fields) * strides[:, None] + offsets[:, None]
            values = None if self.values is None else tf.gather(self.values, fields)
            return _gather_weighted(table, indices, values, squared)
        ids, values, segment_ids = self._gather_segments(
            tf.reshape(tf.gather(self.starts, fields), [-1]),
            tf.reshape(tf.gather(self.counts, fields), [-1]),
        )
        field_indices = segment_ids // tf.cast(tf.maximum(self.num_rows, 1), tf.int64)
        indices = ids * tf.gather(strides, field_indices) + tf.gather(offsets, field_indices)
        sums = tf.math.segment_sum(_gather_weighted(table, indices, values, squared), segment_ids)
        return tf.reshape(sums, [len(fields), self.num_rows, *table.shape[1:]])

    def pool_distinct(
        self, field: int, compute_terms: Callable[[tf.Tensor], tf.Tensor]
    ) -> tf.Tensor:
        """Sums `x * compute_terms(id)` over a field's features, to [batch].

        `compute_terms` receives each distinct id once.
        """
        if self.starts is None or self.counts is None:
            ids = self.ids[field]
            values = None if self.values is None else self.values[field]
            row_ids = None
        else:
            ids, values, row_ids = self._gather_segments(self.starts[field], self.counts[field])
        distinct_ids, indices = tf.unique(ids)
        terms = _gather_weighted(compute_terms(distinct_ids), indices, values)
        return terms if row_ids is None else tf.math.segment_sum(terms, row_ids)

    def _gather_segments(
        self, starts: tf.Tensor, counts: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the id, value and segment id of every entry in some ranges of the ragged form."""
        entries = tf.ragged.range(starts, starts + counts)
        ids = tf.gather(self.ids, entries.values)
        return ids, tf.gather(self.values, entries.values), entries.value_rowids()


def _gather_weighted(
    table: tf.Tensor, indices: tf.Tensor, values: tf.Tensor | None, squared: bool = False
) -> tf.Tensor:
    terms = tf.cast(tf.gather(table, indices), tf.float32)
    if values is not None:
        terms *= values[..., None] if len(table.shape) > 1 else values
    return tf.square(terms) if squared else terms
