"""`LLM.score`, from encoded pairs to results."""

import asyncio
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

from jspec.engine.scoring import Pair, ScoreRequest, score_requests
from jspec.llm.adapters import NamedAdapters
from jspec.llm.client import ChangeSignal, Client
from jspec.text.progress import progress_bar
from jspec.text.results import GenerationError, Score


class ScoreCancelled(RuntimeError):
    """A score has no partial result."""


class ScoreSettings(TypedDict, total=False):
    """The keywords of `LLM.score`."""

    progress: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    top_logprobs: int
    top_tokens: int
    temperature: float
    cache_salt: str | None
    adapter: str | Sequence[str | None] | None


def with_adapters(pairs: Sequence[Pair], names: object, adapters: NamedAdapters) -> list[Pair]:
    """`names` are as the keyword `adapter`, or `...` if that wasn't given."""
    names = adapters.default if names is ... else names
    each = names if isinstance(names, list | tuple) else [names] * len(pairs)
    if len(each) != len(pairs):
        raise ValueError(
            f"adapter must be one name, or one for each of the {len(pairs)} pairs; got {len(each)}"
        )
    found = [None if name is None else adapters.find(name) for name in each]
    return [pair._replace(adapter=own) for pair, own in zip(pairs, found, strict=True)]


def scores(
    client: Client,
    pairs: Sequence[Pair],
    top_logprobs: int,
    top_tokens: int,
    temperature: float,
    progress: bool | None,
) -> list[Score]:
    results: dict[int, Score] = {}
    with progress_bar(len(pairs), "pair", progress) as bar:
        requests = score_requests(pairs, max(top_logprobs, top_tokens), temperature)
        for request in client.as_done(requests):
            results |= dict(_scores_of(request, top_logprobs, top_tokens))
            bar.update(len(request.indices))
    ordered = [results[index] for index in range(len(pairs))]
    for index, score in enumerate(ordered):
        if any(map(math.isnan, score.logprobs)):
            message = f"the model's logits were NaN or infinite for pair {index}"
            raise GenerationError(f"{message}. This error's `results` hold every score", ordered)
    return ordered


class ScoreHandle:
    """One pair that is being scored, for an asyncio task to wait for."""

    def __init__(self, client: Client, pair: Pair, top_logprobs: int) -> None:
        self._client, (self._request,) = client, score_requests([pair], top_logprobs)
        ending = ChangeSignal()
        self._ended = ending.next
        self._request.listener = lambda request: ending.announce() if request.is_done else None
        client.add([self._request])

    def done(self) -> bool:
        return self._ended.done()

    def cancel(self) -> None:
        self._client.engine.cancel([self._request])

    async def result(self) -> Score:
        await asyncio.wrap_future(self._ended)
        ((_, score),) = _scores_of(self._request, self._request.top_logprobs, 0)
        return score


def _scores_of(
    request: ScoreRequest, top_logprobs: int, top_tokens: int
) -> Iterator[tuple[int, Score]]:
    if request.error:
        raise request.error
    if request.finish_reason == "cancelled":
        raise ScoreCancelled("the LLM was closed before this was scored")
    listed = (x[:, :top_logprobs].tolist() for x in (request.top_ids, request.top_scores))
    likeliest = [dict(zip(*own, strict=True)) for own in zip(*listed, strict=True) if top_logprobs]
    for column, index in enumerate(request.indices):
        is_copy = column > 0 and request.budget > 0
        score = Score(
            token_ids=request.continuations[:, column].tolist(),
            logprobs=request.scores[:, column].tolist(),
            is_greedy=bool(request.are_greedy[:, column].all()),
            prompt_token_ids=request.prompt.tolist(),
            cached_tokens=len(request.prompt) - 1 if is_copy else request.cached_tokens or 0,
            top_logprobs=likeliest,
            top_token_ids=request.top_ids[:, :top_tokens] if top_tokens else None,
            top_token_logprobs=request.top_scores[:, :top_tokens] if top_tokens else None,
        )
        yield index, score
