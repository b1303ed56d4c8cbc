import json
import subprocess
import sys

from pipelines.cli.main import main


def test_demo_logs_its_progress_and_no_library_messages(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    command = [sys.executable, "-m", "pipelines", "demo", f"--output={tmp_path}"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "Epoch 1:" in process.stderr
    assert not any(text in process.stderr for text in ("WARNING", "I0000", "E0000", "cuda", ".py"))

    options = [f"--model={tmp_path}/run/model", f"--input={tmp_path}/test.csv", "--json"]
    assert main(["evaluate", *options]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert f"log loss is {metrics['log_loss']:.4f}" in process.stdout
    assert metrics["normalized_entropy"] < 0.85
