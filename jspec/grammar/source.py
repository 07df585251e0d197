"""A pattern, a schema or a grammar, checked and in llguidance's form."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from jspec._internal._types import JsonObject
from jspec.grammar import limits

ANY_TEXT = r"TEXT: /(.|\n)*/"  # a rule of Lark

# llguidance's own test takes time quadratic in a run of blank lines, and holds the GIL.
_SIGN_OF_LARK = re.compile(r"^[^\S\n]*(%llguidance\b|start\s*:)", re.MULTILINE)

# As `json.dumps` writes. With free whitespace, little is forced and a small model may never stop.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def import_llguidance() -> ModuleType:
    try:
        import llguidance
        import llguidance.gbnf_to_lark
        import llguidance.hf
    except ImportError:
        raise ImportError(
            'regex, json_schema and grammar need llguidance: install jspec with the extra "grammar"'
        ) from None
    return llguidance


@dataclasses.dataclass(frozen=True)
class Grammar:
    """A grammar that llguidance has validated.

    Attributes:
        has_thought: whether it covers the thought before an answer too.
        start_of_call: the text, if any, with which a tool call ends that thought.
    """

    source: str
    has_thought: bool = False
    start_of_call: str = ""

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
        """From a dict, its JSON text, or a Pydantic model."""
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
    def from_rules(cls, rules: "str | Grammar") -> "Grammar":
        """From Lark or GBNF. A `Grammar` is taken as it is."""
        return rules if isinstance(rules, Grammar) else cls.from_lark("grammar", _as_lark(rules))

    @classmethod
    def from_lark(cls, argument: str, rules: str) -> "Grammar":
        """For rules that jspec has written. Only their `lark_json` and `lark_regex` have limits."""
        limits.check_size(argument, rules)
        return cls._checked(argument, import_llguidance().LLMatcher.grammar_from_lark(rules))

    def after_thought(self, opening: str, closing: str) -> "Grammar":
        """A thought may come first. With no `opening`, one is open already."""
        start = "thought GAP? @answer | @answer" if opening else "thought GAP? @answer"
        rules = "\n".join([f"start: {start}", *thought_rules(opening, closing)])
        is_lark = not self.source.startswith("{")
        (own,) = [{"lark_grammar": self.source}] if is_lark else json.loads(self.source)["grammars"]
        source = json.dumps({"grammars": [{"lark_grammar": rules}, own | {"name": "answer"}]})
        return dataclasses.replace(self._checked("the grammar", source), has_thought=True)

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


def lark_rules(rules: str) -> str:
    """An expression for `Grammar.from_lark`."""
    Grammar.from_lark("grammar", lark := _as_lark(rules))
    return f"%lark {{\n{lark}\n}}"


def lark_literal(text: str) -> str:
    return json.dumps(text) if text else ""


def thought_rules(opening: str, closing: str) -> list[str]:
    """They define `thought`, the `GAP` that may follow it, and any `TEXT`."""
    thought = f"thought[lazy]: {lark_literal(opening)} TEXT {lark_literal(closing)}"
    return [thought, r"GAP: /\n{1,2}/", ANY_TEXT]


def _as_lark(rules: str) -> str:
    if not isinstance(rules, str):
        raise TypeError(f"grammar must be a string, got {rules!r:.60}")
    converter = import_llguidance().gbnf_to_lark
    try:
        limits.check_grammar(rules)
        return rules if _SIGN_OF_LARK.search(rules) else converter.gbnf_to_lark(rules)
    except ValueError:
        raise
    except Exception as error:  # the converter raises plain Exceptions
        neither = 'grammar is neither Lark with a rule "start" nor GBNF with a rule "root"'
        raise ValueError(f"{neither}: {summary(str(error))}") from None


def summary(message: str) -> str:
    return " ".join(message.split())[:300]


def _closed(schema: JsonObject) -> JsonObject:
    """A class has only its fields, unless it says that it allows more."""
    for one in schema, *schema.get("$defs", {}).values():
        if "properties" in one:
            one.setdefault("additionalProperties", False)
    return schema
