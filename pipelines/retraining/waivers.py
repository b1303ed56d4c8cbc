"""The names of the checks, their failures, and the waivers that let a run continue past them."""

import logging
import shlex
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ffm_model.config.base import format_suggestion
from ffm_model.config.errors import FfmError
from ffm_model.config.schema import Schema

GATE_CHECK_NAMES = ("loss", "calibration")
CHECK_NAMES = ("present", "finished", "size", "rate", "skill", *GATE_CHECK_NAMES)
FIELD_CHECK_PREFIX = "field:"
DATA_ADVICE = "If the data is wrong, fix it or add the date to exclude_dates."

_log = logging.getLogger(__name__)


class CheckFailure(NamedTuple):
    """The name of a check that failed, and the values that made it fail."""

    check: str
    reason: str


class Waivers:
    """The checks that may fail in this run: those in `names`, or all of them with `force`.

    Attributes:
        used: The names of the checks whose failures have been waived so far.
    """

    def __init__(self, names: Sequence[str], schema: Schema, force: bool = False) -> None:
        valid_names = [*CHECK_NAMES, *(FIELD_CHECK_PREFIX + name for name in schema.fields)]
        for name in names:
            if name not in valid_names:
                raise FfmError(
                    f"There is no check {name!r} to waive."
                    f"{format_suggestion(name, valid_names)} The checks "
                    f"are {', '.join(CHECK_NAMES)} and {FIELD_CHECK_PREFIX}NAME."
                )
        self._names = list(names)
        self._force = force
        self.used: list[str] = []

    def covers(self, failure: CheckFailure) -> bool:
        """Returns whether a failure is waived."""
        return self._force or failure.check in self._names

    def apply(self, failures: Iterable[CheckFailure]) -> list[CheckFailure]:
        """Returns the failures that are not waived. The others are logged and added to `used`."""
        remaining = []
        for failure in failures:
            if not self.covers(failure):
                remaining.append(failure)
                continue
            _log.warning("The check %r is waived: %s.", failure.check, failure.reason)
            if failure.check not in self.used:
                self.used.append(failure.check)
        return remaining

    def format_advice(self, failures: Iterable[CheckFailure]) -> str:
        """Returns a sentence with the option that waives `failures` too."""
        names = dict.fromkeys([*self._names, *(failure.check for failure in failures)])
        return f"To continue anyway, pass --waive {shlex.join(names)}."
