import numpy as np
import pytest

from ffm_model.config.features import UNSEEN
from ffm_model.config.rows import make_rows
from ffm_model.config.schema import Schema
from ffm_model.models.catalog.items import Catalog, FieldRoles
from ffm_model.models.catalog.negatives import NEGATIVE_WEIGHT, NegativeSampler
from tests.ffm_model.models.catalog.helpers import FIELD_SIZE, ROLES, make_positives


@pytest.fixture(autouse=True)
def disable_id_dropout(monkeypatch):
    monkeypatch.setattr("ffm_model.models.catalog.negatives._ID_DROPOUT", 0)


def sample_negatives(positives, roles=ROLES, repeat_count=1, seed=0):
    windows = positives.split([0, 1, 2, positives.num_rows])
    sampler = NegativeSampler(Catalog.from_windows(windows, roles), roles)
    repeated = positives.take(np.arange(positives.num_rows).repeat(repeat_count))
    return sampler, sampler.add_negatives(repeated, np.random.default_rng(seed))


def test_every_item_has_the_same_negative_weight_whatever_its_rows():
    # Item 2 is popular and has two prices. Each of the three unseen rows is a separate item.
    items = [2] * 40 + [3] * 2 + [UNSEEN] * 3
    positives = make_positives(5, items, [2] * 30 + [3] * 10 + [4] * 5)
    sampler, rows = sample_negatives(positives, repeat_count=500)
    weights = np.bincount(rows.ids, (rows.weights * (1 - rows.labels)).repeat(3), 3 * FIELD_SIZE)
    fractions = weights / (NEGATIVE_WEIGHT * 45 * 500)
    np.testing.assert_allclose(fractions[100:104], [0, 0.6, 0.2, 0.2], atol=0.01)
    np.testing.assert_allclose(fractions[202:205], [0.15, 0.05, 0.8], atol=0.01)

    counts = np.bincount(positives.ids, minlength=3 * FIELD_SIZE)
    expected_counts = counts + weights / 500
    np.testing.assert_allclose(sampler.add_negative_counts(counts, 45), expected_counts, rtol=0.03)


def test_negatives_keep_the_context_and_scale_with_the_positives_weight():
    positives = make_positives([5, 6, 7], [2, 3, 4], [12, 13, 14], weights=[1, 0, 3])
    sampler, rows = sample_negatives(positives)
    ids = rows.ids.reshape(3, sampler.rows_per_positive, 3)
    assert ids[:, 0].ravel().tolist() == positives.ids.tolist()
    assert (ids[:, :, 0].T == [5, 6, 7]).all()
    assert (ids[:, :, 2] - ids[:, :, 1] == FIELD_SIZE + 10).all()
    assert rows.labels.reshape(3, -1).sum(axis=0).tolist() == [3, 0, 0, 0, 0]
    np.testing.assert_allclose(rows.weights.reshape(3, -1).sum(axis=1), [9, 0, 27])
    assert sample_negatives(positives, seed=1)[1].ids.tolist() != rows.ids.tolist()


def test_id_dropout_hides_the_ids_of_a_positive_and_of_its_negatives(monkeypatch):
    monkeypatch.setattr("ffm_model.models.catalog.negatives._ID_DROPOUT", 0.25)
    sampler, rows = sample_negatives(make_positives(5, [2, 3, 4]), repeat_count=500)
    is_hidden = rows.ids.reshape(-1, sampler.rows_per_positive, 3) % FIELD_SIZE == UNSEEN
    np.testing.assert_allclose(is_hidden.mean(axis=(0, 1)), [0, 0.25, 0], atol=0.03)
    assert (is_hidden == is_hidden[:, :1]).all()


def test_multi_valued_fields_keep_all_their_entries():
    tokens = {"type": "categorical", "separator": "|"}
    fields = {"tags": tokens | {"candidate": True}, "history": tokens}
    roles = FieldRoles(Schema.load({"task": "retrieval", "fields": fields}), [10, 10])
    items = [[2], [3, 4], [5, 6, 7]]
    contexts = [[12, 13], [14], [15, 16]]
    ids = np.concatenate([item + context for item, context in zip(items, contexts, strict=True)])
    counts = [[1, 2], [2, 1], [3, 2]]
    positives = make_rows(
        2, ids=ids, values=ids / 2, counts=counts, labels=[1] * 3, weights=[1] * 3
    )
    sampler, rows = sample_negatives(positives, roles)
    np.testing.assert_array_equal(rows.values, rows.ids / 2)
    segments = [part.tolist() for part in np.split(rows.ids, rows.counts.cumsum()[:-1].astype(int))]
    assert segments[1::2] == [part for part in contexts for _ in range(sampler.rows_per_positive)]
    assert segments[:: 2 * sampler.rows_per_positive] == items
    assert all(item in items for item in segments[::2])
