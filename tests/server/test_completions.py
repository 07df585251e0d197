"""What the official client gets equals what the `LLM` gives in process."""

import collections

import jax
import numpy as np
import pytest

from jspec.server import limits
from tests import tiny
from tests.server.running import KEY

CHAT = [{"role": "user", "content": "Hi"}]


def test_choices_equal_the_llms_whole_and_streamed(client, llm):
    prompts, ask = ["ab", "héllo"], {"n": 2, "seed": 5, "temperature": 1.5, "top_p": 0.9}
    ask |= {"presence_penalty": 0.5, "frequency_penalty": 0.1}
    own = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.1}
    expected = [one for prompt in prompts for one in llm.generate(prompt, 30, **ask, **own)]
    ask |= {"model": "tiny", "prompt": prompts, "max_tokens": 30}
    ask["extra_body"] = own | {"return_token_ids": True}

    whole = client.completions.create(**ask)
    assert [(one.index, one.text, one.token_ids) for one in whole.choices] == [
        (index, one.text, one.token_ids) for index, one in enumerate(expected)
    ]
    assert whole.choices[2].prompt_token_ids == expected[2].prompt_token_ids
    tokens = sum(len(one.token_ids) for one in expected)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (8, tokens)

    *chunks, last = client.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    parts = collections.defaultdict(list)
    for chunk in chunks:
        parts[chunk.choices[0].index].append(chunk.choices[0])
    for index, choice in enumerate(whole.choices):
        assert "".join(part.text for part in parts[index]) == choice.text
        assert [token for part in parts[index] for token in part.token_ids] == choice.token_ids
        reasons = [part.finish_reason for part in parts[index]]
        assert reasons == [None] * (len(reasons) - 1) + [choice.finish_reason]
    assert not last.choices and last.usage.total_tokens == whole.usage.total_tokens
    assert len({chunk.id for chunk in chunks}) == 1


def test_defaults_are_openais(client, llm):
    def text(**ask):
        return client.completions.create(model="tiny", prompt="a", **ask).choices[0].text

    assert (
        text(seed=3, stop="", suffix=None, max_tokens=16.0, user="me")
        == llm.generate("a", 16, temperature=1.0, seed=3).text
    )
    assert text(seed=-1) == llm.generate("a", 16, temperature=1.0, seed=2**64 - 1).text
    assert text(temperature=9) != text(temperature=9)
    assert text(top_p=0, extra_body={"top_k": -1}) == llm.generate("a", 16).text


def test_each_way_to_end(client, llm):
    def choice(**ask):
        ask = {"temperature": 0, "return_token_ids": True} | ask
        return client.completions.create(model="tiny", prompt="a", extra_body=ask).choices[0]

    letters = {"structured_outputs": {"choice": ["one (two) 3."]}}
    ends = [choice(**letters), choice(**letters, stop=["o)"]), choice(**letters, max_tokens=2)]
    ends.append(choice(**letters, stop="o)", include_stop_str_in_output=True))
    assert [(one.text, one.finish_reason, one.stop_reason) for one in ends] == [
        ("one (two) 3.", "stop", None),
        ("one (tw", "stop", "o)"),
        ("on", "length", None),
        ("one (two)", "stop", "o)"),
    ]
    first = llm.complete("a", 1)[0]
    stopped = choice(stop_token_ids=[first])
    assert (stopped.token_ids, stopped.stop_reason) == ([first], first)
    letter = llm.tokenizer.encode("(")
    assert (
        choice(
            logit_bias={str(letter[0]): 100}, stop_token_ids=letter, include_stop_str_in_output=True
        ).text
        == "("
    )
    ending = {"logit_bias": {str(tiny.END): 100}}
    assert choice(**ending).token_ids == [tiny.END]
    assert len(choice(**ending, min_tokens=3).token_ids) == 4
    assert choice(**ending, ignore_eos=True, skip_special_tokens=False).text == "<end>" * 16


def test_echo_gives_the_prompts_logprobs(client, llm):
    prompt = llm.tokenizer.encode("a€b") * 20
    ask = {"model": "tiny", "prompt": prompt, "echo": True, "temperature": 0, "logprobs": 2}
    by_id = {"return_tokens_as_token_ids": True}
    (choice,) = client.completions.create(**ask, max_tokens=3, extra_body=by_id).choices
    ids = prompt + llm.complete(prompt, 3)
    exact = np.asarray(jax.nn.log_softmax(tiny.forward(llm.model, ids)))[:-1]
    assert choice.logprobs.tokens == [f"token_id:{token}" for token in ids]
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
    places = choice.logprobs.token_logprobs[1:], choice.logprobs.top_logprobs[1:], ids[1:], exact
    for logprob, top, token, row in zip(*places, strict=True):
        likeliest = {f"token_id:{one}": row[one] for one in (*np.argsort(-row)[:2], token)}
        assert top == pytest.approx(likeliest, abs=1e-3) and top[f"token_id:{token}"] == logprob

    (choice,) = client.completions.create(**ask, max_tokens=0).choices
    assert choice.text == "a€b" * 20 and choice.finish_reason == "length"
    assert choice.logprobs.tokens[:5] == ["a", r"bytes:\xe2", r"bytes:\x82", r"bytes:\xac", "b"]
    assert [choice.logprobs.text_offset[place] for place in (0, 1, 4, 5)] == [0, 1, 2, 3]
    (choice,) = client.completions.create(**ask | {"prompt": "a"}, max_tokens=0).choices
    assert choice.logprobs.token_logprobs == [None]
    (choice,) = client.completions.create(
        **ask | {"prompt": [tiny.END, *prompt[:2]]}, max_tokens=0
    ).choices
    assert choice.logprobs.text_offset == [0, 0, 1]


def test_prompt_logprobs_are_as_vllms_on_both_routes(server, llm, monkeypatch):
    ask = {"max_tokens": 1, "prompt_logprobs": 2, "return_token_ids": True}
    chat = server.send("/v1/chat/completions", ask | {"messages": CHAT})[1]
    ids = chat["prompt_token_ids"]
    exact = np.asarray(jax.nn.log_softmax(tiny.forward(llm.model, ids)))
    first, *rest = chat["prompt_logprobs"]
    assert first is None
    for entries, token, row in zip(rest, ids[1:], exact[:-1], strict=True):
        order = np.argsort(-row).tolist()
        assert list(map(int, entries)) == list(dict.fromkeys([token, *order[:2]]))
        assert entries[str(token)]["decoded_token"] == llm.tokenizer.decode([token])
        for name, entry in entries.items():
            assert entry["logprob"] == pytest.approx(row[int(name)], abs=1e-3)
            assert entry["rank"] == order.index(int(name)) + 1

    choices = server.send("/v1/completions", ask | {"prompt": [ids, ids[:1]], "n": 2})[1]["choices"]
    assert [one["prompt_logprobs"] for one in choices] == [[None, *rest]] * 2 + [[None]] * 2
    monkeypatch.setattr(limits, "MOST_PROMPT_LOGPROBS", 3 * len(ids))
    assert server.send("/v1/completions", ask | {"prompt": ids, "n": 2})[0] == 400


def test_what_clients_for_vllm_send(client, llm):
    def answer(**more):
        ask = {"temperature": 0, "return_token_ids": True} | more
        return client.completions.create(model="tiny", prompt="abcd", extra_body=ask)

    idle = {"spaces_between_special_tokens": False, "length_penalty": 1.0, "bad_words": []}
    idle |= {"vllm_xargs": {}, "thinking_token_budget": -1, "truncate_prompt_tokens": -1}
    plain = answer(**idle, request_id="mine")
    assert (plain.id, plain.choices[0].token_ids) == ("cmpl-mine", llm.complete("abcd", 16))
    for side, kept in ("left", "cd"), ("right", "ab"):
        (choice,) = answer(truncate_prompt_tokens=2, truncation_side=side, echo=True).choices
        assert choice.text == kept + llm.generate(kept, 16).text
    letters = {"allowed_token_ids": llm.tokenizer.encode("xy"), "bad_words": ["xx", "yy"]}
    assert answer(**letters).choices[0].text in ("xy" * 8, "yx" * 8)


def test_logprobs_name_what_the_text_shows_whole_and_streamed(client):
    ask = {"model": "tiny", "prompt": "<end>é", "echo": True, "logprobs": 0, "stop": "cd"}
    ask["extra_body"] = {"structured_outputs": {"choice": ["acbcde"]}}
    (whole,) = client.completions.create(**ask).choices
    assert whole.text == "<end>éacb"
    assert whole.logprobs.tokens == ["<end>", r"bytes:\xc3", r"bytes:\xa9", *"acb", "", ""]
    assert whole.logprobs.text_offset == [0, 5, 5, 6, 7, 8, 9, 9]
    parts = [chunk.choices[0] for chunk in client.completions.create(**ask, stream=True)]
    for field in "tokens", "text_offset", "token_logprobs":
        streamed = [one for part in parts for one in getattr(part.logprobs, field)]
        assert streamed == pytest.approx(getattr(whole.logprobs, field), abs=1e-4)


def test_a_chat_equals_the_llms(client, llm):
    ask = {"model": "tiny", "messages": CHAT, "seed": 1, "max_completion_tokens": 20}
    ask |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"return_token_ids": True}}
    expected = llm.generate(CHAT, 20, temperature=1.0, seed=1, top_logprobs=2)
    whole = client.chat.completions.create(**ask)
    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert whole.prompt_token_ids == expected.prompt_token_ids
    entries = choice.logprobs.content
    assert [one.logprob for one in entries] == pytest.approx(expected.logprobs, abs=1e-4)
    assert b"".join(bytes(one.bytes) for one in entries).decode(errors="replace") == expected.text
    assert [one.logprob for one in entries[3].top_logprobs] == pytest.approx(
        list(expected.top_logprobs[3].values()), abs=1e-4
    )
    with client.chat.completions.stream(**ask | {"stop": expected.text[-3:]}) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert streamed.message.content == expected.text[:-3]
    assert [one.token for one in streamed.logprobs.content] == [one.token for one in entries]


def test_a_chat_may_fill_the_context_and_no_more(server):
    chat = {"messages": [{"role": "user", "content": "a" * 1000}], "ignore_eos": True}
    status, answer = server.send("/v1/chat/completions", chat)
    assert (status, answer["usage"]["total_tokens"]) == (200, 1024)
    assert answer["choices"][0]["finish_reason"] == "length"
    status, answer = server.send("/v1/chat/completions", chat | {"max_tokens": 8})
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
    assert server.send("/v1/chat/completions", chat | {"max_tokens": 7})[0] == 200


def test_tokenizing_and_back(server, llm):
    _, answer = server.send("/tokenize", {"prompt": "é<end>", "return_token_strs": True})
    assert answer == {
        "count": 3,
        "max_model_len": 1024,
        "tokens": llm.tokenizer.encode("é<end>"),
        "token_strs": ["Ã", "©", "<end>"],
    }
    assert server.send("/detokenize", {"tokens": answer["tokens"]}) == (200, {"prompt": "é<end>"})
    chat = {"messages": CHAT, "chat_template_kwargs": {"enable_thinking": True}}
    tokens = server.send("/tokenize", chat)[1]["tokens"]
    assert llm.tokenizer.decode(tokens) == "<user>Hi<assistant><think>\n"


def test_models(client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").max_model_len == 1024


def test_the_harness_gets_the_same_scores_as_in_process(server, llm, chat_checkpoint, monkeypatch):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    remote = LocalCompletionsAPI(
        model="tiny",
        base_url=f"{server.url}/v1/completions",
        tokenizer=str(chat_checkpoint),
        tokenizer_backend="huggingface",
        batch_size=2,
    )
    greedy = next(
        (prompt, text)
        for prompt in map(chr, range(65, 123))
        if (text := llm.generate(prompt, 1).text).isalnum()
    )
    pairs = [("One, two,", " three"), ("€", "uro"), greedy]
    scores = remote.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    expected = llm.score(*map(list, zip(*pairs, strict=True)))
    assert [total for total, _ in scores] == pytest.approx([x.total for x in expected], abs=1e-3)
    assert [is_greedy for _, is_greedy in scores] == [False, False, True]
    ask = "Hello", {"until": ["\n"], "max_gen_toks": 20, "do_sample": False}
    texts = remote.generate_until([Instance("generate_until", {}, ask, 0)])
    assert texts == [llm.generate("Hello", 20, stop="\n").text]
