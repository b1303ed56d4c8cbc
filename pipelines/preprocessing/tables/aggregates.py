"""Computes an aggregate over windows of days, in two steps that each take bounded memory.

`summarize_rows` reduces any subset of the rows to *events*: at most a few for each key and day,
however frequent the key is. `compute_values` takes all the events of some keys, and answers
*requests* for a key's value on the morning of a day. Days are counted from the epoch, in UTC.
"""

import dataclasses

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.delays import SECONDS_PER_DAY
from ffm_model.config.fields import UNIT_SEPARATOR, Aggregation
from ffm_model.config.tables import KEY_COLUMN
from ffm_model.decoding.block import EVENT_TIMES, ORDINALS, TIMES
from pipelines.preprocessing.tables.columns import BlockColumns, make_tokens

DAY = "day"
VALUE = "value"

# A key's days take one interval of this length on a single axis of positions.
_KEY_STRIDE = 1 << 32
_UNBOUNDED_DAYS = 1 << 30

_SUM_EVENTS = pl.Schema(
    {KEY_COLUMN: pl.String, DAY: pl.Int64, "total": pl.Float64, "count": pl.Float64}
)
_TOKEN_EVENTS = pl.Schema(
    {
        KEY_COLUMN: pl.String,
        DAY: pl.Int64,
        "time": pl.Float64,
        "ordinal": pl.Int64,
        VALUE: pl.String,
    }
)


def to_days(seconds: np.ndarray) -> pl.Series:
    """Returns the day of each time, or null where it is NaN."""
    return pl.Series(DAY, seconds // SECONDS_PER_DAY, nan_to_null=True).cast(pl.Int64)


@dataclasses.dataclass(frozen=True)
class Aggregator:
    """Computes one aggregation.

    Attributes:
        default_window_days: The window of an aggregation that states none. None is unbounded.
        attribution_days: That of the label, if it is delayed.
    """

    aggregation: Aggregation
    default_window_days: int | None = None
    attribution_days: float | None = None

    @property
    def event_schema(self) -> pl.Schema:
        """The columns of its events."""
        return _TOKEN_EVENTS if self.aggregation.function == "last" else _SUM_EVENTS

    def select_inputs(self, columns: BlockColumns) -> dict[str, np.ndarray | pl.Series]:
        """Returns what `summarize_rows` needs from a block with TIMES, besides keys and days."""
        block = columns.block
        function, of, *_ = self.aggregation
        if function == "last":
            assert of
            tokens = make_tokens(columns.get_texts(of))
            return {"time": block.extras[TIMES], "ordinal": block.extras[ORDINALS], VALUE: tokens}
        if function == "count":
            return {VALUE: np.zeros(len(block)), "count": block.impressions}
        if not self._delay_days:
            return {
                VALUE: columns.get_numbers(of) if of else block.labels,
                "count": block.impressions,
            }
        # A conversion with no event time is known to have arrived only when its window has closed.
        deadlines = block.extras[TIMES] + self._delay_days * SECONDS_PER_DAY
        arrival_days = to_days(np.fmin(block.extras[EVENT_TIMES], deadlines))
        return {VALUE: block.labels, "count": block.impressions, "arrival_day": arrival_days}

    def summarize_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Returns the events of rows that have a key, a day and the `select_inputs`."""
        if max_values := self.aggregation.max_values:
            rows = rows.drop_nulls(VALUE).sort(KEY_COLUMN, "time", "ordinal")
            is_among_last = pl.any_horizontal(
                pl.col(name).ne_missing(pl.col(name).shift(-max_values))
                for name in (DAY, KEY_COLUMN)
            )
            return rows.filter(is_among_last).select(_TOKEN_EVENTS.names())
        rows = rows.filter(pl.col(VALUE).is_finite())
        rows = rows.with_columns(total=pl.col(VALUE) * pl.col("count"))
        if self._delay_days:
            rows = self._defer_conversions(rows)
        return rows.group_by(KEY_COLUMN, DAY).agg(pl.sum("total", "count"))

    def compute_values(self, events: pl.DataFrame, requests: pl.DataFrame) -> pl.DataFrame:
        """Returns the requests, in any order, each with the VALUE of its key before its day."""
        key_ids = events.select(KEY_COLUMN).unique().with_row_index("key_id")
        events = _add_positions(events, key_ids)
        requests = _add_positions(requests, key_ids).sort("position")
        if self.aggregation.max_values:
            events = events.sort("position", "time", "ordinal")
        else:
            events = events.group_by("position").agg(pl.sum("total", "count")).sort("position")

        def find_first_events(days_before: int) -> np.ndarray:
            bounds = requests["position"].to_numpy() - days_before
            return np.searchsorted(events["position"].to_numpy(), bounds)

        starts = find_first_events(self._window_days)
        stops = find_first_events(0)
        if self.aggregation.max_values:
            starts = np.maximum(starts, stops - self.aggregation.max_values)
            values = _join_ranges(events[VALUE], starts, stops)
        elif self.aggregation.function == "count":
            values = pl.Series(_sum_ranges(events["count"], starts, stops))
        else:
            counts = _sum_ranges(events["count"], starts, stops)
            if self._delay_days:
                starts = find_first_events(_UNBOUNDED_DAYS)
            totals = _sum_ranges(events["total"], starts, stops)
            values = pl.Series(totals / np.where(counts > 0, counts, np.nan))
        return requests.drop("position").with_columns(values.alias(VALUE))

    def has_history(self) -> pl.Expr:
        """Whether a VALUE differs from that of an unknown key."""
        value = pl.col(VALUE)
        return {"last": value != "", "count": value > 0, "mean": value.is_not_nan()}[
            self.aggregation.function
        ]

    @property
    def _window_days(self) -> int:
        return self.aggregation.window_days or self.default_window_days or _UNBOUNDED_DAYS

    @property
    def _delay_days(self) -> float | None:
        is_label_mean = self.aggregation.function == "mean" and not self.aggregation.of
        return self.attribution_days if is_label_mean else None

    def _defer_conversions(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Makes `total` a difference: +1 when a conversion arrives, -1 when its row expires.

        Its sum over all the earlier days is then the number that have arrived in the window.
        """
        last_day = pl.col(DAY) + self._window_days
        conversions = rows.filter(pl.col("total") > 0, pl.col("arrival_day") < last_day)
        conversions = conversions.with_columns(count=pl.lit(0.0))
        return pl.concat(
            [
                rows.with_columns(total=pl.lit(0.0)),
                conversions.with_columns(pl.col("arrival_day").alias(DAY)),
                conversions.with_columns(last_day, -pl.col("total")),
            ]
        )


def _add_positions(frame: pl.DataFrame, key_ids: pl.DataFrame) -> pl.DataFrame:
    """Adds the sort key of each key and day. An unknown key is before all the others."""
    position = pl.col("key_id").cast(pl.Int64).fill_null(-1) * _KEY_STRIDE + pl.col(DAY)
    joined = frame.join(key_ids, on=KEY_COLUMN, how="left")
    return joined.with_columns(position=position).drop("key_id")


def _sum_ranges(values: pl.Series, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Sums each of some ranges whose `starts` increase.

    A difference of cumulative sums would add other keys' rounding errors, and so break ties.
    """
    bounds = np.stack([starts, stops], axis=1).ravel()
    sums = np.add.reduceat(np.append(values.to_numpy(), 0), bounds)[::2]
    return np.where(starts < stops, sums, 0)


def _join_ranges(tokens: pl.Series, starts: np.ndarray, stops: np.ndarray) -> pl.Series:
    """Returns the tokens of each range as a multi-valued cell."""
    offsets = np.concatenate([[0], np.cumsum(stops - starts)])
    indices = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], stops - starts)
    values = tokens.to_arrow(compat_level=pl.CompatLevel.oldest()).take(indices)
    lists = pa.LargeListArray.from_arrays(offsets, values)
    return pl.Series(pc.binary_join(lists, pa.scalar(UNIT_SEPARATOR, pa.large_string())))
