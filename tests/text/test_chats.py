"""Chats reach the model whole, or are refused."""

import copy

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


def test_tools_reach_the_template_and_a_tool_call_has_text_to_join(tokenizer):
    assert read(tokenizer, [HI], tools=[{"name": "add"}]) == "1[user]Hi;[assistant]"
    joining = "{% for m in messages %}{{ '>' + m.content }}{% endfor %}"
    assert read(tokenizer, [HI, CALL], chat_template=joining) == ">Hi>"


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


@pytest.mark.filterwarnings("error")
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
        ([HI, BEGUN | {"reasoning_content": "Hm"}], {}, "reasoning_content"),
    ],
)
def test_what_a_template_leaves_out_is_named(chat, options, part, tokenizer):
    bare = "{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.content }}{% endfor %}"
    with pytest.warns(match=f"leaves out .*{part}") as warned:
        read(tokenizer, chat, chat_template=bare, **options)
    assert len(warned) == 1


@pytest.mark.filterwarnings("error")
def test_a_template_that_shows_everything_gets_no_warning(tokenizer):
    chat = [{"role": "system", "content": "a"}, HI, CALL, {"role": "tool", "content": [4]}, BEGUN]
    assert "add" in read(tokenizer, chat, tools=[{"name": "add"}])
