import itertools

import numpy as np
import pytest
from sklearn.metrics import log_loss

from ffm_model.models import bins


@pytest.mark.parametrize("seed", range(5))
def test_label_edges_are_the_best_of_every_possible_set(seed):
    rng = np.random.default_rng(seed)
    numbers = rng.integers(0, 9, 900).astype(float)
    labels = (rng.random(900) < rng.uniform(0.1, 0.9, 9)[numbers.astype(int)]) * 1.0

    def compute_cost(edges):
        bin_indices = np.digitize(numbers, edges)
        rates = np.bincount(bin_indices, labels) / np.bincount(bin_indices)
        return log_loss(labels, rates[bin_indices], normalize=False) + 5 * len(edges)

    subsets = (edges for n in range(9) for edges in itertools.combinations(range(1, 9), n))
    expected = min(subsets, key=compute_cost)
    assert tuple(bins.compute_min_entropy_edges(numbers, labels, np.ones(900), 40)) == expected
    assert len(bins.compute_min_entropy_edges(numbers, labels, np.ones(900), 2)) <= 1


def test_label_bins_find_the_step_in_a_column_that_is_mostly_zero():
    numbers = np.concatenate([np.zeros(9800), np.arange(1, 201)])
    edges = bins.compute_supervised_edges(numbers, (numbers >= 150) * 1.0, np.ones(10_000), 40)
    assert edges.tolist() == [1, 150]


def test_a_column_with_no_marginal_effect_still_gets_bins():
    numbers = np.arange(8000.0)
    assert bins.compute_supervised_edges(numbers, numbers % 2, np.ones(8000), 40).tolist() == list(
        range(1000, 8000, 1000)
    )
