"""Detects each file's format from its first bytes, and opens it with that format's reader."""

import concurrent.futures
import dataclasses
import logging
import re
from collections.abc import Sequence

from ffm_model.config.errors import FfmError
from ffm_model.config.sections import Input
from ffm_model.decoding.raw import ColumnSelection, find_columns
from ffm_model.storage import files
from pipelines.readers.sources.avro import AvroSource
from pipelines.readers.sources.base import InputFile, Source
from pipelines.readers.sources.delimited import DelimitedSource
from pipelines.readers.sources.dialect import Sniffer
from pipelines.readers.sources.jsonl import JsonlSource, is_jsonl
from pipelines.readers.sources.libffm import LibffmSource, is_libffm
from pipelines.readers.sources.libsvm import LibsvmSource, is_libsvm
from pipelines.readers.sources.parquet import ParquetSource
from pipelines.readers.sources.tfrecord import TfRecordSource, is_tfrecord

AnySource = (
    AvroSource
    | DelimitedSource
    | JsonlSource
    | LibffmSource
    | LibsvmSource
    | ParquetSource
    | TfRecordSource
)

_HEAD_BYTES = 1 << 16
# Sparse files of up to this total size are scanned for a column in about a second.
_QUICK_SCAN_BYTES = 256 << 20
_CODECS = {
    rb"\x1f\x8b\x08": "gzip",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "zstd",
    rb"BZh[1-9](1AY&SY|\x17rE8P)": "bz2",
    rb"\x04\x22\x4d\x18": "lz4",
}
_UNSUPPORTED_FORMATS = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7-Zip or RAR archive",
    rb"\xfd7zXZ": "compressed with xz",
    rb"\xff\x06\x00\x00sNaPpY": "compressed with Snappy",
    rb"ORC[^\r\n]{0,20}[\x00-\x08\x80-\xbf]|ORC\n.[\x00-\x12]": "an ORC file",
    rb"ARROW1\x00|FEA1.{0,8}\x00|\xff\xff\xff\xff": "an Arrow or Feather file",
    rb"SEQ[\x01-\x06]": "a Hadoop SequenceFile",
    rb"SQLite format 3\x00": "an SQLite database",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"\x89HDF|\x93NUMPY|\x80[\x02-\x05]": "an HDF5, NumPy or pickle file",
    rb'(\xef\xbb\xbf)?\s*\[\s*\{\s*"': "one JSON array",
    rb"(\xef\xbb\xbf)?\s*<(\?xml|(?i:!doctype|html))": "XML or HTML",
}
# A label, an optional weight and tag, and then a named namespace or several features in none.
_VOWPAL_WABBIT = (
    rb"(-?[\d.]+ ([^\s|,;]+ ){0,2}('[^\s|]*)?)?\|([^\s|,;]+ [^\s|]|( [^\s|,;]+){2,}\s*$)"
)

_log = logging.getLogger(__name__)


def open_sources(
    input_files: Sequence[InputFile],
    settings: Input,
    selection: ColumnSelection,
    default_decimal: str | None = None,
) -> list[Source]:
    """Opens all the files of one command, and gives them one decimal mark."""
    sources = open_files(input_files, settings, selection)
    resolve_decimal_mark(sources, default_decimal)
    return sources


def open_files(
    input_files: Sequence[InputFile], settings: Input, selection: ColumnSelection
) -> list[Source]:
    """Reads each file's head, so that a missing column stops the run before any work."""
    # Threads hide an object store's latency. On local files they only contend for the GIL.
    is_local = all(files.is_local(file.path) for file in input_files)
    with concurrent.futures.ThreadPoolExecutor(1 if is_local else 16) as pool:
        opened = pool.map(lambda file: open_source(file, settings, selection), input_files)
        sources = [source for source in opened if source]
    _check_sparse_columns([source for source in sources if source.sparse], selection)
    _warn_about_absent_columns(sources, sorted(selection.optional & selection.fields))
    return sources


def _list_unknown_columns(sources: Sequence[Source], columns: Sequence[str]) -> list[str]:
    """Returns the columns that are not yet known to be in any file."""
    return [name for name in columns if not any(source.is_known_column(name) for source in sources)]


def _check_sparse_columns(sources: Sequence[Source], selection: ColumnSelection) -> None:
    """Raises if no row of any of these files has a required column."""
    required = [column for column in selection.columns if column not in selection.optional]
    unknown = _list_unknown_columns(sources, required)
    if unknown and sum(source.file.size for source in sources) > _QUICK_SCAN_BYTES:
        _log.warning("The first rows have no column %r. Searching the other rows.", unknown[0])
    absent = [
        column for column in unknown if all(source.lacks_column(column) for source in sources)
    ]
    non_empty = [source for source in sources if source.names]
    if absent and non_empty:
        names = {name for source in non_empty for name in (*source.names, *source.file.partition)}
        find_columns(
            ColumnSelection(absent, fields=selection.fields), sorted(names), non_empty[0].file.path
        )


def _warn_about_absent_columns(sources: Sequence[Source], columns: Sequence[str]) -> None:
    """Warns of each optional column that no file has, unless that takes a long scan."""
    sparse_bytes = sum(source.file.size for source in sources if source.sparse)
    if not sources or sparse_bytes > _QUICK_SCAN_BYTES:
        return
    for column in _list_unknown_columns(sources, columns):
        if all(source.lacks_column(column) for source in sources):
            _log.warning("No file has the optional column %r, so it counts as missing.", column)


def list_column_names(
    input_files: Sequence[InputFile], settings: Input, candidates: Sequence[str]
) -> list[str]:
    """Returns the columns of the first non-empty file. `candidates` help to find its header."""
    selection = ColumnSelection(candidates, optional=frozenset(candidates))
    for source in filter(None, (open_source(file, settings, selection) for file in input_files)):
        if source.file.size <= _QUICK_SCAN_BYTES:
            list(source.discover_names())
        names = map(str.strip, [*source.names, *source.file.partition])
        return list(dict.fromkeys(filter(None, names)))
    return []


def resolve_decimal_mark(sources: Sequence[Source], default: str | None = None) -> str | None:
    """Sets and returns the files' decimal mark: the one detected in any of them, or `default`."""
    delimited = [source for source in sources if isinstance(source, DelimitedSource)]
    paths_by_mark = {source.decimal: source.file.path for source in delimited if source.decimal}
    if len(paths_by_mark) > 1:
        raise FfmError(
            f"{paths_by_mark[',']} has decimal commas and {paths_by_mark['.']} has decimal points, "
            "so 1.234 is ambiguous. Save them with the same decimal mark, or set "
            "`input: {decimal: ...}` in the schema."
        )
    decimal_mark = next(iter(paths_by_mark), default)
    for source in delimited:
        source.decimal = decimal_mark
    return decimal_mark


def open_source(file: InputFile, settings: Input, selection: ColumnSelection) -> Source | None:
    """Returns the reader for a file, or None if the file is empty."""
    file, head, file_format = detect_format(file, settings)
    optional = selection.optional.union(file.get_partition_values(selection))
    selection = dataclasses.replace(selection, optional=optional)
    match file_format:
        case "parquet":
            return ParquetSource.open(file, selection)
        case "avro":
            return AvroSource.open(file, selection)
        case "jsonl":
            return JsonlSource.open(file, settings.encoding, selection)
        case "tfrecord":
            return TfRecordSource.open(file, selection)
        case "libffm":
            return LibffmSource.open(file, head, selection)
        case "libsvm":
            return LibsvmSource.open(file, head, selection)
    sniffer = Sniffer(file, settings)
    return None if sniffer.is_empty else DelimitedSource.open(file, sniffer, settings, selection)


def detect_format(file: InputFile, settings: Input) -> tuple[InputFile, bytes, str]:
    """Returns the file with its `codec` set, its first decompressed bytes, and its format."""
    head = file.read_head(_HEAD_BYTES)
    codec = None if is_tfrecord(head) else _match_signature(_CODECS, head)
    if codec:
        file = dataclasses.replace(file, codec=codec)
        head = file.read_head(_HEAD_BYTES)
    return file, head, settings.format or _infer_format(file, head, settings)


def _infer_format(file: InputFile, head: bytes, settings: Input) -> str:
    if is_tfrecord(head):
        return "tfrecord"
    if file_format := _match_signature({b"PAR1": "parquet", b"Obj\x01": "avro"}, head):
        return file_format
    unsupported_formats = _UNSUPPORTED_FORMATS | dict.fromkeys(_CODECS, "compressed twice")
    if format_name := _match_signature(unsupported_formats, head):
        raise file.make_unsupported_error(format_name)
    text = head.decode(settings.encoding, "replace").encode()
    if is_jsonl(text):
        return "jsonl"
    if settings.columns or settings.delimiter:
        return "csv"
    lines = [line for line in text.splitlines()[:5] if line.strip()]
    if lines and all(re.match(_VOWPAL_WABBIT, line) for line in lines):
        raise file.make_unsupported_error("Vowpal Wabbit text")
    if is_libffm(head):
        return "libffm"
    return "libsvm" if is_libsvm(head) else "csv"


def _match_signature(names_by_pattern: dict[bytes, str], head: bytes) -> str | None:
    """Returns the name of the first pattern that matches the start of `head`."""
    matches = (name for pattern, name in names_by_pattern.items() if re.match(pattern, head))
    return next(matches, None)
