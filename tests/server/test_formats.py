"""Each family's way to write thoughts and calls: reading it, and holding a model to it."""

import dataclasses
import itertools
import json
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

from jspec.grammar import Lexicon
from jspec.server.answer_grammar import answer_grammar
from jspec.server.bodies import Function
from jspec.server.parsing.argument_types import typed_argument
from jspec.server.parsing.calls import SYNTAXES
from jspec.server.parsing.cursor import Cursor
from jspec.server.parsing.families import Expected, FamilyParser
from jspec.server.parsing.message import Ending, GrowingMessage
from jspec.server.parsing.reader import AnswerReader
from jspec.server.parsing.response_template import describes
from jspec.server.parsing.values import json_of
from jspec.text.chat import formats
from jspec.text.chat.formats import AnswerFormat
from jspec.text.tokenizer import detokenizer_after
from tests.text.tokenizers_for_tests import byte_level

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"$ref": "#/$defs/Days"}},
    "$defs": {"Days": {"enum": [1, 2]}},
    "required": ["city"],
}
SUN = {"name": "get-sun", "parameters": PARAMETERS}
CALL = "get-sun", {"city": "007", "days": 2}
JSON = json.dumps(CALL[1])


def dumped(value):
    return json.dumps(value, ensure_ascii=False)


def as_json(name, arguments, key="arguments"):
    return dumped({"name": name, key: arguments})


def as_tags(name, arguments):
    texts = {k: dumped(v) if isinstance(v, dict | list) else str(v) for k, v in arguments.items()}
    tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<function={name}>\n{tags}</function>"


def as_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def as_python(name, arguments):
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


class Writing(NamedTuple):
    """How a family's template or model card writes calls, and what its template mentions."""

    signs: str
    call: Callable[[str, dict], str]
    separator: str = ""
    around: str = "%s"

    @property
    def form(self):
        return AnswerFormat.of(self.signs)

    def of(self, *calls):
        return self.around % self.separator.join(self.call(*call) for call in calls)


QWEN, LLAMA = "</think> <tool_call>", "Environment: ipython"
WRITINGS = {
    "qwen3": Writing(QWEN, lambda *c: f"<tool_call>\n{as_json(*c)}\n</tool_call>", "\n"),
    "qwen3 in one tag": Writing(QWEN, as_json, "\n", "<tool_call>%s</tool_call>"),
    "qwen3.5": Writing(
        f"{QWEN} <function=", lambda *c: f"<tool_call>\n{as_tags(*c)}\n</tool_call>", "\n"
    ),
    "qwen3-coder": Writing("<function=", lambda *c: f"{as_tags(*c)}\n</tool_call>", "\n"),
    "gemma4": Writing(
        "<channel|> <|tool_call>", lambda n, a: f"<|tool_call>call:{n}{as_gemma(a)}<tool_call|>"
    ),
    "ministral3": Writing("[/THINK] [ARGS]", lambda n, a: f"[TOOL_CALLS]{n}[ARGS]{dumped(a)}"),
    "mistral 3.2": Writing("[ARGS]", lambda n, a: f"[TOOL_CALLS]{n}[CALL_ID]a1[ARGS]{dumped(a)}"),
    "mistral": Writing("[TOOL_CALLS]", as_json, ", ", "[TOOL_CALLS] [%s]"),
    "granite": Writing("<|tool_call|>", as_json, ", ", "<|tool_call|>[%s]"),
    "granite 3.1": Writing("<|tool_call|>", as_json, ", ", "<tool_call>[%s]"),
    "llama3": Writing(LLAMA, lambda *c: as_json(*c, "parameters"), "\n"),
    "llama3 tagged": Writing(LLAMA, lambda *c: as_json(*c, "parameters"), "; ", "<|python_tag|>%s"),
    "llama3 functions": Writing(LLAMA, lambda n, a: f"<function={n}>{dumped(a)}</function>"),
    "llama3 python": Writing(LLAMA, as_python, ", ", "[%s]"),
    "llama3 built in": Writing(LLAMA, lambda n, a: "<|python_tag|>" + as_python(f"{n}.call", a)),
}
QWEN3 = WRITINGS["qwen3"].form
HERMES_CALL = WRITINGS["qwen3"].of(CALL)


def parsed(form, text, sizes=(), tools=None, is_cut_short=False, held="", **ending):
    """The reasoning, content and calls, which are the same whole and in pieces of `sizes`."""

    def read(pieces, streams_calls=True):
        message = GrowingMessage(Ending(**ending), streams_calls)
        expected = Expected(form.thought, SYNTAXES[form.calls], tools or {"get-sun": PARAMETERS})
        parser, deltas = FamilyParser(expected._replace(start_of_held_call=held), message), []
        for piece in pieces:
            parser.feed(piece)
            deltas.append(message.take_delta())
        parser.finish(is_cut_short)
        message.finish()
        deltas.append(message.take_delta())
        calls = joined_calls(deltas)
        assert leaves_calls_open or len(calls) == len(message.calls)
        for index in calls.keys() - message.calls:
            with pytest.raises(json.JSONDecodeError):
                json.loads(calls[index][1])
        return (
            "".join(delta.get("reasoning_content", "") for delta in deltas),
            "".join(delta.get("content", "") for delta in deltas),
            [(calls[index][0], json.loads(calls[index][1])) for index in message.calls],
        )

    cuts = np.cumsum([0, *(sizes or [1] * len(text)), len(text)]).tolist()
    leaves_calls_open = False
    whole = read([text], streams_calls=False)
    leaves_calls_open = "get-sun" in whole[1]  # a broken call is text, and a stream has begun it
    assert read(text[start:end] for start, end in itertools.pairwise(cuts)) == whole
    return whole


def joined_calls(deltas):
    calls = {}
    for piece in (piece for delta in deltas for piece in delta.get("tool_calls", ())):
        name, so_far = calls.get(piece["index"]) or (piece["function"]["name"], "")
        calls[piece["index"]] = name, so_far + piece["function"]["arguments"]
    return calls


STRINGS = [
    *("a", "007", "true", "é😀", " ", "\n", '"', "'", "\\", "{", "}", "]", ",", ":", ";", "b:1"),
    *(
        "<tool_call>",
        "</tool_call>",
        "</think>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "[/THINK]",
        "<channel|>",
    ),
    *("<|tool_call>", "<tool_call|>", '<|"|>x', "</parameter>x", "<parameter=p>", "</function>"),
    *("a</parameter></function></tool_call>", "a</parameter><parameter=b>"),
    *(HERMES_CALL, WRITINGS["qwen3.5"].of(CALL)),
]
KEYS = ["a", "Content-Type", "x.y", "größe", "name"]
INNER_KEYS = [*KEYS, "two words", "dc:title", "$ref", "1", "a[0]", "http://a.b/c"]
SCALARS = [0, -7, 10**30, 2.5, 1e-7, True, False, None]
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
TYPES |= {list: "array", dict: "object"}


def any_value(draw, depth=0):
    kind = draw.randrange(5 if depth < 2 else 3)
    if kind < 2:
        return "".join(draw.choices(STRINGS, k=draw.randrange(4)))
    if kind == 2:
        return draw.choice(SCALARS)
    items = [any_value(draw, depth + 1) for _ in range(draw.randrange(3))]
    return items if kind == 3 else dict(zip(draw.sample(INNER_KEYS, 2), items, strict=False))


@pytest.mark.parametrize("family", WRITINGS)
def test_what_a_family_writes_is_read_back_equal(family):
    writing, draw = WRITINGS[family], random.Random(0)
    form = writing.form
    for _ in range(25):
        calls = [
            (name, {key: any_value(draw) for key in draw.sample(KEYS, draw.randrange(4))})
            for name in draw.sample(["f", "get-sun", "mcp:files/read.all"], draw.randint(1, 3))
        ]
        tools = {
            name: {"properties": {key: {"type": TYPES[type(v)]} for key, v in arguments.items()}}
            for name, arguments in calls
        }
        thought = draw.choice(["", "Hm,\n\nso"]) if form.thought else ""
        content = draw.choice(["", "I <will>."]) if form.calls.opening else ""
        start = (form.thought.spelled(thought) if thought else "") + content + "\n" * bool(content)
        if thought and not content and draw.random() < 0.5:
            start = start.removesuffix(form.thought.closing)
        as_forced = form.calls.spelled((name, dumped(arguments)) for name, arguments in calls)
        for text in start + writing.of(*calls), start + as_forced:
            sizes = draw.choices([1, 2, 3, 5, 8, 40], k=len(text) // 6)
            assert parsed(form, text, sizes, tools) == (thought, content, calls), text


@pytest.mark.parametrize("family", WRITINGS)
def test_a_call_is_passed_on_as_it_is_written(family):
    form, message = WRITINGS[family].form, GrowingMessage(Ending(), streams_calls=True)
    parser = FamilyParser(Expected(None, SYNTAXES[form.calls], {"get-sun": PARAMETERS}), message)
    text = WRITINGS[family].of(("get-sun", {"days": "2", "city": 'a "b"\nc|d'}))
    parser.feed(text.partition("|d")[0])
    so_far = '{"days": 2, "city": "a \\"b\\"\\nc'
    assert joined_calls([message.take_delta()]) == {0: ("get-sun", so_far)} and not message.calls


def test_a_streamed_call_with_a_key_twice_or_a_character_in_halves():
    text = formats.HERMES.spelled([("get-sun", '{"city": "a", "city": "\\ud83d\\ude00"}')])
    assert parsed(QWEN3, text) == ("", "", [("get-sun", {"city": "😀"})])


@pytest.mark.parametrize("family", WRITINGS)
def test_a_call_that_is_cut_short_stays_text(family):
    form, call = WRITINGS[family].form, WRITINGS[family].of(CALL)
    for length in range(len(call.removesuffix("\n</tool_call>").removesuffix("]"))):
        assert parsed(form, call[:length], [7], is_cut_short=True) == ("", call[:length], [])


@pytest.mark.parametrize(
    ("family", "call"),
    [
        *(("qwen3", f"<tool_call>{body}</tool_call>") for body in ("{oops}", "[]", "7", "{}", "")),
        *(
            ("qwen3", f'<tool_call>{{"name": "a", {rest}}}</tool_call>')
            for rest in (
                '"b": 1',
                '"arguments": [1]',
                '"arguments": "hi"',
                '"arguments": {"n": NaN}',
                '"arguments": {}, "parameters": {"n": 1}',
                '"arguments": {"n": ' + "[" * 999,
            )
        ),
        ("qwen3.5", "<tool_call><function=f><parameter=s>abc</function></tool_call>"),
        ("qwen3.5", '<tool_call><function=f>{"n": 1}</function></tool_call>'),
        ("gemma4", "<|tool_call>call:f{city:Paris}<tool_call|>"),
    ],
    ids=lambda text: text[:70],
)
def test_a_malformed_call_stays_text_and_the_next_is_read(family, call):
    form, good = WRITINGS[family].form, WRITINGS[family].of(CALL)
    assert parsed(form, f"So {call} and more ") == ("", f"So {call} and more ", [])
    assert parsed(form, call + good) == ("", call, [CALL])


@pytest.mark.parametrize("opening", ["<tool_call><function=f><parameter=a>", '<tool_call>{a:<|"|>'])
def test_calls_that_are_opened_for_ever_are_read_in_linear_time(opening, monkeypatch):
    looks, sees = itertools.count(), Cursor.sees
    monkeypatch.setattr(Cursor, "sees", lambda *given: (next(looks), sees(*given))[1])
    text = opening * 200
    assert parsed(WRITINGS["qwen3.5"].form, text, [99]) == ("", text, [])
    assert next(looks) < 10 * len(text)


def test_what_only_looks_like_a_call_and_the_text_around_one():
    llama, ministral = WRITINGS["llama3"].form, WRITINGS["ministral3"]
    for text in '{"name": "Alice"}', " [print(a=1)]", "[1, 2]", f"So {WRITINGS['llama3'].of(CALL)}":
        assert parsed(llama, text) == ("", text, [])
    assert parsed(QWEN3, f"One.\n{HERMES_CALL}\nTwo.") == ("", "One.\nTwo.", [CALL])
    assert parsed(QWEN3, "<think>Hm</think>\n\n    return x") == ("Hm", "    return x", [])
    assert parsed(QWEN3, HERMES_CALL.removesuffix("</tool_call>")) == ("", "", [CALL])
    call = ministral.of(CALL)
    assert parsed(ministral.form, call + call[:-3], is_cut_short=True) == ("", call[:-3], [CALL])


def test_arguments_that_are_nearly_json_and_numbers_that_no_float_holds():
    def arguments(text):
        message = GrowingMessage(Ending())
        parser = FamilyParser(Expected(syntaxes=SYNTAXES[formats.HERMES]), message)
        parser.feed(formats.HERMES.spelled([("f", text)]))
        return message.take_delta()["tool_calls"][0]["function"]["arguments"]

    exact = r'{"a": [0.12345678901234567890123, 1e999, 1.10], "b": "\ud83d"}'
    assert arguments(exact) == arguments(json.dumps(exact)) == exact
    assert arguments("""{'a': 'it\\'s "so"', "b": "1\n2", "c": [None,],}""") == json.dumps(
        {"a": 'it\'s "so"', "b": "1\n2", "c": [None]}
    )


def test_text_with_no_markers_is_unchanged():
    draw, pieces = (
        random.Random(0),
        ["<", "tool_call>", "think", "</", " ", "\n", "a", "é", "{", "["],
    )
    for writing in WRITINGS.values():
        for _ in range(20):
            text = "".join(draw.choices(pieces, k=8))
            assert parsed(writing.form, text) == ("", text, [])


@pytest.mark.parametrize(
    ("rest", "reasoning", "content", "calls"),
    [
        ("CALL", "Hm", "", 1),
        ("CALL\nCALL\n", "Hm", "", 2),
        ("CALL\nCALL\nor not", "Hm\nCALL\nCALL\nor not", "", 0),
        ("CALL no.\n</think>", "Hm\nCALL no.", "", 0),
        ("CALL no.\n</think>\n\nCALL", "Hm\nCALL no.", "", 1),
        ("CALL no, but\nCALL", "Hm\nCALL no, but", "", 1),
        ("CALL\n</think>\n", "Hm", "", 1),
        ("CALL would do.</think>\n\nNo", "Hm\nCALL would do.", "No", 0),
        ("CALL</think>CALL", "Hm\nCALL", "", 1),
        ("in <tool_call></tool_call> tags", "Hm\nin <tool_call></tool_call> tags", "", 0),
    ],
)
def test_a_call_ends_a_thought_unless_it_is_a_draft(rest, reasoning, content, calls):
    text = "<think>\nHm\n" + rest.replace("CALL", HERMES_CALL)
    said = reasoning.replace("CALL", HERMES_CALL), content
    for is_cut_short in False, True:
        assert parsed(QWEN3, text, is_cut_short=is_cut_short) == (*said, [CALL] * calls)
    assert parsed(QWEN3, text, after_one_call=True) == (*said, [CALL] * min(calls, 1))


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3 in one tag"])
def test_under_a_grammar_only_a_call_that_it_held_ends_a_thought(family):
    form, free = WRITINGS[family].form, WRITINGS[family].of(("get-sun", {"nights": 1}))
    text, held = f"<think>{free}\n{HERMES_CALL}", form.calls.up_to_name
    assert allows(text, form)
    assert parsed(form, text, held=held) == (free, "", [CALL])
    assert parsed(form, f"<think>{free}</think>", held=held) == (free, "", [])


@pytest.mark.parametrize(
    ("tags", "arguments"),
    [
        ("<city>\n007</><days>2</>", CALL[1]),
        ("<city>\n007</><days>\n2\n</>\n", CALL[1]),
        ("<city>\n007</>", {"city": "007"}),
        ("<days>\n2\n</>\n" * 2, {"days": 2}),
        ("<days>\n2\n</>\n<days>\n1\n</>\n", None),
        ("<city>\n007\n<days>\n2\n</>\n", CALL[1]),
        ("<city>\na\n<days>\n1\n</>\n<days>\n2\n</>\n", {"city": "a\n<days>\n1", "days": 2}),
        ("<city>\na\n<days>1</>.\n</>\n", {"city": "a\n<days>1</>."}),
        ("<city>\na\n<other>\n1\n</>\n", {"city": "a\n<other>\n1"}),
    ],
)
def test_tags_that_are_closed_carelessly(tags, arguments):
    def spelled(text):
        return text.replace("<", "<parameter=").replace("<parameter=/>", "</parameter>")

    form, bare = WRITINGS["qwen3.5"].form, f"<function=get-sun>{spelled(tags)}</function>"
    call = f"<tool_call>{bare}</tool_call>"
    if arguments is None:
        assert parsed(form, call) == ("", call, [])
        return
    found = "get-sun", {k: spelled(v) if k == "city" else v for k, v in arguments.items()}
    assert parsed(form, call * 3) == ("", "", [found] * 3)
    assert parsed(form, f"{bare}\nDone.") == ("", "Done.", [found])


def test_a_value_that_is_cut_short_does_not_end_at_tags_that_it_quotes():
    text = "<tool_call><function=f><parameter=a>\nEnd with </parameter></function></tool_call> and"
    assert parsed(WRITINGS["qwen3.5"].form, text, is_cut_short=True) == ("", text, [])


def test_a_quoted_argument_is_cast_only_where_no_string_is_allowed():
    schemas = {"a": either("integer"), "b": either("integer", "string"), "c": either("integer")}
    schemas["d"] = {"anyOf": [{}, {"type": "integer"}]}
    given = {"a": "3", "b": "3", "c": "3.5", "d": "3", "e": "3"}
    text = WRITINGS["qwen3"].of(("f", given))
    assert parsed(QWEN3, text, tools={"f": {"properties": schemas}})[2] == [("f", given | {"a": 3})]


def test_a_run_of_whitespace_is_looked_at_once():
    message = GrowingMessage(Ending(stops=["\n\nQ"]))
    for _ in range(99):
        message.add_text("content", "\n")
        assert len(message._held) <= 2
    message.add_text("content", "Q")
    assert message.take_delta() == {"content": "\n" * 97}


def test_stop_strings_count_only_in_the_content():
    text = f"<think>\nSay 007.\n</think>\n\n{HERMES_CALL}\nIt is 00, 007.\n{HERMES_CALL}"
    assert parsed(QWEN3, text, stops=["007"]) == ("Say 007.", "It is 00, ", [CALL])
    assert parsed(QWEN3, text, stops=["\n"], shows_stop=True)[1:] == ("It is 00, 007.\n", [CALL])
    assert parsed(QWEN3, text, stops=["is 00,", " 0"])[1] == "It is"
    assert parsed(QWEN3, "a 00", stops=["007"])[1] == "a 00"


def test_a_special_token_is_hidden_but_not_its_spelling_nor_in_a_call():
    tokenizer, message = byte_level()[0], GrowingMessage(Ending())
    start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
    parser = FamilyParser(Expected(syntaxes=SYNTAXES[formats.HERMES]), message)
    detokenizer = detokenizer_after(tokenizer, np.array([97]), skips_special=False)
    reader = AnswerReader(detokenizer, parser, message, ends={end}, hidden={start})
    call = tokenizer.encode(formats.HERMES.spelled([("f", '{"html": "<s>"}')]))
    for token in start, *"é<s>".encode(), *call, end:
        reader.add(token)
    reader.finish(is_cut_short=False)
    delta = message.take_delta()
    assert start in call and delta["content"] == "é<s>"
    assert delta["tool_calls"][0]["function"]["arguments"] == '{"html": "<s>"}'


def either(*types):
    return {"anyOf": [{"type": name} for name in types]}


@pytest.mark.parametrize(
    ("schema", "cast", "kept"),
    [
        ({"type": "string"}, {}, ["1", "true", "{}", '"a"', " a "]),
        (
            either("string", "integer"),
            {"2134": "2134"},
            ["02134", "1_0", "+1", "-0", "1.0", "1e3", " 1", "12345678901234567890", "٣"],
        ),
        (either("string", "number"), {"1.5": "1.5"}, ["1.10", "1e999", "NaN"]),
        ({"type": "integer"}, {" 3 ": "3", "3.0": "3.0", "9" * 30: "9" * 30}, ["3.5", ".5"]),
        ({"type": "number"}, {"007": "7", ".5": "0.5", "+1": "1", "1e3": "1e3"}, ["NaN", "inf"]),
        ({"type": "integer"}, {"007": "7", "-01": "-1"}, ["TRUE", ""]),
        ({"type": "boolean"}, {"True": "true", "TRUE": "true", "false": "false"}, ["yes"]),
        (either("string", "boolean"), {"true": "true"}, ["TRUE"]),
        ({"type": "string", "nullable": True}, {"None": "null"}, ["1"]),
        ({"type": "array"}, {"['a', None]": '["a", null]'}, ["[1", "{}"]),
        ({"enum": ["1", 2, None]}, {"2": "2", "null": "null"}, ["1"]),
        ({"const": 5}, {"5": "5"}, ["true"]),
        ({"$ref": "#/properties/key"}, {"5": "5"}, ["05"]),
        (
            {"description": "anything"},
            {'{"a":[1.10]}': '{"a": [1.10]}', "7": "7", "True": "true"},
            ["02134", "{a: 1}", '"a"', "[1] "],
        ),
    ],
)
def test_no_cast_loses_anything(schema, cast, kept):
    roots = {"properties": {"key": schema}}, {"allOf": [{"additionalProperties": schema}]}
    for root in roots:
        assert {text: json_of(typed_argument(text, "key", root)) for text in cast} == cast
        assert [typed_argument(text, "key", root) for text in kept] == kept


def test_a_tokenizers_response_template_is_known_for_its_familys():
    calls = {"open_pattern": r"<\|tool_call>call:(?P<name>\w+)", "close": "<tool_call|>"}
    calls |= {"content": "json", "transform": {"name": "{name}", "arguments": "{content}"}}
    template = {"start_anchor": "model", "fields": {"tool_calls": calls, "content": {}}}
    assert describes(template, formats.GEMMA4) and not describes(template, formats.XML)


def allows(text, form=QWEN3, **changes):
    settings = {"is_thinking": False, "constraint": {}, "must_call": False}
    settings |= {
        "functions": [Function(**SUN, strict=True)],
        "may_call_several": True,
    }
    tokenizer, _ = byte_level()
    lexicon = Lexicon(tokenizer, len(tokenizer), [tokenizer.eos_token_id])
    matcher = lexicon.matcher(answer_grammar(form, **settings | changes))
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize("calls", SYNTAXES, ids=lambda calls: calls.sign)
def test_a_grammar_holds_calls_to_their_schema(calls):
    spellings = [dataclasses.replace(calls, opening=one) for one in calls.other_openings]
    for thought, spelling in itertools.product([None, QWEN3.thought], [calls, *spellings]):
        form = AnswerFormat(thought, calls)
        call, wrong = (spelling.spelled([("get-sun", one)]) for one in (JSON, '{"city": 7}'))
        for must_call in True, False:
            assert allows(call, form, must_call=must_call)
            assert not allows(wrong, form, must_call=must_call)
            assert not allows(f" {wrong}", form, must_call=must_call)
            assert allows("Just text", form, must_call=must_call) != must_call
    assert allows(calls.spelled([("get-sun", JSON)] * 2), form) == (calls.separator is not None)


@pytest.mark.parametrize("must_call", [True, False])
@pytest.mark.parametrize("opening", ["<think>", ""])
def test_under_a_grammar_a_call_ends_a_thought_and_a_mention_does_not(must_call, opening):
    settings = {"must_call": must_call, "is_thinking": not opening}
    thought = f"{opening}In <tool_call></tool_call> tags\n"
    for ending in "", "</think>\n\n":
        assert allows(thought + ending + HERMES_CALL, **settings)
        assert not allows(thought + ending + HERMES_CALL.replace("days", "nights"), **settings)


def test_what_each_kind_of_request_allows():
    call, schema = HERMES_CALL, {"json_schema": {"type": "integer"}}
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
