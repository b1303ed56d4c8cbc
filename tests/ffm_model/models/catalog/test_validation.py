import numpy as np

from ffm_model.config.features import UNSEEN
from ffm_model.models.catalog.validation import CatalogValidator
from tests.ffm_model.models.catalog.helpers import ROLES, make_positives

# Items 2, 3 and 4 have three rows, two and one.
TRAINING = make_positives([5, 6, 7, 5, 6, 6], [2, 2, 2, 3, 3, 4])


def compute_baseline_ranks(validation, training=TRAINING):
    validator = CatalogValidator(ROLES, lambda: [training], lambda row_count: validation)
    return validator.measure_baseline().ranks.tolist()


def test_training_items_are_excluded_if_users_do_not_return_to_them():
    assert compute_baseline_ranks(make_positives([5, 7, 8], [4, 4, 4])) == [0, 1, 2]


def test_nothing_is_excluded_if_users_return_to_items():
    assert compute_baseline_ranks(make_positives([5, 5, 7], [2, 4, 4])) == [0, 2, 2]


def test_unseen_ids_are_separate_items_and_separate_users():
    training = make_positives([UNSEEN, UNSEEN, 5, 6, 7], [2, 2, UNSEEN, UNSEEN, UNSEEN])
    assert compute_baseline_ranks(make_positives([UNSEEN, 5], [2, UNSEEN]), training) == [0, 4]


def test_large_catalogs_and_many_contexts_are_sampled(monkeypatch):
    monkeypatch.setattr("ffm_model.models.catalog.validation._MAX_TRAINING_ITEMS", 10)
    monkeypatch.setattr("ffm_model.models.catalog.validation._MAX_SCORES", 60)
    training = make_positives(2, np.arange(2, 90))
    validation = make_positives(np.arange(3, 50), 95)
    metrics = CatalogValidator(ROLES, lambda: [training], lambda _: validation).measure_baseline()
    assert metrics.item_count in (10, 11)
    assert metrics.ranks.tolist() == [metrics.item_count - 1] * (60 // metrics.item_count)
