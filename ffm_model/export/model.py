"""Loads an exported model."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ffm_model.config.errors import FfmError, make_derive_error
from ffm_model.config.features import Features
from ffm_model.config.manifest import MODEL_FEATURES_FILE
from ffm_model.config.rows import Rows, make_rows
from ffm_model.config.schema import Schema
from ffm_model.config.tables import WITH_JOINED_SUFFIX
from ffm_model.decoding.block import Block
from ffm_model.decoding.pack import PackedArrays, get_missing_value, packed_specs
from ffm_model.export.name_warnings import suppress_name_warnings
from ffm_model.export.tables import UNKNOWN_COUNTS
from ffm_model.forking import check_not_forked
from ffm_model.models.families.base import create_family
from ffm_model.models.tasks.base import create_task
from ffm_model.models.weights import Weights
from ffm_model.storage import files
from ffm_model.storage.versions import read_model_info
from ffm_model.tensorflow_internals import make_session_callable

# The keys of the endpoints that take packed inputs. No signature has such a name.
_ENCODE = ":encode"
_FILL_TABLES = ":fill"
_PACKED_ENDPOINTS = (_ENCODE, _FILL_TABLES)
_LOAD_ERRORS = (OSError, ValueError, IndexError, KeyError, RuntimeError, tf.errors.OpError)


def make_missing_row(schema: Schema) -> dict[str, list[Any]]:
    """Returns a signature's columns for one row in which every value is missing."""
    return {name: [get_missing_value(schema, name)] for name in schema.request_names}


class _Endpoint(NamedTuple):
    """The placeholders and the output tensors of one function in the session's graph."""

    inputs: dict[str, tf.Tensor]
    outputs: dict[str, tf.Tensor]


class Model:
    """A loaded SavedModel. It is thread-safe.

    It runs in a private CPU session. Unlike TensorFlow's global eager context, a session frees its
    tables and constants with the model, and has a call overhead of a few microseconds.

    Attributes:
        signatures: The raw columns that each signature takes, including any joined columns.
        local_copy: The model's files on the local file system.
    """

    def __init__(self, directory: str) -> None:
        check_not_forked()
        self.directory = directory
        self.info = read_model_info(directory)
        schema = self.info.data_schema
        self.task = create_task(schema, self.info.label_scale)
        self.family = create_family(
            schema, self.info.field_sizes, self.info.settings, self.info.pairs
        )
        self.local_copy = files.LocalCopy(directory)
        self._functions: dict[str, Callable[..., list[np.ndarray]]] = {}
        self._lock = threading.Lock()
        with self._translate_load_errors(), suppress_name_warnings():
            self._create_session()
        self.signatures = {
            name: list(endpoint.inputs)
            for name, endpoint in self._endpoints.items()
            if name not in _PACKED_ENDPOINTS
        }

    @functools.cached_property
    def features(self) -> Features:
        """The model's vocabularies and bins."""
        data = files.read(files.join(self.local_copy.path, MODEL_FEATURES_FILE))
        return Features.from_parquet(self.info.data_schema, data)

    def read_weights(self) -> Weights:
        """Reads the weights, in the shapes that training uses."""
        return self.family.restore(self.read_stored_weights())

    def read_stored_weights(self) -> Weights:
        """Reads the exported arrays from the checkpoint, as views of the restored tensors."""
        keys = [f"{name}/.ATTRIBUTES/VARIABLE_VALUE" for name in self._dtypes]
        with self._translate_load_errors(), tf.device("CPU"):
            tensors = tf.raw_ops.RestoreV2(
                prefix=files.join(self.local_copy.path, "variables/variables"),
                tensor_names=keys,
                shape_and_slices=[""] * len(keys),
                dtypes=list(self._dtypes.values()),
            )
        return {
            name: np.asarray(memoryview(tensor))
            for name, tensor in zip(self._dtypes, tensors, strict=True)
        }

    def call(self, signature: str, columns: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Runs a signature on raw columns, which are keyed by column rather than by input name."""
        check_not_forked()
        inputs, outputs = self._endpoints[signature]
        function = self._functions.get(signature) or self._create_function(signature)
        arrays = [
            np.asarray(columns[name], placeholder.dtype.as_numpy_dtype)
            for name, placeholder in inputs.items()
        ]
        try:
            return dict(zip(outputs, function(*arrays), strict=True))
        except tf.errors.InvalidArgumentError as error:
            derive = self.info.data_schema.derive
            if not derive:
                raise
            raise make_derive_error(derive.function, error.message) from None

    def fill_tables(self, packed: PackedArrays) -> tuple[PackedArrays, list[int]]:
        """Fills joined columns and aggregates, and counts the unknown keys of each join."""
        if _FILL_TABLES not in self._endpoints:
            return packed, []
        filled = self.call(_FILL_TABLES, packed)
        return filled, filled.pop(UNKNOWN_COUNTS).tolist()

    def encode(self, block: Block) -> Rows:
        """Runs the transform graph, with no table lookup. The rows' labels and weights are zero."""
        return self.encode_packed(block.pack(), len(block))

    def encode_packed(self, packed: PackedArrays, row_count: int) -> Rows:
        """As `encode`, for inputs that are already packed."""
        zeros = np.zeros(row_count, np.float32)
        encoded = self.call(_ENCODE, packed)
        return make_rows(len(self.info.field_sizes), labels=zeros, weights=zeros, **encoded)

    def _create_session(self) -> None:
        with tf.Graph().as_default() as graph, tf.device("CPU"):
            module = tf.saved_model.load(self.local_copy.path)
            packed = _create_placeholders(packed_specs(self.info.data_schema))
            self._endpoints = {_ENCODE: _Endpoint(packed, module.encode(packed))}
            for name, signature in module.signatures.items():
                if name + WITH_JOINED_SUFFIX not in module.signatures:
                    base_name = name.removesuffix(WITH_JOINED_SUFFIX)
                    self._endpoints[base_name] = self._create_endpoint(signature)
            table_arrays = []
            if self.info.data_schema.tables:
                self._endpoints[_FILL_TABLES] = _Endpoint(packed, module.tables.fill(packed))
                table_arrays = list(module.tables.arrays)
            table_ids = set(map(id, table_arrays))
            self._restore_op = tf.compat.v1.variables_initializer(
                [array for array in tf.compat.v1.global_variables() if id(array) not in table_ids]
            )
            restore_arrays = tf.compat.v1.variables_initializer(table_arrays)
            self._dtypes = {name: getattr(module, name).dtype for name in self.family.parameters}
            initialize_tables = tf.compat.v1.tables_initializer()
        # -1 runs each call in its caller's thread, since ops are small and callers are many.
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
        self._session = tf.compat.v1.Session(graph=graph, config=config)
        # At exit, an open session's callables would use modules that are already torn down.
        weakref.finalize(self, self._session.close)
        self._session.run([initialize_tables, restore_arrays])

    def _create_endpoint(self, signature: Any) -> _Endpoint:
        specs = signature.structured_input_signature[1]
        placeholders = _create_placeholders(specs)
        # TensorFlow lower-cases a spec's name. No two input names differ only in case.
        by_name = {specs[key].name.lower(): tensor for key, tensor in placeholders.items()}
        by_column = {
            column: by_name[input_name.lower()]
            for column, input_name in self.info.request_names.items()
            if input_name.lower() in by_name
        }
        return _Endpoint(by_column, signature(**placeholders))

    def _create_function(self, name: str) -> Callable[..., list[np.ndarray]]:
        with self._lock:
            # Variables are restored lazily, since only the signatures read them.
            if name not in _PACKED_ENDPOINTS and self._restore_op:
                with self._translate_load_errors():
                    self._session.run(self._restore_op)
                self._restore_op = None
            if name not in self._functions:
                inputs, outputs = self._endpoints[name]
                self._functions[name] = make_session_callable(
                    self._session, list(inputs.values()), list(outputs.values())
                )
        return self._functions[name]

    @contextlib.contextmanager
    def _translate_load_errors(self) -> Iterator[None]:
        try:
            yield
        except _LOAD_ERRORS as error:
            raise FfmError(f"The model in {self.directory} is damaged: {error!s:.300}") from None


def _create_placeholders(specs: Mapping[str, tf.TensorSpec]) -> dict[str, tf.Tensor]:
    return {name: tf.compat.v1.placeholder(spec.dtype, spec.shape) for name, spec in specs.items()}
