"""Forward selection of keys."""

import numpy as np

from ffm_model.training.boosting.key_selection import select_keys
from ffm_model.training.boosting.key_tables import FOLD_COUNT, FoldedRows
from ffm_model.training.deadline import Deadline


def test_a_chosen_pair_is_extended_to_a_planted_triple():
    rng = np.random.default_rng(0)
    indices = rng.integers(2, 10, (5, 8000))
    a, _, b, _, c = indices
    labels = rng.normal(size=(10, 10))[a, b] + rng.normal(size=(10, 10, 10))[a, b, c]
    labels += rng.normal(size=8000)
    ones = np.ones(8000)
    rows = FoldedRows(indices, indices > 0, np.stack([ones, labels]), np.arange(8000) % FOLD_COUNT)

    keys = select_keys(rows, range(5), np.stack([-labels, ones]), Deadline())

    assert keys[:2] == [(0, 2), (0, 2, 4)]
