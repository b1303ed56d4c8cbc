"""The field-aware pair terms as a Keras 3 layer."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ffm_model.models.score import RowMajorBatch, compute_pair_terms

_SIGNIFICAND_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


@keras.saving.register_keras_serializable("ffm")
class FieldAwareInteraction(keras.layers.Layer):
    """The pair terms of a field-aware factorization machine, on Keras's TensorFlow back end.

    With f(i) the field of a row's feature i and x[i] its value, the output is

        sum_{i<j} dot(V[i, f(j)], V[j, f(i)]) * x[i] * x[j] / num_fields

    as in Juan, Zhuang, Chin and Lin, "Field-aware Factorization Machines for CTR Prediction"
    (RecSys 2016). Add a bias and linear terms to get the whole model.

    Args:
        field_sizes: The number of features in each field. Ids run through the fields in order.
        k: The length of each latent vector.
        initializer: The initializer of `latent`, [num_features, num_fields, k].
        regularizer: The regularizer of `latent`.

    Call arguments:
        ids: Integers [batch, features], dense or ragged, as `read_records` gives them. Floats
            are accepted if their dtype holds every id exactly.
        values: Floats of the same shape. Without them every value is 1, and 0 marks padding.

    Returns:
        float32 [batch, 1], under any dtype policy.

    Example:
        >>> layer = FieldAwareInteraction(field_sizes=[3, 4], k=8)
        >>> layer(np.array([[0, 5], [2, 3]])).shape
        TensorShape([2, 1])
    """

    def __init__(
        self,
        field_sizes: Sequence[int],
        k: int = 8,
        initializer: Any = "uniform",
        regularizer: Any = None,
        **options: Any,
    ) -> None:
        # Mixed precision would round float ids to 16 bits.
        super().__init__(**options | {"autocast": False})
        if keras.backend.backend() != "tensorflow":
            raise ValueError(
                f"The Keras back end is {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow."
            )
        if not len(field_sizes) or min(*field_sizes, k) < 1:
            raise ValueError(
                f"field_sizes and k must be at least 1. Received {field_sizes=} and {k=}."
            )
        self.field_sizes = tuple(map(int, field_sizes))
        self.k = k
        self.initializer = keras.initializers.get(initializer)
        self.regularizer = keras.regularizers.get(regularizer)
        self.latent = self.add_weight(
            name="latent",
            shape=(sum(self.field_sizes), len(self.field_sizes), k),
            initializer=self.initializer,
            regularizer=self.regularizer,
            autocast=False,  # Casting the whole table would make its gradient dense.
        )
        self.built = True

    def call(self, ids: Any, values: Any = None) -> tf.Tensor:
        self._check_id_dtype(ids.dtype)
        num_fields = len(self.field_sizes)
        if isinstance(ids, tf.RaggedTensor):
            num_rows = ids.nrows(tf.int32)
            row_ids = tf.cast(ids.value_rowids(), tf.int32)
        else:
            num_rows = tf.shape(ids)[0]
            row_ids = tf.range(tf.size(ids)) // tf.shape(ids)[1]
        ids = _flatten(ids, tf.int32)
        fields = tf.searchsorted(np.cumsum(self.field_sizes, dtype=np.int32), ids, side="right")
        values = None if values is None else _flatten(values, tf.float32)
        batch = RowMajorBatch(ids, values, row_ids * num_fields + fields, num_rows, num_fields)
        latent = tf.cast(tf.gather(self.latent, ids), tf.float32)
        return tf.reduce_sum(compute_pair_terms(latent, batch), axis=[1, 2])[:, None]

    def compute_output_spec(self, ids: Any, values: Any = None) -> keras.KerasTensor:
        self._check_id_dtype(ids.dtype)
        return keras.KerasTensor((ids.shape[0], 1), "float32")

    def _check_id_dtype(self, dtype: Any) -> None:
        """Raises if `dtype` is a float type that cannot hold every id exactly."""
        dtype_name = keras.backend.standardize_dtype(dtype)
        max_id = sum(self.field_sizes) - 1
        exact_limit = 2 ** _SIGNIFICAND_BITS.get(dtype_name, 0)
        if keras.backend.is_float_dtype(dtype_name) and max_id > exact_limit:
            raise ValueError(
                f"ids has dtype {dtype_name}, which rounds integers above {exact_limit:,}, but ids "
                f'go up to {max_id:,}. Pass integers, as in keras.Input(..., dtype="int32").'
            )

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "field_sizes": self.field_sizes,
            "k": self.k,
            "initializer": keras.initializers.serialize(self.initializer),
            "regularizer": keras.regularizers.serialize(self.regularizer),
        }


def _flatten(tensor: Any, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(tf.reshape(getattr(tensor, "flat_values", tensor), [-1]), dtype)
