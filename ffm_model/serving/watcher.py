"""Keeps the newest working version of a model loaded."""

import contextlib
import copy
import dataclasses
import datetime
import functools
import gc
import logging
import posixpath
import re
import time
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tensorflow.core.protobuf import saved_model_pb2

from ffm_model.config.errors import FfmError, MachineError
from ffm_model.config.manifest import MANIFEST_FILE
from ffm_model.export.model import Model, make_missing_row
from ffm_model.inference.predictor import Predictor
from ffm_model.machine import release_memory
from ffm_model.serving.engine import Engine
from ffm_model.storage import files
from ffm_model.storage.versions import find_model, list_versions, read_version_record

_MAX_RETRY_SECONDS = 60
# What a store can hold before its first version is complete. `lost+found` is on a new volume.
_STORE_ENTRY = re.compile(r"[0-9]+|[._].*|lost\+found")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Servable:
    """A model on disk. `modified_time` distinguishes two that have had the same directory."""

    version: int
    directory: str
    modified_time: float


@dataclasses.dataclass(frozen=True, eq=False)
class Loaded:
    """A model that is loaded and warm.

    Attributes:
        publication_time: In epoch seconds. Without a version record, the time of its export.
        data_date: The newest day in its training data, if it has a version record.
    """

    servable: Servable
    engine: Engine
    signature_defs: Mapping[str, Any]
    publication_time: float
    data_date: datetime.date | None

    @functools.cached_property
    def text_input_names(self) -> set[str]:
        """The request keys of the columns that the model takes as strings."""
        info = self.engine.model.info
        columns = info.data_schema.text_columns
        return {*columns, *(info.data_schema.column_names[column] for column in columns)}


class _LoadFailure(NamedTuple):
    message: str
    backoff_seconds: float
    retry_time: float


class Watcher:
    """Watches a store, a run or one model. The last two are always version 1.

    Attributes:
        loaded: The version to serve, and with `keeps_previous` the one before it. It is empty until
            the store has a version. It is replaced atomically, and a request keeps its version.
        failures: The error message of each newer version that could not be loaded.
        observe: Called with each model's scored rows.

    Raises:
        FfmError: `path` is neither a model nor a store, or none of its versions can be loaded.
    """

    def __init__(self, path: str, keeps_previous: bool = False) -> None:
        self._path = path
        self._keeps_previous = keeps_previous
        self._load_failures: dict[Servable, _LoadFailure] = {}
        self._dropped_models: list[weakref.ref[Model]] = []
        self.loaded: list[Loaded] = []
        self.failures: dict[int, str] = {}
        self.observe: Callable[[Model, np.ndarray, list[int]], None] = lambda *_: None
        self._update_versions()
        if self.loaded:
            return
        if self.failures:
            raise FfmError(self.failures[max(self.failures)])
        _log.warning("%s has no version yet. The server is not ready until one appears.", path)

    @property
    def current(self) -> Loaded | None:
        """The version to serve, if there is one."""
        return self.loaded[0] if self.loaded else None

    def poll(self) -> None:
        """Switches to the highest version that loads, if it is not the current one."""
        with contextlib.suppress(FfmError):  # The store may be changing. The next poll retries.
            self._update_versions()
        if self._dropped_models:  # A model's last requests may end only after several polls.
            gc.collect()  # A model's graphs hold reference cycles.
            self._dropped_models = [reference for reference in self._dropped_models if reference()]
            release_memory()

    def _update_versions(self) -> None:
        directories = self._list_directories()
        newest = self._load_newest(directories)
        if not newest:
            return
        version = newest.servable.version
        replaced = self.loaded
        previous = []
        if self._keeps_previous and replaced:
            previous = [loaded for loaded in replaced if loaded.servable.version < version][:1]
        elif self._keeps_previous:
            previous = self._load_previous(directories, version)
        self.loaded = [newest, *previous]
        _log.info("Serving version %d of %s.", version, self._path)
        for loaded in replaced:
            if loaded not in previous:
                self._dropped_models.append(weakref.ref(loaded.engine.model))

    def _list_directories(self) -> dict[int, str]:
        """Returns each version's directory, from the oldest."""
        if versions := list_versions(self._path):
            return {version: files.join(self._path, str(version)) for version in versions}
        try:
            return {1: find_model(self._path)}
        except FfmError as error:
            if isinstance(error, MachineError) or not _can_become_store(self._path):
                raise
        return {}

    def _load_newest(self, directories: Mapping[int, str]) -> Loaded | None:
        """Returns the highest version that loads, or None if that is the current one."""
        load_failures = {}
        newest = None
        for version in reversed(list(directories)):
            servable = _get_servable(version, directories[version])
            if self.current and servable == self.current.servable:
                break
            failure = self._load_failures.get(servable)
            if failure and time.monotonic() < failure.retry_time:
                load_failures[servable] = failure
                continue
            try:
                newest = self._load_servable(servable)
                break
            except Exception as error:  # No error in a new version may stop the old one.
                _log.warning("Version %d of %s cannot be served. %s", version, self._path, error)
                # The first retries are quick, because the version may still be being copied.
                backoff = min(2 * failure.backoff_seconds, _MAX_RETRY_SECONDS) if failure else 1
                retry_time = time.monotonic() + backoff
                load_failures[servable] = _LoadFailure(str(error), backoff, retry_time)
        self._load_failures = load_failures
        self.failures = {
            servable.version: failure.message for servable, failure in load_failures.items()
        }
        return newest

    def _load_previous(self, directories: Mapping[int, str], newest_version: int) -> list[Loaded]:
        """Returns the version before `newest_version`, or an empty list."""
        version = max((number for number in directories if number < newest_version), default=None)
        if version is None:
            return []
        try:
            return [self._load_servable(_get_servable(version, directories[version]))]
        except Exception as error:
            _log.warning("The previous version, %d, cannot be served. %s", version, error)
            return []

    def _load_servable(self, servable: Servable) -> Loaded:
        """Loads a model, and warms up and checks each signature with one row."""
        directory = servable.directory
        engine = Engine(Predictor(directory))
        model = engine.model
        row = make_missing_row(model.info.data_schema)
        for name, columns in model.signatures.items():
            call = engine.protocol.from_columns(name, {column: row[column] for column in columns})
            [outputs] = engine.run_calls([call])
            if isinstance(outputs, Exception):
                raise FfmError(f"The model in {directory} cannot score a row: {outputs}")
            if not np.isfinite(outputs.get(model.task.output_name, 0)).all():
                raise FfmError(f"The model in {directory} gives scores that are not finite.")
        engine.observe = lambda *counts: self.observe(model, *counts)
        signature_defs = _read_signature_defs(model.local_copy.path)
        record = None
        with contextlib.suppress(FfmError):  # Only the metrics need the record.
            record = read_version_record(model.local_copy.path)
        if not record:
            return Loaded(servable, engine, signature_defs, servable.modified_time, None)
        return Loaded(servable, engine, signature_defs, record.published.timestamp(), record.date)


def _can_become_store(path: str) -> bool:
    """Whether `path` is a store with no version yet, or a directory that can still be created."""
    if files.is_directory(path):
        return all(_STORE_ENTRY.fullmatch(name) for name in files.list_directory(path))
    if not files.is_local(path):
        return not files.exists(path)
    if any(ancestor.is_file() for ancestor in (Path(path), *Path(path).parents)):
        return False
    # A missing RUN/model means that the run has not been trained.
    return not files.exists(files.join(posixpath.dirname(path), MANIFEST_FILE))


def _get_servable(version: int, directory: str) -> Servable:
    graph_file = files.stat(files.join(directory, files.GRAPH_FILE))
    if not graph_file:
        raise FfmError(f"{directory} holds no SavedModel.")
    return Servable(version, directory, graph_file.modified)


def _read_signature_defs(directory: str) -> dict[str, Any]:
    serialized = files.read(files.join(directory, files.GRAPH_FILE))
    signature_defs = saved_model_pb2.SavedModel.FromString(serialized).meta_graphs[0].signature_def
    # A copy does not keep the whole graph in memory.
    return {name: copy.deepcopy(signature) for name, signature in signature_defs.items()}
