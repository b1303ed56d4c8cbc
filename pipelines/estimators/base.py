"""The base of the scikit-learn estimators, which wraps `fit` and `Predictor`."""

import contextlib
import dataclasses
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pydantic
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from ffm_model.config.base import PathLike, format_suggestion
from ffm_model.config.errors import FfmError, MachineError
from ffm_model.config.manifest import MODEL_DIR, MODEL_INFO_FILE, ModelInfo
from ffm_model.config.schema import Schema
from ffm_model.config.sections import Label, normalize_name
from ffm_model.config.settings import Settings
from ffm_model.decoding.frames import to_array, to_table
from ffm_model.evaluation.inline import read_report
from ffm_model.inference.predictor import REASON, Predictor
from ffm_model.progress import progress
from pipelines.preprocessing.commands import fit_untracked
from pipelines.preprocessing.features.tracing import load_schema
from pipelines.schema_inference.frame import draft_fields

_LABEL = "__label__"
_WEIGHT = "__weight__"
_TARGET_COLUMNS = {"label": _LABEL, "weight": _WEIGHT}
_SEED_LIMIT = 2**31 - 1
# With fewer rows, a holdout would be too small to validate on and too costly to exclude.
_MIN_ROWS_FOR_HOLDOUT = 100

LabelWeights = Callable[[np.ndarray], np.ndarray]


class FitError(FfmError, ValueError):
    """Invalid input. It is also a ValueError, which scikit-learn expects."""


@dataclasses.dataclass(eq=False, repr=False)
class Estimator(BaseEstimator):
    """What `FFMClassifier` and `FFMRegressor` share. Its fields are the estimators' parameters.

    Attributes:
        schema_: The schema that was used.
        metrics_: What `fit` returns.
        report_: The training report, which a notebook displays inline.
    """

    schema: PathLike | Mapping[str, Any] | None = None
    _: dataclasses.KW_ONLY
    cat_features: Sequence[str | int] | None = None
    model: str = "ffm"
    k: int | None = None
    learning_rate: float | None = None
    l2: float | None = None
    linear_l2: float | None = None
    smooth: bool | None = None
    epochs: int | None = None
    patience: int | None = None
    metric: str = "logloss"
    refit: bool = False
    prune: float = 0
    half: bool = False
    backend: str = "auto"
    threads: int | None = None
    batch_size: int | None = None
    random_state: int | np.random.RandomState | np.random.Generator | None = None
    verbose: int = 0

    def fit(self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = None) -> Self:
        """Trains the model.

        Args:
            X: The rows.
            y: The labels.
            sample_weight: Each row's weight.
            eval_set: `(X, y)` or `(X, y, sample_weight)` to stop early on. Of a list of them, the
                last is used. Without it, a fraction of the rows is held out. With fewer than
                100 rows, the training rows are also the validation set.
        """
        rows = self._convert_features(X, reset=True)
        labels = self._validate_labels(y, reset=True)
        weights = _validate_weights(sample_weight, rows, labels)
        get_label_weights = self._fit_label_weights(labels, weights)
        train = _append_targets(rows, labels, weights * get_label_weights(labels))
        valid = train if len(train) < _MIN_ROWS_FOR_HOLDOUT else None
        if eval_set is not None:
            valid_X, valid_y, valid_weights = (*_select_eval_set(eval_set), None)[:3]
            valid_rows = self._convert_features(valid_X, reset=False)
            valid_labels = self._validate_labels(valid_y, reset=False)
            valid_weights = _validate_weights(valid_weights, valid_rows, valid_labels)
            valid_weights = valid_weights * get_label_weights(valid_labels)
            valid = _append_targets(valid_rows, valid_labels, valid_weights)
        try:
            self.schema_ = self._choose_schema(rows, labels)
            self._train_model(train, valid)
        except MachineError:
            raise
        except FfmError as error:
            raise FitError(str(error)) from error
        self._set_exported_label(getattr(y, "name", None))
        self._cache = _ModelCache()
        return self

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's fraction of the total importance, in the order of `X`.

        A field of several columns, such as a cross, counts equally toward each.
        """
        check_is_fitted(self)
        all_columns = list(map(normalize_name, self._column_names))
        importances = np.zeros(len(all_columns))
        for name, field in self.metrics_["fields"].items():
            columns = set(map(normalize_name, self.schema_.get_raw_columns(name)))
            is_input = np.array([column in columns for column in all_columns])
            importances[is_input] += field["importance"] / max(1, is_input.sum())
        return importances / (importances.sum() or 1)

    def _train_model(self, train: pa.Table, valid: pa.Table | None) -> None:
        """Trains in a temporary directory, and keeps the model's files in memory."""
        log_level = logging.INFO if self.verbose > 1 else logging.WARNING
        with (
            tempfile.TemporaryDirectory() as directory,
            progress.show_bar(log_level) if self.verbose > 0 else contextlib.nullcontext(),
        ):
            run_directory = Path(directory, type(self).__name__)  # It is the report's title.
            settings = self._get_settings()
            self.metrics_ = fit_untracked(self.schema_, train, run_directory, valid, (), settings)
            self.report_ = read_report(run_directory)
            model_directory = run_directory / MODEL_DIR
            self._model_files = {
                str(path.relative_to(model_directory)): path.read_bytes()
                for path in model_directory.rglob("*")
                if path.is_file()
            }

    def _set_exported_label(self, y_name: Any) -> None:
        """Makes the exported model read labels as `y` had them, and no weights."""
        names = [name for name in (y_name, "label", _LABEL) if isinstance(name, str) and name]
        used_names = set(map(normalize_name, self._column_names))
        self._label_name = next(name for name in names if normalize_name(name) not in used_names)
        info = ModelInfo.from_json(self._model_files[MODEL_INFO_FILE], MODEL_INFO_FILE)
        changes = {"label": self._make_label(self._label_name), "weight": None}
        info.data_schema = info.data_schema.model_copy(update=changes)
        self._model_files[MODEL_INFO_FILE] = info.to_json()

    def _make_label(self, column: str) -> Label:
        """Returns the settings that read the values of `y` from `column`."""
        return Label(column=column)

    def _fit_label_weights(self, labels: np.ndarray, weights: np.ndarray) -> LabelWeights:
        """Returns the function from encoded labels to the factors of their sample weights."""
        return np.ones_like

    def _get_settings(self) -> dict[str, Any]:
        """Returns the training settings as Python values. Parameter searches pass NumPy's."""
        parameters = self.get_params(deep=False) | {"seed": _draw_seed(self.random_state)}
        return {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in parameters.items()
            if name in Settings.model_fields
        }

    def _encode_labels(self, y: np.ndarray, reset: bool) -> np.ndarray:
        """Returns the numeric labels to train on. `reset` is true for the training set."""
        raise NotImplementedError

    def _predict_scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        if not self._cache.predictor:
            self._cache.predictor = Predictor(self.get_model_directory())
        try:
            predictions = self._cache.predictor.predict(self._convert_features(X, reset=False))
        except FfmError as error:
            raise FitError(str(error)) from error
        reasons = predictions[REASON].drop_null()
        if len(reasons):
            raise FitError(f"{len(reasons):,} of the rows cannot be scored: {reasons[0]}.")
        return predictions[self._cache.predictor.output].to_numpy().astype(np.float64)

    def export(self, directory: PathLike) -> None:
        """Writes the SavedModel to a local directory, for `ffm serve` and every other command."""
        check_is_fitted(self)
        for name, data in self._model_files.items():
            Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, name).write_bytes(data)

    def get_model_directory(self) -> str:
        """Returns a temporary export, so that commands accept the estimator as their model."""
        check_is_fitted(self)
        if not self._cache.directory:
            directory = tempfile.mkdtemp(prefix="ffm-")
            weakref.finalize(self._cache, shutil.rmtree, directory, ignore_errors=True)
            self.export(directory)
            self._cache.directory = directory
        return self._cache.directory

    def convert_input(self, data: Any) -> Any:
        """Converts an array or an `(X, y)` pair to a frame. Any other input is unchanged."""
        if isinstance(data, np.ndarray):
            return self._convert_features(data, reset=False)
        if (
            isinstance(data, tuple)
            and len(data) == 2
            and not isinstance(data[0], str | os.PathLike)
        ):
            rows = self._convert_features(data[0], reset=False)
            labels = column_or_1d(data[1])
            check_consistent_length(np.empty(len(rows)), labels)
            return rows.append_column(self._label_name, to_array(labels))
        return data

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags

    def _convert_features(self, X: Any, reset: bool) -> pa.Table:
        is_frame = hasattr(X, "columns")
        if not is_frame:
            X = check_array(X, dtype=None, ensure_all_finite=False, estimator=self, input_name="X")
        validate_data(self, X, reset=reset, skip_check_array=True)
        table = to_table(X if is_frame else {f"x{i}": column for i, column in enumerate(X.T)})
        if reset:
            self._column_names = table.column_names
        return table.rename_columns(self._column_names)

    def _validate_labels(self, y: Any, reset: bool) -> np.ndarray:
        if y is None:
            raise FitError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        return self._encode_labels(y, reset)

    def _choose_schema(self, rows: pa.Table, labels: np.ndarray) -> Schema:
        if self.schema is not None and self.cat_features is not None:
            raise FitError("cat_features would be ignored, since schema is set. Remove one.")
        if self.schema is None:
            categorical_columns = _find_columns(self.cat_features, rows.column_names)
            schema = draft_fields(rows, self._scale_labels(labels), categorical_columns)
        elif isinstance(self.schema, Mapping):
            schema = dict(self.schema)
        elif isinstance(self.schema, Schema):
            schema = self.schema.get_explicit_values()
        else:
            schema = _SchemaFile.load(self.schema).model_dump(exclude_unset=True)
        # An estimator has nowhere to report a rejected row.
        defaults = {"max_rejected_share": 0}
        return load_schema(defaults | schema | _TARGET_COLUMNS | self._choose_task(schema))

    def _scale_labels(self, labels: np.ndarray) -> np.ndarray:
        """Returns the labels mapped to [0, 1], for drafting fields."""
        return labels

    def _choose_task(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `task` and its settings, which replace those of `schema`."""
        raise NotImplementedError


class _SchemaFile(Schema):
    """A schema file for an estimator, whose label and weight may be absent and are ignored."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _replace_target_columns(cls, contents: Any) -> Any:
        return {**contents, **_TARGET_COLUMNS} if isinstance(contents, Mapping) else contents


def _find_columns(cat_features: Any, names: list[str]) -> list[str]:
    """Returns the names of the columns that `cat_features` gives by name or by index."""
    columns = []
    for feature in np.ravel(np.array([] if cat_features is None else cat_features, object)):
        if type(feature) is not bool and isinstance(feature, int | np.integer):
            feature = names[feature] if 0 <= feature < len(names) else feature
        if feature not in names:
            raise FitError(
                f"cat_features has {feature!r}, which is neither a column of X nor an index from 0 "
                f"to {len(names) - 1}.{format_suggestion(str(feature), names)}"
            )
        columns.append(feature)
    return columns


def _validate_weights(weights: Any, rows: pa.Table, y: np.ndarray) -> np.ndarray:
    weights = np.ones(len(y)) if weights is None else column_or_1d(weights, dtype=np.float64)
    check_consistent_length(np.empty(len(rows)), y, weights)
    return weights


def _append_targets(rows: pa.Table, y: np.ndarray, weights: np.ndarray) -> pa.Table:
    if not weights.any():
        raise FitError("Every sample weight is zero. At least one must be positive.")
    return rows.append_column(_LABEL, [y]).append_column(_WEIGHT, [weights])


def _select_eval_set(eval_set: Any) -> Sequence[Any]:
    """Returns `(X, y)` or `(X, y, sample_weight)`, given one of those or a list of them."""

    def is_dataset(value: Any) -> bool:
        if not isinstance(value, list | tuple) or len(value) not in (2, 3):
            return False
        X = value[0]
        if isinstance(X, list | tuple):  # A list of rows, and not a list of datasets.
            return len(X) > 0 and np.ndim(X[0]) == 1
        return hasattr(X, "columns") or np.ndim(X) == 2

    if is_dataset(eval_set):
        return eval_set
    if isinstance(eval_set, list | tuple) and eval_set and all(map(is_dataset, eval_set)):
        return eval_set[-1]
    raise FitError("eval_set must be (X, y), (X, y, sample_weight) or a non-empty list of those.")


def _draw_seed(random_state: Any) -> Any:
    """Returns a seed drawn from a NumPy generator, and any other `random_state` unchanged."""
    if isinstance(random_state, np.random.RandomState):
        return random_state.randint(_SEED_LIMIT)
    if isinstance(random_state, np.random.Generator):
        return random_state.integers(_SEED_LIMIT)
    return random_state


class _ModelCache:
    """Holds the temporary export and the loaded model, and is pickled as an empty cache."""

    directory: str | None = None
    predictor: Predictor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _ModelCache, ()
