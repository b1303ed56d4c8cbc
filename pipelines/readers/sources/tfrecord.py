"""Reads TFRecord files that hold one `tf.train.Example` for each row."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pyarrow as pa
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.coders.example_coder import ExamplesToRecordBatchDecoder

from ffm_model.config.errors import FfmError
from ffm_model.config.limits import MAX_ROW_BYTES
from ffm_model.config.sections import normalize_name
from ffm_model.decoding.raw import ColumnSelection, RawBlock, format_rows_as_json
from pipelines.readers.sources import _tfrecord_framing as framing
from pipelines.readers.sources.base import InputFile, Source, Span, split_range

_HEAD_BYTES = 1 << 20
_MAX_HEAD_RECORDS = 500
_SCHEMA_TYPES = {"bytes_list": "BYTES", "float_list": "FLOAT", "int64_list": "INT"}


def is_tfrecord(head: bytes) -> bool:
    """Whether a file starts with a record's length and that length's checksum."""
    # A length's high bytes are zero. This test avoids loading the Numba code for a text file.
    if len(head) < framing.HEADER_BYTES or any(head[4:8]):
        return False
    _, _, status = framing.split_records(np.frombuffer(head[: framing.HEADER_BYTES], np.uint8))
    return status != framing.CORRUPT


@dataclasses.dataclass
class TfRecordSource(Source):
    """A TFRecord file. A worker finds a record's start by the checksum of its length.

    Attributes:
        feature_keys: The feature that each selected column is read from.
        list_types: The type, such as `int64_list`, of each feature in the first records.
    """

    file: InputFile
    names: list[str]
    feature_keys: dict[str, str]
    list_types: dict[str, str]
    sparse = True

    @classmethod
    def open(cls, file: InputFile, selection: ColumnSelection) -> Self:
        """Lists the features of the first records, and matches the selected columns to them."""
        records, _, _ = _split_records(file.read_head(_HEAD_BYTES))
        if not records:
            max_record_bytes = framing.HEADER_BYTES + MAX_ROW_BYTES + framing.CRC_BYTES
            records, _, _ = _split_records(file.read_head(max_record_bytes))
        names: set[str] = set()
        list_types = {}
        for example in filter(None, map(_parse_example, records[:_MAX_HEAD_RECORDS])):
            for key, feature in example.features.feature.items():
                names.add(key)
                if key not in list_types and _has_values(feature):
                    list_types[key] = feature.WhichOneof("kind")
        names_by_folded = {normalize_name(name): name for name in sorted(names)}
        feature_keys = {
            name: name if name in names else names_by_folded.get(normalize_name(name), name)
            for name in selection.columns
        }
        return cls(file, sorted(names), feature_keys, list_types)

    @property
    def block_bytes(self) -> int:
        """An Example repeats its feature names, so it is larger than the same row as CSV."""
        return 3 * super().block_bytes

    def get_unaligned_spans(self) -> list[Span]:
        if not self.file.is_cheap_to_scan:
            return [self.get_full_span()]
        return split_range(0, self.file.size, self.block_bytes)

    def scan_boundaries(self, span: Span) -> tuple[int, int, int]:
        """Returns the start, end and number of the records whose headers are in `span`."""
        if not self.file.is_cheap_to_scan:
            return 0, 0, 0
        span_bytes = span.stop - span.start
        with self.file.open() as stream:
            stream.seek(span.start)
            data = np.frombuffer(stream.read(span_bytes + framing.HEADER_BYTES), np.uint8)
        start, end, record_count = framing.scan_headers(data, span_bytes)
        return span.start + start, span.start + end, record_count

    def align_spans(self, scans: list[tuple[int, int, int]]) -> list[Span]:
        spans = [self.get_full_span()]
        _, expected_start, previous_record_count = scans[0]
        for start, end, record_count in scans[1:]:
            if not record_count and start <= expected_start:  # One record covers the span.
                continue
            if start != expected_start:  # The file is corrupt, or a payload contains a header.
                break
            spans[-1] = spans[-1]._replace(stop=start)
            spans.append(Span(start, self.file.size, previous_record_count + 1))
            expected_start = end
            previous_record_count += record_count
        return spans

    @property
    def can_find_row_start(self) -> bool:
        return not self.file.codec

    def find_row_start(self, offset: int) -> int | None:
        with self.file.open() as stream:
            data = np.frombuffer(stream.read_at(2 * MAX_ROW_BYTES + 64, offset), np.uint8)
        start, end, _ = framing.scan_headers(data, len(data))
        # A sequence of records longer than the row limit cannot be nested in another's payload.
        return offset + start if end - start > MAX_ROW_BYTES else None

    def read(self, span: Span) -> Iterator[RawBlock]:
        line = span.first_line
        remainder = b""
        with self.file.open() as stream:
            for chunk in self.file.read_chunks(stream, span, self.block_bytes):
                records, remainder, status = _split_records(remainder + chunk)
                next_line = line + len(records)
                if status == framing.CORRUPT:
                    detail = f"record {next_line:,} fails its checksum"
                    raise self.file.make_corruption_error(detail)
                if status == framing.TOO_LONG:
                    raise FfmError(
                        f"Record {next_line:,} of {self.file.path} is over the limit of "
                        f"{MAX_ROW_BYTES >> 20} MiB. Remove the features that are not needed."
                    )
                if records:
                    yield self._decode_records(records, np.arange(line, next_line))
                line = next_line
        if remainder:
            raise self.file.make_corruption_error(f"it ends in the middle of record {line:,}")

    def _decode_records(self, records: list[bytes], lines: np.ndarray) -> RawBlock:
        is_invalid = np.zeros(len(records), bool)
        try:
            batch = self._make_decoder().DecodeBatch(records)
        except RuntimeError:  # One invalid record or unexpected list type fails the batch.
            records, is_invalid = self._sanitize_records(records)
            batch = ExamplesToRecordBatchDecoder().DecodeBatch(records)
        columns = {
            name: _get_list_column(batch, key, len(records))
            for name, key in self.feature_keys.items()
        }
        malformed = {"the record is not a tf.train.Example": is_invalid}
        return RawBlock(columns, lines, functools.partial(format_rows_as_json, columns), malformed)

    def _make_decoder(self) -> ExamplesToRecordBatchDecoder:
        """Returns a decoder that skips the other features, if the selected types are all known."""
        keys = set(self.feature_keys.values())
        if not keys <= self.list_types.keys():
            return ExamplesToRecordBatchDecoder()
        features = [{"name": key, "type": _SCHEMA_TYPES[self.list_types[key]]} for key in keys]
        return ExamplesToRecordBatchDecoder(schema_pb2.Schema(feature=features).SerializeToString())

    def _sanitize_records(self, records: list[bytes]) -> tuple[list[bytes], np.ndarray]:
        """Rewrites each record in Python, with only the selected features that have values.

        Returns:
            The new records, and a mask of those that were not Examples and are now empty.
        """
        examples = map(_parse_example, records)
        sanitized_records = []
        is_invalid = np.zeros(len(records), bool)
        list_types: dict[str, str] = {}
        for index, example in enumerate(examples):
            is_invalid[index] = example is None
            features = example.features.feature if example else {}
            sanitized = tf.train.Example()
            for name, key in self.feature_keys.items():
                if key not in features or not _has_values(features[key]):
                    continue
                list_type = features[key].WhichOneof("kind")
                if list_types.setdefault(key, list_type) != list_type:
                    raise FfmError(
                        f"{self.file.path} stores feature {name!r} as more than one of bytes, "
                        "float and int64. Write it as one type."
                    )
                sanitized.features.feature[key].CopyFrom(features[key])
            sanitized_records.append(sanitized.SerializeToString())
        return sanitized_records, is_invalid


def _split_records(data: bytes) -> tuple[list[bytes], bytes, int]:
    """Returns the verified payloads at the start of `data`, the remaining bytes and a status."""
    bounds, end, status = framing.split_records(np.frombuffer(data, np.uint8))
    return [data[start:stop] for start, stop in bounds.tolist()], data[end:], status


def _parse_example(record: bytes) -> Any:
    """Returns the `tf.train.Example` in `record`, or None if it is not one."""
    try:
        return tf.train.Example.FromString(record)
    except DecodeError:
        return None


def _has_values(feature: Any) -> bool:
    list_type = feature.WhichOneof("kind")
    return bool(list_type and getattr(feature, list_type).value)


def _get_list_column(batch: pa.RecordBatch, key: str, row_count: int) -> pa.Array:
    """Returns the feature `key` as lists, which are empty where it is absent."""
    index = batch.schema.get_field_index(key)
    if index < 0 or pa.types.is_null(batch[index].type) or not len(batch[index].values):
        offsets = np.zeros(row_count + 1, np.int32)
        return pa.ListArray.from_arrays(offsets, pa.array([], pa.large_binary()))
    column = batch[index]
    return pa.ListArray.from_arrays(column.offsets.to_numpy().astype(np.int32), column.values)
