"""Tests the three forms of the score (definition, kernel and export) against a loop over pairs."""

import numpy as np
import pytest

from ffm_model.config.rows import make_rows
from ffm_model.kernel.scorer import KernelScorer
from ffm_model.models.score import RowMajorBatch, compute_logits
from ffm_model.models.weights import count_slots, make_factorization_weights
from tests.ffm_model.models.helpers import store_as_variables, to_field_major
from tests.helpers import compute_naive_logit, create_family_for, make_random_problem


def score_by_definition(weights, rows, field_sizes):
    return compute_logits(weights, RowMajorBatch.from_rows(rows)).numpy()


def score_with_kernel(weights, rows, field_sizes):
    return KernelScorer.from_weights(field_sizes, *weights["latent"].shape[1:], weights).score(rows)


def score_as_exported(weights, rows, field_sizes):
    fields = range(len(field_sizes) if weights["latent"].size else 0)
    family = create_family_for(weights, field_sizes, [(f, g) for f in fields for g in fields[f:]])
    return family.serve(store_as_variables(family, weights), to_field_major(rows, len(field_sizes)))


@pytest.fixture(params=[score_by_definition, score_with_kernel, score_as_exported])
def score_rows(request):
    return request.param


def test_five_feature_row_has_ten_pairs_that_use_the_other_fields_vector(score_rows):
    # User=YuChin, Movie=3Idiots, Genre=Comedy, Genre=Drama, Price=9.99
    row = [(0, 0, 1), (1, 1, 1), (2, 2, 1), (2, 3, 1), (3, 4, 9.99)]
    v = np.random.default_rng(0).normal(size=(5, 4, 3)).astype(np.float32)
    weights = make_factorization_weights(np.float32(0.5), np.arange(5, dtype=np.float32) / 10, v)
    pair_sum = (
        v[0, 1] @ v[1, 0] + v[0, 2] @ v[2, 0] + v[0, 2] @ v[3, 0] + v[0, 3] @ v[4, 0] * 9.99
        + v[1, 2] @ v[2, 1] + v[1, 2] @ v[3, 1] + v[1, 3] @ v[4, 1] * 9.99
        + v[2, 2] @ v[3, 2] + v[2, 3] @ v[4, 2] * 9.99
        + v[3, 3] @ v[4, 2] * 9.99
    )  # fmt: skip
    expected = 0.5 + 0.1 + 0.2 + 0.3 + 0.4 * 9.99 + pair_sum / 4
    rows = make_rows(
        4, ids=range(5), values=[1, 1, 1, 1, 9.99], counts=[1, 1, 2, 1], labels=[0], weights=[1]
    )
    np.testing.assert_allclose(score_rows(weights, rows, [1, 1, 2, 1]), [expected], rtol=1e-5)
    assert compute_naive_logit(weights, row, 4) == pytest.approx(expected, rel=1e-5)
    assert abs(compute_naive_logit(weights, row, 4, use_own_slot=True) - expected) > 0.1


@pytest.mark.parametrize("row_format", ["plain", "values", "multi"])
@pytest.mark.parametrize(
    ("model_type", "num_fields", "k"),
    [("ffm", 1, 4), ("ffm", 2, 1), ("ffm", 5, 3), ("ffm", 8, 8), ("ffm", 13, 18), ("ffm", 39, 4),
     ("fm", 6, 5), ("fm", 3, 20), ("linear", 4, 8)],
)  # fmt: skip
def test_score_equals_a_naive_loop_over_pairs(score_rows, row_format, model_type, num_fields, k):
    slot_count = count_slots(model_type, num_fields)
    weights, row_lists, rows = make_random_problem(num_fields, k, slot_count, row_format)
    expected = [compute_naive_logit(weights, row, num_fields) for row in row_lists]
    np.testing.assert_allclose(score_rows(weights, rows, [5] * num_fields), expected, atol=2e-5)
