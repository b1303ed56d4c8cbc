"""`task: retrieval` against implicit's ALS and BPR, and against LightFM on new items."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.bench import BenchmarkOptions
from benchmarks.measure import MarkdownTable
from benchmarks.workloads import Workload
from ffm_model.config.schema import Schema
from ffm_model.models.catalog.negatives import NEGATIVES_PER_POSITIVE
from pipelines import evaluate, fit, preprocess, train

_ID_FIELDS = {"user": "categorical", "item": {"type": "categorical", "candidate": True}}
_TOKENS_FIELD = {"type": "categorical", "separator": "|", "candidate": True}
_NEW_ITEM_FRACTION = 0.2
_TIMED_ROWS = 1_000_000

Frames = dict[str, pd.DataFrame]


def measure_retrieval(bench: BenchmarkOptions) -> None:
    """NDCG@10 against tuned ALS, BPR and LightFM. A schema's first fields are user and item."""
    if not bench.workload_names:
        raise SystemExit("This suite needs --data: one or more directories of interactions.")
    table = MarkdownTable("Test NDCG@10 over the catalog")
    for workload in bench.prepare_workloads():
        frames = _read_positives(workload)
        directory = workload.work_directory / "retrieval"
        cases = [("ids", frames, _ID_FIELDS, ["als", "bpr"])]
        if frames["items"]["tokens"].any():
            fields = _ID_FIELDS | {"tokens": _TOKENS_FIELD}
            cases.append(("new items", _hold_out_items(frames), fields, ["lightfm"]))
        for case, case_frames, fields, peers in cases:
            _write_frames(directory, case_frames)
            metrics = _measure_defaults(directory, fields, bench.seed)
            results = {"ffm": metrics}
            if metrics["baseline"]:
                results["most popular"] = metrics["baseline"]
            results |= {peer: bench.run_peer("recommenders", peer, directory) for peer in peers}
            for model, result in results.items():
                cells = {"ndcg": f"{result['ndcg']:.4f}", "settings": result.get("settings", "")}
                table.add_row({"data": workload.name, "case": case, "model": model} | cells)


def measure_retrieval_epochs(bench: BenchmarkOptions) -> None:
    """An epoch of a million positives against implicit's BPR, for each sampled pair."""
    rng = np.random.default_rng(0)
    users = rng.integers(50_000, size=_TIMED_ROWS)
    items = (20_000 * rng.random(_TIMED_ROWS) ** 3).astype(int)
    positives = pd.DataFrame({"user": users, "item": items})
    catalog = pd.DataFrame({"item": range(20_000)})
    frames = dict.fromkeys(("valid", "test", "exclude"), positives[:100])
    directory = bench.work_directory / "retrieval-epochs"
    _write_frames(directory, frames | {"train": positives, "items": catalog, "catalog": catalog})
    run = directory / "run"
    preprocess({"task": "retrieval", "fields": _ID_FIELDS}, positives, run, frames["valid"])
    table = MarkdownTable("Seconds for a million pairs of a positive and a sampled negative")
    for k in bench.k_values:
        for threads in bench.thread_counts:
            peer = bench.run_peer("recommenders", "epoch", directory, k, threads)
            cells = {"k": k, "threads": threads, "bpr": peer["seconds"] / peer["pairs"] * 1e6}
            for model in ("ffm", "fm"):
                settings = {"k": k, "l2": 0.03, "epochs": 3, "patience": 0, "threads": threads}
                epochs = train(run, model=model, backend="cpu", **settings)["epochs"]
                seconds = statistics.median(epoch["seconds"] for epoch in epochs)
                cells[model] = seconds / (_TIMED_ROWS * NEGATIVES_PER_POSITIVE) * 1e6
            table.add_row(cells)


def _read_positives(workload: Workload) -> Frames:
    """Returns the positives with integer ids. The item's `tokens` are its multi-valued fields."""
    schema = Schema.load(workload.schema)
    user_column, item_column, *_ = schema.text_columns
    splits = ("train", "valid", "test")
    rows = pd.concat({split: pd.read_csv(workload.get_csv(split)) for split in splits})
    if schema.label.column:
        rows = rows[rows[schema.label.column] > 0]
    tokens = pd.Series("", rows.index)
    for column, field in schema.multi_valued_columns.items():
        tokens += "|" + rows[column].fillna("").str.replace(str(field.separator), "|")
    rows = rows.assign(
        user=rows[user_column].factorize()[0],
        item=rows[item_column].factorize()[0],
        tokens=tokens.str.strip("|"),
    )[["user", "item", "tokens"]]
    items = rows.drop_duplicates("item").sort_values("item")[["item", "tokens"]]
    frames = {split: rows.loc[split] for split in splits}
    # The peers cannot score a user that has no training rows.
    frames["test"] = frames["test"][frames["test"]["user"].isin(frames["train"]["user"])]
    return frames | {"exclude": frames["train"], "items": items, "catalog": items}


def _hold_out_items(frames: Frames) -> Frames:
    """Removes some items from training and validation. They are the catalog and the test."""
    catalog = frames["items"].sample(frac=_NEW_ITEM_FRACTION, random_state=0)
    rows = pd.concat([frames[split] for split in ("train", "valid", "test")])
    train_rows, valid_rows = (
        frames[split][~frames[split]["item"].isin(catalog["item"])] for split in ("train", "valid")
    )
    test_rows = rows[rows["item"].isin(catalog["item"]) & rows["user"].isin(train_rows["user"])]
    splits = {"train": train_rows, "valid": valid_rows, "test": test_rows}
    return frames | splits | {"exclude": train_rows[:0], "catalog": catalog}


def _write_frames(directory: Path, frames: Frames) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for name, frame in frames.items():
        frame.to_parquet(directory / f"{name}.parquet", index=False)


def _measure_defaults(directory: Path, fields: dict[str, Any], seed: int) -> dict[str, Any]:
    """Returns the test metrics of the default settings, and those that validation chose."""
    paths = {path.stem: path for path in directory.glob("*.parquet")}
    run = directory / "run"
    schema = {"task": "retrieval", "fields": fields}
    settings = fit(schema, paths["train"], run, paths["valid"], seed=seed)["settings"]
    metrics = evaluate(
        run, paths["test"], group="user", catalog=paths["catalog"], exclude=paths["exclude"]
    )
    return metrics | {"settings": {name: settings[name] for name in ("k", "l2")}}
