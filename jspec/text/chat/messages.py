"""Brings the many ways to write a chat into one, whatever the template.

In a plain chat:
- there is at most one leading instruction, and instructions have the role "system";
- `content` is always there, and is text unless it is a tool's result;
- a thought is in `reasoning_content`;
- a call's arguments are an object, or else the text that isn't one;
- results are in the order of their calls.
"""

import contextlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from jspec._internal._types import Json, JsonObject
from jspec.text.chat.formats import ThoughtFormat

Message: TypeAlias = JsonObject
Chat: TypeAlias = list[Message]

THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")


def is_message(value: object) -> bool:
    if not (isinstance(value, Mapping) and "role" in value):
        return False
    if value["role"] == "user":
        return value.get("content") is not None
    return "content" in value or any(
        value.get(key) is not None for key in ("tool_calls", *THOUGHT_KEYS)
    )


def plain_chat(chat: Sequence[object], thought_format: ThoughtFormat | None) -> Chat:
    try:
        messages = [_plain_message(message, thought_format) for message in chat]
    except RecursionError:
        raise ValueError("a chat message is nested too deeply") from None
    return _with_results_in_order(_with_one_instruction(messages))


def plain_tool(tool: object) -> object:
    """`strict` is for the server that a client talks to. No model was trained to read it."""
    if not isinstance(tool, Mapping):
        return tool  # transformers also takes functions
    plain = without(tool, "strict")
    if isinstance(tool.get("function"), Mapping):
        plain["function"] = without(tool["function"], "strict")
    return plain


def function_of(call: JsonObject) -> JsonObject:
    """OpenAI puts a call's name and arguments one level down, and some people don't."""
    return call.get("function") or call


def with_function(call: JsonObject, **changes: Json) -> JsonObject:
    if call.get("function"):
        return call | {"function": call["function"] | changes}
    return call | changes


def joined(messages: Chat) -> Message:
    """The last of them, with the content of all in paragraphs."""
    texts = (as_text(message["content"]) for message in messages)
    return messages[-1] | {"content": "\n\n".join(filter(None, texts))}


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def without(fields: Mapping[str, Json], *keys: str) -> JsonObject:
    return {key: value for key, value in fields.items() if key not in keys}


def _plain_message(given: object, thought_format: ThoughtFormat | None) -> Message:
    message = _without_arrays(given)
    if not is_message(message):
        raise ValueError(f'a chat message needs "role" and "content", got {given!r:.60}')
    # Tables give every message every key, and templates go by which keys there are.
    message = {key: value for key, value in message.items() if value is not None}
    message.setdefault("content", "")
    if message["role"] == "developer":
        message["role"] = "system"
    if thought := next(filter(None, map(message.get, THOUGHT_KEYS)), None):
        message["reasoning_content"] = thought
    if isinstance(message["content"], list):
        message |= _from_parts(message["content"], message["role"], thought_format)
    if thought_format and message.get("reasoning_content"):
        message["content"] = _without_its_thought(message, thought_format)
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_plain_call(call) for call in calls]
    return message


def _without_its_thought(message: Message, form: ThoughtFormat) -> Json:
    """The content. Some clients send a thought back there as well as in its field."""
    inline, closing, rest = as_text(message["content"]).partition(form.closing)
    thought = inline.strip().removeprefix(form.opening).strip()
    is_repeated = closing and thought == as_text(message["reasoning_content"]).strip()
    return rest.lstrip("\n") if is_repeated else message["content"]


def _from_parts(parts: list[Json], role: str, thought_format: ThoughtFormat | None) -> Message:
    """The content, and any thought. Mistral has those as parts, even in instructions."""
    if role == "tool" and not all(map(_is_text_part, parts)):
        return {"content": parts}  # a tool's result may be any list
    texts, thoughts = [], []
    for part in parts:
        is_thought = isinstance(part, dict) and part.get("type") == "thinking"
        if is_thought and role == "assistant":
            thoughts.append(_text_of(part.get("thinking")))
        elif is_thought and thought_format:
            texts.append(thought_format.spelled(_text_of(part.get("thinking"))))
        else:
            texts.append(_text_of(part))
    thought = {"reasoning_content": "".join(thoughts)} if thoughts else {}
    return {"content": "".join(texts), **thought}


def _is_text_part(part: Json) -> bool:
    has_text = isinstance(part, dict) and isinstance(part.get("text"), str)
    return has_text and part.get("type") in _TEXT_PARTS


def _text_of(part: Json) -> str:
    if isinstance(part, list):
        return "".join(map(_text_of, part))
    if not (isinstance(part, str) or _is_text_part(part)):
        raise ValueError(f"a chat message can hold only text parts, got {part!r:.60}")
    return part if isinstance(part, str) else part["text"]


def _plain_call(call: Json) -> JsonObject:
    function = function_of(call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f'a tool call needs a "name", got {call!r:.60}')
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, dict):
        arguments = _parsed_arguments(as_text(arguments))
    return with_function(call, arguments=arguments)


def _parsed_arguments(text: str) -> JsonObject | str:
    """Another server may have passed on arguments that were cut off or malformed."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(text.strip() or "null")
        # This raises for a number past the floats, and for half of a surrogate pair.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        if isinstance(value, dict | None):
            return value or {}
    return text


def _with_one_instruction(chat: Chat) -> Chat:
    """Most templates look for an instruction only in the first message."""
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", chat))
    return [joined(leading), *chat[len(leading) :]] if len(leading) > 1 else chat


def _with_results_in_order(chat: Chat) -> Chat:
    """Most templates show no ids, so only its place says which call a result answers."""
    ordered: Chat = []
    for are_results, group in itertools.groupby(chat, lambda message: message["role"] == "tool"):
        messages = list(group)
        if are_results and ordered:
            calls = ordered[-1].get("tool_calls", ())
            places = {call.get("id"): place for place, call in enumerate(calls)}
            if all(result.get("tool_call_id") in places for result in messages):
                messages.sort(key=lambda result: places[result.get("tool_call_id")])
        ordered += messages
    return ordered


def _without_arrays(value: object) -> Json:
    """pandas reads the lists of a Parquet file as NumPy arrays."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _without_arrays(item) for key, item in value.items()}
    return [_without_arrays(item) for item in value] if isinstance(value, list | tuple) else value
