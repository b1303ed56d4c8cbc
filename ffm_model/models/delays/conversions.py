"""A bounded sample of conversions, and the observation time that it implies."""

import dataclasses
from collections.abc import Iterable
from typing import Self

import numpy as np

from ffm_model.config.delays import SECONDS_PER_DAY, Observation
from ffm_model.decoding.block import EVENT_TIMES, TIMES, Block

_MAX_SAMPLE_SIZE = 200_000
# At most this many of the latest event times, or this fraction if it is more, can be outliers.
_MAX_OUTLIER_COUNT = 5
_MAX_OUTLIER_FRACTION = 0.001
# A day with fewer conversions can have none for a long time by chance.
_MIN_DAY_CONVERSIONS = 100
_DAY_MARGIN_CONVERSIONS = 10
# A day whose rows are all older than this quantile of the delays has no conversions left to arrive.
_LONG_DELAY_QUANTILE = 0.99


@dataclasses.dataclass(frozen=True)
class Conversions:
    """A bottom-k sample of the rows that have an event time. Each array is float64 [sample].

    Attributes:
        priorities: Uniform random numbers. The sample has the rows with the lowest.
    """

    priorities: np.ndarray
    times: np.ndarray
    event_times: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_block(cls, block: Block, priorities: np.ndarray) -> Self:
        """Returns the conversions of a decoded block, given a priority for each of its rows."""
        event_times = block.extras[EVENT_TIMES]
        is_conversion = ~np.isnan(event_times) & (block.weights > 0)
        columns = np.stack([priorities, block.extras[TIMES], event_times, block.weights])
        return cls(*columns[:, is_conversion])

    @classmethod
    def merge(cls, samples: Iterable[Self]) -> Self:
        """Returns a sample of several samples' rows, which does not depend on their order."""
        arrays = [np.stack(dataclasses.astuple(sample)) for sample in samples]
        columns = np.concatenate([np.zeros((4, 0)), *arrays], axis=1)
        return cls(*columns[:, np.argsort(columns[0])[:_MAX_SAMPLE_SIZE]])

    def __len__(self) -> int:
        return len(self.times)


def estimate_observation(conversions: Conversions) -> Observation | None:
    """Returns the time up to which conversions are recorded, or None if there are none.

    It is the latest event time. An estimate that is too early causes no bias, because the
    correction censors the conversions after it. So outliers are ignored, and a day whose
    conversions stop while other days' would continue gets an earlier time.
    """
    if not len(conversions):
        return None
    observation_time = _find_latest_inlier(conversions.event_times)
    days = conversions.times // SECONDS_PER_DAY
    distinct_days, counts = np.unique(days, return_counts=True)
    long_delay = np.quantile(conversions.event_times - conversions.times, _LONG_DELAY_QUANTILE)
    earlier_times = {}
    for day in distinct_days[counts >= _MIN_DAY_CONVERSIONS]:
        is_in_day = days == day
        event_times = np.sort(conversions.event_times[is_in_day])
        margin = event_times[-1] - event_times[-1 - _DAY_MARGIN_CONVERSIONS]
        stop_time = event_times[-1] + margin
        if stop_time < min(observation_time, conversions.times[is_in_day].max() + long_delay):
            earlier_times[int(day)] = stop_time
    return Observation(time=observation_time, earlier_times=earlier_times)


def _find_latest_inlier(event_times: np.ndarray) -> float:
    """Returns the latest event time that the arrival rate of the earlier events makes plausible."""
    descending = np.sort(event_times)[::-1]
    rank = max(_MAX_OUTLIER_COUNT, int(_MAX_OUTLIER_FRACTION * len(descending)))
    if len(descending) <= 5 * rank:
        return float(descending[0])
    # At a constant arrival rate, this margin is four times the duration of the `rank` latest.
    margin = descending[rank] - descending[5 * rank]
    return float(descending[descending <= descending[rank] + margin][0])
