import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ffm_model.decoding.raw import ColumnSelection
from pipelines import FfmError
from pipelines.readers.sources.base import InputFile
from pipelines.readers.sources.tfrecord import TfRecordSource
from tests.helpers import read_rows
from tests.pipelines.readers.writers import serialize_example, write_records

property_test = settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=80
)

SCHEMA = {"label": "y", "fields": {"x": "categorical"}}


def test_a_corrupt_record_fails_its_checksum(tmp_path):
    path = write_records(tmp_path / "d", [serialize_example(y=[1], x=[x]) for x in (b"a", b"bcd")])
    path.write_bytes(path.read_bytes().replace(b"bcd", b"bce"))
    with pytest.raises(FfmError, match="record 2 fails its checksum"):
        read_rows(path, SCHEMA)


@pytest.mark.parametrize("block_bytes", [7, 40, 300])
@pytest.mark.parametrize("nested", [False, True])
def test_workers_split_a_tfrecord_file_and_read_each_record_once(
    tmp_path, monkeypatch, block_bytes, nested
):
    monkeypatch.setattr("pipelines.readers.sources.base.BLOCK_BYTES", block_bytes)
    # A feature may itself hold what looks like a record.
    inner = b""
    if nested:
        inner = write_records(
            tmp_path / "inner", [serialize_example(y=[1], x=[b"no"])]
        ).read_bytes()
    records = [
        serialize_example(y=[i % 2], x=[b"t%d" % i], other=[inner * (i % 3)]) for i in range(200)
    ]
    records[150] = b"\xff"
    path = write_records(tmp_path / "d", records)
    source = TfRecordSource.open(
        InputFile(str(path), path.stat().st_size), ColumnSelection(["y", "x"])
    )
    spans = source.align_spans(
        [source.scan_boundaries(span) for span in source.get_unaligned_spans()]
    )
    assert nested or len(spans) > 8
    blocks = [block for span in spans for block in source.read(span)]
    assert [line for block in blocks for line in block.lines] == list(range(1, 201))
    cells = [cell for block in blocks for cell in block.columns["x"].to_pylist()]
    assert cells == [[] if i == 150 else [b"t%d" % i] for i in range(200)]


@pytest.mark.parametrize("corrupt", [lambda data: data[:-3], lambda data: data[:900] + data[901:]])
def test_a_split_tfrecord_file_that_is_damaged_fails(tmp_path, monkeypatch, corrupt):
    monkeypatch.setattr("pipelines.readers.sources.base.BLOCK_BYTES", 50)
    path = write_records(tmp_path / "d", [serialize_example(y=[1], x=[b"abc"])] * 100)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(FfmError, match="damaged"):
        read_rows(path, SCHEMA)


@property_test
@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(-(2**63), 2**63 - 1), max_size=4),
            st.lists(st.text("abé\n", min_size=1, max_size=200).map("<{}>".format), max_size=3),
            st.floats(width=32, allow_nan=False),
        ),
        min_size=1,
        max_size=12,
    )
)
def test_examples_decode_to_what_protobuf_encoded(tmp_path, small_blocks, rows):
    multi_valued = {"type": "categorical", "separator": "|"}
    schema = {"label": "y", "fields": {"i": multi_valued, "s": multi_valued, "f": "numeric"}}
    records = [serialize_example(y=[1], i=i, s=[t.encode() for t in s], f=[f]) for i, s, f in rows]
    actual_rows, rejects = read_rows(write_records(tmp_path / "d", records), schema)
    assert not rejects
    assert [(i, s, np.float32(f)) for _, i, s, f in actual_rows] == [
        ("|".join(map(str, i)), "|".join(s), f) for i, s, f in rows
    ]


@property_test
@given(st.data())
def test_a_record_that_is_not_an_example_affects_no_other(tmp_path, data):
    valid_record = serialize_example(y=[1], x=[b"abc"], other=[1.5, 2.5])
    truncated_record = valid_record[: data.draw(st.integers(1, len(valid_record) - 1))]
    path = write_records(
        tmp_path / "d",
        [valid_record, truncated_record, data.draw(st.binary(max_size=40)), valid_record],
    )
    rows, rejects = read_rows(path, SCHEMA)
    assert rows == [(1, "abc")] * 2
    assert [reject["line"] for reject in rejects] == [2, 3]


@pytest.mark.parametrize("absent_column", [{}, {"z": {"type": "numeric", "optional": True}}])
def test_unused_features_and_empty_lists_may_have_any_type(tmp_path, absent_column):
    records = [
        serialize_example(y=[1], x=[7], unused=[1.5]),
        serialize_example(y=[0], x=[], unused=[b"text"]),
    ]
    schema = SCHEMA | {"fields": SCHEMA["fields"] | absent_column}
    rows, rejects = read_rows(write_records(tmp_path / "d", records), schema)
    assert ([row[:2] for row in rows], rejects) == ([(1, "7"), (0, "")], [])


def test_a_used_feature_of_two_types_fails_the_file(tmp_path):
    records = [serialize_example(y=[1], x=[7]), serialize_example(y=[1], x=[b"7"])]
    with pytest.raises(FfmError, match="stores feature 'x' as more than one of"):
        read_rows(write_records(tmp_path / "d", records), SCHEMA)


def test_an_optional_feature_may_first_appear_after_the_head(tmp_path):
    records = [serialize_example(y=[0])] * 600 + [serialize_example(y=[1], x=[2.5])]
    schema = {"label": "y", "fields": {"x": {"type": "numeric", "optional": True}}}
    rows, _ = read_rows(write_records(tmp_path / "d", records), schema)
    assert rows == [(0, None)] * 600 + [(1, 2.5)]


def test_a_rejected_record_shows_an_absent_feature_as_an_empty_list(tmp_path):
    records = [serialize_example(y=[1], x=[b"a"]), serialize_example(y=[5])]
    _, [reject] = read_rows(write_records(tmp_path / "d", records), SCHEMA)
    assert reject["text"] == '{"y": [5], "x": []}'
