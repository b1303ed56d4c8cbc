"""Every interface gives a row the same score, for any column names and value representations.

Hypothesis generates a schema for each task, and a model is trained on it. It then draws rows for
that model, and a representation of each value. The expected score is that of the
SavedModel on the row alone, with its values in the signature's own types.
"""

import asyncio
import csv
import dataclasses
import datetime
import json
import random
from collections.abc import Callable
from decimal import Decimal

import apache_beam as beam
import grpc
import httpx
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from apache_beam.testing.util import assert_that
from deltalake import write_deltalake
from hypothesis import HealthCheck, Phase, find, given, settings
from hypothesis import strategies as st
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from ffm_model import load
from ffm_model.config.sections import normalize_name
from ffm_model.serving.app import App
from ffm_model.serving.rpc import make_server
from ffm_model.serving.service import Service
from pipelines import Score, explain, export, fit, predict, recommend
from tests.ffm_model.export.onnx.helpers import score_onnx

TOLERANCE = 1e-5
# ONNX cannot express hash buckets, so the schema of this task has none.
ONNX_TASK = "regression"
TIMES = [datetime.datetime(2027, 1, day, hour) for day, hour in ((4, 3), (5, 12), (9, 23))]


@dataclasses.dataclass
class ColumnType:
    """A field, some `values` in the signature's type, and their other representations.

    `json_forms` convert a value to one that JSON holds, and `python_forms` to any other object.
    The last of the `values` does not occur in training.
    """

    field: dict
    values: list
    json_forms: list[Callable] = dataclasses.field(default_factory=list)
    python_forms: list[Callable] = dataclasses.field(default_factory=list)


def split_tokens(text):
    return text.split("|")


def to_decimal(scale):
    return lambda value: round(Decimal(str(value)), scale)


def to_duration(unit):
    return lambda seconds: pd.Timedelta(seconds=seconds).as_unit(unit).to_timedelta64()


def to_utc(text):
    return pd.Timestamp(text, tz="UTC")


ID_FORMS = [int, float, "{}.0".format, " {} ".format], [np.uint8, to_decimal(9), str.encode]
NUMBER_FORMS = [lambda value: str(value).replace(".", ",")], [np.float32, to_decimal(3)]
COLUMN_TYPES = {
    "ids": ColumnType({"type": "categorical"}, ["7", "20", "100", "5"], *ID_FORMS),
    "hashed ids": ColumnType(
        {"type": "categorical", "hash_buckets": 9}, ["7", "8", "5"], *ID_FORMS
    ),
    "text": ColumnType(
        {"type": "categorical"}, ["São Paulo", "a,b", "東京", "new"], [], [str.encode]
    ),
    "booleans": ColumnType(
        {"type": "categorical"},
        ["true", "false", "true"],
        [json.loads, str.title, lambda text: int(json.loads(text))],
        [lambda text: np.bool_(json.loads(text))],
    ),
    "lists": ColumnType(
        {"type": "categorical", "separator": "|"},
        ["1|true", "2.5", "2.5|1", "1|9"],
        [split_tokens, lambda text: list(map(json.loads, split_tokens(text)))],
        [lambda text: np.array(split_tokens(text))],
    ),
    "weighted lists": ColumnType(
        {"type": "categorical", "separator": "|", "weighted": True},
        ["a:1|b:0.5", "b:2", "c:3"],
        [split_tokens],
    ),
    "bins": ColumnType(
        {"type": "numeric", "edges": [0.7, 2]}, [0.1, 0.7, 2.125, 1.125], *NUMBER_FORMS
    ),
    "values": ColumnType(
        {"type": "numeric", "encoding": "value"}, [1.125, -3.0, 0.1], *NUMBER_FORMS
    ),
    "number tokens": ColumnType(
        {"type": "numeric", "encoding": "token"}, [0.1, 2.0, 3.0], *NUMBER_FORMS
    ),
    "durations": ColumnType(
        {"type": "numeric", "binning": "quantile"},
        [30.0, 3600.0, 9e6, 45.0],
        [int],
        [*map(to_duration, ("s", "us", "ns")), lambda value: datetime.timedelta(seconds=value)],
    ),
    "times": ColumnType(
        {"type": "hour"},
        [time.isoformat() for time in TIMES],
        [lambda text: to_utc(text).timestamp(), lambda text: to_utc(text).value // 10**6],
        [datetime.datetime.fromisoformat, lambda text: to_utc(text).tz_convert("Asia/Tokyo")],
    ),
}


@st.composite
def draw_column_names(draw):
    """Maps each column type to a name. A schema has every kind of name."""
    stems = [
        "userId",
        "C14",
        "Page.URL",
        "ad slot",
        "año",
        "Größe",
        "価格",
        "class",
        "1st",
        "x-Id",
        "n",
    ]
    suffixes = st.text("aZ_9é", max_size=2)
    names = [stem + draw(suffixes) for stem in draw(st.permutations(stems))]
    assert len(set(map(normalize_name, names))) == len(COLUMN_TYPES)
    return dict(zip(COLUMN_TYPES, names, strict=True))


@st.composite
def draw_schema(draw):
    """Returns a schema with every field type, and each of its columns' types."""
    names = draw(draw_column_names())
    candidates = draw(st.sets(st.sampled_from(list(COLUMN_TYPES)[:-1]), max_size=3)) | {"ids"}
    fields = {
        names[key]: COLUMN_TYPES[key].field | {"candidate": key in candidates}
        for key in draw(st.permutations(list(COLUMN_TYPES)))
    }
    fields["Day Of Week"] = {"type": "weekday"}
    fields["Ids.Lists"] = {"cross": [names["ids"], names["lists"]]}
    fields["Position"] = {
        "type": draw(st.sampled_from(["categorical", "numeric"])),
        "training_only": True,
    }
    fields["Ids.Size"] = {"type": "numeric", "encoding": "value"}
    fields["Ids.Group"] = {"type": "categorical"}
    fields["Rate"] = {"aggregate": "mean", "by": [names["ids"], names["text"]]}
    fields["Recent"] = {"aggregate": "last", "of": names["ids"], "by": names["text"]}
    side_table = {"Id": [7, 100, 5], "Size": [1.5, None, -2.0], "Group": ["a", "b", "a"]}
    schema = {
        "label": "Label",
        "joins": {"Ids": {"path": side_table, "key": names["ids"], "table_key": "Id"}},
        "task": draw(st.sampled_from(["binary", "regression"])),
        "time": names["times"],
        "input": {"decimal": ","},
        "fields": fields,
    }
    if schema["task"] == ONNX_TASK:
        del fields[names["hashed ids"]]["hash_buckets"]
    return schema, {names[key]: column_type for key, column_type in COLUMN_TYPES.items()}


def convert_to_retrieval(schema):
    """Removes the label and its aggregate, and makes both parts of the cross describe the item."""
    fields = {name: field for name, field in schema["fields"].items() if name != "Rate"}
    for name in fields["Ids.Lists"]["cross"]:
        fields[name] = fields[name] | {"candidate": True}
    settings = {name: value for name, value in schema.items() if name != "label"}
    return settings | {"task": "retrieval", "fields": fields}


def train_model(schema, column_types, run):
    """Trains on rows whose label depends on every column."""
    rng = np.random.default_rng(0)
    row_count = 1500
    columns = {"Position": rng.integers(3, size=row_count)}
    logits = -0.5 * columns["Position"]
    for name, column_type in column_types.items():
        indices = rng.integers(len(column_type.values) - 1, size=row_count)
        columns[name] = [column_type.values[index] for index in indices]
        logits += indices - indices.mean()
    columns["Label"] = (rng.logistic(size=row_count) < logits).astype(int)
    if "label" not in schema:
        columns = pd.DataFrame(columns).query("Label == 1")
    model = "boosted" if schema["task"] == "regression" else "ffm"
    metrics = fit(
        schema, columns, run, model=model, k=2, epochs=3, l2=0.02, smooth=False, threads=1
    )
    assert metrics["model"].get("trees") != 0


class Interfaces:
    """Scores lists of rows, each a dict by column name, through each interface of one model."""

    def __init__(self, directory, column_types):
        self.column_types = column_types
        self.directory = directory
        self.run = directory / "run"
        self.predictor = load(self.run)
        self.schema = self.predictor.schema
        self.output = self.predictor.output
        self.saved_model = tf.saved_model.load(str(self.run / "model"))
        self.service = Service({"m": self.run}, 1, False)
        self.onnx_session = None
        if self.schema.task != "binary":  # Only that schema has hash buckets.
            export(self.run, directory / "model.onnx")
            self.onnx_session = onnxruntime.InferenceSession(directory / "model.onnx")

    def make_tensors(self, rows):
        tensors = {}
        for column, input_name in self.schema.input_names.items():
            missing = np.nan if column in self.schema.numeric_columns else ""
            values = [missing if row[column] is None else row[column] for row in rows]
            tensors[input_name] = tf.constant(values, tf.string if missing == "" else tf.float64)
        return tensors

    def score_saved_model(self, rows, signature="serving_default"):
        outputs = self.saved_model.signatures[signature](**self.make_tensors(rows))
        return outputs[self.output].numpy()

    def score_each_alone(self, rows):
        return np.ravel([self.score_saved_model([row]) for row in rows])

    def score_frame(self, frame):
        return np.asarray(self.predictor.predict(frame)[self.output])

    def score_input(self, data):
        predict(self.run, data, self.directory / "scores.parquet")
        return pq.read_table(self.directory / "scores.parquet")[self.output].to_numpy()

    def score_csv(self, rows):
        def format_value(value):
            return str(value).replace(".", ",") if isinstance(value, float) else value

        with open(self.directory / "rows.csv", "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter=";")
            writer.writerows([rows[0], *(map(format_value, row.values()) for row in rows)])
        return self.score_input(self.directory / "rows.csv")

    def score_json_lines(self, rows):
        (self.directory / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return self.score_input(self.directory / "rows.jsonl")

    def score_delta(self, rows):
        write_deltalake(self.directory / "table", pa.table(to_columns(rows[::-1])))
        write_deltalake(self.directory / "table", pa.table(to_columns(rows)), mode="overwrite")
        return self.score_input(self.directory / "table")

    def score_explain(self, rows):
        return [row[self.output] for row in explain(self.run, to_columns(rows), len(rows))["rows"]]

    def score_recommend(self, rows):
        """Takes each row as a context and as an item, and scores its pair with itself."""
        columns = to_columns(rows)
        indices = list(range(len(rows)))
        items = {name: columns.pop(name) for name in self.schema.candidate_columns}
        output = self.directory / "top.parquet"
        recommend(
            self.run,
            columns | {"context": indices},
            items | {"item": indices},
            output,
            top=len(rows),
        )
        pairs = pq.read_table(output).to_pandas()
        return pairs[pairs["context"] == pairs["item"]][self.output]

    def check_beam(self, rows, expected):
        output = self.output

        def check_scores(scored):
            scores = [row[output] for row in sorted(scored, key=lambda row: row["index"])]
            np.testing.assert_allclose(scores, expected, atol=TOLERANCE)

        with beam.Pipeline("FnApiRunner") as pipeline:
            indexed = [row | {"index": index} for index, row in enumerate(rows)]
            assert_that((pipeline | beam.Create(indexed) | Score(self.run)).scored, check_scores)

    async def score_rest(self, rows):
        """Returns the scores of one request, and of concurrent requests for one row each."""
        transport = httpx.ASGITransport(App(self.service))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:

            async def post(key, body):
                reply = await client.post("/v1/models/m:predict", json=body)
                assert reply.status_code == 200, reply.text
                return reply.json()[key]

            requests = [post("predictions", {"instances": [row]}) for row in rows]
            concurrent = np.ravel(await asyncio.gather(*requests))
            return await post("outputs", {"inputs": to_columns(rows)}), concurrent

    async def score_grpc(self, rows):
        server = make_server(self.service)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        inputs = {name: tf.make_tensor_proto(x) for name, x in self.make_tensors(rows).items()}
        options = [("grpc.enable_http_proxy", 0)]
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel:
            stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
            request = predict_pb2.PredictRequest(model_spec={"name": "m"}, inputs=inputs)
            reply = await stub.Predict(request, timeout=60)
        await server.stop(None)
        return tf.make_ndarray(reply.outputs[self.output])


def to_columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


@st.composite
def draw_rows(draw, column_types, min_size=1):
    """Returns rows in the signature's types, in JSON's, in any of Python's, and as a table."""
    row_count = draw(st.integers(min_size, min_size + 4))
    rows, json_rows, python_rows = ([{} for _ in range(row_count)] for _ in range(3))
    typed_columns = {}
    for name, column_type in column_types.items():
        json_forms = st.sampled_from([lambda value: value, *column_type.json_forms])
        all_forms = json_forms | st.sampled_from(column_type.python_forms or column_type.json_forms)
        for row, json_row, python_row in zip(rows, json_rows, python_rows, strict=True):
            value = row[name] = draw(st.sampled_from([*column_type.values, None]))
            json_row[name] = value and draw(json_forms)(value)
            python_row[name] = value and draw(all_forms)(value)
        convert = draw(st.sampled_from(column_type.python_forms or [str]))
        typed_columns[name] = pa.array([row[name] and convert(row[name]) for row in rows])
    return rows, json_rows, python_rows, pa.table(typed_columns)


def assert_equal_scores(expected, scores_by_interface):
    for interface, scores in scores_by_interface.items():
        np.testing.assert_allclose(scores, expected, atol=TOLERANCE, err_msg=interface)


def score_in_process(interfaces, rows, json_rows, python_rows, table):
    one_request, concurrent_requests = asyncio.run(interfaces.score_rest(json_rows))
    scores = {
        "SavedModel": interfaces.score_saved_model(rows),
        "explain signature": interfaces.score_saved_model(rows, "explain"),
        "each row alone": np.ravel([interfaces.score_frame(to_columns([r])) for r in python_rows]),
        "mapping": interfaces.score_frame(to_columns(python_rows)),
        "pandas objects": interfaces.score_frame(pd.DataFrame(python_rows, dtype=object)),
        "pandas": interfaces.score_frame(table.to_pandas()),
        "Arrow": interfaces.score_frame(table),
        "Polars": interfaces.score_frame(pl.from_arrow(table)),
        "REST": one_request,
        "REST, batched by the server": concurrent_requests,
        "gRPC": asyncio.run(interfaces.score_grpc(rows)),
    }
    if interfaces.onnx_session:
        scores["ONNX"] = score_onnx(interfaces.onnx_session, interfaces.schema, rows)
    return scores


def score_with_commands(interfaces, rows, json_rows, python_rows, table):
    return {
        "CSV": interfaces.score_csv(rows),
        "JSON Lines": interfaces.score_json_lines(json_rows),
        "Parquet": interfaces.score_input(table),
        "Delta": interfaces.score_delta(rows),
        "a frame in a Beam job": interfaces.score_input(to_columns(python_rows)),
        "explain": interfaces.score_explain(python_rows),
        "recommend": interfaces.score_recommend(python_rows),
    }


def generate(strategy, condition):
    """Returns a repeatable example that meets the condition, without shrinking it."""
    return find(
        strategy, condition, random=random.Random(0), settings=settings(phases=[Phase.generate])
    )


@pytest.fixture(
    scope="module",
    params=[
        "binary",
        "regression",
        *(pytest.param(task, marks=pytest.mark.slow) for task in ("tweedie", "retrieval")),
    ],
)
def interfaces(request, tmp_path_factory):
    drawn_task = "binary" if request.param == "binary" else ONNX_TASK

    def is_suitable(example):
        schema, _ = example
        candidates = [field for field in schema["fields"].values() if field.get("candidate")]
        return schema["task"] == drawn_task and len(candidates) > 2

    schema, column_types = generate(draw_schema(), is_suitable)
    if request.param == "retrieval":
        schema = convert_to_retrieval(schema)
    directory = tmp_path_factory.mktemp(request.param)
    train_model(schema | {"task": request.param}, column_types, directory / "run")
    return Interfaces(directory, column_types)


@settings(max_examples=20, suppress_health_check=[HealthCheck.too_slow])
@given(data=st.data())
def test_a_row_has_one_score_in_every_interface_and_in_any_batch(interfaces, data):
    batch = data.draw(draw_rows(interfaces.column_types))

    assert_equal_scores(interfaces.score_each_alone(batch[0]), score_in_process(interfaces, *batch))


def test_commands_and_beam_give_the_same_scores(interfaces):
    def has_distinct_rows(batch):
        return len({tuple(row.values()) for row in batch[0]}) == len(batch[0])

    batch = generate(draw_rows(interfaces.column_types, min_size=16), has_distinct_rows)
    rows, _, python_rows, _ = batch
    expected = interfaces.score_each_alone(rows)

    assert np.std(expected) > 0.05
    assert_equal_scores(expected, score_with_commands(interfaces, *batch))
    interfaces.check_beam(python_rows, expected)
