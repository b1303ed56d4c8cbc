import pytest

from ffm_model.config.errors import FfmError, MachineError
from ffm_model.storage import files, locking, objects, runs


def test_a_run_is_locked_and_published_twice(root, emulator):
    for graph in (b"first", b"second"):
        with runs.stage_results(f"{root}/run", "train") as directory:
            files.write(f"{directory}/model/assets.extra/ffm.json", b"{}")
            files.write(f"{directory}/model/saved_model.pb", graph)
            with (
                pytest.raises(FfmError, match="Another run"),
                locking.lock_directory(f"{root}/run"),
            ):
                pass
    assert files.read(f"{root}/run/model/saved_model.pb") == b"second"
    assert files.list_directory(f"{root}/run") == [".lock", "model"]


def test_a_run_that_has_lost_its_lock_publishes_nothing(bucket, monkeypatch):
    with (
        pytest.raises(MachineError, match="taken over"),
        runs.stage_results(bucket, "a") as directory,
    ):
        files.write(f"{directory}/metrics.json", b"late")
        with (
            pytest.raises(FfmError, match="Another run is writing"),
            locking.lock_directory(bucket),
        ):
            pass
        monkeypatch.setattr(locking, "_LEASE_SECONDS", -1)
        with locking.lock_directory(bucket) as confirm:
            confirm()
    assert not files.exists(f"{bucket}/metrics.json")


@pytest.mark.parametrize("operation_name", ["_copy_on_server", "_delete_objects"])
def test_an_interrupted_publication_is_completed_by_the_next_run(
    bucket, monkeypatch, operation_name
):
    operation = getattr(objects, operation_name)

    def publish_model(version):
        with runs.stage_results(bucket, "train") as directory:
            for name in ("assets.extra/ffm.json", version, "saved_model.pb"):
                files.write(f"{directory}/model/{name}", version.encode())

    def fail_after_graph(source, *args):
        operation(source, *args)
        if "unfinished-train/model/saved_model.pb" in str(source):
            raise OSError("connection lost")

    publish_model("old")
    with monkeypatch.context() as patch, pytest.raises(MachineError, match="connection lost"):
        patch.setattr(objects, operation_name, fail_after_graph)
        publish_model("new")
    with runs.stage_results(bucket, "other"):
        pass
    assert files.list_directory(f"{bucket}/model") == ["assets.extra", "new", "saved_model.pb"]
    assert files.read(f"{bucket}/model/saved_model.pb") == b"new"
