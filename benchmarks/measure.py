"""Runs processes, interleaves repeats, and prints results as Markdown tables."""

import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

BenchmarkResult = dict[str, float]


@dataclasses.dataclass(frozen=True)
class ProcessResult:
    """A process's wall time, peak resident memory and output."""

    seconds: float
    megabytes: float
    output: str

    @property
    def usage(self) -> BenchmarkResult:
        """The wall time and the peak memory."""
        return {"seconds": self.seconds, "megabytes": self.megabytes}


def run_process(*command: Any, cwd: Path | None = None) -> ProcessResult:
    """Runs a command to completion, and raises if it fails."""
    with tempfile.TemporaryFile("w+") as log, tempfile.NamedTemporaryFile("r") as usage:
        started = time.perf_counter()
        status = subprocess.call(
            # A child's peak RSS starts at its parent's, so a minimal process launches it.
            [sys.executable, "-S", "-c", _LAUNCHER_SCRIPT, usage.name, *map(str, command)],
            cwd=cwd,
            stdout=log,
            stderr=log,
            env={"USER": "benchmark"} | dict(os.environ),  # xLearn needs USER.
        )
        seconds = time.perf_counter() - started
        log.seek(0)
        if status:
            raise RuntimeError(f"{command} failed:\n{log.read()}")
        return ProcessResult(seconds, int(usage.read()) * 1024 / 1e6, log.read())


_LAUNCHER_SCRIPT = """
import os, sys
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
open(sys.argv[1], "w").write(str(usage.ru_maxrss))
sys.exit(bool(status))
"""


def run_ffm(*args: Any) -> ProcessResult:
    """Runs the `ffm` command."""
    return run_process(sys.executable, "-m", "pipelines", *args)


def run_peer_script(name: str, *args: Any) -> ProcessResult:
    """Runs one of the scripts in `peers`."""
    return run_process(sys.executable, Path(__file__).parent / "peers" / f"{name}.py", *args)


def run_interleaved(
    variants: Mapping[str, Callable[[], BenchmarkResult]], repeats: int, min_seconds: bool = False
) -> dict[str, BenchmarkResult]:
    """Runs the `variants` round-robin `repeats` times, and returns each measurement's median.

    With `min_seconds`, `seconds` is the minimum instead, for variants whose times vary widely.
    """
    rounds = [{name: measure() for name, measure in variants.items()} for _ in range(repeats)]

    def aggregate_rounds(name: str, key: str) -> float:
        values = [results[name][key] for results in rounds]
        return min(values) if min_seconds and key == "seconds" else statistics.median(values)

    return {
        name: {key: aggregate_rounds(name, key) for key in result}
        for name, result in rounds[0].items()
    }


class MarkdownTable:
    """Prints rows as they are measured, with a header before the first."""

    def __init__(self, title: str) -> None:
        print(f"\n### {title}\n")
        self._has_header = False

    def add_row(self, cells: Mapping[str, Any]) -> None:
        """Prints one row."""
        lines = [] if self._has_header else [list(cells), ["---"] * len(cells)]
        for line in [*lines, [_format_cell(cell) for cell in cells.values()]]:
            print("| " + " | ".join(line) + " |", flush=True)
        self._has_header = True


def _format_cell(cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:,.0f}" if cell >= 100 else f"{cell:.3g}"
    return f"{cell:,}" if isinstance(cell, int) else str(cell)
