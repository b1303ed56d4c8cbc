"""Compares the string operations with those of the transform graph."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ffm_model.decoding.tokens import extract_tokens, extract_weights, normalize_cells, split_cells
from ffm_model.export.onnx import strings
from tests.ffm_model.export.onnx.helpers import compile_graph


def draw_cells(*fragments):
    cell = st.lists(st.sampled_from(fragments), max_size=9).map("".join)
    return st.lists(cell, min_size=1, max_size=30)


def test_normalization_equals_the_token_rules(tmp_path):
    normalize = compile_graph(tmp_path, strings.normalize, cells=object)
    spaces = [" ", " " * 21, "\t", "\n", "\x0b", "\x85", "\xa0", "\u2003", "\u3000", "\ufeff"]

    @settings(max_examples=30)
    @given(draw_cells(*spaces, "-", "7", ".0", "0", "True", "FALSE", "tRUE", "é", "\x1f"))
    def check(cells):
        cells += [" -17.000\u200b", "1.5", "1.", ".0", "TRUE ", "a  b", ""]
        assert normalize(cells=cells).tolist() == normalize_cells(pa.array(cells)).to_pylist()

    check()


@pytest.mark.parametrize(("separator", "brackets"), [("||", False), ("|", True), (",", True)])
def test_lists_are_split_as_in_training(tmp_path, separator, brackets):
    def split_and_flatten(cells):
        return strings.split_list(cells, separator, brackets).reshape([-1])

    split = compile_graph(tmp_path, split_and_flatten, cells=object)

    @settings(max_examples=20)
    @given(draw_cells("'", '"', ",", ", ", " ", "|", "a", "b c", "2.0", "'x, y'", "[", "]"))
    def check(cells):
        cells += [f" [{cell}] " for cell in cells]
        rows = split(cells=cells).reshape(len(cells), -1)
        values, row_indices = split_cells(pa.array(cells), separator, brackets)
        assert rows[rows != ""].tolist() == values.to_pylist()
        assert np.nonzero(rows != "")[0].tolist() == row_indices.tolist()

    check()


def test_a_weight_follows_the_last_colon(tmp_path):
    numbers = ["1", "-0.25", "+.5", "3.", "1.5e3", "-2E-2", "0e999", "1e-999", "0.1234567890123456"]
    pairs = pa.array([f"{token}:{number}" for token in ("a", "h::p:7.0 ") for number in numbers])
    get_tokens = compile_graph(
        tmp_path, lambda pairs: strings.split_weights(pairs)[0], pairs=object
    )
    get_weights = compile_graph(
        tmp_path, lambda pairs: strings.split_weights(pairs)[1], pairs=object
    )

    assert get_tokens(pairs=pairs).tolist() == extract_tokens(pairs).to_pylist()
    np.testing.assert_allclose(get_weights(pairs=pairs), extract_weights(pairs), rtol=1e-15)
    assert np.isnan(get_weights(pairs=["a", "a:", ":1", "a:x", "a:1:"])).all()
