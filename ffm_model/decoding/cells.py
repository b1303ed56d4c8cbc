"""Converts a column of any Arrow type to text or to numbers, the same way in every format.

A value's result depends on its logical type and never on the column's other values.
"""

import contextlib
import json
from collections.abc import Iterator
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.errors import FfmError
from ffm_model.decoding.logical_types import (
    get_list_lengths,
    get_members,
    is_mixed,
    make_lists,
    simplify,
    to_seconds,
)
from ffm_model.decoding.numbers import parse_numbers
from ffm_model.decoding.raw import is_list, to_python
from ffm_model.decoding.row_errors import RowErrors

_FLOAT64_DIGITS = 15


def as_text(
    column: pa.Array, name: str, row_errors: RowErrors, separator: str | None = None
) -> pa.DictionaryArray:
    """Returns a column as distinct strings and an index for each row. Missing is `""`.

    A list is joined with `separator`, the form in which a served model takes it.
    """
    column = simplify(column, name)
    if is_mixed(column.type):
        texts = pa.repeat("", len(column))
        for member in get_members(column):
            with _rejecting_rows_of(member, row_errors):
                member_texts = as_text(member, name, row_errors, separator).dictionary_decode()
                texts = pc.if_else(member.is_valid(), member_texts, texts)
        return texts.dictionary_encode()
    if is_list(column.type):
        if separator:
            return as_text(_join_lists(column, name, row_errors, separator), name, row_errors)
        return as_text(_get_single_values(column, name, row_errors), name, row_errors)
    if pa.types.is_nested(column.type):
        raise FfmError(
            f"Column {name!r} holds {column.type!s:.200}, not text or numbers. Name one of its "
            f"members or keys, as in '{name}.id'."
        )
    if pa.types.is_null(column.type):
        column = column.cast(pa.string())
    if pa.types.is_decimal(column.type):
        column = pc.dictionary_encode(column.cast(pa.string()))
        column = pa.DictionaryArray.from_arrays(column.indices, _format_decimals(column.dictionary))
    if not pa.types.is_dictionary(column.type):
        column = pc.dictionary_encode(column)
    texts, is_invalid, problem = _format_values(column.dictionary)
    indices = column.indices.cast(pa.int32())
    if indices.null_count:
        indices = indices.fill_null(len(texts))
        texts = pa.concat_arrays([texts, pa.array([""])])
        is_invalid = np.append(is_invalid, False)
    if texts.null_count:
        texts = texts.fill_null("")
    cells = pa.DictionaryArray.from_arrays(indices, texts, safe=False)
    row_errors.reject_cells(is_invalid, f"{name!r} {problem}", cells)
    return cells


def as_display_text(column: pa.Array, name: str) -> pa.DictionaryArray:
    """As `as_text`, for a column that is only copied through. A record becomes JSON."""
    value_type = column.type.value_type if is_list(column.type) else column.type
    if is_mixed(column.type):
        texts = [
            as_display_text(member, name).dictionary_decode() for member in get_members(column)
        ]
        return pc.binary_join_element_wise(*texts, "").dictionary_encode()
    if pa.types.is_nested(value_type) and not pa.types.is_union(value_type):
        texts = [
            json.dumps(value, ensure_ascii=False, default=str) if value else None
            for value in to_python(column)
        ]
        column = pa.array(texts, pa.string())
    return as_text(column, name, RowErrors(len(column)), "|")


def as_numbers(
    column: pa.Array,
    name: str,
    row_errors: RowErrors,
    decimal: str | None,
    ticks_per_second: float = 1,
) -> np.ndarray:
    """Returns a column as float64, with NaN for missing.

    Only text is read with the `decimal` mark. A duration is in seconds, and a timestamp or a date
    is the time since the epoch, at `ticks_per_second`.
    """
    column = simplify(column, name)
    data_type = column.type
    if is_mixed(data_type):
        numbers = np.full(len(column), np.nan)
        for member in get_members(column):
            with _rejecting_rows_of(member, row_errors):
                member_numbers = as_numbers(member, name, row_errors, decimal, ticks_per_second)
                numbers = np.where(member.is_valid(), member_numbers, numbers)
        return numbers
    if is_list(data_type):
        values = _get_single_values(column, name, row_errors)
        return as_numbers(values, name, row_errors, decimal, ticks_per_second)
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        return to_seconds(column).to_numpy(zero_copy_only=False) * ticks_per_second
    if pa.types.is_float32(data_type) or pa.types.is_decimal(data_type):
        # By way of its shortest text, the float32 nearest to 0.1 becomes the float64 0.1.
        if pa.types.is_decimal(data_type):
            column = column.cast(pa.string())
        column = pc.dictionary_encode(column)
        column = column.dictionary.cast(pa.string()).cast(pa.float64()).take(column.indices)
    elif not (
        pa.types.is_integer(data_type)
        or pa.types.is_floating(data_type)
        or pa.types.is_boolean(data_type)
    ):
        return _parse_cells(as_text(column, name, row_errors), name, row_errors, decimal)
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


@contextlib.contextmanager
def _rejecting_rows_of(member: pa.Array, row_errors: RowErrors) -> Iterator[None]:
    """Rejects only the rows of a mixed column's `member` if its type cannot be converted."""
    try:
        yield
    except FfmError as error:
        row_errors.reject_rows(np.asarray(member.is_valid()), str(error).removesuffix("."))


def _parse_cells(
    cells: pa.DictionaryArray, name: str, row_errors: RowErrors, decimal: str | None
) -> np.ndarray:
    numbers, is_invalid = parse_numbers(cells.dictionary, decimal)
    if is_invalid.any():
        has_marks = np.asarray(
            pc.match_substring_regex(cells.dictionary, r"^[\d\s.+-]*(,|\.\d+\.)[\d,.]+$")
        )
        advice = 'set `input: {decimal: ","}`, or "." if commas group thousands'
        reason = f"{name!r} has unclear commas or points; {advice}"
        row_errors.reject_cells(is_invalid & has_marks, reason, cells)
        row_errors.reject_cells(is_invalid, f"{name!r} is not a number", cells)
    return numbers[cells.indices.to_numpy()]


def _format_values(values: pa.Array) -> tuple[pa.Array, np.ndarray, str]:
    """Returns values as strings, a mask of those that have no exact string, and the problem."""
    if pa.types.is_floating(values.type):
        problem = "is an id too long for the float that holds it; store it as text or an integer"
        return *_format_floats(values), problem
    problem = (
        "is not UTF-8 text; name a text file's encoding, as in `input: {encoding: cp1252}`, or "
        "store bytes as hex"
    )
    try:
        texts = values.cast(pa.string())
    except pa.ArrowInvalid:
        return *_escape_invalid_utf8(values), problem
    if pa.types.is_timestamp(values.type) or pa.types.is_time(values.type):
        # The unit sets the number of decimals.
        texts = pc.replace_substring_regex(texts, r"(?:\.0+|(\.\d*?)0+)(\D.*)?$", r"\1\2")
    return texts, np.zeros(len(values), bool), problem


def _format_floats(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Returns the strings, and a mask of the values that may be rounded integers."""
    numbers = values.to_numpy(zero_copy_only=False)
    max_exact_integer = 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
    is_inexact = np.isfinite(numbers) & (abs(numbers) > max_exact_integer)
    is_integer = np.isfinite(numbers) & ~is_inexact & (numbers == np.floor(numbers))
    integers = pa.array(np.where(is_integer, numbers, 0).astype(np.int64)).cast(pa.string())
    fractions = pc.if_else(np.isnan(numbers), "", values.cast(pa.string()))
    return pc.if_else(is_integer, integers, fractions), is_inexact


def _format_decimals(texts: pa.Array) -> pa.Array:
    """Rewrites Arrow's strings of decimals as those of the equal integers or floats."""
    has_exponent = pc.match_substring(texts, "E")
    if has_exponent.true_count:
        expanded = [f"{Decimal(text):f}" for text in texts.filter(has_exponent).to_pylist()]
        texts = pc.replace_with_mask(texts, has_exponent, pa.array(expanded))
    texts = pc.replace_substring_regex(texts, r"\.0+$|(\.\d*?)0+$", r"\1")
    digit_counts = pc.binary_length(pc.replace_substring_regex(texts, r"^[-0.]+|\.", ""))
    is_float = pc.and_(pc.match_substring(texts, "."), pc.less_equal(digit_counts, _FLOAT64_DIGITS))
    return pc.if_else(is_float, texts.cast(pa.float64()).cast(pa.string()), texts)


def _escape_invalid_utf8(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Returns bytes as strings, and a mask of those that are not UTF-8."""
    cells = [cell or b"" for cell in values.to_pylist()]
    texts = [cell.decode(errors="backslashreplace") for cell in cells]
    is_invalid = [text.encode() != cell for text, cell in zip(texts, cells, strict=True)]
    return pa.array(texts), np.array(is_invalid)


def _get_single_values(lists: pa.Array, name: str, row_errors: RowErrors) -> pa.Array:
    """Returns each list's one value or null, and rejects the rows that have several."""
    lengths = get_list_lengths(lists)
    if (lengths == 1).all():
        return lists.flatten()
    reason = f"{name!r} holds several values; make it categorical with a `separator`"
    row_errors.reject_rows(lengths > 1, reason, lists)
    return lists.flatten().take(pa.array(np.cumsum(lengths) - 1, mask=lengths == 0))


def _join_lists(lists: pa.Array, name: str, row_errors: RowErrors, separator: str) -> pa.Array:
    lengths = get_list_lengths(lists)
    value_errors = RowErrors(lengths.sum())
    values = as_text(lists.flatten(), name, value_errors)
    # A list's only value may be a cell that is already joined.
    has_siblings = np.repeat(lengths > 1, lengths)
    has_separator = np.asarray(pc.match_substring(values.dictionary, separator))
    value_errors.reject_rows(
        has_separator[values.indices.to_numpy()] & has_siblings,
        f"{name!r} has a value that holds its separator; choose another",
    )
    rows = np.repeat(np.arange(len(lists)), lengths)
    for reason in set(value_errors.reasons[~value_errors.usable]):
        row_errors.reject_rows(
            np.isin(np.arange(len(lists)), rows[value_errors.reasons == reason]), reason
        )
    return pc.binary_join(make_lists(lengths, values.dictionary_decode()), separator)
