"""Turns the float32 numbers of `TFTransformOutput` into the float64 that features are defined on.

tf.Transform's metadata and its Keras layer have no float64.
"""

import numpy as np
import tensorflow as tf

from ffm_model.config.features import Features
from ffm_model.config.fields import Numeric

_MAX_EXACT_INTEGER = 2**24 - 1


def widen_inputs(numbers: tf.Tensor, features: Features) -> tf.Tensor:
    """Returns float32 [batch, numeric columns] as float64.

    The graph fails on a number whose feature depends on digits that a float32 has lost.
    """
    columns = features.schema.numeric_columns
    # A key is a float32's bits, plus its column's index in the high half.
    keys = tf.cast(tf.bitcast(numbers, tf.int32), tf.int64) + (np.arange(len(columns)) << 32)
    ambiguous_keys = _list_ambiguous_keys(features)
    nearest = tf.gather(ambiguous_keys, tf.searchsorted(ambiguous_keys, tf.reshape(keys, [-1])))
    is_ambiguous = tf.equal(keys, tf.reshape(nearest, tf.shape(keys)))
    is_rounded = tf.math.is_finite(numbers) & (tf.abs(numbers) > _MAX_EXACT_INTEGER)
    is_ambiguous |= is_rounded & _needs_every_digit(features)
    check = tf.raw_ops.Assert(
        condition=~tf.reduce_any(is_ambiguous),
        data=[
            "A float32 has too few digits to select a feature. Use the model's signatures or "
            "transform/packed_fn, which take float64. The columns are",
            tf.boolean_mask(columns, tf.reduce_any(is_ambiguous, axis=0)),
        ],
    )
    with tf.control_dependencies([check]):
        return _widen(tf.identity(numbers))


def _needs_every_digit(features: Features) -> np.ndarray:
    """Returns a mask of the numeric columns that are tokens, times or inputs of `derive`."""
    schema = features.schema
    columns = {schema.calendar_column, *(schema.derive.inputs if schema.derive else ())}
    for name, field in schema.fields.items():
        if isinstance(field, Numeric) and field.encoding == "token":
            columns.add(schema.get_column(name))
    return np.array([column in columns for column in schema.numeric_columns])


def _list_ambiguous_keys(features: Features) -> np.ndarray:
    """Returns the sorted keys of the tokens and bin edges that a float32 does not preserve."""
    schema = features.schema
    keys = [np.array([np.iinfo(np.int64).max])]  # Every search then finds an entry.
    for name, field in schema.fields.items():
        column = schema.get_column(name)
        if isinstance(field, Numeric) and column not in schema.derived_columns:
            boundaries = np.array(features.fields[name].edges)
            if field.encoding == "token":
                boundaries = features.fields[name].tokens.to_numpy()
            with np.errstate(over="ignore"):
                rounded = boundaries.astype(np.float32)
            is_lost = rounded.astype(str).astype(np.float64) != boundaries
            is_lost |= np.isfinite(boundaries) & (abs(boundaries) > _MAX_EXACT_INTEGER)
            bits = rounded[is_lost].view(np.int32).astype(np.int64)
            keys.append(bits + (schema.numeric_columns.index(column) << 32))
    return np.unique(np.concatenate(keys))


def _widen(numbers: tf.Tensor) -> tf.Tensor:
    """Returns the float64 of the shortest decimal that each float32 stands for, as files do.

    A plain cast would put 0.7 just below a bin's edge of 0.7.
    """
    exact = tf.cast(numbers, tf.float64)
    shortest = exact
    powers = 10.0 ** np.arange(23)  # All that a float64 holds exactly.
    exponent = tf.floor(tf.math.log(tf.abs(exact)) / np.log(10))
    for digit_count in (9, 8, 7, 6):
        decimals = tf.where(tf.math.is_finite(exponent), digit_count - 1 - exponent, 0)
        power = tf.gather(powers, tf.cast(tf.minimum(tf.abs(decimals), 22), tf.int32))
        rounded = tf.where(
            decimals < 0, tf.round(exact / power) * power, tf.round(exact * power) / power
        )
        shortest = tf.where(tf.equal(tf.cast(rounded, tf.float32), numbers), rounded, shortest)
    return shortest
