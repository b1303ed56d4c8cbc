"""Runs the traced graph of a schema's `derive`, both for counting and in the transform graph."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import tensorflow as tf

from ffm_model.config.errors import make_derive_error
from ffm_model.config.packing import get_packed_input_names
from ffm_model.config.schema import Schema
from ffm_model.decoding.block import Block
from ffm_model.decoding.pack import packed_specs
from ffm_model.decoding.string_ops import normalize_tensor
from pipelines.preprocessing.features.tracing import run_traced

Tensors = Mapping[str, tf.Tensor]


def add_derived(schema: Schema, packed: Tensors) -> Tensors:
    """Turns the flat packed inputs of a schema into those of its `after_derive`."""
    if not schema.derive:
        return packed
    derived = _run_derive(schema, packed)
    output_schema = schema.after_derive
    outputs = {}
    if output_schema.numeric_columns:
        numbers = [
            derived[name] if name in derived else _get_numbers(schema, packed, name)
            for name in output_schema.numeric_columns
        ]
        outputs["numbers"] = tf.stack(numbers, axis=1)
    if output_schema.text_columns:
        outputs |= _pack_text_columns(schema, packed, derived)
    return outputs


def _pack_text_columns(schema: Schema, packed: Tensors, derived: Tensors) -> dict[str, tf.Tensor]:
    """Returns `cells`, `cell_columns` and `codes` for the text columns of `after_derive`."""
    columns = schema.after_derive.text_columns
    raw_columns = [name for name in columns if name not in derived]
    row_count = tf.shape(next(iter(derived.values())))[0]
    cells = []
    cell_columns = []
    codes = {}
    if raw_columns:
        # The cells of a column that only `derive` reads are dropped.
        new_indices = [
            columns.index(name) if name in raw_columns else -1 for name in schema.text_columns
        ]
        new_cell_columns = tf.gather(new_indices, packed["cell_columns"])
        is_kept = new_cell_columns >= 0
        cells.append(packed["cells"][is_kept])
        cell_columns.append(new_cell_columns[is_kept])
        new_codes = tf.cumsum(tf.cast(is_kept, tf.int32), exclusive=True)
        for name in raw_columns:
            codes[name] = tf.gather(new_codes, packed["codes"][:, schema.text_columns.index(name)])
    for index, name in enumerate(columns):
        if name in derived:
            codes[name] = sum(map(tf.size, cells)) + tf.range(row_count)
            cells.append(derived[name])
            cell_columns.append(tf.fill([row_count], index))
    return {
        "cells": tf.concat(cells, 0),
        "cell_columns": tf.concat(cell_columns, 0),
        "codes": tf.stack([codes[name] for name in columns], axis=1),
    }


def compute_derived(block: Block, schema: Schema) -> Tensors:
    """Returns the columns that the schema's `derive` computes from a block."""
    assert schema.derive
    try:
        return _compile_derive(schema.model_dump_json())(to_packed_tensors(block, schema))
    except tf.errors.OpError as error:
        raise make_derive_error(schema.derive.function, error.message) from None


def derive_block(block: Block, schema: Schema) -> Block:
    """Returns a block's rows with the columns of the schema's `after_derive`."""
    if not schema.derive:
        return block
    derived = compute_derived(block, schema)
    texts = dict(zip(schema.text_columns, block.get_text_columns(), strict=True))
    numbers = dict(zip(schema.numeric_columns, block.numbers, strict=True))
    for name, column in derived.items():
        if column.dtype == tf.string:
            texts[name] = pa.array(column.numpy(), pa.string()).dictionary_encode()
        else:
            numbers[name] = column.numpy()
    output_schema = schema.after_derive
    output = Block.from_columns(
        [texts[name] for name in output_schema.text_columns],
        [numbers[name] for name in output_schema.numeric_columns],
        block.labels,
        block.weights,
    )
    return dataclasses.replace(output, extras=block.extras)


@functools.lru_cache(4)
def _compile_derive(schema_json: str) -> Callable[[Tensors], Tensors]:
    schema = Schema.model_validate_json(schema_json)
    derive = functools.partial(_run_derive, schema)
    return tf.function(derive, input_signature=[packed_specs(schema)], autograph=False)


def _run_derive(schema: Schema, packed: Tensors) -> dict[str, tf.Tensor]:
    assert schema.derive
    columns = {}
    for name, dtype in schema.derive.inputs.items():
        if dtype == "number":
            columns[name] = _get_numbers(schema, packed, name)
        else:  # Each distinct cell is normalized once.
            used_codes, codes = tf.unique(packed["codes"][:, schema.text_columns.index(name)])
            columns[name] = tf.gather(
                normalize_tensor(tf.gather(packed["cells"], used_codes)), codes
            )
    return run_traced(schema.derive, columns)


def _get_numbers(schema: Schema, packed: Tensors, name: str) -> tf.Tensor:
    numbers = packed["numbers"][:, schema.numeric_columns.index(name)]
    # One row of numbers may be broadcast to every row.
    return tf.broadcast_to(numbers, tf.shape(packed.get("codes", numbers))[:1])


def to_packed_tensors(block: Block, schema: Schema) -> dict[str, tf.Tensor]:
    """Returns a block as a graph's flat packed inputs."""
    packed = block.pack()
    packed["cells"] = tf.constant(np.asarray(packed["cells"]), tf.string)
    return {name: tf.convert_to_tensor(packed[name]) for name in get_packed_input_names(schema)}
