"""An `LLM` on small pages and a small pool, so that every edge of a page is crossed."""

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import jspec
from examples.own_model import Transformer
from jspec._internal import _device, _memory
from jspec.drafters import Combined, DraftHead, DraftModel, Ngram
from jspec.engine.drafts import draft_programs
from jspec.engine.passes import scorer
from jspec.engine.runner import Runner
from tests import tiny
from tests.engine.inside import force
from tests.engine.small import (
    MODEL,
    PAGE,
    mixed_windows,
    new_llm,
    page_bytes,
    pool_bytes,
    pool_of,
    with_nan_pages,
)
from tests.heads import made
from tests.llm.test_everything_together import with_a_recurrent_layer

pytestmark = pytest.mark.usefixtures("small_pages")

TEXT = tiny.prompts([200])[0][0].tolist()


def plain(model, prompt, budget, seed=0, **sampling):
    return tiny.plain(
        model, prompt, budget, jax.random.fold_in(jax.random.key(seed), 0), **sampling
    )


def watch_most_held(monkeypatch):
    """The most pages of each kind that are held before any step."""
    most, launch = [0, 0], Runner.launch

    def watched(runner, plan, drain):
        for kind, allocator in enumerate(runner.pool.pages.kinds if plan.decoding else ()):
            most[kind] = max(most[kind], len(allocator.holders))
        return launch(runner, plan, drain)

    monkeypatch.setattr(Runner, "launch", watched)
    return most


def set_up(name):
    """A model, and the `LLM`'s settings."""
    if name == "heads":
        eagle, block = made.head("eagle3", layers=2), made.head("dspark")
        drafter = Combined(DraftHead(eagle, 2, width=2), Ngram(2), DraftHead(block, 2), nodes=4)
        return tiny.decoder(), {"drafter": drafter}
    if name == "recurrent":
        return with_a_recurrent_layer(MODEL), {"drafter": Ngram(3)}
    model = mixed_windows()
    drafter = DraftModel(tiny.perturbed(model), 2, width=2, nodes=4)
    return model, {"drafter": drafter, "backend": "jnp" if name == "windows in jnp" else "auto"}


asks = st.tuples(
    st.sampled_from([0, 1, 7, 8, 21]),  # tokens of TEXT
    st.lists(st.integers(0, 2), min_size=1, max_size=6),
    st.integers(1, 25),
    st.booleans(),  # whether it is cancelled
)


@pytest.mark.many_cases
@pytest.mark.parametrize("name", ["windows in jnp", "heads", "recurrent", "windows"])
def test_any_requests_in_a_small_pool_give_plain_decodings_tokens(name, monkeypatch):
    force(monkeypatch, [4, 4, 1, 4, 1, 1])
    model, own = set_up(name)
    room = pool_bytes(22, model, **own)
    llm, earlier = new_llm(model, **own, tune=True, batch_size=3, kv_cache_bytes=room), [[]]
    with_nan_pages(monkeypatch)
    monkeypatch.setattr("jspec.engine.scheduler._ROOM_TO_GROW", 0)  # so that some are preempted

    @settings(max_examples=12)
    @given(st.lists(asks, min_size=3, max_size=6))
    def check(job):
        prompts = [TEXT[:shared] + own for shared, own, *_ in job]
        prompts[-1] = earlier[-1][:30] + job[-1][1]  # a conversation's next turn
        requests = [
            llm.submit(prompt, budget, temperature=1.0, seed=seed)
            for seed, (prompt, (_, _, budget, _)) in enumerate(zip(prompts, job, strict=True))
        ]
        for seed, (request, (*_, budget, is_cancelled)) in enumerate(
            zip(requests, job, strict=True)
        ):
            if is_cancelled:
                next(iter(request))
                request.cancel()
            ids = request.result().token_ids
            expected = plain(model, prompts[seed], budget, seed, temperature=1.0)
            assert ids == expected[: len(ids) if is_cancelled else budget]
            earlier.append(prompts[seed] + ids)
        score = llm.score(prompts[0], expected)
        logits = tiny.forward(model, prompts[0] + expected)[len(prompts[0]) - 1 : -1]
        logprobs = np.asarray(jax.nn.log_softmax(logits))[range(len(expected)), expected]
        np.testing.assert_allclose(score.logprobs, logprobs, atol=2e-3)
        assert llm.stats().kv_cache_bytes <= room

    check()
    llm.pause(), llm.resume(), llm.score([1], [1])
    stats = llm.stats()
    assert stats.preemptions and stats.cached_tokens and sum(stats.accepted.values())
    assert not stats.kv_cache_used_bytes and not stats.failed


def test_memory_follows_the_text_and_not_the_budget(monkeypatch):
    model, most = tiny.decoder(layers=1, max_length=2**15), watch_most_held(monkeypatch)
    llm = new_llm(model, batch_size=8, prefix_bytes=0)
    ends = [[tiny.plain(MODEL, [n], 10)[-1]] for n in range(8)]
    results = llm.generate([[n] for n in range(8)], 30_000, eos_ids=ends)
    assert {result.finish_reason for result in results} == {"eos"}
    assert most[0] <= 8 * (10 // PAGE + 2)  # a step takes its pages before the last one's end
    assert not llm.stats().kv_cache_bytes


def test_samples_hold_their_prompt_once(monkeypatch, calls):
    most, llm = watch_most_held(monkeypatch), new_llm(batch_size=8, prefix_bytes=0)
    samples = llm.generate(TEXT[:103], 2, n=8, temperature=1.0, seed=0)
    assert [one.stats.cached_tokens for one in samples] == [0, *[102] * 7]
    assert samples[0].token_ids == plain(MODEL, TEXT[:103], 2, temperature=1.0)
    assert most[0] == 100 // PAGE + 8
    assert sum(function is scorer.forward for function, *_ in calls) == -(-102 // 12) + 2


def test_window_layers_give_back_what_is_behind_their_window(monkeypatch):
    model, most = mixed_windows(), watch_most_held(monkeypatch)
    llm = new_llm(model)
    answer = llm.complete(TEXT[:100], 50)
    assert answer == plain(model, TEXT[:100], 50) and most == [-(-149 // PAGE), 3]
    again = llm.generate([*TEXT[:100], *answer, 1], 5)
    assert again.stats.cached_tokens == 149 and again.token_ids == plain(
        model, again.prompt_token_ids, 5
    )


def test_recurrent_layers_resume_at_the_ends_of_prompts_and_answers():
    model = with_a_recurrent_layer(MODEL)
    llm = new_llm(model)
    answer = llm.complete(TEXT[:30], 9)
    for prompt, cached in [([*TEXT[:30], *answer, 1], 38), (TEXT[:33], 29), (TEXT[:20], 0)]:
        result = llm.generate(prompt, 5)
        assert (result.stats.cached_tokens, result.token_ids) == (cached, plain(model, prompt, 5))
    llm.score(TEXT[40:50], TEXT[:9])  # it ends with the state after its continuation
    assert llm.complete(TEXT[40:50], 9) == plain(model, TEXT[40:50], 9)


def test_recurrent_layers_resume_after_the_examples_that_prompts_share():
    model = with_a_recurrent_layer(MODEL)
    llm, prompts = new_llm(model), [[*TEXT[:41], 20 + n, *TEXT[n : n + 5]] for n in range(4)]
    results = llm.generate(prompts[:3], 5) + llm.generate(prompts[3:], 5)
    assert [result.stats.cached_tokens for result in results] == [0, 41, 41, 41]
    assert [one.token_ids for one in results] == [plain(model, prompt, 5) for prompt in prompts]


@pytest.mark.slow
def test_recurrent_layers_resume_where_a_template_rewrites_the_last_turn(checkpoint):
    model = with_a_recurrent_layer(jspec.models.load(checkpoint))
    llm = new_llm(model, tokenizer=checkpoint)
    llm.tokenizer.chat_template = (
        "{% for m in messages %}<end>{{ m.role }}:{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<end>assistant:(thought){% endif %}"
    )
    chat = [{"role": "user", "content": "Which river is longest?"}]
    first = llm.generate(chat, 4)
    chat += [{"role": "assistant", "content": "The Nile."}, {"role": "user", "content": "Why?"}]
    second = llm.generate(chat, 4)
    assert second.stats.cached_tokens == len(first.prompt_token_ids) - len("assistant:(thought)")
    assert second == new_llm(model, tokenizer=llm.tokenizer).generate(chat, 4)


def test_a_draft_model_shares_its_pages_too(calls):
    def kept():
        return [arrays[-1] for function, _, arrays in calls if function is draft_programs.catch_up]

    llm = new_llm(drafter=DraftModel(MODEL, 3), batch_size=2)
    first = llm.generate(TEXT[:50], 21)
    calls.clear()
    turns = llm.generate([[*TEXT[:50], *first.token_ids, n] for n in range(2)], 20)
    assert min(kept()) >= 68 and len(kept()) == 2
    # The draft is the target, so only a fault in its pages could make it miss.
    assert [one.stats.steps for one in turns] == [5, 5]

    calls.clear()
    shared = 10 * PAGE + 1  # so that they part inside a page
    llm.generate([[*TEXT[:shared], *[token] * 9] for token in (20, 21)], 20)
    assert kept() == [shared, shared]


@pytest.mark.slow
def test_a_draft_models_tree_has_pages_beyond_the_text(request):
    drafter = DraftModel(MODEL, 4, width=4, nodes=17, pass_cost=0)
    paged = new_llm(drafter=drafter).generate(TEXT[:9], 200)
    request.getfixturevalue("dense")
    assert paged.sources == new_llm(drafter=drafter).generate(TEXT[:9], 200).sources


def test_the_youngest_is_paused_and_only_what_cannot_fit_alone_is_refused():
    llm = new_llm(batch_size=3, kv_cache_bytes=11 * page_bytes(MODEL))
    prompts = [[1], [2], [3], TEXT[:60], [4]]
    results = llm.generate(prompts, [30, 30, 30, 1, 99], on_error="return")
    assert [one.token_ids for one in results[:3]] == [plain(MODEL, p, 30) for p in prompts[:3]]
    assert results[4].token_ids == plain(MODEL, [4], 40) and llm.stats().preemptions
    room = f"{11 * page_bytes(MODEL):,}"
    assert "60 tokens" in results[3].error and room in results[3].error and room in results[4].error
    with pytest.raises(MemoryError, match="raise kv_cache_bytes"):
        llm.generate(TEXT[:60], 1)
    with pytest.raises(MemoryError, match="raise kv_cache_bytes"):
        new_llm(kv_cache_bytes=1).generate([1], 1)
    with pytest.raises(ValueError, match="kv_cache_bytes"):
        new_llm(kv_cache_bytes=0)


@pytest.mark.usefixtures("retraced")
def test_a_longer_request_that_joins_disturbs_no_other_and_compiles_nothing():
    model = tiny.decoder(layers=1, max_length=2048)
    llm = new_llm(model, batch_size=4, prefix_bytes=0)
    llm.pause()
    first = [llm.submit([n, *TEXT[:90]], 400) for n in range(2)]
    llm.resume()
    next(iter(first[1]))
    llm.pause()
    compilations = llm.stats().compilations
    long = llm.submit([5], 1500)
    llm.resume()
    next(iter(long))
    llm.close()
    assert not llm.stats().preemptions and llm.stats().compilations == compilations


def test_requests_under_other_jax_settings_take_turns_at_the_memory():
    llm = new_llm(batch_size=1, kv_cache_bytes=20 * page_bytes(MODEL))
    llm.pause()
    requests = [llm.submit([1], 60)]
    with jax.default_matmul_precision("float32"):
        requests.append(llm.submit([2], 60))
    llm.resume()
    assert [one.result(120).token_ids for one in requests] == [
        plain(MODEL, [n], 60) for n in (1, 2)
    ]


@pytest.mark.slow
def test_a_dense_row_that_is_too_long_fails_no_shorter_request(dense):
    model = tiny.decoder(layers=1, max_length=1024)
    llm = new_llm(model, kv_cache_bytes=_memory.size_of(model.init_cache(1, 700)))
    failed, fine = llm.generate([[1], [2]], [900, 5], on_error="return")
    assert "bytes of KV cache" in failed.error and fine.token_ids == plain(model, [2], 5)
    assert llm.complete([2], 5) == plain(model, [2], 5)


def test_a_pause_can_give_the_memory_back():
    llm = new_llm()
    request = llm.submit(TEXT[:20], 230)
    next(iter(request))
    llm.pause(free_memory=True)
    assert not llm.stats().kv_cache_bytes and pool_of(llm) is None
    llm.resume()
    assert request.result().token_ids == plain(MODEL, TEXT[:20], 230)


@pytest.mark.usefixtures("retraced")
def test_an_idle_pool_shrinks_to_the_prefix_cache(monkeypatch):
    monkeypatch.setattr(_device, "is_cpu", lambda: False)
    monkeypatch.setattr(_memory, "device_bytes", lambda: 2**30)
    llm = new_llm(prefix_bytes=8 * page_bytes(MODEL), backend="jnp")
    for cached in 0, 7 * PAGE:
        result = llm.generate(TEXT[:50], 5)
        assert (result.stats.cached_tokens, result.token_ids) == (
            cached,
            plain(MODEL, TEXT[:50], 5),
        )
        assert llm.stats().kv_cache_bytes == 8 * page_bytes(MODEL)


@pytest.mark.slow
def test_a_users_own_model_keeps_its_cache_within_the_bound():
    model = Transformer(8, nnx.Rngs(0))
    row = _memory.size_of(model.init_cache(1, 2 * model.max_length))
    llm = new_llm(model, kv_cache_bytes=4 * row)
    prompts = [[n] for n in range(5)]
    assert llm.complete(prompts, 5) == [plain(model, prompt, 5) for prompt in prompts]
    assert 0 < llm.stats().kv_cache_bytes <= 4 * row
    with pytest.raises(MemoryError, match="raise kv_cache_bytes"):
        new_llm(model, kv_cache_bytes=row // 64).generate([1], 30)
