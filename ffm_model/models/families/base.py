"""The interface that training and export use for every model family."""

import abc
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ffm_model.config.registry import FAMILIES
from ffm_model.config.rows import Rows
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.models.field_major import FieldMajorBatch
from ffm_model.models.pairs import PairLayout
from ffm_model.models.score import RowMajorBatch
from ffm_model.models.weights import Parameter, Weights

Pairs = Sequence[tuple[int, int]]
# Builds a function from encoded rows to logits, given a family and its stored arrays.
ScorerFactory = Callable[["Family", Weights], Callable[[Rows], np.ndarray]]


class Family(abc.ABC):
    """Defines a model's parameters, its score and its exported form.

    A subclass must implement `parameters` and `score`. The other methods have generic
    implementations, which it may override with faster or more informative ones. An argument named
    `stored` holds the arrays that `store` returned.

    Attributes:
        pairs: The field pairs that have a separate term in explanations.
        has_side_vectors: Whether `compute_side_vectors` is implemented.
        base: For a model with trees, the family whose logit they take and add to.
    """

    has_side_vectors = False
    base: "Family | None" = None

    def __init__(
        self, schema: Schema, field_sizes: Sequence[int], settings: Settings, pairs: Pairs | None
    ) -> None:
        self.field_sizes = list(field_sizes)
        self.settings = settings
        self.num_fields = len(field_sizes)
        self.num_features = int(sum(field_sizes))
        self.pairs: Pairs = list(self.list_all_pairs(schema) if pairs is None else pairs)

    @property
    @abc.abstractmethod
    def parameters(self) -> Mapping[str, Parameter]:
        """Every parameter, by name. They must include a scalar `bias` that adds to the logit."""

    @abc.abstractmethod
    def score(self, gathered: Weights, batch: RowMajorBatch) -> tf.Tensor:
        """Returns float32 [batch] logits. Per-feature weights are `gathered` to [entries, ...]."""

    def score_for_training(
        self, gathered: Weights, batch: RowMajorBatch, seed: tf.Tensor
    ) -> tf.Tensor:
        """As `score`, with training-time noise such as dropout. `seed` is int32 [2]."""
        return self.score(gathered, batch)

    @property
    def kernel_layout(self) -> PairLayout | None:
        """The layout of the exported vectors if the CPU kernel implements this family."""
        return None

    def get_factorization_weights(self, weights: Weights) -> Weights | None:
        """Returns the weights whose effects the report analyzes, if the family has any."""
        return None

    def list_all_pairs(self, schema: Schema) -> Pairs:
        """Returns the field pairs of a model that has not been pruned."""
        return []

    def gather(self, weights: Weights, ids: tf.Tensor) -> Weights:
        """Returns the weights as `score` takes them, for the features `ids` [entries]."""
        return {
            name: tf.gather(weights[name], ids)
            if parameter.per_feature
            else tf.identity(weights[name])
            for name, parameter in self.parameters.items()
        }

    def count_floats(self) -> int:
        """Returns the number of floats in the weights during training."""
        parameters = self.parameters.values()
        return sum(
            math.prod(parameter.get_full_shape(self.num_features)) for parameter in parameters
        )

    def count_stored_bytes(self) -> int:
        """Returns the size of the exported weights, excluding any trees."""
        return 4 * self.count_floats()

    def summarize_weights(self, weights: Weights) -> dict[str, Any]:
        """Returns the exported `bytes` of a trained model, and any other figures to report."""
        return {"bytes": self.count_stored_bytes()}

    def count_floats_per_row(self) -> int:
        """Returns an estimate of the temporary floats that scoring one row takes."""
        shapes = (
            parameter.shape for parameter in self.parameters.values() if parameter.per_feature
        )
        return self.num_fields * max(1, sum(map(math.prod, shapes)))

    def store(self, weights: Weights) -> Weights:
        """Returns the arrays to export."""
        return weights

    def restore(self, stored: Weights) -> Weights:
        """Inverts `store`, given NumPy arrays."""
        return stored

    def compose_scorer(
        self, stored: Weights, factory: ScorerFactory
    ) -> Callable[[Rows], np.ndarray]:
        """Returns the scorer that `factory` builds. An ensemble combines those of its parts."""
        return factory(self, stored)

    def serve(self, stored: Weights, batch: FieldMajorBatch) -> tf.Tensor:
        """Returns [batch] logits, as the exported graph computes them."""
        row_major = batch.to_row_major(self.num_fields)
        return self.score(self.gather(stored, row_major.ids), row_major)

    def rank(self, stored: Weights, batch: FieldMajorBatch, is_candidate: np.ndarray) -> tf.Tensor:
        """As `serve`, for rows that differ only in the fields where `is_candidate` is true."""
        return self.serve(stored, batch)

    def compute_side_vectors(
        self, stored: Weights, batch: FieldMajorBatch, is_candidate: np.ndarray, is_item: bool
    ) -> tf.Tensor:
        """Returns item or context embeddings [batch, size], whose dot product is the logit."""
        raise NotImplementedError(f"A {self.settings.model} model's logit is not a dot product.")

    def explain(
        self, stored: Weights, batch: FieldMajorBatch, feature_names: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns terms that sum to `logit - bias`, and their names, both [terms, batch].

        `feature_names` is [num_fields, batch].
        """
        terms = (self.serve(stored, batch) - stored["bias"])[None]
        return terms, tf.fill(tf.shape(terms), self.settings.model)


def create_family(
    schema: Schema, field_sizes: Sequence[int], settings: Settings, pairs: Pairs | None = None
) -> Family:
    """Returns the family that `settings.model` names. `pairs` defaults to all field pairs."""
    family_class = pkgutil.resolve_name(FAMILIES[settings.model].path)
    return family_class(schema, field_sizes, settings, pairs)
