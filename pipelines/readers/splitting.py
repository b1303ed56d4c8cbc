"""Splits a file into spans of complete rows, so that several workers can read it.

There are three steps: `split_file`, then `scan_span` on each span in parallel, then `align_spans`.

A local file is scanned in full, which gives each span its absolute line number. A full scan would
download a remote object twice, so an object is only searched for a row start near each split
point, and its spans number their lines from their first byte.
"""

from typing import Any

from ffm_model.storage import files
from pipelines.readers.sources.base import Source, Span

_OBJECT_SPAN_BYTES = 256 << 20


def split_file(source: Source) -> list[Span]:
    """Returns unaligned spans, without reading the file."""
    if not _is_splittable_object(source):
        return source.get_unaligned_spans()
    full_span = source.get_full_span()
    size = full_span.stop - full_span.start
    span_count = max(1, round(size / _OBJECT_SPAN_BYTES))
    starts = [full_span.start + size * index // span_count for index in range(span_count)]
    return list(map(Span, starts, [*starts[1:], full_span.stop]))


def scan_span(source: Source, span: Span) -> Any:
    """Scans an unaligned span for row boundaries. Only `align_spans` interprets the result."""
    if not _is_splittable_object(source):
        return source.scan_boundaries(span)
    return source.find_row_start(span.start) if span.start > source.get_full_span().start else None


def align_spans(source: Source, scans: list[Any]) -> list[Span]:
    """Returns spans of complete rows, given the result of `scan_span` for each span in order."""
    if not _is_splittable_object(source):
        return source.align_spans(scans)
    full_span = source.get_full_span()
    spans = [full_span]
    for start in sorted(set(scans) - {None, full_span.stop}):
        spans[-1] = spans[-1]._replace(stop=start)
        spans.append(Span(start, full_span.stop, origin=start))
    return spans


def _is_splittable_object(source: Source) -> bool:
    return source.can_find_row_start and not files.is_local(source.file.path)
