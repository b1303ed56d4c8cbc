"""Validates Beam's options, and runs pipelines on the runner that they select."""

import contextlib
import logging
import re
import shlex
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import apache_beam as beam
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator
from apache_beam.runners import create_runner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.transforms.environments import SubprocessSDKEnvironment

from ffm_model.config.base import format_suggestion
from ffm_model.config.errors import FfmError, MachineError
from ffm_model.forking import check_not_forked
from ffm_model.machine import count_cores
from ffm_model.storage import files, objects
from pipelines.runtime.beam_internals import (
    bind_to_loopback,
    cache_signatures,
    get_beam_options,
    get_job_id,
)
from pipelines.runtime.monitoring import wait_for_job
from pipelines.runtime.worker_wheel import build_wheel

_LOCAL_RUNNERS = ("direct", "fnapi")
# Beyond this, threads mostly wait for the GIL while each holds a block.
_MAX_LOCAL_THREADS = 8
_DATAFLOW_CONSOLE_URL = "https://console.cloud.google.com/dataflow/jobs/{}/{}?project={}"

_log = logging.getLogger(__name__)


class Runner:
    """Runs pipelines with Beam's command-line options, which it validates before any work."""

    def __init__(self, beam_args: Sequence[str] = ()) -> None:
        check_not_forked()
        # Type checks cost more than a small job's work.
        self._args = ["--no_pipeline_type_check", *beam_args]
        self._options, conflicting_flags = _parse_flags(beam_args)
        name = self._options.get("runner", "direct")
        self._name = name.lower().removesuffix("runner")
        if self._name == "dataflow":
            self._check_dataflow_options()
        if conflicting_flags:
            raise FfmError(
                f"{conflicting_flags[0]} is given twice, with different values. Keep one."
            )
        if "no_wait_until_finish" in self._options:
            raise FfmError("--no_wait_until_finish cannot be used, as ffm needs each job's result.")
        if beam_args:  # This must precede the first file access.
            objects.set_access_options(self._options)
            FileSystems.set_options(PipelineOptions(list(beam_args)))
        if self._name not in _LOCAL_RUNNERS:
            try:
                create_runner(name)
            except (ValueError, ImportError) as error:
                raise FfmError(str(error)) from None
        elif self._options.get("direct_running_mode", "in_memory") == "in_memory":
            thread_count = min(count_cores(), _MAX_LOCAL_THREADS)
            self._args.insert(0, f"--direct_num_workers={thread_count}")

    @property
    def temp_location(self) -> str:
        """The directory for scratch files: `--temp_location`, or else the local temporary one."""
        return files.normalize(self._options.get("temp_location") or tempfile.gettempdir())

    def check_paths(self, paths: Iterable[str]) -> None:
        """Raises if Dataflow's workers could not reach one of the paths."""
        if self._name != "dataflow" or "dry_run" in self._options:
            return
        for path in paths:
            if files.is_local(path):
                raise FfmError(f"Dataflow's workers cannot reach {path}. Use a gs:// path.")

    @contextlib.contextmanager
    def run_pipeline(self, job: str) -> Iterator[beam.Pipeline]:
        """Yields an empty pipeline for the block to build, and then runs it to completion."""
        with _filter_beam_logs(), bind_to_loopback(), cache_signatures():
            if self._name in _LOCAL_RUNNERS:
                pipeline = self._create_local_pipeline()
                yield pipeline
                pipeline.run().wait_until_finish()
                return
            with tempfile.TemporaryDirectory() as wheel_directory:
                pipeline = self._create_remote_pipeline(job, wheel_directory)
                yield pipeline
                try:
                    result = pipeline.run()
                except Exception as error:
                    raise MachineError(f"Cannot submit the {job} job: {error}") from error
                if "dry_run" not in self._options:
                    self._wait_for_remote_job(job, result)

    def _create_local_pipeline(self) -> beam.Pipeline:
        """Uses FnApiRunner, since DirectRunner would first try to download Prism."""
        if self._options.get("direct_running_mode") != "multi_processing":
            return beam.Pipeline(FnApiRunner(), _CachedOptions(list(self._args)))
        # That mode would start Beam's worker, whatever environment the runner has.
        args = [*self._args, "--direct_running_mode=in_memory"]
        command = shlex.join(["exec", sys.executable, "-m", "pipelines.runtime.worker"])
        environment = SubprocessSDKEnvironment.from_command_string(command)
        return beam.Pipeline(FnApiRunner(environment), _CachedOptions(args))

    def _create_remote_pipeline(self, job: str, wheel_directory: str) -> beam.Pipeline:
        # One command runs several jobs, and no two that are running may share a name.
        prefix = self._options.get("job_name", "ffm")
        job_name = f"{prefix}-{job}-{uuid.uuid4().hex[:8]}"
        args = ["--no_save_main_session", *self._args, f"--job_name={job_name}"]
        if self._workers_need_wheel():
            args.append(f"--extra_package={build_wheel(wheel_directory)}")
        return beam.Pipeline(None, _CachedOptions(args))

    def _wait_for_remote_job(self, job: str, result: Any) -> None:
        """Logs a remote job's id and address, and waits for it."""
        job_id = get_job_id(result)
        options = self._options
        address = options.get("job_endpoint") or options.get("flink_master") or options["runner"]
        if self._name == "dataflow":
            address = _DATAFLOW_CONSOLE_URL.format(options["region"], job_id, options["project"])
        _log.info("The %s job is %s, at %s", job, job_id, address)
        wait_for_job(result, f"{job} job {job_id}", address)

    def _workers_need_wheel(self) -> bool:
        """Whether workers start from Beam's stock container, which can install a package."""
        code_options = (
            "setup_file",
            "sdk_container_image",
            "environment_config",
            "environment_options",
        )
        in_container = self._options.get("environment_type", "DOCKER") == "DOCKER"
        return in_container and not any(name in self._options for name in code_options)

    def _check_dataflow_options(self) -> None:
        """Requires the options for which Beam would look up credentials or create a bucket."""
        patterns_and_examples = {
            "project": (r"[a-z0-9:.-]*[a-z][a-z0-9:.-]*", "my-project"),
            "region": (r"[a-z]+(-[a-z]+)+\d+", "us-central1"),
            "temp_location": (
                f"gs://{PipelineOptionsValidator.GCS_BUCKET.strip('^$')}/.+",
                "gs://my-bucket/tmp",
            ),
        }
        expected_flags = [
            f"--{name}={example}"
            for name, (pattern, example) in patterns_and_examples.items()
            if not re.fullmatch(pattern, self._options.get(name, ""))
        ]
        if expected_flags:
            raise FfmError(f"Dataflow needs options of this form: {' '.join(expected_flags)}")


class _CachedOptions(PipelineOptions):
    """Caches its views, which share its values. Beam would parse the flags again for each step."""

    def view_as(self, cls: Any) -> Any:
        views = self.__dict__.setdefault("_views", {})
        if cls not in views:
            views[cls] = super().view_as(cls)
        return views[cls]

    def __deepcopy__(self, _: Any) -> Self:
        """A pipeline's copy would lose --impersonate_service_account, and submit without it."""
        return self


def _parse_flags(args: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Returns each option's last value, and the flags that override a different earlier value."""
    if not args:
        return {}, []
    known_options = get_beam_options()
    values: dict[str, str] = {}
    conflicting_flags = []
    remaining_args = iter(args)
    for arg in remaining_args:
        flag, equals_sign, value = arg.partition("=")
        if flag not in known_options:
            hint = format_suggestion(flag, sorted(known_options))
            raise FfmError(f"{flag} is not an option of ffm or of Beam.{hint} See --help.")
        option = known_options[flag]
        if not equals_sign:
            value = next(remaining_args, "") if option.takes_value else flag
        if values.get(option.name, value) != value and not option.is_list:
            conflicting_flags.append(flag)
        values[option.name] = value
    return values, conflicting_flags


@contextlib.contextmanager
def _filter_beam_logs() -> Iterator[None]:
    """Drops two messages: a worker's error, which is raised anyway, and an incorrect warning."""
    loggers = [
        logging.getLogger(f"apache_beam.runners.{name}")
        for name in ("common", "portability.fn_api_runner.fn_runner")
    ]

    def should_log(record: logging.LogRecord) -> bool:
        # In-memory workers do run in parallel, since Arrow and TensorFlow release the GIL.
        return not isinstance(record.msg, Exception) and "direct_num_workers" not in str(record.msg)

    for logger in loggers:
        logger.addFilter(should_log)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(should_log)
