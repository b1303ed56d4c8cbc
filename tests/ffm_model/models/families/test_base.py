"""Checks that every registered family passes, on random weights."""

import types

import numpy as np
import pytest
import tensorflow as tf

from ffm_model.config.registry import FAMILIES
from ffm_model.config.rows import make_rows
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.export.scoring import make_scorer
from ffm_model.models.families.base import create_family
from ffm_model.models.score import RowMajorBatch
from tests.ffm_model.models.helpers import make_random_weights, store_as_variables, to_field_major
from tests.helpers import make_random_problem

FIELD_SIZES = [5] * 4
IS_CANDIDATE = np.array([False, True, True, False])
MULTI_VALUED = {"type": "categorical", "separator": "|"}
SCHEMA = {
    "label": "y",
    "fields": {"a": MULTI_VALUED, "b": "numeric", "c": MULTI_VALUED, "d": "categorical"},
}
# Each is the settings, and the pairs that pruning kept.
VARIANTS = {name: ({"model": name}, None) for name in FAMILIES}
VARIANTS["pruned"] = ({"model": "ffm", "half": True}, [(0, 0), (0, 2), (1, 2), (1, 3)])


def make_ranking_rows(row_format):
    """Returns rows whose context fields all equal those of the first."""
    _, row_lists, _ = make_random_problem(4, 1, 1, row_format)
    context = [entry for entry in row_lists[0] if not IS_CANDIDATE[entry[0]]]
    row_lists = [
        sorted(context + [entry for entry in row if IS_CANDIDATE[entry[0]]]) for row in row_lists
    ]
    counts = [np.bincount([field for field, _, _ in row]) for row in row_lists]
    _, ids, values = np.concatenate(row_lists).T
    return make_rows(
        4,
        ids=ids,
        values=() if row_format == "plain" else values,
        counts=counts if row_format == "multi" else (),
        labels=np.zeros(len(row_lists)),
        weights=np.ones(len(row_lists)),
    )


@pytest.fixture(scope="module", params=["plain", "values", "multi"])
def rows(request):
    return make_ranking_rows(request.param)


@pytest.fixture(scope="module", params=VARIANTS)
def model(request, rows):
    """A family with random weights, and its logits by the definition that training uses."""
    settings, pairs = VARIANTS[request.param]
    family = create_family(Schema.load(SCHEMA), FIELD_SIZES, Settings(**settings), pairs)
    weights = make_random_weights(family, np.random.default_rng(0))
    if pairs:  # The round trip zeroes the pruned pairs and rounds to float16.
        stored = {name: np.asarray(array) for name, array in family.store(weights).items()}
        weights = family.restore(stored)
    batch = RowMajorBatch.from_rows(rows)
    logits = family.score(family.gather(weights, batch.ids), batch).numpy()
    assert logits.std() > 0.005
    return types.SimpleNamespace(
        family=family,
        weights=weights,
        stored=store_as_variables(family, weights),
        batch=to_field_major(rows, 4),
        logits=logits,
    )


def test_serve_and_rank_equal_the_training_score(model):
    served = model.family.serve(model.stored, model.batch)
    ranked = model.family.rank(model.stored, model.batch, IS_CANDIDATE)
    np.testing.assert_allclose(served, model.logits, atol=2e-6)
    np.testing.assert_allclose(ranked, model.logits, atol=2e-6)


def test_explained_terms_sum_to_the_logit(model):
    feature_names = tf.fill([4, len(model.logits)], "name")
    terms, names = model.family.explain(model.stored, model.batch, feature_names)
    assert terms.shape == names.shape
    logits = model.stored["bias"] + tf.reduce_sum(terms, axis=0)
    np.testing.assert_allclose(logits, model.logits, atol=2e-6)


def test_side_vectors_multiply_to_the_logit_or_are_declared_absent(model):
    def compute_vectors(is_item):
        return model.family.compute_side_vectors(model.stored, model.batch, IS_CANDIDATE, is_item)

    if model.family.has_side_vectors:
        logits = tf.reduce_sum(compute_vectors(True) * compute_vectors(False), axis=1)
        np.testing.assert_allclose(logits, model.logits, atol=2e-6)
    else:
        with pytest.raises(NotImplementedError, match="not a dot product"):
            compute_vectors(True)


def test_the_batch_scorer_equals_the_training_score(model, rows):
    score_rows = make_scorer(model.family, model.family.store(model.weights))
    np.testing.assert_allclose(score_rows(rows), model.logits, atol=2e-6)
