"""DeepFM (Guo, Tang, Ye, Li and He, IJCAI 2017): a factorization machine plus an MLP, the tower.

    logit = fm_logit + tower(each field's vector, and their pairwise dot products)

In the tower's input, a binned field's vector gains `trend[field] * position`, where the bin's
position runs from -1 to 1. This tells the tower that bins are ordered.
"""

import itertools
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from ffm_model.config.features import RESERVED_FEATURE_COUNT
from ffm_model.config.fields import is_binned
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.models.families.base import Family, Pairs
from ffm_model.models.families.factorization import Fm
from ffm_model.models.field_major import FieldMajorBatch
from ffm_model.models.score import RowMajorBatch, score_gathered
from ffm_model.models.weights import Parameter, Weights

HIDDEN_SIZES = (128, 64)
_DROPOUT_RATE = 0.2
# With more fields, the dot products would far outnumber the tower's other inputs.
_MAX_FIELDS_FOR_DOTS = 64


class DeepFm(Family):
    """Has an FM's parameters, each field's `trend` vector, and the tower's layers."""

    def __init__(
        self, schema: Schema, field_sizes: list[int], settings: Settings, pairs: Pairs | None
    ) -> None:
        self._fm = Fm(schema, field_sizes, settings.model_copy(update={"half": False}), pairs)
        super().__init__(schema, field_sizes, settings, self._fm.pairs)
        self.is_binned = np.array(list(map(is_binned, schema.fields.values())))
        has_dots = self.num_fields <= _MAX_FIELDS_FOR_DOTS
        self.dots_per_field = self.num_fields // 2 if has_dots else 0

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        parameters = dict(self._fm.parameters)
        parameters["trend"] = Parameter((self.num_fields, self.settings.k), dense_init_std=0.1)
        for layer, shape in enumerate(itertools.pairwise((self._input_size, *HIDDEN_SIZES))):
            he_std = (2 / shape[0]) ** 0.5
            parameters[f"layer_{layer}"] = Parameter(shape, dense_init_std=he_std)
            parameters[f"offset_{layer}"] = Parameter(shape[1:], dense_init_std=0)
        parameters["head"] = Parameter(HIDDEN_SIZES[-1:], dense_init_std=HIDDEN_SIZES[-1] ** -0.5)
        return parameters

    def score(self, gathered: Weights, batch: RowMajorBatch) -> tf.Tensor:
        return self.score_for_training(gathered, batch, None)

    def score_for_training(
        self, gathered: Weights, batch: RowMajorBatch, seed: tf.Tensor | None
    ) -> tf.Tensor:
        return score_gathered(gathered, batch) + self._run_tower(gathered, batch, seed)

    def count_floats_per_row(self) -> int:
        return 4 * self._input_size + sum(HIDDEN_SIZES)

    def store(self, weights: Weights) -> Weights:
        return self._fm.store(weights)

    def restore(self, stored: Weights) -> Weights:
        return stored | {"latent": stored["latent"][:, None]}

    def serve(self, stored: Weights, batch: FieldMajorBatch) -> tf.Tensor:
        row_major = batch.to_row_major(self.num_fields)
        return self.score(self._gather_stored(stored, row_major), row_major)

    def explain(
        self, stored: Weights, batch: FieldMajorBatch, feature_names: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        fm_terms, fm_names = self._fm.explain(stored, batch, feature_names)
        row_major = batch.to_row_major(self.num_fields)
        tower_term = self._run_tower(self._gather_stored(stored, row_major), row_major, None)[None]
        tower_name = tf.fill(tf.shape(tower_term), "tower")
        return tf.concat([fm_terms, tower_term], axis=0), tf.concat([fm_names, tower_name], axis=0)

    @property
    def _input_size(self) -> int:
        return self.num_fields * (self.settings.k + self.dots_per_field)

    def _gather_stored(self, stored: Weights, batch: RowMajorBatch) -> Weights:
        tensors = {name: variable.value() for name, variable in stored.items()}
        return self.restore(self.gather(tensors, batch.ids))

    def _run_tower(
        self, gathered: Weights, batch: RowMajorBatch, seed: tf.Tensor | None
    ) -> tf.Tensor:
        """Returns the tower's term of the logit, [batch]. Given a `seed`, it applies dropout."""
        vectors = batch.pool(
            batch.multiply_by_values(gathered["latent"][:, 0])
        )  # [batch, num_fields, k]
        if self.is_binned.any():
            vectors += self._compute_bin_positions(batch)[:, :, None] * gathered["trend"]
        inputs = [vectors]
        if self.dots_per_field:
            inputs.append(self._compute_pairwise_dots(vectors))
        hidden = tf.concat([tf.reshape(x, [-1, self.num_fields * x.shape[2]]) for x in inputs], 1)
        for layer in range(len(HIDDEN_SIZES)):
            hidden = tf.nn.relu(hidden @ gathered[f"layer_{layer}"] + gathered[f"offset_{layer}"])
            if seed is not None:
                hidden = _apply_dropout(hidden, seed + layer)
        return tf.reduce_sum(hidden * gathered["head"], axis=1)

    def _compute_bin_positions(self, batch: RowMajorBatch) -> tf.Tensor:
        """Returns bin indices scaled to [-1, 1], as [batch, num_fields]. Other features give 0."""
        first_bin_ids = np.cumsum([0, *self.field_sizes[:-1]]) + RESERVED_FEATURE_COUNT
        bin_indices = tf.cast(tf.cast(batch.pool(batch.ids), tf.int64) - first_bin_ids, tf.float32)
        midpoints = (np.array(self.field_sizes, np.float32) - RESERVED_FEATURE_COUNT - 1) / 2
        positions = (bin_indices - midpoints) / np.maximum(midpoints, 0.5)
        return tf.where((bin_indices >= 0) & self.is_binned, positions, 0.0)

    def _compute_pairwise_dots(self, vectors: tf.Tensor) -> tf.Tensor:
        """Returns [batch, num_fields, dots per field]: field f with f + 1, f + 2, ..., cyclically.

        Skewing the Gram matrix selects them by a slice, whose gradient is much faster than a
        gather's.
        """
        size = self.num_fields
        gram = tf.matmul(vectors, vectors, transpose_b=True)
        flat = tf.reshape(tf.concat([gram, gram], axis=2), [-1, 2 * size * size])
        skewed = tf.reshape(tf.pad(flat, [[0, 0], [0, size]]), [-1, size, 2 * size + 1])
        return skewed[:, :, 1 : 1 + self.dots_per_field]


def _apply_dropout(units: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Drops units by a hash of their index. XLA's generator would take half of a CPU step."""
    seed_0, seed_1 = tf.unstack(tf.cast(seed, tf.uint32))
    hashes = tf.reshape(tf.cast(tf.range(tf.size(units)), tf.uint32), tf.shape(units))
    for salt, multiplier in ((seed_0, 0x9E3779B1), (seed_1, 0x85EBCA6B), (seed_0, 0xC2B2AE35)):
        hashes = (hashes + salt) * np.uint32(multiplier)
        hashes ^= tf.bitwise.right_shift(hashes, np.uint32(15))
    return tf.where(hashes < np.uint32(_DROPOUT_RATE * 2**32), 0.0, units / (1 - _DROPOUT_RATE))
