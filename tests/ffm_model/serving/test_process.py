import os
import socket

import httpx
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ffm_model.config.errors import FfmError
from ffm_model.serving.metrics import ServerMetrics, allocate_records
from ffm_model.serving.watcher import Watcher
from pipelines import serve
from tests.ffm_model.serving.helpers import (
    TIMEOUT_SECONDS,
    parse_metrics,
    publish_version,
    run_server,
    wait_until,
)

REQUEST = {"instances": [{"User Id": "7", "amount": 1}]}


def get_grpc_health(server):
    with server.open_channel() as channel:
        stub = health_pb2_grpc.HealthStub(channel)
        response = stub.Check(health_pb2.HealthCheckRequest(), TIMEOUT_SECONDS, wait_for_ready=True)
    return response.ServingStatus.Name(response.status)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_workers_wait_for_a_version_and_restart_with_their_counters(regression_model, tmp_path):
    store = tmp_path / "m"
    with run_server(store, "--workers=2", "--poll-seconds=0.1") as server:
        assert server.model_url.startswith("http://127.0.0.1:")
        assert server.grpc_address.startswith("127.0.0.1:")
        assert server.request("GET", "/healthz").status_code == 503
        assert get_grpc_health(server) == "NOT_SERVING"

        publish_version(regression_model, store, 1)
        wait_until(lambda: server.request("GET", "/healthz").is_success)
        for _ in range(10):
            expected = server.request("POST", "/v1/models/m:predict", json=REQUEST).json()
            assert list(expected) == ["predictions"]

        killed_workers = server.get_workers()
        assert len(killed_workers) == 2
        for worker in killed_workers:
            worker.kill()
        wait_until(lambda: not any(worker.is_running() for worker in killed_workers))
        assert server.request("POST", "/v1/models/m:predict", json=REQUEST).json() == expected
        assert get_grpc_health(server) == "SERVING"
        metrics = parse_metrics(server.request("GET", "/metrics").text)
        assert metrics["ffm_requests_total", "200"] == metrics["ffm_score_count",] == 11

        workers = server.get_workers()
        assert len(workers) == 2
        with socket.create_connection(("127.0.0.1", httpx.URL(server.model_url).port)) as stalled:
            stalled.sendall(
                b"POST /v1/models/m:predict HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{"
            )
            server.process.terminate()
            assert server.process.wait(TIMEOUT_SECONDS) == 0
        assert not any(worker.is_running() for worker in workers)


def test_a_worker_exits_and_cleans_up_when_the_supervisor_is_killed(tmp_path):
    with run_server(tmp_path) as server:
        [worker] = server.get_workers()
        temporary_directory = worker.environ()["TMPDIR"]
        assert "tensorflow" not in str(psutil.Process(server.process.pid).memory_maps())
        server.process.kill()
        wait_until(lambda: has_exited(worker))
        assert not os.path.exists(temporary_directory)
        assert "Traceback" not in server.process.stderr.read()


def test_serve_raises_a_workers_startup_error(tmp_path):
    (tmp_path / "rows.csv").touch()
    with pytest.raises(FfmError, match="is not a model"):
        serve(tmp_path, port=0)


def test_the_server_is_not_ready_while_another_worker_has_no_version(service, tmp_path):
    with (tmp_path / "_metrics").open("w+b") as shared_file:
        records = [allocate_records(1, 2, shared_file.fileno())[0] for _ in range(2)]
    ready_metrics = ServerMetrics(service.models["m"].watcher, records[0], 0)
    waiting_metrics = ServerMetrics(Watcher(str(tmp_path)), records[1], 1)
    ready_metrics.publish_readiness()
    assert not ready_metrics.has_waiting_worker()
    waiting_metrics.publish_readiness()
    assert ready_metrics.has_waiting_worker()
