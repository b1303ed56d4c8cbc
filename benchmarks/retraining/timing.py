"""Times one retraining run."""

import dataclasses
import functools
import shutil
from pathlib import Path

import yaml

from benchmarks.bench import BenchmarkOptions
from benchmarks.measure import BenchmarkResult, MarkdownTable, run_ffm, run_interleaved
from benchmarks.retraining.logs import get_date
from benchmarks.workloads import MAIN_LOG, make_log_schema

_WINDOW_DAYS = 7
_ROWS_PER_DAY = 300_000


def warm_start(bench: BenchmarkOptions) -> None:
    """Adding one day to a window of seven, beside a cold start on the same window."""
    directory = bench.work_directory / "days"
    configs = _write_days(directory)
    run_ffm("retrain", "--config", configs["warm"], "--date", get_date(_WINDOW_DAYS - 1))

    def time_run(start: str) -> BenchmarkResult:
        process = run_ffm("retrain", "--config", configs[start], "--date", get_date(_WINDOW_DAYS))
        shutil.rmtree(directory / "warm/2" if start == "warm" else directory / start)
        return process.usage

    figures = run_interleaved(
        {start: functools.partial(time_run, start) for start in configs}, bench.repeats
    )
    MarkdownTable(f"One run, at {_ROWS_PER_DAY:,} rows a day").add_row(
        {
            "warm s": figures["warm"]["seconds"],
            "cold s": figures["cold"]["seconds"],
            "speed-up": figures["cold"]["seconds"] / figures["warm"]["seconds"],
        }
    )


def _write_days(directory: Path) -> dict[str, Path]:
    """Writes a drifting log, and returns the configurations of a warm and a cold store."""
    directory.mkdir(parents=True, exist_ok=True)
    for day in range(_WINDOW_DAYS + 1):
        path = directory / f"{get_date(day)}.csv"
        if not path.exists():
            dataclasses.replace(MAIN_LOG, day=day).write_csv(str(path), _ROWS_PER_DAY, seed=day)
    (directory / "schema.yaml").write_text(
        yaml.safe_dump(make_log_schema(MAIN_LOG, 10), sort_keys=False)
    )
    configs = {}
    for start in ("warm", "cold"):
        shutil.rmtree(directory / start, ignore_errors=True)
        config = {"schema": "schema.yaml", "data": "{date}.csv", "store": start, "keep_versions": 2}
        configs[start] = directory / f"{start}.yaml"
        configs[start].write_text(yaml.safe_dump(config))
    return configs
