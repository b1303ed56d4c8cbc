import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ffm_model.config.history import EvaluationStep, History
from ffm_model.config.settings import Settings
from ffm_model.export.model import Model
from ffm_model.storage import locking
from ffm_model.storage.records import read_manifest
from ffm_model.training.backends.cpu import CpuBackend
from ffm_model.training.data_loader import DataLoader
from ffm_model.training.dataset import Dataset
from ffm_model.training.loop import TrainingLoop
from pipelines import FfmError, evaluate, preprocess, train
from pipelines.demo.synthetic import ClickLog
from tests.helpers import assert_same_weights

LOG = ClickLog((12, 10, 8, 8, 6, 6), num_numeric=0, num_pairs=8, skew=0.3)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Preprocessed rows with planted interactions, and the planted loss on `test.csv`."""
    directory = tmp_path_factory.mktemp("planted")
    LOG.write_csv(directory / "train.csv", 100_000, seed=0)
    preprocess(LOG.schema(), directory / "train.csv", directory / "run")
    return directory, LOG.write_csv(directory / "test.csv", 30_000, seed=1)


@pytest.fixture
def run(mixed_run, tmp_path):
    return shutil.copytree(mixed_run, tmp_path / "run")


@pytest.fixture
def streaming(monkeypatch):
    monkeypatch.setattr(CpuBackend, "buffer_bytes", 0)
    monkeypatch.setattr(CpuBackend, "window_bytes", 400_000)


def loop(run, checkpoint=None, **overrides):
    settings = Settings(**overrides)
    return TrainingLoop(Dataset(str(run), read_manifest(str(run)), settings), settings, checkpoint)


def read_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "settings", [{"threads": 1}, {"threads": 4}, {"backend": "xla", "epochs": 8}]
)
def test_model_gets_close_to_the_planted_loss(planted, settings):
    directory, planted_loss = planted
    train(directory / "run", k=4, **settings)
    loss = evaluate(directory / "run", directory / "test.csv")["log_loss"]
    assert planted_loss * 0.995 < loss < planted_loss * 1.01


def test_only_a_field_aware_model_finds_the_planted_interactions(planted):
    linear, fm, ffm = (
        loop(planted[0] / "run", model=model, k=2).run().history.best_step.valid_loss
        for model in ("linear", "fm", "ffm")
    )
    assert linear > fm * 1.01
    assert fm > ffm * 1.02


def test_xla_reaches_the_kernels_loss_on_small_data(mixed_run):
    cpu, xla = (
        loop(mixed_run, backend=b).run().history.best_step.valid_loss for b in ("cpu", "xla")
    )
    assert xla < cpu * 1.003


def test_a_log_sorted_by_label_trains_as_well_as_a_shuffled_one(
    planted, tmp_path, streaming, monkeypatch
):
    # A window of only a dozen one-class records has an uneven positive rate.
    monkeypatch.setattr(CpuBackend, "window_bytes", 1_000_000)
    directory, planted_loss = planted
    header, *lines = (directory / "train.csv").read_text().splitlines(keepends=True)
    (tmp_path / "sorted.csv").write_text(header + "".join(sorted(lines)))
    preprocess(LOG.schema(), tmp_path / "sorted.csv", tmp_path / "run")
    train(tmp_path / "run", k=4)
    metrics = evaluate(tmp_path / "run", directory / "test.csv")
    assert metrics["log_loss"] < planted_loss * 1.02
    assert metrics["calibration"] == pytest.approx(1, abs=0.05)


def test_a_streamed_epoch_holds_every_row_once(planted, streaming):
    data = loop(planted[0] / "run", threads=2).data

    class Recorder:
        buffer_bytes, window_bytes = 0, 100_000
        load = staticmethod(lambda rows: rows.ids.reshape(-1, 6))

    feed = DataLoader(data.train, Recorder())
    epoch = np.concatenate(
        [ids[order] for part in feed.iterate_shuffled(4, (0, 0)) for ids, order in part]
    )
    stored = np.concatenate([ids for ids, _ in feed.iterate_in_order()])
    assert len(stored) == data.train.split.rows
    assert not np.array_equal(epoch, stored)
    assert sorted(epoch.tolist()) == sorted(stored.tolist())


def test_training_stops_early_and_exports_its_best_weights(run, mixed_run):
    metrics = train(run, l2=0, learning_rate=0.1, patience=2)
    losses = [epoch["valid_loss"] for epoch in metrics["epochs"]]
    assert len(losses) == np.argmin(losses) + 3
    valid = mixed_run.parent / "valid.csv"
    assert evaluate(run, valid)["log_loss"] == pytest.approx(min(losses), abs=1e-6)
    assert json.loads((run / "metrics.json").read_text()) == metrics
    assert {"rows", "seconds", "train_loss", "valid_loss"} <= set(metrics["epochs"][0])
    assert metrics["epochs"][0]["rows"] == 4000


@pytest.mark.parametrize(("metric", "best", "stalled"), [("logloss", 2, True), ("auc", 3, False)])
def test_the_chosen_metric_picks_the_best_check_and_the_stop(metric, best, stalled):
    checks = [
        EvaluationStep(rows=1, seconds=0, train_loss=0, valid_loss=loss, valid_auc=auc)
        for loss, auc in ((0.6, 0.6), (0.5, 0.7), (0.55, 0.8))
    ]
    history = History(checks_per_epoch=1, metric=metric, checks=checks)
    assert (history.best_step_count, history.has_stalled(patience=1)) == (best, stalled)


def test_steady_cost_is_the_best_run_of_checks():
    checks = [
        EvaluationStep(rows=1, seconds=1, train_loss=1, valid_loss=x) for x in (9, 1, 9, 4, 3, 8)
    ]
    history = History(checks_per_epoch=2, checks=checks)
    assert (history.compute_smoothed_cost(1), history.compute_smoothed_cost(5)) == (3.5, 34 / 6)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_a_nan_loss_fails_and_leaves_the_earlier_result_whole(run, backend):
    before = read_contents(run)
    with pytest.raises(FfmError, match="diverged"):
        train(run, learning_rate=1e30, l2=0, backend=backend)
    assert read_contents(run) == before


def test_a_model_that_cannot_fit_is_refused_with_the_settings_that_shrink_it(run, monkeypatch):
    monkeypatch.setattr("ffm_model.training.hardware.get_available_memory", lambda: 50_000)
    with pytest.raises(FfmError, match=r"50.0 kB is free. Lower --k .*min_count.*'hour' \(26\)"):
        train(run)


def test_a_damaged_record_fails_and_names_its_file(run):
    shard = next((run / "records").glob("train-*"))
    data = bytearray(shard.read_bytes())
    data[500] ^= 1
    shard.write_bytes(data)
    with pytest.raises(FfmError, match=shard.name):
        train(run)


@pytest.mark.parametrize("streamed", [False, True])
def test_an_interrupted_run_resumes_to_the_same_weights(
    planted, tmp_path, monkeypatch, request, streamed
):
    if streamed:
        request.getfixturevalue("streaming")
    run = shutil.copytree(planted[0] / "run", tmp_path / "run")
    settings = {"threads": 1, "l2": 0.02, "epochs": 3, "checkpoint_seconds": 0}
    metrics = train(run, **settings)
    expected = Model(str(run / "model")).read_weights()

    calls, keep_going = [], TrainingLoop._validate

    def interrupt_once(*args):
        calls.append(args)
        if len(calls) == 7:
            raise KeyboardInterrupt
        keep_going(*args)

    monkeypatch.setattr(TrainingLoop, "_validate", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        train(run, **settings)
    train(run, **settings)
    # Only the interrupted part of an epoch is repeated, before training with the holdout.
    assert len(calls) == 3 * 4 + 1 + 4 * metrics["best"]["epoch"]
    assert_same_weights(Model(str(run / "model")).read_weights(), expected)
    assert not list(run.glob(".unfinished*"))


def test_two_runs_cannot_write_to_one_folder(run):
    with locking.lock_directory(str(run)), pytest.raises(FfmError, match="Another run"):
        train(run)


def test_on_small_data_the_default_penalty_follows_the_validation_rows(run):
    baseline, chosen = train(run, l2=0.02), train(run)
    assert chosen["settings"]["l2"] != 0.02
    assert chosen["best"]["valid_loss"] < baseline["best"]["valid_loss"]


def test_a_model_that_is_worse_than_the_base_rate_is_not_exported(run):
    before = read_contents(run)
    with pytest.raises(FfmError, match=r"guessing the base rate.*--learning-rate \(now 300\)"):
        train(run, learning_rate=300, epochs=1, l2=0)
    assert read_contents(run) == before


@pytest.mark.slow
def test_defaults_learn_on_a_thousand_fields(tmp_path):
    rng = np.random.default_rng(0)
    cells = rng.integers(4, size=(4000, 1000))
    labels = rng.random(4000) < 1 / (1 + np.exp(-(cells[:, :8] - 1.5).sum(axis=1) / 2))
    columns = {f"f{n}": column for n, column in enumerate(cells.T)}
    pq.write_table(pa.table(columns | {"y": labels}), tmp_path / "d")
    schema = {"label": "y", "fields": dict.fromkeys(columns, "categorical")}
    preprocess(schema, tmp_path / "d", tmp_path / "run")
    for settings in ({"model": "linear", "epochs": 10}, {"k": 2, "epochs": 2}):
        assert loop(tmp_path / "run", **settings).run().loss < 0.68  # The base rate gives 0.693.


@pytest.mark.parametrize("lost", [["packed_fn"], ["packed_fn", "transform_fn"]])
def test_a_run_that_has_lost_its_graph_fails_and_names_it(run, lost):
    for name in lost:
        shutil.rmtree(run / "transform" / name)
    with pytest.raises(FfmError, match="packed_fn"):
        train(run, l2=0.02, epochs=4)
