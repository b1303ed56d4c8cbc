"""Compares the ONNX encoder and each family with the TensorFlow ones, on random weights."""

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from ffm_model.config.features import Features, FieldFeatures, pack_cross_tokens
from ffm_model.config.registry import FAMILIES
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.decoding.pack import pack_tensors
from ffm_model.export.onnx.encoder import OnnxEncoder
from ffm_model.export.onnx.families import build_logits
from ffm_model.export.onnx.sample import generate_rows
from ffm_model.models.families.base import create_family
from ffm_model.models.field_major import FieldMajorBatch
from pipelines.preprocessing.features.graph import Encoder
from tests.ffm_model.export.onnx.helpers import compile_graph
from tests.ffm_model.models.helpers import make_random_weights

ROW_COUNT = 300
TOKENS = FieldFeatures(pa.array(["7", "São Paulo", "a:b", "true"]), scale=0.5)
CROSSED = FieldFeatures(pack_cross_tokens([[2, 3, 0, 1, 5], [2, 2, 3, 1, 0]]))
FIELDS = {
    "tags": ({"type": "categorical", "separator": "|", "brackets": True}, TOKENS),
    "bins": ("numeric", FieldFeatures(edges=(-1.0, 0.1, 3.0))),
    "city": ("categorical", TOKENS),
    "value": ({"type": "numeric", "encoding": "value"}, FieldFeatures(center=3, scale=2)),
    "words": ({"type": "categorical", "separator": ";", "weighted": True}, TOKENS),
    "slot": ({"type": "numeric", "encoding": "token"}, FieldFeatures(pa.array([0.0, 1e-7]))),
    "hour": ("hour", FieldFeatures()),
    "flag": ("categorical", FieldFeatures(pa.array(["1", "0"]))),
    "weekday": ("weekday", FieldFeatures()),
    "one_bin": ("numeric", FieldFeatures()),
    "empty": ("categorical", FieldFeatures()),
    "city_bins": ({"cross": ["city", "bins"]}, CROSSED),
    "tags_city": ({"cross": ["tags", "city"]}, CROSSED),
    "empty_cross": ({"cross": ["empty", "hour"]}, FieldFeatures(pa.array([], pa.binary()))),
}
# Each is the fields, the settings, and the pairs that pruning kept.
VARIANTS = {name: (list(FIELDS), {"model": name}, None) for name in FAMILIES} | {
    "pruned": (list(FIELDS), {"half": True}, [(0, 0), (0, 2), (1, 13), (1, 3), (4, 12)]),
    "no pairs": (["bins", "city"], {}, []),
    "odd field count": (["city", "bins", "slot", "flag", "value"], {}, None),
    "one field": (["city"], {}, None),
    "one list": (["words"], {"model": "deepfm"}, None),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_the_exported_graphs(tmp_path, variant):
    names, settings, pairs = VARIANTS[variant]
    fields = {name: FIELDS[name][0] for name in names}
    schema = Schema.load({"label": "y", "time": "ts", "fields": fields})
    features = Features(schema, {name: FIELDS[name][1] for name in names})
    family = create_family(schema, features.sizes.tolist(), Settings(**settings), pairs)
    weights = make_random_weights(family, np.random.default_rng(0))
    stored = {name: np.asarray(array) for name, array in family.store(weights).items()}
    rows = generate_rows(features, {}, ROW_COUNT)
    columns = {name: rows[name].to_numpy().copy() for name in rows.column_names}
    if "slot" in columns:
        columns["slot"][:2] = [-0.0, -np.nan]
        columns["flag"][:2] = ["TRUE", "false"]

    def build(**inputs):
        encoder = OnnxEncoder(inputs[rows.column_names[0]].graph, features, inputs)
        return build_logits(family, stored, encoder.encode())

    score = compile_graph(tmp_path, build, **{name: x.dtype for name, x in columns.items()})
    encoded = Encoder(features)(
        pack_tensors({n: tf.constant(x) for n, x in columns.items()}, schema)
    )
    flat = {name: tf.reshape(getattr(x, "flat_values", x), [-1]) for name, x in encoded.items()}
    variables = {name: tf.Variable(array) for name, array in stored.items()}
    expected = family.serve(variables, FieldMajorBatch.from_encoded(flat, len(names))).numpy()

    assert expected.std() > 0.01
    for row_count in (ROW_COUNT, 1, 0):
        logits = score(**{name: column[:row_count] for name, column in columns.items()})
        np.testing.assert_allclose(logits, expected[:row_count], rtol=1e-5, atol=1e-5)
