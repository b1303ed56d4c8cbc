import numpy as np
import pytest
import tensorflow as tf

from ffm_model.inference.predictor import Predictor
from pipelines import fit
from pipelines.runtime.runner import Runner
from pipelines.scoring.files import FilesToScore
from pipelines.scoring.group_key import GroupKey
from pipelines.scoring.sampling import read_blocks
from tests.pipelines.scoring.helpers import QUERY_ROWS

UNSEEN_USERS = "unseen" + QUERY_ROWS["query"].astype(str)
ROWS = QUERY_ROWS.assign(user=UNSEEN_USERS + "@" + QUERY_ROWS.age.astype(str))
EXPECTED_KEYS = {
    "user": UNSEEN_USERS,
    "decade": ROWS.age // 10,
    "hour": ROWS.when.str[11:13],
    "pair": [UNSEEN_USERS, ROWS.age >= 30],
}


def derive_group_columns(columns):
    return {
        "user": tf.strings.regex_replace(columns["user"], "@.*", ""),
        "decade": tf.floor(columns["age"] / 10),
    }


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    fields = {
        "user": "categorical",
        "decade": {"type": "numeric", "edges": [3]},
        "Hour": "hour",
        "pair": {"cross": ["user", "decade"]},
    }
    schema = {"label": "click", "time": "when", "derive": derive_group_columns, "fields": fields}
    run = tmp_path_factory.mktemp("derived")
    fit(schema, QUERY_ROWS[:300], run, QUERY_ROWS[:300], model="linear", epochs=1, smooth=False)
    return str(run / "model")


@pytest.fixture(scope="module")
def predictor(model_path):
    return Predictor(model_path)


@pytest.mark.parametrize("name", EXPECTED_KEYS)
def test_a_derived_calendar_or_cross_field_groups_by_its_value(
    model_path, predictor, tmp_path, name
):
    ROWS.to_csv(tmp_path / "rows.csv", index=False)
    key = GroupKey.from_name(name, predictor.schema)
    inputs = FilesToScore(Runner(), [model_path], tmp_path / "rows.csv", True, key.raw_columns)
    [read] = read_blocks(inputs.sources, inputs.decode_options)
    predictor.compute_logits(read.decoded)  # Encodes the rows.
    keys = key.compute_keys(predictor, read.decoded.block, read.decoded.rows)
    np.testing.assert_array_equal(
        ROWS.groupby(keys, sort=False).ngroup(),
        ROWS.groupby(EXPECTED_KEYS[name], sort=False).ngroup(),
    )
