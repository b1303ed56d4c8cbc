import contextlib
import dataclasses
import shutil
import subprocess
import sys
import time

import grpc
import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

# Bounds a wait for something that must happen, so that a failure cannot hang the suite.
TIMEOUT_SECONDS = 180
CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 500)]
# The tokens of the "User Id" field of `regression_model`.
IDS = [0, 1, 7, 100, 2**63 + 1, 2**63 + 2, 2**64 - 1]


def publish_version(model, store, version):
    shutil.copytree(model, store / "_staging").rename(store / str(version))


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def parse_metrics(text):
    """Maps each sample's name and label values to its value."""
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


@dataclasses.dataclass
class Server:
    process: subprocess.Popen
    model_url: str
    grpc_address: str

    def get_workers(self):
        return psutil.Process(self.process.pid).children()

    def request(self, method, path, **options):
        """Sends one request on a new connection, which any worker may accept."""
        url = httpx.URL(self.model_url).join(path)
        return httpx.request(method, url, trust_env=False, timeout=TIMEOUT_SECONDS, **options)

    def open_channel(self):
        return grpc.insecure_channel(self.grpc_address, CHANNEL_OPTIONS)


@contextlib.contextmanager
def run_server(model, *options):
    """Runs `ffm serve` on free loopback ports."""
    command = [sys.executable, "-m", "pipelines", "serve", "--model", model, "--port=0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:

        def read_address(prefix):
            return next(line for line in process.stderr if line.startswith(prefix)).split()[-1]

        try:
            grpc_address = read_address("gRPC")
            yield Server(process, read_address("Listening"), grpc_address)
        finally:
            process.terminate()
