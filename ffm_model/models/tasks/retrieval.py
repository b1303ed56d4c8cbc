"""Purchases and plays: every row is a positive, and the model learns to rank a catalog."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf

from ffm_model.config.registry import FamilyEntry
from ffm_model.config.rows import Rows
from ffm_model.config.sections import Label
from ffm_model.decoding.labels import Outcomes
from ffm_model.decoding.raw import RawBlock
from ffm_model.decoding.row_errors import RowErrors
from ffm_model.models.catalog.items import Catalog, FieldRoles
from ffm_model.models.catalog.negatives import NEGATIVE_WEIGHT, NegativeSampler
from ffm_model.models.catalog.validation import CatalogValidator
from ffm_model.models.kernel_loss import LOG_LOSS, KernelLoss
from ffm_model.models.tasks.base import SearchDefaults, Task


class Retrieval(Task):
    """Scores items for a context, by the log loss against sampled negatives.

    The score is the logit. Only its order within one context has a meaning.
    """

    output_name = "score"
    loss_name = "ndcg_loss"
    baseline_name = "the most popular items"
    baseline_action = "recommending the most popular items"
    # New negatives make every epoch useful, and NDCG is noisier than a loss.
    patience = 5
    learning_rate_factor = 2.0

    @property
    def kernel_loss(self) -> KernelLoss | None:
        # A subclass that overrides the loss is not what the kernel computes.
        return LOG_LOSS if type(self).loss is Retrieval.loss else None

    def read_labels(self, raw: RawBlock, label: Label, row_errors: RowErrors) -> Outcomes:
        return Outcomes(np.ones(len(raw.lines)), np.ones(len(raw.lines)))

    def loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return tf.math.softplus(logits) - targets * logits

    def get_constant_logit(self, mean_label: float) -> float:
        return -math.log(NEGATIVE_WEIGHT)

    def get_baseline_gradient(self, mean_label: float) -> float:
        return 2 * NEGATIVE_WEIGHT / (1 + NEGATIVE_WEIGHT) ** 2

    def get_search_defaults(self, family: FamilyEntry) -> SearchDefaults:
        return SearchDefaults(k=32, l2=0.03, large_k=64, l2_factor=1.5)

    def create_sampler(self, roles: FieldRoles, windows: Iterable[Rows]) -> NegativeSampler:
        return NegativeSampler(Catalog.from_windows(windows, roles), roles)

    def create_validator(
        self,
        roles: FieldRoles,
        scan_training: Callable[[], Iterable[Rows]],
        sample_validation: Callable[[int], Rows],
    ) -> CatalogValidator:
        return CatalogValidator(roles, scan_training, sample_validation)

    def compute_log_likelihood_ratio(self, loss: float, reference_loss: float) -> float:
        """Returns 0, since NDCG is no likelihood. A model below the baseline gets a warning."""
        return 0.0
