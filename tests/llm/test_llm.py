import copy
import dataclasses
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jspec
from jspec import LLM
from jspec._internal import _memory
from jspec.llm.call import Call
from tests import gpus, tiny
from tests.engine.inside import worker

PROMPTS = ["abc abc abc", "x", "日本語 <end> ü", "the quick brown fox", "zz", "one two"]


@pytest.fixture(scope="module")
def llm(checkpoint):
    return LLM(checkpoint, batch_size=2, tune=False)


def plain(llm, prompt, count, seed=0, index=0, **settings):
    key = jax.random.fold_in(jax.random.key(seed), index)
    ids = llm.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    return tiny.plain(llm.model, ids, count, key, [tiny.END], **settings)


def test_a_completion_is_plain_decoding_with_its_text_and_statistics(llm):
    result = llm.generate("abc abc abc", 60)
    assert result.token_ids == plain(llm, "abc abc abc", 60) == llm.complete("abc abc abc", 60)
    assert result.text == llm.tokenizer.decode(result.token_ids, skip_special_tokens=True)
    assert (result.finish_reason, len(result.logprobs), len(result.sources)) == ("length", 60, 60)
    stats = result.stats
    assert stats.tokens_per_step == 60 / stats.steps > 1
    assert stats.accepted == 60 - result.sources.count("target") <= stats.drafted
    assert set(stats.acceptance_by_drafter) == {"Ngram", "Recycle"}
    assert 0 < stats.acceptance_by_depth[0] <= 1
    assert 0 < stats.prefill_seconds < stats.time_to_first_token


def test_many_prompts_follow_the_rule_for_keys_whatever_row_runs_them(llm):
    budgets = [3, 20, 0, 9, 120, 5]
    results = llm.generate(PROMPTS, budgets, temperature=1.0, seed=7)
    for index, (prompt, budget, result) in enumerate(zip(PROMPTS, budgets, results, strict=True)):
        assert result.token_ids == plain(llm, prompt, budget, 7, index, temperature=1.0)
    own = llm.complete(PROMPTS, 8, temperature=1.0, seed=range(6))
    assert llm.complete(PROMPTS[::-1], 8, temperature=1.0, seed=[5, 4, 3, 2, 1, 0]) == own[::-1]
    assert llm.complete(PROMPTS[3], 8, temperature=1.0, seed=jax.random.key(3)) == own[3]
    resumed = dict(llm.as_completed(PROMPTS, budgets, temperature=1.0, seed=7, skip={0, 4}))
    assert resumed == {index: results[index] for index in (1, 2, 3, 5)}
    for index, result in resumed.items():
        np.testing.assert_allclose(result.logprobs, results[index].logprobs, atol=1e-4)
    assert llm.generate([]) == []


def test_completions_are_equal_whatever_the_rounding_of_their_logprobs(llm):
    result = llm.generate("abc abc abc", 60)
    assert result == dataclasses.replace(result, logprobs=[p + 1e-6 for p in result.logprobs])
    assert result != dataclasses.replace(result, token_ids=result.token_ids[:-1])


def test_a_row_is_refilled_as_soon_as_it_finishes(llm):
    order = [
        index
        for index, _ in llm.as_completed(
            PROMPTS, [90, 2, 2, 2, 2, 2], temperature=2.0, seed=0, eos_ids=[259]
        )
    ]
    assert order == [1, 2, 3, 4, 5, 0]


def test_prompts_and_their_settings_go_by_position_in_any_container(llm):
    ids = llm.tokenizer.encode("<user>hi<assistant>")
    column = pd.Series([[{"role": "user", "content": "hi"}], "zz"], index=[1, 0])
    results = dict(llm.as_completed(column, pd.Series([6, 3], index=[1, 0])))
    expected = [plain(llm, ids, 6), plain(llm, "zz", 3)]
    assert [results[index].token_ids for index in range(2)] == expected
    short = llm.tokenizer.encode("z" * len(ids))
    padded = {"input_ids": [ids, short], "attention_mask": np.arange(len(ids))[None] < [[99], [2]]}
    assert llm.complete(padded, [6, 3]) == expected
    template = {"chat_template": "{{ messages[0].content }}{{ word }}", "word": "z"}
    chat = [{"role": "user", "content": "z"}]
    assert llm.complete(chat, 3, chat_template_kwargs=template) == expected[1]


def test_a_chat_also_ends_at_its_tokenizers_end_token(llm):
    def successor(_, tokens):
        return jax.nn.one_hot(tokens + 1, 260)

    model = jspec.models.from_function(successor, ())
    tokenizer = copy.deepcopy(llm.tokenizer)
    tokenizer.eos_token = "c"
    other = LLM(model, tokenizer=tokenizer, drafter=None, batch_size=1)
    template = {"chat_template_kwargs": {"chat_template": "{{ messages[0].content }}"}}
    chat = [{"role": "user", "content": "a"}]
    results = other.generate([chat, "a"], 4, **template)
    assert [(one.text, one.finish_reason) for one in results] == [("b", "eos"), ("bcde", "length")]
    assert other.generate(chat, 4, eos_ids=tiny.END, **template).text == "bcde"


def test_a_stop_string_may_hold_a_special_token(llm):
    settings = {"temperature": 9.0, "eos_ids": [-1], "seed": 1}
    outputs = llm.complete(PROMPTS, 100, **settings)
    index, ids = next((n, ids) for n, ids in enumerate(outputs) if tiny.END in ids[:-9])
    start = ids.index(tiny.END)
    end = next(n for n in range(start + 2, 100) if llm.tokenizer.decode(ids[n - 1]).isascii())
    stop = llm.tokenizer.decode(ids[start:end])
    result = llm.generate(PROMPTS, 100, stop=stop, **settings)[index]
    assert (result.token_ids, result.finish_reason) == (ids[:end], "stop")
    assert result.text == llm.tokenizer.decode(ids[:start])


def test_a_key_of_any_style_is_a_seed():
    def keys(count, seed):
        call = Call(count, 1, seed=seed)
        return [call.requests(n, [0], None, ())[0].noise_key.tolist() for n in range(count)]

    legacy = np.asarray(jax.random.PRNGKey(5))
    for seed in (legacy, jnp.asarray(legacy), jax.random.key(5)):
        assert keys(3, seed) == keys(3, 5)
    assert keys(2, [legacy] * 2) == keys(2, np.stack([legacy] * 2)) == keys(2, [5, 5])
    assert keys(2, np.uint32([3, 4])) == keys(2, [3, 4])


def test_one_failed_prompt_loses_no_other(llm):
    results = llm.generate(["", "x", "y" * 200, [999], None, "zz"], 4, on_error="return")
    assert [result.finish_reason == "error" for result in results] == [1, 0, 1, 1, 1, 0]
    assert "too long" in results[2].error and results[5].token_ids == plain(llm, "zz", 4)


def test_streams_join_to_the_text_and_stop_strings_cut_it_anywhere(llm):
    whole = llm.generate("abc", 100, temperature=1.5, seed=0, eos_ids=[259])
    assert "".join(llm.stream("abc", 100, temperature=1.5, seed=0, eos_ids=[259])) == whole.text
    text = llm.generate("abc abc abc", 60).text
    for start in range(0, len(text) - 3, 5):
        stop = text[start : start + 3]
        if "\ufffd" not in stop:
            assert "".join(llm.stream("abc abc abc", 60, stop=stop)) == text[: text.index(stop)]
    stop = next(c for c in whole.text[9:] if c.isascii())
    results = llm.generate(
        ["abc"] * 3, 100, temperature=1.5, seed=[0] * 3, stop=[stop], eos_ids=[259]
    )
    for result in results:
        assert (result.text, result.finish_reason) == (whole.text.partition(stop)[0], "stop")
        assert result.token_ids == whole.token_ids[: len(result.token_ids)]


def test_streams_can_be_interleaved(llm):
    first, second = llm.stream("abc", 30), llm.stream("zz", 30)
    pieces = [next(first)]
    assert "".join(second) == llm.generate("zz", 30).text
    assert "".join([*pieces, *first]) == llm.generate("abc", 30).text


def test_running_out_of_a_gpus_memory_names_the_share_that_jax_takes(monkeypatch):
    monkeypatch.setattr(_memory, "device_bytes", lambda: 1)
    with gpus.pretend("H100"), pytest.raises(MemoryError, match="XLA_CLIENT_MEM_FRACTION"):
        _memory.require_room("weights", weights=2, mesh=None, advice="use fewer")


def test_new_weights_settings_and_lengths_compile_nothing(checkpoint, compilations):
    llm = LLM(checkpoint, batch_size=2, tune=False)
    for _ in range(2):
        llm.generate(PROMPTS[:2], 5)
    other = jax.device_put(tiny.perturbed(llm.model, 0.5), jax.devices()[0])  # pinned, as by Orbax
    compilations.clear()
    llm.set_params(other)
    got = llm.complete(PROMPTS, 17, temperature=0.5, top_k=3, seed=9, repetition_penalty=1)
    assert not compilations
    assert llm.model.head[...] is other.head[...]
    assert got[3] == plain(llm, PROMPTS[3], 17, 9, 3, temperature=0.5, top_k=3)


def test_the_default_set_up_shows_its_drafters(checkpoint, draft_checkpoint):
    setup = LLM(checkpoint, draft_model_uri=draft_checkpoint).speculative_sampling
    assert "Ngram + Recycle + DraftModel" in repr(setup) and setup.k is None


def test_k_follows_the_schedule(checkpoint):
    llm = LLM(
        checkpoint, generation_kw_args={"draft_model_uri": checkpoint, "k": 3, "scheduler": 0.5}
    )
    result = llm.generate("zz", 4 + 5 + 7, eos_ids=[259])
    assert (result.stats.steps, result.stats.drafted) == (3, 3 + 4 + 6)
    assert result.token_ids == plain(llm, "zz", 16)


def test_a_missing_k_or_scheduler_gets_its_default(checkpoint):
    def setup(**settings):
        used = LLM(checkpoint, draft_model_uri=checkpoint, **settings).speculative_sampling
        return used.k, used.scheduler

    assert (setup(k=3), setup(generation_kw_args={"scheduler": 0})) == ((3, 2), (5, 0))
    assert LLM(checkpoint, drafter=None).speculative_sampling is None


def test_an_alignment_of_zero_keeps_drafts_that_the_target_would_not(checkpoint, draft_checkpoint):
    llm = LLM(checkpoint, draft_model_uri=draft_checkpoint, k=3, scheduler=0)
    loose = llm.generate("zz", 60, alignment=0.0, eos_ids=[259])
    assert loose.stats.steps == 15 and loose.token_ids != plain(llm, "zz", 60)


def test_a_users_own_model_needs_its_tokenizer():
    with pytest.raises(ValueError, match="tokenizer"):
        LLM(tiny.decoder())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"generation_kw_args": {"temperature": 1}}, "unknown key 'temperature'"),
        ({"k": 3}, "give draft_model_uri too"),
        ({"draft_model_uri": "x", "k": 0}, "k must be from 1 to 32"),
        ({"draft_model_uri": "x", "k": 2.5}, "k must be a static integer"),
        ({"draft_model_uri": "x", "scheduler": -1}, "scheduler must be"),
        ({"draft_model_uri": "x", "k": 2, "generation_kw_args": {"k": 3}}, "both"),
        ({"draft_model_uri": "x", "drafter": None}, "leave one out"),
        ({"draft_model_uri": "./missing"}, "model not found"),
        ({"drafter": "ngram"}, "drafter must be"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_a_bad_set_up_says_what_to_change(settings, message, checkpoint):
    with pytest.raises((ValueError, TypeError), match=message):
        LLM(checkpoint, **settings)


def test_a_draft_needs_its_tokenizer(checkpoint, tmp_path):
    draft = shutil.copytree(checkpoint, tmp_path / "draft")
    (draft / "tokenizer.json").unlink()
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        LLM(checkpoint, draft_model_uri=draft)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": "x" * 128}, "too long"),
        ({"prompt": [1, 260]}, "from 0 to 259"),
        ({"prompt": [1.5]}, "must hold integers"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"prompt": [{"text": "hi"}]}, '"role" and "content"'),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"max_new_tokens": [1, 2]}, "one for each of the 1 prompts"),
        ({"alignment": 1.5}, "alignment must be from 0 to 1"),
        ({"top_p": 0.5}, "give a temperature"),
        ({"temperature": -1}, "temperature"),
        ({"eos_ids": [260]}, "eos_ids must be below the vocabulary's size of 260"),
        ({"chat_template_kwargs": {"tokenize": True}}, "can't set tokenize"),
        ({"seed": -1}, "seed"),
        ({"stop": [""]}, "stop"),
        ({"top_q": 1}, "unknown setting 'top_q'"),
        ({"rule": jspec.rules.Traversal()}, "would bias"),
    ],
)
def test_a_bad_call_says_what_to_change(arguments, message, llm):
    for method in (llm.complete, llm.stream):
        with pytest.raises((ValueError, TypeError), match=message):
            method(**{"prompt": "x"} | arguments)


@pytest.mark.usefixtures("dense")
def test_a_dense_cache_takes_what_fits_and_is_refused_if_no_row_does(checkpoint, monkeypatch):
    llm = LLM(checkpoint, drafter=None)
    row = _memory.size_of(llm.model.init_cache(1, 192))
    monkeypatch.setattr(_memory, "bytes_in_use", lambda: 0)
    monkeypatch.setattr(_memory, "device_bytes", lambda: _memory.size_of(llm.model) + 4 * row)
    assert llm.complete(PROMPTS, 9) == [plain(llm, prompt, 9) for prompt in PROMPTS]
    assert 0 < worker(llm).pool.usage().bytes <= 2 * row
    llm.close()
    monkeypatch.setattr(_memory, "device_bytes", lambda: row)
    with pytest.raises(MemoryError, match="lower batch_size"):
        llm.generate(PROMPTS)


def test_a_prompt_too_long_for_memory_fails_alone(monkeypatch):
    model = jspec.models.from_function(lambda table, tokens: table[tokens], jnp.eye(10))
    monkeypatch.setattr(_memory, "device_bytes", lambda: 100_000)
    with pytest.raises(jspec.GenerationError, match=r"prompt 0 of 2 failed.* bytes") as raised:
        LLM(model, tokenizer=tiny.Ids(), drafter=None).complete([[1], [2]], [10**9, 3])
    assert [result.token_ids for result in raised.value.results] == [[], [2, 2, 2]]
    with pytest.raises(MemoryError, match="max_new_tokens"):
        jspec.generate(tiny.KEY, model, [[1]], max_new_tokens=10**9)


def test_a_special_token_as_a_stop_string_and_a_key_of_either_style(llm):
    settings = {"temperature": 9.0, "eos_ids": [], "seed": jax.random.PRNGKey(1)}
    got = llm.complete(PROMPTS, 100, stop="<end>", **settings)
    assert got == llm.complete(PROMPTS, 100, temperature=9.0, seed=1)
    assert any(ids[-1] == tiny.END for ids in got)


def test_the_table_is_kept_after_a_stop_string(checkpoint):
    llm = LLM(checkpoint, tune=False)
    stop = next(c for c in plain_text(llm, "abc abc abc", 60)[20:] if c.isascii())
    assert llm.generate("abc abc abc", 60, stop=stop).finish_reason == "stop"
    assert worker(llm).experience.memory.parts[0].value.popularity.any()


def plain_text(llm, prompt, count):
    return llm.tokenizer.decode(plain(llm, prompt, count))
