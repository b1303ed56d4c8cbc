"""The stored estimates for a delayed label. Times are epoch seconds, and durations are days."""

import datetime

import numpy as np
import pydantic

SECONDS_PER_DAY = 86_400


class DelayDistribution(pydantic.BaseModel, frozen=True):
    """The distribution function of the delay, among conversions within the attribution window.

    Attributes:
        delay_days: Increasing knots from 0 to `attribution_days`.
        fractions: The fraction of conversions that arrive within each knot. The last is 1.
        conversion_count: The number of conversions that the estimate is based on.
        extrapolated_fraction: The fraction whose delay is too long for the rows to measure.
    """

    delay_days: tuple[float, ...]
    fractions: tuple[float, ...]
    conversion_count: int
    extrapolated_fraction: float

    @property
    def attribution_days(self) -> float:
        """The longest delay."""
        return self.delay_days[-1]

    def get_arrived_fractions(self, age_days: np.ndarray) -> np.ndarray:
        """Returns the fraction of conversions that have arrived at each age."""
        return np.interp(age_days, self.delay_days, self.fractions, left=0)

    def get_quantile(self, fraction: float) -> float:
        """Returns the delay, in days, within which `fraction` of the conversions arrive."""
        return float(np.interp(fraction, self.fractions, self.delay_days))


class Observation(pydantic.BaseModel, frozen=True):
    """The time up to which an input records conversions.

    Attributes:
        time: The observation time of the whole input.
        earlier_times: An earlier observation time for the rows of some days, by days since the
            epoch. A partition that was not rewritten has one.
    """

    time: float
    earlier_times: dict[int, float] = {}

    def format_time(self) -> str:
        """Returns `time` in ISO 8601."""
        return datetime.datetime.fromtimestamp(self.time, datetime.UTC).isoformat()

    def get_times(self, row_times: np.ndarray) -> np.ndarray:
        """Returns the observation time of each row."""
        days, day_indices = np.unique(row_times // SECONDS_PER_DAY, return_inverse=True)
        times = [self.earlier_times.get(int(day), self.time) for day in days]
        return np.array(times, np.float64)[day_indices]
