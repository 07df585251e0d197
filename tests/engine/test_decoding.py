"""Decoding, with its choices forced where the clock would make them."""

import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jspec
from jspec import LLM
from jspec._internal import _device
from jspec.drafters import Combined, Ngram, Recycle
from jspec.engine.drafts import draft_programs
from jspec.engine.passes import scorer
from jspec.engine.passes.segments import lay_out
from jspec.llm.transcript import Transcript
from jspec.models.weights import packing
from tests import tiny
from tests.engine.inside import compiled, force, wait_for_drafts, worker

MODEL = tiny.decoder(layers=1)


def new_llm(**settings):
    return LLM(MODEL, tokenizer=tiny.Ids(), **settings)


def prompts_of(lengths):
    return [row[:n].tolist() for row, n in zip(*tiny.prompts(lengths), strict=True)]


def assert_plain(results, prompts, budgets, **settings):
    for index, (result, prompt, budget) in enumerate(zip(results, prompts, budgets, strict=True)):
        key = jax.random.fold_in(tiny.KEY, index)
        assert result.token_ids == tiny.plain(MODEL, prompt, budget, key, **settings)


def passes(calls):
    """For each pass, its segments' numbers of tokens."""
    counts = [arrays[0][1] for function, _, arrays in calls if function is lay_out]
    return [own[own > 0].tolist() for own in counts]


@pytest.mark.slow
@pytest.mark.usefixtures("either_cache")
@pytest.mark.parametrize("plan", [_device.CPU, _device.ACCELERATOR], ids=["cpu", "accelerator"])
def test_a_draft_model_sleeps_and_wakes_without_loss(plan, use_plan, monkeypatch):
    use_plan(plan)
    force(monkeypatch, [4, 1, 1, 4, 4])
    llm = new_llm(draft_model_uri=MODEL, batch_size=2)
    llm.speculative_sampling.drafter.drafters[-1]._set(pass_cost=np.float32(0))
    start = prompts_of([70])[0]
    prompts, budgets = [start + end for end in prompts_of([1, 9, 5, 3])], [5, 20, 9, 90]
    results = llm.generate(prompts, budgets, temperature=0.9, seed=0)
    assert_plain(results, prompts, budgets, temperature=0.9)
    # The draft is the target, so only a fault in its cache could make its first guess miss.
    assert min(result.stats.acceptance_by_depth[0] for result in results) > 0.85


@pytest.mark.parametrize("plan", [_device.ACCELERATOR, _device.CPU], ids=["accelerator", "cpu"])
@pytest.mark.many_cases
@pytest.mark.usefixtures("retraced")
def test_no_number_of_requests_length_budget_or_tree_compiles_anything(plan, use_plan, monkeypatch):
    use_plan(plan)
    if plan.pays_for_padding and not packing.has_kernels():
        pytest.skip("without its kernels a CPU has a few sizes of pass")
    force(monkeypatch, [8, 1, 2, 32, 1])
    llm = new_llm(batch_size=5)
    llm.warmup()
    compilations = llm.stats().compilations
    for lengths, budget in ([200], 40), ([1, 70, 9], 3), ([30] * 7, 25):
        prompts = prompts_of(lengths)
        results = llm.generate(prompts, budget, temperature=0.5, seed=0)
        assert_plain(results, prompts, [budget] * len(prompts), temperature=0.5)
        llm.score(prompts, [result.token_ids for result in results])
    assert llm.stats().compilations == compilations and llm.stats().accepted
    assert len(compiled(llm, scorer.forward)) == 1
    assert len(compiled(llm, draft_programs.draft)) == 1 + plan.pays_for_padding  # sizes of block


def test_nodes_go_to_the_request_whose_guesses_are_best(calls):
    table = 9 * jax.nn.one_hot((np.arange(64) + 1) % np.where(np.arange(64) < 3, 3, 64), 64)
    llm = LLM(
        jspec.models.from_function(lambda own, ids: own[ids], table),
        tokenizer=tiny.Ids(),
        tune=False,
    )
    repeating, novel = llm.generate([[0, 1, 2] * 4, [5] * 11 + [6]], 30)
    assert [7, 1] in passes(calls) and repeating.stats.steps < novel.stats.steps / 4


@pytest.mark.slow
def test_an_accelerators_spare_room_goes_to_the_likeliest_guesses(use_plan):
    use_plan(_device.ACCELERATOR)
    llm, prompts = new_llm(batch_size=6, pass_tokens=16, tune=False), [[n] for n in range(6)]
    llm.generate(prompts[4], 12)  # whose history makes its guesses sure
    results = llm.generate(prompts, 12, draft_trees=True)
    assert_plain(results, prompts, [12] * 6)
    drafts = [len(result.draft_trees[0].drafts) for result in results]
    assert sum(drafts) == 16 - 6 and drafts[4] >= 4


def test_a_boastful_drafter_comes_to_promise_what_it_keeps():
    @jax.tree_util.register_static
    class Boastful:
        nodes, depth, sampled = 2, 1, False
        init = update = staticmethod(lambda *_: None)

        def propose(self, state, request, draft):
            tokens = request.context.last_token[:, None].repeat(2, 1)
            return None, draft.merge(jspec.Tree.chain(tokens), 0.99 + 0 * tokens)

    llm = new_llm(drafter=Boastful(), tune=False)
    trees = llm.generate([1], 200, temperature=50.0, seed=0, draft_trees=True).draft_trees
    first, *_, last = (tree.drafts[0].probability for tree in trees)
    assert first == pytest.approx(0.99) and last < 0.2


@pytest.mark.usefixtures("either_cache")
def test_more_requests_than_a_pass_holds_take_more_passes(calls):
    llm, prompts = new_llm(batch_size=7, pass_tokens=3, drafter=None), prompts_of([1] * 6 + [9])
    assert_plain(llm.generate(prompts, 6), prompts, [6] * 7)
    assert max(map(sum, passes(calls))) == 3 and sum(map(sum, passes(calls))) == 7 * 6 + 8
    with pytest.raises(ValueError, match="pass_tokens"):
        new_llm(pass_tokens=0)


@pytest.mark.slow
def test_a_grammar_among_more_requests_than_a_pass_holds(checkpoint, use_plan, monkeypatch):
    use_plan(_device.ACCELERATOR)
    wait_for_drafts(monkeypatch)
    job = {"prompt": list("abcdefghijkl"), "max_new_tokens": 6, "regex": ["[xy]+"] + [None] * 11}
    crowded = LLM(checkpoint, batch_size=12, pass_tokens=8)
    assert crowded.complete(**job) == LLM(checkpoint, drafter=None).complete(**job)


def test_a_models_static_leaves_are_part_of_its_programs():
    def shifted(params, tokens):
        return jax.nn.one_hot((tokens + params["shift"]) % 9, 9) * params["scale"]

    params = {"shift": 1, "scale": jax.numpy.ones(())}
    llm = LLM(jspec.models.from_function(shifted, params), tokenizer=tiny.Ids(), drafter=None)
    assert llm.complete([0], 3) == [1, 2, 3]
    llm.model.params["shift"] = 2
    assert llm.complete([0], 3) == [2, 4, 6]


@pytest.mark.slow
def test_the_tuner_itself_changes_no_token():
    llm, prompts = new_llm(), prompts_of([100])
    llm.warmup()
    for _ in range(2):
        assert_plain(llm.generate(prompts, 150), prompts, [150])
    assert llm.stats().drafted


def test_a_short_job_compiles_no_drafter():
    llm = new_llm()
    llm.generate([1, 2, 3] * 2, 8)
    worker(llm).compiler.finish()
    assert compiled(llm, scorer.forward) and not compiled(llm, draft_programs.draft)


@pytest.mark.usefixtures("either_cache")
def test_the_samples_of_a_prompt_share_its_reading(calls):
    llm, prompts = (
        new_llm(drafter=None, batch_size=2, prefix_bytes=0, tune=False),
        prompts_of([9, 5]),
    )
    samples = llm.generate(prompts, 12, temperature=1.0, seed=0, n=3)
    assert sum(map(sum, passes(calls))) == 8 + 4 + 6 * 12
    assert [one.stats.cached_tokens for one in samples[0]] == [0, 8, 8]
    assert_plain([group[0] for group in samples], prompts, [12, 12], temperature=1.0)
    assert len({tuple(one.token_ids) for group in samples for one in group}) == 6


def test_roots_and_prompts_share_a_pass(calls):
    llm, prompts = new_llm(drafter=None, tune=False), prompts_of([5, 1, 9, 17, 3, 18, 8, 20])
    assert_plain(llm.generate(prompts, 4), prompts, [4] * 8)
    assert passes(calls)[:2] == [[1, 4, 8, 16, 2, 17, 7, 9], [10]]
    assert passes(calls)[2] == [1] * 8


def test_a_sample_drafts_from_its_siblings():
    def steps(prompts):
        llm = new_llm(batch_size=1, tune=False)
        return llm.generate(prompts, 60, temperature=5.0, seed=[0, 0])[1].stats.steps

    assert steps([[1, 2, 3], [1, 2, 3]]) <= 12 and steps([[4, 2, 3], [1, 2, 3]]) > 14


def test_a_step_is_launched_before_the_last_one_is_recorded(monkeypatch, calls):
    ahead, catch_up = [], Transcript.catch_up

    def watched(self):
        catch_up(self)
        ahead.append(len(passes(calls)) - self.steps)

    monkeypatch.setattr(Transcript, "catch_up", watched)
    new_llm(drafter=None).generate([[1], [4]], 5, stop="never")
    assert ahead == [1] * 8 + [0] * 4


@pytest.mark.slow
@pytest.mark.usefixtures("either_cache")
@pytest.mark.usefixtures("retraced")
def test_warming_up_leaves_nothing_to_compile(compilations, monkeypatch):
    llm = new_llm(drafter=jspec.drafters.DraftModel(MODEL, 1), batch_size=2, compile_cache=False)
    llm.warmup()
    force(monkeypatch, [2, 1])
    compilations.clear()
    prompts = [prompts_of([70])[0] + end for end in prompts_of([1, 9, 5])]
    llm.generate(prompts, [5, 9, 30], temperature=0.5, top_k=3, seed=0)
    assert not compilations


@pytest.mark.slow
def test_scores_beside_full_trees_in_two_passes_are_right(use_plan, monkeypatch):
    """Half of the 12 tokens is more than the one tree of the second pass has nodes."""
    use_plan(_device.ACCELERATOR)
    force(monkeypatch, [4])
    llm = new_llm(drafter=Ngram(3), batch_size=4, pass_tokens=8)
    pair = [1], list(range(2, 20))
    expected = llm.score(*pair)
    llm.pause()
    handles = [llm.submit([n], 12) for n in range(3)]
    with ThreadPoolExecutor(1) as thread:
        score = thread.submit(llm.score, *pair)
        while llm.stats().waiting <= len(handles) and not score.done():
            time.sleep(0.01)
        llm.resume()
    assert score.result() == expected
    llm.close()


@pytest.mark.slow
def test_a_drafter_may_wrap_several():
    @jax.tree_util.register_static
    class Wrapper:
        inner = Combined(Recycle(1, width=1), Recycle(1, width=2), Ngram(3))
        nodes, depth, sampled = inner.nodes, inner.depth, False
        init, propose, update = inner.init, inner.propose, inner.update

    result = new_llm(drafter=Wrapper(), tune=False).generate([1, 2, 1, 2], 8, draft_trees=True)
    assert_plain([result], [[1, 2, 1, 2]], [8])
    assert {draft.source for tree in result.draft_trees for draft in tree.drafts} == {"Wrapper"}
