"""The directory in which a job's workers and its launcher exchange Arrow and JSON files."""

import contextlib
import dataclasses
import json
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import apache_beam as beam
import pyarrow as pa
import pydantic

from ffm_model.config.errors import FfmError, MachineError
from ffm_model.decoding.block import Block
from ffm_model.storage import files, objects

_ERROR_FILE = "error.json"


class _SavedError(NamedTuple):
    is_machine_error: bool
    message: str


@dataclasses.dataclass(frozen=True)
class Scratch:
    """A directory that every worker can access. Writes are idempotent, so bundles can retry."""

    directory: str

    def __reduce__(self) -> tuple[Any, ...]:
        """Includes the launcher's object store options, which unpickling applies to the worker."""
        return _unpickle_scratch, (self.directory, objects.get_worker_access_options())

    def get_path(self, name: str | None = None) -> str:
        """Returns the path of the file `name`, or else of a new file with a unique name."""
        return files.join(self.directory, name or uuid.uuid4().hex)

    def create_value(self, value: Any, value_type: Any) -> beam.PTransform:
        """Returns a root transform that yields `value`, by way of a file, not the job's graph."""
        path = save_value(self.get_path(), value, value_type)
        return beam.Impulse() | "Load" >> self.map(lambda _: load_value(path, value_type))

    def map(self, function: Callable[..., Any], *args: Any) -> beam.PTransform:
        """Returns a `beam.Map` that saves an FfmError for the launcher."""

        def call_function(*inputs: Any) -> Any:
            with self.record_errors():
                return function(*inputs)

        return beam.Map(call_function, *args)

    def flat_map(self, function: Callable[..., Any], *args: Any) -> beam.PTransform:
        """Returns a `beam.FlatMap` that saves an FfmError for the launcher."""

        def call_function(*inputs: Any) -> Any:
            with self.record_errors():
                yield from function(*inputs)

        return beam.FlatMap(call_function, *args)

    @contextlib.contextmanager
    def record_errors(self) -> Iterator[None]:
        """Saves and re-raises an FfmError, since runners report only the text of its traceback."""
        try:
            yield
        except FfmError as error:
            with contextlib.suppress(MachineError):
                saved_error = _SavedError(isinstance(error, MachineError), str(error))
                save_value(self.get_path(_ERROR_FILE), saved_error, _SavedError)
            raise

    def clear_error(self) -> None:
        """Removes the error that a worker has saved, if there is one."""
        files.remove(self.get_path(_ERROR_FILE))

    def load_error(self) -> FfmError | None:
        """Returns the error that a worker has saved, if there is one."""
        path = self.get_path(_ERROR_FILE)
        if not files.exists(path):
            return None
        is_machine_error, message = load_value(path, _SavedError)
        return MachineError(message) if is_machine_error else FfmError(message)


def _unpickle_scratch(directory: str, access_options: dict[str, str]) -> Scratch:
    objects.set_access_options(access_options)
    return Scratch(directory)


def save_value(path: str, value: Any, value_type: Any) -> str:
    """Writes `value` as JSON, and returns `path`. pydantic must support `value_type`."""
    document = pydantic.TypeAdapter(value_type).dump_python(value, warnings=False)
    files.write(path, json.dumps(document, default=list).encode())
    return path


def load_value[Value](path: str, value_type: type[Value]) -> Value:
    """Reads what `save_value` wrote."""
    return pydantic.TypeAdapter(value_type).validate_python(json.loads(files.read(path)))


def serialize_batch(batch: pa.RecordBatch) -> memoryview:
    """Serializes a batch as an Arrow IPC stream."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return memoryview(sink.getvalue())


def save_batch(path: str, batch: pa.RecordBatch) -> str:
    """Writes a batch, and returns the path."""
    with (
        files.stage_file(path) as local_path,
        pa.ipc.new_stream(local_path, batch.schema) as writer,
    ):
        writer.write_batch(batch)
    return path


def load_batch(path: str) -> pa.RecordBatch:
    """Reads what `save_batch` wrote."""
    return pa.ipc.open_stream(files.read(path)).read_next_batch()


def save_block(path: str, block: Block) -> str:
    """Writes decoded rows, and returns the path."""
    return save_batch(path, block.to_arrow())


def load_block(path: str) -> Block:
    """Reads what `save_block` wrote."""
    return Block.from_arrow(load_batch(path))
