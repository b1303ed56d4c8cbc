"""The transform graph of `pipelines/preprocessing/features/graph.py`, in ONNX operators."""

import collections
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.features import (
    MISSING,
    RESERVED_FEATURE_COUNT,
    UNSEEN,
    VALUE_LIMIT,
    Features,
)
from ffm_model.config.fields import Categorical, Cross, Numeric, is_multi_valued
from ffm_model.decoding.tokens import list_aliases
from ffm_model.export.onnx import strings, times
from ffm_model.export.onnx.batch import FeatureGroup, OnnxBatch
from ffm_model.export.onnx.graph import Graph, Tensor
from ffm_model.export.onnx.lookup import look_up_tuples

_MAX_WEIGHT = 1e100


class OnnxEncoder:
    """Encodes raw [batch] columns. Fields of one type share their nodes where they can.

    Attributes:
        invalid_masks: After `encode`, boolean [batch] tensors of rows that cannot be scored.
    """

    def __init__(self, graph: Graph, features: Features, columns: Mapping[str, Tensor]) -> None:
        self._graph = graph
        self._schema = features.schema
        self._names = list(self._schema.fields)
        self._fields = list(self._schema.fields.values())
        self._features = [features.fields[name] for name in self._names]
        self._sizes = features.sizes
        self._columns = columns
        self.invalid_masks: list[Tensor] = []

    def encode(self) -> OnnxBatch:
        """Adds the nodes that encode every field."""
        encoders: dict[str, Callable[[list[int]], FeatureGroup]] = {
            "categorical": self._encode_tokens,
            "bins": self._encode_bins,
            "value": self._encode_values,
            "token": self._encode_number_tokens,
            "hour": self._encode_calendar,
            "weekday": self._encode_calendar,
        }
        fields_by_encoder = collections.defaultdict(list)
        lists = []
        for index, field in enumerate(self._fields):
            if isinstance(field, Categorical) and field.separator:
                lists.append(self._encode_list(index, field))
            elif not isinstance(field, Cross):
                encoding = field.encoding if isinstance(field, Numeric) else field.type
                fields_by_encoder[encoders[encoding]].append(index)
        dense_groups = [encode(fields) for encode, fields in fields_by_encoder.items()]
        for index, field in enumerate(self._fields):
            if isinstance(field, Cross):
                group = self._encode_cross(index, field, dense_groups, lists)
                (lists if is_multi_valued(field) else dense_groups).append(group)
        return OnnxBatch(self._merge(dense_groups) if dense_groups else None, lists)

    def _get_column(self, field: int) -> Tensor:
        return self._columns[self._schema.get_column(self._names[field])]

    def _stack_columns(self, fields: list[int]) -> Tensor:
        return self._graph.stack(list(map(self._get_column, fields)))

    def _encode_tokens(self, fields: list[int]) -> FeatureGroup:
        """Looks all the fields up in one table, whose keys have a prefix for each field."""
        prefixes = [f"{field}:" for field in fields]
        keys = []
        indices = []
        for field, prefix in zip(fields, prefixes, strict=True):
            tokens, token_indices = self._list_tokens(field)
            keys.append(pc.binary_join_element_wise(prefix, tokens, "").to_numpy(False))
            indices.append(token_indices)
        queries = self._graph.to_tensor(prefixes) + strings.normalize(self._stack_columns(fields))
        indices_in_field = queries.look_up(np.concatenate(keys), np.concatenate(indices), UNSEEN)
        return FeatureGroup(fields, indices_in_field)

    def _list_tokens(self, field: int) -> tuple[pa.Array, np.ndarray]:
        """Returns every normalized string that has a feature, and that feature's index."""
        vocabulary = self._features[field].tokens
        aliases, alias_indices = list_aliases(vocabulary)
        tokens = pa.concat_arrays([vocabulary, aliases, pa.array([""])])
        indices = np.concatenate([np.arange(len(vocabulary)), alias_indices, [0]])
        return tokens, np.where(pc.equal(tokens, ""), MISSING, indices + RESERVED_FEATURE_COUNT)

    def _encode_bins(self, fields: list[int]) -> FeatureGroup:
        """Counts the edges at or below each number.

        Leading edges of -inf skip the reserved features, except for NaN, which passes no edge.
        """
        edge_lists = [self._features[field].edges for field in fields]
        width = RESERVED_FEATURE_COUNT + max(map(len, edge_lists))
        padded = np.full((len(fields), width), np.nan)
        for row, edges in zip(padded, edge_lists, strict=True):
            row[: RESERVED_FEATURE_COUNT + len(edges)] = (-np.inf,) * RESERVED_FEATURE_COUNT + edges
        is_above = self._stack_columns(fields).expand_dims(2) >= padded
        return FeatureGroup(fields, is_above.cast(np.float32).sum(2).cast(np.int64))

    def _encode_values(self, fields: list[int]) -> FeatureGroup:
        numbers = self._stack_columns(fields)
        centers = [self._features[field].center for field in fields]
        scales = [self._features[field].scale for field in fields]
        values = ((numbers - centers) / scales).combine("Clip", -VALUE_LIMIT, VALUE_LIMIT)
        is_missing = numbers.apply("IsNaN")
        indices = self._graph.to_tensor(RESERVED_FEATURE_COUNT).replace(is_missing, MISSING)
        return FeatureGroup(fields, indices, values.cast(np.float32).replace(is_missing, 1))

    def _encode_number_tokens(self, fields: list[int]) -> FeatureGroup:
        columns = []
        for field in fields:
            tokens = self._features[field].tokens.to_numpy()
            indices = np.append(np.arange(len(tokens)) + RESERVED_FEATURE_COUNT, MISSING)
            keys = np.append(tokens, np.nan)
            columns.append(self._get_column(field).look_up(keys, indices, UNSEEN))
        return FeatureGroup(fields, self._graph.stack(columns))

    def _encode_calendar(self, fields: list[int]) -> FeatureGroup:
        time = self._schema.time
        assert time
        column = self._columns[time.column]
        if time.column in self._schema.numeric_columns:
            seconds = times.scale_epoch(column, time.format)
            is_empty = column.apply("IsNaN")
        else:
            texts = strings.normalize(column)
            seconds = times.parse_times(texts, time.format)
            is_empty = texts.equals("")
        self.invalid_masks.append(seconds.apply("IsNaN") & ~is_empty)
        units = [self._fields[field].type for field in fields]
        indices = self._graph.stack([times.compute_calendar_index(seconds, unit) for unit in units])
        indices = (indices + RESERVED_FEATURE_COUNT).replace(indices.apply("IsNaN"), MISSING)
        return FeatureGroup(fields, indices.cast(np.int64))

    def _encode_list(self, index: int, field: Categorical) -> FeatureGroup:
        assert field.separator
        tokens = strings.split_list(self._get_column(index), field.separator, field.brackets)
        is_present = ~tokens.equals("")
        weights = is_present.cast(np.float64)
        if field.weighted:
            tokens, weights = self._split_weights(tokens, is_present)
            weights /= self._features[index].scale
        keys, key_indices = self._list_tokens(index)
        indices = tokens.look_up(keys.to_numpy(False), key_indices, UNSEEN)
        # Padding has the missing feature's index, so an empty cell only needs a weight.
        is_empty = ~is_present.any(1, keepdims=True)
        other_weights = weights.apply("Slice", [1], [np.iinfo(np.int64).max], [1])
        weights = self._graph.concatenate([is_empty.cast(np.float64), other_weights])
        return self._normalize_cells(index, indices, weights, field.weighted)

    def _split_weights(self, pairs: Tensor, is_present: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the tokens and the float64 weights of pairs [batch, width]."""
        shape = pairs.apply("Shape")
        tokens, weights = strings.split_weights(pairs.reshape([-1]))
        is_malformed = weights.apply("IsNaN").reshape(shape)
        self.invalid_masks.append((is_malformed & is_present).any(1))
        weights = weights.combine("Clip", -_MAX_WEIGHT, _MAX_WEIGHT).reshape(shape)
        return tokens.reshape(shape), weights.replace(is_malformed, 0)

    def _normalize_cells(
        self, field: int, indices: Tensor, weights: Tensor, weighted: bool = False
    ) -> FeatureGroup:
        """Scales each row to unit L2 norm or, if `weighted`, clips its norm to VALUE_LIMIT.

        `indices` and the float64 `weights` are [batch, width]. Repeats, such as two unseen tokens,
        first give their weight to the first occurrence.
        """
        shape = indices.apply("Shape")
        row_indices = self._graph.add_node("Range", 0, shape.take(0), 1).expand_dims(1)
        codes = (row_indices * self._sizes[field] + indices).reshape([-1])
        _, first_occurrences, code_indices = self._graph.add_multi_output_node(
            "Unique", [codes], [np.int64] * 3
        )
        zeros = self._graph.fill(codes.apply("Shape"), 0.0)
        targets = first_occurrences.take(code_indices)
        weights = zeros.apply("ScatterElements", targets, weights.reshape([-1]), reduction="add")
        weights = weights.reshape(shape)
        norms = (weights * weights).sum(1, keepdims=True).apply("Sqrt")
        divisors = (norms / VALUE_LIMIT).combine("Max", 1) if weighted else norms
        return FeatureGroup([field], indices, (weights / divisors).cast(np.float32))

    def _encode_cross(
        self, index: int, field: Cross, dense_groups: list[FeatureGroup], lists: list[FeatureGroup]
    ) -> FeatureGroup:
        part_fields = list(map(self._names.index, field.cross))
        groups = {part: group for group in dense_groups + lists for part in group.fields}
        parts = [groups[part].select([part]) for part in part_fields]
        tuples = self._features[index].get_part_indices(len(parts))
        indices = look_up_tuples(
            [part.indices for part in parts],
            self._sizes[part_fields].tolist(),
            tuples,
            np.arange(len(tuples)) + RESERVED_FEATURE_COUNT,
            UNSEEN,
        )
        for part in parts:
            if part.values:  # Of the fields that can be crossed, only a multi-valued one has any.
                return self._normalize_cells(index, indices, part.values.cast(np.float64))
        return FeatureGroup([index], indices)

    def _merge(self, groups: list[FeatureGroup]) -> FeatureGroup:
        fields = [field for group in groups for field in group.fields]
        indices = self._graph.concatenate([group.indices for group in groups])
        if not any(group.values for group in groups):
            return FeatureGroup(fields, indices)
        values = [
            group.values or self._graph.fill(group.indices.apply("Shape"), np.float32(1))
            for group in groups
        ]
        return FeatureGroup(fields, indices, self._graph.concatenate(values))
