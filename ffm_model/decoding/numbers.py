"""Reads numbers from text, as programs and spreadsheets write them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.packing import NUMBER_PATTERN

_MISSING = pa.array(
    ["", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "null", "(null)", "none",
     "nil", "missing", "\\n", "?", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "."]
)  # fmt: skip
_THOUSANDS_MARKS = {".": ",", ",": "."}  # By decimal mark.
# Either a thousands mark or a decimal mark with three decimals.
_AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


def parse_numbers(texts: pa.Array, decimal: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns float64 numbers, NaN where missing, and a mask of the texts that are neither.

    With no known `decimal` mark, a point is one, and a number such as `1,234` is not guessed.
    """
    if decimal != ",":
        try:
            numbers = pc.if_else(pc.equal(texts, ""), "nan", texts).cast(pa.float64())
            return numbers.to_numpy(), np.zeros(len(texts), bool)
        except pa.ArrowInvalid:
            pass
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_normalize(texts, "NFKC")))
    is_missing = np.asarray(pc.is_in(texts, _MISSING))
    is_ambiguous = np.zeros(len(texts), bool)
    if decimal is None:
        is_ambiguous = _match_regex(texts, _AMBIGUOUS) & _match_regex(texts, ",")
    for pattern, replacement in (("\N{MINUS SIGN}", "-"), ("^true$", "1"), ("^false$", "0")):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    texts = _standardize_marks(texts, decimal or ".")
    is_valid = _match_regex(texts, rf"^({NUMBER_PATTERN}|[+-]?inf(inity)?)$") & ~is_ambiguous
    numbers = pc.if_else(is_valid, texts, "nan").cast(pa.float64()).to_numpy()
    return numbers, ~is_valid & ~is_missing


def find_decimal_mark(texts: pa.ChunkedArray) -> str | None:
    """Returns the decimal mark that most of the unambiguous numbers use, if any has one."""
    texts = pc.utf8_trim_whitespace(texts)
    is_unambiguous = ~_match_regex(texts, _AMBIGUOUS)

    def count_uses(decimal: str) -> int:
        pattern = rf"^\D?[\d{_THOUSANDS_MARKS[decimal]}'\p{{Zs}}]*[{decimal}]\d+([eE].*)?$"
        return int((is_unambiguous & _match_regex(texts, pattern)).sum())

    point_count = count_uses(".")
    comma_count = count_uses(",")
    if comma_count > point_count:
        return ","
    return "." if point_count and not comma_count else None


def _standardize_marks(texts: pa.Array, decimal: str) -> pa.Array:
    """Removes thousands marks, and makes the `decimal` mark a point."""
    thousands = f"[{_THOUSANDS_MARKS[decimal]} ']"
    is_grouped = _match_regex(
        texts, rf"^[+-]?[1-9]\d{{0,2}}({thousands}\d{{3}})+([{decimal}]\d*)?$"
    )
    texts = pc.if_else(is_grouped, pc.replace_substring_regex(texts, thousands, ""), texts)
    return pc.replace_substring(texts, decimal, ".")


def _match_regex(texts: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(texts, pattern), bool)
