"""Names the models that one server hosts. It does not import TensorFlow."""

import os
import re
from collections.abc import Sequence

from ffm_model.config.base import PathLike
from ffm_model.config.errors import FfmError

ModelPaths = PathLike | Sequence[PathLike]
ModelNames = str | Sequence[str] | None


def name_models(model: ModelPaths, name: ModelNames) -> dict[str, str]:
    """Maps each model's name in URLs to its path. The default name is the directory's."""
    paths = [model] if isinstance(model, str | os.PathLike) else list(model)
    names = [name] if isinstance(name, str) else list(name or map(_get_default_name, paths))
    if not paths:
        raise FfmError("The list of models is empty. Give at least one.")
    if len(names) != len(paths):
        raise FfmError(
            f"--model has {len(paths)} values and --name has {len(names)}. Give one name for each "
            "model, in the same order."
        )
    for model_name in names:
        if not re.fullmatch(r"[\w.-]+", model_name):
            raise FfmError(
                f"The name {model_name!r} cannot be part of a URL. Use letters, digits, - and _."
            )
        if names.count(model_name) > 1:
            raise FfmError(f"Several models are named {model_name!r}. Give each its own --name.")
    return dict(zip(names, [os.fspath(path) for path in paths], strict=True))


def _get_default_name(path: PathLike) -> str:
    return re.sub(r"[^\w.-]", "_", os.path.basename(os.path.abspath(os.path.expanduser(path))))
