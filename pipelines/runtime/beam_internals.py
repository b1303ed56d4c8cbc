"""Every use of Beam's private parts. Each use has a test."""

import argparse
import contextlib
import functools
import inspect
import pickle
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import apache_beam as beam
import grpc
from apache_beam.options import pipeline_options
from apache_beam.runners.portability import local_job_service
from apache_beam.runners.portability.fn_api_runner import worker_handlers
from apache_beam.runners.runner import PipelineState
from apache_beam.transforms import core
from apache_beam.typehints.typehints import AnyTypeConstraint

_get_uncached_signature = core.get_function_args_defaults


class BeamOption(NamedTuple):
    """One of Beam's options: the `name` that it sets, and the form of its flag."""

    name: str
    takes_value: bool
    is_list: bool


def get_beam_options() -> dict[str, BeamOption]:
    """Returns Beam's options by their flags.

    Beam ignores a flag that it does not know, such as a typo, and has no public list of them.
    """
    parser = pipeline_options._BeamArgumentParser(conflict_handler="resolve")
    for group in pipeline_options.PipelineOptions.__subclasses__():
        group._add_argparse_args(parser)
    scalar_actions = (argparse._StoreAction, argparse._StoreConstAction)
    return {
        flag: BeamOption(
            action.dest,
            takes_value=action.nargs != 0,
            is_list=not isinstance(action, scalar_actions),
        )
        for flag, action in parser._option_string_actions.items()
    }


def get_job_id(result: Any) -> str:
    """Returns a remote job's id. Only Dataflow's result has a public one."""
    return str(result.job_id() if hasattr(result, "job_id") else getattr(result, "_job_id", "?"))


def is_dataflow_result(result: Any) -> bool:
    """Whether a `PipelineResult` is Dataflow's."""
    return hasattr(getattr(result, "_runner", None), "dataflow_client")


def follow_dataflow_job(result: Any) -> str | None:
    """Logs a Dataflow job's messages until it stops running, and returns its last error message.

    `wait_until_finish` runs this loop in a thread, where a failed request prints a traceback and
    becomes an AssertionError.
    """
    from apache_beam.runners.dataflow.dataflow_runner import DataflowRunner

    DataflowRunner.poll_for_job_completion(result._runner, result, duration=None)
    return getattr(result._runner, "last_error_msg", None)


def get_cached_state(result: Any) -> str:
    """Returns the last state that a portable runner reported, without a request."""
    return getattr(result, "_state", PipelineState.UNKNOWN)


@contextlib.contextmanager
def defer_cleanup(result: Any) -> Iterator[None]:
    """Keeps a portable job's loopback workers alive until the block ends.

    Beam stops them as soon as its stream of job states fails, although the job still runs.
    """
    callbacks = getattr(result, "_cleanup_callbacks", ())
    result._cleanup_callbacks = ()
    try:
        yield
    finally:
        for callback in callbacks:
            callback()


@contextlib.contextmanager
def bind_to_loopback() -> Iterator[None]:
    """Makes the local runner's servers, which exchange pickles, listen on loopback only.

    Beam binds them to every interface, and has no option for that. So this patches the `grpc` of
    two of its modules with a proxy, whose servers bind the same port on localhost.
    """
    worker_handlers.grpc = local_job_service.grpc = _GrpcProxy()
    try:
        yield
    finally:
        worker_handlers.grpc = local_job_service.grpc = grpc


class _GrpcProxy:
    def server(self, *args: Any, **options: Any) -> "_LoopbackServer":
        return _LoopbackServer(grpc.server(*args, **options))

    def __getattr__(self, name: str) -> Any:
        return getattr(grpc, name)


class _LoopbackServer:
    def __init__(self, server: grpc.Server) -> None:
        self._server = server

    def add_insecure_port(self, address: str) -> int:
        return self._server.add_insecure_port(f"localhost:{address.rpartition(':')[2]}")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._server, name)


@contextlib.contextmanager
def cache_signatures() -> Iterator[None]:
    """Memoizes Beam's inspection of method signatures.

    Beam looks for state parameters in every method of a DoFn whenever it builds, pickles or
    unpickles one, which would take a third of a small job's time.
    """

    @functools.cache
    def get_method_signature(function: Any) -> tuple[list[str], list[Any]]:
        return _get_uncached_signature(types.MethodType(function, object()))

    def get_signature(function: Any) -> tuple[list[str], ...]:
        if inspect.ismethod(function) and inspect.isfunction(function.__func__):
            return tuple(map(list, get_method_signature(function.__func__)))
        return _get_uncached_signature(function)

    core.get_function_args_defaults = get_signature
    try:
        yield
    finally:
        core.get_function_args_defaults = _get_uncached_signature


def disable_size_sampling(elements: beam.PCollection) -> beam.PCollection:
    """Disables size sampling for a PCollection that passes only between fused steps.

    To report a mean size, Beam pickles each bundle's first ten elements and a sample of the rest.
    A bundle here holds a few large blocks, so it would pickle them all. Only a coder can prevent
    that, and a type that has its own coder and suits every step must derive from Beam's `Any`.
    """
    elements.element_type = _Unmeasured()
    return elements


class _Unmeasured(AnyTypeConstraint):
    def __repr__(self) -> str:
        return "Unmeasured"


class _UnmeasuredCoder(beam.coders.Coder):
    def encode(self, value: Any) -> bytes:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def decode(self, encoded: bytes) -> Any:
        return pickle.loads(encoded)

    def estimate_size(self, value: Any) -> int:
        return 0


beam.coders.registry.register_coder(_Unmeasured, _UnmeasuredCoder)
