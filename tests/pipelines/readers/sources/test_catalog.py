"""Format detection, and the behavior that every format shares."""

import gzip
import io
import json
import tarfile
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from pipelines import FfmError, init
from tests.helpers import read_blocks, read_rows
from tests.pipelines.readers.event_log import (
    AVRO_SCHEMA,
    EVENT_SCHEMA,
    FLAT_SCHEMA,
    make_events,
    write_every_format,
)
from tests.pipelines.readers.writers import (
    make_avro_record,
    serialize_example,
    write_avro,
    write_records,
    write_text,
)

SCHEMA = {
    "label": "y",
    "fields": {
        "id": "categorical",
        "long": "categorical",
        "flag": "categorical",
        "tags": {"type": "categorical", "separator": "|"},
        "x": "numeric",
    },
}
ROWS = [
    (1, "1005", "9007199254740993", "true", "a|b", 0.1),
    (0, "", "-7", "false", "", None),
    (1, "7", "12", "true", "c", 3.0),
]
FRAME = pd.DataFrame(
    {
        "y": [True, False, True],
        "id": [1005, None, 7],  # The missing value makes pandas store floats.
        "long": [9007199254740993, -7, 12],
        "flag": [True, False, True],
        "tags": ["a|b", None, "c"],
        "x": np.array([0.1, np.nan, 3], np.float32),
    }
)

OPTIONAL = {"type": "categorical", "optional": True}
FIELDS = {"a": "categorical", "b": OPTIONAL, "x": {"type": "numeric", "optional": True}}
OPTIONAL_SCHEMA = {"label": "y", "fields": FIELDS}


def write_examples(path):
    return write_records(
        path,
        [
            serialize_example(
                y=[1], id=[1005.0], long=[2**53 + 1], flag=[b"True"], tags=[b"a", b"b"], x=[0.1]
            ),
            serialize_example(y=[0], long=[-7], flag=[b"false"], tags=[], extra=[1, 2]),
            serialize_example(y=[1], id=[7.0], long=[12], flag=[b"true"], tags=[b"c"], x=[3.0]),
        ],
    )


def write_gzipped_examples(path):
    path.write_bytes(gzip.compress(write_examples(path).read_bytes()))


def write_typed_parquet(path):
    table = pa.table(FRAME.drop(columns=["id", "tags"]))
    table = table.append_column("ID", pa.array(["1005", None, " 7"]).dictionary_encode())
    table = table.append_column("tags", pa.array([["a", "b"], None, ["c"]]))
    pq.write_table(table, path, row_group_size=2)


WRITERS = {
    "csv": lambda path: FRAME.to_csv(path, index=False),
    "parquet": FRAME.to_parquet,
    "typed parquet": write_typed_parquet,
    "tfrecord": write_examples,
    "gzipped tfrecord": write_gzipped_examples,
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_same_rows_read_the_same_in_every_format(tmp_path, name):
    WRITERS[name](tmp_path / "part-0")
    assert read_rows(tmp_path / "part-0", SCHEMA) == (ROWS, [])


@pytest.mark.parametrize("name", list(WRITERS)[1:])
def test_a_truncated_file_fails_and_is_named(tmp_path, name):
    path = tmp_path / "part-0"
    WRITERS[name](path)
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(FfmError, match=r"part-0.*truncated"):
        read_rows(path, SCHEMA)


def test_a_feature_that_no_example_has_is_a_missing_column(tmp_path):
    with pytest.raises(FfmError, match="no column 'z'"):
        read_rows(write_examples(tmp_path / "d"), {"label": "y", "fields": {"z": "numeric"}})


def test_one_table_gives_the_same_rows_and_lines_in_every_format(tmp_path, small_blocks):
    paths = write_every_format(tmp_path)
    expected = read_rows(tmp_path / "a.csv", EVENT_SCHEMA)
    assert expected[0][:2] == [(0, "", "", None), (1, str(2**60 + 1), "é1", 0)]
    for path in paths:
        assert read_rows(path, EVENT_SCHEMA) == expected, path.name
        lines = np.concatenate([block.raw.lines for block in read_blocks(path, EVENT_SCHEMA)])
        assert np.array_equal(lines - lines[0], np.arange(300)), path.name


def test_uuids_unions_and_maps_are_text_or_are_named(tmp_path):
    key = uuid.UUID(int=7)
    field_types = {
        "id": {"type": "string", "logicalType": "uuid"},
        "m": AVRO_SCHEMA["fields"][-1]["type"],
    }
    rows = [{"y": 1, "id": key, "m": {"k": value}} for value in (5, "v", None)]
    avro = write_avro(tmp_path / "a", make_avro_record("r", y="int", **field_types), rows)
    maps = pa.array([[("k", value)] for value in ("5", "v", None)], pa.map_("string", "string"))
    ids = pa.array([key.bytes] * 3, pa.uuid())
    pq.write_table(pa.table({"y": [1] * 3, "id": ids, "m": maps}), tmp_path / "p")
    for path in (avro, tmp_path / "p"):
        schema = {"label": "y", "fields": {"id": "categorical", "m.k": "categorical"}}
        assert read_rows(path, schema)[0] == [(1, str(key), value) for value in ("5", "v", "")]
        with pytest.raises(FfmError, match="'m' holds map"):
            read_rows(path, {"label": "y", "fields": {"m": "categorical"}})


def test_other_formats_are_rejected_by_name(tmp_path):
    with tarfile.open(tmp_path / "tar archive", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"), io.BytesIO())
    pyarrow.orc.write_table(pa.Table.from_pylist(make_events()), tmp_path / "ORC file")
    write_text(tmp_path / "Vowpal Wabbit", "1 |s news |u u2\n-1 2 'tag|u u7:2\n")
    write_text(tmp_path / "JSON array", json.dumps(make_events(2), indent=1))
    write_text(tmp_path / "several lines", json.dumps(make_events(1)[0], indent=1))
    for path in tmp_path.iterdir():
        with pytest.raises(FfmError, match=f" is .*{path.name}.*cannot be read"):
            init(path, "y")
    assert read_rows(write_text(tmp_path / "a", "ORCID|y|a|x\n7|1|u|2\n"), FLAT_SCHEMA)[0] == [
        (1, "u", 2)
    ]


def test_a_file_of_any_format_may_lack_an_optional_column(tmp_path):
    (tmp_path / "0.csv").write_text("y,a,b,x\n0,p,q,2.5\n")
    (tmp_path / "1.csv").write_text("y,a\n1,p\n")
    pq.write_table(pa.table({"y": [1], "a": ["p"]}), tmp_path / "2.parquet")
    write_records(tmp_path / "3.tfrecord", [serialize_example(y=[1], a=[b"p"])])
    assert read_rows(tmp_path, OPTIONAL_SCHEMA) == (
        [(0, "p", "q", 2.5), *[(1, "p", "", None)] * 3],
        [],
    )

    (tmp_path / "d.ffm").write_text("1 0:7:1\n")
    schema = {"label": "y", "fields": {"0": "categorical", "b": OPTIONAL}}
    assert read_rows(tmp_path / "d.ffm", schema) == ([(1, "7:1", "")], [])


def test_optional_is_suggested_only_for_an_absent_field_column(tmp_path):
    (tmp_path / "d.csv").write_text("y,b\n1,p\n")
    with pytest.raises(FfmError, match=r"no column 'a'.*`optional: true`"):
        read_rows(tmp_path / "d.csv", OPTIONAL_SCHEMA)
    (tmp_path / "d.csv").write_text("a,b\n1,p\n")
    with pytest.raises(FfmError, match=r"no column 'y'.*to the file\.$"):
        read_rows(tmp_path / "d.csv", OPTIONAL_SCHEMA)


def test_the_files_of_one_command_share_a_decimal_mark(tmp_path):
    ambiguous = write_text(tmp_path / "ambiguous", "a;x\nu;1.234\n")
    commas = write_text(tmp_path / "commas", "a;x\nu;12,5\n")
    points = write_text(tmp_path / "points", "a;x\nu;12.5\n")
    assert read_rows([ambiguous, commas], FLAT_SCHEMA, False)[0] == [(0, "u", 1234), (0, "u", 12.5)]
    with pytest.raises(FfmError, match=r"decimal commas and .* has decimal points"):
        read_rows([commas, points], FLAT_SCHEMA, False)
