import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import read_blocks, read_rows
from tests.pipelines.readers.event_log import FLAT_SCHEMA
from tests.pipelines.readers.writers import write_text


@pytest.mark.parametrize(
    ("time_format", "cell", "expected"),
    [
        (None, "1709251199", "2024-02-29T23:59:59"),
        (None, "1709251199000", "2024-02-29T23:59:59"),
        (None, "2024-02-29", "2024-02-29T00:00:00"),
        (None, "2024-03-01 05:29:59.25+05:30", "2024-02-29T23:59:59"),
        (None, "1999-12-31T19:00:00-0500", "2000-01-01T00:00:00"),
        ("epoch", "86400", "1970-01-02T00:00:00"),
        ("%y%m%d%H", "14102113", "2014-10-21T13:00:00"),
        ("%d/%b/%Y:%H:%M:%S %z", "10/Oct/2000:13:55:36 -0700", "2000-10-10T20:55:36"),
        ("%m/%d/%Y %I:%M %p", "1/2/2024 12:05 AM", "2024-01-02T00:05:00"),
        (None, "2023-02-29", None),
        (None, "01/02/2024", None),
        (None, "14102113", None),
        ("%y%m%d%H", "14102125", None),
    ],
)
def test_times_are_read_or_rejected(tmp_path, time_format, cell, expected):
    (tmp_path / "d").write_text(f"y,t\n1,{cell}\n")
    schema = {"label": "y", "time": {"column": "t", "format": time_format}, "fields": {"h": "hour"}}
    [block] = read_blocks(tmp_path / "d", schema)
    seconds = [datetime.datetime.fromisoformat(expected + "Z").timestamp()] if expected else []
    assert block.decoded.block.extras["times"].tolist() == seconds


def test_a_parquet_timestamp_is_the_same_time(tmp_path):
    times = pa.array([1709251199], pa.timestamp("s", "Asia/Tokyo")).cast(
        pa.timestamp("ns", "Asia/Tokyo")
    )
    pq.write_table(pa.table({"y": [1], "t": times}), tmp_path / "d")
    [block] = read_blocks(tmp_path / "d", {"label": "y", "time": "t", "fields": {"h": "hour"}})
    assert block.decoded.block.extras["times"].tolist() == [1709251199]


def test_epoch_times_are_read_in_any_unit(tmp_path):
    times = [1773360000 * 1000**power for power in range(4)]
    path = write_text(tmp_path / "a", "y,a,x,t\n" + "".join(f"1,u,1,{value}\n" for value in times))
    [block] = read_blocks(path, FLAT_SCHEMA | {"time": "t"})
    assert block.decoded.block.extras["times"].tolist() == [1773360000] * 4


def test_cells_that_would_be_misread_are_rejected(tmp_path):
    columns = {
        "id": [1e17, 1.0, 1.0, 1.0],
        "tags": [["a"], ["a|b", "c"], ["a"], ["a"]],
        "x": [[1.0], [1.0], [1.0, 2.0], []],
    }
    pq.write_table(pa.table(columns | {"y": [1] * 4}), tmp_path / "d")
    tags = {"type": "categorical", "separator": "|"}
    schema = {"label": "y", "fields": {"id": "categorical", "tags": tags, "x": "numeric"}}
    rows, rejects = read_rows(tmp_path / "d", schema)
    assert rows == [(1, "1", "a", None)]
    for reject, reason in zip(rejects, ["too long", "its separator", "several"], strict=True):
        assert reason in reject["reason"]
    assert '"x": [1.0, 2.0]' in rejects[2]["text"]
