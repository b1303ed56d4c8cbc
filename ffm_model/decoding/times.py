"""Reads times with TensorFlow operations, so that the exported model can read them too."""

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import tensorflow as tf

from ffm_model.config.delays import SECONDS_PER_DAY
from ffm_model.config.packing import NUMBER_PATTERN
from ffm_model.config.schema import Schema
from ffm_model.config.time_format import EPOCH_UNITS, ISO, MONTHS, TimePattern, compile_format
from ffm_model.decoding.string_ops import convert_matches, normalize_tensor, split_strings

_NAN = np.float64(math.nan)


def read_times(cells: pa.Array, time_format: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns epoch seconds, NaN where missing, and a mask of the cells that are neither."""
    seconds, is_empty = _compile_reader(time_format)(cells.to_numpy(zero_copy_only=False))
    return seconds.numpy(), np.isnan(seconds.numpy()) & ~is_empty.numpy()


@functools.cache
def _compile_reader(time_format: str | None) -> Callable[[np.ndarray], tuple[tf.Tensor, tf.Tensor]]:
    def read_cells(cells: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        texts = normalize_tensor(cells)
        return parse_times(texts, time_format), tf.equal(texts, "")

    signature = [tf.TensorSpec([None], tf.string)]
    return tf.function(read_cells, input_signature=signature, autograph=False)


def parse_times(texts: tf.Tensor, time_format: str | None) -> tf.Tensor:
    """Returns float64 epoch seconds for clean strings [cells], or NaN. No zone means UTC."""
    texts = tf.strings.lower(texts)
    seconds = tf.fill(tf.shape(texts), _NAN)
    # ISO text is always understood, as it is how a Parquet timestamp arrives.
    parse_iso = functools.partial(_parse_matches, pattern=ISO)
    seconds = convert_matches(texts, ISO.regex, parse_iso, seconds)
    if time_format and "%" in time_format:
        pattern = compile_format(time_format)
        parse_format = functools.partial(_parse_matches, pattern=pattern)
        return convert_matches(texts, pattern.regex, parse_format, seconds)
    return convert_matches(
        texts,
        NUMBER_PATTERN,
        lambda numbers: scale_epoch(tf.strings.to_number(numbers, tf.float64), time_format),
        seconds,
    )


def scale_epoch(numbers: tf.Tensor, time_format: str | None) -> tf.Tensor:
    """Returns float64 epoch seconds, or NaN for a number that is not plausibly a time."""
    if time_format:
        seconds = numbers / EPOCH_UNITS[time_format]
        return tf.where(tf.abs(seconds) < 1e11, seconds, _NAN)
    # These bounds keep out packed dates, such as 14102100 and 2024010112.
    seconds = numbers
    for ticks in (1e3, 1e6, 1e9):
        seconds = tf.where(numbers >= 1e9 * ticks, numbers / ticks, seconds)
    return tf.where((seconds >= 1e8) & (seconds < 2e9), seconds, _NAN)


def check_times(packed: Mapping[str, tf.Tensor], schema: Schema) -> None:
    """Makes the graph fail on a time that is neither missing nor readable, if a field uses it."""
    column = schema.calendar_column
    if not column or not schema.time:
        return
    if column in schema.numeric_columns:
        values = packed["numbers"][:, schema.numeric_columns.index(column)]
        seconds = scale_epoch(values, schema.time.format)
        is_present = ~tf.math.is_nan(values)
    else:
        codes = packed["codes"][:, schema.text_columns.index(column)]
        values = normalize_tensor(tf.gather(packed["cells"], codes))
        seconds = parse_times(values, schema.time.format)
        is_present = tf.not_equal(values, "")
    unreadable = tf.gather_nd(values, tf.where(tf.math.is_nan(seconds) & is_present))
    message = f"Column {column} has values that are not times in the schema's format:"
    tf.raw_ops.Assert(condition=tf.equal(tf.size(unreadable), 0), data=[message, unreadable])


def compute_calendar_index(seconds: tf.Tensor, unit: str) -> tf.Tensor:
    """Returns the hour from 0, or the weekday from Monday as 0, keeping NaN."""
    if unit == "hour":
        return tf.floor(seconds / 3600) % 24
    return (tf.floor(seconds / SECONDS_PER_DAY) + 3) % 7  # The epoch was a Thursday.


def _parse_matches(texts: tf.Tensor, pattern: TimePattern) -> tf.Tensor:
    """Returns the epoch seconds of strings that match `pattern`, or NaN for an invalid date."""
    replacement = ",".join(f"\\{group + 1}" for group in range(len(pattern.groups)))
    captures, _ = split_strings(
        tf.strings.regex_replace(texts, f"^{pattern.regex}$", replacement), ","
    )
    columns = tf.unstack(tf.reshape(captures, [-1, len(pattern.groups)]), axis=1)
    directives = dict(zip(pattern.groups, columns, strict=True))

    def get_integer(directive: str) -> tf.Tensor:
        return _parse_integers(directives.get(directive, ""))

    year, month, day, hour, minute, second = map(get_integer, "YmdHMS")
    if "y" in directives:
        year = 1969 + (get_integer("y") - 69) % 100
    if "b" in directives:
        month = 1 + tf.argmax(tf.equal(directives["b"][:, None], MONTHS), axis=1)
    if "I" in directives:
        hour = get_integer("I") % 12 + 12 * tf.cast(tf.equal(directives["p"], "pm"), tf.int64)
    days = _count_days_before(year, month) + day - 1
    is_valid = (month >= 1) & (month <= 12)
    is_valid &= (day >= 1) & (days < _count_days_before(year, month + 1))
    is_valid &= (hour < 24) & (minute < 60) & (second <= 60) & (get_integer("I") <= 12)
    seconds = days * SECONDS_PER_DAY + hour * 3600 + minute * 60 + second
    if "z" in directives:
        seconds -= _parse_utc_offsets(directives["z"])
    return tf.where(is_valid, tf.cast(seconds, tf.float64), _NAN)


def _parse_integers(digits: tf.Tensor) -> tf.Tensor:
    """An empty string is 0."""
    return tf.strings.to_number(tf.strings.join(["0", digits]), tf.int64)


def _parse_utc_offsets(zones: tf.Tensor) -> tf.Tensor:
    """Returns the seconds east of UTC of zones such as `z`, `+01` and `-05:30`."""
    digits = tf.strings.join([tf.strings.regex_replace(zones, r"\D", ""), "0000"])
    hhmm = _parse_integers(tf.strings.substr(digits, 0, 4))
    offsets = hhmm // 100 * 3600 + hhmm % 100 * 60
    return tf.where(tf.strings.regex_full_match(zones, "-.*"), -offsets, offsets)


def _count_days_before(year: tf.Tensor, month: tf.Tensor) -> tf.Tensor:
    """Counts days from the epoch to a month, in years that start in March and end in leap days."""
    months = year * 12 + month - 3
    years = months // 12
    leap_days = years // 4 - years // 100 + years // 400
    return years * 365 + leap_days + (153 * (months % 12) + 2) // 5 - 719_468
