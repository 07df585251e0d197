"""Reads a value as models write it: in JSON, in Python's spelling of that, or in Gemma 4's.

A JSON library could neither wait for more text, nor tell text that is cut off from wrong text.
"""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable

from jspec._internal._types import Json
from jspec.server.parsing.cursor import Cursor, Mismatch, T, Waits

GEMMA_QUOTE = '<|"|>'  # between two of which nothing is escaped
QUOTES = GEMMA_QUOTE, '"', "'"

Write = Callable[[str], None]  # takes the JSON of what is being read, piece by piece

_OPENINGS = *QUOTES, "{", "["
_CONSTANTS = {"true": True, "false": False, "null": None}
_CONSTANTS |= {"True": True, "False": False, "None": None}
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_UP_TO_COLON = re.compile(r'[^:{}"\n]*')
_HIGH_SURROGATE = re.compile("[dD][89abAB]")
_MOST_LEVELS = 64


@dataclasses.dataclass(frozen=True)
class Number:
    """As it was written, since a float would round it."""

    text: str


def json_of(value: Json) -> str:
    """As `json.dumps` writes it."""
    if isinstance(value, Number):
        return value.text
    if isinstance(value, list):
        return f"[{', '.join(map(json_of, value))}]"
    if isinstance(value, dict):
        members = (f"{json_of(key)}: {json_of(item)}" for key, item in value.items())
        return f"{{{', '.join(members)}}}"
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace").decode()  # half a surrogate pair stays escaped


def inside_quotes(text: str) -> str:
    """A part of a string, as `json_of` writes it."""
    return json_of(text)[1:-1]


def discard(piece: str) -> None:
    """A `Write` for what nobody follows."""


def whole_value(text: str) -> Json:
    """Raises a `Mismatch` unless all of `text` is one value."""
    cursor = Cursor(text.strip(), is_final=True)
    try:
        next(read_value(cursor))
    except StopIteration as done:  # at once, since there is nothing to wait for
        if cursor.place == len(cursor.text):
            return done.value
    raise Mismatch


def read_value(cursor: Cursor, level: int = 0, write: Write = discard) -> Waits[Json]:
    if level > _MOST_LEVELS:
        raise Mismatch
    yield from cursor.skip_space()
    opening = yield from cursor.takes(*_OPENINGS)
    if opening is None:
        write(json_of(scalar := (yield from _scalar(cursor))))
        return scalar
    if opening in QUOTES:
        return (yield from _string(cursor, opening, write))
    closing, read_item = ("}", _member) if opening == "{" else ("]", read_value)
    write(opening)
    items = yield from read_items(
        cursor, closing, lambda: read_item(cursor, level + 1, write), write
    )
    write(closing)
    return dict(items) if opening == "{" else items


def read_items(
    cursor: Cursor, closing: str, read_item: Callable[[], Waits[T]], write: Write = discard
) -> Waits[list[T]]:
    """What commas separate, up to and with `closing`. It writes only the commas."""
    items: list[T] = []
    while True:
        yield from cursor.skip_space()
        if (yield from cursor.takes(closing)):
            return items
        if items:
            write(", ")
        items.append((yield from read_item()))
        if (yield from cursor.expect(",", closing)) == closing:
            return items


def read_key(cursor: Cursor) -> Waits[str]:
    """Of an object's member, and the colon after it."""
    if not (quote := (yield from cursor.takes(*QUOTES))):
        return (yield from _bare_key(cursor))
    key = yield from _string(cursor, quote, discard)
    yield from cursor.expect(":")
    return key


def _member(cursor: Cursor, level: int, write: Write) -> Waits[Json]:
    key = yield from read_key(cursor)
    write(f"{json_of(key)}: ")
    return key, (yield from read_value(cursor, level, write))


def _bare_key(cursor: Cursor) -> Waits[str]:
    """Gemma quotes no key, not even `dc:title`. It ends at the colon that a value follows."""
    start = cursor.place
    while True:
        yield from cursor.take_run(_UP_TO_COLON)
        yield from cursor.expect(":")
        if (yield from cursor.is_before(_start_of_value(cursor))):
            return cursor.text[start : cursor.place - 1].rstrip()


def _start_of_value(cursor: Cursor) -> Waits[str]:
    yield from cursor.skip_space()
    if opening := (yield from cursor.takes(*_OPENINGS)):
        return opening
    yield from _scalar(cursor)
    return (yield from cursor.expect(",", "}"))


def _scalar(cursor: Cursor) -> Waits[Json]:
    word = yield from cursor.take_run(_WORD)
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    if not _NUMBER.fullmatch(word):
        raise Mismatch
    return Number(word)


def _string(cursor: Cursor, quote: str, write: Write) -> Waits[str]:
    """After its opening `quote`."""
    pieces, read_piece = [], _unescaped_piece if quote == GEMMA_QUOTE else _piece
    write('"')
    while piece := (yield from read_piece(cursor, quote)):
        pieces.append(piece)
        write(inside_quotes(piece))
    write('"')
    return "".join(pieces)


def _piece(cursor: Cursor, quote: str) -> Waits[str]:
    """Of a string; empty at its end. Line breaks may stand as they are, since models write so."""
    if text := (yield from cursor.take_some(quote, "\\")):
        return text
    start = cursor.place
    if (yield from cursor.take(1)) == quote:
        return ""
    escaped = yield from cursor.take(1)
    if escaped == "'":  # which only Python escapes
        return escaped
    if escaped == "u":
        is_half = _HIGH_SURROGATE.match((yield from cursor.take(4)))
        if is_half and (yield from cursor.takes("\\u")):
            yield from cursor.take(4)
    with contextlib.suppress(ValueError):
        return json.loads(f'"{cursor.text[start : cursor.place]}"')
    raise Mismatch


def _unescaped_piece(cursor: Cursor, quote: str) -> Waits[str]:
    """The string ends at the quote after which a value or key can end."""
    if text := (yield from cursor.take_some(quote)):
        return text
    yield from cursor.take(len(quote))
    return "" if (yield from cursor.is_before(cursor.expect(*",:]}"))) else quote
