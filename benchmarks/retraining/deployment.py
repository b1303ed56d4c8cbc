"""A directory of daily partitions with a store, and the policies that retrain on it."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self
from unittest import mock

import pandas as pd
import yaml

import pipelines
from benchmarks.retraining.injections import RunInput
from benchmarks.retraining.logs import DailyLog, get_date

# `large` is the default policy as it acts on data that is too large for a daily cold start.
POLICIES = ("default", "large", "cold", "warm")
_NEVER_DAYS = 10**6


@dataclasses.dataclass(frozen=True)
class Deployment:
    """The partitions, configuration and store of one `policy`, in a `directory`."""

    log: DailyLog
    directory: Path
    policy: str

    def copy(self, directory: Path) -> Self:
        """Returns a copy whose files have the same modification times."""
        shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(self.directory, directory)
        return dataclasses.replace(self, directory=directory)

    def export_earlier_days(self, day: int) -> None:
        """Writes the partitions before `day` that are missing, or have gained conversions."""
        self.directory.mkdir(parents=True, exist_ok=True)
        attribution_days = self.log.label_config.get("attribution_days", 0)
        for earlier_day in range(day):
            path = self._get_path(earlier_day)
            if day - earlier_day <= attribution_days or not path.exists():
                self.log.get_partition(earlier_day, day).to_csv(path, index=False)

    def retrain(self, day: int, run_input: RunInput, force: bool = False) -> str:
        """Writes the newest day, retrains, and returns the new version's `start`."""
        run_input.rows.to_csv(self._get_path(day), index=False)
        schema_path = self.directory / "schema.yaml"
        schema_path.write_text(yaml.safe_dump(run_input.schema, sort_keys=False))
        config = {
            "schema": str(schema_path),
            "data": str(self.directory / "{date}.csv"),
            "store": str(self._store),
            "keep_versions": 1,
            "settings": run_input.settings,
        }
        if self.policy == "cold":
            shutil.rmtree(self._store, ignore_errors=True)
        if self.policy == "warm":
            config["rebuild_every_days"] = _NEVER_DAYS
        with _apply_policy(self.policy):
            record = pipelines.retrain(config, get_date(day), force=force)
        return record.start if record else "unchanged"

    def evaluate(self, rows: pd.DataFrame) -> dict[str, Any]:
        """Returns the served model's metrics."""
        return pipelines.evaluate(self._store, rows)

    @property
    def _store(self) -> Path:
        return self.directory / "store"

    def _get_path(self, day: int) -> Path:
        return self.directory / f"{get_date(day)}.csv"


@contextlib.contextmanager
def _apply_policy(policy: str) -> Iterator[None]:
    """Patches the plan, since no setting turns cheap cold starts or early rebuilds off."""
    plan = "pipelines.retraining.plan"
    with contextlib.ExitStack() as stack:
        if policy in ("large", "warm"):
            stack.enter_context(mock.patch(f"{plan}.MAX_CHEAP_COST", 0))
        if policy == "warm":
            stack.enter_context(mock.patch(f"{plan}.Plan.rebuild_interval_days", _NEVER_DAYS))
        yield
