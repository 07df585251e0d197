"""From a chat to its prompt, with nothing lost on the way."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from jspec._internal._types import HfTokenizer, JsonObject
from jspec.text.chat.fitting import fitting_of, misplaces_instruction
from jspec.text.chat.formats import AnswerFormat
from jspec.text.chat.messages import Chat, plain_chat, plain_tool
from jspec.text.chat.template import Template, source_of

_TOKENIZING = {"tokenize", "padding", "truncation", "max_length", "return_dict", "return_tensors"}


def checked_template_kwargs(given: Mapping[str, Any] | None) -> JsonObject:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"chat_template_kwargs must be a dict, got {given!r:.60}")
    if refused := _TOKENIZING.intersection(given or ()):
        raise ValueError(f"chat_template_kwargs can't set {min(refused)}: jspec tokenizes the text")
    return dict(given or {})


def render(
    tokenizer: HfTokenizer, chat: Sequence[object], template_kwargs: Mapping[str, Any]
) -> str:
    """Opens the assistant's turn, or continues it if the last message has begun it.

    The chat is fitted to the template. If that would still leave out a part, it is refused.
    """
    if not (source := source_of(tokenizer, template_kwargs)):
        raise ValueError(
            "this model's tokenizer has no chat template: give the prompt as text. (For a "
            "tekken.json, installing mistral_common brings one.)"
        )
    messages = plain_chat(chat, AnswerFormat.of(source).thought)
    messages, options = _with_ending(messages, template_kwargs)
    if isinstance(options.get("tools"), list | tuple):
        options["tools"] = [plain_tool(tool) for tool in options["tools"]]
    template = Template(tokenizer, options)
    try:
        return _whole_text(template, messages)
    except ValueError as error:
        if not misplaces_instruction(template, messages):
            raise
        advice = "It has no place for a later system message: put that text in a user message"
        raise ValueError(f"{str(error).rstrip('.!')}. {advice}, or at the start") from error


def _whole_text(template: Template, messages: Chat) -> str:
    fit = fitting_of(template, messages)
    fitted = fit(messages)
    text = template.apply(fitted)
    given = filter(template.options.get, ("tools", "documents"))
    left_out = [name for name in given if template.ignores(name, fitted, text)]
    with contextlib.suppress(ValueError):  # a template that objects to a mark has looked at it
        left_out += template.showing(messages, fit).left_out
    if left_out:
        raise ValueError(
            f"the chat template leaves out {' and '.join(dict.fromkeys(left_out))}, so the model "
            "wouldn't read it: change the chat, or give another chat_template"
        )
    return text


def _with_ending(messages: Chat, template_kwargs: Mapping[str, Any]) -> tuple[Chat, JsonObject]:
    """The messages and options that open a turn or continue one. An empty turn is opened."""
    last = messages[-1]
    continues = template_kwargs.get("continue_final_message")  # it may name a field
    if continues is None:
        begun = last["role"] == "assistant" and "tool_calls" not in last
        continues = begun and not template_kwargs.get("add_generation_prompt")
    options = {"add_generation_prompt": not continues, **template_kwargs}
    field = continues if isinstance(continues, str) else "content"
    is_empty = not any(map(last.get, ("content", field, "reasoning_content", "tool_calls")))
    if continues and is_empty and len(messages) > 1:
        messages, continues, options["add_generation_prompt"] = messages[:-1], False, True
    return messages, options | {"continue_final_message": continues}
