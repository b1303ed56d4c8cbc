"""The sampled values of one column, and what its stored type says about them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.decoding.cells import as_text
from ffm_model.decoding.numbers import find_decimal_mark, parse_numbers
from ffm_model.decoding.raw import is_list
from ffm_model.decoding.row_errors import RowErrors
from ffm_model.decoding.tokens import normalize_cells

SAMPLE_ROWS = 50_000
# A stored list is joined with the first of these that its items do not contain.
_LIST_SEPARATORS = "|;^~\t"
_MAX_NON_NUMERIC_FRACTION = 0.002


@dataclasses.dataclass(frozen=True)
class ColumnSample:
    """A column's clean text, with `""` for missing.

    Attributes:
        separator: What joins the items in `cells`, if the column stores lists of several.
        is_duration: Whether it stores durations, which `cells` has in seconds.
        is_timestamp: Whether it stores timestamps or dates, which a numeric field can read.
    """

    cells: pa.Array
    separator: str | None = None
    is_duration: bool = False
    is_timestamp: bool = False

    @classmethod
    def from_array(
        cls, array: pa.Array, name: str, row_errors: RowErrors, separator: str | None = None
    ) -> Self:
        """Converts a column. `separator` is that of its earlier blocks, if it had lists."""
        item_type = array.type
        if is_list(item_type):
            item_type = item_type.value_type
            if not separator and pc.any(pc.greater(pc.list_value_length(array), 1)).as_py():
                separator = _choose_separator(array, name)
        cells = as_text(array, name, row_errors, separator or _LIST_SEPARATORS[0])
        return cls(
            normalize_cells(cells.dictionary).take(cells.indices),
            separator,
            is_duration=pa.types.is_duration(item_type) or pa.types.is_interval(item_type),
            is_timestamp=pa.types.is_timestamp(item_type) or pa.types.is_date(item_type),
        )

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        """Joins the samples of consecutive blocks."""
        filled = [block for block in blocks if len(block.values)]
        return cls(
            pa.concat_arrays([block.cells for block in blocks]),
            blocks[-1].separator,
            is_duration=any(block.is_duration for block in filled),
            is_timestamp=bool(filled) and all(block.is_timestamp for block in filled),
        )

    def filter(self, mask: np.ndarray) -> Self:
        """Returns the rows that `mask` selects."""
        return dataclasses.replace(self, cells=self.cells.filter(mask))

    @functools.cached_property
    def encoded(self) -> pa.DictionaryArray:
        """The cells as distinct values and an index for each row."""
        return pc.dictionary_encode(self.cells)

    @functools.cached_property
    def numbers(self) -> np.ndarray | None:
        """Each row's number, NaN where missing. None unless nearly every cell is a number."""
        if self.separator:
            return None
        distinct = self.encoded.dictionary
        codes = self.encoded.indices.to_numpy()
        decimal_mark = find_decimal_mark(pa.chunked_array([distinct]))
        numbers, is_invalid = parse_numbers(distinct, decimal_mark)
        if not np.isfinite(numbers).any() or is_invalid[codes].mean() >= _MAX_NON_NUMERIC_FRACTION:
            return None
        return numbers[codes]

    @functools.cached_property
    def is_present(self) -> np.ndarray:
        """Whether each row has a value."""
        if self.numbers is None:
            return np.asarray(pc.not_equal(self.cells, ""))
        return ~np.isnan(self.numbers)

    @functools.cached_property
    def values(self) -> pa.Array:
        """The distinct cells that are not missing."""
        return pc.unique(self.cells.filter(self.is_present))


def _choose_separator(lists: pa.Array, name: str) -> str:
    items = lists.flatten()
    texts = as_text(items, name, RowErrors(len(items)), _LIST_SEPARATORS[0]).dictionary
    unused = (
        separator
        for separator in _LIST_SEPARATORS
        if not pc.any(pc.match_substring(texts, separator)).as_py()
    )
    return next(unused, _LIST_SEPARATORS[0])
