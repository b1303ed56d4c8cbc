import os
import shutil
import sys
from pathlib import Path

import hypothesis
import pytest

from ffm_model.startup import import_tensorflow

# No test may log to a developer's tracking server, or send MLflow's telemetry.
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
import_tensorflow()
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a file of a few kilobytes split between workers as a large one does."""
    monkeypatch.setattr("pipelines.readers.sources.base.BLOCK_BYTES", 700)
    monkeypatch.setattr("pipelines.preprocessing.parts._JOINED_FILES", 1)


@pytest.fixture(scope="session")
def mixed_run(tmp_path_factory):
    """A fitted run with every kind of field. Tests must leave it unchanged."""
    from pipelines import fit
    from tests.helpers import MIXED_SCHEMA, make_mixed_rows, write_csv

    directory = tmp_path_factory.mktemp("mixed")
    train = write_csv(directory / "train.csv", make_mixed_rows(4000, seed=0))
    valid = write_csv(directory / "valid.csv", make_mixed_rows(600, seed=1, with_edge_cases=True))
    fit(MIXED_SCHEMA, train, directory / "run", valid, epochs=4, l2=0.02)
    return directory / "run"


@pytest.fixture(scope="session")
def initial_deployment(tmp_path_factory):
    from tests.retraining_deployment import Deployment

    deployment = Deployment(tmp_path_factory.mktemp("deployment"))
    deployment.configure()
    for day in (1, 2, 3):
        deployment.write(day)
    deployment.retrain(3)
    return deployment


@pytest.fixture
def deployment(initial_deployment, tmp_path):
    """A deployment that serves version 1, from days 1 to 3."""
    return type(initial_deployment)(
        shutil.copytree(initial_deployment.directory, tmp_path / "deployment")
    )


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """The scripts of an environment that has only the built wheel."""
    from tests.helpers import call, install

    directory, root = tmp_path_factory.mktemp("wheel"), Path(__file__).parent.parent
    call(directory, sys.executable, "-m", "build", "--installer=uv", "--outdir", directory, root)
    return install(directory, next(directory.glob("*.whl")))
