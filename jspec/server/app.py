"""The routes."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import TypeVar

import jax
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from jspec._internal import _checks
from jspec._internal._memory import RequestTooLong
from jspec._internal._types import JsonObject
from jspec.decode.logprobs import KINDS
from jspec.llm import LLM
from jspec.server import bodies
from jspec.server.access import cache_salt_of, guards
from jspec.server.chat import ChatReply
from jspec.server.chat_prompt import ChatTemplate
from jspec.server.completions import CompletionReply
from jspec.server.control import EngineControl
from jspec.server.encoding import JSONResponse, large_json_bytes
from jspec.server.errors import ApiError, handle_error
from jspec.server.metrics import Metrics
from jspec.server.reading import read_body
from jspec.server.responding import ReplyResponse, Responder, whole_response
from jspec.server.responses.body import ResponseBody
from jspec.server.responses.reply import ResponseReply
from jspec.server.served import ServedModel
from jspec.server.updates import Updates
from jspec.text.results import GenerationError

Sampled = TypeVar("Sampled", bound=bodies.SamplingFields)


def create_app(
    llm: LLM,
    *,
    model_name: str | None = None,
    api_key: str | Sequence[str] | None = None,
    max_model_len: int | None = None,
    max_queue: int = 1024,
    logprobs: str = "raw",
    chat_template_kwargs: Mapping[str, object] | None = None,
    allow_weight_updates: str | os.PathLike[str] | None = None,
    allowed_origins: Sequence[str] = (),
    allowed_hosts: Sequence[str] = (),
    report_cached_tokens: bool = False,
    return_routed_experts: bool = False,
) -> Starlette:
    """An ASGI app that serves `llm` over OpenAI's protocol.

    Its owner may go on using `llm`: calls share the batch, and `set_params` reaches every client.

    Args:
        llm: the model.
        model_name: what clients call it. By default its checkpoint's name, or else "default".
        api_key: if given, every route but `/health` needs it as a bearer token. With a list,
            any of them will do, and clients with different keys share no cached text.
        max_model_len: the most tokens in a prompt and its answer; by default the model's context.
        max_queue: the most samples that may run or wait at once. Further requests get a 429.
        logprobs: their kind, as in `LLM.generate`.
        chat_template_kwargs: for requests that don't set them; `chat_template` may be one.
        allow_weight_updates: a folder. Clients may then pause, resume, and load weights and
            adapters from in it.
        allowed_origins: those whose web pages may call it, such as "https://example.com", or "*".
        allowed_hosts: names besides localhost that it answers to on loopback, as behind a proxy.
        report_cached_tokens: whether usage and metrics count hits of the prefix cache. They tell a
            client what others with its key have sent.
        return_routed_experts: whether a mixture's whole answers have them without being asked.
    """
    if jax.process_count() > 1:
        raise ValueError("the server runs in one process: start a server for each host")
    if logprobs not in KINDS:
        raise ValueError(f"logprobs must be one of {', '.join(KINDS)}; got {logprobs!r}")
    if max_model_len is not None:
        _checks.count("max_model_len", max_model_len, 2)
    name = model_name or llm.info.name or "default"
    reports = bool(report_cached_tokens), bool(return_routed_experts)
    template = ChatTemplate(llm.tokenizer, dict(chat_template_kwargs or {}))
    served = ServedModel(llm, name, template, max_model_len, logprobs, *reports)
    metrics = Metrics(served)
    responder = Responder(_checks.count("max_queue", max_queue), metrics)
    return Starlette(
        routes=[
            *_Endpoints(served, responder, metrics).routes(),
            *EngineControl(llm, responder, allow_weight_updates is not None).routes(),
            *Updates(served, responder, allow_weight_updates).routes(),
        ],
        middleware=guards(api_key, allowed_origins, allowed_hosts),
        exception_handlers={
            HTTPException: handle_error,
            RequestTooLong: handle_error,
            GenerationError: handle_error,
            ClientDisconnect: lambda *_: Response(status_code=400),
            Exception: handle_error,
        },
    )


class _Endpoints:
    def __init__(self, served: ServedModel, responder: Responder, metrics: Metrics) -> None:
        self._served, self._responder, self._metrics = served, responder, metrics
        self._card = {"id": served.name, "object": "model", "created": int(time.time())}
        self._card |= {"owned_by": "jspec", "max_model_len": served.context}

    def routes(self) -> list[Route]:
        return [
            Route("/v1/chat/completions", self.chat, methods=["POST"]),
            Route("/v1/responses", self.respond, methods=["POST"]),
            Route("/v1/completions", self.complete, methods=["POST"]),
            Route("/v1/models", self.models),
            Route("/v1/models/{name:path}", self.model),
            Route("/tokenize", self.tokenize, methods=["POST"]),
            Route("/detokenize", self.detokenize, methods=["POST"]),
            Route("/health", self.health),
            Route("/metrics", self.metrics),
        ]

    async def chat(self, request: Request) -> Response:
        body = await self._read(request, bodies.ChatBody)
        return ReplyResponse(self._responder, ChatReply(self._served, body))

    async def respond(self, request: Request) -> Response:
        body = await self._read(request, ResponseBody)
        chat = await self._responder.in_thread(body.as_chat, request.scope)
        return ReplyResponse(self._responder, ResponseReply(self._served, body, chat))

    async def complete(self, request: Request) -> Response:
        body = await self._read(request, bodies.CompletionBody)
        return ReplyResponse(self._responder, CompletionReply(self._served, body))

    async def models(self, request: Request) -> Response:
        return JSONResponse(
            {"object": "list", "data": list(map(self._card_of, self._served.names))}
        )

    async def model(self, request: Request) -> Response:
        self._served.require_name(name := request.path_params["name"])
        return JSONResponse(self._card_of(name))

    async def tokenize(self, request: Request) -> Response:
        served, body = self._served, await read_body(request, bodies.TokenizeBody)
        served.require_named_by(body)
        if (body.prompt is None) == (not body.messages):
            raise ApiError(400, "give either prompt or messages", "prompt")

        def tokenized() -> bytes:
            text = served.template.render(body) if body.prompt is None else body.prompt
            adds = not body.messages if body.add_special_tokens is None else body.add_special_tokens
            tokens = served.encode(text, adds).tolist()
            names = served.names_of(tokens) if body.return_token_strs else None
            counts = {"count": len(tokens), "max_model_len": served.context}
            return large_json_bytes(counts | {"tokens": tokens, "token_strs": names})

        return whole_response(await self._responder.in_thread(tokenized, request.scope))

    async def detokenize(self, request: Request) -> Response:
        served, body = self._served, await read_body(request, bodies.DetokenizeBody)
        served.require_named_by(body)

        def text() -> str:
            tokens = served.encode(body.tokens, add_special_tokens=False)
            return served.text_of(tokens.tolist(), skips_special=False)

        return JSONResponse({"prompt": await self._responder.in_thread(text, request.scope)})

    async def health(self, request: Request) -> Response:
        return Response()

    async def metrics(self, request: Request) -> Response:
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_LATEST)

    def _card_of(self, name: str) -> JsonObject:
        base = self._served.name
        return self._card if name == base else self._card | {"id": name, "parent": base}

    async def _read(self, request: Request, kind: type[Sampled]) -> Sampled:
        body = await read_body(request, kind)
        self._served.require_named_by(body)
        body.cache_salt = cache_salt_of(request, body.cache_salt)
        return body
