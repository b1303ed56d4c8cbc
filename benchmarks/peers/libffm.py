"""Runs libffm's programs, and reads their logs."""

import os
import re
from pathlib import Path
from typing import Any

from benchmarks.measure import BenchmarkResult, ProcessResult, run_process


def run_libffm(ffm_train: Path | None, program: str, directory: Path, *args: Any) -> ProcessResult:
    """Runs `ffm-train` or `ffm-predict` in `directory`, where it caches the data."""
    if not ffm_train:
        raise SystemExit("This suite needs --libffm, the path of libffm's ffm-train.")
    return run_process(ffm_train.with_name(program), *args, cwd=directory)


def parse_libffm_log(output: str) -> list[tuple[float, float]]:
    """Returns each epoch's validation loss, and the training seconds so far, from a log."""
    lines = re.findall(r"^ +\d+ +\S+ +([\d.]+)(?: +([\d.]+))?$", output, re.MULTILINE)
    return [(float(loss), float(seconds or "nan")) for loss, seconds in lines]


def time_libffm(
    ffm_train: Path | None, directory: Path, k: int, threads: int, epochs: int
) -> BenchmarkResult:
    """Returns `seconds` an epoch on `train.ffm`, and the best `loss` on `valid.ffm`."""
    options = ["-k", k, "-s", threads, "-t", epochs, "-p", "valid.ffm", "train.ffm", os.devnull]
    history = parse_libffm_log(run_libffm(ffm_train, "ffm-train", directory, *options).output)
    return {"seconds": history[-1][1] / epochs, "loss": min(loss for loss, _ in history)}
