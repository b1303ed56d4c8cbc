"""The optimizer that both back ends implement, and its initial state.

It is row-wise AdaGrad: a feature has one accumulator for its linear weight and one for all its
latent vectors. For a feature whose gradient over a batch is g, from rows of total weight n:

    accumulator += mean(g^2)
    weights = (sqrt(accumulator) * weights - rate * g) / (sqrt(accumulator) + rate * l2 * n)

The L2 term is a proximal step, which divides rather than subtracts, so no setting can make it
overshoot. A neural layer has an accumulator for each parameter instead, which decays by
LAYER_DECAY at each step, as in RMSProp.

A row that is already predicted well barely changes the vectors, yet costs as much as any other. So
the CPU back end uses importance sampling for latent updates: a row whose gradient,
`weight * |probability - label|`, is below a threshold t is sampled with probability gradient / t,
and its weight is divided by that probability. The expected gradient and L2 term stay the same.
Linear weights are updated on every row.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ffm_model.config.registry import FAMILIES
from ffm_model.config.settings import Settings
from ffm_model.machine import run_in_chunks
from ffm_model.models.weights import Parameter, Weights, get_pair_scale

_INITIAL_STDDEV = 0.08
# Many linear weights move the logit together, so they need smaller steps than vectors do.
_LINEAR_RATE_FACTOR = 0.18
_LAYER_RATE_FACTOR = 0.15
LAYER_DECAY = 0.99
_MAX_AGGREGATE_RATE_FACTOR = 30
_WIDE_FIELDS = 40


class TrainingState(NamedTuple):
    """Weights, and AdaGrad's accumulators: one for each parameter, or each of its features."""

    weights: Weights
    accumulators: Weights

    def release(self) -> "TrainingState":
        """Moves the arrays to a new state, so that they are freed when that one is."""
        moved = TrainingState(dict(self.weights), dict(self.accumulators))
        self.weights.clear()
        self.accumulators.clear()
        return moved


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer's constants. L2 terms are float32 [features], for each row of weight 1."""

    field_sizes: Sequence[int]
    linear_rate: float
    latent_rate: float
    linear_l2: np.ndarray
    latent_l2: np.ndarray
    weight_scale: float = 1.0
    sampling_threshold: float = 0.0
    layer_rate: float = 0.0

    @classmethod
    def from_settings(
        cls,
        settings: Settings,
        field_sizes: Sequence[int],
        counts: np.ndarray,
        typical_gradient: float,
        mean_weight: float = 1,
        step_rows: float = 1,
    ) -> "OptimizerConfig":
        """Scales the penalties to `counts`, the number of rows that hold each feature.

        A linear weight's penalty adds up to the same in each epoch, as a prior does. A vector's
        is lighter on each row the more rows there are, since they bring more evidence.

        AdaGrad would move a weight about sqrt(n) times as far in n steps as in one, so a step
        that stands for `step_rows` rows is that much longer. A step that stands for less than
        one row, as with immature delayed labels, keeps its fraction of a row's weight.
        """
        family = FAMILIES[settings.model]
        counts = np.maximum(counts, 1)
        l2 = family.default_l2 if settings.l2 is None else settings.l2
        rate = settings.learning_rate * _compute_width_factor(len(field_sizes)) ** 0.75
        return cls(
            field_sizes,
            rate * _LINEAR_RATE_FACTOR * min(max(step_rows, 1) ** 0.5, _MAX_AGGREGATE_RATE_FACTOR),
            rate,
            (settings.linear_l2 / counts).astype(np.float32),
            (l2 * get_pair_scale(len(field_sizes)) / counts**family.l2_power).astype(np.float32),
            min(step_rows, 1) / mean_weight,
            typical_gradient / 2,
            settings.learning_rate * _LAYER_RATE_FACTOR,
        )


def make_initial_state(
    parameters: Mapping[str, Parameter], num_fields: int, seen: np.ndarray, bias: float, seed: int
) -> TrainingState:
    """Returns a model that predicts by its bias alone, with small random vectors.

    A feature that is not `seen` in training starts at zero, so that it adds no noise in serving.
    """
    rng = np.random.default_rng(seed)
    weights = {}
    uniform_width = np.float32(_INITIAL_STDDEV * _compute_width_factor(num_fields) ** 0.5 * 12**0.5)
    for name, parameter in parameters.items():
        shape = parameter.get_full_shape(len(seen))
        if parameter.dense_init_std is not None:
            weights[name] = rng.normal(0, parameter.dense_init_std, shape).astype(np.float32)
            continue
        weights[name] = np.zeros(shape, np.float32)
        if parameter.is_latent:
            table = weights[name] if parameter.per_feature else weights[name][None]
            scales = uniform_width * (seen if parameter.per_feature else np.ones(1, bool))
            _fill_uniform(table, scales, int(rng.integers(1 << 63)))
    weights["bias"] = np.array(bias, np.float32)
    return TrainingState(weights, make_initial_accumulators(parameters, num_fields, len(seen)))


def _fill_uniform(table: np.ndarray, scales: np.ndarray, seed: int) -> None:
    """Fills each row with uniform numbers around zero, in a range as wide as its scale."""

    def fill(rows: slice) -> None:
        chunk = table[rows]
        np.random.default_rng([seed, rows.start]).random(dtype=np.float32, out=chunk)
        chunk -= 0.5
        chunk.T[...] *= scales[rows]

    run_in_chunks(fill, len(table), table[:1].nbytes)


def compute_averaging_rate(evaluation_step: int, checks_per_epoch: int) -> float:
    """Returns the moving average's update rate at an evaluation step, counted from 1.

    The average spans about an epoch, and less at first, when the weights change quickly.
    """
    return max(2 / (evaluation_step + 1), 1 / (checks_per_epoch + 1))


def make_initial_accumulators(
    parameters: Mapping[str, Parameter], num_fields: int, num_features: int
) -> Weights:
    """Returns AdaGrad's initial accumulators: about one row's squared gradient."""
    accumulators = {}
    for name, parameter in parameters.items():
        shape: tuple[int, ...] = ()
        if parameter.per_feature:
            shape = (num_features,)
        elif parameter.dense_init_std is not None:
            shape = parameter.shape
        value = get_pair_scale(num_fields) ** 2 if parameter.is_latent else 1
        accumulators[name] = np.full(shape, value, np.float32)
    return accumulators


def _compute_width_factor(num_fields: int) -> float:
    """Shrinks steps on wide rows, where all the fields' steps would add up to an overshoot."""
    return min(1, _WIDE_FIELDS / num_fields)
