import pytest

from ffm_model.serving.service import Service
from pipelines import fit
from tests.ffm_model.serving.helpers import IDS


@pytest.fixture(scope="session")
def regression_model(tmp_path_factory):
    """A model whose prediction differs for each id and amount, and can be negative."""
    run = tmp_path_factory.mktemp("regression")
    rows = {"User Id": [], "amount": [], "target": []}
    for index in range(700):
        id_index = index % len(IDS)
        amount = index % 10
        rows["User Id"].append(str(IDS[id_index]))
        rows["amount"].append(amount)
        rows["target"].append(id_index - amount)
    fields = {"User Id": "categorical", "amount": {"type": "numeric", "encoding": "value"}}
    fit(
        {"label": "target", "task": "regression", "fields": fields}, rows, run, rows, model="linear"
    )
    return run / "model"


@pytest.fixture(scope="session")
def service(regression_model):
    return Service({"m": regression_model}, 1, keeps_previous=False)
