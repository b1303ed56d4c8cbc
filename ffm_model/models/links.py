"""The inverse link function, which maps a model's logit to its output."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf

from ffm_model.models.metrics import sigmoid

_ARRAY_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "identity": np.asarray,
    "sigmoid": sigmoid,
    "exp": np.exp,
}
_TENSOR_FUNCTIONS: dict[str, Callable[..., tf.Tensor]] = {
    "identity": tf.identity,
    "sigmoid": tf.sigmoid,
    "exp": tf.exp,
}
# A probability of 0 or 1 would have an infinite log loss. This clips one at about 1e-7.
_MAX_INVERTED_LOGIT = 16.0
_INVERSE_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": np.asarray,
    "sigmoid": lambda p: np.log(p / (1 - p)).clip(-_MAX_INVERTED_LOGIT, _MAX_INVERTED_LOGIT),
    "exp": np.log,
}


class InverseLink(NamedTuple):
    """`function(clip(logit * scale + offset, lower, upper))`."""

    function: Literal["identity", "sigmoid", "exp"] = "identity"
    scale: float = 1.0
    offset: float = 0.0
    lower: float = -math.inf
    upper: float = math.inf

    def apply_to_array(self, logits: np.ndarray) -> np.ndarray:
        """Returns float64 outputs."""
        values = logits.astype(np.float64) * self.scale + self.offset
        return _ARRAY_FUNCTIONS[self.function](values.clip(self.lower, self.upper))

    def invert(self, outputs: np.ndarray) -> np.ndarray:
        """Returns the logits that give `outputs`, and NaN outside the range of `function`."""
        with np.errstate(divide="ignore", invalid="ignore"):
            values = _INVERSE_FUNCTIONS[self.function](np.where(np.isinf(outputs), np.nan, outputs))
        return (values.clip(self.lower, self.upper) - self.offset) / self.scale

    def apply_to_tensor(self, logits: tf.Tensor) -> tf.Tensor:
        """Returns outputs of the dtype of `logits`. Identity steps add no op to the graph."""
        values = logits
        if (self.scale, self.offset) != (1, 0):
            values = values * self.scale + self.offset
        if (self.lower, self.upper) != (-math.inf, math.inf):
            values = tf.clip_by_value(values, self.lower, self.upper)
        return _TENSOR_FUNCTIONS[self.function](values)
