"""Counts one field's tokens in bounded memory, and chooses its vocabulary.

Tokens are counted exactly up to MAX_EXACT_TOKENS and MAX_EXACT_BYTES. Beyond that, their 8-byte
hashes (keys) are counted, and a second pass counts only the tokens whose keys are candidates.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.decoding.string_ops import fingerprint_array

MAX_EXACT_TOKENS = 1_000_000
MAX_EXACT_BYTES = 32 << 20
MIN_CAPACITY = 2_000_000
_MIN_MERGE_BYTES = 4 << 20
_CHUNK_OVERHEAD_BYTES = 1024
_LENGTH_MASK = 0xFFF


class TokenCounts(NamedTuple):
    """Tokens, which may repeat, and how often each was seen."""

    tokens: pa.Array
    counts: np.ndarray

    def filter(self, keep: np.ndarray) -> "TokenCounts":
        """Returns the tokens that the mask selects."""
        if keep.all():
            return self
        return TokenCounts(self.tokens.filter(keep), self.counts[keep])


def hash_tokens(tokens: pa.Array) -> np.ndarray:
    """Returns an int64 for each token: its fingerprint, with its length as the lowest bits."""
    texts = tokens.cast(pa.string()) if pa.types.is_floating(tokens.type) else tokens
    lengths = np.minimum(pc.binary_length(texts), _LENGTH_MASK)
    return np.asarray(fingerprint_array(texts) & ~_LENGTH_MASK | lengths)


class Candidates(NamedTuple):
    """The sorted `keys` of the tokens to recount.

    A token whose key is at least `sampled_below` is eligible only if its count exceeds
    `guaranteed_above`, the count above which the sketch retains a key in any input order.
    """

    keys: np.ndarray
    sampled_below: int
    guaranteed_above: int

    @property
    def min_lengths(self) -> np.ndarray:
        """A lower bound on the bytes of each token, exact up to _LENGTH_MASK."""
        return self.keys & _LENGTH_MASK

    def contains(self, tokens: pa.Array) -> np.ndarray:
        """Returns a mask of the tokens that are candidates."""
        keys = hash_tokens(tokens)
        return np.searchsorted(self.keys, keys, "right") > np.searchsorted(self.keys, keys)

    def choose(self, recounted: TokenCounts, min_count: int, max_count: int) -> pa.Array:
        """Returns the most frequent tokens among those retained in any input order."""
        keys = hash_tokens(recounted.tokens)
        counts = recounted.counts
        is_eligible = (keys < self.sampled_below) | (counts > self.guaranteed_above)
        is_selected = _select_most_frequent(
            keys, counts, is_eligible & (counts >= min_count), max_count
        )
        return choose_tokens(recounted.filter(is_selected), min_count, max_count)


@dataclasses.dataclass
class Sketch:
    """The counts of a field's tokens or, once `is_hashed`, of their keys.

    Above `2 * capacity` keys, the lowest `capacity` keep exact counts (a bottom-k sample, which is
    independent of input order). The others share a Misra-Gries summary of that size, which
    undercounts by at most `error`. A capacity of 0 is unbounded.
    """

    capacity: int = 0
    total: int = 0
    chunks: list[TokenCounts] = dataclasses.field(default_factory=list)
    is_hashed: bool = False
    error: int = 0
    unmerged_bytes: int = 0

    @classmethod
    def from_counts(cls, counts: TokenCounts, max_size: int | None) -> "Sketch":
        """Returns the sketch of one block. It is unbounded if `max_size` is None."""
        capacity = 0 if max_size is None else max(MIN_CAPACITY, 2 * max_size)
        # The tokens may be a view of their whole block, which would be held until the next merge.
        copied = counts._replace(tokens=pa.concat_arrays([counts.tokens]))
        return cls(capacity, int(counts.counts.sum()), [copied])

    def add(self, other: "Sketch") -> "Sketch":
        """Adds another sketch in place. Merging is deferred, to amortize its cost."""
        self.capacity = max(self.capacity, other.capacity)
        self.total += other.total
        self.error += other.error
        new_chunks = other.chunks
        if other.is_hashed and not self.is_hashed:
            self._switch_to_keys()
        elif self.is_hashed and not other.is_hashed:
            new_chunks = list(map(_hash_counts, new_chunks))
        self.chunks += new_chunks
        self.unmerged_bytes += sum(
            _count_bytes(chunk) + _CHUNK_OVERHEAD_BYTES for chunk in new_chunks
        )
        if self.chunks and self.unmerged_bytes > max(
            _MIN_MERGE_BYTES, _count_bytes(self.chunks[0])
        ):
            self.merge()
        return self

    def merge(self) -> TokenCounts:
        """Returns each surviving token, or each surviving key in increasing order, once."""
        if self.unmerged_bytes or len(self.chunks) > 1:
            if not self.is_hashed:
                merged = _merge_tokens(self.chunks)
                self.chunks = [merged]
                is_full = (
                    len(merged.counts) > MAX_EXACT_TOKENS or _count_bytes(merged) > MAX_EXACT_BYTES
                )
                if self.capacity and is_full:
                    self._switch_to_keys()
            if self.is_hashed:
                self.chunks = [self._prune(_merge_keys(self.chunks))]
            self.unmerged_bytes = 0
        return self.chunks[0]

    def find_candidates(self, min_count: int, max_count: int, known: pa.Array) -> Candidates:
        """Returns the keys that may be among the `max_count` most frequent, excluding `known`."""
        merged = self.merge()
        keys = merged.tokens.to_numpy()
        counts = merged.counts
        errors = np.zeros_like(counts)
        sampled_below = np.iinfo(np.int64).max
        guaranteed_above = 0
        if self.error:
            errors[self.capacity :] = self.error
            sampled_below = keys[self.capacity - 1] + 1
            # Each Misra-Gries decrement applies to over `capacity` keys, which bounds `error` in
            # any input order. The margin avoids recounting every key that has a count of 1.
            error_bound = int(self.total - counts[: self.capacity].sum()) // (self.capacity + 1)
            guaranteed_above = error_bound + max(1, error_bound // 4)
        thresholds = np.where(keys < sampled_below, min_count, max(min_count, guaranteed_above + 1))
        is_new = ~np.isin(keys, hash_tokens(known))
        is_top = _select_most_frequent(keys, counts, is_new & (counts >= thresholds), max_count)
        cutoff = counts[is_top].min(initial=self.total + 1) if is_top.sum() == max_count else 0
        may_be_top = is_new & (errors > 0) & (counts + errors >= np.maximum(thresholds, cutoff))
        return Candidates(keys[is_top | may_be_top], int(sampled_below), guaranteed_above)

    def _switch_to_keys(self) -> None:
        self.chunks = list(map(_hash_counts, self.chunks))
        self.is_hashed = True

    def _prune(self, merged: TokenCounts) -> TokenCounts:
        capacity = self.capacity
        counts = merged.counts
        if len(counts) <= 2 * capacity:
            return merged
        decrement = int(np.partition(counts[capacity:], -capacity - 1)[-capacity - 1])
        counts[capacity:] -= decrement
        self.error += decrement
        return merged.filter(counts > 0)


def _count_bytes(chunk: TokenCounts) -> int:
    return int(chunk.tokens.nbytes + chunk.counts.nbytes)


def _hash_counts(chunk: TokenCounts) -> TokenCounts:
    return TokenCounts(pa.array(hash_tokens(chunk.tokens)), chunk.counts)


def _merge_tokens(chunks: list[TokenCounts]) -> TokenCounts:
    encoded = pc.dictionary_encode(pa.chunked_array([chunk.tokens for chunk in chunks]))
    if not len(encoded):
        return chunks[0]
    codes = np.concatenate([encoded_chunk.indices.to_numpy() for encoded_chunk in encoded.chunks])
    counts = np.bincount(codes, np.concatenate([chunk.counts for chunk in chunks]))
    return TokenCounts(encoded.chunk(0).dictionary, counts.astype(np.int64))


def _merge_keys(chunks: list[TokenCounts]) -> TokenCounts:
    keys = np.concatenate([chunk.tokens.to_numpy() for chunk in chunks])
    order = np.argsort(keys)
    keys = keys[order]
    counts = np.concatenate([chunk.counts for chunk in chunks])[order]
    run_starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    return TokenCounts(pa.array(keys[run_starts]), np.add.reduceat(counts, run_starts))


def _select_most_frequent(
    keys: np.ndarray, counts: np.ndarray, is_eligible: np.ndarray, max_count: int
) -> np.ndarray:
    """Narrows a mask to its `max_count` highest counts, breaking ties by key."""
    indices = np.flatnonzero(is_eligible)
    is_selected = np.zeros(len(keys), bool)
    is_selected[indices[np.lexsort((keys[indices], -counts[indices]))[:max_count]]] = True
    return is_selected


def choose_tokens(token_counts: TokenCounts, min_count: int, max_size: int) -> pa.Array:
    """Returns the most frequent tokens, breaking ties by token."""
    table = pa.record_batch(token_counts.filter(token_counts.counts >= min_count)._asdict())
    order = pc.sort_indices(table, [("counts", "descending"), ("tokens", "ascending")])
    return table["tokens"].take(order[:max_size])


def find_vocabulary(
    count_blocks: Callable[[], Iterable[TokenCounts]], min_count: int, max_size: int
) -> pa.Array:
    """Computes in this process the vocabulary that `Analyze` would. It may take two passes."""
    sketch = Sketch()
    for counts in count_blocks():
        sketch.add(Sketch.from_counts(counts, max_size))
    merged = sketch.merge()
    if not sketch.is_hashed:
        return choose_tokens(merged, min_count, max_size)
    candidates = sketch.find_candidates(min_count, max_size, pa.array([], pa.string()))
    recount = Sketch()
    for counts in count_blocks():
        recount.add(Sketch.from_counts(counts.filter(candidates.contains(counts.tokens)), None))
    return candidates.choose(recount.merge(), min_count, max_size)
