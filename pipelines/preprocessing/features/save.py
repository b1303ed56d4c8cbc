"""Writes a run's `transform` directory, in tf.Transform's layout."""

import itertools
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from ffm_model.config import manifest as layout
from ffm_model.config.features import Features
from ffm_model.config.fields import Cross, has_values, has_vocabulary, is_multi_valued
from ffm_model.config.schema import Schema
from ffm_model.decoding.pack import as_graph_inputs, pack_tensors
from ffm_model.decoding.times import check_times
from ffm_model.storage import files
from pipelines.preprocessing.features.float32_inputs import widen_inputs
from pipelines.preprocessing.features.graph import Encoder
from pipelines.runtime.tft_internals import metadata_io, save_graph, save_vocabulary_names, tft

_CHUNK_SIZE = 1 << 16


def make_output_metadata(schema: Schema) -> tft.DatasetMetadata:
    """Describes what the graph returns."""
    fields = schema.fields.values()

    def make_dense_feature(dtype: tf.DType) -> tf.io.FixedLenFeature:
        return tf.io.FixedLenFeature([len(fields)], dtype)

    spec: dict[str, Any] = {"ids": make_dense_feature(tf.int64)}
    if any(map(is_multi_valued, fields)):
        spec = {
            name: tf.io.RaggedFeature(dtype, value_key=name, row_splits_dtype=tf.int64)
            for name, dtype in (("ids", tf.int64), ("values", tf.float32))
        } | {"counts": make_dense_feature(tf.int64)}
    elif any(map(has_values, fields)):
        spec["values"] = make_dense_feature(tf.float32)
    return tft.DatasetMetadata.from_feature_spec(spec)


def save_transform(
    features: Features, run_directory: str, packed_specs: Mapping[str, Any], include_raw: bool
) -> str:
    """Saves the graph whose inputs have the `packed_specs`, and returns its path.

    With `include_raw`, also saves what `TFTransformOutput` reads: the same graph on raw columns,
    the metadata and the vocabularies.
    """
    encoder = Encoder(features)
    directory = files.join(run_directory, layout.PACKED_GRAPH_DIR)
    save_graph(directory, encoder.__call__, packed_specs, encoder.table)
    if include_raw:
        _save_raw_transform(features, encoder, run_directory)
    return directory


def _save_raw_transform(features: Features, encoder: Encoder, run_directory: str) -> None:
    schema = features.schema
    dtypes = dict.fromkeys(schema.text_columns, tf.string)
    dtypes |= dict.fromkeys(schema.numeric_columns, tf.float32)

    def encode(raw: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        columns = dict(raw)
        if schema.numeric_columns:
            numbers = tf.stack([raw[column] for column in schema.numeric_columns], axis=1)
            widened = tf.unstack(widen_inputs(numbers, features), axis=1)
            columns.update(zip(schema.numeric_columns, widened, strict=True))
        packed = pack_tensors(columns, schema)
        check_times(packed, schema)
        return encoder(as_graph_inputs(packed))

    names = schema.column_names
    specs = {
        column: tf.TensorSpec([None], dtype, names[column]) for column, dtype in dtypes.items()
    }
    save_graph(files.join(run_directory, layout.RAW_GRAPH_DIR), encode, specs, encoder.table)
    raw_spec = {column: tf.io.FixedLenFeature([], dtype) for column, dtype in dtypes.items()}
    directory = files.join(run_directory, layout.TRANSFORM_DIR)
    with files.stage_directory(directory) as local_directory:
        for name, metadata in (
            (
                tft.TFTransformOutput.RAW_METADATA_DIR,
                tft.DatasetMetadata.from_feature_spec(raw_spec),
            ),
            (tft.TFTransformOutput.TRANSFORMED_METADATA_DIR, make_output_metadata(schema)),
        ):
            metadata_io.write_metadata(metadata, files.join(local_directory, name))
    assets = files.make_directory(files.join(run_directory, layout.RAW_GRAPH_DIR, "assets"))
    vocabularies = {
        name: _save_vocabulary(assets, f"vocabulary-{index}", features.fields[name].tokens)
        for index, (name, field) in enumerate(schema.fields.items())
        if has_vocabulary(field) and not isinstance(field, Cross)
    }
    save_vocabulary_names(directory, vocabularies)


def _save_vocabulary(directory: str, name: str, tokens: pa.Array) -> str:
    """Writes a line for each token or, if one holds a line break, a record. Returns the name."""
    texts = tokens.cast(pa.string())
    chunks = (
        texts[start : start + _CHUNK_SIZE].to_pylist()
        for start in range(0, len(texts), _CHUNK_SIZE)
    )
    if pc.match_substring_regex(texts, "[\r\n]").true_count:
        name += ".tfrecord.gz"
        with (
            files.stage_file(files.join(directory, name)) as path,
            tf.io.TFRecordWriter(path, "GZIP") as writer,
        ):
            for text in itertools.chain.from_iterable(chunks):
                writer.write(text)
    else:
        with files.stage_file(files.join(directory, name)) as path, open(path, "wb") as file:
            file.writelines("\n".join([*chunk, ""]).encode() for chunk in chunks)
    return name
