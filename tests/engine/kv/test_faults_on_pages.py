"""The known faults of speculative decoders, on small pages in a pool too small for all rows.

Those of checkpoints, rules and trees never meet the cache, and have tests of their own.
"""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec._internal._pytree import Pytree
from jspec.drafters import Combined, DraftModel, Ngram, Recycle
from tests import tiny
from tests.decode.test_faults import Oracle
from tests.engine.small import PAGE, mixed_windows, new_llm, pool_bytes, with_nan_pages

pytestmark = pytest.mark.usefixtures("small_pages")

CONTEXT, NEW, POOL_PAGES = 62, 40, 26  # the context ends inside a page, and inside the last answer
TARGET = mixed_windows(window=8, max_length=CONTEXT)
PROMPTS = [tiny.prompts([30])[0][0, :length].tolist() for length in (1, 7, 30)]
SAMPLED = {"temperature": 1.0, "seed": [0, 1, 2]}


def plain(prompt, seed, budget=NEW, model=TARGET, temperature=1.0, **settings):
    key = jax.random.fold_in(jax.random.key(seed), 0)
    return tiny.plain(model, prompt, budget, key, temperature=temperature, **settings)


@pytest.fixture(scope="module")
def expected():
    return [plain(prompt, seed) for seed, prompt in enumerate(PROMPTS)]


class ByPrompt(Pytree):
    """An `Oracle` for requests that may be in any row."""

    oracle: Oracle

    nodes, depth, sampled = Oracle.nodes, Oracle.depth, False

    def init(self, request):
        return None

    def propose(self, state, request, draft):
        lengths = jnp.array([len(prompt) for prompt in PROMPTS])
        own = (request.context.prompt_lengths[:, None] == lengths[None]).argmax(1)
        return jax.tree.map(lambda rows: rows[own], self.oracle).propose(state, request, draft)

    def update(self, state, outcome):
        return state


def knowing(expected, right):
    answers = np.array([np.pad(row, (0, NEW + 8 - len(row))) for row in expected], np.int32)
    return ByPrompt(Oracle(answers, np.resize(np.int32(right), answers.shape)))


@pytest.fixture
def cramped(monkeypatch):
    """Makes an `LLM` whose unwritten slots hold NaN, and checks that it gives every page back."""
    made = []
    with_nan_pages(monkeypatch)
    monkeypatch.setattr("jspec.engine.scheduler._ROOM_TO_GROW", 0)  # so that some are preempted

    def make(drafter, model=TARGET, **settings):
        room = pool_bytes(POOL_PAGES, model, drafter=drafter, **settings)
        llm = new_llm(model, drafter=drafter, batch_size=3, kv_cache_bytes=room, **settings)
        llm.warmup(length=CONTEXT)
        made.append(llm)
        return llm

    yield make
    for llm in made:
        llm.pause()
        assert not llm.stats().kv_cache_used_bytes


def assert_logprobs_of_one_pass(result, temperature=1.0):
    logits = tiny.forward(TARGET, result.prompt_token_ids + result.token_ids)
    exact = np.asarray(
        jax.nn.log_softmax(logits[len(result.prompt_token_ids) - 1 : -1] / temperature)
    )
    own = exact[np.arange(len(result.token_ids)), result.token_ids]
    np.testing.assert_allclose(result.logprobs, own, atol=2e-3)


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("right", "backend"),
    [
        ([0], "auto"),
        ([4], "auto"),
        ([4, 4, 4, 0, 0, 0], "auto"),
        (range(5), "jnp"),
        (range(5), "auto"),
    ],
)
@pytest.mark.usefixtures("retraced")
def test_rollback_in_ragged_windowed_rows_up_to_the_context(right, backend, expected, cramped):
    llm = cramped(knowing(expected, right), backend=backend)
    compilations = llm.stats().compilations
    results = llm.generate(PROMPTS, NEW, **SAMPLED)
    assert [one.token_ids for one in results] == expected
    assert [one.finish_reason for one in results] == ["length", "length", "context"]
    for result in results:
        assert_logprobs_of_one_pass(result)
    if len(right) == 1:
        assert [one.stats.steps for one in results] == [
            -(-len(row) // (right[0] + 1)) for row in expected
        ]
    assert llm.stats().preemptions and llm.stats().compilations == compilations


@pytest.mark.slow
def test_budgets_ends_and_stop_strings_cut_an_accepted_run_anywhere(expected, cramped):
    llm, decode = cramped(knowing(expected, [4])), tiny.Ids().decode
    for place in range(12):
        budgets = [place, NEW, 11 - place]
        assert llm.complete(PROMPTS, budgets, **SAMPLED) == [
            row[:budget] for row, budget in zip(expected, budgets, strict=True)
        ]
        end = expected[0][place]
        assert llm.complete(PROMPTS, NEW, eos_ids=[end], **SAMPLED) == [
            row[: [*row, end].index(end) + 1] for row in expected
        ]
        stop = decode(expected[1][place : place + 3])
        request = llm.submit(PROMPTS[1], NEW, temperature=1.0, seed=1, stop=stop)
        assert "".join(request) == decode(expected[1]).partition(stop)[0]
        assert_logprobs_of_one_pass(result := request.result())
        # What was drafted past the cut must not be in the prefix cache.
        turn = PROMPTS[1] + result.token_ids + [tiny.VOCAB - 1]
        assert llm.complete(turn, 5, temperature=1.0, seed=9) == plain(turn, 9, 5)


@pytest.mark.slow
def test_nan_fails_only_the_rows_that_reach_it_and_stays_out_of_the_prefix_cache(expected, cramped):
    poison = max(range(12, tiny.VOCAB), key=lambda token: [*expected[0], token].index(token) % NEW)
    broken = tiny.edited(TARGET, embedding=TARGET.embedding[...].at[poison].set(jnp.nan))
    llm = cramped(knowing(expected, [4]), broken)
    for _ in range(2):
        results = llm.generate(PROMPTS, NEW, **SAMPLED, on_error="return")
        assert any("NaN" in (result.error or "") for result in results)
        for result, row in zip(results, expected, strict=True):
            assert result.token_ids == row[: [*row, poison].index(poison) + 1]
            assert (result.finish_reason == "error") == (poison in row[:-1])


@pytest.mark.slow
def test_a_draft_models_pages_keep_its_acceptance_and_its_nan_costs_only_speed(expected, cramped):
    results = cramped(DraftModel(TARGET, 3)).generate(PROMPTS, NEW, **SAMPLED)
    assert [one.token_ids for one in results] == expected
    assert [one.stats.steps for one in results] == [len(row) // 4 for row in expected]
    short = jax.tree.map(lambda w: w + jnp.nan, tiny.decoder(layers=1, max_length=16))
    llm = cramped(Combined(Ngram(), Recycle(), DraftModel(short, 3, width=2), nodes=8))
    assert llm.complete(PROMPTS, NEW, **SAMPLED) == expected


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(24, 32), (32, 24)])
def test_output_layers_of_different_sizes(sizes, cramped):
    target, draft = (tiny.decoder(layers=1, vocab_size=size, max_length=CONTEXT) for size in sizes)
    llm = cramped(DraftModel(draft, 3, width=2), target)
    alone = [plain(prompt, seed, model=target) for seed, prompt in enumerate(PROMPTS)]
    assert llm.complete(PROMPTS, NEW, **SAMPLED) == alone


@pytest.mark.slow
def test_settings_and_seeds_belong_to_their_requests_in_any_thread(cramped):
    def counted(logits, text, new):
        return logits - 0.5 * np.bincount(np.array(new, int), minlength=tiny.VOCAB)

    llm, prompt = cramped(Ngram(4)), PROMPTS[1] * 2
    assert len(prompt) % PAGE  # so that the shared prompt ends inside a page

    def ask(seed):
        temperature = (0, 1e-8, 1.0, 0.5)[seed % 4]
        request = llm.submit(prompt, NEW, seed=seed, temperature=temperature, frequency_penalty=0.5)
        if seed % 3 == 0:
            next(iter(request))
            request.cancel()
        result = request.result()
        alone = plain(prompt, seed, temperature=temperature, penalties=counted)
        assert result.token_ids == alone[: len(result.token_ids) if seed % 3 == 0 else NEW]
        assert_logprobs_of_one_pass(result)

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        list(threads.map(ask, range(12)))
    samples = llm.generate(prompt, NEW, n=8, seed=0, temperature=0.5, logprobs="tempered")
    assert len({tuple(one.token_ids) for one in samples}) == 8
    for sample in samples:
        assert_logprobs_of_one_pass(sample, temperature=0.5)


@pytest.mark.slow
def test_bfloat16_parts_from_plain_decoding_only_at_a_near_tie(cramped):
    model = jax.tree.map(lambda w: w.astype(jnp.bfloat16), TARGET)
    for result in cramped(DraftModel(model, 3, width=2), model).generate(PROMPTS, NEW):
        prompt, new = result.prompt_token_ids, result.token_ids
        logits = tiny.forward(model, prompt + new)[len(prompt) - 1 : -1]
        assert (logits.max(1) - logits[np.arange(len(new)), new]).max() < 0.15
