"""JSON as the server sends it. An iterator stands for a list whose items are made as it goes."""

import json
from collections.abc import Iterable, Iterator

from starlette import responses

from jspec._internal._types import Json

# In ASCII, since some clients split a stream at characters such as U+2028.
_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=list)
_AT_ONCE = 2**14  # numbers or strings of one list


def json_bytes(content: Json) -> bytes:
    return _ENCODER.encode(content).encode()


def large_json_bytes(content: Json) -> bytes:
    """The same, for a thread. One call of the encoder would hold the GIL from start to end."""
    return b"".join(_pieces(content))


class JSONResponse(responses.JSONResponse):
    def render(self, content: Json) -> bytes:
        return json_bytes(content)


def _pieces(content: Json) -> Iterator[bytes]:
    if isinstance(content, dict) and any(map(_may_be_large, content.values())):
        members = ([json_bytes(key) + b":", *_pieces(value)] for key, value in content.items())
        yield from _between(b"{", members, b"}")
    elif isinstance(content, Iterator):
        yield from _between(b"[", ([json_bytes(item)] for item in content), b"]")
    elif isinstance(content, list) and content and isinstance(content[-1], dict):
        yield from _between(b"[", map(_pieces, content), b"]")
    elif isinstance(content, list):
        parts = (content[start : start + _AT_ONCE] for start in range(0, len(content), _AT_ONCE))
        yield from _between(b"[", ([json_bytes(part)[1:-1]] for part in parts), b"]")
    else:
        yield json_bytes(content)


def _may_be_large(value: Json) -> bool:
    return not isinstance(value, float | int | str | None)


def _between(opening: bytes, items: Iterable[Iterable[bytes]], closing: bytes) -> Iterator[bytes]:
    yield opening
    for place, item in enumerate(items):
        if place:
            yield b","
        yield from item
    yield closing
