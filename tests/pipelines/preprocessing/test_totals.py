import json

import numpy as np
import pandas as pd
import pytest

from ffm_model.config.schema import Schema
from ffm_model.decoding.block import Block
from pipelines import preprocess
from pipelines.preprocessing.totals import (
    find_subtotals,
    find_total_block,
    get_summed_columns,
    summarize_column,
)

RNG = np.random.default_rng(0)
REVENUES = RNG.lognormal(3, 1, 400)


def find_total(values, block_count=1, rejected_count=0):
    blocks = np.array_split(np.asarray(values, float), block_count)
    summaries = list(map(summarize_column, blocks))
    return find_total_block(summaries, len(blocks[-1]) - 1, rejected_count)


@pytest.mark.parametrize(("index", "expected_block"), [(0, 0), (200, 1), (400, 2)])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_total_of_unrounded_values_is_found_anywhere_in_a_file(index, expected_block, sign):
    values = sign * np.insert(REVENUES, index, REVENUES.sum()).round()
    assert find_total(values, 3) == expected_block


def test_a_total_includes_rejected_rows():
    values = [*REVENUES[12:], REVENUES.sum()]
    assert find_total(values) is None
    assert find_total(values, rejected_count=12) == 0


@pytest.mark.parametrize(
    "values",
    [
        [*REVENUES, REVENUES.sum() * 1.05],
        [1, 2, 3],
        [0] * 50 + [9, 9],
        [3, -2, 1, -2, 4, -3, 1],
        [2, -3, 5, 3, 1, -2, 4],
    ],
)
def test_an_outlier_or_a_coincidence_is_not_a_total(values):
    assert find_total(values) is None


@pytest.mark.parametrize("has_grand_total", [False, True])
def test_subtotals_are_found_among_small_counts(has_grand_total):
    groups = RNG.poisson(1.5, (6, 20))
    values = np.column_stack([groups, groups.sum(axis=1)]).ravel()
    if has_grand_total:
        values = np.append(values, groups.sum())
    assert find_subtotals(values * 1.0) == list(range(20, 126, 21))


@pytest.mark.parametrize(
    "values", [np.ones(100), np.zeros(100), np.tile([1.0, 2, 3], 50), REVENUES, np.arange(100.0)]
)
def test_ordinary_values_have_no_subtotals(values):
    assert find_subtotals(values) == []


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"label": "y"}, []),
        ({"label": {"column": "y", "soft": True}, "weight": "w"}, ["w"]),
        ({"label": {"column": "y", "impressions": "views"}}, ["views"]),
        ({"label": "y", "task": "regression", "weight": "w"}, ["y", "w"]),
    ],
)
def test_the_summed_columns_follow_the_schema(settings, expected):
    schema = Schema.load(settings | {"fields": {"x": "numeric"}})
    block = Block.from_columns([], [np.ones(1)], np.ones(1), np.ones(1))
    assert list(get_summed_columns(block, schema)) == expected


def test_each_files_totals_are_rejected_and_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.readers.sources.base.BLOCK_BYTES", 2000)
    revenues = REVENUES.round(2)
    sheets = {
        "long": [*revenues, revenues.sum()],
        "grouped": [*revenues[:9], revenues[:9].sum(), *revenues[9:20], revenues[9:20].sum()],
    }
    sheets["grouped"].append(revenues[:20].sum())
    for name, values in sheets.items():
        rows = pd.DataFrame({"shop": np.arange(len(values)) % 7, "revenue": np.round(values, 2)})
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    schema = {"label": "revenue", "task": "regression", "fields": {"shop": "categorical"}}
    manifest = preprocess(schema, tmp_path / "*.csv", tmp_path / "run")

    assert (manifest.rows.used, manifest.rows.rejected) == (420, 4)
    total = sum(split.positive_rate * split.weight for split in manifest.splits.values())
    assert total == pytest.approx(revenues.sum() + revenues[:20].sum())
    paths = (tmp_path / "run/rejected").glob("*.jsonl")
    rejects = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    assert sorted(reject["line"] for reject in rejects) == [11, 23, 24, 402]
