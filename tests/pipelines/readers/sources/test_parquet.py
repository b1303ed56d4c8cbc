import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import read_blocks, read_rows


@pytest.mark.parametrize("view", [pa.string_view(), pa.binary_view()])
@pytest.mark.parametrize("list_type", [pa.list_, pa.large_list])
def test_parquet_text_stored_as_views_is_read_as_plain_text(tmp_path, view, list_type):
    schema = {
        "label": "y",
        "fields": {"id": "categorical", "tags": {"type": "categorical", "separator": "|"}},
    }
    columns = {
        "y": pa.array(["1", "0", "maybe"], view),
        "id": pa.array(["a", None, "c"], view),
        "tags": pa.array([["p", "q"], [], ["r"]], list_type(view)),
    }
    pq.write_table(pa.table(columns), tmp_path / "d")
    [block] = read_blocks(tmp_path / "d", schema)
    assert [item.to_pylist() for item in block.decoded.block.get_text_columns()] == [
        ["a", ""],
        ["p|q", ""],
    ]
    assert [item["text"] for item in block.get_rejected_rows()] == [
        '{"y": "maybe", "id": "c", "tags": ["r"]}'
    ]


def test_an_unused_column_or_member_cannot_fail_a_read(tmp_path):
    invalid_text = pa.array([b"\xff"]).view(pa.string())
    nested = pa.StructArray.from_arrays([pa.array(["p"]), invalid_text], ["id", "note"])
    far_future = pa.array([2**63 - 1], pa.timestamp("us"))
    columns = [pa.array([1]), nested, invalid_text, far_future]
    pq.write_table(pa.table(columns, ["y", "a", "note", "note"]), tmp_path / "rows")
    schema = {"label": "y", "fields": {"a.id": "categorical"}}
    assert read_rows(tmp_path / "rows", schema) == ([(1, "p")], [])


def test_an_optional_map_key_is_not_reported_as_absent(tmp_path, caplog):
    tags = pa.array([[("os", "p")]], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"y": [1], "tags": tags}), tmp_path / "rows")
    schema = {"label": "y", "fields": {"tags.os": {"type": "categorical", "optional": True}}}
    assert read_rows(tmp_path / "rows", schema) == ([(1, "p")], [])
    assert not caplog.text
