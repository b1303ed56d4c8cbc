"""Suites for the XLA step. `bundle` prepares it for a machine that has no TensorFlow."""

import gc
import gzip
import json
import math
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.bench import BenchmarkOptions, preprocess_workload
from benchmarks.encoded import LARGE_FEATURE_COUNT, EncodedDataset
from benchmarks.epochs import PARTS_PER_EPOCH, compare_steps
from benchmarks.workloads import Workload
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.models.families.factorization import Ffm
from ffm_model.models.tasks.binary import Binary
from ffm_model.storage.records import read_manifest
from ffm_model.training.backends.batches import (
    pad_to_round_size,
    split_into_batches,
    to_padded_arrays,
)
from ffm_model.training.backends.step import TrainStep
from ffm_model.training.dataset import Dataset
from ffm_model.training.hardware import Hardware
from ffm_model.training.optimizer import TrainingState, make_initial_accumulators


def measure_xla_step(bench: BenchmarkOptions) -> None:
    """Millions of rows a second through the XLA step, on a GPU if one is visible."""
    for workload in bench.prepare_workloads("main"):
        encoded, hardware = _encode_workload(workload)

        def make_backend(rows: EncodedDataset, k: int, hardware: Hardware = hardware) -> Any:
            return hardware.make_backend(
                _make_ffm(rows, k),
                Binary(),
                rows.make_initial_state(k),
                rows.make_optimizer_config(),
                rows.count_features(),
            )

        large_feature_count = (
            LARGE_FEATURE_COUNT if hardware.gpu_bytes else LARGE_FEATURE_COUNT // 10
        )
        compare_steps(
            str(hardware),
            encoded,
            large_feature_count,
            make_backend,
            hardware.batch_size,
            bench.k_values,
            bench.repeats,
        )


def write_bundle(bench: BenchmarkOptions) -> None:
    """Writes WORK/bundle, the rows and the XLA step, for `python -m benchmarks.bundled`."""
    [workload] = bench.prepare_workloads("main")
    directory = bench.work_directory / "bundle"
    encoded, hardware = _encode_workload(workload)
    directory.mkdir(exist_ok=True)
    encoded.save(directory / "rows.npz")
    steps = [
        export_step(rows, k, hardware.batch_size)
        for rows in (encoded, encoded.add_features(LARGE_FEATURE_COUNT))
        for k in bench.k_values
    ]
    (directory / "steps.json.gz").write_bytes(gzip.compress(json.dumps(steps).encode()))
    print(f"Wrote {directory}.")


def export_step(encoded: EncodedDataset, k: int, batch_size: int) -> dict[str, Any]:
    """Returns the step as StableHLO, with the names of the variables that follow its inputs."""
    num_fields = len(encoded.field_sizes)
    num_features = int(encoded.field_sizes.sum())
    family = _make_ffm(encoded, k)
    accumulators = make_initial_accumulators(family.parameters, num_fields, num_features)
    gc.collect()  # Frees the last step.
    # Only the shapes matter, and memory that is never written costs nothing.
    latent = tf.raw_ops.Empty(shape=[num_features, num_fields, k], dtype=tf.float32)
    step = TrainStep(
        family,
        Binary(),
        TrainingState(accumulators | {"latent": latent}, accumulators),
        encoded.make_optimizer_config(),
    )
    variables = {"linear_l2": step.linear_l2, "latent_l2": step.latent_l2}
    variables |= step.weights | {
        f"{name}_squares": sums for name, sums in step.accumulators.items()
    }
    names = {id(variable.handle): name for name, variable in variables.items()}
    part_rows = math.ceil(encoded.num_train / PARTS_PER_EPOCH)
    batches = pad_to_round_size(split_into_batches(np.arange(part_rows), batch_size), -1)
    inputs = tf.nest.map_structure(
        tf.constant, (to_padded_arrays(encoded.get_rows("train")), batches, 0)
    )
    text = step.train.experimental_get_compiler_ir(*inputs, 0)(stage="stablehlo")
    captured = step.train.get_concrete_function(*inputs, 0).captured_inputs
    return {
        "features": num_features,
        "k": k,
        "batch_size": batch_size,
        "text": text.replace("mhlo.copy", "stablehlo.convert"),
        "variables": [names[id(handle)] for handle in captured],
    }


def _make_ffm(encoded: EncodedDataset, k: int) -> Ffm:
    fields = {f"f{index}": "categorical" for index in range(len(encoded.field_sizes))}
    schema = Schema.load({"label": "y", "fields": fields})
    return Ffm(schema, encoded.field_sizes.tolist(), Settings(k=k), None)


def _encode_workload(workload: Workload) -> tuple[EncodedDataset, Hardware]:
    directory = str(preprocess_workload(workload))
    data = Dataset(directory, read_manifest(directory), Settings(backend="xla"))
    train = data.train.read(np.arange(len(data.train)))
    valid = data.valid.read(np.arange(len(data.valid)))
    return EncodedDataset.from_rows(train, valid, data.manifest.field_sizes), data.hardware
