"""Scores large batches of encoded rows, with the CPU kernel where it implements the family."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from ffm_model.config.rows import Rows
from ffm_model.config.schema import Schema
from ffm_model.export.tree_scoring import TreeScorer
from ffm_model.kernel.scorer import KernelScorer
from ffm_model.models.catalog.ranks import Embedder
from ffm_model.models.families.base import Family
from ffm_model.models.field_major import FieldMajorBatch
from ffm_model.models.pairs import PairLayout
from ffm_model.models.weights import Weights, make_factorization_weights

# Maps encoded rows to float32 logits.
RowScorer = Callable[[Rows], np.ndarray]

_CHUNK_FLOATS = 4 << 20


def make_scorer(family: Family, stored: Weights, only_rows: Rows | None = None) -> RowScorer:
    """Returns the fastest scorer for the arrays that `family.store` returned.

    The kernel needs a copy of the weights. Given `only_rows`, it copies only their features'
    weights, and can score only rows that have no other features.
    """

    def make_part_scorer(part: Family, part_stored: Weights) -> RowScorer:
        if part.base:
            score_base = make_part_scorer(part.base, part_stored)
            return TreeScorer(part_stored, part.field_sizes, score_base)
        if part.kernel_layout is None:
            return make_graph_scorer(part, part_stored)
        return _make_kernel_scorer(part.kernel_layout, part.settings.k, part_stored, only_rows)

    return family.compose_scorer(stored, make_part_scorer)


def make_graph_scorer(family: Family, stored: Weights) -> RowScorer:
    """Returns a scorer that runs the same TensorFlow ops as the exported graph."""
    with tf.device("CPU"):  # On another device, each call would copy the weights.
        variables = {name: tf.Variable(array, trainable=False) for name, array in stored.items()}
    chunk_size = max(1, _CHUNK_FLOATS // family.count_floats_per_row())

    @tf.function(autograph=False, reduce_retracing=True)
    def serve(encoded: dict[str, tf.Tensor]) -> tf.Tensor:
        return family.serve(variables, FieldMajorBatch.from_encoded(encoded, family.num_fields))

    def score(rows: Rows) -> np.ndarray:
        chunks = rows.split([*range(0, rows.num_rows, chunk_size), rows.num_rows])
        with tf.device("CPU"):
            return np.concatenate([serve(_to_tensors(chunk)).numpy() for chunk in chunks])

    return score


def make_embedder(family: Family, schema: Schema, stored: Weights) -> Embedder:
    """Returns the function from rows to item or context vectors, whose product is the logit.

    It needs `family.has_side_vectors` and `schema.is_separable`. `stored` comes from
    `family.store`, or from `Model.read_stored_weights`, whose arrays are views of tensors.
    """
    if isinstance(view := getattr(stored["latent"], "base", None), memoryview):
        stored = stored | {"latent": view.obj}  # The tensor, to avoid a copy.
    is_candidate = np.array(schema.candidate_fields)

    def embed(rows: Rows, is_item: bool) -> np.ndarray:
        with tf.device("CPU"):
            batch = FieldMajorBatch.from_encoded(_to_tensors(rows), family.num_fields)
            vectors = family.compute_side_vectors(stored, batch, is_candidate, is_item)
        return np.asarray(memoryview(vectors))

    return embed


def _to_tensors(rows: Rows) -> dict[str, tf.Tensor]:
    """Returns `rows` in the form that the transform graph outputs."""
    arrays = {
        "ids": rows.ids.astype(int),
        "values": rows.values,
        "counts": rows.counts.ravel().astype(int),
    }
    return {name: tf.constant(array) for name, array in arrays.items() if len(array)}


def _make_kernel_scorer(
    layout: PairLayout, k: int, stored: Weights, only_rows: Rows | None
) -> RowScorer:
    linear = np.asarray(memoryview(stored["linear"]))
    table = np.asarray(memoryview(stored["latent"]))
    if only_rows is None:
        weights = make_factorization_weights(stored["bias"], linear, layout.expand(table))
        return KernelScorer.from_weights(layout.field_sizes, layout.slot_count, k, weights).score
    is_used = np.bincount(only_rows.ids, minlength=len(linear)) > 0
    field_offsets = np.cumsum([0, *layout.field_sizes[:-1]])
    field_sizes = np.add.reduceat(is_used, field_offsets, dtype=int).tolist()
    weights = make_factorization_weights(
        stored["bias"], linear[is_used], layout.expand(table, is_used)
    )
    scorer = KernelScorer.from_weights(field_sizes, layout.slot_count, k, weights)
    compact_ids = is_used.cumsum(dtype=np.int32) - 1
    return lambda rows: scorer.score(rows._replace(ids=compact_ids[rows.ids]))
