"""Splits an answer, as it arrives, into reasoning, content and tool calls."""

import json
import secrets
import string
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from jspec.server.bodies import JsonObject

_TEXT_FIELDS = {
    "content": "content",
    "thinking": "reasoning_content",
    "reasoning": "reasoning_content",
    "reasoning_content": "reasoning_content",
}
_ID_LENGTH = 9  # Mistral's templates take no other


class MessageParser:
    """A call that is cut short or malformed stays in the content, as the model wrote it.

    Whitespace next to a thought or a call is the format's own, and is left out.

    Attributes:
        calls: how many it has found.
    """

    def __init__(self, template: JsonObject, prefix: str, tools: list[JsonObject]) -> None:
        """`prefix` is what the prompt has already written of the answer."""
        self._parser: Any = ResponseParser(template, prefix=prefix, tools=tools)
        self._unsettled = ""  # text that has become neither a field's text nor a call
        self._whitespace = ""  # held back until it is clear what follows
        self._is_after_marker = bool(self._parser.initial_events)
        self._delta: JsonObject = {}
        self.calls = 0

    def feed(self, text: str) -> None:
        # One character at a time, so that the result can't depend on how the text was cut up.
        for character in text:
            self._unsettled += character
            if self._parser is not None:
                try:
                    self._handle(self._parser.feed(character))
                except ValueError:
                    self._parser = None
        if self._parser is None:
            self._settle_as_content()

    def finish(self, is_cut_short: bool) -> None:
        if self._parser is not None:
            try:
                _, events = self._parser.finalize()
                self._handle([one for one in events if not (is_cut_short and _is_call(one))])
            except ValueError:
                pass
        self._settle_as_content()
        if self._whitespace and not self._is_after_marker:
            self._append("content", self._whitespace)

    def take_delta(self) -> JsonObject:
        """What has been found since the last one."""
        delta, self._delta = self._delta, {}
        return delta

    def _handle(self, events: list[JsonObject]) -> None:
        for event in events:
            kind, field = event["type"], _TEXT_FIELDS.get(event["field"])
            if kind == "region_chunk" and field:
                self._unsettled = self._unsettled.partition(event["text"])[2]
                self._add_text(field, event["text"])
            elif kind == "region_close" and _is_call(event):
                self._add_calls(_functions_in(event["value"]))
                self._pass_marker()
            elif kind != "region_chunk" and field == "reasoning_content":
                self._pass_marker()

    def _pass_marker(self) -> None:
        self._unsettled, self._whitespace, self._is_after_marker = "", "", True

    def _settle_as_content(self) -> None:
        self._add_text("content", self._unsettled)
        self._unsettled = ""

    def _add_text(self, field: str, text: str) -> None:
        text = text.lstrip() if self._is_after_marker else self._whitespace + text
        visible = text.rstrip()
        self._whitespace = text[len(visible) :]
        if visible:
            self._is_after_marker = False
            self._append(field, visible)

    def _append(self, field: str, text: str) -> None:
        self._delta[field] = self._delta.get(field, "") + text

    def _add_calls(self, functions: list[JsonObject]) -> None:
        for function in functions:
            call = {"index": self.calls, "id": _new_id(), "type": "function", "function": function}
            self._delta.setdefault("tool_calls", []).append(call)
            self.calls += 1


def _is_call(event: JsonObject) -> bool:
    return event["field"] == "tool_calls"


def _functions_in(value: Any) -> list[JsonObject]:
    """In OpenAI's form. Raises a ValueError unless `value` is one call or a list of them."""
    if isinstance(value, list) and value:
        return [function for one in value for function in _functions_in(one)]
    if isinstance(value, dict) and isinstance(value.get("function"), dict | list):
        return _functions_in(value["function"])
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        raise ValueError("a call needs a name")
    if not (has_arguments := {"arguments", "parameters"} & value.keys()) and len(value) > 1:
        raise ValueError("this is some other object with a name")
    arguments = value[min(has_arguments)] if has_arguments else {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return [{"name": value["name"], "arguments": text}]


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
