"""The suites for serving and for recommending."""

import contextlib
import functools
import http.client
import json
import os
import shutil
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
import yaml

from benchmarks.bench import BenchmarkOptions
from benchmarks.load import compute_percentiles, format_request, generate_load, start_server
from benchmarks.measure import BenchmarkResult, MarkdownTable, run_ffm, run_interleaved, run_process
from benchmarks.peers import fwumious
from benchmarks.workloads import MAIN_LOG, make_log_schema, prepare_workload

_CANDIDATES_PER_REQUEST = 500
_CANDIDATE_FIELD_COUNT = 9
_RANKING_REQUEST_COUNT = 190
_LOAD_SECONDS = 2
_RELOAD_COUNT = 100
_RELOADS_UNDER_LOAD = 20
# The number of contexts, and also of items.
_RECOMMEND_ROW_COUNT = 10_000


class _RankingWorkload:
    """The test `rows` of the `main` log, and a `model` whose last fields are candidate fields."""

    def __init__(self, bench: BenchmarkOptions, checkout: Path | None = None) -> None:
        workload = prepare_workload("main", bench.work_directory)
        schema = make_log_schema(MAIN_LOG, 10)
        self.directory = workload.work_directory
        self.fields = list(schema["fields"])
        self.context_fields = self.fields[:-_CANDIDATE_FIELD_COUNT]
        self.candidate_fields = self.fields[-_CANDIDATE_FIELD_COUNT:]
        for name in self.candidate_fields:
            schema["fields"][name]["candidate"] = True
        schema_path = self.directory / "ranking.yaml"
        schema_path.write_text(yaml.safe_dump(schema, sort_keys=False))
        run_directory = self.directory / ("ranking-baseline" if checkout else "ranking")
        self.model = run_directory / "model"
        options = ["--schema", schema_path, "--train", workload.get_csv("train"), "--epochs=1"]
        command = [sys.executable, "-m", "pipelines", "fit", *options, "--output", run_directory]
        run_process(*command, cwd=checkout)

        text_fields = [name for name, field in schema["fields"].items() if field != "numeric"]
        rows = pd.read_csv(workload.get_csv("test"), dtype=dict.fromkeys(text_fields, "str"))
        # The baseline rejects null, and strict JSON has no NaN.
        self.rows = rows.fillna(dict.fromkeys(self.fields, 0) | dict.fromkeys(text_fields, ""))
        self.labels = rows[schema["label"]]

    def make_batches(self) -> list[pd.DataFrame]:
        """Returns a disjoint batch of rows for each ranking request."""
        size = _CANDIDATES_PER_REQUEST
        starts = range(0, _RANKING_REQUEST_COUNT * size, size)
        return [self.rows[self.fields][start : start + size] for start in starts]

    def make_single_row_requests(self) -> list[bytes]:
        """Returns requests of one row each."""
        rows = self.rows[self.fields][:30_000].to_dict("records")
        return [format_request({"instances": [row]}) for row in rows]


def measure_serving(bench: BenchmarkOptions) -> None:
    """Throughput and latency of distinct HTTP requests, against a baseline and Fwumious Wabbit."""
    workload = _RankingWorkload(bench)
    single_requests = workload.make_single_row_requests()
    batch_requests = []
    rank_requests = []
    for batch in workload.make_batches():
        columns = batch.to_dict("list")
        context = {name: columns[name][:1] for name in workload.context_fields}
        batch_requests.append(format_request({"inputs": columns}))
        rank_body = {"signature_name": "rank", "inputs": columns | context}
        rank_requests.append(format_request(rank_body))
    scenarios = {
        "1 row, 1 client": (single_requests, 1),
        "1 row, 64 clients": (single_requests, 64),
        "500 full rows": (batch_requests, 1),
        "500 candidates": (rank_requests, 1),
    }
    servers = {"ffm": start_server(workload.model)}
    if bench.baseline:
        baseline_model = _RankingWorkload(bench, bench.baseline).model
        servers["baseline"] = start_server(baseline_model, bench.baseline)
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(server)[0] for name, server in servers.items()}
        variants: dict[str, Callable[[], BenchmarkResult]] = {
            f"{scenario}: {name}": functools.partial(
                generate_load, port, requests, client_count, _LOAD_SECONDS
            )
            for scenario, (requests, client_count) in scenarios.items()
            for name, port in ports.items()
        }
        if bench.fwumious:
            variants["500 candidates: Fwumious Wabbit"] = _make_fwumious_timer(
                bench.fwumious, workload
            )
        table = MarkdownTable("Serving")
        for name, result in run_interleaved(variants, bench.repeats).items():
            table.add_row(
                {
                    "requests": name,
                    "a second": result["rate"],
                    "p50, ms": result["p50"],
                    "p99, ms": result["p99"],
                }
            )


def measure_one_row(bench: BenchmarkOptions) -> None:
    """`load().predict` on one row, against the SavedModel's signature, in this process."""
    workload = _RankingWorkload(bench)
    calls = make_one_row_calls(workload.model, workload.rows[workload.fields][:1])

    def time_call(call: Callable[[], Any]) -> BenchmarkResult:
        return compute_percentiles(timeit.repeat(call, number=1, repeat=1000))

    variants = {name: functools.partial(time_call, call) for name, call in calls.items()}
    table = MarkdownTable("One row")
    for name, result in run_interleaved(variants, bench.repeats).items():
        table.add_row({"call": name, "p50, ms": result["p50"], "p99, ms": result["p99"]})


def make_one_row_calls(model: Path, row: pd.DataFrame) -> dict[str, Callable[[], Any]]:
    """Returns functions that each score `row`. The signature's tensors are made in advance."""
    import tensorflow as tf

    from ffm_model import load

    predictor = load(model)
    module = tf.saved_model.load(str(model))
    columns = row.to_dict("list")
    numeric_columns = predictor.schema.numeric_columns
    tensors = {
        name: tf.constant(columns[column], tf.float64 if column in numeric_columns else tf.string)
        for column, name in predictor.schema.input_names.items()
    }
    return {
        "SavedModel": lambda: module.signatures["serving_default"](**tensors),
        "predict, dict": lambda: predictor.predict(columns),
        "predict, pandas": lambda: predictor.predict(row),
    }


def measure_reloads(bench: BenchmarkOptions) -> None:
    """The server's memory over many versions, of which the first 20 arrive under load."""
    workload = _RankingWorkload(bench)
    table = MarkdownTable("Reloads")
    store = workload.directory / "store"
    shutil.rmtree(store, ignore_errors=True)

    def publish_version(version: int) -> None:
        shutil.copytree(workload.model, store / "staging", copy_function=os.link)
        (store / "staging").rename(store / str(version))
        shutil.rmtree(store / str(version - 2), ignore_errors=True)

    publish_version(1)
    requests = workload.make_single_row_requests()
    with start_server(store) as (port, process_id):
        for version in range(2, _RELOAD_COUNT + 2):
            publish_version(version)
            while version not in _get_served_versions(port):
                if version <= 1 + _RELOADS_UNDER_LOAD:
                    generate_load(port, requests, client_count=64, seconds=0.5)
                else:
                    time.sleep(0.2)
            if version == 3 or version % 20 == 1:
                time.sleep(2)
                supervisor = psutil.Process(process_id)
                processes = [supervisor, *supervisor.children()]
                resident_bytes = sum(process.memory_info().rss for process in processes)
                table.add_row({"version": version, "MB": resident_bytes / 1e6})


def measure_recommend(bench: BenchmarkOptions) -> None:
    """`ffm recommend` for 10,000 contexts and items, against `ffm predict` on every pair."""
    workload = _RankingWorkload(bench)
    directory = workload.directory
    contexts = workload.rows[workload.context_fields][:_RECOMMEND_ROW_COUNT]
    items = workload.rows[workload.candidate_fields][-_RECOMMEND_ROW_COUNT:]
    contexts.to_csv(directory / "contexts.csv", index=False)
    items.to_csv(directory / "items.csv", index=False)
    for context_count in (10, 200):
        pairs = contexts[:context_count].merge(items, how="cross")
        pairs.to_csv(directory / f"pairs-{context_count}.csv", index=False)

    def time_command(command: str, input_name: str, *options: Any) -> BenchmarkResult:
        paths = ["--input", directory / input_name, "--output", directory / "scores.csv"]
        return run_ffm(command, "--model", workload.model, *paths, *options).usage

    variants = {
        "recommend": lambda: time_command(
            "recommend", "contexts.csv", "--catalog", directory / "items.csv"
        ),
        "predict 10": lambda: time_command("predict", "pairs-10.csv"),
        "predict 200": lambda: time_command("predict", "pairs-200.csv"),
    }
    result, small, large = run_interleaved(variants, bench.repeats).values()
    # The time of `predict` on all the contexts is a linear extrapolation.
    seconds_per_context = (large["seconds"] - small["seconds"]) / (200 - 10)
    predict_seconds = small["seconds"] + seconds_per_context * (_RECOMMEND_ROW_COUNT - 10)
    MarkdownTable("Recommending").add_row(
        {
            "recommend, s": result["seconds"],
            "MB": result["megabytes"],
            "predict, estimated s": predict_seconds,
            "speed-up": predict_seconds / result["seconds"],
        }
    )


def _get_served_versions(port: int) -> list[int]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/v1/models/m")
        statuses = json.load(connection.getresponse())["model_version_status"]
    return [int(status["version"]) for status in statuses]


def _make_fwumious_timer(
    library: Path, workload: _RankingWorkload
) -> Callable[[], BenchmarkResult]:
    directory = workload.directory
    fields = workload.fields
    fwumious.write_rows(directory, workload.rows, fields, workload.labels)
    fwumious.train(library, directory, len(fields), 8, "--save_resume", "-f", "fw.model")
    rank_lines = fwumious.load_ranker(library, directory / "fw.model")
    calls = []
    for batch in workload.make_batches():
        context = fwumious.serialize_rows(batch[:1], fields, workload.context_fields).iloc[0]
        items = fwumious.serialize_rows(batch, fields, workload.candidate_fields)
        calls.append((f"{context}\n".encode(), [f"{context} {item}\n".encode() for item in items]))

    def time_calls() -> BenchmarkResult:
        latencies = []
        for call in calls * 3:
            started = time.perf_counter()
            rank_lines(*call)
            latencies.append(time.perf_counter() - started)
        return {"rate": len(latencies) / sum(latencies)} | compute_percentiles(latencies)

    return time_calls
