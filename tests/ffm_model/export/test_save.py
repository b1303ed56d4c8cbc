import json
import shutil
import subprocess
import sys

import numpy as np
import tensorflow as tf

from ffm_model.config.settings import Settings
from ffm_model.storage.records import read_manifest
from ffm_model.training.dataset import Dataset
from ffm_model.training.loop import TrainingLoop
from tests.helpers import (
    MIXED_SCHEMA,
    compute_naive_logit,
    make_mixed_rows,
    make_raw_tensors,
    read_record_rows,
)

SCORE_WITH_ONLY_TENSORFLOW = """
import json, sys
import tensorflow as tf
serve = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
specs = serve.structured_input_signature[1]
inputs = {name: tf.constant(x, specs[name].dtype) for name, x in json.load(sys.stdin).items()}
assert not {"ffm_model", "pipelines", "schemas", "tensorflow_transform"} & set(sys.modules)
print(json.dumps(serve(**inputs)["probability"].numpy().tolist()))
"""


def test_a_standalone_model_on_raw_rows_equals_the_trainer_on_their_records(mixed_run, tmp_path):
    settings = Settings(epochs=4, l2=0.02)
    data = Dataset(str(mixed_run), read_manifest(str(mixed_run)), settings)
    weights = TrainingLoop(data, settings).run().state.weights
    logits = [compute_naive_logit(weights, row, 9) for row in read_record_rows(mixed_run, "valid")]
    assert np.std(logits) > 0.5

    shutil.copytree(mixed_run / "model", tmp_path / "model")
    raw = make_raw_tensors(MIXED_SCHEMA, make_mixed_rows(600, seed=1, with_edge_cases=True))
    columns = {name: tensor.numpy().tolist() for name, tensor in raw.items()}
    # The copy must not read any file of the original run.
    moved_run = mixed_run.rename(mixed_run.with_name("moved"))
    try:
        process = subprocess.run(
            [sys.executable, "-c", SCORE_WITH_ONLY_TENSORFLOW, "model"],
            input=json.dumps(columns, default=bytes.decode),
            cwd=tmp_path, capture_output=True, text=True, check=True,
        )  # fmt: skip
    finally:
        moved_run.rename(mixed_run)
    np.testing.assert_allclose(json.loads(process.stdout), tf.sigmoid(logits), atol=1e-5)


def test_the_graph_needs_neither_xla_nor_python(mixed_run):
    graph = (mixed_run / "model/saved_model.pb").read_bytes()
    assert b"PyFunc" not in graph
    assert b"_XlaMustCompile\x12\x02(\x01" not in graph
