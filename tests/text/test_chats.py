"""Chats reach the model whole, or are refused."""

import copy
import re

import numpy as np
import pytest

from jspec.text import chat as chats
from tests.text.tokenizers_for_tests import byte_level

TEMPLATE = (
    "{{ tools | length if tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{{ m.tool_calls[0].name if 'tool_calls' in m }};{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ '!' if enable_thinking is false }}{% endif %}"
)
HI = {"role": "user", "content": "Hi"}
BEGUN = {"role": "assistant", "content": "Well"}
CALL = {"role": "assistant", "tool_calls": [{"name": "add"}]}


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = copy.deepcopy(byte_level()[0])
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def read(tokenizer, chat, **template_kwargs):
    return chats.render(tokenizer, chat, template_kwargs)


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("chat", "template_kwargs", "after_hi"),
    [
        ([HI, BEGUN], {}, "[assistant]Well"),
        ([HI, BEGUN], {"continue_final_message": False}, "[assistant]Well;[assistant]"),
        ([HI, BEGUN], {"add_generation_prompt": True}, "[assistant]Well;[assistant]"),
        ([HI, BEGUN | {"content": ""}], {}, "[assistant]"),
        ([HI, BEGUN | {"content": parts("Well")}], {}, "[assistant]Well"),
        ([HI, BEGUN | {"tool_calls": []}], {}, "[assistant]Well"),
        ([HI | {"content": parts("H", "i")}], {}, "[assistant]"),
        ([HI | {"content": np.array(parts("Hi")), "tool_calls": None}], {}, "[assistant]"),
        ([HI], {"enable_thinking": False}, "[assistant]!"),
        ([HI, CALL], {}, "[assistant]add;[assistant]"),
        ([HI, CALL | {"content": None}], {}, "[assistant]add;[assistant]"),
        ([HI, {"role": "tool", "content": [1, 2]}], {}, "[tool][1, 2];[assistant]"),
    ],
)
def test_chats_as_people_write_them(chat, template_kwargs, after_hi, tokenizer):
    before = repr(chat)
    assert read(tokenizer, chat, **template_kwargs) == "[user]Hi;" + after_hi
    assert repr(chat) == before


def test_a_tool_call_has_text_to_join(tokenizer):
    joining = "{% for m in messages %}{{ '>' + m.content }}{{ m.tool_calls or '' }}{% endfor %}"
    assert read(tokenizer, [HI, CALL], chat_template=joining).startswith(">Hi>[{'name': 'add'")


def test_tools_reach_the_template_without_strict(tokenizer):
    tool = {"function": {"name": "add", "strict": True, "parameters": {"strict": 1}}}
    text = read(tokenizer, [HI], tools=[tool], chat_template="{{ tools }}{{ messages[0].content }}")
    assert text == "[{'function': {'name': 'add', 'parameters': {'strict': 1}}}]Hi"


def test_a_role_that_the_template_skips_is_refused(tokenizer):
    chat = [HI, {"role": "human", "content": " Why?"}]
    assert read(tokenizer, chat) == "[user]Hi;[human] Why?;[assistant]"
    skipping = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(ValueError, match="leaves out messages with the role 'human'"):
        read(tokenizer, chat, chat_template=skipping)


THINKING = (
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<{{ m.reasoning_content }}>{% endif %}{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.mark.parametrize("content", [{"content": ""}, {"content": None}, {}])
def test_a_thought_that_has_begun_is_kept(content, tokenizer):
    chat = [HI, {"role": "assistant", "reasoning_content": "Hm", **content}]
    assert read(tokenizer, chat, chat_template=THINKING) == "[user]Hi;[assistant]<Hm>"
    by_name = {"chat_template": THINKING, "continue_final_message": "reasoning_content"}
    theirs = tokenizer.apply_chat_template(
        [HI, chat[1] | {"content": ""}], tokenize=False, **by_name
    )
    assert read(tokenizer, chat, **by_name) == theirs and "<Hm" in theirs


@pytest.mark.parametrize(
    ("chat", "options", "part"),
    [
        ([HI], {"tools": [{"name": "add"}]}, "tools"),
        ([HI], {"documents": [{"title": "a", "text": "b"}]}, "documents"),
        ([HI, CALL], {}, "tool_calls"),
        ([{"role": "system", "content": "Be brief"}, HI], {}, "role 'system'"),
        ([HI, {"role": "tool", "content": "4"}], {}, "role 'tool'"),
        ([HI, {"role": "tool", "content": 0}], {}, "role 'tool'"),
        ([{"role": "system", "content": "Be brief"}, HI, BEGUN], {}, "role 'system'"),
        ([HI, BEGUN | {"reasoning_content": "Hm"}], {}, "reasoning_content"),
    ],
)
def test_what_a_template_leaves_out_is_refused(chat, options, part, tokenizer):
    bare = "{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.content }}{% endfor %}"
    with pytest.raises(ValueError, match=f"leaves out .*{part}"):
        read(tokenizer, chat, chat_template=bare, **options)


def test_a_call_whose_arguments_are_left_out_is_refused(tokenizer):
    with pytest.raises(ValueError, match=r"leaves out .*the arguments of tool_calls"):
        read(tokenizer, [HI, calling(call("a"))])


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(id_, arguments='{"n": 1}'):
    return {"id": id_, "type": "function", "function": {"name": "f", "arguments": arguments}}


def calling(*calls, content=None, **more):
    return say("assistant", content, tool_calls=list(calls), **more)


def result(id_, content="r"):
    return say("tool", content, tool_call_id=id_)


def each_message(body):
    return "{% for m in messages %}[{{ m.role[0] }}]" + body + "{% endfor %}"


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('No') }}{% endif %}"


def each_call(body="{{ c.function.arguments | tojson }}"):
    return "{% for c in m.tool_calls %}{{ c.function.name }}" + body + "{% endfor %}"


TEXT = "{{ m.content if m.content is string }}"
FIRST_INSTRUCTION = each_message("{{ m.content if m.role != 'system' or loop.first }}")
# Each has one habit of a published template.
SHOWS_ALL = each_message("{{ m.reasoning_content }}{{ m.content }}" + each_call())
ONLY_TEXT = each_message(TEXT) + "{# <tool_call> </think> #}"
THOUGHTS_AS_PARTS = each_message(TEXT + each_call()) + "{# [/THINK] #}"
DROPS_EARLIER_THOUGHTS = each_message("{{ m.content.split('</think>')[-1] }}")
BY_KEY = each_message(
    TEXT + each_call("{% for k, v in c.function.arguments | items %}({{ k }}={{ v }}){% endfor %}")
)
ARGUMENTS_AS_TEXT = each_message(TEXT + each_call("{{ ' ' + c.function.arguments }}"))
CALLS_OR_TEXT = each_message("{{ m.content if not m.tool_calls }}" + each_call())
TEXT_AFTER_RESULTS = (
    "{% for m in messages if m.role != 'tool' %}[{{ m.role[0] }}]"
    + each_call("{{ c.function.arguments }}{{ messages[-1].content }}")
    + "{{ m.content }}{% endfor %}"
)
ENDS_A_TURN_AT_ANY_TEXT = (
    "{% for m in messages %}{% set question = messages[loop.index:] | selectattr('role', 'eq', "
    "'user') | list %}{% if m.role == 'user' or loop.previtem.role == 'user' %}[{{ m.role[0] }}]"
    "{% endif %}{{ '(%s)' % m.reasoning_content if m.reasoning_content and not question }}"
    + each_call()
    + "{{ m.content if not m.tool_calls }}{{ ';' if m.content and m.role != 'tool' }}{% endfor %}"
)
FIRST_AS_A_QUESTION = each_message(TEXT + "{% if not loop.first %}" + each_call() + "{% endif %}")
THOUGHT_OR_TEXT = each_message(
    refusing("not (m.content or m.reasoning_content)") + "{{ m.reasoning_content }}" + TEXT
)
ONE_CALL = each_message(refusing("m.tool_calls | length > 1") + TEXT + each_call())
NO_EMPTY_ANSWER = each_message(refusing("not m.content") + TEXT)
TAKING_TURNS = (
    "{% for m in messages if m.role in ['user', 'assistant'] and not m.tool_calls %}"
    + refusing("m.role != loop.cycle('user', 'assistant')")
    + "{% endfor %}"
    + CALLS_OR_TEXT
)
INSTRUCTION_AT_THE_END = each_message("{{ m.content if m.role != 'system' or loop.revindex == 2 }}")
A, B = say("system", "A"), say("developer", "B")
F = 'f{"n": 1}'
STEP = calling(call("a"), content="So", reasoning="Hm"), result("a")


@pytest.mark.parametrize(
    ("template", "chat", "text"),
    [
        (FIRST_INSTRUCTION, [A, B, say("system", parts("C")), HI], "[s]A\n\nB\n\nC[u]Hi"),
        (FIRST_INSTRUCTION, [B, HI], "[s]B[u]Hi"),
        (SHOWS_ALL, [HI, HI, calling(call("a"), content="So"), B], f"[u]Hi[u]Hi[a]So{F}[s]B"),
        (
            SHOWS_ALL,
            [HI, calling(call("a"), call("b", "")), result("b", "2"), result("a", "1")],
            f"[u]Hi[a]{F}f{{}}[t]1[t]2",
        ),
        (
            ONLY_TEXT,
            [HI, calling(call("a"), reasoning="Hm"), result("a", {"n": "é"})],
            '[u]Hi[a]<think>\nHm\n</think>\n<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n'
            '</tool_call>[t]{"n": "é"}',
        ),
        (
            THOUGHTS_AS_PARTS,
            [HI, say("assistant", "So", reasoning_content="Hm"), HI],
            "[u]Hi[a][THINK]Hm[/THINK]So[u]Hi",
        ),
        (
            THOUGHTS_AS_PARTS,
            [
                say("system", [*parts("As in "), {"type": "thinking", "thinking": "this"}]),
                calling(call("a"), content=[{"type": "thinking", "thinking": parts("Hm")}]),
            ],
            f"[s]As in [THINK]this[/THINK][a][THINK]Hm[/THINK]{F}",
        ),
        (DROPS_EARLIER_THOUGHTS, [HI, BEGUN | {"thinking": "Hm"}, HI], "[u]Hi[a]Well[u]Hi"),
        (BY_KEY, [calling(call("a"), call("b", '{"n": "cu'))], '[a]f(n=1)f(arguments={"n": "cu)'),
        (BY_KEY, [calling(call("a", r'{"n": "\ud83d"}'))], r'[a]f(arguments={"n": "\ud83d"})'),
        (ARGUMENTS_AS_TEXT, [calling(call("a", {"n": 1}), call("b", "{"))], '[a]f {"n": 1}f {'),
        (CALLS_OR_TEXT, [HI, calling(call("a"), content="So")], f"[u]Hi[a]So[a]{F}"),
        (
            TEXT_AFTER_RESULTS,
            [HI, calling(call("a"), content="So"), result("a")],
            "[u]Hi[a]So[a]f{'n': 1}r",
        ),
        (
            ONE_CALL,
            [calling(call("a"), call("b", "{}"), call("c")), result("a", "1"), HI],
            f"[a]{F}[t]1[a]f{{}}[a]{F}[u]Hi",
        ),
        (CALLS_OR_TEXT, [HI, calling(call("a"), content="\n\n")], f"[u]Hi[a]{F}"),
        (ENDS_A_TURN_AT_ANY_TEXT, [HI, *STEP, *STEP], f"[u]Hi;[a](Hm\n\nSo){F}r(Hm\n\nSo){F}r"),
        (ENDS_A_TURN_AT_ANY_TEXT, [HI, *STEP, BEGUN, HI], f"[u]Hi;[a]{F}rSo\n\nWell;[u]Hi;"),
        (ENDS_A_TURN_AT_ANY_TEXT, [HI, *STEP, HI], f"[u]Hi;[a]{F}rSo;[u]Hi;"),
        (ENDS_A_TURN_AT_ANY_TEXT, [HI, BEGUN, calling(call("a"))], f"[u]Hi;[a](Well){F}"),
        (ONLY_TEXT, [HI, BEGUN | {"reasoning": "Hm"}, HI], "[u]Hi[a]Well[u]Hi"),
        (
            THOUGHTS_AS_PARTS,
            [HI, say("assistant", "[THINK]Hm[/THINK]So", reasoning="Hm"), HI],
            "[u]Hi[a][THINK]Hm[/THINK]So[u]Hi",
        ),
        (FIRST_AS_A_QUESTION, [calling(call("a")), result("a")], f"[u] [a]{F}[t]r"),
        (THOUGHT_OR_TEXT, [HI, say("assistant", "", reasoning="Hm")], "[u]Hi[a]Hm"),
        (NO_EMPTY_ANSWER, [HI, say("assistant", "", reasoning="Hm"), HI], "[u]Hi[a] [u]Hi"),
        (TAKING_TURNS, [A, calling(call("a")), result("a"), HI], f"[s]A[u] [a]{F}[t]r[a] [u]Hi"),
        (NO_EMPTY_ANSWER, [HI, say("assistant", None), HI], "[u]Hi[a] [u]Hi"),
        (TAKING_TURNS, [A, BEGUN, HI, HI], "[s]A[u] [a]Well[u]Hi\n\nHi"),
        (TAKING_TURNS, [HI, calling(call("a")), result("a"), HI], f"[u]Hi[a]{F}[t]r[a] [u]Hi"),
        (
            TAKING_TURNS,
            [HI, calling(call("a"), content="So"), result("a"), BEGUN, HI],
            f"[u]Hi[a]{F}[t]r[a]So\n\nWell[u]Hi",
        ),
        (INSTRUCTION_AT_THE_END, [A, HI], "[s]A[u]Hi"),
        (INSTRUCTION_AT_THE_END, [A, HI, BEGUN], "[u]A\n\nHi[a]Well"),
    ],
    ids=lambda _: "",
)
def test_a_valid_chat_is_fitted_to_its_template(template, chat, text, tokenizer):
    before = copy.deepcopy(chat)
    assert read(tokenizer, chat, chat_template=template) == text
    assert chat == before


def test_a_later_instruction_that_the_template_leaves_out_is_refused(tokenizer):
    with pytest.raises(ValueError, match=r"leaves out .*role 'system'"):
        read(tokenizer, [A, HI, B], chat_template=FIRST_INSTRUCTION)
    only_first = each_message(refusing("m.role == 'system' and not loop.first") + TEXT)
    for template in FIRST_INSTRUCTION, only_first:
        with pytest.raises(ValueError, match="later system message: put that text in a user"):
            read(tokenizer, [A, HI, B], chat_template=template)


def test_no_text_can_pass_for_a_part_that_is_left_out(tokenizer):
    chat = [A, say("user", "735190460000000")]
    with pytest.raises(ValueError, match=r"leaves out .*role 'system'"):
        read(tokenizer, chat, chat_template="{{ messages[-1].content }}")


def test_ids_are_shortened_alike_each_time_and_only_for_a_template_that_needs_it(tokenizer):
    shown = each_message(
        each_call("{{ c.function.arguments }}<{{ c.id }}>")
        + "{% if m.role == 'tool' %}<{{ m.tool_call_id }}>{% endif %}{{ m.content }}"
    )
    checking = each_message(each_call(refusing("c.id | length != 9"))) + shown

    def ids(chat, template=checking):
        return re.findall("<(.*?)>", read(tokenizer, chat, chat_template=template))

    given = ["call_abcdefghi", "other_abcdefghi", "abcdefghi"]
    chat = [HI, calling(*map(call, given)), *map(result, given)]
    assert ids(chat, shown) == given * 2
    short = ids(chat)[:3]
    assert ids(chat) == short * 2 and len(set(short)) == 3 and short[2] == given[2]
    assert all(re.fullmatch("[a-z0-9]{9}", one) for one in short)
    longer = ids([*chat, calling(call(None)), say("tool", "r")])
    assert longer[:6] == short * 2 and longer[6] == longer[7] not in short
