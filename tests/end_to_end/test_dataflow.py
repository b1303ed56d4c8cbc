import json
import subprocess
import sys
from pathlib import Path

from tests.helpers import MIXED_SCHEMA
from tests.pipelines.runtime.test_runner import DATAFLOW_ARGS


def test_every_job_builds_for_dataflow_offline_and_stays_small_for_100_000_files(
    mixed_run, deployment, tmp_path, monkeypatch
):
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    deployment.write(4)
    arguments = {
        "schema": MIXED_SCHEMA,
        "data": mixed_run.parent / "valid.csv",
        "model": mixed_run,
        "output": tmp_path / "run",
        "retraining_config": deployment.config,
        "beam_args": [
            *DATAFLOW_ARGS,
            "--dry_run=True",
            "--no_auth",
            "--impersonate_service_account=launcher",
            "--experiments=disable_logging_submission_environment",
        ],
    }
    script = Path(__file__).with_name("dataflow_dry_run.py").read_text()
    command = [sys.executable, "-c", script, json.dumps(arguments, default=str)]
    jobs = json.loads(subprocess.check_output(command))
    assert [job["name"].split("-")[1] for job in jobs] == [
        "reading",
        "sampling",
        "preprocessing",
        "preprocessing",
        "scoring",
        "scoring",
        "recommending",
    ]
    for job in jobs:
        assert "ffm_beam-" in job["dependencies"] and "main_session" not in job["dependencies"]
        assert job["graph_bytes"] < 1 << 20
        assert job["impersonated_account"] == "launcher"
