"""The Beam transform that samples the rows, and chooses where to split them."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import apache_beam as beam
import numpy as np

from ffm_model.config.schema import Schema
from ffm_model.decoding.block import IMPRESSIONS, MATURITIES, ORDINALS, TIMES, Block
from ffm_model.models.tasks.base import create_task
from pipelines.preprocessing.duplicates import (
    Duplicates,
    RowIdentities,
    find_duplicates,
    hash_rows,
)
from pipelines.preprocessing.parts import Holdout, Order, Part, SplitRule, get_sort_keys
from pipelines.preprocessing.stage import StagedDataset
from pipelines.runtime.elements import CollectToList, DistributeItems
from pipelines.runtime.hashing import HashSalt, hash_uniform
from pipelines.runtime.scratch import Scratch

_SAMPLE_ROWS = 200_000
# This many of the oldest and of the newest rows of each class show which splits will have it.
_CLASS_SAMPLE_ROWS = 300
# A split needs half of its expected rows of each class, but at least one and at most this many.
_MAX_REQUIRED_CLASS_ROWS = 5
_MAX_SEEDS = 200

_log = logging.getLogger(__name__)


class _SampledRows(NamedTuple):
    """Sampled rows, without their fields. Each array has shape [rows]."""

    identities: RowIdentities
    times: np.ndarray
    impressions: np.ndarray
    maturities: np.ndarray

    @classmethod
    def from_block(cls, block: Block) -> Self:
        return cls(
            RowIdentities.from_hashes(hash_rows(block), block.extras[ORDINALS], block.labels),
            block.extras.get(TIMES, np.zeros(len(block))),
            block.impressions,
            block.extras.get(MATURITIES, np.ones(len(block))),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        identities, *columns = zip(*parts, strict=True)
        return cls(RowIdentities.concatenate(identities), *map(np.concatenate, columns))

    def take(self, rows: np.ndarray) -> Self:
        identities, *columns = self
        return type(self)(identities.take(rows), *(column[rows] for column in columns))

    def get_sort_keys(self, order: Order) -> np.ndarray:
        return get_sort_keys(order, self.identities.ordinals.astype(np.int64), self.times)

    def take_oldest_and_newest(self, is_selected: np.ndarray | slice = slice(None)) -> Self:
        indices = np.arange(len(self.times))[is_selected]
        indices = indices[np.argsort(self.get_sort_keys("time")[indices], kind="stable")]
        middle = slice(_CLASS_SAMPLE_ROWS, -_CLASS_SAMPLE_ROWS)
        return self.take(np.sort(np.delete(indices, middle)))


class _PartSample(NamedTuple):
    """What planning needs from one part.

    Attributes:
        first_ordinal: That of the part.
        rate: The sampling rate of `rows` and of `groups`.
        rows: A uniform sample.
        groups: Every row of a sample of the contents.
        classes: The oldest and newest positive rows and, in a binary task, negative rows.
    """

    first_ordinal: int
    rate: float
    rows: _SampledRows
    groups: RowIdentities
    classes: list[_SampledRows]


class PlanHoldout(beam.PTransform):
    """Takes one Staging, and yields a Holdout that gives each split its fraction of the rows.

    The first split takes the newest rows: by the time column or, if there is none and the rows
    are `in_file_order`, the last. Otherwise, and for the other splits, rows are chosen at random.

    Every split gets rows of each class, if there are enough. Where the newest rows cannot give
    that, the first split is random too, unless the rows are `in_file_order`.
    """

    def __init__(
        self,
        scratch: Scratch,
        schema: Schema,
        fractions_by_split: Mapping[str, float],
        in_file_order: bool = False,
    ) -> None:
        super().__init__()
        self._scratch = scratch
        self._schema = schema
        self._fractions_by_split = fractions_by_split
        self._in_file_order = in_file_order

    def expand(self, staging: beam.PCollection) -> beam.PCollection:
        plan = self._scratch.map(
            _plan_holdout, self._schema, self._fractions_by_split, self._in_file_order
        )
        return (
            staging
            | "ChooseRate" >> self._scratch.map(_choose_rate)
            | DistributeItems()
            | "Sample" >> self._scratch.map(_sample_part, self._schema)
            | CollectToList()
            | "Plan" >> plan
        )


def _choose_rate(staging: StagedDataset) -> list[tuple[Part, float]]:
    parts = [part for part in staging.parts if part.is_divided]
    rate = min(1, _SAMPLE_ROWS / sum(part.rows for part in parts))
    return [(part, rate) for part in parts]


def _sample_part(task: tuple[Part, float], schema: Schema) -> _PartSample:
    part, rate = task
    block = part.read()
    rows = _SampledRows.from_block(block)
    class_masks = [block.labels != 0]
    if create_task(schema).is_binary:
        class_masks.append(block.labels < 1)
    return _PartSample(
        part.first_ordinal,
        rate,
        rows.take(hash_uniform(block.extras[ORDINALS], HashSalt.SAMPLE) < rate),
        rows.identities.sample_groups(rate),
        [rows.take_oldest_and_newest(mask & (block.weights > 0)) for mask in class_masks],
    )


def _plan_holdout(
    samples: list[_PartSample],
    schema: Schema,
    fractions_by_split: Mapping[str, float],
    in_file_order: bool,
) -> Holdout:
    samples = sorted(samples, key=lambda sample: sample.first_ordinal)
    rows = _SampledRows.concatenate([sample.rows for sample in samples])
    groups = RowIdentities.concatenate([sample.groups for sample in samples])
    classes = [
        _SampledRows.concatenate(parts).take_oldest_and_newest()
        for parts in zip(*(sample.classes for sample in samples), strict=True)
    ]
    duplicates = find_duplicates(groups, rows.identities, samples[0].rate)
    if duplicates:
        _log.info("Some rows are duplicates of others, so each is held out with its duplicates.")
    order: Order = "time" if schema.time else "none"
    # In these files, a row's position says nothing about when it happened.
    is_order_arbitrary = (
        duplicates or schema.label.impressions or _is_sorted(rows.identities.labels)
    )
    if in_file_order and not schema.time and not is_order_arbitrary:
        order = "file"

    holdout = _fit_rules(rows, fractions_by_split, order, duplicates)
    stratified = _find_seed(holdout, classes, fractions_by_split, schema)
    if not stratified and order == "time" and not in_file_order:
        random_holdout = _fit_rules(rows, fractions_by_split, "none", duplicates)
        stratified = _find_seed(random_holdout, classes, fractions_by_split, schema)
        if stratified:
            _log.warning(
                "Holding out the newest rows would leave training or validation too few rows of "
                "a class, so the holdout is random. Its figures may be better than later rows'."
            )
    return stratified or holdout


def _fit_rules(
    rows: _SampledRows,
    fractions_by_split: Mapping[str, float],
    order: Order,
    duplicates: Duplicates | None,
) -> Holdout:
    # A row with a delayed label counts by its maturity, or the holdout would have few conversions.
    sizes = rows.impressions * rows.maturities
    total_size = sizes.sum()
    rules = []
    for split, fraction in fractions_by_split.items():
        sort_keys = rows.get_sort_keys(order)
        rule = SplitRule(split, order, *_find_threshold(sort_keys, sizes, fraction * total_size))
        rules.append(rule)
        sizes = sizes * (1 - rule.get_probabilities(sort_keys))
        order = "none"
    return Holdout(tuple(rules), duplicates)


def _find_seed(
    holdout: Holdout,
    classes: list[_SampledRows],
    fractions_by_split: Mapping[str, float],
    schema: Schema,
) -> Holdout | None:
    """Returns the holdout with the first seed that gives every split enough of each class."""
    fractions = np.array([*fractions_by_split.values(), 1 - sum(fractions_by_split.values())])
    for seed in range(_MAX_SEEDS):
        candidate = dataclasses.replace(holdout, seed=seed)
        if all(
            _has_enough_rows(candidate, rows, class_index, fractions, schema)
            for class_index, rows in enumerate(classes)
        ):
            return candidate
    return None


def _has_enough_rows(
    holdout: Holdout, rows: _SampledRows, class_index: int, fractions: np.ndarray, schema: Schema
) -> bool:
    """Whether each split gets enough of one class's `rows`. The last split is the training one."""
    row_count = len(rows.times)
    required_counts = np.clip(fractions * row_count // 2, 1, _MAX_REQUIRED_CLASS_ROWS)
    if row_count < len(fractions):  # Too few for every split, so training has priority.
        required_counts[:-1] = 0
        required_counts[-1] = min(row_count, 1)
    block = Block.from_columns([], [], rows.identities.labels, rows.impressions)
    block.extras[TIMES] = rows.times
    if schema.label.impressions:
        block.extras[IMPRESSIONS] = rows.impressions
    outcomes = np.array(list(holdout.split_rows(block, rows.identities.ordinals, rows.identities)))
    counts = outcomes[:, class_index] if schema.label.impressions else outcomes.sum(axis=1)
    return bool((np.count_nonzero(counts, axis=1) >= required_counts).all())


def _find_threshold(
    sort_keys: np.ndarray, sizes: np.ndarray, target_size: float
) -> tuple[float, float]:
    """Returns the sort key at which the last `target_size` begins, and the fraction of its ties."""
    negated_keys, key_indices = np.unique(-sort_keys, return_inverse=True)
    key_sizes = np.bincount(key_indices, sizes)
    cumulative_sizes = np.cumsum(key_sizes)
    index = min(int(np.searchsorted(cumulative_sizes, target_size)), len(key_sizes) - 1)
    threshold = float(-negated_keys[index])
    tie_size = key_sizes[index]
    if tie_size == 1:  # A single row is held out, so that a small input has a holdout too.
        return threshold, 1.0
    tie_fraction = (target_size - cumulative_sizes[index] + tie_size) / tie_size if tie_size else 0
    return threshold, float(min(tie_fraction, 1))


def _is_sorted(labels: np.ndarray) -> bool:
    """Whether the labels come in far longer runs than a random order gives."""
    labels = labels > labels.mean()
    rate = labels.mean()
    return bool(np.count_nonzero(np.diff(labels)) < rate * (1 - rate) * len(labels) / 2)
