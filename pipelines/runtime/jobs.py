"""Runs Beam jobs in sequence, and returns their small results to the launcher."""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from typing import Self

import apache_beam as beam
import tensorflow as tf

from ffm_model.config.errors import FfmError, MachineError
from ffm_model.progress import progress
from ffm_model.storage import files, retries
from pipelines.runtime.monitoring import JobFailed
from pipelines.runtime.runner import Runner
from pipelines.runtime.scratch import Scratch, load_value, save_value

_STORAGE_ERRORS = (
    OSError,
    tf.errors.ResourceExhaustedError,
    tf.errors.UnavailableError,
    tf.errors.PermissionDeniedError,
)


class JobLauncher:
    """Runs jobs that exchange files in a `scratch` directory."""

    def __init__(self, runner: Runner, scratch: Scratch) -> None:
        self._runner = runner
        self.scratch = scratch

    @classmethod
    @contextlib.contextmanager
    def open(cls, parent_directory: str, runner: Runner) -> Iterator[Self]:
        """Yields an instance with a temporary scratch directory inside `parent_directory`."""
        runner.check_paths([parent_directory])
        scratch_directory = files.join(
            parent_directory, f"{files.SCRATCH_PREFIX}{uuid.uuid4().hex}"
        )
        files.make_directory(scratch_directory)
        try:
            yield cls(runner, Scratch(scratch_directory))
        finally:
            # After a failure, another worker may still be writing here.
            with contextlib.suppress(FfmError):
                files.remove(scratch_directory)

    def run[Result](
        self,
        name: str,
        build: Callable[[beam.Pipeline], beam.PCollection],
        result_type: type[Result],
    ) -> Result:
        """Runs the pipeline that `build` constructs, and returns the one element of its output."""
        path = self.scratch.get_path()
        self.scratch.clear_error()  # An earlier job may have recovered from its error.
        progress.start(name.capitalize())
        try:
            with self._runner.run_pipeline(name) as pipeline:
                save = self.scratch.map(lambda result: save_value(path, result, result_type))
                build(pipeline) | "SaveResult" >> save
        except Exception as error:
            if explanation := self._explain_failure(error, name):
                raise explanation from error
            raise
        if not files.exists(path):
            raise MachineError(
                f"The {name} job left no result in {self.scratch.directory}. Either it was only "
                "built, as with --dry_run, or its workers do not share that directory."
            )
        return load_value(path, result_type)

    def _explain_failure(self, error: Exception, job: str) -> FfmError | None:
        """Returns an error that states the cause better than `error` does, if there is one."""
        worker_error = None
        with contextlib.suppress(MachineError), retries.cleaning_up():
            worker_error = self.scratch.load_error()
        if isinstance(error, JobFailed) and isinstance(worker_error, MachineError):
            # The runner retries bundles, so the job may have recovered from the worker's error.
            return JobFailed(f"{error}\nThe last storage error on a worker was: {worker_error}")
        if worker_error or isinstance(error, FfmError):
            return worker_error
        return _find_storage_error(error, job)


def _find_storage_error(error: BaseException | None, job: str) -> MachineError | None:
    """Finds a storage error that no worker has saved among the exceptions that Beam chained."""
    while error:
        if isinstance(error, _STORAGE_ERRORS):
            return MachineError(f"Cannot finish the {job} job: {getattr(error, 'message', error)}")
        error = error.__cause__ or error.__context__
    return None
