"""One request's samples in the engine, and its answer, whole or in chunks."""

import abc
import asyncio
import base64
import contextlib
import io
import secrets
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

import numpy as np

from jspec._internal._types import Json, JsonObject
from jspec.llm.handle import RequestHandle
from jspec.llm.scores import ScoreCancelled, ScoreHandle
from jspec.server import limits
from jspec.server.bodies import GenerationFields
from jspec.server.encoding import json_bytes, large_json_bytes
from jspec.server.errors import ApiError, bad_logits, shutting_down
from jspec.server.merging import merged
from jspec.server.served import ServedModel
from jspec.text.prompts import all_text
from jspec.text.results import Completion, Delta, Score
from jspec.text.tokenizer import detokenizer_after

Encode = Callable[[Json], bytes]

FINISH_REASONS = {
    "eos": "stop",
    "stop": "stop",
    "length": "length",
    "context": "length",
    "cancelled": "abort",
    "error": "error",
}
_FEW_TOKENS = 512  # a delta with more, its top logprobs counted, is written out in a thread
_DONE = b"data: [DONE]\n\n"


class Reply(abc.ABC):
    """A subclass submits the prompts, and says what each delta adds to its choice.

    A whole answer is made by the same code as its chunks.
    """

    def __init__(
        self, served: ServedModel, body: GenerationFields, id_prefix: str, kind: str
    ) -> None:
        self._served, self.body = served, body
        self.request_id = body.request_id or secrets.token_hex(16)
        self._header: JsonObject = {
            "id": f"{id_prefix}-{self.request_id}",
            "object": kind,
            "created": int(time.time()),
            "model": body.model or served.name,
        }
        self._first_only: JsonObject = {}  # of a stream's chunks
        self._prompts: list[np.ndarray] = []
        self._generations: list[RequestHandle[list[Completion]]] = []
        self._handles: list[RequestHandle[Any] | ScoreHandle] = []
        self._scoring: list[ScoreHandle] = []  # of the prompts, if their logprobs are wanted
        self._prompt_scores: dict[int, Score] = {}
        self._is_started = self._is_cancelled = self._is_aborted = False
        self._lock = threading.Lock()  # so that no handle slips past `cancel`
        self._completion_tokens = 0

    @property
    @abc.abstractmethod
    def has_grammar(self) -> bool:
        """Whether `start` has to compile a grammar, which can be slow."""

    @property
    def is_generated(self) -> bool:
        """Whether the engine is done with it, although its client may still be reading."""
        return self._is_started and all(handle.done() for handle in self._handles)

    @property
    def ids(self) -> set[str]:
        """By which a client may name it."""
        return {self.request_id, self._header["id"]}

    @property
    def first_token_at(self) -> float | None:
        """By `time.perf_counter`."""
        return min(filter(None, (one.first_token_at for one in self._generations)), default=None)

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

    def abort(self) -> None:
        """Its client gets the tokens so far, and the finish reason "abort"."""
        self._is_aborted = True
        self.cancel()

    async def whole(self) -> bytes:
        # Once they have ended, each sample has just one delta.
        samples = [one for generation in self._generations for one in await generation]
        deltas = [one async for one in self._deltas()]
        return await asyncio.to_thread(self._whole_bytes, deltas, samples)

    async def events(self) -> AsyncGenerator[bytes, None]:
        """Server-sent events, some at a time."""
        begun: set[tuple[int, int]] = set()
        async with contextlib.aclosing(self._deltas()) as deltas:
            async for prompt, delta in deltas:
                is_large = len(delta.token_ids) * (1 + self._top_logprobs) > _FEW_TOKENS
                if is_large or (self._scoring and (prompt, delta.sample) not in begun):
                    begun.add((prompt, delta.sample))
                    choice = await asyncio.to_thread(self._choice, prompt, delta)
                    yield await asyncio.to_thread(self._events, choice, large_json_bytes)
                else:
                    yield self._events(self._choice(prompt, delta), json_bytes)
        yield self._last_events()

    def failure_events(self, error: JsonObject) -> bytes:
        """They end a stream that has begun."""
        return _event(json_bytes(error)) + _DONE

    @property
    @abc.abstractmethod
    def _top_logprobs(self) -> int: ...

    @abc.abstractmethod
    def _submit_all(self) -> None: ...

    @abc.abstractmethod
    def _addition(self, index: int, delta: Delta, text: str) -> JsonObject:
        """The route's own fields of a choice."""

    def _whole_bytes(self, deltas: list[tuple[int, Delta]], samples: list[Completion]) -> bytes:
        choices = sorted((self._choice(*one) for one in deltas), key=lambda one: one["index"])
        for choice, sample in zip(choices, samples, strict=True):
            if (routes := sample.routed_experts) is not None:
                wanted = routes[self.body.routed_experts_prompt_start :]
                choice["routed_experts"] = _as_npy_in_base64(wanted)
        return large_json_bytes(self._whole(choices))

    def _whole(self, choices: list[JsonObject]) -> JsonObject:
        return self._header | self._first_only | {"choices": choices, "usage": self._usage(True)}

    def _events(self, choice: JsonObject, encode: Encode) -> bytes:
        options, chunk = self.body.stream_options, {**self._header, **self._first_only}
        chunk["choices"], self._first_only = [choice], {}
        if options.include_usage:
            chunk["usage"] = self._usage(False) if options.continuous_usage_stats else None
        return _event(encode(chunk))

    def _last_events(self) -> bytes:
        if not self.body.stream_options.include_usage:
            return _DONE
        usage = self._header | {"choices": [], "usage": self._usage(True)}
        return _event(json_bytes(usage)) + _DONE

    def _submit(
        self,
        prompts: Sequence[np.ndarray],
        budgets: Sequence[int],
        settings: dict[str, Any],
        echoed_top_logprobs: int | None = None,
    ) -> None:
        body, llm = self.body, self._served.llm
        tops = [top for top in (body.prompt_logprobs, echoed_top_logprobs) if top is not None]
        self._require_fit(prompts, budgets, tops)
        for prompt, budget in zip(prompts, budgets, strict=True):
            self._prompts.append(prompt)
            self._generations.append(llm.submit(all_text(prompt), budget, **settings))
            self._own(self._generations[-1])
            if tops:
                pair = all_text(prompt[:1]), all_text(prompt[1:])
                own = {name: settings[name] for name in ("cache_salt", "adapter")}
                self._scoring.append(llm.submit_score(*pair, top_tokens=max(*tops, 1), **own))
                self._own(self._scoring[-1])

    def _require_fit(
        self, prompts: Sequence[np.ndarray], budgets: Sequence[int], tops: Sequence[int]
    ) -> None:
        """`tops` are the counts of likeliest tokens that the prompts' logprobs come with."""
        body, shortest = self.body, min(map(len, prompts))
        if (body.min_tokens or 0) > min(budgets):
            raise ApiError(400, f"min_tokens is more than the {min(budgets)} allowed", "min_tokens")
        if body.routed_experts_prompt_start > shortest:
            message = f"routed_experts_prompt_start is past the prompt's {shortest} tokens"
            raise ApiError(400, message, "routed_experts_prompt_start")
        if body.prompt_logprobs and body.stream:
            message = "prompt_logprobs above 0 can't be streamed: leave out one of the two"
            raise ApiError(400, message, "prompt_logprobs")
        wanted = body.n * sum(map(len, prompts)) * sum(top + 1 for top in tops)
        if wanted > limits.MOST_PROMPT_LOGPROBS:
            message = f"the limit of prompts' logprobs is {limits.MOST_PROMPT_LOGPROBS:,}"
            raise ApiError(400, f"{message}, and this asks for {wanted:,}", "prompt_logprobs")

    def _own(self, handle: RequestHandle[Any] | ScoreHandle) -> None:
        with self._lock:
            self._handles.append(handle)
            if self._is_cancelled:
                handle.cancel()

    def _deltas(self) -> AsyncGenerator[tuple[int, Delta], None]:
        """Each with the number of its prompt."""
        each = [self._deltas_of(prompt) for prompt in range(len(self._generations))]
        return each[0] if len(each) == 1 else merged(each)

    async def _deltas_of(self, prompt: int) -> AsyncGenerator[tuple[int, Delta], None]:
        if self._scoring:
            self._prompt_scores[prompt] = await self._score_of(prompt)
        async for delta in self._generations[prompt].deltas():
            yield prompt, delta

    async def _score_of(self, prompt: int) -> Score:
        try:
            return await self._scoring[prompt]
        except ScoreCancelled:
            aborted = ApiError(503, "the request was aborted before its prompt had been scored")
            raise aborted if self._is_aborted else shutting_down() from None

    def _choice(self, prompt: int, delta: Delta) -> JsonObject:
        if delta.finish_reason == "cancelled" and not self._is_aborted:
            raise shutting_down()
        if delta.finish_reason == "error":
            raise bad_logits()
        self._completion_tokens += len(delta.token_ids)
        index, text = prompt * self.body.n + delta.sample, delta.text
        choice: JsonObject = {"index": index, "logprobs": None, "finish_reason": None}
        if delta.finish_reason:
            choice["finish_reason"] = FINISH_REASONS[delta.finish_reason]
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


def _event(data: bytes) -> bytes:
    return b"data: %s\n\n" % data


def _as_npy_in_base64(routes: np.ndarray) -> str:
    """As vLLM sends them, in the narrowest unsigned type, unless any is unknown."""
    dtype = routes.dtype if (routes < 0).any() else np.min_scalar_type(routes.max(initial=0))
    np.save(file := io.BytesIO(), routes.astype(dtype))
    return base64.b64encode(file.getvalue()).decode()
