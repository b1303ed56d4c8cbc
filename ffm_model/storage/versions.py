"""Resolves a path to a SavedModel, and lists the versions in a model store."""

import re

from ffm_model.config.errors import FfmError
from ffm_model.config.estimator import FittedEstimator, ModelLike
from ffm_model.config.manifest import MODEL_DIR, MODEL_INFO_FILE, PREVIOUS_DIR, ModelInfo
from ffm_model.config.version import Version
from ffm_model.storage import files

VERSION_RECORD_FILE = "assets.extra/version.json"


def list_version_directories(store: str) -> list[int]:
    """Returns the numbers of a store's version directories, complete or not, in ascending order."""
    names = files.list_directory(store)
    return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name))


def list_versions(store: str) -> list[int]:
    """Returns the numbers of the versions that have a complete model, in ascending order."""
    return [
        number
        for number in list_version_directories(store)
        if files.stat(files.join(store, str(number), files.GRAPH_FILE))
    ]


def find_model(path: ModelLike) -> str:
    """Returns a SavedModel's directory: `path` itself, a run's model, or a store's latest one."""
    if isinstance(path, FittedEstimator):
        return path.get_model_directory()
    path = files.normalize_model_path(path)
    for directory in (path, files.join(path, MODEL_DIR)):
        if files.exists(files.join(directory, MODEL_INFO_FILE)):
            return directory
    if versions := list_versions(path):
        return files.join(path, str(versions[-1]))
    run = path.removesuffix(f"/{MODEL_DIR}")
    previous_model = files.join(run, PREVIOUS_DIR, MODEL_DIR)
    if files.exists(previous_model):
        raise FfmError(
            f"{run} has new records, and no model trained on them. Run `ffm train {run}`, or pass "
            f"the previous model, {previous_model}."
        )
    raise FfmError(f"{path} is not a model. Pass the RUN/model directory that `ffm train` wrote.")


def read_model_info(model_directory: str) -> ModelInfo:
    """Returns a model's metadata, without loading its graph."""
    path = files.join(model_directory, MODEL_INFO_FILE)
    return ModelInfo.from_json(files.read(path), path)


def read_version_record(model_directory: str) -> Version | None:
    """Returns a model's record, or None if `ffm retrain` did not publish it."""
    path = files.join(model_directory, VERSION_RECORD_FILE)
    return Version.from_json(files.read(path), path) if files.exists(path) else None
