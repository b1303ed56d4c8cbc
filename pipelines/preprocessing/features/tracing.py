"""Traces a schema's `derive` function to a graph, which the schema then carries in its place.

Workers and later commands therefore need none of the user's files, and never run their Python.
"""

import base64
import hashlib
import inspect
import itertools
import posixpath
import re
import sys
import traceback
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
from google.protobuf import text_format

from ffm_model.config.base import PathLike
from ffm_model.config.errors import FfmError
from ffm_model.config.fields import Categorical, Numeric
from ffm_model.config.schema import Schema
from ffm_model.config.sections import Derive
from ffm_model.storage import files

SchemaLike = PathLike | Mapping[str, Any] | Schema

_DTYPES = {"text": tf.string, "number": tf.float64}
_MAX_TRACE_ATTEMPTS = 300
# These hold state or Python code, which a graph alone does not carry.
_UNSUPPORTED_OPS = re.compile(r"PyFunc|Random|Table|Variable|VarHandle|Placeholder")


def load_schema(schema_like: SchemaLike) -> Schema:
    """Reads a schema and traces its `derive`, which in a mapping may be the function itself."""
    function = schema_like.get("derive") if isinstance(schema_like, Mapping) else None
    if isinstance(schema_like, Mapping) and callable(function):
        schema = Schema.load({**schema_like, "derive": getattr(function, "__name__", "derive")})
        return _attach_graph(schema, function, b"")
    if isinstance(schema_like, str) and not files.is_local(schema_like):
        schema_like = Schema.from_yaml(files.read(files.normalize(schema_like)), schema_like)
    schema = Schema.load(schema_like)
    if not schema.derive or schema.derive.graph:
        return schema
    return _attach_graph(schema, *_import_function(schema.derive.function))


def run_traced(derive: Derive, columns: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Adds the graph to the one being traced, and returns its string or float64 outputs."""
    text = zlib.decompress(base64.b64decode(derive.graph or ""))
    graph_def = text_format.Parse(text, tf.compat.v1.GraphDef())
    with tf.init_scope():
        imported = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(graph_def, name=""), [])
        function = imported.prune(
            [f"input_{index}:0" for index in range(len(derive.inputs))],
            [f"output_{index}:0" for index in range(len(derive.outputs))],
        )
    outputs = function(*(columns[name] for name in derive.inputs))
    return {
        name: tf.reshape(output, [-1]) for name, output in zip(derive.outputs, outputs, strict=True)
    }


def _import_function(reference: str) -> tuple[Callable[..., Any], bytes]:
    path, _, name = reference.rpartition(":")
    if not path.endswith(".py"):
        raise FfmError(f"derive is {reference!r}. Write it as FILE.py:FUNCTION.")
    source = files.read(path)
    module = types.ModuleType("derive")
    module.__file__ = path
    modules_before = set(sys.modules)
    directory = posixpath.dirname(files.normalize(path))
    sys.path.insert(0, directory)  # As for a script, which may import the files beside it.
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        raise FfmError(f"{path} cannot be imported: {_describe_error(error, path)}") from error
    finally:
        sys.path.remove(directory)
        # Unload its sibling modules, so that the next retraining run sees changes to them.
        for module_name in set(sys.modules) - modules_before:
            if (
                posixpath.dirname(getattr(sys.modules[module_name], "__file__", None) or "")
                == directory
            ):
                del sys.modules[module_name]
    function = getattr(module, name, None)
    if not callable(function):
        raise FfmError(f"{path} has no function {name!r}. Check the schema's derive.")
    return function, source


def _attach_graph(schema: Schema, function: Callable[..., Any], source: bytes) -> Schema:
    """Traces `function`, inferring its input columns and their types by backtracking search."""
    assert schema.derive
    function = getattr(function, "python_function", function)
    declared_types = schema.derive.inputs
    name = posixpath.basename(schema.derive.function)
    default_types = dict.fromkeys(schema.numeric_columns, "number") | declared_types
    failures: list[tuple[int, Exception]] = []

    def try_input_types(inputs: dict[str, str]) -> Iterator[Schema | None]:
        try:
            yield schema.replace(derive=_trace(schema, name, function, inputs, source))
            return
        except KeyError as error:
            column = error.args[0] if error.args else None
            failures.append((len(inputs), error))
        except Exception as error:
            column = None
            failures.append((len(inputs), error))
        yield None
        if isinstance(column, str) and column not in inputs:
            for column_type in sorted(
                _DTYPES, key=lambda column_type: column_type != default_types.get(column, "text")
            ):
                yield from try_input_types(inputs | {column: column_type})

    for traced in itertools.islice(try_input_types(dict(declared_types)), _MAX_TRACE_ATTEMPTS):
        if traced:
            return traced
    path = inspect.unwrap(function).__code__.co_filename if inspect.isfunction(function) else ""
    # The attempt that got furthest had the right types, if any had.
    _, error = max(
        failures,
        key=lambda failure: (_find_error_line(failure[1], path) or sys.maxsize, failure[0]),
    )
    raise FfmError(
        f"{name} cannot be traced: {_describe_error(error, path)}\n"
        "It takes and returns dicts of [batch] tensors. If it reads many columns, state their "
        "types, as in `derive: {function: ..., inputs: {url: text, price: number}}`."
    ) from error


def _trace(
    schema: Schema, name: str, function: Callable[..., Any], inputs: dict[str, str], source: bytes
) -> Derive:
    column_types = {
        schema.get_column(field_name): "number" if isinstance(field, Numeric) else "text"
        for field_name, field in schema.fields.items()
        if isinstance(field, Categorical | Numeric)
    }
    with tf.Graph().as_default() as graph:
        placeholders = {
            column: tf.compat.v1.placeholder(_DTYPES[column_type], [None], f"input_{index}")
            for index, (column, column_type) in enumerate(inputs.items())
        }
        result = dict(function(dict(placeholders)))
        derived_columns = [
            column
            for column in column_types
            if column in result and result[column] is not placeholders.get(column)
        ]
        output_ops = [
            tf.identity(
                _as_column(column, result[column], column_types[column]), f"output_{index}"
            ).op
            for index, column in enumerate(derived_columns)
        ]
    if not derived_columns:
        raise FfmError(f"no field uses what it returns, which is {list(result)}.")
    for column, column_type in inputs.items():
        if column not in derived_columns and column_types.get(column, column_type) != column_type:
            raise FfmError(
                f"it takes {column!r} as {column_type}, "
                f"and a field takes it as {column_types[column]}."
            )
    ancestors = [_find_ancestors(output_op) for output_op in output_ops]
    outputs = {
        column: tuple(
            input_name for input_name in placeholders if placeholders[input_name].op in ops
        )
        for column, ops in zip(derived_columns, ancestors, strict=True)
    }
    if constant_columns := [column for column in derived_columns if not outputs[column]]:
        raise FfmError(f"{constant_columns[0]!r} depends on no column.")
    used_inputs = {
        input_name: column_type
        for input_name, column_type in inputs.items()
        if any(input_name in sources for sources in outputs.values())
    }
    ops = set().union(*ancestors).difference(tensor.op for tensor in placeholders.values())
    graph_def = graph.as_graph_def()
    op_types = {op.type for op in ops}
    op_types |= {node.op for inner in graph_def.library.function for node in inner.node_def}
    if unsupported := sorted(filter(_UNSUPPORTED_OPS.search, op_types)):
        raise FfmError(
            f"it uses {unsupported[0]}. Use only TensorFlow operations on the row itself, with no "
            "Python callback, random number, table, variable or tf.Transform analyzer."
        )
    text = _serialize_graph(
        graph_def,
        [output_op.name for output_op in output_ops],
        list(map(list(inputs).index, used_inputs)),
    )
    compressed = zlib.compress(f"# {hashlib.sha256(source).hexdigest()}\n{text}".encode())
    return Derive(
        function=name, inputs=used_inputs, outputs=outputs, graph=base64.b64encode(compressed)
    )


def _as_column(name: str, tensor: Any, column_type: str) -> tf.Tensor:
    if not isinstance(tensor, tf.Tensor) or not tensor.shape.is_compatible_with([None]):
        raise FfmError(f"{name!r} must be a dense tensor [batch], not {tensor}.")
    tensor = tf.ensure_shape(tensor, [None])
    if column_type == "number" and tensor.dtype != tf.string:
        return tf.cast(tensor, tf.float64)
    if column_type == "text" and tensor.dtype == tf.string:
        # Cutting by bytes can split a character.
        return tf.strings.unicode_transcode(tensor, "UTF-8", "UTF-8")
    if column_type == "text" and not tensor.dtype.is_floating:
        return tf.strings.as_string(tensor)
    advice = "categorical" if column_type == "number" else "numeric, perhaps with `encoding: token`"
    raise FfmError(f"{name!r} is {tensor.dtype.name}. Make its field {advice}.")


def _find_ancestors(output_op: tf.Operation) -> set[tf.Operation]:
    visited = {output_op}
    stack = [output_op]
    while stack:
        op = stack.pop()
        unvisited = {*(tensor.op for tensor in op.inputs), *op.control_inputs} - visited
        visited |= unvisited
        stack += unvisited
    return visited


def _serialize_graph(graph_def: Any, output_names: list[str], used_indices: list[int]) -> str:
    """Returns the subgraph that `output_names` depend on, as deterministic text."""
    subgraph = tf.compat.v1.graph_util.extract_sub_graph(graph_def, output_names)
    subgraph.ClearField("versions")
    # TensorFlow numbers inner functions by a counter of the whole process.
    functions = subgraph.library.function
    functions.sort(key=lambda function: int(function.signature.name.rpartition("_")[2] or 0))
    text = text_format.MessageToString(subgraph)
    new_indices = {str(old): str(new) for new, old in enumerate(used_indices)}
    for index, function in enumerate(functions):
        text = re.sub(rf"{re.escape(function.signature.name)}(?!\d)", f"function_{index}", text)
    text = re.sub(r'(?<="input_)\d+(?=")', lambda old: new_indices.get(old[0], old[0]), text)
    # Functions of different graphs must not share a name.
    return text.replace('"function_', f'"derive_{hashlib.sha256(text.encode()).hexdigest()[:12]}_')


def _find_error_line(error: Exception, path: str) -> int | None:
    frames = traceback.extract_tb(error.__traceback__)
    return next((frame.lineno for frame in frames if frame.filename == path), None)


def _describe_error(error: Exception, path: str) -> str:
    if isinstance(error, FfmError):
        return str(error)
    if errors := getattr(error, "errors", None):
        return str(errors()[0]["ctx"]["error"])
    line = _find_error_line(error, path)
    prefix = f"line {line}: " if line else ""
    return f"{prefix}{type(error).__name__}: {error!s:.500}"
