"""Builds scored samples from arrays, for the tests that need no pipeline."""

import numpy as np

from ffm_model.evaluation.comparison import assign_contiguous_buckets
from ffm_model.models.metrics import sigmoid
from ffm_model.models.tasks.binary import Binary
from pipelines.retraining.scores import Sample, ScoredSample


def make_sample(labels):
    ones = np.ones(len(labels))
    return Sample(np.asarray(labels, float), ones, ones, assign_contiguous_buckets(len(labels), 12))


def draw_labels(logits, rng):
    return (rng.random(len(logits)) < sigmoid(logits)).astype(float)


def score_binary(logits, labels):
    return ScoredSample(Binary(), make_sample(labels), logits)
