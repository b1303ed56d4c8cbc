"""A small daily log, and a directory that retrains on it, for the tests to share."""

import contextlib
import datetime
import json
import math
from unittest import mock

import numpy as np
import yaml

from pipelines import retrain
from tests.helpers import write_csv

ROWS = 4000
SCHEMA = {"label": "y", "fields": {"user": "categorical", "item": "categorical", "x": "numeric"}}
CONFIG = {"schema": "schema.yaml", "data": "logs/{date}/*.csv", "window_days": 3, "store": "store"}
# An explicit l2 skips the search for settings, which would train several models.
SETTINGS = {"l2": 0.02}


def date(day):
    return datetime.date(2027, 1, day)


def make_day_rows(day, count=ROWS, seed=0):
    """Each day brings two new items."""
    rng = np.random.default_rng([day, seed])
    users, items, xs = (
        rng.integers(20, size=count),
        rng.integers(10 + 2 * day, size=count),
        rng.random(count),
    )
    logits = np.where(users % 2 == items % 2, 1.5, -1.5) + 2 * xs - 2
    labels = rng.random(count) < 1 / (1 + np.exp(-logits))
    columns = zip(labels.astype(int), users, items, xs.round(4), strict=True)
    return [
        {"y": y, "user": f"u{u}", "item": f"i{i}", "x": x, "site": u % 3} for y, u, i, x in columns
    ]


def apply_large_data_policy():
    """Makes small data start warm between rebuilds, as large data that needs few epochs does."""
    return mock.patch.multiple(
        "pipelines.retraining.plan", MAX_CHEAP_COST=0, _MAX_EPOCHS_FOR_WARM_START=math.inf
    )


class Deployment:
    """A directory with a configuration, logs and a store."""

    def __init__(self, directory):
        self.directory = directory
        self.store = directory / "store"
        self.config = directory / "nightly.yaml"

    def configure(self, schema=SCHEMA, **config):
        self.config.write_text(yaml.safe_dump(CONFIG | {"settings": SETTINGS} | config))
        (self.directory / "schema.yaml").write_text(yaml.safe_dump(schema, sort_keys=False))

    def write(self, day, rows=None, name="a.csv"):
        directory = self.directory / "logs" / str(date(day))
        directory.mkdir(parents=True, exist_ok=True)
        return write_csv(directory / name, rows or make_day_rows(day))

    def retrain(self, day, as_large_data=True, **options):
        """By default a run trains one warm start, where it would also train a cold one."""
        with apply_large_data_policy() if as_large_data else contextlib.nullcontext():
            return retrain(self.config, date(day), **options)

    def read_metrics(self, version):
        return json.loads((self.store / f"_runs/{version}/metrics.json").read_text())

    def read_published_files(self):
        paths = self.store.glob("[0-9]*/**/*")
        return {path: path.read_bytes() for path in paths if path.is_file()}


def flip_labels(rows):
    return [row | {"y": 1 - row["y"]} for row in rows]
