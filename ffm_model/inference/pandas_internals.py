"""Every use of pandas' private methods. Each use has a test."""

from collections.abc import Iterator
from typing import Any

import pandas as pd


def iterate_column_arrays(frame: pd.DataFrame) -> Iterator[Any]:
    """Yields each column's NumPy or extension array.

    The public methods make a Series for each column, which takes longer than scoring a row.
    """
    return frame._iter_column_arrays()
