"""Trains Fwumious Wabbit's FFM with its program, and scores with its library's C API."""

import ctypes
import itertools
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import pandas as pd

from benchmarks.measure import ProcessResult, run_process

# Fwumious Wabbit names each namespace by one character.
_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"


def serialize_rows(rows: pd.DataFrame, fields: Sequence[str], selected: Sequence[str]) -> pd.Series:
    """Returns the `selected` fields of each row as Vowpal Wabbit text."""
    cells = (
        f"|{_LETTERS[fields.index(name)]} " + rows[name].fillna("-").astype(str)
        for name in selected
    )
    return next(cells).str.cat(list(cells), sep=" ")


def write_rows(
    directory: Path, rows: pd.DataFrame, fields: Sequence[str], labels: pd.Series
) -> None:
    """Writes `train.vw` and the map of its namespaces."""
    lines = (2 * labels - 1).astype(str) + " " + serialize_rows(rows, fields, fields)
    _write_lines(directory, lines, len(fields))


def convert_libffm(
    directory: Path, source: Path, num_fields: int, max_rows: int | None = None
) -> Path:
    """As `write_rows`, for the first `max_rows` rows of a libffm file. Returns the directory."""

    def convert_line(line: str) -> str:
        label, *cells = line.rstrip().split(" ")
        namespaces = (
            f"|{letter} " + " ".join(entry.partition(":")[2] for entry in cell.split("\t"))
            for letter, cell in zip(_LETTERS, cells, strict=False)
        )
        return " ".join(["1" if label == "1" else "-1", *namespaces])

    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    with source.open() as lines:
        _write_lines(directory, map(convert_line, itertools.islice(lines, max_rows)), num_fields)
    return directory


def _write_lines(directory: Path, lines: Iterable[str], num_fields: int) -> None:
    with (directory / "train.vw").open("w") as file:
        file.writelines(f"{line}\n" for line in lines)
    names = (f"{letter},field_{letter}\n" for letter in _LETTERS[:num_fields])
    (directory / "vw_namespace_map.csv").write_text("".join(names))


def train(
    library: Path, directory: Path, num_fields: int, k: int, *options: object
) -> ProcessResult:
    """Makes one pass over `train.vw`, with the program `fw` that is beside the library."""
    letters = _LETTERS[:num_fields]
    fields = [word for letter in letters for word in ("--keep", letter, "--ffm_field", letter)]
    optimizer_options = "--adaptive --sgd --link logistic --loss_function logistic --hash all"
    sizes = ["--ffm_k", k, "--ffm_bit_precision", 25, "-b", 22, "-l", 0.1, "--power_t", 0.39]
    program = library.with_name("fw")
    return run_process(
        program,
        "--data",
        directory / "train.vw",
        *fields,
        *optimizer_options.split(),
        *sizes,
        *options,
        cwd=directory,
    )


def load_ranker(library: Path, model: Path) -> Callable[[bytes, Sequence[bytes]], list[float]]:
    """Returns a function that scores complete lines, given the context that each starts with."""
    api = ctypes.CDLL(str(library))
    api.new_fw_predictor_prototype.restype = ctypes.c_void_p
    for function in (api.fw_setup_cache, api.fw_predict_with_cache):
        function.argtypes = [ctypes.c_void_p, ctypes.c_char_p]
        function.restype = ctypes.c_float
    predictor = api.new_fw_predictor_prototype(f"fw -i {model} -t".encode())

    def rank_lines(context: bytes, lines: Sequence[bytes]) -> list[float]:
        api.fw_setup_cache(predictor, context)
        scores = [api.fw_predict_with_cache(predictor, line) for line in lines]
        if min(scores) < 0:
            raise RuntimeError("Fwumious Wabbit could not read a line.")
        return scores

    return rank_lines
