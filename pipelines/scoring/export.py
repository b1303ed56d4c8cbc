"""`ffm export`: a model for runtimes other than TensorFlow."""

import logging

from ffm_model.config.base import PathLike
from ffm_model.config.errors import FfmError
from ffm_model.config.extras import import_optional
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.inference.predictor import Predictor
from ffm_model.storage import files
from ffm_model.storage.versions import find_model, read_model_info

_log = logging.getLogger(__name__)


def export(model: PathLike, output: PathLike, format: str = "onnx") -> None:
    """Writes a model as ONNX, once its scores of sample rows equal those of `predict`.

    Args:
        model: A SavedModel, a run or a store.
        output: The file to write. Weights over 2 GB go to the same path with `.data` appended.
        format: Only `onnx`.

    Raises:
        FfmError: The `onnx` extra is not installed, or ONNX cannot express the model.

    Example:
        >>> export("run", "model.onnx")
    """
    if format != "onnx":
        raise FfmError(f"The format is {format!r}. The only one is 'onnx'.")
    path = files.normalize(output)
    if files.is_directory(path):
        raise FfmError(f"The output {path} is a directory. Name a file, such as model.onnx.")
    model_directory = find_model(model)
    info = read_model_info(model_directory)
    check_onnx_support(info.data_schema, info.settings)
    write_verified_onnx(Predictor(model_directory), path)
    _log.info("Wrote %s.", path)


def check_onnx_support(schema: Schema, settings: Settings) -> None:
    """Raises FfmError if the extra is not installed, or if ONNX cannot express such a model."""
    for module_name in ("onnx", "onnxruntime"):
        import_optional(module_name, "onnx", "ONNX export")
    from ffm_model.export.onnx.model import check_exportable

    check_exportable(schema, settings)


def write_verified_onnx(predictor: Predictor, path: str) -> None:
    """Writes a loaded model as ONNX. Call `check_onnx_support` first."""
    from ffm_model.inference.onnx_export import export_onnx

    export_onnx(predictor, path)
