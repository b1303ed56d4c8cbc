"""Waits for a job on a remote runner, reports its failure, and cancels it when abandoned."""

import logging
import time
from typing import Any

import tenacity
from apache_beam.runners.runner import PipelineState

from ffm_model.config.errors import MachineError
from pipelines.runtime.beam_internals import (
    defer_cleanup,
    follow_dataflow_job,
    get_cached_state,
    is_dataflow_result,
)

_POLL_SECONDS = 5
# The job's state may be unavailable for 15 minutes.
_MAX_POLL_FAILURES = 180
_MAX_MESSAGE_FAILURES = 5
_MAX_CANCEL_FAILURES = 5
_CANCEL_TIMEOUT_SECONDS = 120
_MAX_CAUSE_LENGTH = 2000

_log = logging.getLogger(__name__)


class JobFailed(MachineError):
    """A remote job ended in a state other than DONE."""


def wait_for_job(result: Any, description: str, address: str) -> None:
    """Returns once a job is done. If the wait ends otherwise, it cancels a job that still runs.

    Args:
        result: The `PipelineResult` of the submitted job.
        description: The job's name in messages, such as `scoring job 123`.
        address: Where a user can inspect the job.
    """
    try:
        with defer_cleanup(result):
            state, cause = _follow_job(result)
            if not PipelineState.is_terminal(state):
                state = _poll_until_terminal(result, description, address)
    except BaseException:
        _cancel_job(result, description)
        raise
    if state == PipelineState.DONE:
        return
    if cause is None and is_dataflow_result(result):
        cause = _fetch_dataflow_cause(result)
    detail = f": {cause.strip()[-_MAX_CAUSE_LENGTH:].rstrip('.')}" if cause else ""
    raise JobFailed(f"The {description} ended as {state}{detail}. See {address}")


def _follow_job(result: Any) -> tuple[str, str | None]:
    """Logs a job's messages until it ends or a request fails. Returns its state and last error.

    Beam raises both when the job fails and when polling does, so only the state tells them apart.
    """
    try:
        if is_dataflow_result(result):
            return PipelineState.UNKNOWN, follow_dataflow_job(result)
        return result.wait_until_finish(), None
    except Exception as error:
        state = get_cached_state(result)
        if PipelineState.is_terminal(state):
            return state, str(error)
        _log.warning("Polling the job failed, and will be retried: %s", error)
        return state, None


def _poll_until_terminal(result: Any, description: str, address: str) -> str:
    while True:
        try:
            state = _create_retrying(_MAX_POLL_FAILURES)(lambda: result.state)
        except Exception as error:
            raise MachineError(
                f"The state of the {description} was unavailable in {_MAX_POLL_FAILURES} "
                f"consecutive attempts: {error}. See {address}"
            ) from error
        if PipelineState.is_terminal(state):
            return state
        time.sleep(_POLL_SECONDS)


def _fetch_dataflow_cause(result: Any) -> str | None:
    try:
        return _create_retrying(_MAX_MESSAGE_FAILURES)(follow_dataflow_job, result)
    except Exception:  # The job's failure matters more than that of this request.
        return None


def _cancel_job(result: Any, description: str) -> None:
    """Asks a job to stop and waits for it, since its scratch directory is about to be removed."""
    # Few attempts: Ctrl-C in a terminal also kills a local job server.
    retrying = _create_retrying(_MAX_CANCEL_FAILURES, wait_seconds=1)

    def has_stopped() -> bool:
        return bool(PipelineState.is_terminal(retrying(lambda: result.state)))

    try:
        if has_stopped():
            return
        retrying(result.cancel)
        deadline = time.monotonic() + _CANCEL_TIMEOUT_SECONDS
        while not has_stopped():
            if time.monotonic() > deadline:
                raise TimeoutError(f"it did not stop within {_CANCEL_TIMEOUT_SECONDS} s")
            time.sleep(1)
    except Exception as error:
        _log.warning("The %s may still be running: %s", description, error)


def _create_retrying(max_attempts: int, wait_seconds: float = _POLL_SECONDS) -> tenacity.Retrying:
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Exception),
        stop=tenacity.stop_after_attempt(max_attempts),
        wait=tenacity.wait_fixed(wait_seconds),
        reraise=True,
    )
