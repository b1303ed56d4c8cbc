"""A run's records, and what training needs to know about them."""

import copy
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ffm_model.config.features import RESERVED_FEATURE_COUNT, UNSEEN
from ffm_model.config.fields import Calendar, has_vocabulary, is_binned
from ffm_model.config.manifest import RECORDS_DIR, TRAIN, VALID, Manifest
from ffm_model.config.rows import Rows
from ffm_model.config.settings import Settings
from ffm_model.export.scoring import make_embedder, make_scorer
from ffm_model.models.catalog.items import FieldRoles
from ffm_model.models.catalog.negatives import NegativeSampler
from ffm_model.models.catalog.ranks import RankMetrics
from ffm_model.models.catalog.validation import CatalogValidator
from ffm_model.models.families.base import Family
from ffm_model.models.metrics import Metrics, undo_negative_sampling
from ffm_model.models.tasks.base import Task, create_task
from ffm_model.models.weights import Weights
from ffm_model.storage import files
from ffm_model.training.data_loader import RecordSet, count_steps
from ffm_model.training.hardware import Hardware
from ffm_model.training.smoothing import SmoothingBasis

_MAX_EVALUATIONS_PER_EPOCH = 4
_SMALL_ROWS = 200_000
_MIN_STEPS_PER_EPOCH = 200_000
_SMOOTHING_PAIRS = 100_000_000


class EffectiveCounts(NamedTuple):
    """The rows that hold each feature, and a step's mean weight and rows.

    An aggregated row counts as the rows that it stands for, and a row with a delayed label as its
    maturity.
    """

    counts: np.ndarray
    step_weight: float
    step_rows: float


class Dataset:
    """A run's records: those to train on, from the given `splits`, and those to validate on."""

    def __init__(
        self, run: str, manifest: Manifest, settings: Settings, splits: Sequence[str] = (TRAIN,)
    ) -> None:
        self.run = run
        self.manifest = manifest
        self.num_fields = len(manifest.field_sizes)
        # The rows that held each feature before a warm start.
        self.earlier_counts: np.ndarray | int = 0
        row_count = sum(manifest.splits[split].rows for split in splits)
        self.hardware = Hardware.choose(settings, row_count, manifest.data_schema)
        self.train = self.open_records(splits)
        # The records whose items are the catalog.
        self._catalog_records = [self.train]
        self._continuation_records: dict[tuple[str, ...], RecordSet] = {}

    def for_settings(self, settings: Settings) -> "Dataset":
        """Returns the same records and cached statistics, on the hardware for `settings`."""
        # These are computed once, rather than by each copy.
        _ = self.task, self.effective_counts, self.valid, self.sampler, self.validator
        other = copy.copy(self)
        other.hardware = Hardware.choose(settings, self.train.split.rows, self.manifest.data_schema)
        return other

    def for_continuation(self, settings: Settings, splits: Sequence[str]) -> "Dataset":
        """Returns the records of other `splits`, for a model that has trained on these.

        Steps keep their size, so that a row of either has the same influence.
        """
        other = Dataset(self.run, self.manifest, settings, splits)
        # Shared between calls, so that an object store's records are fetched once.
        other.train = self._continuation_records.setdefault(tuple(splits), other.train)
        other._catalog_records = [self.train, other.train]
        other.hardware = self.hardware
        other.task = self.task
        other.max_step_weight = self.max_step_weight
        other.effective_counts = self.effective_counts._replace(
            counts=other.effective_counts.counts
        )
        other.earlier_counts = self.trained_counts
        return other

    @functools.cached_property
    def valid(self) -> RecordSet:
        """The validation rows, encoded as if the vocabularies had been counted without them."""
        if VALID not in self.manifest.vocabulary_splits:
            return self.open_records([VALID])
        return self.open_records([VALID], self.map_rare_features())

    def map_rare_features(self, excluded_count: int = 0) -> np.ndarray:
        """Returns each feature's id or, if it is too rare in training, its field's unseen id.

        A token is too rare if it reaches `min_count` only with the held-out rows, or only with
        `excluded_count` of its training rows.
        """
        counts = np.maximum(self.counts, self.trained_counts) - excluded_count
        id_map = np.arange(len(counts), dtype=np.int32)
        offsets = np.cumsum([0, *self.manifest.field_sizes])
        fields = self.manifest.data_schema.fields.values()
        for field, (start, stop) in zip(fields, itertools.pairwise(offsets), strict=True):
            if has_vocabulary(field):
                assert not isinstance(field, Calendar)
                tokens = slice(start + RESERVED_FEATURE_COUNT, stop)
                id_map[tokens][counts[tokens] < field.min_count] = start + UNSEEN
        return id_map

    @property
    def trained_counts(self) -> np.ndarray:
        """The rows that hold each feature, here and before any warm start."""
        return self.effective_counts.counts + self.earlier_counts

    def open_records(self, splits: Sequence[str], id_map: np.ndarray | None = None) -> RecordSet:
        """Returns the records of some splits."""
        shards = [shard for split in splits for shard in self.manifest.splits[split].shards]
        records_dir = files.join(self.run, RECORDS_DIR)
        return RecordSet(records_dir, shards, self.num_fields, self.hardware.threads, id_map)

    @functools.cached_property
    def task(self) -> Task:
        """The task, with the scale that suits the training labels."""
        schema, mean = self.manifest.data_schema, self.train.split.positive_rate
        return create_task(schema, create_task(schema).compute_label_scale(self.train.scan(), mean))

    @functools.cached_property
    def sampler(self) -> NegativeSampler | None:
        """What adds negatives to the training rows, if the task samples any."""
        windows = (rows for records in self._catalog_records for rows in records.scan())
        return self.task.create_sampler(self._field_roles, windows)

    @functools.cached_property
    def validator(self) -> CatalogValidator | None:
        """What validates a model, if the task ranks a catalog."""
        return self.task.create_validator(
            self._field_roles,
            self.train.scan,
            lambda row_count: self.sample_rows(self.valid, row_count * self.num_fields**2),
        )

    def rank_catalog(self, family: Family, weights: Weights) -> RankMetrics:
        """Returns a model's metrics by the `validator`."""
        assert self.validator
        embed = make_embedder(family, self.manifest.data_schema, family.store(weights))
        return self.validator.measure_model(embed)

    @property
    def _field_roles(self) -> FieldRoles:
        return FieldRoles(self.manifest.data_schema, self.manifest.field_sizes)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """The number of training rows that hold each feature."""
        return self.train.count_features(sum(self.manifest.field_sizes))

    @functools.cached_property
    def max_step_weight(self) -> float | None:
        """For aggregated rows, the maximum weight of one step.

        AdaGrad's step does not grow with a row's weight, so a row that stands for many needs many.
        """
        split = self.train.split
        impression_weight = self.manifest.impression_weight
        if not impression_weight:
            return None
        return max(impression_weight, split.weight / max(split.rows, _MIN_STEPS_PER_EPOCH))

    @functools.cached_property
    def effective_counts(self) -> EffectiveCounts:
        """The effective counts of the training rows."""
        split = self.train.split
        impression_weight = self.manifest.impression_weight
        if not impression_weight or not self.max_step_weight:
            return EffectiveCounts(self.counts, split.weight / split.rows, 1)
        feature_weights = np.zeros(len(self.counts))
        step_count = 0
        for rows in self.train.scan():
            entry_weights = rows.weights.astype(float).repeat(np.diff(rows.compute_row_offsets()))
            np.add.at(feature_weights, rows.ids, entry_weights)
            step_count += count_steps(rows, self.max_step_weight).sum()
        step_weight = split.weight / step_count
        return EffectiveCounts(
            feature_weights / impression_weight, step_weight, step_weight / impression_weight
        )

    @property
    def is_binned(self) -> list[bool]:
        """Whether each field is a binned number."""
        return list(map(is_binned, self.manifest.data_schema.fields.values()))

    @functools.cached_property
    def basis(self) -> SmoothingBasis:
        """The features that `smooth` trains in place of the plain ones."""
        sample = self.sample_rows(self.train, _SMOOTHING_PAIRS)
        targets = sample._replace(labels=self.task.compute_binning_targets(sample.labels))
        return SmoothingBasis.from_sample(self.manifest.field_sizes, self.is_binned, targets)

    @property
    def checks_per_epoch(self) -> int:
        """Click logs peak within an epoch, but each evaluation also reads the whole model."""
        if self.sampler:  # With new negatives in each epoch, the peak takes many.
            return 1
        entries = max(self.train.split.rows * self.num_fields, 10_000_000)
        return int(
            np.clip(
                entries // (100 * sum(self.manifest.field_sizes)), 1, _MAX_EVALUATIONS_PER_EPOCH
            )
        )

    @property
    def is_small(self) -> bool:
        """Whether an epoch has so few updates that one without improvement means little."""
        return self.train.split.rows < _SMALL_ROWS

    def sample_rows(self, records: RecordSet, num_pairs: int) -> Rows:
        """Returns evenly spaced rows, with about `num_pairs` ordered field pairs."""
        num_rows = int(np.clip(num_pairs // self.num_fields**2, 16, 50_000))
        rows = records.read_sample(2 * num_rows)
        return rows.take(np.unique(np.linspace(0, rows.num_rows - 1, num_rows).astype(int)))

    def measure_logits(
        self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> Metrics:
        """Summarises scored records as if no negative had been sampled out."""
        rate = self.manifest.data_schema.negative_rate
        return self.task.compute_metrics(
            logits + math.log(rate), *undo_negative_sampling(labels, weights, rate)
        )

    def compute_valid_logits(self, family: Family, weights: Weights) -> np.ndarray:
        """Scores every validation row."""
        score = make_scorer(family, family.store(weights))
        return np.concatenate([score(rows) for rows in self.valid.scan()])

    def measure_valid_logits(self, logits: np.ndarray) -> Metrics:
        """As `measure_logits`, for the logits of every validation row."""
        return self.measure_logits(logits, *self.valid_outcomes)

    def compute_valid_losses(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the loss and the weight of each of those rows."""
        rate = self.manifest.data_schema.negative_rate
        labels, weights = undo_negative_sampling(*self.valid_outcomes, rate)
        return self.task.compute_losses(logits + math.log(rate), labels), weights

    @functools.cached_property
    def valid_outcomes(self) -> tuple[np.ndarray, np.ndarray]:
        """The label and the weight of every validation row."""
        labels, weights = zip(
            *((rows.labels, rows.weights) for rows in self.valid.scan()), strict=True
        )
        return np.concatenate(labels), np.concatenate(weights)
