"""Rewrites a valid chat into a form that its template shows whole.

Each fit comes with the smallest chat that could need it. It is used only if the template shows
more of that example with it than without, so a chat that suits its template stays as it is.
"""

import collections
import contextlib
import functools
import hashlib
import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jspec._internal._types import Json, JsonObject
from jspec.text.chat.messages import (
    THOUGHT_KEYS,
    Chat,
    Message,
    as_text,
    function_of,
    joined,
    with_function,
    without,
)
from jspec.text.chat.template import Template

Rewrite = Callable[[Chat], Chat]

ID_LENGTH = 9  # of a call's id, in letters and digits. Mistral's templates take no other.
_BLANK = " "  # the least content that templates take


class _Fit(NamedTuple):
    rewrite: Callable[[Template, Chat], Chat]
    example: Chat | None  # None if the rewrite finds out by itself whether it is needed


def fitting_of(template: Template, chat: Chat) -> Rewrite:
    """What to do to `chat`, or to one of the same shape."""
    needed: list[Rewrite] = []
    for fit in _FITS:
        rewrite = functools.partial(fit.rewrite, template)
        if (rewritten := rewrite(chat)) == chat:
            continue
        if not fit.example or _loss(template, fit.example, rewrite) < _loss(template, fit.example):
            needed.append(rewrite)
            chat = rewritten
    return lambda chat: functools.reduce(lambda chat, rewrite: rewrite(chat), needed, chat)


def misplaces_instruction(template: Template, chat: Chat) -> bool:
    """Whether `chat` has a system message after its start, and the template shows no such."""
    has_one = any(message["role"] == "system" for message in chat[1:])
    return has_one and _loss(template, [_QUESTION, _ANSWER, _INSTRUCTION, _QUESTION]) > 0


def _loss(template: Template, example: Chat, rewrite: Rewrite = list) -> float:
    opening_a_turn = template.with_options(add_generation_prompt=True, continue_final_message=False)
    try:
        showing = opening_a_turn.showing(example, rewrite)
    except ValueError:
        return math.inf
    return len(showing.left_out) + (not showing.ends_as_the_chat)


def _thoughts_in_content(template: Template, chat: Chat) -> Chat:
    """As the model wrote them. Ministral 3's and SmolLM3's templates know no other place."""
    form = template.form.thought
    if form is None or template.options["continue_final_message"] in THOUGHT_KEYS:
        return chat

    def rewritten(message: Message) -> Message:
        thought = form.spelled(as_text(message["reasoning_content"]).strip("\n"))
        content = thought + form.padding + as_text(message["content"])
        return without(message, *THOUGHT_KEYS) | {"content": content}

    start = 0 if form.outlasts_its_turn else _start_of_last_turn(chat)
    thinking = (rewritten(one) if one.get("reasoning_content") else one for one in chat[start:])
    return [*chat[:start], *thinking]


def _calls_in_content(template: Template, chat: Chat) -> Chat:
    """As the model wrote them. SmolLM3's template knows no other place."""
    form = template.form.calls
    if form is None:
        return chat

    def rewritten(message: Message) -> Message:
        functions = map(function_of, message["tool_calls"])
        calls = form.spelled((one["name"], as_text(one["arguments"])) for one in functions)
        content = as_text(message["content"])
        gap = "\n" if content and not content.endswith("\n") else ""
        return without(message, "tool_calls") | {"content": content + gap + calls}

    return [rewritten(one) if "tool_calls" in one else one for one in chat]


def _arguments_as_objects(template: Template, chat: Chat) -> Chat:
    """For arguments that were cut off, and a template that writes each by itself."""
    return _with_arguments(chat, lambda old: old if isinstance(old, dict) else {"arguments": old})


def _arguments_as_text(template: Template, chat: Chat) -> Chat:
    return _with_arguments(chat, as_text)


def _with_arguments(chat: Chat, change: Callable[[Json], Json]) -> Chat:
    def rewritten(call: JsonObject) -> JsonObject:
        return with_function(call, arguments=change(function_of(call)["arguments"]))

    return [
        one | {"tool_calls": list(map(rewritten, one["tool_calls"]))}
        if "tool_calls" in one
        else one
        for one in chat
    ]


def _results_as_text(template: Template, chat: Chat) -> Chat:
    return [message | {"content": as_text(message["content"])} for message in chat]


def _short_ids(template: Template, chat: Chat) -> Chat:
    """An id always gets the same short one, so that a growing chat keeps its cached prefix."""
    rewritten: Chat = []
    unanswered: Iterator[str] = iter(())
    for place, message in enumerate(chat):
        if calls := message.get("tool_calls"):
            ids = [_short_id(call.get("id") or f"{place}.{n}") for n, call in enumerate(calls)]
            calls = [call | {"id": new} for call, new in zip(calls, ids, strict=True)]
            message, unanswered = message | {"tool_calls": calls}, iter(ids)
        elif message["role"] == "tool":
            by_order = next(unanswered, place)
            message = message | {"tool_call_id": _short_id(message.get("tool_call_id") or by_order)}
        rewritten.append(message)
    return rewritten


def _short_id(given: object) -> str:
    if isinstance(given, str) and re.fullmatch(f"[A-Za-z0-9]{{{ID_LENGTH}}}", given):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:ID_LENGTH]


def _text_before_calls(template: Template, chat: Chat) -> Chat:
    """Llama's template drops the text beside a call, and Gemma 4's puts it after the result."""
    rewritten: Chat = []
    for message in chat:
        # In Gemma's own form, with the results inside the message, the text does come last.
        if "tool_calls" in message and "tool_responses" not in message:
            if as_text(message["content"]).strip():
                rewritten.append(_turn(message["role"], message["content"]))
            message = message | {"content": ""}
        rewritten.append(message)
    return rewritten


def _no_text_inside_a_turn(template: Template, chat: Chat) -> Chat:
    """Most of Gemma 4's templates end a turn at any text, and open none for what follows.

    So text before a call joins its thought, or the turn's answer once thoughts are no longer shown.
    """
    early = {
        place
        for place, (message, following) in enumerate(itertools.pairwise(chat))
        if _speaker(message) == following["role"] == "assistant"
    }
    if not (early and _ends_a_turn_and_opens_none(template)):
        return chat
    rewritten: Chat = []
    said: Chat = []
    last_turn = _start_of_last_turn(chat)
    for place, message in enumerate(chat):
        if place in early:
            said.append(message)
            continue
        if said and _speaker(message) == "assistant":
            message, said = joined([*said, message]), []
        elif said and _speaker(message) == "user":
            rewritten.append(joined(said))
            said = []
        elif said and place >= last_turn:
            thought = joined([_turn("assistant", message.get("reasoning_content", "")), *said])
            message = without(message, *THOUGHT_KEYS) | {"reasoning_content": thought["content"]}
            said = []
        rewritten.append(message)
    return rewritten


def _ends_a_turn_and_opens_none(template: Template) -> bool:
    """Whether it puts between two answers only the start of what it puts before the first."""
    plain = template.with_options(add_generation_prompt=False, continue_final_message=False)
    with contextlib.suppress(ValueError):
        text = plain.apply([_turn(role, "@@") for role in ("user", "assistant", "assistant")])
        *_, before, between, _ = text.split("@@")
        return bool(between.strip()) and between != before and before.startswith(between)
    return False


def _one_call_a_message(template: Template, chat: Chat) -> Chat:
    """Each is followed by its result."""
    rewritten: Chat = []
    waiting = collections.deque[Message]()  # calls, until the one before each has its result
    for message in chat:
        if message["role"] == "tool":
            rewritten += [message, waiting.popleft()] if waiting else [message]
            continue
        rewritten += waiting
        calls = message.get("tool_calls", [])
        rewritten.append(message | {"tool_calls": calls[:1]} if calls else message)
        waiting = collections.deque(_turn("assistant", "", tool_calls=[one]) for one in calls[1:])
    return [*rewritten, *waiting]


def _no_empty_answers(template: Template, chat: Chat, with_thought: bool = False) -> Chat:
    """An answer is empty if it ran out of tokens as it thought. To some templates, it isn't."""

    def is_empty(message: Message) -> bool:
        is_that_kind = bool(message.get("reasoning_content")) == with_thought
        return is_that_kind and _speaker(message) == "assistant" and not message["content"]

    return [one | {"content": _BLANK} if is_empty(one) else one for one in chat]


def _joined_neighbours(template: Template, chat: Chat) -> Chat:
    """For the templates in which the user and the assistant must take turns."""
    runs: list[Chat] = []
    for message in chat:
        if runs and _speaker(message) and _speaker(message) == _speaker(runs[-1][-1]):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [joined(run) if len(run) > 1 else run[0] for run in runs]


def _one_answer_a_turn(template: Template, chat: Chat) -> Chat:
    """What the assistant says around its calls is joined, where it last says something."""
    rewritten: dict[int, Message] = {}
    earlier: int | None = None  # the place of this turn's answer so far
    for place, message in enumerate(chat):
        if _speaker(message) == "assistant":
            if earlier is not None:
                message = joined([rewritten.pop(earlier), message])
            earlier = place
        elif _speaker(message) == "user":
            earlier = None
        rewritten[place] = message
    return list(rewritten.values())


def _answer_before_each_question(template: Template, chat: Chat) -> Chat:
    """For a user who speaks right after a tool."""
    rewritten: Chat = []
    last_speaker = None
    for message in chat:
        if _speaker(message) == last_speaker == "user":
            rewritten.append(_turn("assistant", _BLANK))
        last_speaker = _speaker(message) or last_speaker
        rewritten.append(message)
    return rewritten


def _user_speaks_first(template: Template, chat: Chat) -> Chat:
    """For an assistant that begins with a greeting, or a chat whose start was cut off."""
    first = next((place for place, one in enumerate(chat) if one["role"] != "system"), None)
    if first is None or chat[first]["role"] != "assistant":
        return chat
    return [*chat[:first], _turn("user", _BLANK), *chat[first:]]


def _instruction_in_last_question(template: Template, chat: Chat) -> Chat:
    """The earlier Mistrals' templates put it there themselves, but only if nothing follows."""
    questions = [place for place, message in enumerate(chat) if message["role"] == "user"]
    if chat[0]["role"] != "system" or not questions or questions[-1] == len(chat) - 1:
        return chat
    if _loss(template, [_INSTRUCTION, _QUESTION]):  # it has no place for an instruction at all
        return chat
    last = questions[-1]
    return [*chat[1:last], joined([chat[0], chat[last]]), *chat[last + 1 :]]


def _start_of_last_turn(chat: Chat) -> int:
    """The place after the last question."""
    return max((place + 1 for place, one in enumerate(chat) if one["role"] == "user"), default=0)


def _speaker(message: Message) -> str | None:
    """Calls, results and instructions don't count as turns."""
    is_turn = message["role"] in ("user", "assistant") and "tool_calls" not in message
    return message["role"] if is_turn else None


def _turn(role: str, content: Json, **more: Json) -> Message:
    return {"role": role, "content": content, **more}


def _exchange(
    *ids: str, content: str = "", arguments: Json = None, result: Json = "result"
) -> Chat:
    """A question, a message with a call for each id, and their results."""
    ids = ids or ("a" * ID_LENGTH,)
    function = {"name": "f", "arguments": arguments or {"key": "value"}}
    calls = [{"id": one, "type": "function", "function": function} for one in ids]
    results = [_turn("tool", result, tool_call_id=one, name="f") for one in ids]
    return [_QUESTION, _turn("assistant", content, tool_calls=calls), *results]


_INSTRUCTION = _turn("system", "instruction")
_QUESTION = _turn("user", "question")
_ANSWER = _turn("assistant", "answer")
_THOUGHT = _turn("assistant", "", reasoning_content="thought")

# In order: a fit may leave work for a later one.
_FITS = (
    _Fit(_thoughts_in_content, [_QUESTION, _THOUGHT | _ANSWER]),
    _Fit(_arguments_as_objects, _exchange(arguments='{"key": "val')),
    _Fit(_arguments_as_text, _exchange()),
    _Fit(_calls_in_content, _exchange()),
    _Fit(_results_as_text, _exchange(result=[{"key": "value"}])),
    _Fit(_short_ids, _exchange("call_0123456789")),
    _Fit(_text_before_calls, _exchange(content="text")),
    _Fit(_no_text_inside_a_turn, None),
    _Fit(_one_call_a_message, _exchange("a" * ID_LENGTH, "b" * ID_LENGTH)),
    _Fit(_no_empty_answers, [_QUESTION, _ANSWER | {"content": ""}, _QUESTION]),
    _Fit(functools.partial(_no_empty_answers, with_thought=True), [_QUESTION, _THOUGHT, _QUESTION]),
    _Fit(_joined_neighbours, [_QUESTION, _QUESTION]),
    _Fit(_one_answer_a_turn, [_QUESTION, _ANSWER, *_exchange()[1:], _ANSWER]),
    _Fit(_user_speaks_first, [_ANSWER, _QUESTION]),
    _Fit(_user_speaks_first, [*_exchange()[1:], _QUESTION]),
    _Fit(_answer_before_each_question, [*_exchange(), _QUESTION]),
    _Fit(_instruction_in_last_question, [_INSTRUCTION, _QUESTION, _ANSWER]),
)
