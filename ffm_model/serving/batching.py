"""Scores whatever requests are waiting as one batch, with no timer, from a bounded queue."""

import asyncio
import collections
import concurrent.futures
from collections.abc import Callable
from typing import Any, NamedTuple

from ffm_model.config.limits import MAX_QUEUED_BYTES, MAX_QUEUED_REQUESTS
from ffm_model.machine import count_cores
from ffm_model.serving.engine import Engine, Outputs
from ffm_model.serving.protocol import DEFAULT_SIGNATURE, Call, RequestError

# Up to this much is scored on the event loop, which is faster than handing it to a thread.
_MAX_INLINE_BYTES = 256 << 10
_MAX_INLINE_ROWS = 2048

ParseRequest = Callable[[Any], Call]
WriteReply = Callable[[Call, Outputs], Any]


class _PendingCall(NamedTuple):
    engine: Engine
    call: Call
    future: asyncio.Future[Outputs]


class Batcher:
    """Batches the requests of one event loop."""

    def __init__(self) -> None:
        self._thread_pool = concurrent.futures.ThreadPoolExecutor(count_cores())
        self._pending: collections.deque[_PendingCall] = collections.deque()
        self._request_count = 0
        self._byte_count = 0

    def check_capacity(self, byte_count: int) -> None:
        """Rejects a request of `byte_count` bytes if it would exceed the queue's capacity."""
        if (
            self._request_count >= MAX_QUEUED_REQUESTS
            or self._byte_count + byte_count > MAX_QUEUED_BYTES
        ):
            raise RequestError("The server is overloaded. Try again shortly.", 503)

    async def handle_request(
        self, engine: Engine, request: Any, byte_count: int, parse: ParseRequest, write: WriteReply
    ) -> Any:
        """Parses a request, scores it, and returns the reply that `write` makes."""
        self.check_capacity(byte_count)
        self._request_count += 1
        self._byte_count += byte_count
        try:
            loop = asyncio.get_running_loop()
            if byte_count > _MAX_INLINE_BYTES:
                return await loop.run_in_executor(
                    self._thread_pool, lambda: _answer_unbatched(engine, parse(request), write)
                )
            call = parse(request)
            if (
                call.signature not in (DEFAULT_SIGNATURE, "rank")
                or call.row_count > _MAX_INLINE_ROWS
            ):
                return await loop.run_in_executor(
                    self._thread_pool, _answer_unbatched, engine, call, write
                )
            if not self._pending:  # Requests that have already arrived are parsed before the flush.
                loop.call_soon(self._flush_batch)
            future = loop.create_future()
            self._pending.append(_PendingCall(engine, call, future))
            return write(call, await future)
        finally:
            self._request_count -= 1
            self._byte_count -= byte_count

    def _flush_batch(self) -> None:
        batches = collections.defaultdict(list)
        row_count = 0
        while self._pending and row_count < _MAX_INLINE_ROWS:
            pending = self._pending.popleft()
            batches[pending.engine].append(pending)
            row_count += pending.call.row_count
        if self._pending:
            asyncio.get_running_loop().call_soon(self._flush_batch)
        for engine, batch in batches.items():
            active = [pending for pending in batch if not pending.future.cancelled()]
            results = engine.run_calls([pending.call for pending in active])
            for pending, result in zip(active, results, strict=True):
                if isinstance(result, Exception):
                    pending.future.set_exception(result)
                else:
                    pending.future.set_result(result)


def _answer_unbatched(engine: Engine, call: Call, write: WriteReply) -> Any:
    [result] = engine.run_calls([call])
    if isinstance(result, Exception):
        raise result
    return write(call, result)
