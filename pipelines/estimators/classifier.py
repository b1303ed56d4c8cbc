"""`FFMClassifier`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets, type_of_target

from ffm_model.config.sections import Label
from ffm_model.decoding.cells import as_display_text
from ffm_model.decoding.frames import to_array
from pipelines.estimators.base import Estimator, FitError, LabelWeights


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class FFMClassifier(ClassifierMixin, Estimator):
    """A field-aware factorization machine for any two classes, on raw columns.

    `X` is a pandas, Polars or Arrow frame, or an array, whose columns are then `x0`, `x1` and so
    on. It may hold text and missing values. A setting of None takes its default.

    Args:
        schema: A schema file or mapping. Its label and weight are replaced by `y` and
            `sample_weight`, and it may leave them out. Without one, fields are drafted from `X`.
        cat_features: The names or indices of columns to draft as categorical, such as integer ids.
        model, k, learning_rate, l2, linear_l2, smooth, epochs, patience, metric, refit, prune,
            half, backend, threads, batch_size: As for `ffm fit`.
        random_state: The seed, from 0 up, or a NumPy generator to draw it from.
        verbose: 1 shows a progress bar, and 2 also prints the log.
        class_weight: `balanced`, or a weight for each class. It multiplies `sample_weight`.

    Attributes:
        classes_: The two labels. `predict_proba` has a column for each.

    Example:
        >>> model = FFMClassifier(k=4).fit(X, y, eval_set=(X_valid, y_valid))
        >>> model.predict_proba(X_new)[:, 1]
        >>> model.export("model")
    """

    class_weight: str | Mapping[Any, float] | None = None

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns [rows, 2] probabilities, in the order of `classes_`."""
        probabilities = self._predict_scores(X)
        return np.stack([1 - probabilities, probabilities], axis=1)

    def predict(self, X: Any) -> np.ndarray:
        """Returns each row's more probable class."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _make_label(self, column: str) -> Label:
        if self.classes_.tolist() in ([0, 1], [-1, 1]):
            return Label(column=column)
        negative, positive = as_display_text(to_array(self.classes_), column).to_pylist()
        try:
            return Label(column=column, positive=(positive,), negative=(negative,))
        except ValueError:  # A file's labels cannot differ only in case.
            return Label(column=column)

    def _fit_label_weights(self, labels: np.ndarray, weights: np.ndarray) -> LabelWeights:
        class_weights = compute_class_weight(
            self.class_weight, classes=self.classes_, y=self.classes_[labels], sample_weight=weights
        )
        return class_weights.take

    def _choose_task(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        return {"task": "binary"}

    def _encode_labels(self, y: np.ndarray, reset: bool) -> np.ndarray:
        check_classification_targets(y)
        if reset:
            self.classes_ = np.unique(y)
        class_count = len(self.classes_)
        if class_count != 2:
            raise FitError(
                f"Only binary classification is supported. y is {type_of_target(y)}, with "
                f"{class_count} {'class' if class_count == 1 else 'classes'}."
            )
        if unknown := set(np.unique(y)).difference(self.classes_):
            raise FitError(f"eval_set has the label {unknown.pop()!r}, which y does not have.")
        return (y == self.classes_[1]).astype(np.int8)
