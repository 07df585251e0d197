"""How each family of models writes its thoughts and its tool calls.

Fine-tunes borrow formats across architectures, so the chat template tells which one a model has.
"""

import dataclasses
import re
from typing import NamedTuple

from jspec._types import JsonObject


class Markers(NamedTuple):
    opening: str
    closing: str


class Spelling(NamedTuple):
    """A call with its arguments in JSON: opening, before_name, name, after_name, JSON, closing."""

    opening: str
    before_name: str
    after_name: str
    closing: str

    def of(self, name: str, arguments: str) -> str:
        return f"{self.opening}{self.before_name}{name}{self.after_name}{arguments}{self.closing}"


@dataclasses.dataclass(frozen=True)
class CallFormat:
    """
    Attributes:
        sign: text that a chat template has if its model calls tools in this way.
        field: how to read a call, as a field of one of transformers' response templates.
        spelling: what a grammar makes it write. None if `field` can't read arguments in JSON.
        separator: between two calls; None if a turn has only one.
        whole: a pattern for all of a call, where `field` would skip what it can't read.
    """

    sign: str
    field: JsonObject
    spelling: Spelling | None
    separator: str | None = ""
    whole: str | None = None


_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
_WHOLE = {"function": "{content}"}

# Qwen2.5, Qwen3 and SmolLM3
HERMES = CallFormat(
    "<tool_call>",
    {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "transform": _WHOLE},
    Spelling("<tool_call>", '\n{"name": "', '", "arguments": ', "}\n</tool_call>"),
    separator="\n",
)
# Qwen3.5 and Qwen3-Coder
XML = CallFormat(
    "<function=",
    {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^<>\s]+)>",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
        },
        "transform": _NAMED,
    },
    spelling=None,
    whole=r"<tool_call>\s*<function=[^>]+>(?>\s*<parameter=[^<>\n]+>.*?</parameter>)*"
    r"\s*</function>\s*</tool_call>",
)
GEMMA4 = CallFormat(
    "<|tool_call>",
    {
        "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)(?=\{)",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        "transform": _NAMED,
    },
    Spelling("<|tool_call>", "call:", "", "<tool_call|>"),
)
# Ministral 3, and Mistral Small from 3.2
MISTRAL = CallFormat(
    "[ARGS]",
    {
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "content": "json",
        "transform": _NAMED,
    },
    Spelling("[TOOL_CALLS]", "", "[ARGS]", ""),
)
# Earlier Mistrals, whose calls are one JSON array
MISTRAL_LIST = CallFormat(
    "[TOOL_CALLS]",
    {"open": "[TOOL_CALLS]", "content": "json", "transform": _WHOLE},
    Spelling("[TOOL_CALLS]", '[{"name": "', '", "arguments": ', "}]"),
    separator=None,
)
# Llama 3.1 to 3.3, whose call is the whole answer
LLAMA = CallFormat(
    "Environment: ipython",
    {
        "open_pattern": r'\A\s{0,9}(?:<\|python_tag\|>\s?)?(?=\{\s*"(?:name|type)")',
        "content": "json",
        "transform": _WHOLE,
    },
    Spelling("", '{"name": "', '", "parameters": ', "}"),
    separator=None,
)

_CALL_FORMATS = XML, HERMES, GEMMA4, MISTRAL, MISTRAL_LIST, LLAMA  # the first that fits
_THOUGHTS = (
    Markers("<think>", "</think>"),
    Markers("<|channel>thought", "<channel|>"),
    Markers("[THINK]", "[/THINK]"),
)


@dataclasses.dataclass(frozen=True)
class AnswerFormat:
    """None stands for what a model doesn't write, or what a request doesn't allow."""

    thought: Markers | None = None
    calls: CallFormat | None = None

    @classmethod
    def of(cls, chat_template: str) -> "AnswerFormat":
        return cls(
            next((one for one in _THOUGHTS if one.closing in chat_template), None),
            next((one for one in _CALL_FORMATS if one.sign in chat_template), None),
        )

    def response_template(self) -> JsonObject | None:
        if not (self.thought or self.calls):
            return None
        fields: JsonObject = {"content": {}}
        if self.thought:
            at_the_start = rf"\A\s{{0,9}}{re.escape(self.thought.opening)}"
            fields["thinking"] = {"open_pattern": at_the_start, "close": self.thought.closing}
        if self.calls:
            fields["tool_calls"] = self.calls.field | {"repeats": True}
        return {"start_anchor_pattern": r"\A", "fields": fields}
