"""Writes and reads field-indexed TFRecords.

A record is a `tf.train.Example` that holds a block of rows. Each array of `Rows` is one bytes
feature, packed little-endian. Labels that are float64 are stored as float32, and again in full.
"""

import contextlib
import functools
import tempfile
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from ffm_model.config.base import PathLike
from ffm_model.config.errors import FfmError
from ffm_model.config.features import Features
from ffm_model.config.manifest import FEATURES_FILE, MANIFEST_FILE, RECORDS_DIR, Manifest, Shard
from ffm_model.config.rows import DTYPES, Rows, make_rows
from ffm_model.storage import files, objects
from ffm_model.tensorflow_internals import open_record_reader

# The maximum of rows times fields in a record. A record is the unit of shuffling, and must be
# large enough to amortize the cost of parsing it.
_MAX_RECORD_VALUES = 40_000
_MAX_RECORD_ROWS = 1024
# A TFRecord's length and two checksums.
_FRAMING_BYTES = 16
_FLOAT64_LABELS_KEY = "labels64"


class ShardWriter(contextlib.ExitStack):
    """Writes rows to one TFRecord file, which appears when the writer is closed."""

    def __init__(self, records_directory: str, name: str) -> None:
        super().__init__()
        self._name = name
        self._path = files.join(records_directory, name)
        staging_path = self.enter_context(files.stage_file(self._path))
        with files.report_errors(f"write {self._path}"):
            self._writer = self.enter_context(tf.io.TFRecordWriter(staging_path))
        self._offsets = [0]
        self._row_counts: list[int] = []
        self._entry_counts: list[int] = []
        # The total weight, and the weighted sum of the labels.
        self._weight_totals = np.zeros(2)

    def add(self, rows: Rows) -> None:
        """Appends rows."""
        rows_per_record = min(_MAX_RECORD_ROWS, _MAX_RECORD_VALUES // rows.counts.shape[1])
        for block in rows.split([*range(0, rows.num_rows, rows_per_record), rows.num_rows]):
            record = _serialize_rows(block)
            with files.report_errors(f"write {self._path}"):
                self._writer.write(record)
            self._offsets.append(self._offsets[-1] + len(record) + _FRAMING_BYTES)
            self._row_counts.append(block.num_rows)
            self._entry_counts.append(len(block.ids))
        weighted_labels = rows.weights * rows.labels
        self._weight_totals += np.sum([rows.weights, weighted_labels], axis=1, dtype=np.float64)

    @property
    def shard(self) -> Shard:
        """The manifest's entry for the rows added so far."""
        weight, positive_weight = self._weight_totals
        return Shard(
            name=self._name,
            offsets=self._offsets[:-1],
            num_bytes=self._offsets[-1],
            record_rows=self._row_counts,
            record_entries=self._entry_counts,
            weight=weight,
            positive_weight=positive_weight,
        )


def _serialize_rows(rows: Rows) -> bytes:
    arrays = rows._asdict()
    if rows.labels.dtype == np.float64:
        arrays[_FLOAT64_LABELS_KEY] = rows.labels
        arrays["labels"] = rows.labels.astype(DTYPES["labels"])
    example = tf.train.Example()
    for key, array in arrays.items():
        example.features.feature[key].bytes_list.value.append(array.tobytes())
    return bytes(example.SerializeToString(deterministic=True))


def _parse_rows(record: bytes, num_fields: int) -> Rows:
    features = tf.train.Example.FromString(record).features.feature
    arrays = {
        key: np.frombuffer(features[key].bytes_list.value[0], dtype)
        for key, dtype in DTYPES.items()
    }
    rows = make_rows(num_fields, **arrays)
    if _FLOAT64_LABELS_KEY not in features:
        return rows
    labels = np.frombuffer(features[_FLOAT64_LABELS_KEY].bytes_list.value[0], "<f8")
    return rows._replace(labels=labels)


def read_shard_records(path: str, offsets: list[int], num_fields: int) -> Iterator[Rows]:
    """Yields the records that start at `offsets`, and verifies their checksums."""
    local_copy = files.LocalCopy(path)
    with files.report_errors(f"read {path}"):
        try:
            reader = open_record_reader(local_copy.path)
            for offset in offsets:
                record, _ = reader.read(offset)
                yield _parse_rows(record, num_fields)
            reader.close()
        except (tf.errors.NotFoundError, tf.errors.DataLossError, IndexError):
            raise FfmError(f"{path} is missing or damaged. Run `ffm preprocess` again.") from None


def download_shard_records(
    path: str, bounds: list[tuple[int, int]], num_fields: int
) -> Iterator[Rows]:
    """Yields an object's records at the `(start, stop)` byte ranges, and downloads only those."""
    with files.report_errors(f"read {path}"), tempfile.NamedTemporaryFile() as file:
        file.writelines(objects.read_ranges(path, bounds))
        file.flush()
        offsets = np.cumsum([0, *(stop - start for start, stop in bounds)])[:-1]
        yield from read_shard_records(file.name, offsets.tolist(), num_fields)


def read_manifest(run: str) -> Manifest:
    """Returns the manifest of a run's records."""
    path = files.join(run, MANIFEST_FILE)
    if not files.exists(path):
        raise FfmError(f"{run} holds no records. Run `ffm preprocess --output {run} ...` first.")
    return Manifest.from_json(files.read(path), path)


def read_features(run: str, manifest: Manifest) -> Features:
    """Returns a run's vocabularies and bins."""
    return Features.from_parquet(manifest.data_schema, files.read(files.join(run, FEATURES_FILE)))


def read_records(run: PathLike, split: str = "train", batch_size: int = 1024) -> tf.data.Dataset:
    """Reads a run's `train` or `valid` records in input order, as batches.

    Each batch is a dict. `ids` and `fields` (int32) and `values` (float32) are ragged
    [batch, features]; `label` and `weight` are float32 [batch].

    Args:
        run: The directory that `preprocess` wrote.
        split: `train` or `valid`.
        batch_size: The number of rows in a batch.

    Example:
        >>> next(iter(read_records("run", batch_size=256)))["ids"]
    """
    run = files.normalize(run)
    manifest = read_manifest(run)
    if split not in manifest.splits:
        raise FfmError(f"{run} has no split {split!r}. Choose one of {list(manifest.splits)}.")
    paths = [files.join(run, RECORDS_DIR, shard.name) for shard in manifest.splits[split].shards]
    if files.is_local(run):
        records = tf.data.TFRecordDataset(paths)
    else:
        records = tf.data.Dataset.from_generator(
            lambda: _download_records(paths), output_signature=tf.TensorSpec([], tf.string)
        )
    field_ends = np.cumsum(manifest.field_sizes, dtype=np.int32)
    return records.map(functools.partial(_parse_batch, field_ends=field_ends)).rebatch(batch_size)


def _download_records(paths: list[str]) -> Iterator[tf.Tensor]:
    for path in paths:
        local_copy = files.LocalCopy(path)
        yield from tf.data.TFRecordDataset(local_copy.path)


def _parse_batch(record: tf.Tensor, field_ends: np.ndarray) -> dict[str, tf.Tensor]:
    """Parses one record in the graph. `field_ends` has the id that follows each field's last."""
    serialized = tf.io.parse_single_example(
        record, dict.fromkeys(DTYPES, tf.io.FixedLenFeature([], tf.string))
    )
    arrays = {
        key: tf.io.decode_raw(serialized[key], np.dtype(dtype)) for key, dtype in DTYPES.items()
    }
    ids = arrays["ids"]
    num_fields = len(field_ends)
    num_rows = tf.size(arrays["labels"])
    counts = _pad_with_ones(tf.cast(arrays["counts"], tf.int64), num_rows * num_fields)
    row_lengths = tf.reduce_sum(tf.reshape(counts, [-1, num_fields]), axis=1)
    ragged_ids = tf.RaggedTensor.from_row_lengths(ids, row_lengths, validate=False)
    return {
        "ids": ragged_ids,
        "fields": ragged_ids.with_values(tf.searchsorted(field_ends, ids, side="right")),
        "values": ragged_ids.with_values(_pad_with_ones(arrays["values"], tf.size(ids))),
        "label": arrays["labels"],
        "weight": arrays["weights"],
    }


def _pad_with_ones(array: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Restores an array that is stored empty because all its elements are 1."""
    return tf.concat([array, tf.ones([size - tf.size(array)], array.dtype)], axis=0)
