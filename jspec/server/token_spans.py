"""Which characters of a completion's text each token stands for."""

import bisect
import codecs
import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jspec._internal._types import HfTokenizer
from jspec.text.detokenizer import Detokenizer

BytesOf = Callable[[int], bytes]


class TokenSpan(NamedTuple):
    """The characters of a text that one token stands for.

    Attributes:
        fragment: the token's bytes, if they aren't whole characters. It then shares its first or
            last character with a neighbour.
    """

    start: int
    end: int
    fragment: bytes | None = None

    def after(self, characters: int) -> "TokenSpan":
        return self._replace(start=self.start + characters, end=self.end + characters)


class DecodedSpans:
    """For tokens that a text is decoded from, given in order."""

    def __init__(self, detokenizer: Detokenizer, bytes_of: BytesOf) -> None:
        """`detokenizer` is a new one, like that which makes the text."""
        self._detokenizer, self._bytes_of = detokenizer, bytes_of
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished: int | None = None  # the place of a character that lacks bytes

    def add(self, token: int) -> TokenSpan:
        """A token that is skipped gets an empty span."""
        spelling, characters = self._bytes_of(token), self._detokenizer.characters
        start = len(characters)
        self._detokenizer.add(token)
        if is_text(spelling) and len(characters) == start:
            place = start if self._unfinished is None else self._unfinished
            return TokenSpan(place, place)
        if self._unfinished is not None and _continues_a_character(spelling):
            start = self._unfinished
        self._utf8.decode(spelling)
        lacks_bytes, _ = self._utf8.getstate()
        # An unfinished character shows as one U+FFFD, or as one for each of its tokens.
        self._unfinished = max(start, self._detokenizer.ready) if lacks_bytes else None
        end = len(characters) if self._unfinished is None else self._unfinished + 1
        return TokenSpan(start, end, None if is_text(spelling) else spelling)


def encoded_spans(
    tokenizer: HfTokenizer, text: str, tokens: Sequence[int], bytes_of: BytesOf
) -> list[TokenSpan]:
    """For `tokens` that `text` was encoded to, which may not decode to it again.

    A tokenizer may add special tokens and a leading space, normalise, and have unknown tokens.
    """
    data = text.encode()
    starts = [0, *itertools.accumulate(len(character.encode()) for character in text)]
    spans: list[TokenSpan] = []
    place = 0  # in bytes
    for token, own_end in zip(tokens, _own_ends(tokenizer, text, tokens), strict=True):
        spelling = bytes_of(token)
        fits = (
            one for one in (spelling, spelling.removeprefix(b" ")) if data.startswith(one, place)
        )
        share = next(fits, None)
        if share is None:  # go by the tokenizer's offsets, which are coarser
            share = data[place : starts[own_end]]
        if len(spans) == len(tokens) - 1:  # the last takes what the tokenizer has dropped
            share = data[place:]
        first, place = bisect.bisect_right(starts, place) - 1, place + len(share)
        last = bisect.bisect_left(starts, place) if share else first
        spans.append(TokenSpan(first, last, None if is_text(share) else share))
    return spans


def is_text(spelling: bytes) -> bool:
    with contextlib.suppress(UnicodeDecodeError):
        spelling.decode()
        return True
    return False


def _own_ends(tokenizer: HfTokenizer, text: str, tokens: Sequence[int]) -> list[int]:
    """Where the tokenizer says that each ends in `text`; 0 where it doesn't say."""
    if getattr(tokenizer, "is_fast", False):
        for adds in True, False:
            encoded = tokenizer(
                text, add_special_tokens=adds, return_offsets_mapping=True, verbose=False
            )
            if encoded["input_ids"] == list(tokens):
                return [end for _, end in encoded["offset_mapping"]]
    return [0] * len(tokens)


def _continues_a_character(spelling: bytes) -> bool:
    return bool(spelling) and spelling[0] >> 6 == 0b10
