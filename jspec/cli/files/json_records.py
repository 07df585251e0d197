"""Finds the records in JSON Lines or a JSON array, with the line that each starts on."""

import json
import re
from collections.abc import Iterator

from jspec._internal._types import Json

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[\s\ufeff]*")
_FIRST_RECORD = re.compile(r'\s*(\[\s*)?\{\s*"|\s*\[\s*"')


def looks_like_json(text: str) -> bool:
    """Broken JSON counts too, so that it is reported. A sentence that starts with JSON doesn't."""
    if not _FIRST_RECORD.match(text):
        return False
    try:
        _, end = _DECODER.raw_decode(text, len(text) - len(text.lstrip()))
    except (ValueError, RecursionError):
        return True
    rest_of_line = text[end:].partition("\n")[0].strip()
    return rest_of_line in ("", ",") or rest_of_line.startswith(("{", "[", '"', ",{", ", {"))


def json_records(text: str, name: str) -> Iterator[tuple[int, Json]]:
    """The JSON values in `text`, or in the array that it holds, with their line numbers."""
    line, at = 1, 0

    def move_to(place: int) -> None:
        nonlocal line, at
        blank = _SPACE.match(text, place)
        assert blank is not None
        line, at = line + text.count("\n", at, blank.end()), blank.end()

    def expect(character: str) -> None:
        if not text.startswith(character, at):
            raise ValueError(f"{name}, line {line}: not valid JSON: expected {character!r}")
        move_to(at + 1)

    move_to(0)
    if in_array := text.startswith("[", at):
        expect("[")
    while at < len(text) and not (in_array and text[at] == "]"):
        try:
            record, end = _DECODER.raw_decode(text, at)
        except (json.JSONDecodeError, RecursionError) as error:
            reason = getattr(error, "msg", "nested too deeply")
            raise ValueError(f"{name}, line {line}: not valid JSON: {reason}") from None
        yield line, record
        move_to(end)
        if in_array and at < len(text) and text[at] != "]":
            expect(",")
    if in_array:
        expect("]")
    if at < len(text):
        raise ValueError(f"{name}, line {line}: not valid JSON: text after the array")
