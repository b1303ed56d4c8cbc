"""An ensemble of an FFM, with or without trees, and a separately trained DeepFM.

logit = bias + mix[0] * ffm_logit + mix[1] * deep_logit
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from ffm_model.config.rows import Rows
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.models.families.base import Family, Pairs, ScorerFactory, create_family
from ffm_model.models.field_major import FieldMajorBatch
from ffm_model.models.score import RowMajorBatch
from ffm_model.models.weights import Parameter, Weights

PART_NAMES = ("ffm", "deep")


class Blend(Family):
    """Has a `bias`, the `mix`, and each part's parameters with a prefix, such as `ffm_linear`."""

    def __init__(
        self, schema: Schema, field_sizes: list[int], settings: Settings, pairs: Pairs | None
    ) -> None:
        self.parts = {
            name: create_family(schema, field_sizes, part_settings, pairs)
            for name, part_settings in settings.get_component_settings().items()
        }
        super().__init__(schema, field_sizes, settings, self.parts["ffm"].pairs)

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        prefixed = join_part_weights(
            {name: dict(part.parameters) for name, part in self.parts.items()}
        )
        return {"bias": Parameter(), "mix": Parameter((len(self.parts),)), **prefixed}

    def score(self, gathered: Weights, batch: RowMajorBatch) -> tf.Tensor:
        return self._mix_logits(gathered, lambda part, weights: part.score(weights, batch))

    def get_factorization_weights(self, weights: Weights) -> Weights | None:
        return self.parts["ffm"].get_factorization_weights(get_part_weights("ffm", weights))

    def count_stored_bytes(self) -> int:
        return sum(part.count_stored_bytes() for part in self.parts.values())

    def summarize_weights(self, weights: Weights) -> dict[str, Any]:
        summary = self.parts["ffm"].summarize_weights(get_part_weights("ffm", weights))
        return summary | {"bytes": summary["bytes"] + self.parts["deep"].count_stored_bytes()}

    def count_floats_per_row(self) -> int:
        return sum(part.count_floats_per_row() for part in self.parts.values())

    def store(self, weights: Weights) -> Weights:
        """Folds the parts' biases into the blend's, so that explanations show one bias."""
        biases = np.array([weights[f"{name}_bias"] for name in self.parts])
        stored = {
            name: part.store(get_part_weights(name, weights) | {"bias": np.float32(0)})
            for name, part in self.parts.items()
        }
        bias = np.float32(weights["bias"] + biases @ weights["mix"])
        return {"bias": bias, "mix": weights["mix"], **join_part_weights(stored)}

    def restore(self, stored: Weights) -> Weights:
        parts = {
            name: part.restore(get_part_weights(name, stored)) for name, part in self.parts.items()
        }
        return stored | join_part_weights(parts)

    def compose_scorer(
        self, stored: Weights, factory: ScorerFactory
    ) -> Callable[[Rows], np.ndarray]:
        scorers = [
            factory(part, get_part_weights(name, stored)) for name, part in self.parts.items()
        ]
        bias = stored["bias"]
        mix = stored["mix"]
        return lambda rows: bias + mix @ np.stack([scorer(rows) for scorer in scorers])

    def serve(self, stored: Weights, batch: FieldMajorBatch) -> tf.Tensor:
        return self._mix_logits(stored, lambda part, weights: part.serve(weights, batch))

    def rank(self, stored: Weights, batch: FieldMajorBatch, is_candidate: np.ndarray) -> tf.Tensor:
        return self._mix_logits(
            stored, lambda part, weights: part.rank(weights, batch, is_candidate)
        )

    def explain(
        self, stored: Weights, batch: FieldMajorBatch, feature_names: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The parts share the terms of the fields and their pairs. Any other terms follow."""
        shared_count = self.num_fields + len(self.pairs)
        shared_terms = 0
        other_terms = []
        other_names = []
        for index, (name, part) in enumerate(self.parts.items()):
            terms, names = part.explain(get_part_weights(name, stored), batch, feature_names)
            terms *= stored["mix"][index]
            shared_terms += terms[:shared_count]
            other_terms.append(terms[shared_count:])
            other_names.append(names[shared_count:])
        all_names = tf.concat([names[:shared_count], *other_names], axis=0)
        return tf.concat([shared_terms, *other_terms], axis=0), all_names

    def _mix_logits(
        self, weights: Weights, score_part: Callable[[Family, Weights], tf.Tensor]
    ) -> tf.Tensor:
        return weights["bias"] + sum(
            weights["mix"][index] * score_part(part, get_part_weights(name, weights))
            for index, (name, part) in enumerate(self.parts.items())
        )


def get_part_weights(part_name: str, weights: Weights) -> Weights:
    """Returns one part's weights, without the prefix."""
    prefix = f"{part_name}_"
    return {
        name.removeprefix(prefix): array
        for name, array in weights.items()
        if name.startswith(prefix)
    }


def join_part_weights(weights_by_part: Mapping[str, Weights]) -> Weights:
    """Returns the weights of all the parts, each with its prefix."""
    return {
        f"{part_name}_{name}": array
        for part_name, weights in weights_by_part.items()
        for name, array in weights.items()
    }
