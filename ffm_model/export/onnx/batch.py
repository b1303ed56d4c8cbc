"""Encoded rows in an ONNX graph, and the pooling of per-feature weights over them."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ffm_model.export.onnx.graph import Graph, Tensor


class FeatureGroup(NamedTuple):
    """Some single-valued fields, with a column each, or one multi-valued field.

    Attributes:
        indices: int64 [batch, columns] feature indices within their field.
        values: float32 [batch, columns], or None if all are 1. A multi-valued field is padded with
            zeros, and no feature of a row has two other values.
    """

    fields: list[int]
    indices: Tensor
    values: Tensor | None = None

    def select(self, fields: Sequence[int]) -> "FeatureGroup":
        """Returns the columns of some single-valued fields."""
        if list(fields) == self.fields:
            return self
        columns = list(map(self.fields.index, fields))
        values = self.values and self.values.take(columns, axis=1)
        return FeatureGroup(list(fields), self.indices.take(columns, axis=1), values)

    def transform(self, function: Callable[[Tensor], Tensor]) -> "FeatureGroup":
        """Applies a function to both tensors."""
        values = self.values and function(self.values)
        return FeatureGroup(self.fields, function(self.indices), values)


@dataclasses.dataclass(frozen=True)
class OnnxBatch:
    """Encoded rows.

    Attributes:
        dense: All the single-valued fields, if there are any.
        lists: Each multi-valued field.
    """

    dense: FeatureGroup | None
    lists: Sequence[FeatureGroup]

    @property
    def rows(self) -> Tensor:
        """A tensor whose first axis is the batch."""
        return (self.dense or self.lists[0]).indices

    @property
    def graph(self) -> Graph:
        """The graph that the tensors are in."""
        return self.rows.graph

    def map_chunks(self, score: Callable[["OnnxBatch"], Tensor], chunk_size: int) -> Tensor:
        """Returns `score` of every row, [batch], computed `chunk_size` rows at a time."""

        def score_chunk(slice_rows: Callable[[Tensor], Tensor]) -> Tensor:
            dense = self.dense and self.dense.transform(slice_rows)
            return score(OnnxBatch(dense, [group.transform(slice_rows) for group in self.lists]))

        return self.graph.map_chunks(score_chunk, self.rows, chunk_size)

    def pool(
        self, tables: Mapping[int, np.ndarray], squared: bool = False
    ) -> tuple[Tensor, list[int]]:
        """Sums `value * table[index]` over the features of each field that has a table.

        Args:
            tables: For some fields, an array [features, vectors, k]. `k` is the same in all.
            squared: Whether to use `value ** 2` instead.

        Returns:
            The fields' float32 vectors [batch, total vectors, k], and the order of the fields.
        """
        parts = []
        order = []

        def append_part(group: FeatureGroup, flat_vectors: Tensor) -> None:
            _, vector_count, k = tables[group.fields[0]].shape
            parts.append(flat_vectors.reshape([0, len(group.fields) * vector_count, k]))
            order.extend(group.fields)

        for group in self._group_by_shape(tables):
            vectors = self._gather(group, tables)
            if group.values:
                values = group.values * group.values if squared else group.values
                vectors *= values.expand_dims(2)
            append_part(group, vectors)
        for group in self.lists:
            if group.fields[0] in tables:
                assert group.values
                values = group.values * group.values if squared else group.values
                sums = values.expand_dims(1) @ self._gather(group, tables)
                append_part(group, sums)
        return self.graph.concatenate(parts), order

    def _group_by_shape(self, tables: Mapping[int, np.ndarray]) -> list[FeatureGroup]:
        """Returns the groups of single-valued fields that one `Gather` each can serve."""
        if not self.dense:
            return []

        def count_vectors(field: int) -> int:
            return int(tables[field].shape[1])

        fields = sorted(filter(tables.__contains__, self.dense.fields), key=count_vectors)
        return [
            self.dense.select(list(group)) for _, group in itertools.groupby(fields, count_vectors)
        ]

    def _gather(self, group: FeatureGroup, tables: Mapping[int, np.ndarray]) -> Tensor:
        """Returns float32 [batch, columns, vectors * k]."""
        arrays = [tables[field] for field in group.fields]
        offsets = np.cumsum([0, *map(len, arrays)])
        table = self.graph.add_weight(np.concatenate(arrays).reshape(offsets[-1], -1))
        return table.take(group.indices + offsets[:-1]).cast(np.float32)
