import contextlib
import os
import socket
import subprocess
import sys

import httpx
import numpy as np
import pandas as pd
import psutil
import pytest

from ffm_model import load
from ffm_model.storage.tracking import track_run
from pipelines import FFMClassifier, fit, tune
from tests.ffm_model.serving.helpers import wait_until
from tests.retraining_deployment import SCHEMA, Deployment, make_day_rows

ROWS = pd.DataFrame(make_day_rows(1, count=1000))


def test_a_missing_library_is_a_warning_with_the_install_command(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    track_run("fit", "run")
    assert not caplog.text

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///:memory:")
    track_run("fit", "run")
    assert "ffm-beam[mlflow]" in caplog.text


def test_an_unreachable_server_does_not_lose_the_run(monkeypatch, caplog, tmp_path):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        monkeypatch.setenv(
            "MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed_port.getsockname()[1]}"
        )
        metrics = fit(SCHEMA, ROWS, tmp_path, model="linear", epochs=1)

    assert metrics["rows"]["used"] == 1000
    assert (tmp_path / "model/saved_model.pb").exists()
    assert "logging it to MLflow failed: API request" in caplog.text


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    """The client library, with a real tracking server on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    uri = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command += ["--workers=1", f"--backend-store-uri=sqlite:///{tmp_path}/mlflow.db"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}

    def is_ready():
        assert server.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{uri}/health", trust_env=False).is_success

    with subprocess.Popen(command, cwd=tmp_path, env=environment) as server:
        try:
            wait_until(is_ready)
            monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
            import mlflow

            yield mlflow
        finally:
            if server.poll() is None:
                for child in psutil.Process(server.pid).children(recursive=True):
                    child.kill()
                server.kill()


@pytest.mark.slow
def test_fit_tune_and_retrain_are_logged(mlflow, tmp_path, capsys, caplog):
    client = mlflow.MlflowClient()

    def get_last_run():
        assert "MLflow failed" not in caplog.text
        run = client.get_run(mlflow.last_active_run().info.run_id)
        assert run.info.status == "FINISHED"
        return run, {artifact.path for artifact in client.list_artifacts(run.info.run_id)}

    metrics = fit(SCHEMA, ROWS, tmp_path / "run", k=2, l2=0.02, epochs=3)
    run, artifacts = get_last_run()
    assert (run.data.params["k"], run.data.tags["ffm.command"]) == ("2", "fit")
    assert run.data.metrics["best_valid_loss"] == pytest.approx(metrics["best"]["valid_loss"])
    assert len(client.get_metric_history(run.info.run_id, "epoch_train_loss")) == 3
    assert artifacts == {"report.html", "metrics.json", "schema.yaml"}
    logged_model = mlflow.pyfunc.load_model(f"runs:/{run.info.run_id}/model")
    np.testing.assert_array_equal(
        logged_model.predict(ROWS)["probability"],
        load(tmp_path / "run").predict(ROWS)["probability"],
    )

    with mlflow.start_run() as parent:
        tune(tmp_path / "run", trials=1, model="linear", epochs=1)
        assert mlflow.active_run().info.run_id == parent.info.run_id
    [child] = client.search_runs(["0"], f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    assert "settings.yaml" in {entry.path for entry in client.list_artifacts(child.info.run_id)}

    deployment = Deployment(tmp_path)
    deployment.configure()
    deployment.write(1)
    capsys.readouterr()
    record = deployment.retrain(1)
    assert not capsys.readouterr().out
    run, artifacts = get_last_run()
    assert (run.info.run_name, run.data.params["date"]) == ("store/1", "2027-01-01")
    assert run.data.metrics["gate_log_loss"] == pytest.approx(record.metrics["log_loss"])
    assert "report.html" in artifacts

    assert deployment.retrain(1) is None
    FFMClassifier(model="linear", epochs=1).fit(ROWS[["user"]], ROWS["y"])
    assert len(client.search_runs(["0"])) == 4
