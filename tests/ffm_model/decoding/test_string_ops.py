import unicodedata

import pyarrow as pa
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from ffm_model.decoding.string_ops import decompose_unicode, normalize_tensor
from ffm_model.decoding.tokens import normalize_cells


def test_normalization_trims_whitespace_and_rewrites_only_integers():
    cells = [" a\u3000", "1005.0", "-3.00 ", "1.10", "007", "1.0a", "True", "a\nb", "NA", "\u00a0"]
    expected = ["a", "1005", "-3", "1.10", "007", "1.0a", "true", "a\nb", "NA", ""]
    assert normalize_cells(pa.array(cells)).to_pylist() == expected


@given(
    st.lists(
        st.text(" \t\n\u00a0\u3000\ufeff-.01aé\0", max_size=6) | st.text(max_size=4), min_size=1
    )
)
def test_arrow_and_the_graph_normalize_cells_identically(cells):
    in_graph = [token.decode() for token in normalize_tensor(tf.constant(cells)).numpy()]
    assert normalize_cells(pa.array(cells)).to_pylist() == in_graph


@given(st.lists(st.text("aê한ệ\u0323\u0302\u0301ᾯ😀", max_size=6), max_size=4))
def test_the_graph_decomposes_as_unicode_does(texts):
    actual = [text.decode() for text in decompose_unicode(tf.constant(texts, tf.string)).numpy()]
    assert actual == [unicodedata.normalize("NFD", text) for text in texts]
