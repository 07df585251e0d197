import copy
import warnings
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from jspec.text import prompts
from tests.text.tokenizers_for_tests import byte_fallback, byte_level

MODEL = SimpleNamespace(vocab_size=300, max_length=200)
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
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, "</s>"
    return tokenizer


def read(tokenizer, given, **template_kwargs):
    """The text of each prompt's ids: one string for one prompt, and a list for a list."""
    each, alone = prompts.split(given)
    ids = [prompts.encode(tokenizer, one, MODEL, template_kwargs).ids for one in each]
    texts = [tokenizer.decode(row.tolist()) for row in ids]
    return texts[0] if alone else texts


def objects(*items):
    array = np.empty(len(items), object)
    array[:] = items
    return array


def test_every_form_of_one_prompt(tokenizer):
    text = "[user]Hi;[assistant]"
    ids = list(text.encode())
    forms = [text, ids, tuple(ids), np.uint16(ids), jnp.array(ids), pd.Series(ids), iter(ids)]
    forms += [
        [HI],
        HI,
        (HI,),
        objects(HI),
        tokenizer(text),
        tokenizer.backend_tokenizer.encode(text),
    ]
    forms += [tokenizer.apply_chat_template([HI], add_generation_prompt=True, return_dict=True)]
    assert [read(tokenizer, form) for form in forms] == [text] * len(forms)


@pytest.mark.parametrize("side", ["left", "right"])
def test_every_container_is_taken_by_position_and_without_padding(side, tokenizer):
    texts = ["a", "bcd"]
    ids = [list(text.encode()) for text in texts]
    padded = tokenizer(texts, padding=True, padding_side=side, return_tensors="np")
    containers = [tuple(texts), np.array(texts), iter(texts), dict(enumerate(texts)).values()]
    containers += [pd.Series(texts, index=[1, 0]), pd.Series(ids, index=[7, 3]), objects(*ids)]
    containers += [padded, dict(padded), tokenizer(texts), [tokenizer(text) for text in texts]]
    containers += [[tokenizer(text, return_tensors="np") for text in texts], ["a", ids[1]]]
    assert [read(tokenizer, one) for one in containers] == [texts] * len(containers)
    assert read(tokenizer, np.array([[97], [98]])) == ["a", "b"]
    assert read(tokenizer, pd.Series([objects(HI)] * 2)) == ["[user]Hi;[assistant]"] * 2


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
        ([HI | {"content": objects(*parts("Hi")), "tool_calls": None}], {}, "[assistant]"),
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


def test_a_start_token_is_added_to_text_once_and_never_to_a_chat():
    tokenizer = byte_fallback()[0]
    assert read(tokenizer, ["a", "<s>a"]) == ["<s>a"] * 2
    assert read(tokenizer, [HI], chat_template="{{ messages[0].content }}") == "Hi"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"a", "b"}, "a set lacks"),
        (pd.DataFrame({"prompt": ["a"]}), "one column"),
        (SimpleNamespace(column_names=["question"]), "one column"),
        (pd.Series(["a", None]), "text, token ids or chat messages"),
        ({"prompt": "a"}, "text, token ids or chat messages"),
        ([["a", "b"]], "text, token ids or chat messages"),
        (b"a", "text, token ids or chat messages"),
        ([[[1], [2]]], "must be one row"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "attention_mask has 1"),
        ({"input_ids": [[1], [2]], "attention_mask": [[1]]}, "attention_mask has 1"),
        ([HI | {"content": [{"type": "image_url"}]}], "only text parts.*image_url"),
        ([HI | {"content": None}], '"role" and "content"'),
    ],
)
def test_what_is_no_prompt_is_refused(given, message, tokenizer):
    with pytest.raises((TypeError, ValueError), match=message):
        read(tokenizer, given)


@pytest.mark.parametrize(("context", "limit"), [(None, 10**6), (200, 10**6), (10**5, 1_600_000)])
def test_text_past_the_limit_never_reaches_the_tokenizer(context, limit):
    lengths, model = [], SimpleNamespace(vocab_size=2, max_length=context)
    counting = SimpleNamespace(encode=lambda text: lengths.append(len(text)) or [1])
    prompts.encode(counting, "x" * limit, model)
    with pytest.raises(ValueError, match=f"too long.*limit for this model is {limit:,}"):
        prompts.encode(counting, "x" * (limit + 1), model)
    assert lengths == [limit]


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


def test_padding_with_no_mask_is_warned_of():
    padding = SimpleNamespace(pad_token_id=0, bos_token_id=1, eos_token_id=0)
    model = SimpleNamespace(vocab_size=9, max_length=9)
    for padded in [0, 5, 6], np.array([0, 0, 6]), {"input_ids": [5, 0, 0]}:
        with pytest.warns(match="padding id 0"):
            prompts.encode(padding, padded, model)
    with warnings.catch_warnings(action="error"):
        for whole in [5, 0], [5, 0, 0, 6], {"input_ids": [0, 5], "attention_mask": [1, 1]}:
            prompts.encode(padding, whole, model)
