"""Logprobs in OpenAI's two forms, for chats and for completions, and in vLLM's for prompts."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jspec._internal._types import JsonObject
from jspec.server.bodies import GenerationFields
from jspec.server.served import ServedModel
from jspec.server.token_spans import DecodedSpans, TokenSpan, is_text
from jspec.text.detokenizer import Detokenizer
from jspec.text.results import Delta, Score

_LEAST_LOGPROB = -9999.0  # JSON has no infinity

Top = dict[int, float]


def chat_logprobs(served: ServedModel, body: GenerationFields, delta: Delta) -> JsonObject:
    def entry(token: int, logprob: float) -> JsonObject:
        spelling = served.bytes_of(token)
        name = _by_id(token) if body.return_tokens_as_token_ids else _name(spelling)
        return {"token": name, "logprob": _finite(logprob), "bytes": list(spelling)}

    content = (
        entry(token, logprob) | {"top_logprobs": [entry(*one) for one in top.items()]}
        for token, logprob, top in _by_token(delta)
    )
    return {"content": content}


def prompt_logprobs(served: ServedModel, score: Score, count: int) -> Iterator[JsonObject | None]:
    """As vLLM's: for each token but the first, itself and then the `count` likeliest, by id."""
    name_of = functools.cache(lambda token: _name(served.bytes_of(token)))

    def entry(token: int, logprob: float, rank: int) -> JsonObject:
        return {"logprob": _finite(logprob), "rank": rank, "decoded_token": name_of(token)}

    assert score.ranks is not None
    yield None
    for (token, logprob, top), own_rank in zip(_scored(score, count), score.ranks, strict=True):
        entries = {str(token): entry(token, logprob, int(own_rank))}
        yield entries | {str(one[0]): entry(*one, rank) for rank, one in enumerate(top.items(), 1)}


class _ScoredToken(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first
    top: Top
    span: TokenSpan


class CompletionLogprobs:
    """For one choice. Each token is named by its part of the text, so the two always agree.

    A token that the text doesn't show, such as the end token, has an empty name.
    """

    def __init__(
        self, served: ServedModel, body: GenerationFields, detokenizer: Detokenizer
    ) -> None:
        """`detokenizer` is a new one, like that of the engine."""
        self._served, self._names_by_id = served, body.return_tokens_as_token_ids
        self._spans = DecodedSpans(detokenizer, served.bytes_of)
        self._text, self._echoed = "", 0
        self._waiting = collections.deque[_ScoredToken]()  # for their text, which a stop may cut

    def echo(self, text: str, spans: Sequence[TokenSpan], score: Score, count: int) -> None:
        """`score` is that of the prompt's other tokens after its first. `count` are the top's."""
        self._text, self._echoed = text, len(text)
        scored = [(score.prompt_token_ids[0], None, {}), *_scored(score, count)]
        self._waiting += (_ScoredToken(*one, span) for one, span in zip(scored, spans, strict=True))

    def add(self, delta: Delta, text: str) -> JsonObject:
        """The logprobs of the tokens whose text is whole with `text`."""
        self._text += text
        for token, logprob, top in _by_token(delta):
            span = self._spans.add(token).after(self._echoed)
            self._waiting.append(_ScoredToken(token, logprob, top, span))
        ready = []
        while self._waiting and (delta.finish_reason or self._is_shown(self._waiting[0].span)):
            ready.append(self._waiting.popleft())
        names = [self._name_in_text(one) for one in ready]
        return {
            "tokens": names,
            "token_logprobs": [
                None if one.logprob is None else _finite(one.logprob) for one in ready
            ],
            "top_logprobs": list(map(self._top_by_name, ready, names)),
            "text_offset": [min(one.span.start, len(self._text)) for one in ready],
        }

    def _is_shown(self, span: TokenSpan) -> bool:
        return span.end <= len(self._text)

    def _name_in_text(self, scored: _ScoredToken) -> str:
        span = scored.span
        if self._names_by_id:
            return _by_id(scored.token)
        if span.fragment and self._is_shown(span):
            return _name(span.fragment)
        return self._text[span.start : span.end]

    def _top_by_name(self, scored: _ScoredToken, own_name: str) -> dict[str, float] | None:
        """The token itself is always among them. One whose name is taken goes by its id."""
        if scored.logprob is None:
            return None
        named: dict[str, float] = {}
        for token, logprob in (scored.top | {scored.token: scored.logprob}).items():
            name = own_name if token == scored.token else _name(self._served.bytes_of(token))
            if self._names_by_id or name in named or (name == own_name and token != scored.token):
                name = _by_id(token)
            named[name] = _finite(logprob)
        return named


def _scored(score: Score, count: int) -> Iterator[tuple[int, float, Top]]:
    ids, logprobs = score.top_token_ids, score.top_token_logprobs
    assert ids is not None and logprobs is not None
    for place, own in enumerate(zip(score.token_ids, score.logprobs, strict=True)):
        top = zip(ids[place, :count].tolist(), logprobs[place, :count].tolist(), strict=True)
        yield *own, dict(top)


def _by_token(scored: Delta) -> list[tuple[int, float, Top]]:
    tops = scored.top_logprobs or [{}] * len(scored.token_ids)
    return list(zip(scored.token_ids, scored.logprobs, tops, strict=True))


def _name(spelling: bytes) -> str:
    if is_text(spelling):
        return spelling.decode()
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)  # as OpenAI writes it


def _by_id(token: int) -> str:
    return f"token_id:{token}"


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
