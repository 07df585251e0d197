"""Admits a `Reply`, sends it, and cancels it if its client hangs up."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable, Iterator, Set
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from jspec.server.errors import ApiError, as_http_error, blaming_the_client, error_body
from jspec.server.metrics import Metrics
from jspec.server.reading import is_large
from jspec.server.reply import Reply

T = TypeVar("T")

_THREADS = 4  # for each kind of work
_BYTES_AT_ONCE = 2**20  # of a whole answer


class Responder:
    """Large bodies and grammars have threads of their own, so other requests wait for neither."""

    def __init__(self, max_queue: int, metrics: Metrics) -> None:
        self._max_queue, self._metrics = max_queue, metrics
        self._replies: set[Reply] = set()
        self._may_start = asyncio.Event()
        self._may_start.set()
        self._tokenizing = ThreadPoolExecutor(_THREADS, "jspec-tokenize")
        self._compiling = ThreadPoolExecutor(_THREADS, "jspec-grammar")
        self._large = ThreadPoolExecutor(1, "jspec-large")

    async def in_thread(self, work: Callable[[], T], scope: Scope, has_grammar: bool = False) -> T:
        """Runs `work` on a client's input, and reports its errors as the client's."""

        def checked() -> T:
            with blaming_the_client():
                return work()

        threads = self._compiling if has_grammar else self._tokenizing
        if is_large(scope):
            threads = self._large
        return await asyncio.wrap_future(threads.submit(checked))

    def abort(self, ids: Set[str] = frozenset()) -> int:
        """Ends the unfinished replies with those ids, or else all. Returns how many there were."""
        named = [one for one in self._replies if not ids or not one.ids.isdisjoint(ids)]
        unfinished = [one for one in named if not one.is_generated]
        for reply in unfinished:
            reply.abort()
        return len(unfinished)

    @contextlib.contextmanager
    def holding_newcomers(self) -> Iterator[Callable[[], bool]]:
        """Gives a function that tells whether all earlier replies have been generated."""
        earlier, self._may_start = set(self._replies), asyncio.Event()
        try:
            yield lambda: all(one.is_generated for one in earlier & self._replies)
        finally:
            self._may_start.set()

    async def respond(self, reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
        with self._admitted(reply) as observe:
            sending = asyncio.create_task(self._send(reply, self._may_start, observe, scope, send))
            hanging_up = asyncio.create_task(_until_disconnect(receive))
            try:
                await asyncio.wait([sending, hanging_up], return_when=asyncio.FIRST_COMPLETED)
            finally:
                sending.cancel()
                hanging_up.cancel()
            if sending.done():
                sending.result()

    @contextlib.contextmanager
    def _admitted(self, reply: Reply) -> Iterator[Callable[[], None]]:
        """Holds a place in the queue until the reply is generated, not until it is read.

        It gives what counts the reply in the metrics, once, if that can't wait until the end.
        """
        wanted, arrived_at = reply.body.choices, time.perf_counter()
        if wanted > self._max_queue:
            message = f"this asks for {wanted} choices, and the queue holds {self._max_queue}"
            raise ApiError(400, message, "n")
        self._replies -= {one for one in self._replies if one.is_generated}
        if wanted + sum(one.body.choices for one in self._replies) > self._max_queue:
            raise ApiError(429, f"the queue of {self._max_queue} is full", code="queue_full")
        self._replies.add(reply)
        observe = functools.cache(lambda: self._metrics.observe(arrived_at, reply.first_token_at))
        try:
            yield observe
            if reply.is_generated:
                observe()
        finally:
            reply.cancel()
            self._replies.discard(reply)

    async def _send(
        self,
        reply: Reply,
        may_start: asyncio.Event,
        observe: Callable[[], None],
        scope: Scope,
        send: Send,
    ) -> None:
        await may_start.wait()
        await self.in_thread(reply.start, scope, reply.has_grammar)
        if not reply.body.stream:
            whole = await reply.whole()
            observe()  # a client that has its answer may ask for the metrics at once
            return await _stream(whole_response(whole), send)
        async with contextlib.aclosing(reply.events()) as events:
            first = await anext(events)  # a failure until then still gets its own status
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            content = _with_any_failure(reply, first, events)
            await _stream(StreamingResponse(content, 200, headers, "text/event-stream"), send)


class ReplyResponse(Response):
    """Its status and body are known only once it is being sent."""

    def __init__(self, responder: Responder, reply: Reply) -> None:
        super().__init__()
        self._responder, self._reply = responder, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._responder.respond(self._reply, scope, receive, send)


def whole_response(content: bytes) -> StreamingResponse:
    """JSON that may be too large to hand to a socket at once."""

    async def parts() -> AsyncIterator[bytes]:
        for start in range(0, len(content), _BYTES_AT_ONCE):
            yield content[start : start + _BYTES_AT_ONCE]
            await asyncio.sleep(0)

    headers = {"Content-Length": str(len(content))}
    return StreamingResponse(parts(), 200, headers, "application/json")


async def _stream(response: StreamingResponse, send: Send) -> None:
    with contextlib.suppress(OSError):  # how newer ASGI servers say that the client has hung up
        await response.stream_response(send)


async def _with_any_failure(
    reply: Reply, first: bytes, rest: AsyncIterator[bytes]
) -> AsyncIterator[bytes]:
    yield first
    try:
        async for events in rest:
            yield events
    except Exception as error:
        yield reply.failure_events(error_body(as_http_error(error)))


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
