"""The trees and key tables of `models/trees.py`, in ONNX operators."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from ffm_model.export.onnx.batch import FeatureGroup, OnnxBatch
from ffm_model.export.onnx.graph import Tensor
from ffm_model.models.trees import (
    KEY_RADIX,
    KEY_WIDTH,
    LOGIT_SCALE,
    MAX_INPUT,
    MID_INPUT,
    VALUE_SCALE,
)
from ffm_model.models.weights import Weights

_BRANCH_LEQ = 0


def score_trees(
    stored: Weights, field_sizes: Sequence[int], base_logits: Tensor, batch: OnnxBatch
) -> Tensor:
    """Returns the sum of the trees, [batch]."""
    graph = batch.graph
    other_inputs = []
    if batch.dense and len(stored["tree_fields"]):
        other_inputs.append(_compute_field_inputs(stored, field_sizes, batch.dense))
    if batch.dense and len(stored["key_fields"]):
        other_inputs.append(_look_up_keys(stored, batch.dense))
    logits = base_logits - (stored["bias"] - stored["training_bias"])
    positions = (logits * LOGIT_SCALE).combine("Clip", -MID_INPUT, MAX_INPUT - MID_INPUT - 1)
    lower = positions.apply("Floor")
    grid_inputs = [
        graph.concatenate([lower.expand_dims(1) + offset, *other_inputs])
        for offset in (MID_INPUT, MID_INPUT + 1)
    ]
    inputs = graph.concatenate(grid_inputs, axis=0)
    sums = inputs.apply("TreeEnsemble", **_make_ensemble_attributes(stored)).reshape([2, -1])
    lower_sums = sums.take(0)
    return lower_sums + (positions - lower) * (sums.take(1) - lower_sums)


def _compute_field_inputs(
    stored: Weights, field_sizes: Sequence[int], dense: FeatureGroup
) -> Tensor:
    """Returns float32 [batch, tree fields]."""
    group = dense.select(stored["tree_fields"].tolist())
    ids = group.indices + np.cumsum([0, *field_sizes])[group.fields]
    inputs = ids.graph.add_weight(stored["tree_input"]).take(ids).cast(np.float32)
    if not group.values:
        return inputs
    return inputs + (group.values * VALUE_SCALE).apply("Floor") - VALUE_SCALE


def _look_up_keys(stored: Weights, dense: FeatureGroup) -> Tensor:
    """Returns float32 [batch, 2 * keys]: every key's count, and then every key's rate."""
    graph = dense.indices.graph
    indices = dense.indices.combine("Mod", KEY_RADIX)
    codes = graph.to_tensor(np.arange(len(stored["key_fields"])))
    for part in range(KEY_WIDTH):
        columns = list(map(dense.fields.index, stored["key_fields"][:, part]))
        codes = codes * KEY_RADIX + indices.take(columns, axis=1)
    absent_index = len(stored["key_codes"]) - 1
    entries = codes.look_up(stored["key_codes"][:-1], np.arange(absent_index), absent_index)
    statistics = graph.add_weight(stored["key_statistics"]).take(entries)
    return statistics.apply("Transpose", perm=[0, 2, 1]).apply("Flatten").cast(np.float32)


def _make_ensemble_attributes(stored: Weights) -> dict[str, Any]:
    """Converts each tree from a sequence of splits to the linked nodes of `TreeEnsemble`."""
    # Each node is its input, its threshold, and `(is_leaf, index)` of each of its two children.
    nodes: list[tuple[int, ...]] = []
    leaf_weights: list[float] = []

    def add_tree(tree: int) -> int:
        thresholds = stored["split_thresholds"][tree]
        pending_splits = collections.defaultdict[int, collections.deque[int]](collections.deque)
        for split in np.flatnonzero(thresholds < MAX_INPUT).tolist():
            pending_splits[int(stored["split_leaves"][tree, split])].append(split)

        def add_subtree(leaf: int) -> tuple[bool, int]:
            if not pending_splits[leaf]:
                leaf_weights.append(stored["leaf_values"][tree, leaf])
                return True, len(leaf_weights) - 1
            split = pending_splits[leaf].popleft()
            children = (*add_subtree(leaf), *add_subtree(split + 1))
            nodes.append((stored["split_inputs"][tree, split], thresholds[split], *children))
            return False, len(nodes) - 1

        is_leaf, index = add_subtree(0)
        if is_leaf:  # A root must be a node.
            nodes.append((0, MAX_INPUT, True, index, True, index))
        return len(nodes) - 1

    roots = list(map(add_tree, range(len(stored["leaf_values"]))))
    inputs, thresholds, true_leaves, true_ids, false_leaves, false_ids = np.array(nodes, int).T
    return {
        "n_targets": 1,
        "tree_roots": roots,
        "nodes_modes": numpy_helper.from_array(np.full(len(nodes), _BRANCH_LEQ, np.uint8)),
        "nodes_featureids": inputs.tolist(),
        "nodes_splits": numpy_helper.from_array(thresholds.astype(np.float32)),
        "nodes_trueleafs": true_leaves.tolist(),
        "nodes_truenodeids": true_ids.tolist(),
        "nodes_falseleafs": false_leaves.tolist(),
        "nodes_falsenodeids": false_ids.tolist(),
        "leaf_targetids": [0] * len(leaf_weights),
        "leaf_weights": numpy_helper.from_array(np.array(leaf_weights, np.float32)),
    }
