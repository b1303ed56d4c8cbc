"""A store of numbered models, in TensorFlow Serving's layout.

    STORE/<version>/              a SavedModel, with its record in assets.extra
    STORE/_runs/<version>/        its checkpoint, metrics, report and rejected rows
    STORE/_refused/<date>/        what a refused run left for inspection
    STORE/_quarantine/<date>.json the checks that a day failed
    STORE/_unfinished/            the run in progress

The served model is the highest complete version, so one rename publishes. On an object store,
the copy of its graph does, which comes after those of its other files.
"""

import contextlib
import datetime
import logging
from collections.abc import Iterator

from ffm_model.config.base import PathLike
from ffm_model.config.errors import FfmError
from ffm_model.config.manifest import RUNS_DIR
from ffm_model.config.version import Version
from ffm_model.storage import files, locking, runs
from ffm_model.storage.versions import (
    VERSION_RECORD_FILE,
    list_version_directories,
    list_versions,
    read_version_record,
)
from pipelines.retraining.quarantine import Quarantine

CHECKPOINT_FILE = "checkpoint"
_HOLDOUT_FILE = "held-out.parquet"

_log = logging.getLogger(__name__)


class Store:
    """One store. Writing to it requires its `lock`."""

    def __init__(self, path: PathLike) -> None:
        self.path = files.normalize_model_path(path)
        self.work_directory = files.join(self.path, "_unfinished")
        self.quarantine = Quarantine(files.join(self.path, "_quarantine"))
        self._runs_directory = files.join(self.path, RUNS_DIR)
        self._rejections_directory = files.join(self.path, "_refused")

    def get_model_directory(self, version: int) -> str:
        """Returns the path of a version's SavedModel."""
        return files.join(self.path, str(version))

    def get_run_directory(self, version: int) -> str:
        """Returns the path of a version's other training outputs."""
        return files.join(self._runs_directory, str(version))

    def get_checkpoint_path(self, version: int) -> str:
        """Returns the path of a version's training state."""
        return files.join(self.get_run_directory(version), CHECKPOINT_FILE)

    def get_holdout_path(self, version: int) -> str:
        """Returns where release 0.2.0 saved the rows that a version was not trained on."""
        return files.join(self.get_run_directory(version), _HOLDOUT_FILE)

    def read_record(self, version: int) -> Version:
        """Returns a version's record."""
        directory = self.get_model_directory(version)
        record = read_version_record(directory)
        if not record:
            raise FfmError(
                f"{directory} was not published by `ffm retrain`. Move it out of the store, or "
                "choose another store."
            )
        return record

    def read_served_record(self) -> Version | None:
        """Returns the record of the served version, if there is one."""
        numbers = list_versions(self.path)
        return self.read_record(numbers[-1]) if numbers else None

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Excludes other runs. An interrupted run's files stay, so that training can resume."""
        with locking.lock_directory(files.make_directory(self.path)) as self._confirm_lock:
            with runs.remove_on_input_error(self.work_directory):
                yield
            self._confirm_lock()
            files.remove(self.work_directory)

    def publish(self, model_directory: str, run_directory: str, record: Version) -> None:
        """Moves a model and its run directory into the store. The model's move comes last."""
        files.write(files.join(model_directory, VERSION_RECORD_FILE), record.to_json())
        files.make_directory(self._runs_directory)
        for source, target in (
            (run_directory, self.get_run_directory(record.version)),
            (model_directory, self.get_model_directory(record.version)),
        ):
            self._confirm_lock()
            files.remove(target)  # Only a killed run leaves anything under the next number.
            if files.exists(source):
                files.move(source, target)

    def create_rejection_directory(self, date: datetime.date) -> str:
        """Returns an empty directory for what a refused run leaves."""
        directory = files.join(self._rejections_directory, str(date))
        files.remove(directory)
        return files.make_directory(directory)

    def prune(self, keep_count: int) -> None:
        """Keeps the newest `keep_count` versions and rejections, and so the served version."""
        kept_numbers = list_versions(self.path)[-keep_count:]
        for number in list_version_directories(self.path):
            if number < min(kept_numbers, default=0):
                # Without its graph, a partly removed directory is no longer a version.
                files.remove(files.join(self.get_model_directory(number), "saved_model.pb"))
                files.remove(self.get_model_directory(number))
        for name in set(files.list_directory(self._runs_directory)) - set(map(str, kept_numbers)):
            files.remove(files.join(self._runs_directory, name))
        for name in files.list_directory(self._rejections_directory)[:-keep_count]:
            files.remove(files.join(self._rejections_directory, name))


def versions(store: PathLike) -> list[Version]:
    """Returns the records of a store's versions, from the oldest. The last is served.

    Args:
        store: The directory that `retrain` publishes to.

    Example:
        >>> versions("models/clicks")[-1].metrics["log_loss"]
    """
    model_store = Store(store)
    numbers = list_versions(model_store.path)
    if not numbers:
        raise FfmError(f"{model_store.path} holds no versions. Run `ffm retrain` first.")
    return [model_store.read_record(number) for number in numbers]


def rollback(store: PathLike, to: int | None = None) -> Version:
    """Serves an earlier version again, by publishing a copy of it under the next number.

    The next retraining run continues from that copy.

    Args:
        store: The directory that `retrain` publishes to.
        to: The version. By default, the one that was served when the current model was trained.

    Example:
        >>> rollback("models/clicks", to=3).version
    """
    model_store = Store(store)
    versions(store)  # Raises before the lock would create a directory at a mistyped path.
    with model_store.lock():
        records = {record.version: record for record in versions(store)}
        served = records[max(records)]
        target = served.parent if to is None else to
        if target not in records or target == served.version:
            raise FfmError(
                f"There is no earlier version{'' if target is None else f' {target}'} to go back "
                f"to. The store holds {', '.join(map(str, records))}, and the last is served."
            )
        model_directory = files.join(model_store.work_directory, "model")
        run_directory = files.join(model_store.work_directory, "run")
        files.remove(model_store.work_directory)
        files.copy(model_store.get_model_directory(target), model_directory)
        if files.exists(model_store.get_run_directory(target)):
            files.copy(model_store.get_run_directory(target), run_directory)
        changes = served.model_dump(include={"latest_date", "latest_inputs"}) | {
            "version": served.version + 1,
            "start": "rollback",
            "reason": f"a copy of version {target}, in place of version {served.version}",
            "published": datetime.datetime.now(datetime.UTC),
        }
        record = records[target].model_copy(update=changes)
        model_store.publish(model_directory, run_directory, record)
    _log.info("Version %d is now served: %s.", record.version, record.reason)
    return record
