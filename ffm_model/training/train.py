"""`ffm train`: a run's records in; a SavedModel, its metrics and a report out."""

import dataclasses
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ffm_model.config import manifest as layout
from ffm_model.config.base import PathLike
from ffm_model.config.errors import FfmError
from ffm_model.config.features import UNSEEN, Features
from ffm_model.config.fields import is_binned
from ffm_model.config.history import EvaluationStep
from ffm_model.config.manifest import TRAIN, VALID
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings, TunedConfig
from ffm_model.evaluation.effects import Effects
from ffm_model.evaluation.fields import compute_permutation_importance, describe_fields
from ffm_model.evaluation.report import render_report
from ffm_model.evaluation.tensorboard import write_scalars
from ffm_model.export.save import export_model
from ffm_model.export.scoring import make_scorer
from ffm_model.forking import check_not_forked
from ffm_model.models.families.base import Family, create_family
from ffm_model.models.tasks.base import Task, create_task
from ffm_model.models.weights import Weights
from ffm_model.storage import files, runs
from ffm_model.storage.records import read_features, read_manifest
from ffm_model.storage.tracking import track_run
from ffm_model.training.calibration import calibrate_task, reevaluate_step
from ffm_model.training.dataset import Dataset
from ffm_model.training.hardware import Hardware
from ffm_model.training.holdout import continue_training
from ffm_model.training.loop import TrainedModel, TrainingLoop
from ffm_model.training.optimizer import TrainingState
from ffm_model.training.pruning import prune_pairs
from ffm_model.training.trainer import create_trainer

_SAMPLE_FLOATS = 12_000_000
# In nats, summed over the rows. A true model falls this far behind with probability below e^-4.
_MAX_EXCESS_NATS = 4.0

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Validation:
    """What training on the training rows alone chose and measured.

    Attributes:
        trained: The model before any pruning.
        best: The validation figures, after any pruning.
        is_warm: Whether training started from an earlier state.
    """

    data: Dataset
    features: Features
    family: Family
    trained: TrainedModel
    best: EvaluationStep
    base_loss: float
    is_warm: bool


class TrainingResult(NamedTuple):
    """The weights to export, and what training needs in order to continue.

    `state` is not pruned. `counts` has the number of rows that have held each feature.
    """

    weights: Weights
    state: TrainingState
    counts: np.ndarray
    validation: Validation
    trained_splits: Sequence[str] = (TRAIN,)


def train(run: PathLike, **settings: Any) -> dict[str, Any]:
    """Trains on a run's records, writes `RUN/model`, and returns the run's metrics.

    If the same call was interrupted, it resumes from its last checkpoint.

    Args:
        run: The directory that `preprocess` wrote.
        **settings: Named as the command's options are. They override any that `tune` saved.

    Example:
        >>> train("run", k=4)["best"]["valid_loss"]
    """
    check_not_forked()
    run = files.normalize(run)
    path = files.join(run, layout.SETTINGS_FILE)
    saved = read_settings_file(path, missing_ok=True).get_setting_values()
    if saved:
        _log.info("Starting from the settings in %s.", path)
    chosen = Settings.from_overrides(saved, settings)
    check_settings(chosen, read_manifest(run).data_schema)
    with runs.stage_results(run, "train") as staging_directory:
        runs.clear_staging_directory(staging_directory)
        metrics = train_into(staging_directory, run, chosen)
    _log.info("The model is in %s.", files.join(run, layout.MODEL_DIR))
    track_run("train", run)
    return metrics


def read_settings_file(path: str, missing_ok: bool = False) -> TunedConfig:
    """Reads a file of settings."""
    if missing_ok and not files.exists(path):
        return TunedConfig()
    return TunedConfig.from_yaml(files.read(path), path)


def check_settings(settings: Settings, schema: Schema) -> None:
    """Rejects settings that this schema or this machine would ignore."""
    if settings.smooth and not any(map(is_binned, schema.fields.values())):
        raise FfmError("smooth would be ignored, since no field is cut into bins. Remove it.")
    if settings.metric == "auc" and not create_task(schema).is_binary:
        raise FfmError(
            f"metric would be ignored, since the {schema.task} task has no AUC. Remove it."
        )
    if settings.batch_size and Hardware.choose(settings, 1, schema).backend == "cpu":
        raise FfmError(
            "batch_size would be ignored, since the cpu back end steps one row at a time. "
            "Remove it, or choose the xla back end."
        )


def train_into(
    directory: str, run: str, settings: Settings, trained: TrainedModel | None = None
) -> dict[str, Any]:
    """Trains on the records of `run`, writes the results to `directory`, and returns the metrics.

    After validating, it trains on the validation rows too, if they are an automatic holdout or
    `settings.refit` is set. `trained` is as for `train_and_validate`.
    """
    result = train_and_validate(directory, run, settings, trained=trained)
    _check_beats_base_rate(result.validation)
    is_holdout = VALID in result.validation.data.manifest.vocabulary_splits
    if settings.refit and not is_holdout:
        _warn_of_unseen_tokens(result.validation)
    if settings.refit or is_holdout:
        result = train_on_holdout(directory, result)
    return write_results(directory, result)


def train_and_validate(
    directory: str,
    run: str,
    settings: Settings,
    warm: Callable[[], tuple[TrainingState, np.ndarray]] | None = None,
    task: Task | None = None,
    trained: TrainedModel | None = None,
) -> TrainingResult:
    """Trains on the training rows of `run`, with checkpoints in `directory`.

    Args:
        warm: Loads a state to continue from, and the number of rows that have held each feature.
        task: That of the warm state, with its scale.
        trained: A model that has already trained on those rows with `settings`, to use as it is.
    """
    manifest = read_manifest(run)
    data = Dataset(run, manifest, settings)
    features = read_features(run, manifest)
    if task:
        data.task = task.extend_label_range(data.train.scan())
    for column, value in features.get_reference_values().items():
        _log.info("Scoring will hold %r at %r.", column, value)
    if not trained:
        data.hardware.check_memory(manifest, settings)
        trained = _train_with_early_stopping(directory, data, settings, warm)
    family = trained.family
    settings = family.settings
    final = trained
    if settings.prune:
        final, pairs = prune_pairs(data, features, settings, trained, family.pairs)
        family = create_family(features.schema, manifest.field_sizes, settings, pairs)
    calibrate_task(data, family, final.state.weights, [TRAIN], bool(warm))
    best = reevaluate_step(data, family, final.state.weights, final.best)
    base_loss = _compute_base_loss(data)
    validation = Validation(data, features, family, trained, best, base_loss, bool(warm))
    return TrainingResult(final.state.weights, trained.state, data.trained_counts, validation)


def train_on_holdout(
    directory: str, result: TrainingResult, splits: Sequence[str] = (VALID,)
) -> TrainingResult:
    """Trains a validated model on the held-out `splits` too, with checkpoints in `directory`.

    The validation figures stay those of `result`, whose weights and state are consumed.
    """
    validation = result.validation
    data = validation.data
    settings = validation.family.settings
    checkpoint_path = files.join(directory, ".holdout-checkpoint")
    state = result.state
    pruned_state = None
    if settings.prune:
        pruned_state = TrainingState(dict(result.weights), dict(state.accumulators))
    from_scratch = not validation.is_warm and (data.is_small or settings.refit)
    trainer = create_trainer(data, settings, checkpoint_path)
    state = trainer.train_on_holdout(validation.trained.with_state(state), splits, from_scratch)
    weights = state.weights
    if pruned_state:  # Continuing keeps the dropped pairs at zero.
        pruned_path = f"{checkpoint_path}-pruned"
        weights = continue_training(
            data, settings, validation.trained.history, splits, pruned_path, pruned_state
        ).weights
    calibrate_task(data, validation.family, weights, [TRAIN, *splits], validation.is_warm)
    counts = data.for_continuation(settings, splits).trained_counts
    return TrainingResult(weights, state, counts, validation, (TRAIN, *splits))


def _train_with_early_stopping(
    directory: str,
    data: Dataset,
    settings: Settings,
    warm: Callable[[], tuple[TrainingState, np.ndarray]] | None,
) -> TrainedModel:
    """Chooses the open settings, and trains on the training rows with early stopping."""
    start = None
    if warm:
        state, data.earlier_counts = warm()
        start = state.release  # The back end copies the state, which can then be freed.
    _log.info("Training on %s rows with %s.", f"{data.train.split.rows:,}", data.hardware)
    trained = create_trainer(data, settings, files.join(directory, ".checkpoint")).train(start)
    epoch = trained.history.best_step_count / trained.history.checks_per_epoch
    _log.info("The best validation loss is %.5f, at epoch %.3g.", trained.loss, epoch)
    max_epochs = TrainingLoop(data, settings).max_epochs
    if not warm and epoch > max_epochs - 1:
        _log.warning("It was still falling at the limit of %d epochs. Raise --epochs.", max_epochs)
    return trained


def _warn_of_unseen_tokens(validation: Validation) -> None:
    """Warns if validation rows hold tokens that the vocabularies lack."""
    data = validation.data
    counts = data.valid.count_features(len(data.counts))
    unseen_counts = counts[validation.features.offsets[:-1] + UNSEEN]
    if unseen_counts.any():
        field = list(validation.features.schema.fields)[unseen_counts.argmax()]
        _log.warning(
            "The vocabularies were counted without the validation rows, and %r is unseen in %s of "
            "those. To learn their tokens, give --refit to `ffm preprocess` too.",
            field,
            f"{unseen_counts.max():,}",
        )


def write_results(directory: str, result: TrainingResult) -> dict[str, Any]:
    """Writes or replaces the model, its metrics and its report, and returns the metrics."""
    validation = result.validation
    weights = result.weights
    data = validation.data
    features = validation.features
    family = validation.family
    history = validation.trained.history
    best = validation.best
    manifest = data.manifest
    effects, importance = _compute_effects(data, features, family, weights)
    strongest: dict[str, Any] = {"field_pairs": [], "feature_pairs": []}
    if effects:
        strongest = effects.find_strongest_pairs(family.pairs)
    counts = {TRAIN: data.counts, VALID: data.valid.count_features(len(data.counts))}
    epoch = history.best_step_count / history.checks_per_epoch
    metrics = {
        "rows": manifest.rows.model_dump(),
        "epochs": history.summarize_epochs(),
        "best": {"epoch": epoch, "valid_loss": best.valid_loss, "valid_auc": best.valid_auc},
        "base_loss": validation.base_loss,
        "trained_splits": list(result.trained_splits),
        "model": {
            "kind": family.settings.model,
            "features": family.num_features,
            "pairs": len(family.pairs),
            **family.summarize_weights(weights),
        },
        "settings": family.settings.model_dump(),
        "fields": describe_fields(features, manifest, counts, importance),
        "strongest": strongest,
    }
    if manifest.delays:
        metrics["delays"] = manifest.delays.model_dump(mode="json")
    model_directory = files.join(directory, layout.MODEL_DIR)
    files.remove(model_directory)
    files.remove(files.join(directory, layout.TENSORBOARD_DIR))
    export_model(data.run, features, family, data.task, weights, metrics, model_directory)
    files.write(files.join(directory, layout.METRICS_FILE), json.dumps(metrics, indent=2).encode())
    name = _get_display_name(data.run)
    report = render_report(
        name, metrics, history, best, features, effects, data.counts, family.pairs
    )
    files.write(files.join(directory, layout.REPORT_FILE), report)
    write_scalars(files.join(directory, layout.TENSORBOARD_DIR), history)
    return metrics


def _compute_effects(
    data: Dataset, features: Features, family: Family, weights: Weights
) -> tuple[Effects | None, np.ndarray]:
    """Returns any effects of the model or of its FFM, and each field's importance."""
    effects = None
    if factorization_weights := family.get_factorization_weights(weights):
        rows = data.sample_rows(data.train, _SAMPLE_FLOATS // family.settings.k)
        effects = Effects(features, factorization_weights, rows)
        if family.kernel_layout:  # The factorization is the whole model.
            return effects, effects.compute_importance()
    rows = data.sample_rows(data.train, _SAMPLE_FLOATS // data.num_fields)
    return effects, compute_permutation_importance(
        rows, make_scorer(family, family.store(weights), rows)
    )


def _get_display_name(run: str) -> str:
    """Returns the name of the run or the store, rather than of its staging directory."""
    return next((name for name in reversed(run.split("/")) if name[:1] not in "._"), run)


def _compute_base_loss(data: Dataset) -> float:
    """Returns the validation loss of predicting the training rows' mean, or most popular items."""
    if data.validator:
        return data.validator.measure_baseline().summary()[data.task.loss_name]
    constant = data.task.get_constant_logit(data.train.split.positive_rate)
    scores = data.task.merge(
        data.measure_logits(np.full(rows.num_rows, constant), rows.labels, rows.weights)
        for rows in data.valid.scan()
    )
    return scores.loss / scores.weight


def _check_beats_base_rate(validation: Validation) -> None:
    """Raises if the validation rows show that a constant prediction does better."""
    data = validation.data
    settings = validation.family.settings
    loss = validation.best.valid_loss or 0.0
    base = validation.base_loss
    impression_weight = data.manifest.impression_weight
    count = (
        data.valid.split.weight / impression_weight if impression_weight else data.valid.split.rows
    )
    if data.task.compute_log_likelihood_ratio(loss, base) * count > _MAX_EXCESS_NATS:
        weight = data.manifest.data_schema.weight
        raise FfmError(
            f"The model's validation loss is {loss:.5f}, and guessing the base rate gives "
            f"{base:.5f}, so no model was exported. Lower --learning-rate (now "
            f"{settings.learning_rate:g}) or raise --l2. If that does not help, the fields say "
            "nothing about the validation rows"
            + (f", or the weights in {weight!r} are too uneven." if weight else ".")
        )
    if loss >= base:
        _log.warning(
            "The validation rows do not show this model to beat %s.", data.task.baseline_name
        )
