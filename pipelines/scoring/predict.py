"""`ffm predict`: one score for each input row, in input order."""

import functools
import logging
import posixpath
from collections.abc import Sequence
from typing import overload

from ffm_model.config.base import PathLike
from ffm_model.config.errors import FfmError
from ffm_model.config.manifest import RowCounts
from ffm_model.decoding.frames import Frame, is_frame
from ffm_model.evaluation.coverage import report_coverage
from ffm_model.inference.predictor import check_kept_columns, load
from ffm_model.models.tasks.base import create_task
from ffm_model.storage import files
from ffm_model.storage.versions import find_model, read_model_info
from pipelines.readers.listing import Patterns
from pipelines.readers.read import BlockPosition
from pipelines.readers.row_statistics import RowStatistics
from pipelines.readers.spill import InputData, spill_if_frame
from pipelines.runtime.elements import CollectToList
from pipelines.runtime.jobs import JobLauncher
from pipelines.runtime.runner import Runner
from pipelines.scoring.files import FilesToScore
from pipelines.scoring.output import ScoreWriter, check_output

_log = logging.getLogger(__name__)


@overload
def predict(
    model: PathLike, input: Frame, output: None = None, keep: Sequence[str] = ()
) -> Frame: ...


@overload
def predict(
    model: PathLike,
    input: InputData,
    output: PathLike,
    keep: Sequence[str] = (),
    shards: bool = False,
    *,
    beam_args: Sequence[str] = (),
) -> RowCounts: ...


def predict(
    model: PathLike,
    input: InputData,
    output: PathLike | None = None,
    keep: Sequence[str] = (),
    shards: bool = False,
    *,
    beam_args: Sequence[str] = (),
) -> RowCounts | Frame:
    """Scores raw rows. An unusable row gets an empty `probability` and a `reason`.

    Args:
        model: A SavedModel, a run or a store.
        input: One or more paths, patterns or directories; or a frame. They need no label.
        output: The file to write: `.parquet`, `.tsv`, or otherwise CSV. A frame needs none.
        keep: Input columns to copy to the output.
        shards: Make `output` a new directory of files, whose names sort in input order.
        beam_args: Beam's command-line options.

    Returns:
        The row counts or, with no `output`, a frame of the input's type, order and index.

    Raises:
        FfmError: No row can be scored. An earlier `output` is then unchanged.

    Example:
        >>> predict("run", "new.csv", "scores.csv", keep=["user"]).rejected
        >>> predict("run", frame)["probability"]
    """
    if output is None:
        if not is_frame(input) or shards or beam_args:
            raise FfmError(
                "Only a frame can be scored with no output path, and then without shards or Beam's "
                "options. Give an output."
            )
        return load(model).predict(input, keep)
    runner = Runner(beam_args)
    with spill_if_frame(input, runner.temp_location) as patterns:
        return _predict_files(runner, model, patterns, files.normalize(output), keep, shards)


def _predict_files(
    runner: Runner,
    model: PathLike,
    patterns: Patterns,
    output: str,
    keep: Sequence[str],
    shards: bool,
) -> RowCounts:
    model_path = find_model(model)
    score_name = create_task(read_model_info(model_path).data_schema).output_name
    keep = check_kept_columns(keep, score_name)
    inputs = FilesToScore(runner, [model_path], patterns, includes_label=False, keep=keep)
    writer = ScoreWriter(posixpath.splitext(output)[1].lower(), keep, score_name)
    output = check_output(output, [file.path for file in inputs.files], shards)
    with JobLauncher.open(posixpath.dirname(output), runner) as jobs:
        parts_directory = files.make_directory(jobs.scratch.get_path("parts"))
        write_scores = functools.partial(writer.write_scores, parts_directory)
        parts = jobs.run(
            "scoring",
            lambda pipeline: (
                pipeline | inputs.score_blocks(jobs.scratch, write_scores) | CollectToList()
            ),
            list[tuple[BlockPosition, str, RowStatistics]],
        )
        parts.sort(key=lambda part: part[0])
        statistics = RowStatistics.merge(part_statistics for _, _, part_statistics in parts)
        counts = statistics.get_row_counts()
        if not counts.used:
            cause = "The input holds no rows"
            if counts.read:
                cause = f"None of the {counts.read:,} rows can be scored"
            raise FfmError(
                f"{cause}, so {output} was not written.{statistics.describe_rejected_rows()}"
            )
        if shards:
            files.move(parts_directory, output)
        else:
            writer.concatenate_parts([path for _, path, _ in parts], output)
    _log.info("Wrote %s rows to %s.", f"{counts.read:,}", output)
    if counts.rejected:
        _log.warning(
            "%s have no probability.%s", f"{counts.rejected:,}", statistics.describe_rejected_rows()
        )
    report_coverage(inputs.info, statistics.coverage_counts, counts.used)
    return counts
