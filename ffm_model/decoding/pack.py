"""Packs raw columns as the transform graph takes them, in NumPy and in TensorFlow.

`ffm_model.config.packing` describes the form.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ffm_model.config.packing import RAGGED_INPUTS, get_packed_input_names
from ffm_model.config.schema import Schema

PackedArrays = dict[str, Any]
# The value at which scoring holds each `training_only` column.
References = Mapping[str, str | float]


def packed_specs(schema: Schema) -> dict[str, tf.TensorSpec]:
    """Describes a schema's packed inputs, with none of them ragged."""
    specs = {
        "cells": tf.TensorSpec([None], tf.string),
        "cell_columns": tf.TensorSpec([None], tf.int32),
        "codes": tf.TensorSpec([None, len(schema.text_columns)], tf.int32),
        "numbers": tf.TensorSpec([None, len(schema.numeric_columns)], tf.float64),
    }
    return {name: specs[name] for name in get_packed_input_names(schema)}


def get_missing_value(schema: Schema, column: str) -> str | float:
    """Returns the value that stands for a missing one in a raw column."""
    return np.float64("nan") if column in schema.numeric_columns else ""


def index_cells(cell_counts: Sequence[int], codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the packed `cell_columns` and `codes` of cells that are listed column by column.

    Args:
        cell_counts: The number of cells in each column.
        codes: int32 [columns, batch], the index of each row's cell among its column's.
    """
    starts = np.cumsum([0, *cell_counts], dtype=np.int32)[:-1]
    cell_columns = np.repeat(np.arange(len(cell_counts), dtype=np.int32), cell_counts)
    return cell_columns, np.add(codes.T, starts, order="C")


def apply_references(packed: PackedArrays, schema: Schema, references: References) -> PackedArrays:
    """Returns the packed rows with each column in `references` at its reference value."""
    if not references:
        return packed
    cells = np.asarray(packed["cells"], object)
    cell_columns = packed["cell_columns"]
    codes = packed["codes"].copy()
    numbers = packed["numbers"].copy()
    for column, reference in references.items():
        if isinstance(reference, str):
            index = schema.text_columns.index(column)
            codes[:, index] = len(cells)
            cells = np.append(cells, np.array([reference], object))
            cell_columns = np.append(cell_columns, index)
        else:
            numbers[:, schema.numeric_columns.index(column)] = reference
    return {"cells": cells, "cell_columns": cell_columns, "codes": codes, "numbers": numbers}


def pack_tensors(
    columns: Mapping[str, tf.Tensor],
    schema: Schema,
    references: References | None = None,
    shared_columns: Collection[str] = (),
) -> dict[str, tf.Tensor]:
    """Packs a schema's raw columns, which are string or float64 tensors.

    Args:
        columns: A [batch] tensor for each column, or a [1] tensor for those in `shared_columns`.
        references: Values that stand for every row of the columns that `columns` leaves out.
        shared_columns: The columns whose one value stands for every row.
    """
    constants = {
        column: tf.constant([value], tf.string if isinstance(value, str) else tf.float64)
        for column, value in (references or {}).items()
    }
    columns = {**columns, **constants}
    shared = {*shared_columns, *constants}
    row_count = tf.size(next(columns[name] for name in columns if name not in shared))
    packed: dict[str, tf.Tensor] = {}
    if schema.text_columns:
        packed |= _pack_texts(columns, schema.text_columns, shared, row_count)
    if schema.numeric_columns:
        packed["numbers"] = _pack_numbers(columns, schema.numeric_columns, shared, row_count)
    return packed


def as_graph_inputs(packed: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Makes ragged the inputs that do not have one element a row."""
    inputs = dict(packed)
    for name in set(RAGGED_INPUTS).intersection(inputs):
        splits = tf.stack([0, tf.size(inputs[name], tf.int64)])
        inputs[name] = tf.RaggedTensor.from_row_splits(inputs[name], splits, validate=False)
    return inputs


def _pack_texts(
    columns: Mapping[str, tf.Tensor], names: list[str], shared: set[str], row_count: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Lists the shared cells first, and then the others row by row."""
    is_shared = np.array([name in shared for name in names])
    cells = []
    cell_columns = []
    for in_group, group_row_count in ((is_shared, 1), (~is_shared, row_count)):
        indices = np.flatnonzero(in_group).astype(np.int32)
        if len(indices):
            group = _stack_columns([columns[names[index]] for index in indices], group_row_count)
            cells.append(tf.reshape(group, [-1]))
            cell_columns.append(tf.tile(indices, [group_row_count]))
    first_row_codes = np.argsort(np.argsort(~is_shared, kind="stable")).astype(np.int32)
    strides = np.where(is_shared, 0, (~is_shared).sum()).astype(np.int32)
    return {
        "cells": tf.concat(cells, axis=0),
        "cell_columns": tf.concat(cell_columns, axis=0),
        "codes": tf.range(row_count)[:, None] * strides + first_row_codes,
    }


def _pack_numbers(
    columns: Mapping[str, tf.Tensor], names: list[str], shared: set[str], row_count: tf.Tensor
) -> tf.Tensor:
    if shared.issuperset(names):  # The text varies, so one row of numbers stands for every row.
        return _stack_columns([columns[name] for name in names], 1)
    numbers = [
        tf.broadcast_to(tf.reshape(columns[name], []), [row_count])
        if name in shared
        else columns[name]
        for name in names
    ]
    return _stack_columns(numbers, row_count)


def _stack_columns(columns: Sequence[tf.Tensor], row_count: tf.Tensor | int) -> tf.Tensor:
    """Returns [row_count, columns]. It fails if any column has another number of values."""
    return tf.reshape(tf.stack(columns, axis=1), [row_count, len(columns)])
