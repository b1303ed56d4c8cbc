"""Builds the saved `tf.Module`: the transform graph, the weights and the serving signatures."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from ffm_model.config.features import MISSING, Features
from ffm_model.config.fields import find_calendar_field
from ffm_model.config.schema import Schema
from ffm_model.config.tables import WITH_JOINED_SUFFIX
from ffm_model.decoding.pack import as_graph_inputs, get_missing_value, pack_tensors, packed_specs
from ffm_model.decoding.times import check_times
from ffm_model.models.families.base import Family
from ffm_model.models.field_major import FieldMajorBatch
from ffm_model.models.tasks.base import Task
from ffm_model.models.weights import Weights

_Tensors = Mapping[str, tf.Tensor]
_SignatureBody = Callable[[_Tensors], dict[str, tf.Tensor]]

# Rows are scored in chunks that gather about this many floats, to bound memory.
_CHUNK_FLOATS = 2 << 20


class SignatureBuilder:
    """Builds one model's signatures, from the arrays that `family.store` returned.

    Attributes:
        module: The object to save. Its attribute names are part of the stored format.
    """

    def __init__(
        self,
        transform: Any,
        features: Features,
        family: Family,
        task: Task,
        stored: Weights,
        tables: Any = None,
    ) -> None:
        self._schema = features.schema
        self._family = family
        self._task = task
        self._references = features.get_reference_values() | {
            column: get_missing_value(self._schema, column)
            for column in self._schema.internal_columns
        }
        time_field = find_calendar_field(features.schema.fields)
        self._missing_time_id = (
            None if time_field is None else features.offsets[time_field] + MISSING
        )
        self._stored = {name: tf.Variable(array, trainable=False) for name, array in stored.items()}

        self.module = tf.Module()
        self.module.transform = transform
        self.module.tables = tables
        for name, variable in self._stored.items():
            setattr(self.module, name, variable)
        # Feature names are one string and offsets: a tensor of strings is slow to build and load.
        _, offset_buffer, text_buffer = features.suffixes.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(features.suffixes) + 1)
        self.module.suffix_text = tf.Variable(text_buffer.to_pybytes(), trainable=False)
        self.module.suffix_offsets = tf.Variable(offsets, trainable=False)
        self.module.encode = _make_function(self._encode, packed_specs(self._schema))

    def build(self) -> dict[str, Any]:
        """Returns the concrete function of each signature, by name."""
        schema = self._schema
        specs = {
            name: tf.TensorSpec(
                [None], tf.float64 if column in schema.numeric_columns else tf.string, name
            )
            for column, name in schema.request_names.items()
        }
        functions = {
            "serving_default": _make_function(self._predict, specs),
            "explain": _make_function(self._explain, specs),
        }
        if schema.candidate_columns:
            functions["rank"] = _make_function(self._rank, specs)
        if self._family.has_side_vectors and schema.is_separable:
            item_inputs = {schema.request_names[column] for column in schema.item_columns}
            item_specs = {name: spec for name, spec in specs.items() if name in item_inputs}
            context_specs = {name: spec for name, spec in specs.items() if name not in item_inputs}
            functions["context_vector"] = _make_function(self._embed_context, context_specs)
            functions["candidate_vector"] = _make_function(self._embed_item, item_specs)
        if schema.joined_columns:
            for name, function in list(functions.items()):
                functions[name + WITH_JOINED_SUFFIX] = function
                functions[name] = _remove_joined_inputs(function, schema)
        return {name: function.get_concrete_function() for name, function in functions.items()}

    def _encode(self, packed: _Tensors) -> dict[str, tf.Tensor]:
        """Runs the transform graph, and returns flat `ids` and any `values` and `counts`."""
        outputs = self.module.transform.transform_fn(as_graph_inputs(packed))
        return {
            name: tf.reshape(getattr(tensor, "flat_values", tensor), [-1])
            for name, tensor in outputs.items()
        }

    def _encode_raw(self, raw: _Tensors, shared_columns: Collection[str] = ()) -> FieldMajorBatch:
        """Encodes a signature's inputs. Each of `shared_columns` has one value for all rows."""
        columns = {column: raw[name] for column, name in self._schema.request_names.items()}
        packed = pack_tensors(columns, self._schema, self._references, shared_columns)
        if self._schema.tables:
            filled = self.module.tables.fill(packed)
            packed = {name: filled[name] for name in packed}
        encoded = self.module.encode(packed)
        if self._missing_time_id is not None:
            # An invalid time is encoded as missing, so only such a batch is parsed again.
            tf.cond(
                tf.reduce_any(tf.equal(encoded["ids"], self._missing_time_id)),
                lambda: check_times(packed, self._schema),
                lambda: None,
            )
        return FieldMajorBatch.from_encoded(encoded, self._family.num_fields)

    def _predict(self, raw: _Tensors) -> dict[str, tf.Tensor]:
        batch = self._encode_raw(raw)
        chunk_size = max(1, _CHUNK_FLOATS // self._family.count_floats_per_row())
        chunk_count = tf.maximum((batch.num_rows + chunk_size - 1) // chunk_size, 1)

        def score_chunk(
            index: tf.Tensor, logits: tf.TensorArray
        ) -> tuple[tf.Tensor, tf.TensorArray]:
            chunk = batch.slice_rows(index * chunk_size, (index + 1) * chunk_size)
            return index + 1, logits.write(index, self._family.serve(self._stored, chunk))

        logits = tf.TensorArray(tf.float32, chunk_count, infer_shape=False, element_shape=[None])
        _, logits = tf.while_loop(
            lambda index, _: index < chunk_count, score_chunk, (0, logits), parallel_iterations=4
        )
        return {self._task.output_name: self._task.link(logits.concat())}

    def _rank(self, raw: _Tensors) -> dict[str, tf.Tensor]:
        """Scores candidates for one context, whose columns have one value each."""
        context_columns = self._schema.request_names.keys() - self._schema.item_columns
        batch = self._encode_raw(raw, context_columns)
        logits = self._family.rank(self._stored, batch, np.array(self._schema.candidate_fields))
        return {self._task.output_name: self._task.link(logits)}

    def _embed_context(self, raw: _Tensors) -> dict[str, tf.Tensor]:
        return self._embed_side(raw, is_item=False)

    def _embed_item(self, raw: _Tensors) -> dict[str, tf.Tensor]:
        return self._embed_side(raw, is_item=True)

    def _embed_side(self, raw: _Tensors, is_item: bool) -> dict[str, tf.Tensor]:
        schema = self._schema
        shape = tf.shape(next(iter(raw.values())))
        # The other side's columns can be missing, since no field of this side reads them.
        padding = {
            name: tf.fill(shape, get_missing_value(schema, column))
            for column, name in schema.request_names.items()
            if name not in raw
        }
        batch = self._encode_raw(padding | dict(raw))
        is_candidate = np.array(schema.candidate_fields)
        vectors = self._family.compute_side_vectors(self._stored, batch, is_candidate, is_item)
        return {"vector": vectors}

    def _explain(self, raw: _Tensors) -> dict[str, tf.Tensor]:
        """Returns `terms` that sum to `logit`, and their `names`, both [batch, terms]."""
        batch = self._encode_raw(raw)

        def prepend_bias(bias: Any, others: tf.Tensor) -> tf.Tensor:
            return tf.transpose(tf.concat([tf.fill([1, batch.num_rows], bias), others], axis=0))

        terms, names = self._family.explain(self._stored, batch, self._name_features(batch))
        terms = prepend_bias(self._stored["bias"], terms)
        output = self._task.link(tf.reduce_sum(terms, axis=1))
        # Terms are reported in the label's unit, or in its logarithm's under a log link.
        terms = tf.cast(terms, self._task.output_dtype)
        is_bias = tf.one_hot(0, tf.shape(terms)[1], dtype=terms.dtype)
        terms = terms * self._task.scale + is_bias * self._task.center
        return {
            "terms": terms,
            "names": prepend_bias("bias", names),
            "logit": tf.reduce_sum(terms, axis=1),
            self._task.output_name: output,
        }

    def _name_features(self, batch: FieldMajorBatch) -> tf.Tensor:
        """Returns the comma-separated names of each field's features, [num_fields, batch]."""
        starts = tf.gather(self.module.suffix_offsets, batch.ids)
        ends = tf.gather(self.module.suffix_offsets, batch.ids + 1)
        suffixes = tf.strings.substr(self.module.suffix_text, starts, ends - starts)
        field_names = tf.constant(list(self._schema.fields))
        if batch.counts is None:
            return field_names[:, None] + suffixes
        num_fields = self._family.num_fields
        counts = tf.reshape(tf.transpose(batch.counts), [-1])
        row_splits = tf.concat([[0], tf.cumsum(counts)], axis=0)
        segment_ids = tf.ragged.row_splits_to_segment_ids(row_splits)
        names = tf.gather(field_names, segment_ids % num_fields) + suffixes
        joined = tf.strings.unsorted_segment_join(names, segment_ids, tf.size(counts), ", ")
        return tf.transpose(tf.reshape(joined, [-1, num_fields]))


def _remove_joined_inputs(function: Any, schema: Schema) -> Any:
    """Returns a function that calls a signature's `function` with every joined column missing."""
    [specs] = function.input_signature
    columns = {name: column for column, name in schema.request_names.items() if name in specs}
    key_specs = {name: specs[name] for name in specs if columns[name] in schema.input_names}

    def call_function(raw: _Tensors) -> Any:
        # In `rank`, the context's inputs have another length than the candidates'.
        shapes = {columns[name] in schema.item_columns: tf.shape(raw[name]) for name in raw}
        joined = {
            name: tf.fill(shapes[column in schema.item_columns], get_missing_value(schema, column))
            for name, column in columns.items()
            if name not in raw
        }
        return function(joined | dict(raw))

    return _make_function(call_function, key_specs)


def _make_function(body: _SignatureBody, input_specs: Mapping[str, tf.TensorSpec]) -> Any:
    return tf.function(body, input_signature=[input_specs], autograph=False)
