import numpy as np
import pytest
from sklearn import metrics

from ffm_model.evaluation.ranking import GroupedLabels, RankingMetrics


def test_group_metrics_match_scikit_learn_with_ties_and_weights():
    rng = np.random.default_rng(0)
    groups = rng.integers(60, size=900) * 7919
    scores = rng.integers(6, size=900) / 2
    labels = (rng.random(900) < scores / 8).astype(float)
    weights = rng.uniform(0.5, 2, 900)
    rows = GroupedLabels(groups, labels, weights, np.ones(900))
    masks = [groups == group for group in np.unique(groups) if labels[groups == group].any()]

    actual = RankingMetrics.from_scores(scores, rows, 3).summary()
    aucs = [
        metrics.roc_auc_score(labels[mask], scores[mask], sample_weight=weights[mask])
        for mask in masks
    ]
    assert actual["gauc"] == pytest.approx(np.average(aucs, weights=np.sum(masks, axis=1)))
    ndcgs = [metrics.ndcg_score([labels[mask]], [scores[mask]], k=3) for mask in masks]
    assert actual["ndcg"] == pytest.approx(np.mean(ndcgs))
    assert actual["groups"] == 60 > len(masks)

    scores += rng.random(900) / 10  # scikit-learn's recall has no rule for ties.
    actual = RankingMetrics.from_scores(scores, rows, 3).summary()
    recalls = [
        metrics.recall_score(labels[mask], scores[mask] >= np.sort(scores[mask])[-3])
        for mask in masks
    ]
    assert actual["recall"] == pytest.approx(np.mean(recalls))
