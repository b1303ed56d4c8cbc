"""Converts an exported model to ONNX, and writes it."""

import json
import os
from collections.abc import Mapping
from importlib import metadata

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.compute as pc
from onnx import helper, numpy_helper

from ffm_model.config.errors import FfmError
from ffm_model.config.features import Features
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.config.tables import KEY_COLUMN, Table
from ffm_model.export.model import Model
from ffm_model.export.onnx.encoder import OnnxEncoder
from ffm_model.export.onnx.families import LOGIT_BUILDERS, build_logits
from ffm_model.export.onnx.graph import ML_DOMAIN, STRING, Graph, Tensor
from ffm_model.export.onnx.tables import add_table_columns
from ffm_model.models.links import InverseLink
from ffm_model.models.tasks.base import Task, create_task
from ffm_model.models.weights import Weights

# The oldest versions that have the operators, so that a bidder need not upgrade its runtime.
OPSET_VERSIONS = {"": 21, ML_DOMAIN: 5}
IR_VERSION = 10
# A Protocol Buffers message must be under 2 GiB.
MAX_FILE_BYTES = 2_000_000_000
MAX_KEY_BYTES = 1_800_000_000
# A hash table's entry has a value and a field's prefix, besides its key.
_ENTRY_BYTES = 12
EXTERNAL_DATA_SUFFIX = ".data"
# ONNX Runtime can map data into memory at a multiple of this, on any operating system.
_EXTERNAL_DATA_ALIGNMENT = 1 << 16
_LINK_OPERATORS = {"identity": "Identity", "sigmoid": "Sigmoid", "exp": "Exp"}
_CALLER_NORMALIZATION = (
    'Pass text as UTF-8 with "" for a missing value, and numbers as float64 with NaN for a missing '
    "value. Write an integer id in decimal, a boolean as true or false, and a list as its values "
    "joined by the field's separator. The model trims text, and reads 1005.0 as 1005 and True as "
    "true."
)
_KEY_NORMALIZATION = " A key of a join or an aggregate must be in Unicode form NFC or NFD."


def check_exportable(schema: Schema, settings: Settings) -> None:
    """Raises an FfmError that names everything in a model that ONNX cannot express."""
    problems = [
        f"field {name!r} has hash_buckets, whose hash function ONNX lacks. Remove that setting, "
        "and limit the vocabulary with max_size."
        for name, field in schema.fields.items()
        if getattr(field, "hash_buckets", None)
    ]
    if schema.derive:
        problems.append(
            f"derive ({schema.derive.function}) is arbitrary TensorFlow code. Remove it, and "
            "compute its columns in the training data and in the caller."
        )
    if settings.model not in LOGIT_BUILDERS:
        problems.append(
            f"the model {settings.model} has no ONNX form. Use one of {', '.join(LOGIT_BUILDERS)}."
        )
    output_name = create_task(schema).output_name
    if output_name in schema.input_names.values():
        problems.append(
            f"the input {output_name!r} has the output's name, and ONNX names must be unique. "
            "Give its field another input_name."
        )
    if problems:
        raise FfmError("Cannot export to ONNX: " + "\nAlso, ".join(problems))


def write_onnx(model: Model, stored: Weights, tables: Mapping[Table, pa.Table], path: str) -> None:
    """Writes a model to a local `path` and, if it is large, its weights to `path + ".data"`.

    Args:
        stored: The arrays of `model.read_stored_weights`.
        tables: The stored rows of each of the schema's tables.
    """
    schema = model.info.data_schema
    properties = {
        "ffm.inputs": json.dumps(schema.input_names),
        "ffm.caller_normalization": _CALLER_NORMALIZATION + (_KEY_NORMALIZATION if tables else ""),
        "ffm.model": model.info.settings.model,
        "ffm.task": schema.task,
    }
    _check_key_bytes(model.features, tables)
    save_graph(_build_graph(model, stored, tables), path, properties)


def _check_key_bytes(features: Features, tables: Mapping[Table, pa.Table]) -> None:
    """Rejects keys and strings that overflow the graph, since they cannot be external data."""
    sizes = {
        f"field {name!r}": field.tokens.nbytes + _ENTRY_BYTES * len(field.tokens)
        for name, field in features.fields.items()
    }
    for table, rows in tables.items():
        text_bytes = sum(pc.unique(rows[name]).nbytes for name in table.text_columns)
        key_bytes = rows[KEY_COLUMN].nbytes + _ENTRY_BYTES * len(rows)
        sizes[f"table {table.name!r}"] = key_bytes + text_bytes
    if sum(sizes.values()) > MAX_KEY_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise FfmError(
            f"Cannot export to ONNX: the tokens and keys take {sum(sizes.values()):,} bytes, and a "
            f"graph can hold {MAX_KEY_BYTES:,}. Shrink {largest}, which takes {sizes[largest]:,}."
        )


def _build_graph(model: Model, stored: Weights, tables: Mapping[Table, pa.Table]) -> Graph:
    schema = model.info.data_schema
    graph = Graph()
    columns = {
        column: graph.add_input(name, np.float64 if column in schema.numeric_columns else STRING)
        for column, name in schema.input_names.items()
    }
    first_input = next(iter(columns.values()))
    for column, reference in model.info.references.items():
        columns[column] = graph.fill(first_input.apply("Shape"), reference)
    encoder = OnnxEncoder(graph, model.features, add_table_columns(tables, columns))
    outputs = _apply_link(model.task, build_logits(model.family, stored, encoder.encode()))
    for is_invalid in encoder.invalid_masks:
        outputs = outputs.replace(is_invalid, np.nan)
    graph.add_output(model.task.output_name, outputs)
    return graph


def _apply_link(task: Task, logits: Tensor) -> Tensor:
    """Works in float64, since ONNX Runtime's float32 sigmoid is inexact for small probabilities."""
    link = task.inverse_link
    values = logits.cast(np.float64)
    if link != InverseLink(link.function):
        values = (values * link.scale + link.offset).combine("Clip", link.lower, link.upper)
    return values.apply(_LINK_OPERATORS[link.function]).cast(task.output_dtype)


def save_graph(graph: Graph, path: str, properties: Mapping[str, str]) -> None:
    """Writes a graph and its weights, which are external data if one file cannot hold both."""
    proto = helper.make_model(
        graph.proto,
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid(*item) for item in OPSET_VERSIONS.items()],
        producer_name="ffm",
        producer_version=metadata.version("ffm-beam"),
    )
    helper.set_model_props(proto, dict(properties))
    graph_bytes = proto.ByteSize()
    if graph_bytes + sum(array.nbytes for array in graph.weights.values()) > MAX_FILE_BYTES:
        _write_external_data(proto.graph, graph.weights, path + EXTERNAL_DATA_SUFFIX)
    else:
        for name, array in graph.weights.items():
            proto.graph.initializer.append(numpy_helper.from_array(array, name))
    with open(path, "wb") as file:
        file.write(proto.SerializeToString())


def _write_external_data(graph: onnx.GraphProto, weights: Weights, path: str) -> None:
    """Writes the arrays without the copies that `onnx.save` would make."""
    with open(path, "wb") as file:
        for name, array in weights.items():
            file.write(bytes(-file.tell() % _EXTERNAL_DATA_ALIGNMENT))
            tensor = graph.initializer.add(
                name=name,
                dims=array.shape,
                data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
                data_location=onnx.TensorProto.EXTERNAL,
            )
            location = {
                "location": os.path.basename(path),
                "offset": file.tell(),
                "length": array.nbytes,
            }
            for key, value in location.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(array.data)
