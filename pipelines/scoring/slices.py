"""Names the slices that each row belongs to, for `--by`."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.errors import FfmError
from ffm_model.config.features import MISSING, Features, format_bin_names
from ffm_model.config.fields import Categorical, Numeric, is_training_only
from ffm_model.config.limits import MAX_SLICES
from ffm_model.config.rows import Rows
from ffm_model.config.schema import Schema
from ffm_model.decoding.decode import DecodeResult
from ffm_model.decoding.numbers import parse_numbers
from ffm_model.decoding.tokens import extract_tokens, normalize_cells, split_cells
from ffm_model.models.bins import compute_quantile_edges
from pipelines.readers.read import ReadBlock

_BIN_COUNT = 10
# A column is binned if its first block has more distinct numbers than these. The higher limit is
# for integers that are not a field of the model, since those are often ids.
_MAX_UNBINNED_NUMBERS = 20
_MAX_UNBINNED_INTEGERS = 1000
_MAX_NON_NUMERIC_FRACTION = 0.01


@dataclasses.dataclass(frozen=True)
class Slicer:
    """Assigns rows to slices by one column or field.

    Attributes:
        name: The column or field that was requested.
        column: The raw column to slice by, or None to slice by the field's encoded features.
        field: The categorical field that defines how `column` is tokenized, if there is one.
        edges: The bin edges, if `column` is binned.
    """

    name: str
    column: str | None
    field: Categorical | None = None
    edges: tuple[float, ...] = ()

    @classmethod
    def from_name(cls, name: str, schema: Schema) -> Self:
        """Resolves the name of a field or, failing that, of a column."""
        field = schema.fields.get(name)
        if not field:
            return cls(name, name)
        column = schema.get_column(name)
        if column in schema.table_columns:
            return cls(name, None)
        if isinstance(field, Categorical) and column not in schema.derived_columns:
            return cls(name, column, field)
        if isinstance(field, Numeric) and column not in schema.derived_columns:
            needs_raw_column = field.encoding != "bins" or is_training_only(field)
            return cls(name, column if needs_raw_column else None)
        return cls(name, None)

    def fit_bins(self, first_block: ReadBlock | None, schema: Schema) -> Self:
        """Returns a slicer with quantile bins, if the column has many distinct numbers."""
        field = schema.fields.get(self.name)
        is_token_field = self.field or (isinstance(field, Numeric) and field.encoding == "token")
        if not first_block or not self.column or is_token_field:
            return self
        cells = first_block.decoded.kept[self.column]
        numbers, is_non_numeric = parse_numbers(cells.dictionary, first_block.raw.decimal)
        distinct_numbers = numbers[np.isfinite(numbers)]
        is_quantity = field or (distinct_numbers % 1).any()
        max_count = _MAX_UNBINNED_NUMBERS if is_quantity else _MAX_UNBINNED_INTEGERS
        if len(distinct_numbers) <= max_count or is_non_numeric.mean() > _MAX_NON_NUMERIC_FRACTION:
            return self
        row_numbers = numbers[cells.indices.to_numpy()]
        edges = compute_quantile_edges(row_numbers[np.isfinite(row_numbers)], _BIN_COUNT)
        return dataclasses.replace(self, edges=tuple(edges.tolist()))

    def assign_rows(
        self, decoded: DecodeResult, features: Features | None, decimal: str | None
    ) -> tuple[pa.Array, np.ndarray]:
        """Returns parallel arrays of slice names and indices of usable rows.

        A row of a multi-valued field is in several slices. A missing value's slice is "".
        """
        if not self.column:
            assert features and decoded.rows
            return _assign_by_feature(decoded.rows, features, self.name)
        cells = decoded.kept[self.column].filter(decoded.errors.usable)
        if self.field and self.field.separator:
            return _assign_by_list_token(cells.dictionary_decode(), self.field)
        names = normalize_cells(cells.dictionary)
        if self.edges:
            numbers, _ = parse_numbers(cells.dictionary, decimal)
            bin_names = pa.array(format_bin_names(self.edges))
            bin_indices = np.searchsorted(self.edges, numbers, side="right")
            names = pc.if_else(np.isnan(numbers), "", bin_names.take(bin_indices))
        return names.take(cells.indices), np.arange(len(cells))


def slice_rows(
    slicers: Sequence[Slicer], decoded: DecodeResult, features: Features | None, decimal: str | None
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each slice's name and row indices. With several slicers, a name is `slicer=value`."""
    row_count = len(decoded.block)
    if not row_count:
        return
    for slicer in slicers:
        names, rows = slicer.assign_rows(decoded, features, decimal)
        encoded_names = pc.dictionary_encode(names)
        slice_count = len(encoded_names.dictionary)
        check_slice_count(slice_count, [slicer])
        # One integer for each (slice, row) pair, so that np.unique sorts and deduplicates them.
        pair_keys = encoded_names.indices.to_numpy().astype(np.int64) * row_count + rows
        slice_indices, rows = np.divmod(np.unique(pair_keys), row_count)
        offsets = np.searchsorted(slice_indices, np.arange(slice_count + 1))
        prefix = f"{slicer.name}=" if len(slicers) > 1 else ""
        for index, name in enumerate(encoded_names.dictionary.to_pylist()):
            yield f"{prefix}{name}", rows[offsets[index] : offsets[index + 1]]


def check_slice_count(slice_count: int, slicers: Sequence[Slicer]) -> None:
    """Raises if `slice_count` exceeds MAX_SLICES."""
    if slice_count > MAX_SLICES:
        names = " with ".join(repr(slicer.name) for slicer in slicers)
        raise FfmError(
            f"{names} has more values than the limit of {MAX_SLICES:,}. Slice by a coarser column."
        )


def _assign_by_feature(rows: Rows, features: Features, field: str) -> tuple[pa.Array, np.ndarray]:
    field_index = list(features.schema.fields).index(field)
    start, stop = features.offsets[field_index : field_index + 2]
    entries = np.flatnonzero((rows.ids >= start) & (rows.ids < stop))
    feature_names = pc.replace_substring_regex(
        features.suffixes[start:stop], "^(=| i[ns] | has )", ""
    ).cast(pa.string())
    feature_indices = rows.ids[entries] - start
    names = pc.if_else(feature_indices == MISSING, "", feature_names.take(feature_indices))
    return names, np.searchsorted(rows.compute_row_offsets(), entries, side="right") - 1


def _assign_by_list_token(cells: pa.Array, field: Categorical) -> tuple[pa.Array, np.ndarray]:
    tokens, rows = split_cells(cells, field.separator or "", field.brackets)
    if field.weighted:
        tokens = extract_tokens(tokens)
    empty_rows = np.setdiff1d(np.arange(len(cells)), rows)
    empty_names = pa.array([""] * len(empty_rows), pa.string())
    return pa.concat_arrays([tokens, empty_names]), np.concatenate([rows, empty_rows])
