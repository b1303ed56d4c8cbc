"""Checks on training rows that `derive` computes each row from that row alone.

Otherwise a score would depend on the rows that it is batched with.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from ffm_model.config.errors import FfmError
from ffm_model.config.schema import Schema
from ffm_model.decoding.block import Block
from pipelines.preprocessing.features.derived import compute_derived

_SPACED_ROW_COUNT = 4
# Vectorized and scalar float32 arithmetic can differ in the last bits.
_TOLERANCE = 1e-5


def check_row_independence(block: Block, schema: Schema) -> None:
    """Raises FfmError if a row's derived columns change when it is put in another batch."""
    if not schema.derive or len(block) < 2:
        return
    expected = {name: column.numpy() for name, column in compute_derived(block, schema).items()}
    for rows in _choose_batches(block, schema):
        batch = block.take(rows)
        if len(rows) == 1:  # Packing would otherwise copy all of the block's distinct cells.
            batch = Block.concatenate([batch])
        for name, column in compute_derived(batch, schema).items():
            if len(expected[name]) != len(block) or not _are_equal(
                column.numpy(), expected[name][rows]
            ):
                raise FfmError(
                    f"{schema.derive.function} computes {name!r} from other rows of the batch, so "
                    "scores would depend on batching. Use only the row's own columns, and write "
                    "a statistic such as a mean as a constant."
                )


def _choose_batches(block: Block, schema: Schema) -> Iterator[np.ndarray]:
    """Yields all the rows in two reversed halves, and then some rows alone.

    Those include each input's extremes and a missing value, which clipping and imputation change.
    """
    assert schema.derive
    yield from np.array_split(np.arange(len(block))[::-1], 2)
    rows = set(np.linspace(0, len(block) - 1, _SPACED_ROW_COUNT, dtype=int))
    for column, column_type in schema.derive.inputs.items():
        if column_type == "number":
            values = block.numbers[schema.numeric_columns.index(column)]
            rows.add(np.isnan(values).argmax())
            values = np.nan_to_num(values)
        else:
            index = schema.text_columns.index(column)
            values = pc.binary_length(block.cells[index]).to_numpy()[block.codes[index]]
        rows.update([values.argmin(), values.argmax()])
    for row in sorted(rows):
        yield np.array([row])


def _are_equal(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape:
        return False
    if actual.dtype == object:
        return bool((actual == expected).all())
    return np.allclose(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE**2, equal_nan=True)
