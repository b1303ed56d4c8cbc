"""Converts between gRPC's TensorProto messages and the engine's calls and outputs."""

from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import types_pb2

from ffm_model.config.limits import MAX_REQUEST_BYTES
from ffm_model.serving.protocol import Call, RequestError
from ffm_model.serving.watcher import Loaded

# The supported types, and the field that holds the values of each unless `tensor_content` does.
_VALUE_FIELDS = {
    types_pb2.DT_STRING: "string_val",
    types_pb2.DT_BOOL: "bool_val",
    types_pb2.DT_HALF: "half_val",
    types_pb2.DT_BFLOAT16: "half_val",
    types_pb2.DT_FLOAT: "float_val",
    types_pb2.DT_DOUBLE: "double_val",
    types_pb2.DT_INT8: "int_val",
    types_pb2.DT_INT16: "int_val",
    types_pb2.DT_INT32: "int_val",
    types_pb2.DT_INT64: "int64_val",
    types_pb2.DT_UINT8: "int_val",
    types_pb2.DT_UINT16: "int_val",
    types_pb2.DT_UINT32: "uint32_val",
    types_pb2.DT_UINT64: "uint64_val",
}
_TYPE_NAMES = {number: name for name, number in types_pb2.DataType.items()}


def read_request(loaded: Loaded, request: Any) -> Call:
    """Converts a PredictRequest. An input that the signature does not take is never decoded."""
    protocol = loaded.engine.protocol
    signature = protocol.find_signature(request.model_spec.signature_name)
    inputs: dict[str, Any] = {}
    for name, tensor in request.inputs.items():
        if not protocol.has_input(signature, name):
            inputs[name] = None
            continue
        row_count = _get_row_count(name, tensor)
        protocol.check_size(signature, row_count)
        _check_values(name, tensor, row_count)
        if tensor.dtype == types_pb2.DT_STRING:
            inputs[name] = _read_strings(name, tensor, row_count)
        else:
            inputs[name] = _read_numbers(name, tensor, name in loaded.text_input_names)
    return protocol.from_columns(signature, inputs)


def write_tensor(tensor: Any, array: np.ndarray) -> None:
    """Fills the typed value field, as TensorFlow Serving does, since clients read `float_val`."""
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    values = array.ravel().tolist()
    if array.dtype == object:
        tensor.dtype = types_pb2.DT_STRING
        tensor.string_val.extend(values)
    elif array.dtype == np.float64:
        tensor.dtype = types_pb2.DT_DOUBLE
        tensor.double_val.extend(values)
    else:
        tensor.dtype = types_pb2.DT_FLOAT
        tensor.float_val.extend(values)


def _reject_input(name: str, problem: str, status: int = 400) -> RequestError:
    return RequestError(f"The input {name!r:.80} {problem}.", status)


def _get_row_count(name: str, tensor: Any) -> int:
    shape = [dimension.size for dimension in tensor.tensor_shape.dim]
    if not shape:
        return 1
    if shape[0] < 0 or shape[1:] not in ([], [1]):
        raise _reject_input(name, f"has shape {shape!s:.80}. Use [batch] or [batch, 1]")
    return int(shape[0])


def _check_values(name: str, tensor: Any, row_count: int) -> None:
    """Checks the type and the value count. As in TensorFlow, the last value may be repeated."""
    type_name = _TYPE_NAMES.get(tensor.dtype, tensor.dtype)
    field = _VALUE_FIELDS.get(tensor.dtype)
    if field is None:
        raise _reject_input(
            name, f"has type {type_name}. Use a string, boolean, integer or floating-point type"
        )
    if tensor.dtype != types_pb2.DT_STRING and tensor.tensor_content:
        return
    value_count = len(getattr(tensor, field))
    if value_count > row_count:
        raise _reject_input(name, f"has {value_count} values, but its shape holds {row_count}")
    if row_count and not value_count:  # TensorFlow would read zeros, and ignore any other field.
        raise _reject_input(name, f"has type {type_name}, but no values in {field}")


def _read_strings(name: str, tensor: Any, row_count: int) -> list[str]:
    try:
        values = [value.decode() for value in tensor.string_val]
    except UnicodeDecodeError as error:
        problem = f"has a value that is not UTF-8: {error.object!r:.80}. Send binary ids as hex"
        raise _reject_input(name, problem) from None
    if repeat_count := row_count - len(values):
        if repeat_count * len(values[-1]) > MAX_REQUEST_BYTES:
            problem = f"expands to over the limit of {MAX_REQUEST_BYTES >> 20} MiB"
            raise _reject_input(name, problem, 413)
        values += [values[-1]] * repeat_count
    return values


def _read_numbers(name: str, tensor: Any, is_text_input: bool) -> list[Any]:
    """Returns values that mean what a file's column of the same type means."""
    try:
        array = tf.make_ndarray(tensor).ravel()
    except (ValueError, OverflowError) as error:
        shape = [dimension.size for dimension in tensor.tensor_shape.dim]
        problem = f"is not a valid {_TYPE_NAMES[tensor.dtype]} tensor of shape {shape}: {error}"
        raise _reject_input(name, problem) from None
    if tensor.dtype == types_pb2.DT_BFLOAT16:  # Files have no such type.
        array = array.astype(np.float32)
    if array.dtype == np.float32 and is_text_input:
        return list(array)  # The decoder rejects a float32 id that is too large to be exact.
    if array.dtype in (np.float16, np.float32):
        array = array.astype(str).astype(np.float64)  # The value nearest to 0.1 stands for 0.1.
    return list(array.tolist())
