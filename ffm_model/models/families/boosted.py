"""An FFM followed by gradient-boosted trees, which `models/trees.py` defines.

logit = ffm_logit + trees(ffm_logit, the fields, each key's count and label rate)
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.models.families.base import Family, Pairs, create_family
from ffm_model.models.field_major import FieldMajorBatch
from ffm_model.models.score import RowMajorBatch
from ffm_model.models.trees import TREE_PARAMETERS, compute_field_inputs, score_trees
from ffm_model.models.weights import Parameter, Weights

# Scoring a row holds a few bytes for each tree.
_TREE_FLOATS_PER_ROW = 2048


class Boosted(Family):
    """Has the parameters of its `base`, under the same names, and the TREE_PARAMETERS."""

    base: Family

    def __init__(
        self, schema: Schema, field_sizes: list[int], settings: Settings, pairs: Pairs | None
    ) -> None:
        self.base = create_family(schema, field_sizes, settings.get_base_settings(), pairs)
        super().__init__(schema, field_sizes, settings, self.base.pairs)
        self._field_names = list(schema.fields)
        self._field_offsets = np.cumsum([0, *field_sizes])[:-1, None]

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return {**self.base.parameters, **TREE_PARAMETERS}

    def get_base_weights(self, weights: Weights) -> Weights:
        """Returns the weights of the base model."""
        return {name: weights[name] for name in self.base.parameters}

    def score(self, gathered: Weights, batch: RowMajorBatch) -> tf.Tensor:
        entries = tf.range(tf.size(batch.ids))
        if batch.segment_ids is not None:
            segment_count = batch.num_rows * self.num_fields
            entries = tf.math.unsorted_segment_min(entries, batch.segment_ids, segment_count)
        first_entries = tf.transpose(tf.reshape(entries, [-1, self.num_fields]))
        indices = tf.cast(tf.gather(batch.ids, first_entries), tf.int64) - self._field_offsets
        field_inputs = compute_field_inputs(gathered["tree_input"], batch.values)
        logits = self.base.score(gathered, batch)
        return logits + score_trees(
            gathered, logits, indices, tf.gather(field_inputs, first_entries)
        )

    def get_factorization_weights(self, weights: Weights) -> Weights:
        return self.get_base_weights(weights)

    def count_stored_bytes(self) -> int:
        return self.base.count_stored_bytes()

    def summarize_weights(self, weights: Weights) -> dict[str, Any]:
        tree_bytes = sum(weights[name].nbytes for name in TREE_PARAMETERS)
        keys = [dict.fromkeys(fields) for fields in weights["key_fields"].tolist()]
        return {
            "bytes": self.count_stored_bytes() + tree_bytes,
            "trees": int(weights["leaf_values"].any(axis=1).sum()),
            "keys": [[self._field_names[field] for field in key] for key in keys],
        }

    def count_floats_per_row(self) -> int:
        return self.base.count_floats_per_row() + _TREE_FLOATS_PER_ROW

    def store(self, weights: Weights) -> Weights:
        return weights | self.base.store(self.get_base_weights(weights))

    def restore(self, stored: Weights) -> Weights:
        return stored | self.base.restore(self.get_base_weights(stored))

    def serve(self, stored: Weights, batch: FieldMajorBatch) -> tf.Tensor:
        logits = self.base.serve(stored, batch)
        return logits + self._score_trees(stored, batch, logits)

    def rank(self, stored: Weights, batch: FieldMajorBatch, is_candidate: np.ndarray) -> tf.Tensor:
        logits = self.base.rank(stored, batch, is_candidate)
        return logits + self._score_trees(stored, batch, logits)

    def explain(
        self, stored: Weights, batch: FieldMajorBatch, feature_names: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the base model's terms, followed by one for all the trees."""
        terms, names = self.base.explain(stored, batch, feature_names)
        logits = stored["bias"] + tf.reduce_sum(terms, axis=0)
        tree_term = self._score_trees(stored, batch, logits)[None]
        tree_name = tf.fill(tf.shape(tree_term), "trees")
        return tf.concat([terms, tree_term], axis=0), tf.concat([names, tree_name], axis=0)

    def _score_trees(
        self, stored: Weights, batch: FieldMajorBatch, base_logits: tf.Tensor
    ) -> tf.Tensor:
        ids = batch.ids
        values = batch.values
        if batch.starts is not None:
            ids = tf.gather(ids, batch.starts)
            values = tf.gather(values, batch.starts)
        feature_inputs = tf.gather(tf.convert_to_tensor(stored["tree_input"]), ids)
        field_inputs = compute_field_inputs(feature_inputs, values)
        return score_trees(stored, base_logits, ids - self._field_offsets, field_inputs)
