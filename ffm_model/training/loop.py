"""The training loop: it streams, averages, validates, stops early and checkpoints."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from ffm_model.config.base import fingerprint
from ffm_model.config.errors import DivergenceError, InsufficientMemoryError
from ffm_model.config.history import EvaluationStep, History
from ffm_model.config.settings import Settings
from ffm_model.models.catalog.ranks import RankMetrics
from ffm_model.models.families.base import Family, create_family
from ffm_model.models.metrics import Metrics
from ffm_model.models.weights import Weights
from ffm_model.progress import progress
from ffm_model.storage import checkpoint
from ffm_model.training.backends.base import Backend
from ffm_model.training.data_loader import DataLoader, NegativeSamplingLoader
from ffm_model.training.dataset import Dataset
from ffm_model.training.optimizer import (
    OptimizerConfig,
    TrainingState,
    compute_averaging_rate,
    make_initial_state,
)
from ffm_model.training.smoothing import SmoothBackend

_log = logging.getLogger(__name__)


def log_epoch(history: History, index: int | None = None) -> None:
    """Logs an epoch, which is the last unless its `index` is given."""
    epochs = history.summarize_epochs()[: None if index is None else index + 1]
    last = epochs[-1]
    valid = ""
    if last["valid_loss"] is not None:
        valid += f", validation loss {last['valid_loss']:.5f}"
    if last["valid_auc"] is not None:
        valid += f", AUC {last['valid_auc']:.4f}"
    _log.info(
        "Epoch %d: training loss %.5f%s (%.1f s)",
        len(epochs), last["train_loss"], valid, last["seconds"],
    )  # fmt: skip


@dataclasses.dataclass
class TrainedModel:
    """The best weights with AdaGrad's last accumulators, and their history.

    An ensemble also has its `final` evaluation, and its `parts` with empty states.
    """

    family: Family
    state: TrainingState
    history: History
    final: EvaluationStep | None = None
    parts: dict[str, "TrainedModel"] = dataclasses.field(default_factory=dict)

    def with_state(self, state: TrainingState) -> "TrainedModel":
        """Returns a copy that has another state."""
        return dataclasses.replace(self, state=state)

    def store_weights(self) -> Weights:
        """Returns the weights in the form that scorers take."""
        return self.family.store(self.state.weights)

    @property
    def best(self) -> EvaluationStep:
        """The weights' validation figures."""
        return self.final or self.history.best_step

    @property
    def loss(self) -> float:
        """The weights' validation loss."""
        return self.best.valid_loss or 0.0


@dataclasses.dataclass
class TrainingLoop:
    """One training run, with an evaluation step at the end of each part of an epoch.

    Attributes:
        data: The records.
        settings: How to train.
        checkpoint_path: Where to checkpoint and resume from, if anywhere.
        length: If given, train for exactly this many evaluation steps, without validating.
        checks_per_epoch: If given, overrides the number that suits the data.
        after_epoch: Called with the history. It may raise to abandon the run.
    """

    data: Dataset
    settings: Settings
    checkpoint_path: str | None = None
    length: int | None = None
    checks_per_epoch: int | None = None
    after_epoch: Callable[[History], None] | None = log_epoch

    def run(self, start: Callable[[], TrainingState] | None = None) -> TrainedModel:
        """Trains from the state that `start` makes, or from random vectors."""

        def make_state() -> TrainingState:
            state = start() if start else self.create_initial_state()
            return self.data.basis.expand_state(state) if self.settings.smooth else state

        try:
            backend, history = self._resume_from_checkpoint() or self._create_backend(make_state)
            if not start:  # A new model must have trained on every row.
                history.min_length = history.checks_per_epoch
            try:
                return self._train_epochs(backend, history)
            finally:  # A dropped trial's variables would otherwise wait for the garbage collector.
                backend.free()
        except tf.errors.ResourceExhaustedError as error:
            raise InsufficientMemoryError(
                "The device ran out of memory. Lower --batch-size or --k, or train an FFM with "
                "--backend cpu."
            ) from error

    def _train_epochs(self, backend: Backend, history: History) -> TrainedModel:
        settings = self.settings
        parts_per_epoch = history.checks_per_epoch
        patience = self.data.task.patience if settings.patience is None else settings.patience
        # Large data peaks within an epoch, and its averaged loss rarely rises twice by chance.
        stops_mid_epoch = not self.length and patience is None and not self.data.is_small
        if patience is None:
            patience = 3 if self.data.is_small else 1
        max_length = self.length or self.max_epochs * parts_per_epoch
        train_loader = self._create_train_loader(backend)
        valid_loader = None if self.length else DataLoader(self.data.valid, backend)
        last_save_time = time.monotonic()

        def is_finished() -> bool:
            return len(history.checks) >= max_length or (
                stops_mid_epoch and history.is_cost_rising()
            )

        while not is_finished():
            epoch, finished_parts = divmod(len(history.checks), parts_per_epoch)
            if not finished_parts and not self.length and history.has_stalled(patience):
                break
            progress.start(f"Epoch {epoch + 1}", self.data.train.split.rows)
            start_time = time.perf_counter()
            for part in train_loader.iterate_shuffled(
                parts_per_epoch, (settings.seed, epoch), finished_parts
            ):
                history.checks.append(self._train_part(backend, part, history, start_time))
                self._validate(backend, valid_loader, history)
                if is_finished():
                    break
                if (
                    self.checkpoint_path
                    and time.monotonic() - last_save_time >= settings.checkpoint_seconds
                ):
                    self._save_checkpoint(self.checkpoint_path, backend, history)
                    last_save_time = time.monotonic()
                start_time = time.perf_counter()
            if self.after_epoch:
                self.after_epoch(history)
        state = backend.finish()
        self._require_finite(*(array.sum(dtype=np.float32) for array in state.weights.values()))
        return TrainedModel(self.family, state, history)

    def _create_train_loader(self, backend: Backend) -> DataLoader | NegativeSamplingLoader:
        data = self.data
        if data.sampler:
            return NegativeSamplingLoader(data.train, backend, data.sampler)
        return DataLoader(data.train, backend, data.max_step_weight, data.task)

    @property
    def max_epochs(self) -> int:
        """The limit on epochs. Those of small data are few updates, and cost little."""
        is_extended = self.data.is_small and "epochs" not in self.settings.model_fields_set
        return self.settings.epochs * (4 if is_extended else 1)

    def _train_part(
        self,
        backend: Backend,
        part: Iterable[tuple[Any, np.ndarray]],
        history: History,
        start_time: float,
    ) -> EvaluationStep:
        row_count = 0
        loss = 0.0
        for loaded, order in part:
            loss += backend.train(loaded, order)
            self._require_finite(loss)
            row_count += len(order)
            progress.add(len(order))
        backend.update_average(
            compute_averaging_rate(len(history.checks) + 1, history.checks_per_epoch)
        )
        mean_loss = (
            loss
            / max(row_count, 1)
            / self.data.effective_counts.step_weight
            * self.data.task.loss_scale
        )
        return EvaluationStep(
            rows=row_count, seconds=time.perf_counter() - start_time, train_loss=mean_loss
        )

    def _validate(
        self, backend: Backend, valid_loader: DataLoader | None, history: History
    ) -> None:
        if valid_loader:
            scores = self._measure_average(backend, valid_loader)
            self._require_finite(scores.loss)
            history.checks[-1] = history.checks[-1].with_validation_metrics(scores)
        if len(history.checks) == (self.length or history.best_step_count):
            backend.keep_best()

    def _measure_average(self, backend: Backend, valid_loader: DataLoader) -> Metrics | RankMetrics:
        """Returns the validation metrics of the averaged weights."""
        data = self.data
        if data.validator:
            weights = {name: np.asarray(x) for name, x in backend.get_average_weights().items()}
            if self.settings.smooth:
                state = TrainingState(weights, backend.get_accumulators())
                weights = data.basis.collapse_state(state).weights
            return data.rank_catalog(self.family, weights)
        scores = data.task.merge([])
        for loaded, rows in valid_loader.iterate_in_order():
            logits = backend.compute_logits(loaded)
            window_scores = data.measure_logits(logits, rows.labels, rows.weights)
            scores = data.task.merge([scores, window_scores]) if scores.rows else window_scores
        return scores

    def _require_finite(self, *numbers: float) -> None:
        if not np.isfinite(numbers).all():
            raise DivergenceError(
                "Training diverged: the loss is NaN or infinite, so no model was exported. "
                f"Lower --learning-rate (now {self.settings.learning_rate:g})."
            )

    def create_initial_state(self) -> TrainingState:
        """Returns random vectors and the base rate."""
        data = self.data
        parameters = self.family.parameters
        bias = data.task.get_constant_logit(data.train.split.positive_rate)
        return make_initial_state(
            parameters, data.num_fields, data.counts > 0, bias, self.settings.seed
        )

    @functools.cached_property
    def family(self) -> Family:
        """The model that is trained."""
        manifest = self.data.manifest
        return create_family(manifest.data_schema, manifest.field_sizes, self.settings)

    def _create_backend(self, start: Callable[[], TrainingState]) -> tuple[Backend, History]:
        data = self.data
        split = self.data.train.split
        counts, step_weight, step_rows = data.effective_counts
        sizes = data.manifest.field_sizes
        all_counts = data.trained_counts
        if data.sampler:
            total_rows = split.rows * all_counts.sum() / counts.sum()
            all_counts = data.sampler.add_negative_counts(all_counts, total_rows)
            counts = data.sampler.add_negative_counts(counts, split.rows)
        if self.settings.smooth:
            sizes = data.basis.field_sizes
            counts, all_counts = map(data.basis.distribute_totals, (counts, all_counts))
        typical_gradient = data.task.get_baseline_gradient(split.positive_rate)
        rate = self.settings.learning_rate * data.task.learning_rate_factor
        settings = self.settings.model_copy(update={"learning_rate": rate})
        optimizer_config = OptimizerConfig.from_settings(
            settings, sizes, all_counts, typical_gradient, step_weight, step_rows
        )
        backend = data.hardware.make_backend(
            self.family, data.task, start(), optimizer_config, counts
        )
        parts_per_epoch = self.checks_per_epoch or data.checks_per_epoch
        history = History(checks_per_epoch=parts_per_epoch, metric=self.settings.metric)
        if self.settings.smooth:
            return SmoothBackend(backend, data.basis), history
        return backend, history

    @functools.cached_property
    def _fingerprint(self) -> str:
        return fingerprint(
            self.settings.without_machine_settings(), self.length, self.data.manifest
        )

    def _save_checkpoint(self, path: str, backend: Backend, history: History) -> None:
        names = tuple(self.family.parameters)
        getters = {
            "current": backend.get_current_weights,
            "squares": backend.get_accumulators,
            "average": backend.get_average_weights,
            "best": backend.get_best_weights,
        }
        groups = dict.fromkeys(getters, names)
        header = checkpoint.CheckpointHeader(
            fingerprint=self._fingerprint, history=history, groups=groups
        )
        checkpoint.save(path, header, lambda group: getters[group]())

    def _resume_from_checkpoint(self) -> tuple[Backend, History] | None:
        path = self.checkpoint_path
        header = checkpoint.read_header(path) if path else None
        if not path or not header or not header.history or header.fingerprint != self._fingerprint:
            return None
        epoch = len(header.history.checks) / header.history.checks_per_epoch
        _log.info("Resuming from the checkpoint at epoch %g.", round(epoch, 2))
        groups = checkpoint.load(path)
        backend, _ = self._create_backend(
            lambda: TrainingState(groups.pop("current"), groups["squares"])
        )
        backend.restore(groups.pop("average"), groups.pop("best"))
        return backend, header.history
