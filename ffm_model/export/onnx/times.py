"""The time parsing of `decoding/times.py`, in ONNX operators.

`RegexFullMatch` has no capture groups. So each bit of each digit has a pattern, in which that digit
is restricted to the values that have the bit, and a directive's value is a weighted sum of matches.
"""

import collections
import functools
import itertools
import re
from collections.abc import Iterator

import numpy as np

from ffm_model.config.delays import SECONDS_PER_DAY
from ffm_model.config.packing import NUMBER_PATTERN
from ffm_model.config.time_format import (
    DIRECTIVES,
    EPOCH_UNITS,
    ISO,
    MONTHS,
    TimePattern,
    compile_format,
)
from ffm_model.export.onnx.graph import STRING, Tensor
from ffm_model.export.onnx.strings import convert_where, parse_numbers

# The wide and the narrow form of each part of a pattern that has a variable number of digits.
_WIDTH_VARIANTS = {r"(\d\d?)": (r"\d\d", r"\d"), r"\d+": (r"\d\d+", r"\d")}
_IMPOSSIBLE = r"[^\s\S]"
_DIGITS_ONLY = r"(?:\\d|[\d{}()?+])*"


def parse_times(texts: Tensor, time_format: str | None) -> Tensor:
    """Returns float64 epoch seconds for normalized strings [batch], or NaN."""
    # The rows of one request usually share a time.
    texts, _, indices = texts.graph.add_multi_output_node(
        "Unique", [texts], [STRING, np.int64, np.int64]
    )
    if time_format and "%" in time_format:
        pattern = compile_format(time_format)
        has_format = texts.matches(f"(?i){pattern.regex}")
        parse_format = functools.partial(_parse_matches, pattern=pattern)
    else:
        has_format = texts.matches(NUMBER_PATTERN)
        parse_format = functools.partial(_parse_epochs, time_format=time_format)
    seconds = texts.graph.fill(texts.apply("Shape"), np.nan)
    is_iso = texts.matches(f"(?i){ISO.regex}") & ~has_format
    seconds = convert_where(texts, is_iso, functools.partial(_parse_matches, pattern=ISO), seconds)
    return convert_where(texts, has_format, parse_format, seconds).take(indices)


def scale_epoch(numbers: Tensor, time_format: str | None) -> Tensor:
    """Returns float64 epoch seconds, or NaN for a number that is not plausibly a time."""
    if time_format:
        seconds = numbers / EPOCH_UNITS[time_format]
        return seconds.replace(seconds.apply("Abs") >= 1e11, np.nan)
    seconds = numbers
    for ticks in (1e3, 1e6, 1e9):
        seconds = seconds.replace(numbers >= 1e9 * ticks, numbers / ticks)
    return seconds.replace((seconds < 1e8) | (seconds >= 2e9), np.nan)


def compute_calendar_index(seconds: Tensor, unit: str) -> Tensor:
    """Returns the hour from 0, or the weekday from Monday as 0, keeping NaN."""
    if unit == "hour":
        return seconds // 3600 % 24
    return (seconds // SECONDS_PER_DAY + 3) % 7  # The epoch was a Thursday.


def _parse_epochs(texts: Tensor, time_format: str | None) -> Tensor:
    return scale_epoch(parse_numbers(texts), time_format)


def _parse_matches(texts: Tensor, pattern: TimePattern) -> Tensor:
    """Returns the epoch seconds of strings that match `pattern`, or NaN for an invalid date."""
    variants = _list_variants(pattern)

    def read_directive(directive: str) -> Tensor:
        if directive not in pattern.groups:
            return texts.graph.to_tensor(0.0)
        return _read_group(texts, variants, 2 * pattern.groups.index(directive) + 1, directive)

    year, month, day, hour, minute, second = map(read_directive, "YmdHMS")
    is_valid = _match_any(texts, ["".join(parts) for parts in variants])
    if "y" in pattern.groups:
        year = (read_directive("y") - 69) % 100 + 1969
    if "b" in pattern.groups:
        month = read_directive("b")
    if "I" in pattern.groups:
        clock_hour = read_directive("I")
        is_valid &= clock_hour < 13
        hour = clock_hour % 12 + read_directive("p")
    days = _count_days_before(year, month) + day - 1
    is_valid &= (month >= 1) & (month < 13)
    is_valid &= (day >= 1) & (days < _count_days_before(year, month + 1))
    is_valid &= (hour < 24) & (minute < 60) & (second < 61)
    seconds = days * SECONDS_PER_DAY + hour * 3600 + minute * 60 + second - read_directive("z")
    return seconds.replace(~is_valid, np.nan)


def _match_any(texts: Tensor, patterns: list[str]) -> Tensor:
    return texts.matches("(?i)" + "|".join(patterns))


def _read_group(texts: Tensor, variants: list[list[str]], index: int, directive: str) -> Tensor:
    """Returns the float64 value of the group at `index` of each variant, or 0 if it is absent."""

    def replace_group(parts: list[str], replacement: str) -> str:
        return "".join([*parts[:index], f"(?:{replacement})", *parts[index + 1 :]])

    patterns_by_weight = collections.defaultdict(list)
    for parts in variants:
        for restricted, weight in _list_restrictions(directive, parts[index]):
            patterns_by_weight[weight].append(replace_group(parts, restricted))
    bits = [_match_any(texts, patterns) for patterns in patterns_by_weight.values()]
    values = (texts.graph.stack(bits).cast(np.float64) * list(patterns_by_weight)).sum(1)
    # A text that omits an optional group matches every restriction, even an impossible one.
    is_absent = _match_any(texts, [replace_group(parts, _IMPOSSIBLE) for parts in variants])
    return values.replace(is_absent, 0)


def _list_variants(pattern: TimePattern) -> list[list[str]]:
    """Returns unambiguous patterns whose union parses as the greedy `pattern` does.

    Each is a list that alternates the text between groups and a group. Among adjacent digits, as
    in `%m%d`, a greedy match never has a narrow part before a wide one.
    """
    group_regex = "|".join(map(re.escape, set(DIRECTIVES.values())))
    parts = re.split(f"({group_regex})", pattern.regex)
    variable_indices = [
        index for index, part in enumerate(parts) if part == r"(\d\d?)" or part.startswith(r"\d+")
    ]
    variants = []
    for is_narrow in itertools.product((False, True), repeat=len(variable_indices)):
        widths = list(zip(variable_indices, is_narrow, strict=True))
        if any(
            is_left_narrow > is_right_narrow
            and re.fullmatch(_DIGITS_ONLY, "".join(parts[left:right]))
            for (left, is_left_narrow), (right, is_right_narrow) in itertools.pairwise(widths)
        ):
            continue
        variant = list(parts)
        for index, is_part_narrow in widths:
            for original, forms in _WIDTH_VARIANTS.items():
                if parts[index].startswith(original):
                    variant[index] = forms[is_part_narrow] + parts[index].removeprefix(original)
        variants.append(variant)
    return variants


def _list_restrictions(directive: str, group: str) -> Iterator[tuple[str, int]]:
    """Yields restricted forms of a `group`, and the weight that a match adds to its value."""
    if directive == "p":
        yield "pm", 12
    elif directive == "b":
        for bit in (1, 2, 4, 8):
            names = [name for number, name in enumerate(MONTHS, 1) if number & bit]
            yield f"(?:{'|'.join(names)})[a-z]*", bit
    elif directive == "z":  # In seconds east of UTC.
        for sign, factor in ((r"\+", 1), ("-", -1)):
            for digits, weight in _restrict_digits(2):
                yield rf"{sign}{digits}(?::?\d\d)?", factor * weight * 3600
                yield rf"{sign}\d\d:?{digits}", factor * weight * 60
    else:
        yield from _restrict_digits(4 if directive == "Y" else group.count(r"\d"))


def _restrict_digits(digit_count: int) -> Iterator[tuple[str, int]]:
    """Yields a pattern for each bit of each digit of a decimal number, and the bit's weight."""
    for exponent, bit in itertools.product(range(digit_count), (1, 2, 4, 8)):
        digits = "".join(str(digit) for digit in range(10) if digit & bit)
        prefix = r"\d" * (digit_count - 1 - exponent)
        yield f"{prefix}[{digits}]" + r"\d" * exponent, bit * 10**exponent


def _count_days_before(year: Tensor, month: Tensor) -> Tensor:
    """Counts days from the epoch to a month, in years that start in March and end in leap days."""
    months = year * 12 + month - 3
    years = months // 12
    leap_days = years // 4 - years // 100 + years // 400
    return years * 365 + leap_days + (months % 12 * 153 + 2) // 5 - 719_468
