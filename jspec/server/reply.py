"""One request's samples in the engine, and its answer, whole or in chunks."""

import abc
import asyncio
import base64
import collections
import contextlib
import io
import secrets
import threading
import time
from collections.abc import AsyncGenerator
from typing import Any

import numpy as np

from jspec._types import JsonObject
from jspec.llm.handle import RequestHandle
from jspec.llm.scores import ScoreHandle
from jspec.server.bodies import Generating
from jspec.server.errors import ApiError, bad_logits, shutting_down
from jspec.server.served import ServedModel
from jspec.text.prompts import all_text
from jspec.text.results import Completion, Delta
from jspec.text.tokenizer import detokenizer_after

_FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length"}
_FEW_TOKENS = 32  # a delta with more is written out in a thread, so that other streams go on


class Reply(abc.ABC):
    """A subclass submits the prompts, and says what each delta adds to its choice.

    A whole answer is its chunks joined, so the two can't differ.

    Attributes:
        first_token_at: by `time.perf_counter`, if it is streamed.
    """

    def __init__(self, served: ServedModel, body: Generating, id_prefix: str, kind: str) -> None:
        self._served, self.body = served, body
        self._header: JsonObject = {
            "id": f"{id_prefix}-{secrets.token_hex(16)}",
            "object": kind,
            "created": int(time.time()),
            "model": body.model or served.name,
        }
        self._first_only: JsonObject = {}  # of a stream's chunks
        self._prompts: list[np.ndarray] = []
        self._generations: list[RequestHandle[list[Completion]]] = []
        self._handles: list[RequestHandle[Any] | ScoreHandle] = []
        self._is_started = self._is_cancelled = False
        self._lock = threading.Lock()  # so that no handle slips past `cancel`
        self._completion_tokens = 0
        self.first_token_at: float | None = None

    @property
    @abc.abstractmethod
    def has_grammar(self) -> bool:
        """Whether `start` has to compile a grammar, which can be slow."""

    @property
    def is_generated(self) -> bool:
        """Whether the engine is done with it, although its client may still be reading."""
        return self._is_started and all(handle.done() for handle in self._handles)

    def start(self) -> None:
        """Tokenizes and submits. It blocks, so it is for a thread."""
        with self._served.jax_settings.applied():
            self._submit_all()
        self._is_started = True

    def cancel(self) -> None:
        """Frees its rows, even if `start` is still under way."""
        with self._lock:
            self._is_cancelled = True
        for handle in self._handles:
            handle.cancel()

    async def whole(self) -> JsonObject:
        # Once they have ended, each sample has just one delta.
        samples = [one for generation in self._generations for one in await generation]
        choices = [choice async for choice in self._additions()]
        choices.sort(key=lambda choice: choice["index"])
        for choice, sample in zip(choices, samples, strict=True):
            if (routes := sample.routed_experts) is not None:
                wanted = routes[self.body.routed_experts_prompt_start :]
                choice["routed_experts"] = await asyncio.to_thread(_as_npy_in_base64, wanted)
        return self._header | self._first_only | {"choices": choices, "usage": self._usage(True)}

    async def chunks(self) -> AsyncGenerator[JsonObject, None]:
        options, extras = self.body.stream_options, self._first_only
        async with contextlib.aclosing(self._additions()) as additions:
            async for choice in additions:
                self.first_token_at = self.first_token_at or time.perf_counter()
                chunk, extras = self._header | extras | {"choices": [choice]}, {}
                if options.include_usage:
                    chunk["usage"] = self._usage(False) if options.continuous_usage_stats else None
                yield chunk
        if options.include_usage:
            yield self._header | {"choices": [], "usage": self._usage(True)}

    @abc.abstractmethod
    def _submit_all(self) -> None: ...

    async def _before_first(self, prompt: int) -> None:  # noqa: B027
        """Waits for whatever else that prompt's choices begin with."""

    @abc.abstractmethod
    def _addition(self, index: int, delta: Delta, text: str) -> JsonObject:
        """The route's own fields of a choice."""

    def _submit(self, prompt: np.ndarray, budget: int, settings: dict[str, Any]) -> None:
        if (self.body.min_tokens or 0) > budget:
            raise ApiError(400, f"min_tokens is more than the {budget} allowed", "min_tokens")
        if self.body.routed_experts_prompt_start > len(prompt):
            message = f"routed_experts_prompt_start is past the prompt's {len(prompt)} tokens"
            raise ApiError(400, message, "routed_experts_prompt_start")
        self._prompts.append(prompt)
        generation = self._served.llm.submit(all_text(prompt), budget, **settings)
        self._generations.append(generation)
        self._own(generation)

    def _own(self, handle: RequestHandle[Any] | ScoreHandle) -> None:
        with self._lock:
            self._handles.append(handle)
            if self._is_cancelled:
                handle.cancel()

    async def _additions(self) -> AsyncGenerator[JsonObject, None]:
        arrivals = asyncio.Queue[tuple[int, Delta] | Exception]()

        async def forward(prompt: int, generation: RequestHandle[list[Completion]]) -> None:
            try:
                await self._before_first(prompt)
                async for delta in generation.deltas():
                    arrivals.put_nowait((prompt, delta))
            except Exception as error:
                arrivals.put_nowait(error)

        tasks = [asyncio.create_task(forward(*one)) for one in enumerate(self._generations)]
        try:
            unfinished, begun = self.body.choices, collections.defaultdict[int, set[int]](set)
            while unfinished:
                if isinstance(arrival := await arrivals.get(), Exception):
                    raise arrival
                prompt, delta = arrival
                unfinished -= delta.finish_reason is not None
                if len(delta.token_ids) > _FEW_TOKENS or (
                    self.body.echo and delta.sample not in begun[prompt]
                ):
                    yield await asyncio.to_thread(self._choice, prompt, delta)
                else:
                    yield self._choice(prompt, delta)
                begun[prompt].add(delta.sample)
        finally:
            for task in tasks:
                task.cancel()

    def _choice(self, prompt: int, delta: Delta) -> JsonObject:
        if delta.finish_reason == "cancelled":
            raise shutting_down()
        if delta.finish_reason not in (None, *_FINISH_REASONS):
            raise bad_logits()
        self._completion_tokens += len(delta.token_ids)
        index, text = prompt * self.body.n + delta.sample, delta.text
        choice: JsonObject = {"index": index, "logprobs": None, "finish_reason": None}
        if delta.finish_reason:
            choice["finish_reason"] = _FINISH_REASONS[delta.finish_reason]
            choice["stop_reason"] = stop = delta.stop_string or self._stop_token(delta)
            if self.body.include_stop_str_in_output and stop is not None:
                text += stop if isinstance(stop, str) else self._text_after(prompt, stop)
        if self.body.return_token_ids:
            choice |= {"token_ids": delta.token_ids, "weight_versions": delta.weight_versions}
        return choice | self._addition(index, delta, text)

    def _text_after(self, prompt: int, token: int) -> str:
        """Alone, a token could lose its leading space."""
        tokenizer, skips_special = self._served.tokenizer, self.body.skip_special_tokens
        return detokenizer_after(tokenizer, self._prompts[prompt], skips_special).text_of([token])

    def _stop_token(self, delta: Delta) -> int | None:
        last = delta.token_ids[-1] if delta.finish_reason == "eos" else None
        return last if last in self.body.stop_token_ids else None

    def _usage(self, is_final: bool) -> JsonObject:
        prompt_tokens = sum(map(len, self._prompts))
        usage: JsonObject = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
        }
        if is_final and self._served.reports_cached_tokens:
            # Samples share their prompt's prefill, so the one with the fewest cached tokens counts.
            samples = (generation.result() for generation in self._generations)
            cached = sum(min(one.stats.cached_tokens for one in own) for own in samples)
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return usage


def _as_npy_in_base64(routes: np.ndarray) -> str:
    """As vLLM sends them, in the narrowest unsigned type."""
    np.save(file := io.BytesIO(), routes.astype(np.min_scalar_type(routes.max(initial=0))))
    return base64.b64encode(file.getvalue()).decode()
