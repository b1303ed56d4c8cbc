"""Trains each part of a blend, and fits their mixing weights on validation rows."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from ffm_model.models.families.blend import PART_NAMES, get_part_weights, join_part_weights
from ffm_model.training.dataset import Dataset
from ffm_model.training.loop import TrainedModel
from ffm_model.training.optimizer import TrainingState
from ffm_model.training.trainer import StateLoader, Trainer

_MIXING_FRACTIONS = np.linspace(0, 1, 11)

_log = logging.getLogger(__name__)


class BlendTrainer(Trainer):
    """Trains the base model and then the DeepFM. A blend has the history of its base."""

    def train(self, start: StateLoader | None = None) -> TrainedModel:
        states = _split_state(start()) if start else {}
        trainer = self._create_part_trainer("ffm", self.settings.get_base_settings())
        base = trainer.train(states["ffm"].release if start else None)
        return self.extend(base, states["deep"].release if start else None)

    def extend(self, base: TrainedModel, start: StateLoader | None = None) -> TrainedModel:
        family = self._create_ensemble_family(base)
        _log.info("Training the blend's DeepFM.")
        deep_settings = family.settings.get_component_settings()["deep"]
        parts = {"ffm": base, "deep": self._create_part_trainer("deep", deep_settings).train(start)}
        logits = [
            self.data.compute_valid_logits(part.family, part.state.weights)
            for part in parts.values()
        ]
        mix = _choose_mix(self.data, logits)
        _log.info("Validation rows give the DeepFM %.0f%% of the blend.", 100 * mix[1])
        final = base.best.with_validation_metrics(self.data.measure_valid_logits(mix @ logits))
        state = _join_states({name: part.state for name, part in parts.items()}, mix)
        parts = {name: part.with_state(TrainingState({}, {})) for name, part in parts.items()}
        return TrainedModel(family, state, base.history, final, parts)

    def train_on_holdout(
        self, trained: TrainedModel, splits: Sequence[str], from_scratch: bool
    ) -> TrainingState:
        mix = trained.state.weights["mix"]
        states = _split_state(trained.state.release())
        for name, part in trained.parts.items():
            trainer = self._create_part_trainer(name, part.family.settings)
            part = part.with_state(states[name])
            states[name] = trainer.train_on_holdout(part, splits, from_scratch)
        return _join_states(states, mix)


def _split_state(state: TrainingState) -> dict[str, TrainingState]:
    """Returns the state of each of a blend's parts."""
    return {
        name: TrainingState(*(get_part_weights(name, arrays) for arrays in state))
        for name in PART_NAMES
    }


def _join_states(states: Mapping[str, TrainingState], mix: np.ndarray) -> TrainingState:
    """Inverts `_split_state`."""
    weights = join_part_weights({name: state.weights for name, state in states.items()})
    accumulators = join_part_weights({name: state.accumulators for name, state in states.items()})
    return TrainingState(weights | {"bias": np.zeros((), np.float32), "mix": mix}, accumulators)


def _choose_mix(data: Dataset, logits: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the convex combination of two models' validation logits with the lowest loss."""
    mixes = np.stack([1 - _MIXING_FRACTIONS, _MIXING_FRACTIONS], axis=1).astype(np.float32)
    return min(mixes, key=lambda mix: data.measure_valid_logits(mix @ logits).loss)
