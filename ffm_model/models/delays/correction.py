"""Corrects labels and weights for the conversions that have not arrived.

A row's *maturity* F is the fraction of conversions that arrive within its age. The row gets the
weight `F` and the label `observed / F`, so the gradient of its log loss is `F * p - observed`. The
expectation of that is F times the gradient on the final label, so losses, AUC and calibration
estimate their values on final labels. A corrected label can exceed 1.
"""

import dataclasses

import numpy as np

from ffm_model.config.delays import SECONDS_PER_DAY, DelayDistribution, Observation
from ffm_model.decoding.block import EVENT_TIMES, MATURITIES, TIMES, Block
from ffm_model.models.delays.conversions import Conversions, estimate_observation
from ffm_model.models.delays.distribution import estimate_distribution

# Bounds the label of a conversion that arrives where the estimated distribution has no mass.
_MIN_MATURITY = 1e-4


@dataclasses.dataclass(frozen=True)
class LabelCorrection:
    """The correction for the rows of one input.

    Attributes:
        distribution: The delay distribution.
        observation: The time up to which the input records conversions.
        negative_rate: The fraction of the negative rows that the input has kept.
        previous_observation: If a model has trained on the rows as they were at this time, the
            correction yields only the increment: the conversions and the maturity gained since.
    """

    distribution: DelayDistribution
    observation: Observation
    negative_rate: float = 1.0
    previous_observation: Observation | None = None

    def apply(self, block: Block, sampled_negative_rate: float = 1.0) -> Block:
        """Returns decoded rows with corrected labels and weights, and their MATURITIES.

        `sampled_negative_rate` is the fraction of the input's negatives that `block` has kept.
        """
        maturities, observed = self._observe(block, self.observation)
        if self.previous_observation:
            previous_maturities, previously_observed = self._observe(
                block, self.previous_observation
            )
            maturities = np.maximum(maturities - previous_maturities, 0)
            observed = np.maximum(observed - previously_observed, 0)
        is_observed = observed > 0
        maturities = np.where(is_observed, np.maximum(maturities, _MIN_MATURITY), maturities)
        # Every row has the weight `maturity - observed` as a negative. Sampling keeps all the
        # converted rows, so theirs is scaled to shrink as much as the other rows' total.
        negative_scales = np.where(block.labels > 0, self.negative_rate * sampled_negative_rate, 1)
        weights = observed + (maturities - observed) * negative_scales
        return dataclasses.replace(
            block,
            labels=np.divide(observed, weights, out=np.zeros(len(block)), where=is_observed),
            weights=block.weights * weights,
            extras=block.extras | {MATURITIES: maturities},
        )

    def _observe(self, block: Block, observation: Observation) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's maturity, and its label as it was known at `observation`."""
        event_times = block.extras[EVENT_TIMES]
        observation_times = observation.get_times(block.extras[TIMES])
        maturities = self._get_maturities(block, observation)
        # A conversion with no event time is known only to have arrived by `self.observation`.
        current_maturities = self._get_maturities(block, self.observation)
        arrival_probabilities = np.divide(
            maturities, current_maturities, out=np.zeros(len(block)), where=current_maturities > 0
        )
        observed = np.where(
            np.isnan(event_times),
            block.labels * np.minimum(arrival_probabilities, 1),
            event_times <= observation_times,
        )
        return maturities, observed

    def _get_maturities(self, block: Block, observation: Observation) -> np.ndarray:
        times = block.extras[TIMES]
        age_days = (observation.get_times(times) - times) / SECONDS_PER_DAY
        return self.distribution.get_arrived_fractions(age_days)


def estimate_correction(
    conversions: Conversions,
    attribution_days: float,
    fallback: DelayDistribution | None = None,
    negative_rate: float = 1.0,
) -> LabelCorrection | None:
    """Returns the correction for one input, or None if it has too few `conversions`.

    `fallback` supplies the delays that are too long for the input to measure.
    """
    observation = estimate_observation(conversions)
    if not observation:
        return None
    distribution = estimate_distribution([(conversions, observation)], attribution_days, fallback)
    return LabelCorrection(distribution, observation, negative_rate) if distribution else None
