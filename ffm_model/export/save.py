"""Writes the SavedModel."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from ffm_model.config import manifest as layout
from ffm_model.config.features import Features
from ffm_model.config.manifest import ModelInfo
from ffm_model.config.schema import Schema
from ffm_model.export.model import make_missing_row
from ffm_model.export.name_warnings import suppress_name_warnings
from ffm_model.export.signatures import SignatureBuilder
from ffm_model.export.tables import build_table_module
from ffm_model.models.families.base import Family
from ffm_model.models.tasks.base import Task
from ffm_model.models.weights import Weights
from ffm_model.storage import files
from ffm_model.storage.records import read_manifest
from ffm_model.storage.tables import copy_tables

_RAW_METADATA_DIR = f"{layout.TRANSFORM_DIR}/metadata"
_WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"


def export_model(
    run_directory: str,
    features: Features,
    family: Family,
    task: Task,
    weights: Weights,
    metrics: dict[str, Any],
    output_directory: str,
) -> None:
    """Writes a SavedModel that includes the transform graph of `run_directory`."""
    schema = features.schema
    manifest = read_manifest(run_directory)
    tables_directory = files.join(run_directory, layout.TABLES_DIR)
    info = ModelInfo(
        data_schema=schema,
        input_names=schema.input_names,
        field_sizes=family.field_sizes,
        pairs=list(family.pairs),
        settings=family.settings,
        metrics=metrics,
        references=features.get_reference_values(),
        label_scale=task.label_scale,
        decimal=manifest.decimal,
        tables=manifest.tables,
    )
    with files.stage_directory(output_directory) as directory:
        with tf.device("CPU"), suppress_name_warnings():
            # The local copy must outlive `save`, which copies the graph's assets.
            graph_copy = files.LocalCopy(_find_transform_graph(run_directory))
            transform = tf.saved_model.load(graph_copy.path)
            stored = store_weights(family, schema, weights)
            tables = build_table_module(schema, tables_directory) if schema.tables else None
            builder = SignatureBuilder(transform, features, family, task, stored, tables)
            signatures = builder.build()
            options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
            tf.saved_model.save(builder.module, directory, signatures, options)
            del graph_copy
        files.make_directory(files.join(directory, "assets.extra"))
        files.write(files.join(directory, layout.MODEL_INFO_FILE), info.to_json())
        features_path = files.join(run_directory, layout.FEATURES_FILE)
        files.copy(features_path, files.join(directory, layout.MODEL_FEATURES_FILE))
        copy_tables(schema.tables, tables_directory, files.join(directory, layout.MODEL_TABLES_DIR))
        _write_warmup_requests(files.join(directory, _WARMUP_FILE), schema, signatures)


def store_weights(family: Family, schema: Schema, weights: Weights) -> Weights:
    """Returns the arrays that an export of trained `weights` holds."""
    # Prior correction: negative sampling multiplied the odds of a positive by 1 / negative_rate.
    bias = np.float32(weights["bias"] + math.log(schema.negative_rate))
    return family.store(weights | {"bias": bias})


def _find_transform_graph(run_directory: str) -> str:
    """Returns the directory of the transform graph that takes packed inputs."""
    packed_graph = files.join(run_directory, layout.PACKED_GRAPH_DIR)
    if files.exists(packed_graph) or files.exists(files.join(run_directory, _RAW_METADATA_DIR)):
        return packed_graph
    # Records of format 1 have no raw metadata, and keep the packed graph in the raw one's place.
    return files.join(run_directory, layout.RAW_GRAPH_DIR)


def _write_warmup_requests(path: str, schema: Schema, signatures: Mapping[str, Any]) -> None:
    """Writes one request for each signature, which TensorFlow Serving runs before any traffic."""
    with tf.io.TFRecordWriter(path) as writer:
        for name, signature in signatures.items():
            log = prediction_log_pb2.PredictionLog()
            request = log.predict_log.request
            request.model_spec.signature_name = name
            input_specs = signature.structured_input_signature[0][0]
            for column, values in make_missing_row(schema).items():
                input_name = schema.request_names[column]
                if input_name in input_specs:
                    request.inputs[input_name].CopyFrom(tf.make_tensor_proto(np.array(values)))
            writer.write(log.SerializeToString())
