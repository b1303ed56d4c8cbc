"""Nothing is lost when the machine fails, and nothing is left stale when the records change."""

import contextlib
import errno
import pkgutil
import shutil
from unittest import mock

import pytest

from ffm_model.storage import checkpoint, files
from ffm_model.storage.versions import read_model_info
from pipelines import FfmError, MachineError, fit, predict, preprocess, train, tune
from pipelines.cli.main import main
from tests.helpers import write_csv
from tests.retraining_deployment import SCHEMA, make_day_rows

SETTINGS = {"l2": 0.02, "epochs": 3, "patience": 0, "checkpoint_seconds": 0}


@pytest.fixture
def data(tmp_path):
    return write_csv(tmp_path / "d.csv", make_day_rows(1, 2000))


@contextlib.contextmanager
def disk_fills_at_the_second_checkpoint():
    save, calls = checkpoint.save, []

    def save_or_fail(*args):
        calls.append(args)
        full = mock.patch.object(
            checkpoint, "_write_array", side_effect=OSError(errno.ENOSPC, "Full")
        )
        with full if len(calls) > 1 else contextlib.nullcontext():
            save(*args)

    with mock.patch.object(checkpoint, "save", save_or_fail), pytest.raises(MachineError):
        yield


@pytest.mark.parametrize("command", ["fit", "train", "retrain"])
def test_a_full_disk_keeps_the_records_and_the_checkpoint(
    command, data, deployment, tmp_path, caplog
):
    run = tmp_path / "run"
    if command == "train":
        preprocess(SCHEMA, data, run)
    deployment.configure(settings=SETTINGS, store="empty")
    call = {
        "fit": lambda: fit(SCHEMA, data, run, **SETTINGS),
        "train": lambda: train(run, **SETTINGS),
        "retrain": lambda: deployment.retrain(3),
    }[command]
    with disk_fills_at_the_second_checkpoint():
        call()
    caplog.set_level("INFO")
    call()
    assert "Resuming from the checkpoint" in caplog.text
    assert "Encoding rows" not in caplog.text


def test_after_a_memory_refusal_a_smaller_model_reuses_the_records(data, tmp_path, caplog):
    with mock.patch("ffm_model.training.hardware.get_available_memory", return_value=500_000):
        with pytest.raises(MachineError, match="Lower --k"):
            fit(SCHEMA, data, tmp_path / "run", k=512)
        caplog.set_level("INFO")
        fit(SCHEMA, data, tmp_path / "run", k=4, l2=0.02)
    assert "Reusing the records" in caplog.text


def fail_under(original, name):
    def call(path, *args, **options):
        if name in str(path):
            raise OSError(errno.EIO, "Input/output error")
        return original(path, *args, **options)

    return call


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("ffm_model.storage.files.open_file", "2027-01-04"),
        ("ffm_model.storage.files.stage_file", "/block-"),
        ("tensorflow.io.TFRecordWriter", "/records/"),
        ("tensorflow.saved_model.load", "packed_fn"),
    ],
)
def test_a_storage_error_at_night_exits_1_and_blames_no_day(deployment, target, name, capsys):
    deployment.write(4)
    with mock.patch(target, fail_under(pkgutil.resolve_name(target), name)):
        assert main(["retrain", "--config", str(deployment.config), "--date", "2027-01-04"]) == 1
    message = capsys.readouterr().err
    assert "Input/output error" in message and "exclude" not in message


def test_new_records_set_the_old_model_and_tuned_settings_aside(data, tmp_path):
    run, narrow = tmp_path / "run", {"label": "y", "fields": {"x": "numeric"}}
    preprocess(SCHEMA, data, run)
    tune(run, trials=1, model="fm", k=3)
    tuned = shutil.copytree(run, tmp_path / "tuned")
    for _ in range(2):
        preprocess(narrow, data, run)
        for model in (run, run / "model"):
            with pytest.raises(FfmError, match=r"no model trained on them.*previous/model"):
                predict(model, data, tmp_path / "out.csv")
    assert predict(run / "previous/model", data, tmp_path / "out.csv").used == 2000
    assert train(run)["settings"]["k"] == 8

    fit(narrow, data, tuned)
    assert not (tuned / "settings.yaml").exists()
    assert read_model_info(str(tuned / "previous/model")).settings.k == 3


def test_a_swap_that_is_cut_short_keeps_the_old_model(mixed_run, data, tmp_path):
    run = shutil.copytree(mixed_run, tmp_path / "run")
    old = (run / "metrics.json").read_bytes()
    replace = fail_under(files.replace, ".unfinished-preprocess/previous")
    with mock.patch.object(files, "replace", replace), pytest.raises(OSError, match="Input/output"):
        preprocess(SCHEMA, data, run)
    train(run, l2=0.02)
    assert (run / "previous/metrics.json").read_bytes() == old
    assert "genres" in read_model_info(str(run / "previous/model")).input_names


def test_a_folder_named_previous_that_is_the_users_own_is_not_replaced(mixed_run, data, tmp_path):
    run = shutil.copytree(mixed_run, tmp_path / "run")
    (run / "previous").mkdir()
    (run / "previous/notes.txt").write_text("mine")
    with pytest.raises(FfmError, match="previous was not written by ffm"):
        preprocess(SCHEMA, data, run)
