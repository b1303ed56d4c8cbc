"""Suites that measure the cost of joins and aggregates."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import yaml

from benchmarks.bench import BenchmarkOptions, read_metrics
from benchmarks.measure import BenchmarkResult, MarkdownTable, run_ffm, run_interleaved
from benchmarks.workloads import Workload
from ffm_model.config.delays import SECONDS_PER_DAY

_START_SECONDS = 1_798_761_600  # 2027-01-01
_DAY_COUNT = 14
_LARGE_KEY_COUNT = 10_000_000
# The main workload's two largest columns stand for the user and the item.
_USER = "c3"
_ITEM = "c4"


def measure_joins(bench: BenchmarkOptions) -> None:
    """`ffm preprocess` of the main workload, with and without two joins and three aggregates."""
    table = MarkdownTable("Preprocessing with joins and aggregates")
    for workload in bench.prepare_workloads("main"):
        directory = write_join_workload(workload)
        variants = {
            name: functools.partial(_run_command, "preprocess", directory, name)
            for name in ("plain", "joined")
        }
        plain, joined = run_interleaved(variants, bench.repeats).values()
        table.add_row(
            {
                "data": workload.name,
                "plain s": plain["seconds"],
                "joined s": joined["seconds"],
                "ratio": joined["seconds"] / plain["seconds"],
                "plain MB": plain["megabytes"],
                "joined MB": joined["megabytes"],
            }
        )


def measure_large_tables(bench: BenchmarkOptions) -> None:
    """`ffm fit` with 10M keys in a join and in its aggregates. One key has half of the rows."""
    directory = bench.work_directory / "large-tables"
    write_large_workload(directory, _LARGE_KEY_COUNT)
    result = _run_command("fit", directory, "joined", "--epochs", 1, "--k", 4, "--l2", 0.02)
    MarkdownTable("Training with large tables").add_row(
        {
            "rows": read_metrics(directory / "run")["rows"]["used"],
            "keys": _LARGE_KEY_COUNT,
            "s": result["seconds"],
            "MB": result["megabytes"],
        }
    )


def write_join_workload(workload: Workload) -> Path:
    """Writes a workload's rows with times, two side tables, and a schema with and without them."""
    directory = workload.work_directory / "joins"
    (directory / "log").mkdir(parents=True, exist_ok=True)
    log = pyarrow.csv.read_csv(workload.get_csv("train"))
    log = log.append_column("ts", [_spread_times(len(log))])
    options = pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")
    pyarrow.csv.write_csv(log, directory / "log/train.csv", options)
    for name, key in {"users": _USER, "items": _ITEM}.items():
        _write_side_table(directory / f"{name}.parquet", key, pc.unique(log[key]))
    schema = yaml.safe_load(workload.schema.read_text()) | {"time": "ts"}
    _write_schema(directory / "plain.yaml", schema)
    _write_schema(directory / "joined.yaml", _add_tables(schema))
    return directory


def write_large_workload(directory: Path, key_count: int) -> None:
    """Writes a log in which each of `key_count` users has one row, and one more has as many."""
    (directory / "log").mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    users = rng.permutation(np.concatenate([np.arange(key_count), np.zeros(key_count, int)]))
    items = rng.integers(1000, size=len(users))
    log = {
        "click": rng.random(len(users)) < 0.1 + 0.2 * (items % 2),
        "ts": _spread_times(len(users)),
        _USER: users,
        _ITEM: items,
    }
    pq.write_table(pa.table(log), directory / "log/train.parquet", row_group_size=1 << 18)
    _write_side_table(directory / "users.parquet", _USER, pa.array(np.arange(key_count)))
    _write_side_table(directory / "items.parquet", _ITEM, pa.array(np.arange(1000)))
    schema = {"label": "click", "time": "ts", "fields": {_ITEM: "categorical"}}
    _write_schema(directory / "joined.yaml", _add_tables(schema))


def _add_tables(schema: dict[str, Any]) -> dict[str, Any]:
    joins = {
        "users": {"path": "users.parquet", "key": _USER},
        "items": {"path": "items.parquet", "key": _ITEM},
    }
    fields = {
        "users.size": "numeric",
        "users.group": "categorical",
        "items.size": "numeric",
        "items.group": "categorical",
        "user_rate": {"aggregate": "mean", "by": [_USER], "window_days": _DAY_COUNT},
        "user_views": {"aggregate": "count", "by": [_USER, _ITEM], "window_days": 1},
        "recent_items": {"aggregate": "last", "of": _ITEM, "by": [_USER], "max_values": 20},
    }
    return schema | {"joins": joins, "fields": schema["fields"] | fields}


def _spread_times(row_count: int) -> np.ndarray:
    return _START_SECONDS + np.arange(row_count) * _DAY_COUNT * SECONDS_PER_DAY // row_count


def _write_side_table(path: Path, key: str, keys: pa.Array) -> None:
    rng = np.random.default_rng(0)
    groups = pa.array(rng.integers(200, size=len(keys))).cast(pa.string())
    table = pa.table({key: keys, "size": rng.lognormal(size=len(keys)), "group": groups})
    pq.write_table(table, path, row_group_size=1 << 18)


def _write_schema(path: Path, schema: dict[str, Any]) -> None:
    path.write_text(yaml.safe_dump(schema, sort_keys=False))


def _run_command(command: str, directory: Path, schema_name: str, *args: Any) -> BenchmarkResult:
    schema = directory / f"{schema_name}.yaml"
    options = ["--schema", schema, "--train", directory / "log", "--output", directory / "run"]
    return run_ffm(command, *options, *args).usage
