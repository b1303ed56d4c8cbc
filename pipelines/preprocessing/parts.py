"""The rules that give each usable row its split.

Every choice depends on a row's contents or on its ordinal, its index among the usable rows, so
the same rows give the same splits in any format, with any number of workers.
"""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ffm_model.config.manifest import TRAIN
from ffm_model.decoding.block import IMPRESSIONS, ORDINALS, TIMES, Block
from ffm_model.models.delays.correction import LabelCorrection
from ffm_model.progress import progress
from pipelines.preprocessing.duplicates import Duplicates, RowIdentities, hash_rows
from pipelines.runtime.hashing import HashSalt, compute_golden_sequence, hash_uniform
from pipelines.runtime.scratch import load_block

Order = Literal["time", "file", "none"]

# A larger count is drawn with this many trials and scaled up, which is faster.
_MAX_BINOMIAL_TRIALS = 1e6
# Small blocks are joined into one part up to these limits.
_JOINED_BYTES = 2 << 20
_JOINED_FILES = 100
_MAX_GROUP_BYTES = 256 << 20
_MIN_GROUP_COUNT = 16


class SplitRule(NamedTuple):
    """Assigns to `split` the rows with a sort key above `threshold`, and `tie_fraction` of ties."""

    split: str
    order: Order
    threshold: float
    tie_fraction: float

    def get_probabilities(self, sort_keys: np.ndarray) -> np.ndarray:
        """Returns each row's probability of going to the split."""
        return np.where(sort_keys == self.threshold, self.tie_fraction, sort_keys > self.threshold)


def get_sort_keys(order: Order, ordinals: np.ndarray, times: np.ndarray | None) -> np.ndarray:
    """Returns each row's sort key under `order`. Rows with no time are the oldest."""
    if order == "time" and times is not None:
        return np.where(np.isnan(times), -np.inf, times)
    return ordinals if order == "file" else np.zeros(len(ordinals))


@dataclasses.dataclass(frozen=True)
class Holdout:
    """Each of the `rules` takes rows from those that earlier rules have not taken.

    A row shares its random draws with its `duplicates`. Another `seed` gives other draws.
    """

    rules: tuple[SplitRule, ...] = ()
    duplicates: Duplicates | None = None
    seed: int = 0

    def split_rows(
        self, block: Block, ordinals: np.ndarray, identities: RowIdentities | None = None
    ) -> Iterator[np.ndarray]:
        """Yields the [2, rows] clicks and non-clicks that each rule takes, and then the rest.

        An aggregated row is split as its impressions would be. A block that is
        only a sample of a part needs its rows' `identities`.
        """
        keys = ordinals.astype(np.uint64)
        if self.duplicates:
            if identities is None:
                identities = RowIdentities.from_hashes(hash_rows(block), ordinals, block.labels)
            keys = self.duplicates.get_keys(identities)
        keys = keys + np.uint64(self.seed)
        # The label of a row that is not aggregated stays as it is, whatever the task.
        labels = block.labels if IMPRESSIONS in block.extras else (block.labels > 0).astype(float)
        remaining = np.stack([labels, 1 - labels]) * block.impressions
        for index, rule in enumerate(self.rules):
            probabilities = rule.get_probabilities(
                get_sort_keys(rule.order, ordinals, block.extras.get(TIMES))
            )
            salts = (HashSalt.HOLDOUT + 2 * index, HashSalt.HOLDOUT + 2 * index + 1)
            if IMPRESSIONS in block.extras:
                taken = _sample_binomial(
                    remaining, probabilities, np.stack([hash_uniform(keys, salt) for salt in salts])
                )
            else:
                draws = hash_uniform(keys, salts[0]) if index else compute_golden_sequence(keys)
                taken = remaining * (draws < probabilities)
            yield taken
            remaining = remaining - taken
        yield remaining


class Part(NamedTuple):
    """A staged block, or several small ones.

    Attributes:
        paths: Its scratch files, which take `num_bytes`.
        rows: The number of its rows, the first of which has the `first_ordinal`.
        split: Where its rows go, unless they are held out.
        is_divided: Whether the holdout takes some of them.
        is_sampled: Whether they have been through negative sampling already.
        label_correction: Corrects their labels and weights as they are read, if they are delayed.
    """

    paths: tuple[str, ...]
    num_bytes: int
    rows: int
    first_ordinal: int
    split: str = TRAIN
    is_divided: bool = False
    is_sampled: bool = False
    label_correction: LabelCorrection | None = None

    def read(self) -> Block:
        """Returns the whole block, with its rows' ORDINALS and any `label_correction`."""
        block = self.read_uncorrected()
        return self.label_correction.apply(block) if self.label_correction else block

    def read_uncorrected(self) -> Block:
        """Returns the whole block with its rows' ORDINALS, and the labels as they were observed."""
        blocks = list(map(load_block, self.paths))
        block = blocks[0] if len(blocks) == 1 else Block.concatenate(blocks)
        progress.add(len(block))
        block.extras[ORDINALS] = np.arange(self.first_ordinal, self.first_ordinal + len(block))
        return block


def join_small_parts(parts: Iterable[Part]) -> list[Part]:
    """Merges small adjacent parts, since each part costs every step a few milliseconds."""
    merged: list[Part] = []
    for part in parts:
        if merged and _can_merge(merged[-1], part):
            last = merged[-1]
            merged[-1] = last._replace(
                paths=last.paths + part.paths,
                num_bytes=last.num_bytes + part.num_bytes,
                rows=last.rows + part.rows,
            )
        else:
            merged.append(part)
    return merged


def _can_merge(first: Part, second: Part) -> bool:
    get_options = operator.attrgetter("split", "is_divided", "is_sampled", "label_correction")
    return (
        first.first_ordinal + first.rows == second.first_ordinal
        and get_options(first) == get_options(second)
        and first.num_bytes + second.num_bytes <= _JOINED_BYTES
        and len(first.paths) < _JOINED_FILES
    )


def group_parts(parts: Sequence[Part]) -> list[list[Part]]:
    """Groups adjacent parts that will share shards: large groups, but enough for parallelism."""
    offsets = np.cumsum([0, *(part.num_bytes for part in parts)])
    group_bytes = min(_MAX_GROUP_BYTES, 1 + offsets[-1] // _MIN_GROUP_COUNT)
    groups = itertools.groupby(
        zip(offsets // group_bytes, parts, strict=False), operator.itemgetter(0)
    )
    return [[part for _, part in group] for _, group in groups]


@dataclasses.dataclass(frozen=True)
class PartLoader:
    """Loads the rows of some splits.

    Attributes:
        negative_rate: The fraction of the negative rows to keep.
        convert: Changes a block's columns, once its rows have their splits.
    """

    negative_rate: float = 1.0
    convert: Callable[[Block], Block] | None = None

    def load(self, part: Part, holdout: Holdout, *splits: str) -> tuple[Block, list[int]]:
        """Returns the rows of the given splits, one split after another, and how many each has."""
        # Splitting and sampling come first, so that they choose the same rows under any correction.
        block = part.read_uncorrected()
        if not part.is_divided:
            holdout = Holdout()
        rate = 1 if part.is_sampled else self.negative_rate
        ordinals = block.extras[ORDINALS]
        impressions = block.impressions
        split_names = [*(rule.split for rule in holdout.rules), part.split]
        counts = dict(zip(split_names, holdout.split_rows(block, ordinals), strict=True))
        rows = []
        outcomes = []
        for split in splits:
            split_counts = counts.get(split, np.zeros((2, len(block))))
            # A row of no impressions is still a row.
            is_present = split_counts.any(axis=0) | ((impressions == 0) & (split == part.split))
            rows.append(
                np.flatnonzero(is_present & _sample_negatives(split_counts, ordinals, rate))
            )
            outcomes.append(split_counts[:, rows[-1]])
        block = block.take(np.concatenate(rows))
        if part.label_correction:
            block = part.label_correction.apply(block, rate)
        if IMPRESSIONS in block.extras:
            clicks, non_clicks = np.concatenate(outcomes, axis=1)
            original_impressions = block.impressions
            block.extras[IMPRESSIONS] = clicks + non_clicks
            block.labels = clicks / np.where(original_impressions > 0, block.impressions, 1)
            block.weights *= block.impressions / np.where(
                original_impressions > 0, original_impressions, 1
            )
        if self.convert:
            block = self.convert(block)
        return block, list(map(len, rows))


def _sample_negatives(counts: np.ndarray, ordinals: np.ndarray, rate: float) -> np.ndarray:
    """Returns the rows to keep. An aggregated row loses non-clicks from `counts` instead."""
    if rate == 1:
        return np.ones(len(ordinals), bool)
    clicks, non_clicks = counts
    probabilities = np.where(clicks > 0, 1, np.clip(non_clicks * rate, rate, 1))
    non_clicks *= rate / probabilities
    return hash_uniform(ordinals, HashSalt.NEGATIVES) < probabilities


def _sample_binomial(
    counts: np.ndarray, probabilities: np.ndarray, draws: np.ndarray
) -> np.ndarray:
    """Returns Binomial(count, row's probability) by inverse transform sampling of `draws`."""
    from scipy.stats import binom  # Slow to import, and only aggregated rows need it.

    taken = np.where(probabilities == 1, counts, 0.0)
    is_random = (counts > 0) & (probabilities > 0) & (probabilities < 1)
    trials = np.clip(np.rint(counts[is_random]), 1, _MAX_BINOMIAL_TRIALS)
    successes = binom.ppf(
        draws[is_random], trials, np.broadcast_to(probabilities, counts.shape)[is_random]
    )
    taken[is_random] = counts[is_random] * (successes.clip(0) / trials)
    return taken
