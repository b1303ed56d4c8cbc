"""Recognizes timestamps, and chooses the column that says when each row happened."""

import itertools
import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.time_format import compile_format
from ffm_model.decoding.times import read_times
from pipelines.schema_inference import names
from pipelines.schema_inference.column_sample import ColumnSample

_PACKED_DATE_FORMATS = {8: ("%Y%m%d", "%y%m%d%H"), 10: ("%Y%m%d%H",), 14: ("%Y%m%d%H%M%S",)}
_TIME_OF_DAY_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_WEB_LOG_FORMAT = "%d/%b/%Y:%H:%M:%S %z"
# A number that is read as a packed date must fall between 1989 and 2096.
_MIN_PACKED_SECONDS = 6e8
_MAX_PACKED_SECONDS = 4e9
_MAX_VALUES_TO_PARSE = 1000
# As pandas, Python and ISO 8601 write a duration.
_DURATION_TEXT = r"^(-?\d+ days?,? )?[+-]?\d+:\d\d:\d\d(\.\d+)?$|^-?\d+ days$|^P(T?[\d.]+[DHMS])+$"


def find_time_formats(name: str, column: ColumnSample) -> list[str | None]:
    """Returns the formats under which every value is a time. None is ISO 8601 or epoch time."""
    is_numeric = column.numbers is not None
    if column.is_duration or (is_numeric and not names.suggests_time(name)):
        return []
    value_count = min(len(column.values), _MAX_VALUES_TO_PARSE)
    values = column.values.take(np.linspace(0, len(column.values) - 1, value_count).astype(int))
    first_value = values[0].as_py().lower()

    def parses_all(time_format: str | None) -> bool:
        if time_format and not re.fullmatch(compile_format(time_format).regex, first_value):
            return False
        seconds, is_invalid = read_times(values, time_format)
        if is_numeric and time_format:
            return bool(((seconds > _MIN_PACKED_SECONDS) & (seconds < _MAX_PACKED_SECONDS)).all())
        return not is_invalid.any()

    packed_formats = _PACKED_DATE_FORMATS.get(len(first_value), ()) if is_numeric else ()
    for time_format in (*packed_formats, None):
        if parses_all(time_format):
            return [time_format]
    date_formats = [
        f"%{order[0]}{mark}%{order[1]}{mark}%{year}"
        for order, mark, year in itertools.product(("md", "dm", "db"), "/.- ", "Yy")
    ]
    text_formats = map("".join, itertools.product(date_formats, _TIME_OF_DAY_FORMATS))
    return list(filter(parses_all, [_WEB_LOG_FORMAT, *text_formats]))


def is_duration_text(values: pa.Array) -> bool:
    """Whether every value is a duration or a time of day, written as text."""
    return bool(pc.all(pc.match_substring_regex(values, _DURATION_TEXT)).as_py())


def parse_seconds(column: ColumnSample, time_format: str | None) -> np.ndarray:
    """Returns each row's epoch seconds, NaN where missing."""
    seconds, _ = read_times(column.encoded.dictionary, time_format)
    return seconds[column.encoded.indices.to_numpy()]


def choose_event_time(seconds_by_column: Mapping[str, np.ndarray]) -> str | None:
    """Returns the timestamp column that most likely says when each row happened.

    That is the first with a generic name such as `ts`. Otherwise it is the one with the fewest
    missing values, and then the latest, since an event follows the dates that describe it.
    """
    candidates = [name for name in seconds_by_column if not names.suggests_attribute_time(name)]

    def rank(name: str) -> tuple[float, bool, float]:
        seconds = seconds_by_column[name]
        coverage = round(float(np.isfinite(seconds).mean()), 1)
        if names.suggests_event_time(name):
            return coverage, True, 0
        return coverage, False, float(np.nanmedian(seconds))

    return max(candidates, key=rank, default=None)


def tracks_event_time(seconds: np.ndarray, event_seconds: np.ndarray) -> bool:
    """Whether a timestamp advances with the event time, so that later rows leave its range."""
    is_known = np.isfinite(seconds) & np.isfinite(event_seconds)
    if not is_known.any():
        return False
    lags = event_seconds[is_known] - seconds[is_known]
    return bool(lags.std() < 0.5 * event_seconds[is_known].std())
