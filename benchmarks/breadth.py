"""A suite that times inputs of many files, of many fields and of long tokens."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import yaml

from benchmarks.bench import BenchmarkOptions
from benchmarks.measure import BenchmarkResult, MarkdownTable, run_ffm, run_interleaved


@dataclasses.dataclass(frozen=True)
class _RandomInput:
    """`files` CSV files of `rows` random rows each.

    `urls` adds a column of 165-byte tokens, of which a third are duplicates.
    """

    files: int = 1
    rows: int = 100
    fields: int = 10
    urls: bool = False

    def write(self, directory: Path) -> None:
        (directory / "data").mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(0)
        indices = range(self.fields // 2)
        for file_index in range(self.files):
            columns: dict[str, Any] = {f"c{i}": rng.integers(50, size=self.rows) for i in indices}
            columns |= {f"x{i}": rng.random(self.rows).round(3) for i in indices}
            if self.urls:
                ids = pa.array(rng.permutation(self.rows) % (self.rows * 2 // 3)).cast(pa.string())
                columns["c_url"] = pc.binary_join_element_wise("section/" * 19, ids, "item=?")
            labels = (rng.random(self.rows) < 0.1 + columns["c0"] / 100).astype(int)
            path = directory / f"data/{file_index}.csv"
            pyarrow.csv.write_csv(pa.table(columns | {"y": labels}), path)
        fields = {name: "categorical" if name[0] == "c" else "numeric" for name in columns}
        (directory / "schema.yaml").write_text(yaml.safe_dump({"label": "y", "fields": fields}))


_INPUTS = (
    _RandomInput(),
    _RandomInput(files=1000),
    _RandomInput(files=5000),
    _RandomInput(rows=20_000, fields=250),
    _RandomInput(rows=20_000, fields=1000),
    _RandomInput(rows=4_500_000, fields=2, urls=True),
)


def measure_breadth(bench: BenchmarkOptions) -> None:
    """`ffm preprocess` on up to 5,000 files, 1,000 fields and 3M distinct URLs."""
    table = MarkdownTable("Many files, many fields and long tokens")
    variants = {}
    for index, random_input in enumerate(_INPUTS):
        directory = bench.work_directory / f"breadth-{index}"
        random_input.write(directory)
        variants[directory.name] = functools.partial(_time_preprocess, directory)
    results = run_interleaved(variants, bench.repeats)
    for random_input, result in zip(_INPUTS, results.values(), strict=True):
        table.add_row(dataclasses.asdict(random_input) | result)


def _time_preprocess(directory: Path) -> BenchmarkResult:
    inputs = ["--schema", directory / "schema.yaml", "--train", directory / "data"]
    return run_ffm("preprocess", *inputs, "--output", directory / "run").usage
