import copy
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from jspec.text import prompts
from tests.text.tokenizers_for_tests import byte_fallback, byte_level

MODEL = SimpleNamespace(vocab_size=300, max_length=200, eos_ids=())
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
HI = {"role": "user", "content": "Hi"}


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
    lengths, model = [], SimpleNamespace(vocab_size=2, max_length=context, eos_ids=())
    counting = SimpleNamespace(encode=lambda text: lengths.append(len(text)) or [1])
    prompts.encode(counting, "x" * limit, model)
    with pytest.raises(ValueError, match=f"too long.*limit for this model is {limit:,}"):
        prompts.encode(counting, "x" * (limit + 1), model)
    assert lengths == [limit]


def test_tools_are_not_lost_on_a_prompt_that_is_no_chat(tokenizer):
    assert read(tokenizer, "a", enable_thinking=False) == "a"
    with pytest.raises(ValueError, match="tools go into the chat template"):
        read(tokenizer, "a", tools=[{"type": "function"}])
