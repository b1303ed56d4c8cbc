"""Decoded rows, in the form that passes between the stages of a pipeline."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ffm_model.config.schema import Schema
from ffm_model.decoding.pack import PackedArrays, index_cells

# The keys of `Block.extras`.
TIMES = "times"
IMPRESSIONS = "impressions"
ORDINALS = "ordinals"
# Of a delayed label: the epoch seconds of each conversion, NaN for other rows; and, once the label
# is corrected, the fraction of conversions that arrive within the row's age.
EVENT_TIMES = "event_times"
MATURITIES = "maturities"


@dataclasses.dataclass
class Block:
    """Decoded rows, in the order of the schema's `text_columns` and `numeric_columns`.

    Attributes:
        cells: The distinct cells of each text column.
        codes: int32 [text columns, rows] indices into those cells.
        numbers: float64 [numeric columns, rows], NaN where missing.
        labels: float64 [rows] fraction of positives.
        weights: float64 [rows].
        extras: Where they apply, each row's epoch seconds as TIMES, NaN where missing; the
            IMPRESSIONS that it stands for; and its index among the usable rows as ORDINALS.
        kept: The text of other columns that were asked for.
    """

    cells: list[pa.StringArray]
    codes: np.ndarray
    numbers: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    extras: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    kept: dict[str, pa.DictionaryArray] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_columns(
        cls,
        texts: Sequence[pa.DictionaryArray],
        numbers: Sequence[np.ndarray],
        labels: np.ndarray,
        weights: np.ndarray,
    ) -> "Block":
        """Builds a block from columns."""
        codes = np.array([text.indices.to_numpy() for text in texts], np.int32)
        return cls(
            [text.dictionary for text in texts],
            codes.reshape(len(texts), len(labels)),
            np.array(numbers, np.float64).reshape(len(numbers), len(labels)),
            labels,
            weights,
        )

    @classmethod
    def concatenate(cls, blocks: Sequence["Block"]) -> "Block":
        """Concatenates blocks, and drops the cells that no row holds."""
        text_columns = zip(*(block.get_text_columns() for block in blocks), strict=True)
        joined = cls.from_columns(
            list(map(_concatenate_texts, text_columns)),
            list(np.concatenate([block.numbers for block in blocks], axis=1)),
            np.concatenate([block.labels for block in blocks]),
            np.concatenate([block.weights for block in blocks]),
        )
        joined.kept = {
            name: _concatenate_texts([block.kept[name] for block in blocks])
            for name in blocks[0].kept
        }
        joined.extras = {
            name: np.concatenate([block.extras[name] for block in blocks])
            for name in blocks[0].extras
        }
        return joined

    @classmethod
    def from_arrow(cls, batch: pa.RecordBatch) -> "Block":
        """Reads what `to_arrow` wrote."""
        groups: dict[str, dict[str, pa.Array]] = collections.defaultdict(dict)
        for name, column in zip(batch.column_names, batch.columns, strict=True):
            prefix, _, key = name.partition(":")
            groups[prefix][key] = column if prefix in ("text", "kept") else column.to_numpy()
        block = cls.from_columns(
            list(groups["text"].values()),
            list(groups["number"].values()),
            groups["label"][""],
            groups["weight"][""],
        )
        block.extras = groups["extra"]
        block.kept = groups["kept"]
        return block

    def to_arrow(self) -> pa.RecordBatch:
        """Returns columns named like `text:0`, `number:0`, `extra:times`, `label` and `weight`."""
        groups: dict[str, dict[Any, Any]] = {
            "text": dict(enumerate(self.get_text_columns())),
            "number": dict(enumerate(self.numbers)),
            "extra": self.extras,
            "kept": self.kept,
        }
        columns = {
            f"{prefix}:{key}": column
            for prefix, group in groups.items()
            for key, column in group.items()
        }
        return pa.record_batch(columns | {"label": self.labels, "weight": self.weights})

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def impressions(self) -> np.ndarray:
        """The number of rows that each row stands for."""
        return self.extras[IMPRESSIONS] if IMPRESSIONS in self.extras else np.ones(len(self))

    def get_text_columns(self) -> list[pa.DictionaryArray]:
        """Returns the text columns."""
        return [
            pa.DictionaryArray.from_arrays(codes, cells, safe=False)
            for codes, cells in zip(self.codes, self.cells, strict=True)
        ]

    def take(self, rows: np.ndarray) -> "Block":
        """Returns the rows at the given indices. They share this block's distinct cells."""
        return Block(
            self.cells,
            self.codes.take(rows, axis=1),
            self.numbers.take(rows, axis=1),
            self.labels[rows],
            self.weights[rows],
            {name: column.take(rows) for name, column in self.extras.items()},
            {name: column.take(rows) for name, column in self.kept.items()},
        )

    def select_columns(self, schema: Schema, other: Schema) -> "Block":
        """Returns these rows of `schema` with only the columns of `other`, which has fewer."""
        text_indices = [schema.text_columns.index(name) for name in other.text_columns]
        numeric_indices = [schema.numeric_columns.index(name) for name in other.numeric_columns]
        return dataclasses.replace(
            self,
            cells=[self.cells[index] for index in text_indices],
            codes=self.codes[text_indices],
            numbers=self.numbers[numeric_indices],
        )

    def to_signature_inputs(self, schema: Schema) -> dict[str, Any]:
        """Returns each column as a serving signature takes it."""
        texts = [
            np.asarray(text.dictionary_decode().cast(pa.binary()))
            for text in self.get_text_columns()
        ]
        names = schema.text_columns + schema.numeric_columns
        return dict(zip(names, [*texts, *self.numbers], strict=True))

    def pack(self) -> PackedArrays:
        """Returns the packed inputs of the transform graph; see `ffm_model.config.packing`."""
        cell_columns, codes = index_cells(list(map(len, self.cells)), self.codes)
        return {
            "cells": pa.concat_arrays(self.cells or [pa.array([], pa.string())]).cast(pa.binary()),
            "cell_columns": cell_columns,
            "codes": codes,
            "numbers": np.ascontiguousarray(self.numbers.T),
        }


def _concatenate_texts(columns: Sequence[pa.DictionaryArray]) -> pa.DictionaryArray:
    return pa.concat_arrays([column.dictionary_decode() for column in columns]).dictionary_encode()
