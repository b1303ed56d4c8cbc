"""Tests the coverage of the paired confidence intervals by simulation."""

import numpy as np
import pytest

from ffm_model.evaluation.comparison import (
    JACKKNIFE_BUCKET_COUNT,
    assign_contiguous_buckets,
    compare_buckets,
    compare_losses,
)
from ffm_model.models.metrics import BinaryMetrics, compute_log_losses, sigmoid

ROW_COUNT = 2000


def contains_zero(difference):
    lower, upper = difference.compute_interval()
    return lower < 0 < upper


@pytest.mark.parametrize("group_size", [1, 25])
def test_intervals_cover_zero_for_two_equally_good_models(group_size):
    """A model's error is shared by the rows of a group, which an interval by rows would miss."""
    rng = np.random.default_rng(0)
    weights = np.ones(ROW_COUNT)
    bucket_ids = assign_contiguous_buckets(ROW_COUNT)
    masks = [bucket_ids == bucket for bucket in range(JACKKNIFE_BUCKET_COUNT)]
    coverage = []
    naive_coverage = []
    for _ in range(200):
        group_effects = rng.normal(0, 0.7, (4, ROW_COUNT // group_size))
        signal, unobserved, *model_errors = group_effects.repeat(group_size, axis=1)
        labels = (rng.random(ROW_COUNT) < sigmoid(signal + unobserved)).astype(float)
        model_logits = [(signal + error).round(1) for error in model_errors]
        buckets = [
            [
                BinaryMetrics.from_logits(logits[mask], labels[mask], weights[mask])
                for logits in model_logits
            ]
            for mask in masks
        ]
        differences = compare_buckets(buckets, BinaryMetrics.merge)
        coverage.append([contains_zero(differences[name]) for name in ("log_loss", "auc")])

        losses = [compute_log_losses(logits, labels) for logits in model_logits]
        assert compare_losses(*losses, weights, bucket_ids) == pytest.approx(
            differences["log_loss"]
        )
        naive_coverage.append(contains_zero(compare_losses(*losses, weights, np.arange(ROW_COUNT))))
    assert (np.abs(np.mean(coverage, axis=0) - 0.95) < 0.035).all()
    assert group_size == 1 or np.mean(naive_coverage) < 0.8
