"""The `preprocessing_fn`: packed raw columns in, feature ids and values out.

Fields of one type share their operations, so tracing, saving and serving stay quick for any
number of fields.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ffm_model.config.features import MISSING, RESERVED_FEATURE_COUNT, VALUE_LIMIT, Features
from ffm_model.config.fields import (
    Calendar,
    Categorical,
    Cross,
    Numeric,
    has_values,
    is_multi_valued,
)
from ffm_model.decoding import times
from ffm_model.decoding.string_ops import normalize_tensor, rewrite_matches, split_strings
from ffm_model.decoding.tokens import BRACKETED, TOKEN_PREFIX, WEIGHT_SUFFIX, make_bracket_rules
from pipelines.preprocessing.features.derived import add_derived
from pipelines.preprocessing.features.lookup import FeatureLookup


class _DenseFeatures(NamedTuple):
    """Fields with one feature a row: int64 ids and float32 values [batch, len(fields)]."""

    fields: list[int]
    ids: tf.Tensor
    values: tf.Tensor | None = None

    def broadcast_rows(self, row_count: tf.Tensor) -> "_DenseFeatures":
        shape = [row_count, len(self.fields)]
        values = None if self.values is None else tf.broadcast_to(self.values, shape)
        return _DenseFeatures(self.fields, tf.broadcast_to(self.ids, shape), values)


class _RaggedFeatures(NamedTuple):
    """Multi-valued fields: each row's cell is `counts` entries of `ids`, from `starts`."""

    fields: list[int]
    ids: tf.Tensor
    values: tf.Tensor
    starts: tf.Tensor
    counts: tf.Tensor


class CrossCombinations(NamedTuple):
    """The combinations of one cross in a batch.

    Attributes:
        part_indices: For each part, [combinations] feature indices within its field.
        rows: [combinations] row indices, or None if each row has exactly one combination.
        values: [combinations] values of the multi-valued part, or None if there is none.
    """

    part_indices: list[tf.Tensor]
    rows: tf.Tensor | None
    values: tf.Tensor | None
    row_count: tf.Tensor


class Encoder:
    """Maps the inputs in `ffm_model.config.packing` to the `ids`, `values` and `counts` of `Rows`.

    `ids` and `values` are [batch, num_fields], or ragged if a field is multi-valued. An output
    that would be all ones is left out.
    """

    def __init__(self, features: Features) -> None:
        self._raw_schema = features.schema
        self._schema = features.schema.after_derive
        self._names = list(self._schema.fields)
        self._columns = list(map(self._schema.get_column, self._names))
        self._features = [features.fields[name] for name in self._names]
        self._offsets = features.offsets
        self._lookup = FeatureLookup(features)
        self.table = self._lookup.table

    def __call__(self, inputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        inputs = {name: getattr(tensor, "flat_values", tensor) for name, tensor in inputs.items()}
        dense_groups, ragged_groups = self._encode_base_fields(
            add_derived(self._raw_schema, inputs)
        )
        for index, field in enumerate(self._schema.fields.values()):
            if isinstance(field, Cross):
                combinations = self._combine_parts(field, dense_groups, ragged_groups)
                ids = self._lookup.look_up_cross(combinations.part_indices, index)
                if combinations.rows is None:
                    dense_groups.append(_DenseFeatures([index], ids[:, None]))
                    continue
                weights = tf.cast(combinations.values, tf.float64)
                rows = tf.range(combinations.row_count)
                cell_fields = tf.fill(tf.shape(rows), index)
                ragged_groups.append(
                    self._normalize_cells(
                        [index], ids, weights, combinations.rows, cell_fields, rows[:, None]
                    )
                )
        return self._assemble(dense_groups, ragged_groups)

    def find_combinations(self, inputs: Mapping[str, tf.Tensor], name: str) -> CrossCombinations:
        """Returns what a cross looks up, for packed rows that have the derived columns already."""
        field = self._schema.fields[name]
        assert isinstance(field, Cross)
        return self._combine_parts(field, *self._encode_base_fields(inputs))

    def _encode_base_fields(
        self, inputs: Mapping[str, tf.Tensor]
    ) -> tuple[list[_DenseFeatures], list[_RaggedFeatures]]:
        """Encodes every field but the crosses."""
        dense_groups = list(self._encode_numbers(inputs)) + list(self._encode_calendar(inputs))
        if "codes" in inputs:  # One row of numbers may stand for every row.
            dense_groups = [
                group.broadcast_rows(tf.shape(inputs["codes"])[0]) for group in dense_groups
            ]
        # A cell maps to one field of its group, so fields that share a column are separated.
        groups: dict[tuple[str | None, bool, bool, int], list[int]] = {}
        for index, field in enumerate(self._schema.fields.values()):
            if isinstance(field, Categorical):
                column_use_index = self._columns[:index].count(self._columns[index])
                group_key = field.separator, field.weighted, field.brackets, column_use_index
                groups.setdefault(group_key, []).append(index)
        ragged_groups = []
        for (separator, weighted, brackets, _), fields in groups.items():
            if separator:
                ragged_groups.append(
                    self._encode_lists(inputs, fields, separator, weighted, brackets)
                )
            else:
                cells, cell_fields, codes = self._select_cells(inputs, fields)
                cell_ids = self._lookup.look_up_raw_tokens(cells, cell_fields)
                dense_groups.append(_DenseFeatures(fields, tf.gather(cell_ids, codes)))
        return dense_groups, ragged_groups

    def _combine_parts(
        self, field: Cross, dense_groups: list[_DenseFeatures], ragged_groups: list[_RaggedFeatures]
    ) -> CrossCombinations:
        parts = [self._names.index(name) for name in field.cross]
        ids = {
            part: group.ids[:, group.fields.index(part)]
            for group in dense_groups
            for part in parts
            if part in group.fields
        }
        row_count = tf.size(next(iter(ids.values())))
        rows = None
        values = None
        for group in ragged_groups:
            for part in set(parts).intersection(group.fields):
                column = group.fields.index(part)
                starts = group.starts[:, column]
                entries = tf.ragged.range(starts, starts + group.counts[:, column])
                rows = entries.value_rowids()
                values = tf.gather(group.values, entries.values)
                ids = {other: tf.gather(other_ids, rows) for other, other_ids in ids.items()}
                ids[part] = tf.gather(group.ids, entries.values)
        part_indices = [ids[part] - self._offsets[part] for part in parts]
        return CrossCombinations(part_indices, rows, values, row_count)

    def _select_cells(
        self, inputs: Mapping[str, tf.Tensor], fields: list[int]
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns some columns' cells, each cell's field, and [batch, len(fields)] codes."""
        text_columns = self._schema.text_columns
        column_indices = [text_columns.index(self._columns[field]) for field in fields]
        column_fields = np.full(len(text_columns), -1, np.int32)
        column_fields[column_indices] = fields
        cells = inputs["cells"]
        cell_fields = tf.gather(column_fields, inputs["cell_columns"])
        if column_indices == list(range(len(text_columns))):
            return cells, cell_fields, inputs["codes"]
        selected = tf.where(cell_fields >= 0)
        new_codes = tf.cumsum(tf.cast(cell_fields >= 0, tf.int32), exclusive=True)
        codes = tf.gather(new_codes, tf.gather(inputs["codes"], column_indices, axis=1))
        return tf.gather_nd(cells, selected), tf.gather_nd(cell_fields, selected), codes

    def _select_numbers(self, inputs: Mapping[str, tf.Tensor], columns: list[str]) -> tf.Tensor:
        all_columns = self._schema.numeric_columns
        if columns == all_columns:
            return inputs["numbers"]
        return tf.gather(inputs["numbers"], [all_columns.index(name) for name in columns], axis=1)

    def _encode_numbers(self, inputs: Mapping[str, tf.Tensor]) -> Iterator[_DenseFeatures]:
        encodings: dict[str, list[int]] = {}
        for index, field in enumerate(self._schema.fields.values()):
            if isinstance(field, Numeric):
                encodings.setdefault(field.encoding, []).append(index)
        for encoding, fields in encodings.items():
            numbers = self._select_numbers(inputs, [self._columns[field] for field in fields])
            features = [self._features[field] for field in fields]
            if encoding == "token":
                yield _DenseFeatures(fields, self._lookup.look_up_numbers(numbers, fields))
            elif encoding == "bins":
                bins = _find_bins(numbers, [field.edges for field in features])
                yield _DenseFeatures(fields, self._compute_numeric_ids(numbers, fields, bins))
            else:
                centers, scales = np.array([(field.center, field.scale) for field in features]).T
                scaled = tf.clip_by_value((numbers - centers) / scales, -VALUE_LIMIT, VALUE_LIMIT)
                values = tf.where(tf.math.is_nan(numbers), 1.0, tf.cast(scaled, tf.float32))
                yield _DenseFeatures(fields, self._compute_numeric_ids(numbers, fields, 0), values)

    def _encode_calendar(self, inputs: Mapping[str, tf.Tensor]) -> Iterator[_DenseFeatures]:
        fields = [
            index
            for index, field in enumerate(self._schema.fields.values())
            if isinstance(field, Calendar)
        ]
        time = self._schema.time
        if not fields or not time:
            return
        if time.column in self._schema.numeric_columns:
            seconds = times.scale_epoch(self._select_numbers(inputs, [time.column]), time.format)
        else:
            cells, _, codes = self._select_cells(inputs, fields[:1])
            seconds = tf.gather(times.parse_times(normalize_tensor(cells), time.format), codes)
        units = [self._schema.fields[self._names[field]].type for field in fields]
        indices = tf.concat([times.compute_calendar_index(seconds, unit) for unit in units], axis=1)
        yield _DenseFeatures(
            fields, self._compute_numeric_ids(indices, fields, tf.cast(indices, tf.int64))
        )

    def _compute_numeric_ids(
        self, numbers: tf.Tensor, fields: list[int], indices: tf.Tensor
    ) -> tf.Tensor:
        offsets = self._offsets[fields]
        return tf.where(
            tf.math.is_nan(numbers), offsets + MISSING, indices + (offsets + RESERVED_FEATURE_COUNT)
        )

    def _encode_lists(
        self,
        inputs: Mapping[str, tf.Tensor],
        fields: list[int],
        separator: str,
        weighted: bool,
        brackets: bool,
    ) -> _RaggedFeatures:
        cells, cell_fields, codes = self._select_cells(inputs, fields)
        if brackets:
            cells = rewrite_matches(cells, BRACKETED, make_bracket_rules(separator))
        entries, segment_ids = split_strings(cells, separator)
        entries = normalize_tensor(entries)
        nonempty = tf.where(tf.not_equal(entries, ""))
        tokens = tf.gather_nd(entries, nonempty)
        segment_ids = tf.gather_nd(segment_ids, nonempty)
        weights = tf.ones_like(segment_ids, tf.float64)
        if weighted:
            weight_texts = tf.strings.regex_replace(tokens, TOKEN_PREFIX, "")
            weights = tf.clip_by_value(
                tf.strings.to_number(weight_texts, tf.float64), -1e100, 1e100
            )
            scales = tf.gather(np.array([field.scale for field in self._features]), cell_fields)
            weights /= tf.gather(scales, segment_ids)
            tokens = normalize_tensor(tf.strings.regex_replace(tokens, WEIGHT_SUFFIX, ""))
        ids = self._lookup.look_up_tokens(tokens, tf.gather(cell_fields, segment_ids))
        return self._normalize_cells(
            fields, ids, weights, segment_ids, cell_fields, codes, weighted
        )

    def _normalize_cells(
        self,
        fields: list[int],
        ids: tf.Tensor,
        weights: tf.Tensor,
        segment_ids: tf.Tensor,
        cell_fields: tf.Tensor,
        codes: tf.Tensor,
        weighted: bool = False,
    ) -> _RaggedFeatures:
        """Scales each cell to unit L2 norm or, if `weighted`, clips its norm to VALUE_LIMIT.

        `ids`, `weights` and `segment_ids` (cell indices) are [entries]. `cell_fields` is [cells],
        and `codes` is [batch, len(fields)].
        """
        cell_count = tf.size(cell_fields, tf.int64)
        feature_count = int(self._offsets[-1])
        # Repeats, such as two unseen tokens, become one feature with their summed weight.
        entries, entry_indices = tf.unique(segment_ids * feature_count + ids)
        ids = entries % feature_count
        segment_ids = entries // feature_count
        weights = tf.math.unsorted_segment_sum(weights, entry_indices, tf.size(entries))
        norms = tf.sqrt(tf.math.unsorted_segment_sum(weights**2, segment_ids, cell_count))
        divisors = tf.maximum(norms / VALUE_LIMIT, 1) if weighted else norms
        values = tf.cast(weights / tf.gather(divisors, segment_ids), tf.float32)

        # After the entries comes one missing feature for each field, for the empty cells.
        counts = tf.math.unsorted_segment_sum(tf.ones_like(ids, tf.int32), segment_ids, cell_count)
        starts = tf.where(counts > 0, tf.cumsum(counts, exclusive=True), tf.size(ids) + cell_fields)
        return _RaggedFeatures(
            fields,
            tf.concat([ids, self._offsets[:-1] + MISSING], axis=0),
            tf.concat([values, tf.ones([len(self._names)])], axis=0),
            tf.gather(starts, codes),
            tf.gather(tf.maximum(counts, 1), codes),
        )

    def _assemble(
        self, dense_groups: list[_DenseFeatures], ragged_groups: list[_RaggedFeatures]
    ) -> dict[str, tf.Tensor]:
        """Puts every row's features in field order."""
        order = np.argsort(
            [index for group in dense_groups for index in group.fields]
            + [index for group in ragged_groups for index in group.fields]
        )

        def concat_in_field_order(columns: list[tf.Tensor]) -> tf.Tensor:
            joined = tf.concat(columns, axis=1)
            if (order != np.arange(len(order))).any():
                joined = tf.gather(joined, order, axis=1)
            return tf.ensure_shape(joined, [None, len(order)])

        fields = self._schema.fields.values()
        values = [
            tf.ones_like(group.ids, tf.float32) if group.values is None else group.values
            for group in dense_groups
        ]
        if not any(map(is_multi_valued, fields)):
            outputs = {"ids": concat_in_field_order([group.ids for group in dense_groups])}
            if any(map(has_values, fields)):
                outputs["values"] = concat_in_field_order(values)
            return outputs

        groups = [*map(_to_ragged, dense_groups, values), *ragged_groups]
        group_offsets = tf.unstack(
            tf.cumsum([tf.size(group.ids) for group in groups], exclusive=True)
        )
        starts = concat_in_field_order(
            [group.starts + offset for group, offset in zip(groups, group_offsets, strict=True)]
        )
        counts = concat_in_field_order([group.counts for group in groups])
        starts_flat = tf.reshape(starts, [-1])
        entry_indices = tf.ragged.range(
            starts_flat, starts_flat + tf.reshape(counts, [-1])
        ).flat_values
        row_lengths = tf.cast(tf.reduce_sum(counts, axis=1), tf.int64)

        def gather_rows(group_entries: list[tf.Tensor]) -> tf.RaggedTensor:
            entries = tf.gather(tf.concat(group_entries, axis=0), entry_indices)
            return tf.RaggedTensor.from_row_lengths(entries, row_lengths, validate=False)

        return {
            "ids": gather_rows([group.ids for group in groups]),
            "values": gather_rows([group.values for group in groups]),
            "counts": tf.cast(counts, tf.int64),
        }


def _find_bins(numbers: tf.Tensor, edges: list[tuple[float, ...]]) -> tf.Tensor:
    """Counts the edges at or below each of the float64 numbers [batch, len(edges)]."""
    padded = np.full((len(edges), max(map(len, edges)) + 1), np.inf)
    for row, field_edges in zip(padded, edges, strict=True):
        row[: len(field_edges)] = field_edges
    # Infinity would otherwise pass the padding too.
    finite = tf.minimum(tf.transpose(numbers), np.finfo(np.float64).max)
    return tf.transpose(tf.searchsorted(padded, finite, side="right", out_type=tf.int64))


def _to_ragged(group: _DenseFeatures, values: tf.Tensor) -> _RaggedFeatures:
    starts = tf.reshape(tf.range(tf.size(group.ids)), [-1, len(group.fields)])
    ids = tf.reshape(group.ids, [-1])
    values = tf.reshape(values, [-1])
    return _RaggedFeatures(group.fields, ids, values, starts, tf.ones_like(starts))
