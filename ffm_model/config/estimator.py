"""What the commands need of a scikit-learn estimator, which they accept in place of a path."""

from typing import Any, Protocol, runtime_checkable

from ffm_model.config.base import PathLike


@runtime_checkable
class FittedEstimator(Protocol):
    """An estimator that holds a model in memory."""

    def get_model_directory(self) -> str:
        """Returns a local SavedModel, which lasts until the estimator is refitted or freed."""

    def convert_input(self, data: Any) -> Any:
        """Converts an array or an `(X, y)` pair to a frame. Any other input is unchanged."""


# A SavedModel, a run, a store or a fitted estimator.
ModelLike = PathLike | FittedEstimator


def convert_input(model: ModelLike, data: Any) -> Any:
    """Returns `data` in a form that the commands read."""
    return model.convert_input(data) if isinstance(model, FittedEstimator) else data
