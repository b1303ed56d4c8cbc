"""Builds random weights, and the inputs of a family's exported score."""

import numpy as np
import tensorflow as tf

from ffm_model.models.field_major import FieldMajorBatch
from ffm_model.models.trees import ABSENT_STATISTICS, KEY_RADIX


def to_field_major(rows, num_fields):
    arrays = {
        "ids": rows.ids.astype(int),
        "values": rows.values,
        "counts": rows.counts.astype(int).ravel(),
    }
    tensors = {name: tf.constant(array) for name, array in arrays.items() if len(array)}
    return FieldMajorBatch.from_encoded(tensors, num_fields)


def store_as_variables(family, weights):
    return {name: tf.Variable(array) for name, array in family.store(weights).items()}


def make_random_weights(family, rng):
    """Returns random weights for any family."""
    weights = {
        name: rng.normal(0, 0.2, parameter.get_full_shape(family.num_features)).astype(np.float32)
        for name, parameter in family.parameters.items()
    }
    for prefix in ("", "ffm_"):
        if f"{prefix}leaf_values" in weights:
            trees = make_random_trees(family.field_sizes, rng)
            weights |= {prefix + name: array for name, array in trees.items()}
    return weights


def make_random_trees(field_sizes, rng, tree_count=12, split_count=7):
    """Returns trees over fields 1 and 3 and two keys, whose tables have half of all the codes."""
    key_fields = np.array([[1, 1, 1], [1, 3, 3]], np.int32)
    codes = [((0 * KEY_RADIX + a) * KEY_RADIX + a) * KEY_RADIX + a for a in range(field_sizes[1])]
    codes += [
        ((1 * KEY_RADIX + a) * KEY_RADIX + b) * KEY_RADIX + b
        for a in range(field_sizes[1])
        for b in range(field_sizes[3])
    ]
    codes = codes[::2]
    statistics = rng.integers(120, 136, (len(codes), 2), np.uint8)
    shape = (tree_count, split_count)
    return {
        "tree_input": rng.integers(120, 136, sum(field_sizes), np.uint8),
        "tree_fields": np.array([1, 3], np.int32),
        "key_fields": key_fields,
        "key_codes": np.array([*codes, np.iinfo(np.int64).max]),
        "key_statistics": np.vstack([statistics, ABSENT_STATISTICS]),
        "split_leaves": rng.integers(0, np.arange(split_count) + 1, shape).astype(np.uint8),
        "split_inputs": rng.integers(0, 7, shape, np.int32),
        "split_thresholds": rng.integers(125, 131, shape, np.uint8),
        "leaf_values": rng.normal(0, 0.05, (tree_count, split_count + 1)).astype(np.float32),
    }
