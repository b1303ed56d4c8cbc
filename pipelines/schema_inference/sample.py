"""Lists the columns of every input file, and samples rows in which each column has values."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ffm_model.config.errors import FfmError
from ffm_model.config.limits import MAX_FIELDS
from ffm_model.config.sections import Input, normalize_name
from ffm_model.decoding.raw import ColumnSelection, RawBlock, find_columns
from ffm_model.decoding.row_errors import RowErrors
from pipelines.readers.sources.base import InputFile, Source
from pipelines.readers.sources.catalog import detect_format, open_files, open_source, open_sources
from pipelines.readers.sources.dialect import Sniffer
from pipelines.schema_inference.column_sample import SAMPLE_ROWS, ColumnSample

# How much JSON is searched for keys that the first rows lack, and how many rows for their values.
_MAX_SCAN_BYTES = 1 << 30
_MAX_SEARCH_ROWS = 5_000_000
_PARTITIONS_TO_SAMPLE = 16
_MAX_UNREADABLE_FRACTION = 0.01

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class InputSample:
    """Some rows, and the `settings` that read them.

    Attributes:
        names: Every column, in order.
        label: The label, as the files spell it.
        columns: The values of each column that can be read.
        unusable: Why each of the others cannot be read.
        absent_from: The paths of the files that lack a column, for each that some files lack.
    """

    settings: Input
    names: list[str]
    label: str
    columns: dict[str, ColumnSample] = dataclasses.field(default_factory=dict)
    unusable: dict[str, str] = dataclasses.field(default_factory=dict)
    absent_from: dict[str, list[str]] = dataclasses.field(default_factory=dict)


def read_sample(
    files: list[InputFile], file_format: str, label: str, settings: Input
) -> InputSample:
    """Reads the first rows, and then the blocks that have a new label or a new column."""
    label, settings = _infer_layout(
        detect_format(files[0], settings)[0], file_format, label, settings
    )
    sources = _open_with_names(files, file_format, label, settings)
    first_names = {name for source in sources[:1] for name in source.names}
    _discover_names(sources)
    sample = _collect_names(sources, label, settings)
    late_names = {name for name in sample.names if name not in first_names}
    blocks = _read_blocks(sources, sample, late_names, file_format)
    if sample.label in sample.unusable:
        reason = sample.unusable[sample.label]
        raise FfmError(f"The label {sample.label!r} cannot be read: {reason}.")
    if not blocks:
        raise FfmError("The files hold no rows. Check that they are complete.")
    sample.columns = {
        name: ColumnSample.concatenate(column_blocks)
        for name, column_blocks in blocks.items()
        if name not in sample.unusable
    }
    return sample


def _infer_layout(
    file: InputFile, file_format: str, label: str, settings: Input
) -> tuple[str, Input]:
    """Returns the label and settings for text that has escaped quotes or no header."""
    if file_format != "csv":
        return label, settings
    sniffer = Sniffer(file, settings)
    if sniffer.has_escaped_quotes:
        settings = settings.model_copy(update={"backslash": True})
        sniffer = Sniffer(file, settings)
    if settings.columns or not label.isdigit():
        return label, settings
    first_row = sniffer.rows_by_delimiter[sniffer.likely_delimiter][0].cells
    if first_row == list(map(str, range(len(first_row)))):  # The header of an unnamed pandas frame.
        return label, settings
    names = tuple(f"column_{index + 1}" for index in range(sniffer.likely_column_count))
    return f"column_{label}", settings.model_copy(update={"columns": names})


def _open_with_names(
    files: Sequence[InputFile], file_format: str, label: str, settings: Input
) -> list[Source]:
    """Opens every file that has columns, given that each has the label."""
    selection = ColumnSelection([label], label=[label])
    try:
        open_source(files[0], settings, selection)
    except FfmError as error:
        if file_format != "csv":
            raise
        hint = "For a file with no header, give --label a column's number, or add --columns."
        raise FfmError(f"{error} {hint}") from None
    return [source for source in open_files(files, settings, selection) if source.names]


def _discover_names(sources: Sequence[Source]) -> None:
    block_sizes = itertools.chain.from_iterable(source.discover_names() for source in sources)
    if any(total > _MAX_SCAN_BYTES for total in itertools.accumulate(block_sizes)):
        _log.warning(
            "Keys were listed from the first %d GiB and the first rows of each file. Add any that "
            "only later rows have.",
            _MAX_SCAN_BYTES >> 30,
        )


def _list_names(source: Source) -> list[str]:
    names = [name.strip() for name in source.names]
    if not names[-1]:  # A trailing delimiter in the header does not add a column.
        names.pop()
    return names + [name for name in source.file.partition if name not in names]


def _collect_names(sources: Sequence[Source], label: str, settings: Input) -> InputSample:
    """Merges the files' columns. Spellings that readers would match are one column."""
    if not sources:
        raise FfmError("The files hold no rows. Check that they are complete.")
    names: dict[str, None] = {}
    folded_names: set[str] = set()
    unusable: dict[str, str] = {}
    for source in sources:
        counts = collections.Counter(_list_names(source))
        for name, count in counts.items():
            if not name:
                unusable[name] = "it has no name"
            elif count > 1:
                unusable[name] = f"{count} columns have this name"
        # Names that differ only in case are distinct in a header, but not among JSON keys.
        groups = [[name] for name in counts] if source.sparse else [list(counts)]
        for group in groups:
            names.update((name, None) for name in group if normalize_name(name) not in folded_names)
            folded_names.update(map(normalize_name, group))
    if len(names) > MAX_FIELDS + 1:
        raise FfmError(f"{len(names):,} columns are over the limit of {MAX_FIELDS:,} fields.")
    ordered = list(names)
    label = ordered[find_columns(ColumnSelection([label]), ordered, sources[0].file.path)[label]]
    sample = InputSample(settings, ordered, label, unusable=unusable)
    folded_by_name = {name: normalize_name(name) for name in ordered}
    for source in sources:
        present = set(map(normalize_name, _list_names(source)))
        for name, folded in folded_by_name.items():
            if folded not in present:
                sample.absent_from.setdefault(name, []).append(source.file.path)
    return sample


def _read_blocks(
    sources: Sequence[Source], sample: InputSample, late_names: set[str], file_format: str
) -> dict[str, list[ColumnSample]]:
    """Returns each column's sampled blocks. The first rows may lack the `late_names`."""
    blocks: dict[str, list[ColumnSample]] = collections.defaultdict(list)
    classes: set[str] = set()
    pending = late_names - sample.unusable.keys()
    sampled_rows = 0
    searched_rows = 0

    def convert_column(name: str, raw: RawBlock) -> ColumnSample:
        separator = blocks[name][-1].separator if blocks.get(name) else None
        return _convert_column(sample, name, raw, file_format, separator)

    def needs_rows(source: Source) -> bool:
        if sampled_rows < SAMPLE_ROWS or len(classes) < 2:  # The rows may be sorted by label.
            return True
        return searched_rows < _MAX_SEARCH_ROWS and any(map(source.is_known_column, pending))

    for source in filter(needs_rows, _interleave_partitions(sources)):
        for raw in _read_file(source.file, sample, len(sources)):
            searched_rows += len(raw.lines)
            new_classes = set(convert_column(sample.label, raw).values.to_pylist()) - classes
            is_complete = sampled_rows >= SAMPLE_ROWS
            filled = {name for name in pending if len(convert_column(name, raw).values)}
            if not is_complete or filled or (new_classes and len(classes) < 2):
                for name in sample.names:
                    if name not in sample.unusable:
                        blocks[name].append(convert_column(name, raw))
                sampled_rows += len(raw.lines)
                classes |= new_classes
            pending -= filled | sample.unusable.keys()
            if sample.label in sample.unusable:
                return blocks
            if not needs_rows(source):
                break
    return blocks


def _interleave_partitions(sources: Sequence[Source]) -> list[Source]:
    """Each partition directory has one value, so the first files are taken at even strides."""
    step = max(1, len(sources) // _PARTITIONS_TO_SAMPLE) if sources[0].file.partition else 1
    return [source for start in range(step) for source in sources[start::step]]


def _read_file(file: InputFile, sample: InputSample, file_count: int) -> Iterator[RawBlock]:
    """Yields a file's blocks, or only its quota of rows if it is one of many partitions."""
    names = [name for name in sample.names if name not in sample.unusable]
    selection = ColumnSelection(names, label=[sample.label], optional=frozenset(names))
    for source in open_sources([file], sample.settings, selection):
        for raw in source.read_with_partitions(source.get_full_span(), selection):
            if file.partition and file_count > 1:
                row_count = SAMPLE_ROWS // min(_PARTITIONS_TO_SAMPLE, file_count)
                columns = {name: column[:row_count] for name, column in raw.columns.items()}
                yield RawBlock(columns, raw.lines[:row_count], raw.get_row_texts)
                return
            yield raw


def _convert_column(
    sample: InputSample, name: str, raw: RawBlock, file_format: str, separator: str | None
) -> ColumnSample:
    """Converts one block of a column, or records in `sample` why it is unusable."""
    row_count = len(raw.lines)
    array = raw.columns.get(name, pa.nulls(row_count))
    row_errors = RowErrors(row_count)
    try:
        column = ColumnSample.from_array(array, name, row_errors, separator)
    except (FfmError, pa.ArrowException) as error:
        if pa.types.is_map(array.type):
            sample.unusable[name] = f"it holds {array.type!s:.60}; name a key, as in {name}.KEY"
        else:
            sample.unusable[name] = str(error).rstrip(".")
        return ColumnSample(pa.repeat("", row_count))
    if np.mean(~row_errors.usable) > _MAX_UNREADABLE_FRACTION:
        reason = row_errors.reasons[~row_errors.usable][0]
        if "UTF-8" in reason:
            if file_format == "csv":
                raise FfmError(f"{reason}. Here, give the encoding with --encoding.")
            reason = "it holds bytes, not text; store them as hex"
        sample.unusable[name] = reason
    return column
