"""A pattern or a schema, checked and in llguidance's form."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from jspec._types import JsonObject
from jspec.grammar import limits

# As `json.dumps` writes. With free whitespace, little is forced and a small model may never stop.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def import_llguidance() -> ModuleType:
    try:
        import llguidance
        import llguidance.hf
    except ImportError:
        raise ImportError(
            'regex and json_schema need llguidance: install jspec with the extra "grammar"'
        ) from None
    return llguidance


@dataclasses.dataclass(frozen=True)
class Grammar:
    """A grammar that llguidance has validated."""

    source: str

    @classmethod
    def from_regex(cls, pattern: str | re.Pattern[str]) -> "Grammar":
        if isinstance(pattern, re.Pattern):
            if pattern.flags != re.compile(pattern.pattern).flags:
                raise ValueError("regex takes its flags inside the pattern, such as (?i)")
            pattern = pattern.pattern
        if not isinstance(pattern, str):
            raise TypeError(f"regex must be a string, got {pattern!r:.60}")
        limits.check_regex("regex", pattern)
        return cls._checked("regex", import_llguidance().LLMatcher.grammar_from_regex(pattern))

    @classmethod
    def from_json_schema(cls, schema: Any) -> "Grammar":
        """From a dict, its JSON text, or a Pydantic model. A `Grammar` is taken as it is."""
        if isinstance(schema, Grammar):
            return schema
        if hasattr(schema, "model_json_schema"):
            schema = _closed(schema.model_json_schema())
        if isinstance(schema, str):
            limits.check_size("json_schema", schema)
        try:
            schema = json.loads(schema) if isinstance(schema, str) else schema
            text = json.dumps(dict(schema)) if isinstance(schema, Mapping) else None
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"json_schema is not valid JSON: {error}") from None
        if text is None:
            raise TypeError(f"json_schema must be a JSON object, got {schema!r:.60}")
        return cls._from_schema_text(text)

    @classmethod
    def from_lark(cls, argument: str, rules: str) -> "Grammar":
        """For rules that jspec has written. Only their `lark_json` and `lark_regex` have limits."""
        limits.check_size(argument, rules)
        return cls._checked(argument, import_llguidance().LLMatcher.grammar_from_lark(rules))

    @classmethod
    @functools.lru_cache(maxsize=16)  # prompts often have equal ones
    def _from_schema_text(cls, text: str) -> "Grammar":
        limits.check_size("json_schema", text)
        limits.check_schema(json.loads(text))
        source = import_llguidance().LLMatcher.grammar_from_json_schema(text, defaults=_JSON_STYLE)
        return cls._checked("json_schema", source)

    @classmethod
    @functools.lru_cache(maxsize=16)
    def _checked(cls, argument: str, source: str) -> "Grammar":
        # A warning means that part of a schema would be ignored.
        _, faults = import_llguidance().LLMatcher.validate_grammar_with_warnings(source)
        if faults:
            raise ValueError(f"{argument} can't be used: {summary(faults[0])}")
        return cls(source)


def lark_json(schema: JsonObject) -> str:
    """An expression for `Grammar.from_lark`."""
    Grammar.from_json_schema(schema)
    return f"%json {json.dumps({'x-guidance': _JSON_STYLE} | schema)}"


def lark_regex(pattern: str) -> str:
    """An expression for `Grammar.from_lark`."""
    Grammar.from_regex(pattern)
    return f"/{import_llguidance().regex_to_lark(pattern, '')}/"


def summary(message: str) -> str:
    return " ".join(message.split())[:300]


def _closed(schema: JsonObject) -> JsonObject:
    """A class has only its fields, unless it says that it allows more."""
    for one in schema, *schema.get("$defs", {}).values():
        if "properties" in one:
            one.setdefault("additionalProperties", False)
    return schema
