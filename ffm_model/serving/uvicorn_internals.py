"""An idle timeout for every HTTP connection, which needs the state of uvicorn's protocols."""

import time
from typing import Any, NamedTuple

import uvicorn

_TICKS_PER_SWEEP = 10  # uvicorn ticks ten times a second.


class _Progress(NamedTuple):
    """A connection's latest request, and the monotonic time at which this state was first seen."""

    request: Any
    is_answered: bool
    start_time: float


class IdleTimeoutServer(uvicorn.Server):
    """Aborts a connection that neither starts nor completes a request in `timeout_keep_alive`.

    uvicorn's timer starts only after a response, and any byte cancels it. It therefore misses a
    client that sends nothing, sends part of a request, or does not read its response. A periodic
    sweep covers them all, and adds no work to a request.
    """

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._progress: dict[Any, _Progress] = {}

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SWEEP == 0:
            self._abort_idle_connections(time.monotonic())
        return await super().on_tick(counter)

    def _abort_idle_connections(self, now: float) -> None:
        previous_progress = self._progress
        self._progress = {}
        connections: list[Any] = list(self.server_state.connections)
        for connection in connections:
            request = connection.cycle  # None until the first request's headers are complete.
            is_answered = request is not None and request.response_complete
            progress = previous_progress.get(connection)
            if not progress or (progress.request, progress.is_answered) != (request, is_answered):
                progress = _Progress(request, is_answered, now)
            if now - progress.start_time >= self.config.timeout_keep_alive:
                connection.transport.abort()  # close() would wait for the client to read.
            self._progress[connection] = progress
