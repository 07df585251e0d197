"""Each family's way to write thoughts and calls: reading it, and holding a model to it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jspec.grammar import Lexicon
from jspec.server import formats
from jspec.server.answer_grammar import answer_grammar
from jspec.server.bodies import Function
from jspec.server.formats import AnswerFormat
from jspec.server.message_parser import MessageParser
from tests.text.tokenizers_for_tests import byte_level

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "get-sun", "parameters": PARAMETERS}}]
CALL = "get-sun", {"city": "007", "days": 2}
JSON = json.dumps(CALL[1])
# What a chat template mentions, and an answer with the thought "Hm" if it can think.
ANSWERS = {
    "qwen3": (
        "</think> <tool_call>",
        f'<think>\nHm\n</think>\n\n<tool_call>\n'
        f'{{"name": "get-sun", "arguments": {JSON}}}\n</tool_call>',
    ),
    "qwen3.5": (
        "</think> <tool_call> <function=",
        "<think>\nHm\n</think>\n\n<tool_call>\n<function=get-sun>\n<parameter=city>\n007\n"
        "</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    ),
    "gemma4": (
        "<channel|> <|tool_call>",
        '<|channel>thought\nHm<channel|><|tool_call>call:get-sun{city:<|"|>007<|"|>,days:2}<tool_call|>',
    ),
    "ministral3": (
        "[/THINK] [TOOL_CALLS] [ARGS]",
        f"[THINK]Hm[/THINK][TOOL_CALLS]get-sun[ARGS]{JSON}",
    ),
    "mistral": ("[TOOL_CALLS]", f'[TOOL_CALLS] [{{"name": "get-sun", "arguments": {JSON}}}]'),
    "llama3": (
        "Environment: ipython",
        f'<|python_tag|>{{"name": "get-sun", "parameters": {JSON}}}',
    ),
}
QWEN3 = AnswerFormat.of(ANSWERS["qwen3"][0])


def parsed(form, *pieces, is_cut_short=False):
    parser, deltas = MessageParser(form.response_template(), "", TOOLS), []
    for piece in pieces:
        parser.feed(piece)
        deltas.append(parser.take_delta())
    parser.finish(is_cut_short)
    deltas.append(parser.take_delta())
    functions = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
    return (
        *(
            "".join(one.get(field, "") for one in deltas)
            for field in ("reasoning_content", "content")
        ),
        [(one["name"], json.loads(one["arguments"])) for one in functions],
    )


@pytest.mark.parametrize("family", ANSWERS)
def test_a_familys_answer_is_read(family):
    template, answer = ANSWERS[family]
    form = AnswerFormat.of(template)
    thought = "Hm" * bool(form.thought)
    assert parsed(form, answer) == parsed(form, *answer) == (thought, "", [CALL])
    call = answer.partition(form.thought.closing)[2].lstrip() if form.thought else answer
    if form.calls.separator is not None:
        assert parsed(form, f"Well.\n{call}{form.calls.separator}{call}") == (
            "",
            "Well.",
            [CALL] * 2,
        )
    for length in range(len(call) - 12):
        assert parsed(form, call[:length], is_cut_short=True) == ("", call[:length], [])


@pytest.mark.parametrize(
    "body", ["{oops}", "[]", "7", '{"arguments": {}}', '{"name": "a", "b": 1}']
)
def test_a_malformed_call_stays_text(body):
    answer = f"So <tool_call>{body}</tool_call> and more "
    assert parsed(QWEN3, answer) == ("", answer, [])


@given(st.lists(st.sampled_from(["<", "tool_call", "think>", "</", " ", "\n", "a", "é", "{"])))
def test_text_with_no_markers_is_unchanged(pieces):
    text = "".join(pieces)
    if not text.lstrip().startswith("<think>"):
        assert parsed(QWEN3, *pieces) == ("", text, [])


def allows(text, form=QWEN3, **changes):
    settings = {"is_thinking": False, "may_think": True, "constraint": {}, "must_call": False}
    settings |= {"functions": [Function(**TOOLS[0]["function"])], "may_call_several": True}
    tokenizer, _ = byte_level()
    lexicon = Lexicon(tokenizer, len(tokenizer), [tokenizer.eos_token_id])
    matcher = lexicon.matcher(answer_grammar(form, **settings | changes))
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize("family", [name for name in ANSWERS if name != "qwen3.5"])
def test_a_forced_call_can_be_read_back(family):
    form = AnswerFormat.of(ANSWERS[family][0])
    call, wrong = (form.calls.spelling.of("get-sun", one) for one in (JSON, '{"city": 7}'))
    assert parsed(form, call) == ("", "", [CALL])
    for must_call in True, False:
        assert allows(call, form, must_call=must_call)
        assert not allows(wrong, form, must_call=must_call)
        assert allows("Just text", form, must_call=must_call) != must_call


def test_what_each_kind_of_request_allows():
    call, schema = formats.HERMES.spelling.of("get-sun", JSON), {"json_schema": {"type": "integer"}}
    thought = "<think>Hm</think>\n\n"
    assert allows(f"{thought}So.\n{call}\n{call}")
    assert not allows(f"{call}\n{call}", may_call_several=False)
    assert allows(thought + call, must_call=True)
    assert not allows(thought + call, must_call=True, may_think=False)
    assert not allows(call.replace('"days"', '"nights"'))
    for answer in "12", call:
        assert allows(answer, constraint=schema) and allows(thought + answer, constraint=schema)
        assert allows(f"Hm</think>{answer}", constraint=schema, is_thinking=True)
        assert not allows(answer, constraint=schema, is_thinking=True)
    assert not allows("twelve", constraint=schema)
    for text, is_allowed in ("a/1", True), (f"{thought}a/٣", True), ("a/", False):
        assert allows(text, constraint={"regex": r"a/\d"}, functions=[]) == is_allowed
