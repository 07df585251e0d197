"""The grammar of a chat's answer: perhaps a thought, and then content or tool calls."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jspec._internal._types import JsonObject
from jspec.grammar import Grammar
from jspec.grammar.source import (
    ANY_TEXT,
    lark_json,
    lark_literal,
    lark_regex,
    lark_rules,
    thought_rules,
)
from jspec.server.bodies import Function
from jspec.text.chat.formats import AnswerFormat, CallFormat

_EXPRESSIONS: dict[str, Callable[[Any], str]] = {
    "json_schema": lark_json,
    "regex": lark_regex,
    "grammar": lark_rules,
}
_ANY_ARGUMENTS = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def answer_grammar(
    form: AnswerFormat,
    *,
    is_thinking: bool,
    constraint: JsonObject,
    functions: list[Function],
    must_call: bool,
    may_call_several: bool,
) -> Grammar:
    """
    Args:
        is_thinking: whether the prompt has opened a thought.
        constraint: the `regex`, `json_schema` or `grammar` of the content, if it has one.
        functions: those that it may call.
    """
    rules = [r"SPACE: /\s*/"]
    calls = form.calls if functions else None
    is_free_text = not (must_call or constraint)
    answers = []
    if calls:
        rules += _call_rules(calls, functions, must_call, may_call_several)
        openings = " | ".join(map(lark_literal, [calls.opening, *calls.other_openings]))
        if not is_free_text:
            answers.append(f"({openings}) calls" if openings else "calls")
        elif calls.opening:
            rules.append(f"text_and_opening[lazy]: FREE_TEXT ({openings})")
            answers += ["FREE_TEXT", "text_and_opening calls"]
        else:  # with no marker, a call is whatever begins as JSON does
            rules.append('PROSE: FREE_TEXT & ~(SPACE "{" TEXT)')
            answers += ["PROSE", "calls"]
    if not must_call:
        answers += [_EXPRESSIONS[kind](given) for kind, given in constraint.items()]
    rules.append(f"answer: {' | '.join(answers)}")
    if form.thought is None:
        return _grammar([*rules, ANY_TEXT, "FREE_TEXT: TEXT", "start: answer"])

    opening = "" if is_thinking else form.thought.opening
    starts = ["thought GAP? answer"] if is_thinking else ["thought GAP? answer", "answer"]
    rules += thought_rules(opening, form.thought.closing)
    rules.append(f"FREE_TEXT: TEXT & ~({lark_literal(form.thought.opening)} TEXT)")
    start_of_call = ""
    if calls and calls.opening and (must_call or is_free_text):
        # A call ends the thought. All that precedes its name is more than a mere mention has.
        start_of_call = calls.up_to_name
        up_to_name = f"{lark_literal(opening)} TEXT {lark_literal(start_of_call)}"
        rules.append(f"thought_and_opening[lazy]: {up_to_name}")
        starts.append("thought_and_opening calls_from_name")
    return _grammar([*rules, f"start: {' | '.join(starts)}"], start_of_call)


def _call_rules(
    form: CallFormat, functions: list[Function], must_call: bool, may_call_several: bool
) -> list[str]:
    """`calls` follows the format's opening, and `calls_from_name` all before the first name."""
    each = [
        f"{lark_literal(one.name + form.after_name)} {lark_json(_arguments_of(one, must_call))} "
        + lark_literal(form.after_arguments)
        for one in functions
    ]
    more = ""
    if may_call_several and form.separator is not None:
        more = f"({lark_literal(form.separator + form.before_name)} call)*"
    left, right = form.brackets
    space = '" "?' if left else ""  # as a SentencePiece model writes it
    return [
        f"call: {' | '.join(each)}",
        f"calls_from_name: call {more} {lark_literal(right)}",
        f"calls: {space} {lark_literal(left + form.before_name)} calls_from_name",
    ]


def _grammar(rules: list[str], start_of_call: str = "") -> Grammar:
    grammar = Grammar.from_lark("the schema", "\n".join(rules))
    return dataclasses.replace(grammar, has_thought=True, start_of_call=start_of_call)


def _arguments_of(function: Function, must_call: bool) -> JsonObject:
    """A tool that is not strict keeps its schema only if it must be called, and if it can."""
    if not (function.strict or must_call):
        return _ANY_ARGUMENTS
    schema = function.parameters or _NO_ARGUMENTS
    # Left open, an object would let a small model invent keys for ever.
    schema = {"additionalProperties": False} | schema if "properties" in schema else schema
    try:
        Grammar.from_json_schema(schema)
    except ValueError as error:
        if function.strict:
            raise ValueError(f"the tool {function.name}: {error}") from None
        return _ANY_ARGUMENTS
    return schema
