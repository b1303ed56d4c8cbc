"""Imports of the optional libraries, which the package's extras install."""

import importlib
from types import ModuleType

from ffm_model.config.errors import FfmError


def import_optional(module_name: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional library.

    Args:
        module_name: The module to import, such as "deltalake".
        extra: The extra in pyproject.toml that installs it, such as "delta".
        purpose: The subject of the error message, such as "Reading a Delta table".

    Raises:
        FfmError: The module or one of its dependencies is not installed.
    """
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise FfmError(
            f"{purpose} needs the module {error.name}, which is not installed. Install it with "
            f"`pip install 'ffm-beam[{extra}]'`, or `pip install '.[{extra}]'` in a checkout."
        ) from error
