"""The training history, and the early-stopping rules that are computed from it."""

import itertools
from typing import Any

import pydantic

_MIN_RELATIVE_CHANGE = 1e-4


class EvaluationStep(pydantic.BaseModel):
    """An evaluation step: a part of an epoch, and the validation metrics after it."""

    rows: int
    seconds: float
    train_loss: float
    valid_loss: float | None = None
    valid_auc: float | None = None
    calibration: list[dict[str, float]] = []

    def with_validation_metrics(self, scores: Any) -> "EvaluationStep":
        """Returns a copy with the metrics of a task's summary of the validation rows."""
        metrics = {
            "valid_loss": scores.loss / scores.weight,
            "valid_auc": scores.auc,
            "calibration": scores.calibration_bins(),
        }
        return self.model_copy(update=metrics)


class History(pydantic.BaseModel):
    """The evaluation steps of one training run.

    Attributes:
        checks_per_epoch: The number of evaluation steps in an epoch.
        metric: The validation metric that selects the best step.
        min_length: Once there are this many steps, no earlier one can be the best.
        checks: The steps so far.
    """

    checks_per_epoch: int
    metric: str = "logloss"
    min_length: int = 1
    checks: list[EvaluationStep] = []

    @property
    def best_step_count(self) -> int:
        """The number of steps up to and including the best one."""
        return self._find_best_index(0, len(self.checks)) + 1

    @property
    def best_step(self) -> EvaluationStep:
        """The best step."""
        return self.checks[self.best_step_count - 1]

    def get_cost(self, step: EvaluationStep) -> float:
        """Returns a step's validation metric, oriented so that lower is better."""
        if self.metric == "auc" and step.valid_auc is not None:
            return 1 - step.valid_auc
        return step.valid_loss or 0.0

    def compute_smoothed_cost(self, epoch_count: int) -> float:
        """Returns the minimum of the cost's moving average, which one noisy step cannot decide."""
        costs = list(map(self.get_cost, self.checks))
        width = min(len(costs), epoch_count * self.checks_per_epoch)
        window_sums = [sum(costs[start : start + width]) for start in range(len(costs) - width + 1)]
        return min(window_sums) / width

    def has_stalled(self, patience: int) -> bool:
        """Whether the last `patience` epochs failed to improve on the best cost before them."""
        costs = list(map(self.get_cost, self.checks))
        recent_count = patience * self.checks_per_epoch
        if not 0 < recent_count < len(costs):
            return False
        return min(costs[-recent_count:]) >= min(costs[:-recent_count]) * (1 - _MIN_RELATIVE_CHANGE)

    def is_cost_rising(self) -> bool:
        """Whether the cost rose at each of the last two steps, both after the first epoch."""
        steps = self.checks[self.checks_per_epoch - 1 :][-3:]
        return len(steps) == 3 and all(
            current > previous * (1 + _MIN_RELATIVE_CHANGE)
            for previous, current in itertools.pairwise(map(self.get_cost, steps))
        )

    def summarize_epochs(self) -> list[dict[str, Any]]:
        """Returns a summary of each epoch, with the validation metrics of its best step."""
        summaries = []
        for start in range(0, len(self.checks), self.checks_per_epoch):
            steps = self.checks[start : start + self.checks_per_epoch]
            row_count = sum(step.rows for step in steps)
            total_loss = sum(step.train_loss * step.rows for step in steps)
            totals = {
                "rows": row_count,
                "seconds": sum(step.seconds for step in steps),
                "train_loss": total_loss / max(row_count, 1),
            }
            best_step = self.checks[self._find_best_index(start, start + len(steps))]
            summaries.append(best_step.model_dump(exclude={"calibration"}) | totals)
        return summaries

    def _find_best_index(self, start: int, stop: int) -> int:
        start = max(start, min(self.min_length, stop) - 1)
        return min(range(start, stop), key=lambda index: self.get_cost(self.checks[index]))
