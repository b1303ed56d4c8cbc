import numpy as np
import pytest

from ffm_model.config.schema import Schema
from ffm_model.decoding.block import IMPRESSIONS, TIMES, Block
from pipelines.preprocessing.holdout import _plan_holdout, _sample_part
from pipelines.preprocessing.parts import Part
from pipelines.runtime.scratch import save_block

CLICKS = {"column": "clicks", "impressions": "views"}


def plan_splits(directory, schema, labels, impressions=None):
    """Returns the [split, class, row] amounts of rows in time order, with validation first."""
    schema = Schema.load(schema | {"fields": {"x": "numeric"}})
    indices = np.arange(len(labels), dtype=float)
    block = Block.from_columns([], [indices], labels, np.ones(len(labels)))
    block.extras[TIMES] = indices
    if impressions:
        block.extras[IMPRESSIONS] = np.full(len(labels), impressions)
    part = Part((save_block(str(directory / "block"), block),), 1, len(labels), 0)
    holdout = _plan_holdout([_sample_part((part, 1.0), schema)], schema, {"valid": 0.1}, False)
    return np.array(list(holdout.split_rows(block, np.arange(len(labels)))))


@pytest.mark.parametrize("time", [None, "t"])
@pytest.mark.parametrize("rare_label", [0, 1])
@pytest.mark.parametrize("rare_count", [2, 3, 9, 40])
def test_both_splits_get_a_rare_class(tmp_path, time, rare_label, rare_count):
    for seed in range(5):
        rare_rows = np.random.default_rng(seed).choice(3000, rare_count, replace=False)
        labels = np.full(3000, 1.0 - rare_label)
        labels[rare_rows] = rare_label
        valid, train = plan_splits(tmp_path, {"label": "y", "time": time}, labels).sum(axis=1)
        assert valid[rare_rows].any()
        assert train[rare_rows].any()
        assert valid.sum() == pytest.approx(300, abs=3)


def test_the_holdout_gets_rare_clicks_of_aggregated_rows(tmp_path):
    labels = np.zeros(500)
    labels[[3, 250, 251]] = 0.01
    clicks_by_split = plan_splits(tmp_path, {"label": CLICKS}, labels, 100.0)[:, 0].sum(axis=1)
    assert clicks_by_split.min() >= 1


@pytest.mark.parametrize(("positive_stop", "is_newest"), [(3000, True), (2600, False)])
def test_the_holdout_is_the_newest_rows_if_they_have_positives(tmp_path, positive_stop, is_newest):
    labels = np.zeros(3000)
    labels[:positive_stop:4] = 1
    valid = plan_splits(tmp_path, {"label": "y", "time": "t"}, labels)[0]
    assert valid[:, -300:].sum(axis=0).all() == is_newest
    assert valid[0].sum() > 50
