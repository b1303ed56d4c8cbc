"""`gs://` and `s3://` on an emulator: directory markers, irregular keys and versions."""

import itertools
import os
import threading
from pathlib import Path

import deltalake
import pyarrow as pa
import pytest
from werkzeug.wrappers import Response

from ffm_model.config.errors import FfmError, MachineError
from ffm_model.storage import files, objects
from ffm_model.storage.versions import list_versions
from pipelines.readers.listing import list_files


def match_keys(root, pattern):
    return [file.path.removeprefix(f"{root}/") for file in list_files(f"{root}/{pattern}")]


def test_a_directory_is_uploaded_moved_downloaded_and_removed(
    root, emulator, tmp_path, monkeypatch
):
    monkeypatch.setattr(objects, "_PART_BYTES", 1000)
    monkeypatch.setattr(objects, "_DOWNLOAD_CHUNK_BYTES", 1000)
    contents = {"a b+c%20#?.csv": b"1", "é/数据": b"2", "empty": b"", "parts": os.urandom(2500)}
    for name, data in contents.items():
        path = tmp_path / "source" / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
    files.copy(str(tmp_path / "source"), f"{root}/first")
    files.move(f"{root}/first", f"{root}/second")
    assert set(emulator.objects) == {f"second/{name}" for name in contents}
    assert any("partNumber" in request.args for request in emulator.requests)
    local_copy = files.LocalCopy(f"{root}/second")
    assert {name: Path(local_copy.path, name).read_bytes() for name in contents} == contents
    files.remove(f"{root}/second")
    assert not emulator.objects


@pytest.mark.parametrize("suffix", ["/", "", "_$folder$"])
def test_directory_markers_are_not_files(root, emulator, suffix):
    directories = ["store/1", "store/1/assets", "store/1/variables", "store/2"]
    emulator.put_objects({directory + suffix: b"" for directory in directories})
    file_names = ["assets/vocabulary", "saved_model.pb", "variables/index"]
    emulator.put_objects({f"store/1/{name}": b"data" for name in file_names})
    emulator.put_objects({"store/2/variables/index": b"data"})

    assert files.is_directory(f"{root}/store/1") and files.stat(f"{root}/store/1") is None
    assert files.list_directory(f"{root}/store/1") == ["assets", "saved_model.pb", "variables"]
    assert list_versions(f"{root}/store") == [1]
    assert match_keys(root, "store/1") == [f"store/1/{name}" for name in file_names]
    local_copy = files.LocalCopy(f"{root}/store")
    assert Path(local_copy.path, "1/variables/index").read_bytes() == b"data"
    files.copy(f"{root}/store/1", f"{root}/copy")
    files.remove(f"{root}/store")
    assert sorted(emulator.objects) == [f"copy/{name}" for name in file_names]


def test_a_marker_alone_is_an_empty_directory(root, emulator):
    emulator.put_objects({"empty/": b""})
    assert files.exists(f"{root}/empty") and files.list_directory(f"{root}/empty") == []
    files.remove(f"{root}/empty")
    assert not files.exists(f"{root}/empty")


@pytest.mark.parametrize("log", [".hoodie/a", "metadata/v1.metadata.json"])
def test_a_table_is_detected_behind_a_directory_marker(root, emulator, log):
    marker = log.split("/")[0] + "/"
    emulator.put_objects({f"t/{marker}": b"", f"t/{log}": b"{}", "t/day=1/a.parquet": b"data"})
    with pytest.raises(FfmError, match=f"{root}/t is an? .* table"):
        list_files(f"{root}/t/day=1")


def test_a_delta_table_is_listed_from_its_log(root, emulator, tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"day": [1, 2], "a": [3, 4]}), partition_by="day")
    deltalake.DeltaTable(tmp_path).delete("day = 1")
    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    objects_by_key = {f"t/{path.relative_to(tmp_path)}": path.read_bytes() for path in paths}
    emulator.put_objects(objects_by_key | {"t/_delta_log/": b""})

    [file] = list_files(f"{root}/t")

    assert (file.partition, file.read_head(4)) == ({"day": "2"}, b"PAR1")


def test_only_a_denied_listing_counts_as_no_table_log(root, emulator):
    emulator.put_objects({"logs/a.csv": b"data"})

    def fail_log_listing(request, serve):
        return Response(status=status) if "_delta_log" in request.url else serve()

    emulator.intercept = fail_log_listing
    status = 403
    assert match_keys(root, "logs") == ["logs/a.csv"]
    status = 400
    with pytest.raises(MachineError, match="_delta_log"):
        list_files(f"{root}/logs")


def test_irregular_keys_are_matched_read_and_removed_but_not_copied(root, emulator, tmp_path):
    keys = ["d/a.csv", "d//b.csv", "d/tab\t.txt", "d/../outside.csv", "d/./e.csv", "outside.csv"]
    emulator.put_objects({key: key.encode() for key in keys})
    assert match_keys(root, "d/*.csv") == ["d/a.csv"]
    assert [file.read_head(99) for file in list_files(f"{root}/d")] == [
        b"d//b.csv",
        b"d/a.csv",
        b"d/tab\t.txt",
    ]
    assert files.stat(f"{root}/d/tab\t.txt").size == len("d/tab\t.txt")
    assert files.list_directory(f"{root}/d") == ["a.csv", "tab\t.txt"]
    files.copy(f"{root}/d", str(tmp_path / "copy"))
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "copy", tmp_path / "copy/a.csv"]
    files.remove(f"{root}/d")
    assert list(emulator.objects) == ["outside.csv"]


def test_an_open_or_listed_object_cannot_be_read_once_replaced(root, emulator):
    emulator.put_objects({"logs/a.csv": b"old,old"})
    reader = files.open_file(f"{root}/logs/a.csv")
    [listed_file] = list_files(f"{root}/logs/*.csv")
    assert reader.read(3) == listed_file.read_head(3) == b"old"
    emulator.put_objects({"logs/a.csv": b"new,new"})
    with pytest.raises(OSError, match="replaced"):
        reader.read()
    with pytest.raises(MachineError, match=r"a\.csv.*replaced"):
        listed_file.read_head(3)


def test_downloads_and_parallel_ranges_do_not_mix_versions(root, emulator):
    emulator.put_objects({"model/variables": b"old", "model/saved_model.pb": b"old"})
    versions = itertools.count(100)
    lock = threading.Lock()

    def replace_after_each_read(request, serve):
        with lock:
            response = serve()
            if "Range" in request.headers:
                emulator.put_objects({"model/saved_model.pb": b"%d" % next(versions)})
        return response

    emulator.intercept = replace_after_each_read
    with pytest.raises(MachineError, match="replaced"):
        files.LocalCopy(f"{root}/model")
    with pytest.raises(OSError, match="replaced"):
        objects.read_ranges(f"{root}/model/saved_model.pb", [(0, 1), (1, 2)])
