"""The Beam job that measures a model by ranking a whole catalog for each group of positives."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import NamedTuple

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
from apache_beam.pvalue import AsSingleton

from ffm_model.config.errors import FfmError
from ffm_model.config.estimator import ModelLike, convert_input
from ffm_model.config.fields import Categorical
from ffm_model.config.limits import MAX_TOP
from ffm_model.config.manifest import ModelInfo
from ffm_model.config.sections import normalize_name
from ffm_model.decoding.block import Block
from ffm_model.evaluation.ranking import DEFAULT_K
from ffm_model.inference.predictor import Predictor
from ffm_model.storage.versions import find_model, read_model_info
from pipelines.readers.listing import match_files
from pipelines.readers.read import BlockPosition, ReadBlock
from pipelines.readers.row_statistics import RowStatistics
from pipelines.readers.sources.base import InputFile
from pipelines.readers.sources.catalog import list_column_names
from pipelines.readers.spill import InputData, spill_if_frame
from pipelines.runtime.elements import CollectToList, DistributeItems
from pipelines.runtime.jobs import JobLauncher
from pipelines.runtime.runner import Runner
from pipelines.runtime.scratch import Scratch, load_batch, load_block, save_batch, save_block
from pipelines.scoring.catalog import CatalogStager, check_has_items
from pipelines.scoring.catalog_metrics import (
    CatalogMeasurements,
    TopItems,
    TopMetrics,
    find_most_popular,
)
from pipelines.scoring.exclusions import ExclusionKey, ExclusionMatcher
from pipelines.scoring.files import FilesToScore
from pipelines.scoring.group_key import MISSING_KEY, GroupKey, hash_tokens
from pipelines.scoring.identity import hash_columns
from pipelines.scoring.recommend_columns import InputColumns, SideColumns
from pipelines.scoring.top import ITEM_IDS, StagedCatalog

_GROUP_KEYS = "group_keys"
_PARTITION_ROWS = 100_000
_MAX_PARTITIONS = 64
_MAX_BATCH_GROUPS = 8192
_MAX_BATCH_PAIRS = 1 << 18

_log = logging.getLogger(__name__)


class CatalogOptions(NamedTuple):
    """The arguments of `evaluate` and `compare` that define the ranking."""

    catalog: InputData | None
    exclude: InputData | None
    key: str | Sequence[str]
    group: str | None
    k: int | None

    def check_usage(self, by: str | Sequence[str] | None) -> bool:
        """Returns whether there is a catalog, and raises if the arguments do not go together."""
        if self.catalog is None:
            if self.exclude is not None or self.key:
                raise FfmError("--exclude and --key need --catalog. Add it, or remove them.")
            return False
        if not self.group:
            raise FfmError("--catalog needs --group: the column of the user or the query. Add it.")
        if by:
            raise FfmError("--by cannot go with --catalog. Evaluate each slice's rows separately.")
        if self.k is not None and not 1 <= self.k <= MAX_TOP:
            raise FfmError(f"--k is {self.k}. Make it from 1 to {MAX_TOP:,}.")
        return True


def measure_catalog(
    model: ModelLike, input: InputData, options: CatalogOptions, beam_args: Sequence[str]
) -> CatalogMeasurements:
    """Runs the job. A group's first positive is its context.

    If the model has a label and the input has its column, the positives are the rows whose label
    is above 0. Otherwise every row is a positive.
    """
    runner = Runner(beam_args)
    model_path = find_model(model)
    info = read_model_info(model_path)
    check_has_items(info)
    schema = info.data_schema
    group_key = GroupKey.from_name(options.group or "", schema)
    exclude = [] if options.exclude is None else options.exclude
    with (
        spill_if_frame(convert_input(model, input), runner.temp_location) as positive_patterns,
        spill_if_frame(options.catalog, runner.temp_location) as catalog_patterns,
        spill_if_frame(exclude, runner.temp_location) as exclusion_patterns,
        JobLauncher.open(runner.temp_location, runner) as jobs,
    ):
        columns = InputColumns(info, match_files(positive_patterns), match_files(catalog_patterns))
        exclusion_files = match_files(exclusion_patterns)
        runner.check_paths([file.path for file in (*columns.catalog_files, *exclusion_files)])
        item_key, exclusion_key = _choose_keys(columns, exclusion_files, options.key, group_key)
        has_label = _has_label_column(info, columns.context_files)
        context_key = exclusion_key.contexts if exclusion_key else []
        positives = FilesToScore(
            runner,
            [model_path],
            positive_patterns,
            includes_label=has_label,
            keep=[
                *group_key.raw_columns,
                *item_key,
                *context_key,
            ],
            excluded_columns=frozenset(schema.candidate_columns),
        )
        stager = CatalogStager(jobs.scratch, info, columns.catalog, item_key, exclusion_key)
        job = _CatalogJob(jobs.scratch, group_key, item_key, has_label, options.k or DEFAULT_K)
        statistics, partitions = jobs.run(
            "ranking",
            lambda pipeline: job.build(
                pipeline, positives, stager.build(pipeline, columns.catalog_files, exclusion_files)
            ),
            tuple[RowStatistics, list[_PartitionResult]],
        )
        statistics.check_usable("input", schema.max_rejected_share)
        if statistics.reasons:
            _log.warning("%s.%s", statistics.get_row_counts(), statistics.describe_rejected_rows())
        _check_matches(partitions, item_key, exclusion_key)
        return _merge_partitions(partitions, statistics.reasons.total())


def _choose_keys(
    columns: InputColumns,
    exclusion_files: list[InputFile],
    key: str | Sequence[str],
    group_key: GroupKey,
) -> tuple[list[str], ExclusionKey | None]:
    """Returns the columns that identify an item, and those that match the exclusions."""
    names = [key] if isinstance(key, str) else list(key)
    catalog_names = set(map(normalize_name, columns.catalog))
    item_key = [name for name in names if normalize_name(name) in catalog_names]
    item_key = item_key or columns.choose_positive_key()
    _log.info("Items are identified by %s.", ", ".join(map(repr, item_key)))
    item_columns = {*item_key, *columns.info.data_schema.candidate_columns}
    if not item_columns.isdisjoint(group_key.raw_columns):
        raise FfmError(
            f"--group is {group_key.name!r}, which describes the item. With --catalog, name the "
            "column of the user or the query."
        )
    columns = dataclasses.replace(columns, item_key=item_key)
    named_key = SideColumns(columns.split_by_side(names, "--key").contexts, item_key)
    if not exclusion_files:
        return item_key, None
    return item_key, columns.choose_exclusion_key(exclusion_files, named_key)


def _has_label_column(info: ModelInfo, input_files: list[InputFile]) -> bool:
    schema = info.data_schema
    names = list_column_names(input_files, schema.input, list(schema.input_names))
    return normalize_name(schema.label.column) in map(normalize_name, names)


class _StagedPositives(NamedTuple):
    """The scratch file of one block's `row_count` positives."""

    position: BlockPosition
    path: str
    row_count: int
    statistics: RowStatistics


class _PartitionResult(NamedTuple):
    """The measurements of the groups of one hash partition.

    Attributes:
        paths: The scratch files of the group keys, the model's metrics and any baseline's.
        row_count: The number of positives.
        positive_count: The number of distinct pairs among those.
        unlisted_count, excluded_count: Those pairs whose item is not in the catalog, and those
            that are excluded.
        exclusion_count: The number of pairs of a group and an item that are excluded.
    """

    paths: list[str]
    item_count: int
    row_count: int
    positive_count: int
    unlisted_count: int
    excluded_count: int
    exclusion_count: int


@dataclasses.dataclass(frozen=True)
class _CatalogJob:
    """Stages the positives, and then ranks the catalog for each partition of their groups."""

    scratch: Scratch
    group_key: GroupKey
    item_key: list[str]
    has_label: bool
    k: int

    def build(
        self, pipeline: beam.Pipeline, positives: FilesToScore, catalog: AsSingleton
    ) -> beam.PCollection:
        scratch = self.scratch
        blocks = (
            pipeline
            | positives.score_blocks(scratch, self._stage_positives)
            | "CollectPositives" >> CollectToList()
        )
        staged = AsSingleton(blocks)
        return (
            blocks
            | "ListPartitions" >> beam.Map(lambda parts: list(range(_count_partitions(parts))))
            | DistributeItems()
            | "Rank" >> positives.map_with_predictors(scratch, self._measure, staged, catalog)
            | "CollectPartitions" >> CollectToList()
            | "CollectResults" >> scratch.map(_collect_results, staged)
        )

    def _stage_positives(self, predictors: list[Predictor], read: ReadBlock) -> _StagedPositives:
        block = read.decoded.block
        rows = predictors[0].encode(block) if len(block) else None
        group_keys = self.group_key.compute_keys(predictors[0], block, rows)
        extras = {_GROUP_KEYS: group_keys, ITEM_IDS: hash_columns(block, self.item_key)}
        is_positive = (group_keys != MISSING_KEY) & (extras[ITEM_IDS] != MISSING_KEY)
        if self.has_label:
            is_positive &= block.labels > 0
        block = dataclasses.replace(block, extras=extras).take(np.flatnonzero(is_positive))
        path = save_block(self.scratch.get_path(f"positives-{read.position}"), block)
        return _StagedPositives(read.position, path, len(block), read.compute_statistics())

    def _measure(
        self,
        predictors: list[Predictor],
        partition: int,
        parts: list[_StagedPositives],
        catalog: StagedCatalog,
    ) -> _PartitionResult | None:
        block = _read_partition(partition, parts)
        if not len(block):
            return None
        group_keys, first_rows, group_indices = np.unique(
            block.extras[_GROUP_KEYS], return_index=True, return_inverse=True
        )
        contexts = block.take(first_rows)
        pairs = pd.MultiIndex.from_arrays([group_indices, block.extras[ITEM_IDS]]).unique()

        item_ids, has_popularity = self._sort_by_popularity(predictors[0], catalog)
        excluded = (np.zeros(0, int), np.zeros(0, int))
        if catalog.exclusions:
            context_keys = hash_columns(contexts, catalog.context_key)
            excluded = ExclusionMatcher(catalog.exclusions, context_keys).match_items(item_ids)
        rankings = [self._find_top_items(predictors[0], contexts, catalog)]
        if has_popularity:
            rankings.append(find_most_popular(item_ids, len(contexts), excluded, self.k))

        arrays = [[group_keys]]
        arrays += [list(TopMetrics.from_top_items(top, pairs, self.k)) for top in rankings]
        excluded_pairs = pd.MultiIndex.from_arrays([excluded[0], item_ids[excluded[1]]])
        return _PartitionResult(
            [
                _save_arrays(self.scratch.get_path(f"metrics-{partition}-{index}"), columns)
                for index, columns in enumerate(arrays)
            ],
            item_count=len(item_ids),
            row_count=len(block),
            positive_count=len(pairs),
            unlisted_count=int((~pairs.isin(item_ids, level=1)).sum()),
            excluded_count=int((pairs.get_indexer(excluded_pairs) >= 0).sum()),
            exclusion_count=len(excluded_pairs),
        )

    def _find_top_items(
        self, predictor: Predictor, contexts: Block, catalog: StagedCatalog
    ) -> TopItems:
        batch_size = min(_MAX_BATCH_GROUPS, _MAX_BATCH_PAIRS // self.k)
        batches = []
        for start in range(0, len(contexts), batch_size):
            batch = contexts.take(np.arange(start, min(start + batch_size, len(contexts))))
            best = catalog.find_top_items(predictor, batch, self.k, keep=())
            batches.append((start + best.context_rows, best.item_ids, best.ranks.to_numpy() - 1))
        return TopItems(*map(np.concatenate, zip(*batches, strict=True)))

    def _sort_by_popularity(
        self, predictor: Predictor, catalog: StagedCatalog
    ) -> tuple[np.ndarray, bool]:
        """Returns the catalog's distinct item ids, and whether their popularity is known.

        It is an item's number of exclusions or, without any, its order in the model's vocabulary.
        """
        item_ids = pd.unique(
            np.concatenate([load_block(path).extras[ITEM_IDS] for path in catalog.item_paths])
        )
        index = pd.Index(item_ids)
        popularity = np.zeros(len(item_ids))
        for part in catalog.exclusions:
            indices = index.get_indexer(load_batch(part.path)["item"].to_numpy())
            popularity += np.bincount(indices[indices >= 0], minlength=len(item_ids))
        if not catalog.exclusions:
            indices = index.get_indexer(_hash_vocabulary(predictor, self.item_key))
            indices = indices[indices >= 0]
            popularity[indices] = np.arange(len(indices), 0, -1)
        return item_ids[np.argsort(-popularity, kind="stable")], bool(popularity.any())


def _hash_vocabulary(predictor: Predictor, item_key: list[str]) -> np.ndarray:
    """Returns the item ids of the field that reads `item_key`, most frequent first, if any."""
    schema = predictor.schema
    for name, field in schema.fields.items():
        columns = [normalize_name(schema.get_column(name))]
        if isinstance(field, Categorical) and columns == list(map(normalize_name, item_key)):
            return hash_tokens(predictor.model.features.fields[name].tokens.dictionary_encode())
    return np.zeros(0, np.int64)


def _count_partitions(parts: list[_StagedPositives]) -> int:
    return min(_MAX_PARTITIONS, 1 + sum(part.row_count for part in parts) // _PARTITION_ROWS)


def _read_partition(partition: int, parts: list[_StagedPositives]) -> Block:
    """Returns the positives of a partition's groups, in input order."""
    partition_count = _count_partitions(parts)
    blocks = []
    for part in sorted(parts, key=lambda part: part.position):
        block = load_block(part.path)
        is_selected = block.extras[_GROUP_KEYS] % partition_count == partition
        blocks.append(block.take(np.flatnonzero(is_selected)))
    return Block.concatenate(blocks)


def _collect_results(
    partitions: list[_PartitionResult | None], parts: list[_StagedPositives]
) -> tuple[RowStatistics, list[_PartitionResult]]:
    statistics = RowStatistics.merge(part.statistics for part in parts)
    return statistics, sorted(filter(None, partitions))


def _save_arrays(path: str, arrays: Sequence[np.ndarray]) -> str:
    """Writes arrays of any lengths, as one row of lists."""
    columns = [pa.LargeListArray.from_arrays([0, len(array)], array) for array in arrays]
    return save_batch(path, pa.record_batch(columns, list(map(str, range(len(arrays))))))


def _load_arrays(path: str) -> list[np.ndarray]:
    return [column.values.to_numpy() for column in load_batch(path).columns]


def _check_matches(
    partitions: list[_PartitionResult], item_key: list[str], exclusion_key: ExclusionKey | None
) -> None:
    """Raises if the files do not match each other, and warns of positives that cannot be hits."""
    positive_count = sum(partition.positive_count for partition in partitions)
    unlisted_count = sum(partition.unlisted_count for partition in partitions)
    excluded_count = sum(partition.excluded_count for partition in partitions)
    if not positive_count:
        raise FfmError("The input has no positive row with both a group and an item.")
    if unlisted_count == positive_count:
        raise FfmError(
            f"No item of the input is in the catalog, on the columns {item_key}. Check that both "
            "have the same values, or name the identity columns with --key."
        )
    if exclusion_key and not any(partition.exclusion_count for partition in partitions):
        raise FfmError(
            f"The exclusions match no pair of a group and an item on the columns {exclusion_key}. "
            "Check their values, name the identity columns with --key, or remove --exclude."
        )
    if unlisted_count or excluded_count:
        _log.warning(
            "Of %s positives, %s are not in the catalog and %s are excluded. They count as misses.",
            *(f"{count:,}" for count in (positive_count, unlisted_count, excluded_count)),
        )


def _merge_partitions(
    partitions: list[_PartitionResult], rejected_count: int
) -> CatalogMeasurements:
    key_paths, *metric_paths = zip(*(partition.paths for partition in partitions), strict=True)
    model, *baseline = (
        TopMetrics.concatenate([TopMetrics(*_load_arrays(path)) for path in paths])
        for paths in metric_paths
    )
    counts = {
        "rows": sum(partition.row_count for partition in partitions),
        "items": partitions[0].item_count,
        "unreachable": sum(part.unlisted_count + part.excluded_count for part in partitions),
        "rejected": rejected_count,
    }
    group_keys = np.concatenate([_load_arrays(path)[0] for path in key_paths])
    return CatalogMeasurements(group_keys, model, baseline[0] if baseline else None, counts)
