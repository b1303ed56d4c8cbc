"""Encoded rows with one feature in each field, in a form that needs no TensorFlow to read."""

import dataclasses
from pathlib import Path

import numpy as np

from ffm_model.config.features import UNSEEN
from ffm_model.config.rows import Rows, make_rows
from ffm_model.config.settings import Settings
from ffm_model.kernel.scorer import KernelScorer
from ffm_model.models.metrics import compute_log_losses
from ffm_model.models.weights import Weights, make_factorization_parameters
from ffm_model.training.optimizer import OptimizerConfig, TrainingState, make_initial_state

LARGE_FEATURE_COUNT = 10_000_000


@dataclasses.dataclass(frozen=True)
class EncodedDataset:
    """Field-local `feature_indices` [rows, num_fields]. The first `num_train` rows train."""

    feature_indices: np.ndarray
    labels: np.ndarray
    field_sizes: np.ndarray
    num_train: int

    @classmethod
    def from_rows(cls, train: Rows, valid: Rows, field_sizes: list[int]) -> "EncodedDataset":
        """Converts a run's rows."""
        if len(train.values):
            raise SystemExit("This suite needs data whose fields each hold one token or bin.")
        ids = np.append(train.ids, valid.ids).reshape(-1, len(field_sizes))
        feature_indices = ids - np.cumsum([0, *field_sizes[:-1]], dtype=np.int32)
        labels = np.append(train.labels, valid.labels)
        return cls(feature_indices, labels, np.array(field_sizes), train.num_rows)

    def save(self, path: Path) -> None:
        """Writes an `.npz` file. The indices are byte-shuffled, which compresses better."""
        byte_planes = (
            self.feature_indices.T.copy()[..., None].view(np.uint8).transpose(2, 0, 1).copy()
        )
        np.savez_compressed(path, byte_planes, self.labels, self.field_sizes, self.num_train)

    @classmethod
    def load(cls, path: Path) -> "EncodedDataset":
        """Reads what `save` wrote."""
        byte_planes, labels, field_sizes, num_train = np.load(path).values()
        feature_indices = byte_planes.transpose(1, 2, 0).copy().view(np.int32)[..., 0].T.copy()
        return cls(feature_indices, labels, field_sizes, int(num_train))

    def add_features(self, num_features: int) -> "EncodedDataset":
        """Grows to about `num_features` by giving out-of-vocabulary tokens distinct features."""
        unseen = (self.feature_indices == UNSEEN) & (self.field_sizes > 1000)
        if not unseen.any():
            raise SystemExit("This suite needs data with unseen tokens in a field of over 1,000.")
        added_counts = (num_features - self.field_sizes.sum()) * unseen.sum(axis=0) // unseen.sum()
        random_offsets = np.random.default_rng(0).random(unseen.shape, np.float32) * (
            added_counts - 1
        ).clip(0)
        feature_indices = np.where(
            unseen, self.field_sizes + random_offsets, self.feature_indices
        ).astype(np.int32)
        return dataclasses.replace(
            self, feature_indices=feature_indices, field_sizes=self.field_sizes + added_counts
        )

    def get_rows(self, split: str) -> Rows:
        """Returns the `train` or `valid` rows."""
        part = slice(self.num_train) if split == "train" else slice(self.num_train, None)
        ids = self.feature_indices[part] + np.cumsum([0, *self.field_sizes[:-1]], dtype=np.int32)
        labels = self.labels[part]
        return make_rows(ids.shape[1], ids=ids, labels=labels, weights=np.ones_like(labels))

    def count_features(self) -> np.ndarray:
        """Returns the number of training rows that hold each feature."""
        return np.bincount(self.get_rows("train").ids, minlength=self.field_sizes.sum())

    def make_optimizer_config(self) -> OptimizerConfig:
        """Returns the default optimizer config."""
        return OptimizerConfig.from_settings(
            Settings(),
            self.field_sizes.tolist(),
            self.count_features(),
            2 * self._positive_rate * (1 - self._positive_rate),
        )

    def make_initial_state(self, k: int, max_features: int | None = None) -> TrainingState:
        """Returns an FFM's initial state, for at most `max_features` features."""
        num_fields = len(self.field_sizes)
        is_seen = self.count_features()[:max_features] > 0
        bias = np.log(self._positive_rate / (1 - self._positive_rate))
        return make_initial_state(
            make_factorization_parameters(num_fields, k), num_fields, is_seen, bias, seed=0
        )

    @property
    def _positive_rate(self) -> float:
        return float(self.labels[: self.num_train].mean())

    def compute_valid_loss(self, weights: Weights) -> float:
        """Returns an FFM's log loss on the validation rows."""
        rows = self.get_rows("valid")
        _, slots, k = weights["latent"].shape
        scorer = KernelScorer.from_weights(self.field_sizes.tolist(), slots, k, weights)
        return float(compute_log_losses(scorer.score(rows), rows.labels).mean())
