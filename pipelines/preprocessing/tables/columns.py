"""Reads and replaces a block's columns by name.

In retraining, a column that only the champion's schema has is among the block's `kept` text.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.fields import UNIT_SEPARATOR
from ffm_model.config.schema import Schema
from ffm_model.config.tables import KEY_COLUMN
from ffm_model.decoding.block import Block
from ffm_model.decoding.cells import as_numbers
from ffm_model.decoding.keys import normalize_key_cells
from ffm_model.decoding.row_errors import RowErrors
from ffm_model.decoding.tokens import normalize_cells


def make_keys(columns: Sequence[pa.DictionaryArray]) -> pl.Series:
    """Returns each row's key, or null if a part of it is missing."""
    parts = [_decode(normalize_key_cells(column.dictionary), column.indices) for column in columns]
    return pl.select(pl.concat_str(parts, separator=UNIT_SEPARATOR)).to_series().alias(KEY_COLUMN)


def make_tokens(column: pa.DictionaryArray) -> pl.Series:
    """Returns each row's token, or null if it is missing."""
    return _decode(normalize_cells(column.dictionary), column.indices)


def _decode(tokens: pa.Array, codes: pa.Array) -> pl.Series:
    return pl.Series(pc.if_else(pc.equal(tokens, ""), None, tokens)).gather(codes.to_numpy())


class BlockColumns:
    """The columns of a `block` that was decoded for `schema`. Setting one changes the block."""

    def __init__(self, block: Block, schema: Schema, decimal: str | None) -> None:
        self.block = block
        self._schema = schema
        self._decimal = decimal

    def get_texts(self, column: str) -> pa.DictionaryArray:
        """Returns any column as text."""
        if column in self._schema.text_columns:
            index = self._schema.text_columns.index(column)
            codes = self.block.codes[index]
            return pa.DictionaryArray.from_arrays(codes, self.block.cells[index], safe=False)
        if column in self.block.kept:
            return self.block.kept[column]
        return _format_numbers(self.get_numbers(column))

    def get_numbers(self, column: str) -> np.ndarray:
        """Returns any column as float64. Text that is not a number is missing."""
        if column in self._schema.numeric_columns:
            return self.block.numbers[self._schema.numeric_columns.index(column)]
        return as_numbers(self.get_texts(column), column, RowErrors(len(self.block)), self._decimal)

    def fill_texts(self, column: str, texts: pa.DictionaryArray) -> None:
        """Replaces a column's missing values with those of `texts`."""
        current = self.get_texts(column)
        is_present = pc.not_equal(normalize_cells(current.dictionary), "")
        if is_present.true_count:
            choices = current.dictionary_decode(), texts.dictionary_decode()
            texts = pc.if_else(is_present.take(current.indices), *choices).dictionary_encode()
        if column not in self._schema.text_columns:
            self.block.kept[column] = texts
            return
        index = self._schema.text_columns.index(column)
        self.block.cells[index] = texts.dictionary
        self.block.codes[index] = texts.indices.to_numpy()

    def fill_numbers(self, column: str, numbers: np.ndarray) -> None:
        """Replaces a column's missing values with those of `numbers`."""
        current = self.get_numbers(column)
        numbers = np.where(np.isnan(current), numbers, current)
        if column in self._schema.numeric_columns:
            self.block.numbers[self._schema.numeric_columns.index(column)] = numbers
        else:
            decimal = self._schema.input.decimal or "."
            self.block.kept[column] = _format_numbers(numbers, decimal)


def _format_numbers(numbers: np.ndarray, decimal: str = ".") -> pa.DictionaryArray:
    texts = pa.array(numbers, from_pandas=True).cast(pa.string()).fill_null("")
    return pc.replace_substring(texts, ".", decimal).dictionary_encode()
