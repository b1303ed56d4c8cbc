"""`FFMRegressor`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin

from ffm_model.models.tasks.regression import compute_midranks
from pipelines.estimators.base import Estimator, FitError

_TASKS = ("regression", "tweedie")


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class FFMRegressor(RegressorMixin, Estimator):
    """A field-aware factorization machine for a numeric target of any scale, on raw columns.

    Args:
        task: `regression` or `tweedie`. By default it is `tweedie` if `power` is set or the schema
            has that task.
        power: The Tweedie variance power, from 1 (Poisson) to 2 (gamma). The default is 1.5.
        schema, and the others: As for `FFMClassifier`.

    Example:
        >>> FFMRegressor(k=4).fit(X, ratings).predict(X_new)
        >>> FFMRegressor(power=1).fit(X, claims / exposure, sample_weight=exposure)
    """

    task: str | None = None
    power: float | None = None

    def predict(self, X: Any) -> np.ndarray:
        """Returns each row's expected label."""
        return self._predict_scores(X)

    def _scale_labels(self, labels: np.ndarray) -> np.ndarray:
        return compute_midranks(labels)

    def _choose_task(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        if self.task not in (None, *_TASKS):
            raise FitError(f"task is {self.task!r}. Make it one of {', '.join(_TASKS)}.")
        if self.power is not None:
            return {"task": self.task or "tweedie", "power": self.power}
        default_task = schema["task"] if schema.get("task") in _TASKS else "regression"
        return {"task": self.task or default_task}

    def _encode_labels(self, y: np.ndarray, reset: bool) -> np.ndarray:
        if reset and len(y) < 2:
            raise FitError("y has 1 sample, but training needs at least 2.")
        return y.astype(np.float64)
