"""Each family's logit in ONNX operators, keyed by its name in the registry."""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ffm_model.config.features import RESERVED_FEATURE_COUNT
from ffm_model.export.onnx.batch import OnnxBatch
from ffm_model.export.onnx.graph import Tensor
from ffm_model.export.onnx.trees import score_trees
from ffm_model.models.families.base import Family
from ffm_model.models.families.blend import Blend, get_part_weights
from ffm_model.models.families.boosted import Boosted
from ffm_model.models.families.deep import HIDDEN_SIZES, DeepFm
from ffm_model.models.families.factorization import Factorization
from ffm_model.models.weights import Weights, get_pair_scale

# A chunk's temporary floats fit in a core's cache, which halves an FFM's time.
_CHUNK_FLOATS = 200_000
_MAX_CHUNK_SIZE = 256


def build_logits(family: Family, stored: Weights, batch: OnnxBatch) -> Tensor:
    """Returns float32 [batch] logits, given the NumPy arrays that `family.store` returned."""
    return LOGIT_BUILDERS[family.settings.model](family, stored, batch)


def _run_in_chunks(
    build: Callable[[Any, Weights, OnnxBatch], Tensor],
) -> Callable[[Any, Weights, OnnxBatch], Tensor]:
    def build_loop(family: Family, stored: Weights, batch: OnnxBatch) -> Tensor:
        chunk_size = np.clip(_CHUNK_FLOATS // family.count_floats_per_row(), 1, _MAX_CHUNK_SIZE)
        return batch.map_chunks(lambda chunk: build(family, stored, chunk), int(chunk_size))

    return build_loop


def _split_by_field(family: Family, array: np.ndarray) -> dict[int, np.ndarray]:
    """Splits a per-feature array, [features] or [features, k], into tables for `pool`."""
    vectors = array.reshape(len(array), 1, -1)
    return dict(enumerate(np.split(vectors, np.cumsum(family.field_sizes)[:-1])))


def _build_linear(family: Family, stored: Weights, batch: OnnxBatch) -> Tensor:
    terms, _ = batch.pool(_split_by_field(family, stored["linear"]))
    return terms.sum(1, 2) + stored["bias"]


def _build_fm(family: Family, stored: Weights, batch: OnnxBatch) -> Tensor:
    tables = _split_by_field(family, stored["latent"])
    vectors, _ = batch.pool(tables)
    pair_sums = _sum_fm_pairs(batch, tables, vectors)
    return _build_linear(family, stored, batch) + pair_sums * get_pair_scale(family.num_fields)


def _sum_fm_pairs(batch: OnnxBatch, tables: Mapping[int, np.ndarray], vectors: Tensor) -> Tensor:
    """Returns (|sum v|^2 - sum |v|^2) / 2, given `vectors` [batch, fields, k] of `tables`."""
    squared_norms = {
        field: np.square(table, dtype=np.float32).sum(axis=2, keepdims=True)
        for field, table in tables.items()
    }
    squares, _ = batch.pool(squared_norms, squared=True)
    sums = vectors.sum(1)
    return ((sums * sums).sum(1) - squares.sum(1, 2)) / 2


def _build_ffm(family: Factorization, stored: Weights, batch: OnnxBatch) -> Tensor:
    layout = family.layout
    slot_indices = layout.slot_mask.cumsum(axis=1) - 1

    def select_vectors(field: int, partners: list[int]) -> np.ndarray:
        vectors = layout.get_field_vectors(stored["latent"], field)
        return vectors.take(slot_indices[field, partners], axis=1)

    def pool_side(pairs: Iterable[tuple[int, int]]) -> tuple[Tensor, list[tuple[int, int]]]:
        """Returns S[f][g] for each (f, g) as [batch, pairs, k], and their order in it."""
        partners = collections.defaultdict(list)
        for field, partner in pairs:
            partners[field].append(partner)
        vectors, order = batch.pool({f: select_vectors(f, partners[f]) for f in partners})
        return vectors, [(field, partner) for field in order for partner in partners[field]]

    # In a ring, every field is on the left of half its pairs. Each side is then one gather of long
    # rows, and only the right one is reordered. A gather for each vector takes twice as long.
    ring_pairs = [
        (left, right) if 2 * (right - left) <= family.num_fields else (right, left)
        for left, right in family.pairs
        if left != right
    ]
    pair_sums = []
    if ring_pairs:
        left_vectors, left_order = pool_side(ring_pairs)
        right_vectors, right_order = pool_side((right, left) for left, right in ring_pairs)
        right_indices = {pair: index for index, pair in enumerate(right_order)}
        permutation = np.array([right_indices[right, left] for left, right in left_order])
        right_vectors = right_vectors.take(batch.graph.add_weight(permutation), axis=1)
        pair_sums.append((left_vectors * right_vectors).sum(1, 2))
    for field in (left for left, right in family.pairs if left == right):
        tables = {field: select_vectors(field, [field])}
        pair_sums.append(_sum_fm_pairs(batch, tables, batch.pool(tables)[0]))
    logits = _build_linear(family, stored, batch)
    for pair_sum in pair_sums:
        logits += pair_sum * get_pair_scale(family.num_fields)
    return logits


def _build_deep_fm(family: DeepFm, stored: Weights, batch: OnnxBatch) -> Tensor:
    tables = _split_by_field(family, stored["latent"])
    vectors, order = batch.pool(tables)
    pair_sums = _sum_fm_pairs(batch, tables, vectors)
    positions, _ = batch.pool(_split_by_field(family, _list_bin_positions(family)))
    vectors = (vectors + positions * stored["trend"][order]).take(np.argsort(order), axis=1)
    inputs = [vectors.apply("Flatten")]
    if family.dots_per_field:
        fields = np.arange(family.num_fields)[:, None]
        partners = (fields + 1 + np.arange(family.dots_per_field)) % family.num_fields
        gram = (vectors @ vectors.apply("Transpose", perm=[0, 2, 1])).apply("Flatten")
        inputs.append(gram.take((fields * family.num_fields + partners).ravel(), axis=1))
    hidden = batch.graph.concatenate(inputs)
    for layer in range(len(HIDDEN_SIZES)):
        layer_weights = batch.graph.add_weight(stored[f"layer_{layer}"])
        hidden = (hidden @ layer_weights + stored[f"offset_{layer}"]).apply("Relu")
    logits = _build_linear(family, stored, batch) + pair_sums * get_pair_scale(family.num_fields)
    return logits + (hidden * stored["head"]).sum(1)


def _list_bin_positions(family: DeepFm) -> np.ndarray:
    """Returns each bin's index scaled to [-1, 1], and 0 for any other feature, as [features]."""
    positions = [np.zeros(size, np.float32) for size in family.field_sizes]
    for field in np.flatnonzero(family.is_binned):
        bins = positions[field][RESERVED_FEATURE_COUNT:]
        if len(bins) > 1:
            bins[:] = np.linspace(-1, 1, len(bins))
    return np.concatenate(positions)


def _build_blend(family: Blend, stored: Weights, batch: OnnxBatch) -> Tensor:
    logits = batch.graph.to_tensor(stored["bias"])
    for (name, part), weight in zip(family.parts.items(), stored["mix"], strict=True):
        logits += build_logits(part, get_part_weights(name, stored), batch) * weight
    return logits


def _build_boosted(family: Boosted, stored: Weights, batch: OnnxBatch) -> Tensor:
    logits = build_logits(family.base, stored, batch)
    return logits + score_trees(stored, family.field_sizes, logits, batch)


LOGIT_BUILDERS: dict[str, Callable[[Any, Weights, OnnxBatch], Tensor]] = {
    "linear": _build_linear,
    "fm": _run_in_chunks(_build_fm),
    "ffm": _run_in_chunks(_build_ffm),
    "deepfm": _run_in_chunks(_build_deep_fm),
    "blend": _build_blend,
    "boosted": _build_boosted,
    "boosted_blend": _build_blend,
}
