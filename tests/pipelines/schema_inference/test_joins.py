import numpy as np
import pandas as pd
import pytest

from ffm_model.config.errors import FfmError
from ffm_model.config.schema import Schema
from pipelines import init


@pytest.fixture
def directory(tmp_path):
    rng = np.random.default_rng(0)
    log = {
        name: rng.integers(size, size=2000)
        for name, size in {"y": 2, "user_id": 300, "n": 200}.items()
    }
    users = {
        "id": range(300),
        "income": rng.lognormal(size=300),
        "city": rng.choice(list("abc"), 300),
    }
    pd.DataFrame(log).assign(site=log["n"] % 3).to_csv(tmp_path / "log.csv", index=False)
    pd.DataFrame(users).to_csv(tmp_path / "users.csv", index=False, sep=";")
    pd.DataFrame({"city": list("abc"), "region": list("nns")}).to_parquet(
        tmp_path / "cities.parquet"
    )
    return tmp_path


def draft_schema(directory, *names):
    return Schema.from_yaml(init([directory / name for name in names], "y").encode(), "draft.yaml")


def test_tables_without_the_label_are_joined_by_their_unique_column(directory):
    schema = draft_schema(directory, "users.csv", "log.csv", "cities.parquet")

    users, cities = schema.joins.values()
    assert (users.path, users.key, users.table_key) == (
        str(directory / "users.csv"),
        ("user_id",),
        ("id",),
    )
    assert (cities.key, cities.table_key) == (("users.city",), ("city",))
    assert schema.fields["users.income"].type == "numeric"
    assert schema.fields["cities.region"].type == "categorical"
    assert "users.id" not in schema.fields


def test_a_key_can_have_several_columns_and_is_never_numeric(directory):
    stock = pd.MultiIndex.from_product([range(3), range(200)], names=["site", "n"]).to_frame()
    stock.assign(color=np.resize(list("rgbk"), 600)).to_csv(directory / "stock.csv", index=False)

    schema = draft_schema(directory, "log.csv", "stock.csv")

    assert schema.joins["stock"].key == ("site", "n")
    assert schema.fields["n"].type == "categorical"


def test_a_table_with_no_key_is_named(directory):
    with pytest.raises(FfmError, match=r"cities\.parquet has no label, .* no key was found"):
        draft_schema(directory, "log.csv", "cities.parquet")
