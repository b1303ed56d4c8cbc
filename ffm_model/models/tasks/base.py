"""The interface that training, export and scoring use for every task."""

import abc
import math
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from ffm_model.config.manifest import Split
from ffm_model.config.registry import TASKS, FamilyEntry
from ffm_model.config.rows import Rows
from ffm_model.config.schema import Schema
from ffm_model.config.sections import Label
from ffm_model.decoding.labels import Outcomes
from ffm_model.decoding.raw import RawBlock
from ffm_model.decoding.row_errors import RowErrors
from ffm_model.models.catalog.items import FieldRoles
from ffm_model.models.catalog.negatives import NegativeSampler
from ffm_model.models.catalog.validation import CatalogValidator
from ffm_model.models.kernel_loss import KernelLoss
from ffm_model.models.links import InverseLink
from ffm_model.models.metrics import MeanLoss, Metrics

# Up to this ratio of `center` to `scale`, float32 rounds an output by under 1e-4 of `scale`.
_MAX_FLOAT32_OFFSET = 1024


class SearchDefaults(NamedTuple):
    """The default `k` and `l2`, and the steps that the search on small data tries from them."""

    k: int
    l2: float
    large_k: int = 32
    l2_factor: float = 2.5


class Task(abc.ABC):
    """Defines the labels, the loss, the inverse link function and the metrics.

    A subclass must implement `read_labels` and `loss`. For every task, the model's raw output is
    called its *logit*, and the standardized label `(label - center) / scale` its *target*.

    Attributes:
        output_name: The name of the prediction in signatures and in output files.
        loss_name: The name of the mean loss among the metrics.
        baseline_name, baseline_action: The model that gives the base loss, and what it does.
        patience: The default of that setting, if it does not depend on the size of the data.
        learning_rate_factor: Multiplies the learning rate, so that one default suits every task.
        is_binary: Whether labels are fractions of positives, so that AUC and recall apply.
        has_float64_labels: Whether records keep labels in float64.
        needs_calibration: Whether a trained model's task is passed through `calibrate`.
    """

    output_name = "prediction"
    loss_name = "loss"
    baseline_name = "the base rate"
    baseline_action = "predicting the average"
    patience: int | None = None
    learning_rate_factor = 1.0
    is_binary = False
    has_float64_labels = False
    needs_calibration = False

    def __init__(self, center: float = 0.0, scale: float = 1.0) -> None:
        self.center = center
        self.scale = scale

    @classmethod
    def from_schema(cls, schema: Schema, label_scale: Sequence[float] = ()) -> Self:
        """Returns the task with the schema's settings. Reading labels needs no `label_scale`."""
        return cls(*label_scale)

    @property
    def label_scale(self) -> tuple[float, ...]:
        """What `compute_label_scale` returned for the training labels. A model stores it."""
        return self.center, self.scale

    @property
    def label_std(self) -> float:
        """The standard deviation of the training labels, if they are not binary."""
        return self.scale

    @property
    def kernel_loss(self) -> KernelLoss | None:
        """The CPU kernel's equivalent of `loss`, or None if it has none."""
        return None

    @abc.abstractmethod
    def read_labels(self, raw: RawBlock, label: Label, row_errors: RowErrors) -> Outcomes:
        """Reads each row's label, and rejects the rows whose label is missing or invalid."""

    @abc.abstractmethod
    def loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """Returns each row's training loss, [batch]."""

    @property
    def loss_scale(self) -> float:
        """The factor that converts the training loss to the reported loss."""
        return 1.0

    def compute_label_scale(self, windows: Iterable[Rows], mean_label: float) -> tuple[float, ...]:
        """Returns the statistics of the training labels: by default, `center` and `scale`."""
        return 0.0, 1.0

    def extend_label_range(self, windows: Iterable[Rows]) -> "Task":
        """Returns the task for a warm start on more rows. Its logits keep their scale."""
        return self

    def calibrate(self, metrics: Metrics, is_warm: bool) -> "Task":
        """Returns the task with its outputs corrected, given `metrics` on the training rows."""
        return self

    def compute_targets(self, labels: np.ndarray) -> np.ndarray:
        """Returns the standardized labels, which `loss` takes."""
        return (labels.astype(np.float64) - self.center) / self.scale

    def compute_losses(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Returns each row's reported loss."""
        logit_tensor = tf.constant(logits.astype(float), tf.float64)
        targets = tf.constant(self.compute_targets(labels), tf.float64)
        return np.asarray(self.loss(logit_tensor, targets)) * self.loss_scale

    def compute_derivatives(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Returns the gradient and hessian of each row's loss in its logit, [2, rows]."""
        logit_tensor = tf.constant(logits, tf.float64)
        with tf.GradientTape() as outer:
            outer.watch(logit_tensor)
            with tf.GradientTape() as inner:
                inner.watch(logit_tensor)
                losses = self.loss(logit_tensor, self.compute_targets(labels))
            gradients = inner.gradient(losses, logit_tensor)
        return np.stack([gradients, outer.gradient(gradients, logit_tensor)])

    def get_baseline_gradient(self, mean_label: float) -> float:
        """Returns the mean |gradient| of a constant model, for the kernel's importance sampling."""
        return 0.0

    @property
    def output_dtype(self) -> np.dtype:
        """float32, or float64 if the labels' offset would exhaust the precision of float32."""
        has_large_offset = abs(self.center) > _MAX_FLOAT32_OFFSET * self.scale
        return np.dtype(np.float64 if has_large_offset else np.float32)

    @property
    def inverse_link(self) -> InverseLink:
        """The function from logits to outputs."""
        return InverseLink("identity", self.scale, self.center)

    def link(self, logits: tf.Tensor) -> tf.Tensor:
        """Applies `inverse_link`, with at least the precision of `output_dtype`."""
        if self.output_dtype == np.float64:
            logits = tf.cast(logits, tf.float64)
        return self.inverse_link.apply_to_tensor(logits)

    def compute_outputs(self, logits: np.ndarray) -> np.ndarray:
        """As `link`, for arrays. In float32, the last digit would depend on a row's index."""
        return self.inverse_link.apply_to_array(logits).astype(self.output_dtype)

    def get_error_scale(self, outputs: np.ndarray) -> np.ndarray | float:
        """Returns the unit of a tolerance on `outputs`."""
        return self.scale

    def get_constant_logit(self, mean_label: float) -> float:
        """Returns the logit of the best constant model."""
        return (mean_label - self.center) / self.scale

    def get_search_defaults(self, family: FamilyEntry) -> SearchDefaults:
        """Returns the defaults of a family's tuned settings for this task."""
        return SearchDefaults(family.default_k, family.default_l2)

    def create_sampler(self, roles: FieldRoles, windows: Iterable[Rows]) -> NegativeSampler | None:
        """Returns what adds rows to each epoch, if anything, given the training rows."""
        return None

    def create_validator(
        self,
        roles: FieldRoles,
        scan_training: Callable[[], Iterable[Rows]],
        sample_validation: Callable[[int], Rows],
    ) -> CatalogValidator | None:
        """Returns what validates a model, unless that is the mean loss of the validation rows."""
        return None

    def check_split(self, split: Split, role: str, label: Label) -> None:  # noqa: B027
        """Raises if the labels of the `training` or `validation` rows cannot train a model."""

    def compute_binning_targets(self, labels: np.ndarray) -> np.ndarray:
        """Returns the labels mapped to [0, 1], for supervised binning."""
        return (labels > np.median(labels)).astype(float) if len(labels) else labels

    def compute_metrics(
        self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> Metrics:
        """Returns the statistics of scored rows."""
        losses = self.compute_losses(logits, labels)
        return MeanLoss(len(losses), float(losses @ weights), float(weights.sum()))

    def merge(self, parts: Iterable[Any]) -> Metrics:
        """Returns the statistics of the rows of all the `parts`."""
        return MeanLoss.merge(parts)

    def compute_log_likelihood_ratio(self, loss: float, reference_loss: float) -> float:
        """Returns the log-likelihood ratio of a reference model to another, in nats a row.

        The default treats both mean losses as variances of Gaussian errors.
        """
        return math.log(max(loss, 1e-300) / max(reference_loss, 1e-300)) / 2


def create_task(schema: Schema, label_scale: Sequence[float] | None = None) -> Task:
    """Returns the schema's task, with the `label_scale` of a trained model if there is one."""
    task_class: type[Task] = pkgutil.resolve_name(TASKS[schema.task].path)
    return task_class.from_schema(schema, label_scale or ())
