"""Commands on files in each input format."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from ffm_model.export.model import Model
from pipelines import evaluate, fit, init, predict, preprocess
from tests.helpers import read_blocks, read_csv, read_named_rows, read_record_rows
from tests.pipelines.readers.event_log import EVENT_SCHEMA, FLAT_SCHEMA, write_every_format
from tests.pipelines.readers.writers import write_text


@pytest.fixture(scope="module")
def decimal_comma_run(tmp_path_factory):
    """A model that was trained on decimal commas, in which an `x` over 1,000 is a click."""
    directory = tmp_path_factory.mktemp("decimal_comma")
    lines = "".join(f"0;u;{n},50\n1;u;1.{n:03}\n" for n in range(1, 300))
    fit(
        FLAT_SCHEMA,
        write_text(directory / "t", "y;a;x\n" + lines),
        directory / "run",
        l2=0.02,
        epochs=5,
    )
    return directory / "run"


def test_one_table_gives_the_same_records_from_csv_json_and_avro(tmp_path, small_blocks):
    write_every_format(tmp_path)
    paths = [tmp_path / name for name in ("a.csv", "a.jsonl", "deflate.avro")]
    preprocess(EVENT_SCHEMA, paths, tmp_path / "run", tmp_path / "a.csv")
    csv_records = read_record_rows(tmp_path / "run", "valid")
    assert len(csv_records) == 300
    assert sorted(read_record_rows(tmp_path / "run")) == sorted(csv_records * 3)


def test_the_decimal_mark_of_training_is_used_in_scoring(decimal_comma_run, tmp_path):
    ambiguous = write_text(tmp_path / "b", "a;x\nu;1.234\n")
    predict(decimal_comma_run, ambiguous, tmp_path / "o.csv")
    assert float(read_csv(tmp_path / "o.csv")[0]["probability"]) > 0.8
    assert predict(decimal_comma_run, {"a": ["u"], "x": ["1.234"]})["probability"][0] > 0.8


def test_kept_columns_keep_their_types_in_parquet(decimal_comma_run, tmp_path):
    columns = {"n": [2**60, None], "t": pd.to_datetime([0, 1]), "r": [{"k": [1]}, None]}
    table = pa.table(columns | {"a": ["u", "v"], "x": [1.5, 2]})
    pq.write_table(table, tmp_path / "a")
    predict(decimal_comma_run, tmp_path / "a", tmp_path / "o.parquet", keep=["n", "t", "r", "x"])
    kept = pq.read_table(tmp_path / "o.parquet").drop_columns(["probability", "reason"])
    assert kept == table.select(["n", "t", "r", "x"])
    text = write_text(tmp_path / "b", "a,x,n\nu,1,007\n")
    predict(decimal_comma_run, [tmp_path / "a", text], tmp_path / "o.parquet", keep=["n"])
    assert pq.read_table(tmp_path / "o.parquet")["n"].to_pylist() == [str(2**60), "", "007"]


def test_scoring_reports_fields_that_are_far_more_missing_or_unseen(
    decimal_comma_run, tmp_path, caplog
):
    path = write_text(tmp_path / "a", "y,a,x\n" + "1,new,\n0,u,5\n0,u,5\n0,new,5\n" * 20)
    actual = [
        (value["field"], value["kind"], value["share"])
        for value in evaluate(decimal_comma_run, path)["gaps"]
    ]
    assert actual == [("x", "missing", 0.25), ("a", "unseen", 0.5)]
    caplog.clear()
    predict(decimal_comma_run, {"a": ["u"] * 50, "x": [5] * 50})
    assert "unseen" not in caplog.text
    predict(decimal_comma_run, path, tmp_path / "o.csv")
    assert "'a' is unseen in 50% of the rows, against 0% in training" in caplog.text


def test_libffm_files_train_unchanged_and_are_served_in_the_same_format(tmp_path):
    lines = [f"{1 if i % 2 else -1} 0:{i % 2}:1 3:7:0.5 3:{8 + i % 3}:2" for i in range(300)]
    path = write_text(tmp_path / "d.ffm", "\n".join(lines))
    fit(yaml.safe_load(init(path, "label")), path, tmp_path / "run", k=4, l2=0.02)
    assert evaluate(tmp_path / "run", path)["auc"] == 1
    cells = {"0": ["0:1", "1:1"], "3": ["7:0.5 8:2"] * 2}
    low, high = Model(str(tmp_path / "run/model")).call("serving_default", cells)["probability"]
    assert low < 0.2 and high > 0.8


AVAZU_HEADER = (
    "id,click,hour,C1,banner_pos,site_id,site_domain,site_category,app_id,app_domain,app_category,"
    "device_id,device_ip,device_model,device_type,device_conn_type,C14,C15,C16,C17,C18,C19,C20,C21\n"
)
# Each data set's header, and its row for a label.
EXAMPLE_FORMATS = {
    "criteo": ("", lambda y: f"{y}\t" + "\t5" * 12 + "\t7" * 25 + "\t68fd1e64"),
    "avazu": (AVAZU_HEADER, lambda y: f"9,{y},14102113" + ",7" * 20 + ",79"),
    "adult": ("|title\n", lambda y: "1, " * 13 + f"Peru, {['<=50K.', '>50K'][y]}"),
    "movielens": (
        "userId,movieId,rating,timestamp,title,genres\n",
        lambda y: f'1,2,{3.0 + y},964982703,"Up, Down (1995)",Comedy',
    ),
}


def write_example_data(tmp_path, name):
    """Returns the paths of an example schema and of 40 rows in its data set's format."""
    header, format_row = EXAMPLE_FORMATS[name]
    text = header + "\n".join(format_row(index % 2) for index in range(40))
    schema_path = Path(__file__).parents[2] / "schemas" / "examples" / f"{name}.yaml"
    return schema_path, write_text(tmp_path / name, text)


@pytest.mark.parametrize(
    ("name", "last_token", "time"),
    [
        ("criteo", "68fd1e64", None),
        ("avazu", "79", "2014-10-21T13:00Z"),
        ("adult", "Peru", None),
    ],
)
def test_an_example_schema_reads_its_published_format(tmp_path, name, last_token, time):
    schema_path, path = write_example_data(tmp_path, name)
    [block] = [block.decoded.block for block in read_blocks(path, schema_path)]
    assert block.labels.tolist() == [0, 1] * 20
    assert last_token in [column[0].as_py().strip() for column in block.get_text_columns()]
    if time:
        assert block.extras["times"][0] == pd.Timestamp(time).timestamp()


def test_the_movielens_example_schema_is_preprocessed(tmp_path):
    schema_path, path = write_example_data(tmp_path, "movielens")
    manifest = preprocess(schema_path, path, tmp_path / "run", path)
    assert (manifest.rows.used, manifest.splits["train"].positive_rate) == (80, 0.5)
    assert "weekday=Sunday" in read_named_rows(tmp_path / "run")[0]
