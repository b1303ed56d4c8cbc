"""Waiting for remote jobs, with Beam's own result classes on fake services."""

import types

import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability.api import beam_job_api_pb2 as job_api
from apache_beam.runners.dataflow.dataflow_runner import DataflowPipelineResult
from apache_beam.runners.portability.portable_runner import PipelineResult as PortableResult
from google.api_core.exceptions import TooManyRequests
from google.cloud import dataflow

from pipelines import MachineError
from pipelines.runtime.monitoring import wait_for_job

QUOTA_ERROR = TooManyRequests("quota exceeded")


@pytest.fixture(autouse=True)
def skip_sleeps(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)


class FakeDataflowClient:
    """Answers each poll with the next state or error, and then repeats the last one."""

    def __init__(self, *responses):
        self.responses = list(responses)
        self.cancel_count = 0

    def get_job(self, job_id):
        response = self.responses.pop(0) if len(self.responses) > 1 else self.responses[0]
        if isinstance(response, BaseException):
            raise response
        return dataflow.Job(id=job_id, current_state=f"JOB_STATE_{response}")

    def list_messages(self, job_id, **_):
        if self.responses != ["FAILED"]:
            return [], None
        error = dataflow.JobMessage(
            message_text="A worker ran out of disk.", message_importance="JOB_MESSAGE_ERROR"
        )
        return [error], None

    def modify_job_state(self, job_id, state):
        self.cancel_count += 1
        self.responses = ["CANCELLED"]
        return True

    def wait_for_job(self):
        job = dataflow.Job(id="7", current_state="JOB_STATE_RUNNING")
        runner = types.SimpleNamespace(dataflow_client=self)
        wait_for_job(DataflowPipelineResult(job, runner, PipelineOptions([])), "job 7", "console")


def test_polling_errors_do_not_cancel_a_dataflow_job():
    client = FakeDataflowClient("RUNNING", *[QUOTA_ERROR] * 20, "RUNNING", QUOTA_ERROR, "DONE")
    client.wait_for_job()
    assert client.responses == ["DONE"] and client.cancel_count == 0


@pytest.mark.parametrize("responses", [["RUNNING"], ["RUNNING", QUOTA_ERROR, "RUNNING"]])
def test_a_failed_dataflow_job_raises_its_own_cause(responses):
    expected = r"^The job 7 ended as FAILED: A worker ran out of disk\. See console$"
    with pytest.raises(MachineError, match=expected):
        FakeDataflowClient(*responses, "FAILED").wait_for_job()


def test_a_job_whose_state_stays_unavailable_is_reported(caplog):
    with pytest.raises(MachineError, match=r"unavailable.*quota exceeded"):
        FakeDataflowClient("RUNNING", QUOTA_ERROR).wait_for_job()
    assert "may still be running" in caplog.text


def test_an_interrupt_cancels_a_job_despite_a_polling_error():
    client = FakeDataflowClient("RUNNING", KeyboardInterrupt(), QUOTA_ERROR, "RUNNING")
    with pytest.raises(KeyboardInterrupt):
        client.wait_for_job()
    assert client.cancel_count == 1


def test_a_portable_job_keeps_its_workers_when_its_state_stream_breaks():
    events = []
    states = iter(["RUNNING", "DONE"])

    def stream_states():
        yield job_api.JobStateEvent(state="RUNNING")
        raise ConnectionError("stream reset")

    def get_state(_):
        events.append(next(states))
        return job_api.JobStateEvent(state=events[-1])

    service = types.SimpleNamespace(GetState=get_state)
    callbacks = [lambda: events.append("workers stopped")]
    wait_for_job(PortableResult(service, "7", [], stream_states(), callbacks), "job 7", "endpoint")
    assert events == ["RUNNING", "DONE", "workers stopped"]


def test_a_failed_portable_job_raises_its_own_cause():
    message = job_api.JobMessage(message_text="worker lost", importance="JOB_MESSAGE_ERROR")
    messages = [job_api.JobMessagesResponse(message_response=message)]
    result = PortableResult(None, "7", messages, [job_api.JobStateEvent(state="FAILED")])
    with pytest.raises(MachineError, match=r"ended as FAILED: .*worker lost"):
        wait_for_job(result, "job 7", "endpoint")
