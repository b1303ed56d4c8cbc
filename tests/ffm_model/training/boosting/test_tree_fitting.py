"""The stored trees, against LightGBM's own predictions."""

import lightgbm
import numpy as np

from ffm_model.config.settings import Settings
from ffm_model.export.tree_scoring import _sum_leaf_values
from ffm_model.models.tasks.binary import Binary
from ffm_model.training.boosting.tree_fitting import TreeExamples, convert_trees, fit_trees
from ffm_model.training.deadline import Deadline

INPUTS = np.random.default_rng(0).integers(256, size=(4, 3000), dtype=np.uint8)


def test_converted_trees_predict_as_lightgbm_does():
    inputs = INPUTS // np.array([[1], [1], [16], [128]], np.uint8)
    labels = np.sin(inputs[0] / 40) * inputs[2] + inputs[3] * 5.0
    parameters = {"num_leaves": 20, "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(parameters, lightgbm.Dataset(inputs.T.astype(float), labels), 10)

    trees = convert_trees([tree["tree_structure"] for tree in booster.dump_model()["tree_info"]])

    expected = booster.predict(inputs.T.astype(float), num_threads=1)
    np.testing.assert_allclose(_sum_leaf_values(inputs, *trees.values()), expected, atol=1e-5)


def test_no_tree_is_kept_unless_the_validation_loss_falls():
    labels = (INPUTS[0] > 100).astype(float)
    train = TreeExamples(INPUTS, np.zeros(3000), labels, np.ones(3000))
    constant = train._replace(inputs=np.zeros_like(INPUTS))
    for examples in ((train, train._replace(labels=1 - labels)), (constant, constant)):
        trees = fit_trees(Binary(), *examples, Settings(threads=1), Deadline())
        assert not trees["leaf_values"].any()
