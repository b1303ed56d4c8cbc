"""Splits the newest day, and collects the raw rows for the data checks and for the gate."""

import collections
import datetime
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import apache_beam as beam
import numpy as np
from apache_beam.pvalue import AsSingleton

from ffm_model.config.manifest import GATE, VALID
from ffm_model.config.schema import Schema
from ffm_model.decoding.block import ORDINALS, Block
from ffm_model.models.tasks.base import create_task
from pipelines.preprocessing.holdout import PlanHoldout
from pipelines.preprocessing.parts import Holdout, Part, PartLoader
from pipelines.preprocessing.stage import StagedDataset
from pipelines.readers.row_statistics import RowStatistics
from pipelines.runtime.elements import CollectToList, DistributeItems
from pipelines.runtime.hashing import HashSalt, hash_uniform
from pipelines.runtime.jobs import JobLauncher
from pipelines.runtime.scratch import Scratch, load_block, save_block

_GATE_FRACTION_OF_HOLDOUT = 2 / 3
# A day's sample has about this many positives, within the bounds on its row count.
_TARGET_POSITIVES = 2_000
_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 20_000, 200_000


class Samples(NamedTuple):
    """The rule that splits the newest day, its `gate` rows, and a sample of each of some `days`."""

    holdout: Holdout
    gate: Block | None
    days: dict[datetime.date, Block]


class _SampleRequest(NamedTuple):
    """Asks for a part's gate rows if `key` is GATE, or else for `rate` of a date's rows."""

    part: Part
    key: str = GATE
    rate: float = 1.0


class _SampledPart(NamedTuple):
    first_ordinal: int
    key: str
    path: str


def collect_samples(
    jobs: JobLauncher,
    schema: Schema,
    divided: StagedDataset,
    holdout_fraction: float,
    days: Mapping[datetime.date, StagedDataset],
) -> Samples:
    """Runs one job. The gate rows are the last of `divided`, in the order of their records."""
    scratch = jobs.scratch
    requests = list(map(_SampleRequest, divided.parts))
    for date, (parts, statistics, _) in days.items():
        requests += [
            _SampleRequest(part, str(date), _choose_rate(schema, statistics)) for part in parts
        ]
    # The validation rows are from the whole day, since its last hours may be unlike the rest.
    fractions = {
        GATE: holdout_fraction * _GATE_FRACTION_OF_HOLDOUT,
        VALID: holdout_fraction * (1 - _GATE_FRACTION_OF_HOLDOUT),
    }

    def build_pipeline(pipeline: beam.Pipeline) -> beam.PCollection:
        staging = pipeline | "Divided" >> scratch.create_value(divided, StagedDataset)
        holdout = AsSingleton(staging | PlanHoldout(scratch, schema, fractions, in_file_order=True))
        return (
            pipeline
            | "Requests" >> scratch.create_value(requests, list[_SampleRequest])
            | DistributeItems()
            | "SampleParts" >> scratch.flat_map(_sample_part, holdout, schema, scratch)
            | CollectToList()
            | "AddHoldout" >> beam.Map(lambda parts, holdout: (holdout, parts), holdout)
        )

    holdout, sampled_parts = jobs.run(
        "sampling", build_pipeline, tuple[Holdout, list[_SampledPart]]
    )
    blocks_by_key = collections.defaultdict(list)
    for _, key, path in sorted(sampled_parts):
        blocks_by_key[key].append(load_block(path))
    samples = {
        key: Block.concatenate(blocks)
        for key, blocks in blocks_by_key.items()
        if any(block.weights.any() for block in blocks)
    }
    day_samples = {date: samples[str(date)] for date in sorted(days) if str(date) in samples}
    return Samples(holdout, samples.get(GATE), day_samples)


def _choose_rate(schema: Schema, statistics: RowStatistics) -> float:
    row_count = statistics.get_row_counts().used
    sample_size = float(_MAX_SAMPLE_ROWS)
    if create_task(schema).is_binary:
        rows_for_target = _TARGET_POSITIVES * row_count / max(statistics.totals.clicks, 1)
        sample_size = min(max(rows_for_target, _MIN_SAMPLE_ROWS), sample_size)
    return sample_size / row_count


def _sample_part(
    request: _SampleRequest, holdout: Holdout, schema: Schema, scratch: Scratch
) -> Iterator[_SampledPart]:
    part, key, rate = request
    if key == GATE:
        block, _ = PartLoader(schema.rate_to_sample).load(part, holdout, GATE)
    else:
        block = part.read()
        block = block.take(
            np.flatnonzero(hash_uniform(block.extras[ORDINALS], HashSalt.SAMPLE) < rate)
        )
    if len(block):
        # Concatenating drops the dictionary entries of the rows that were not taken.
        path = save_block(
            scratch.get_path(f"{key}-{part.first_ordinal}"), Block.concatenate([block])
        )
        yield _SampledPart(part.first_ordinal, key, path)
