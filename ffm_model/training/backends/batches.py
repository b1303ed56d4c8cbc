"""Lays rows out for the XLA step. Arrays are padded to few sizes, as each size compiles anew."""

import numpy as np

from ffm_model.config.rows import Rows


def to_padded_arrays(rows: Rows) -> dict[str, np.ndarray]:
    """Returns `labels`, `weights`, `ids` and any `values`.

    The last two are [rows, num_fields], or [entries] beside `starts` if a field has several.
    """
    arrays = {"labels": rows.labels, "weights": rows.weights}
    entries = {"ids": rows.ids}
    if len(rows.values):
        entries["values"] = rows.values
    if len(rows.counts):
        arrays |= entries | {"starts": rows.compute_row_offsets().astype(np.int32)}
    else:
        arrays |= {name: flat.reshape(rows.num_rows, -1) for name, flat in entries.items()}
    return {name: pad_to_round_size(array, 0) for name, array in arrays.items()}


def split_into_batches(order: np.ndarray, size: int) -> np.ndarray:
    """Returns [steps, size] row indices, in which -1 is padding."""
    padded = np.pad(order.astype(np.int32), (0, -len(order) % size), constant_values=-1)
    return padded.reshape(-1, size)


def count_entries(batches: np.ndarray, lengths: np.ndarray) -> int:
    """Returns a capacity for the entries of any of the batches, given each row's number."""
    return round_up(int(np.where(batches >= 0, lengths[batches], 0).sum(axis=1).max()))


def round_up(size: int) -> int:
    """Rounds up to three significant bits."""
    unit = 1 << max(0, size.bit_length() - 3)
    return -(-size // unit) * unit


def pad_to_round_size(array: np.ndarray, fill_value: int) -> np.ndarray:
    """Lengthens the first axis to a round size."""
    padding = [(0, round_up(len(array)) - len(array))] + [(0, 0)] * (array.ndim - 1)
    return np.pad(array, padding, constant_values=fill_value)
