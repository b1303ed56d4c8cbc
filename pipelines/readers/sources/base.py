"""The interface of a file format's reader, and the file access that all readers share."""

import abc
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from apache_beam.io.filesystem import CompressionTypes
from apache_beam.io.filesystems import FileSystems

from ffm_model.config.errors import FfmError, MachineError
from ffm_model.config.limits import MAX_FIELDS
from ffm_model.config.sections import normalize_name
from ffm_model.decoding.raw import ColumnSelection, RawBlock
from ffm_model.storage import files

BLOCK_BYTES = 8 << 20
_VALUES_PER_BLOCK = 1_250_000
# Each column of each block has a fixed overhead. Beyond this many columns a block keeps its row
# count and grows in size, or that overhead would be quadratic in the number of columns.
_WIDE_COLUMN_COUNT = 250


def get_block_row_count(column_count: int) -> int:
    """Returns the number of rows to decode at once, for a format that is read by row count."""
    return _VALUES_PER_BLOCK // min(max(1, column_count), _WIDE_COLUMN_COUNT)


class Span(NamedTuple):
    """A range of a file that one worker reads. It is aligned if it holds only complete rows.

    Attributes:
        start: The first byte, or for Parquet the first row group.
        stop: The exclusive end, in the same unit.
        first_line: The line or record number of its first row.
        origin: The byte offset from which lines are numbered.
    """

    start: int
    stop: int
    first_line: int = 1
    origin: int = 0


def split_range(start: int, stop: int, span_size: int) -> list[Span]:
    """Returns consecutive unaligned spans of `span_size`. The last may be shorter."""
    return [Span(offset, min(offset + span_size, stop)) for offset in range(start, stop, span_size)]


@dataclasses.dataclass(frozen=True)
class InputFile:
    """An input file, as it was listed. `codec` is its compression, once that is detected."""

    path: str
    size: int
    modified: float = 0.0
    codec: str | None = None
    etag: str | None = None  # Pins every worker to the version of an object that was listed.

    @property
    def partition(self) -> dict[str, str | None]:
        """The column values in its Hive partition directories, such as `site=news/`."""
        segments = (directory.partition("=") for directory in self.path.split("/")[:-1])
        return {
            unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, equals_sign, value in segments
            if key and equals_sign
        }

    def get_partition_values(self, selection: ColumnSelection) -> dict[str, str | None]:
        """Returns the values of the selected columns that are partition columns."""
        values = {normalize_name(key): value for key, value in self.partition.items()}
        if not values:
            return {}
        return {
            name: values[normalize_name(name)]
            for name in selection.columns
            if normalize_name(name) in values
        }

    @property
    def is_cheap_to_scan(self) -> bool:
        """Whether a boundary scan, which reads the file a second time, is cheap."""
        return not self.codec and files.is_local(self.path)

    @contextlib.contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        """Opens the decompressed bytes. A read error is raised again with the file's path."""
        try:
            with self._open_raw() as raw:
                stream = pa.PythonFile(raw, "r")
                # Beam's decompressor returns part of a truncated file without an error.
                yield pa.CompressedInputStream(stream, self.codec) if self.codec else stream
        except (OSError, pa.ArrowInvalid) as error:
            # Arrow reports corrupt data as a base OSError with no errno.
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise MachineError(f"Cannot read {self.path}: {error}") from error
            raise self.make_corruption_error(str(error)) from None

    def _open_raw(self) -> Any:
        if files.is_supported(self.path):
            return files.open_file(self.path, self.size, self.etag)
        return FileSystems.open(self.path, compression_type=CompressionTypes.UNCOMPRESSED)

    def read_head(self, size: int) -> bytes:
        """Returns the first `size` decompressed bytes."""
        with self.open() as stream:
            return bytes(stream.read(size))

    def read_chunks(self, stream: pa.NativeFile, span: Span, size: int) -> Iterator[bytes]:
        """Yields chunks of about `size` bytes from a span, or the rest of a compressed stream."""
        if self.codec:
            return iter(lambda: stream.read(size), b"")
        stream.seek(span.start)
        chunk_count = max(1, (span.stop - span.start) // size)
        offsets = np.linspace(span.start, span.stop, chunk_count + 1, dtype=int)
        return map(stream.read, np.diff(offsets))

    def make_unsupported_error(self, format_name: str) -> FfmError:
        """Returns the error for a format that has no reader."""
        return FfmError(
            f"{self.path} is {format_name}, which cannot be read. Save its rows as CSV, "
            "JSON Lines, Parquet or Avro."
        )

    def make_corruption_error(self, detail: str) -> FfmError:
        """Returns the error for a truncated or corrupt file."""
        return FfmError(
            f"Cannot read {self.path}: {detail.rstrip('.')}. If it is truncated or damaged, "
            "copy it again or exclude it."
        )


class Source(abc.ABC):
    """A reader for one file, with the metadata from its first bytes. It is sent to workers.

    A format must implement `read`. To split a file between workers, it also overrides
    `get_unaligned_spans`, `scan_boundaries` and `align_spans` (for local files) and
    `find_row_start` (for remote objects).

    Attributes:
        names: The columns that the file is known to have.
        sparse: Whether rows omit their missing values, so that `names` may be incomplete until
            `discover_names` has finished.
    """

    file: InputFile
    names: list[str]
    sparse = False

    @property
    def block_bytes(self) -> int:
        """The number of bytes to decode at once."""
        column_count = min(max(len(self.names), _WIDE_COLUMN_COUNT), MAX_FIELDS)
        return BLOCK_BYTES * column_count // _WIDE_COLUMN_COUNT

    def discover_names(self) -> Iterator[int]:
        """Adds the columns of later rows to `names`. Yields the size of each block it scans."""
        return iter(())

    def is_known_column(self, column: str) -> bool:
        """Whether a column is in `names` or the partition directories."""
        names = [*self.names, *self.file.partition]
        return column in names or normalize_name(column) in map(normalize_name, names)

    def lacks_column(self, column: str) -> bool:
        """Whether the file does not have `column`. A sparse file is scanned until it is found."""
        if self.is_known_column(column):
            return False
        return not any(self.is_known_column(column) for _ in self.discover_names())

    def get_full_span(self) -> Span:
        """Returns the aligned span that holds every row."""
        return Span(0, self.file.size)

    def get_unaligned_spans(self) -> list[Span]:
        """Splits the file without reading it, so a span may start inside a row."""
        return [self.get_full_span()]

    def scan_boundaries(self, span: Span) -> Any:
        """Returns what `align_spans` needs to know about the rows of one unaligned span."""
        return span

    def align_spans(self, scans: list[Any]) -> list[Span]:
        """Returns aligned spans, given the result of `scan_boundaries` for each span in order."""
        return scans

    @property
    def can_find_row_start(self) -> bool:
        """Whether `find_row_start` is supported for this file."""
        return False

    def find_row_start(self, offset: int) -> int | None:
        """Returns a row's start after `offset`, or None if the next few MiB are ambiguous."""
        raise NotImplementedError

    def read_with_partitions(self, span: Span, selection: ColumnSelection) -> Iterator[RawBlock]:
        """As `read`, but adds the selected partition columns and skips empty blocks."""
        stored_names = set(map(normalize_name, self.names))
        partition_values = {
            name: value
            for name, value in self.file.get_partition_values(selection).items()
            if normalize_name(name) not in stored_names
        }
        for raw in self.read(span):
            indices = np.zeros(len(raw.lines), np.int32)
            for name, value in partition_values.items():
                dictionary = pa.array([value], pa.string())
                raw.columns[name] = pa.DictionaryArray.from_arrays(indices, dictionary)
            if len(raw.lines):
                yield raw

    @abc.abstractmethod
    def read(self, span: Span) -> Iterator[RawBlock]:
        """Yields the rows of an aligned span, in order."""
