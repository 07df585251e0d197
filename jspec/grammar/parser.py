"""Tracks one answer's position in its grammar."""

from collections.abc import Sequence

import numpy as np

from jspec.grammar.lexicon import Lexicon
from jspec.grammar.source import Grammar, summary


class GrammarParser:
    """Follows one answer. Each query applies after its committed tokens and then `drafts`.

    Attributes:
        error: why the last mask to pass one of llguidance's limits allowed nothing.
    """

    def __init__(self, grammar: Grammar, lexicon: Lexicon) -> None:
        self._grammar, self._lexicon, self._matcher = grammar, lexicon, lexicon.matcher(grammar)
        self._output: list[int] = []
        self._drafts: Sequence[int] = ()  # that the matcher has consumed
        self.error: str | None = None

    def commit(self, output: list[int]) -> None:
        """`output` is all of the answer so far."""
        self._go_to(output[len(self._output) :])
        self._output, self._drafts = output, ()

    def forced(self, drafts: Sequence[int]) -> int | None:
        """The next token, if there is no choice."""
        self._go_to(drafts)
        return next(iter(self._matcher.compute_ff_tokens()), None)

    def accepts(self, drafts: Sequence[int], token: int) -> bool:
        """Whether `token` continues the answer. An end-of-text token doesn't."""
        self._go_to(drafts)
        return token not in self._lexicon.ends and self._matcher.validate_tokens([token]) == 1

    def mask(self, drafts: Sequence[int]) -> np.ndarray:
        """[V / 32] a bit for each token that may come next."""
        self._go_to(drafts)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        if not self._matcher.is_error():
            return self._lexicon.with_own_ends(bits, self._matcher.is_accepting())
        self.error = summary(self._matcher.get_error())
        return np.zeros(self._lexicon.words, np.uint32)

    def _go_to(self, drafts: Sequence[int]) -> None:
        if self._matcher.is_error():  # errors are permanent, but a draft may have caused it
            self._matcher, self._drafts = self._lexicon.matcher(self._grammar), ()
            self._matcher.consume_tokens(self._output)
        pairs = enumerate(zip(self._drafts, drafts, strict=False))
        shortest = min(len(self._drafts), len(drafts))
        shared = next((place for place, (old, new) in pairs if old != new), shortest)
        if shared < len(self._drafts):
            self._matcher.rollback(len(self._drafts) - shared)
        if shared < len(drafts):
            self._matcher.consume_tokens(list(drafts[shared:]))
        self._drafts = drafts
