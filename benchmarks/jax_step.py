"""Runs the XLA step's StableHLO without TensorFlow. Needs JAX."""

import re
from typing import Any

import jax
import jax.extend
import numpy as np
from jax._src.compiler import get_compile_options

from benchmarks.encoded import EncodedDataset
from ffm_model.config.rows import Rows
from ffm_model.models.weights import (
    Weights,
    make_factorization_parameters,
    make_factorization_weights,
)
from ffm_model.training.backends.batches import (
    pad_to_round_size,
    split_into_batches,
    to_padded_arrays,
)
from ffm_model.training.optimizer import make_initial_accumulators

_SAMPLED_FEATURES = 100_000


def describe_device() -> str:
    """Returns the name of the device that JAX uses."""
    return str(jax.devices()[0].device_kind)


class JaxBackend:
    """The back-end methods that `time_epochs` calls. `step` is the result of `export_step`."""

    def __init__(self, step: dict[str, Any], encoded: EncodedDataset) -> None:
        optimizer_config = encoded.make_optimizer_config()
        client = jax.extend.backend.get_backend()
        options = get_compile_options(1, 1)
        self._program = client.compile_and_load(step["text"], client.devices()[:1], options)
        self._names = step["variables"]
        self._batch_size = step["batch_size"]
        # The outputs are the loss, then the new values of these arguments.
        self._updated = list(map(int, re.findall(r"parameter_number = (\d+)", step["text"])))
        # A large table repeats its first vectors, so that the host need not initialize them all.
        bias, _, latent = encoded.make_initial_state(step["k"], _SAMPLED_FEATURES).weights.values()
        accumulators = make_initial_accumulators(
            make_factorization_parameters(0, 0), len(optimizer_config.field_sizes), step["features"]
        )
        arrays = {f"{name}_squares": sums for name, sums in accumulators.items()} | {
            "bias": bias,
            "linear": np.zeros(step["features"], np.float32),
            "latent": jax.jit(lambda x: x[jax.numpy.arange(step["features"]) % len(x)])(latent),
            "linear_l2": optimizer_config.linear_l2,
            "latent_l2": optimizer_config.latent_l2,
        }
        self._variables = jax.device_put(arrays)
        self._average = make_factorization_weights(
            np.float32(0), np.float32(0), np.float16(0)
        )  # As in XlaBackend.

    def load(self, rows: Rows) -> list[jax.Array]:
        """Copies rows to the device, in the order in which TensorFlow flattens them."""
        return [jax.device_put(array) for _, array in sorted(to_padded_arrays(rows).items())]

    def train(self, loaded: list[jax.Array], order: np.ndarray) -> float:
        """Trains on the rows that `order` lists, and waits for the device."""
        batches = split_into_batches(order, self._batch_size)
        inputs = [
            *loaded,
            *jax.device_put([pad_to_round_size(batches, -1), np.int32(len(batches))]),
        ]
        loss, *updated = self._program.execute(
            inputs + [self._variables[name] for name in self._names]
        )
        for argument, array in zip(self._updated, updated, strict=True):
            self._variables[self._names[argument - len(inputs)]] = array
        return float(loss)

    def update_average(self, fraction: float) -> None:
        """Moves the average a `fraction` of the way to the current weights."""
        for name, old in self._average.items():
            blended = old.astype(np.float32) * (1 - fraction) + self._variables[name] * fraction
            self._average[name] = blended.astype(old.dtype)

    def average(self) -> Weights:
        """Returns the average."""
        return {name: np.asarray(array, np.float32) for name, array in self._average.items()}
