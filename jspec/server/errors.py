"""Failures, in OpenAI's shape."""

import contextlib
import http
import logging
from collections.abc import Iterator

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from jspec._internal._memory import RequestTooLong
from jspec._internal._types import JsonObject
from jspec.server.encoding import JSONResponse
from jspec.text.results import GenerationError

logger = logging.getLogger("jspec")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(HTTPException):
    """`param` is the field of the request that is at fault."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, _HEADERS.get(status))
        self.param, self.code = param, code


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down")


def updates_not_allowed() -> ApiError:
    return ApiError(403, "start the server with --allow-weight-updates FOLDER for this")


def bad_logits() -> ApiError:
    return ApiError(500, "the model's logits were not finite, or every token was forbidden")


@contextlib.contextmanager
def blaming_the_client() -> Iterator[None]:
    """For the calls in which jspec checks a prompt or its settings."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ApiError(400, str(error)) from None


def as_http_error(error: Exception) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, RequestTooLong):
        return ApiError(
            400, str(error).replace("max_new_tokens", "max_tokens"), code="context_length_exceeded"
        )
    if isinstance(error, GenerationError):
        return bad_logits()
    logger.error("a request failed", exc_info=error)
    return ApiError(500, f"the server failed with {type(error).__name__}: its log has the cause")


def error_body(error: HTTPException) -> JsonObject:
    usual = "invalid_request_error" if error.status_code < 500 else "server_error"
    code = getattr(error, "code", None) or http.HTTPStatus(error.status_code).name.lower()
    details = {"type": _TYPES.get(error.status_code, usual), "param": getattr(error, "param", None)}
    return {"error": {"message": error.detail, **details, "code": code}}


def error_response(error: Exception) -> Response:
    failure = as_http_error(error)
    return JSONResponse(error_body(failure), failure.status_code, failure.headers)


async def handle_error(request: Request, error: Exception) -> Response:
    return error_response(error)
