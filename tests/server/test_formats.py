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
from jspec.server.message_parser import MessageParser, Reading
from tests.text.tokenizers_for_tests import byte_level

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"$ref": "#/$defs/Days"}},
    "$defs": {"Days": {"enum": [1, 2]}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "get-sun", "parameters": PARAMETERS}}]
CALL = "get-sun", {"city": "007", "days": 2}
JSON = json.dumps(CALL[1])
# What a chat template mentions, and an answer with the thought "Hm" if it can think.
ANSWERS = {
    "qwen3": (
        "</think> <tool_call>",
        f"<think>\nHm\n</think>\n\n<tool_call>\n"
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
    functions = [Function(**TOOLS[0]["function"])]
    parser, deltas = MessageParser(Reading(form.response_template(), "", functions, form.calls)), []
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
    ("family", "call"),
    [
        *(("qwen3", f"<tool_call>{body}</tool_call>") for body in ("{oops}", "[]", "7", "{}")),
        *(
            ("qwen3", f'<tool_call>{{"name": "a", {rest}}}</tool_call>')
            for rest in (
                '"b": 1',
                '"arguments": [1]',
                '"arguments": "hi"',
                '"arguments": {"n": NaN}',
            )
        ),
        ("qwen3.5", "<tool_call><function=f><parameter=s>abc</function></tool_call>"),
        ("qwen3.5", '<tool_call><function=f>{"n": 1}</function></tool_call>'),
    ],
)
def test_a_malformed_call_stays_text_and_the_next_is_read(family, call):
    form, good = AnswerFormat.of(ANSWERS[family][0]), ANSWERS[family][1].partition("\n\n")[2]
    assert parsed(form, f"So {call} and more ") == ("", f"So {call} and more ", [])
    assert parsed(form, call + good) == ("", call, [CALL])


def test_what_only_looks_like_a_call_and_the_text_around_one():
    def read(family, text, **settings):
        return parsed(AnswerFormat.of(ANSWERS[family][0]), text, **settings)[1:]

    stopped = "<tool_call><function=f><parameter=n>1</parameter><parameter=s>a"
    assert read("qwen3.5", stopped) == (stopped, [])
    assert read("llama3", '{"name": "Alice"}') == ('{"name": "Alice"}', [])
    call = formats.HERMES.spelling.of("get-sun", JSON)
    assert read("qwen3", f"One.\n{call}\nTwo.") == ("One.\nTwo.", [CALL])
    assert read("qwen3", "<think>Hm</think>\n\n    return x") == ("    return x", [])
    call = formats.MISTRAL.spelling.of("get-sun", JSON)
    assert read("ministral3", call + call[:-3], is_cut_short=True) == (call[:-3], [CALL])


@given(st.lists(st.sampled_from(["<", "tool_call", "think>", "</", " ", "\n", "a", "é", "{"])))
def test_text_with_no_markers_is_unchanged(pieces):
    text = "".join(pieces)
    if not text.lstrip().startswith("<think>"):
        assert parsed(QWEN3, *pieces) == ("", text, [])


def allows(text, form=QWEN3, **changes):
    settings = {"is_thinking": False, "constraint": {}, "must_call": False}
    settings |= {
        "functions": [Function(**TOOLS[0]["function"], strict=True)],
        "may_call_several": True,
    }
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
    assert not allows(thought + call, AnswerFormat(None, formats.HERMES), must_call=True)
    assert not allows(call.replace('"days"', '"nights"'))
    odd = {"name": "get-sun", "parameters": {"type": "array", "uniqueItems": True}}
    assert allows(call, functions=[Function(**odd)], must_call=True)
    with pytest.raises(ValueError, match=r"the tool get-sun: .*uniqueItems"):
        allows(call, functions=[Function(**odd, strict=True)])
    for answer in "12", call:
        assert allows(answer, constraint=schema) and allows(thought + answer, constraint=schema)
        assert allows(f"Hm</think>{answer}", constraint=schema, is_thinking=True)
        assert not allows(answer, constraint=schema, is_thinking=True)
    assert not allows("twelve", constraint=schema)
    for text, is_allowed in ("a/1", True), (f"{thought}a/٣", True), ("a/", False):
        assert allows(text, constraint={"regex": r"a/\d"}, functions=[]) == is_allowed
