"""Trains a validated model on the rows that were held out from it."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from ffm_model.config.history import History
from ffm_model.config.manifest import TRAIN
from ffm_model.config.settings import Settings
from ffm_model.models.families.base import Family
from ffm_model.models.weights import Weights
from ffm_model.training.dataset import Dataset
from ffm_model.training.loop import TrainingLoop
from ffm_model.training.optimizer import TrainingState

# Passes over the holdout for each epoch that was best. With more, the model overfits those rows.
_PASSES_PER_EPOCH = 0.5

_log = logging.getLogger(__name__)


def fill_untrained_features(data: Dataset, family: Family, weights: Weights) -> None:
    """Gives each token that only held-out rows have the weights of its field's unseen feature."""
    untrained_ids = np.flatnonzero(data.trained_counts == 0)
    unseen_ids = data.map_rare_features()[untrained_ids]
    is_token = untrained_ids != unseen_ids
    for name, parameter in family.parameters.items():
        if parameter.per_feature:
            weights[name][untrained_ids[is_token]] = weights[name][unseen_ids[is_token]]


def train_from_scratch(
    data: Dataset,
    settings: Settings,
    history: History,
    splits: Sequence[str],
    checkpoint_path: str | None,
) -> TrainingState:
    """Trains a new model on the training rows and `splits`, for as long as was best."""
    _log.info("Training again, with the held-out rows too.")
    all_data = Dataset(data.run, data.manifest, settings, (TRAIN, *splits))
    all_data.task = data.task
    loop = TrainingLoop(
        all_data, settings, checkpoint_path, history.best_step_count, history.checks_per_epoch
    )
    return loop.run().state


def continue_training(
    data: Dataset,
    settings: Settings,
    history: History,
    splits: Sequence[str],
    checkpoint_path: str | None,
    state: TrainingState,
) -> TrainingState:
    """Continues from `state`, which it empties, on the rows of `splits` alone."""
    holdout = data.for_continuation(settings, splits)
    _log.info("Continuing on the %s held-out rows.", f"{holdout.train.split.rows:,}")
    checks_per_epoch = history.checks_per_epoch
    pass_count = math.ceil(_PASSES_PER_EPOCH * history.best_step_count / checks_per_epoch)
    length = pass_count * checks_per_epoch
    loop = TrainingLoop(
        holdout, settings, checkpoint_path, length, checks_per_epoch, after_epoch=None
    )
    return loop.run(state.release).state
