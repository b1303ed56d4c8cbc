import numpy as np
import pytest
import scipy.sparse
from sklearn.metrics import ndcg_score, roc_auc_score

from ffm_model.models.catalog.ranks import Queries, RankMetrics


@pytest.mark.parametrize("item_count", [1, 8, 13])
def test_ranks_count_the_remaining_items_above_and_half_of_the_ties(item_count, monkeypatch):
    monkeypatch.setattr("ffm_model.models.catalog.ranks._CHUNK_SCORES", 30)
    rng = np.random.default_rng(0)
    contexts = rng.integers(3, size=(7, 2)).astype(np.float32)
    items = rng.integers(3, size=(item_count, 2)).astype(np.float32)
    is_excluded = rng.random((7, item_count)) < 0.3
    pairs = np.nonzero(~is_excluded)
    ranks = Queries(*pairs, scipy.sparse.csr_array(is_excluded)).compute_ranks(contexts, items)
    scores = contexts @ items.T
    for rank, context, item in zip(ranks, *pairs, strict=True):
        differences = scores[context, ~is_excluded[context]] - scores[context, item]
        assert rank == (differences > 0).sum() + ((differences == 0).sum() - 1) / 2


def test_metrics_equal_scikit_learns():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(20, 9))
    item_indices = rng.integers(9, size=20)
    weights = rng.random(20)
    ranks = Queries(np.arange(20), item_indices).compute_ranks(scores, np.eye(9))
    summary = RankMetrics(ranks, weights, 9).summary()
    labels = np.eye(9)[item_indices]
    assert summary["ndcg"] == pytest.approx(ndcg_score(labels, scores, sample_weight=weights))
    aucs = list(map(roc_auc_score, labels, scores))
    assert summary["auc"] == pytest.approx(np.average(aucs, weights=weights))
