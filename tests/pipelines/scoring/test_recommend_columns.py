import numpy as np
import pytest

from ffm_model.storage.versions import read_model_info
from pipelines import FfmError
from pipelines.readers.listing import match_files
from pipelines.scoring.recommend_columns import InputColumns, SideColumns
from tests.pipelines.scoring.helpers import HISTORY, HOTELS, USERS


def write_frame(frame, path):
    frame.to_parquet(path)
    return match_files(path)


def make_input_columns(run, directory, contexts, catalog):
    return InputColumns(
        read_model_info(str(run / "model")),
        write_frame(contexts, directory / "contexts.parquet"),
        write_frame(catalog, directory / "catalog.parquet"),
    )


@pytest.mark.parametrize(
    ("catalog", "expected"),
    [
        (HOTELS, ["hotel", "city"]),
        (HOTELS.assign(rebate=np.arange(8) / 9, opened="2020-01-01"), ["hotel", "city"]),
        (HOTELS.assign(itemId=[0, 0, 0, 0, 0, 0, 0, 1]), ["itemId"]),
        (HOTELS.assign(item=[0, 0, 1, 1, 2, 2, 3, 3], SKU=range(8)), ["SKU"]),
        (HOTELS.assign(chain_id=0, room_id=range(8)), ["room_id"]),
        (HOTELS.assign(hotel="h1"), ["hotel", "city", "price"]),
    ],
)
def test_the_catalog_key_is_an_id_if_there_is_one(hotel_run, tmp_path, catalog, expected):
    columns = make_input_columns(hotel_run, tmp_path, USERS, catalog)
    assert columns.choose_catalog_key() == expected


@pytest.mark.parametrize(
    ("contexts", "catalog", "history", "expected"),
    [
        (USERS[1:], HOTELS, HISTORY, ["user", "hotel"]),
        (
            USERS.assign(session=[8, 9]),
            HOTELS,
            HISTORY.assign(session=[1, 2, 8]),
            ["user", "hotel"],
        ),
        (
            USERS.assign(guest=[1, 2]),
            HOTELS,
            HISTORY.drop(columns="user").assign(guest=[1, 3, 4]),
            ["guest", "hotel"],
        ),
        (
            USERS,
            HOTELS.assign(tag=range(8)),
            HISTORY.assign(tag=[20, 21, 22]),
            ["user", "hotel"],
        ),
        (USERS, HOTELS.assign(hotel="h7"), HISTORY, ["user", "hotel", "city"]),
        (USERS, HOTELS, HISTORY[["device", "price"]], ["device", "price"]),
    ],
    ids=["no history", "session", "id is no field", "stale", "composite", "plain pairs"],
)
def test_the_exclusion_key_leaves_out_attributes(
    hotel_run, tmp_path, contexts, catalog, history, expected
):
    columns = make_input_columns(hotel_run, tmp_path, contexts, catalog)
    history_files = write_frame(history, tmp_path / "history.parquet")
    key = columns.choose_exclusion_key(history_files, SideColumns([], []))
    assert [*key.contexts, *key.items] == expected


@pytest.mark.parametrize(
    ("history", "side"),
    [
        (HISTORY.rename(columns={"user": "customer_id"}), "a context"),
        (HISTORY.drop(columns=["hotel", "city"]), "an item"),
    ],
)
def test_exclusions_with_no_identity_column_are_rejected(hotel_run, tmp_path, history, side):
    columns = make_input_columns(hotel_run, tmp_path, USERS, HOTELS)
    history_files = write_frame(history, tmp_path / "history.parquet")
    with pytest.raises(FfmError, match=f"none of them identifies {side}"):
        columns.choose_exclusion_key(history_files, SideColumns([], []))
