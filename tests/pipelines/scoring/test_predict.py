import datetime
import os
import struct

import fastavro
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from pipelines import FfmError, predict
from tests.helpers import make_mixed_rows, read_csv, write_csv
from tests.pipelines.scoring.helpers import HISTORY, score_with_signature

ROWS = [
    {"n": index} | row
    for index, row in enumerate(make_mixed_rows(300, seed=3, with_edge_cases=True))
]


@pytest.fixture(scope="module")
def expected_scores(mixed_run):
    return score_with_signature(mixed_run, ROWS)


def test_predict_scores_every_row_in_order(mixed_run, expected_scores, tmp_path, small_blocks):
    rows = [{name: cell for name, cell in row.items() if name != "click"} for row in ROWS]
    rows[5]["age"] = "old"
    rows[200]["when"] = "noon"
    write_csv(tmp_path / "in-1.csv", rows[:150])
    with open(tmp_path / "in-1.csv", "a") as file:
        file.write("too,short\n")
    write_csv(tmp_path / "in-2.csv", rows[150:])
    counts = predict(mixed_run / "model", tmp_path / "in-*.csv", tmp_path / "out.csv", keep=["n"])
    output_rows = read_csv(tmp_path / "out.csv")
    assert (counts.read, counts.used, counts.rejected) == (301, 298, 3)
    assert output_rows.pop(150) == {
        "n": "",
        "probability": "",
        "reason": "the row does not have 10 cells",
    }
    assert [int(row["n"]) for row in output_rows] == list(range(300))
    assert output_rows[5]["reason"] == "'age' is not a number"
    expected = np.where(np.isin(np.arange(300), [5, 200]), np.nan, expected_scores)
    np.testing.assert_allclose(
        [float(row["probability"] or "nan") for row in output_rows], expected, atol=1e-5
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in-1.csv", "in-2.csv", "out.csv"]


def test_shards_sort_in_input_order(mixed_run, expected_scores, tmp_path, small_blocks):
    output = tmp_path / "parts.parquet"
    predict(mixed_run, write_csv(tmp_path / "in.csv", ROWS[:63]), output, keep=["n"], shards=True)
    assert len(list(output.iterdir())) > 1
    table = pd.read_parquet(output)
    assert table["n"].tolist() == [str(index) for index in range(63)]
    np.testing.assert_allclose(table["probability"], expected_scores[:63], atol=1e-5)


def test_a_kept_column_of_mixed_python_types_is_text_in_parquet(mixed_run, tmp_path):
    frame = pd.DataFrame(make_mixed_rows(5, seed=0))
    frame["note"] = [7, "x", 2.5, None, datetime.date(2027, 1, 2)]
    predict(mixed_run, frame, tmp_path / "out.parquet", keep=["note", "age"])
    table = pq.read_table(tmp_path / "out.parquet")
    assert table["note"].to_pylist() == ["7", "x", "2.5", "", "2027-01-02"]
    assert table["age"].to_pylist() == frame["age"].tolist()


def test_a_kept_avro_union_and_duration_are_text_in_parquet(hotel_run, tmp_path):
    rows = HISTORY.to_dict("records")
    duration = {"type": "fixed", "name": "Wait", "size": 12, "logicalType": "duration"}
    types = dict.fromkeys(rows[0], "string") | {
        "note": ["null", "long", "string"],
        "wait": ["null", duration],
    }
    fields = [{"name": name, "type": avro_type} for name, avro_type in types.items()]
    notes = [7, "x", None]
    waits = [struct.pack("<3I", 0, 2, 1500), None, struct.pack("<3I", 0, 0, 250)]
    records = [
        {name: str(value) for name, value in row.items()} | {"note": note, "wait": wait}
        for row, note, wait in zip(rows, notes, waits, strict=True)
    ]
    with open(tmp_path / "in.avro", "wb") as file:
        fastavro.writer(file, {"type": "record", "name": "Row", "fields": fields}, records)
    predict(hotel_run, tmp_path / "in.avro", tmp_path / "out.parquet", keep=["note", "wait"])
    table = pq.read_table(tmp_path / "out.parquet")
    assert table["note"].to_pylist() == ["7", "x", ""]
    assert table["wait"].to_pylist() == ["172801.5", "", "0.25"]
    assert table["probability"].null_count == 0


def test_a_failed_predict_leaves_the_earlier_output(mixed_run, tmp_path):
    path = write_csv(tmp_path / "in.csv", ROWS)
    (tmp_path / "out.csv").write_text("earlier")
    path.write_text(path.read_text() + '"open\n1,2\n')
    with pytest.raises(FfmError, match=r"^\S*in.csv has an unmatched quote.*them\.$"):
        predict(mixed_run, path, tmp_path / "out.csv")
    write_csv(path, ROWS)
    with pytest.raises(FfmError, match="also an input"):
        predict(mixed_run, path, path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FfmError, match="only a regular file"):
        predict(mixed_run, path, tmp_path / "pipe")
    assert (tmp_path / "out.csv").read_text() == "earlier"


@pytest.mark.parametrize(
    ("line_count", "message"),
    [(0, "holds no rows"), (1, "holds no rows"), (4, "None of the 3 rows can be scored")],
)
def test_predict_fails_and_leaves_the_earlier_output_if_it_scores_no_row(
    mixed_run, tmp_path, line_count, message
):
    path = write_csv(tmp_path / "in.csv", [row | {"age": "31 years"} for row in ROWS])
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:line_count]))
    (tmp_path / "out.csv").write_text("earlier")
    with pytest.raises(FfmError, match=message):
        predict(mixed_run, path, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "earlier"
