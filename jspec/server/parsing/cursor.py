"""A place in a text that is still arriving.

Readers are generators, which yield when they need more text. So each is written as if it had the
whole text, and gives the same result however it was cut up.
"""

import re
from collections.abc import Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Waits: TypeAlias = Generator[None, None, T]  # a reader that returns a T

_SPACE = re.compile(r"\s*")
_MOST_READINGS = 8  # of the text so far


class Mismatch(Exception):
    """The text isn't what a reader reads. The cursor is left where that showed."""


class Cursor:
    """A place in a text that may still grow.

    Attributes:
        place: a reader goes back by setting it.
        is_final: whether all of the text is there.
        is_cut_short: whether the model would have written more.
    """

    def __init__(self, text: str = "", is_final: bool = False) -> None:
        self.text, self.place = text, 0
        self._furthest = self._read_again = 0
        self.is_final, self.is_cut_short = is_final, False

    def sees(self, *options: str) -> Waits[str | None]:
        """The first of `options` that comes next."""
        for option in options:
            while self._may_become(option):
                yield
            if self.text.startswith(option, self.place):
                return option
        return None

    def takes(self, *options: str) -> Waits[str | None]:
        """Moves past the first of `options` that comes next."""
        option = yield from self.sees(*options)
        self.place += len(option or "")
        return option

    def expect(self, *options: str) -> Waits[str]:
        """Moves past any whitespace, and then one of `options`."""
        yield from self.skip_space()
        if (option := (yield from self.takes(*options))) is None:
            raise Mismatch
        return option

    def take(self, count: int) -> Waits[str]:
        """The next `count` characters."""
        while len(self.text) < self.place + count:
            if self.is_final:
                raise Mismatch
            yield
        self.place += count
        return self.text[self.place - count : self.place]

    def is_at_end(self) -> Waits[bool]:
        while self.place == len(self.text) and not self.is_final:
            yield
        return self.place == len(self.text)

    def skip_space(self) -> Waits[str]:
        return (yield from self.take_run(_SPACE))

    def take_run(self, run: re.Pattern[str]) -> Waits[str]:
        """`run` matches any number of the characters of some class."""
        start = self.place
        while not (yield from self.is_at_end()):
            match = run.match(self.text, self.place)
            self.place = match.end() if match else self.place
            if self.place < len(self.text):
                break
        return self.text[start : self.place]

    def take_some(self, *markers: str) -> Waits[str]:
        """Text that is sure to come before any of `markers`. Empty only at one, or at the end."""
        if (yield from self.is_at_end()) or (yield from self.sees(*markers)):
            return ""
        start, initials = self.place, "|".join(re.escape(marker[0]) for marker in markers)
        suspect = re.compile(initials).search(self.text, start + 1) if markers else None
        self.place = suspect.start() if suspect else len(self.text)
        return self.text[start : self.place]

    def skip_to(self, *markers: str) -> Waits[str]:
        """Stops before the next of `markers`, and returns it."""
        while (yield from self.take_some(*markers)):
            pass
        if (marker := (yield from self.sees(*markers))) is None:
            raise Mismatch
        return marker

    def attempt(self, reader: Waits[T]) -> Waits[T | None]:
        """What `reader` returns. If the text doesn't match, it goes back and returns None."""
        # A model in a loop may open a call thousands of times, each of which is read to the end.
        self._furthest = max(self._furthest, self.place)
        if self._read_again > _MOST_READINGS * self._furthest:
            return None
        start = self.place
        try:
            return (yield from reader)
        except Mismatch:
            self._go_back(start)
            return None

    def is_before(self, reader: Waits[object]) -> Waits[bool]:
        """Whether `reader`, which returns something, matches what comes next. It doesn't move."""
        start = self.place
        result = yield from self.attempt(reader)
        self._go_back(start)
        return result is not None

    def _go_back(self, place: int) -> None:
        self._furthest = max(self._furthest, self.place)
        self._read_again += self.place - place
        self.place = place

    def _may_become(self, option: str) -> bool:
        is_shorter = len(self.text) - self.place < len(option)
        return is_shorter and not self.is_final and option.startswith(self.text[self.place :])
