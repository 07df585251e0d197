"""Some formats write every argument as text. transformers casts it, but only by a stated type."""

from jspec._types import Json, JsonObject
from jspec.server.bodies import Function

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_MOST_SCHEMAS = 32  # behind one argument, since references may go in circles


def with_plain_types(function: Function) -> JsonObject:
    """As a tool for the response parser, with the types behind references, unions and enums."""
    root = function.parameters or {}
    properties = root["properties"] if isinstance(root.get("properties"), dict) else {}
    typed = {name: {"type": _types_of(schema, root)} for name, schema in properties.items()}
    return {"name": function.name, "parameters": {"properties": typed}}


def _types_of(argument: Json, root: JsonObject) -> list[Json]:
    types, schemas = [], [argument]
    for schema in schemas:
        if not isinstance(schema, dict) or len(schemas) > _MOST_SCHEMAS:
            continue
        types += _as_list(schema.get("type"))
        types += [_JSON_TYPES.get(type(value)) for value in _as_list(schema.get("enum"))]
        schemas += [one for key in ("anyOf", "oneOf", "allOf") for one in _as_list(schema.get(key))]
        *_, section, name = f"/{schema.get('$ref')}".split("/")
        if isinstance(root.get(section), dict):
            schemas.append(root[section].get(name))
    return types


def _as_list(value: Json) -> list[Json]:
    return value if isinstance(value, list) else [] if value is None else [value]
