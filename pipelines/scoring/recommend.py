"""`ffm recommend`: the best items of a catalog for each context row."""

import dataclasses
import logging
import os
import posixpath
from collections.abc import Sequence
from typing import NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsSingleton

from ffm_model.config.base import PathLike
from ffm_model.config.errors import FfmError
from ffm_model.config.limits import MAX_TOP
from ffm_model.config.manifest import RowCounts
from ffm_model.decoding.frames import Frame, is_frame
from ffm_model.inference.predictor import REASON, Predictor, check_kept_columns
from ffm_model.models.tasks.base import create_task
from ffm_model.storage import files
from ffm_model.storage.versions import find_model, read_model_info
from pipelines.readers.listing import Patterns, match_files
from pipelines.readers.read import BlockPosition, ReadBlock
from pipelines.readers.row_statistics import RowStatistics
from pipelines.readers.spill import InputData, spill_if_frame
from pipelines.runtime.elements import CollectToList
from pipelines.runtime.jobs import JobLauncher
from pipelines.runtime.runner import Runner
from pipelines.runtime.scratch import Scratch
from pipelines.scoring.catalog import CatalogStager, check_has_items
from pipelines.scoring.exclusions import ExclusionKey
from pipelines.scoring.files import FilesToScore
from pipelines.scoring.output import ScoreWriter, check_output
from pipelines.scoring.recommend_columns import InputColumns, SideColumns
from pipelines.scoring.result_frame import read_result_frame
from pipelines.scoring.top import StagedCatalog

_RANK = "rank"
_ALL_EXCLUDED = "every item is excluded"
_MAX_PART_ROWS = 1 << 18
_MAX_PART_CONTEXTS = 8192

_log = logging.getLogger(__name__)


def recommend(
    model: PathLike,
    input: InputData,
    catalog: InputData,
    output: PathLike | None = None,
    top: int = 10,
    exclude: InputData | None = None,
    keep: Sequence[str] = (),
    key: str | Sequence[str] = (),
    *,
    beam_args: Sequence[str] = (),
) -> RowCounts | Frame:
    """Writes or returns the `top` items for each context, in input order and by rank.

    No item appears twice for a context, and tied items keep the catalog's order. A context that
    gets no item has one row, with the `reason`.

    Args:
        model: A SavedModel, a run or a store, whose schema marks some fields `candidate`.
        input: The contexts, which have the other columns: paths, patterns, directories or a frame.
        catalog: The items, which have the candidate columns.
        output: The file to write: `.parquet`, `.tsv`, or otherwise CSV. A frame of contexts
            needs none.
        top: The number of items for each context.
        exclude: Pairs of a context and an item to leave out, such as a history of clicks.
        keep: The columns to copy from the contexts and the items. By default, all of them.
        key: The columns that identify a context and an item. For a side of which it names no
            column, they are inferred and logged.
        beam_args: Beam's command-line options.

    Returns:
        The counts of the context rows or, without `output`, a frame of the type of `input`.

    Raises:
        FfmError: A path or pattern in `exclude` has rows, and none of them matches a pair.

    Example:
        >>> recommend("run", "users.csv", "items.csv", "top.csv", top=5, exclude="seen.csv")
    """
    runner = Runner(beam_args)
    if output is not None:
        return _write_recommendations(
            runner, model, input, catalog, output, top, exclude, keep, key
        )
    if not is_frame(input):
        raise FfmError("The input is not a frame, so `output` is required. Name the file to write.")
    with JobLauncher.open(runner.temp_location, runner) as jobs:
        path = jobs.scratch.get_path("recommendations.parquet")
        _write_recommendations(runner, model, input, catalog, path, top, exclude, keep, key)
        return read_result_frame(path, input, catalog)


def _write_recommendations(
    runner: Runner,
    model: PathLike,
    input: InputData,
    catalog: InputData,
    output: PathLike,
    top: int,
    exclude: InputData | None,
    keep: Sequence[str],
    key: str | Sequence[str],
) -> RowCounts:
    model_path = find_model(model)
    info = read_model_info(model_path)
    check_has_items(info)
    if not 1 <= top <= MAX_TOP:
        raise FfmError(f"--top is {top}. Make it from 1 to {MAX_TOP:,}.")
    score_name = create_task(info.data_schema).output_name
    with (
        spill_if_frame(input, runner.temp_location) as context_patterns,
        spill_if_frame(catalog, runner.temp_location) as catalog_patterns,
        spill_if_frame(
            [] if exclude is None else exclude, runner.temp_location
        ) as exclusion_patterns,
    ):
        columns = InputColumns(info, match_files(context_patterns), match_files(catalog_patterns))
        output_columns = _choose_output_columns(columns, keep, score_name)
        named_key = columns.split_by_side([key] if isinstance(key, str) else key, "--key")
        exclusion_files = match_files(exclusion_patterns)
        exclusion_key = None
        if exclusion_files:
            exclusion_key = columns.choose_exclusion_key(exclusion_files, named_key)
        contexts = FilesToScore(
            runner,
            [model_path],
            context_patterns,
            includes_label=False,
            excluded_columns=frozenset(info.data_schema.candidate_columns),
            keep_if_present=output_columns.contexts
            + (exclusion_key.contexts if exclusion_key else []),
        )
        paths = [file.path for file in (*contexts.files, *columns.catalog_files, *exclusion_files)]
        runner.check_paths(paths)
        output = check_output(files.normalize(output), paths, shards=False)
        header = [*output_columns.contexts, *output_columns.items, _RANK]
        writer = ScoreWriter(posixpath.splitext(output)[1].lower(), header, score_name)
        catalog_key = named_key.items or columns.choose_catalog_key()
        _log.info("Items are identified by %s.", ", ".join(map(repr, catalog_key)))

        with JobLauncher.open(posixpath.dirname(output), runner) as jobs:
            stager = CatalogStager(
                jobs.scratch,
                info,
                columns.catalog,
                catalog_key,
                exclusion_key,
                output_columns.items,
            )
            job = _RecommendationJob(jobs.scratch, writer, output_columns, top)
            blocks, exclusion_paths = jobs.run(
                "recommending",
                lambda pipeline: job.build(
                    pipeline,
                    contexts,
                    stager.build(pipeline, columns.catalog_files, exclusion_files),
                ),
                tuple[list[_WrittenBlock], list[str]],
            )
            statistics = RowStatistics.merge(block.statistics for block in blocks)
            if not statistics.get_row_counts().used:
                statistics.check_usable(
                    "context", 1
                )  # Raises, with the reasons for the rejections.
            if exclusion_key:
                _check_matches(exclusion_patterns, set(exclusion_paths), blocks, exclusion_key)
            writer.concatenate_parts([path for block in blocks for path in block.paths], output)
    _log_outcome(statistics, sum(block.exhausted_count for block in blocks))
    return statistics.get_row_counts()


def _log_outcome(statistics: RowStatistics, exhausted_count: int) -> None:
    _log.info("Found the best items of %s contexts.", f"{statistics.get_row_counts().used:,}")
    if statistics.reasons:
        _log.warning(
            "%s have none.%s",
            f"{statistics.reasons.total():,}",
            statistics.describe_rejected_rows(),
        )
    if exhausted_count:
        _log.warning("%s contexts have no item, since %s.", f"{exhausted_count:,}", _ALL_EXCLUDED)


def _choose_output_columns(
    columns: InputColumns, keep: Sequence[str], score_name: str
) -> SideColumns:
    names = check_kept_columns(keep, score_name)
    if _RANK in names:
        raise FfmError(f"The output has its own {_RANK!r} column, so it cannot be kept.")
    if not names:
        all_names = [*columns.sides.contexts, *columns.sides.items]
        names = [name for name in all_names if name not in (_RANK, score_name, REASON)]
    return columns.split_by_side(names, "--keep")


class _WrittenBlock(NamedTuple):
    """The output parts for one block of contexts, and what the exclusions removed from them.

    Attributes:
        excluded_count: The number of pairs removed.
        exhausted_count: The number of contexts for which that left no item.
        matched_paths: The exclusion files that held those pairs.
    """

    position: BlockPosition
    paths: list[str]
    statistics: RowStatistics
    excluded_count: int
    exhausted_count: int
    matched_paths: list[str]


def _check_matches(
    patterns: Patterns,
    nonempty_paths: set[str],
    blocks: list[_WrittenBlock],
    key: ExclusionKey,
) -> None:
    """Logs the match count, and raises if a pattern's files have rows but match no pair."""
    excluded_count = sum(block.excluded_count for block in blocks)
    _log.info("The exclusions match %s pairs on the columns %s.", f"{excluded_count:,}", key)
    matched_paths = {path for block in blocks for path in block.matched_paths}
    for pattern in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        paths = {file.path for file in match_files(pattern)}
        if paths & nonempty_paths and not paths & matched_paths:
            raise FfmError(
                f"The exclusions in {pattern} match no pair of a context and an item on the "
                f"columns {key}. Check that these have the same values as in the input and the "
                "catalog, or name the identity columns with --key. If nothing should be "
                "excluded, leave it out of --exclude."
            )


@dataclasses.dataclass(frozen=True)
class _RecommendationJob:
    """Ranks the items for each block of contexts."""

    scratch: Scratch
    writer: ScoreWriter
    output_columns: SideColumns
    top: int

    def build(
        self, pipeline: beam.Pipeline, contexts: FilesToScore, catalog: AsSingleton
    ) -> beam.PCollection:
        scratch = self.scratch
        return (
            pipeline
            | contexts.score_blocks(scratch, self._write_block, catalog)
            | CollectToList()
            | "CollectResults" >> scratch.map(_collect_results, catalog)
        )

    def _write_block(
        self, predictors: list[Predictor], read: ReadBlock, catalog: StagedCatalog
    ) -> _WrittenBlock:
        """Writes a block's contexts in parts. One with no item gets a row with the reason."""
        decoded = read.decoded
        is_usable = decoded.errors.usable
        block_indices = np.cumsum(is_usable) - 1
        reasons = decoded.errors.reasons.copy()
        paths = []
        excluded_count = 0
        matched_paths: set[str] = set()
        contexts_per_part = min(_MAX_PART_CONTEXTS, _MAX_PART_ROWS // self.top)
        for start in range(0, len(is_usable), contexts_per_part):
            rows = np.arange(start, min(start + contexts_per_part, len(is_usable)))
            usable_rows = rows[is_usable[rows]]
            contexts = decoded.block.take(block_indices[usable_rows])
            best = catalog.find_top_items(
                predictors[0], contexts, self.top, self.output_columns.items
            )
            excluded_count += best.excluded_count
            matched_paths |= best.matched_paths

            pair_rows = usable_rows[best.context_rows]
            rows_without_items = np.setdiff1d(rows, pair_rows)
            reasons[rows_without_items[is_usable[rows_without_items]]] = _ALL_EXCLUDED
            output_rows = np.concatenate([pair_rows, rows_without_items])
            order = np.argsort(output_rows, kind="stable")
            output_rows = output_rows[order]
            pair_indices = pa.array(order, mask=order >= len(pair_rows))
            pair_columns = [*best.item_columns, best.ranks, best.scores]
            columns = [
                *(decoded.kept[name].take(output_rows) for name in self.output_columns.contexts),
                *(column.take(pair_indices) for column in pair_columns),
                pa.array(reasons[output_rows], pa.string()).dictionary_encode(),
            ]
            part_name = f"{read.position}-{start:09}"
            paths.append(self.writer.write_part(self.scratch.directory, part_name, columns))
        exhausted_count = int(np.count_nonzero(reasons == _ALL_EXCLUDED))
        return _WrittenBlock(
            read.position,
            paths,
            read.compute_statistics(),
            excluded_count,
            exhausted_count,
            [*matched_paths],
        )


def _collect_results(
    blocks: list[_WrittenBlock], catalog: StagedCatalog
) -> tuple[list[_WrittenBlock], list[str]]:
    """Returns the blocks in input order, and the exclusion files that have rows."""
    exclusion_paths = {part.source_path for part in catalog.exclusions}
    return sorted(blocks, key=lambda block: block.position), sorted(exclusion_paths)
