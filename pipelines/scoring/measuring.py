"""The Beam job that measures one or two models: overall, by slice and by group."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
from apache_beam.pvalue import AsSingleton

from ffm_model.config.errors import FfmError
from ffm_model.config.estimator import ModelLike, convert_input
from ffm_model.decoding.block import EVENT_TIMES
from ffm_model.decoding.decode import decode_block
from ffm_model.evaluation.comparison import JACKKNIFE_BUCKET_COUNT, assign_contiguous_buckets
from ffm_model.evaluation.ranking import BINARY_METRICS, DEFAULT_K, RankingMetrics
from ffm_model.inference.predictor import Predictor
from ffm_model.models.delays.correction import LabelCorrection
from ffm_model.models.metrics import Metrics
from ffm_model.models.tasks.base import Task
from ffm_model.storage.versions import find_model, read_model_info
from pipelines.readers.read import ReadBlock, check_first_rows
from pipelines.readers.row_statistics import RowStatistics
from pipelines.readers.spill import InputData, spill_if_frame
from pipelines.runtime.elements import CollectToList, DistributeItems
from pipelines.runtime.jobs import JobLauncher
from pipelines.runtime.runner import Runner
from pipelines.runtime.scratch import Scratch
from pipelines.scoring.delays import EstimateLabelCorrection
from pipelines.scoring.files import FilesToScore
from pipelines.scoring.group_key import MISSING_KEY, GroupKey
from pipelines.scoring.groups import GroupShuffle
from pipelines.scoring.leakage import warn_about_aggregated_rows
from pipelines.scoring.sampling import read_blocks
from pipelines.scoring.score_column import ScoreColumn
from pipelines.scoring.slices import Slicer, check_slice_count, slice_rows

# The name of the slice that has every row. No other slice's name starts with a space.
_OVERALL = " overall"

# Mergeable statistics (Metrics or Ranking), indexed [jackknife bucket][model].
BucketStatistics = list[list[Any]]
Summary = dict[str, Any]

_log = logging.getLogger(__name__)


class Measurements(NamedTuple):
    """The result of `measure_models`.

    Attributes:
        overall: The summary of all the rows.
        grouped: The summary of the ranking metrics. It is empty if there is no `group`.
        slices: The summary of each slice, by descending row count.
        correction: The correction that was applied to a delayed label.
    """

    inputs: FilesToScore
    statistics: RowStatistics
    overall: Summary
    grouped: Summary
    slices: dict[str, Summary]
    correction: LabelCorrection | None

    def drop_inapplicable_metrics(self, metrics: Summary) -> Summary:
        """Returns `metrics`, without those of binary labels if the task is not binary."""
        if self.inputs.task.is_binary:
            return metrics
        return {name: value for name, value in metrics.items() if name not in BINARY_METRICS}

    def describe_input(self) -> Summary:
        """Returns the `rejected` row count and, for a delayed label, the `observation_time`."""
        description: Summary = {"rejected": self.statistics.reasons.total()}
        if self.correction:
            description["observation_time"] = self.correction.observation.format_time()
        return description


def measure_models(
    models: Sequence[ModelLike],
    input: InputData,
    *,
    by: str | Sequence[str] | None,
    group: str | None,
    k: int | None,
    beam_args: Sequence[str],
    summarize_slice: Callable[[Task, BucketStatistics], Summary],
    summarize_groups: Callable[[BucketStatistics], Summary],
) -> Measurements:
    """Runs the job. The last model's schema defines how the files and their labels are read.

    Args:
        models: One model to evaluate, or two to compare, of which one may be `column:NAME`.
        input, by, group, k, beam_args: As for `evaluate`.
        summarize_slice: Summarizes the Metrics of one slice, or of all the rows.
        summarize_groups: Summarizes the Rankings of the groups.
    """
    if k is not None and (not group or k < 1):
        raise FfmError(f"--k is {k}. It must be 1 or more, and it needs --group.")
    runner = Runner(beam_args)
    score_column = ScoreColumn.find(models)
    scoring_models = list(models)
    if score_column:
        del scoring_models[score_column.index]
    model_paths = [find_model(model) for model in scoring_models]
    input = convert_input(scoring_models[-1], input)
    schema = read_model_info(model_paths[-1]).data_schema
    if schema.ranks_catalog:
        raise FfmError(
            f"A {schema.task} model is measured by ranking a catalog for each user. Add --catalog "
            "and --group, and perhaps --exclude."
        )
    slice_names = dict.fromkeys([by] if isinstance(by, str) else by or ())
    slicers = [Slicer.from_name(name, schema) for name in slice_names]
    group_key = GroupKey.from_name(group, schema) if group else None
    kept_columns = [slicer.column for slicer in slicers if slicer.column]
    if group_key:
        kept_columns += group_key.raw_columns
    score_names = [score_column.name] if score_column else []

    with (
        spill_if_frame(input, runner.temp_location) as patterns,
        JobLauncher.open(runner.temp_location, runner) as jobs,
    ):
        inputs = FilesToScore(
            runner,
            model_paths,
            patterns,
            includes_label=True,
            keep=kept_columns,
            keep_numeric=score_names,
        )
        check_first_rows(inputs.sources, inputs.decode_options)
        warn_about_aggregated_rows(inputs)
        if any(slicer.column and not slicer.field for slicer in slicers):
            first_block = next(read_blocks(inputs.sources, inputs.decode_options), None)
            slicers = [slicer.fit_bins(first_block, schema) for slicer in slicers]
        group_shuffle = GroupShuffle.create(
            jobs.scratch.get_path(),
            input_bytes=sum(file.size for file in inputs.files),
            model_count=len(models),
            k=k or DEFAULT_K,
        )
        job = _MeasurementJob(
            jobs.scratch,
            inputs.task,
            slicers,
            group_key,
            group_shuffle,
            summarize_slice,
            summarize_groups,
            score_column,
        )
        statistics, slices, grouped, correction = jobs.run(
            "scoring",
            lambda pipeline: job.build(pipeline, inputs),
            tuple[RowStatistics, dict[str, Summary], Summary, LabelCorrection | None],
        )

    statistics.check_usable("input", schema.max_rejected_share)
    if statistics.reasons:
        _log.warning("%s.%s", statistics.get_row_counts(), statistics.describe_rejected_rows())
    if not statistics.totals.weight:
        raise FfmError("Every row has weight 0, so there is nothing to measure.")
    overall = slices.pop(_OVERALL)
    names = sorted(slices, key=lambda name: (-slices[name]["rows"], name))
    sorted_slices = {name: slices[name] for name in names}
    return Measurements(inputs, statistics, overall, grouped, sorted_slices, correction)


class _BlockMeasurements(NamedTuple):
    """The measurements of one block.

    Attributes:
        metrics: Each model's Metrics, keyed by slice name and jackknife bucket.
        group_path: The block's file in the GroupShuffle, or "" if there are no groups.
    """

    statistics: RowStatistics
    metrics: list[tuple[tuple[str, int], list[Metrics]]]
    group_path: str


@dataclasses.dataclass(frozen=True)
class _MeasurementJob:
    """Scores and measures each block, and then merges the measurements."""

    scratch: Scratch
    task: Task
    slicers: list[Slicer]
    group_key: GroupKey | None
    group_shuffle: GroupShuffle
    summarize_slice: Callable[[Task, BucketStatistics], Summary]
    summarize_groups: Callable[[BucketStatistics], Summary]
    score_column: ScoreColumn | None

    def build(self, pipeline: beam.Pipeline, inputs: FilesToScore) -> beam.PCollection:
        scratch = self.scratch
        correction = None
        if inputs.schema.label.event_time:
            correction = AsSingleton(pipeline | EstimateLabelCorrection(scratch, inputs))
        blocks = pipeline | inputs.score_blocks(scratch, self._measure_block, correction)
        statistics = AsSingleton(
            blocks
            | "GetStatistics" >> beam.Map(lambda block: block.statistics)
            | "MergeStatistics" >> beam.CombineGlobally(lambda parts: RowStatistics.merge(parts))
        )
        grouped = AsSingleton(self._measure_groups(blocks)) if self.group_key else {}
        return (
            blocks
            | "GetMetrics" >> beam.FlatMap(lambda block: block.metrics)
            | "MergeMetrics" >> beam.CombinePerKey(lambda parts: self._merge_metrics(parts))
            | "KeyBySlice" >> beam.MapTuple(lambda key, metrics: (key[0], (key[1], metrics)))
            | beam.GroupByKey()
            | "SummarizeSlices" >> scratch.map(self._summarize_buckets)
            | CollectToList()
            | "CollectResults"
            >> scratch.map(self._collect_results, statistics, grouped, correction)
        )

    def _measure_groups(self, blocks: beam.PCollection) -> beam.PCollection:
        shuffle = self.group_shuffle
        paths = (
            blocks
            | "GetGroupPaths" >> beam.Map(lambda block: block.group_path)
            | "CollectGroupPaths" >> CollectToList()
        )
        return (
            paths
            | "ListPartitions" >> beam.Map(lambda _: list(range(shuffle.partition_count)))
            | DistributeItems()
            | "Rank" >> self.scratch.flat_map(shuffle.measure_partition, AsSingleton(paths))
            | "CollectRankings" >> CollectToList()
            | "SummarizeGroups" >> self.scratch.map(self._summarize_rankings)
        )

    def _measure_block(
        self, predictors: list[Predictor], read: ReadBlock, correction: LabelCorrection | None
    ) -> _BlockMeasurements:
        if self.score_column:
            logits = self.score_column.score_rows(predictors[0], read)
            predictors = predictors * 2  # Both sides are measured by the model's task.
        else:
            logits = _score_common_rows(predictors, read)
        block = read.decoded.block
        group_keys = np.full(len(block), MISSING_KEY)
        group_path = ""
        if self.group_key:
            group_keys = self.group_key.compute_keys(predictors[-1], block, read.decoded.rows)
            group_path = self.group_shuffle.write(str(read.position), group_keys, block, logits)
        # Groups keep the observed labels: a corrected ratio within a few rows would be unstable.
        if correction and EVENT_TIMES in block.extras:
            block = correction.apply(block)
        buckets = np.zeros(len(block), int)
        if len(predictors) > 1:  # Only a comparison has jackknife intervals.
            ungrouped_buckets = assign_contiguous_buckets(len(block)) + sum(read.position)
            buckets = (
                np.where(group_keys == MISSING_KEY, ungrouped_buckets, group_keys)
                % JACKKNIFE_BUCKET_COUNT
            )

        features = None
        if any(not slicer.column for slicer in self.slicers):
            features = predictors[-1].model.features
        slices = slice_rows(self.slicers, read.decoded, features, read.raw.decimal)
        tasks = [predictor.model.task for predictor in predictors]
        keyed_metrics = []
        for name, slice_indices in itertools.chain([(_OVERALL, np.arange(len(block)))], slices):
            for bucket, rows in _split_by_bucket(slice_indices, buckets):
                metrics = [
                    task.compute_metrics(
                        model_logits[rows], block.labels[rows], block.weights[rows]
                    )
                    for task, model_logits in zip(tasks, logits, strict=True)
                ]
                keyed_metrics.append(((name, bucket), metrics))
        return _BlockMeasurements(read.compute_statistics(), keyed_metrics, group_path)

    def _merge_metrics(self, parts: Iterable[list[Metrics]]) -> list[Metrics]:
        return [self.task.merge(model_parts) for model_parts in zip(*parts, strict=True)]

    def _summarize_buckets(
        self, keyed_buckets: tuple[str, Iterable[tuple[int, list[Metrics]]]]
    ) -> tuple[str, Summary]:
        slice_name, buckets = keyed_buckets
        statistics = [metrics for _, metrics in sorted(buckets, key=itemgetter(0)) if metrics]
        return slice_name, self.summarize_slice(self.task, statistics)

    def _summarize_rankings(self, parts: list[tuple[int, list[RankingMetrics]]]) -> Summary:
        assert self.group_key
        _check_rankable(
            RankingMetrics.merge(rankings[-1] for _, rankings in parts), self.group_key.name
        )
        parts_by_bucket = collections.defaultdict(list)
        for bucket, rankings in parts:
            parts_by_bucket[bucket].append(rankings)
        statistics = [
            [
                RankingMetrics.merge(rankings)
                for rankings in zip(*parts_by_bucket[bucket], strict=True)
            ]
            for bucket in sorted(parts_by_bucket)
        ]
        return self.summarize_groups(statistics)

    def _collect_results(
        self,
        slices: list[tuple[str, Summary]],
        statistics: RowStatistics,
        grouped: Summary,
        correction: LabelCorrection | None,
    ) -> tuple[Any, ...]:
        check_slice_count(len(slices) - 1, self.slicers)  # The overall slice is not counted.
        return statistics, dict(slices), grouped, correction


def _score_common_rows(predictors: list[Predictor], read: ReadBlock) -> list[np.ndarray]:
    """Returns each model's logits for the rows that every model can score.

    `read` was decoded for the last model. The other models' row errors are merged into it.
    """
    other_results = [
        decode_block(read.raw, predictor.decode_options) for predictor in predictors[:-1]
    ]
    for decoded in other_results:
        read.decoded.merge_errors(decoded.errors)
    for decoded in other_results:
        decoded.merge_errors(read.decoded.errors)
    return [
        predictor.compute_logits(decoded)
        for predictor, decoded in zip(predictors, [*other_results, read.decoded], strict=True)
    ]


def _check_rankable(ranking: RankingMetrics, group_name: str) -> None:
    """Raises if NDCG would be 1 for any scores, as it is on a log of positives."""
    if ranking.summary()["ndcg"] is not None and not ranking.mixed_group_count:
        raise FfmError(
            f"Within each of the {ranking.group_count:,} groups of {group_name!r}, all the rows "
            "have the same label, so any model would have an NDCG of 1. Ranking metrics need "
            "groups with both positive and negative rows. Add the negative rows to the input, "
            "or choose another --group."
        )


def _split_by_bucket(rows: np.ndarray, buckets: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each non-empty bucket, and the row indices of `rows` that belong to it."""
    row_buckets = buckets[rows]
    for bucket in np.flatnonzero(np.bincount(row_buckets)).tolist():
        yield bucket, rows[row_buckets == bucket]
