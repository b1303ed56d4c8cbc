"""The Beam transform that estimates the correction for evaluation rows with a delayed label."""

from collections.abc import Iterator

import apache_beam as beam
import numpy as np

from ffm_model.config.delays import DelayDistribution
from ffm_model.decoding.block import EVENT_TIMES
from ffm_model.models.delays.conversions import Conversions
from ffm_model.models.delays.correction import estimate_correction
from pipelines.readers.read import ReadBlock, ReadFiles
from pipelines.runtime.scratch import Scratch
from pipelines.scoring.files import FilesToScore


class EstimateLabelCorrection(beam.PTransform):
    """Reads `inputs`, and yields one LabelCorrection, or None if no row has an event time.

    The model's distribution supplies the delays that are too long for these rows to measure.
    """

    def __init__(self, scratch: Scratch, inputs: FilesToScore) -> None:
        super().__init__()
        self._scratch = scratch
        self._read = ReadFiles(scratch, inputs.sources, inputs.decode_options)
        self._fallback = DelayDistribution(**inputs.info.metrics["delays"])

    def expand(self, pipeline: beam.Pipeline) -> beam.PCollection:
        attribution_days = self._fallback.attribution_days
        estimate = self._scratch.map(estimate_correction, attribution_days, self._fallback)
        return (
            pipeline
            | self._read
            | "SampleConversions" >> self._scratch.flat_map(_sample_conversions)
            | "MergeSamples" >> beam.CombineGlobally(lambda samples: Conversions.merge(samples))
            | "Estimate" >> estimate
        )


def _sample_conversions(read: ReadBlock) -> Iterator[Conversions]:
    block = read.decoded.block
    if EVENT_TIMES in block.extras:
        priorities = np.random.default_rng(list(read.position)).random(len(block))
        yield Conversions.from_block(block, priorities)
