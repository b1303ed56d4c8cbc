"""The compiled TensorFlow loop that applies the optimizer to many batches."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ffm_model.models.families.base import Family
from ffm_model.models.score import RowMajorBatch
from ffm_model.models.tasks.base import Task
from ffm_model.models.weights import Weights
from ffm_model.tensorflow_internals import add_optimization_barrier
from ffm_model.training.optimizer import LAYER_DECAY, OptimizerConfig, TrainingState

Tensors = dict[str, tf.Tensor]


class TrainStep:
    """Holds the variables that training changes. `data` comes from `to_padded_arrays`."""

    def __init__(
        self, family: Family, task: Task, state: TrainingState, optimizer_config: OptimizerConfig
    ) -> None:
        self._family = family
        self._task = task
        self.weights, self.accumulators = map(as_variables, state)
        self.linear_l2 = tf.Variable(optimizer_config.linear_l2)
        self.latent_l2 = tf.Variable(optimizer_config.latent_l2)
        self._optimizer_config = optimizer_config
        self._num_fields = len(optimizer_config.field_sizes)
        self._field_indices = tf.constant(
            np.repeat(np.arange(self._num_fields, dtype=np.int32), optimizer_config.field_sizes)
        )
        self.train = tf.function(self._train_batches, jit_compile=True, autograph=False)

    def gather_batch(
        self, data: Tensors, rows: tf.Tensor, max_entry_count: int
    ) -> tuple[RowMajorBatch, tf.Tensor]:
        """Returns the batch of `rows`, and each entry's row's weight, which is 0 for padding."""
        size = rows.shape[0]
        weights = _gather_or_zero(data["weights"], rows)
        is_row = rows >= 0
        rows = tf.maximum(rows, 0)
        if "starts" not in data:
            ids, values = (
                add_optimization_barrier(tf.reshape(tf.gather(data[name], rows), [-1]))
                if name in data
                else None
                for name in ("ids", "values")
            )
            entry_weights = tf.broadcast_to(weights[:, None], [size, self._num_fields])
            return RowMajorBatch(ids, values, None, size, self._num_fields), tf.reshape(
                entry_weights, [-1]
            )
        starts = tf.gather(data["starts"], rows)
        lengths = tf.where(is_row, tf.gather(data["starts"], rows + 1) - starts, 0)
        ends = tf.cumsum(lengths)
        entry_indices = tf.range(max_entry_count)
        row_indices = tf.cumsum(
            tf.math.unsorted_segment_sum(tf.ones_like(ends), ends, max_entry_count)
        )
        row_indices = tf.minimum(row_indices, size - 1)
        is_entry = entry_indices < ends[-1]
        entries = tf.where(
            is_entry, entry_indices + tf.gather(starts - ends + lengths, row_indices), 0
        )
        ids = add_optimization_barrier(tf.gather(data["ids"], entries))
        values = add_optimization_barrier(
            tf.where(is_entry, tf.gather(data["values"], entries), 0.0)
        )
        segment_ids = add_optimization_barrier(
            row_indices * self._num_fields + tf.gather(self._field_indices, ids)
        )
        entry_weights = tf.where(is_entry, tf.gather(weights, row_indices), 0.0)
        return RowMajorBatch(ids, values, segment_ids, size, self._num_fields), entry_weights

    def _train_batches(
        self, data: Tensors, batches: tf.Tensor, steps: tf.Tensor, max_entry_count: int
    ) -> tf.Tensor:
        """Trains on the first `steps` of [steps, batch] row indices, and sums their loss."""
        return tf.while_loop(
            lambda step, _: step < steps,
            lambda step, loss: (
                step + 1,
                loss + self._train_batch(data, batches[step], max_entry_count),
            ),
            (0, np.float64(0)),
        )[1]

    def _train_batch(self, data: Tensors, rows: tf.Tensor, max_entry_count: int) -> tf.Tensor:
        optimizer_config = self._optimizer_config
        batch, entry_weights = self.gather_batch(data, rows, max_entry_count)
        labels = tf.gather(data["labels"], tf.maximum(rows, 0))
        row_weights = _gather_or_zero(data["weights"], rows) * optimizer_config.weight_scale
        gathered = self._family.gather(self.weights, batch.ids)
        with tf.GradientTape() as tape:
            tape.watch(gathered)
            losses = self._task.loss(
                self._family.score_for_training(gathered, batch, rows[:2]), labels
            )
            loss = tf.reduce_sum(losses * row_weights)
        gradients = tape.gradient(loss, gathered, unconnected_gradients="zero")

        features = _Features.from_batch(batch, np.array(optimizer_config.field_sizes))
        occurrences = features.sum(entry_weights) * optimizer_config.weight_scale
        for name, parameter in self._family.parameters.items():
            if 0 in parameter.shape:
                continue
            gradient = tf.convert_to_tensor(gradients[name])
            rate = (
                optimizer_config.latent_rate
                if parameter.is_latent
                else optimizer_config.linear_rate
            )
            if parameter.dense_init_std is not None:
                self._update_layer(name, gradient)
            elif parameter.per_feature:
                l2 = self.latent_l2 if parameter.is_latent else self.linear_l2
                self._update_table(name, gradient, rate, features, features.read(l2) * occurrences)
            else:
                self.accumulators[name].assign_add(tf.reduce_mean(gradient**2))
                self.weights[name].assign_sub(rate * gradient / tf.sqrt(self.accumulators[name]))
        return tf.cast(loss, tf.float64) / optimizer_config.weight_scale

    def _update_layer(self, name: str, gradient: tf.Tensor) -> None:
        accumulator = self.accumulators[name]
        accumulator.assign(accumulator * LAYER_DECAY + gradient**2)
        self.weights[name].assign_sub(
            self._optimizer_config.layer_rate * gradient / tf.sqrt(accumulator + 1e-12)
        )

    def _update_table(
        self, name: str, gradient: tf.Tensor, rate: float, features: "_Features", l2: tf.Tensor
    ) -> None:
        """Takes a gradient for each entry, and the `l2` term of each of the `features`."""
        # Applying each entry's gradient alone would diverge on frequent features.
        gradient = features.sum(gradient)
        axes = list(range(1, len(gradient.shape)))
        accumulators = features.read(self.accumulators[name]) + tf.reduce_mean(gradient**2, axes)
        root = tf.reshape(tf.sqrt(accumulators), [-1] + [1] * len(axes))
        l2 = tf.reshape(l2, root.shape)
        step_size = add_optimization_barrier(-rate / (root + rate * l2))
        features.write(self.accumulators[name], accumulators)
        table = self.weights[name]
        features.add(table, (gradient + l2 * features.read(table)) * step_size)


class _Features(NamedTuple):
    """The features that a step updates, and the index of each entry's feature among them.

    A table with no more rows than the batch has entries is updated whole, and `ids` is None.
    Otherwise `ids` lists the distinct features, so that a step's cost ignores the table's size.
    It is padded with an id past the table's end, which XLA skips when writing. The entries are
    then taken in the `order` of their features, so that a GPU can add each run in registers.
    """

    ids: tf.Tensor | None
    order: tf.Tensor | None
    segment_ids: tf.Tensor
    size: int

    @classmethod
    def from_batch(cls, batch: RowMajorBatch, field_sizes: np.ndarray) -> "_Features":
        ids = batch.ids
        count = batch.ids.shape[0]
        num_features = int(field_sizes.sum())
        if num_features <= count:
            return cls(None, None, ids, num_features)
        max_per_field = batch.num_rows if batch.segment_ids is None else count
        size = min(count, int(np.minimum(field_sizes, max_per_field).sum()))
        negated, order = tf.math.top_k(-ids, count)
        is_new = tf.concat([[False], tf.not_equal(negated[1:], negated[:-1])], axis=0)
        ranks = add_optimization_barrier(tf.cumsum(tf.cast(is_new, tf.int32)))
        padding = tf.fill([size], num_features)
        return cls(
            tf.tensor_scatter_nd_update(padding, ranks[:, None], -negated), order, ranks, size
        )

    def sum(self, entries: tf.Tensor) -> tf.Tensor:
        if self.order is None:
            return tf.math.unsorted_segment_sum(entries, self.segment_ids, self.size)
        return tf.raw_ops.SegmentSumV2(
            data=tf.gather(entries, self.order),
            segment_ids=self.segment_ids,
            num_segments=self.size,
        )

    def read(self, table: tf.Variable) -> tf.Tensor:
        if self.ids is None:
            return table.read_value()
        return tf.gather(table, tf.minimum(self.ids, table.shape[0] - 1))

    def write(self, table: tf.Variable, rows: tf.Tensor) -> None:
        if self.ids is None:
            table.assign(rows)
        else:
            table.scatter_update(tf.IndexedSlices(rows, self.ids))

    def add(self, table: tf.Variable, rows: tf.Tensor) -> None:
        if self.ids is None:
            table.assign_add(rows)
        else:
            table.scatter_add(tf.IndexedSlices(rows, self.ids))


def as_variables(weights: Weights) -> Weights:
    """Puts weights on the device."""
    return {name: tf.Variable(array) for name, array in weights.items()}


def _gather_or_zero(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return tf.where(indices >= 0, tf.gather(values, tf.maximum(indices, 0)), 0.0)
