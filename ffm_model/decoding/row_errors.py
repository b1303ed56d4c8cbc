"""Records why rows cannot be used."""

import numpy as np
import pyarrow as pa

from ffm_model.decoding.raw import to_python


class RowErrors:
    """The first error in each row of a block.

    Attributes:
        usable: bool [rows], true for a row with no error.
        reasons: Each row's error message, or None.
        values: The text of the value that caused each row's error, or None.
    """

    def __init__(self, row_count: int) -> None:
        self.usable = np.ones(row_count, bool)
        self.reasons = np.empty(row_count, object)
        self.values = np.empty(row_count, object)

    def reject_rows(
        self, is_invalid: np.ndarray, reason: str, cells: pa.Array | None = None
    ) -> None:
        """Rejects the rows that the mask `is_invalid` selects."""
        rows = np.flatnonzero(is_invalid & self.usable)
        self.usable[rows] = False
        self.reasons[rows] = reason
        if cells is not None and len(rows):
            self.values[rows] = [str(cell)[:100] for cell in to_python(cells.take(rows))]

    def reject_cells(self, is_invalid: np.ndarray, reason: str, cells: pa.DictionaryArray) -> None:
        """As `add`, for a mask over the dictionary of `cells`."""
        if is_invalid.any():
            self.reject_rows(is_invalid[cells.indices.to_numpy()], reason, cells)
