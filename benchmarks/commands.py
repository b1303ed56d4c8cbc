"""Suites that time whole commands, start-up included."""

import functools
import gzip
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fastavro
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import tensorflow as tf
import yaml
from tfx_bsl.coders.example_coder import RecordBatchToExamples

from benchmarks.bench import BenchmarkOptions, encode_for_peers, read_metrics
from benchmarks.measure import (
    BenchmarkResult,
    MarkdownTable,
    run_ffm,
    run_interleaved,
    run_peer_script,
    run_process,
)
from benchmarks.peers.libffm import parse_libffm_log
from benchmarks.workloads import Workload, prepare_workload
from ffm_model.machine import count_cores


def measure_end_to_end(bench: BenchmarkOptions) -> None:
    """Raw CSV to a trained model, and raw CSV to predictions, against pandas and libffm."""
    table = MarkdownTable("End to end, with default settings and the minimum time")
    for workload in bench.prepare_workloads("main"):
        variants = {
            "ffm fit": functools.partial(_time_fit, workload),
            "libffm fit": functools.partial(_time_libffm_fit, bench, workload),
            "ffm predict": functools.partial(_time_predict, workload),
            "libffm predict": functools.partial(_time_libffm_predict, bench, workload),
        }
        results = run_interleaved(variants, bench.repeats, min_seconds=True)
        for job in ("fit", "predict"):
            seconds = results[f"ffm {job}"]["seconds"]
            peer_seconds = results[f"libffm {job}"]["seconds"]
            table.add_row(
                {
                    "data": workload.name,
                    "job": job,
                    "ffm s": seconds,
                    "pandas + libffm s": peer_seconds,
                    "speed-up": peer_seconds / seconds,
                    "ffm loss": f"{results['ffm fit']['loss']:.4f}",
                    "libffm loss": f"{results['libffm fit']['loss']:.4f}",
                }
            )


def _time_fit(workload: Workload) -> BenchmarkResult:
    run_directory = workload.work_directory / "run"
    process = run_ffm("fit", *workload.input_options, "--output", run_directory)
    return process.usage | {"loss": read_metrics(run_directory)["best"]["valid_loss"]}


def _time_libffm_fit(bench: BenchmarkOptions, workload: Workload) -> BenchmarkResult:
    directory = workload.work_directory
    encoding = encode_for_peers(workload, "train", "valid")
    options = ["-s", count_cores(), "--auto-stop", "-p", directory / "valid.ffm"]
    paths = [directory / "train.ffm", directory / "libffm.model"]
    training = bench.run_libffm("ffm-train", *options, *paths)
    loss = min(loss for loss, _ in parse_libffm_log(training.output))
    return {"seconds": encoding.seconds + training.seconds, "loss": loss}


def _time_predict(workload: Workload) -> BenchmarkResult:
    options = [
        "--model",
        workload.work_directory / "run/model",
        "--input",
        workload.get_csv("train"),
    ]
    return run_ffm("predict", *options, "--output", workload.work_directory / "scores.csv").usage


def _time_libffm_predict(bench: BenchmarkOptions, workload: Workload) -> BenchmarkResult:
    directory = workload.work_directory
    encoded_path = directory / "scored.ffm"
    encoding = run_peer_script(
        "pandas_encode",
        workload.schema,
        directory / "encoder",
        workload.get_csv("train"),
        encoded_path,
    )
    scoring = bench.run_libffm(
        "ffm-predict", encoded_path, directory / "libffm.model", directory / "scores.txt"
    )
    return {"seconds": encoding.seconds + scoring.seconds}


def measure_preprocess(bench: BenchmarkOptions) -> None:
    """`ffm preprocess` against a standard tf.Transform pipeline."""
    table = MarkdownTable("Preprocessing")
    for workload in bench.prepare_workloads("main"):
        paths = (workload.schema, workload.get_csv("train"), workload.work_directory)
        variants = {
            "ffm": functools.partial(_time_preprocess, *paths),
            "tf.Transform": functools.partial(_time_tf_transform, *paths),
        }
        result, peer_result = run_interleaved(variants, bench.repeats).values()
        table.add_row(
            {
                "data": workload.name,
                "ffm s": result["seconds"],
                "tf.Transform s": peer_result["seconds"],
                "speed-up": peer_result["seconds"] / result["seconds"],
                "ffm MB": result["megabytes"],
                "tf.Transform MB": peer_result["megabytes"],
            }
        )


def _time_preprocess(schema: Path, train: Path, directory: Path) -> BenchmarkResult:
    options = ["--schema", schema, "--train", train, "--output", directory / "run"]
    return run_ffm("preprocess", *options).usage


def _time_tf_transform(schema: Path, train: Path, directory: Path) -> BenchmarkResult:
    return run_peer_script("tf_transform", schema, train, directory / "tf-transform").usage


def measure_start_up(bench: BenchmarkOptions) -> None:
    """`ffm fit` on 2,000 rows, against only importing its libraries."""
    workload = prepare_workload("tiny", bench.work_directory)
    _time_fit(workload)  # The first run compiles the kernels.
    imports = "import tensorflow, apache_beam, tensorflow_transform"
    variants = {
        "fit": lambda: _time_fit(workload),
        "import": lambda: run_process(sys.executable, "-c", imports).usage,
    }
    fit_result, import_result = run_interleaved(variants, bench.repeats).values()
    MarkdownTable("A small fit").add_row(
        {
            "fit s": fit_result["seconds"],
            "imports s": import_result["seconds"],
            "ratio": fit_result["seconds"] / import_result["seconds"],
        }
    )


def measure_scaling(bench: BenchmarkOptions) -> None:
    """Time and peak memory from 1M to 10M rows with the same vocabulary."""

    def time_preprocess(workload: Workload) -> BenchmarkResult:
        return run_ffm(
            "preprocess", *workload.input_options, "--output", workload.work_directory / "run"
        ).usage

    def time_train(workload: Workload) -> BenchmarkResult:
        return run_ffm(
            "train", workload.work_directory / "run", "--epochs", 2, "--patience", 0
        ).usage

    table = MarkdownTable("From 1M to 10M rows")
    workloads = [prepare_workload(name, bench.work_directory) for name in ("fixed-1m", "fixed-10m")]
    jobs = {"preprocess": time_preprocess, "train": time_train, "predict": _time_predict}
    for name, job in jobs.items():
        variants = {workload.name: functools.partial(job, workload) for workload in workloads}
        small, large = run_interleaved(variants, bench.repeats).values()
        cells: dict[str, object] = {"job": name}
        for key, unit in (("seconds", "s"), ("megabytes", "MB")):
            cells |= {
                f"1M {unit}": small[key],
                f"10M {unit}": large[key],
                f"{unit} ratio": large[key] / small[key],
            }
        table.add_row(cells)


def measure_formats(bench: BenchmarkOptions) -> None:
    """`ffm preprocess` on the same rows in each format."""
    table = MarkdownTable("Input formats")
    for workload in bench.prepare_workloads("main"):
        variants = {
            name: functools.partial(_time_preprocess, schema, path, workload.work_directory)
            for name, (schema, path) in _write_formats(workload).items()
        }
        results = run_interleaved(variants, bench.repeats)
        for name, result in results.items():
            table.add_row(
                {
                    "data": workload.name,
                    "format": name,
                    "s": result["seconds"],
                    "against CSV": result["seconds"] / results["CSV"]["seconds"],
                }
            )


def _write_formats(workload: Workload) -> dict[str, tuple[Path, Path]]:
    """Writes the training rows in each format, and returns each one's schema and file."""
    directory = workload.work_directory
    train = workload.get_csv("train")
    with train.open("rb") as source, gzip.open(directory / "train.csv.gz", "wb", 6) as compressed:
        shutil.copyfileobj(source, compressed)
    rows = pyarrow.csv.read_csv(train)
    pq.write_table(rows, directory / "train.parquet")
    with tf.io.TFRecordWriter(os.fspath(directory / "train.tfrecord")) as writer:
        for batch in rows.to_batches():
            lists = [_to_feature_lists(column) for column in batch.columns]
            for record in RecordBatchToExamples(pa.record_batch(lists, batch.schema.names)):
                writer.write(record)
    _write_jsonl_and_avro(rows, directory)
    encode_for_peers(workload, "train")
    (directory / "libffm.yaml").write_text(
        run_ffm("init", directory / "train.ffm", "--label", "label").output
    )
    names = {
        "gzip CSV": "csv.gz",
        "Parquet": "parquet",
        "TFRecord": "tfrecord",
        "JSON Lines": "jsonl",
        "Avro": "avro",
    }
    return (
        {"CSV": (workload.schema, train)}
        | {name: (workload.schema, directory / f"train.{suffix}") for name, suffix in names.items()}
        | {"libffm": (directory / "libffm.yaml", directory / "train.ffm")}
    )


def _write_jsonl_and_avro(rows: pa.Table, directory: Path) -> None:
    def iterate_records() -> Iterator[dict[str, Any]]:
        return (row for batch in rows.to_batches() for row in batch.to_pylist())

    with (directory / "train.jsonl").open("wb") as file:
        file.writelines(orjson.dumps(row) + b"\n" for row in iterate_records())
    avro_types = {pa.string(): "string", pa.int64(): "long", pa.float64(): "double"}
    fields = [
        {"name": field.name, "type": ["null", avro_types[field.type]]} for field in rows.schema
    ]
    with (directory / "train.avro").open("wb") as file:
        fastavro.writer(
            file, {"type": "record", "name": "row", "fields": fields}, iterate_records()
        )


def measure_crosses(bench: BenchmarkOptions) -> None:
    """`ffm preprocess` with a cross, against a column that holds the same pairs."""
    table = MarkdownTable("Crosses")
    [workload] = bench.prepare_workloads("main")
    directory = workload.work_directory
    train = workload.get_csv("train")
    schema = yaml.safe_load(workload.schema.read_text())
    rows = pyarrow.csv.read_csv(train)
    for parts in (["c1", "c2"], ["c3", "c4"]):
        pairs = pc.binary_join_element_wise(*(rows[name] for name in parts), "_")
        options = pyarrow.csv.WriteOptions(quoting_style="none")
        pyarrow.csv.write_csv(rows.append_column("pair", pairs), directory / "paired.csv", options)
        variants = {
            "neither": functools.partial(_time_preprocess, workload.schema, train, directory)
        }
        for name, field, data_path in [
            ("column", "categorical", directory / "paired.csv"),
            ("cross", {"cross": parts}, train),
        ]:
            schema_path = directory / f"{name}.yaml"
            fields = schema["fields"] | {"pair": field}
            schema_path.write_text(yaml.safe_dump(schema | {"fields": fields}))
            variants[name] = functools.partial(_time_preprocess, schema_path, data_path, directory)
        results = run_interleaved(variants, bench.repeats)
        seconds = {f"{name}, s": result["seconds"] for name, result in results.items()}
        table.add_row({"distinct pairs": len(pc.unique(pairs))} | seconds)


def _to_feature_lists(column: pa.Array) -> pa.Array:
    values = column.drop_null()
    offsets = np.concatenate([[0], np.cumsum(column.is_valid())])
    feature_types = {pa.string(): pa.large_binary(), pa.float64(): pa.float32()}
    values = values.cast(feature_types.get(values.type, pa.int64()))
    return pa.LargeListArray.from_arrays(offsets, values)
