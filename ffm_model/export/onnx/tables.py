"""The lookup of joined columns and aggregates by their keys."""

import functools
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.fields import UNIT_SEPARATOR
from ffm_model.config.tables import KEY_COLUMN, Table
from ffm_model.export.onnx import strings
from ffm_model.export.onnx.graph import STRING, Tensor
from ffm_model.export.onnx.lookup import look_up_tuples


def add_table_columns(
    tables: Mapping[Table, pa.Table], columns: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Returns the [batch] `columns` and those that the tables fill, given their stored rows."""
    filled = dict(columns)
    normalize = functools.cache(strings.normalize)  # Tables often share a key.
    for table, rows in tables.items():
        key_parts = [normalize(filled[name]) for name in table.key]
        filled = _look_up_columns(table, rows, key_parts) | filled
    return filled


def _look_up_columns(table: Table, rows: pa.Table, key_parts: list[Tensor]) -> dict[str, Tensor]:
    # Two rows follow the stored ones: that of an unknown key, and that of a missing one.
    row_indices = _find_rows(key_parts, rows[KEY_COLUMN].combine_chunks())
    for part in key_parts:
        row_indices = row_indices.replace(part.equals(""), len(rows) + 1)
    graph = row_indices.graph
    filled = {}
    for name in table.numeric_columns:
        numbers = np.append(rows[name].to_numpy(), [table.default_number, np.nan])
        filled[name] = graph.add_weight(numbers).take(row_indices)
    for name in table.text_columns:
        texts = pa.concat_arrays([*rows[name].chunks, pa.array(["", ""], rows[name].type)])
        encoded = texts.dictionary_encode()
        codes = graph.add_weight(encoded.indices.to_numpy()).take(row_indices)
        filled[name] = graph.to_tensor(encoded.dictionary.to_numpy(False), STRING).take(codes)
    return filled


def split_keys(keys: pa.Array, part_count: int) -> list[pa.Array]:
    """Returns the tokens of each key column, given some of a table's stored keys."""
    parts = pc.split_pattern(keys, UNIT_SEPARATOR, max_splits=part_count - 1)
    return [pc.list_element(parts, index) for index in range(part_count)]


def _find_rows(key_parts: list[Tensor], keys: pa.Array) -> Tensor:
    """Returns the index in `keys` of each row's key, or `len(keys)`."""
    if len(key_parts) == 1:
        return _find_tokens(key_parts[0], keys)
    stored_parts = [part.dictionary_encode() for part in split_keys(keys, len(key_parts))]
    return look_up_tuples(
        [
            _find_tokens(part, stored.dictionary)
            for part, stored in zip(key_parts, stored_parts, strict=True)
        ],
        [len(stored.dictionary) + 1 for stored in stored_parts],
        np.stack([stored.indices.to_numpy() for stored in stored_parts], axis=1),
        np.arange(len(keys)),
        len(keys),
    )


def _find_tokens(queries: Tensor, tokens: pa.Array) -> Tensor:
    """Returns each query's index in `tokens`, which are in NFD, or `len(tokens)`."""
    composed = pc.utf8_normalize(tokens, "NFC")
    alias_indices = np.flatnonzero(pc.not_equal(composed, tokens))
    keys = pa.concat_arrays([tokens, composed.take(alias_indices)])
    indices = np.append(np.arange(len(tokens)), alias_indices)
    return queries.look_up(keys.to_numpy(False), indices, len(tokens))
