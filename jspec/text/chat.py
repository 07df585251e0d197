"""Chat messages, in the forms that people write them, as the text that a model expects."""

import contextlib
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from jspec._types import HfTokenizer, Json, JsonObject

_USUAL_ROLES = ("system", "user", "assistant", "tool")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
_MARK = "⟦{}⟧"
_TEXT_PARTS = ("text", "input_text", "output_text")
_TOKENIZING = {"tokenize", "padding", "truncation", "max_length", "return_dict", "return_tensors"}


def is_message(value: object) -> bool:
    if not (isinstance(value, Mapping) and "role" in value):
        return False
    if value["role"] == "user":
        return value.get("content") is not None
    return "content" in value or any(
        value.get(key) is not None for key in ("tool_calls", *_THOUGHTS)
    )


def checked_template_kwargs(given: Mapping[str, Any] | None) -> JsonObject:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"chat_template_kwargs must be a dict, got {given!r:.60}")
    if refused := _TOKENIZING.intersection(given or ()):
        raise ValueError(f"chat_template_kwargs can't set {min(refused)}: jspec tokenizes the text")
    return dict(given or {})


def render(
    tokenizer: HfTokenizer,
    chat: Sequence[object],
    template_kwargs: Mapping[str, Any],
    strict: bool = False,
) -> str:
    """Opens the assistant's turn, or continues it if the last message has begun it.

    What the template leaves out is warned of. If `strict`, tools, calls and documents are refused.
    """
    if not (getattr(tokenizer, "chat_template", None) or template_kwargs.get("chat_template")):
        raise ValueError(
            "this model's tokenizer has no chat template: give the prompt as text. (For a "
            "tekken.json, installing mistral_common brings one.)"
        )
    try:
        messages = [_plain_message(message) for message in chat]
    except RecursionError:
        raise ValueError("a chat message is nested too deeply") from None
    last = messages[-1]
    continues = template_kwargs.get("continue_final_message")  # it may name a field
    if continues is None:
        begun = last["role"] == "assistant" and "tool_calls" not in last
        continues = begun and not template_kwargs.get("add_generation_prompt")
    options = {"add_generation_prompt": not continues, **template_kwargs}
    field = continues if isinstance(continues, str) else "content"
    if continues and len(messages) > 1 and not any(map(last.get, ("content", field, *_THOUGHTS))):
        messages, continues, options["add_generation_prompt"] = messages[:-1], False, True
    options["continue_final_message"] = continues
    text = _apply_template(tokenizer, options, messages)
    for part in _left_out(tokenizer, options, messages, text):
        if strict and part in ("tools", "tool_calls", "documents"):
            raise ValueError(f"the chat template leaves out {part}")
        warnings.warn(f"the chat template leaves out {part}", stacklevel=1)
    return text


def _left_out(
    tokenizer: HfTokenizer, options: JsonObject, messages: list[JsonObject], text: str
) -> list[str]:
    """Templates skip what they don't know, so each part is changed to see whether it shows."""

    def rendered(messages: list[JsonObject], **changes: Json) -> str | None:
        with contextlib.suppress(ValueError):  # a template that objects has looked at it
            return _apply_template(tokenizer, options | changes, messages)
        return None

    marked = {
        place: message | {"content": f"{message['content']}{_MARK.format(place)}"}
        for place, message in enumerate(messages)
        if message["content"] or message["role"] not in _USUAL_ROLES
    }
    probe = rendered([marked.get(place, message) for place, message in enumerate(messages)])
    shown = set(marked if probe is None else map(int, re.findall(_MARK.format(r"(\d+)"), probe)))
    roles = sorted({str(messages[place]["role"]) for place in marked.keys() - shown})
    for role in set(roles).difference(_USUAL_ROLES):
        if not any(messages[place]["role"] == role for place in shown):
            raise ValueError(
                f"the chat template leaves out messages with the role {role!r}: "
                f"the usual roles are {', '.join(_USUAL_ROLES)}"
            )

    left_out = [f"the content of a message with the role {role!r}" for role in roles]
    for name in filter(options.get, ("tools", "documents")):
        left_out += [name] * (rendered(messages, **{name: None}) == text)
    if any("tool_calls" in message for message in messages):
        uncalled = [_without(message, ["tool_calls"]) for message in messages]
        left_out += ["tool_calls"] * (rendered(uncalled) == text)
    # Earlier thoughts are left out on purpose.
    for name in filter(messages[-1].get, _THOUGHTS):
        left_out += [name] * (rendered([*messages[:-1], _without(messages[-1], _THOUGHTS)]) == text)
    return left_out


def _without(message: JsonObject, keys: Sequence[str]) -> JsonObject:
    return {key: value for key, value in message.items() if key not in keys}


def _apply_template(tokenizer: HfTokenizer, options: JsonObject, messages: list[JsonObject]) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception as error:  # templates raise what they like
        raise ValueError(f"the chat template refused the messages: {error}") from error


def _plain_message(given: object) -> JsonObject:
    message = _without_arrays(given)
    if not is_message(message):
        raise ValueError(f'a chat message needs "role" and "content", got {given!r:.60}')
    content = message.get("content")
    if isinstance(content, list):
        content = _joined_parts(content, message["role"])
    # Tables give every message every key, and templates go by which keys there are.
    filled = {key: value for key, value in message.items() if value is not None}
    if not filled.get("tool_calls"):
        filled.pop("tool_calls", None)
    return filled | {"content": "" if content is None else content}


def _joined_parts(parts: list[Json], role: str) -> str | list[Json]:
    def text_of(part: object) -> object:
        if isinstance(part, dict):
            return part.get("text") if part.get("type") in _TEXT_PARTS else None
        return part

    others = [part for part in parts if not isinstance(text_of(part), str)]
    if role == "tool" and (others or not all(isinstance(part, dict) for part in parts)):
        return parts  # a tool's result may be any list
    if others:
        raise ValueError(f"a chat message can hold only text parts, got {others[0]!r:.60}")
    return "".join(str(text_of(part)) for part in parts)


def _without_arrays(value: object) -> Json:
    """pandas reads the lists of a Parquet file as NumPy arrays."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _without_arrays(item) for key, item in value.items()}
    return [_without_arrays(item) for item in value] if isinstance(value, list | tuple) else value
