"""Delayed labels in retraining: estimating the correction, and choosing the rows to hold out from.

A day's conversions arrive on the rows of a whole attribution window, whose partitions are rewritten
to record them. What is new to the champion is each such row's *increment*. The increments add up
to one day of mature rows, so a warm start trains on them, and the gate is held out from them.
"""

import datetime
import math
from collections.abc import Sequence

import apache_beam as beam
import numpy as np

from ffm_model.config.delays import DelayDistribution
from ffm_model.config.retraining import RetrainingConfig
from ffm_model.config.schema import Schema
from ffm_model.models.delays.conversions import Conversions
from ffm_model.models.delays.correction import LabelCorrection, estimate_correction
from pipelines.preprocessing.parts import Part
from pipelines.preprocessing.stage import StagedBlock
from pipelines.retraining.plan import Plan
from pipelines.runtime.scratch import Scratch, load_block

# In a window of just `attribution_days`, the longest delays are measured on a few hours of rows.
# Their sampling error scales every probability, and is under half as large with this window.
_WINDOW_PER_ATTRIBUTION_DAY = 1.5
# The gate can take most of the newest day's divided rows, and is scored in the launcher's memory.
_MAX_DIVIDED_ROWS_PER_DAY = 1_000_000


def extend_default_window(config: RetrainingConfig, schema: Schema) -> RetrainingConfig:
    """Lengthens the default window so that it has enough mature rows to measure every delay."""
    attribution_days = schema.label.attribution_days
    if not attribution_days or "window_days" in config.model_fields_set:
        return config
    window_days = max(config.window_days, math.ceil(_WINDOW_PER_ATTRIBUTION_DAY * attribution_days))
    return config.model_copy(update={"window_days": window_days})


class EstimateCorrection(beam.PTransform):
    """Takes staged blocks, and yields one LabelCorrection, or None if they have no event time."""

    def __init__(self, scratch: Scratch, plan: Plan) -> None:
        super().__init__()
        self._scratch = scratch
        schema = plan.schema
        fallback = None
        if plan.champion and not plan.reads_window:  # The new files alone may be too recent.
            fallback = DelayDistribution(**plan.champion.info.metrics["delays"])
        input_negative_rate = schema.negative_rate / schema.rate_to_sample
        self._arguments = (schema.label.attribution_days, fallback, input_negative_rate)

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        return (
            blocks
            | "SampleConversions" >> self._scratch.map(_sample_conversions)
            | "MergeSamples" >> beam.CombineGlobally(lambda samples: Conversions.merge(samples))
            | "Estimate" >> self._scratch.map(estimate_correction, *self._arguments)
        )


def _sample_conversions(staged: StagedBlock) -> Conversions:
    block = load_block(staged.path)
    priorities = np.random.default_rng(list(staged.position)).random(len(block))
    return Conversions.from_block(block, priorities)


def choose_divided_parts(new_parts: Sequence[Part], newest_day_row_count: int) -> set[int]:
    """Returns the first ordinals of evenly spaced parts to hold out from, including the last."""
    stride = max(1, math.ceil(newest_day_row_count / _MAX_DIVIDED_ROWS_PER_DAY))
    return {part.first_ordinal for part in new_parts[::-stride]}


def describe_missing_conversions(date: datetime.date, correction: LabelCorrection) -> str:
    """Explains why a run has no rows for its gate."""
    return (
        f"The files up to {date} have too few new conversions to hold any out: the latest is at "
        f"{correction.observation.format_time()}. Check that conversions are still being exported."
    )
