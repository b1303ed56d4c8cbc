"""The CPU back end: threads that each run the kernel on chunks of the rows."""

import concurrent.futures
import functools
from collections.abc import Callable

import numpy as np

from ffm_model.config.rows import Rows, make_rows
from ffm_model.kernel import table as layout
from ffm_model.kernel._buffers import FeatureTables, MergeState, ThreadBuffers
from ffm_model.kernel._rows import interpolate, train_rows
from ffm_model.kernel.scorer import (
    FREQUENT_FEATURES,
    KernelRows,
    KernelScorer,
    make_feature_tables,
    make_step_constants,
)
from ffm_model.models.kernel_loss import LOG_LOSS, KernelLoss
from ffm_model.models.weights import Weights, allocate_aligned_rows, make_factorization_weights
from ffm_model.training.optimizer import OptimizerConfig, TrainingState

_CONTENDED_FEATURES = 1024
_MERGE_INTERVAL_ROWS = 2048
_CONVERGENCE_ROWS = 1000
_LOCK_COUNT = 32


class CpuBackend:
    """Trains with `threads` threads.

    Threads update the shared table without locks (Hogwild). They would contend for the cache lines
    of frequent features, so each has copies of those, and merges them every few thousand rows.
    """

    buffer_bytes = 256 << 20
    window_bytes = 40 << 20

    def __init__(
        self,
        state: TrainingState,
        config: OptimizerConfig,
        counts: np.ndarray,
        threads: int,
        loss: KernelLoss = LOG_LOSS,
    ) -> None:
        self._shape = layout.TableLayout.from_sizes(
            len(config.field_sizes), *state.weights["latent"].shape[1:]
        )
        table = layout.pack_table(self._shape, **state.weights)
        self._table = table
        table[:, layout.LINEAR_ACCUMULATOR] = np.append(
            state.accumulators["linear"], state.accumulators["bias"]
        )
        table[:-1, layout.LATENT_ACCUMULATOR] = state.accumulators["latent"]
        table[:-1, layout.LINEAR_L2] = config.linear_l2
        table[:-1, layout.LATENT_L2] = config.latent_l2
        # The best weights are an earlier average, so two float16 tables are double-buffered.
        self._averages = [allocate_aligned_rows(len(table), table.shape[1] // 2) for _ in range(2)]
        self._average, self._best = self._averages
        self._step_constants = make_step_constants(
            self._shape,
            (
                config.linear_rate,
                config.latent_rate,
                config.weight_scale,
                config.sampling_threshold,
            ),
            loss,
        )
        self._threads = threads
        self._pool = concurrent.futures.ThreadPoolExecutor(threads)

        num_copied = _CONTENDED_FEATURES if threads > 1 else FREQUENT_FEATURES
        by_count = np.argsort(-counts, kind="stable")[:num_copied]
        self._frequent = np.append(np.sort(by_count), len(counts))  # The bias is the last row.
        self._thread_copies = self._copy_frequent_features(counts)
        self._warm_up()

    def _copy_frequent_features(self, counts: np.ndarray) -> list[tuple[FeatureTables, MergeState]]:
        """Returns each thread's tables, and the state that it merges them by."""
        threads = self._threads
        # Threads' small changes to a feature add up. But a very frequent feature converges within
        # each thread, and adding the same change from every thread would overshoot.
        frequencies = np.append(
            counts[self._frequent[:-1]] * self._shape.num_fields / counts.sum(), 1
        )
        convergence = np.minimum(1, frequencies * _MERGE_INTERVAL_ROWS / _CONVERGENCE_ROWS)
        fractions = (1 / (1 + (threads - 1) * convergence)).astype(np.float32)
        interval = _MERGE_INTERVAL_ROWS * (1 if threads > 1 else 8)
        tables = make_feature_tables(self._shape, self._table, self._frequent)
        make_copy = functools.partial(layout.copy_aligned, tables.frequent)
        locks = allocate_aligned_rows(_LOCK_COUNT, layout.LINE_FLOATS)
        return [
            (
                tables._replace(frequent=make_copy()),
                MergeState(self._frequent, make_copy(), fractions, interval, locks),
            )
            for _ in range(threads)
        ]

    def load(self, rows: Rows) -> KernelRows:
        return KernelRows(rows)

    def train(self, loaded: KernelRows, order: np.ndarray) -> float:
        train = functools.partial(self._train_thread, loaded, order, np.zeros(1, np.int32))
        return sum(self._pool.map(train, self._thread_copies))

    def update_average(self, rate: float) -> None:
        old = self._average
        self._average = next(table for table in self._averages if table is not self._best)
        self._map_chunks(
            lambda *rows: interpolate(*rows, float(rate)), self._average, old, self._table
        )

    def compute_logits(self, loaded: KernelRows) -> np.ndarray:
        scorer = KernelScorer(self._shape, self._average, self._frequent)
        logits = np.empty_like(loaded.rows.labels)
        self._map_chunks(
            lambda part: scorer.score_into(loaded, part, logits), np.arange(len(logits))
        )
        return logits

    def keep_best(self) -> None:
        self._best = self._average

    def get_current_weights(self) -> Weights:
        return self._unpack(self._table)

    def get_accumulators(self) -> Weights:
        linear, latent = self._table[
            :, [layout.LINEAR_ACCUMULATOR, layout.LATENT_ACCUMULATOR]
        ].T.copy()
        return make_factorization_weights(np.array(linear[-1]), linear[:-1], latent[:-1])

    def get_average_weights(self) -> Weights:
        return self._unpack(self._average)

    def get_best_weights(self) -> Weights:
        return self._unpack(self._best)

    def restore(self, average: Weights, best: Weights) -> None:
        self._averages = [
            layout.pack_table(self._shape, **weights, halved=True) for weights in (average, best)
        ]
        self._average, self._best = self._averages

    def finish(self) -> TrainingState:
        accumulators = self.get_accumulators()
        del self._table, self._thread_copies, self._averages, self._average
        return TrainingState(
            {name: np.asarray(array) for name, array in self.get_best_weights().items()},
            accumulators,
        )

    def free(self) -> None:
        self._pool.shutdown()
        vars(self).clear()

    def _warm_up(self) -> None:
        """Loads the kernel, which is start-up and not an epoch's work."""
        ids = np.zeros(self._shape.num_fields)
        interpolate(self._average[:0], self._average[:0], self._table[:0], 1.0)
        loaded = KernelRows(make_rows(len(ids), ids=ids, labels=[0], weights=[0]))
        self.compute_logits(loaded)
        self.train(loaded, np.arange(0))

    def _train_thread(
        self,
        loaded: KernelRows,
        order: np.ndarray,
        chunk_counter: np.ndarray,
        copies: tuple[FeatureTables, MergeState],
    ) -> float:
        tables, merge_state = copies
        buffers = ThreadBuffers.allocate(self._shape, loaded.max_entry_count, writes=True)
        loss = train_rows(
            self._shape,
            tables,
            self._step_constants,
            loaded.rows,
            loaded.starts,
            order,
            buffers,
            merge_state,
            chunk_counter,
        )
        return float(loss)

    def _map_chunks(self, function: Callable[..., None], *arrays: np.ndarray) -> None:
        """Runs `function` on each thread's chunk of the arrays' rows."""
        chunks = (np.array_split(array, self._threads) for array in arrays)
        list(self._pool.map(function, *chunks))

    def _unpack(self, table: np.ndarray) -> Weights:
        return make_factorization_weights(*layout.unpack_table(self._shape, table))
