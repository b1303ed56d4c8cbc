"""Linear models, FMs and FFMs: the families that the CPU kernel implements."""

import functools
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from ffm_model.config.errors import FfmError
from ffm_model.config.features import CROSS_SEPARATOR
from ffm_model.config.fields import is_multi_valued
from ffm_model.config.schema import Schema
from ffm_model.models.families.base import Family, Pairs
from ffm_model.models.field_major import FieldMajorBatch
from ffm_model.models.pairs import PairLayout
from ffm_model.models.score import RowMajorBatch, score_gathered
from ffm_model.models.weights import (
    Parameter,
    Weights,
    count_slots,
    get_pair_scale,
    make_factorization_parameters,
)


class Factorization(Family):
    """Has a `bias`, `linear` weights and `latent` vectors, scored as `score.py` defines."""

    model_type: str
    has_side_vectors = True

    @property
    def slot_count(self) -> int:
        """The number of latent vectors that each feature has."""
        return count_slots(self.model_type, self.num_fields)

    @functools.cached_property
    def layout(self) -> PairLayout:
        """The layout of the exported vectors."""
        return PairLayout(self.model_type, self.field_sizes, self.pairs)

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return make_factorization_parameters(self.slot_count, self.settings.k)

    def score(self, gathered: Weights, batch: RowMajorBatch) -> tf.Tensor:
        return score_gathered(gathered, batch)

    @property
    def kernel_layout(self) -> PairLayout:
        return self.layout

    def get_factorization_weights(self, weights: Weights) -> Weights:
        return weights

    def list_all_pairs(self, schema: Schema) -> Pairs:
        """Returns every pair of fields. A multi-valued field also pairs with itself."""
        fields = list(schema.fields.values()) if self.slot_count else []
        return [
            (left, right)
            for left, field in enumerate(fields)
            for right in range(left if is_multi_valued(field) else left + 1, len(fields))
        ]

    def count_stored_bytes(self) -> int:
        return self.layout.count_bytes(self.settings.k, self.settings.half)

    def count_floats_per_row(self) -> int:
        return (int(self.layout.slot_mask.sum()) + self.num_fields) * self.settings.k

    def store(self, weights: Weights) -> Weights:
        half = self.settings.half
        with np.errstate(over="ignore"):
            table = self.layout.compress(weights["latent"], np.float16 if half else np.float32)
        if half and not np.isfinite(table).all():
            raise FfmError("A weight is too large for 16 bits. Omit --half, or raise --l2.")
        # DLPack shares the table's memory with the tensor.
        return weights | {"latent": tf.experimental.dlpack.from_dlpack(table.__dlpack__())}

    def restore(self, stored: Weights) -> Weights:
        return stored | {"latent": np.concatenate(list(self.layout.expand(stored["latent"])))}

    def serve(self, stored: Weights, batch: FieldMajorBatch) -> tf.Tensor:
        return stored["bias"] + self._sum_terms_within(stored, batch, np.arange(self.num_fields))

    def rank(self, stored: Weights, batch: FieldMajorBatch, is_candidate: np.ndarray) -> tf.Tensor:
        """Computes the terms of the context fields once, from the first row."""
        candidate_fields = np.flatnonzero(is_candidate)
        context_fields = np.flatnonzero(~is_candidate)
        context = batch.slice_rows(0, 1)
        logits = self._sum_terms_within(stored, batch, candidate_fields)
        logits += self._sum_terms_within(stored, context, context_fields)
        logits += self.layout.sum_pairs_with_context(
            _read_table(stored), batch, candidate_fields, context, context_fields
        )
        return stored["bias"] + logits

    def compute_side_vectors(
        self, stored: Weights, batch: FieldMajorBatch, is_candidate: np.ndarray, is_item: bool
    ) -> tf.Tensor:
        """Returns these concatenations, where `total` is the sum of the terms within one side.

        item:    [vectors for the context's fields,         1,            total]
        context: [vectors for the item's fields, scaled,    total + bias, 1]
        """
        fields = np.flatnonzero(is_candidate == is_item)
        total = self._sum_terms_within(stored, batch, fields)[:, None]
        ones = tf.ones_like(total)
        suffix = [ones, total] if is_item else [total + stored["bias"], ones]
        if not self.slot_count or is_candidate.all():
            return tf.concat(suffix, axis=1)
        vectors = self._pool_cross_vectors(_read_table(stored), batch, is_candidate, is_item)
        scale = 1 if is_item else get_pair_scale(self.num_fields)
        return tf.concat([vectors * scale, *suffix], axis=1)

    def explain(
        self, stored: Weights, batch: FieldMajorBatch, feature_names: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        terms = [batch.pool_rows(stored["linear"], np.arange(self.num_fields))]
        names = [feature_names]
        if self.pairs:
            pair_fields = self.layout.pair_fields
            terms.append(self.layout.compute_pair_terms(_read_table(stored), batch, pair_fields))
            left_and_right = [tf.gather(feature_names, fields) for fields in pair_fields]
            names.append(tf.strings.join(left_and_right, CROSS_SEPARATOR))
        return tf.concat(terms, axis=0), tf.concat(names, axis=0)

    def _pool_cross_vectors(
        self, table: tf.Tensor, batch: FieldMajorBatch, is_candidate: np.ndarray, is_item: bool
    ) -> tf.Tensor:
        """Returns one side's vector for each context-candidate pair, [batch, pairs * k]."""
        pair_fields = np.nonzero(self.layout.slot_mask & ~is_candidate[:, None] & is_candidate)
        fields, partners = pair_fields[::-1] if is_item else pair_fields
        vectors = self.layout.pool_vectors(table, batch, fields, partners)  # [pairs, batch, k]
        shape = [batch.num_rows, len(fields) * self.settings.k]
        return tf.reshape(tf.transpose(vectors, [1, 0, 2]), shape)

    def _sum_terms_within(
        self, stored: Weights, batch: FieldMajorBatch, fields: np.ndarray
    ) -> tf.Tensor:
        """Returns the sum of the linear and pair terms that depend only on `fields`, [batch]."""
        if not len(fields):
            return tf.zeros([batch.num_rows])
        linear = tf.reduce_sum(batch.pool_rows(stored["linear"], fields), axis=0)
        return linear + self.layout.sum_pairs_within(_read_table(stored), batch, fields)


class Ffm(Factorization):
    """A feature has a vector for every field (Juan, Zhuang, Chin and Lin, RecSys 2016)."""

    model_type = "ffm"


class Fm(Factorization):
    """A feature has one vector for all fields (Rendle, ICDM 2010)."""

    model_type = "fm"

    def _pool_cross_vectors(
        self, table: tf.Tensor, batch: FieldMajorBatch, is_candidate: np.ndarray, is_item: bool
    ) -> tf.Tensor:
        """Returns [batch, k], since one sum of vectors serves every pair."""
        return self.layout.sum_fm_vectors(table, batch, np.flatnonzero(is_candidate == is_item))


class Linear(Factorization):
    """A feature has only its linear weight."""

    model_type = "linear"


def _read_table(stored: Weights) -> tf.Tensor:
    """Returns the latent table as a tensor.

    After one gather from the variable itself, TensorFlow would copy it on every read.
    """
    return tf.convert_to_tensor(stored["latent"])
