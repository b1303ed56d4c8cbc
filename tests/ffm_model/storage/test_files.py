"""The contract that every file system meets."""

import os
from pathlib import Path

import pytest

from ffm_model.config.errors import FfmError, MachineError
from ffm_model.storage import files


@pytest.fixture(params=["local", "objects"])
def directory(request, tmp_path, bucket):
    return str(tmp_path) if request.param == "local" else f"{bucket}/directory"


def write_files(directory, contents):
    for name, data in contents.items():
        files.make_directory(os.path.dirname(f"{directory}/{name}"))
        files.write(f"{directory}/{name}", data)


def test_files_and_directories_are_listed_and_described(directory):
    write_files(directory, {"b": b"12", "a/c": b"3"})
    assert files.list_directory(directory) == ["a", "b"]
    entries = files.list_entries(directory)
    assert [(entry.name, entry.size) for entry in entries] == [("a", None), ("b", 2)]
    assert files.stat(f"{directory}/b").size == 2 and files.stat(f"{directory}/a") is None
    assert files.is_directory(f"{directory}/a") and not files.is_directory(f"{directory}/b")
    with files.open_file(f"{directory}/b") as file:
        assert file.read() == b"12"


def test_a_missing_path_is_empty_and_cannot_be_read(directory):
    path = f"{directory}/missing"
    assert not files.exists(path) and files.list_entries(path) == files.list_directory(path) == []
    files.remove(path)
    with pytest.raises(MachineError, match=f"Cannot read {path}"):
        files.read(path)


def test_a_staged_directory_is_copied_moved_and_removed(directory):
    with files.stage_directory(f"{directory}/first") as local_directory:
        write_files(local_directory, {"a/b": b"1"})
    files.copy(f"{directory}/first", f"{directory}/second")
    files.move(f"{directory}/second", f"{directory}/third")
    files.remove(f"{directory}/first")
    assert files.list_directory(directory) == ["third"]
    assert files.read(f"{directory}/third/a/b") == b"1"


def test_replacing_a_directory_drops_its_old_files(directory):
    write_files(directory, {"source/new": b"1", "target/old": b"2"})
    files.replace(f"{directory}/source", f"{directory}/target", f"{directory}/backup")
    assert files.list_directory(f"{directory}/target") == ["new"]
    assert not files.exists(f"{directory}/source")


def test_an_interrupted_write_leaves_the_previous_file(directory):
    path = f"{directory}/checkpoint"
    files.write(path, b"complete")
    with pytest.raises(KeyboardInterrupt), files.stage_file(path) as staging_path:
        Path(staging_path).write_bytes(b"part")
        raise KeyboardInterrupt
    assert files.read(path) == b"complete"
    assert not os.path.exists(staging_path)


def test_an_unsupported_scheme_is_rejected():
    with pytest.raises(FfmError, match="must be a local path"):
        files.exists("unknown://bucket/file")
