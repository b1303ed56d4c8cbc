import json

import pytest
import yaml

from ffm_model.config.errors import FfmError
from ffm_model.config.schema import Schema
from ffm_model.config.sections import Derive


def load_yaml(tmp_path, text):
    (tmp_path / "schema.yaml").write_text(text, encoding="utf-8")
    return Schema.load(tmp_path / "schema.yaml")


def test_smallest_schema_takes_defaults(tmp_path):
    schema = load_yaml(tmp_path, "label: click\nfields: {user: categorical, age: numeric}")
    assert (schema.text_columns, schema.numeric_columns) == (["user"], ["age"])
    assert (schema.fields["age"].encoding, schema.fields["age"].binning) == ("bins", "label")


def test_names_that_yaml_would_read_as_values_stay_text(tmp_path):
    schema = load_yaml(
        tmp_path,
        "label: {column: y, positive: [yes], negative: no}\n"
        "fields: {on: categorical, 007: categorical, null: numeric}",
    )
    assert list(schema.fields) == ["on", "007", "null"]
    assert (schema.label.positive, schema.label.negative) == (("yes",), ("no",))


def test_null_selects_the_default_unless_it_is_quoted(tmp_path):
    schema = load_yaml(
        tmp_path,
        "label: y\nweight: null\nholdout: ~\ntime:\n"
        "fields: {a: {type: categorical, separator: null}, b: {type: categorical, separator: '~'}}",
    )
    assert (schema.weight, schema.holdout, schema.time) == (None, 0.1, None)
    assert [field.separator for field in schema.fields.values()] == [None, "~"]
    assert load_yaml(tmp_path, "label: 'null'\nfields: {a: numeric}").label.column == "null"


def test_a_stored_schema_opens_with_a_setting_that_is_now_rejected():
    field = {"type": "categorical", "hash_buckets": 9, "min_count": 5}
    assert Schema.model_validate({"label": "y", "fields": {"a": field}}).fields["a"].min_count == 5


def test_names_that_tensorflow_cannot_export_get_distinct_ascii_names():
    fields = dict.fromkeys(["a.b-c", "a b", "a  b", "年龄", "性别"], "categorical")
    fields["x y"] = {"type": "numeric", "input_name": "xy"}
    names = Schema.load({"label": "y", "fields": fields}).input_names
    assert (names["a.b-c"], names["x y"], names["a b"]) == ("a.b-c", "xy", "a_b_c8687a")
    assert len(set(names.values())) == 6
    assert all(name.isascii() and " " not in name for name in names.values())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected lines of the form"),
        ("label: [", "not valid YAML"),
        ("fields: {a: numeric}", "label: this setting is required"),
        ("label: y\nfields: {a: numerc}", "fields.a: the type is 'numerc'"),
        ("label: y\nfields: {a: {type: numeric, edge: [1]}}", "Did you mean 'edges'"),
        ("label: y\nfields: {a: {type: numeric, edges: [2, 1]}}", "must increase"),
        ("label: y\nfields: {a: {type: numeric, edges: [1, nan]}}", "finite"),
        ("label: y\nfields: {a: {type: categorical, min_count: 0}}", "a.min_count"),
        ("label: y\nfields:\n  a: numeric\n  a: categorical", "appears twice"),
        ("label: y\nfields: {Y: numeric}", "is the label"),
        ("label: y\nfields: {h: hour}", "needs a time column"),
        ("label: {column: y, positive: [a]}\nfields: {a: numeric}", "both positive and negative"),
        ("label: y\ntime: {column: t, format: '%H'}\nfields: {a: numeric}", "year, month and day"),
        ("label: y\ninput: {encoding: klingon}\nfields: {a: numeric}", "not an encoding"),
        ("label: {column: y, positive: 1, negative: [0, null]}\nfields: {a: numeric}", "in quotes"),
        ("label: null\nfields: {a: numeric}", "label: this setting is required"),
        (
            "label: y\nfields: {a: {type: categorical, hash_buckets: 9, min_count: 5}}",
            "fields.a.min_count: it would be ignored",
        ),
        ("label: y\nfields: {a: {type: numeric, min_count: 5}}", "the encoding is bins"),
        ("label: y\nfields: {a: {type: numeric, edges: [1], num_bins: 5}}", "edges are given"),
        ("label: y\ninput: {format: parquet, quotes: false}\nfields: {a: numeric}", "input.quotes"),
    ],
)
def test_an_invalid_schema_names_the_cause(tmp_path, text, message):
    with pytest.raises(FfmError, match=message):
        load_yaml(tmp_path, text)


def test_too_many_fields_are_rejected():
    with pytest.raises(FfmError, match="limit of 1,000"):
        Schema.load({"label": "y", "fields": {f"f{i}": "numeric" for i in range(1001)}})


@pytest.mark.parametrize("computed", [{"graph": "text"}, {"outputs": {"a": ["raw"]}}])
def test_the_traced_fields_of_derive_are_stored_but_are_not_user_settings(tmp_path, computed):
    derive = {"function": "f", "inputs": {"raw": "number"}} | computed
    document = {"label": "y", "fields": {"a": "numeric"}, "derive": derive}
    message = r"derive: .* is not a setting here\..* The settings are function, inputs\.$"
    with pytest.raises(FfmError, match=message):
        Schema.load(document)
    with pytest.raises(FfmError, match=message):
        load_yaml(tmp_path, yaml.safe_dump(document))

    stored = Schema.model_validate_json(json.dumps(document))
    assert stored.derive == Derive(**derive)
    assert Schema.load(stored) == Schema.load(stored.get_explicit_values()) == stored
