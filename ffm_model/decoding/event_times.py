"""Reads the event times of a delayed label, and applies its attribution window."""

import numpy as np

from ffm_model.config.delays import SECONDS_PER_DAY
from ffm_model.config.schema import Schema
from ffm_model.decoding.block import EVENT_TIMES, TIMES, Block
from ffm_model.decoding.cells import as_text
from ffm_model.decoding.raw import RawBlock
from ffm_model.decoding.row_errors import RowErrors
from ffm_model.decoding.times import read_times


def add_event_times(block: Block, raw: RawBlock, schema: Schema, row_errors: RowErrors) -> None:
    """Adds EVENT_TIMES to a block that has TIMES, and rejects the inconsistent rows.

    A conversion after the attribution window becomes a negative. EVENT_TIMES is NaN for negatives,
    and for conversions whose time is not recorded.
    """
    label = schema.label
    assert schema.time and label.event_time and label.attribution_days
    cells = as_text(raw.columns[label.event_time], label.event_time, row_errors)
    distinct_times, is_malformed = read_times(cells.dictionary, schema.time.format)
    indices = cells.indices.to_numpy()
    event_times = distinct_times[indices]
    delay_days = (event_times - block.extras[TIMES]) / SECONDS_PER_DAY
    is_positive = block.labels > 0
    is_attributed = (delay_days >= 0) & (delay_days <= label.attribution_days)

    time_name = repr(schema.time.column)
    event_name = repr(label.event_time)
    row_errors.reject_rows(
        np.isnan(block.extras[TIMES]), f"{time_name} is missing, so the label has no age"
    )
    # Negatives often have a placeholder, such as NULL, -1 or 1970-01-01.
    row_errors.reject_rows(
        is_positive & is_malformed[indices],
        f"{event_name} is not a time in ISO 8601 or in the format of {time_name}",
        cells,
    )
    row_errors.reject_rows(
        is_positive & (delay_days < 0), f"{event_name} is earlier than {time_name}", cells
    )
    row_errors.reject_rows(
        ~is_positive & is_attributed,
        f"the label {label.column!r} is negative, but {event_name} is within attribution_days",
        cells,
    )
    block.labels = np.where(delay_days > label.attribution_days, 0.0, block.labels)
    block.extras[EVENT_TIMES] = np.where(is_attributed, event_times, np.nan)
