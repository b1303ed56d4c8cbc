"""Reading input from an object store: glob patterns, splitting and the bytes fetched."""

import gzip
import json

import hypothesis
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import strategies as st

from ffm_model.config.errors import FfmError
from ffm_model.storage import files
from ffm_model.storage.buckets import Bucket
from pipelines import preprocess
from pipelines.readers.listing import list_files
from tests.helpers import read_blocks, write_csv
from tests.pipelines.readers import writers

TEXT_SCHEMA = {"label": "y", "fields": {"a": "categorical"}}


@pytest.fixture
def bucket(tmp_path):
    return f"memory://{tmp_path.name}"


@pytest.fixture
def fetched_sizes(monkeypatch):
    """The size of each range that is read."""
    sizes = []
    read_range = Bucket.read_range

    def record_size(*args):
        data, entry = read_range(*args)
        sizes.append(len(data))
        return data, entry

    monkeypatch.setattr(Bucket, "read_range", record_size)
    return sizes


def set_split_sizes(monkeypatch, span_bytes, max_row_bytes):
    monkeypatch.setattr("pipelines.readers.splitting._OBJECT_SPAN_BYTES", span_bytes)
    monkeypatch.setattr("pipelines.readers.sources.base.BLOCK_BYTES", 2 * max_row_bytes)
    for module in ("text", "tfrecord"):
        monkeypatch.setattr(f"pipelines.readers.sources.{module}.MAX_ROW_BYTES", max_row_bytes)


def get_texts(blocks):
    return [
        cell for read in blocks for cell in read.decoded.block.get_text_columns()[0].to_pylist()
    ]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", ["a.csv", "d/b.csv", "d/e/c.txt", "x[1]/f.csv"]),
        ("*.csv", ["a.csv"]),
        ("**/*.csv", ["a.csv", "d/b.csv", "x[1]/f.csv"]),
        ("*/?.csv", ["d/b.csv", "x[1]/f.csv"]),
        ("d/**", ["d/b.csv", "d/e/c.txt"]),
        ("[de]", ["d/b.csv", "d/e/c.txt"]),
        ("x[1]", ["x[1]/f.csv"]),
        ("*/_SUCCESS", ["d/_SUCCESS"]),
    ],
)
def test_patterns_match_the_same_files_everywhere(tmp_path, bucket, pattern, expected):
    for name in ("a.csv", "d/b.csv", "d/e/c.txt", "d/_SUCCESS", "_temporary/z.csv", "x[1]/f.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("1")
    files.copy(str(tmp_path), bucket)
    for root in (str(tmp_path), bucket):
        assert [file.path for file in list_files(f"{root}/{pattern}")] == [
            f"{root}/{name}" for name in expected
        ]


def test_reading_fetches_little_more_than_it_needs(tmp_path, bucket, fetched_sizes):
    rng = np.random.default_rng(0)
    table = pa.table({"y": rng.integers(2, size=500_000), "x": rng.random(500_000)})
    table.to_pandas().to_csv(tmp_path / "csv", index=False)
    (tmp_path / "gz").write_bytes(gzip.compress((tmp_path / "csv").read_bytes(), 1))
    pq.write_table(table, tmp_path / "parquet", 50_000)
    files.copy(str(tmp_path), bucket)
    for name in ("csv", "gz", "parquet"):
        fetched_sizes.clear()
        blocks = read_blocks(f"{bucket}/{name}", {"label": "y", "fields": {"x": "numeric"}})
        assert sum(len(read.decoded.block) for read in blocks) == 500_000
        assert (
            sum(fetched_sizes) < 1.2 * (tmp_path / name).stat().st_size and len(fetched_sizes) < 60
        )


@pytest.mark.parametrize("file_format", ["plain", "quoted", "json", "avro", "tfrecord"])
def test_a_large_object_is_split_and_fetched_about_once(
    tmp_path, bucket, fetched_sizes, monkeypatch, file_format
):
    text = '{0},\n"{0}".' if file_format == "quoted" else "{}"
    rows = [{"y": index % 2, "a": text.format(f"{index:x>200}")} for index in range(60_000)]
    path = tmp_path / "d"
    if file_format == "avro":
        writers.write_avro(path, writers.make_avro_record("row", y="long", a="string"), rows)
    elif file_format == "tfrecord":
        writers.write_records(
            path, [writers.serialize_example(y=[row["y"]], a=[row["a"].encode()]) for row in rows]
        )
    else:
        (writers.write_json if file_format == "json" else write_csv)(path, rows)
    files.copy(str(path), f"{bucket}/d")
    set_split_sizes(monkeypatch, 2_000_000, 20_000)
    blocks = list(read_blocks(f"{bucket}/d", TEXT_SCHEMA))
    assert get_texts(sorted(blocks, key=lambda read: str(read.position))) == [
        row["a"] for row in rows
    ]
    assert len({read.position.origin for read in blocks}) >= 6
    assert sum(fetched_sizes) < 1.2 * path.stat().st_size


@hypothesis.settings(suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(st.lists(st.text('",\r\n a', max_size=6), min_size=8), st.integers(5, 40))
def test_an_object_has_the_same_rows_for_any_split(tmp_path, bucket, monkeypatch, cells, span):
    path = write_csv(tmp_path / "d", [{"y": 1, "a": cell} for cell in cells])
    files.copy(str(path), f"{bucket}/d")
    set_split_sizes(monkeypatch, span, 40)
    schema = TEXT_SCHEMA | {"input": {"multiline": True, "delimiter": ","}}
    assert get_texts(read_blocks(f"{bucket}/d", schema)) == cells


def test_errors_in_a_split_object_give_the_byte_that_lines_are_counted_from(
    tmp_path, bucket, monkeypatch
):
    lines = [b"y,a\n", *(b"%d,t%d\n" % (index % 2, index % 9) for index in range(3000))]
    lines[2500] = b"maybe,t\n"
    data = b"".join(lines)
    files.write(f"{bucket}/d.csv", data)
    set_split_sizes(monkeypatch, 4000, 100)
    assert preprocess(TEXT_SCHEMA, f"{bucket}/d.csv", tmp_path).rows.used == 2999
    [reject] = (json.loads(path.read_text()) for path in (tmp_path / "rejected").iterdir())
    assert data[reject["from_byte"] :].splitlines()[reject["line"] - 1] == b"maybe,t"
    files.write(f"{bucket}/d.csv", data.replace(b"maybe,t", b'1,"t'))
    with pytest.raises(FfmError, match=f"line {reject['line']}.*from byte {reject['from_byte']:,}"):
        preprocess(TEXT_SCHEMA | {"input": {"delimiter": ","}}, f"{bucket}/d.csv", tmp_path)
