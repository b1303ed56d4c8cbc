"""The time limit of a search, or of one of its trials."""

import dataclasses
import math
import time
from typing import Self


class DeadlineExceeded(Exception):
    """A deadline has passed."""


@dataclasses.dataclass(frozen=True)
class Deadline:
    """A time on the monotonic clock."""

    timestamp: float = math.inf

    @classmethod
    def after(cls, minutes: float | None) -> Self:
        """Returns the deadline `minutes` from now, or one that never passes."""
        return cls(time.monotonic() + 60 * (minutes or math.inf))

    def allocate_fraction(self, fraction: float, reserve: float = 0) -> Self:
        """Returns the deadline for a `fraction` of the remaining seconds, less a `reserve`."""
        now = time.monotonic()
        return type(self)(now + fraction * (self.timestamp - reserve - now))

    def check(self, seconds: float = 0) -> None:
        """Raises unless that many seconds are left."""
        if time.monotonic() + seconds > self.timestamp:
            raise DeadlineExceeded
