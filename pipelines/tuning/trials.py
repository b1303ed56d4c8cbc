"""Trains a model to the point where it can be compared with another."""

import dataclasses
import functools
import time
from typing import Any, Self

import numpy as np

from ffm_model.config.settings import Settings
from ffm_model.evaluation.comparison import (
    MetricDifference,
    assign_contiguous_buckets,
    compare_losses,
)
from ffm_model.export.scoring import make_graph_scorer
from ffm_model.training.dataset import Dataset
from ffm_model.training.deadline import Deadline
from ffm_model.training.loop import TrainedModel
from ffm_model.training.trainer import create_trainer

_MIN_GAIN = 5e-4
_TIMED_PAIRS = 2_000_000


@dataclasses.dataclass
class Trial:
    """A trained model, and the `seconds` that training it takes."""

    data: Dataset
    trained: TrainedModel
    seconds: float

    @classmethod
    def run(
        cls, data: Dataset, settings: Settings, deadline: Deadline, base: Self | None = None
    ) -> Self:
        """Trains a model, or an ensemble on `base`. Raises DeadlineExceeded after the deadline."""
        start_time = time.monotonic()
        trainer = create_trainer(data, settings, deadline=deadline, logs_epochs=False)
        trainer.data.hardware.check_memory(data.manifest, settings, announce=False)
        trained = trainer.extend(base.trained) if base else trainer.train()
        return cls(data, trained, time.monotonic() - start_time + (base.seconds if base else 0))

    @property
    def settings(self) -> Settings:
        """The settings, including those that training chose."""
        return self.trained.family.settings

    @property
    def stored_bytes(self) -> int:
        """The size of the exported weights."""
        return self.trained.family.summarize_weights(self.trained.state.weights)["bytes"]

    @functools.cached_property
    def logits(self) -> np.ndarray:
        """The logit of every validation row."""
        return self.data.compute_valid_logits(self.trained.family, self.trained.state.weights)

    @functools.cached_property
    def loss(self) -> float:
        """The validation loss."""
        losses, weights = self.valid_losses[0]
        return float(np.average(losses, weights=weights))

    @functools.cached_property
    def valid_losses(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each validation row's loss and weight, and then the same after any recalibration."""
        data = self.data
        if data.validator:
            metrics = data.rank_catalog(self.trained.family, self.trained.state.weights)
            return [(metrics.losses, metrics.weights)]
        return list(map(data.compute_valid_losses, (self.logits, self.recalibrated_logits)))

    @functools.cached_property
    def serving_seconds(self) -> float:
        """The exported graph's time per row: the minimum of several runs on a sample."""
        rows = self.data.sample_rows(self.data.valid, _TIMED_PAIRS)
        times = []
        score = make_graph_scorer(self.trained.family, self.trained.store_weights())
        for _ in range(4):
            start_time = time.perf_counter()
            score(rows)
            times.append(time.perf_counter() - start_time)
        return min(times) / rows.num_rows

    @functools.cached_property
    def recalibrated_logits(self) -> np.ndarray:
        """The logits, shifted to fit the validation rows' own mean.

        Rows from a later time have a rate of their own, which a model can only match by luck.
        """
        labels, weights = self.data.valid_outcomes
        logits = self.logits.astype(np.float64)
        for _ in range(3):
            gradient, hessian = self.data.task.compute_derivatives(logits, labels) @ weights
            logits -= np.clip(gradient / hessian, -1, 1)
        return logits

    def compare_with(self, other: "Trial", change: str, confidence: float) -> dict[str, Any]:
        """Returns the relative gain over another trial, the costs, and whether to keep this.

        It is kept if the validation rows show a gain at the one-sided `confidence`, both with and
        without recalibration.
        """
        differences = [
            compare_losses(old, new, weights, assign_contiguous_buckets(len(weights)))
            for (old, weights), (new, _) in zip(other.valid_losses, self.valid_losses, strict=True)
        ]
        difference = differences[0]
        return {
            "change": change,
            "kept": all(_is_gain(each, confidence) for each in differences),
            "gain": 1 - difference.new / difference.old,
            "gain_error": difference.standard_error and difference.standard_error / difference.old,
            "size": self.stored_bytes / other.stored_bytes,
            "serving_time": self.serving_seconds / other.serving_seconds,
        }


def _is_gain(difference: MetricDifference, confidence: float) -> bool:
    interval = difference.compute_interval(2 * confidence - 1)
    is_significant = interval is not None and interval[1] < 0
    return bool(is_significant and difference.new < difference.old * (1 - _MIN_GAIN))
