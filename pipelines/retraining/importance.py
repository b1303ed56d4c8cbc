"""Tests whether a field still predicts the label as the champion expects.

If a field's ids are permuted among themselves, its distribution can stay the same, and the other
fields can keep the AUC high. Only the field's own permutation importance shows the fault.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from ffm_model.config.fields import Cross
from ffm_model.config.schema import Schema
from ffm_model.decoding.block import Block
from ffm_model.inference.predictor import Predictor
from pipelines.retraining.scores import ScoredSample, encode_logged_values, score_rows

# Each field costs one scoring pass, so only the most important are tested, on a bounded sample.
_MAX_FIELDS = 20
_MAX_FIELD_PAIRS_PER_PASS = 30_000_000
_MIN_ROWS, _MAX_ROWS = 1_000, 50_000
_MIN_EXPECTED_IMPORTANCE = 0.002


class PermutationImportance(NamedTuple):
    """The increase in loss when a field's values are shuffled between rows.

    Attributes:
        expected: The relative increase, if the labels followed the model's predictions.
        ratio: The increase under the observed labels, over the expected one. It is 1 for a
            calibrated model, and 0 if the field's values are unrelated to the labels.
        standard_error: The standard error of `ratio`.
    """

    expected: float
    ratio: float
    standard_error: float


def measure_importances(
    predictor: Predictor, block: Block, scored: ScoredSample
) -> dict[str, PermutationImportance]:
    """Returns the importance of each field that matters to the model that `scored` the block."""
    schema = predictor.schema
    max_rows = np.clip(_MAX_FIELD_PAIRS_PER_PASS // len(schema.fields) ** 2, _MIN_ROWS, _MAX_ROWS)
    indices = np.linspace(0, len(block) - 1, min(len(block), int(max_rows))).astype(int)
    block = block.take(indices)
    scored = scored.take(indices)
    if not scored.sample.weights.any():
        return {}
    permutation = np.random.default_rng(0).permutation(len(block))

    importances = {}
    for name in _list_important_fields(predictor):
        shuffled_block = _shuffle_field(block, schema, name, permutation)
        rows = encode_logged_values(predictor, shuffled_block)
        if importance := compute_importance(scored, score_rows(predictor, rows, scored.sample)):
            importances[name] = importance
    return importances


def compute_importance(
    scored: ScoredSample, shuffled: ScoredSample
) -> PermutationImportance | None:
    """Compares scores before and after a shuffle. Returns None if the field has little effect."""
    sample = scored.sample
    expected_losses = scored.task.compute_losses(scored.logits, scored.predictions)
    expected_shuffled_losses = scored.task.compute_losses(shuffled.logits, scored.predictions)
    expected_increase = sample.compute_mean(expected_shuffled_losses - expected_losses)
    if not expected_increase > _MIN_EXPECTED_IMPORTANCE * scored.loss > 0:
        return None
    increases = shuffled.losses - scored.losses
    return PermutationImportance(
        expected=expected_increase / scored.loss,
        ratio=sample.compute_mean(increases) / expected_increase,
        standard_error=sample.compute_standard_error(increases) / expected_increase,
    )


def _list_important_fields(predictor: Predictor) -> list[str]:
    """A cross is tested through its parts, since it changes when they are shuffled."""
    field_metrics = predictor.model.info.metrics["fields"]
    # Older models do not record it.
    importances = {name: metrics.get("importance", 0) for name, metrics in field_metrics.items()}
    names: list[str] = []
    for name in sorted(importances, key=importances.__getitem__, reverse=True):
        field = predictor.schema.fields[name]
        names += field.cross if isinstance(field, Cross) else [name]
    return list(dict.fromkeys(names))[:_MAX_FIELDS]


def _shuffle_field(block: Block, schema: Schema, name: str, permutation: np.ndarray) -> Block:
    columns = schema.get_graph_inputs(name)
    codes = block.codes.copy()
    numbers = block.numbers.copy()
    for values, names in ((codes, schema.text_columns), (numbers, schema.numeric_columns)):
        for index, column in enumerate(names):
            if column in columns:
                values[index] = values[index, permutation]
    return dataclasses.replace(block, codes=codes, numbers=numbers)
