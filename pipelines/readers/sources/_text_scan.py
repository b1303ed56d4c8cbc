"""Finds the row boundaries of delimited text, by the same rules as Arrow's CSV parser."""

import numpy as np

from ffm_model.kernel.caching import compile_cached

_LF, _CR, _SPACE, _QUOTE, _BACKSLASH = b'\n\r "\\'
# Replaces each backslash that is an escape, since Arrow would also drop those outside quotes.
ESCAPE = 0x1E

# The columns of the row table.
END_OFFSET, CELL_COUNT, LINE_COUNT, QUOTE_FLAGS = range(4)
# The bits of QUOTE_FLAGS, for a closing quote that is not at the end of its cell.
QUOTE_MID_CELL = 1
QUOTE_AFTER_BACKSLASH = 2


@compile_cached([])
def scan_rows(
    data: np.ndarray,
    delimiter: int,
    quotes: bool,
    backslash: bool,
    in_quotes: bool,
    is_final: bool,
) -> tuple[np.ndarray, int, bool]:
    """Describes each complete row in `data`, which it may modify.

    A quote opens only at the start of a cell. One that follows spaces is moved in front of
    them, in place, so that Arrow also treats it as an opening quote.

    Args:
        data: uint8 text that begins at the start of a line.
        delimiter: The byte between cells.
        quotes: Whether cells can be quoted.
        backslash: Whether a backslash escapes a quote or a backslash in a quoted cell. Such a
            backslash is replaced with ESCAPE.
        in_quotes: Whether `data` starts inside a quoted cell.
        is_final: Whether `data` ends the text, so that its last row needs no line break.

    Returns:
        The int64 [rows, 4] row table, in which a row with an unclosed quote has a CELL_COUNT of
        -1; the number of line breaks in `data`; and whether `data` ends inside a quoted cell.
    """
    size = len(data)
    max_rows = 1
    for byte in data:
        max_rows += (byte == _LF) | (byte == _CR)
    rows = np.empty((max_rows, 4), np.int64)
    row_count = 0
    line_break_count = 0
    row_start = 0
    cell_count = 1
    line_count = 1
    quote_flags = 0
    position = 0
    while position < size:
        byte = data[np.uint64(position)]
        position += 1
        if backslash and in_quotes and (byte == _BACKSLASH or byte == ESCAPE):  # noqa: SIM109
            if position < size and (data[position] == _QUOTE or data[position] == _BACKSLASH):
                data[position - 1] = ESCAPE
                position += 1
        elif (byte > _QUOTE) | (byte == delimiter):
            # Branchless, since the processor cannot predict where the delimiters are.
            cell_count += (byte == delimiter) & (not in_quotes)
        elif byte == _LF or byte == _CR:  # noqa: SIM109 (Numba is slower with a tuple)
            if byte == _CR and position == size and not is_final:
                break  # The next chunk may start with this line's LF.
            if byte == _CR and position < size and data[position] == _LF:
                position += 1
            line_break_count += 1
            if not in_quotes:
                rows[row_count] = position, cell_count, line_count, quote_flags
                row_count += 1
                row_start = position
                cell_count = 1
                line_count = 1
                quote_flags = 0
            elif position < size:
                line_count += 1
        elif byte == _QUOTE and in_quotes:
            if position < size and data[position] == _QUOTE:
                position += 1
                continue
            in_quotes = False
            if position < size and data[position] != delimiter:
                if data[position] > _SPACE:
                    quote_flags |= QUOTE_MID_CELL
                if data[position] >= _SPACE and position > 1 and data[position - 2] == _BACKSLASH:
                    quote_flags |= QUOTE_AFTER_BACKSLASH
        elif byte == _QUOTE and quotes:
            cell_start = position - 1
            while cell_start > row_start and data[cell_start - 1] == _SPACE != delimiter:
                cell_start -= 1
            if cell_start == row_start or data[cell_start - 1] == delimiter:
                in_quotes = True
                data[position - 1] = _SPACE
                data[cell_start] = _QUOTE
    if is_final and row_start < size:
        rows[row_count] = size, -1 if in_quotes else cell_count, line_count, quote_flags
        row_count += 1
    return rows[:row_count], line_break_count, in_quotes
