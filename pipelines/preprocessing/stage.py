"""Stages decoded rows as scratch blocks, which later steps reread.

Rereading a block costs a small fraction of parsing it again, works in parallel whatever the input
was, and spares a runner from holding every row while the vocabularies are counted.
"""

import collections
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.transforms.window import GlobalWindows

from ffm_model.config.schema import Schema
from ffm_model.config.tables import TableStatistics
from ffm_model.decoding.decode import DecodeOptions, decode_block
from ffm_model.decoding.row_errors import RowErrors
from ffm_model.storage import files
from pipelines.preprocessing import totals
from pipelines.preprocessing.features.row_independence import check_row_independence
from pipelines.preprocessing.parts import Part, join_small_parts
from pipelines.readers.read import BlockPosition, ReadBlock
from pipelines.readers.row_statistics import ImpressionTotals, RowStatistics
from pipelines.readers.rows import BATCH_ROWS, increment_row_counters, read_batch
from pipelines.runtime.scratch import Scratch, load_block, save_batch, save_block, serialize_batch

REJECTED = "rejected"


class StagedBlock(NamedTuple):
    """A scratch file that holds the usable rows of one block, and the statistics of all its rows.

    `summaries` are those of the columns in which a file could have a total.
    """

    position: BlockPosition
    path: str
    num_bytes: int
    statistics: RowStatistics
    summaries: tuple[totals.ColumnSummary, ...] = ()


class StagedTables(NamedTuple):
    """The latest tables of joins and aggregates, and their statistics by `directory_name`."""

    directory: str
    statistics: dict[str, TableStatistics]


class StagedDataset(NamedTuple):
    """Parts to make records from, the statistics of their rows, and any tables to export."""

    parts: list[Part]
    statistics: RowStatistics
    tables: StagedTables | None = None


@dataclasses.dataclass
class StageFn(beam.DoFn):
    """Stages ReadBlocks, dicts, Rows or RecordBatches. Rejected rows go to the tag REJECTED too."""

    scratch: Scratch
    request: DecodeOptions
    rejected_dir: str
    name: str = "rows"

    def start_bundle(self) -> None:
        self._buffer: list[Any] = []

    def process(self, element: Any, *_wait_for: Any) -> Iterator[Any]:
        """Any side inputs only delay this step until they have been computed."""
        with self.scratch.record_errors():
            if isinstance(element, ReadBlock):
                yield from self._stage(element)
            elif isinstance(element, pa.RecordBatch):
                yield from self._stage_batch(element)
            else:
                self._buffer.append(element)
                if len(self._buffer) >= BATCH_ROWS:
                    yield from self.finish_bundle()

    def finish_bundle(self) -> Iterator[Any]:
        rows = self._buffer
        self._buffer = []
        with self.scratch.record_errors():
            staged = list(self._stage_batch(rows)) if rows else []
        for output in staged:
            if isinstance(output, StagedBlock):
                yield GlobalWindows.windowed_value(output)
            else:
                yield beam.pvalue.TaggedOutput(REJECTED, GlobalWindows.windowed_value(output.value))

    def _stage_batch(self, batch: Any) -> Iterator[Any]:
        for raw in read_batch(batch, self.request):
            # A PCollection has no order, so blocks are named and ordered by their contents.
            data = serialize_batch(pa.record_batch(raw.columns))
            digest = hashlib.blake2b(data, digest_size=7, person=self.name.encode()).digest()
            position = BlockPosition(0, 0, int.from_bytes(digest))
            yield from self._stage(
                ReadBlock(position, self.name, raw, decode_block(raw, self.request))
            )

    def _stage(self, read: ReadBlock) -> Iterator[Any]:
        _reject_subtotals(read, self.request.schema)
        statistics = read.compute_statistics()
        name = str(read.position)
        increment_row_counters(statistics.read, statistics.reasons.total())
        if rejects := read.get_rejected_rows():
            _write_rejects(self.rejected_dir, name, rejects)
            yield from (beam.pvalue.TaggedOutput(REJECTED, reject) for reject in rejects)
        check_row_independence(read.decoded.block, self.request.schema)
        batch = read.decoded.block.to_arrow()
        path = save_batch(self.scratch.get_path(f"block-{name}"), batch)
        summaries = _summarize_columns(read, self.request.schema)
        yield StagedBlock(read.position, path, batch.get_total_buffer_size(), statistics, summaries)


def _make_row_errors(
    read: ReadBlock, indices: list[int], reason: str, values: np.ndarray
) -> RowErrors:
    """Returns row errors for some of a block's usable rows, given the `values` of all of those."""
    usable_rows = np.flatnonzero(read.decoded.errors.usable)
    row_errors = RowErrors(len(read.raw.lines))
    raw_values = np.zeros(len(read.raw.lines))
    raw_values[usable_rows] = values
    is_rejected = np.isin(np.arange(len(raw_values)), usable_rows[indices])
    row_errors.reject_rows(is_rejected, reason, pa.array(raw_values))
    return row_errors


def _reject_subtotals(read: ReadBlock, schema: Schema) -> None:
    for column, values in totals.get_summed_columns(read.decoded.block, schema).items():
        if indices := totals.find_subtotals(values):
            reason = f"the row is a subtotal: {column!r} is the sum of the rows above it"
            read.decoded.merge_errors(_make_row_errors(read, indices, reason, values))
            return


def _summarize_columns(read: ReadBlock, schema: Schema) -> tuple[totals.ColumnSummary, ...]:
    """Summarizes each summed column while the text of its largest row is still available."""
    if not len(read.decoded.block):
        return ()
    summaries = []
    for column, values in totals.get_summed_columns(read.decoded.block, schema).items():
        summary = totals.summarize_column(values)
        if totals.may_hold_total(values, summary):
            reason = f"the row is a total: {column!r} is the sum of the file's other rows"
            row_errors = _make_row_errors(read, [summary.largest_index], reason, values)
            decoded = dataclasses.replace(read.decoded, errors=row_errors)
            [reject] = dataclasses.replace(read, decoded=decoded).get_rejected_rows()
            summary = summary._replace(reject=reject)
        summaries.append(summary)
    return tuple(summaries)


def reject_total_rows(
    blocks: Iterable[StagedBlock], rejected_dir: str
) -> tuple[list[StagedBlock], list[dict[str, Any]]]:
    """Returns the blocks without each file's total row, if it has one, and those rows."""
    kept_blocks = []
    rejects = []
    ordered_blocks = sorted(blocks, key=lambda staged: staged.position)
    for _, group in itertools.groupby(ordered_blocks, lambda staged: staged.position.file):
        file_blocks = list(group)
        if total := _find_total_row(file_blocks):
            staged, row_index, reject = total
            file_blocks[file_blocks.index(staged)] = _remove_row(staged, row_index, reject)
            _write_rejects(rejected_dir, f"{staged.position}-total", [reject])
            rejects.append(reject)
        kept_blocks += file_blocks
    return kept_blocks, rejects


def _find_total_row(
    file_blocks: list[StagedBlock],
) -> tuple[StagedBlock, int, dict[str, Any]] | None:
    """Returns the block of a file's total row, the row's index in it, and its report."""
    rejected_count = sum(staged.statistics.reasons.total() for staged in file_blocks)
    blocks = [staged for staged in file_blocks if staged.summaries]
    for summaries in zip(*(staged.summaries for staged in blocks), strict=True):
        last_index = blocks[-1].statistics.get_row_counts().used - 1
        block_index = totals.find_total_block(summaries, last_index, rejected_count)
        if block_index is not None and (reject := summaries[block_index].reject):
            return blocks[block_index], summaries[block_index].largest_index, reject
    return None


def _remove_row(staged: StagedBlock, row_index: int, reject: dict[str, Any]) -> StagedBlock:
    """Writes a copy of a block without one row. A retry still finds the original."""
    block = load_block(staged.path)
    block = block.take(np.delete(np.arange(len(block)), row_index))
    rejection = RowStatistics(reasons=collections.Counter([reject["reason"]]), examples=[reject])
    statistics = dataclasses.replace(
        RowStatistics.merge([staged.statistics, rejection]),
        totals=ImpressionTotals.from_block(block),
    )
    path = save_block(f"{staged.path}-without-total", block)
    return staged._replace(path=path, statistics=statistics, summaries=())


def _write_rejects(directory: str, name: str, rejects: list[dict[str, Any]]) -> None:
    files.write(
        files.join(files.make_directory(directory), f"{name}.jsonl"), to_json_lines(rejects)
    )


def to_json_lines(rejects: Iterable[dict[str, Any]]) -> bytes:
    """Returns rejected rows, one JSON object a line."""
    lines = (json.dumps(reject, ensure_ascii=False) + "\n" for reject in rejects)
    return "".join(lines).encode(errors="backslashreplace")


def assign_ordinals(
    blocks: Iterable[StagedBlock], first_ordinal: int = 0, **part_options: Any
) -> list[Part]:
    """Numbers the rows of blocks in input order, leaving out blocks that have none."""
    parts = []
    for staged in sorted(blocks, key=lambda staged: staged.position):
        if rows := staged.statistics.get_row_counts().used:
            parts.append(
                Part((staged.path,), staged.num_bytes, rows, first_ordinal, **part_options)
            )
            first_ordinal += rows
    return join_small_parts(parts)
