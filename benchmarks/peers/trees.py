"""Prints the test loss and the seconds of CatBoost's defaults or of tuned LightGBM, as JSON.

    trees.py catboost|lightgbm DIRECTORY

The loss is log loss, or RMSE for regression. Both stop early on the validation file.
"""

import functools
import itertools
import json
import sys
import time
import timeit
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

_LIGHTGBM_GRID = tuple(itertools.product((15, 63, 255), (20, 100), (10, 100)))


def read_splits(directory: Path) -> tuple[list[Any], list[Any], list[str], bool]:
    """Returns each split's rows and labels, the categorical columns, and `is_regression`."""
    schema = yaml.safe_load((directory / "schema.yaml").read_text())
    fields = {
        name: field if isinstance(field, dict) else {"type": field}
        for name, field in schema["fields"].items()
    }
    splits = [pd.read_csv(directory / f"{split}.csv") for split in ("train", "valid", "test")]
    rows = pd.concat(splits, ignore_index=True)[list(fields)].copy()
    categorical = []
    for name, field in fields.items():
        if "separator" in field:
            rows = rows.join(rows[name].str.get_dummies(field["separator"]).add_prefix(name))
        if field["type"] == "categorical":
            rows[name] = pd.factorize(rows[name])[0] + 1
            categorical.append(name)
    rows.columns = [
        name if name in categorical else f"x{index}" for index, name in enumerate(rows.columns)
    ]
    bounds = itertools.pairwise(np.cumsum([0, *map(len, splits)]))
    labels = [split[schema["label"]].to_numpy() for split in splits]
    is_regression = schema.get("task") == "regression"
    return [rows[low:high] for low, high in bounds], labels, categorical, is_regression


def compute_loss(scores: np.ndarray, labels: np.ndarray, is_regression: bool) -> float:
    """Returns the loss of raw scores."""
    if is_regression:
        return float(np.mean((scores - labels) ** 2) ** 0.5)
    return float(np.mean(np.logaddexp(0, scores) - labels * scores))


def main() -> None:
    """Runs the command line."""
    rows, labels, categorical, is_regression = read_splits(Path(sys.argv[2]))
    if sys.argv[1] == "catboost":
        import catboost

        started = time.perf_counter()
        model_class = catboost.CatBoostRegressor if is_regression else catboost.CatBoostClassifier
        model = model_class(cat_features=categorical, verbose=False, allow_writing_files=False)
        model.fit(rows[0], labels[0], eval_set=(rows[1], labels[1]), early_stopping_rounds=50)
        seconds = time.perf_counter() - started
        predict = functools.partial(model.predict, rows[2], prediction_type="RawFormulaVal")
    else:
        import lightgbm

        def train_model(leaves: int, min_leaf_rows: int, smoothing: int) -> Any:
            settings = {
                "objective": "l2" if is_regression else "binary", "learning_rate": 0.05,
                "num_leaves": leaves, "min_data_in_leaf": min_leaf_rows, "cat_smooth": smoothing,
                "feature_fraction": 0.7, "early_stopping_round": 50, "verbose": -1,
            }  # fmt: skip
            data = lightgbm.Dataset(rows[0], labels[0], categorical_feature=categorical)
            return lightgbm.train(settings, data, 2000, [data.create_valid(rows[1], labels[1])])

        started = time.perf_counter()
        models = itertools.starmap(train_model, _LIGHTGBM_GRID)
        model = min(models, key=lambda booster: min(booster.best_score["valid_0"].values()))
        seconds = time.perf_counter() - started
        predict = functools.partial(model.predict, rows[2], raw_score=True)
    loss = compute_loss(predict(), labels[2], is_regression)
    scoring_seconds = min(timeit.repeat(predict, number=1, repeat=3))
    print(json.dumps({"loss": loss, "seconds": seconds, "scoring_seconds": scoring_seconds}))


if __name__ == "__main__":
    main()
