"""Explanations, pruning and tuning, on data with one planted interaction."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
import yaml

from ffm_model.export.model import Model
from ffm_model.training.search import choose_model
from pipelines import FfmError, evaluate, explain, fit, preprocess, train, tune
from pipelines.cli.main import main
from tests.helpers import make_mixed_rows, write_csv

TIMES = "\N{MULTIPLICATION SIGN}"
FIELDS = ["a", "b", *(f"n{i}" for i in range(6))]
SCHEMA = {"label": "y", "fields": dict.fromkeys(FIELDS, "categorical")}


def make_xor_rows(count, seed):
    """The label depends on the interaction of `a` and `b`, and on a main effect of `n0`."""
    rng = np.random.default_rng(seed)
    tokens = rng.integers(0, 4, (count, 8))
    logits = np.where(tokens[:, 0] % 2 == tokens[:, 1] % 2, 1.5, -1.5) + (tokens[:, 2] - 1.5)
    labels = rng.random(count) < 1 / (1 + np.exp(-logits))
    return [
        {"y": int(label)} | dict(zip(FIELDS, row, strict=True))
        for label, row in zip(labels, tokens, strict=True)
    ]


def read_best_loss(run):
    return json.loads((run / "metrics.json").read_text())["best"]["valid_loss"]


@pytest.fixture(scope="module")
def xor_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("xor")
    train_path = write_csv(directory / "train.csv", make_xor_rows(20_000, seed=0))
    valid_path = write_csv(directory / "valid.csv", make_xor_rows(5000, seed=1))
    fit(SCHEMA, train_path, directory / "run", valid_path)
    return directory / "run"


@pytest.fixture
def run(xor_run, tmp_path):
    """A copy of `xor_run` that a test can overwrite."""
    return shutil.copytree(xor_run, tmp_path / "run")


def test_a_rows_terms_have_readable_names_and_match_the_weights(mixed_run, tmp_path):
    [row] = make_mixed_rows(1, 0)
    rows = [row | {"age": 22, "genres": "Comedy"}, row | {"age": "old"}]
    explained, rejected = explain(mixed_run, write_csv(tmp_path / "in.csv", rows))["rows"]
    model = Model(str(mixed_run / "model"))
    bias, linear, latent = model.read_weights().values()
    ids = {
        model.features.get_feature_name(feature_id): feature_id for feature_id in range(len(linear))
    }
    age_id = ids["age in [20, 30)"]
    genre_id = ids["genres=Comedy"]

    terms = {term["name"]: term["effect"] for term in explained["terms"]}
    assert terms["bias"] == pytest.approx(bias)
    assert terms["genres=Comedy"] == pytest.approx(linear[genre_id])
    pair_term = latent[age_id, 2] @ latent[genre_id, 1] / 9
    assert terms[f"age in [20, 30) {TIMES} genres=Comedy"] == pytest.approx(pair_term, abs=1e-7)
    assert sum(terms.values()) == pytest.approx(explained["logit"], abs=1e-5)
    assert (rejected["line"], rejected["reason"]) == (3, "'age' is not a number")


def test_explain_without_input_ranks_the_planted_pair_first(xor_run, capsys):
    result = explain(xor_run)
    first, second = result["field_pairs"][:2]
    assert (first["name"], first["strength"]) == (f"a {TIMES} b", pytest.approx(1.5, abs=0.2))
    assert second["strength"] < 0.15
    for pair in result["feature_pairs"][:16]:
        parities = {int(name[-1]) % 2 for name in pair["name"].split(f" {TIMES} ")}
        assert pair["effect"] == pytest.approx(1.5 if len(parities) == 1 else -1.5, abs=0.35)
    assert main(["explain", "--model", str(xor_run)]) == 0
    assert f"a {TIMES} b" in capsys.readouterr().out


def test_tensorboard_scalars_match_the_metrics(xor_run):
    [path] = (xor_run / "tensorboard").iterdir()
    losses = [
        value.simple_value
        for record in tf.data.TFRecordDataset(str(path)).as_numpy_iterator()
        for value in tf.compat.v1.Event.FromString(record).summary.value
        if value.tag == "valid_loss"
    ]
    assert min(losses) == pytest.approx(read_best_loss(xor_run))


def test_pruning_stores_only_the_planted_pair(run, tmp_path):
    test_path = write_csv(tmp_path / "test.csv", make_xor_rows(5000, seed=2))
    unpruned_loss = evaluate(run, test_path)["log_loss"]
    train(run, prune=0.003, half=True)
    model = Model(str(run / "model"))
    assert model.info.pairs == [(0, 1)]
    table = model.read_stored_weights()["latent"]
    assert (table.shape, table.dtype) == ((12, 8), np.float16)
    assert evaluate(run, test_path)["log_loss"] < unpruned_loss * 1.003


def test_an_fm_stores_one_vector_a_feature(run):
    metrics = train(run, model="fm", k=5, l2=0.02, epochs=1)
    assert Model(str(run / "model")).read_stored_weights()["latent"].shape == (48, 5)
    assert metrics["model"]["bytes"] == 48 * 6 * 4


def test_refit_also_trains_on_the_validation_rows(tmp_path):
    def make_rows(tokens):
        return [{"y": int(token in "ac"), "t": token} for token in tokens]

    def score_token_c(refit):
        train(tmp_path / "run", refit=refit, epochs=10)
        model = Model(str(tmp_path / "run/model"))
        return model.call("serving_default", {"t": ["c"]})["probability"][0]

    train_rows = [*make_rows("ab" * 200), {"y": 0, "t": "c"}, {"y": 1, "t": "c"}]
    train_path = write_csv(tmp_path / "train.csv", train_rows)
    valid_path = write_csv(tmp_path / "valid.csv", make_rows("abc" * 100))
    schema = {"label": "y", "fields": {"t": "categorical"}}
    preprocess(schema, train_path, tmp_path / "run", valid_path)
    assert score_token_c(refit=False) == pytest.approx(0.5, abs=0.05)
    assert score_token_c(refit=True) > 0.75


def test_tune_compares_families_and_train_reuses_its_settings(run):
    default_loss = read_best_loss(run)
    result = tune(run, trials=6, k=4, backend="cpu")
    linear, fm, ffm = result["models"]
    assert [model["settings"]["model"] for model in result["models"]] == ["linear", "fm", "ffm"]
    assert linear["bytes"] < fm["bytes"] < ffm["bytes"]
    assert linear["valid_loss"] > 1.2 * ffm["valid_loss"]
    tuned_loss = read_best_loss(run)
    assert tuned_loss < default_loss * 1.002
    assert yaml.safe_load((run / "settings.yaml").read_text()) == result["best"]
    assert result["best"]["k"] == 4
    assert train(run)["best"]["valid_loss"] == tuned_loss
    assert train(run, k=2)["settings"]["k"] == 2


@pytest.mark.parametrize(("valid_rows", "expected"), [(10_000, "ffm"), (1_000_000, "fm")])
def test_tune_keeps_the_ffm_unless_another_family_is_significantly_better(valid_rows, expected):
    costs = {"linear": 0.51, "fm": 0.4995, "ffm": 0.5}
    models = [{"settings": {"model": name}, "cost": cost} for name, cost in costs.items()]
    assert choose_model(models, valid_rows)["settings"]["model"] == expected


def test_tune_fails_when_every_trial_diverges(run):
    with pytest.raises(FfmError, match="diverged"):
        tune(run, trials=2, model="ffm", learning_rate=1e30, l2=0)
