"""Trains one family from its settings to its final weights. Ensembles extend this trainer."""

import dataclasses
import pkgutil
from collections.abc import Callable, Sequence

from ffm_model.config.history import History
from ffm_model.config.manifest import TRAIN
from ffm_model.config.registry import FAMILIES
from ffm_model.config.settings import Settings
from ffm_model.models.families.base import Family, create_family
from ffm_model.training.dataset import Dataset
from ffm_model.training.deadline import Deadline
from ffm_model.training.defaults import choose_defaults
from ffm_model.training.holdout import (
    continue_training,
    fill_untrained_features,
    train_from_scratch,
)
from ffm_model.training.loop import TrainedModel, TrainingLoop, log_epoch
from ffm_model.training.optimizer import TrainingState

# Returns the state to continue from. The caller of such a function owns the state.
StateLoader = Callable[[], TrainingState]


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Trains a model by gradient descent.

    Attributes:
        checkpoint_path: The prefix of any checkpoints.
        deadline: Training raises DeadlineExceeded soon after it.
        logs_epochs: Whether each epoch is logged.
    """

    data: Dataset
    settings: Settings
    checkpoint_path: str | None = None
    deadline: Deadline = dataclasses.field(default_factory=Deadline)
    logs_epochs: bool = True

    def train(self, start: StateLoader | None = None) -> TrainedModel:
        """Chooses the open settings, and trains on the training rows with early stopping."""
        data = self.data
        settings, trained = choose_defaults(data, self.settings)
        if start and not data.is_small:  # A second pass over trained rows only overfits.
            settings = settings.model_copy(update={"epochs": 1})
        loop = TrainingLoop(data, settings, self.checkpoint_path, after_epoch=self._end_epoch)
        if trained and not start and (data.hardware.backend, data.hardware.threads) == ("cpu", 1):
            trained.family = loop.family  # Training again would give the same weights.
            if self.logs_epochs:
                for index in range(len(trained.history.summarize_epochs())):
                    log_epoch(trained.history, index)
        else:
            trained = loop.run(start)
        if data.manifest.vocabulary_splits != [TRAIN]:
            fill_untrained_features(data, trained.family, trained.state.weights)
        return trained

    def extend(self, base: TrainedModel) -> TrainedModel:
        """Trains the rest of an ensemble, given a model of `settings.get_base_settings()`."""
        raise NotImplementedError(f"A {self.settings.model} model is not an ensemble.")

    def train_on_holdout(
        self, trained: TrainedModel, splits: Sequence[str], from_scratch: bool
    ) -> TrainingState:
        """Trains what `train` returned on the held-out `splits` too, and empties its state."""
        arguments = (self.data, self.settings, trained.history, splits, self.checkpoint_path)
        if not from_scratch:
            return continue_training(*arguments, trained.state)
        trained.state.release()
        return train_from_scratch(*arguments)

    def _create_part_trainer(self, name: str, settings: Settings) -> "Trainer":
        """Returns the trainer of one part of an ensemble."""
        path = self.checkpoint_path and f"{self.checkpoint_path}-{name}"
        return create_trainer(self.data, settings, path, self.deadline, self.logs_epochs)

    def _create_ensemble_family(self, base: TrainedModel) -> Family:
        """Returns this trainer's family, with the settings that were chosen for its `base`."""
        chosen = base.family.settings.model_dump(include={"k", "l2", "smooth"})
        manifest = self.data.manifest
        settings = self.settings.model_copy(update=chosen)
        return create_family(manifest.data_schema, manifest.field_sizes, settings)

    def _end_epoch(self, history: History) -> None:
        self.deadline.check()
        if self.logs_epochs:
            log_epoch(history)


def create_trainer(
    data: Dataset,
    settings: Settings,
    checkpoint_path: str | None = None,
    deadline: Deadline | None = None,
    logs_epochs: bool = True,
) -> Trainer:
    """Returns the trainer that is registered for `settings.model`."""
    trainer_class = pkgutil.resolve_name(FAMILIES[settings.model].trainer)
    return trainer_class(
        data.for_settings(settings), settings, checkpoint_path, deadline or Deadline(), logs_epochs
    )
