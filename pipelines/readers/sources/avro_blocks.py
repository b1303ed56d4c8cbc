"""Decodes the blocks of an Avro file into Arrow columns, by logical type."""

import dataclasses
import decimal
import io
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, Self

import fastavro
import pyarrow as pa

from ffm_model.decoding.nested import Path, follow_path
from pipelines.readers.sources import avro_internals, avro_schema
from pipelines.readers.sources.avro_internals import AvroError

MARKER_BYTES = 16
_MAGIC = b"Obj\x01"
_METADATA_SCHEMA = {"type": "map", "values": "bytes"}
_BLOCK_SCHEMA = {
    "type": "record",
    "name": "Block",
    "fields": [{"name": "row_count", "type": "long"}, {"name": "data", "type": "bytes"}],
}
# Keeps a projection of no columns from having rows of zero bytes.
_PADDING_FIELD = {"name": "_padding_", "type": "boolean", "default": False}


@dataclasses.dataclass(frozen=True)
class Header:
    """The header of a container file. The sync `marker` ends it and each block."""

    schema: avro_schema.AvroType
    codec: bytes
    marker: bytes

    @classmethod
    def read(cls, stream: BinaryIO) -> Self:
        """Reads a header and normalizes its logical types. Raises EOFError if it is truncated."""
        if stream.read(len(_MAGIC)) != _MAGIC:
            raise ValueError("it does not start with Avro's magic bytes")
        metadata: Any = fastavro.schemaless_reader(stream, _METADATA_SCHEMA)
        marker = stream.read(MARKER_BYTES)
        if len(marker) < MARKER_BYTES:
            raise EOFError("it ends before the sync marker")
        schema = avro_schema.normalize_logical_types(json.loads(metadata["avro.schema"]))
        return cls(schema, metadata.get("avro.codec", b"null"), marker)

    def serialize(self) -> bytes:
        """Returns the bytes that start a file."""
        metadata = {"avro.schema": json.dumps(self.schema).encode(), "avro.codec": self.codec}
        stream = io.BytesIO()
        fastavro.schemaless_writer(stream, _METADATA_SCHEMA, metadata)
        return _MAGIC + stream.getvalue() + self.marker


class BlockDecoder:
    """Decodes the columns at `paths`, whatever types the other columns have."""

    def __init__(self, header: Header, paths: Mapping[str, Path]) -> None:
        self._header = header
        self._paths = paths
        # The Arrow decoder cannot resolve a type that is defined in a column that it skips.
        inlined_schema = avro_schema.inline_named_types(header.schema)
        self._arrow_header = dataclasses.replace(header, schema=inlined_schema).serialize()
        self._top_level_names = sorted({path[0] for path in paths.values()})
        fields = avro_schema.list_arrow_fields(header.schema)
        empty_batch = pa.RecordBatch.from_pylist([], pa.schema(fields))
        self._leaf_types = {
            name: _get_item_type(follow_path(empty_batch, path).type)
            for name, path in paths.items()
        }
        self._needs_transcoding = not paths or not self._is_schema_supported()

    def decode(self, blocks: bytes, batch_rows: int) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        """Yields the row count and the columns of each batch in complete `blocks`."""
        if self._needs_transcoding:
            batches = avro_internals.read_batches(self._transcode(blocks), None, batch_rows)
        else:
            data = self._arrow_header + blocks
            batches = avro_internals.read_batches(data, self._top_level_names, batch_rows)
        for batch in batches:
            columns = {
                name: _convert_leaves(follow_path(batch, path), self._leaf_types[name])
                for name, path in self._paths.items()
            }
            yield len(batch), columns

    def _is_schema_supported(self) -> bool:
        """The Arrow decoder rejects recursive types, and empty records that it has to decode."""
        try:
            schema = avro_internals.read_schema(self._arrow_header)
        except AvroError:
            return False
        return not any(_has_empty_struct(schema.field(name).type) for name in self._top_level_names)

    def _transcode(self, blocks: bytes) -> bytes:
        """Returns a file with only the requested columns. fastavro rewrites it row by row."""
        projection = avro_schema.project_schema(self._header.schema, self._paths.values())
        raw_projection = avro_schema.strip_logical_types(projection)
        projection["fields"].append(_PADDING_FIELD)
        raw_projection["fields"].append(_PADDING_FIELD)
        raw_schema = avro_schema.strip_logical_types(self._header.schema)
        raw_header = dataclasses.replace(self._header, schema=raw_schema)
        output = io.BytesIO()
        try:
            if raw_header.codec in _DECOMPRESSORS:
                blocks = _decompress_blocks(blocks, raw_header)
                raw_header = dataclasses.replace(raw_header, codec=b"null")
            records = fastavro.reader(io.BytesIO(raw_header.serialize() + blocks))
            fastavro.writer(output, raw_projection, records)
        except Exception as error:  # Each codec has its own exception for damaged bytes.
            raise AvroError(str(error) or type(error).__name__) from error
        output.seek(0)
        header = dataclasses.replace(Header.read(output), schema=projection)
        return header.serialize() + output.read()


def _decompress_snappy(data: bytes) -> bytes:
    """Avro appends a CRC-32 to raw Snappy data, which starts with its length as a varint."""
    size = 0
    for index, byte in enumerate(data):
        size |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            break
    decompressed = pa.decompress(data[:-4], size, "snappy", asbytes=True)
    if zlib.crc32(decompressed) != int.from_bytes(data[-4:]):
        raise AvroError("a block fails its checksum")
    return decompressed


def _decompress_zstandard(data: bytes) -> bytes:
    return pa.CompressedInputStream(pa.BufferReader(data), "zstd").read()


# fastavro needs further packages for these codecs, which Arrow already has.
_DECOMPRESSORS = {b"snappy": _decompress_snappy, b"zstandard": _decompress_zstandard}


def _decompress_blocks(blocks: bytes, header: Header) -> bytes:
    source = io.BytesIO(blocks)
    output = io.BytesIO()
    while source.tell() < len(blocks):
        block: Any = fastavro.schemaless_reader(source, _BLOCK_SCHEMA)
        block["data"] = _DECOMPRESSORS[header.codec](block["data"])
        fastavro.schemaless_writer(output, _BLOCK_SCHEMA, block)
        output.write(source.read(MARKER_BYTES))
    return output.getvalue()


def _has_empty_struct(dtype: pa.DataType) -> bool:
    children = [dtype.field(index).type for index in range(dtype.num_fields)]
    return dtype == pa.struct([]) or any(map(_has_empty_struct, children))


def _get_item_type(dtype: pa.DataType) -> pa.DataType:
    while pa.types.is_list(dtype):
        dtype = dtype.value_type
    return dtype


def _convert_leaves(column: pa.Array, declared_type: pa.DataType) -> pa.Array:
    """Converts the decoder's forms of UUIDs and wide decimals, also in lists and unions."""
    if pa.types.is_list(column.type):
        values = _convert_leaves(column.values, declared_type)
        if values.type == column.type.value_type:
            return column
        offsets = pa.array(column.offsets.to_numpy())
        return pa.ListArray.from_arrays(offsets, values, mask=column.is_null())
    if pa.types.is_union(column.type):
        members = [column.field(index) for index in range(column.type.num_fields)]
        return pa.UnionArray.from_dense(
            column.type_codes,
            column.offsets,
            [_convert_leaves(member, declared_type) for member in members],
            [field.name for field in column.type],
            column.type.type_codes,
        )
    if pa.types.is_decimal(declared_type):
        return _format_decimals(column, declared_type.scale)
    if column.type == pa.binary(16):
        return pa.ExtensionArray.from_storage(pa.uuid(), column)
    return column


def _format_decimals(column: pa.Array, scale: int) -> pa.Array:
    """Formats big-endian unscaled integers without an exponent or trailing zeros."""
    encoded = column.dictionary_encode()
    context = decimal.Context(prec=decimal.MAX_PREC)
    texts = []
    for unscaled in encoded.dictionary.to_pylist():
        value = context.scaleb(int.from_bytes(unscaled, signed=True), -scale)
        texts.append(format(context.normalize(value), "f"))
    return pa.array(texts, pa.string()).take(encoded.indices)
