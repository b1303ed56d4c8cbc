import types

import apache_beam as beam
import pytest
from google.api_core.exceptions import TooManyRequests

from pipelines import FfmError, MachineError, preprocess
from pipelines.runtime.jobs import JobLauncher
from pipelines.runtime.runner import Runner
from tests.helpers import MIXED_SCHEMA, make_mixed_rows, write_csv

DATAFLOW_ARGS = [
    "--runner=DataflowRunner",
    "--project=my-project",
    "--region=us-central1",
    "--temp_location=gs://my-bucket/tmp",
]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (DATAFLOW_ARGS[:1], "--project=.* --region=.* --temp_location=gs://"),
        ([*DATAFLOW_ARGS, "--region", "europe"], "form: --region=us-central1$"),
        ([*DATAFLOW_ARGS, "--temp_location=/tmp/x"], "form: --temp_location"),
        ([*DATAFLOW_ARGS, "--temp_location=gs://B/tmp"], "form: --temp_location"),
        (DATAFLOW_ARGS, "cannot reach .*d.csv"),
    ],
)
def test_dataflow_options_and_paths_are_checked_before_any_work(tmp_path, args, message):
    with pytest.raises(FfmError, match=message):
        preprocess(
            MIXED_SCHEMA,
            write_csv(tmp_path / "d.csv", make_mixed_rows(9, 0)),
            tmp_path / "run",
            beam_args=args,
        )
    assert not (tmp_path / "run").exists()


def test_a_remote_job_is_named_and_is_cancelled_before_its_scratch_directory_is_removed(
    tmp_path, monkeypatch, caplog
):
    class Result:
        state = "RUNNING"
        scratch_at_cancel = None

        def job_id(self):
            return "job-7"

        def wait_until_finish(self):
            raise KeyboardInterrupt

        def cancel(self):
            self.state = "CANCELLED"
            self.scratch_at_cancel = list(tmp_path.iterdir())

    result = Result()
    monkeypatch.setattr(beam, "Pipeline", lambda *_: types.SimpleNamespace(run=lambda: result))
    runner = Runner([*DATAFLOW_ARGS, "--sdk_container_image=worker"])
    monkeypatch.setattr(runner, "check_paths", lambda _: None)
    caplog.set_level("INFO", "pipelines")
    with (
        pytest.raises(KeyboardInterrupt),
        JobLauncher.open(str(tmp_path), runner),
        runner.run_pipeline("a"),
    ):
        pass
    assert result.scratch_at_cancel and not list(tmp_path.iterdir())
    assert "dataflow/jobs/us-central1/job-7?project=my-project" in caplog.text


def test_a_rejected_submission_is_a_machine_error(monkeypatch):
    def reject_job(_):
        raise TooManyRequests("quota exceeded")

    monkeypatch.setattr(beam.Pipeline, "run", reject_job)
    runner = Runner(["--runner=PortableRunner", "--environment_type=LOOPBACK"])
    with pytest.raises(MachineError, match=r"Cannot submit.*quota"), runner.run_pipeline("scoring"):
        pass
