"""The options that every suite receives, and steps that several suites share."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from benchmarks.measure import ProcessResult, run_ffm, run_peer_script, run_process
from benchmarks.peers.libffm import run_libffm
from benchmarks.workloads import Workload, prepare_workload


@dataclasses.dataclass(frozen=True)
class BenchmarkOptions:
    """The command line's options."""

    work_directory: Path
    workload_names: list[str]
    repeats: int
    k_values: list[int]
    thread_counts: list[int]
    libffm: Path | None
    xlearn: Path | None
    seed: int
    peer_python: Path | None
    fwumious: Path | None
    baseline: Path | None
    rows_per_day: int | None
    run_count: int
    policies: list[str]

    def prepare_workloads(self, *defaults: str) -> list[Workload]:
        """Returns the workloads that `--data` names, or else `defaults`."""
        return [
            prepare_workload(name, self.work_directory) for name in self.workload_names or defaults
        ]

    def run_peer(self, name: str, *args: Any) -> Any:
        """Runs a script of `peers` with `peer_python`, and returns the JSON that it prints."""
        if not self.peer_python:
            raise SystemExit("This suite needs --peer-python, a Python that has the peers.")
        script = Path(__file__).parent / "peers" / f"{name}.py"
        return json.loads(run_process(self.peer_python, script, *args).output.splitlines()[-1])

    def run_libffm(self, program: str, *args: Any) -> ProcessResult:
        """Runs `ffm-train` or `ffm-predict`."""
        return run_libffm(self.libffm, program, self.work_directory, *args)


def preprocess_workload(workload: Workload) -> Path:
    """Preprocesses a workload, and returns the run directory."""
    run_ffm("preprocess", *workload.input_options, "--output", workload.work_directory / "run")
    return workload.work_directory / "run"


def read_metrics(run_directory: Path) -> dict[str, Any]:
    """Returns a run's metrics."""
    return json.loads((run_directory / "metrics.json").read_text())


def encode_for_peers(workload: Workload, *splits: str) -> ProcessResult:
    """Writes `SPLIT.ffm` files with pandas, fitting the encoder if the first is `train`."""
    for cache in [
        *workload.work_directory.glob("*.bin"),
        *workload.work_directory.parent.glob("*.bin"),
    ]:
        cache.unlink()
    args: list[str | Path] = ["--fit"] if splits[0] == "train" else []
    for split in splits:
        args += [workload.get_csv(split), workload.work_directory / f"{split}.ffm"]
    return run_peer_script(
        "pandas_encode", workload.schema, workload.work_directory / "encoder", *args
    )
