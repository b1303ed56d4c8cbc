import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import ndcg_score

from pipelines import FfmError, evaluate, predict
from pipelines.scoring.catalog_metrics import find_most_popular
from tests.pipelines.scoring.helpers import HOTELS

RNG = np.random.default_rng(0)
USERS = pd.DataFrame({"user": [f"u{index}" for index in range(12)], "device": "phone"})
PAIRS = USERS.merge(HOTELS, how="cross")
IS_POSITIVE = RNG.random(len(PAIRS)) < 0.3
IS_SEEN = ~IS_POSITIVE & (RNG.random(len(PAIRS)) < np.tile(np.linspace(0.7, 0.1, 8), 12))


def compute_expected_metrics(scores, is_seen, k):
    """Takes the score of each of PAIRS."""
    labels = IS_POSITIVE.reshape(12, 8)
    scores = np.where(is_seen, -1e9, scores).reshape(12, 8)[labels.any(axis=1)]
    labels = labels[labels.any(axis=1)]
    top = np.argsort(-scores, axis=1)[:, :k]
    return {
        "ndcg": ndcg_score(labels, scores, k=k),
        "recall": np.mean(np.take_along_axis(labels, top, 1).sum(axis=1) / labels.sum(axis=1)),
        "coverage": len(np.unique(top[np.take_along_axis(scores, top, 1) > -1e9])) / 8,
    }


def test_metrics_equal_those_of_scoring_every_pair(hotel_run, monkeypatch):
    monkeypatch.setattr("pipelines.scoring.catalog_evaluation._PARTITION_ROWS", 20)
    monkeypatch.setattr("pipelines.scoring.catalog_evaluation._MAX_BATCH_GROUPS", 2)
    positives = pd.concat([PAIRS[IS_POSITIVE]] * 2)[["user", "device", "hotel"]]
    seen = PAIRS[IS_SEEN]
    result = evaluate(hotel_run, positives, group="user", k=3, catalog=HOTELS, exclude=seen)
    expected = compute_expected_metrics(predict(hotel_run, PAIRS).probability, IS_SEEN, 3)
    assert {name: result[name] for name in expected} == pytest.approx(expected)
    popularity = PAIRS.hotel.map(seen.hotel.value_counts()).fillna(0) - PAIRS.price / 1000
    assert result["baseline"] == pytest.approx(compute_expected_metrics(popularity, IS_SEEN, 3))
    assert (result["rows"], result["items"], result["unreachable"]) == (len(positives), 8, 0)


def test_labels_select_the_positives_and_an_unlisted_item_is_a_miss(hotel_run):
    rows = PAIRS[:8].assign(click=[0, 1, 0, 0, 0, 0, 0, 1])
    result = evaluate(hotel_run, rows, group="user", catalog=HOTELS[2:])
    assert (result["rows"], result["unreachable"], result["recall"]) == (2, 1, 0.5)
    assert result["baseline"]["recall"] == 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"exclude": PAIRS}, "need --catalog"),
        ({"catalog": HOTELS}, "needs --group"),
        ({"catalog": HOTELS, "group": "user", "by": "city"}, "--by cannot go with"),
        ({"catalog": HOTELS, "group": "user", "k": 0}, "--k is 0"),
        ({"catalog": HOTELS, "group": "hotel"}, "describes the item"),
        ({"catalog": HOTELS.assign(hotel=range(8)), "group": "user"}, "is in the catalog"),
        ({"catalog": HOTELS, "group": "user", "exclude": PAIRS.assign(user="x")}, "match no pair"),
    ],
)
def test_unusable_arguments_are_rejected(hotel_run, arguments, message):
    with pytest.raises(FfmError, match=message):
        evaluate(hotel_run, PAIRS, **arguments)


def test_the_most_popular_items_skip_each_groups_exclusions():
    is_excluded = np.random.default_rng(0).random((30, 6)) < np.linspace(0, 1, 30)[:, None]
    top = find_most_popular(np.arange(10, 16), 30, np.nonzero(is_excluded), k=4)
    expected = [
        (group, 10 + item, rank)
        for group in range(30)
        for rank, item in enumerate(np.flatnonzero(~is_excluded[group])[:4])
    ]
    assert list(zip(*top, strict=True)) == expected
