"""Chat messages, in the forms that people write them, as the text that a model expects."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

_USUAL_ROLES = ("system", "user", "assistant", "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")
_TOKENIZING = {"tokenize", "padding", "truncation", "max_length", "return_dict", "return_tensors"}


def is_message(value: object) -> bool:
    if not (isinstance(value, Mapping) and "role" in value):
        return False
    if value["role"] == "user":
        return value.get("content") is not None
    return "content" in value or value.get("tool_calls") is not None


def checked_template_kwargs(given: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"chat_template_kwargs must be a dict, got {given!r:.60}")
    if refused := _TOKENIZING.intersection(given or ()):
        raise ValueError(f"chat_template_kwargs can't set {min(refused)}: jspec tokenizes the text")
    return dict(given or {})


def render(tokenizer: Any, chat: Sequence[object], template_kwargs: Mapping[str, Any]) -> str:
    """Opens the assistant's turn, or continues it if the last message has begun it."""
    if not (getattr(tokenizer, "chat_template", None) or template_kwargs.get("chat_template")):
        raise ValueError("this model's tokenizer has no chat template: give the prompt as text")
    messages = [_plain_message(message) for message in chat]
    last = messages[-1]
    continues = template_kwargs.get("continue_final_message")
    if continues is None:
        begun = last["role"] == "assistant" and "tool_calls" not in last
        continues = begun and not template_kwargs.get("add_generation_prompt")
    options = {"add_generation_prompt": not continues, **template_kwargs}
    if continues and len(messages) > 1 and not last["content"]:  # there is nothing to continue
        messages, continues, options["add_generation_prompt"] = messages[:-1], False, True
    options["continue_final_message"] = continues
    apply = functools.partial(_apply_template, tokenizer, options)
    text = apply(messages)
    for role in sorted({str(message["role"]) for message in messages}.difference(_USUAL_ROLES)):
        # Many templates skip a role that they don't know, so that its content changes nothing.
        altered = [
            message | {"content": f"{message['content']}?"} if message["role"] == role else message
            for message in messages
        ]
        if apply(altered) == text:
            raise ValueError(
                f"the chat template leaves out messages with the role {role!r}: "
                f"the usual roles are {', '.join(_USUAL_ROLES)}"
            )
    return text


def _apply_template(tokenizer: Any, options: dict[str, Any], messages: list[dict[str, Any]]) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception as error:  # templates raise what they like
        raise ValueError(f"the chat template refused the messages: {error}") from error


def _plain_message(given: object) -> dict[str, Any]:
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


def _joined_parts(parts: list[Any], role: str) -> str | list[Any]:
    def text_of(part: Any) -> object:
        if isinstance(part, dict):
            return part.get("text") if part.get("type") in _TEXT_PARTS else None
        return part

    others = [part for part in parts if not isinstance(text_of(part), str)]
    if role == "tool" and (others or not all(isinstance(part, dict) for part in parts)):
        return parts  # a tool's result may be any list
    if others:
        raise ValueError(f"a chat message can hold only text parts, got {others[0]!r:.60}")
    return "".join(str(text_of(part)) for part in parts)


def _without_arrays(value: Any) -> Any:
    """pandas reads the lists of a Parquet file as NumPy arrays."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _without_arrays(item) for key, item in value.items()}
    return [_without_arrays(item) for item in value] if isinstance(value, list | tuple) else value
