"""Decodes the lists of Python values that a request holds, without an Arrow array for each column.

Strings, integers, None and numbers are converted here. Every other value goes to the functions
that decode files, so it scores as it would in one.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ffm_model.config.errors import FfmError
from ffm_model.config.limits import MAX_CELL_VALUES
from ffm_model.config.schema import Schema
from ffm_model.decoding.decode import read_cells, read_numbers, read_time
from ffm_model.decoding.pack import PackedArrays, index_cells
from ffm_model.decoding.python_values import convert_values
from ffm_model.decoding.row_errors import RowErrors

ValueLists = Sequence[Sequence[Any]]

_PLAIN_NUMBER_TYPES = {float, int, type(None)}


class DecodedValues(NamedTuple):
    """Some columns' values, column after column, and the number that each column has."""

    texts: list[str]
    text_counts: tuple[int, ...]
    numbers: np.ndarray
    number_counts: tuple[int, ...]


class ValueDecoder:
    """Decodes the values of `columns`, of which the text ones come first."""

    def __init__(self, schema: Schema, columns: Sequence[str], decimal: str | None) -> None:
        self._schema = schema
        self._decimal = decimal
        self._columns = list(columns)
        numeric_columns = set(schema.numeric_columns)
        self._text_columns = [column for column in columns if column not in numeric_columns]
        self._numeric_columns = self._columns[len(self._text_columns) :]
        self._list_column_indices = [
            index
            for index, column in enumerate(self._text_columns)
            if column in schema.multi_valued_columns
        ]

    def decode(self, value_lists: ValueLists) -> DecodedValues:
        """Takes a list for each column. Raises FfmError for the first value that is unusable."""
        text_lists = value_lists[: len(self._text_columns)]
        number_lists = value_lists[len(self._text_columns) :]
        return DecodedValues(
            self._decode_texts(text_lists),
            tuple(map(len, text_lists)),
            self._decode_numbers(number_lists),
            tuple(map(len, number_lists)),
        )

    def decode_by_column(self, value_lists: ValueLists) -> dict[str, Any]:
        """As `decode`, but returns each column as a signature takes it."""
        decoded = self.decode(value_lists)
        self.check_times(value_lists)
        texts = _split(decoded.texts, decoded.text_counts)
        numbers = _split(decoded.numbers, decoded.number_counts)
        return dict(zip(self._columns, texts + numbers, strict=True))

    def check_times(self, value_lists: ValueLists) -> None:
        """Raises FfmError for a time that the transform graph would take as missing."""
        if self._schema.calendar_column in self._columns:
            values = value_lists[self._columns.index(self._schema.calendar_column)]
            errors = RowErrors(len(values))
            read_time(convert_values(values), self._schema, errors)
            _raise_first_error(errors)

    def _decode_texts(self, value_lists: ValueLists) -> list[str]:
        value_lists = list(value_lists)
        for index in self._list_column_indices:
            column = self._text_columns[index]
            if self._needs_list_checks(column, value_lists[index]):
                value_lists[index] = self._convert_texts(column, value_lists[index])
        texts = list(itertools.chain.from_iterable(value_lists))
        if set(map(type, texts)) <= {str}:
            return texts
        texts = list(map(_format_simple_value, texts))
        # A single value's text does not depend on its column, so one call converts them all.
        indices = [index for index, value in enumerate(texts) if type(value) is not str]
        if not indices:
            return texts
        try:
            converted = self._convert_texts("", [texts[index] for index in indices])
        except FfmError:
            for column, values in zip(self._text_columns, value_lists, strict=True):
                self._convert_texts(column, values)  # Raises with the column's name.
            raise
        for index, text in zip(indices, converted, strict=True):
            texts[index] = text
        return texts

    def _needs_list_checks(self, column: str, values: Sequence[Any]) -> bool:
        if self._schema.multi_valued_columns[column].weighted or not set(map(type, values)) <= {
            str
        }:
            return True
        return max(map(len, values), default=0) >= MAX_CELL_VALUES

    def _convert_texts(self, column: str, values: Sequence[Any]) -> list[str]:
        errors = RowErrors(len(values))
        cells = read_cells(convert_values(values), column, self._schema, errors)
        _raise_first_error(errors)
        return list(cells.dictionary_decode().to_pylist())

    def _decode_numbers(self, value_lists: ValueLists) -> np.ndarray:
        all_values = list(itertools.chain.from_iterable(value_lists))
        if set(map(type, all_values)) <= _PLAIN_NUMBER_TYPES:
            try:
                return np.array(all_values, np.float64)
            except OverflowError:
                pass
        arrays = []
        for column, values in zip(self._numeric_columns, value_lists, strict=True):
            errors = RowErrors(len(values))
            array = convert_values(values)
            arrays.append(read_numbers(array, column, self._schema, errors, self._decimal))
            _raise_first_error(errors)
        return np.concatenate(arrays)


def pack_values(decoded: DecodedValues, row_count: int) -> PackedArrays:
    """Packs every column of a schema. Each has `row_count` values, or one for all the rows."""
    cell_columns, codes = _index_values(decoded.text_counts, row_count)
    # Beside text, one row of numbers can stand for every row.
    number_row_count = max(decoded.number_counts, default=1) if decoded.text_counts else row_count
    _, number_indices = _index_values(decoded.number_counts, number_row_count)
    return {
        "cells": decoded.texts,
        "cell_columns": cell_columns,
        "codes": codes,
        "numbers": decoded.numbers[number_indices],
    }


@functools.lru_cache(32)
def _index_values(value_counts: tuple[int, ...], row_count: int) -> tuple[np.ndarray, np.ndarray]:
    varies = np.array(value_counts, np.int32) > 1
    return index_cells(value_counts, np.outer(varies, np.arange(row_count, dtype=np.int32)))


def _format_simple_value(value: Any) -> Any:
    """Returns the text of None or an integer, and any other value unchanged."""
    if value is None:
        return ""
    return str(value) if type(value) is int else value


def _split(values: Any, counts: Sequence[int]) -> list[Any]:
    bounds = itertools.accumulate(counts, initial=0)
    return [values[start:stop] for start, stop in itertools.pairwise(bounds)]


def _raise_first_error(errors: RowErrors) -> None:
    if errors.usable.all():
        return
    row = np.argmin(errors.usable)
    value = "" if errors.values[row] is None else f" (it is {errors.values[row]!r})"
    raise FfmError(f"{errors.reasons[row]}{value}.")
