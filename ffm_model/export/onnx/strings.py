"""The token rules of `decoding/tokens.py`, and number parsing, in ONNX operators.

ONNX can match, split and concatenate strings, but cannot replace or slice them. A rewrite is
therefore many nodes, which run only on the strings that need it.
"""

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from ffm_model.config.packing import WEIGHTED_TOKEN_PATTERN
from ffm_model.decoding.tokens import BRACKETED, NEEDS_NORMALIZATION, normalize_cells
from ffm_model.export.onnx.graph import STRING, Tensor

# Unicode noncharacters, which mark the end of a string while a suffix is removed.
_END_MARKER = "\ufdd0\ufdef"
# What `\s` matches in RE2.
_ASCII_SPACES = "\t\n\f\r "
# Removing these first takes fewer iterations on a padded column.
_SPACE_RUNS = (" " * 256, " " * 16, " " * 4)
_MAX_EXPONENT = 308


def convert_where(
    cells: Tensor, mask: Tensor, convert: Callable[[Tensor], Tensor], defaults: Tensor
) -> Tensor:
    """Returns `defaults`, except for `convert` of the cells [cells] at which `mask` is true."""

    def convert_selected() -> Tensor:
        indices = mask.apply("NonZero").apply("Transpose")
        return defaults.apply("ScatterND", indices, convert(cells.apply("GatherND", indices)))

    return cells.graph.add_branch(mask.any(), convert_selected, defaults)


def split(texts: Tensor, separator: str, **attributes: int) -> Tensor:
    """Splits strings [cells] into [cells, width], padded with "". The width is at least 2."""
    # Without this extra row, the width would depend on the strings, and could be 0.
    extended = texts.graph.concatenate([texts, texts.graph.to_tensor([separator])], axis=0)
    substrings, _ = texts.graph.add_multi_output_node(
        "StringSplit", [extended], [STRING, np.int64], delimiter=separator, **attributes
    )
    return substrings.apply("Slice", [0], [-1])


def partition(texts: Tensor, separator: str) -> tuple[Tensor, Tensor]:
    """As `str.partition`, for strings [cells]. Returns the heads and the tails."""
    substrings = split(texts, separator, maxsplit=1)
    return substrings.take(0, axis=1), substrings.take(1, axis=1)


def normalize(cells: Tensor) -> Tensor:
    """Applies `NORMALIZATION_RULES` to strings of any shape."""
    return convert_where(cells, cells.matches(NEEDS_NORMALIZATION), _apply_rules, cells)


def _apply_rules(texts: Tensor) -> Tensor:
    texts = _trim(texts, _list_spaces())
    texts = texts.replace(texts.matches(r"-?\d+\.0+"), partition(texts, ".")[0])
    texts = texts.replace(texts.matches("True|TRUE"), "true")
    return texts.replace(texts.matches("False|FALSE"), "false")


@functools.cache
def _list_spaces() -> str:
    """Returns the characters that normalization trims."""
    characters = [chr(code) for code in range(0x10000) if not 0xD800 <= code < 0xE000]
    normalized = normalize_cells(pa.array(characters)).to_pylist()
    return "".join(text for text, token in zip(characters, normalized, strict=True) if not token)


def _trim(texts: Tensor, spaces: str, trailing: bool = True) -> Tensor:
    """Removes leading and, if `trailing`, trailing `spaces` from strings [cells]."""
    pattern = f"(?s)[{spaces}].*" + (f"|.*[{spaces}]" if trailing else "")

    def remove_spaces(texts: Tensor) -> Sequence[Tensor]:
        for affix in (*_SPACE_RUNS, *spaces):
            texts = _remove_prefix(texts, affix)
            if trailing:
                texts = _remove_suffix(texts, affix)
        return [texts]

    [trimmed] = texts.graph.add_while_loop(
        lambda texts: texts.matches(pattern).any(), remove_spaces, [texts]
    )
    return trimmed


def _remove_prefix(texts: Tensor, prefix: str) -> Tensor:
    tails = split(texts, prefix, maxsplit=1).take(1, axis=1)
    return texts.replace(texts.matches(f"(?s){_escape(prefix)}.*"), tails)


def _remove_suffix(texts: Tensor, suffix: str) -> Tensor:
    heads = split(texts + _END_MARKER, suffix + _END_MARKER).take(0, axis=1)
    return texts.replace(texts.matches(f"(?s).*{_escape(suffix)}"), heads)


def _escape(text: str) -> str:
    return re.sub(r"[][]", r"\\\g<0>", text)


def split_list(cells: Tensor, separator: str, brackets: bool) -> Tensor:
    """Returns the normalized values of cells [batch], as [batch, width] padded with "".

    The first column is always "", which leaves an entry for the missing feature.
    """
    if brackets:
        convert = functools.partial(_convert_brackets, separator=separator)
        cells = convert_where(cells, cells.matches(BRACKETED), convert, cells)
    return normalize(split(cells.graph.to_tensor(separator) + cells, separator))


def _convert_brackets(cells: Tensor, separator: str) -> Tensor:
    """Applies `make_bracket_rules` to cells [cells], to one item of each in an iteration."""

    def move_item(converted: Tensor, remainder: Tensor) -> Sequence[Tensor]:
        trimmed = _trim(remainder, _ASCII_SPACES, trailing=False)
        item, tail = partition(trimmed, ",")
        for quote in "'\"":
            is_quoted = trimmed.matches(f"(?s){quote}.*{quote}.*")
            quoted_item, after_quote = partition(partition(trimmed, quote)[1], quote)
            has_comma = after_quote.matches(r"(?s)\s*,.*")
            after_comma = after_quote.replace(has_comma, partition(after_quote, ",")[1])
            item = item.replace(is_quoted, quoted_item)
            tail = tail.replace(is_quoted, after_comma)
        # The rules leave a comma that follows no item as it is.
        is_comma = trimmed.matches("(?s),.*")
        item = (item + separator).replace(is_comma, partition(remainder, ",")[0] + ",")
        return [converted + item.replace(trimmed.equals(""), ""), tail]

    contents = _remove_suffix(partition(_trim(cells, _ASCII_SPACES), "[")[1], "]")
    converted, _ = cells.graph.add_while_loop(
        lambda _, remainder: (~remainder.equals("")).any(),
        move_item,
        [cells.graph.fill(cells.apply("Shape"), ""), contents],
    )
    return converted


def split_weights(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Splits `token:weight` strings [cells] into tokens and float64 weights, NaN if malformed."""

    def move_segment(tokens: Tensor, suffixes: Tensor) -> Sequence[Tensor]:
        has_colon = suffixes.matches("(?s).*:.*")
        segments, tails = partition(suffixes, ":")
        return [
            tokens.replace(has_colon, tokens + ":" + segments),
            suffixes.replace(has_colon, tails),
        ]

    tokens, suffixes = pairs.graph.add_while_loop(
        lambda _, suffixes: suffixes.matches("(?s).*:.*").any(), move_segment, partition(pairs, ":")
    )
    is_malformed = ~pairs.matches(WEIGHTED_TOKEN_PATTERN)
    weights = parse_numbers(suffixes.replace(is_malformed, "0"))
    return normalize(tokens), weights.replace(is_malformed, np.nan)


def parse_numbers(texts: Tensor) -> Tensor:
    """Returns the float64 value of strings [cells] that match `NUMBER_PATTERN`.

    Only integers are cast, since ONNX Runtime reads a decimal point by the process's locale.
    """
    mantissas, lower_exponents = partition(texts, "e")
    mantissas, upper_exponents = partition(mantissas, "E")
    exponents = lower_exponents + upper_exponents
    integer_parts, fractions = partition(mantissas, ".")
    # For a fraction of n digits, "1" followed by them is between 10^n and 2 * 10^n.
    magnitudes = (texts.graph.to_tensor("1") + fractions).cast(np.float64)
    decimal_counts = (magnitudes.apply("Log") / np.log(10)).apply("Round")
    powers = exponents.replace(exponents.equals(""), "0").cast(np.float64) - decimal_counts
    ten = texts.graph.to_tensor(10.0)
    # Negative powers of 10 are inexact, so they are applied by division.
    multipliers = ten.combine("Pow", powers.combine("Clip", 0, _MAX_EXPONENT))
    divisors = ten.combine("Pow", (powers * -1).combine("Max", 0))
    return (integer_parts + fractions).cast(np.float64) * multipliers / divisors
