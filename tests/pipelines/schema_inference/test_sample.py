import json

import pytest
import yaml

from pipelines import init
from tests.helpers import read_rows, write_csv


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr("pipelines.schema_inference.sample.SAMPLE_ROWS", 100)
    monkeypatch.setattr("pipelines.readers.sources.base.BLOCK_BYTES", 4096)
    monkeypatch.setattr("pipelines.readers.sources.jsonl._HEAD_BYTES", 256)


def make_rows(count, *names):
    return [{"y": index % 2} | dict.fromkeys(names, f"v{index % 5}") for index in range(count)]


def test_a_json_key_beyond_the_sample_is_drafted_once(tmp_path, caplog):
    rows = make_rows(2000, "page") + make_rows(200, "PAGE", "promo")
    path = tmp_path / "events"
    path.write_text("\n".join(map(json.dumps, rows)))
    schema = yaml.safe_load(init(path, "y"))
    assert schema["fields"] == {"page": "categorical", "promo": "categorical"}
    assert not caplog.text


def test_files_with_different_columns_are_named_and_the_draft_reads_them(tmp_path, caplog):
    write_csv(tmp_path / "1.csv", make_rows(300, "page", "retired"))
    write_csv(tmp_path / "2.csv", make_rows(300, "Page", "retired"))
    write_csv(tmp_path / "3.csv", make_rows(300, "added", "page"))
    text = init(tmp_path, "y")
    schema = yaml.safe_load(text)
    optional = {"type": "categorical", "optional": True}
    assert schema["fields"] == {"page": "categorical", "retired": optional, "added": optional}
    for output in (text, caplog.text):
        assert "The files have different columns" in output
        assert "1.csv has no 'added'" in output
    rows, rejects = read_rows(tmp_path, schema)
    assert (len(rows), rejects) == (900, [])
