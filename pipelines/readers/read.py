"""Reads and decodes input files in Beam."""

import collections
import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np

from ffm_model.config.errors import FfmError
from ffm_model.decoding.decode import DecodeOptions, DecodeResult, decode_block
from ffm_model.decoding.raw import RawBlock
from ffm_model.progress import progress
from pipelines.readers import splitting
from pipelines.readers.row_statistics import MAX_EXAMPLES, ImpressionTotals, RowStatistics
from pipelines.readers.sources.base import Source, Span
from pipelines.readers.sources.catalog import AnySource
from pipelines.runtime.beam_internals import disable_size_sampling
from pipelines.runtime.elements import DistributeItems
from pipelines.runtime.scratch import Scratch

# A span and its source, keyed by the file's index in the input.
_KeyedSpan = tuple[int, tuple[Source, Span]]
# An unaligned span, its source and the result of its boundary scan.
_ScannedSpan = tuple[Span, Source, Any]

_MIN_BYTES_TO_CHECK_FIRST_ROWS = 100 << 20


class BlockPosition(NamedTuple):
    """A block's sort key in input order: its file's index, its span's origin and its first line."""

    file: int
    origin: int
    line: int

    def __str__(self) -> str:
        return f"{self.file:05}-{self.origin:013}-{self.line:012}"


@dataclasses.dataclass
class ReadBlock:
    """Consecutive rows of the file at `path`, before and after decoding."""

    position: BlockPosition
    path: str
    raw: RawBlock
    decoded: DecodeResult

    def get_rejected_rows(self, max_count: int | None = None) -> list[dict[str, Any]]:
        """Returns each rejected row's file, line, reason, invalid value and text."""
        errors = self.decoded.errors
        indices = np.flatnonzero(~errors.usable)[:max_count]
        rows = zip(
            self.raw.lines[indices].tolist(),
            errors.reasons[indices],
            errors.values[indices],
            self.raw.get_row_texts(indices),
            strict=True,
        )
        origin = {"from_byte": self.position.origin} if self.position.origin else {}
        return [
            {"file": self.path, "line": line, "reason": reason, "value": value, "text": text}
            | origin
            for line, reason, value, text in rows
        ]

    def compute_statistics(self) -> RowStatistics:
        """Returns the block's row statistics."""
        errors = self.decoded.errors
        return RowStatistics(
            read=len(errors.usable),
            reasons=collections.Counter(errors.reasons[~errors.usable]),
            examples=self.get_rejected_rows(MAX_EXAMPLES),
            negatives={(self.path, label) for label in self.decoded.negatives},
            totals=ImpressionTotals.from_block(self.decoded.block),
            coverage_counts=self.decoded.coverage_counts,
        )


class ReadFiles(beam.PTransform):
    """Reads `sources` as ReadBlocks, splitting large files between workers.

    A ReadBlock is slow to serialize, so the next step should be a ParDo that fuses with this one.
    """

    def __init__(
        self,
        scratch: Scratch,
        sources: Sequence[Source],
        request: DecodeOptions,
        first_file_index: int = 0,
    ) -> None:
        super().__init__()
        self._scratch = scratch
        self._request = request
        self._first_file_index = first_file_index
        self._sources = scratch.create_value(list(sources), list[AnySource])
        self._has_split_files = any(len(splitting.split_file(source)) > 1 for source in sources)

    def expand(self, pipeline: beam.Pipeline) -> beam.PCollection:
        scratch = self._scratch
        spans = (
            pipeline
            | "Sources" >> self._sources
            | "SplitFiles" >> scratch.map(_split_files, self._first_file_index)
            | DistributeItems()
        )
        if self._has_split_files:
            spans = (
                spans
                | "ScanBoundaries" >> scratch.map(_scan_span)
                | beam.GroupByKey()
                | "AlignSpans" >> scratch.flat_map(_align_spans)
                | beam.Reshuffle()
            )
        return disable_size_sampling(spans | "Decode" >> scratch.flat_map(read_span, self._request))


def read_span(keyed_span: _KeyedSpan, request: DecodeOptions) -> Iterator[ReadBlock]:
    """Reads and decodes one aligned span, given as `(file_index, (source, span))`."""
    file_index, (source, span) = keyed_span
    try:
        for raw in source.read_with_partitions(span, request.selection):
            position = BlockPosition(file_index, span.origin, int(raw.lines[0]))
            yield ReadBlock(position, source.file.path, raw, decode_block(raw, request))
            progress.add(len(raw.lines))
    except FfmError as error:
        if span.origin:
            error.args = (f"{error} Lines and records are counted from byte {span.origin:,}.",)
        raise


def check_first_rows(sources: Sequence[Source], request: DecodeOptions) -> None:
    """Fails a large job early if its first, middle and last files start with no usable row."""
    if sum(source.file.size for source in sources) < _MIN_BYTES_TO_CHECK_FIRST_ROWS:
        return
    statistics = []
    for index in {0, len(sources) // 2, len(sources) - 1}:
        source = sources[index]
        for block in itertools.islice(read_span((0, (source, source.get_full_span())), request), 1):
            if len(block.decoded.block):
                return
            statistics.append(block.compute_statistics())
    if statistics:
        reasons = RowStatistics.merge(statistics).describe_rejected_rows()
        raise FfmError(f"None of the first rows can be used, so the rest were not read.{reasons}")


def _split_files(sources: list[Source], first_file_index: int) -> list[_KeyedSpan]:
    return [
        (file_index, (source, span))
        for file_index, source in enumerate(sources, first_file_index)
        for span in splitting.split_file(source)
    ]


def _scan_span(keyed_span: _KeyedSpan) -> tuple[int, _ScannedSpan]:
    file_index, (source, span) = keyed_span
    return file_index, (span, source, splitting.scan_span(source, span))


def _align_spans(group: tuple[int, Iterable[_ScannedSpan]]) -> Iterator[_KeyedSpan]:
    file_index, scanned_spans = group
    _, sources, scans = zip(*sorted(scanned_spans, key=operator.itemgetter(0)), strict=True)
    for span in splitting.align_spans(sources[0], list(scans)):
        yield file_index, (sources[0], span)
