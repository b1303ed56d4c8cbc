import unicodedata

import numpy as np
import pyarrow as pa
import pytest

from ffm_model.config.fields import Aggregation
from ffm_model.config.tables import Table
from ffm_model.export.onnx.tables import add_table_columns
from ffm_model.storage.tables import make_arrow_schema
from tests.ffm_model.export.onnx.helpers import compile_graph

COMPOSED = "Jos\xe9"
DECOMPOSED = unicodedata.normalize("NFD", COMPOSED)
ITEMS = Table("items", ("item",), ("items.brand",), ())
KEY = ("user", "items.brand")
VIEWS = Table("views", KEY, (), ("views",), Aggregation("count", None, KEY, 1))
# Each is a user, an item, and the count of that user and the item's brand.
CASES = [
    (COMPOSED, "1", 5),
    (f" {DECOMPOSED}", "1.0", 5),
    ("u1", "2", 7),
    ("u1", "1", 0),
    ("unknown", "2", 0),
    ("", "2", np.nan),
    ("u1", "unknown", np.nan),
    ("u1", "3", np.nan),
]


@pytest.mark.parametrize("is_empty", [False, True])
def test_a_compound_key_can_come_from_an_earlier_table(tmp_path, is_empty):
    items = {"key": ["1", "2", "3"], "items.brand": [COMPOSED, " b", ""]}
    views = {"key": [f"{DECOMPOSED}\x1f{DECOMPOSED}", "u1\x1fb"], "views": [5, 7]}
    tables = {
        ITEMS: pa.table(items, make_arrow_schema(ITEMS)),
        VIEWS: pa.table(views, make_arrow_schema(VIEWS)).slice(0, 0 if is_empty else 2),
    }
    look_up = compile_graph(
        tmp_path, lambda **keys: add_table_columns(tables, keys)["views"], user=object, item=object
    )
    users, item_ids, counts = zip(*CASES, strict=True)

    actual = look_up(user=users, item=item_ids)

    np.testing.assert_array_equal(actual, np.multiply(counts, 0 if is_empty else 1))
