"""Logs that arrive one daily partition at a time."""

import dataclasses
import datetime
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from ffm_model.config.delays import SECONDS_PER_DAY
from pipelines.demo.synthetic import ClickLog

_START_DATE = datetime.date(2027, 1, 1)
_START_TIME = pd.Timestamp(_START_DATE).timestamp()
_ATTRIBUTION_DAYS = 7
# The index of the first run's day. The days before it are in that run's window.
_FIRST_RUN_DAY = 2


def get_date(day: int) -> datetime.date:
    """Returns the date of the day with this index."""
    return _START_DATE + datetime.timedelta(day)


@dataclasses.dataclass(frozen=True)
class DailyLog:
    """A schema and its rows.

    Attributes:
        days: Each day's rows, with final labels. The last day is only evaluated on.
        id_columns, numeric_columns: The columns that faults corrupt, the most important first.
        first_run_day: The index of the day of the first run.
    """

    name: str
    schema: dict[str, Any]
    days: list[pd.DataFrame]
    id_columns: list[str]
    numeric_columns: list[str]
    first_run_day: int = _FIRST_RUN_DAY

    @property
    def label_config(self) -> dict[str, Any]:
        """The schema's label, in its long form."""
        label = self.schema["label"]
        return label if isinstance(label, dict) else {"column": label}

    def get_partition(self, day: int, export_day: int) -> pd.DataFrame:
        """Returns the rows of `day` with the labels that are known at the end of `export_day`."""
        rows = self.days[day]
        event_time = self.label_config.get("event_time")
        if not event_time:
            return rows
        has_arrived = rows[event_time] < _START_TIME + (export_day + 1) * SECONDS_PER_DAY
        return rows.assign(
            **{
                self.label_config["column"]: has_arrived.astype(int),
                event_time: rows[event_time].where(has_arrived),
            }
        )

    def get_final_rows(self, day: int) -> pd.DataFrame:
        """Returns a day's rows with final labels and no event times, so nothing corrects them."""
        return self.days[day].drop(columns=self.label_config.get("event_time", []))


def generate_drifting(run_count: int, seed: int, rows_per_day: int = 20_000) -> DailyLog:
    """Returns clicks whose effects drift, and whose ids are replaced over time."""
    source = ClickLog(seed=seed)
    days = [
        dataclasses.replace(source, day=day).draw_rows(rows_per_day, day)[0].to_pandas()
        for day in range(_FIRST_RUN_DAY + run_count + 1)
    ]
    return DailyLog("drifting", source.schema(), days, ["c1", "c2", "c3"], ["n1", "n2"])


def generate_aggregated(run_count: int, seed: int, rows_per_day: int = 3_000) -> DailyLog:
    """Returns a row of clicks and views for each ad and day. Each day 2% of the ads are new."""
    rng = np.random.default_rng(seed)
    ads = np.arange(rows_per_day)
    ad_effects = rng.normal(0, 0.7, len(ads))
    site_effects = rng.normal(0, 0.4, 30)
    mean_views = rng.lognormal(5, 1.2, len(ads))
    median_bids = rng.lognormal(0, 0.6, len(ads))
    days = []
    for _ in range(_FIRST_RUN_DAY + run_count + 1):
        is_new = rng.random(len(ads)) < 0.02
        ads = np.where(is_new, ads + len(ads), ads)
        ad_effects = np.where(is_new, rng.normal(0, 0.7, len(ads)), ad_effects)
        ad_effects += rng.normal(0, 0.05, len(ads))
        views = rng.poisson(mean_views) + 1
        bids = (median_bids * rng.lognormal(0, 0.3, len(ads))).round(2)
        logits = -3 + ad_effects + site_effects[ads % 30] + 0.5 * np.log(bids)
        columns = {"ad": ads, "site": ads % 30, "brand": ads % 211, "bid": bids}
        counts = {"clicks": rng.binomial(views, expit(logits)), "views": views}
        days.append(pd.DataFrame(counts | columns))
    fields = dict.fromkeys(("ad", "site", "brand"), "categorical") | {"bid": "numeric"}
    schema = {"label": {"column": "clicks", "impressions": "views"}, "fields": fields}
    return DailyLog("aggregated", schema, days, ["ad", "site", "brand"], ["bid"])


def generate_recurring(run_count: int, seed: int, rows_per_day: int = 10_000) -> DailyLog:
    """Returns users who return to six items each, and have a fixed preference for each of them.

    The preferences have no low-rank structure, so a model needs many epochs to fit them.
    """
    rng = np.random.default_rng(seed)
    user_count = max(20, rows_per_day // 16)
    item_count = max(12, user_count // 3)
    user_items = rng.integers(item_count, size=(user_count, 6))
    preferences = rng.normal(0, 2.5, user_items.shape)
    item_effects = rng.normal(0, 0.6, item_count)
    days = []
    for day in range(_FIRST_RUN_DAY + run_count + 1):
        is_replaced = rng.random(user_items.shape) < 0.02
        user_items[is_replaced] = rng.integers(item_count, size=is_replaced.sum())
        preferences[is_replaced] = rng.normal(0, 2.5, is_replaced.sum())
        users = rng.integers(user_count, size=rows_per_day)
        choices = rng.integers(user_items.shape[1], size=rows_per_day)
        items = user_items[users, choices]
        pages = rng.integers(5, size=rows_per_day)
        prices = rng.lognormal(2, 0.5, rows_per_day).round(2)
        logits = (
            preferences[users, choices] + item_effects[items] - 0.2 * pages - np.log(prices) / 2
        )
        columns = {"user": users, "item": items, "page": pages, "price": prices}
        labels = {"click": rng.binomial(1, expit(logits))}
        days.append(pd.DataFrame(labels | {"ts": _draw_times(rng, day, rows_per_day)} | columns))
    fields = dict.fromkeys(("user", "item", "page"), "categorical") | {"price": "numeric"}
    schema = {"label": "click", "time": "ts", "fields": fields}
    return DailyLog("recurring", schema, days, ["item", "user", "page"], ["price"])


def generate_revenue(run_count: int, seed: int, rows_per_day: int = 20_000) -> DailyLog:
    """Returns a zero-inflated regression: 0 for about nine rows in ten, and else log-normal."""
    rng = np.random.default_rng(seed)
    days = _generate_purchases(rng, _FIRST_RUN_DAY + run_count + 1, rows_per_day)
    for rows in days:
        amounts = rows["price"] * rng.lognormal(0, 0.6, len(rows))
        rows["revenue"] = (rows.pop("converted") * amounts).round(2)
    schema = {"label": "revenue", "task": "regression", "time": "ts", "fields": _PURCHASE_FIELDS}
    return DailyLog("revenue", schema, days, ["product", "channel", "region"], ["price"])


def generate_delayed(
    delays: str, run_count: int, seed: int, rows_per_day: int = 20_000
) -> DailyLog:
    """Returns conversions with `exponential` delays of mean 3 days, or `log-normal` of median 1.5.

    The first run has a whole attribution window of days.
    """
    rng = np.random.default_rng(seed)
    first_run_day = _ATTRIBUTION_DAYS - 1
    days = _generate_purchases(rng, first_run_day + run_count + 1, rows_per_day)
    for rows in days:
        if delays == "exponential":
            delay_days = rng.exponential(3, len(rows))
        else:
            delay_days = rng.lognormal(np.log(1.5), 1.2, len(rows))
        rows["converted"] *= delay_days <= _ATTRIBUTION_DAYS
        event_times = rows["ts"] + np.floor(delay_days * SECONDS_PER_DAY)
        rows["converted_at"] = event_times.where(rows["converted"] == 1)
    label = {
        "column": "converted",
        "event_time": "converted_at",
        "attribution_days": _ATTRIBUTION_DAYS,
    }
    schema = {"label": label, "time": "ts", "fields": _PURCHASE_FIELDS}
    id_columns = ["product", "channel", "region"]
    return DailyLog(f"delayed-{delays}", schema, days, id_columns, ["price"], first_run_day)


def read_movielens(run_count: int, directory: Path) -> DailyLog:
    """Returns the ratings in a directory's CSV files, in time order and split into equal days."""
    rows = pd.concat(map(pd.read_csv, sorted(directory.glob("*.csv"))))
    rows = rows.sort_values("timestamp", kind="stable")
    day_indices = np.array_split(np.arange(len(rows)), _FIRST_RUN_DAY + run_count + 1)
    fields = {
        "userId": "categorical",
        "movieId": "categorical",
        "year": "numeric",
        "genres": {"type": "categorical", "separator": "|"},
    }
    schema = {"label": "label", "time": "timestamp", "fields": fields}
    days = [rows.iloc[indices] for indices in day_indices]
    return DailyLog("movielens", schema, days, ["movieId", "genres", "userId"], ["year"])


_PURCHASE_FIELDS = {
    "product": "categorical",
    "channel": "categorical",
    "region": "categorical",
    "price": "numeric",
}


def _generate_purchases(
    rng: np.random.Generator, day_count: int, rows_per_day: int
) -> list[pd.DataFrame]:
    """Returns daily visits, of which about a tenth have `converted`. Product effects drift."""
    product_effects = rng.normal(0, 0.8, 200)
    product_prices = rng.lognormal(3, 0.5, len(product_effects))
    channel_effects = rng.normal(0, 0.5, 12)
    region_effects = rng.normal(0, 0.3, 30)
    product_factors = rng.normal(0, 0.6, len(product_effects))
    channel_factors = rng.normal(0, 0.6, len(channel_effects))
    days = []
    for day in range(day_count):
        product_effects += rng.normal(0, 0.04, len(product_effects))
        products = rng.integers(len(product_effects), size=rows_per_day)
        channels = rng.integers(len(channel_effects), size=rows_per_day)
        regions = rng.integers(len(region_effects), size=rows_per_day)
        log_markups = rng.normal(0, 0.3, rows_per_day)
        logits = (
            -2.6
            + product_effects[products]
            + channel_effects[channels]
            + region_effects[regions]
            + product_factors[products] * channel_factors[channels]
            - log_markups
        )
        columns = {
            "converted": rng.binomial(1, expit(logits)),
            "ts": _draw_times(rng, day, rows_per_day),
            "product": products,
            "channel": channels,
            "region": regions,
            "price": (product_prices[products] * np.exp(log_markups)).round(2),
        }
        days.append(pd.DataFrame(columns))
    return days


def _draw_times(rng: np.random.Generator, day: int, row_count: int) -> np.ndarray:
    """Returns increasing epoch seconds within a day."""
    seconds = np.sort(rng.integers(SECONDS_PER_DAY, size=row_count))
    return int(_START_TIME) + day * SECONDS_PER_DAY + seconds


GENERATORS: dict[str, Callable[..., DailyLog]] = {
    "drifting": generate_drifting,
    "aggregated": generate_aggregated,
    "recurring": generate_recurring,
    "revenue": generate_revenue,
    "delayed-exponential": functools.partial(generate_delayed, "exponential"),
    "delayed-log-normal": functools.partial(generate_delayed, "log-normal"),
}
