"""Runs the installed wheel on Prism, with everything in an S3 emulator. See `./dev check-cloud`."""

import collections
import contextlib
import http.client
import json
import logging
import os
import re
import signal
import subprocess
import threading
import time

import psutil
import pytest
import yaml

from ffm_model.storage import files, objects
from pipelines import fit, predict, versions
from tests.helpers import write_csv
from tests.retraining_deployment import CONFIG, SCHEMA, Deployment, date, make_day_rows

pytestmark = pytest.mark.cloud
ROOT = "s3://bucket"
Request = collections.namedtuple("Request", "method path sent_bytes fetched_bytes")


@pytest.fixture(scope="module")
def emulator():
    """Yields Beam's options for a store on loopback, and the list of the requests that it gets."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    app = DomainDispatcherApplication(create_backend_app)
    requests = []
    lock = threading.Lock()

    def record_request(environ, start_response):
        with lock:  # Its conditional writes are not atomic otherwise.
            body = b"".join(app(environ, start_response))
        sent_bytes = int(environ.get("CONTENT_LENGTH") or 0)
        requests.append(
            Request(environ["REQUEST_METHOD"], environ["PATH_INFO"], sent_bytes, len(body))
        )
        return [body]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, record_request, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("PUT", "/bucket")
        assert connection.getresponse().status == 200
    access = {"s3_access_key_id": "test", "s3_secret_access_key": "test"}
    access |= {"s3_endpoint_url": f"http://127.0.0.1:{server.port}", "s3_region_name": "us-east-1"}
    objects.set_access_options(access)
    yield [f"--{name}={value}" for name, value in access.items()], requests
    server.shutdown()


@pytest.fixture
def launch(installed, emulator, tmp_path):
    """Starts a command whose jobs run on Prism, with workers in processes of their own."""
    runner_args = ["--runner=PrismRunner", f"--prism_location={os.environ['PRISM']}"]
    runner_args += ["--environment_type=LOOPBACK", "--experiments=use_loopback_process_worker=true"]
    env = os.environ | {"PATH": f"{installed}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    env |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
    processes = []

    def start_command(*args):
        command = [installed / "ffm", *args, *runner_args, *emulator[0]]
        options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        processes.append(subprocess.Popen(command, cwd=tmp_path, env=env, **options))
        return processes[-1]

    yield start_command
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def wait_for_exit(process, expect_success=True):
    """Waits for a command and its descendants, which keep its stderr open, and returns the log."""
    log = process.communicate(timeout=400)[1]
    assert (process.returncode == 0) == expect_success, log
    return log


def wait_for_worker(process):
    while process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "SdkHarness" in " ".join(child.cmdline()) and child.num_threads() > 8:
                    return child
        time.sleep(0.05)
    raise AssertionError(process.stderr.read())


def test_fit_and_predict_equal_the_local_runs_within_their_budgets(launch, emulator, tmp_path):
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(SCHEMA))
    data = write_csv(tmp_path / "d.csv", make_day_rows(1, 600_000))
    _, requests = emulator
    for name in ("s.yaml", "d.csv"):
        files.copy(str(tmp_path / name), f"{ROOT}/{name}")
    command = ["fit", f"--schema={ROOT}/s.yaml", f"--train={ROOT}/*.csv", f"--output={ROOT}/run"]
    command += ["--epochs=3", "--l2=0.02", "--threads=1"]

    process = launch(*command)
    wait_for_worker(process)
    process.send_signal(signal.SIGINT)
    assert re.search(
        r"The preprocessing job is \S+, at ", wait_for_exit(process, expect_success=False)
    )
    assert not files.exists(f"{ROOT}/run/model")
    requests.clear()
    wait_for_exit(launch(*command))
    fit_requests = list(requests)

    def count_sent_bytes(path_part):
        return sum(request.sent_bytes for request in fit_requests if path_part in request.path)

    def count_fetched_bytes(path_part):
        return sum(request.fetched_bytes for request in fit_requests if path_part in request.path)

    entries = files.list_entries(f"{ROOT}/run/records")
    record_bytes = sum(entry.size for entry in entries if ".tfrecord" in entry.name)
    assert count_fetched_bytes("/d.csv") <= 1.2 * data.stat().st_size
    assert record_bytes <= count_sent_bytes(".tfrecord") <= 1.2 * record_bytes
    assert record_bytes <= count_fetched_bytes(".tfrecord") <= 1.2 * record_bytes
    assert count_sent_bytes("/run/model") == count_sent_bytes("/run/records") == 0
    assert len(fit_requests) < 600

    expected = fit(tmp_path / "s.yaml", data, tmp_path / "run", epochs=3, l2=0.02, threads=1)
    assert json.loads(files.read(f"{ROOT}/run/metrics.json"))["best"] == expected["best"]
    predict_command = [
        "predict",
        f"--model={ROOT}/run",
        f"--input={ROOT}/d.csv",
        f"--output={ROOT}/o/o.csv",
    ]
    wait_for_exit(launch(*predict_command))
    predict(tmp_path / "run", data, tmp_path / "o.csv")
    assert files.read(f"{ROOT}/o/o.csv") == (tmp_path / "o.csv").read_bytes()


def test_three_retraining_runs_survive_a_killed_worker_and_a_killed_launcher(launch, tmp_path):
    deployment = Deployment(tmp_path / "site")
    deployment.directory.mkdir()
    deployment.configure(settings={"l2": 0.02})
    for day in (1, 2, 3):
        deployment.write(day)
    files.copy(str(deployment.directory), f"{ROOT}/site")
    store = f"{ROOT}/site/{CONFIG['store']}"

    def launch_retraining(day):
        return launch("retrain", f"--config={ROOT}/site/nightly.yaml", f"--date={date(day)}")

    wait_for_exit(launch_retraining(1))
    process = launch_retraining(2)
    wait_for_worker(process).kill()
    process.communicate(timeout=400)  # Whether the job is retried is the runner's choice.
    wait_for_exit(launch_retraining(2))

    process = launch_retraining(3)
    wait_for_worker(process)
    os.killpg(process.pid, signal.SIGKILL)
    assert "Another run is writing" in wait_for_exit(launch_retraining(3), expect_success=False)
    assert len(versions(store)) == 2
    files.write(f"{store}/.lock", b"")  # As if its lease had expired.
    wait_for_exit(launch_retraining(3))

    expected = [deployment.retrain(day, as_large_data=False) for day in (1, 2, 3)]
    assert [(version.start, version.metrics) for version in versions(store)] == [
        (version.start, version.metrics) for version in expected
    ]
