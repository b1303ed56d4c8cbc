"""The Beam transforms that estimate a delayed label's correction from staged rows."""

import logging
from collections.abc import Mapping

import apache_beam as beam
from apache_beam.pvalue import AsDict

from ffm_model.config.delays import DelayDistribution
from ffm_model.config.errors import FfmError
from ffm_model.config.manifest import TRAIN
from ffm_model.config.schema import Schema
from ffm_model.config.sections import Label
from ffm_model.decoding.block import ORDINALS
from ffm_model.models.delays.conversions import Conversions, estimate_observation
from ffm_model.models.delays.correction import LabelCorrection
from ffm_model.models.delays.distribution import estimate_distribution
from pipelines.preprocessing.parts import Part
from pipelines.preprocessing.stage import StagedDataset
from pipelines.runtime.elements import DistributeItems
from pipelines.runtime.hashing import HashSalt, hash_uniform
from pipelines.runtime.scratch import Scratch

_MAX_EXTRAPOLATED_FRACTION = 0.1

_log = logging.getLogger(__name__)


class CorrectDelays(beam.PTransform):
    """Takes one Staging, and yields it with a `label_correction` on its parts."""

    def __init__(self, scratch: Scratch, schema: Schema) -> None:
        super().__init__()
        self._scratch = scratch
        self._schema = schema

    def expand(self, staging: beam.PCollection) -> beam.PCollection:
        samples = (
            staging
            | "ListParts" >> beam.Map(lambda staged: staged.parts)
            | DistributeItems()
            | "SampleConversions" >> self._scratch.map(_sample_conversions)
            | "MergeSamples" >> beam.CombinePerKey(lambda parts: Conversions.merge(parts))
        )
        return staging | "Estimate" >> self._scratch.map(
            _attach_corrections, AsDict(samples), self._schema
        )


def get_distribution(staging: StagedDataset) -> DelayDistribution | None:
    """Returns the distribution that the parts are corrected by, if the label is delayed."""
    corrections = (part.label_correction for part in staging.parts)
    return next((correction.distribution for correction in corrections if correction), None)


def _sample_conversions(part: Part) -> tuple[str, Conversions]:
    block = part.read()
    priorities = hash_uniform(block.extras[ORDINALS], HashSalt.SAMPLE)
    return part.split, Conversions.from_block(block, priorities)


def _attach_corrections(
    staging: StagedDataset, samples: Mapping[str, Conversions], schema: Schema
) -> StagedDataset:
    """Gives each split its own observation time. One with no event time has final labels."""
    label = schema.label
    assert label.attribution_days
    observations = {
        split: observation
        for split in sorted(samples)
        if (observation := estimate_observation(samples[split]))
    }
    distribution = estimate_distribution(
        [(samples[split], observation) for split, observation in observations.items()],
        label.attribution_days,
    )
    if TRAIN not in observations or not distribution:
        raise FfmError(describe_missing_event_times(label))
    log_distribution(distribution)
    input_negative_rate = schema.negative_rate / schema.rate_to_sample
    corrections = {
        split: LabelCorrection(distribution, observation, input_negative_rate)
        for split, observation in observations.items()
    }
    parts = [part._replace(label_correction=corrections.get(part.split)) for part in staging.parts]
    return staging._replace(parts=parts)


def describe_missing_event_times(label: Label) -> str:
    """Returns the error message for training rows from which no delay can be estimated."""
    return (
        "The delays cannot be estimated: the training rows have too few conversions with a time "
        f"in {label.event_time!r} within attribution_days ({label.attribution_days:g}). Check "
        "that column or, if the labels are final, remove event_time from the label."
    )


def log_distribution(distribution: DelayDistribution) -> None:
    """Logs two quantiles, and warns if much of the distribution is extrapolated."""
    _log.info(
        "Half of the conversions arrive within %.3g days, and 90%% within %.3g.",
        distribution.get_quantile(0.5),
        distribution.get_quantile(0.9),
    )
    if distribution.extrapolated_fraction > _MAX_EXTRAPOLATED_FRACTION:
        _log.warning(
            "Too few rows are as old as attribution_days (%g), so %.0f%% of the conversions are "
            "extrapolated, and all probabilities may be too high or too low. Train on more days.",
            distribution.attribution_days,
            100 * distribution.extrapolated_fraction,
        )
