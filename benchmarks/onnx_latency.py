"""The suite for the ONNX export."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from benchmarks.bench import BenchmarkOptions
from benchmarks.measure import BenchmarkResult, MarkdownTable, run_ffm, run_interleaved
from benchmarks.workloads import Workload
from ffm_model.config.extras import import_optional
from ffm_model.config.schema import Schema

# Each batch size, and the number of distinct requests that are timed.
_REQUEST_COUNTS = {1: 500, 500: 20}

Request = Mapping[str, Any]


def measure_onnx(bench: BenchmarkOptions) -> None:
    """Loading time and latency of ONNX Runtime and of the SavedModel's signature, at k=8."""
    table = MarkdownTable("ONNX")
    for workload in bench.prepare_workloads("main"):
        run_directory = workload.work_directory / "onnx"
        onnx_path = workload.work_directory / "model.onnx"
        run_ffm("fit", *workload.input_options, "--output", run_directory, "--k=8", "--epochs=1")
        run_ffm("export", "--model", run_directory, "--output", onnx_path)
        for step, variants in _make_timers(workload, run_directory / "model", onnx_path).items():
            results = run_interleaved(variants, bench.repeats)
            times = {name: 1000 * result["seconds"] for name, result in results.items()}
            cells = {f"{name}, ms": milliseconds for name, milliseconds in times.items()}
            speedup = times["SavedModel"] / times["ONNX"]
            table.add_row({"workload": workload.name, "step": step, **cells, "speed-up": speedup})


def _make_timers(
    workload: Workload, model_directory: Path, onnx_path: Path
) -> dict[str, dict[str, Callable[[], BenchmarkResult]]]:
    """Both runtimes have their default threads, and receive inputs that are already converted."""
    onnxruntime = import_optional("onnxruntime", "onnx", "The onnx suite")
    saved_model = tf.saved_model.load(str(model_directory))
    session = onnxruntime.InferenceSession(onnx_path)

    def call_signature(request: Request) -> None:
        saved_model.signatures["serving_default"](**request)

    def make_timer(
        function: Callable[[Any], Any], arguments: Sequence[Any]
    ) -> Callable[[], BenchmarkResult]:
        return functools.partial(_time_calls, function, arguments)

    timers = {
        "load": {
            "SavedModel": make_timer(tf.saved_model.load, [str(model_directory)]),
            "ONNX": make_timer(onnxruntime.InferenceSession, [onnx_path]),
        }
    }
    for row_count, request_count in _REQUEST_COUNTS.items():
        requests = _read_requests(workload, row_count, request_count)
        timers[f"{row_count}-row request"] = {
            "SavedModel": make_timer(call_signature, tf.nest.map_structure(tf.constant, requests)),
            "ONNX": make_timer(functools.partial(session.run, None), requests),
        }
    return timers


def _read_requests(workload: Workload, row_count: int, request_count: int) -> list[Request]:
    schema = Schema.load(workload.schema)
    dtypes = dict.fromkeys(schema.text_columns, "str")
    rows = pd.read_csv(workload.get_csv("test"), dtype=dtypes, nrows=row_count * request_count)
    rows = rows.fillna(dict.fromkeys(schema.text_columns, ""))
    columns = {
        name: rows[column].to_numpy(object if column in dtypes else np.float64)
        for column, name in schema.input_names.items()
    }
    return [
        {name: column[start : start + row_count] for name, column in columns.items()}
        for start in range(0, len(rows), row_count)
    ]


def _time_calls(function: Callable[[Any], Any], arguments: Sequence[Any]) -> BenchmarkResult:
    """Returns the median wall time of a call with each of `arguments`."""
    seconds = []
    for argument in arguments:
        start = time.perf_counter()
        function(argument)
        seconds.append(time.perf_counter() - start)
    return {"seconds": statistics.median(seconds)}
