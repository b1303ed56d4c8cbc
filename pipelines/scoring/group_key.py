"""Finds the group of each row, for `--group`."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.errors import FfmError
from ffm_model.config.features import MISSING
from ffm_model.config.fields import Calendar, Cross, is_binned, is_multi_valued
from ffm_model.config.rows import Rows
from ffm_model.config.schema import Schema
from ffm_model.config.sections import normalize_name
from ffm_model.decoding.block import Block
from ffm_model.decoding.string_ops import fingerprint_array
from ffm_model.decoding.tokens import normalize_cells
from ffm_model.inference.predictor import Predictor
from pipelines.preprocessing.features.derived import derive_block
from pipelines.runtime.hashing import mix_bits

# The key of a row that has no value. Every other key is a non-negative int64.
MISSING_KEY = -1


def hash_tokens(cells: pa.DictionaryArray) -> np.ndarray:
    """Returns each row's token as a 63-bit hash, or MISSING_KEY for an empty cell."""
    tokens = normalize_cells(cells.dictionary)
    is_empty = np.asarray(pc.equal(tokens, ""))
    return np.where(is_empty, MISSING_KEY, fingerprint_array(tokens))[cells.indices.to_numpy()]


def combine_keys(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Returns one key for each row of several key columns, or MISSING_KEY if all are missing."""
    if len(columns) == 1:
        return columns[0]
    hashes = np.zeros(len(columns[0]), np.uint64)
    for keys in columns:
        hashes = mix_bits(hashes ^ keys.view(np.uint64))
    is_missing = np.all([keys == MISSING_KEY for keys in columns], axis=0)
    return np.where(is_missing, MISSING_KEY, (hashes >> np.uint64(1)).view(np.int64))


@dataclasses.dataclass(frozen=True)
class GroupKey:
    """The values that the rows of a group share.

    Values are used before vocabulary lookup, so out-of-vocabulary tokens stay in separate groups.

    Attributes:
        name: The column or field that was requested.
        raw_columns: Columns of the input, which the job must keep.
        derived_columns: Outputs of the schema's `derive`.
        encoded_fields: Fields whose value exists only as a feature: calendar fields, joined
            columns, aggregates, and the binned parts of a cross.
    """

    name: str
    raw_columns: tuple[str, ...]
    derived_columns: tuple[str, ...]
    encoded_fields: tuple[str, ...]

    @classmethod
    def from_name(cls, name: str, schema: Schema) -> Self:
        """Resolves the name of a field or, failing that, of a column."""
        if name not in schema.fields:
            name = next(
                (other for other in schema.fields if normalize_name(other) == normalize_name(name)),
                name,
            )
        field = schema.fields.get(name)
        columns = []
        encoded_fields = []
        if field is None:
            columns.append(name)
        else:
            for part_name in field.cross if isinstance(field, Cross) else [name]:
                part = schema.fields[part_name]
                is_looked_up = not schema.table_columns.keys().isdisjoint(
                    schema.get_graph_inputs(part_name)
                )
                if is_looked_up and is_multi_valued(part):
                    raise FfmError(f"Rows cannot be grouped by the multi-valued {part_name!r}.")
                if (
                    is_looked_up
                    or isinstance(part, Calendar)
                    or (isinstance(field, Cross) and is_binned(part))
                ):
                    encoded_fields.append(part_name)
                else:
                    columns.append(schema.get_column(part_name))
        return cls(
            name,
            raw_columns=tuple(column for column in columns if column not in schema.derived_columns),
            derived_columns=tuple(column for column in columns if column in schema.derived_columns),
            encoded_fields=tuple(encoded_fields),
        )

    def compute_keys(self, predictor: Predictor, block: Block, rows: Rows | None) -> np.ndarray:
        """Returns each row's group, or MISSING_KEY, given the `rows` that `block` is encoded as."""
        if rows is None:
            return np.zeros(0, np.int64)
        keys = [hash_tokens(block.kept[column]) for column in self.raw_columns]
        if self.derived_columns:
            derived = derive_block(block, predictor.schema)
            schema = predictor.schema.after_derive
            keys += [_hash_column(derived, schema, column) for column in self.derived_columns]
        keys += [_get_feature_keys(predictor, rows, field) for field in self.encoded_fields]
        return combine_keys(keys)


def _hash_column(block: Block, schema: Schema, column: str) -> np.ndarray:
    if column in schema.text_columns:
        return hash_tokens(block.get_text_columns()[schema.text_columns.index(column)])
    numbers = block.numbers[schema.numeric_columns.index(column)] + 0.0  # Turns -0.0 into 0.0.
    texts = pa.array(numbers, from_pandas=True).cast(pa.string()).fill_null("")
    return hash_tokens(texts.dictionary_encode())


def _get_feature_keys(predictor: Predictor, rows: Rows, field: str) -> np.ndarray:
    """Returns each row's feature index within a single-valued field."""
    field_index = list(predictor.schema.fields).index(field)
    start, stop = predictor.model.features.offsets[field_index : field_index + 2]
    indices = rows.ids[(rows.ids >= start) & (rows.ids < stop)].astype(np.int64) - start
    return np.where(indices == MISSING, MISSING_KEY, indices)
