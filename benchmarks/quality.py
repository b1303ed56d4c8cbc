"""Suites that measure accuracy and size. Settings are chosen on validation files only."""

import functools
import itertools
import re
import time
import timeit
from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow as tf

import pipelines
from benchmarks.bench import BenchmarkOptions, encode_for_peers, preprocess_workload
from benchmarks.measure import BenchmarkResult, MarkdownTable, run_interleaved, run_process
from benchmarks.peers.libffm import parse_libffm_log
from benchmarks.workloads import Workload
from ffm_model import load
from ffm_model.config.schema import Schema
from ffm_model.models.tasks.base import create_task
from ffm_model.storage.records import read_manifest

_LIBFFM_GRID = tuple(itertools.product((4, 8), (0.05, 0.1, 0.2), (2e-5, 2e-4, 2e-3)))
_COMPRESSION_SETTINGS: dict[str, dict[str, float]] = {
    "full": {},
    "16-bit": {"half": True},
    "pruned": {"prune": 0.001},
    "both": {"prune": 0.001, "half": True},
}
_SCORED_ROWS = 10_000


def measure_accuracy(bench: BenchmarkOptions) -> None:
    """Test loss of the defaults, the boosted model and `ffm tune`, against any given peers."""
    table = MarkdownTable("Test log loss, or RMSE")
    for workload in bench.prepare_workloads("narrow"):
        run_directory = preprocess_workload(workload)
        (run_directory / "settings.yaml").unlink(missing_ok=True)
        is_binary = create_task(Schema.load(workload.schema)).is_binary
        tune_peer = _tune_libffm if is_binary else _tune_xlearn
        losses = {"libffm or xLearn": tune_peer(bench, workload)}
        times = {}
        if bench.peer_python:
            for name in ("lightgbm", "catboost"):
                peer = bench.run_peer("trees", name, workload.data_directory)
                losses[name] = peer["loss"]
            times["catboost, s"] = peer["seconds"]
            times["catboost scoring, s"] = peer["scoring_seconds"]
        loss_name = "log_loss" if is_binary else "rmse"
        pipelines.train(run_directory)
        losses["defaults"] = pipelines.evaluate(run_directory, workload.get_csv("test"))[loss_name]
        started = time.perf_counter()
        pipelines.train(run_directory, model="boosted")
        times["boosted, s"] = time.perf_counter() - started
        times["boosted scoring, s"] = _time_scoring(run_directory, workload)
        losses["boosted"] = pipelines.evaluate(run_directory, workload.get_csv("test"))[loss_name]
        started = time.perf_counter()
        tuning = pipelines.tune(run_directory)
        times["tune, s"] = time.perf_counter() - started
        losses["tune"] = pipelines.evaluate(run_directory, workload.get_csv("test"))[loss_name]
        kept = ", ".join(change["change"] for change in tuning["changes"] if change["kept"])
        cells = {name: f"{loss:.4f}" for name, loss in losses.items()}
        table.add_row({"data": workload.name} | cells | times | {"tune kept": kept})


def _time_scoring(run_directory: Path, workload: Workload) -> float:
    """Returns the seconds that a loaded model takes to score a frame of the test rows."""
    predictor = load(run_directory)
    frame = pd.read_csv(workload.get_csv("test"))
    return min(timeit.repeat(lambda: predictor.predict(frame), number=1, repeat=3))


def measure_deepfm(bench: BenchmarkOptions) -> None:
    """A DeepFM epoch and the best validation loss, against DeepCTR-Torch's of the same size."""
    table = MarkdownTable("DeepFM")
    for workload in bench.prepare_workloads("main"):
        run_directory = preprocess_workload(workload)
        sizes = read_manifest(str(run_directory)).field_sizes
        arrays = {}
        for split in ("train", "valid"):
            rows = next(iter(pipelines.read_records(run_directory, split, 1 << 24)))
            arrays[f"{split}_ids"] = rows["ids"].to_tensor() - np.cumsum([0, *sizes[:-1]])
            arrays[f"{split}_labels"] = rows["label"]
        np.savez(workload.work_directory / "arrays.npz", sizes=sizes, **arrays)
        settings = {"model": "deepfm", "k": 16, "batch_size": 512}
        epochs = 2 if len(arrays["train_labels"]) > 500_000 else 8
        history = pipelines.train(run_directory, **settings, epochs=epochs, patience=0)["epochs"]
        peer_history = bench.run_peer(
            "deepctr", workload.work_directory / "arrays.npz", 16, 512, epochs
        )
        seconds = min(epoch["seconds"] for epoch in history)
        peer_seconds = min(epoch["seconds"] for epoch in peer_history)
        table.add_row(
            {
                "data": workload.name,
                "ffm, s": seconds,
                "DeepCTR, s": peer_seconds,
                "speed-up": peer_seconds / seconds,
                "ffm loss": f"{min(epoch['valid_loss'] for epoch in history):.4f}",
                "DeepCTR loss": f"{min(epoch['loss'] for epoch in peer_history):.4f}",
            }
        )


def _tune_xlearn(bench: BenchmarkOptions, workload: Workload) -> float:
    """Returns the test RMSE of xLearn's FFM, after a grid search on the validation file."""
    if not bench.xlearn:
        raise SystemExit("A regression needs --xlearn, the path of xlearn_train.")
    encode_for_peers(workload, "train", "valid", "test")
    directory = workload.work_directory
    xlearn_predict = bench.xlearn.with_name("xlearn_predict")

    def measure_rmse(hyperparameters: tuple[int, float, float], split: str = "valid") -> float:
        k, learning_rate, l2 = hyperparameters
        options = ["-k", k, "-r", learning_rate, "-b", l2, "-s", 5, "-e", 60]
        run_process(
            bench.xlearn,
            "train.ffm",
            *options,
            "-v",
            "valid.ffm",
            "-m",
            "xlearn.model",
            cwd=directory,
        )
        run_process(
            xlearn_predict, f"{split}.ffm", "xlearn.model", "-o", "scores.txt", cwd=directory
        )
        labels = pd.read_csv(workload.get_csv(split))[Schema.load(workload.schema).label.column]
        return float(np.mean((np.loadtxt(directory / "scores.txt") - labels) ** 2) ** 0.5)

    return measure_rmse(min(_LIBFFM_GRID, key=measure_rmse), "test")


def _tune_libffm(bench: BenchmarkOptions, workload: Workload) -> float:
    """Returns libffm's test log loss, after a grid search on the validation file."""
    encode_for_peers(workload, "train", "valid", "test")
    directory = workload.work_directory
    model_path = directory / "libffm.model"

    def train_model(hyperparameters: tuple[int, float, float]) -> float:
        k, learning_rate, l2 = hyperparameters
        options = ["-k", k, "-r", learning_rate, "-l", l2, "-t", 60, "--auto-stop"]
        paths = ["-p", directory / "valid.ffm", directory / "train.ffm", model_path]
        process = bench.run_libffm("ffm-train", *options, *paths)
        return min(loss for loss, _ in parse_libffm_log(process.output))

    train_model(min(_LIBFFM_GRID, key=train_model))
    process = bench.run_libffm(
        "ffm-predict", directory / "test.ffm", model_path, directory / "scores.txt"
    )
    return float(re.findall(r"logloss = ([\d.]+)", process.output)[0])


def measure_compression(bench: BenchmarkOptions) -> None:
    """Size on disk, the SavedModel's scoring speed and test loss, when pruned and in 16 bits."""
    table = MarkdownTable("Shrinking")
    for workload in bench.prepare_workloads("main"):
        run_directory = preprocess_workload(workload)
        model_directory = run_directory / "model"
        results = {}
        scorers = {}
        for name, settings in _COMPRESSION_SETTINGS.items():
            pairs = pipelines.train(run_directory, **settings)["model"]["pairs"]
            size = sum(path.stat().st_size for path in model_directory.rglob("*") if path.is_file())
            loss = pipelines.evaluate(run_directory, workload.get_csv("test"))["log_loss"]
            results[name] = (pairs, size, loss)
            scorers[name] = _make_signature_timer(model_directory, workload)
        times = run_interleaved(scorers, 3 * bench.repeats)
        _, full_size, full_loss = results["full"]
        for name, (pairs, size, loss) in results.items():
            table.add_row(
                {
                    "data": workload.name,
                    "model": name,
                    "pairs": pairs,
                    "MB": size / 1e6,
                    "smaller": full_size / size,
                    "faster": times["full"]["seconds"] / times[name]["seconds"],
                    "test loss": f"{loss:.4f}",
                    "change": f"{loss / full_loss - 1:+.2%}",
                }
            )


def _read_signature_inputs(schema: Schema, path: Path, num_rows: int) -> dict[str, tf.Tensor]:
    """Returns a file's first rows as a signature's inputs."""
    frame = pd.read_csv(path, nrows=num_rows, dtype=dict.fromkeys(schema.text_columns, "str"))
    return {
        name: tf.constant(frame[column].to_numpy(float))
        if column in schema.numeric_columns
        else tf.constant(frame[column].fillna("").tolist())
        for column, name in schema.input_names.items()
    }


def _make_signature_timer(model: Path, workload: Workload) -> functools.partial[BenchmarkResult]:
    def time_signature(loaded: tf.Module, inputs: dict[str, tf.Tensor]) -> BenchmarkResult:
        started = time.perf_counter()
        loaded.signatures["serving_default"](**inputs)
        return {"seconds": time.perf_counter() - started}

    inputs = _read_signature_inputs(
        Schema.load(workload.schema), workload.get_csv("test"), _SCORED_ROWS
    )
    return functools.partial(time_signature, tf.saved_model.load(model), inputs)
