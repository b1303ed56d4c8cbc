"""Key statistics, against pandas."""

import types

import numpy as np
import pandas as pd
import pytest

from ffm_model.config.features import UNSEEN
from ffm_model.config.rows import make_rows
from ffm_model.export.tree_scoring import TreeInputs
from ffm_model.models.trees import ABSENT_STATISTICS
from ffm_model.training.boosting.key_tables import (
    FOLD_COUNT,
    FoldedRows,
    KeyTable,
    quantize_totals,
)

FIELD_SIZES = [6, 9, 4]
KEYS = [(1,), (0, 2), (0, 1, 2)]
DATA = types.SimpleNamespace(
    manifest=types.SimpleNamespace(field_sizes=FIELD_SIZES, impression_weight=1.0),
    train=types.SimpleNamespace(split=None),
)


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    columns = {field: rng.integers(size, size=300) for field, size in enumerate(FIELD_SIZES)}
    weights = rng.integers(1, 4, 300)
    labels = rng.integers(-3, 4, 300)
    totals = {"weight": weights, "label_sum": weights * labels}
    folds = rng.integers(FOLD_COUNT, size=300)
    return pd.DataFrame(columns | totals | {"label": labels, "fold": folds})


def to_rows(frame):
    ids = frame[[0, 1, 2]] + np.cumsum([0, *FIELD_SIZES[:-1]])
    return make_rows(3, ids=ids, labels=frame.label, weights=frame.weight)


def compute_expected_statistics(frame, counted_frame, key):
    sums = counted_frame.groupby(list(key))[["weight", "label_sum"]].sum().reset_index()
    totals = frame[list(key)].merge(sums, how="left")[["weight", "label_sum"]].fillna(0)
    statistics = quantize_totals(*totals.to_numpy(np.float32).T)
    statistics[(frame[list(key)] == UNSEEN).any(axis=1)] = ABSENT_STATISTICS
    return statistics


def look_up_statistics(table, frame):
    no_fields = {"tree_fields": np.zeros(0, int), "tree_input": np.zeros(sum(FIELD_SIZES), "u1")}
    encoder = TreeInputs(table.to_weights() | no_fields, FIELD_SIZES)
    inputs = encoder.compute(to_rows(frame), np.zeros(len(frame)))
    return inputs[1:].reshape(2, len(table.key_fields), -1).transpose(1, 2, 0)


@pytest.mark.parametrize("key", KEYS)
def test_a_training_row_has_the_statistics_of_the_other_folds(frame, key):
    indices = frame[[0, 1, 2]].to_numpy().T
    totals = frame[["weight", "label_sum"]].to_numpy().T
    rows = FoldedRows(indices, indices != UNSEEN, totals, frame.fold.to_numpy())
    statistics = rows.compute_statistics(key)
    for fold, fold_frame in frame.groupby("fold"):
        expected = compute_expected_statistics(fold_frame, frame[frame.fold != fold], key)
        np.testing.assert_array_equal(statistics[fold_frame.index], expected)


def test_a_restored_table_adds_rows_to_its_totals(frame):
    table = KeyTable.create_empty(KEYS, np.array([0, 1])).add_rows(DATA, to_rows(frame[:100]))
    table = KeyTable.from_arrays(table.to_weights(), table.to_accumulators())
    table = table.add_rows(DATA, to_rows(frame[100:200]))
    for key, statistics in zip(KEYS, look_up_statistics(table, frame), strict=True):
        expected = compute_expected_statistics(frame, frame[:200], key)
        np.testing.assert_array_equal(statistics, expected)


def test_a_full_table_keeps_the_most_frequent_values(frame, monkeypatch):
    monkeypatch.setattr("ffm_model.training.boosting.key_tables._MAX_ENTRIES", 3)
    table = KeyTable.create_empty([(1,)], np.array([0, 1])).add_rows(DATA, to_rows(frame))
    [statistics] = look_up_statistics(table, frame)
    most_frequent = frame.groupby(1).weight.sum().drop(UNSEEN).nlargest(3).index
    assert set(frame[1][statistics[:, 0] > 0]) == set(most_frequent)
