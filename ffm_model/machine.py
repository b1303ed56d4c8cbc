"""The cores, memory and disk space that this process may use, within a container's limits."""

import concurrent.futures
import contextlib
import ctypes
import math
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

_CGROUP_FILE = Path("/proc/self/cgroup")
_CGROUP_MOUNT = Path("/sys/fs/cgroup")
_CHUNK_BYTES = 1 << 19
_MIN_CHUNKS_PER_THREAD = 32


def count_cores() -> int:
    """Returns the number of cores, limited by the CPU affinity and the cgroup's quota."""
    # `benchmarks.bundled` also runs on Python 3.12, which has no `process_cpu_count`.
    core_count = getattr(os, "process_cpu_count", os.cpu_count)() or 1
    limits = [limit for limit in _read_cgroup_limits("cpu", "cpu.max") if len(limit) == 2]
    v1_quotas = _read_cgroup_limits("cpu", "cpu.cfs_quota_us")
    v1_periods = _read_cgroup_limits("cpu", "cpu.cfs_period_us")
    limits += [quota + period for quota, period in zip(v1_quotas, v1_periods, strict=False)]
    return min([core_count, *(math.ceil(quota / period) for quota, period in limits if quota > 0)])


def get_available_memory() -> int:
    """Returns the bytes that can still be allocated, on the host and within the cgroup's limit."""
    limits = _read_cgroup_limits("memory", "memory.max")
    limits += _read_cgroup_limits("memory", "memory.limit_in_bytes")
    resident_bytes = psutil.Process().memory_info().rss
    remaining_bytes = [limit[0] - resident_bytes for limit in limits if limit]
    return min([int(psutil.virtual_memory().available), *remaining_bytes])


def get_free_disk_bytes() -> int:
    """Returns the free bytes of the temporary directory.

    If its files count as memory, half of the available memory is left to the process.
    """
    directory = Path(tempfile.gettempdir()).resolve()
    free_bytes = shutil.disk_usage(directory).free
    if _is_memory_backed(directory):
        return min(free_bytes, get_available_memory() // 2)
    return free_bytes


def _is_memory_backed(directory: Path) -> bool:
    # Cloud Run sets one of these. Its root file system is memory, whatever type it reports.
    if "CLOUD_RUN_JOB" in os.environ or "K_SERVICE" in os.environ:
        return True
    mounts = psutil.disk_partitions(all=True)
    types_by_mount_point = {Path(mount.mountpoint): mount.fstype for mount in mounts}
    for path in (directory, *directory.parents):
        if path in types_by_mount_point:
            return types_by_mount_point[path] in ("tmpfs", "ramfs")
    return False


def release_memory() -> None:
    """Returns freed memory to the operating system. glibc's allocator would otherwise keep it."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def format_size(num_bytes: float) -> str:
    """Returns a size such as `12.3 MB`."""
    power = min(4, max(1, int(math.log10(max(num_bytes, 1))) // 3))
    return f"{num_bytes / 1000**power:,.1f} {'kMGT'[power - 1]}B"


def _read_cgroup_limits(controller: str, file_name: str) -> list[list[int]]:
    """Returns the numbers in `file_name`, for this process's cgroup and each ancestor, v1 or v2.

    The list of a cgroup whose limit is `max` is empty.
    """
    limits = []
    with contextlib.suppress(OSError):
        for line in _CGROUP_FILE.read_text().splitlines():
            _, controllers, cgroup = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            # In a container, the mount's root may be the cgroup itself.
            cgroup_path = Path(cgroup.lstrip("/"))
            for directory in (cgroup_path, *cgroup_path.parents):
                path = _CGROUP_MOUNT / controllers / directory / file_name
                if path.exists():
                    words = path.read_text().split()
                    limits.append([] if "max" in words else list(map(int, words)))
    return limits


def run_in_chunks(task: Callable[[slice], Any], num_rows: int, row_bytes: int) -> None:
    """Calls `task` on slices of rows that fit in the CPU cache, in threads if there are many.

    Filling a new array is dominated by page faults, which threads incur in parallel.
    """
    chunk_rows = 1 + _CHUNK_BYTES // max(1, row_bytes)
    chunk_starts = range(0, num_rows, chunk_rows)
    chunk_count = len(chunk_starts)
    thread_count = count_cores() if chunk_count > _MIN_CHUNKS_PER_THREAD else 1
    chunks_per_thread = max(_MIN_CHUNKS_PER_THREAD, math.ceil(chunk_count / thread_count))

    def run_chunks(first_chunk: int) -> None:
        for start in chunk_starts[first_chunk : first_chunk + chunks_per_thread]:
            task(slice(start, min(start + chunk_rows, num_rows)))

    if chunk_count <= chunks_per_thread:
        run_chunks(0)
        return
    with concurrent.futures.ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(run_chunks, range(0, chunk_count, chunks_per_thread)))
