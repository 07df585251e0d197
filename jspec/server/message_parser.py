"""Splits an answer, as it arrives, into reasoning, content and tool calls."""

import json
import re
import secrets
import string
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser

from jspec._types import Json, JsonObject
from jspec.server.argument_types import with_plain_types
from jspec.server.bodies import Function
from jspec.server.formats import CallFormat

_TEXT_FIELDS = {
    "content": "content",
    "thinking": "reasoning_content",
    "reasoning": "reasoning_content",
    "reasoning_content": "reasoning_content",
}
_ID_LENGTH = 9  # Mistral's templates take no other


class Reading(NamedTuple):
    """How to read the answers to one request.

    Attributes:
        template: a response template of transformers, or None if all is content.
        prefix: what the prompt has already written of the answer.
        calls: the format that `template` was made from, if it has calls.
        is_continued: whether the answer goes on with a text that the client began.
    """

    template: JsonObject | None
    prefix: str
    functions: list[Function]
    calls: CallFormat | None = None
    is_continued: bool = False


class MessageParser:
    """A call that is cut short or malformed stays in the content, as the model wrote it.

    Line breaks after a marker, and whitespace before one, are the format's own and are left out.

    Attributes:
        calls: how many it has found.
    """

    def __init__(self, reading: Reading) -> None:
        self._reading, self._tools = reading, list(map(with_plain_types, reading.functions))
        self._parser = self._new_parser(reading.prefix) if reading.template else None
        self._unsettled = ""  # text that has become neither a field's text nor a call
        self._whitespace = ""  # held back until it is clear what follows
        self._gap = ""  # before a call, for any content that follows it
        has_markers = self._parser and self._parser.initial_events
        self._is_after_marker = bool(has_markers) and not reading.is_continued
        self._delta: JsonObject = {}
        self.calls = 0

    def feed(self, text: str) -> None:
        if self._parser is None:
            return self._append("content", text)
        # One character at a time, so that the result can't depend on how the text was cut up.
        for character in text:
            self._unsettled += character
            try:
                self._handle(self._parser.feed(character))
            except (KeyError, ValueError):
                self._settle_as_content()
                self._parser = self._new_parser(prefix="")
                self._parser.feed(".")  # so that it is past the start, where a thought may open

    def finish(self, is_cut_short: bool) -> None:
        if self._parser is not None:
            try:
                _, events = self._parser.finalize()
                self._handle([one for one in events if not (is_cut_short and _is_call(one))])
            except (KeyError, ValueError):
                pass
        self._settle_as_content()
        if not self._is_after_marker:
            self._append("content", self._whitespace)

    def take_delta(self) -> JsonObject:
        """What has been found since the last one."""
        delta, self._delta = self._delta, {}
        return delta

    def _new_parser(self, prefix: str) -> Any:
        return ResponseParser(self._reading.template, prefix=prefix, tools=self._tools)

    def _handle(self, events: list[JsonObject]) -> None:
        for event in events:
            kind, field = event["type"], _TEXT_FIELDS.get(event["field"])
            if kind == "region_chunk" and field:
                self._unsettled = self._unsettled.partition(event["text"])[2]
                self._add_text(field, event["text"])
            elif kind == "region_close" and _is_call(event):
                self._add_calls(event["value"])
            elif kind != "region_chunk" and field == "reasoning_content":
                self._unsettled, self._whitespace, self._is_after_marker = "", "", True

    def _add_calls(self, value: Json) -> None:
        functions, form = _functions_in(value), self._reading.calls
        if form and form.whole and not re.fullmatch(form.whole, self._unsettled, re.DOTALL):
            raise ValueError("part of the call would be lost")
        opening = form.spelling.opening if form and form.spelling else None
        names = {function.name for function in self._reading.functions}
        if opening == "" and any(function["name"] not in names for function in functions):
            raise ValueError("with no marker, this is just an answer in JSON")
        for function in functions:
            call = {"index": self.calls, "id": _new_id(), "type": "function", "function": function}
            self._delta.setdefault("tool_calls", []).append(call)
            self.calls += 1
        if not self._is_after_marker:
            self._gap = self._whitespace
        # The next call's opening may be what has ended this one.
        self._unsettled = opening if opening and self._unsettled.endswith(opening) else ""
        self._whitespace, self._is_after_marker = "", True

    def _settle_as_content(self) -> None:
        self._add_text("content", self._unsettled)
        self._unsettled = ""

    def _add_text(self, field: str, text: str) -> None:
        text = self._whitespace + text
        visible = text.rstrip()
        self._whitespace = text[len(visible) :]
        if visible:
            self._append(
                field, self._gap + visible.lstrip("\n") if self._is_after_marker else visible
            )
            self._gap, self._is_after_marker = "", False

    def _append(self, field: str, text: str) -> None:
        if text:
            self._delta[field] = self._delta.get(field, "") + text


def _is_call(event: JsonObject) -> bool:
    return event["field"] == "tool_calls"


def _functions_in(value: Json) -> list[JsonObject]:
    """In OpenAI's form. Raises a ValueError unless `value` is one call or a list of them."""
    if isinstance(value, list) and value:
        return [function for one in value for function in _functions_in(one)]
    if isinstance(value, dict) and isinstance(value.get("function"), dict | list):
        return _functions_in(value["function"])
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        raise ValueError("a call needs a name")
    if value.keys() - {"name", "arguments", "parameters", "type", "id"}:
        raise ValueError("this is some other object with a name")
    arguments = value.get("arguments", value.get("parameters"))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict | None):
        raise ValueError("a call's arguments are an object")
    text = json.dumps(arguments or {}, ensure_ascii=False, allow_nan=False)
    return [{"name": value["name"], "arguments": text}]


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
