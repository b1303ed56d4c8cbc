import types

import pytest

from ffm_model import machine

GIB = 1 << 30
# The contents of /proc/self/cgroup, and of the files under the mount, for cgroups v2 and v1.
CGROUP_LAYOUTS = {
    "0::/pod/box": {
        "pod/cpu.max": "50000 100000", "pod/box/cpu.max": "max 100000",
        "pod/memory.max": GIB, "pod/box/memory.max": "max",
    },
    "4:cpu,cpuacct:/pod/box\n3:memory:/pod/box": {
        "cpu,cpuacct/cpu.cfs_quota_us": 50000, "cpu,cpuacct/cpu.cfs_period_us": 100000,
        "cpu,cpuacct/pod/cpu.cfs_quota_us": -1, "cpu,cpuacct/pod/cpu.cfs_period_us": 100000,
        "memory/pod/memory.limit_in_bytes": GIB, "memory/pod/box/memory.limit_in_bytes": 2**63 - 1,
    },
}  # fmt: skip


@pytest.mark.parametrize("cgroups", CGROUP_LAYOUTS, ids=["v2", "v1"])
def test_the_tightest_limit_of_nested_cgroups_applies(tmp_path, monkeypatch, cgroups):
    for name, text in (CGROUP_LAYOUTS[cgroups] | {"self": cgroups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CGROUP_FILE", tmp_path / "self")
    monkeypatch.setattr(machine, "_CGROUP_MOUNT", tmp_path)
    assert machine.count_cores() == 1 and machine.get_available_memory() < GIB


@pytest.mark.parametrize(
    ("file_system", "variable", "expected_bytes"),
    [("ext4", "UNRELATED", 9 * GIB), ("tmpfs", "UNRELATED", GIB), ("ext4", "CLOUD_RUN_JOB", GIB)],
)
def test_temporary_files_in_memory_are_limited_by_it(
    monkeypatch, file_system, variable, expected_bytes
):
    mount = types.SimpleNamespace(mountpoint="/", fstype=file_system)
    monkeypatch.setattr("psutil.disk_partitions", lambda all: [mount])
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=9 * GIB))
    monkeypatch.setattr(machine, "get_available_memory", lambda: 2 * GIB)
    monkeypatch.setenv(variable, "job")
    assert machine.get_free_disk_bytes() == expected_bytes


@pytest.mark.parametrize("row_count", [0, 1, 32, 33, 101])
def test_chunks_cover_each_row_once(monkeypatch, row_count):
    monkeypatch.setattr(machine, "count_cores", lambda: 3)
    rows = []
    machine.run_in_chunks(lambda chunk: rows.extend(range(chunk.start, chunk.stop)), row_count, GIB)
    assert sorted(rows) == list(range(row_count))
