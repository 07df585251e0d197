"""The check of an API key."""

import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from jspec.server.errors import ApiError, error_response


class RequireApiKey:
    """ASGI middleware that guards every path but `/health`, unknown ones included."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._is_allowed(scope):
            return await self._app(scope, receive, send)
        refusal = ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        await error_response(refusal)(scope, receive, send)

    def _is_allowed(self, scope: Scope) -> bool:
        if scope["path"] in ("/health", scope.get("root_path", "") + "/health"):
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(
            key.encode("latin-1"), self._key
        )
