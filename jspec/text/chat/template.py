"""A chat template with one call's keywords, and what it leaves out."""

import contextlib
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jspec._internal._types import HfTokenizer, Json, JsonObject
from jspec.text.chat.formats import AnswerFormat
from jspec.text.chat.messages import (
    THOUGHT_KEYS,
    Chat,
    Message,
    as_text,
    function_of,
    with_function,
)

USUAL_ROLES = ("system", "user", "assistant", "tool")

# A mark is digits, so that no template escapes it and it can stand for a number.
# They are random, so that no chat holds one.
_MARK_START = str(10**7 + secrets.randbelow(8 * 10**7))
_MARK = re.compile(_MARK_START + r"\d{7}")


def source_of(tokenizer: HfTokenizer, template_kwargs: Mapping[str, Any]) -> str:
    """The template's text, or that of all if the tokenizer has several. Empty if there is none."""
    own = getattr(tokenizer, "chat_template", None) or ""
    by_name = own if isinstance(own, dict) else {"default": own}
    chosen = template_kwargs.get("chat_template")
    return by_name.get(chosen, chosen) if chosen else "".join(by_name.values())


class Showing(NamedTuple):
    """How a template shows a chat.

    Attributes:
        left_out: the parts that don't reach the text, as an error calls them.
        ends_as_the_chat: whether the last of the others comes last.
    """

    left_out: list[str]
    ends_as_the_chat: bool


class Template:
    """Raises a ValueError for a chat that it refuses."""

    def __init__(self, tokenizer: HfTokenizer, options: JsonObject) -> None:
        self._tokenizer, self.options = tokenizer, options
        self.form = AnswerFormat.of(source_of(tokenizer, options))

    def with_options(self, **changes: Json) -> "Template":
        return Template(self._tokenizer, self.options | changes)

    def apply(self, chat: Chat) -> str:
        try:
            return self._tokenizer.apply_chat_template(chat, tokenize=False, **self.options)
        except Exception as error:  # templates raise what they like
            raise ValueError(f"the chat template refused the messages: {error}") from error

    def showing(self, chat: Chat, fit: Callable[[Chat], Chat]) -> Showing:
        """Templates skip what they don't know, so each part is marked to see where it shows."""
        marks = _Marks()
        marked = [
            marks.on_message(message, is_last=place == len(chat) - 1)
            for place, message in enumerate(chat)
        ]
        shown = _MARK.findall(self.apply(fit(marked)))
        left_out = sorted(marks.parts.keys() - shown)
        return Showing([marks.parts[mark] for mark in left_out], shown[-1:] == sorted(shown)[-1:])

    def ignores(self, option: str, chat: Chat, text: str) -> bool:
        """Whether `chat` gives `text` without that option too."""
        with contextlib.suppress(ValueError):  # a template that objects has looked at it
            return self.with_options(**{option: None}).apply(chat) == text
        return False


class _Marks:
    """Puts a mark of its own on each part of a chat.

    Attributes:
        parts: by mark, what to call its part in an error.
    """

    def __init__(self) -> None:
        self.parts: dict[str, str] = {}

    def on_message(self, message: Message, is_last: bool) -> Message:
        marked, role = dict(message), message["role"]
        if is_last and message.get("reasoning_content"):  # templates drop earlier ones on purpose
            thought = self._on(message["reasoning_content"], "the last reasoning_content")
            marked |= {key: thought for key in THOUGHT_KEYS if key in message}
        if role not in USUAL_ROLES:
            part = f"messages with the role {role!r} (the usual are {', '.join(USUAL_ROLES)})"
            marked["content"] = self._on(message["content"], part)
        elif as_text(message["content"]).strip():
            part = f"the content of a message with the role {role!r}"
            marked["content"] = self._on(message["content"], part)
        if "tool_calls" in message:
            marked["tool_calls"] = [self._on_call(call) for call in message["tool_calls"]]
        return marked

    def _on_call(self, call: JsonObject) -> JsonObject:
        name, arguments = function_of(call)["name"], function_of(call)["arguments"]
        name = self._on(name, "tool_calls")
        arguments = arguments and self._on(arguments, "the arguments of tool_calls")
        return with_function(call, name=name, arguments=arguments)

    def _on(self, value: Json, part: str) -> Json:
        """The mark keeps the value's type, since templates go by that."""
        mark = f"{_MARK_START}{len(self.parts):07}"
        self.parts[mark] = part
        if isinstance(value, str):
            return value + mark
        if isinstance(value, dict):
            return value | {"mark": mark}
        return [*value, {"mark": mark}] if isinstance(value, list) else int(mark)
