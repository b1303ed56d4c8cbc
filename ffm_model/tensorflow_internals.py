"""Every use of TensorFlow's private modules. Each use has a test."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import optimization_barrier
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client import device_lib
from tensorflow.python.eager import context
from tensorflow.python.lib.io.tf_record import tf_record_random_reader


def open_record_reader(path: str) -> Any:
    """Returns a reader whose `read(offset)` gives a record and the next one's offset.

    The public readers can only start from a file's first record, and training shuffles them.
    """
    return tf_record_random_reader(path)


def add_optimization_barrier(tensor: tf.Tensor) -> Any:
    """Keeps XLA from fusing a small tensor into its consumers, which recomputes it per element.

    No public operation is an optimization barrier.
    """
    return tf.ensure_shape(optimization_barrier(tensor)[0], tensor.shape)


def get_memory_limit(device_type: str) -> int:
    """Returns the bytes that TensorFlow may use on the first such device.

    The public functions report only the memory in use.
    """
    devices = device_lib.list_local_devices()
    return next(device.memory_limit for device in devices if device.device_type == device_type)


def is_runtime_started() -> bool:
    """Whether an eager operation has run, which starts the thread pools. No public call tells."""
    eager_context = context.context_safe()
    return eager_context is not None and bool(eager_context._initialized)


def make_session_callable(
    session: Any, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]
) -> Callable[..., list[Any]]:
    """Returns a function from arrays to arrays that runs part of a session's graph.

    The public `make_callable` calls `run`, whose Python overhead exceeds a small graph's time.
    """
    options = config_pb2.CallableOptions(
        feed=[tensor.name for tensor in inputs], fetch=[tensor.name for tensor in outputs]
    )
    return session._make_callable_from_options(options)
