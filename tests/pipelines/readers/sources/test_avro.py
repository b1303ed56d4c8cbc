import io
import struct
import zlib

import fastavro
import pyarrow as pa
import pytest

from ffm_model.config.errors import FfmError
from pipelines.readers.sources.avro_blocks import Header
from pipelines.readers.sources.avro_schema import strip_logical_types
from tests.helpers import read_rows
from tests.pipelines.readers.event_log import AVRO_SCHEMA, EVENT_SCHEMA, make_events
from tests.pipelines.readers.writers import make_avro_record, write_avro

UUID_STRING = {"type": "string", "logicalType": "uuid"}
DURATION = {"type": "fixed", "name": "Span", "size": 12, "logicalType": "duration"}
EMPTY_RECORD = {"type": "record", "name": "Empty", "fields": []}
TOKENS = {"type": "categorical", "separator": "|"}


def make_decimal(precision, scale):
    return {"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale}


def write_logical_avro(tmp_path, fields, rows):
    """Writes `rows` in their underlying encodings, under a header with the logical types."""
    schema = make_avro_record("Event", y="int", **fields)
    stream = io.BytesIO()
    fastavro.writer(stream, strip_logical_types(schema), [{"y": 1} | row for row in rows])
    stream.seek(0)
    marker = Header.read(stream).marker
    path = tmp_path / "events"
    path.write_bytes(Header(schema, b"null", marker).serialize() + stream.read())
    return path


def read_values(path, column, field="categorical"):
    rows, rejects = read_rows(path, {"label": "y", "fields": {column: field}})
    assert not rejects
    return [row[1] for row in rows]


def test_a_uuid_string_keeps_its_spelling(tmp_path):
    ids = ["0A1B2C3D-0000-4000-8000-00000000FFFF", "0a1b2c3d00004000800000000000ffff", ""]
    path = write_logical_avro(
        tmp_path, {"id": ["null", UUID_STRING]}, [{"id": value} for value in ids]
    )
    assert read_values(path, "id") == ids


def test_fixed_uuids_are_text_in_lists_and_unions(tmp_path):
    fixed = {"type": "fixed", "name": "Id", "size": 16, "logicalType": "uuid"}
    fields = {"ids": ["null", {"type": "array", "items": fixed}], "id": ["long", "Id"]}
    rows = [{"ids": None, "id": 3}, {"ids": [b"\xab" * 16] * 2, "id": b"\xab" * 16}]
    path = write_logical_avro(tmp_path, fields, rows)
    text = "abababab-abab-abab-abab-abababababab"
    assert read_values(path, "ids", TOKENS) == ["", f"{text}|{text}"]
    assert read_values(path, "id") == ["3", text]


@pytest.mark.parametrize(("precision", "scale"), [(9, 2), (38, 9), (77, 38), (200, 100)])
def test_decimals_of_any_scale_have_no_trailing_zeros(tmp_path, precision, scale):
    unscaled = [hundredths * 10 ** (scale - 2) for hundredths in (4200, -25, 0)]
    rows = [{"d": n.to_bytes(n.bit_length() // 8 + 1, signed=True)} for n in unscaled]
    path = write_logical_avro(
        tmp_path, {"d": ["null", make_decimal(precision, scale)]}, [*rows, {}]
    )
    assert read_values(path, "d") == ["42", "-0.25", "0", ""]
    assert read_values(path, "d", "numeric") == [42, -0.25, 0, None]


def test_a_duration_is_seconds_unless_it_has_months(tmp_path):
    rows = [{"wait": struct.pack("<3I", 0, 2, 1500)}, {"wait": None}]
    path = write_logical_avro(tmp_path, {"wait": ["null", DURATION]}, rows)
    assert read_values(path, "wait", "numeric") == [172_801.5, None]
    path = write_logical_avro(tmp_path, {"wait": DURATION}, [{"wait": struct.pack("<3I", 1, 0, 0)}])
    with pytest.raises(FfmError, match="'wait' holds intervals of months"):
        read_values(path, "wait", "numeric")


@pytest.mark.parametrize(
    ("unused_type", "value"),
    [
        (UUID_STRING, "not a UUID"),
        (make_decimal(77, 38), b"\x01"),
        (make_decimal(2, 5), b"\x01"),
        (make_decimal(90, 0) | {"type": "fixed", "name": "Wide", "size": 40}, bytes(40)),
        ({"type": "long", "logicalType": "timestamp-micros"}, 2**63 - 1),
        (DURATION, b"\xff" * 12),
        (EMPTY_RECORD, {}),
        (make_avro_record("Node", next=["null", "Node"]), {"next": {"next": {"next": None}}}),
    ],
)
def test_an_unused_column_or_member_cannot_fail_a_read(tmp_path, unused_type, value):
    path = write_logical_avro(
        tmp_path, {"unused": unused_type, "a": "long"}, [{"unused": value, "a": 5}]
    )
    assert read_values(path, "a") == ["5"]
    assert read_values(path, "absent", {"type": "categorical", "optional": True}) == [""]
    record = make_avro_record("User", unused=unused_type, id="long")
    path = write_logical_avro(tmp_path, {"user": record}, [{"user": {"unused": value, "id": 5}}])
    assert read_values(path, "user.id") == ["5"]


def test_a_type_may_be_defined_in_an_unused_column(tmp_path):
    fields = {"origin": make_avro_record("geo.Place", city="string"), "target": "geo.Place"}
    path = write_logical_avro(
        tmp_path, fields, [{"origin": {"city": "a"}, "target": {"city": "b"}}]
    )
    assert read_values(path, "target.city") == ["b"]


def test_a_recursive_record_is_read_with_its_logical_types(tmp_path):
    fields = {"price": make_decimal(5, 1), "parent": ["null", "Event"]}
    root = {"y": 0, "price": b"\x0f", "parent": None}
    path = write_logical_avro(tmp_path, fields, [root, {"price": b"\x14", "parent": root}])
    assert read_values(path, "price") == ["1.5", "2"]
    assert read_values(path, "parent.price") == ["", "1.5"]


@pytest.mark.parametrize("codec", ["snappy", "zstandard"])
@pytest.mark.parametrize("unused_type", ["null", ["null", "Event"]])
def test_compressed_blocks_are_read_with_or_without_a_recursive_type(tmp_path, codec, unused_type):
    schema = make_avro_record("Event", y="int", a="long", unused=unused_type)
    rows = io.BytesIO()
    for index in range(200):
        fastavro.schemaless_writer(rows, schema, {"y": 1, "a": index, "unused": None})
    if codec == "snappy":
        checksum = zlib.crc32(rows.getvalue()).to_bytes(4)
        data = pa.compress(rows.getvalue(), "snappy", asbytes=True) + checksum
    else:
        data = pa.compress(rows.getvalue(), "zstd", asbytes=True)
    header = Header(schema, codec.encode(), bytes(range(16)))
    with open(tmp_path / "events", "wb") as file:
        file.write(header.serialize())
        for _ in range(2):
            fastavro.schemaless_writer(file, "long", 200)
            fastavro.schemaless_writer(file, "bytes", data)
            file.write(header.marker)
    assert read_values(tmp_path / "events", "a", "numeric") == list(range(200)) * 2


def test_a_truncated_or_damaged_avro_file_fails(tmp_path):
    path = write_avro(tmp_path / "a", AVRO_SCHEMA, make_events())
    data = path.read_bytes()
    for corrupt_data in (data[:-30], data[:100], data[:3000] + b"\xff" * 40 + data[3040:]):
        path.write_bytes(corrupt_data)
        with pytest.raises(FfmError, match="truncated or damaged"):
            read_rows(path, EVENT_SCHEMA)
