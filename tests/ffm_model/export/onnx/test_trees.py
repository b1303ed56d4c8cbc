import numpy as np
import tensorflow as tf

from ffm_model.export.onnx.batch import FeatureGroup, OnnxBatch
from ffm_model.export.onnx.trees import score_trees
from ffm_model.models import trees
from tests.ffm_model.export.onnx.helpers import compile_graph
from tests.ffm_model.models.helpers import make_random_trees


def test_padded_trees_with_no_fields_or_keys_read_only_the_logit(tmp_path):
    rng = np.random.default_rng(0)
    stored = make_random_trees([3] * 4, rng)
    stored |= {"bias": np.float32(0.3), "training_bias": np.float32(0.1)}
    stored |= {name: stored[name][:0] for name in ("tree_fields", "key_fields")}
    stored["split_inputs"][:] = 0
    stored["split_thresholds"][0] = trees.MAX_INPUT
    stored["split_thresholds"][1:5, 3:] = trees.MAX_INPUT
    logits = np.float32([-100, 100, *rng.normal(0, 0.5, 50)])
    indices = np.zeros((4, len(logits)), np.int64)

    def build(logits):
        batch = OnnxBatch(FeatureGroup([0], logits.cast(np.int64)), [])
        return score_trees(stored, [3] * 4, logits, batch)

    sums = compile_graph(tmp_path, build, logits=np.float32)(logits=logits)

    expected = trees.score_trees(stored, logits, indices, tf.cast(indices, tf.uint8)).numpy()
    assert expected.std() > 0.01
    np.testing.assert_allclose(sums, expected, atol=1e-6)
