import asyncio
import contextlib
import socket
import types

import pytest
import uvicorn

from ffm_model.serving.app import App
from ffm_model.serving.uvicorn_internals import IdleTimeoutServer
from tests.ffm_model.serving.helpers import TIMEOUT_SECONDS

IDLE_SECONDS = 1000
HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
HALF_SENT_POST = b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"


@pytest.fixture
def clock(monkeypatch):
    """The idle timeout's clock, which advances only when a test sets `now`."""
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("ffm_model.serving.uvicorn_internals.time", clock)
    return clock


def run_client(app, client):
    """Runs `client(server, reader, writer)` on one connection to an in-process server."""

    async def run():
        config = uvicorn.Config(
            app, http="httptools", lifespan="off", log_config=None, timeout_keep_alive=IDLE_SECONDS
        )
        server = IdleTimeoutServer(config)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving = asyncio.create_task(server.serve([listener]))
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    while not server.server_state.connections:
                        await asyncio.sleep(0.01)
                    await client(server, reader, writer)
            finally:
                writer.close()
                server.should_exit = True
                await serving

    asyncio.run(run())


async def advance_clock(server, clock, seconds):
    await server.on_tick(0)
    clock.now += seconds
    await server.on_tick(0)
    await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    "data",
    [b"", HEALTH_REQUEST[:-9], HEALTH_REQUEST + b"GET /", HALF_SENT_POST % b"/unknown"],
    ids=["nothing", "half the headers", "half a second request", "a body after its response"],
)
def test_a_connection_is_closed_although_bytes_trickle_in(service, clock, data):
    async def client(server, reader, writer):
        writer.write(data)
        for _ in range(7):
            await asyncio.sleep(0.01)
            await advance_clock(server, clock, IDLE_SECONDS * 0.4)
            if data and server.server_state.connections:
                writer.write(b"a")
        assert not server.server_state.connections
        with contextlib.suppress(ConnectionError):
            await reader.read()

    run_client(App(service), client)


def test_a_client_that_does_not_read_its_response_is_disconnected(clock):
    response_sent = asyncio.Event()

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": bytes(32 << 20)})
        response_sent.set()

    async def client(server, reader, writer):
        writer.write(HEALTH_REQUEST)
        await response_sent.wait()
        await advance_clock(server, clock, IDLE_SECONDS)
        assert not server.server_state.connections

    run_client(app, client)


def test_a_connection_in_use_outlives_the_timeout(service, clock):
    async def client(server, reader, writer):
        for _ in range(4):
            await advance_clock(server, clock, IDLE_SECONDS - 1)
            writer.write(HEALTH_REQUEST)
            assert (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 200")

    run_client(App(service), client)


def test_a_half_sent_body_gets_408_and_is_disconnected(service, monkeypatch):
    monkeypatch.setattr("ffm_model.serving.body.MAX_BODY_SECONDS", 0.01)

    async def client(server, reader, writer):
        writer.write(HALF_SENT_POST % b"/v1/models/m:predict")
        assert (await reader.read()).startswith(b"HTTP/1.1 408")

    run_client(App(service), client)
