"""A log whose conversions arrive late, as it is known at any time."""

import numpy as np
import pandas as pd

from ffm_model.config.delays import SECONDS_PER_DAY
from ffm_model.config.schema import Schema
from ffm_model.decoding.decode import DecodeOptions, decode_block
from ffm_model.decoding.frames import read_rows
from ffm_model.models.tasks.base import create_task

START_TIME = pd.Timestamp("2027-03-01").timestamp()
ATTRIBUTION_DAYS = 5
DELAYED_SCHEMA = {
    "label": {"column": "bought", "event_time": "bought at", "attribution_days": ATTRIBUTION_DAYS},
    "time": "clicked at",
    "fields": {"shop": "categorical", "device": "categorical"},
}
DELAY_SAMPLERS = {
    "exponential": lambda rng, size: rng.exponential(2, size),
    "log-normal": lambda rng, size: rng.lognormal(0, 1.1, size),
}


class DelayedLog:
    """Clicks over `day_count` days. `probabilities` are those of the final labels."""

    def __init__(self, day_count, rows_per_day, delays="exponential", seed=0):
        rng = np.random.default_rng(seed)
        row_count = day_count * rows_per_day
        self.click_days = np.sort(rng.uniform(0, day_count, row_count))
        self.shops = rng.integers(12, size=row_count)
        self.devices = rng.integers(3, size=row_count)
        self.probabilities = (0.05 + 0.04 * self.shops) * (1 - 0.25 * self.devices)
        self.final_labels = rng.random(row_count) < self.probabilities
        samples = DELAY_SAMPLERS[delays](rng, 3 * row_count)
        self.delay_days = samples[samples < ATTRIBUTION_DAYS][:row_count]

    def get_snapshot(self, day=np.inf):
        """Returns every row, with the conversions that arrive before `day`."""
        event_days = self.click_days + self.delay_days
        has_converted = self.final_labels & (event_days < day)
        return pd.DataFrame(
            {
                "clicked at": to_epoch_seconds(self.click_days),
                "shop": self.shops,
                "device": self.devices,
                "bought": has_converted.astype(int),
                "bought at": np.where(has_converted, to_epoch_seconds(event_days), np.nan),
            }
        )


def to_epoch_seconds(days):
    return np.floor(START_TIME + days * SECONDS_PER_DAY)


def decode_rows(rows, schema=DELAYED_SCHEMA):
    """Decodes a list of dicts as training does."""
    schema = Schema.load(schema)
    request = DecodeOptions(schema, create_task(schema).read_labels, for_training=True)
    return decode_block(read_rows(rows, request.selection, None), request)
