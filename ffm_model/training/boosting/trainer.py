"""Trains a base model, and then trees on rows that it was cross-fitted on."""

import concurrent.futures
import copy
import logging
import math
from collections.abc import Sequence

import numpy as np

from ffm_model.config.features import MISSING, UNSEEN
from ffm_model.config.fields import (
    Calendar,
    Cross,
    has_values,
    is_binned,
    is_multi_valued,
    is_training_only,
)
from ffm_model.config.rows import Rows
from ffm_model.export.scoring import make_scorer
from ffm_model.export.tree_scoring import TreeInputs, compute_grid_positions, get_feature_indices
from ffm_model.machine import count_cores
from ffm_model.models.trees import MAX_INPUT, MID_INPUT, TREE_PARAMETERS
from ffm_model.models.weights import Weights
from ffm_model.training.boosting.key_selection import select_keys
from ffm_model.training.boosting.key_tables import (
    FOLD_COUNT,
    FoldedRows,
    KeyTable,
    compute_label_moments,
    compute_row_totals,
    compute_smoothed_rates,
    normalize_weights,
)
from ffm_model.training.boosting.tree_fitting import TreeExamples, fit_trees
from ffm_model.training.dataset import Dataset
from ffm_model.training.loop import TrainedModel, TrainingLoop
from ffm_model.training.optimizer import TrainingState
from ffm_model.training.trainer import StateLoader, Trainer

# The bounds on the sample that key tables count.
_MAX_SAMPLE_ROWS = 1_000_000
_MAX_SAMPLE_ENTRIES = 50_000_000
# The trees train on as many of the sample's fifths as give this many rows.
_TREE_ROWS = 200_000
_BASE_FOLD_COUNT = 5
_MAX_KEY_FIELDS = 12
# The trees take a categorical field with at most this many features directly.
_MAX_SMALL_FIELD_SIZE = 64

_log = logging.getLogger(__name__)


class BoostedTrainer(Trainer):
    """Only a cold start fits trees. Later rows train the base model and add to the key tables."""

    def train(self, start: StateLoader | None = None) -> TrainedModel:
        trainer = self._create_part_trainer("base", self.settings.get_base_settings())
        if not start:
            return self.extend(trainer.train())
        base_state, tree_state = _split_state(start())
        base = trainer.train(base_state.release)
        rows = self.data.train.read_sample(self._max_sample_rows)
        return self._assemble(base, self._add_to_tables(tree_state, rows))

    def extend(self, base: TrainedModel) -> TrainedModel:
        data = self.data
        records = data.train.choose_sample_records(self._max_sample_rows)
        sample = data.train.read(records)
        label_moments = compute_label_moments(sample)
        folded = self._assign_folds(sample, label_moments)
        held_indices, logits = self._cross_fit(
            base, sample, data.train.list_row_indices(records), folded.folds
        )
        rows = sample.take(held_indices)
        weights = normalize_weights(data, rows)

        derivatives = data.task.compute_derivatives(logits, rows.labels) * weights
        key_fields = _list_key_fields(data)
        keys = select_keys(folded.take(held_indices), key_fields, derivatives, self.deadline)
        table = KeyTable.create_empty(keys, label_moments).add_rows(data, sample)
        tree_weights = _encode_fields(data, folded) | table.to_weights()

        statistics = np.empty((len(keys), rows.num_rows, 2), np.uint8)
        for index, key in enumerate(keys):
            statistics[index] = folded.compute_statistics(key)[held_indices]
        encoder = TreeInputs(tree_weights, data.manifest.field_sizes)
        inputs = encoder.assemble(rows, np.rint(compute_grid_positions(logits)), statistics)
        _log.info("Training trees on %s rows, with %d keys.", f"{rows.num_rows:,}", len(keys))
        train = TreeExamples(inputs, logits, rows.labels, weights)
        valid = self._make_valid_examples(base, encoder)
        tree_weights |= fit_trees(data.task, train, valid, self.settings, self.deadline)
        # A warm start expects an accumulator for every table of features.
        accumulators = table.to_accumulators() | {"tree_input": np.zeros(len(data.counts), "f4")}
        return self._assemble(base, TrainingState(tree_weights, accumulators))

    def train_on_holdout(
        self, trained: TrainedModel, splits: Sequence[str], from_scratch: bool
    ) -> TrainingState:
        base_state, tree_state = _split_state(trained.state.release())
        base = trained.parts["base"].with_state(base_state)
        trainer = self._create_part_trainer("base", base.family.settings)
        base_state = trainer.train_on_holdout(base, splits, from_scratch)
        holdout = self.data.open_records(splits)
        sampling_rate = self._max_sample_rows / self.data.train.split.rows
        row_count = min(self._max_sample_rows, math.ceil(sampling_rate * holdout.split.rows))
        tree_state = self._add_to_tables(tree_state, holdout.read_sample(row_count))
        return _join_states(base_state, tree_state)

    @property
    def _max_sample_rows(self) -> int:
        return min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_ENTRIES // self.data.num_fields)

    def _assign_folds(self, sample: Rows, label_moments: np.ndarray) -> FoldedRows:
        sizes = self.data.manifest.field_sizes
        indices = get_feature_indices(self._map_rare_tokens(sample), sizes)
        return FoldedRows(
            get_feature_indices(sample, sizes),
            indices != UNSEEN,
            compute_row_totals(self.data, sample, label_moments),
            np.random.default_rng(self.settings.seed).permutation(sample.num_rows) % FOLD_COUNT,
        )

    def _map_rare_tokens(self, rows: Rows) -> Rows:
        """Encodes each training row as a new row would be, by a vocabulary counted without it."""
        return rows._replace(ids=self.data.map_rare_features(excluded_count=1)[rows.ids])

    def _cross_fit(
        self, base: TrainedModel, sample: Rows, row_indices: np.ndarray, folds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns indices into the sample, and those rows' logits from models that omitted them.

        `row_indices` has each sampled row's index among all the training rows.
        """
        data = self.data.for_settings(base.family.settings)
        fold_count = min(
            _BASE_FOLD_COUNT,
            sample.num_rows,
            math.ceil(_BASE_FOLD_COUNT * _TREE_ROWS / data.train.split.rows),
        )
        held_indices = [np.flatnonzero(folds % _BASE_FOLD_COUNT == n) for n in range(fold_count)]

        def score_held_rows(indices: np.ndarray) -> np.ndarray:
            fold_data = copy.copy(data)
            fold_data.train = data.train.exclude_rows(row_indices[indices])
            trained = TrainingLoop(
                fold_data,
                base.family.settings,
                length=base.history.best_step_count,
                checks_per_epoch=base.history.checks_per_epoch,
                after_epoch=lambda history: self.deadline.check(),
            ).run()
            return _score_rows(trained, self._map_rare_tokens(sample.take(indices)))

        _log.info("Scoring training rows with models that were trained without them.")
        is_single_threaded = (data.hardware.backend, data.hardware.threads) == ("cpu", 1)
        worker_count = (self.settings.threads or count_cores()) if is_single_threaded else 1
        with concurrent.futures.ThreadPoolExecutor(worker_count) as pool:
            logits = list(pool.map(score_held_rows, held_indices))
        return np.concatenate(held_indices), np.concatenate(logits)

    def _make_valid_examples(self, base: TrainedModel, encoder: TreeInputs) -> TreeExamples:
        rows = self.data.valid.read_sample(min(_TREE_ROWS, self._max_sample_rows))
        logits = _score_rows(base, rows)
        inputs = encoder.compute(rows, np.rint(compute_grid_positions(logits)))
        return TreeExamples(inputs, logits, rows.labels, rows.weights)

    def _add_to_tables(self, tree_state: TrainingState, rows: Rows) -> TrainingState:
        table = KeyTable.from_arrays(*tree_state).add_rows(self.data, rows)
        return TrainingState(
            tree_state.weights | table.to_weights(),
            tree_state.accumulators | table.to_accumulators(),
        )

    def _assemble(self, base: TrainedModel, tree_state: TrainingState) -> TrainedModel:
        """Returns the whole model, with its validation figures."""
        trained = TrainedModel(
            self._create_ensemble_family(base),
            _join_states(base.state, tree_state),
            base.history,
            parts={"base": base.with_state(TrainingState({}, {}))},
        )
        logits = self.data.compute_valid_logits(trained.family, trained.state.weights)
        metrics = self.data.measure_valid_logits(logits)
        trained.final = base.best.with_validation_metrics(metrics)
        tree_count = trained.family.summarize_weights(trained.state.weights)["trees"]
        _log.info(
            "With %d trees, validation loss goes from %.5f to %.5f.",
            tree_count, base.loss, trained.loss,
        )  # fmt: skip
        return trained


def _score_rows(trained: TrainedModel, rows: Rows) -> np.ndarray:
    return make_scorer(trained.family, trained.store_weights(), rows)(rows).astype(np.float64)


def _list_key_fields(data: Dataset) -> list[int]:
    """Returns the largest fields that have one token or bin in each row."""
    usable_fields = [
        index
        for index, field in enumerate(data.manifest.data_schema.fields.values())
        if not (has_values(field) or isinstance(field, Cross) or is_training_only(field))
    ]
    sizes = data.manifest.field_sizes
    return sorted(usable_fields, key=lambda index: -sizes[index])[:_MAX_KEY_FIELDS]


def _encode_fields(data: Dataset, rows: FoldedRows) -> Weights:
    """Returns the `tree_fields`, and each feature's `tree_input`.

    Bins and calendar values keep their order. A small vocabulary is ordered by label rate.
    """
    tree_fields = []
    feature_inputs = []
    for index, field in enumerate(data.manifest.data_schema.fields.values()):
        size = data.manifest.field_sizes[index]
        inputs = np.zeros(size, np.int64)
        if is_binned(field) or isinstance(field, Calendar):
            inputs = np.arange(size) * min(size, MAX_INPUT) // size
        elif has_values(field) and not is_multi_valued(field):
            inputs = np.where(np.arange(size) == MISSING, 0, MID_INPUT)
        elif size <= _MAX_SMALL_FIELD_SIZE and not is_multi_valued(field):
            totals = (np.bincount(rows.indices[index], values, size) for values in rows.totals)
            inputs = compute_smoothed_rates(*totals).argsort().argsort()
        if inputs.any():
            tree_fields.append(index)
        feature_inputs.append(inputs.astype(np.uint8))
    return {
        "tree_fields": np.array(tree_fields, np.int32),
        "tree_input": np.concatenate(feature_inputs),
    }


def _split_state(state: TrainingState) -> tuple[TrainingState, TrainingState]:
    """Removes the arrays of the trees from `state`. Returns it, and a state of those."""
    tree_names = {*TREE_PARAMETERS, *KeyTable._fields}
    tree_arrays = (
        {name: arrays.pop(name) for name in sorted(tree_names & arrays.keys())} for arrays in state
    )
    return state, TrainingState(*tree_arrays)


def _join_states(base_state: TrainingState, tree_state: TrainingState) -> TrainingState:
    """Inverts `_split_state`."""
    training_bias = np.array(base_state.weights["bias"], np.float32)
    return TrainingState(
        base_state.weights | tree_state.weights | {"training_bias": training_bias},
        base_state.accumulators | tree_state.accumulators,
    )
