import dataclasses
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from ffm_model.kernel._simd import TILE_SIZE
from ffm_model.machine import get_available_memory
from ffm_model.models.score import RowMajorBatch, compute_logits
from ffm_model.models.tasks.binary import Binary
from ffm_model.models.tasks.regression import Regression
from ffm_model.models.tasks.tweedie import Tweedie
from ffm_model.models.weights import count_slots, make_factorization_weights
from ffm_model.training.backends import cpu
from ffm_model.training.backends.batches import split_into_batches, to_padded_arrays
from ffm_model.training.backends.cpu import CpuBackend
from ffm_model.training.backends.step import TrainStep
from ffm_model.training.backends.xla import XlaBackend, estimate_variable_bytes
from ffm_model.training.optimizer import OptimizerConfig, TrainingState
from tests.helpers import create_family_for, make_random_problem

BINARY = Binary()


def make_problem(kind, num_fields, k, shape, size=5, num_rows=6):
    weights, _, rows = make_random_problem(
        num_fields, k, count_slots(kind, num_fields), shape, num_rows, size
    )
    linear, latent, *l2 = (
        np.random.default_rng(1).uniform(0.01, 0.1, (4, len(weights["linear"]))).astype("f4")
    )
    optimizer_config = OptimizerConfig([size] * num_fields, 0.07, 0.2, *l2, weight_scale=0.8)
    return (
        TrainingState(weights, make_factorization_weights(np.float32(0.5), linear, latent)),
        optimizer_config,
        rows,
    )


def make_xla_backend(state, optimizer_config, batch_size, task=BINARY):
    family = create_family_for(state.weights, optimizer_config.field_sizes)
    return XlaBackend(family, task, state, optimizer_config, batch_size, 1 << 20)


def run_autodiff_steps(state, optimizer_config, rows, order, batch_size, task=BINARY):
    """The documented rule, with gradients of the TensorFlow score with respect to whole tables."""
    weights, accumulators = ([np.array(a) for a in group.values()] for group in state)
    total = 0
    for first in range(0, len(order), batch_size):
        batch = rows.take(order[first : first + batch_size])
        variables = make_factorization_weights(*map(tf.Variable, weights))
        with tf.GradientTape() as tape:
            losses = task.loss(
                compute_logits(variables, RowMajorBatch.from_rows(batch)), batch.labels
            )
            loss = tf.reduce_sum(losses * batch.weights) * optimizer_config.weight_scale
        total += float(loss) / optimizer_config.weight_scale
        gradients = tape.gradient(loss, variables, unconnected_gradients="zero")
        entry_weights = (
            np.repeat(batch.weights, np.diff(batch.compute_row_offsets()))
            * optimizer_config.weight_scale
        )
        seen = np.bincount(batch.ids, entry_weights, len(weights[1]))
        rates = (
            optimizer_config.linear_rate,
            optimizer_config.linear_rate,
            optimizer_config.latent_rate,
        )
        penalties = (0, optimizer_config.linear_l2 * seen, optimizer_config.latent_l2 * seen)
        for part in range(3 if weights[2].size else 2):
            gradient = tf.convert_to_tensor([*gradients.values()][part]).numpy()
            accumulators[part] = accumulators[part] + (gradient**2).mean(
                axis=(1, 2) if part == 2 else ()
            )
            root = np.sqrt(accumulators[part])
            stepped = (root * weights[part].T - rates[part] * gradient.T) / (
                root + rates[part] * penalties[part]
            )
            weights[part] = stepped.T.astype("f4")
    return weights, accumulators, total


def assert_matches_autodiff(backend, state, optimizer_config, rows, batch_size, task=BINARY):
    order = np.random.default_rng(2).permutation(rows.num_rows)
    weights, accumulators, loss = run_autodiff_steps(
        state, optimizer_config, rows, order, batch_size, task
    )
    assert backend.train(backend.load(rows), order) == pytest.approx(loss, rel=1e-4)
    for actual, expected in zip(
        [*backend.get_current_weights().values(), *backend.get_accumulators().values()],
        weights + accumulators,
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=1e-4)
    assert np.abs(weights[1] - state.weights["linear"]).max() > 0.01


@pytest.mark.parametrize("shape", ["plain", "values", "multi"])
@pytest.mark.parametrize(
    ("kind", "num_fields", "k"),
    [("ffm", 1, 4), ("ffm", 2, 1), ("ffm", 4, 4), ("ffm", 7, 6), ("ffm", 9, 16), ("ffm", 39, 8),
     ("fm", 5, 3), ("fm", 4, 24), ("linear", 3, 4)],
)  # fmt: skip
def test_kernel_update_agrees_with_autodiff(kind, num_fields, k, shape):
    state, optimizer_config, rows = make_problem(kind, num_fields, k, shape)
    assert_matches_autodiff(
        CpuBackend(state, optimizer_config, np.ones(5 * num_fields), threads=1),
        state,
        optimizer_config,
        rows,
        1,
    )


@pytest.mark.parametrize(
    ("backend_name", "task"),
    [
        ("cpu", Regression()),
        ("cpu", Regression(0.0, 1.0, min_label=0.0)),
        ("cpu", Tweedie(variance=80.0, power=1.0)),
        ("cpu", Tweedie(variance=16.0, power=1.3)),
        ("cpu", Tweedie(variance=16.0, power=2.0)),
        ("xla", Tweedie(variance=16.0, power=1.3)),
    ],
)
def test_update_agrees_with_autodiff_for_other_losses(backend_name, task):
    state, config, rows = make_problem("ffm", 4, 4, "values")
    state.weights["bias"] = np.float32(-0.5)  # Some logits are then below the regression's bound.
    min_target = 0.1 if getattr(task, "power", None) == 2 else 0
    rows = rows._replace(labels=np.float32([0, 3, 0, 0.5, 1, 6]) + np.float32(min_target))
    if backend_name == "cpu":
        backend = CpuBackend(state, config, np.ones(20), 1, task.kernel_loss)
    else:
        backend = make_xla_backend(state, config, 1, task)
    assert_matches_autodiff(backend, state, config, rows, 1, task)


OTHER_WIDTH = """
import pickle, sys, numba, numpy
numba.njit(lambda: 0)()  # Settles the real features, to which LLVM lowers vectors of any width.
numba.config.CPU_FEATURES = sys.argv[1]
from ffm_model.kernel._simd import TILE_SIZE
from ffm_model.training.backends.cpu import CpuBackend
latent_tables = []
for state, config, rows in pickle.load(sys.stdin.buffer):
    backend = CpuBackend(state, config, numpy.ones(sum(config.field_sizes)), 1)
    backend.train(backend.load(rows), numpy.arange(rows.num_rows))
    latent_tables.append(backend.get_current_weights()["latent"][:])
pickle.dump((TILE_SIZE, latent_tables), sys.stdout.buffer)
"""


def test_kernel_update_is_the_same_with_another_processors_vectors(tmp_path):
    problems = [
        make_problem("ffm", 9, 6, "multi"),
        make_problem("ffm", 7, 4, "plain"),
        make_problem("fm", 5, 24, "values"),
    ]
    output = subprocess.check_output(
        [sys.executable, "-c", OTHER_WIDTH, "+avx512f" * (TILE_SIZE == 2)],
        input=pickle.dumps(problems),
        env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_OPT": "0"},
    )
    side, actual = pickle.loads(output)
    assert {side, TILE_SIZE} == {2, 4}
    for (state, optimizer_config, rows), latent in zip(problems, actual, strict=True):
        weights, _, _ = run_autodiff_steps(
            state, optimizer_config, rows, np.arange(rows.num_rows), 1
        )
        np.testing.assert_allclose(latent, weights[2], atol=2e-5, rtol=1e-4)


def test_kernel_update_is_the_same_for_features_that_are_not_frequent():
    state, optimizer_config, rows = make_problem("ffm", 6, 4, "multi", size=400, num_rows=20)
    assert_matches_autodiff(
        CpuBackend(state, optimizer_config, np.arange(2400) % 7, threads=1),
        state,
        optimizer_config,
        rows,
        1,
    )


@pytest.mark.parametrize(
    ("kind", "num_fields", "k", "shape", "size", "batch_size"),
    [
        ("ffm", 2, 1, "plain", 3, 4),  # The whole table is updated.
        ("ffm", 7, 6, "plain", 5, 4),  # Only the batch's features are.
        ("ffm", 4, 4, "values", 5, 1),
        ("ffm", 5, 8, "multi", 4, 8),
        ("ffm", 9, 3, "multi", 30, 3),
        ("fm", 5, 3, "multi", 9, 4),
        ("linear", 3, 4, "values", 9, 4),
    ],
)
def test_xla_update_agrees_with_autodiff(kind, num_fields, k, shape, size, batch_size):
    state, optimizer_config, rows = make_problem(kind, num_fields, k, shape, size, num_rows=11)
    assert_matches_autodiff(
        make_xla_backend(state, optimizer_config, batch_size),
        state,
        optimizer_config,
        rows,
        batch_size,
    )


@pytest.mark.skipif(get_available_memory() < 10 << 30, reason="reserves 8 GiB of address space")
def test_xla_updates_rows_beyond_element_2_to_the_31():
    state, optimizer_config, rows = make_problem("ffm", 2, 1024, "plain")
    order = np.arange(rows.num_rows)
    (_, _, expected_latent), _, _ = run_autodiff_steps(state, optimizer_config, rows, order, 3)

    # Unused features come first, so that every used row starts at element 2^31 or later.
    offset = 2**31 // state.weights["latent"][0].size
    used_ids = offset + np.arange(sum(optimizer_config.field_sizes))

    def prepend_unused(array):
        return np.pad(array, (offset, 0), constant_values=1) if array.ndim == 1 else array

    large_optimizer_config = dataclasses.replace(
        optimizer_config,
        field_sizes=[offset + optimizer_config.field_sizes[0], optimizer_config.field_sizes[1]],
        linear_l2=prepend_unused(optimizer_config.linear_l2),
        latent_l2=prepend_unused(optimizer_config.latent_l2),
    )
    weights = {name: prepend_unused(array) for name, array in state.weights.items()}
    accumulators = {name: prepend_unused(array) for name, array in state.accumulators.items()}
    # Pages that are never written take no physical memory.
    weights["latent"] = tf.raw_ops.Empty(shape=[used_ids[-1] + 1, 2, 1024], dtype=tf.float32)
    family = create_family_for(weights, large_optimizer_config.field_sizes)
    step = TrainStep(family, Binary(), TrainingState(weights, accumulators), large_optimizer_config)
    del weights  # A second reference to the table would make the first write copy it.
    table = step.weights["latent"]

    @tf.function(jit_compile=True, autograph=False)
    def write_used_rows():
        table.scatter_update(tf.IndexedSlices(state.weights["latent"], used_ids))

    write_used_rows()
    data = to_padded_arrays(rows)
    data["ids"] += offset
    step.train(data, split_into_batches(order, 3), tf.constant(2), 0)
    np.testing.assert_allclose(table.value()[offset:], expected_latent, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["cpu", "xla"])
def test_best_weights_are_the_average_when_they_were_kept(name):
    state, optimizer_config, rows = make_problem("ffm", 3, 4, "multi")
    backend = (
        CpuBackend(state, optimizer_config, np.ones(15), 2)
        if name == "cpu"
        else make_xla_backend(state, optimizer_config, 2)
    )
    loaded, order = backend.load(rows), np.arange(rows.num_rows)
    backend.update_average(1)
    backend.train(loaded, order)
    backend.update_average(0.25)
    expected = make_factorization_weights(
        *(
            0.75 * a + 0.25 * b
            for a, b in zip(
                state.weights.values(),
                map(np.asarray, backend.get_current_weights().values()),
                strict=True,
            )
        )
    )
    np.testing.assert_allclose(
        backend.compute_logits(loaded),
        compute_logits(expected, RowMajorBatch.from_rows(rows)),
        atol=2e-3,
    )
    backend.keep_best()
    backend.train(loaded, order)
    backend.update_average(1)
    np.testing.assert_allclose(backend.finish().weights["latent"], expected["latent"], atol=1e-3)


def test_xla_restores_latent_tables_as_float16_and_returns_float32():
    state, optimizer_config, _ = make_problem("ffm", 3, 4, "plain")
    average = state.weights
    best = {name: array * 3 for name, array in average.items()}
    backend = make_xla_backend(state, optimizer_config, 2)
    backend.restore(average, best)
    for actual, original in [
        (backend.get_average_weights(), average),
        (backend.get_best_weights(), best),
    ]:
        rounded = original["latent"].astype(np.float16).astype(np.float32)
        np.testing.assert_array_equal(actual["latent"], rounded, strict=True)
        np.testing.assert_array_equal(actual["linear"], original["linear"], strict=True)


@pytest.mark.parametrize("feature_count", [7_000_000, 10_000_000, 13_700_000, 20_000_000])
def test_xla_memory_estimate_covers_power_of_two_allocator_regions(feature_count):
    family = create_family_for({"latent": np.empty((0, 39, 8))}, [feature_count // 39] * 39)
    table_bytes = family.num_features * 39 * 8 * 4
    half_table_bytes = table_bytes // 2
    region_bytes = 1 << (table_bytes - 1).bit_length()
    half_tables_outside_region = 2 - (region_bytes - table_bytes) // half_table_bytes
    reserved_bytes = region_bytes + half_tables_outside_region * half_table_bytes
    assert reserved_bytes <= estimate_variable_bytes(family) < 2.6 * table_bytes


@pytest.mark.parametrize(("kind", "shape"), [("ffm", "plain"), ("ffm", "multi"), ("fm", "values")])
def test_stepping_on_a_sample_of_easy_rows_keeps_the_expected_step(kind, shape):
    state, optimizer_config, rows = make_problem(kind, 4, 4, shape, num_rows=8)
    # Small steps and huge sums, so that the gradients and step sizes stay as they began.
    state = TrainingState(
        state.weights,
        make_factorization_weights(*(square + 1e6 for square in state.accumulators.values())),
    )
    order = np.random.default_rng(3).permutation(np.arange(16_000) % 8)

    def measure_update(min_gradient):
        sampled = dataclasses.replace(
            optimizer_config, latent_rate=0.02, sampling_threshold=min_gradient
        )
        backend = CpuBackend(state, sampled, np.ones(20), threads=1)
        backend.train(backend.load(rows), order)
        return backend.get_current_weights()["latent"] - state.weights["latent"]

    every, sample = measure_update(0), measure_update(2)
    assert 0.002 < np.linalg.norm(sample - every) / np.linalg.norm(every) < 0.1


def test_threads_take_each_row_once_and_their_merges_lose_no_change(monkeypatch):
    monkeypatch.setattr(cpu, "_MERGE_INTERVAL_ROWS", 2)
    monkeypatch.setattr(cpu, "_CONVERGENCE_ROWS", np.inf)  # Each change is then added in full.
    state, optimizer_config, rows = make_problem("ffm", 4, 4, "plain", num_rows=8)
    still = dataclasses.replace(optimizer_config, linear_rate=0, latent_rate=0)

    def train_accumulators(threads):
        """Weights that stay put add the same to AdaGrad's sums in any order."""
        backend = CpuBackend(state, still, np.ones(20), threads)
        backend.train(backend.load(rows), np.arange(100_001) % 8)
        return backend.get_accumulators()["linear"]

    np.testing.assert_allclose(train_accumulators(4), train_accumulators(1), rtol=2e-3)
