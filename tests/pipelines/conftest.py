import pytest

from pipelines import fit
from tests.delayed_log import DELAYED_SCHEMA, DelayedLog


@pytest.fixture(scope="session")
def delayed_run(tmp_path_factory):
    """A run on seven days of delayed labels, its log and its metrics."""
    directory = tmp_path_factory.mktemp("delayed")
    log = DelayedLog(7, 12_000)
    log.get_snapshot(7).to_csv(directory / "log.csv", index=False)
    metrics = fit(DELAYED_SCHEMA, directory / "log.csv", directory / "run", k=2, epochs=4)
    return directory / "run", log, metrics
