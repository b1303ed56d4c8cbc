"""The XLA back end: rows and weights stay on the device, where a compiled step runs on them."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ffm_model.config.rows import Rows
from ffm_model.models.families.base import Family
from ffm_model.models.tasks.base import Task
from ffm_model.models.weights import Parameter, Weights
from ffm_model.training.backends.batches import (
    count_entries,
    pad_to_round_size,
    round_up,
    split_into_batches,
    to_padded_arrays,
)
from ffm_model.training.backends.step import Tensors, TrainStep, as_variables
from ffm_model.training.optimizer import OptimizerConfig, TrainingState

_SCORING_BATCH_FLOATS = 8 << 20
# A feature's two AdaGrad accumulators, two L2 penalties and field index.
_FEATURE_STATE_BYTES = 20


class _DeviceRows(NamedTuple):
    """Rows on the device, and the number of entries in each."""

    tensors: Tensors
    lengths: np.ndarray

    def make_batches(self, order: np.ndarray, size: int) -> tuple[np.ndarray, int]:
        batches = split_into_batches(order, size)
        return batches, count_entries(batches, self.lengths) if "starts" in self.tensors else 0


class XlaBackend:
    """Trains on batches of `batch_size` rows, on a GPU if one is visible.

    The average and the best weights store latent tables as float16. Assigning one variable to
    another shares its buffer until either is written.
    """

    def __init__(
        self,
        family: Family,
        task: Task,
        state: TrainingState,
        optimizer_config: OptimizerConfig,
        batch_size: int,
        buffer_bytes: int,
    ) -> None:
        self.buffer_bytes = buffer_bytes
        self.window_bytes = min(buffer_bytes // 2, 160 << 20)
        self._step = TrainStep(family, task, state, optimizer_config)
        self._batch_size = batch_size
        self._family = family
        self._average = {
            name: tf.Variable(np.zeros(variable.shape, _get_average_dtype(family.parameters[name])))
            for name, variable in self._step.weights.items()
        }
        self._best = as_variables(self._average)
        self._score_batch = tf.function(self._score, jit_compile=True, autograph=False)
        self._update_average = tf.function(
            self._interpolate_average, jit_compile=True, autograph=False
        )

    def load(self, rows: Rows) -> _DeviceRows:
        tensors = {name: tf.identity(array) for name, array in to_padded_arrays(rows).items()}
        return _DeviceRows(tensors, np.diff(rows.compute_row_offsets()))

    def train(self, loaded: _DeviceRows, order: np.ndarray) -> float:
        batches, max_entry_count = loaded.make_batches(order, self._batch_size)
        steps = tf.constant(len(batches))
        return float(
            self._step.train(loaded.tensors, pad_to_round_size(batches, -1), steps, max_entry_count)
        )

    def update_average(self, rate: float) -> None:
        self._update_average(tf.constant(rate, tf.float32))

    def compute_logits(self, loaded: _DeviceRows) -> np.ndarray:
        num_rows = len(loaded.lengths)
        row_floats = (
            loaded.lengths.mean() * self._family.count_floats_per_row() / self._family.num_fields
        )
        size = round_up(min(num_rows, max(1, int(_SCORING_BATCH_FLOATS / row_floats))))
        batches, max_entry_count = loaded.make_batches(np.arange(num_rows), size)
        logits = [self._score_batch(loaded.tensors, rows, max_entry_count) for rows in batches]
        return np.concatenate(logits)[:num_rows]

    def keep_best(self) -> None:
        _assign(self._best, self._average)

    def get_current_weights(self) -> Weights:
        return _copy_to_host(self._step.weights)

    def get_accumulators(self) -> Weights:
        return _copy_to_host(self._step.accumulators)

    def get_average_weights(self) -> Weights:
        return _copy_to_host(self._average)

    def get_best_weights(self) -> Weights:
        return _copy_to_host(self._best)

    def restore(self, average: Weights, best: Weights) -> None:
        # In this order, the device never holds a third float16 table.
        _assign(self._average, _cast_like(best, self._average))
        self.keep_best()
        _assign(self._average, _cast_like(average, self._average))

    def finish(self) -> TrainingState:
        return TrainingState(self.get_best_weights(), self.get_accumulators())

    def free(self) -> None:
        vars(self._step).clear()  # The compiled functions refer back to both objects.
        vars(self).clear()

    def _interpolate_average(self, rate: tf.Tensor) -> None:
        for name, average in self._average.items():
            blended = tf.cast(average, tf.float32) * (1 - rate) + self._step.weights[name] * rate
            average.assign(tf.cast(blended, average.dtype))

    def _score(self, data: Tensors, rows: tf.Tensor, max_entry_count: int) -> tf.Tensor:
        batch, _ = self._step.gather_batch(data, rows, max_entry_count)
        gathered = self._family.gather(self._average, batch.ids)
        widened = {name: tf.cast(tensor, tf.float32) for name, tensor in gathered.items()}
        return self._family.score(widened, batch)


def estimate_variable_bytes(family: Family) -> int:
    """Returns the device memory that the back end's variables need, without a step's temporaries.

    TensorFlow's GPU allocator reserves regions whose sizes are powers of two, and a tensor cannot
    span two. The end of the float32 table's region is unusable if it is smaller than a float16
    table, so the estimate includes one more of those.
    """
    total_bytes = _FEATURE_STATE_BYTES * family.num_features
    largest_average_bytes = 0
    for parameter in family.parameters.values():
        element_count = math.prod(parameter.get_full_shape(family.num_features))
        average_bytes = element_count * _get_average_dtype(parameter).itemsize
        total_bytes += 4 * element_count + 2 * average_bytes
        largest_average_bytes = max(largest_average_bytes, average_bytes)
    return total_bytes + largest_average_bytes


def _get_average_dtype(parameter: Parameter) -> np.dtype:
    return np.dtype(np.float16 if parameter.per_feature and parameter.is_latent else np.float32)


def _cast_like(weights: Weights, variables: Weights) -> Weights:
    return {
        name: np.asarray(weights[name], variable.dtype.as_numpy_dtype)
        for name, variable in variables.items()
    }


def _assign(variables: Weights, values: Weights) -> None:
    for name, variable in variables.items():
        variable.assign(values[name])


def _copy_to_host(variables: Weights) -> Weights:
    """Returns float32 copies on the host."""
    return {name: np.array(variable.value(), np.float32) for name, variable in variables.items()}
