"""A new family or task is one class and one registration, and then every command takes it."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from ffm_model.config import registry
from ffm_model.decoding.cells import as_numbers
from ffm_model.decoding.labels import Outcomes
from ffm_model.models.families.base import Family
from ffm_model.models.tasks.base import Task
from ffm_model.models.weights import Parameter
from pipelines import FfmError, evaluate, explain, fit, predict
from pipelines.cli.main import main
from tests.helpers import answer
from tests.retraining_deployment import SCHEMA, Deployment, make_day_rows


class Tower(Family):
    @property
    def parameters(self):
        k = self.settings.k
        return {
            "bias": Parameter(),
            "embedding": Parameter((k,), per_feature=True, is_latent=True),
            "hidden": Parameter((self.num_fields * k, 16), is_latent=True),
            "head": Parameter((16,), is_latent=True),
        }

    def score(self, gathered, batch):
        fields = batch.pool(batch.multiply_by_values(gathered["embedding"]))
        inputs = tf.reshape(fields, [batch.num_rows, self.num_fields * self.settings.k])
        hidden = tf.nn.relu(inputs @ gathered["hidden"])
        return gathered["bias"] + tf.linalg.matvec(hidden, gathered["head"])


class Squared(Task):
    def read_labels(self, raw, label, row_errors):
        labels = as_numbers(raw.columns[label.column], label.column, row_errors, raw.decimal)
        return Outcomes(labels, np.ones(len(labels)))

    def loss(self, logits, targets):
        return (logits - targets) ** 2


@pytest.fixture(autouse=True)
def register_extensions(monkeypatch):
    tower = registry.FamilyEntry(f"{__name__}:Tower", ("k", "l2"))
    monkeypatch.setitem(registry.FAMILIES, "tower", tower)
    monkeypatch.setitem(registry.TASKS, "squared", registry.TaskEntry(f"{__name__}:Squared"))


def test_a_new_family_retrains_serves_ranks_and_explains(tmp_path):
    item = {"type": "categorical", "candidate": True, "separator": "|"}
    deployment = Deployment(tmp_path)
    deployment.configure(
        SCHEMA | {"fields": SCHEMA["fields"] | {"item": item}},
        settings={"model": "tower", "epochs": 10},
    )
    paths = [deployment.write(day) for day in (1, 2, 3)]
    assert [deployment.retrain(day).start for day in (1, 2)] == ["cold", "warm"]
    assert evaluate(deployment.store, paths[2])["auc"] > 0.75

    rows = {"user": ["u1", "u1"], "item": ["i1", "i2|i4"], "x": [0.5, 0.5]}
    expected = predict(deployment.store, rows)["probability"]
    rank_request = {"signature_name": "rank", "inputs": rows | {"user": ["u1"], "x": [0.5]}}
    for request in ({"inputs": rows}, rank_request):
        response = answer(deployment.store / "2", request)
        np.testing.assert_allclose(response["outputs"], expected, atol=1e-6)
    [row] = explain(deployment.store, rows, rows=1)["rows"]
    assert {term["name"] for term in row["terms"]} == {"bias", "tower"}
    assert row["probability"] == pytest.approx(expected[0], abs=1e-6)


def test_a_new_task_reads_its_labels_and_names_its_output(tmp_path, capsys):
    rows = pd.DataFrame(make_day_rows(1))
    rows["y"] = 4 * rows.x - 2 * rows.site - 3
    schema = {"label": "y", "task": "squared", "fields": {"site": "categorical", "x": "numeric"}}
    with pytest.raises(FfmError, match="cpu back end cannot train"):
        fit(schema, rows, tmp_path / "run", backend="cpu")
    fit(schema, rows, tmp_path / "run", epochs=15)
    errors = predict(tmp_path / "run", rows)["prediction"] - rows.y
    assert np.mean(errors**2) < 0.05 * rows.y.var()
    assert evaluate(tmp_path / "run", rows)["loss"] == pytest.approx(np.mean(errors**2), rel=1e-4)
    path = tmp_path / "d.csv"
    rows.to_csv(path, index=False)
    for command in ("evaluate", "explain"):
        assert main([command, "--model", str(tmp_path / "run"), "--input", str(path)]) == 0
    assert "prediction" in capsys.readouterr().out
