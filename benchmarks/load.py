"""Starts a server, and generates closed-loop HTTP load with low client overhead."""

import asyncio
import contextlib
import itertools
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import uvloop

from benchmarks.measure import BenchmarkResult


@contextlib.contextmanager
def start_server(model: Path, checkout: Path | None = None) -> Iterator[tuple[int, int]]:
    """Yields the port and the process id of `ffm serve`, run from `checkout` if it is given."""
    command = [
        sys.executable,
        "-m",
        "pipelines",
        "serve",
        f"--model={model}",
        "--name=m",
        "--port=0",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=checkout) as process:
        try:
            line = next(line for line in process.stderr or () if line.startswith("Listening"))
            yield int(re.findall(r":(\d+)/", line)[0]), process.pid
        finally:
            process.terminate()


def format_request(body: Any) -> bytes:
    """Returns a `:predict` request, with its HTTP headers."""
    data = json.dumps(body, separators=(",", ":")).encode()
    head = b"POST /v1/models/m:predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    return head % len(data) + data


def generate_load(
    port: int, requests: Sequence[bytes], client_count: int, seconds: float
) -> BenchmarkResult:
    """Returns the request `rate` and latency percentiles of `client_count` closed-loop clients."""
    latencies: list[float] = []
    request_cycle = itertools.cycle(requests)

    class Client(asyncio.Protocol):
        def __init__(self, deadline: float) -> None:
            self.done = asyncio.get_running_loop().create_future()
            self._deadline = deadline

        def connection_made(self, transport: Any) -> None:
            self._transport = transport
            self._send()

        def _send(self) -> None:
            self._reply = b""
            self._started = time.perf_counter()
            self._transport.write(next(request_cycle))

        def data_received(self, data: bytes) -> None:
            self._reply += data
            if not self._reply.endswith(b"}"):
                return
            now = time.perf_counter()
            latencies.append(now - self._started)
            if not self._reply.startswith(b"HTTP/1.1 200"):
                self.done.set_exception(RuntimeError(self._reply))
            elif now < self._deadline:
                self._send()
            else:
                self._transport.close()
                self.done.set_result(None)

    async def run_clients() -> None:
        loop = asyncio.get_running_loop()
        deadline = time.perf_counter() + seconds
        connections = [
            await loop.create_connection(lambda: Client(deadline), "127.0.0.1", port)
            for _ in range(client_count)
        ]
        await asyncio.gather(*(client.done for _, client in connections))

    started = time.perf_counter()
    uvloop.run(run_clients())
    return {"rate": len(latencies) / (time.perf_counter() - started)} | compute_percentiles(
        latencies
    )


def compute_percentiles(seconds: Sequence[float]) -> BenchmarkResult:
    """Returns `p50` and `p99` in milliseconds."""
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) for rank in (50, 99)}
