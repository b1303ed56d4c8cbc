"""Finds the best items for some contexts, reading a staged catalog one chunk at a time."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.decoding.block import Block
from ffm_model.export.scoring import make_embedder
from ffm_model.inference.predictor import Predictor
from pipelines.runtime.scratch import load_block
from pipelines.scoring.exclusions import ExclusionMatcher, StagedPart
from pipelines.scoring.identity import hash_columns

# The extras of a staged catalog block: each row's item, and its key in the exclusion files.
ITEM_IDS = "item_ids"
EXCLUSION_KEYS = "exclusion_keys"

_CHUNK_ITEMS = 4096
_PRODUCT_CONTEXTS = 512
_MAX_PAIR_VALUES = 2_000_000


class Recommendations(NamedTuple):
    """The chosen pairs, by context and then by descending score.

    Attributes:
        context_rows: The index of each pair's context.
        item_ids: The hash of the columns that identify each pair's item.
        item_columns: The kept columns of each pair's item.
        excluded_count: The number of pairs that the exclusions removed.
        matched_paths: The exclusion files that held those pairs.
    """

    context_rows: np.ndarray
    item_ids: np.ndarray
    item_columns: list[pa.Array]
    ranks: pa.Array
    scores: pa.Array
    excluded_count: int
    matched_paths: set[str]


class _ScoredPairs(NamedTuple):
    """Scored pairs of a context row and a catalog row. Each array is [pairs]."""

    context_rows: np.ndarray
    item_rows: np.ndarray
    item_ids: np.ndarray
    logits: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        empty = (*np.zeros((3, 0), np.int64), np.zeros(0, np.float32))
        return cls(*map(np.concatenate, zip(empty, *parts, strict=True)))

    def take(self, indices: np.ndarray) -> Self:
        return type(self)(*(column[indices] for column in self))

    def get_order(self) -> np.ndarray:
        """Returns indices that sort by context, descending score and catalog row."""
        return np.lexsort((self.item_rows, -self.logits, self.context_rows))

    def get_ranks(self) -> np.ndarray:
        """Returns each pair's rank within its context, from 1, if the pairs are sorted."""
        starts = np.searchsorted(self.context_rows, self.context_rows)
        return 1 + np.arange(len(starts)) - starts

    def select_top(self, top: int) -> Self:
        """Returns the best pairs of each context, with only the best row of each item."""
        pairs = self.take(self.get_order())
        order = np.lexsort((pairs.item_ids, pairs.context_rows))  # This sort is stable.
        is_same_context = np.diff(pairs.context_rows[order]) == 0
        is_same_item = np.diff(pairs.item_ids[order]) == 0
        is_first = np.ones(len(order), bool)
        is_first[order[1:]] = ~(is_same_context & is_same_item)
        pairs = pairs.take(is_first)
        return pairs.take(pairs.get_ranks() <= top)


@dataclasses.dataclass(frozen=True)
class StagedCatalog:
    """The staged items and exclusions, and the columns that match contexts to the latter."""

    item_paths: list[str]
    exclusions: list[StagedPart]
    context_key: list[str]

    def find_top_items(
        self, predictor: Predictor, contexts: Block, top: int, keep: Sequence[str]
    ) -> Recommendations:
        """Returns the `top` items of each context, with their `keep` columns."""
        scorer = _PairScorer(predictor, contexts)
        matcher = None
        if self.exclusions:
            matcher = ExclusionMatcher(self.exclusions, hash_columns(contexts, self.context_key))
        best = _ScoredPairs.concatenate([])
        excluded_count = 0
        chunks = self._read_chunks() if len(contexts) else ()
        for offset, items in chunks:
            excluded = (np.zeros(0, int), np.zeros(0, int))
            if matcher:
                excluded = matcher.match_items(items.extras[EXCLUSION_KEYS])
            excluded_count += len(excluded[0])
            candidates = _find_candidates(scorer, items, offset, excluded, top)
            best = _ScoredPairs.concatenate([best, *candidates]).select_top(top)
        best, item_columns = self._fetch_items(scorer, best, keep)
        return Recommendations(
            best.context_rows,
            best.item_ids,
            item_columns,
            pa.array(best.get_ranks()),
            pa.array(predictor.model.task.compute_outputs(best.logits)),
            excluded_count,
            matcher.matched_paths if matcher else set(),
        )

    def _fetch_items(
        self, scorer: "_PairScorer", pairs: _ScoredPairs, keep: Sequence[str]
    ) -> tuple[_ScoredPairs, list[pa.Array]]:
        """Returns the pairs sorted by the logits of `predict`, and their items' kept columns."""
        pairs = pairs.take(np.argsort(pairs.item_rows, kind="stable"))
        chunks: dict[str, list[pa.Array]] = {name: [] for name in keep}
        for offset, items in self._read_chunks():
            selected = slice(*np.searchsorted(pairs.item_rows, [offset, offset + len(items)]))
            item_rows = pairs.item_rows[selected] - offset
            if scorer.uses_product:  # The product rounds differently from `predict`.
                context_rows = pairs.context_rows[selected]
                pairs.logits[selected] = scorer.score_pairs(context_rows, items, item_rows)
            for name, arrays in chunks.items():
                arrays.append(items.kept[name].take(item_rows).dictionary_decode())
        order = pairs.get_order()
        columns = [pa.concat_arrays(arrays).take(order) for arrays in chunks.values()]
        return pairs.take(order), [pc.dictionary_encode(column) for column in columns]

    def _read_chunks(self) -> Iterator[tuple[int, Block]]:
        """Yields the catalog index of each chunk's first row, and the chunk."""
        offset = 0
        for block in map(load_block, self.item_paths):
            for start in range(0, len(block), _CHUNK_ITEMS):
                rows = np.arange(start, min(start + _CHUNK_ITEMS, len(block)))
                yield offset + start, Block.concatenate([block.take(rows)])
            offset += len(block)


class _PairScorer:
    """Scores contexts against items, by a matrix product if the model's score factorizes."""

    def __init__(self, predictor: Predictor, contexts: Block) -> None:
        self._predictor = predictor
        self._contexts = contexts
        self._max_pairs = _MAX_PAIR_VALUES // len(predictor.schema.fields)
        self._context_vectors = self._embed(contexts, is_item=False) if len(contexts) else None
        self.uses_product = self._context_vectors is not None

    def score_all_pairs(self, items: Block) -> Iterator[tuple[slice, np.ndarray]]:
        """Yields a range of the contexts, and their logits [contexts, items]."""
        item_vectors = self._embed(items, is_item=True) if self.uses_product else None
        step = _PRODUCT_CONTEXTS if self.uses_product else max(1, self._max_pairs // len(items))
        for start in range(0, len(self._contexts), step):
            rows = slice(start, min(start + step, len(self._contexts)))
            if self._context_vectors is not None and item_vectors is not None:
                yield rows, (self._context_vectors[rows] @ item_vectors.T).astype(np.float32)
            else:
                context_rows, item_rows = np.mgrid[rows, : len(items)]
                logits = self.score_pairs(context_rows.ravel(), items, item_rows.ravel())
                yield rows, logits.reshape(context_rows.shape)

    def score_pairs(
        self, context_rows: np.ndarray, items: Block, item_rows: np.ndarray
    ) -> np.ndarray:
        """Returns the logit of each of `context_rows` with the corresponding one of `item_rows`."""
        schema = self._predictor.schema
        logits = [np.zeros(0, np.float32)]
        for start in range(0, len(context_rows), self._max_pairs):
            batch = slice(start, start + self._max_pairs)
            pairs = self._contexts.take(context_rows[batch])
            pair_items = items.take(item_rows[batch])
            pairs.cells = list(pairs.cells)
            for index, name in enumerate(schema.text_columns):
                if name in schema.item_columns:
                    pairs.cells[index] = pair_items.cells[index]
                    pairs.codes[index] = pair_items.codes[index]
            for index, name in enumerate(schema.numeric_columns):
                if name in schema.item_columns:
                    pairs.numbers[index] = pair_items.numbers[index]
            logits.append(self._predictor.score(self._predictor.encode(pairs)))
        return np.concatenate(logits)

    def _embed(self, block: Block, is_item: bool) -> np.ndarray | None:
        predictor = self._predictor
        family = predictor.model.family
        if not (family.has_side_vectors and predictor.schema.is_separable):
            return None
        embed = make_embedder(family, predictor.schema, predictor.stored_weights)
        # A float32 product rounds a column by its position, which would reorder tied items.
        return embed(predictor.encode(block), is_item).astype(np.float64)


def _find_candidates(
    scorer: _PairScorer,
    items: Block,
    offset: int,
    excluded: tuple[np.ndarray, np.ndarray],
    top: int,
) -> Iterator[_ScoredPairs]:
    """Yields the best pairs with one chunk of the catalog, except the `excluded` index pairs."""
    excluded_contexts, excluded_items = excluded
    item_ids = items.extras[ITEM_IDS]
    # An item can have several rows. The best `row_count` rows always include the `top` best items.
    _, rows_per_item = np.unique(item_ids, return_counts=True)
    row_count = int(np.sort(rows_per_item)[-top:].sum())
    for contexts, logits in scorer.score_all_pairs(items):
        in_range = (excluded_contexts >= contexts.start) & (excluded_contexts < contexts.stop)
        logits[excluded_contexts[in_range] - contexts.start, excluded_items[in_range]] = -np.inf
        rows, columns = _find_largest(logits, row_count)
        pairs = _ScoredPairs(
            contexts.start + rows, offset + columns, item_ids[columns], logits[rows, columns]
        )
        pairs = pairs.take(pairs.logits > -np.inf)
        yield pairs.select_top(top) if row_count > top else pairs


def _find_largest(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of each row's `count` largest values. Ties go to the lowest index."""
    thresholds = np.partition(values, -count, axis=1)[:, -count, None]
    is_selected = values >= thresholds
    tied_rows = np.flatnonzero(np.count_nonzero(is_selected, axis=1) > count)
    is_larger = values[tied_rows] > thresholds[tied_rows]
    is_equal = is_selected[tied_rows] & ~is_larger
    remaining_counts = count - np.count_nonzero(is_larger, axis=1, keepdims=True)
    is_early = is_equal.cumsum(axis=1, dtype=np.int32) <= remaining_counts
    is_selected[tied_rows] = is_larger | (is_equal & is_early)
    return np.divmod(np.flatnonzero(is_selected), values.shape[1])
