import json

import apache_beam as beam
import psutil
import pytest

from pipelines import FfmError, MachineError
from pipelines.runtime.jobs import JobLauncher
from pipelines.runtime.monitoring import JobFailed
from pipelines.runtime.runner import Runner


def test_a_worker_process_reports_its_error_and_the_launcher_listens_on_loopback(tmp_path):
    launcher_pid = psutil.Process().pid

    def raise_observations(_):
        import signal

        import psutil

        sockets = psutil.Process(launcher_pid).net_connections()
        observations = {
            "pid": psutil.Process().pid,
            "sigint_handler": signal.getsignal(signal.SIGINT).name,
            "addresses": [socket.laddr.ip for socket in sockets if socket.status == "LISTEN"],
        }
        raise MachineError(json.dumps(observations))

    with JobLauncher.open(
        str(tmp_path), Runner(["--direct_running_mode=multi_processing"])
    ) as jobs:
        step = jobs.scratch.map(raise_observations)
        with pytest.raises(MachineError) as raised:
            jobs.run("probe", lambda pipeline: pipeline | beam.Impulse() | step, int)
    observations = json.loads(str(raised.value))
    assert observations["pid"] != launcher_pid
    assert observations["sigint_handler"] == "SIG_DFL"  # Ctrl-C prints no traceback.
    assert observations["addresses"]
    assert set(observations["addresses"]) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_an_error_that_a_worker_recovered_from_does_not_hide_the_cause(tmp_path):
    def record_worker_error(error):
        with pytest.raises(FfmError), jobs.scratch.record_errors():
            raise error

    def fail_job(_):
        raise JobFailed("out of memory")

    def fail_job_after_retry(pipeline):
        record_worker_error(MachineError("one write failed"))
        fail_job(pipeline)

    with JobLauncher.open(str(tmp_path), Runner()) as jobs:
        with pytest.raises(MachineError, match=r"^out of memory\n.*one write failed$"):
            jobs.run("first", fail_job_after_retry, int)
        with pytest.raises(MachineError, match=r"^out of memory$"):
            jobs.run("second", fail_job, int)
