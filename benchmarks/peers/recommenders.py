"""Tunes implicit's ALS or BPR, or LightFM, and prints its best settings and test NDCG@10 as JSON.

    recommenders.py als|bpr|lightfm DIRECTORY
    recommenders.py epoch DIRECTORY K THREADS

DIRECTORY has `train.parquet`, `valid.parquet`, `test.parquet`, `exclude.parquet` and
`catalog.parquet`, with the integer columns `user` and `item`, and `items.parquet`, which has every
item's `tokens`. NDCG is computed by implicit. `epoch` prints the seconds of one BPR epoch.
"""

import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

import implicit
import numpy as np
import pandas as pd
import scipy.sparse
from implicit.evaluation import ndcg_at_k

_GRIDS: dict[str, dict[str, list[Any]]] = {
    "als": {"factors": [16, 64, 128], "regularization": [3, 10, 30], "alpha": [1, 3, 10]},
    "bpr": {
        "factors": [16, 64],
        "regularization": [0.003, 0.01, 0.03],
        "learning_rate": [0.01, 0.05],
    },
    "lightfm": {"no_components": [16, 64], "loss": ["warp", "bpr"], "epochs": [5, 20]},
}
_TIMED_EPOCHS = 5


class Dataset:
    """The positives of each split, as [users, items] matrices."""

    def __init__(self, directory: Path) -> None:
        names = ("train", "valid", "test", "exclude")
        frames = {name: pd.read_parquet(directory / f"{name}.parquet") for name in names}
        self.items = pd.read_parquet(directory / "items.parquet")
        catalog = pd.read_parquet(directory / "catalog.parquet")["item"]
        self.is_listed = np.isin(np.arange(len(self.items)), catalog)
        shape = (1 + max(frame["user"].max() for frame in frames.values()), len(self.items))
        self.matrices = {
            name: scipy.sparse.csr_matrix(
                (np.ones(len(frame), np.float32), (frame["user"], frame["item"])), shape
            ).sign()
            for name, frame in frames.items()
        }

    def compute_ndcg(self, users: np.ndarray, items: np.ndarray, split: str) -> float:
        """Returns the NDCG@10 of the products of user and item vectors."""
        is_listed = self.is_listed
        excluded = self.matrices["exclude"]
        if split == "valid":
            excluded = self.matrices["train"]
            is_listed = np.ones_like(is_listed)
        model = implicit.cpu.als.AlternatingLeastSquares()
        # A last dimension puts the items outside the catalog below all others.
        model.user_factors = np.column_stack([users, np.ones(len(users))]).astype(np.float32)
        model.item_factors = np.column_stack([items, -1e6 * ~is_listed]).astype(np.float32)
        return ndcg_at_k(model, excluded, self.matrices[split], K=10, show_progress=False)


def train_vectors(name: str, data: Dataset, settings: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the user and item vectors of a trained model."""
    if name == "lightfm":
        return _train_lightfm(data, **settings)
    model_class = {
        "als": implicit.cpu.als.AlternatingLeastSquares,
        "bpr": implicit.cpu.bpr.BayesianPersonalizedRanking,
    }[name]
    model = model_class(**settings, random_state=0, num_threads=1)
    model.fit(data.matrices["train"], show_progress=False)
    return model.user_factors, model.item_factors


def _train_lightfm(data: Dataset, epochs: int, **settings: Any) -> tuple[Any, Any]:
    from lightfm import LightFM

    tokens = data.items["tokens"].str.get_dummies().to_numpy(np.float32)
    has_rows = np.asarray(data.matrices["train"].sum(axis=0) > 0, np.float32).ravel()
    features = scipy.sparse.hstack([scipy.sparse.diags(has_rows), tokens]).tocsr()
    # Items without rows would otherwise be sampled as negatives.
    trained_items = np.flatnonzero(has_rows)
    model = LightFM(**settings, random_state=0)
    positives = data.matrices["train"][:, trained_items]
    model.fit(positives, item_features=features[trained_items], epochs=epochs)
    item_biases, items = model.get_item_representations(features)
    _, users = model.get_user_representations()
    return np.column_stack([users, np.ones(len(users))]), np.column_stack([items, item_biases])


def tune_model(name: str, data: Dataset) -> dict[str, Any]:
    """Returns the settings with the best validation NDCG, and their test NDCG."""
    results = []
    for values in itertools.product(*_GRIDS[name].values()):
        settings = dict(zip(_GRIDS[name], values, strict=True))
        vectors = train_vectors(name, data, settings)
        results.append((data.compute_ndcg(*vectors, "valid"), settings, vectors))
    _, settings, vectors = max(results, key=lambda result: result[0])
    return {"settings": settings, "ndcg": data.compute_ndcg(*vectors, "test")}


def time_epoch(data: Dataset, k: int, threads: int) -> dict[str, float]:
    """Returns the mean seconds and sampled pairs of a BPR epoch."""
    positives = data.matrices["train"]
    model = implicit.cpu.bpr.BayesianPersonalizedRanking(
        k, iterations=_TIMED_EPOCHS, num_threads=threads
    )
    start_time = time.perf_counter()
    model.fit(positives, show_progress=False)
    return {"seconds": (time.perf_counter() - start_time) / _TIMED_EPOCHS, "pairs": positives.nnz}


def main() -> None:
    """Runs the command line."""
    name, directory, *arguments = sys.argv[1:]
    data = Dataset(Path(directory))
    result = time_epoch(data, *map(int, arguments)) if name == "epoch" else tune_model(name, data)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
