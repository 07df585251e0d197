"""All that the host allows one answer to say: its grammar, its bans and its thinking budget."""

import collections
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jspec.grammar.parser import GrammarParser


class TokenBans:
    """Allows only `allowed`, or all if that is None, and lets no output complete a phrase."""

    def __init__(
        self, vocab_size: int, allowed: np.ndarray | None, phrases: Iterable[Sequence[int]]
    ) -> None:
        self._last_tokens = collections.defaultdict[tuple[int, ...], list[int]](list)
        for *start, last in phrases:
            self._last_tokens[tuple(start)].append(last)
        is_allowed = np.zeros(-(-vocab_size // 32) * 32, bool)
        is_allowed[slice(vocab_size) if allowed is None else allowed] = True
        is_allowed[self._last_tokens.pop((), [])] = False
        if not is_allowed.any():
            raise ValueError("bad_words and allowed_token_ids leave no token to write")
        self._bits = np.packbits(is_allowed, bitorder="little").view(np.uint32)
        self._lengths = {len(start) for start in self._last_tokens}
        self.longest = max(self._lengths, default=0)

    def accepts(self, recent: tuple[int, ...], token: int) -> bool:
        """`recent` are the output's last tokens, at least `longest` of them if it has so many."""
        return bool(self._bits[token // 32] >> token % 32 & 1) and token not in self._after(recent)

    def restrict(self, bits: np.ndarray, recent: tuple[int, ...]) -> None:
        bits &= self._bits
        for token in self._after(recent):
            bits[token // 32] &= ~np.uint32(1 << token % 32)

    def _after(self, recent: tuple[int, ...]) -> set[int]:
        endings = (recent[-length:] for length in self._lengths)
        return {token for ending in endings for token in self._last_tokens.get(ending, ())}


class _ThoughtSoFar(NamedTuple):
    tail: str = ""  # of its text, in which a marker may have begun
    tokens: int | None = None  # None until it opens
    closing_tokens: int = 0  # that have been written past the budget


class ThinkingBudget(NamedTuple):
    """For a thought that the prompt has opened, or that opens the output.

    Attributes:
        tokens: the most that it may have after its opening. `closing_ids` come next.
        endings: the texts with which the model ends it by itself.
        spell: gives a token's text.
    """

    tokens: int
    is_open: bool
    opening: str
    endings: Collection[str]
    closing_ids: Sequence[int]
    spell: Callable[[int], str]

    def after(self, thought: _ThoughtSoFar | None, ids: Iterable[int]) -> _ThoughtSoFar | None:
        """None once it is over, or can't open any more."""
        for token in ids:
            if thought is None:
                break
            thought = self._after_one(thought, token)
        return thought

    def due(self, thought: _ThoughtSoFar | None) -> int | None:
        """The next token of its closing, once it has no more tokens of its own."""
        if thought is None or thought.tokens is None or thought.tokens < self.tokens:
            return None
        return self.closing_ids[thought.closing_tokens]

    def _after_one(self, thought: _ThoughtSoFar, token: int) -> _ThoughtSoFar | None:
        text = thought.tail + self.spell(token)
        if thought.tokens is None and not (text := text.lstrip()).startswith(self.opening):
            return _ThoughtSoFar(text) if self.opening.startswith(text) else None
        closing_tokens = thought.closing_tokens + 1 if token == self.due(thought) else 0
        if closing_tokens == len(self.closing_ids) or any(one in text for one in self.endings):
            return None
        tokens = 0 if thought.tokens is None else thought.tokens + 1
        return _ThoughtSoFar(text[-max(map(len, self.endings)) :], tokens, closing_tokens)


class Constraint:
    """Follows one answer. Each query applies after its committed tokens and then `drafts`."""

    def __init__(
        self, parser: GrammarParser | None, bans: TokenBans | None, budget: ThinkingBudget | None
    ) -> None:
        self.parser, self._bans, self._budget = parser, bans, budget
        self._output = np.zeros(0, np.int32)
        self._thought = budget and _ThoughtSoFar(tokens=0 if budget.is_open else None)

    def binds(self, output: np.ndarray, ahead: int) -> bool:
        """Whether it may forbid any of the `ahead` tokens after `output`."""
        if self.parser or self._bans or not self._budget:
            return True
        if len(output) + ahead <= self._budget.tokens:
            return False
        self.commit(output)
        return self._thought is not None

    def commit(self, output: np.ndarray) -> None:
        """`output` is all of the answer so far."""
        if self.parser:
            self.parser.commit(output.tolist())
        if self._budget:
            self._thought = self._budget.after(self._thought, output[len(self._output) :].tolist())
        self._output = output

    def forced(self, drafts: Sequence[int]) -> int | None:
        """The next token, if there is no choice."""
        if (closing := self._closing(drafts)) is not None:
            return closing
        return self.parser.forced(drafts) if self.parser else None

    def accepts(self, drafts: Sequence[int], token: int) -> bool:
        if (closing := self._closing(drafts)) is not None:
            return token == closing
        if self._bans and not self._bans.accepts(self._recent(self._bans, drafts), token):
            return False
        return self.parser is None or self.parser.accepts(drafts, token)

    def restrict(self, bits: np.ndarray, drafts: Sequence[int]) -> None:
        """Clears the bits ([V / 32]) of the tokens that may not come next."""
        if (closing := self._closing(drafts)) is not None:
            bits[:], bits[closing // 32] = 0, 1 << closing % 32
            return
        if self.parser:
            bits &= self.parser.mask(drafts)
        if self._bans:
            self._bans.restrict(bits, self._recent(self._bans, drafts))

    def _closing(self, drafts: Sequence[int]) -> int | None:
        """A grammar puts it off until a character is whole."""
        if self._budget is None:
            return None
        token = self._budget.due(self._budget.after(self._thought, drafts))
        if token is not None and self.parser and not self.parser.accepts(drafts, token):
            return None
        return token

    def _recent(self, bans: TokenBans, drafts: Sequence[int]) -> tuple[int, ...]:
        return *self._output[max(len(self._output) - bans.longest, 0) :].tolist(), *drafts
