"""A server whose requests all get an answer when it shuts down."""

import asyncio
import socket

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jspec.llm import LLM
from jspec.server.errors import error_response, shutting_down

_LAST_WORDS_SECONDS = 2  # for telling clients that their answers were cut short


class DrainingServer(uvicorn.Server):
    """Requests that outlast the grace period end with an error, not with a broken connection."""

    def __init__(self, app: ASGIApp, llm: LLM, grace_seconds: float) -> None:
        config = uvicorn.Config(
            self._until_deadline,
            interface="asgi3",
            log_level="warning",
            timeout_keep_alive=75,  # longer than clients keep an idle connection, or they'd race
            timeout_graceful_shutdown=int(grace_seconds) + 3 * _LAST_WORDS_SECONDS,
        )
        super().__init__(config)
        self._app, self._llm, self._grace_seconds = app, llm, grace_seconds
        self._deadlines: set[asyncio.Timeout] = set()  # of the requests that are under way

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(self._grace_seconds, loop.run_in_executor, None, self._llm.close)
        for deadline in self._deadlines:
            deadline.reschedule(loop.time() + self._grace_seconds + _LAST_WORDS_SECONDS)
        await super().shutdown(sockets)

    async def _until_deadline(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Closing the `LLM` ends most requests. This ends those that wait for their client."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_begun = False

        async def noting_send(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                await self._app(scope, receive, noting_send)
        except TimeoutError:
            if not has_begun:
                await error_response(shutting_down())(scope, receive, send)
        finally:
            self._deadlines.discard(deadline)
