"""Suites that time training alone."""

import functools
import itertools
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import pipelines
from benchmarks.bench import BenchmarkOptions, encode_for_peers, preprocess_workload, read_metrics
from benchmarks.measure import BenchmarkResult, MarkdownTable, run_ffm, run_interleaved, run_process
from benchmarks.peers import fwumious
from benchmarks.peers.libffm import time_libffm
from benchmarks.workloads import Workload, prepare_workload
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.storage.records import read_manifest
from ffm_model.training.data_loader import map_with_prefetch
from ffm_model.training.dataset import Dataset

# Peers print coarse times, so small sets train for more epochs.
_MIN_EPOCHS = 3
_MAX_EPOCHS = 500
_MIN_TOTAL_ROWS = 3_000_000

# Times one trainer, given the options, the workload, k, the thread count and the epoch count.
_Timer = Callable[[BenchmarkOptions, Workload, int, int, int], BenchmarkResult]

# Caches the validation loss by workload name, k and thread count.
_xlearn_losses: dict[tuple[str, int, int], float] = {}


def measure_epochs(bench: BenchmarkOptions) -> None:
    """Seconds for a CPU epoch, against libffm, xLearn and Fwumious Wabbit."""
    table = MarkdownTable("CPU epoch, minimum time")
    for workload in bench.prepare_workloads("main"):
        row_count = read_manifest(str(preprocess_workload(workload))).splits["train"].rows
        epochs = max(_MIN_EPOCHS, min(_MAX_EPOCHS, _MIN_TOTAL_ROWS // row_count))
        encode_for_peers(workload, "train", "valid")
        timers: dict[str, _Timer] = {"ffm": _time_ffm, "libffm": _time_libffm}
        if bench.xlearn:
            timers["xLearn"] = _time_xlearn
        # Fwumious Wabbit reports no loss, so it is not part of the speed-up.
        peer_names = timers.keys() - {"ffm"}
        if bench.fwumious:
            timers["Fwumious"] = _make_fwumious_timer(bench.fwumious, workload)
        for k, threads in itertools.product(bench.k_values, bench.thread_counts):
            variants = {
                name: functools.partial(timer, bench, workload, k, threads, epochs)
                for name, timer in timers.items()
            }
            results = run_interleaved(variants, bench.repeats, min_seconds=True)
            peer_seconds = min(results[name]["seconds"] for name in peer_names)
            peer_loss = min(results[name]["loss"] for name in peer_names)
            table.add_row(
                {"data": workload.name, "k": k, "threads": threads}
                | {f"{name} s": result["seconds"] for name, result in results.items()}
                | {
                    "speed-up": peer_seconds / results["ffm"]["seconds"],
                    "ffm loss": f"{results['ffm']['loss']:.4f}",
                    "best peer loss": f"{peer_loss:.4f}",
                }
            )


def _time_ffm(
    bench: BenchmarkOptions, workload: Workload, k: int, threads: int, epochs: int
) -> BenchmarkResult:
    run_directory = workload.work_directory / "run"
    options = ["--k", k, "--threads", threads, "--epochs", epochs, "--patience", 0]
    run_ffm("train", run_directory, "--backend", "cpu", *options)
    metrics = read_metrics(run_directory)
    seconds = statistics.mean(epoch["seconds"] for epoch in metrics["epochs"])
    return {"seconds": seconds, "loss": metrics["best"]["valid_loss"]}


def _time_libffm(
    bench: BenchmarkOptions, workload: Workload, k: int, threads: int, epochs: int
) -> BenchmarkResult:
    return time_libffm(bench.libffm, workload.work_directory, k, threads, epochs)


def _time_xlearn(
    bench: BenchmarkOptions, workload: Workload, k: int, threads: int, epochs: int
) -> BenchmarkResult:
    options = ["-s", 2, "-k", k, "-nthread", threads, "-e", epochs, "-m", "none", "--dis-es"]

    def run_xlearn(*extra_options: Any) -> np.ndarray:
        """Returns the table in xLearn's log, as [columns, epochs]."""
        output = run_process(
            bench.xlearn, workload.work_directory / "train.ffm", *options, *extra_options
        ).output
        lines = re.findall(r"%.*\].*? +\d+ +([\d. ]+)$", output, re.MULTILINE)
        return np.array([line.split() for line in lines], float).T

    # xLearn's epoch time includes validation, so the loss comes from a separate run.
    key = (workload.name, k, threads)
    if key not in _xlearn_losses:
        _xlearn_losses[key] = float(
            run_xlearn("-v", workload.work_directory / "valid.ffm")[1].min()
        )
    return {"seconds": float(run_xlearn()[-1].mean()), "loss": _xlearn_losses[key]}


def _make_fwumious_timer(library: Path, workload: Workload) -> _Timer:
    """Returns a timer of one pass over the binary cache, minus the time for a one-row file."""
    num_fields = len(Schema.load(workload.schema).fields)
    source = workload.work_directory / "train.ffm"
    full_directory = fwumious.convert_libffm(workload.work_directory / "fw", source, num_fields)
    one_row_directory = fwumious.convert_libffm(
        workload.work_directory / "fw-start", source, num_fields, 1
    )
    for directory in (full_directory, one_row_directory):
        fwumious.train(library, directory, num_fields, 4, "--build_cache_without_training")

    def time_pass(
        bench: BenchmarkOptions, workload: Workload, k: int, threads: int, epochs: int
    ) -> BenchmarkResult:
        options: list[object] = ["--cache"]
        if threads > 1:
            options += ["--hogwild_training", "--hogwild_threads", threads]
        full_pass = fwumious.train(library, full_directory, num_fields, k, *options)
        start_up = fwumious.train(library, one_row_directory, num_fields, k, *options)
        return {"seconds": full_pass.seconds - start_up.seconds}

    return time_pass


def measure_memory(bench: BenchmarkOptions) -> None:
    """Peak memory of `ffm train` with a checkpoint at every evaluation, minus a tiny model's."""
    table = MarkdownTable("Memory to train")
    baseline_megabytes = run_ffm(
        "train", preprocess_workload(prepare_workload("tiny", bench.work_directory)), "--l2", 0.02
    ).megabytes
    for workload in bench.prepare_workloads("big-table"):
        run_directory = preprocess_workload(workload)
        options = ["--epochs", 3, "--patience", 0, "--checkpoint-seconds", 0]
        peak_megabytes = max(
            run_ffm("train", run_directory, *options).megabytes for _ in range(bench.repeats)
        )
        model_megabytes = read_metrics(run_directory)["model"]["bytes"] / 1e6
        cells = {
            "model MB": model_megabytes,
            "peak MB": peak_megabytes,
            "tiny MB": baseline_megabytes,
        }
        table.add_row(
            {"data": workload.name}
            | cells
            | {"models": (peak_megabytes - baseline_megabytes) / model_megabytes}
        )


def measure_small_fit(bench: BenchmarkOptions) -> None:
    """`fit` in a process that has called it before, against CatBoost's defaults."""
    table = MarkdownTable("A small fit in a warm process, minimum time")
    for workload in bench.prepare_workloads("tiny"):
        variants = {
            "ffm": functools.partial(_time_fit_in_process, workload),
            "catboost": functools.partial(
                bench.run_peer, "trees", "catboost", workload.data_directory
            ),
        }
        _time_fit_in_process(workload)
        results = run_interleaved(variants, bench.repeats, min_seconds=True)
        seconds = results["ffm"]["seconds"]
        peer_seconds = results["catboost"]["seconds"]
        cells = {"ffm s": seconds, "CatBoost s": peer_seconds, "speed-up": peer_seconds / seconds}
        table.add_row({"data": workload.name} | cells)


def _time_fit_in_process(workload: Workload) -> BenchmarkResult:
    started = time.perf_counter()
    pipelines.fit(
        workload.schema,
        workload.get_csv("train"),
        workload.work_directory / "run",
        workload.get_csv("valid"),
    )
    return {"seconds": time.perf_counter() - started}


def measure_record_reader(bench: BenchmarkOptions) -> None:
    """Millions of rows a second from the record reader alone, in shuffled windows."""
    table = MarkdownTable("Record reader")
    for workload in bench.prepare_workloads("main"):
        run_directory = str(preprocess_workload(workload))
        for threads in bench.thread_counts:
            records = Dataset(
                run_directory, read_manifest(run_directory), Settings(threads=threads)
            ).train
            speeds = []
            for seed in range(1 + bench.repeats):
                windows = records.shuffle_into_windows(
                    len(records.list_windows(40 << 20)), np.random.default_rng(seed)
                )
                started = time.perf_counter()
                rows = sum(
                    window.num_rows
                    for window in map_with_prefetch(records.read, windows, threads > 1)
                )
                speeds.append(rows / (time.perf_counter() - started) / 1e6)
            table.add_row(
                {
                    "data": workload.name,
                    "threads": threads,
                    "M rows/s": statistics.median(speeds[1:]),
                }
            )
