"""Logprobs in OpenAI's two forms: that of chats, and that of completions."""

from collections.abc import Sequence

from jspec._types import JsonObject
from jspec.server.bodies import Generating
from jspec.server.served import ServedModel

_LEAST_LOGPROB = -9999.0  # JSON has no infinity

Top = dict[int, float]


class LogprobWriter:
    """For one choice, whose tokens it is given in order."""

    def __init__(self, served: ServedModel, body: Generating) -> None:
        self._served, self._names_by_id = served, body.return_tokens_as_token_ids
        self._hidden = served.special_tokens if body.skip_special_tokens else set()
        self._characters = 0

    def for_chat(
        self, tokens: Sequence[int], logprobs: Sequence[float], tops: Sequence[Top]
    ) -> JsonObject:
        content = [
            self._entry(token, logprob)
            | {"top_logprobs": [self._entry(*one) for one in top.items()]}
            for token, logprob, top in zip(
                tokens, logprobs, tops or [{}] * len(tokens), strict=True
            )
        ]
        return {"content": content}

    def for_completion(
        self, tokens: Sequence[int], logprobs: Sequence[float | None], tops: Sequence[Top]
    ) -> JsonObject:
        """A logprob of None is that of a prompt's first token."""
        places = zip(tokens, logprobs, tops or [{}] * len(tokens), strict=True)
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [None if one is None else _finite(one) for one in logprobs],
            "top_logprobs": [
                None if logprob is None else self._by_name(top | {token: logprob})
                for token, logprob, top in places
            ],
            "text_offset": [self._offset(token) for token in tokens],
        }

    def _entry(self, token: int, logprob: float) -> JsonObject:
        spelling = list(self._served.bytes_of(token))
        return {"token": self._name(token), "logprob": _finite(logprob), "bytes": spelling}

    def _by_name(self, top: Top) -> dict[str, float]:
        """Of tokens that are spelled alike, the likeliest stays."""
        named: dict[str, float] = {}
        for token, logprob in top.items():
            named.setdefault(self._name(token), _finite(logprob))
        return named

    def _name(self, token: int) -> str:
        if self._names_by_id:
            return f"token_id:{token}"
        spelling = self._served.bytes_of(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:  # part of a character, which OpenAI writes so
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _offset(self, token: int) -> int:
        start = self._characters
        # Every byte begins a character, but for those of the form 10xxxxxx.
        if token not in self._hidden:
            self._characters += sum(byte >> 6 != 0b10 for byte in self._served.bytes_of(token))
        return start


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
