"""The errors that users can fix."""

from typing import Any


class FfmError(Exception):
    """Bad input or settings. The message gives the cause and the fix, and needs no traceback."""

    exit_status = 1


class MachineError(FfmError):
    """Storage or memory failed, and the input is valid. Finished work is kept for a rerun."""


class InsufficientMemoryError(MachineError):
    """A model does not fit in the memory of the host or the device."""


class MissingColumnError(FfmError):
    """The input lacks a column that is not optional."""


class DivergenceError(FfmError):
    """Training produced a loss or a weight that is not finite."""


class CandidateRefused(FfmError):
    """A retrained model failed the gate.

    Attributes:
        published: If a change of schema or settings was rejected and the baseline was published
            instead, the baseline's version record. Otherwise None: the served model is unchanged.
    """

    exit_status = 3
    published: Any = None


class BadDay(FfmError):
    """A day's data failed its checks, so nothing was trained."""

    exit_status = 4


def make_derive_error(function: str, message: str) -> FfmError:
    """Returns the error for a `derive` function whose graph failed with TensorFlow's `message`."""
    cause = message.split("\n\t [[")[0].strip().splitlines()[-1]
    return FfmError(
        f"{function} fails on these rows: {cause:.300}. Make it accept any value, even ''."
    )
