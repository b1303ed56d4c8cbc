"""Each logical type converts to the same text and numbers, from a frame and from its Parquet."""

import datetime
import math
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, strategies

from ffm_model.config.errors import FfmError
from ffm_model.decoding.cells import as_display_text, as_numbers, as_text
from ffm_model.decoding.frames import to_array, to_table
from ffm_model.decoding.raw import ColumnSelection
from ffm_model.decoding.row_errors import RowErrors
from pipelines.readers.spill import spill_if_frame

NAN = math.nan
UUID = uuid.UUID("6d92078a-8246-4ba4-ae5b-76104861e7dc")
DURATIONS = pd.to_timedelta(["400 days 1.5s", None, "-2s"])
TIMESTAMPS = pd.to_datetime(["2027-01-02 03:04:10.500", None, "2027-01-02 00:00:00.000"])
UNION = pa.UnionArray.from_dense(
    pa.array([1, 0, 1, 0], pa.int8()),
    pa.array([0, 0, 1, 1], pa.int32()),
    [pa.array([1.125, None]), pa.array(["skipped", "2,5"])],
)


def make_decimals(data_type):
    return pa.array([Decimal(120), Decimal(0), Decimal("-1.25"), None], data_type)


# A column, its text, and its numbers under a decimal comma.
CASES = {
    **{
        f"duration[{unit}]": (
            DURATIONS.as_unit(unit),
            ["34560001.5", "", "-2"],
            [34560001.5, NAN, -2],
        )
        for unit in ("ms", "us", "ns")
    },
    **{
        f"timestamp[{unit}]": (
            TIMESTAMPS.as_unit(unit),
            ["2027-01-02 03:04:10.5", "", "2027-01-02 00:00:00"],
            [1798859050.5, NAN, 1798848000],
        )
        for unit in ("ms", "us", "ns")
    },
    **{
        str(data_type): (make_decimals(data_type), ["120", "0", "-1.25", ""], [120, 0, -1.25, NAN])
        for data_type in (pa.decimal32(6, 2), pa.decimal128(38, 9), pa.decimal256(76, 38))
    },
    "small decimal": ([Decimal("0.00000010")], ["1e-7"], [1e-7]),
    "long decimal": (
        [Decimal("12345678901234567890.0")],
        ["12345678901234567890"],
        [1.2345678901234567e19],
    ),
    "hours": (np.array([2, "NaT"], "timedelta64[h]"), ["7200", ""], [7200, NAN]),
    "duration scalars": (
        [np.timedelta64(1, "D"), np.timedelta64(5, "ms"), datetime.timedelta(minutes=1), None],
        ["86400", "0.005", "60", ""],
        [86400, 0.005, 60, NAN],
    ),
    "interval": (pa.array([pa.MonthDayNano([0, 1, 10**9]), None]), ["86401", ""], [86401, NAN]),
    "date": ([datetime.date(1970, 1, 3)], ["1970-01-03"], [172800]),
    "pd.cut": (pd.cut(pd.Series([40, 7, 99]), [0, 30, 50]), ["(30, 50]", "(0, 30]", ""], None),
    "pandas intervals": (pd.interval_range(0, 2), ["(0, 1]", "(1, 2]"], None),
    "interval objects": ([pd.Interval(0, 1), None], ["(0, 1]", ""], None),
    "periods": (pd.PeriodIndex(["2027-01", None], freq="M"), ["2027-01", ""], None),
    "uuid": ([UUID, None], [str(UUID), ""], None),
    "categories": (pd.Categorical([1.125, None]), ["1.125", ""], [1.125, NAN]),
    "mixed categories": (pd.Categorical([1.125, "2,5"]), ["1.125", "2,5"], [1.125, 2.5]),
    "mixed": (
        [1.125, "2,5", True, None, 7],
        ["1.125", "2,5", "true", "", "7"],
        [1.125, 2.5, 1, NAN, 7],
    ),
    "mixed floats": ([np.float32(0.1), np.float16(0.1), 0.1], ["0.1"] * 3, [0.1] * 3),
    "union": (UNION[1:], ["1.125", "2,5", ""], [1.125, 2.5, NAN]),
    "big integers": ([2**70, -1], [str(2**70), "-1"], [2.0**70, -1]),
    "Int128": (pl.Series([2**70, None], dtype=pl.Int128), [str(2**70), ""], [2.0**70, NAN]),
    "Polars objects": (pl.Series([7, "8"], dtype=pl.Object), ["7", "8"], [7, 8]),
    "sparse": (pd.arrays.SparseArray([1.5, NAN]), ["1.5", ""], [1.5, NAN]),
    "[n, 1]": (np.array([[1], [2]], np.uint8), ["1", "2"], [1, 2]),
    "run ends": (pa.compute.run_end_encode(pa.array([3, 3])), ["3", "3"], [3, 3]),
    "list views": (
        pa.array([[1.125], None], pa.list_view(pa.float64())),
        ["1.125", ""],
        [1.125, NAN],
    ),
}


def read_directly(frame, _):
    return to_table(frame, ColumnSelection(["x"]))["x"].combine_chunks()


def read_through_parquet(frame, directory):
    with spill_if_frame(frame, str(directory)) as path:
        return pq.ParquetFile(path).read(["x"])["x"].combine_chunks()


readers = pytest.mark.parametrize("read_column", [read_directly, read_through_parquet])


@readers
@pytest.mark.parametrize("case", CASES)
def test_values_convert_by_logical_type(case, read_column, tmp_path):
    values, expected_texts, expected_numbers = CASES[case]
    column = read_column({"x": values}, tmp_path)
    row_errors = RowErrors(len(column))

    assert as_text(column, "x", row_errors).to_pylist() == expected_texts
    if expected_numbers:
        np.testing.assert_array_equal(as_numbers(column, "x", row_errors, ","), expected_numbers)
    assert row_errors.usable.all()


def convert_each_way(values):
    """Returns each value's text, joined list and number, or else the reason for its rejection."""
    column = to_array(values)
    results = []
    for convert in (
        lambda row_errors: as_text(column, "x", row_errors).to_pylist(),
        lambda row_errors: as_text(column, "x", row_errors, "|").to_pylist(),
        lambda row_errors: list(map(repr, as_numbers(column, "x", row_errors, ","))),
    ):
        row_errors = RowErrors(len(values))
        converted = convert(row_errors)
        results.append([r or value for r, value in zip(row_errors.reasons, converted, strict=True)])
    return list(zip(*results, strict=True))


SCALARS = strategies.one_of(
    strategies.none(),
    strategies.booleans(),
    strategies.integers(-(2**70), 2**70),
    strategies.floats(),
    strategies.floats(width=32).map(np.float32),
    strategies.decimals(-(10**12), 10**12, places=3),
    strategies.timedeltas(datetime.timedelta(days=-999), datetime.timedelta(days=999)),
    strategies.sampled_from(["", "x", "1.125", "1,5", "n/a", "a|b", "\ud83d", b"\xff", b"7"]),
)


@given(strategies.lists(SCALARS | strategies.lists(SCALARS, max_size=3), min_size=2, max_size=5))
def test_a_value_converts_alone_as_it_does_beside_any_others(values):
    assert convert_each_way(values) == [convert_each_way([value])[0] for value in values]


UNCONVERTIBLE = {
    "objects": [object(), object()],
    "months": pa.array([pa.MonthDayNano([1, 0, 0])] * 2),
    "empty records": pa.array([{}, {}], pa.struct([])),
    "a mapping": {0: "a", 1: "b"},
    "a set": {"a", "b"},
    "one value": "ab",
    "another length": [1, 2, 3],
    "another index": pd.Series([1, 2], index=[1, 0]),
}


@readers
@pytest.mark.parametrize("case", UNCONVERTIBLE)
def test_an_unconvertible_column_fails_by_name_and_only_when_read(case, read_column, tmp_path):
    usable = pd.Series(["a", "b"])
    unused = read_column({"x": usable, "other": UNCONVERTIBLE[case]}, tmp_path)
    assert unused.to_pylist() == ["a", "b"]

    with pytest.raises(FfmError, match="Column 'x'"):
        frame = {"other": usable, "x": UNCONVERTIBLE[case]}
        if read_column is read_directly:
            column = to_table(frame, ColumnSelection(["other", "x"]))["x"].combine_chunks()
        else:
            column = read_column(frame, tmp_path)
        as_text(column, "x", RowErrors(2))


def test_records_with_mixed_members_are_shown_as_json():
    column = to_array([{"id": 7, "tags": [1, "b"]}, {"id": "x", "tags": []}, None])

    assert as_display_text(column, "x").to_pylist() == [
        '{"id": 7, "tags": [1, "b"]}',
        '{"id": "x", "tags": []}',
        "",
    ]


@readers
@pytest.mark.parametrize("record", [{}, {"id": 7}, object()])
def test_an_unconvertible_value_among_others_rejects_only_its_row(record, read_column, tmp_path):
    row_errors = RowErrors(3)

    texts = as_text(read_column({"x": ["a", record, None]}, tmp_path), "x", row_errors)

    assert texts.to_pylist() == ["a", "", ""]
    assert row_errors.usable.tolist() == [True, False, True]
    assert "'x'" in row_errors.reasons[1]


def test_a_path_leads_into_the_records_among_other_values():
    table = to_table(
        {"user": [{"id": 7}, "anonymous", NAN, {"id": "x"}]}, ColumnSelection(["user.id"])
    )

    texts = as_text(table["user.id"].combine_chunks(), "user.id", RowErrors(4))

    assert texts.to_pylist() == ["7", "", "", "x"]
