"""`ffm tune`: searches crosses, settings and ensembles, on a run's existing records."""

import contextlib
import json
import logging
from typing import Any

import yaml

from ffm_model.config import manifest as layout
from ffm_model.config.base import PathLike
from ffm_model.config.errors import DivergenceError, FfmError, MachineError
from ffm_model.config.fields import Cross
from ffm_model.config.registry import FAMILIES
from ffm_model.config.settings import Settings
from ffm_model.export.scoring import make_scorer
from ffm_model.models.families.base import create_family
from ffm_model.storage import files, runs
from ffm_model.storage.records import read_features, read_manifest
from ffm_model.storage.tracking import track_run
from ffm_model.training.dataset import Dataset
from ffm_model.training.deadline import Deadline, DeadlineExceeded
from ffm_model.training.defaults import Overrides, list_l2_changes, search_greedily
from ffm_model.training.hardware import Hardware
from ffm_model.training.search import search_models
from ffm_model.training.train import check_settings, read_settings_file, train_into
from pipelines.preprocessing.encode import save_graphs
from pipelines.tuning.crosses import Pair, add_cross, make_cross_name, screen_pairs
from pipelines.tuning.trials import Trial

_MAX_CROSSES = 4
_TRIALS_PER_CROSS = 3
# A cross or a setting is the best of many on the same rows, so it needs more evidence.
_CONFIDENCE = {"cross": 0.975, "settings": 0.9, "ensemble": 0.8}

_log = logging.getLogger(__name__)


def tune(
    run: PathLike, trials: int = 20, minutes: float | None = None, **settings: Any
) -> dict[str, Any]:
    """Finds the best settings, saves them in the run, and leaves its model in `RUN/model`.

    Args:
        run: The directory that `preprocess` wrote. Its records gain any crosses that are kept.
        trials: How many FFMs to try. FM and linear models get fewer.
        minutes: The maximum time to take, unless one model with the default settings takes longer.
        **settings: Training settings, which stay fixed. With `model`, no other family is tried.

    Returns:
        The `best` settings, each model family's best result under `models`, and under `changes`,
        what each cross, the settings and each ensemble gained and cost, and which were `kept`.

    Example:
        >>> tune("run", minutes=5)["best"]
    """
    run = files.normalize(run)
    fixed = Settings.load(settings)
    if trials < 1 or not (minutes is None or minutes > 0):
        raise FfmError("--trials and --minutes must each be more than 0.")
    manifest = read_manifest(run)
    check_settings(fixed, manifest.data_schema)
    data = Dataset(run, manifest, fixed)
    data.hardware.check_memory(manifest, fixed)
    with runs.stage_results(run, "tune") as staging_directory:
        runs.clear_staging_directory(staging_directory)
        tuner = _Tuner(data, fixed, Deadline.after(minutes))
        tuner.find_crosses(files.join(staging_directory, files.SCRATCH_PREFIX))
        models = tuner.find_settings(trials)
        tuner.try_ensembles()
        trained = tuner.best.trained
        best = tuner.best.settings
        records = run
        if tuner.crosses:
            records = staging_directory
            _move_crossed_records(tuner.best.data.run, staging_directory)
        saved_settings = _make_saved_settings(run, best, tuner.crosses)
        result = {"best": saved_settings, "models": models, "changes": tuner.changes}
        del tuner  # Frees the other trials' weights.
        train_into(staging_directory, records, best, trained)
        settings_yaml = yaml.safe_dump(saved_settings, sort_keys=False)
        files.write(files.join(staging_directory, layout.SETTINGS_FILE), settings_yaml.encode())
        result_json = json.dumps(result, indent=2)
        files.write(files.join(staging_directory, layout.TUNING_FILE), result_json.encode())
    _log.info("The model and its settings are in %s.", run)
    track_run("tune", run)
    return result


def _move_crossed_records(source: str, target: str) -> None:
    """Moves records that have gained crosses, and writes their transform graphs."""
    for name in (layout.RECORDS_DIR, layout.TRANSFORM_DIR):
        files.move(files.join(source, name), files.join(target, name))
    save_graphs(read_features(target, read_manifest(target)), target, raw=True)


def _make_saved_settings(
    run: str, settings: Settings, new_crosses: dict[str, Cross]
) -> dict[str, Any]:
    """Returns the contents of the run's settings file, with the crosses of earlier searches too."""
    saved = settings.without_machine_settings().model_dump(exclude_unset=True, exclude_none=True)
    earlier_crosses = read_settings_file(
        files.join(run, layout.SETTINGS_FILE), missing_ok=True
    ).fields
    crosses = earlier_crosses | new_crosses
    if crosses:
        saved["fields"] = {
            name: cross.model_dump(mode="json", exclude_defaults=True)
            for name, cross in crosses.items()
        }
    return saved


class _Tuner:
    """The `best` trial so far, the `crosses` that its records have gained, and all `changes`."""

    def __init__(self, data: Dataset, fixed: Settings, deadline: Deadline) -> None:
        self._fixed = fixed
        self._deadline = deadline
        self._searches_families = "model" not in fixed.model_fields_set
        self._base_settings = fixed
        self._ensembles: list[str] = []
        while FAMILIES[self._base_settings.model].base:
            self._ensembles.insert(0, self._base_settings.model)
            self._base_settings = self._base_settings.get_base_settings()
        if self._searches_families:
            self._ensembles = _list_usable_ensembles(data, fixed)
        self.crosses: dict[str, Cross] = {}
        self.changes: list[dict[str, Any]] = []
        self.best = Trial.run(data, self._base_settings, Deadline())
        # The best trial of each family that an ensemble may still extend.
        self._bases = {self.best.settings.model: self.best}

    def find_crosses(self, scratch: str) -> None:
        """Adds the most promising cross for as long as training confirms one.

        It does nothing if trees will be tried, since their keys combine fields too, or if
        the task ranks a catalog, whose sampled items would need their own crosses.
        """
        schema = self.best.data.manifest.data_schema
        families = (create_family(schema, [], Settings(model=name)) for name in self._ensembles)
        if schema.ranks_catalog or any(family.base for family in families):
            return
        deadline = self._allocate_time(0.3)
        tried: set[Pair] = set()
        with contextlib.suppress(DeadlineExceeded):
            for _ in range(_MAX_CROSSES):
                if not self._add_next_cross(tried, scratch, deadline):
                    break

    def _add_next_cross(self, tried: set[Pair], scratch: str, deadline: Deadline) -> bool:
        """Tries the most promising pairs that are not in `tried`, until one is kept."""
        deadline.check()
        base = self.best
        score = make_scorer(base.trained.family, base.trained.store_weights())
        candidates = [pair for pair in screen_pairs(base.data, score) if pair not in tried]
        for pair in candidates[:_TRIALS_PER_CROSS]:
            tried.add(pair)
            if self._try_cross(pair, files.join(scratch, str(len(tried))), deadline):
                return True
        return False

    def find_settings(self, trials: int) -> list[dict[str, Any]]:
        """Searches each model family, and returns their best results."""
        data = self.best.data
        initial = self.best.settings
        deadline = self._allocate_time(0.3 if self._ensembles else 0.8)
        best, models = search_models(
            data, self._base_settings, initial, trials, self._searches_families, deadline
        )
        if best != initial:
            self._evaluate_change(
                Trial.run(data, best, Deadline()), "the searched settings", "settings"
            )
        return models

    def try_ensembles(self) -> None:
        """Tries each ensemble whose base has been kept, and is not part of a kept ensemble."""
        for model in self._ensembles:
            base_model = FAMILIES[model].base
            if base_model not in self._bases:
                continue
            is_requested = not self._searches_families
            trial = self._train_ensemble(model, self._bases[base_model], is_requested)
            if trial and self._evaluate_change(
                trial, f"the {model} model", "ensemble", is_requested
            ):
                del self._bases[base_model]

    def _train_ensemble(self, model: str, base: Trial, is_requested: bool) -> Trial | None:
        """Returns the best ensemble that ends in time, searching any `deep_l2` that is not set."""
        values: Overrides = base.settings.model_dump(exclude_unset=True) | {"model": model}
        changes = []
        if "deep_l2" in FAMILIES[model].settings:
            values["deep_l2"] = self._fixed.deep_l2
            if self._fixed.deep_l2 is None:
                values["deep_l2"] = FAMILIES["deepfm"].default_l2
                changes = list_l2_changes("deep_l2", values["deep_l2"])
        deadline = self._allocate_time(0.7)
        trials: list[Trial] = []

        def measure_loss(overrides: Overrides) -> float:
            trial_deadline = Deadline() if is_requested and not trials else deadline
            trial_deadline.check(max((trial.seconds - base.seconds for trial in trials), default=0))
            trials.append(
                Trial.run(base.data, Settings.load(values | overrides), trial_deadline, base)
            )
            return trials[-1].loss

        try:
            search_greedily(measure_loss, changes)
        except (DeadlineExceeded, DivergenceError, MachineError) as error:
            if is_requested and not trials:
                raise
            _log.info("A trial of the %s model was dropped. %s", model, error)
        return min(trials, key=lambda trial: trial.loss, default=None)

    def _try_cross(self, pair: Pair, prefix: str, deadline: Deadline) -> bool:
        """Adds a cross to copies of the records, with two `min_count`s. Returns if one is kept."""
        base = self.best
        name = make_cross_name(base.data.manifest.data_schema, pair)
        results = []
        for min_count in (2, 1):
            deadline.check(base.seconds)
            cross = Cross(cross=pair, min_count=min_count)
            directory = f"{prefix}-{min_count}"
            add_cross(base.data, name, cross, directory)
            data = Dataset(directory, read_manifest(directory), self._base_settings)
            with contextlib.suppress(MachineError, DivergenceError):
                results.append((Trial.run(data, self._base_settings, deadline), cross))
        if not results:
            return False
        trial, cross = min(results, key=lambda result: result[0].loss)
        is_kept = self._evaluate_change(trial, f"the cross {name}", "cross")
        if is_kept:
            self.crosses[name] = cross
        for directory in {trial.data.run for trial, _ in results} - {self.best.data.run}:
            files.remove(directory)
        return is_kept

    def _evaluate_change(
        self, trial: Trial, change: str, change_type: str, is_requested: bool = False
    ) -> bool:
        """Records a change's effect, and makes its trial the best if the change is kept."""
        result = trial.compare_with(self.best, change, _CONFIDENCE[change_type])
        if is_requested:
            result["kept"] = True
        self.changes.append(result)
        verdict = "kept" if result["kept"] else "left out"
        _log.info(
            "With %s, the loss changes by %+.2f%%: %s.", change, -100 * result["gain"], verdict
        )
        if result["kept"]:
            self.best = trial
            self._bases[trial.settings.model] = trial
        return bool(result["kept"])

    def _allocate_time(self, fraction: float) -> Deadline:
        """Returns the deadline for a fraction of the time left before the final training."""
        return self._deadline.allocate_fraction(fraction, reserve=3 * self.best.seconds + 2)


def _list_usable_ensembles(data: Dataset, fixed: Settings) -> list[str]:
    """Returns the ensembles that the schema and the fixed settings allow, each after its base."""
    models = []
    for model, entry in FAMILIES.items():
        if entry.base:
            with contextlib.suppress(FfmError):
                settings = Settings.load(fixed.model_dump(exclude_unset=True) | {"model": model})
                Hardware.choose(settings, data.train.split.rows, data.manifest.data_schema)
                models.append(model)
    return models
