"""Tool calls, reasoning and formats, through the official client."""

import copy
import json
import re
from types import SimpleNamespace
from typing import Literal

import jax.numpy as jnp
import numpy as np
import pydantic
from openai.lib.streaming.chat import ChatCompletionStreamState
from transformers.utils import get_json_schema

from jspec.server.answer_reading import AnswerReading
from jspec.server.bodies import ChatBody, ChatFields
from jspec.server.chat_prompt import ChatTemplate
from jspec.server.parsing.calls import SYNTAXES
from jspec.server.parsing.families import Expected
from jspec.text.chat.formats import AnswerFormat
from tests.server.running import running
from tests.text.tokenizers_for_tests import byte_fallback, byte_level

CHAT = [{"role": "user", "content": "<think>Hi"}]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


class Move(pydantic.BaseModel):
    direction: Literal["up", "down"]


TOOLS = [
    {"type": "function", "function": {"name": "move", "parameters": Move.model_json_schema()}},
    {"type": "function", "function": {"name": "wait"}},
]
UP = '<tool_call>\n{"name": "move", "arguments": {"direction": "up"}}\n</tool_call>'
WAIT = '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'


def answers(client, **ask):
    """The whole one, having checked that a stream gives the same."""

    def summary(choice):
        message = choice.message
        calls = [(one.function.name, one.function.arguments) for one in message.tool_calls or ()]
        reasoning = getattr(message, "reasoning_content", None)
        return reasoning, message.content or None, calls, choice.finish_reason

    ask = {"model": "tiny", "messages": CHAT, "seed": 0, "max_tokens": 300} | ask
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**ask, stream=True):
        state.handle_chunk(chunk)
    whole = [summary(one) for one in client.chat.completions.create(**ask).choices]
    assert [summary(one) for one in state.current_completion_snapshot.choices] == whole
    return whole


def test_reasoning_content_and_calls_come_apart(client, say):
    say(f"<think>\nHm.\n</think>\n\nI will.\n{UP}\n{WAIT}")
    up, wait = ("move", '{"direction": "up"}'), ("wait", "{}")
    assert answers(client, tools=TOOLS) == [("Hm.", "I will.", [up, wait], "tool_calls")]
    unparsed = "Hm.", f"I will.\n{UP}\n{WAIT}", [], "stop"
    assert answers(client, tools=TOOLS, tool_choice="none") == [unparsed] == answers(client)
    cut = "Hm.", f"I will.\n{UP[:20]}", [], "length"
    assert answers(client, tools=TOOLS, max_tokens=50) == [cut]
    ask = {"model": "tiny", "messages": CHAT, "tools": TOOLS, "max_tokens": 85, "stream": True}
    choices = [chunk.choices[0] for chunk in client.chat.completions.create(**ask)]
    pieces = [call.function for one in choices for call in one.delta.tool_calls or ()]
    assert (pieces[0].name, choices[-1].finish_reason) == ("move", "length")
    assert "".join(piece.arguments for piece in pieces) == '{"direction": '


def test_an_answer_ends_at_its_one_call_or_at_a_stop_in_its_content(client, llm, say):
    def written(**ask):
        ask |= {"model": "tiny", "messages": CHAT, "extra_body": {"return_token_ids": True}}
        return llm.tokenizer.decode(client.chat.completions.create(**ask).choices[0].token_ids)

    thought = "<think>\nSay up.\n</think>\n\n"
    say(f"{thought}{UP}\n{WAIT}Go up. More")
    up, wait = ("move", '{"direction": "up"}'), ("wait", "{}")
    one = {"tools": TOOLS, "parallel_tool_calls": False}
    assert answers(client, **one) == [("Say up.", None, [up], "tool_calls")]
    assert written(**one) == thought + UP
    stopping = {"tools": TOOLS, "stop": ["up", "\n"]}
    assert answers(client, **stopping, n=2) == [("Say up.", "Go ", [up, wait], "tool_calls")] * 2
    assert written(**stopping).endswith("Go up")
    assert answers(client, stop="</think>") == [("Say up.", None, [], "stop")]
    assert answers(client, tools=TOOLS, stop="</tool_call>")[0][2:] == ([up], "tool_calls")


def test_a_model_that_may_think_still_skips_special_tokens(client, llm):
    ending = {"logit_bias": {llm.tokenizer.eos_token_id: 100}, "max_tokens": 2}
    for skips, content in (True, None), (False, "<end><end>"):
        more = {"ignore_eos": True, "skip_special_tokens": skips}
        assert answers(client, **ending, extra_body=more) == [(None, content, [], "length")]


def test_a_thought_that_the_prompt_opens(client, say):
    say(" Hm.</think>\nYes")
    assert answers(client, extra_body=THINKING) == [(" Hm.", "Yes", [], "stop")]
    assert answers(client, reasoning_effort="none") == [(None, " Hm.</think>\nYes", [], "stop")]
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>O"}]
    continued = answers(client, messages=begun, extra_body={"continue_final_message": True})
    assert continued == [(" Hm.", "Yes", [], "stop")]


def test_an_answer_goes_back_into_the_next_turn(client, llm, say):
    say(UP)
    first = client.chat.completions.parse(model="tiny", messages=CHAT, max_tokens=99, tools=[])
    assert first.choices[0].message.content == UP
    message = (
        client.chat.completions.create(model="tiny", messages=CHAT, tools=TOOLS).choices[0].message
    )
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "done"}
    for sent in message, message.model_dump():
        second = client.chat.completions.create(
            model="tiny",
            messages=[
                {"role": "developer", "content": [{"type": "text", "text": "Go"}]},
                sent,
                result,
            ],
            tools=TOOLS,
            max_tokens=1,
            extra_body={"return_token_ids": True},
        )
        assert llm.tokenizer.decode(second.prompt_token_ids) == (
            'In <tool_call>: movewait<system>Go<assistant>move{"direction": "up"}<tool>done'
            "<assistant>"
        )


def test_tool_choice_makes_even_a_random_model_call(client, llm):
    unthinking = {"logit_bias": {llm.tokenizer.encode("h")[0]: -100}, "temperature": 2, "n": 4}
    one = {"tools": TOOLS, "parallel_tool_calls": False, **unthinking}
    required = answers(client, tool_choice="required", **one)
    named = answers(client, tool_choice={"type": "function", "function": {"name": "move"}}, **one)
    for _, content, calls, reason in required + named:
        ((name, arguments),) = calls
        assert (content, reason) == (None, "tool_calls")
        assert Move.model_validate_json(arguments) if name == "move" else arguments == "{}"
    assert {calls[0][0] for _, _, calls, _ in named} == {"move"}


def test_a_call_that_the_grammar_did_not_hold_stays_in_the_thought(client, llm, monkeypatch):
    free = '<tool_call>{"name": "move", "arguments": {"direction": "left"}}</tool_call>'
    submit, words = type(llm).submit, {"grammar": None, "regex": re.escape(f"<think>{free}")}
    monkeypatch.setattr(llm, "submit", lambda *a, **k: submit(llm, *a, **k | words))
    assert answers(client, tools=TOOLS, tool_choice="required") == [(free, None, [], "stop")]


def test_a_schema_is_followed(client, llm):
    unthinking = {llm.tokenizer.encode("<")[0]: -100}
    ask = {"model": "tiny", "messages": CHAT, "seed": 0, "logit_bias": unthinking}
    assert isinstance(
        client.chat.completions.parse(**ask, response_format=Move).choices[0].message.parsed, Move
    )
    closing = {llm.tokenizer.encode("}")[0]: 100}
    ask |= {"logit_bias": unthinking | closing, "response_format": {"type": "json_object"}}
    assert json.loads(client.chat.completions.create(**ask).choices[0].message.content) == {}


def test_a_call_that_cannot_end_a_thought_does_not_end_its_budget(client, llm, monkeypatch):
    draft = llm.tokenizer.encode(UP)
    script, submit = np.array([*draft, *llm.tokenizer.encode("m" * 20)]), llm.submit

    def recite(logits, prefix):
        return logits.at[jnp.asarray(script)[prefix.position]].add(100)

    monkeypatch.setattr(llm, "submit", lambda *a, **k: submit(*a, **k, processors=[recite]))
    more = {"thinking_token_budget": len(draft) + 3, "structured_outputs": {"choice": ["ab"]}}
    ask = {"tools": TOOLS, "max_tokens": len(script), "extra_body": THINKING | more}
    assert [thought for thought, *_ in answers(client, **ask)] == [UP + "mmm"]


def test_a_thinking_budget_leaves_room_for_an_answer_under_any_grammar(client, llm):
    letters = {llm.tokenizer.encode("m")[0]: 50}
    ask = {"logit_bias": letters, "temperature": 0, "max_tokens": 120}
    more = THINKING | {"thinking_token_budget": 3}
    assert answers(client, **ask | {"max_tokens": 14}, extra_body=more) == [
        ("mmm", "mm", [], "length")
    ]
    rules = {"structured_outputs": {"grammar": 'root ::= "a" [b]'}}
    assert answers(client, **ask, extra_body=more | rules) == [("mmm", "ab", [], "stop")]
    waiting = {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False}
    called = "mmm", None, [("wait", "{}")], "tool_calls"
    assert answers(client, **ask, **waiting, extra_body=more) == [called]

    hidden = more | rules | {"include_reasoning": False}
    assert answers(client, **ask, extra_body=hidden) == [(None, "ab", [], "stop")]
    usage = client.chat.completions.create(
        model="tiny", messages=CHAT, **ask, extra_body=hidden
    ).usage
    assert usage.completion_tokens_details.reasoning_tokens == len("mmm\n</think>")


def test_a_tokenizers_own_response_template_is_used(client, llm, say, monkeypatch):
    calls = {
        "open_pattern": r"@(?P<name>\w+)",
        "close": ";",
        "content": "kv-lines",
        "repeats": True,
    }
    calls["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "(", "close": ")"}, "tool_calls": calls, "content": {}}
    template = {"start_anchor": "<assistant>", "fields": fields}
    monkeypatch.setattr(llm.tokenizer, "response_template", template, raising=False)
    say("(Hm)So. @move direction: up;")
    up = "move", '{"direction": "up"}'
    assert answers(client, tools=TOOLS) == [("Hm", "So.", [up], "tool_calls")]


def test_tools_and_histories_as_clients_write_them():
    def add(a: int) -> int:
        """Adds one.

        Args:
            a: a number
        """

    tool = get_json_schema(add)
    cut_off = {"id": "call_1", "function": {"name": "add", "arguments": '{"a'}}
    parts = [{"type": "thinking", "thinking": "Hm"}, *[{"type": "text", "text": "So"}] * 2]
    body = ChatFields(
        messages=[{"role": "assistant", "content": parts, "tool_calls": [cut_off]}],
        tools=[tool | {"function": tool["function"] | {"strict": True}}],
    )
    source = "{{ [tools, messages[0].reasoning_content, messages[0].content] | tojson }}"
    source += "|{{ messages[0].tool_calls[0].function.values() | join }}"
    text = ChatTemplate(byte_level()[0], {"chat_template": source}).render(body)
    assert "return" in tool["function"]
    assert text == json.dumps([[tool], "Hm", "So\nSo"]) + '|add{"a'


def test_a_template_that_would_drop_tools_or_calls(llm):
    def prompt_or_error(template, **body):
        with running(llm, chat_template_kwargs={"chat_template": template}) as server:
            body = {"messages": CHAT, "max_tokens": 0, "return_token_ids": True} | body
            status, answer = server.send("/v1/chat/completions", body)
        is_error = status != 200
        return (
            answer["error"]["message"]
            if is_error
            else llm.tokenizer.decode(answer["prompt_token_ids"])
        )

    bare = "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert "leaves out tools" in prompt_or_error(bare, tools=TOOLS)
    assert "doesn't know how" in prompt_or_error("{{ tools }}" + bare, tools=TOOLS)
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "wait", "arguments": ""}}]}
    assert "leaves out tool_calls" in prompt_or_error(bare, messages=[called, *CHAT])
    instructed = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, *CHAT]
    assert "role 'system'" in prompt_or_error("{{ messages[-1].content }}", messages=instructed)
    assert prompt_or_error(bare, messages=instructed) == "A\n\nB<think>Hi"
    like_smollm3 = bare + "{# <tool_call> #}"
    assert prompt_or_error(like_smollm3, messages=[called, *CHAT]) == WAIT + CHAT[0]["content"]


def test_markers_that_are_special_tokens_reach_the_parser():
    tokenizer = copy.deepcopy(byte_fallback()[0])
    tokenizer.add_tokens(
        ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'], True
    )
    served = SimpleNamespace(tokenizer=tokenizer, special_tokens={*tokenizer.added_tokens_decoder})
    form = AnswerFormat.of("<channel|> <|tool_call>")
    expected = Expected(form.thought, SYNTAXES[form.calls], {"wait": {}})
    body = ChatBody(stop=["<|im_start|> user", "</s>"])
    reading = AnswerReading(served, body, ("", np.array([97])), [], expected, None)
    assert (reading.settings["stop"], reading.settings["skip_special_tokens"]) == (["</s>"], False)

    text = '<|channel>thought\nH<s>m<channel|><|tool_call>call:wait{a:<|"|>b<|"|>}<tool_call|>'
    reader = reading.new_reader()
    ids = tokenizer.encode(f"{text}So<|im_start|>me<|im_start|> user")
    assert [reader.add(token) for token in ids] == [False] * (len(ids) - 1) + [True]
    message = reader.message.take_delta()
    assert (message["reasoning_content"], message["content"]) == ("Hm", "Some")
    assert message["tool_calls"][0]["function"] == {"name": "wait", "arguments": '{"a": "b"}'}
