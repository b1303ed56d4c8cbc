"""`ffm preprocess` and `ffm fit`: a source of files, and then `Preprocess`, in one job."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam

from ffm_model.config import manifest as layout
from ffm_model.config.base import PathLike, fingerprint
from ffm_model.config.errors import FfmError, MachineError
from ffm_model.config.manifest import TRAIN, VALID, Manifest
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.config.tables import FrameReference
from ffm_model.decoding.frames import is_frame
from ffm_model.machine import format_size
from ffm_model.storage import files, runs
from ffm_model.storage.tracking import track_run
from ffm_model.training.train import check_settings, train_into
from pipelines.preprocessing.features.tracing import SchemaLike, load_schema
from pipelines.preprocessing.preprocess import Preprocess, Workspace, make_training_decode_options
from pipelines.preprocessing.records import log_counts, reuse_records
from pipelines.preprocessing.tables.paths import match_join_files
from pipelines.readers.listing import match_files
from pipelines.readers.read import ReadFiles, check_first_rows
from pipelines.readers.sources.base import Source
from pipelines.readers.sources.catalog import open_files, resolve_decimal_mark
from pipelines.readers.spill import InputData, spill_if_frame
from pipelines.runtime.jobs import JobLauncher
from pipelines.runtime.runner import Runner

_log = logging.getLogger(__name__)


def preprocess(
    schema: SchemaLike,
    train: InputData,
    output: PathLike,
    valid: InputData | None = None,
    refit: bool = False,
    *,
    beam_args: Sequence[str] = (),
) -> Manifest:
    """Writes records, the transform graph and any rejected rows to the directory `output`.

    Args:
        schema: A schema file, or its contents as a mapping.
        train: One or more paths, patterns or directories; or a pandas, Polars or Arrow frame.
        output: The run directory. Its earlier results are replaced only if this succeeds.
        valid: The validation rows. Without them, a repeatable share of `train` is held out.
        refit: Whether the model will train on the `valid` rows too, as it does on a holdout.
        beam_args: Beam's command-line options.

    Example:
        >>> preprocess("schema.yaml", "logs/*.csv", "run").rows.rejected
    """
    runner = Runner(beam_args)
    with _stage_records(load_schema(schema), train, valid, output, runner, refit) as (_, manifest):
        return manifest


def fit(
    schema: SchemaLike,
    train: InputData,
    output: PathLike,
    valid: InputData | None = None,
    *,
    beam_args: Sequence[str] = (),
    **settings: Any,
) -> dict[str, Any]:
    """Does `preprocess` and then `train`, and returns the run's metrics.

    Earlier results in `output` are replaced only if both succeed. If the same call on files was
    interrupted in training, it keeps its records and resumes from its last checkpoint.

    Args:
        schema: A schema file, or its contents as a mapping.
        train: One or more paths, patterns or directories; or a pandas, Polars or Arrow frame.
        output: The run directory.
        valid: The validation rows. Without them, a repeatable share of `train` is held out.
        beam_args: Beam's command-line options.
        **settings: Training settings, named as the command's options are.

    Example:
        >>> fit("schema.yaml", frame, "run", k=4)["best"]["valid_loss"]
    """
    metrics = fit_untracked(schema, train, output, valid, beam_args, settings)
    track_run("fit", files.normalize(output))
    return metrics


def fit_untracked(
    schema: SchemaLike,
    train: InputData,
    output: PathLike,
    valid: InputData | None,
    beam_args: Sequence[str],
    settings: Mapping[str, Any],
) -> dict[str, Any]:
    """As `fit`, but logs nothing to MLflow."""
    training_settings = Settings.load(settings)
    runner = Runner(beam_args)
    schema = load_schema(schema)
    check_settings(training_settings, schema)
    with _stage_records(schema, train, valid, output, runner, training_settings.refit) as (
        directory,
        _,
    ):
        metrics = train_into(directory, directory, training_settings)
    _log.info("The model is in %s.", files.join(files.normalize(output), layout.MODEL_DIR))
    return metrics


@contextlib.contextmanager
def _stage_records(
    schema: Schema,
    train: InputData,
    valid: InputData | None,
    output: PathLike,
    runner: Runner,
    refit: bool,
) -> Iterator[tuple[str, Manifest]]:
    """Yields a staging directory of records and its manifest. It is published on success."""
    run_directory = files.normalize(output)
    data_by_split = {TRAIN: train}
    if valid is not None and (is_frame(valid) or valid):
        data_by_split[VALID] = valid
    request = make_training_decode_options(schema, timed=VALID not in data_by_split)
    with contextlib.ExitStack() as stack:
        files_by_split = {
            split: match_files(stack.enter_context(spill_if_frame(data, runner.temp_location)))
            for split, data in data_by_split.items()
        }
        sources = {
            split: open_files(matches, schema.input, request.selection)
            for split, matches in files_by_split.items()
        }
        decimal = resolve_decimal_mark(
            [source for split_sources in sources.values() for source in split_sources]
        )
        schema = _spill_joined_frames(schema, stack, runner)
        input_files = files_by_split | {
            f"join {name}": match_join_files(schema, name) for name in schema.joins
        }
        runner.check_paths(file.path for matches in input_files.values() for file in matches)
        input_fingerprint = fingerprint(schema, input_files, refit and VALID in files_by_split)
        with runs.stage_results(run_directory, "preprocess") as directory:
            manifest = reuse_records(directory, input_fingerprint)
            if not manifest:
                check_first_rows(sources[TRAIN], request)
                with JobLauncher.open(directory, runner) as jobs:
                    failed_dir = files.join(run_directory, layout.REJECTED_DIR, layout.FAILED_DIR)
                    workspace = Workspace(
                        directory, jobs.scratch, failed_dir, input_fingerprint, decimal
                    )
                    manifest = _run_job(jobs, schema, sources, run_directory, workspace, refit)
            yield directory, manifest


def _spill_joined_frames(schema: Schema, stack: contextlib.ExitStack, runner: Runner) -> Schema:
    """Returns the schema with a temporary file, which `stack` removes, for each joined frame."""
    paths = {
        name: stack.enter_context(spill_if_frame(join.path.frame, runner.temp_location))
        for name, join in schema.joins.items()
        if isinstance(join.path, FrameReference)
    }
    return schema.replace_join_paths(paths)


def _run_job(
    jobs: JobLauncher,
    schema: Schema,
    sources: dict[str, list[Source]],
    run_directory: str,
    workspace: Workspace,
    refit: bool,
) -> Manifest:
    request = make_training_decode_options(schema, timed=VALID not in sources)
    byte_count = sum(
        source.file.size for split_sources in sources.values() for source in split_sources
    )
    _log.info("Reading %s of input.", format_size(byte_count))

    def build_pipeline(pipeline: beam.Pipeline) -> beam.PCollection:
        first_file_indices = {TRAIN: 0, VALID: len(sources[TRAIN])}
        rows = {
            split: pipeline
            | f"Read {split}"
            >> ReadFiles(jobs.scratch, split_sources, request, first_file_indices[split])
            for split, split_sources in sources.items()
        }
        result: Any = rows | Preprocess(schema, run_directory, refit=refit, workspace=workspace)
        return result.manifest

    rejected_dir = files.join(workspace.directory, layout.REJECTED_DIR)
    try:
        manifest = jobs.run("preprocessing", build_pipeline, Manifest)
    except FfmError as error:
        if not isinstance(error, MachineError) and files.list_directory(rejected_dir):
            files.remove(workspace.failed_dir)
            files.make_directory(files.join(run_directory, layout.REJECTED_DIR))
            files.move(rejected_dir, workspace.failed_dir)
        raise
    log_counts(manifest, files.join(run_directory, layout.REJECTED_DIR))
    return manifest
