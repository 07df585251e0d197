"""Who may use the server: clients with a key, and no web page that hasn't been listed."""

import ipaddress
import json
import secrets
from collections.abc import Collection, Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from jspec.server.errors import ApiError, error_response

_ANY = "*"
_KEY_NUMBER = "jspec.key_number"  # in a request's scope, if the server has several keys


def guards(
    api_key: str | Sequence[str] | None, origins: str | Sequence[str], hosts: str | Sequence[str]
) -> list[Middleware]:
    """Outermost first. A browser asks whether it may call before it sends its key."""
    allowed_origins = [origin.lower().rstrip("/") for origin in _listed(origins)]
    for origin in allowed_origins:
        if origin != _ANY and not origin.partition("://")[2]:
            raise ValueError(f"an origin is like https://example.com, or *; got {origin!r}")
    allowed_hosts = {_name_in(host) for host in _listed(hosts)}
    middleware = [
        Middleware(RefuseWebPages, origins=allowed_origins, hosts=allowed_hosts),
        Middleware(CORSMiddleware, allowed_origins, allow_methods=[_ANY], allow_headers=[_ANY]),
    ]
    if api_key is not None:
        middleware.append(Middleware(RequireApiKey, keys=checked_keys(api_key)))
    return middleware


def checked_keys(api_key: str | Sequence[str]) -> list[str]:
    keys = _listed(api_key)
    if not (keys and all(key.strip() for key in keys)):
        raise ValueError("the API key is empty")
    return keys


def cache_salt_of(request: Request, own: str | None) -> str | None:
    """The request's `own` salt, within its key. No client can spell out another's."""
    number = request.scope.get(_KEY_NUMBER)
    return own if number is None else json.dumps([number, own])


class _Guard:
    """ASGI middleware that guards every path, unknown ones included."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        await (error_response(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        raise NotImplementedError


class RequireApiKey(_Guard):
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        super().__init__(app)
        self._keys = [key.encode() for key in keys]

    def _refusal(self, scope: Scope) -> ApiError | None:
        if scope["path"] in ("/health", scope.get("root_path", "") + "/health"):
            return None
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = [secrets.compare_digest(given.encode("latin-1"), key) for key in self._keys]
        if scheme.lower() != "bearer" or not any(matches):
            return ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        if len(self._keys) > 1:
            scope[_KEY_NUMBER] = matches.index(True)
        return None


class RefuseWebPages(_Guard):
    """Any page that the user visits can post to loopback, or point a name of its own at it.

    The first shows in `Origin`, and the second in `Host`. A page's GET, as for a picture, may have
    no `Origin`, and shows only in `Sec-Fetch-Site`.
    """

    def __init__(self, app: ASGIApp, origins: Collection[str], hosts: Collection[str]) -> None:
        super().__init__(app)
        self._origins, self._hosts = origins, hosts

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers, address = Headers(scope=scope), (scope.get("server") or [""])[0]
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin", "").lower()
        is_own_host = self._is_own(_name_in(host))
        if is_loopback(address) and not is_own_host:
            message = f"this server isn't {host!r:.200}: behind a proxy, give it --allowed-host"
            return ApiError(403, message, code="host_not_allowed")
        if not origin and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            origin = "null"  # as browsers name one that they don't disclose
        is_own_origin = is_own_host and origin.partition("://")[2] == host
        if origin and not (is_own_origin or origin in self._origins or _ANY in self._origins):
            message = f"pages from {origin!r:.200} may not use this server: see --allowed-origin"
            return ApiError(403, message, code="origin_not_allowed")
        return None

    def _is_own(self, name: str) -> bool:
        is_local = name in ("localhost", "0.0.0.0", "::") or is_loopback(name)
        return is_local or name in self._hosts or _ANY in self._hosts


def is_loopback(address: str) -> bool:
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:  # a name, or the path of a Unix socket
        return False
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def _name_in(host: str) -> str:
    """Without its port or brackets."""
    try:
        return urlsplit(f"//{host}").hostname or host
    except ValueError:
        return host


def _listed(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)
