"""A small frame takes a shortcut, which must give the results of the block path."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from ffm_model import load
from ffm_model.inference.small_frames import read_small_frame
from tests.helpers import make_mixed_rows


@pytest.fixture(scope="module")
def predictor(mixed_run):
    return load(mixed_run)


@pytest.fixture(scope="module")
def rows():
    return pd.DataFrame(make_mixed_rows(40, seed=5, with_edge_cases=True)).astype(str)


@pytest.mark.parametrize(
    "convert",
    [lambda rows: rows, lambda rows: rows.to_dict("list"), pa.table, pl.from_pandas],
    ids=["pandas", "dict", "arrow", "polars"],
)
def test_one_row_scores_as_it_does_in_a_block(predictor, rows, convert):
    rows = rows.assign(age=[np.nan, *range(39)])
    expected = predictor.predict(rows)["probability"]
    for index in range(len(rows)):
        frame = convert(rows[index : index + 1])
        assert read_small_frame(frame, list(predictor.schema.input_names))
        result = predictor.predict(frame)
        assert type(result) is type(frame)
        assert np.asarray(result["probability"])[0] == pytest.approx(expected[index], abs=1e-6)


@pytest.mark.parametrize("age", ["31", "old"])
@pytest.mark.parametrize("keep", [[], ["user"]])
def test_the_result_has_the_index_types_and_reasons_of_a_block(predictor, rows, age, keep):
    rows = rows.set_index(rows.index[::-1])
    rows.loc[38, "age"] = age
    expected = predictor.predict(rows, keep)[:3]
    pd.testing.assert_frame_equal(predictor.predict(rows[:3], keep), expected, atol=1e-6)


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"a": np.float32([0.1])}),
        pa.table({"a": np.float32([0.1])}),
        pl.DataFrame({"a": np.float32([0.1])}),
        pd.DataFrame([[1, 2]], columns=["a", "a"]),
        {"a": ["\ud800"]},
        {"a": "text"},
        {"a": []},
        {"A": [1]},
    ],
)
def test_a_frame_that_needs_conversion_takes_the_block_path(frame):
    assert read_small_frame(frame, ["a"]) is None


def test_an_integer_beside_a_float_keeps_its_digits():
    frame = pd.DataFrame({"id": [2**62 + 1], "price": [0.5]})
    assert read_small_frame(frame, ["id", "price"]) == [[2**62 + 1], [0.5]]


def test_each_pandas_storage_gives_python_values():
    frame = pd.DataFrame(
        {
            "text": ["a", None],
            "category": pd.Categorical(["b", "c"]),
            "flag": [True, False],
            "arrow": pd.array([1, None], "int32[pyarrow]"),
        }
    )
    expected = [["a", None], ["b", "c"], [True, False], [1, None]]
    assert read_small_frame(frame, list(frame)) == expected


def test_a_pandas_result_is_an_ordinary_frame(predictor, rows):
    result = predictor.predict(rows[:2])
    expected = pd.DataFrame(
        {"probability": result["probability"].to_numpy(), "reason": pd.array([None] * 2, "str")}
    )
    pd.testing.assert_frame_equal(result, expected)
    result.loc[0] = [0.5, "edited"]
    result.columns.name = "edited"
    assert predictor.predict(rows[:2]).columns.name is None


@pytest.mark.parametrize(
    ("other_name", "expected"), [("id", [[1], [None]]), ("Users.Age", None), ("users", None)]
)
def test_an_optional_column_is_null_only_if_no_other_name_could_supply_it(other_name, expected):
    frame = {"a": [1], other_name: [2]}
    assert read_small_frame(frame, ["a", "users.age"], {"users.age"}) == expected
