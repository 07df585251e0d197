"""The routes by which a trainer pauses the engine and ends requests, as vLLM's and SGLang's."""

import asyncio
from typing import Literal

from pydantic import ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from jspec._internal._types import JsonObject
from jspec.llm import LLM
from jspec.server.bodies import Body, Unused
from jspec.server.encoding import JSONResponse
from jspec.server.errors import updates_not_allowed
from jspec.server.reading import read_body, read_query
from jspec.server.responding import Responder


class PauseQuery(Body):
    model_config = ConfigDict(strict=False)

    mode: Literal["keep", "abort", "wait"] = "keep"
    wait_for_inflight_requests: bool = False  # an older way to say "wait"
    clear_cache: bool = False


class PauseGenerationBody(Body):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class ContinueGenerationBody(Body):
    torch_empty_cache: Unused = None


class AbortBody(Body):
    request_ids: list[str] = Field([], fail_fast=True)


def engine_state(llm: LLM) -> JsonObject:
    stats = llm.stats()
    return {"success": True, "paused": stats.paused, "weight_version": stats.weight_version}


class EngineControl:
    """Unless it `is_allowed`, every route that changes something refuses."""

    def __init__(self, llm: LLM, responder: Responder, is_allowed: bool) -> None:
        self._llm, self._responder, self._is_allowed = llm, responder, is_allowed
        self._turn = asyncio.Lock()  # so that they take effect in the order in which they came

    def routes(self) -> list[Route]:
        return [
            Route("/is_paused", self.is_paused),
            Route("/pause", self.pause, methods=["POST"]),
            Route("/resume", self.resume, methods=["POST"]),
            Route("/abort_requests", self.abort, methods=["POST"]),
            Route("/reset_prefix_cache", self.clear_cache, methods=["POST"]),
            Route("/pause_generation", self.pause_generation, methods=["POST"]),
            Route("/continue_generation", self.continue_generation, methods=["POST"]),
            Route("/flush_cache", self.clear_cache, methods=["GET", "POST"]),
        ]

    async def is_paused(self, request: Request) -> Response:
        return JSONResponse({"is_paused": self._is_paused()})

    async def pause(self, request: Request) -> Response:
        self._require_allowed()
        query = read_query(request, PauseQuery)
        mode = "wait" if query.wait_for_inflight_requests else query.mode
        await self._pause(mode, query.clear_cache)
        return self._reply(status="paused")

    async def pause_generation(self, request: Request) -> Response:
        self._require_allowed()
        body = await read_body(request, PauseGenerationBody)
        await self._pause("abort" if body.mode == "abort" else "keep", body.mode == "retract")
        return self._reply(status="ok", message="the engine is paused")

    async def resume(self, request: Request) -> Response:
        self._require_allowed()
        await self._resume()
        return self._reply(status="resumed")

    async def continue_generation(self, request: Request) -> Response:
        self._require_allowed()
        await read_body(request, ContinueGenerationBody)
        await self._resume()
        return self._reply(status="ok", message="the engine goes on")

    async def abort(self, request: Request) -> Response:
        self._require_allowed()
        body = await read_body(request, AbortBody)
        return self._reply(status="aborted", aborted=self._responder.abort(set(body.request_ids)))

    async def clear_cache(self, request: Request) -> Response:
        """Running requests are prefilled again, so it never has to wait for them or refuse."""
        self._require_allowed()
        async with self._turn:
            was_paused = self._is_paused()
            await asyncio.to_thread(self._llm.pause, free_memory=True)
            if not was_paused:
                await asyncio.to_thread(self._llm.resume)
        return self._reply()

    async def _pause(self, mode: str, frees_memory: bool) -> None:
        async with self._turn:
            with self._responder.holding_newcomers() as are_others_done:
                # Those that an earlier pause has kept would never end.
                while mode == "wait" and not (are_others_done() or self._is_paused()):
                    await asyncio.sleep(0.01)
                if mode == "abort":
                    self._responder.abort()
                await asyncio.to_thread(self._llm.pause, free_memory=frees_memory)

    async def _resume(self) -> None:
        async with self._turn:
            await asyncio.to_thread(self._llm.resume)

    def _is_paused(self) -> bool:
        return self._llm.stats().paused

    def _require_allowed(self) -> None:
        if not self._is_allowed:
            raise updates_not_allowed()

    def _reply(self, **fields: object) -> Response:
        return JSONResponse(engine_state(self._llm) | fields)
