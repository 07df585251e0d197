"""JSON as the server sends it."""

import json
from typing import Any

from starlette import responses


def json_bytes(content: Any) -> bytes:
    """In ASCII, since some clients split a stream at characters such as U+2028."""
    return json.dumps(content, allow_nan=False, separators=(",", ":")).encode()


class JSONResponse(responses.JSONResponse):
    def render(self, content: Any) -> bytes:
        return json_bytes(content)
