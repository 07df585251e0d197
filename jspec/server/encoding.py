"""JSON as the server sends it."""

import json

from starlette import responses

from jspec._types import Json


def json_bytes(content: Json) -> bytes:
    """In ASCII, since some clients split a stream at characters such as U+2028."""
    return json.dumps(content, allow_nan=False, separators=(",", ":")).encode()


class JSONResponse(responses.JSONResponse):
    def render(self, content: Json) -> bytes:
        return json_bytes(content)
