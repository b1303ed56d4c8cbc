"""The stored form of a boosted model's trees and key tables, and their score in TensorFlow.

Every input of the trees is a uint8. A row's inputs are, in order:

1. its base logit, on a grid of LOGIT_SCALE points per unit;
2. for each of `tree_fields`, `tree_input[id] + floor(value * VALUE_SCALE) - VALUE_SCALE`;
3. for each key, its quantized count; and then for each key, its quantized label rate.

A *key* is a combination of up to three single-valued fields. A row's statistics for it are the row
of `key_statistics` at the index of its *code* in the sorted `key_codes`, or else ABSENT_STATISTICS.

A tree is a sequence of splits. A row starts in leaf 0, and split `s` moves it to leaf `s + 1` if it
is in leaf `split_leaves[s]` and its input `split_inputs[s]` exceeds `split_thresholds[s]`.

The trees are evaluated at the two grid points around the base logit, and interpolated linearly.
The score is then continuous in that logit, whose last digits differ between scorers.
"""

import numpy as np
import tensorflow as tf

from ffm_model.models.weights import Array, Parameter, Weights

MAX_INPUT = 255
MID_INPUT = 128
LOGIT_SCALE = 4
VALUE_SCALE = 16
KEY_WIDTH = 3
# A code has this many values for each part. The features of a larger field share them.
KEY_RADIX = 1 << 19
ABSENT_STATISTICS = np.array([0, MID_INPUT], np.uint8)

# Training determines each size that is 0 here.
TREE_PARAMETERS = {
    "training_bias": Parameter(),  # float32: `bias` in the logit that the trees take.
    "tree_input": Parameter(per_feature=True),  # uint8
    "tree_fields": Parameter((0,)),  # int32
    "key_fields": Parameter((0, KEY_WIDTH)),  # int32; a shorter key repeats its last field.
    "key_codes": Parameter((0,)),  # int64 [entries], ending with the largest int64.
    "key_statistics": Parameter((0, 2)),  # uint8 [entries, 2], ending with ABSENT_STATISTICS.
    "split_leaves": Parameter((0, 0)),  # uint8 [trees, splits]
    "split_inputs": Parameter((0, 0)),  # int32 [trees, splits]
    "split_thresholds": Parameter((0, 0)),  # uint8 [trees, splits]; MAX_INPUT pads a short tree.
    "leaf_values": Parameter((0, 0)),  # float32 [trees, splits + 1]
}


def compute_key_codes(part_indices: Array, key_indices: Array) -> Array:
    """Returns int64 codes [keys, batch], for arrays or tensors.

    `part_indices` is int64 [keys, KEY_WIDTH, batch]: each part's feature index within its field,
    modulo KEY_RADIX. `key_indices` is int64 [keys].
    """
    codes = key_indices[:, None]
    for part in range(KEY_WIDTH):
        codes = part_indices[:, part] + codes * KEY_RADIX
    return codes


def score_trees(
    weights: Weights, base_logits: tf.Tensor, indices: tf.Tensor, field_inputs: tf.Tensor
) -> tf.Tensor:
    """Returns the sum of the trees, [batch].

    Args:
        weights: The TREE_PARAMETERS and `bias`.
        base_logits: The base model's logits with that `bias`, [batch].
        indices: int64 [num_fields, batch] feature indices within each field.
        field_inputs: uint8 [num_fields, batch], from `compute_field_inputs`.
    """
    logits = base_logits - (weights["bias"] - weights["training_bias"])
    positions = tf.clip_by_value(logits * LOGIT_SCALE, -MID_INPUT, MAX_INPUT - MID_INPUT - 1)
    lower = tf.floor(positions)
    grid_inputs = tf.cast(tf.concat([lower, lower + 1], axis=0) + MID_INPUT, tf.uint8)
    other_inputs = tf.concat(
        [tf.gather(field_inputs, weights["tree_fields"]), *_look_up_keys(weights, indices)], axis=0
    )
    inputs = tf.concat([grid_inputs[None], tf.concat([other_inputs] * 2, axis=1)], axis=0)
    lower_sums, upper_sums = tf.split(_sum_leaf_values(weights, inputs), 2)
    return lower_sums + (positions - lower) * (upper_sums - lower_sums)


def compute_field_inputs(feature_inputs: tf.Tensor, values: tf.Tensor | None) -> tf.Tensor:
    """Returns the trees' uint8 inputs, given some features' `tree_input` and their values."""
    if values is None:
        return feature_inputs
    shifts = tf.cast(tf.floor(values * VALUE_SCALE), tf.int32) - VALUE_SCALE
    return tf.cast(tf.cast(feature_inputs, tf.int32) + shifts, tf.uint8)


def _look_up_keys(weights: Weights, indices: tf.Tensor) -> list[tf.Tensor]:
    """Returns the keys' counts and their rates, each uint8 [keys, batch]."""
    part_indices = tf.gather(indices % KEY_RADIX, weights["key_fields"])
    codes = compute_key_codes(part_indices, np.arange(weights["key_fields"].shape[0]))
    table = tf.convert_to_tensor(weights["key_codes"])
    entries = tf.reshape(tf.searchsorted(table, tf.reshape(codes, [-1])), tf.shape(codes))
    entries = tf.where(tf.equal(tf.gather(table, entries), codes), entries, tf.size(table) - 1)
    return tf.unstack(tf.gather(tf.convert_to_tensor(weights["key_statistics"]), entries), axis=2)


def _sum_leaf_values(weights: Weights, inputs: tf.Tensor) -> tf.Tensor:
    """Applies one split of every tree at a time to uint8 `inputs` [inputs, batch]."""
    split_leaves, split_inputs, thresholds = (
        tf.transpose(weights[name]) for name in ("split_leaves", "split_inputs", "split_thresholds")
    )
    split_count, tree_count = split_leaves.shape

    def apply_split(split: tf.Tensor, leaves: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        is_in_leaf = tf.equal(leaves, split_leaves[split][:, None])
        is_above = tf.gather(inputs, split_inputs[split]) > thresholds[split][:, None]
        # The new leaf's index exceeds every earlier one.
        new_leaves = tf.cast(is_in_leaf & is_above, tf.uint8) * tf.cast(split + 1, tf.uint8)
        return split + 1, tf.maximum(leaves, new_leaves)

    roots = tf.zeros([tree_count, tf.shape(inputs)[1]], tf.uint8)
    _, leaves = tf.while_loop(lambda split, _: split < split_count, apply_split, (0, roots))
    leaf_values = tf.gather(
        tf.convert_to_tensor(weights["leaf_values"]), tf.cast(leaves, tf.int32), batch_dims=1
    )
    return tf.reduce_sum(leaf_values, axis=0)
