"""Checks the product as it is installed, away from the checkout. Run by `./dev check-package`."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml

from pipelines import predict, preprocess, read_records
from pipelines.demo.synthetic import ClickLog
from pipelines.runtime.worker_wheel import build_wheel
from tests.helpers import call, install, load_features

pytestmark = pytest.mark.package
ROOT = Path(__file__).parent.parent


def test_the_wheel_runs_the_demo_beside_a_users_own_schemas_module(installed, tmp_path):
    (tmp_path / "schemas.py").write_text("")
    demo = [installed / "python", "-m", "pipelines", "demo", "--output", "demo"]
    assert "log loss is 0.4" in call(tmp_path, *demo)
    [packages] = installed.parent.glob("lib/*/site-packages")
    assert all((packages / name / "py.typed").exists() for name in ("pipelines", "ffm_model"))
    assert not (packages / "schemas").exists()


def test_a_git_url_runs_the_demo(tmp_path):
    scripts = install(tmp_path, f"git+{ROOT.as_uri()}")
    assert "log loss is 0.4" in call(tmp_path, scripts / "ffm", "demo", "--output", "demo")


def test_the_wheel_that_is_sent_to_workers_installs_and_imports(tmp_path):
    scripts = install(tmp_path, build_wheel(str(tmp_path)))
    code = "import pipelines.preprocessing.encode as module; print(module.__file__)"
    assert call(tmp_path, scripts / "python", "-c", code).startswith(str(tmp_path))


def test_workers_in_other_processes_give_the_local_runs_results(installed, tmp_path):
    log = ClickLog(num_tags=50)
    log.write_csv(tmp_path / "d.csv", 300_000, seed=0)  # Large enough for workers to share.
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(log.schema()))
    workers = ["--direct_running_mode=multi_processing", "--direct_num_workers=2"]
    data = ["--schema", "s.yaml", "--train", "d.csv"]
    call(
        tmp_path,
        installed / "ffm",
        "fit",
        *data,
        "--output",
        "multiprocess",
        "--epochs=1",
        *workers,
    )
    scoring = ["--model", "multiprocess", "--input", "d.csv", "--output", "multiprocess.csv"]
    call(tmp_path, installed / "ffm", "predict", *scoring, *workers)

    multiprocess_run = tmp_path / "multiprocess"
    local_run = tmp_path / "local"
    manifest = preprocess(tmp_path / "s.yaml", tmp_path / "d.csv", local_run)
    predict(multiprocess_run, tmp_path / "d.csv", tmp_path / "local.csv")
    assert len(manifest.splits["train"].shards) > 2
    assert load_features(multiprocess_run).fields == load_features(local_run).fields
    assert (
        json.loads((multiprocess_run / "metrics.json").read_text())["rows"]
        == manifest.rows.model_dump()
    )
    for split in ("train", "valid"):
        ids = [
            next(iter(read_records(run, split, 300_000)))["ids"].flat_values
            for run in (multiprocess_run, local_run)
        ]
        np.testing.assert_array_equal(*ids)
    assert (tmp_path / "multiprocess.csv").read_bytes() == (tmp_path / "local.csv").read_bytes()
