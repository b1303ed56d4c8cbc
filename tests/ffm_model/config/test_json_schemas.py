import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from ffm_model.config.json_schemas import generate_json_schemas

SCHEMAS_DIRECTORY = Path(__file__).parents[3] / "schemas"
VALID_SCHEMA = {"label": "y", "time": "t", "negative_sampling": 0.1, "fields": {"a": "numeric"}}


@pytest.fixture(scope="module")
def validator():
    json_schema = json.loads(generate_json_schemas()["schema.schema.json"])
    jsonschema.Draft202012Validator.check_schema(json_schema)
    return jsonschema.Draft202012Validator(json_schema)


def test_the_committed_json_schemas_are_current():
    for name, text in generate_json_schemas().items():
        assert (SCHEMAS_DIRECTORY / name).read_text() == text


def test_the_json_schema_accepts_the_examples_and_shorthands(validator):
    for path in SCHEMAS_DIRECTORY.glob("examples/*.yaml"):
        validator.validate(yaml.safe_load(path.read_text()))
    validator.validate(VALID_SCHEMA)
    validator.validate(VALID_SCHEMA | {"derive": {"function": "f.py:f", "inputs": {"a": "text"}}})


@pytest.mark.parametrize(
    "change",
    [
        {"lable": "y"},
        {"fields": {"a": "numerc"}},
        {"task": "rank"},
        {"holdout": 2},
        {"derive": {"function": "f.py:f", "graph": "text"}},
        {"derive": {"function": "f.py:f", "outputs": {}}},
    ],
)
def test_the_json_schema_rejects_invalid_settings(validator, change):
    assert not validator.is_valid(VALID_SCHEMA | change)
