"""What the HTTP and the gRPC interfaces share."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ffm_model.config.base import PathLike
from ffm_model.config.errors import FfmError
from ffm_model.serving.batching import Batcher
from ffm_model.serving.metrics import MetricsExporter, ServerMetrics, allocate_records
from ffm_model.serving.protocol import RequestError
from ffm_model.serving.watcher import Loaded, Watcher
from ffm_model.storage import files

VERSION_HEADER = "x-model-version"

_log = logging.getLogger(__name__)


class Service:
    """One worker's `models` by name, with their common request queue and metrics exporter.

    Args:
        paths: Each model's path, by name.
        metrics_descriptor: A file that the workers share. By default, metrics are private.

    Attributes:
        is_stopping: Whether the worker is draining its requests before it exits.
    """

    def __init__(
        self,
        paths: Mapping[str, PathLike],
        poll_seconds: float,
        keeps_previous: bool,
        metrics_descriptor: int | None = None,
        worker_index: int = 0,
        worker_count: int = 1,
    ) -> None:
        if not poll_seconds > 0:
            raise FfmError(f"--poll-seconds is {poll_seconds}. Make it more than 0.")
        self.is_stopping = False
        self.batcher = Batcher()
        self._poll_seconds = poll_seconds
        *model_records, other_records = allocate_records(
            len(paths) + 1, worker_count, metrics_descriptor
        )
        self.models = {
            name: HostedModel(name, path, keeps_previous, records, worker_index)
            for (name, path), records in zip(paths.items(), model_records, strict=True)
        }
        self._metrics_by_model = {name: model.metrics for name, model in self.models.items()}
        self._only_model = next(iter(self.models.values())) if len(paths) == 1 else None
        if not self._only_model:
            self._metrics_by_model[""] = ServerMetrics(None, other_records, worker_index)
        self.exporter = MetricsExporter(self._metrics_by_model)

    @property
    def is_ready(self) -> bool:
        """Whether a prediction would be served for every model."""
        return not self.is_stopping and all(model.is_ready for model in self.models.values())

    @contextlib.contextmanager
    def watch_versions(self) -> Iterator[None]:
        """Polls for new versions until the context exits, in one background thread a model."""
        stopped = threading.Event()

        def poll_until_stopped(model: HostedModel) -> None:
            while not stopped.wait(self._poll_seconds):
                model.poll()

        for model in self.models.values():
            threading.Thread(target=poll_until_stopped, args=(model,), daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def find_version(self, name: str, version: int | None) -> Loaded:
        """Returns the requested version, or the newest if `version` is None."""
        return self._find_model(name, version).find_version(version)

    def get_status(self, name: str, version: int | None) -> dict[str, Any]:
        """Returns a GetModelStatusResponse in its JSON form."""
        return self._find_model(name, version).get_status(version)

    def get_metrics(self, name: str) -> ServerMetrics:
        """Returns the metrics that count a request for `name`, which may be unknown."""
        model = self.models.get(name, self._only_model)
        return model.metrics if model else self._metrics_by_model[""]

    def get_current_version(self, name: str) -> int | None:
        """Returns the served version of the model `name`, or else of the server's only model."""
        model = self.models.get(name, self._only_model)
        current = model.watcher.current if model else None
        return current.servable.version if current else None

    def _find_model(self, name: str, version: int | None) -> "HostedModel":
        if name not in self.models:
            raise _make_not_found_error(name, version)
        return self.models[name]


class HostedModel:
    """One model's versions and metrics."""

    def __init__(
        self,
        name: str,
        path: PathLike,
        keeps_previous: bool,
        records: np.ndarray,
        worker_index: int,
    ) -> None:
        self.name = name
        self.watcher = Watcher(files.normalize_model_path(path), keeps_previous)
        self.metrics = ServerMetrics(self.watcher, records, worker_index)
        self.metrics.publish_readiness()
        self.watcher.observe = self.metrics.observe

    @property
    def is_ready(self) -> bool:
        """Whether a prediction would be served, whichever worker receives it."""
        return bool(self.watcher.loaded) and not self.metrics.has_waiting_worker()

    def poll(self) -> None:
        """Loads any new version. It never raises, since that would end the polling thread."""
        try:
            self.watcher.poll()
        except Exception:
            _log.exception("Polling for a new version of %r failed.", self.name)
        self.metrics.publish_readiness()

    def find_version(self, version: int | None) -> Loaded:
        """Returns the requested version, or the newest if `version` is None."""
        loaded_versions = self.watcher.loaded
        for loaded in loaded_versions:
            if version in (None, loaded.servable.version):
                return loaded
        if not loaded_versions:
            raise RequestError(self._describe_unavailability(), 503)
        raise _make_not_found_error(self.name, version)

    def get_status(self, version: int | None) -> dict[str, Any]:
        """Returns a GetModelStatusResponse in its JSON form."""
        failures = self.watcher.failures
        self.find_version(None if version in failures else version)
        states = [(number, "END", "UNKNOWN", error) for number, error in failures.items()]
        for loaded in self.watcher.loaded:
            states.append((loaded.servable.version, "AVAILABLE", "OK", ""))
        statuses = [
            {
                "version": str(number),
                "state": state,
                "status": {"error_code": error_code, "error_message": error_message},
            }
            for number, state, error_code, error_message in states
            if version in (None, number)
        ]
        return {"model_version_status": statuses}

    def _describe_unavailability(self) -> str:
        message = f"The model {self.name!r} is not ready: no version is loaded yet."
        if failures := self.watcher.failures:
            version = max(failures)
            return f"{message} Version {version} failed to load: {failures[version]:.500}"
        return message


def _make_not_found_error(name: str, version: int | None) -> RequestError:
    servable = f"Latest({name})" if version is None else f"Specific({name}, {version})"
    return RequestError(f"Servable not found for request: {servable:.200}", 404)
