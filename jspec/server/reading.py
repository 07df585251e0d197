"""From a request's bytes to its checked body, without holding up other clients."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pydantic
import pydantic_core
from starlette.requests import Request
from starlette.types import Scope

from jspec._internal._types import Json
from jspec.server import limits
from jspec.server.bodies import Body
from jspec.server.errors import ApiError

B = TypeVar("B", bound=Body)
_SMALL_BYTES = 2**12  # which are parsed sooner than a thread wakes
_LARGE_BYTES = 2**18  # which take a tenth of a second to tokenize
_IS_LARGE = "jspec.is_large"  # in a request's scope

# Just one, since every thread that parses takes a turn at the GIL before the event loop's next.
_large_bodies = ThreadPoolExecutor(1, "jspec-parse")


def is_large(scope: Scope) -> bool:
    """Whether the body that was read is enough work to keep others waiting."""
    return scope.get(_IS_LARGE, False)


async def read_body(request: Request, kind: type[B]) -> B:
    content = bytearray()
    _require_small(int(request.headers.get("content-length", 0)))
    async for chunk in request.stream():
        content += chunk
        _require_small(len(content))
    request.scope[_IS_LARGE] = len(content) > _LARGE_BYTES
    if len(content) < _SMALL_BYTES:
        return _parsed(content, kind)
    threads = _large_bodies if is_large(request.scope) else None
    return await asyncio.get_running_loop().run_in_executor(threads, _parsed, content, kind)


def read_query(request: Request, kind: type[B]) -> B:
    return _checked(dict(request.query_params), kind)


def _parsed(content: bytearray, kind: type[B]) -> B:
    _require_few_values(content)
    try:
        given = pydantic_core.from_json(content or b"{}", allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    return _checked(given, kind)


def _checked(given: Json, kind: type[B]) -> B:
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as error:
        raise _refusal(error, given) from None


def _require_small(size: int) -> None:
    if size > limits.MOST_BODY_BYTES:
        raise ApiError(413, f"the body is over the limit of {limits.MOST_BODY_BYTES >> 20} MiB")


def _require_few_values(content: bytearray) -> None:
    """The parser holds the GIL for each value that it makes, so even a thread would stall the rest.

    Strings count too, since some hold JSON that is parsed in its turn.
    """
    if content.count(b",") > limits.MOST_COMMAS:
        raise ApiError(413, f"the body has more than {limits.MOST_COMMAS:,} items or commas")
    if sum(map(content.count, b"[{:")) > limits.MOST_NESTINGS:
        message = f"the body has more than {limits.MOST_NESTINGS:,} opening brackets and colons"
        raise ApiError(413, message)


def _refusal(error: pydantic.ValidationError, given: Json) -> ApiError:
    """Pydantic reports an error for each member of a union. The deepest is the most useful."""
    faults = error.errors(include_url=False, include_input=False)
    path, fault = max(
        ((_path(one, given), one) for one in faults),
        key=lambda found: (len(found[0]), not found[1]["type"].endswith("_type")),
    )
    param = ".".join(path)[:200] or None
    if fault["type"] == "extra_forbidden":
        return ApiError(400, f"{param} is not supported", param, "unsupported_parameter")
    return ApiError(400, f"{param or 'the body'}: {fault['msg']}", param)


def _path(fault: pydantic_core.ErrorDetails, given: Json) -> list[str]:
    """Its place in the body, without the names that Pydantic gives to a union's members."""
    path = []
    for part in fault["loc"]:
        is_key = isinstance(given, dict) and part in given
        if is_key or (isinstance(given, list) and isinstance(part, int)):
            path.append(str(part))
            given = given[part]
    name = str(fault["loc"][-1]) if fault["type"] == "missing" else None
    return [*path, name] if name and name not in path[-1:] else path
