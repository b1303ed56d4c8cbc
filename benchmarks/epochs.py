"""Times a back end's epochs on preloaded rows. Needs no TensorFlow."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.encoded import EncodedDataset
from benchmarks.measure import BenchmarkResult, MarkdownTable
from ffm_model.training.backends.cpu import CpuBackend
from ffm_model.training.optimizer import compute_averaging_rate

PARTS_PER_EPOCH = 4


def time_epochs(
    backend: Any, encoded: EncodedDataset, epochs: int, validate: bool = True
) -> BenchmarkResult:
    """Returns an epoch's median `seconds` of updates, and the best validation `loss`."""
    loaded = backend.load(encoded.get_rows("train"))
    rng = np.random.default_rng(0)
    seconds = np.zeros(epochs)
    losses: list[float] = []
    for epoch in range(epochs):
        for part in np.array_split(rng.permutation(encoded.num_train), PARTS_PER_EPOCH):
            started = time.perf_counter()
            backend.train(loaded, part)
            seconds[epoch] += time.perf_counter() - started
            if validate:
                backend.update_average(compute_averaging_rate(len(losses) + 1, PARTS_PER_EPOCH))
                weights = {
                    name: np.asarray(array) for name, array in backend.get_average_weights().items()
                }
                losses.append(encoded.compute_valid_loss(weights))
    return {"seconds": statistics.median(seconds), "loss": min(losses, default=np.nan)}


def compare_steps(
    device_name: str,
    encoded: EncodedDataset,
    large_feature_count: int,
    make_backend: Callable[[EncodedDataset, int], Any],
    batch_size: int,
    k_values: Sequence[int],
    epochs: int,
) -> None:
    """Prints a back end's speed and loss, against the CPU kernel and, if installed, PyTorch."""
    table = MarkdownTable(f"Millions of rows a second, {device_name}")
    million_rows = encoded.num_train / 1e6
    widened = encoded.add_features(large_feature_count)
    epochs = max(3, epochs)  # The first epoch compiles.
    for k in k_values:
        result = time_epochs(make_backend(encoded, k), encoded, epochs)
        large_result = time_epochs(make_backend(widened, k), widened, epochs, validate=False)
        cpu_backend = CpuBackend(
            encoded.make_initial_state(k),
            encoded.make_optimizer_config(),
            encoded.count_features(),
            1,
        )
        cpu_result = time_epochs(cpu_backend, encoded, epochs)
        columns = {
            "k": k,
            "ffm": million_rows / result["seconds"],
            f"with {large_feature_count:,} features": million_rows / large_result["seconds"],
            "ffm loss": f"{result['loss']:.5f}",
            "CPU kernel loss": f"{cpu_result['loss']:.5f}",
        }
        if importlib.util.find_spec("torch"):
            from benchmarks.peers.torch_step import TorchBackend

            peer = time_epochs(
                TorchBackend(encoded.make_initial_state(k), batch_size), encoded, epochs
            )
            columns |= {
                "torch.compile": million_rows / peer["seconds"],
                "speed-up": peer["seconds"] / result["seconds"],
                "torch loss": f"{peer['loss']:.5f}",
            }
        table.add_row(columns)
