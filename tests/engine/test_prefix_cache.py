import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from examples.own_model import Transformer
from examples.recurrent_model import LinearAttention
from jspec import LLM, _memory
from jspec.engine.kv_cache import PrefixCache, PrefixLimit, shared_length
from tests import tiny

START = tiny.prompts([150])[0][0].tolist()
texts = st.lists(st.lists(st.integers(0, 1), max_size=11).map(np.array), max_size=12)


def cache_of(most_bytes):
    return PrefixCache(3, PrefixLimit(most_bytes, most_bytes, is_fixed=True))


def keep(prefixes, text):
    """Each block holds the whole text up to its end, in a fixed 16 bytes."""

    def copy(start):
        return np.pad(text[: start + 3] + 1, (0, 16))[:16].astype(np.int8)

    prefixes.keep("", text, copy, 16)


@settings(max_examples=200)
@given(texts, st.sampled_from([0, 16, 40, 100, 10**6]))
def test_the_trie_finds_what_was_kept_and_stays_within_its_bound(kept, most_bytes):
    prefixes = cache_of(most_bytes)
    for count, text in enumerate(kept):
        length, blocks = prefixes.find("", text)
        longest = max((shared_length(text, earlier) for earlier in kept[:count]), default=0)
        assert length <= longest and (most_bytes < 10**6 or length == longest)
        assert len(blocks) == -(-length // 3)
        for index, block in enumerate(blocks):
            end = min(3 * index + 3, length)
            assert (block[:end] - 1).tolist() == text[:end].tolist()
        keep(prefixes, text)
        assert prefixes.bytes <= most_bytes
        assert prefixes.find("", text)[0] >= min(len(text), most_bytes // 16 * 3)


def test_a_shared_beginning_outlives_the_endings():
    prefixes = cache_of(4 * 16)
    for ending in range(9):
        keep(prefixes, np.array([7] * 6 + [ending] * 3))
    assert [prefixes.find("", np.array([7] * 6 + [ending] * 3))[0] for ending in (0, 8)] == [6, 9]


def test_what_was_found_lately_outlives_what_was_only_kept():
    prefixes, (first, second, third) = cache_of(2 * 16), np.arange(9).reshape(3, 3)
    keep(prefixes, first)
    keep(prefixes, second)
    prefixes.find("", first)
    keep(prefixes, third)
    assert [prefixes.find("", text)[0] for text in (first, second, third)] == [3, 0, 3]


def new_llm(model=None, **settings):
    model = tiny.decoder(window=100) if model is None else model
    return LLM(model, tokenizer=tiny.Ids(), **{"drafter": None, "batch_size": 1} | settings)


def cached(llm, prompts, count=6):
    """The tokens that weren't read again, once the outputs have proved right."""
    results = llm.generate(prompts, count)
    for prompt, result in zip(prompts, results, strict=True):
        assert result.token_ids == tiny.plain(llm.model, prompt, count)
    return [result.stats.cached_tokens for result in results]


@pytest.mark.many_cases
@pytest.mark.usefixtures("either_cache")
@pytest.mark.parametrize("batch_size", [1, 2])
def test_prompts_reuse_a_beginning_of_any_length_within_a_job_and_across_calls(batch_size):
    llm = new_llm(batch_size=batch_size)
    prompts = [[*START[:shared], 20, 21] for shared in (150, 128, 70, 64, 1, 0)]
    assert cached(llm, prompts) == [0, 128, 70, 64, 1, 0]
    assert cached(llm, prompts[:2]) == [151, 129]


@pytest.mark.usefixtures("either_cache")
def test_the_next_turn_reuses_the_answer_too():
    llm = new_llm(drafter="auto", tune=False)
    answer = llm.complete(START[:50], 30)
    assert cached(llm, [[*START[:50], *answer, 22, 23]]) == [79]


@pytest.mark.usefixtures("either_cache")
def test_new_weights_drop_what_is_kept_however_they_arrive():
    llm = new_llm(jax.tree.map(jnp.copy, tiny.decoder(window=100)))
    assert cached(llm, [START] * 2) == [0, 149]
    llm.set_params(tiny.perturbed(llm.model, 0.5))
    assert cached(llm, [START] * 2) == [0, 149]
    nnx.update(llm.model, nnx.state(tiny.perturbed(llm.model, 0.5)))  # as an optimiser does
    assert cached(llm, [START] * 2) == [0, 149]


@pytest.mark.usefixtures("either_cache")
def test_the_bound_is_kept_and_zero_keeps_nothing():
    block = _memory.size_of(tiny.decoder().init_cache(1, 64))
    prompts = [[*START, 1, 1], [*START, 2, 2]]
    assert cached(new_llm(tiny.decoder(), prefix_bytes=2 * block), prompts) == [0, 128]
    assert cached(new_llm(prefix_bytes=0), prompts) == [0, 0]
    with pytest.raises(ValueError, match="prefix_bytes"):
        new_llm(prefix_bytes=-1)


def test_a_cache_of_another_layout_is_reused_and_a_recurrent_one_is_not():
    prompts = [START[:30], [*START[:20], 15, 14]]
    assert cached(new_llm(Transformer(8, nnx.Rngs(0))), prompts) == [0, 20]
    assert cached(new_llm(LinearAttention(8, nnx.Rngs(0))), prompts) == [0, 0]


def test_nan_after_the_shared_part_reaches_no_other_prompt():
    model = tiny.DenseAttention(tiny.decoder().embedding[...].at[23].set(jnp.nan))
    llm = new_llm(model)
    bad, good = llm.generate([[*START[:20], 23, 1, 2], [*START[:20], 3]], 6, on_error="return")
    assert "NaN" in bad.error and good.stats.cached_tokens == 20
    assert good == new_llm(model).generate([*START[:20], 3], 6)


def test_a_default_bound_grows_only_for_text_that_comes_back():
    prefixes, texts = (
        PrefixCache(3, PrefixLimit(2 * 16, 5 * 16, is_fixed=False)),
        np.arange(60).reshape(20, 3),
    )
    for text in texts:
        prefixes.find("", text)
        keep(prefixes, text)
    assert prefixes.bytes == 2 * 16
    for text in [*texts[:5]] * 3:
        prefixes.find("", text)
        keep(prefixes, text)
    assert prefixes.bytes == 5 * 16 and all(prefixes.find("", text)[0] for text in texts[:5])


def test_spaces_share_nothing():
    prefixes, text = cache_of(99), np.arange(3)
    keep(prefixes, text)
    assert (prefixes.find("", text)[0], prefixes.find("other", text)[0]) == (3, 0)
