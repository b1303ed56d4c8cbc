"""A store stays consistent when a run is killed, is concurrent, or is on an object store."""

import contextlib
import os
import pkgutil
import shutil
from unittest import mock

import pytest

from ffm_model import load
from ffm_model.storage import files, locking
from pipelines import BadDay, FfmError, retrain, rollback, versions
from tests.retraining_deployment import CONFIG, Deployment, date, make_day_rows

# A function that each stage calls and, if only some calls count, the suffix of its last argument.
STAGES = {
    "reading": ("pipelines.preprocessing.stage.save_batch", ""),
    "encoding": ("pipelines.preprocessing.encode.ShardWriter.add", ""),
    "training": ("ffm_model.training.backends.cpu.CpuBackend.keep_best", ""),
    "training on the holdout": ("pipelines.retraining.builder.train_on_holdout", ""),
    "publishing": ("ffm_model.storage.files.move", "store/2"),
    "pruning": ("ffm_model.storage.files.remove", "store/1"),
}


def test_a_run_that_is_killed_at_any_stage_is_finished_by_the_next(deployment, tmp_path):
    """A copy of the store in the middle of a run is what SIGKILL would leave there."""
    deployment.configure(keep_versions=1)
    deployment.write(4)
    published_before = list(deployment.read_published_files().values())
    copies = {}

    def copy_at(stage):
        target, suffix = STAGES[stage]
        original = pkgutil.resolve_name(target)

        def call(*args, **options):
            if stage not in copies and (not suffix or args[-1].endswith(suffix)):
                copies[stage] = Deployment(shutil.copytree(deployment.directory, tmp_path / stage))
            return original(*args, **options)

        return mock.patch(target, call)

    with contextlib.ExitStack() as stack:
        for stage in STAGES:
            stack.enter_context(copy_at(stage))
        deployment.retrain(4)

    assert copies.keys() == STAGES.keys()
    for stage, copy in copies.items():
        if stage != "pruning":
            assert sorted(copy.read_published_files().values()) == sorted(published_before), stage
        copy.retrain(4)
        assert set(os.listdir(copy.store)) - {".lock"} == {"2", "_runs"}, stage
        assert versions(copy.store)[-1].date == date(4), stage


def test_two_runs_cannot_share_a_store(deployment):
    for store in (str(deployment.store), files.make_directory("memory://locks/store")):
        with locking.lock_directory(store), pytest.raises(FfmError, match="Another run"):
            retrain(
                CONFIG | {"schema": str(deployment.directory / "schema.yaml"), "store": store},
                date(4),
            )


def test_the_store_can_be_on_a_remote_file_system(deployment):
    store = "memory://bucket/store"
    deployment.configure(store=store, keep_versions=2)
    deployment.retrain(3)
    deployment.write(4, make_day_rows(4, 500))
    with pytest.raises(BadDay, match="size"):
        deployment.retrain(4)
    assert deployment.retrain(4, waive=["size"]).start == "warm"
    assert not files.list_directory(f"{store}/_quarantine")
    assert rollback(store).version == 3
    assert list(load(store).schema.fields) == ["user", "item", "x"]
