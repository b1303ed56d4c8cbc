"""Compiles Numba functions once, and again whenever the code that they call changes."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numba

KERNEL_SOURCES = sorted(Path(__file__).parent.glob("*.py"))


def compile_cached(sources: Iterable[Path], **options: Any) -> Callable[[Any], Any]:
    """Returns `numba.njit` with a cache on disk, for functions that use code from `sources`.

    Numba watches only a function's own file, so after an upgrade it could load stale code. It
    names the cache after the function, so the name takes a digest of the other files.
    """
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]

    def compile_function(function: Any) -> Any:
        function.__qualname__ += f"_{digest}"
        try:
            return numba.njit(nogil=True, cache=True, **options)(function)
        except RuntimeError:  # No directory is writable, so each process compiles.
            return numba.njit(nogil=True, **options)(function)

    return compile_function
