"""Times the `bundle` suite's output where there is no TensorFlow, as on many GPU machines.

`python -m benchmarks.bundled BUNDLE steps` runs the XLA step's StableHLO through JAX.
`python -m benchmarks.bundled BUNDLE threads --libffm PATH` runs the CPU back end against libffm.
"""

import argparse
import functools
import gzip
import itertools
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from benchmarks.encoded import LARGE_FEATURE_COUNT, EncodedDataset
from benchmarks.epochs import compare_steps, time_epochs
from benchmarks.measure import BenchmarkResult, MarkdownTable, run_interleaved
from benchmarks.peers.libffm import time_libffm
from ffm_model.config.rows import Rows
from ffm_model.training.backends.cpu import CpuBackend

_EPOCHS = 2


def measure_steps(encoded: EncodedDataset, args: argparse.Namespace) -> None:
    """Prints the speed of the bundled steps."""
    from benchmarks.jax_step import JaxBackend, describe_device

    exported = json.loads(gzip.decompress((args.bundle / "steps.json.gz").read_bytes()))
    steps_by_size = {(step["features"], step["k"]): step for step in exported}
    compare_steps(
        f"StableHLO through JAX on {describe_device()}",
        encoded,
        LARGE_FEATURE_COUNT,
        lambda rows, k: JaxBackend(steps_by_size[rows.field_sizes.sum(), k], rows),
        exported[0]["batch_size"],
        args.k,
        args.repeats,
    )


def measure_threads(encoded: EncodedDataset, args: argparse.Namespace) -> None:
    """Prints an epoch's seconds for each number of threads, against libffm on the same ids."""
    table = MarkdownTable("CPU epoch, on rows in memory")
    optimizer_config = encoded.make_optimizer_config()
    feature_counts = encoded.count_features()

    def time_cpu_backend(k: int, thread_count: int) -> BenchmarkResult:
        backend = CpuBackend(
            encoded.make_initial_state(k), optimizer_config, feature_counts, thread_count
        )
        return time_epochs(backend, encoded, _EPOCHS)

    with tempfile.TemporaryDirectory() as directory:
        for split in ("train", "valid"):
            _write_libffm(encoded.get_rows(split), Path(directory, f"{split}.ffm"))
        for k, thread_count in itertools.product(args.k, args.threads):
            variants = {
                "ffm": functools.partial(time_cpu_backend, k, thread_count),
                "libffm": functools.partial(
                    time_libffm, args.libffm, Path(directory), k, thread_count, _EPOCHS
                ),
            }
            results = run_interleaved(variants, args.repeats)
            table.add_row(
                {"k": k, "threads": thread_count}
                | {f"{name} s": result["seconds"] for name, result in results.items()}
                | {"speed-up": results["libffm"]["seconds"] / results["ffm"]["seconds"]}
                | {f"{name} loss": f"{result['loss']:.4f}" for name, result in results.items()}
            )


def _write_libffm(rows: Rows, path: Path) -> None:
    cells = [
        pc.binary_join_element_wise(str(field), pa.array(ids).cast(pa.string()), "1", ":")
        for field, ids in enumerate(rows.ids.reshape(rows.num_rows, -1).T)
    ]
    columns = [rows.labels.astype(np.int8), *cells]
    table = pa.table({str(index): column for index, column in enumerate(columns)})
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=" ", quoting_style="none")
    pyarrow.csv.write_csv(table, path, options)


def main() -> None:
    """Runs one suite."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bundled", epilog=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("suite", choices=["steps", "threads"])
    parser.add_argument("--libffm", type=lambda path: Path(path).resolve(), help="ffm-train")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--k", type=int, nargs="+", default=[4, 8])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the GPU.
    suite = measure_steps if args.suite == "steps" else measure_threads
    suite(EncodedDataset.load(args.bundle / "rows.npz"), args)


if __name__ == "__main__":
    main()
