import pandas as pd
import pytest

from ffm_model.config.errors import FfmError
from ffm_model.config.schema import Schema

JOINS = {
    "items": {"path": "items.csv", "key": "item"},
    "brands": {"path": "brands.csv", "key": "items.brand"},
}
FIELDS = {
    "user": "categorical",
    "items.price": {"type": "numeric", "candidate": True},
    "brands.country": "categorical",
    "rate": {"aggregate": "mean", "by": ["user"], "window_days": 7},
    "views": {"aggregate": "count", "by": ["user", "items.brand"]},
    "spend": {"aggregate": "mean", "of": "paid", "by": "user"},
    "recent": {"aggregate": "last", "of": "item", "by": "user", "max_values": 3},
}
SCHEMA = {"label": "y", "time": "ts", "joins": JOINS, "fields": FIELDS}


def test_the_signature_has_keys_and_no_column_of_a_table():
    schema = Schema.load(SCHEMA)

    assert list(schema.input_names) == ["user", "item"]
    assert schema.joined_columns == ["items.brand", "items.price", "brands.country"]
    assert "paid" in schema.internal_columns
    assert [table.name for table in schema.tables] == [*JOINS, "rate", "views", "spend", "recent"]


def test_a_field_is_a_candidate_if_its_key_is():
    schema = Schema.load(SCHEMA)

    assert schema.get_raw_columns("views") == ("user", "item")
    assert schema.candidate_columns == {"item"}
    assert schema.item_columns == {"item", *schema.joined_columns}
    assert schema.candidate_fields == [False, True, True, False, True, False, False]
    assert not schema.is_separable


def test_the_stored_form_keeps_joins_and_aggregates():
    schema = Schema.load(SCHEMA)

    assert Schema.model_validate_json(schema.model_dump_json(exclude_none=True)) == schema


def test_equal_aggregates_share_a_table():
    same_rate = FIELDS["rate"] | {"of": "y", "encoding": "value"}
    fields = {"rate": FIELDS["rate"], "same": same_rate}

    assert len(Schema.load({"label": "y", "time": "ts", "fields": fields}).tables) == 1


def test_paths_are_relative_to_the_schema_file():
    text = b"""
    label: y
    joins: {a: {path: a.csv, key: k}, b: {path: 's3://bucket/b.csv', key: k}}
    fields: {a.x: numeric, b.x: numeric}
    """
    joins = Schema.from_yaml(text, "/site/schema.yaml").joins

    assert [join.path for join in joins.values()] == ["/site/a.csv", "s3://bucket/b.csv"]


def test_a_path_can_be_a_frame():
    frame = pd.DataFrame({"item": ["a", "b"], "price": [1, 2]})
    joins = {"items": {"path": frame, "key": "item"}}

    schema = Schema.load({"label": "y", "joins": joins, "fields": {"items.price": "numeric"}})

    assert schema.replace(holdout=0.2).joins["items"].path.frame is frame


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"time": None}, "needs the time of each row"),
        ({"joins": dict(reversed(JOINS.items()))}, "only from an earlier join"),
        ({"joins": JOINS | {"shops": {"path": "s.csv", "key": "shop"}}}, "a column of 'shops'"),
        ({"fields": FIELDS | {"user": "numeric"}}, "Make its field categorical"),
        ({"fields": FIELDS | {"item": "categorical"}}, "the field of its key is not"),
        ({"fields": FIELDS | {"a": {"aggregate": "count", "by": "y"}}}, "part of the label"),
        ({"fields": FIELDS | {"a": {"aggregate": "sum", "by": "user"}}}, "count, mean, last"),
        ({"fields": FIELDS | {"a": {"aggregate": "last", "by": "user"}}}, "of: this setting"),
        ({"fields": FIELDS | {"a": FIELDS["recent"] | {"of": "y"}}}, "use `aggregate: mean`"),
        ({"fields": FIELDS | {"a": FIELDS["views"] | {"of": "paid"}}}, "count counts rows"),
        ({"fields": FIELDS | {"a": FIELDS["rate"] | {"column": "b"}}}, "Remove column"),
    ],
)
def test_an_unusable_table_is_rejected(changes, message):
    with pytest.raises(FfmError, match=message):
        Schema.load(SCHEMA | changes)
