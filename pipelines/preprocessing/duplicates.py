"""Distinguishes duplicates of a row from natural repeats.

A duplicate that is held out while its original is trained on rewards memorization, so both must
be in one split. Natural repeats must be split independently, or the holdout would have none of the
recurrence that later rows have. Equal labels do not distinguish the two, since natural repeats can
agree in label. A duplicate shows in its position instead, or in the distribution of group sizes.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ffm_model.decoding.block import TIMES, Block
from ffm_model.decoding.string_ops import fingerprint_array
from ffm_model.decoding.tokens import normalize_cells
from pipelines.runtime.hashing import mix_bits, to_unit_interval

# A larger group of equal rows is split as natural repeats are.
_MAX_GROUP_SIZE = 64
# The number of preceding runs that a redelivered row shares with its original.
_CONTEXT_RUNS = 2
# Fewer duplicates than this fraction of the rows cannot bias a metric noticeably.
_MIN_DUPLICATE_FRACTION = 0.005
# If fewer rows than this fraction are natural repeats, keeping those together costs nothing.
_MAX_IGNORED_REPEAT_FRACTION = 0.05
# The square root of a Poisson count has a standard deviation of 0.5, so this is three of those.
_COUNT_MARGIN = 1.5


class RowIdentities(NamedTuple):
    """What can identify a row's duplicates. Each array has shape [rows].

    A *run* is a maximal sequence of consecutive rows with equal content.

    Attributes:
        ordinals: uint64 index among the usable rows.
        contents: uint64 hash of the tokens, numbers and time, without the label.
        run_starts: uint64 ordinal of the first row of the run.
        sequences: uint64 hash of the content of the run and of the runs just before it.
        labels: float64.
    """

    ordinals: np.ndarray
    contents: np.ndarray
    run_starts: np.ndarray
    sequences: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_hashes(cls, contents: np.ndarray, ordinals: np.ndarray, labels: np.ndarray) -> Self:
        """Identifies consecutive rows."""
        is_run_start = np.ones(len(contents), bool)
        is_run_start[1:] = contents[1:] != contents[:-1]
        run_indices = np.cumsum(is_run_start) - 1
        run_contents = contents[is_run_start]
        sequences = run_contents.copy()
        for distance in range(1, _CONTEXT_RUNS + 1):
            sequences[distance:] = mix_bits(sequences[distance:]) ^ run_contents[:-distance]
        ordinals = ordinals.astype(np.uint64)
        run_starts = ordinals[is_run_start][run_indices]
        return cls(ordinals, contents, run_starts, sequences[run_indices], labels)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Joins the rows of several parts."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: np.ndarray) -> Self:
        """Returns the rows that a mask or an array of indices selects."""
        return type(self)(*(column[rows] for column in self))

    def sample_groups(self, rate: float) -> Self:
        """Returns every row of a fraction `rate` of the contents, except very frequent ones."""
        sample = self.take(to_unit_interval(self.contents) < rate)
        _, groups, sizes = np.unique(sample.contents, return_inverse=True, return_counts=True)
        return sample.take(sizes[groups] <= _MAX_GROUP_SIZE)


@dataclasses.dataclass(frozen=True)
class Duplicates:
    """Says which rows with equal content are duplicates.

    Attributes:
        by_adjacency: Those in one run, as from a join that fans out.
        by_sequence: Those that follow equal rows, as in a batch that was delivered twice.
        by_content: All of them.
        frequent_keys: The keys of groups that are too large to keep in one split.
    """

    by_adjacency: bool = False
    by_sequence: bool = False
    by_content: bool = False
    frequent_keys: tuple[int, ...] = ()

    def get_keys(self, rows: RowIdentities) -> np.ndarray:
        """Returns a uint64 for each row, which it shares with its duplicates."""
        if self.by_content:
            keys = rows.contents
        else:
            keys = mix_bits(rows.sequences if self.by_sequence else rows.run_starts)
            if not self.by_adjacency:
                keys += rows.ordinals - rows.run_starts
        is_frequent = np.isin(keys, np.array(self.frequent_keys, np.uint64))
        return np.where(is_frequent, rows.ordinals, keys)


def hash_rows(block: Block) -> np.ndarray:
    """Returns a uint64 for each row, from its tokens, numbers and time but not its label."""
    hashes = np.zeros(len(block), np.uint64)
    for cells, codes in zip(block.cells, block.codes, strict=True):
        hashes *= np.uint64(0x100000001B3)
        hashes += fingerprint_array(normalize_cells(cells)).view(np.uint64)[codes]
    for column in [*block.numbers, *([block.extras[TIMES]] if TIMES in block.extras else [])]:
        hashes = mix_bits(hashes ^ np.where(np.isnan(column), np.pi, column + 0.0).view(np.uint64))
    return mix_bits(hashes)


def find_duplicates(
    group_sample: RowIdentities, row_sample: RowIdentities, rate: float
) -> Duplicates | None:
    """Returns how to identify the input's duplicates, or None if it shows none.

    Args:
        group_sample: What `sample_groups` returns for each part of the input.
        row_sample: Rows that were sampled independently.
        rate: The probability of a content, and of a row, to be in its sample.
    """
    # With few distinct rows, a large group is natural even if its labels agree.
    distinct_count = len(np.unique(group_sample.contents)) / rate
    max_size = int(min(_MAX_GROUP_SIZE, math.sqrt(distinct_count) / 2))
    if max_size < 2:
        return None
    duplicates = Duplicates(by_adjacency=_has_adjacent_duplicates(group_sample, max_size))
    remaining = _drop_duplicates(group_sample, duplicates)
    with_sequences = dataclasses.replace(duplicates, by_sequence=True)
    if _has_repeated_sequences(with_sequences.get_keys(remaining), remaining.labels, max_size):
        duplicates = with_sequences
        remaining = _drop_duplicates(remaining, duplicates)

    has_ordered_duplicates = duplicates.by_adjacency or duplicates.by_sequence
    repeat_fraction = 1 - len(np.unique(remaining.contents)) / len(remaining.contents)
    # Content also identifies the first rows of a redelivered batch, which position does not.
    is_content_enough = has_ordered_duplicates and repeat_fraction < _MAX_IGNORED_REPEAT_FRACTION
    if is_content_enough or _has_excess_groups(remaining, max_size):
        duplicates = Duplicates(by_content=True)
    elif not has_ordered_duplicates:
        return None
    keys, counts = np.unique(duplicates.get_keys(row_sample), return_counts=True)
    is_frequent = counts > max(max_size * rate, min(max_size, 4))
    return dataclasses.replace(duplicates, frequent_keys=tuple(keys[is_frequent].tolist()))


class _Groups(NamedTuple):
    """The `sizes` of the groups of rows with equal keys, and which have several labels."""

    sizes: np.ndarray
    is_mixed: np.ndarray

    @classmethod
    def from_keys(cls, keys: np.ndarray, labels: np.ndarray) -> Self:
        _, first_rows, groups, sizes = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True
        )
        return cls(sizes, np.bincount(groups, labels != labels[first_rows][groups]) > 0)

    def has_enough_repeats(self, max_size: int) -> bool:
        repeat_count = (self.sizes[self.sizes <= max_size] - 1).sum()
        return bool(repeat_count >= _MIN_DUPLICATE_FRACTION * self.sizes.sum())


def _drop_duplicates(rows: RowIdentities, duplicates: Duplicates) -> RowIdentities:
    return rows.take(np.unique(duplicates.get_keys(rows), return_index=True)[1])


def _get_conflict_probability(labels: np.ndarray) -> float:
    """Returns the probability that two random rows differ in label."""
    frequencies = np.unique(labels, return_counts=True)[1] / len(labels)
    return float(1 - frequencies @ frequencies)


def _has_adjacent_duplicates(rows: RowIdentities, max_size: int) -> bool:
    """Whether equal rows are adjacent, other than by sorting.

    Sorting puts equal rows with different labels in one run, unless it is by label first.
    Duplication does neither.
    """
    runs = _Groups.from_keys(rows.run_starts, rows.labels)
    contents = _Groups.from_keys(rows.contents, rows.labels)
    is_sorted_by_content = runs.is_mixed.sum() > contents.is_mixed.sum() / 2
    run_labels = rows.labels[rows.ordinals == rows.run_starts]
    expected_change_count = len(run_labels) * _get_conflict_probability(run_labels)
    is_sorted_by_label = np.count_nonzero(np.diff(run_labels)) < expected_change_count / 10
    return runs.has_enough_repeats(max_size) and not (is_sorted_by_content or is_sorted_by_label)


def _has_repeated_sequences(keys: np.ndarray, labels: np.ndarray, max_size: int) -> bool:
    """Whether sequences of rows recur with their labels. Those of a periodic report do not."""
    groups = _Groups.from_keys(keys, labels)
    is_repeated = (groups.sizes > 1) & (groups.sizes <= max_size)
    expected_mixed_count = is_repeated.sum() * _get_conflict_probability(labels)
    mixed_count = groups.is_mixed[is_repeated].sum()
    return groups.has_enough_repeats(max_size) and mixed_count <= expected_mixed_count / 10


def _has_excess_groups(rows: RowIdentities, max_size: int) -> bool:
    """Whether more groups of identical rows have one size than independent events can explain.

    This finds duplicates in any order. A design that measures each content a fixed number of times
    has such an excess too, but its groups differ in label.
    """
    contents = _Groups.from_keys(rows.contents, rows.labels)
    identical_keys = rows.contents ^ mix_bits((rows.labels + 0.0).view(np.uint64))
    identical_sizes = np.unique(identical_keys, return_counts=True)[1]
    size_limit = 2 * max_size + 1
    identical_counts = np.bincount(identical_sizes, minlength=size_limit)
    content_counts = np.bincount(contents.sizes, minlength=size_limit)
    mixed_counts = np.bincount(contents.sizes, contents.is_mixed, size_limit)
    conflict_probability = _get_conflict_probability(rows.labels)
    for size in range(2, max_size + 1):
        lower_bound = max(math.sqrt(identical_counts[size]) - _COUNT_MARGIN, 0) ** 2
        excess_count = lower_bound - _bound_group_count(identical_counts, size)
        # Duplicates of contents that occur once are groups of exactly this size, with one label.
        if not 0 < excess_count / 4 <= content_counts[size] - mixed_counts[size]:
            continue
        labels_agree = mixed_counts[size] <= content_counts[size] * conflict_probability / 2
        is_fixed_design = any(
            mixed_counts[other_size] > _bound_group_count(content_counts, other_size)
            for other_size in range(2, 2 * size)
        )
        if labels_agree and not is_fixed_design:
            return True
    return False


def _bound_group_count(counts: np.ndarray, size: int) -> float:
    """Bounds the number of groups of a `size`, given the `counts` of the groups of each size.

    Independent events give sizes a mixed Poisson distribution. By the Cauchy-Schwarz inequality,
    `n[k]**2 <= n[k - 1] * n[k + 1] * (k + 1) / k` then holds for any mixture.
    """
    smaller, larger = np.sqrt(counts[[size - 1, size + 1]]) + _COUNT_MARGIN
    return float(smaller * larger * math.sqrt((size + 1) / size))
