"""Compiles a `strptime`-style format to a regular expression that a TensorFlow graph can run."""

import re
from typing import NamedTuple

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")

# The number of each unit in a second.
EPOCH_UNITS = {"epoch": 1, "epoch_ms": 1e3, "epoch_us": 1e6, "epoch_ns": 1e9}

DIRECTIVES = {
    "Y": r"(\d{4})",
    "y": r"(\d\d)",
    "m": r"(\d\d?)",
    "b": f"({'|'.join(MONTHS)})[a-z]*",
    "d": r"(\d\d?)",
    "H": r"(\d\d?)",
    "I": r"(\d\d?)",
    "p": r"([ap]m)",
    "M": r"(\d\d)",
    "S": r"(\d\d)",
    "z": r"(z|utc|[+-]\d\d(?::?\d\d)?)",
}


class TimePattern(NamedTuple):
    """A pattern for lower-case text, and the directive that each of its groups captures."""

    regex: str
    groups: str


ISO = TimePattern(
    r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[t ](\d\d?):(\d\d)(?::(\d\d)(?:[.,]\d+)?)?)?"
    rf" ?{DIRECTIVES['z']}?",
    "YmdHMSz",
)


def compile_format(time_format: str) -> TimePattern:
    """Returns the pattern for a format such as `%y%m%d%H`, or raises ValueError."""
    regex = ""
    groups = ""
    for directive, literal in re.findall(r"%(.?)|([^%]+)", time_format):
        if literal:
            regex += re.escape(literal.lower())
        elif directive == "f":
            regex += r"\d+"
        elif directive in DIRECTIVES and directive not in groups:
            regex += DIRECTIVES[directive]
            groups += directive
        else:
            known = " ".join(f"%{letter}" for letter in [*DIRECTIVES, "f"])
            raise ValueError(f"%{directive} is unknown or repeated. Use each of {known} once.")
    date_components = ("Yy", "mb", "d")
    if any(len(set(directives) & set(groups)) != 1 for directives in date_components):
        raise ValueError(
            f"{time_format!r} needs one year, month and day, as in '%Y-%m-%d %H:%M'. "
            f"For numbers, write one of {', '.join(EPOCH_UNITS)}."
        )
    if ("I" in groups) != ("p" in groups) or {"I", "H"} <= set(groups):
        raise ValueError(f"{time_format!r} must give the hour as %H, or as %I with %p.")
    return TimePattern(regex, groups)
