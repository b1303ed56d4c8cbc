"""Streams records to a back end, shuffled, in bounded memory."""

import concurrent.futures
import copy
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ffm_model.config.manifest import Shard, Split
from ffm_model.config.rows import Rows
from ffm_model.machine import get_free_disk_bytes
from ffm_model.models.catalog.negatives import NegativeSampler
from ffm_model.models.tasks.base import Task
from ffm_model.storage import files
from ffm_model.storage.file_system import in_parallel
from ffm_model.storage.records import download_shard_records, read_shard_records
from ffm_model.training.backends.base import Backend
from ffm_model.training.backends.cpu import CpuBackend

_SCAN_BYTES = 16 << 20
_MAX_READER_THREADS = 8
# Negatives are added to positives with this many entries at a time.
_CHUNK_ENTRIES = 1 << 18


class RecordSet:
    """Some shards' records, which can be read in any order by up to `threads` threads.

    With an `id_map`, [num_features], each stored feature id is read as its entry there.
    """

    def __init__(
        self,
        records_dir: str,
        shards: Sequence[Shard],
        num_fields: int,
        threads: int,
        id_map: np.ndarray | None = None,
    ) -> None:
        self._id_map = id_map
        self.split = Split(shards=list(shards))
        self.num_bytes = sum(shard.num_bytes for shard in shards)
        self.threads = threads
        self._lock = threading.RLock()
        self._paths = [files.join(records_dir, shard.name) for shard in shards]
        self._shard_indices = np.repeat(np.arange(len(shards)), [len(s.offsets) for s in shards])
        self._offsets = np.concatenate([shard.offsets for shard in shards])
        self._sizes = np.concatenate([[s.record_rows, s.record_entries] for s in shards], axis=1)
        self._ends = np.concatenate([[*shard.offsets[1:], shard.num_bytes] for shard in shards])
        self._num_fields = num_fields
        self._local_copies = list[files.LocalCopy]()
        self._all_rows: Rows | None = None
        self._excluded_rows: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self._offsets)

    def read_all(self) -> Rows:
        """Returns every row, and caches them."""
        with self._lock:
            self._all_rows = self._all_rows or self.read(np.arange(len(self)), self.threads)
        return self._all_rows

    def read(self, records: np.ndarray, threads: int | None = None) -> Rows:
        """Returns the rows of the records with the given increasing indices.

        Unless `threads` says otherwise, it leaves half of the threads to training.
        """
        self._download_if_disk_allows()
        # Each record is copied straight into the result, so that its own memory is reused at once.
        row_starts, entry_starts = (np.cumsum([0, *sizes[records]]) for sizes in self._sizes)
        record_starts = np.array([entry_starts, entry_starts, row_starts, row_starts, row_starts]).T
        sample = next(self._read_blocks(records[:1]))
        window = Rows(
            *(
                np.empty((length if len(array) else 0, *array.shape[1:]), array.dtype)
                for array, length in zip(sample, record_starts[-1], strict=True)
            )
        )

        def copy_records(indices: np.ndarray) -> None:
            for starts, block in zip(
                record_starts[indices], self._read_blocks(records[indices]), strict=True
            ):
                for target, start, array in zip(window, starts, block, strict=True):
                    target[start : start + len(array)] = array

        reader_count = min(threads or -(-self.threads // 2), _MAX_READER_THREADS)
        thread_indices = np.array_split(np.arange(len(records)), reader_count)
        with concurrent.futures.ThreadPoolExecutor(len(thread_indices)) as pool:
            list(pool.map(copy_records, thread_indices))
        if self._excluded_rows is not None:
            window.weights[np.isin(self.list_row_indices(records), self._excluded_rows)] = 0
        if self._id_map is not None:
            return window._replace(ids=self._id_map[window.ids])
        return window

    def read_sample(self, num_rows: int) -> Rows:
        """Returns about that many rows, as 16 or more evenly spaced records."""
        return self.read(self.choose_sample_records(num_rows))

    def choose_sample_records(self, num_rows: int) -> np.ndarray:
        """Returns the indices of the records that `read_sample` reads."""
        count = min(len(self), max(16, num_rows * len(self) // self.split.rows))
        return np.linspace(0, len(self) - 1, count).astype(int)

    def list_row_indices(self, records: np.ndarray) -> np.ndarray:
        """Returns the index, among all the rows, of each row of some records."""
        lengths = self._sizes[0, records]
        shifts = np.cumsum(self._sizes[0])[records] - np.cumsum(lengths)
        return np.repeat(shifts, lengths) + np.arange(lengths.sum())

    def exclude_rows(self, row_indices: np.ndarray) -> "RecordSet":
        """Returns the same records, in which the rows at `row_indices` have a weight of 0."""
        other = copy.copy(self)
        other._all_rows = None
        other._excluded_rows = row_indices
        return other

    def list_windows(self, window_bytes: int = _SCAN_BYTES) -> list[np.ndarray]:
        """Splits the records into consecutive windows."""
        count = min(len(self), -(-self.num_bytes // window_bytes))
        return np.array_split(np.arange(len(self)), count)

    def shuffle_into_windows(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Assigns the records to `count` windows by stratified shuffling.

        Each run of `count` records gives one to every window. A window therefore samples every
        hour of a log that is sorted by time, and each class if it is sorted by label.
        """
        rounds = np.arange(-(-len(self) // count) * count).reshape(-1, count)
        return [window[window < len(self)] for window in rng.permuted(rounds, axis=1).T]

    def scan(self) -> Iterator[Rows]:
        """Yields every row, in input order."""
        if self.num_bytes > CpuBackend.buffer_bytes:
            return map_with_prefetch(self.read, self.list_windows(), self.threads > 1)
        ends = np.cumsum(self._sizes[0])
        return iter(
            self.read_all().split([0, *(ends[window[-1]] for window in self.list_windows())])
        )

    def count_features(self, num_features: int) -> np.ndarray:
        """Returns the number of rows that hold each feature."""
        counts = np.zeros(num_features, np.int64)
        for rows in self.scan():
            np.add.at(counts, rows.ids, 1)
        return counts

    def _read_blocks(self, records: np.ndarray) -> Iterator[Rows]:
        for shard, shard_records in itertools.groupby(records, self._shard_indices.__getitem__):
            path = self._paths[shard]
            indices = list(shard_records)
            offsets = self._offsets[indices].tolist()
            if files.is_local(path):
                yield from read_shard_records(path, offsets, self._num_fields)
            else:
                bounds = list(zip(offsets, self._ends[indices].tolist(), strict=True))
                yield from download_shard_records(path, bounds, self._num_fields)

    def _download_if_disk_allows(self) -> None:
        """Fetches a store's records once, if they take at most half of the free temporary space."""
        with self._lock:
            if not files.is_local(self._paths[0]) and 2 * self.num_bytes <= get_free_disk_bytes():
                self._local_copies = in_parallel(files.LocalCopy, self._paths)
                self._paths = [copy.path for copy in self._local_copies]


class DataLoader:
    """Loads records into a back end: once if they fit its buffer, or else window by window.

    A row that weighs more than `max_step_weight` is trained on in several lighter steps. Given a
    `task`, the back end gets its targets in place of the labels.
    """

    def __init__(
        self,
        records: RecordSet,
        backend: Backend,
        max_step_weight: float | None = None,
        task: Task | None = None,
    ) -> None:
        self._task = task
        self._records = records
        self._backend = backend
        self._max_step_weight = max_step_weight
        self._resident: tuple[Any, Rows] | None = None
        self._is_streaming = records.num_bytes > backend.buffer_bytes

    def iterate_in_order(self) -> Iterator[tuple[Any, Rows]]:
        """Yields every window, loaded and as rows, in input order."""
        if self._is_streaming:
            return self._stream(self._records.list_windows(self._backend.window_bytes))
        return iter([self._load_all()])

    def iterate_shuffled(
        self, num_parts: int, seed: Sequence[int], first_part: int = 0
    ) -> Iterator[Iterable[tuple[Any, np.ndarray]]]:
        """Yields the parts of one epoch from `first_part` on, as loaded windows and row orders."""
        rng = np.random.default_rng(seed)
        if not self._is_streaming:
            loaded, rows = self._load_all()
            for order in np.array_split(self._shuffle(rows, rng), num_parts)[first_part:]:
                yield [(loaded, order)] if len(order) else []
            return
        per_part = -(-self._records.num_bytes // (self._backend.window_bytes * num_parts))
        windows = self._records.shuffle_into_windows(per_part * num_parts, rng)[
            first_part * per_part :
        ]
        stream = self._stream([window for window in windows if len(window)])
        for part in range(num_parts - first_part):
            count = sum(len(window) > 0 for window in windows[part * per_part :][:per_part])
            rng = np.random.default_rng([*seed, first_part + part, 1])
            yield (
                (loaded, self._shuffle(rows, rng))
                for loaded, rows in itertools.islice(stream, count)
            )

    def _shuffle(self, rows: Rows, rng: np.random.Generator) -> np.ndarray:
        if not self._max_step_weight:
            return rng.permutation(rows.num_rows)
        return rng.permutation(
            np.arange(rows.num_rows).repeat(count_steps(rows, self._max_step_weight))
        )

    def _load_all(self) -> tuple[Any, Rows]:
        if not self._resident:
            self._resident = self._load(self._records.read_all())
        return self._resident

    def _load(self, rows: Rows) -> tuple[Any, Rows]:
        labels = self._task.compute_targets(rows.labels) if self._task else rows.labels
        inputs = rows._replace(labels=labels.astype(np.float32, copy=False))
        if self._max_step_weight:
            weights = rows.weights / count_steps(rows, self._max_step_weight)
            inputs = inputs._replace(weights=weights.astype(np.float32))
        return self._backend.load(inputs), rows

    def _stream(self, windows: list[np.ndarray]) -> Iterator[tuple[Any, Rows]]:
        read = self._records.read
        return map_with_prefetch(
            lambda window: self._load(read(window)), windows, self._records.threads > 1
        )


class NegativeSamplingLoader:
    """Streams positives to a back end, shuffled, each followed by freshly drawn negatives."""

    def __init__(self, records: RecordSet, backend: Backend, sampler: NegativeSampler) -> None:
        self._records = records
        self._backend = backend
        self._sampler = sampler

    def iterate_shuffled(
        self, num_parts: int, seed: Sequence[int], first_part: int = 0
    ) -> Iterator[Iterable[tuple[Any, np.ndarray]]]:
        """Yields an epoch as `DataLoader` does. It must have one part."""
        assert (num_parts, first_part) == (1, 0)
        yield self._iterate_epoch(np.random.default_rng(seed))

    def _iterate_epoch(self, rng: np.random.Generator) -> Iterator[tuple[Any, np.ndarray]]:
        records = self._records
        windows: Iterable[Rows]
        if records.num_bytes <= CpuBackend.buffer_bytes:
            windows = [records.read_all()]
        else:
            indices = records.shuffle_into_windows(-(-records.num_bytes // _SCAN_BYTES), rng)
            windows = map(records.read, filter(len, indices))
        for rows in windows:
            chunk_count = -(-len(rows.ids) // _CHUNK_ENTRIES)
            shuffled = rows.take(rng.permutation(rows.num_rows))
            bounds = np.unique(np.linspace(0, rows.num_rows, chunk_count + 1).astype(int))
            yield from map_with_prefetch(
                lambda positives: self._load(positives, rng),
                shuffled.split(bounds.tolist()),
                records.threads > 1,
            )

    def _load(self, positives: Rows, rng: np.random.Generator) -> tuple[Any, np.ndarray]:
        rows = self._sampler.add_negatives(positives, rng)
        return self._backend.load(rows), np.arange(rows.num_rows)


def count_steps(rows: Rows, max_step_weight: float) -> np.ndarray:
    """Returns each row's number of steps, so that none weighs much over `max_step_weight`."""
    return np.maximum(1, np.rint(rows.weights / np.float64(max_step_weight))).astype(np.int64)


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], prefetch: bool
) -> Iterator[Result]:
    """Maps `function` over `items`. With `prefetch`, a thread computes one result ahead."""
    if not prefetch or not items:
        yield from map(function, items)
        return
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pending = pool.submit(function, items[0])
        for item in items[1:]:
            result = pending.result()
            pending = pool.submit(function, item)
            yield result
        yield pending.result()
