"""Searches settings with Optuna."""

import contextlib
import logging
import math
from typing import Any

import optuna

from ffm_model.config.errors import FfmError
from ffm_model.config.history import History
from ffm_model.config.registry import FAMILIES
from ffm_model.config.settings import DEFAULT_L2, Settings
from ffm_model.models.families.base import create_family
from ffm_model.training.dataset import Dataset
from ffm_model.training.deadline import Deadline, DeadlineExceeded
from ffm_model.training.defaults import list_fixed_settings, round_setting
from ffm_model.training.loop import TrainingLoop

# The range of `l2` is in multiples of the family's default.
_RANGES: dict[str, tuple[float, ...]] = {
    "learning_rate": (0.03, 1.0),
    "linear_l2": (0.1, 30.0),
    "l2": (0.05, 16.0),
}
_CHOICES: dict[str, tuple[int, ...]] = {"k": (2, 4, 8, 16, 32, 64), "smooth": (False, True)}
# The simpler models have less to tune, and are mostly a baseline.
_TRIAL_FRACTIONS = {"linear": 0.15, "fm": 0.35, "ffm": 1.0}

_STEADY_EPOCHS = 2
# A row's losses under two good models differ by about this fraction of the mean loss.
_LOSS_NOISE = 0.2

_log = logging.getLogger(__name__)


def search_models(
    data: Dataset,
    fixed: Settings,
    initial: Settings,
    trials: int,
    searches_families: bool,
    deadline: Deadline,
) -> tuple[Settings, list[dict[str, Any]]]:
    """Searches from `initial`, and returns the best settings and each family's best result."""
    fractions: dict[str, float] = _TRIAL_FRACTIONS if searches_families else {fixed.model: 1}
    models = []
    remaining_fraction = sum(fractions.values())
    for model_type, fraction in fractions.items():
        family_settings = Settings.from_overrides(
            fixed.model_dump(exclude_unset=True), {"model": model_type}
        )
        family_initial = initial
        if model_type != initial.model:
            family_initial = family_settings.model_copy(
                update={"l2": family_settings.l2 or DEFAULT_L2}
            )
        trial_count = max(1, round(trials * fraction))
        family_deadline = deadline.allocate_fraction(min(1, fraction / remaining_fraction))
        models += _search_family(
            data.for_settings(family_settings),
            family_settings,
            family_initial,
            trial_count,
            family_deadline,
        )
        remaining_fraction -= fraction
    if initial.model not in (result["settings"]["model"] for result in models):
        return initial, models
    return Settings.load(choose_model(models, data.valid.split.rows)["settings"]), models


def choose_model(models: list[dict[str, Any]], valid_rows: int) -> dict[str, Any]:
    """Returns the result of lowest cost. Another family must beat the FFM by more than chance."""
    margin = 1 + _LOSS_NOISE / math.sqrt(valid_rows)
    return min(
        models,
        key=lambda result: result["cost"] * (1 if result["settings"]["model"] == "ffm" else margin),
    )


def _search_family(
    data: Dataset, fixed: Settings, initial: Settings, trials: int, deadline: Deadline
) -> list[dict[str, Any]]:
    """Returns the best of one family's trials, if any ends in time."""
    fixed_values = fixed.model_dump(exclude_unset=True)
    model_type = fixed.model
    ranges = _RANGES | {"l2": tuple(FAMILIES[model_type].default_l2 * x for x in _RANGES["l2"])}
    fixed_names = list_fixed_settings(data, fixed)
    names = [name for name in (*_RANGES, *_CHOICES) if name not in fixed_names]
    results: dict[int, dict[str, Any]] = {}

    def run_trial(trial: optuna.Trial) -> float:
        chosen = {
            name: trial.suggest_categorical(name, _CHOICES[name])
            if name in _CHOICES
            else round_setting(trial.suggest_float(name, *ranges[name], log=True))
            for name in names
        }
        settings = fixed_values | chosen

        def report_epoch(history: History) -> None:
            deadline.check()
            trial.report(history.get_cost(history.best_step), len(history.summarize_epochs()))
            if trial.should_prune():
                raise optuna.TrialPruned

        description = f"{model_type} trial {trial.number + 1}: {chosen}"
        try:
            deadline.check()
            data.hardware.check_memory(data.manifest, Settings.load(settings), announce=False)
            history = (
                TrainingLoop(data, Settings.load(settings), after_epoch=report_epoch).run().history
            )
        except (FfmError, optuna.TrialPruned) as error:
            _log.info("%s was dropped. %s", description, error)
            raise optuna.TrialPruned from None
        results[trial.number] = _summarise_trial(data, settings, history)
        _log.info("%s has validation loss %.5f.", description, history.best_step.valid_loss)
        # With few validation rows, the best single evaluation favours noisy settings.
        return (
            history.compute_smoothed_cost(_STEADY_EPOCHS)
            if data.is_small
            else history.get_cost(history.best_step)
        )

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=fixed.seed),
        # Small data takes many epochs to peak, so early losses say little.
        pruner=optuna.pruners.MedianPruner(n_warmup_steps=5 if data.is_small else 1),
    )
    defaults = {name: getattr(initial, name) for name in names}
    study.enqueue_trial(defaults)
    if "smooth" in names:
        study.enqueue_trial(defaults | {"smooth": not initial.smooth})
    with contextlib.suppress(DeadlineExceeded):
        study.optimize(run_trial, trials)
    return [results[study.best_trial.number]] if results else []


def _summarise_trial(data: Dataset, settings: dict[str, Any], history: History) -> dict[str, Any]:
    full = Settings.load(settings)
    family = create_family(data.manifest.data_schema, data.manifest.field_sizes, full)
    row_count = sum(step.rows for step in history.checks)
    seconds = sum(step.seconds for step in history.checks)
    return {
        "settings": settings,
        "cost": history.get_cost(history.best_step),
        "valid_loss": history.best_step.valid_loss,
        "valid_auc": history.best_step.valid_auc,
        "bytes": family.count_stored_bytes(),
        "rows_per_second": round(row_count / seconds),
    }
