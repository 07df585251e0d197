"""The grammar of a chat's answer: perhaps a thought, and then content or tool calls."""

import json

from jspec._types import JsonObject
from jspec.grammar import Grammar
from jspec.grammar.source import lark_json, lark_regex
from jspec.server.bodies import Function
from jspec.server.formats import AnswerFormat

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
        constraint: the `regex` or `json_schema` of the content, if it has either.
        functions: those that it may call.
    """
    rules = [r"TEXT: /(.|\n)*/", r"GAP: /\n{1,2}/"]
    answers = []
    if functions:
        assert form.calls is not None and form.calls.spelling is not None
        spelling, separator = form.calls.spelling, form.calls.separator
        each = [
            f"{_literal(spelling.before_name + one.name + spelling.after_name)} "
            f"{lark_json(_arguments_of(one, must_call))} {_literal(spelling.closing)}"
            for one in functions
        ]
        more = ""
        if may_call_several and separator is not None:
            more = f"({_literal(separator + spelling.opening)} call)*"
        rules += [f"call: {' | '.join(each)}", f"calls: call {more}"]
        if must_call or constraint:
            answers.append(f"{_literal(spelling.opening)} calls")
        elif spelling.opening:
            rules.append(f"text_and_opening[lazy]: TEXT {_literal(spelling.opening)}")
            answers += ["TEXT", "text_and_opening calls"]
        else:  # with no marker, a call is whatever begins as JSON does
            answers += [r"/[^{](.|\n)*/", "calls"]
    if "json_schema" in constraint and not must_call:
        answers.append(lark_json(constraint["json_schema"]))
    if "regex" in constraint and not must_call:
        answers.append(lark_regex(constraint["regex"]))

    thought = ""
    is_free_text = not (must_call or constraint)  # which takes in a thought by itself
    if form.thought and not is_free_text:
        rules.append(f"rest_of_thought[lazy]: TEXT {_literal(form.thought.closing)}")
        thought = "rest_of_thought GAP?"
        thought = thought if is_thinking else f"({_literal(form.thought.opening)} {thought})?"
    rules += [f"answer: {' | '.join(answers)}", f"start: {thought} answer"]
    return Grammar.from_lark("the schema", "\n".join(rules))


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


def _literal(text: str) -> str:
    return json.dumps(text) if text else ""
