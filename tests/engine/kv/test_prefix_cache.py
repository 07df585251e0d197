import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from examples.own_model import Transformer
from examples.recurrent_model import LinearAttention
from jspec import LLM
from jspec._internal import _memory
from jspec.engine.kv.pages import PageManager
from jspec.engine.kv.prefixes import PrefixLimit
from tests import tiny

START = tiny.prompts([150])[0][0].tolist()


def pages_within(limit):
    pages = PageManager(3, [16], limit)
    pages.grow([99])
    return pages


def use(pages, text):
    """Returns how many of its tokens were cached."""
    hit = pages.find(text)
    table = pages.share(hit)
    pages.extend(table, 0, len(text))
    pages.keep(table, text)
    pages.release(table)
    pages.trim()
    return hit.length


def test_a_shared_beginning_outlives_the_endings():
    pages = pages_within(PrefixLimit(4 * 16, 4 * 16, is_fixed=True))
    for ending in range(9):
        use(pages, np.array([7] * 6 + [ending] * 3))
    assert [pages.find(np.array([7] * 6 + [ending] * 3)).length for ending in (0, 8)] == [6, 9]


def test_what_was_used_lately_outlives_what_was_only_kept():
    pages = pages_within(PrefixLimit(2 * 16, 2 * 16, is_fixed=True))
    first, second, third = np.arange(9).reshape(3, 3)
    for text in first, second, first, third:
        use(pages, text)
    assert [pages.find(text).length for text in (first, second, third)] == [3, 0, 3]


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
@pytest.mark.many_cases
def test_the_next_turn_reuses_the_answer_too():
    llm = new_llm(drafter="auto", tune=False)
    answer = llm.complete(START[:50], 30)
    assert cached(llm, [[*START[:50], *answer, 22, 23]]) == [79]


DRAFT = tiny.perturbed(tiny.decoder(window=100))


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "settings",
    [
        {"drafter": "auto"},
        {"drafter": "auto", "draft_model_uri": DRAFT},
        {"drafter": "auto", "draft_model_uri": DRAFT, "quantize_draft": True},
        {"drafter": "self"},
    ],
    ids=["free drafters", "a draft model", "a quantised one", "self"],
)
def test_prefixes_outlive_a_call_whatever_drafts(settings):
    llm = new_llm(**settings)
    assert [llm.generate(START, 2).stats.cached_tokens for _ in range(3)] == [0, 149, 149]


@pytest.mark.usefixtures("either_cache")
@pytest.mark.many_cases
def test_new_weights_drop_what_is_kept_however_they_arrive():
    llm = new_llm(jax.tree.map(jnp.copy, tiny.decoder(window=100)))
    assert cached(llm, [START] * 2) == [0, 149]
    llm.set_params(tiny.perturbed(llm.model, 0.5))
    assert cached(llm, [START] * 2) == [0, 149]
    nnx.update(llm.model, nnx.state(tiny.perturbed(llm.model, 0.5)))  # as an optimiser does
    assert cached(llm, [START] * 2) == [0, 149]


@pytest.mark.usefixtures("either_cache")
@pytest.mark.many_cases
def test_the_bound_is_kept_and_zero_keeps_nothing():
    block = _memory.size_of(tiny.decoder().init_cache(1, 64))
    for llm, kept in (
        (new_llm(tiny.decoder(), prefix_bytes=2 * block), 128),
        (new_llm(prefix_bytes=0), 0),
    ):
        assert [cached(llm, [[*START, n, n]]) for n in (1, 2)] == [[0], [kept]]
    with pytest.raises(ValueError, match="prefix_bytes"):
        new_llm(prefix_bytes=-1)


@pytest.mark.slow
def test_a_cache_of_another_layout_is_reused_and_a_recurrent_one_too():
    prompts = [START[:30], [*START[:20], 15, 14]]
    assert cached(new_llm(Transformer(8, nnx.Rngs(0))), prompts) == [0, 20]
    recurrent = new_llm(LinearAttention(8, nnx.Rngs(0)))
    assert cached(recurrent, [*prompts, [*START[:20], 13, 12], START[:32]]) == [0, 0, 20, 29]


def test_nan_after_the_shared_part_reaches_no_other_prompt():
    model = tiny.DenseAttention(tiny.decoder().embedding[...].at[23].set(jnp.nan))
    llm = new_llm(model)
    bad, good = llm.generate([[*START[:20], 23, 1, 2], [*START[:20], 3]], 6, on_error="return")
    assert "NaN" in bad.error and good.stats.cached_tokens == 20
    assert good == new_llm(model).generate([*START[:20], 3], 6)


def test_a_default_bound_grows_only_for_text_that_comes_back():
    pages = pages_within(PrefixLimit(2 * 16, 5 * 16, is_fixed=False))
    texts = np.arange(60).reshape(20, 3)
    for text in texts:
        use(pages, text)
    assert pages.cached_bytes == 2 * 16
    for text in [*texts[:5]] * 3:
        use(pages, text)
    assert pages.cached_bytes == 5 * 16 and all(pages.find(text).length for text in texts[:5])


def test_an_idle_pool_keeps_what_was_used_last_wherever_it_lay():
    pages, texts = pages_within(PrefixLimit(999, 999, is_fixed=True)), np.arange(30).reshape(10, 3)
    for text in [*texts, texts[4]]:
        use(pages, text)
    assert pages.compact([3]) == [[0, 10, 5]]
    assert [n for n, text in enumerate(texts) if pages.find(text).length] == [4, 9]
