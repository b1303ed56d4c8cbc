"""A model's parameters and their shapes. Imports no TensorFlow, since the CPU kernel uses it.

A feature has one latent vector for each *slot*. An FFM has a slot for each field, an FM has one
slot, and a linear model has none.
"""

from typing import Any, NamedTuple

import numpy as np

_CACHE_LINE_BYTES = 64

Array = Any  # A NumPy array, a tensor or a variable.

# A model's float32 arrays, keyed by the names of its family's parameters.
Weights = dict[str, Array]


class Parameter(NamedTuple):
    """Describes one of a family's arrays.

    Attributes:
        shape: The array's shape or, if it is `per_feature`, the shape of each feature's row.
        per_feature: Whether it is an embedding table: one row a feature, updated sparsely.
        is_latent: Whether it has the latent vectors' random initialization, learning rate and
            penalty. Otherwise it starts at zero and has those of the linear weights.
        dense_init_std: Set for a weight of a neural network: the standard deviation of its
            initial values. Each element then has its own decaying accumulator, as in RMSProp.
    """

    shape: tuple[int, ...] = ()
    per_feature: bool = False
    is_latent: bool = False
    dense_init_std: float | None = None

    def get_full_shape(self, num_features: int) -> tuple[int, ...]:
        """Returns the shape of the whole array."""
        return (num_features, *self.shape) if self.per_feature else self.shape


def make_factorization_parameters(slots: int, k: int) -> dict[str, Parameter]:
    """Returns the parameters of the factorization families."""
    return make_factorization_weights(
        bias=Parameter(),
        linear=Parameter(per_feature=True),
        latent=Parameter((slots, k), per_feature=True, is_latent=True),
    )


def make_factorization_weights(bias: Array, linear: Array, latent: Array) -> Weights:
    """Returns a factorization model's weights: [], [num_features] and [num_features, slots, k]."""
    return {"bias": bias, "linear": linear, "latent": latent}


def count_slots(model_type: str, num_fields: int) -> int:
    """Returns the number of latent vectors of a feature in a `linear`, `fm` or `ffm` model."""
    return {"linear": 0, "fm": 1, "ffm": num_fields}[model_type]


def get_pair_scale(num_fields: int) -> float:
    """Returns the factor on the sum over pairs, which keeps its variance stable as fields grow."""
    return 1 / num_fields


def allocate_aligned_rows(num_rows: int, row_size: int, dtype: type = np.float32) -> np.ndarray:
    """Returns zeros [num_rows, row_size] that start on a cache line."""
    buffer: np.ndarray = np.zeros(num_rows * row_size + _CACHE_LINE_BYTES, dtype)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES // buffer.itemsize
    return buffer[start : start + num_rows * row_size].reshape(num_rows, row_size)
