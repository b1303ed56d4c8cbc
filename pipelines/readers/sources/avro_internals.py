"""The private parts of polars-avro that are used. `test_avro.py` has the tests.

It binds Apache's Avro decoder for Arrow, which is 30 times as fast as fastavro. Its public
functions pass the batches through Polars, which panics at a union of several types.
"""

import importlib
import io
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa


class AvroError(Exception):
    """Bytes that cannot be decoded."""


def read_schema(header: bytes) -> pa.Schema:
    """Returns the Arrow schema of a file's header."""
    return _decode(header, lambda source: [source.schema()])[0].schema


def read_batches(data: bytes, columns: list[str] | None, batch_size: int) -> list[pa.RecordBatch]:
    """Decodes a header followed by complete blocks."""
    batches = _decode(data, lambda source: source.batch_iter(batch_size, columns))
    return [batch for batch in batches if len(batch)]


def _decode(data: bytes, read: Callable[[Any], Iterable[Any]]) -> list[pa.RecordBatch]:
    """Returns the batches that `read` gets from a native reader of `data`.

    Destroying a native object clears a pending exception. So `native_objects` keeps them alive
    until the `finally` block, when no exception is pending.
    """
    native = importlib.import_module("polars_avro._avro_rs")  # A slow import.
    native_objects: list[Any] = []
    try:
        source = native.AvroSource([lambda: io.BytesIO(data)], False, False)
        native_objects.append(source)
        native_objects.append(read(source))
        return list(map(pa.record_batch, native_objects[-1]))
    except (native.AvroError, ValueError) as error:
        raise AvroError(str(error)) from None
    finally:
        native_objects.clear()
