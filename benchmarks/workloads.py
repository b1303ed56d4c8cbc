"""The data sets that benchmarks run on."""

import dataclasses
from pathlib import Path
from typing import Any

import yaml

from pipelines.demo.synthetic import ClickLog

# The numbers of distinct tokens in the 26 categorical columns of Criteo's Kaggle log.
_CRITEO = (
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
    27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
)  # fmt: skip
MAIN_LOG = ClickLog(_CRITEO, num_numeric=13, num_pairs=30)
_FIXED_LOG = dataclasses.replace(MAIN_LOG, cardinalities=tuple(min(n, 5000) for n in _CRITEO))

# Each has a log, a number of training rows, and a min_count.
GENERATED_WORKLOADS = {
    "main": (MAIN_LOG, 1_000_000, 10),
    "tiny": (MAIN_LOG, 2_000, 2),
    "narrow": (ClickLog(_CRITEO[4:11], 2, 10, num_tags=300, seed=1), 1_000_000, 10),
    "big-table": (dataclasses.replace(MAIN_LOG, skew=1.12, seed=2), 1_000_000, 1),
    "fixed-1m": (_FIXED_LOG, 1_000_000, 10),
    "fixed-10m": (_FIXED_LOG, 10_000_000, 10),
}


@dataclasses.dataclass(frozen=True)
class Workload:
    """A data set: `schema.yaml`, `train.csv`, `valid.csv` and `test.csv` in `data_directory`."""

    name: str
    data_directory: Path
    work_directory: Path

    @property
    def schema(self) -> Path:
        """The schema file."""
        return self.data_directory / "schema.yaml"

    def get_csv(self, split: str) -> Path:
        """Returns the file of one split."""
        return self.data_directory / f"{split}.csv"

    @property
    def input_options(self) -> list[str | Path]:
        """The options that give `ffm` these files."""
        return [
            "--schema",
            self.schema,
            "--train",
            self.get_csv("train"),
            "--valid",
            self.get_csv("valid"),
        ]


def prepare_workload(name: str, work_directory: Path) -> Workload:
    """Returns a generated workload, written on first use, or that in the directory `name`."""
    directory = work_directory / Path(name).name
    directory.mkdir(parents=True, exist_ok=True)
    if name not in GENERATED_WORKLOADS:
        return Workload(directory.name, Path(name).resolve(), directory)
    workload = Workload(name, directory, directory)
    if not workload.schema.exists():
        log, train_rows, min_count = GENERATED_WORKLOADS[name]
        holdout_rows = min(max(train_rows // 10, 500), 100_000)
        row_counts = {"train": train_rows, "valid": holdout_rows, "test": holdout_rows}
        for seed, (split, row_count) in enumerate(row_counts.items()):
            log.write_csv(str(workload.get_csv(split)), row_count, seed)
        workload.schema.write_text(yaml.safe_dump(make_log_schema(log, min_count), sort_keys=False))
    return workload


def make_log_schema(log: ClickLog, min_count: int) -> dict[str, Any]:
    """Returns a log's schema, with a `min_count` on each categorical field."""
    schema = log.schema()
    for name, field in schema["fields"].items():
        if field != "numeric":
            settings = field if isinstance(field, dict) else {"type": field}
            schema["fields"][name] = settings | {"min_count": min_count}
    return schema
