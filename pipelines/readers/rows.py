"""Reads the elements of a user's PCollection: dicts, Beam Rows or Arrow RecordBatches."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
import pyarrow as pa

from ffm_model.config.errors import FfmError
from ffm_model.decoding.decode import DecodeOptions
from ffm_model.decoding.frames import read_frame, read_rows
from ffm_model.decoding.raw import RawBlock

BATCH_ROWS = 16_384


def to_mapping(row: Any) -> Mapping[str, Any]:
    """Returns a dict, a Row or a named tuple as a mapping."""
    if isinstance(row, Mapping):
        return row
    if not hasattr(row, "_asdict"):
        raise FfmError(f"A row is a {type(row).__name__}. Give dicts, Rows or RecordBatches.")
    return row._asdict()


def read_batch(batch: pa.RecordBatch | Sequence[Any], request: DecodeOptions) -> Iterator[RawBlock]:
    """Yields a RecordBatch, or a list of rows, as raw blocks."""
    if isinstance(batch, pa.RecordBatch):
        yield from read_frame(batch, request.selection, request.decimal)
    else:
        yield read_rows(list(map(to_mapping, batch)), request.selection, request.decimal)


def increment_row_counters(read_count: int, rejected_count: int) -> None:
    """Increments Beam's row counters in the namespace `ffm`."""
    counts = {"read": read_count, "used": read_count - rejected_count, "rejected": rejected_count}
    for name, count in counts.items():
        beam.metrics.Metrics.counter("ffm", f"rows_{name}").inc(count)
