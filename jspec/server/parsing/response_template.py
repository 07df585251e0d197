"""Reads the answer of any other model, by its tokenizer's `response_template`."""

import contextlib
import json

from transformers.utils.chat_parsing import ResponseParser

from jspec._internal._types import Json, JsonObject
from jspec.server.parsing.argument_types import typed_arguments
from jspec.server.parsing.calls import FoundCall, call_in
from jspec.server.parsing.cursor import Mismatch
from jspec.server.parsing.families import Expected
from jspec.server.parsing.message import CONTENT, REASONING, Ending, GrowingMessage
from jspec.text.chat.formats import XML, CallFormat
from jspec.text.chat.messages import THOUGHT_KEYS

_TEXT_FIELDS = {CONTENT: CONTENT} | dict.fromkeys(THOUGHT_KEYS, REASONING)
_UNTYPED_SYNTAXES = "xml-inline", "kv-lines"
_FAULTS = KeyError, ValueError, Mismatch


class TemplateParser:
    """Like `FamilyParser`, through transformers' own."""

    def __init__(
        self, template: JsonObject, prompt: str, expected: Expected, message: GrowingMessage
    ) -> None:
        self._template, self._tools, self._message = template, expected.tools, message
        self._parser = ResponseParser(template, prefix=prompt)
        self._unsettled = ""  # text that has become neither a field's text nor a call
        self.is_in_call, self.is_in_thought = False, bool(self._parser.initial_events)
        if self._parser.initial_events and not expected.is_continued:
            message.add_marker()

    def feed(self, text: str) -> None:
        # One character at a time, so that the result can't depend on how the text was cut up.
        for character in text:
            self._unsettled += character
            try:
                self._handle(self._parser.feed(character))
            except _FAULTS:
                self._settle_as_content()
                self._parser = ResponseParser(self._template, prefix="")
                self._parser.feed(".")  # so that it is past the start, where a thought may open

    def finish(self, is_cut_short: bool) -> None:
        with contextlib.suppress(*_FAULTS):
            _, events = self._parser.finalize()
            self._handle([one for one in events if not (is_cut_short and _is_call(one))])
        self._settle_as_content()

    def _handle(self, events: list[JsonObject]) -> None:
        for event in events:
            kind, field = event["type"], _TEXT_FIELDS.get(event["field"])
            self.is_in_call = _is_call(event) and kind != "region_close"
            self.is_in_thought = field == REASONING and kind != "region_close"
            if kind == "region_chunk" and field:
                self._unsettled = self._unsettled.partition(event["text"])[2]
                self._message.add_text(field, event["text"])
            elif kind == "region_close" and _is_call(event):
                for call in self._calls_in(event["value"]):
                    self._message.add_call(call)
                self._unsettled = ""
            elif kind != "region_chunk" and field == REASONING:
                self._unsettled = ""
                self._message.add_marker()

    def _calls_in(self, value: Json) -> list[FoundCall]:
        json.dumps(value, allow_nan=False)  # transformers takes NaN, and clients don't
        if isinstance(value, list) and value:
            return [call for one in value for call in self._calls_in(one)]
        if isinstance(value, dict) and isinstance(value.get("function"), list):
            return self._calls_in(value["function"])
        name, arguments = call_in(value)
        are_quoted = self._template["fields"]["tool_calls"].get("content") not in _UNTYPED_SYNTAXES
        return [FoundCall(name, typed_arguments(arguments, self._tools.get(name, {}), are_quoted))]

    def _settle_as_content(self) -> None:
        self._message.add_text(CONTENT, self._unsettled)
        self._unsettled, self.is_in_call = "", False


def describes(template: JsonObject, form: CallFormat) -> bool:
    """Whether `template` reads that family's calls, which jspec's own reader knows more about."""
    examples = [form.spelled([("f", "{}")])]
    if form == XML:
        examples.append("<tool_call>\n<function=f>\n</function>\n</tool_call>")
    message = GrowingMessage(Ending())
    for example in examples:
        parser = TemplateParser(template, "", Expected(), message)
        parser.feed(example)
        parser.finish(is_cut_short=False)
    return bool(message.calls)


def _is_call(event: JsonObject) -> bool:
    return event["field"] == "tool_calls"
