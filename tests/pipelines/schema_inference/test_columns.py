import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ffm_model.decoding.frames import to_table
from ffm_model.decoding.row_errors import RowErrors
from pipelines.schema_inference.column_sample import ColumnSample
from pipelines.schema_inference.columns import Usage, infer_fields
from pipelines.schema_inference.frame import draft_fields

ROW_COUNT = 1200
LABELS = np.random.default_rng(1).integers(2, size=ROW_COUNT).astype(float)
EVENT_TIMES = pd.Timestamp("2025-06-01") + pd.to_timedelta(np.arange(ROW_COUNT), "min")


@pytest.fixture
def rng():
    return np.random.default_rng(2)


def infer(**columns):
    table = to_table(columns)
    samples = {
        name: ColumnSample.from_array(table[name].combine_chunks(), name, RowErrors(ROW_COUNT))
        for name in columns
    }
    return infer_fields(samples, LABELS)


def infer_one(name, values):
    return infer(**{name: values}).drafts[name]


@pytest.mark.parametrize(
    ("name", "field"),
    [
        *[(name, "categorical") for name in ("shopid", "ADID", "order_no", "user", "geo.siteid")],
        *[(name, "numeric") for name in ("paid", "maxbid", "num_ids", "key_count", "user_age")],
    ],
)
def test_a_name_tells_an_id_from_a_quantity(rng, name, field):
    assert infer_one(name, rng.poisson(200, ROW_COUNT)).field == field


def test_a_few_large_scattered_integers_are_ids_unless_they_are_round(rng):
    values = rng.choice(rng.integers(10**5, 10**7, 30), ROW_COUNT)
    assert infer_one("c7", values).field == "categorical"
    assert "ids" not in infer_one("c7", values // 1000 * 1000).comment


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
@pytest.mark.parametrize("start", [0, 10**9])
def test_a_duration_is_numeric_even_if_it_resembles_a_row_id_or_an_epoch(rng, unit, start):
    durations = (start + rng.permutation(ROW_COUNT)).astype("m8[s]").astype(f"m8[{unit}]")
    inferred = infer(idle_time=durations)
    assert inferred.time is None
    assert inferred.drafts["idle_time"].field == "numeric"
    assert inferred.drafts["idle_time"].usage is Usage.FIELD


def test_durations_as_text_are_not_split_into_tokens(rng):
    texts = pd.to_timedelta(rng.integers(10**6, size=ROW_COUNT), "s").astype(str)
    assert infer_one("wait", texts).usage is Usage.UNSUPPORTED


@pytest.mark.parametrize(("earlier", "later"), [("registered", "ts"), ("a", "b")])
def test_the_event_time_is_chosen_and_an_earlier_date_is_numeric(rng, earlier, later):
    ages = pd.to_timedelta(rng.integers(10**8, size=ROW_COUNT), "s")
    inferred = infer(**{earlier: EVENT_TIMES - ages, later: EVENT_TIMES})
    assert inferred.time == {"column": later}
    assert inferred.drafts[earlier].field == "numeric"
    assert inferred.drafts[earlier].usage is Usage.FIELD


def test_a_time_that_tracks_the_event_or_leaks_the_label_is_not_advised(rng):
    epoch_seconds = EVENT_TIMES.as_unit("s").asi8
    purchases = pd.Series(rng.permutation(EVENT_TIMES)).where(LABELS == 1)
    inferred = infer(bought=purchases, unixtime=epoch_seconds, received_at=epoch_seconds + 2)
    assert inferred.time == {"column": "unixtime"}
    assert "gives away the label" in inferred.drafts["bought"].comment
    assert inferred.drafts["received_at"].usage is Usage.NOT_ADVISED


@pytest.mark.parametrize(
    "serialize", [list, str, lambda row: str(row.tolist()), lambda row: ";".join(map(str, row))]
)
def test_an_embedding_is_unsupported_in_any_form(rng, serialize):
    vectors = rng.normal(size=(5, 4))[rng.integers(5, size=ROW_COUNT)]
    draft = infer_one("vector", list(map(serialize, vectors)))
    assert draft.usage is Usage.UNSUPPORTED
    assert "embedding" in draft.comment


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        *[([f"3{s}4", "3", "", f"4{s}5{s}6{s}7", "8"], s) for s in "^;|"],
        (["red,tan", "red", "tan,sky,fog", "ink"], ","),
        ([[1.0, 2.0], [3.5], []], "|"),
        ([["a|b", "c"], ["d"]], ";"),
        (["Lyon, FR", "Bern, CH", "Oslo"], None),
        (["Los Altos", "Reno", "San Luis Obispo"], None),
    ],
)
def test_a_separator_is_found_among_few_distinct_cells(rng, cells, separator):
    draft = infer_one("c", [cells[index] for index in rng.integers(len(cells), size=ROW_COUNT)])
    expected = {"type": "categorical", "separator": separator} if separator else "categorical"
    assert draft.field == expected


def test_a_frame_keeps_every_representable_column_and_warns_of_the_rest(rng, caplog):
    ages = pd.to_timedelta(rng.integers(10**8, size=ROW_COUNT), "s")
    columns = {
        "joined": EVENT_TIMES - ages,
        "seen": EVENT_TIMES,
        "tenure": ages,
        "rank": np.arange(ROW_COUNT),
        "tier": pa.array(rng.integers(90, size=ROW_COUNT)).dictionary_encode(),
        "vector": list(rng.normal(size=(ROW_COUNT, 3))),
    }
    assert draft_fields(to_table(columns), LABELS) == {
        "time": {"column": "seen"},
        "fields": dict.fromkeys(["joined", "tenure", "rank"], "numeric")
        | {"tier": "categorical", "seen_hour": "hour", "seen_weekday": "weekday"},
    }
    assert "Column 'vector' is not used" in caplog.text
