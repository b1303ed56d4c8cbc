"""`Preprocess`, `Score` and the `transform` directory, used from Beam and tf.Transform."""

import json
import typing
from pathlib import Path

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
import tensorflow_transform as tft
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.test_stream import TestStream as Stream
from apache_beam.testing.util import assert_that, equal_to

from pipelines import FfmError, Preprocess, Score, predict, preprocess, train
from pipelines.runtime.jobs import JobLauncher
from tests.helpers import (
    load_features,
    make_mixed_rows,
    read_named_rows,
    read_record_rows,
    write_csv,
)
from tests.retraining_deployment import SCHEMA, make_day_rows

ROWS = [
    {name: np.asarray(cell).item() for name, cell in row.items()} for row in make_day_rows(1, 600)
]
ELEMENT_TYPES = {
    "dicts": lambda rows: rows,
    "Rows": lambda rows: [beam.Row(**row) for row in rows],
    "RecordBatches": lambda rows: pa.Table.from_pylist(rows).to_batches(250),
}


def get_row_counters(result):
    actual = result.metrics().query(beam.metrics.MetricsFilter().with_namespace("ffm"))["counters"]
    names = ("rows_read", "rows_used", "rows_rejected")
    return [
        sum(counter.result for counter in actual if counter.key.metric.name == name)
        for name in names
    ]


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    paths = write_csv(directory / "t.csv", ROWS[:500]), write_csv(directory / "v.csv", ROWS[500:])
    preprocess(SCHEMA, paths[0], directory / "run", paths[1])
    train(directory / "run", l2=0.02)
    return directory / "run"


@pytest.mark.parametrize("element_type_name", ELEMENT_TYPES)
def test_preprocess_gives_the_records_that_files_give(element_type_name, reference_run, tmp_path):
    pipeline = beam.Pipeline(FnApiRunner())
    splits = {"train": [*ROWS[:500], ROWS[0] | {"y": 7}], "valid": ROWS[500:]}
    rows = {
        split: pipeline | split >> beam.Create(ELEMENT_TYPES[element_type_name](split_rows))
        for split, split_rows in splits.items()
    }
    result = rows | Preprocess(SCHEMA, tmp_path / "run")
    assert_that(result.rejected | beam.Map(lambda row: row["value"]), equal_to(["7"]))
    assert get_row_counters(pipeline.run()) == [601, 600, 1]
    for split in splits:
        actual, expected = (
            sorted(read_record_rows(run, split)) for run in (tmp_path / "run", reference_run)
        )
        assert actual == expected
    assert not list((tmp_path / "run").glob(".unfinished*"))


def test_one_collection_is_held_out_from_and_can_be_trained_on(tmp_path, caplog):
    twice = pa.Table.from_pylist(ROWS).to_batches() * 2
    with beam.Pipeline(FnApiRunner()) as pipeline:
        pipeline | beam.Create(twice) | Preprocess(SCHEMA, tmp_path / "run")
    assert "type hint" not in caplog.text
    assert len(read_named_rows(tmp_path / "run", "valid")) == pytest.approx(120, abs=30)
    assert train(tmp_path / "run", l2=0.02)["rows"]["used"] == 1200


def test_building_a_pipeline_creates_no_files(tmp_path):
    beam.Pipeline(FnApiRunner()) | beam.Create(ROWS[:2]) | Preprocess(SCHEMA, tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_pipeline_that_fails_leaves_the_earlier_run(reference_run):
    before = (reference_run / "records/manifest.json").read_bytes()
    with pytest.raises(FfmError, match="no 'user'"), beam.Pipeline(FnApiRunner()) as pipeline:
        pipeline | beam.Create([{"y": 1, "item": "i", "x": 1}]) | Preprocess(SCHEMA, reference_run)
    assert (reference_run / "records/manifest.json").read_bytes() == before


def as_dicts(element):
    if isinstance(element, pa.RecordBatch):
        return element.to_pylist()
    return [element if isinstance(element, dict) else element._asdict()]


@pytest.mark.parametrize("element_type_name", ELEMENT_TYPES)
def test_score_gives_predicts_scores_and_rejects_with_a_reason(element_type_name, reference_run):
    rows = [row | {"x": str(row["x"])} for row in ROWS[:300]]
    scores = predict(reference_run, pd.DataFrame(rows))["probability"].tolist()
    pipeline = beam.Pipeline(FnApiRunner())
    bad = rows[0] | {"x": "many"}
    result = (
        pipeline
        | beam.Create(ELEMENT_TYPES[element_type_name]([*rows, bad]))
        | Score(reference_run)
    )
    expected = [row | {"probability": score} for row, score in zip(rows, scores, strict=True)]
    assert_that(result.scored | "a" >> beam.FlatMap(as_dicts), equal_to(expected), "scored")
    rejected = equal_to([bad | {"reason": "'x' is not a number"}])
    assert_that(result.rejected | "b" >> beam.FlatMap(as_dicts), rejected, "rejected")
    assert get_row_counters(pipeline.run()) == [301, 300, 1]


class Impression(typing.NamedTuple):
    user: str
    item: str
    x: float


def test_score_keeps_windows_timestamps_and_the_rows_schema(reference_run):
    def describe_element(row, time=beam.DoFn.TimestampParam, window=beam.DoFn.WindowParam):
        return row.x, float(time), float(window.start), 0 < row.probability < 1

    with beam.Pipeline(FnApiRunner()) as pipeline:
        scored, _ = (
            pipeline
            | beam.Create([5.0, 65.0, 70.0])
            | beam.Map(
                lambda x: beam.window.TimestampedValue(Impression("u1", "i1", x), x)
            ).with_output_types(Impression)
            | beam.WindowInto(beam.window.FixedWindows(60))
            | Score(reference_run)
        )
        fields = beam.typehints.schemas.named_fields_from_element_type(scored.element_type)
        assert [name for name, _ in fields] == ["user", "item", "x", "probability"]
        expected = [(5, 5, 0, True), (65, 65, 60, True), (70, 70, 60, True)]
        assert_that(scored | beam.Reshuffle() | beam.Map(describe_element), equal_to(expected))


def test_score_takes_an_unbounded_stream(reference_run):
    stream = Stream().add_elements(ROWS[:2]).advance_watermark_to(60).add_elements(ROWS[2:3])
    options = beam.options.pipeline_options.PipelineOptions(streaming=True)
    with beam.Pipeline("BundleBasedDirectRunner", options) as pipeline:
        scored, _ = pipeline | stream.advance_watermark_to_infinity() | Score(reference_run)
        times = scored | beam.Map(lambda _, time=beam.DoFn.TimestampParam: max(0, float(time)))
        assert_that(times, equal_to([0, 0, 60]))


def test_the_transform_directory_takes_raw_columns_and_gives_the_records(mixed_run):
    output = tft.TFTransformOutput(str(mixed_run / "transform"))
    rows = make_mixed_rows(600, seed=1, with_edge_cases=True)
    spec = output.raw_feature_spec()
    raw = {
        name: tf.constant([str(row[name]) for row in rows])
        if feature.dtype == tf.string
        else tf.constant([float(str(row[name]) or "nan") for row in rows], feature.dtype)
        for name, feature in spec.items()
    }
    actual = output.transform_raw_features(raw)
    assert actual.keys() == output.transformed_feature_spec().keys()
    stored = read_record_rows(mixed_run, "valid")
    assert actual["ids"].to_list() == [[i for _, i, _ in row] for row in stored]
    np.testing.assert_array_equal(actual["values"].flat_values, [x for r in stored for *_, x in r])
    tokens = load_features(mixed_run).fields["genres"].tokens.to_pylist()
    assert output.vocabulary_by_name("genres") == [token.encode() for token in tokens]
    assert output.vocabulary_size_by_name("slot") == 4


def test_a_vocabulary_keeps_line_breaks_and_a_float32_stays_in_its_bin(tmp_path):
    rows = [{"y": i % 2, "c/d": ["a\nb", "c"][i % 2], "x": 0.7} for i in range(40)]
    schema = {
        "label": "y",
        "fields": {"c/d": "categorical", "x": {"type": "numeric", "edges": [0.7]}},
    }
    path = write_csv(tmp_path / "d.csv", rows)
    preprocess(schema, path, tmp_path / "run", path)
    output = tft.TFTransformOutput(str(tmp_path / "run/transform"))
    assert output.vocabulary_by_name("c/d") == [b"a\nb", b"c"]
    actual = output.transform_raw_features({"c/d": tf.constant(["a\nb"]), "x": tf.constant([0.7])})
    assert actual["ids"].numpy().tolist() == [
        [i for _, i, _ in read_record_rows(tmp_path / "run")[0]]
    ]


@pytest.fixture
def graph_sizes(monkeypatch):
    """The size of each job's graph."""
    sizes = []
    run = FnApiRunner.run_via_runner_api

    def record_size(runner, proto, options):
        sizes.append(proto.ByteSize())
        return run(runner, proto, options)

    monkeypatch.setattr(FnApiRunner, "run_via_runner_api", record_size)
    return sizes


def test_preprocess_is_one_job_whose_graph_does_not_grow(tmp_path, graph_sizes, small_blocks):
    for number in range(12):
        write_csv(tmp_path / f"{number:02}.csv", ROWS[50 * number :][:50])
    for pattern in ("00.csv", "*.csv"):
        preprocess(SCHEMA, tmp_path / pattern, tmp_path / "run")
    few, many = graph_sizes
    assert many == pytest.approx(few, abs=400)


def test_a_retraining_run_with_a_baseline_is_three_jobs_and_leaves_no_pickle(
    deployment, graph_sizes, monkeypatch
):
    formats = set()
    run = JobLauncher.run

    def run_and_inspect(jobs, *args):
        result = run(jobs, *args)
        for path in Path(jobs.scratch.directory).iterdir():
            data = path.read_bytes()
            formats.add("arrow" if data[:4] == b"\xff" * 4 else json.loads(data) and "json")
        return result

    monkeypatch.setattr(JobLauncher, "run", run_and_inspect)
    deployment.write(4)
    deployment.configure(rebuild_every_days=1)
    assert deployment.retrain(4).rival_metrics
    assert (len(graph_sizes), formats) == (3, {"arrow", "json"})
