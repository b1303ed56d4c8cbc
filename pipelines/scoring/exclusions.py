"""Stages the pairs that `recommend` must leave out, and matches them to contexts and items."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.errors import FfmError
from ffm_model.decoding.cells import as_display_text
from ffm_model.decoding.raw import is_list
from ffm_model.decoding.tokens import split_cells
from pipelines.readers.read import BlockPosition, ReadBlock
from pipelines.readers.row_statistics import RowStatistics
from pipelines.runtime.scratch import Scratch, load_batch, save_batch
from pipelines.scoring.group_key import MISSING_KEY, combine_keys, hash_tokens

_LIST_SEPARATORS = "|,;"


class StagedPart(NamedTuple):
    """The scratch file at `path`, which holds one block of the file at `source_path`."""

    position: BlockPosition
    path: str
    source_path: str
    statistics: RowStatistics


@dataclasses.dataclass(frozen=True)
class ExclusionKey:
    """The columns on which an exclusion file is matched.

    Attributes:
        contexts, items: The identity columns of each side.
        item_separators: The characters that separate a list of items in a text cell.
    """

    contexts: list[str]
    items: list[str]
    item_separators: str = ""

    def __str__(self) -> str:
        return ", ".join(map(repr, [*self.contexts, *self.items]))


def find_list_separators(item_ids: pa.Array) -> str:
    """Returns the list separators that occur in none of the catalog's `item_ids`."""
    return "".join(
        separator
        for separator in _LIST_SEPARATORS
        if not pc.match_substring(item_ids, separator).true_count
    )


def stage_exclusions(read: ReadBlock, scratch: Scratch, key: ExclusionKey) -> StagedPart:
    """Saves the `context` and `item` keys of each pair in a block of an exclusion file."""
    contexts = _expand_keys(read, key.contexts, "").rename_columns({"key": "context"})
    items = _expand_keys(read, key.items, key.item_separators).rename_columns({"key": "item"})
    pairs = contexts.join(items, "row", join_type="inner")
    batch = pa.record_batch({side: pairs[side].combine_chunks() for side in ("context", "item")})
    path = save_batch(scratch.get_path(f"exclusions-{read.position}"), batch)
    return StagedPart(read.position, path, read.path, read.compute_statistics())


def _expand_keys(read: ReadBlock, columns: Sequence[str], separators: str) -> pa.Table:
    """Returns a `row` and a `key` for each entity that a row names. A list names several."""
    rows = np.arange(len(read.raw.lines))
    list_columns = [name for name in columns if is_list(read.raw.columns[name].type)]
    if len(columns) > 1:
        if list_columns:
            raise FfmError(
                f"{read.path} has lists in {list_columns[0]!r}, which is one of the key columns "
                f"{list(columns)}. Write one pair in each row, or name one column with --key."
            )
        keys = combine_keys([hash_tokens(read.decoded.kept[name]) for name in columns])
        table = pa.table({"row": rows, "key": keys})
    elif list_columns:
        lists = read.raw.columns[columns[0]]
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        keys = hash_tokens(as_display_text(lists.flatten(), columns[0]))
        table = pa.table({"row": np.repeat(rows, lengths), "key": keys})
    else:
        cells = read.decoded.kept[columns[0]]
        unsplit_cells = pa.table({"row": rows, "key": hash_tokens(cells)})
        list_items = [_split_keys(cells, separator) for separator in separators]
        table = pa.concat_tables([unsplit_cells, *list_items])
    return table.filter(pc.field("key") != MISSING_KEY)


def _split_keys(cells: pa.DictionaryArray, separator: str) -> pa.Table:
    """Returns a `row` and a `key` for each value of the cells that are lists written as text."""
    is_text_list = pc.match_substring_regex(cells.dictionary, rf"^\s*\[|[{separator}]")
    rows = np.flatnonzero(is_text_list.take(cells.indices))
    values, indices = split_cells(cells.take(rows).dictionary_decode(), separator, brackets=True)
    return pa.table({"row": rows[indices], "key": hash_tokens(values.dictionary_encode())})


class ExclusionMatcher:
    """Finds the excluded items of one batch of contexts.

    Attributes:
        matched_paths: The exclusion files that have matched a pair so far.
    """

    def __init__(self, parts: Sequence[StagedPart], context_keys: np.ndarray) -> None:
        self._source_paths = [part.source_path for part in parts]
        self.matched_paths: set[str] = set()
        contexts = pa.table({"context": context_keys, "context_row": np.arange(len(context_keys))})
        tables = []
        for index, part in enumerate(parts):
            pairs = pa.table(load_batch(part.path)).join(contexts, "context", join_type="inner")
            tables.append(pairs.append_column("part", pa.repeat(index, len(pairs))))
        self._pairs = pa.concat_tables(tables)

    def match_items(self, item_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the context's and the item's row index for each distinct excluded pair."""
        items = pa.table({"item": item_keys, "item_row": np.arange(len(item_keys))})
        matches = self._pairs.join(items, "item", join_type="inner")
        part_indices = matches["part"].unique().to_pylist()
        self.matched_paths.update(self._source_paths[index] for index in part_indices)
        pairs = matches.group_by(["context_row", "item_row"]).aggregate([])
        return pairs["context_row"].to_numpy(), pairs["item_row"].to_numpy()
