import numpy as np
import pytest

from pipelines import fit
from tests.pipelines.scoring.helpers import HOTELS


@pytest.fixture(scope="session")
def hotel_run(tmp_path_factory):
    """A model under which a hotel with a higher number is better for every user."""
    rng = np.random.default_rng(0)
    hotel_indices = rng.integers(8, size=4000)
    log = HOTELS.iloc[hotel_indices].assign(
        user=[f"u{index}" for index in rng.integers(10, size=4000)],
        device=rng.choice(["phone", "tablet"], 4000),
        click=rng.random(4000) < (hotel_indices + 0.5) / 8,
    )
    fields = {
        "user": "categorical",
        "device": "categorical",
        "hotel": {"type": "categorical", "candidate": True},
        "city": {"type": "categorical", "candidate": True},
        "price": {"type": "numeric", "encoding": "value", "candidate": True},
    }
    run = tmp_path_factory.mktemp("hotels")
    fit({"label": "click", "fields": fields}, log, run, log[:500], k=4, l2=0.02, epochs=3)
    return run
