"""Checkpoints: one file that holds a line of JSON and then arrays in NumPy's `.npy` format."""

import math
import mmap
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
import pydantic

from ffm_model.config.errors import FfmError
from ffm_model.config.history import History
from ffm_model.config.manifest import StoredDocument
from ffm_model.models.weights import Array, Weights
from ffm_model.storage import files

_CHUNK_ELEMENTS = 1 << 18
_HEADER_READ_BYTES = 1 << 16


class CheckpointHeader(StoredDocument):
    """A checkpoint's first line.

    Attributes:
        fingerprint: Identifies the records and settings that it belongs to.
        history: The evaluation steps so far.
        groups: The names of the arrays that follow, group by group.
    """

    format_version: int = 2
    fingerprint: str = ""
    history: History | None = None
    groups: dict[str, tuple[str, ...]] = pydantic.Field(default_factory=dict)

    @classmethod
    def migrate(cls, document: dict[str, Any]) -> dict[str, Any]:
        if document["format_version"] > 1:
            return document
        # In format 1 every group had three arrays, of which the `counts` group used the second.
        groups = {
            group: ("", "counts", "") if group == "counts" else ("bias", "linear", "latent")
            for group in document["groups"]
        }
        return document | {"groups": groups}


def save(path: str, header: CheckpointHeader, get_group: Callable[[str], Weights]) -> None:
    """Writes the header's groups. It holds one group, and one chunk of an array, at a time."""
    with files.stage_file(path) as staging_path, open(staging_path, "wb") as file:
        file.write(header.to_json() + b"\n")
        for group, names in header.groups.items():
            _write_group(file, get_group(group), names)


def _write_group(file: BinaryIO, arrays: Weights, names: tuple[str, ...]) -> None:
    for name in names:
        _write_array(file, arrays[name])


def _write_array(file: BinaryIO, array: Array) -> None:
    descriptor = np.lib.format.dtype_to_descr(array.dtype)
    np.lib.format.write_array_header_1_0(
        file, {"descr": descriptor, "fortran_order": False, "shape": array.shape}
    )
    if not array.shape:
        file.write(array.tobytes())
        return
    chunk_rows = 1 + _CHUNK_ELEMENTS // max(1, math.prod(array.shape[1:]))
    for start in range(0, array.shape[0], chunk_rows):
        file.write(np.ascontiguousarray(array[start : start + chunk_rows]).ravel().data)


def read_header(path: str) -> CheckpointHeader | None:
    """Returns a checkpoint's header, or None if there is no checkpoint."""
    if not files.exists(path):
        return None
    with files.report_errors(f"read {path}"), files.open_file(path) as file:
        # `readline` would read an object one byte at a time.
        prefix = b""
        while chunk := file.read(_HEADER_READ_BYTES):
            prefix += chunk
            if b"\n" in chunk:
                break
        return CheckpointHeader.from_json(prefix.partition(b"\n")[0], path)


def load(path: str) -> dict[str, Weights]:
    """Returns a checkpoint's groups as copy-on-write memory maps, which allocate no memory."""
    local_copy = files.LocalCopy(path)
    with files.report_errors(f"read {path}"), open(local_copy.path, "rb") as file:
        groups = CheckpointHeader.from_json(file.readline(), path).groups
        memory_map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        try:
            return {
                group: {name: _map_next_array(file, memory_map) for name in names}
                for group, names in groups.items()
            }
        except ValueError:
            raise FfmError(f"The checkpoint {path} is damaged. Delete it to start again.") from None


def _map_next_array(file: BinaryIO, memory_map: mmap.mmap) -> np.ndarray:
    """Returns a view of the array at the position of `file`, and seeks past it."""
    np.lib.format.read_magic(file)
    shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    elements = np.frombuffer(memory_map, dtype, math.prod(shape), file.tell())
    file.seek(file.tell() + elements.nbytes)
    return elements.reshape(shape, order="F" if is_fortran_order else "C")
