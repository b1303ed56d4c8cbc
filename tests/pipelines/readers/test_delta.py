import datetime
import json
import sys

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from pipelines import FfmError, init
from pipelines.readers.listing import list_files
from tests.helpers import read_rows
from tests.pipelines.readers.event_log import FLAT_SCHEMA

DAYS = [datetime.date(2027, 1, day) for day in (1, 1, 2, 2)]
ROWS = pa.table(
    {"y": [0, 1, 0, 1], "a": ["b/c d", "50%", None, "é"], "x": [1, 2, 3, 4], "day": DAYS}
)


@pytest.fixture
def table_path(tmp_path):
    path = tmp_path / "click log"
    write_deltalake(path, ROWS, partition_by=["a", "day"])
    return path


def read_sorted(pattern):
    return sorted(read_rows(pattern, FLAT_SCHEMA)[0], key=lambda row: row[2])


def append_commit(table_path, *actions):
    version = DeltaTable(table_path).version() + 1
    text = "\n".join(map(json.dumps, actions))
    (table_path / f"_delta_log/{version:020}.json").write_text(text)


def make_protocol(feature):
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    return {"protocol": versions | {"readerFeatures": [feature], "writerFeatures": [feature]}}


def read_first_addition(table_path):
    lines = (table_path / f"_delta_log/{0:020}.json").read_text().splitlines()
    return next(action["add"] for action in map(json.loads, lines) if "add" in action)


def test_only_live_rows_are_read_before_and_after_a_checkpoint(table_path):
    assert read_sorted(table_path) == [(0, "b/c d", 1), (1, "50%", 2), (0, "", 3), (1, "é", 4)]
    table = DeltaTable(table_path)
    table.delete("x = 1")
    table.create_checkpoint()
    table.update({"x": "9"}, predicate="x = 2")
    (table_path / "uncommitted.parquet").write_text("truncated")

    assert read_sorted(table_path) == [(0, "", 3), (1, "é", 4), (1, "50%", 9)]


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("day=2027-01-02", [3, 4]),
        ("*/day=2027-01-0[13]/*.parquet", [1, 2]),
        ("day=2027-*/a=é", [4]),
        ("a=b%2Fc%20d", [1]),
    ],
)
def test_partitions_are_selected_in_any_order(table_path, suffix, expected):
    assert [row[2] for row in read_sorted(table_path / suffix)] == expected


def test_a_column_that_was_added_later_is_missing_in_older_files(tmp_path):
    write_deltalake(tmp_path, ROWS.slice(0, 1).drop_columns("a"))
    write_deltalake(tmp_path, ROWS.slice(1, 1), mode="append", schema_mode="merge")
    assert read_sorted(tmp_path) == [(0, "", 1), (1, "50%", 2)]


def test_init_drafts_the_partition_columns(table_path):
    assert "a: categorical" in init(table_path, label="y")


def test_a_table_with_no_live_file_matches_nothing(table_path):
    DeltaTable(table_path).delete()
    assert list_files(f"{table_path}/day=2027-01-01") == []


def test_a_pattern_must_name_the_table_and_its_partition_columns(table_path):
    with pytest.raises(FfmError, match=r"'x=1' does not select partitions.*\['a', 'day'\]"):
        list_files(f"{table_path}/x=1")
    with pytest.raises(FfmError, match="Give that directory itself"):
        list_files(str(table_path.parent))


def test_column_mapping_is_rejected(tmp_path):
    write_deltalake(tmp_path, ROWS, configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(FfmError, match="feature columnMapping"):
        list_files(str(tmp_path))


@pytest.mark.parametrize("feature", ["typeWidening", "futureFeature"])
def test_an_unsupported_reader_feature_is_rejected_by_name(table_path, feature):
    append_commit(table_path, make_protocol(feature))
    with pytest.raises(FfmError, match=feature):
        list_files(str(table_path))


def test_deletion_vectors_are_rejected_only_where_a_file_has_one(table_path):
    append_commit(table_path, make_protocol("deletionVectors"))
    assert len(list_files(str(table_path))) == 4
    addition = read_first_addition(table_path)
    vector = {"storageType": "u", "pathOrInlineDv": "a" * 20, "sizeInBytes": 34, "cardinality": 1}
    append_commit(
        table_path,
        {"remove": {"path": addition["path"], "dataChange": True}},
        {"add": addition | {"deletionVector": vector}},
    )
    with pytest.raises(FfmError, match="feature deletionVectors"):
        list_files(str(table_path))


def test_a_shallow_clone_is_rejected(table_path):
    path = (table_path.parent / "source/part.parquet").as_uri()
    append_commit(table_path, {"add": read_first_addition(table_path) | {"path": path}})
    with pytest.raises(FfmError, match="shallow clone"):
        list_files(str(table_path))


def test_a_corrupt_log_is_reported(table_path):
    (table_path / f"_delta_log/{0:020}.json").write_text("{")
    with pytest.raises(FfmError, match="Delta table that cannot be read"):
        list_files(str(table_path))


def test_a_missing_library_gives_the_install_command(table_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(FfmError, match=r"pip install 'ffm-beam\[delta\]'"):
        list_files(str(table_path))
