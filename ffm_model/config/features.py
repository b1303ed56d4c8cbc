"""Each field's vocabulary or bins, and how features are numbered, named and stored."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ffm_model.config.fields import Calendar, Categorical, Cross, Field, Numeric, has_vocabulary
from ffm_model.config.schema import Schema

# Indices within a field. Its tokens, bins or hash buckets follow the two reserved features.
MISSING = 0
UNSEEN = 1
RESERVED_FEATURE_COUNT = 2

# The bound on a scaled value's magnitude, and on a weighted cell's L2 norm.
VALUE_LIMIT = 4.0

CROSS_SEPARATOR = " \N{MULTIPLICATION SIGN} "

_MIN_EDGE_DIGITS = 4
# An edge that this many digits represent exactly, such as a price, is not rounded.
_MAX_EXACT_EDGE_DIGITS = 6
_TOKEN_COLUMNS = {"categorical": "tokens", "cross": "crossed"}
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


@dataclasses.dataclass(frozen=True)
class FieldFeatures:
    """The result of analyzing one field.

    Attributes:
        tokens: The vocabulary in feature order: strings, or float64 for a numeric field. For a
            cross, each token packs one int32 per part: a feature's index within that field.
        edges: The increasing edges between bins. A bin includes its lower edge.
        center: The median, which is subtracted from a `value` field.
        scale: The scale that a `value` field, or a weighted token's weight, is divided by.
    """

    tokens: pa.Array = dataclasses.field(default_factory=lambda: pa.array([], pa.string()))
    edges: tuple[float, ...] = ()
    center: float = 0.0
    scale: float = 1.0

    def get_part_indices(self, num_parts: int) -> np.ndarray:
        """Returns a cross's vocabulary as int32 [tokens, num_parts]."""
        tokens = self.tokens.cast(pa.binary()).cast(pa.binary(4 * num_parts))
        count = len(tokens) * num_parts
        byte_offset = tokens.offset * 4 * num_parts
        indices = np.frombuffer(tokens.buffers()[1] or b"", "<i4", count, byte_offset)
        return indices.reshape(-1, num_parts)


@dataclasses.dataclass(frozen=True)
class Features:
    """Every field's features. Feature ids are consecutive, in the schema's field order."""

    schema: Schema
    fields: dict[str, FieldFeatures]

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The number of features in each field."""
        return np.array(
            [
                RESERVED_FEATURE_COUNT + _count_features(field, self.fields[name])
                for name, field in self.schema.fields.items()
            ]
        )

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """Each field's first id, followed by the number of features."""
        return np.concatenate([[0], np.cumsum(self.sizes)])

    @functools.cached_property
    def suffixes(self) -> pa.LargeStringArray:
        """What follows the field in each feature's name, such as ` in [20, 30)` or `=Comedy`."""

        @functools.cache
        def get_suffixes(name: str) -> pa.Array:
            field = self.schema.fields[name]
            analysis = self.fields[name]
            if isinstance(field, Cross) and has_vocabulary(field):
                part_indices = analysis.get_part_indices(len(field.cross)).T
                strings: list[str | pa.Array] = []
                for part_name, indices in zip(field.cross, part_indices, strict=True):
                    separator = CROSS_SEPARATOR if strings else " has "
                    strings += [separator + part_name, get_suffixes(part_name).take(indices)]
                suffixes = _concatenate_strings(*strings)
            else:
                suffixes = _format_suffixes(field, analysis).cast(pa.large_string())
            reserved_suffixes = pa.array([" is missing", " is unseen"], suffixes.type)
            return pa.concat_arrays([reserved_suffixes, suffixes])

        return pa.concat_arrays(list(map(get_suffixes, self.schema.fields)))

    def get_reference_values(self) -> dict[str, str | float]:
        """Maps each `training_only` column to the reference value that scoring gives it."""
        values: dict[str, str | float] = {}
        for column, name in self.schema.training_only_columns.items():
            field = self.schema.fields[name]
            assert isinstance(field, Categorical | Numeric)
            values[column] = _choose_reference_value(field, self.fields[name])
        return values

    def get_feature_name(self, feature_id: int) -> str:
        """Returns a feature's readable name, such as `age in [20, 30)` or `genre=Comedy`."""
        field_index = np.searchsorted(self.offsets, feature_id, side="right") - 1
        return f"{list(self.schema.fields)[field_index]}{self.suffixes[feature_id]}"

    def to_parquet(self) -> bytes:
        """Returns a Parquet file with one row for each field."""
        analyses = [self.fields[name] for name in self.schema.fields]
        vocabularies = [analysis.tokens for analysis in analyses]
        columns = {
            "field": list(self.schema.fields),
            "tokens": _make_list_column(vocabularies, pa.string()),
            "numbers": _make_list_column(vocabularies, pa.float64()),
            "crossed": _make_list_column(vocabularies, pa.binary()),
            "edges": pa.array([analysis.edges for analysis in analyses], pa.list_(pa.float64())),
            "center": [float(analysis.center) for analysis in analyses],
            "spread": [float(analysis.scale) for analysis in analyses],
        }
        sink = pa.BufferOutputStream()
        pq.write_table(pa.table(columns), sink, use_dictionary=False, write_statistics=False)
        return bytes(sink.getvalue())

    @classmethod
    def from_parquet(cls, schema: Schema, data: bytes) -> Self:
        """Reads what `to_parquet` wrote."""
        table = pq.ParquetFile(pa.BufferReader(data)).read()
        fields = {
            name: FieldFeatures(
                table[_TOKEN_COLUMNS.get(field.type, "numbers")][row].values,
                tuple(table["edges"][row].as_py()),
                table["center"][row].as_py(),
                table["spread"][row].as_py(),
            )
            for row, (name, field) in enumerate(schema.fields.items())
        }
        return cls(schema, fields)


def _count_features(field: Field, analysis: FieldFeatures) -> int:
    """Returns the number of a field's features, excluding the reserved ones."""
    if has_vocabulary(field):
        return len(analysis.tokens)
    if isinstance(field, Categorical | Cross):
        return field.hash_buckets or 0
    if isinstance(field, Calendar):
        return 24 if field.type == "hour" else len(_WEEKDAYS)
    return 1 if field.encoding == "value" else len(analysis.edges) + 1


def _format_suffixes(field: Field, analysis: FieldFeatures) -> pa.Array:
    if has_vocabulary(field):
        return pc.binary_join_element_wise("=", analysis.tokens.cast(pa.string()), "")
    if isinstance(field, Categorical | Cross):
        buckets = pa.array(np.arange(_count_features(field, analysis))).cast(pa.string())
        return pc.binary_join_element_wise(" in bucket ", buckets, "")
    if isinstance(field, Calendar):
        values = range(24) if field.type == "hour" else _WEEKDAYS
        return pa.array([f"={value}" for value in values])
    if field.encoding == "value":
        return pa.array([""])
    return pa.array([f" in {name}" for name in format_bin_names(analysis.edges)])


def _choose_reference_value(field: Categorical | Numeric, analysis: FieldFeatures) -> str | float:
    """Returns the field's `reference`, or else its most frequent token or its median."""
    if field.reference is not None:
        return field.reference
    if not len(analysis.tokens):
        return "" if isinstance(field, Categorical) else analysis.center
    token = analysis.tokens[0].as_py()
    if isinstance(field, Categorical) and field.weighted and token:
        return f"{token}:{analysis.scale!r}"
    return token


def pack_cross_tokens(part_indices: Any) -> pa.Array:
    """Packs the feature indices of a cross's parts, [num_parts, num_tokens], into its tokens."""
    rows = np.ascontiguousarray(np.transpose(part_indices), "<i4")
    tokens = pa.Array.from_buffers(
        pa.binary(4 * len(part_indices)), len(rows), [None, pa.py_buffer(rows)]
    )
    return tokens.cast(pa.binary())


def format_bin_names(edges: Sequence[float]) -> list[str]:
    """Returns the names, such as `[20, 30)`, of the `len(edges) + 1` bins."""
    bounds = [repr(edge).removesuffix(".0") for edge in (-np.inf, *_round_edges(edges), np.inf)]
    return [f"[{low}, {high})" for low, high in itertools.pairwise(bounds)]


def _round_edges(edges: Sequence[float]) -> Sequence[float]:
    """Rounds the edges' fractions to the fewest significant digits that keep them increasing."""
    for digit_count in range(_MIN_EDGE_DIGITS, 17):
        rounded = [_round_edge(edge, digit_count) for edge in edges]
        if all(low < high for low, high in itertools.pairwise(rounded)):
            return rounded
    return edges


def _round_edge(edge: float, digit_count: int) -> float:
    if float(f"{edge:.{_MAX_EXACT_EDGE_DIGITS}g}") == edge:
        return edge
    return round(edge, max(0, digit_count - 1 - math.floor(math.log10(abs(edge)))))


def _concatenate_strings(*parts: str | pa.Array) -> pa.Array:
    """Concatenates large-string arrays and constants element-wise."""
    strings = [
        pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in parts
    ]
    return pc.binary_join_element_wise(*strings, pa.scalar("", pa.large_string()))


def _make_list_column(arrays: list[pa.Array], value_type: pa.DataType) -> pa.Array:
    """Returns one list for each array. It is empty unless the array has `value_type`."""
    lists = [array if array.type == value_type else pa.array([], value_type) for array in arrays]
    offsets = np.cumsum([0, *map(len, lists)])
    return pa.LargeListArray.from_arrays(offsets, pa.concat_arrays(lists))
