"""Reads prompts from text lines, JSON Lines or a JSON array, however the file was saved."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[\s\ufeff]*")
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"|\s*\[\s*"')
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def read_prompts(name: str) -> list[Any]:
    """Each prompt as text, token ids or chat messages. "-" is standard input."""
    text = read_text(name)
    if Path(name).suffix.lower() in _JSON_SUFFIXES or _LOOKS_LIKE_JSON.match(text):
        prompts = [_prompt(record, f"{name}, line {line}") for line, record in _records(text, name)]
    else:
        prompts = [prompt for line in text.split("\n") if (prompt := line.strip().lstrip("\ufeff"))]
    if not prompts:
        raise ValueError(f"{name} holds no prompts")
    return prompts


def read_text(name: str) -> str:
    content = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
    encoding = json.detect_encoding(content)  # by BOM, or by the zero bytes of UTF-16 and UTF-32
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise ValueError(f"{name}, line {line}: not valid {encoding}; save it as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text).rstrip("\x1a")


def _records(text: str, name: str) -> Iterator[tuple[int, Any]]:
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


def _prompt(record: Any, where: str) -> Any:
    if isinstance(record, str):
        return record
    fields = record if isinstance(record, dict) else {}
    given = [key for key in ("prompt", "messages", "turns") if fields.get(key) is not None]
    if len(given) != 1:
        raise ValueError(f'{where}: a record needs one of "prompt", "messages" or "turns"')
    key, value = given[0], fields[given[0]]
    kinds = {type(item) for item in value} if isinstance(value, list) else set()
    if key == "turns" and kinds == {str}:
        return value[0]  # later turns answer a reply that doesn't exist yet
    if key != "turns" and kinds == {dict} and all({"role", "content"} <= m.keys() for m in value):
        return value
    if key == "prompt" and (isinstance(value, str) or kinds == {int}):
        return value
    expected = {
        "prompt": "text, token ids or chat messages",
        "messages": 'a list of objects with "role" and "content"',
        "turns": "a list of strings",
    }
    raise ValueError(f'{where}: "{key}" must be {expected[key]}')
