"""Chooses unset hyperparameters: by a short greedy search on small data, or else by default."""

import concurrent.futures
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ffm_model.config.errors import DivergenceError
from ffm_model.config.registry import FAMILIES
from ffm_model.config.settings import Settings
from ffm_model.machine import count_cores
from ffm_model.models.families.base import create_family
from ffm_model.training.dataset import Dataset
from ffm_model.training.hardware import has_kernel
from ffm_model.training.loop import TrainedModel, TrainingLoop

_MAX_L2_STEPS = 3
_MAX_PARAMETERS_FOR_LARGE_K = 25_000_000
# The fraction of the loss that a change must gain. A larger k also costs more to serve.
_MIN_GAINS = {"l2": 5e-4, "deep_l2": 2e-4, "smooth": 5e-4, "k": 1.5e-3}
# An epoch of this many rows times ordered field pairs times k takes well under 0.1 seconds.
_CHEAP_EPOCH = 400_000_000
_ROW_OVERHEAD = 100

_log = logging.getLogger(__name__)


Overrides = dict[str, Any]
# A setting's name, and the values to try in turn for as long as each lowers the loss.
Change = tuple[str, list[Any]]


class ChosenSettings(NamedTuple):
    """Settings and, if a search trained them, the model that they gave on one CPU thread."""

    settings: Settings
    trained_model: TrainedModel | None = None


def choose_defaults(data: Dataset, settings: Settings) -> ChosenSettings:
    """Returns the settings with an `l2`, and perhaps with `smooth` or a larger `k`.

    The best values of these vary most between small data sets, where they are also cheap to try.
    """
    fixed_names = list_fixed_settings(data, settings)
    defaults = data.task.get_search_defaults(FAMILIES[settings.model])
    is_l2_set = settings.l2 is not None
    if not is_l2_set:
        settings = settings.model_copy(update={"l2": defaults.l2})
    if "k" not in fixed_names and settings.k != defaults.k:
        settings = settings.model_copy(update={"k": defaults.k})
    schema = data.manifest.data_schema
    epoch_cost = data.train.split.rows * (data.num_fields**2 + _ROW_OVERHEAD) * settings.k
    if is_l2_set or epoch_cost > _CHEAP_EPOCH or not has_kernel(settings, schema):
        return ChosenSettings(settings)

    large_k_settings = settings.model_copy(update={"k": defaults.large_k})
    large_k_family = create_family(schema, data.manifest.field_sizes, large_k_settings)
    if large_k_family.count_floats() > _MAX_PARAMETERS_FOR_LARGE_K:
        fixed_names.add("k")
    all_changes: list[Change] = [
        ("k", [defaults.large_k]),
        ("smooth", [True]),
        *list_l2_changes("l2", defaults.l2, defaults.l2_factor),
    ]
    changes = [(name, values) for name, values in all_changes if name not in fixed_names]
    return _search_defaults(data, settings, changes) if changes else ChosenSettings(settings)


def list_fixed_settings(data: Dataset, settings: Settings) -> set[str]:
    """Returns the settings that no search may change: those that are set or have no effect."""
    names = {*settings.get_ignored_settings(), *settings.model_fields_set}
    if not any(data.is_binned):
        names.add("smooth")
    return names


def round_setting(value: float) -> float:
    """Rounds to three significant digits."""
    return float(f"{value:.3g}")


def list_l2_changes(name: str, default: float, step_factor: float = 2.5) -> list[Change]:
    """Returns geometric steps of an L2 penalty, up and down from its default."""
    return [
        (name, [round_setting(default * factor**step) for step in range(1, _MAX_L2_STEPS + 1)])
        for factor in (step_factor, 1 / step_factor)
    ]


def search_greedily(
    measure_loss: Callable[[Overrides], float],
    changes: Sequence[Change],
    map_trials: Callable[..., Iterable[float]] = map,
) -> Overrides:
    """Forward selection: tries each change alone, and adds them, best first, while the loss falls.

    `map_trials` runs the first trials, which are independent of each other.
    """
    first_trials = [{name: values[0]} for name, values in changes]
    initial_loss, *losses = map_trials(measure_loss, [{}, *first_trials])
    best_loss = initial_loss
    best: Overrides = {}
    for loss, (name, values) in sorted(zip(losses, changes, strict=True)):
        if name in best or not _is_improvement(name, loss, initial_loss):
            continue
        for value in values:
            if best:
                loss = measure_loss(best | {name: value})
            if not _is_improvement(name, loss, best_loss):
                break
            best[name] = value
            best_loss = loss
    return best


def _search_defaults(data: Dataset, settings: Settings, changes: list[Change]) -> ChosenSettings:
    """Searches with concurrent trials, each of which trains on one CPU thread."""
    trial_settings = settings.model_copy(update={"backend": "cpu", "threads": 1})
    trial_data = data.for_settings(trial_settings)
    models: dict[frozenset[Any], TrainedModel] = {}

    def measure_loss(overrides: Overrides) -> float:
        changed_settings = trial_settings.model_copy(update=overrides)
        try:
            trained = TrainingLoop(trial_data, changed_settings, after_epoch=None).run()
        except DivergenceError:  # The final run reports it.
            return math.inf
        models[frozenset(overrides.items())] = trained
        return trained.loss

    with concurrent.futures.ThreadPoolExecutor(settings.threads or count_cores()) as pool:
        best = search_greedily(measure_loss, changes, pool.map)
    if best:
        _log.info("Validation rows chose %s.", ", ".join(f"{k}={v}" for k, v in best.items()))
    return ChosenSettings(settings.model_copy(update=best), models.get(frozenset(best.items())))


def _is_improvement(name: str, loss: float, reference_loss: float) -> bool:
    return loss < reference_loss * (1 - _MIN_GAINS[name])
