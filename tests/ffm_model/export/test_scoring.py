import numpy as np

from ffm_model.export.scoring import make_scorer
from tests.helpers import compute_naive_logit, create_family_for, make_random_problem


def test_a_scorer_for_a_few_rows_of_a_large_table_agrees_with_the_formula():
    weights, row_lists, rows = make_random_problem(3, 4, 3, "multi", num_rows=2, size=50_000)
    family = create_family_for(
        weights, [50_000] * 3, [(f, g) for f in range(3) for g in range(f, 3)]
    )
    logits = make_scorer(family, family.store(weights), only_rows=rows)(rows)
    expected = [compute_naive_logit(weights, row, 3) for row in row_lists]
    np.testing.assert_allclose(logits, expected, atol=1e-5)
