"""An external shuffle of scored rows by group, for ranking metrics in bounded memory.

Each block writes one scratch file, sorted by a hash partition of the group key. Each partition is
then read from all the files, and measured independently.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from ffm_model.decoding.block import Block
from ffm_model.evaluation.comparison import JACKKNIFE_BUCKET_COUNT
from ffm_model.evaluation.ranking import GroupedLabels, RankingMetrics
from ffm_model.storage import files
from pipelines.scoring.group_key import MISSING_KEY

_PARTITION_BYTES = 16 << 20
_MAX_PARTITIONS = 1024
_OFFSET_BYTES = 8


@dataclasses.dataclass(frozen=True)
class GroupShuffle:
    """Writes the shuffle files to `directory`, and measures their partitions at cutoff `k`.

    A file has `partition_count + 1` byte offsets as int64, followed by the rows.
    """

    directory: str
    partition_count: int
    model_count: int
    k: int

    @classmethod
    def create(cls, directory: str, input_bytes: int, model_count: int, k: int) -> Self:
        """Creates `directory`, and chooses the partition count for the size of the input."""
        partition_count = min(_MAX_PARTITIONS, 1 + input_bytes // _PARTITION_BYTES)
        return cls(files.make_directory(directory), partition_count, model_count, k)

    def write(
        self, name: str, group_keys: np.ndarray, block: Block, logits: Sequence[np.ndarray]
    ) -> str:
        """Writes the rows of `block` that have a group, and returns the file's path."""
        rows = np.empty(len(block), self._row_dtype)
        rows["group"] = group_keys
        rows["numbers"] = np.stack([block.labels, block.weights, block.impressions, *logits], 1)
        rows = rows[group_keys != MISSING_KEY]
        partitions = rows["group"] // JACKKNIFE_BUCKET_COUNT % self.partition_count
        order = np.argsort(partitions, kind="stable")
        start_rows = np.searchsorted(partitions[order], np.arange(self.partition_count + 1))
        offsets = start_rows.nbytes + start_rows * rows.itemsize
        path = files.join(self.directory, name)
        files.write(path, offsets.tobytes() + rows[order].tobytes())
        return path

    def measure_partition(
        self, partition: int, paths: list[str]
    ) -> Iterator[tuple[int, list[RankingMetrics]]]:
        """Yields each jackknife bucket of a partition, and each model's Ranking of its groups."""
        rows = self._read_partition(partition, paths)
        buckets = rows["group"] % JACKKNIFE_BUCKET_COUNT
        for bucket in np.flatnonzero(np.bincount(buckets)).tolist():
            bucket_rows = rows[buckets == bucket]
            labels, weights, impressions, *logits = bucket_rows["numbers"].T
            grouped = GroupedLabels(bucket_rows["group"], labels, weights, impressions)
            yield bucket, [RankingMetrics.from_scores(scores, grouped, self.k) for scores in logits]

    def _read_partition(self, partition: int, paths: list[str]) -> np.ndarray:
        data = bytearray()
        for path in paths:
            with files.report_errors(f"read {path}"), files.open_file(path) as file:
                file.seek(partition * _OFFSET_BYTES)
                start, stop = np.frombuffer(file.read(2 * _OFFSET_BYTES), np.int64).tolist()
                file.seek(start)
                data += file.read(stop - start)
        return np.frombuffer(data, self._row_dtype)

    @property
    def _row_dtype(self) -> np.dtype:
        """`numbers` has the label, the weight, the impression count and each model's logit."""
        return np.dtype([("group", np.int64), ("numbers", np.float64, 3 + self.model_count)])
