"""Fits trees with LightGBM to any task's loss, and converts them to the stored form."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ffm_model.config.errors import MachineError
from ffm_model.config.settings import Settings
from ffm_model.machine import count_cores
from ffm_model.models.tasks.base import Task
from ffm_model.models.trees import MAX_INPUT
from ffm_model.models.weights import Weights
from ffm_model.training.deadline import Deadline

_MAX_TREES = 1000
_LEAF_COUNT = 32
_PARAMETERS = {
    "learning_rate": 0.05,
    "num_leaves": _LEAF_COUNT,
    "min_data_in_leaf": 60,
    "feature_fraction": 0.7,
    "lambda_l2": 60,
    "extra_trees": True,
    "max_bin": 127,
    "early_stopping_round": 40,
    "metric": "None",
    "use_missing": False,
    "feature_pre_filter": False,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}


class TreeExamples(NamedTuple):
    """Rows as the trees take them: uint8 `inputs` [inputs, rows], and the base model's `logits`."""

    inputs: np.ndarray
    logits: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


def fit_trees(
    task: Task, train: TreeExamples, valid: TreeExamples, settings: Settings, deadline: Deadline
) -> Weights:
    """Returns the trees up to the lowest loss on `valid`, which may be none of them."""
    if (train.inputs == train.inputs[:, :1]).all():  # LightGBM needs an input that varies.
        return convert_trees([])
    lightgbm = _import_lightgbm()

    def compute_derivatives(logits: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        deadline.check()
        gradients, hessians = task.compute_derivatives(logits, train.labels) * train.weights
        return gradients, hessians

    def compute_loss(logits: np.ndarray, _: Any = None) -> tuple[str, float, bool]:
        return "loss", float(task.compute_losses(logits, valid.labels) @ valid.weights), False

    def create_dataset(examples: TreeExamples, reference: Any = None) -> Any:
        inputs = examples.inputs.T.astype(np.float32)
        return lightgbm.Dataset(inputs, reference=reference, init_score=examples.logits)

    parameters = _PARAMETERS | {
        "objective": compute_derivatives,
        "seed": settings.seed % 2**31,
        "num_threads": settings.threads or count_cores(),
    }
    train_set = create_dataset(train)
    valid_sets = [create_dataset(valid, train_set)]
    booster = lightgbm.train(parameters, train_set, _MAX_TREES, valid_sets, feval=compute_loss)
    _, base_loss, _ = compute_loss(valid.logits)
    if booster.best_score["valid_0"]["loss"] >= base_loss:
        return convert_trees([])
    return convert_trees([tree["tree_structure"] for tree in booster.dump_model()["tree_info"]])


def convert_trees(roots: Sequence[dict[str, Any]]) -> Weights:
    """Returns the stored form of LightGBM's dumped trees. If there are none, it has one of zeros.

    LightGBM numbers splits and leaves as that form does: split `s` leaves its left rows in their
    leaf, and moves the others to leaf `s + 1`.
    """
    shape = (max(1, len(roots)), _LEAF_COUNT - 1)
    split_leaves = np.zeros(shape, np.uint8)
    split_inputs = np.zeros(shape, np.int32)
    split_thresholds = np.full(shape, MAX_INPUT, np.uint8)
    leaf_values = np.zeros((shape[0], shape[1] + 1), np.float32)
    for tree, root in enumerate(roots):
        pending = [(root, 0)]
        while pending:
            node, leaf = pending.pop()
            if "leaf_value" in node:
                leaf_values[tree, leaf] = node["leaf_value"]
                continue
            split = node["split_index"]
            split_leaves[tree, split] = leaf
            split_inputs[tree, split] = node["split_feature"]
            split_thresholds[tree, split] = int(node["threshold"])
            pending += [(node["left_child"], leaf), (node["right_child"], split + 1)]
    return {
        "split_leaves": split_leaves,
        "split_inputs": split_inputs,
        "split_thresholds": split_thresholds,
        "leaf_values": leaf_values,
    }


def _import_lightgbm() -> Any:
    try:
        import lightgbm
    except OSError as error:
        raise MachineError(
            f"LightGBM cannot be loaded: {error}. Install the OpenMP runtime, which is libgomp1 on "
            "Debian and libomp on macOS."
        ) from None
    return lightgbm
