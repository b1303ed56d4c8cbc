"""`ffm retrain`: one idempotent command for a scheduler to run."""

import contextlib
import dataclasses
import datetime
import logging
import os
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any, Literal, overload

from ffm_model.config.base import PathLike
from ffm_model.config.errors import CandidateRefused, FfmError, InsufficientMemoryError
from ffm_model.config.retraining import RetrainingConfig
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings, TunedConfig
from ffm_model.config.version import Version
from ffm_model.machine import get_available_memory
from ffm_model.storage import files
from ffm_model.storage.tracking import track_run
from ffm_model.storage.versions import read_model_info
from ffm_model.training.train import check_settings, read_settings_file
from pipelines.preprocessing.features.tracing import load_schema
from pipelines.retraining.compaction import apply_compactions
from pipelines.retraining.delays import extend_default_window
from pipelines.retraining.plan import Champion, Plan, PlanSummary
from pipelines.retraining.run import execute_plan
from pipelines.retraining.store import Store
from pipelines.retraining.waivers import Waivers
from pipelines.retraining.window import Window, list_window
from pipelines.runtime.runner import Runner
from pipelines.scoring.export import check_onnx_support

ConfigLike = PathLike | Mapping[str, Any]

# A loaded model holds its stored arrays and the scorer's copy of them.
_COPIES_FOR_SCORING = 2

_log = logging.getLogger(__name__)


@overload
def retrain(
    config: ConfigLike,
    date: datetime.date | str,
    force: bool = ...,
    waive: Sequence[str] = ...,
    *,
    beam_args: Sequence[str] = ...,
) -> Version | None: ...
@overload
def retrain(
    config: ConfigLike,
    date: datetime.date | str,
    force: bool = ...,
    waive: Sequence[str] = ...,
    *,
    dry_run: Literal[True],
    beam_args: Sequence[str] = ...,
) -> PlanSummary: ...
def retrain(
    config: ConfigLike,
    date: datetime.date | str,
    force: bool = False,
    waive: Sequence[str] = (),
    *,
    dry_run: bool = False,
    beam_args: Sequence[str] = (),
) -> Version | PlanSummary | None:
    """Trains on the window that ends at `date`, and publishes the best model that passes the gate.

    Args:
        config: The retraining configuration file, or its contents as a mapping.
        date: The window's last day.
        force: Waive every check.
        waive: The checks that may fail in this run, such as `size` or `field:price`.
        dry_run: Return the plan, without reading any row or writing to the store.
        beam_args: Beam's command-line options.

    Returns:
        The new version's record, or None if there was nothing to publish.

    Raises:
        BadDay: A day failed a data check. The served model is unchanged.
        CandidateRefused: The challenger failed the gate. If the baseline was published instead,
            the error's `published` is its record.

    Example:
        >>> retrain("nightly.yaml", "2027-01-02", waive=["size"]).version
    """
    try:
        run_date = datetime.date.fromisoformat(str(date))
    except ValueError:
        raise FfmError(f"The date is {date!r}. Write it as YYYY-MM-DD.") from None
    runner = Runner(beam_args)
    loaded_config = _load_config(config)
    schema, settings = _load_schema_and_settings(loaded_config)
    loaded_config = extend_default_window(loaded_config, schema)
    if loaded_config.onnx:
        check_onnx_support(schema, settings)
    waivers = Waivers([waive] if isinstance(waive, str) else waive, schema, force)
    store = Store(loaded_config.store)
    runner.check_paths([store.path, loaded_config.data])

    with contextlib.nullcontext() if dry_run else store.lock():
        champion = _read_champion(store)
        end_date = loaded_config.get_window_end(run_date)
        if champion and end_date < champion.record.latest_date:
            window = Window(end_date, {end_date: {}})  # An old date's files may have been deleted.
        else:
            window = list_window(loaded_config, run_date, waivers)
        if champion:
            record = apply_compactions(champion.record, window)
            champion = dataclasses.replace(champion, record=record)
        plan = Plan(loaded_config, schema, settings, window, champion)
        if dry_run:
            return plan.summarize()
        if plan.skip_reason:
            _log.info("Nothing to publish: %s.", plan.skip_reason)
            store.prune(loaded_config.keep_versions)  # The last run may have been interrupted.
            return None
        try:
            published = _execute_with_fallback(plan, store, runner, waivers)
        except CandidateRefused as error:
            if error.published:
                _track_version(store, error.published.version)
            raise
    _track_version(store, published.version)
    return published


def _track_version(store: Store, version: int) -> None:
    track_run("retrain", store.get_run_directory(version), store.get_model_directory(version))


def _execute_with_fallback(plan: Plan, store: Store, runner: Runner, waivers: Waivers) -> Version:
    """A cold start drops old tokens, so it may fit in memory where a warm start does not."""
    if plan.champion and not plan.champion.fits_in_memory:
        _log.warning(
            "Version %d does not fit in memory, so the checks and the gate run without it.",
            plan.champion.record.version,
        )
    _log.info("Starting %s: %s.", plan.candidate_names[0], plan.reason)
    try:
        return execute_plan(plan, store, runner, waivers)
    except InsufficientMemoryError:
        if plan.reads_window:
            raise
    cold_plan = dataclasses.replace(plan, warm_start_fits=False)
    return _execute_with_fallback(cold_plan, store, runner, waivers)


def _read_champion(store: Store) -> Champion | None:
    record = store.read_served_record()
    if not record:
        return None
    info = read_model_info(store.get_model_directory(record.version))
    return Champion(
        record,
        info,
        has_checkpoint=files.exists(store.get_checkpoint_path(record.version)),
        fits_in_memory=_COPIES_FOR_SCORING * info.metrics["model"]["bytes"]
        < get_available_memory(),
    )


def _load_config(config: ConfigLike) -> RetrainingConfig:
    """Reads the configuration, and resolves its paths against its own directory."""
    if isinstance(config, Mapping):
        loaded = RetrainingConfig.from_user_input(config, "the retraining configuration")
        directory = os.getcwd()
    else:
        config_path = files.normalize(config)
        loaded = RetrainingConfig.from_yaml(files.read(config_path), config_path)
        directory = posixpath.dirname(config_path)
    names = {"schema_path", "data", "store", "settings_file"}
    resolved_paths = {}
    for name, path in loaded.model_dump(include=names, exclude_none=True).items():
        if files.is_local(path):
            path = files.join(directory, os.path.expanduser(path))
        resolved_paths[name] = files.normalize(path)
    return loaded.model_copy(update=resolved_paths)


def _load_schema_and_settings(config: RetrainingConfig) -> tuple[Schema, Settings]:
    schema = load_schema(Schema.from_yaml(files.read(config.schema_path), config.schema_path))
    tuned = read_settings_file(config.settings_file) if config.settings_file else TunedConfig()
    schema = tuned.add_fields(schema)
    settings = Settings.from_overrides(
        tuned.get_setting_values(), config.settings.model_dump(exclude_unset=True)
    )
    check_settings(settings, schema)
    if settings.refit:
        raise FfmError(
            "Retraining cannot refit: it already trains on its held-out rows after the gate. Put "
            "`refit: false` under `settings`."
        )
    return schema, settings
