"""`LLM.score`, from its arguments to its results."""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from jspec._internal import _checks
from jspec.engine.passes.score_request import Pair, ScoreRequest, score_requests
from jspec.llm.adapters import NamedAdapters
from jspec.llm.client import ChangeSignal, EngineClient
from jspec.llm.pairs import encode_pairs
from jspec.llm.waking import when_done
from jspec.sampling import Sampling
from jspec.text.progress import progress_bar
from jspec.text.results import GenerationError, Score
from jspec.text.tokenizer import Tokenizer


class ScoreCancelled(RuntimeError):
    """A score has no partial result."""


class PairSettings(TypedDict, total=False):
    """The keywords of `LLM.submit_score`."""

    chat_template_kwargs: Mapping[str, Any] | None
    top_logprobs: int
    top_tokens: int
    temperature: float
    cache_salt: str | None
    adapter: str | Sequence[str | None] | None


class ScoreSettings(PairSettings, total=False):
    """The keywords of `LLM.score`."""

    progress: bool | None


def _with_adapters(pairs: Sequence[Pair], names: object, adapters: NamedAdapters) -> list[Pair]:
    """`names` are as the keyword `adapter`, or `...` if that wasn't given."""
    names = adapters.default if names is ... else names
    each = names if isinstance(names, list | tuple) else [names] * len(pairs)
    if len(each) != len(pairs):
        raise ValueError(
            f"adapter must be one name, or one for each of the {len(pairs)} pairs; got {len(each)}"
        )
    found = [None if name is None else adapters.find(name) for name in each]
    return [pair._replace(adapter=own) for pair, own in zip(pairs, found, strict=True)]


class ScoreCall(NamedTuple):
    """One call of `LLM.score`, checked."""

    pairs: Sequence[Pair]
    is_alone: bool  # whether it was given just one pair, and no list
    top_logprobs: int
    top_tokens: int
    temperature: float

    def requests(self) -> list[ScoreRequest]:
        return score_requests(self.pairs, max(self.top_logprobs, self.top_tokens), self.temperature)


def score_call(
    client: EngineClient,
    tokenizer: Tokenizer,
    prompt: object,
    continuation: object,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    top_logprobs: int = 0,
    cache_salt: str | None = None,
    adapter: object = ...,
    temperature: float = 1.0,
    top_tokens: int = 0,
) -> ScoreCall:
    target = client.models().target
    top_logprobs = _checks.count("top_logprobs", top_logprobs, 0, target.vocab_size)
    top_tokens = _checks.count("top_tokens", top_tokens, 0, target.vocab_size)
    if (divisor := Sampling(temperature).temperature).ndim:
        raise ValueError(f"temperature must be one number, got {temperature!r:.60}")
    pairs, alone = encode_pairs(
        tokenizer, target, prompt, continuation, chat_template_kwargs, cache_salt
    )
    pairs = _with_adapters(pairs, adapter, client.weights.adapters)
    return ScoreCall(pairs, alone, top_logprobs, top_tokens, float(divisor) or 1.0)


def scores(client: EngineClient, scoring: ScoreCall, progress: bool | None) -> list[Score]:
    results: dict[int, Score] = {}
    with progress_bar(len(scoring.pairs), "pair", progress) as bar:
        for request in client.as_done(scoring.requests()):
            results |= dict(_scores_of(request, scoring.top_logprobs, scoring.top_tokens))
            bar.update(len(request.indices))
    return _finite([results[index] for index in range(len(scoring.pairs))])


class ScoreHandle:
    """What `LLM.submit_score` returns. Awaiting it gives its result too."""

    def __init__(self, client: EngineClient, scoring: ScoreCall) -> None:
        self._client, self._scoring, (self._request,) = client, scoring, scoring.requests()
        ending = ChangeSignal()
        self._ended = ending.next
        self._request.listener = lambda request: ending.announce() if request.is_done else None
        client.add([self._request])

    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        return self._ended.done()

    def cancel(self) -> None:
        """Ends it. A score has no partial result, so `result` then raises a `RuntimeError`."""
        self._client.engine.cancel([self._request])

    def result(self, timeout: float | None = None) -> Score:
        """What `score` would return or raise, or a `TimeoutError` after `timeout` seconds."""
        self._client.loop.wait(self._ended, timeout)
        found = _scores_of(self._request, self._scoring.top_logprobs, self._scoring.top_tokens)
        return _finite([score for _, score in found])[0]

    def __await__(self) -> Generator[Any, None, Score]:
        if self._client.loop.has_thread:
            yield from when_done(self._ended).__await__()
        return self.result()


def _finite(scores: list[Score]) -> list[Score]:
    for index, score in enumerate(scores):
        if any(map(math.isnan, score.logprobs)):
            message = f"the model's logits were NaN or infinite for pair {index}"
            raise GenerationError(f"{message}. This error's `results` hold every score", scores)
    return scores


def _scores_of(
    request: ScoreRequest, top_logprobs: int, top_tokens: int
) -> Iterator[tuple[int, Score]]:
    if request.error:
        raise request.error
    if request.finish_reason == "cancelled":
        raise ScoreCancelled("the LLM was closed before this was scored, or it was cancelled")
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
            ranks=request.ranks[:, column] if top_tokens else None,
        )
        yield index, score
