import json

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2

from ffm_model.export.model import Model
from pipelines import fit
from pipelines.demo.synthetic import ClickLog
from tests.helpers import MIXED_SCHEMA, make_mixed_rows, make_raw_tensors, write_csv


@pytest.fixture(scope="module")
def mixed_model(mixed_run):
    return tf.saved_model.load(mixed_run / "model")


def test_the_default_signature_takes_any_batch_size(mixed_model):
    serve = mixed_model.signatures["serving_default"]
    raw = make_raw_tensors(MIXED_SCHEMA, make_mixed_rows(50, seed=2, with_edge_cases=True))
    expected = serve(**raw)["probability"].numpy()
    for indices in (np.arange(0), np.arange(1), np.arange(20_000) % 50):
        outputs = serve(**{name: tf.gather(tensor, indices) for name, tensor in raw.items()})
        np.testing.assert_allclose(outputs["probability"], expected[indices], atol=1e-6)


def test_every_signature_runs_its_warmup_request(mixed_run, mixed_model):
    path = mixed_run / "model/assets.extra/tf_serving_warmup_requests"
    names = set()
    for record in tf.data.TFRecordDataset(str(path)).as_numpy_iterator():
        request = prediction_log_pb2.PredictionLog.FromString(record).predict_log.request
        inputs = {name: tf.constant(tf.make_ndarray(x)) for name, x in request.inputs.items()}
        names.add(request.model_spec.signature_name)
        outputs = mixed_model.signatures[request.model_spec.signature_name](**inputs)
        float_outputs = [output for output in outputs.values() if output.dtype.is_floating]
        assert float_outputs and all(np.isfinite(output).all() for output in float_outputs)
    assert names == set(mixed_model.signatures)


def test_explain_and_rank_equal_the_default_signature(mixed_model):
    signatures = mixed_model.signatures
    candidate_columns = ("genres", "price", "item id")
    rows = make_mixed_rows(40, seed=5, with_edge_cases=True)
    rows = [rows[0] | {column: row[column] for column in candidate_columns} for row in rows]
    raw = make_raw_tensors(MIXED_SCHEMA, rows)
    expected = signatures["serving_default"](**raw)["probability"].numpy()
    assert expected.std() > 0.005

    terms = signatures["explain"](**raw)["terms"]
    np.testing.assert_allclose(tf.sigmoid(tf.reduce_sum(terms, axis=1)), expected, atol=1e-6)

    item_inputs = signatures["candidate_vector"].structured_input_signature[1]
    context = {name: tensor[:1] for name, tensor in raw.items() if name not in item_inputs}
    ranked = signatures["rank"](**raw | context)["probability"]
    np.testing.assert_allclose(ranked, expected, atol=1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError):
        signatures["rank"](**raw)


def test_a_pruned_half_model_ranks_with_numbers_only_in_the_context(tmp_path):
    log = ClickLog((30, 20, 8, 5), num_numeric=2)
    schema = log.schema()
    schema["fields"]["n2"] = {"type": "numeric", "encoding": "value"}
    schema["fields"] |= {name: {"type": "categorical", "candidate": True} for name in ("c1", "c3")}
    log.write_csv(tmp_path / "d.csv", 4000, seed=0)
    fit(schema, tmp_path / "d.csv", tmp_path / "run", l2=0.02, prune=0.05, half=True)
    model = Model(str(tmp_path / "run/model"))
    columns = log.draw_rows(60, seed=1)[0].drop_columns("click").to_pydict()
    columns["c1"][:3] = "", "unseen", f" {columns['c1'][3]} "
    columns["n1"][0] = 3
    columns["n2"][0] = 7
    request = {
        name: values if name in ("c1", "c3") else values[:1] for name, values in columns.items()
    }
    broadcast = {name: values * (60 // len(values)) for name, values in request.items()}

    expected = model.call("serving_default", broadcast)["probability"]
    assert expected.std() > 0.01
    np.testing.assert_allclose(model.call("rank", request)["probability"], expected, atol=1e-6)
    terms = model.call("explain", broadcast)["terms"]
    np.testing.assert_allclose(tf.sigmoid(terms.sum(axis=1)), expected, atol=1e-6)
    assert model.call("rank", request | {"c1": [], "c3": []})["probability"].shape == (0,)
    for mismatched in ({"n1": [3] * 60, "n2": [7] * 60}, {"c2": broadcast["c2"]}, {"c3": ["a"]}):
        with pytest.raises(tf.errors.InvalidArgumentError):
            model.call("rank", request | mismatched)
    with pytest.raises(tf.errors.InvalidArgumentError):
        model.call("serving_default", broadcast | {"n1": [3], "n2": [7]})


def test_a_schema_with_no_text_column_is_served(tmp_path):
    rows = [{"y": i % 2, "x": i % 2 * 5} for i in range(200)]
    schema = {"label": "y", "fields": {"x": "numeric"}}
    fit(schema, write_csv(tmp_path / "d.csv", rows), tmp_path / "run", l2=0.02)
    serve = tf.saved_model.load(tmp_path / "run/model").signatures["serving_default"]
    low, high = serve(**make_raw_tensors(schema, rows[:2]))["probability"]
    assert low < 0.2 and high > 0.8


def test_text_columns_with_unusual_names_are_served_under_their_stored_names(tmp_path):
    valid_names = ["emp.var.rate", "x-y", "0"]
    other_names = ["class", "self", "a.b", "a_b", "A", "a", "two words", "年龄", "Page.URL"]
    columns = [*valid_names, *other_names, "userId"]
    schema = {"label": "y", "fields": dict.fromkeys(columns, "categorical")}
    rows = [{"y": i % 2} | dict.fromkeys(columns, "z") | {"a_b": i % 2} for i in range(200)]
    fit(schema, write_csv(tmp_path / "d.csv", rows), tmp_path / "run", l2=0.02)
    directory = tmp_path / "run/model"

    input_names = json.loads((directory / "assets.extra/ffm.json").read_text())["input_names"]
    assert [input_names[column] for column in valid_names] == valid_names
    graph = saved_model_pb2.SavedModel.FromString((directory / "saved_model.pb").read_bytes())
    graph_inputs = graph.meta_graphs[0].signature_def["serving_default"].inputs
    assert set(graph_inputs) == set(input_names.values())

    serve = tf.saved_model.load(directory).signatures["serving_default"]
    probabilities = serve(**make_raw_tensors(schema, rows[:2]))["probability"]
    assert probabilities[0] < 0.2 and probabilities[1] > 0.8
    # TensorFlow lower-cases input names, which `Model` must map back to their columns.
    request = {column: [str(row[column]) for row in rows[:2]] for column in columns}
    outputs = Model(str(directory)).call("serving_default", request)
    np.testing.assert_allclose(outputs["probability"], probabilities, atol=1e-6)
