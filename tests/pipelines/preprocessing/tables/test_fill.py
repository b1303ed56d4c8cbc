"""The filled columns and the latest tables, against a naive pandas oracle."""

import numpy as np
import pandas as pd
import pytest

from ffm_model.config.errors import FfmError
from ffm_model.config.schema import Schema
from ffm_model.decoding.block import Block
from ffm_model.decoding.decode import decode_block
from ffm_model.decoding.frames import read_frame
from ffm_model.storage.tables import read_table
from pipelines.preprocessing.parts import Part
from pipelines.preprocessing.preprocess import make_training_decode_options
from pipelines.preprocessing.stage import StagedDataset
from pipelines.preprocessing.tables import fill
from pipelines.preprocessing.tables.dataset import FillDataset
from pipelines.readers.row_statistics import RowStatistics
from pipelines.runtime.jobs import JobLauncher
from pipelines.runtime.runner import Runner
from pipelines.runtime.scratch import save_block

START = pd.Timestamp("2027-01-01")
DAY_COUNT = 12
AGGREGATES = {
    "views": {"aggregate": "count", "by": ["user", "item"], "window_days": 2},
    "all views": {"aggregate": "count", "by": ["user"]},
    "rate": {"aggregate": "mean", "by": ["user"], "window_days": 3},
    "brand rate": {"aggregate": "mean", "by": ["items.brand"]},
    "spend": {"aggregate": "mean", "of": "paid", "by": ["user"], "window_days": 4},
    "recent": {"aggregate": "last", "of": "item", "by": ["user"], "max_values": 3},
    "brands": {"aggregate": "last", "of": "items.brand", "by": ["user"], "window_days": 1},
}
ITEMS = pd.DataFrame({"id": list("abcd"), "brand": ["x", "y", "x", None], "price": [1, 2, None, 4]})


def make_log(row_count=240):
    """Half of the rows have one user. Times are unsorted, and have ties."""
    rng = np.random.default_rng(0)
    times = START + pd.to_timedelta(rng.integers(DAY_COUNT * 4, size=row_count) * 6, "h")
    delays = pd.to_timedelta(rng.integers(72, size=row_count), "h")
    labels = rng.integers(2, size=row_count)
    users = rng.choice([*"pqrstuvw", None], row_count)
    return pd.DataFrame(
        {
            "ts": times,
            "user": np.where(rng.random(row_count) < 0.5, "frequent", users),
            "item": rng.choice([*"abcde", None], row_count),
            "paid": rng.choice([np.nan, 0, 0.1, 2.5, 1e12], row_count),
            "y": labels,
            "converted_at": (times + delays).where((labels > 0) & (rng.random(row_count) < 0.9)),
        }
    )


def compute_expected(log, field, key, morning, attribution_days=None):
    """Returns an aggregate's value for one key, from the rows before `morning`."""
    if pd.isna(key).any():
        return "" if field["aggregate"] == "last" else np.nan
    start = morning - pd.Timedelta(days=field.get("window_days", 999))
    rows = log[(log[field["by"]] == key).all(axis=1) & (log.ts >= start) & (log.ts < morning)]
    if field["aggregate"] == "count":
        return len(rows)
    if field["aggregate"] == "last":
        values = rows.sort_values("ts", kind="stable")[field["of"]].dropna()
        return "\x1f".join(values.tail(field.get("max_values", 10)))
    if "of" in field or not attribution_days:
        return rows[field.get("of", "y")].mean()
    arrivals = rows.converted_at.fillna(rows.ts + pd.Timedelta(days=attribution_days))
    return (rows.y * (arrivals < morning)).mean()


def fill_log(directory, schema, log):
    """Returns the filled columns, and the StagedTables. The log is staged as several parts."""
    options = make_training_decode_options(schema, timed=False)
    [raw] = read_frame(log, options.selection, None)
    block = decode_block(raw, options).block
    with JobLauncher.open(str(directory), Runner()) as jobs:
        scratch = jobs.scratch
        parts = [
            Part((save_block(scratch.get_path(), block.take(rows)),), 1, len(rows), int(rows[0]))
            for rows in np.array_split(np.arange(len(block)), 6)
        ]
        create = scratch.create_value(StagedDataset(parts, RowStatistics()), StagedDataset)
        transform = FillDataset(scratch, schema, None)
        staged = jobs.run("joining", lambda pipeline: pipeline | create | transform, StagedDataset)
        filled = Block.concatenate([part.read() for part in staged.parts])
        tables = {table.name: read_table(staged.tables.directory, table) for table in schema.tables}
    texts = [column.to_pylist() for column in filled.get_text_columns()]
    columns = zip(schema.column_names, [*texts, *filled.numbers], strict=True)
    return dict(columns), tables, staged.tables.statistics


def make_schema(directory, fields, items=ITEMS, label="y"):
    items.to_csv(directory / "items.csv", index=False)
    join = {"path": directory / "items.csv", "key": "item", "table_key": "id"}
    return Schema.load({"label": label, "time": "ts", "joins": {"items": join}, "fields": fields})


@pytest.mark.parametrize("attribution_days", [None, 3])
def test_rows_and_latest_tables_match_the_oracle(tmp_path, monkeypatch, attribution_days):
    monkeypatch.setattr(fill, "_MAX_ROWS_PER_TASK", 90)
    aggregates = AGGREGATES
    label = "y"
    if attribution_days:
        aggregates = {name: AGGREGATES[name] for name in ("rate", "brand rate")}
        label = {"column": "y", "event_time": "converted_at", "attribution_days": attribution_days}
    schema = make_schema(tmp_path, {"items.price": "numeric"} | aggregates, label=label)
    log = make_log()

    columns, tables, statistics = fill_log(tmp_path, schema, log)

    log = log.merge(ITEMS.add_prefix("items."), "left", left_on="item", right_on="items.id")
    np.testing.assert_equal(columns["items.price"], log["items.price"].to_numpy())
    assert statistics[schema.tables[0].directory_name].unknown_count == sum(log.item == "e")
    for name, field in aggregates.items():
        column = schema.get_column(name)
        keys = log[field["by"]].to_numpy()
        expected = [
            compute_expected(log, field, key, time.normalize(), attribution_days)
            for key, time in zip(keys, log.ts, strict=True)
        ]
        assert list(columns[column]) == pytest.approx(expected, nan_ok=True), name

        morning = START + pd.Timedelta(days=DAY_COUNT)
        latest = dict(zip(*tables[name].to_pydict().values(), strict=True))
        default = {"count": 0, "mean": np.nan, "last": ""}[field["aggregate"]]
        for key in log[field["by"]].dropna().drop_duplicates().to_numpy():
            expected = compute_expected(log, field, key, morning, attribution_days)
            value = latest.get("\x1f".join(key), default)
            assert value == pytest.approx(expected, nan_ok=True), (name, key)


def test_a_duplicate_key_is_named(tmp_path):
    items = pd.DataFrame({"id": ["7", "8", " 7.0"], "price": [1, 2, 3]})
    schema = make_schema(tmp_path, {"items.price": "numeric"}, items)

    with pytest.raises(FfmError, match=r"'items' has a duplicate key: 2 rows of .* id = '7'"):
        fill_log(tmp_path, schema, make_log())


def test_a_table_over_the_limit_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(fill, "MAX_TABLE_BYTES", 200)
    schema = make_schema(tmp_path, {"items.price": "numeric", "recent": AGGREGATES["recent"]})

    with pytest.raises(FfmError, match="The largest is the aggregate 'recent', with 9 keys"):
        fill_log(tmp_path, schema, make_log())


def test_a_missing_column_names_the_join(tmp_path):
    schema = make_schema(tmp_path, {"items.prize": "numeric"})

    with pytest.raises(FfmError, match=r"Join 'items': .* no column 'prize'. Did you mean 'price'"):
        fill_log(tmp_path, schema, make_log())


def test_a_few_later_rows_do_not_move_the_last_day():
    assert fill.find_last_day({10: 100, 11: 120, 12: 40, 13: 2, 9000: 1}) == 12
    assert fill.find_last_day({10: 1, 15: 2, 16: 1}) == 16
