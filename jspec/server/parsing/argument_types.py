"""Some formats write every argument as text. Its tool's schema says what that stands for."""

import contextlib
import decimal
import json
from collections.abc import Iterator

from jspec._internal._types import Json, JsonObject
from jspec.grammar.limits import resolved
from jspec.server.parsing.cursor import Mismatch
from jspec.server.parsing.values import Number, whole_value

_TYPE_NAMES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MOST_SCHEMAS = 1024  # behind one value
_MOST_EXACT = 2**53  # JavaScript rounds a larger integer


def typed_arguments(arguments: JsonObject, parameters: JsonObject, are_quoted: bool) -> JsonObject:
    return {
        key: typed_argument(value, key, parameters, are_quoted) if isinstance(value, str) else value
        for key, value in arguments.items()
    }


def typed_argument(text: str, key: str, parameters: JsonObject, is_quoted: bool = False) -> Json:
    """The value that `text` spells, if the schema allows that. Otherwise the text itself.

    Where a string is allowed too, it stays one if the model quoted it, or if the value wouldn't be
    written just so again: `02134` and `1.10` say more than their numbers do.
    """
    types, choices, is_untyped = _allowed(key, parameters)
    is_any_text_allowed = is_untyped or "string" in types
    if text in choices or (is_quoted and is_any_text_allowed):
        return text
    try:
        value = whole_value(text) if is_any_text_allowed else _loosely_spelled_value(text)
    except Mismatch:
        return text
    if isinstance(value, str):
        return text
    types |= {_TYPE_NAMES[type(choice)] for choice in choices}
    if is_any_text_allowed:
        is_allowed = is_untyped or bool(types & _types_that_take(value))
        return value if is_allowed and _is_exact(value, text) else text
    is_whole = isinstance(value, Number) and float(value.text).is_integer()  # such as 3.0
    return value if types & _types_that_take(value) or (is_whole and "integer" in types) else text


def is_always_text(key: str, parameters: JsonObject, is_quoted: bool) -> bool:
    """Whether `typed_argument` leaves any text as it is, so that its start can be passed on."""
    types, choices, is_untyped = _allowed(key, parameters)
    if is_quoted:
        return is_untyped or "string" in types
    return types == {"string"} and not (choices or is_untyped)


def argument_names(root: JsonObject) -> set[str]:
    owners = _alternatives([root], root)
    return {key for owner in owners for key in _as_object(owner.get("properties"))}


def _allowed(key: str, parameters: JsonObject) -> tuple[set[str], list[Json], bool]:
    """An argument's types, the single values that it may have besides, and whether any will do."""
    schemas = list(_schemas_of(key, parameters))
    choices = [choice for schema in schemas for choice in _choices(schema)]
    types = {name for schema in schemas for name in _types(schema)}
    return types, choices, not (types or choices) or {} in schemas


def _loosely_spelled_value(text: str) -> Json:
    """It also reads `007`, `.5` and `TRUE`."""
    with contextlib.suppress(Mismatch):
        return whole_value(text)
    with contextlib.suppress(ArithmeticError):
        text = str(decimal.Decimal(text))
    return whole_value(text.lower() if text.strip().isalpha() else text)


def _schemas_of(key: str, root: JsonObject) -> Iterator[JsonObject]:
    """All that say something about that argument."""
    owners = list(_alternatives([root], root))
    named = [_as_object(owner.get("properties")).get(key) for owner in owners]
    if not any(named):
        named = [owner.get("additionalProperties") for owner in owners]
    return _alternatives(named, root)


def _alternatives(schemas: list[Json], root: JsonObject) -> Iterator[JsonObject]:
    """`schemas`, and those behind their unions and references, which may go in circles."""
    waiting, seen = list(schemas), set[int]()
    while waiting and len(seen) < _MOST_SCHEMAS:
        schema = waiting.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            for union in "anyOf", "oneOf", "allOf":
                waiting += _as_list(schema.get(union))
            if isinstance(reference := schema.get("$ref"), str):
                waiting.append(resolved(root, reference))


def _choices(schema: JsonObject) -> list[Json]:
    return [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))


def _types(schema: JsonObject) -> list[str]:
    """Those of which it allows any value. `nullable` is how transformers marks an Optional."""
    names = [] if _choices(schema) else _as_list(schema.get("type"))
    known = [name for name in names if name in _TYPE_NAMES.values()]
    is_nullable = schema.get("nullable") and (known or _choices(schema))
    return [*known, "null"] if is_nullable else known


def _types_that_take(value: Json) -> set[str]:
    if not isinstance(value, Number):
        return {_TYPE_NAMES[type(value)]}
    return {"number", "integer"} if value.text.lstrip("-").isdecimal() else {"number"}


def _is_exact(value: Json, text: str) -> bool:
    """Whether a template would write `value` as `text`, but for the layout of JSON."""
    if text != text.strip():
        return False
    if isinstance(value, bool | None):
        return True
    try:
        as_clients_read_it = json.loads(text)
    except ValueError:  # it is only like JSON
        return False
    if isinstance(as_clients_read_it, int) and abs(as_clients_read_it) > _MOST_EXACT:
        return False
    return not isinstance(value, Number) or json.dumps(as_clients_read_it) == text


def _as_object(value: Json) -> JsonObject:
    return value if isinstance(value, dict) else {}


def _as_list(value: Json) -> list[Json]:
    return value if isinstance(value, list) else [] if value is None else [value]
