"""Speeds up imports, defers TensorFlow's until it is needed, and suppresses its start-up log."""

import contextlib
import ctypes
import functools
import gc
import importlib
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

_CUDA_LIBRARIES = (
    "libcudart.so.12", "libcublas.so.12", "libcufft.so.11", "libcusolver.so.11",
    "libcusparse.so.12", "libcudnn.so.9",
)  # fmt: skip


def import_tensorflow() -> None:
    """Imports TensorFlow for an entry point. It changes process-wide state, so a library must not.

    Setting TF_CPP_MIN_LOG_LEVEL to 0, 1 or 2 shows its start-up log.
    """
    # tf.Transform sets this too, but only after TensorFlow has spent a second loading Keras 3.
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
    _prepare_gpu()
    log_level = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if log_level != "3" or "tensorflow" in sys.modules:
        return
    # The first messages are written before TensorFlow has read its log level.
    sys.stderr.flush()
    saved_stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), 2)
        with hide_modules("tf_keras"):
            importlib.import_module("tensorflow").config.list_physical_devices()
    finally:
        os.dup2(saved_stderr, 2)
        os.close(saved_stderr)
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    # Among others, absl warns about each input name that is not a Python identifier.
    logging.getLogger("absl").addFilter(lambda record: record.levelno >= logging.ERROR)


@contextlib.contextmanager
def hide_modules(*modules: str) -> Iterator[None]:
    """Makes importing `modules` fail within the block, so that a library skips optional ones."""
    hidden = [name for name in modules if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@contextlib.contextmanager
def fast_imports(*hidden_modules: str) -> Iterator[None]:
    """Speeds up an entry point's imports, and exempts their objects from garbage collection.

    Keras's optional dependencies and `hidden_modules` are hidden for the duration.
    """
    gc.disable()
    try:
        with hide_modules("scipy", "h5py", "PIL", *hidden_modules):
            yield
    finally:
        gc.freeze()
        gc.enable()


def make_lazy_getattr(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Returns a package's `__getattr__`, which imports each name from `modules[name]`."""

    def import_attribute(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        # Imports create millions of long-lived objects. Garbage collection would take a fifth of
        # the import time.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            _prepare_gpu()
            return getattr(importlib.import_module(modules[name]), name)
        finally:
            if was_enabled:
                gc.enable()

    return import_attribute


def _prepare_gpu() -> None:
    """Must be called before TensorFlow enumerates the GPUs."""
    # Otherwise TensorFlow allocates all of the GPU's memory.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    _load_cusolver()


@functools.cache
def _load_cusolver() -> None:
    """Loads pip's cuSOLVER, whose directory is missing from TensorFlow 2.21's RUNPATH.

    TensorFlow would otherwise register no GPU. `dlopen` finds a loaded library by its soname.
    """
    package_spec = importlib.util.find_spec("nvidia")
    if package_spec is None:
        return
    for directory in package_spec.submodule_search_locations or ():
        for path in Path(directory).glob("cusolver/lib/libcusolver.so.*"):
            with contextlib.suppress(OSError):  # `explain_missing_gpu` reports it.
                ctypes.CDLL(str(path))


def explain_missing_gpu() -> str | None:
    """Returns the likely reason that TensorFlow has no GPU, or None if none is expected."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or _get_load_error("libcuda.so.1"):
        return None
    for library in _CUDA_LIBRARIES:
        if error := _get_load_error(library):
            return f'{error}. Install the CUDA libraries with `pip install "ffm-beam[gpu]"`'
    return "the driver may be too old, or see no device; TF_CPP_MIN_LOG_LEVEL=0 shows the cause"


def _get_load_error(library: str) -> str | None:
    try:
        ctypes.CDLL(library)
    except OSError as error:
        return str(error)
    return None
