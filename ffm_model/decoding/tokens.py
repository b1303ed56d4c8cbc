"""The rules that normalize a cell into a token.

The rules are regular expressions, written once. Arrow applies them while vocabularies are
counted and TensorFlow applies them in the graph; both run them with RE2.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_SPACE = r"[\s\p{Z}\x{0b}\x{85}\x{200b}\x{feff}]"
NORMALIZATION_RULES = (
    (rf"^{_SPACE}+|{_SPACE}+$", ""),
    # Tools differ in how they spell the same whole number or truth value.
    (r"^(-?\d+)\.0+$", r"\1"),
    (r"^(?:True|TRUE)$", "true"),
    (r"^(?:False|FALSE)$", "false"),
)
# Matching is several times faster than replacing, and few cells need a change.
NEEDS_NORMALIZATION = "(?s)^.*(?:{}).*$".format(
    "|".join(pattern for pattern, _ in NORMALIZATION_RULES)
)
# Removing these from `token:weight` leaves the token and the weight.
WEIGHT_SUFFIX = r":[^:]*$"
TOKEN_PREFIX = r"(?s)^.*:|^[^:]*$"
# A list as Python, NumPy or JSON spells it, and one of its items with what follows it.
BRACKETED = r"(?s)^\s*\[.*\]\s*$"
_ITEM = r"""\s*(?:'([^']*)'|"([^"]*)"|([^\s,][^,]*))\s*,?"""
_BOOLEAN_ALIASES = ({"true": "1", "false": "0"}, {"1": "true", "0": "false"})


def make_bracket_rules(separator: str) -> list[tuple[str, str]]:
    """The rules that turn a BRACKETED cell into values that each end in the separator."""
    return [(r"^\s*\[|\]\s*$", ""), (_ITEM, r"\1\2\3" + separator.replace("\\", r"\\"))]


def normalize_cells(cells: pa.Array) -> pa.Array:
    """Applies the rules to strings, and composes those that are wholly decomposed Unicode.

    A TensorFlow graph cannot compose, so its lookup table holds both spellings.
    """
    cells = _rewrite(cells, NEEDS_NORMALIZATION, NORMALIZATION_RULES)
    is_non_ascii = pc.invert(pc.string_is_ascii(cells))
    if not is_non_ascii.true_count:
        return cells
    texts = cells.filter(is_non_ascii)
    is_decomposed = pc.equal(texts, pc.utf8_normalize(texts, "NFD"))
    texts = pc.if_else(is_decomposed, pc.utf8_normalize(texts, "NFC"), texts)
    return pc.replace_with_mask(cells, is_non_ascii, texts)


def list_aliases(tokens: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Returns other strings that stand for a vocabulary's tokens, and the index of each token.

    They are a token's decomposed Unicode and, in a vocabulary of nothing but `true` and `false` or
    nothing but `1` and `0`, the other pair.
    """
    for aliases in _BOOLEAN_ALIASES:
        if len(tokens) <= len(aliases) and aliases.keys() >= set(tokens.to_pylist()):
            texts = [aliases[token] for token in tokens.to_pylist()]
            return pa.array(texts, pa.string()), np.arange(len(tokens))
    indices = np.flatnonzero(~np.asarray(pc.string_is_ascii(tokens)))
    composed = tokens.take(indices)
    decomposed = pc.utf8_normalize(composed, "NFD")
    is_equivalent = pc.equal(normalize_cells(decomposed), composed)
    is_alias = np.asarray(pc.and_not(is_equivalent, pc.is_in(decomposed, composed)))
    return decomposed.filter(is_alias), indices[is_alias]


def _rewrite(cells: pa.Array, cell_pattern: str, rules: Iterable[tuple[str, str]]) -> pa.Array:
    is_match = pc.match_substring_regex(cells, cell_pattern)
    if not is_match.true_count:
        return cells
    matches = cells.filter(is_match)
    for pattern, replacement in rules:
        matches = pc.replace_substring_regex(matches, pattern, replacement)
    return pc.replace_with_mask(cells, is_match, matches)


def split_cells(
    cells: pa.Array, separator: str, brackets: bool = False
) -> tuple[pa.Array, np.ndarray]:
    """Returns the clean, non-empty values of multi-valued cells, and each one's cell index."""
    if brackets:
        cells = _rewrite(cells, BRACKETED, make_bracket_rules(separator))
    lists = pc.split_pattern(cells, separator)
    values = normalize_cells(lists.values)
    present = np.asarray(pc.not_equal(values, ""))
    return values.filter(present), lists.value_parent_indices().to_numpy()[present]


def extract_tokens(pairs: pa.Array) -> pa.Array:
    """Returns the token of each `token:weight` string."""
    return normalize_cells(pc.replace_substring_regex(pairs, WEIGHT_SUFFIX, ""))


def extract_weights(pairs: pa.Array) -> np.ndarray:
    """Returns the weight of each `token:weight` string."""
    return pc.replace_substring_regex(pairs, TOKEN_PREFIX, "").cast(pa.float64()).to_numpy()
