"""What the training loop needs from a back end."""

from typing import Any, Protocol

import numpy as np

from ffm_model.config.rows import Rows
from ffm_model.models.weights import Weights
from ffm_model.training.optimizer import TrainingState


class Backend(Protocol):
    """Holds three copies of the weights: the current ones, their running average, and the best.

    What it returns of a copy may be a view, which is valid until the copy next changes.

    Attributes:
        buffer_bytes: Records up to this size are loaded once. Larger ones are streamed.
        window_bytes: The size of the windows in which they are streamed.
    """

    buffer_bytes: int
    window_bytes: int

    def load(self, rows: Rows) -> Any:
        """Puts rows where the back end can use them. Another thread may be training."""

    def train(self, loaded: Any, order: np.ndarray) -> float:
        """Trains on the rows that `order` lists, and returns their weighted sum of losses."""

    def update_average(self, rate: float) -> None:
        """Adds `rate * (current - average)` to the average. The first rate is 1."""

    def compute_logits(self, loaded: Any) -> np.ndarray:
        """Scores rows with the average."""

    def keep_best(self) -> None:
        """Copies the average to the best weights."""

    def get_current_weights(self) -> Weights:
        """Returns the current weights."""

    def get_accumulators(self) -> Weights:
        """Returns AdaGrad's accumulators."""

    def get_average_weights(self) -> Weights:
        """Returns the average."""

    def get_best_weights(self) -> Weights:
        """Returns the best weights."""

    def restore(self, average: Weights, best: Weights) -> None:
        """Sets the two other copies from a checkpoint."""

    def finish(self) -> TrainingState:
        """Returns the best weights with the last accumulators. Only `free` may follow."""

    def free(self) -> None:
        """Releases the back end's memory and threads."""
