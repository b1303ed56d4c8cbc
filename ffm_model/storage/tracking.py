"""Logs a finished run to MLflow, if a tracking URI is set."""

import contextlib
import logging
import os
import posixpath
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

from ffm_model.config import manifest as layout
from ffm_model.config.extras import import_optional
from ffm_model.storage import files
from ffm_model.storage.versions import read_model_info, read_version_record

_DISTRIBUTION = "ffm-beam"
# The module whose `_load_pyfunc` opens the logged model.
_LOADER_MODULE = "ffm_model.inference.pyfunc"
_ARTIFACT_FILES = (layout.REPORT_FILE, layout.METRICS_FILE)
_TUNING_FILES = (layout.SETTINGS_FILE, layout.TUNING_FILE)
# MLflow's own default of 7 retries would delay a command by minutes while the server is down.
_RETRIES_VARIABLE = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"
_DEFAULT_RETRY_COUNT = 2

_log = logging.getLogger(__name__)


def track_run(command: str, run_directory: str, model_directory: str | None = None) -> None:
    """Logs results that are already saved. A failure is only a warning.

    Args:
        command: The command that wrote them, such as "fit".
        run_directory: Holds the report and the metrics.
        model_directory: The SavedModel, if it is not in `run_directory`.
    """
    if not _is_tracking_uri_set():
        return
    model_directory = model_directory or files.join(run_directory, layout.MODEL_DIR)
    try:
        mlflow = import_optional("mlflow", "mlflow", "Tracking")
        # MLflow prints links on stdout, which is for a command's result.
        with _limit_retries(), contextlib.redirect_stdout(sys.stderr):
            _log_run(mlflow, command, run_directory, model_directory)
    except Exception as error:
        _log.warning(
            "The model is saved in %s, but logging it to MLflow failed: %.500s",
            model_directory, error,
        )  # fmt: skip


def _is_tracking_uri_set() -> bool:
    if mlflow := sys.modules.get("mlflow"):
        return bool(mlflow.is_tracking_uri_set())
    return bool(os.environ.get("MLFLOW_TRACKING_URI"))


@contextlib.contextmanager
def _limit_retries() -> Iterator[None]:
    was_set = _RETRIES_VARIABLE in os.environ
    os.environ.setdefault(_RETRIES_VARIABLE, str(_DEFAULT_RETRY_COUNT))
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(_RETRIES_VARIABLE, None)


def _log_run(mlflow: Any, command: str, run_directory: str, model_directory: str) -> None:
    model_copy = files.LocalCopy(model_directory)
    info = read_model_info(model_copy.path)
    schema = info.data_schema
    name = posixpath.basename(run_directory)
    parameters = info.settings.model_dump(exclude_none=True)
    parameters |= {"task": schema.task, "field_count": len(schema.fields)}
    metrics = _select_numbers(info.metrics["best"], "best_")
    metrics |= _select_numbers(info.metrics["rows"], "rows_")
    metrics |= _select_numbers(info.metrics["model"], "model_")
    metrics |= _select_numbers(info.metrics)
    if record := read_version_record(model_copy.path):
        name = f"{posixpath.basename(posixpath.dirname(model_directory))}/{record.version}"
        parameters |= record.model_dump(include={"version", "date", "start"}, mode="json")
        metrics |= _select_numbers(record.metrics, "gate_")
        metrics |= _select_numbers(record.served_metrics or {}, "gate_served_")

    tags = {"ffm.command": command, "ffm.model_directory": model_directory}
    with mlflow.start_run(run_name=name, nested=bool(mlflow.active_run()), tags=tags):
        mlflow.log_params(parameters, synchronous=True)
        mlflow.log_metrics(metrics, synchronous=True)
        for step, epoch in enumerate(info.metrics["epochs"], 1):
            mlflow.log_metrics(_select_numbers(epoch, "epoch_"), step, synchronous=True)
        mlflow.log_text(str(schema), "schema.yaml")
        for file_name in _ARTIFACT_FILES + (_TUNING_FILES if command == "tune" else ()):
            contents = files.read(files.join(run_directory, file_name))
            mlflow.log_text(contents.decode(), file_name)
        mlflow.pyfunc.log_model(
            name="model",
            loader_module=_LOADER_MODULE,
            data_path=model_copy.path,
            pip_requirements=[f"{_DISTRIBUTION}=={metadata.version(_DISTRIBUTION)}"],
        )


def _select_numbers(values: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    return {
        f"{prefix}{name}": value for name, value in values.items() if type(value) in (int, float)
    }
