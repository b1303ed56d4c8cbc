"""The commands and their options. Each option has the name of its function's argument."""

import argparse
import typing
from collections.abc import Callable
from importlib import metadata
from typing import Any

from ffm_model.config.registry import FAMILIES
from ffm_model.config.settings import Settings
from pipelines.runtime.worker_wheel import DISTRIBUTION

_BEAM_NOTE = "Any other option is passed to Apache Beam, such as --runner=DataflowRunner."
_MODEL_HELP = "a SavedModel, run or store directory"
_RUN_HELP = "the run directory that preprocess wrote"
_STORE_HELP = "the model store that retrain publishes to"


class _StoreOnce(argparse.Action):
    """Rejects an option with two different values, of which argparse would keep the last."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: Any, values: Any, flag: str | None = None
    ) -> None:
        if getattr(namespace, self.dest, values) != values:
            raise argparse.ArgumentError(
                self, "it is given twice, with different values. Keep one."
            )
        setattr(namespace, self.dest, values)


class _SwitchOnce(_StoreOnce, argparse.BooleanOptionalAction):
    """A `--flag` and `--no-flag` pair, of which only one may be given."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: Any, values: Any, flag: str | None = None
    ) -> None:
        super().__call__(parser, namespace, flag == self.option_strings[0])


def make_parser() -> argparse.ArgumentParser:
    """Returns the parser. Commands that run Beam jobs set `beam_args`."""
    parser = argparse.ArgumentParser(
        prog="ffm", description="Field-aware factorization machines, from raw logs to serving."
    )
    parser.add_argument("--version", action="version", version=metadata.version(DISTRIBUTION))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, runs_beam: bool = False) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=_BEAM_NOTE if runs_beam else None,
            argument_default=argparse.SUPPRESS,  # The function's defaults apply.
            allow_abbrev=False,
        )
        command.register("action", None, _StoreOnce)
        if runs_beam:
            command.set_defaults(beam_args=[])
        return command

    _add_training_commands(add_command)
    _add_scoring_commands(add_command)
    _add_deployment_commands(add_command)
    return parser


def _add_training_commands(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    demo = add_command("demo", "train and evaluate a model on a synthetic click log")
    demo.add_argument("--output", metavar="DIR", help="a new directory (default: a temporary one)")

    init = add_command("init", "infer a draft schema from data, and print it")
    init.add_argument(
        "data", nargs="+", metavar="DATA", help="the input files, and any tables to join"
    )
    init.add_argument(
        "--label", required=True, metavar="COLUMN", help="the label column's name or number"
    )
    _add_list_option(init, "--columns", "NAME", "the column names, for files with no header")
    init.add_argument("--encoding", metavar="NAME", help="the text encoding (default: utf-8)")

    preprocess = add_command(
        "preprocess",
        "convert input files to training records and a transform graph",
        runs_beam=True,
    )
    _add_preprocessing_options(preprocess)
    preprocess.add_argument(
        "--refit", action="store_true", help="add the --valid rows to vocabularies and training"
    )

    train = add_command("train", "train on a run's records and export RUN/model")
    train.add_argument("run", metavar="RUN", help=_RUN_HELP)
    _add_training_settings(train)

    fit = add_command("fit", "preprocess, then train", runs_beam=True)
    _add_preprocessing_options(fit)
    _add_training_settings(fit)

    tune = add_command(
        "tune", "search hyperparameters, trees and a blend, and export the best to RUN/model"
    )
    tune.add_argument("run", metavar="RUN", help=_RUN_HELP)
    tune.add_argument(
        "--trials", type=int, metavar="N", help="the number of FFM trials (default: 20)"
    )
    tune.add_argument("--minutes", type=float, metavar="N", help="the time limit of the search")
    _add_json_option(tune)
    _add_training_settings(tune)


def _add_scoring_commands(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    predict = add_command("predict", "write a score for each input row", runs_beam=True)
    _add_scoring_options(predict)
    _add_output_option(predict)
    _add_list_option(predict, "--keep", "COLUMN", "the input columns to copy to the output")
    predict.add_argument(
        "--shards", action="store_true", help="write --output as a directory of part files"
    )

    evaluate = add_command("evaluate", "print a model's metrics on labeled rows", runs_beam=True)
    _add_scoring_options(evaluate)
    _add_metric_options(evaluate)

    compare = add_command(
        "compare", "compare two models' metrics, with confidence intervals", runs_beam=True
    )
    compare.add_argument("old", metavar="OLD", help=f"the baseline: {_MODEL_HELP}, or column:NAME")
    compare.add_argument("new", metavar="NEW", help=f"the candidate: {_MODEL_HELP}, or column:NAME")
    _add_list_option(compare, "--input", "GLOB", "the input files", required=True)
    _add_metric_options(compare)

    recommend = add_command(
        "recommend", "write the top catalog items for each context row", runs_beam=True
    )
    _add_scoring_options(recommend)
    _add_list_option(
        recommend, "--catalog", "GLOB", "the items, with candidate columns", required=True
    )
    recommend.add_argument(
        "--top", type=int, metavar="N", help="the number of items per context (default: 10)"
    )
    _add_output_option(recommend)
    _add_exclusion_options(recommend)
    _add_list_option(
        recommend, "--keep", "COLUMN", "the columns to copy to the output (default: all)"
    )

    explain = add_command(
        "explain", "decompose rows' logits or, without --input, list the strongest interactions"
    )
    _add_scoring_options(explain, input_required=False)
    explain.add_argument(
        "--rows", type=int, metavar="N", help="the number of rows to explain (default: 20)"
    )
    _add_json_option(explain)


def _add_deployment_commands(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    retrain = add_command(
        "retrain", "train on a rolling window, and publish if validation passes", runs_beam=True
    )
    retrain.add_argument("--config", required=True, metavar="FILE", help="the YAML configuration")
    retrain.add_argument(
        "--date", required=True, metavar="YYYY-MM-DD", help="the last date of the window"
    )
    _add_list_option(retrain, "--waive", "CHECK", "the validation checks that may fail in this run")
    retrain.add_argument("--force", action="store_true", help="waive every check")
    retrain.add_argument(
        "--dry-run", action="store_true", help="print the plan, and read and write no data"
    )
    retrain.add_argument("--json", action="store_true", help="print the record or the plan as JSON")

    versions = add_command("versions", "list a store's versions")
    versions.add_argument("store", metavar="STORE", help=_STORE_HELP)
    _add_json_option(versions)

    rollback = add_command("rollback", "republish an earlier version")
    rollback.add_argument("store", metavar="STORE", help=_STORE_HELP)
    rollback.add_argument(
        "--to", type=int, metavar="N", help="the version to restore (default: the previous one)"
    )

    export = add_command("export", "write a model as ONNX, to score it without TensorFlow")
    export.add_argument("--model", required=True, metavar="DIR", help=_MODEL_HELP)
    export.add_argument("--format", choices=["onnx"], help="the file's format (default: onnx)")
    export.add_argument("--output", required=True, metavar="FILE", help="the .onnx file to write")

    serve = add_command("serve", "serve models over TensorFlow Serving's REST and gRPC APIs")
    _add_list_option(serve, "--model", "DIR", f"one or more of {_MODEL_HELP}", required=True)
    _add_list_option(serve, "--name", "NAME", "each model's name in URLs (default: its directory)")
    serve.add_argument("--port", type=int, metavar="P", help="the REST port (default: 8501)")
    serve.add_argument(
        "--grpc-port", type=int, metavar="P", help="the gRPC port (default: 8500, if it is free)"
    )
    serve.add_argument(
        "--workers", type=int, metavar="N", help="the number of worker processes (default: 1)"
    )
    serve.add_argument("--previous", action=_SwitchOnce, help="also serve the previous version")
    serve.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument(
        "--poll-seconds", type=float, metavar="N", help="the interval of checks for a new version"
    )


def _add_list_option(
    command: argparse.ArgumentParser, flag: str, metavar: str, summary: str, required: bool = False
) -> None:
    command.add_argument(
        flag, action="extend", nargs="+", metavar=metavar, help=summary, required=required
    )


def _add_json_option(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON instead of tables")


def _add_output_option(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--output", required=True, metavar="FILE", help="the .csv, .tsv or .parquet file to write"
    )


def _add_exclusion_options(command: argparse.ArgumentParser) -> None:
    _add_list_option(command, "--exclude", "GLOB", "files of (context, item) pairs to exclude")
    _add_list_option(
        command, "--key", "COLUMN", "the context and item id columns (default: inferred)"
    )


def _add_metric_options(command: argparse.ArgumentParser) -> None:
    _add_list_option(command, "--by", "NAME", "the columns or fields to slice the metrics by")
    command.add_argument(
        "--group",
        metavar="COLUMN",
        help="the column or field that groups rows for GAUC, NDCG and recall",
    )
    command.add_argument(
        "--k", type=int, metavar="N", help="the rank cutoff of NDCG and recall (default: 10)"
    )
    _add_list_option(
        command, "--catalog", "GLOB", "the items to rank for each group of the input's positives"
    )
    _add_exclusion_options(command)
    _add_json_option(command)


def _add_preprocessing_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--schema", required=True, metavar="FILE", help="the YAML schema")
    _add_list_option(command, "--train", "GLOB", "the training files", required=True)
    _add_list_option(
        command, "--valid", "GLOB", "the validation files (default: a holdout of --train)"
    )
    command.add_argument(
        "--output", required=True, metavar="RUN", help="the run directory to write"
    )


def _add_scoring_options(command: argparse.ArgumentParser, input_required: bool = True) -> None:
    command.add_argument("--model", required=True, metavar="DIR", help=_MODEL_HELP)
    _add_list_option(command, "--input", "GLOB", "the input files", input_required)


def _add_training_settings(command: argparse.ArgumentParser) -> None:
    """Adds an option for each setting. `Settings` converts and checks their values."""
    group = command.add_argument_group("training settings")
    for name, field in Settings.model_fields.items():
        flag = f"--{name.replace('_', '-')}"
        if field.annotation in (bool, bool | None):
            group.add_argument(flag, action=_SwitchOnce, help=field.description)
            continue
        default = "" if field.default is None else f" (default: {field.default})"
        choices = [arg for arg in typing.get_args(field.annotation) if isinstance(arg, str)]
        if name == "model":
            choices = list(FAMILIES)
        group.add_argument(
            flag, metavar="|".join(choices) or "N", help=f"{field.description}{default}"
        )
