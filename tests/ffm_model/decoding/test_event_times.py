import numpy as np
import pytest

from ffm_model.config.errors import FfmError
from ffm_model.config.schema import Schema
from ffm_model.decoding.block import EVENT_TIMES, TIMES
from tests.delayed_log import DELAYED_SCHEMA, decode_rows


def make_row(label, event_time, time="2027-03-10 12:00:00"):
    return {"bought": label, "bought at": event_time, "clicked at": time, "shop": 1, "device": 2}


@pytest.mark.parametrize(
    ("label", "event_time", "expected_label", "expected_delay_hours"),
    [
        (1, "2027-03-10 12:00:00", 1, 0),
        (1, "2027-03-10T15:00:00+01:00", 1, 2),
        (1, "2027-03-15 12:00:00", 1, 120),
        (1, "2027-03-15 12:00:01", 0, np.nan),
        (1, "", 1, np.nan),
        (0, "2027-04-01", 0, np.nan),
        (0, "1970-01-01", 0, np.nan),
        (0, "NULL", 0, np.nan),
    ],
)
def test_conversions_count_within_the_attribution_window(
    label, event_time, expected_label, expected_delay_hours
):
    block = decode_rows([make_row(label, event_time)]).block
    assert block.labels.tolist() == [expected_label]
    delay_hours = (block.extras[EVENT_TIMES] - block.extras[TIMES]) / 3600
    np.testing.assert_array_equal(delay_hours, [expected_delay_hours])


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (make_row(1, "2027-03-10"), "'bought at' is earlier than 'clicked at'"),
        (make_row(1, "soon"), "'bought at' is not a time"),
        (make_row(0, "2027-03-11"), "is negative, but 'bought at' is within attribution_days"),
        (make_row(0, "", time=""), "'clicked at' is missing"),
    ],
)
def test_inconsistent_rows_are_rejected(row, reason):
    decoded = decode_rows([make_row(1, "2027-03-11"), row])
    assert decoded.errors.usable.tolist() == [True, False]
    assert reason in decoded.errors.reasons[1]


def test_event_times_take_the_format_of_the_time_column():
    schema = DELAYED_SCHEMA | {"time": {"column": "clicked at", "format": "%d/%m/%Y"}}
    block = decode_rows([make_row(1, "02/04/2027", time="31/03/2027")], schema).block
    assert block.extras[EVENT_TIMES] - block.extras[TIMES] == 2 * 86_400


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"label": {"column": "bought", "event_time": "bought at"}}, "needs both"),
        ({"label": {"column": "bought", "attribution_days": 3}}, "needs both"),
        ({"label": DELAYED_SCHEMA["label"] | {"impressions": "views"}}, "one outcome a row"),
        ({"time": None}, "Add `time: COLUMN`"),
        ({"time": "bought at"}, "also the label or the time"),
        ({"task": "regression"}, "needs `task: binary`"),
        ({"fields": {"late": {"type": "numeric", "column": "Bought At"}}}, "leaks the label"),
    ],
)
def test_invalid_delayed_labels_are_rejected(changes, message):
    with pytest.raises(FfmError, match=message):
        Schema.load(DELAYED_SCHEMA | changes)
