"""Turns ids into text one at a time, at a cost that doesn't grow with the text.

A token can't be decoded alone: it may hold part of a character, or lose its leading space. Nor can
the whole output be trusted: with byte fallback, one unfinished character turns every byte token
next to it into U+FFFD. So each token is decoded after a few earlier ones that are whole.
"""

import itertools
from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]

BROKEN = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_TOKENS = 4  # UTF-8 has up to 4 bytes a character
_KEPT = 4  # when the context or the pending tokens have grown to _MOST
_MOST = 12


class Detokenizer:
    """The text that follows `prompt`.

    Attributes:
        characters: the text so far, with U+FFFD for bytes that are no character.
        ready: how many of them are sure not to be an unfinished character.
    """

    def __init__(self, decode: Decode, prompt: Sequence[int] = ()) -> None:
        self._decode = decode
        self.characters: list[str] = []
        self.ready = 0
        # Groups of tokens that each decode to whole characters, and their text.
        self._context = [self._whole_ending(list(prompt[-_CHARACTER_TOKENS:]))]
        self._context_text = self._after_context([])
        # The tokens since, where their text starts, and how much of it lies before that.
        self._pending: list[int] = []
        self._settled = self._overlap = 0

    def add(self, token: int) -> int:
        """Returns the place of the first character that is new or has changed."""
        was_ready = self.ready
        alone = self._decode([token])
        if not alone and self._is_invisible(token):
            return was_ready
        self._pending.append(token)
        group = [token] if BROKEN not in alone else self._whole_ending(self._pending)
        if not group:
            self._hold_pending()
            return was_ready
        return min(was_ready, self._settle(self._pending[: -len(group)], group))

    def text_of(self, ids: Sequence[int]) -> str:
        """The text of all of `ids`, for a detokenizer that has had no token yet."""
        whole = self._after_context(list(ids))
        if BROKEN not in whole and whole.startswith(self._context_text):
            return whole.removeprefix(self._context_text)
        for token in ids:
            self.add(token)
        return "".join(self.characters)

    def _is_invisible(self, token: int) -> bool:
        """True for a special token, but not for a space that is dropped only at a text's start."""
        context = list(itertools.chain(*self._context))
        twice = self._after_context([token, token, *context])
        return twice == self._after_context(context)

    def _whole_ending(self, ids: list[int]) -> list[int]:
        """The fewest of the last `ids` that decode to whole characters, if any do."""
        endings = (ids[-count:] for count in range(1, min(len(ids), _CHARACTER_TOKENS) + 1))
        return next((ending for ending in endings if BROKEN not in self._decode(ending)), [])

    def _after_context(self, ids: list[int]) -> str:
        joined = [*itertools.chain(*self._context), *ids]
        return self._decode(joined) if joined else ""

    def _broken_text(self, ids: list[int]) -> str:
        text = self._after_context(ids)
        if text.startswith(self._context_text):
            return text.removeprefix(self._context_text)
        return self._decode(ids)  # these bytes have spoiled those of the context

    def _settle(self, broken: list[int], group: list[int]) -> int:
        """Writes the text of `broken`, then of `group`. Returns where that of `group` starts."""
        del self.characters[self._settled :]
        if broken:
            self.characters += self._broken_text(broken)[self._overlap :]
        if broken and not self._context_text:  # `group` no longer starts the text
            self._set_context([group])
        text = self._after_context(group)
        # A tokenizer that tidies its text may take back the end of it, such as a space.
        kept = _shared_length(self._context_text, text)
        start = max(len(self.characters) - (len(self._context_text) - kept), 0)
        self.characters[start:] = text[kept:]
        self._settled = self.ready = len(self.characters)
        self._pending, self._overlap = [], 0

        self._context.append(group)
        self._context_text = text
        recent = self._context[-_KEPT:]
        if len(self._context) >= _MOST and self._decode(list(itertools.chain(*recent))):
            self._set_context(recent)
        return start

    def _set_context(self, groups: list[list[int]]) -> None:
        self._context = groups
        self._context_text = self._after_context([])

    def _hold_pending(self) -> None:
        text = self._broken_text(self._pending)[self._overlap :]
        self.characters[self._settled :] = text
        self.ready = self._settled + len(text.rstrip(BROKEN))
        if len(self._pending) >= _MOST:
            # Only the last few can still change. They may start inside a character, so only the
            # end of their text is the true one.
            self._pending = self._pending[-_KEPT:]
            ending = self._broken_text(self._pending)
            true_end = _shared_length(text[::-1], ending[::-1])
            self._settled, self._overlap = len(self.characters) - true_end, len(ending) - true_end


def _shared_length(first: str, second: str) -> int:
    if second.startswith(first):
        return len(first)
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
