"""The tables of joins and aggregates as variables, and the graph that fills their columns.

A table is stored in the order of its keys' 63-bit fingerprints and searched by bisection. Unlike a
hash table's constants, variables are not limited by the size of a graph, and need no initializer.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from ffm_model.config.fields import UNIT_SEPARATOR
from ffm_model.config.schema import Schema
from ffm_model.config.tables import KEY_COLUMN, Table
from ffm_model.decoding.keys import normalize_key_tensor
from ffm_model.decoding.pack import packed_specs
from ffm_model.decoding.string_ops import fingerprint_array, fingerprint_tensor, normalize_tensor
from ffm_model.storage.tables import read_table

# The output of `fill` that has, for each join, the number of rows whose key the table lacks.
UNKNOWN_COUNTS = "unknown_counts"

_Tensors = Mapping[str, tf.Tensor]


def build_table_module(schema: Schema, directory: str) -> Any:
    """Returns a module with the tables in `directory` as its `arrays`, and a function `fill`.

    `fill` takes packed inputs. It returns them with the columns filled, and UNKNOWN_COUNTS.
    """
    lookups = [_TableLookup(table, read_table(directory, table)) for table in schema.tables]

    def fill(packed: _Tensors) -> dict[str, tf.Tensor]:
        batch = _PackedBatch(schema, packed)
        unknown_counts = [lookup.fill_columns(batch) for lookup in lookups]
        join_count = sum(not table.aggregation for table in schema.tables)
        return batch.pack() | {UNKNOWN_COUNTS: tf.stack(unknown_counts)[:join_count]}

    module = tf.Module()
    module.arrays = [variable for lookup in lookups for variable in lookup.variables]
    module.fill = tf.function(fill, input_signature=[packed_specs(schema)], autograph=False)
    return module


class _PackedBatch:
    """Packed inputs whose columns can be read and replaced by name."""

    def __init__(self, schema: Schema, packed: _Tensors) -> None:
        self._schema = schema
        self._cells = packed["cells"]
        self._cell_columns = packed["cell_columns"]
        self._codes = packed["codes"]
        self._key_parts: dict[str, tf.Tensor] = {}
        self._numbers = packed.get("numbers")
        if self._numbers is not None:  # One row of numbers may stand for every row.
            shape = [tf.shape(self._codes)[0], len(schema.numeric_columns)]
            self._numbers = tf.broadcast_to(self._numbers, shape)

    def pack(self) -> dict[str, tf.Tensor]:
        packed = {"cells": self._cells, "cell_columns": self._cell_columns, "codes": self._codes}
        return packed if self._numbers is None else packed | {"numbers": self._numbers}

    def get_key_part(self, column: str) -> tf.Tensor:
        if column not in self._key_parts:
            self._key_parts[column] = self._map_cells(column, normalize_key_tensor)
        return self._key_parts[column]

    def is_missing(self, column: str) -> tf.Tensor:
        if column in self._schema.text_columns:
            return tf.equal(self._map_cells(column, normalize_tensor), "")
        return tf.math.is_nan(tf.gather(self._numbers, self._get_number_index(column), axis=1))

    def set_numbers(self, column: str, numbers: tf.Tensor, is_replaced: tf.Tensor) -> None:
        is_column = np.arange(len(self._schema.numeric_columns)) == self._get_number_index(column)
        self._numbers = tf.where(is_replaced[:, None] & is_column, numbers[:, None], self._numbers)

    def set_texts(
        self, column: str, cells: tf.Tensor, codes: tf.Tensor, is_replaced: tf.Tensor
    ) -> None:
        index = self._schema.text_columns.index(column)
        is_column = np.arange(len(self._schema.text_columns)) == index
        new_codes = tf.size(self._cells) + codes[:, None]
        self._codes = tf.where(is_replaced[:, None] & is_column, new_codes, self._codes)
        self._cells = tf.concat([self._cells, cells], 0)
        self._cell_columns = tf.concat([self._cell_columns, tf.fill(tf.shape(cells), index)], 0)

    def _get_number_index(self, column: str) -> int:
        return self._schema.numeric_columns.index(column)

    def _map_cells(self, column: str, function: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """Returns `function` of each row's cell, computed once for each distinct code."""
        codes, indices = tf.unique(self._codes[:, self._schema.text_columns.index(column)])
        return tf.gather(function(tf.gather(self._cells, codes)), indices)


class _TableLookup:
    """One table's variables. After its rows come one for unknown and one for missing keys."""

    def __init__(self, table: Table, rows: pa.Table) -> None:
        self._table = table
        self.variables: list[tf.Variable] = []
        fingerprints = fingerprint_array(rows[KEY_COLUMN])
        order = np.argsort(fingerprints)
        self._unknown_index = len(order)
        # No fingerprint reaches the last value, so every search ends at an entry.
        self._fingerprints = self._store(np.append(fingerprints[order], np.iinfo(np.int64).max))
        self._numbers = {
            column: self._store(
                np.append(rows[column].to_numpy()[order], [table.default_number, np.nan])
            )
            for column in table.numeric_columns
        }
        self._texts = {
            column: self._store_texts(rows[column].take(order)) for column in table.text_columns
        }

    def fill_columns(self, batch: _PackedBatch) -> tf.Tensor:
        """Fills the table's columns, and returns the number of rows with an unknown key."""
        indices = self._find_rows(batch)
        for column, numbers in self._numbers.items():
            batch.set_numbers(column, tf.gather(numbers, indices), self._is_replaced(batch, column))
        if self._texts:
            distinct_indices, codes = tf.unique(indices)
            for column, (text, offsets) in self._texts.items():
                starts = tf.gather(offsets, distinct_indices)
                lengths = tf.gather(offsets, distinct_indices + 1) - starts
                cells = tf.strings.substr(text, starts, lengths)
                batch.set_texts(column, cells, codes, self._is_replaced(batch, column))
        return tf.math.count_nonzero(tf.equal(indices, self._unknown_index))

    def _find_rows(self, batch: _PackedBatch) -> tf.Tensor:
        parts = [batch.get_key_part(column) for column in self._table.key]
        fingerprints = fingerprint_tensor(tf.strings.join(parts, UNIT_SEPARATOR))
        indices = tf.searchsorted(self._fingerprints, fingerprints)
        is_known = tf.equal(tf.gather(self._fingerprints, indices), fingerprints)
        indices = tf.where(is_known, indices, self._unknown_index)
        is_missing = tf.reduce_any(tf.equal(tf.stack(parts), ""), axis=0)
        return tf.where(is_missing, self._unknown_index + 1, indices)

    def _is_replaced(self, batch: _PackedBatch, column: str) -> tf.Tensor:
        """A row's own value of a joined column has precedence. An aggregate is always replaced."""
        return tf.constant([True]) if self._table.aggregation else batch.is_missing(column)

    def _store(self, value: Any) -> tf.Variable:
        self.variables.append(tf.Variable(value, trainable=False))
        return self.variables[-1]

    def _store_texts(self, texts: pa.ChunkedArray) -> tuple[tf.Variable, tf.Variable]:
        """Stores one string and offsets, since a tensor of strings is slow to build and load."""
        array = pa.concat_arrays([*texts.chunks, pa.array(["", ""], pa.large_string())])
        _, offset_buffer, text_buffer = array.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(array) + 1)
        return self._store(text_buffer.to_pybytes()), self._store(offsets)
