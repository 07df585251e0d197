"""From one answer's tokens to its message."""

from collections.abc import Collection
from typing import Protocol

from jspec.server.parsing.message import GrowingMessage
from jspec.text.detokenizer import Detokenizer


class TextParser(Protocol):
    """Adds what it finds to the message that it was made with."""

    is_in_call: bool
    is_in_thought: bool

    def feed(self, text: str) -> None: ...

    def finish(self, is_cut_short: bool) -> None: ...


class AnswerReader:
    """It takes tokens and not text, since only those tell a special token from its spelling.

    Attributes:
        thought_tokens: those so far that began or ended inside a thought.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
        parser: TextParser,
        message: GrowingMessage,
        ends: Collection[int],
        hidden: Collection[int],
    ) -> None:
        """`detokenizer` shows every token. `ends` are never read, and `hidden` only in a call."""
        self._detokenizer, self._parser, self.message = detokenizer, parser, message
        self._ends, self._hidden = ends, hidden
        self._characters_read = self.thought_tokens = 0

    def add(self, token: int) -> bool:
        """Returns whether the message is over."""
        is_hidden = token in self._hidden and not self._parser.is_in_call
        was_in_thought = self._parser.is_in_thought
        if not (is_hidden or token in self._ends):
            self._detokenizer.add(token)
            self._feed_up_to(self._detokenizer.ready)
        self.thought_tokens += was_in_thought or self._parser.is_in_thought
        return self.message.is_over

    def finish(self, is_cut_short: bool) -> None:
        self._feed_up_to(len(self._detokenizer.characters))
        self._parser.finish(is_cut_short)
        self.message.finish()

    def _feed_up_to(self, end: int) -> None:
        self._parser.feed("".join(self._detokenizer.characters[self._characters_read : end]))
        self._characters_read = max(end, self._characters_read)
