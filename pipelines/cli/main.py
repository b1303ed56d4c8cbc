"""Runs one command as a call of the public function of the same name."""

import sys
from collections.abc import Sequence
from typing import Any

import pydantic_core

import pipelines
from ffm_model.config.errors import CandidateRefused, FfmError
from ffm_model.config.schema import Schema
from ffm_model.startup import fast_imports, import_tensorflow
from pipelines.cli.arguments import make_parser
from pipelines.cli.display import FORMATTERS


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status."""
    parser = make_parser()
    namespace, unknown_args = parser.parse_known_args(argv)
    arguments = vars(namespace)
    if "beam_args" in arguments:
        arguments["beam_args"] = unknown_args
    elif unknown_args:
        parser.error(f"unrecognized arguments: {' '.join(unknown_args)}")
    command = arguments.pop("command")
    as_json = arguments.pop("json", False)
    try:
        # Loading a local schema here reports its errors before the slow TensorFlow import.
        if "schema" in arguments and "://" not in arguments["schema"]:
            arguments["schema"] = Schema.load(arguments["schema"])
        run_command = _import_command(command, has_beam_args=bool(unknown_args))
        result = run_command(**arguments)
    except FfmError as error:
        print(f"ffm: error: {error}", file=sys.stderr)
        if as_json and isinstance(error, CandidateRefused) and error.published:
            _print_json(error.published)
        return error.exit_status
    except MemoryError:
        print("ffm: error: Memory ran out. Free some, and run the command again.", file=sys.stderr)
        return 1
    if as_json:
        _print_json(result)
    elif command in FORMATTERS:
        text = FORMATTERS[command](result)
        if text:
            print(text)
    return 0


def _print_json(result: Any) -> None:
    print(pydantic_core.to_json(result, indent=2).decode())


def _import_command(command: str, has_beam_args: bool) -> Any:
    """Returns the public function that implements `command`."""
    if command == "serve":  # Only the worker processes need TensorFlow.
        return pipelines.serve
    # Beam's cloud connectors are slow to import, and only pipeline options can require them.
    hidden_modules = [] if has_beam_args else ["apache_beam.io.gcp.bigquery"]
    with fast_imports(*hidden_modules):
        import_tensorflow()
        return getattr(pipelines, command)
