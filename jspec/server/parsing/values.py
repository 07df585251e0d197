"""Reads a value as models write it: in JSON, in Python's spelling of that, or in Gemma 4's.

A JSON library could neither wait for more text, nor tell text that is cut off from wrong text.
"""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable

from jspec._types import Json, JsonObject
from jspec.server.parsing.cursor import Cursor, Mismatch, T, Waits

GEMMA_QUOTE = '<|"|>'  # between two of which nothing is escaped

_OPENINGS = GEMMA_QUOTE, '"', "'", "{", "["
_CONSTANTS = {"true": True, "false": False, "null": None}
_CONSTANTS |= {"True": True, "False": False, "None": None}
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_UP_TO_COLON = re.compile(r'[^:{}"\n]*')
_ESCAPE_OR_QUOTE = re.compile(r'\\.|"')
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


def whole_value(text: str) -> Json:
    """Raises a `Mismatch` unless all of `text` is one value."""
    cursor = Cursor(text.strip(), is_final=True)
    try:
        next(read_value(cursor))
    except StopIteration as done:  # at once, since there is nothing to wait for
        if cursor.place == len(cursor.text):
            return done.value
    raise Mismatch


def read_value(cursor: Cursor, level: int = 0) -> Waits[Json]:
    if level > _MOST_LEVELS:
        raise Mismatch
    yield from cursor.skip_space()
    opening = yield from cursor.takes(*_OPENINGS)
    if opening == "{":
        return dict((yield from read_items(cursor, "}", lambda: _member(cursor, level + 1))))
    if opening == "[":
        return (yield from read_items(cursor, "]", lambda: read_value(cursor, level + 1)))
    return (yield from _string(cursor, opening) if opening else _scalar(cursor))


def read_object(cursor: Cursor) -> Waits[JsonObject]:
    yield from cursor.skip_space()
    if not (yield from cursor.sees("{")):
        raise Mismatch
    return (yield from read_value(cursor))


def read_items(cursor: Cursor, closing: str, read_item: Callable[[], Waits[T]]) -> Waits[list[T]]:
    """What commas separate, up to and with `closing`."""
    items: list[T] = []
    while True:
        yield from cursor.skip_space()
        if (yield from cursor.takes(closing)):
            return items
        items.append((yield from read_item()))
        if (yield from cursor.expect(",", closing)) == closing:
            return items


def _member(cursor: Cursor, level: int) -> Waits[tuple[str, Json]]:
    if quote := (yield from cursor.takes(GEMMA_QUOTE, '"', "'")):
        key = yield from _string(cursor, quote)
        yield from cursor.expect(":")
    else:
        key = yield from _bare_key(cursor)
    return key, (yield from read_value(cursor, level))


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


def _string(cursor: Cursor, quote: str) -> Waits[str]:
    """After its opening `quote`."""
    if quote == GEMMA_QUOTE:
        return (yield from _unescaped_string(cursor))
    start = cursor.place
    while (yield from cursor.skip_to(quote, "\\")) != quote:
        cursor.place += 1
        yield from cursor.takes(quote, "\\")
    body = _ESCAPE_OR_QUOTE.sub(_in_json, cursor.text[start : cursor.place])
    cursor.place += 1
    with contextlib.suppress(ValueError):
        # Not strict, since models write line breaks as they are.
        return json.loads(f'"{body}"', strict=False)
    raise Mismatch


def _in_json(escape_or_quote: re.Match[str]) -> str:
    """Python's strings differ from JSON's in the quote that they escape."""
    return {"\\'": "'", '"': '\\"'}.get(escape_or_quote[0], escape_or_quote[0])


def _unescaped_string(cursor: Cursor) -> Waits[str]:
    """It ends at the quote after which a value or key can end."""
    start = cursor.place
    while True:
        yield from cursor.skip_to(GEMMA_QUOTE)
        end = cursor.place
        cursor.place += len(GEMMA_QUOTE)
        if (yield from cursor.is_before(cursor.expect(*",:]}"))):
            return cursor.text[start:end]
