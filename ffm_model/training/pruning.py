"""Iterative pruning of field pairs, with fine-tuning after each round."""

import logging

import numpy as np

from ffm_model.config.features import Features
from ffm_model.config.settings import Settings
from ffm_model.evaluation.effects import Effects
from ffm_model.models.families.base import Pairs
from ffm_model.models.pairs import PairLayout
from ffm_model.models.weights import get_pair_scale, make_factorization_weights
from ffm_model.training.dataset import Dataset
from ffm_model.training.loop import TrainedModel, TrainingLoop
from ffm_model.training.optimizer import TrainingState

_KEPT_FRACTION_PER_ROUND = 0.6
_SAMPLE_FLOATS = 200_000_000

_log = logging.getLogger(__name__)


def prune_pairs(
    data: Dataset, features: Features, settings: Settings, trained: TrainedModel, pairs: Pairs
) -> tuple[TrainedModel, Pairs]:
    """Drops the weakest pairs and fine-tunes, until the loss is too high.

    Returns the sparsest model whose validation loss is within `settings.prune` of the full one's.
    """
    max_loss = trained.loss * (1 + settings.prune)
    rows = data.sample_rows(data.valid, _SAMPLE_FLOATS // settings.k)
    long_settings = settings.model_copy(update={"epochs": 4, "patience": 1, "metric": "logloss"})
    short_settings = long_settings.model_copy(
        update={"epochs": 1, "learning_rate": settings.learning_rate * 0.1}
    )
    while len(pairs) > 1:
        effects = Effects(features, trained.state.weights, rows)
        strengths = effects.strengths
        ranked = sorted(pairs, key=lambda pair: -strengths[pair])
        kept = sorted(ranked[: max(1, int(len(pairs) * _KEPT_FRACTION_PER_ROUND))])
        # A click log overfits on more training, while small data gains from it.
        sparser = _fine_tune(data, short_settings, trained.state, effects, features, kept)
        if sparser.loss > trained.loss:
            other = _fine_tune(data, long_settings, trained.state, effects, features, kept)
            sparser = min(sparser, other, key=lambda candidate: candidate.loss)
        _log.info("With %d field pairs, validation loss is %.5f.", len(kept), sparser.loss)
        if sparser.loss > max_loss:
            break
        trained = sparser
        pairs = kept
    return trained, pairs


def _clear_dropped(latent: np.ndarray, features: Features, kept: Pairs) -> None:
    """Zeroes both sides of each dropped pair. Each is the other's gradient, so they stay zero."""
    paired = PairLayout("ffm", features.sizes.tolist(), kept).slot_mask
    for field, partners in enumerate(paired):
        latent[features.offsets[field] : features.offsets[field + 1], ~partners] = 0


def _fine_tune(
    data: Dataset,
    settings: Settings,
    state: TrainingState,
    effects: Effects,
    features: Features,
    kept: Pairs,
) -> TrainedModel:
    def make_state() -> TrainingState:
        # The dropped pairs' main effects move to the linear weights, so only interactions are lost.
        dropped = ~PairLayout("ffm", features.sizes.tolist(), kept).slot_mask
        main_effects = [
            effects.compute_pair_main_effects(field, others) for field, others in enumerate(dropped)
        ]
        constant = (effects.means * effects.means.transpose(1, 0, 2)).sum(axis=2)
        bias = state.weights["bias"] - np.triu(constant * dropped, 1).sum() * get_pair_scale(
            len(dropped)
        )
        latent = state.weights["latent"].copy()
        _clear_dropped(latent, features, kept)
        linear = state.weights["linear"] + np.concatenate(main_effects)
        return TrainingState(
            make_factorization_weights(np.array(bias, np.float32), linear, latent),
            state.accumulators,
        )

    return TrainingLoop(data, settings, after_epoch=None).run(make_state)
