"""Decoding, with its choices forced where the clock would make them."""

import jax
import numpy as np
import pytest

import jspec
from jspec import LLM
from jspec.engine import decoding, estimates, programs
from jspec.engine.compile import ProgramCache
from jspec.engine.tuner import Tuner
from jspec.text.transcript import Transcript
from tests import tiny
from tests.engine.inside import compiled, compiled_steps, force, worker

MODEL = tiny.decoder(layers=1)


def new_llm(**settings):
    return LLM(MODEL, tokenizer=tiny.Ids(), **settings)


def prompts_of(lengths):
    return [row[:n].tolist() for row, n in zip(*tiny.prompts(lengths), strict=True)]


def assert_plain(results, prompts, budgets, **settings):
    for index, (result, prompt, budget) in enumerate(zip(results, prompts, budgets, strict=True)):
        key = jax.random.fold_in(tiny.KEY, index)
        assert result.token_ids == tiny.plain(MODEL, prompt, budget, key, **settings)


def variants(calls, function):
    return [variant for called, variant, _ in calls if called is function]


def steps(calls):
    return [shape for shape, _ in variants(calls, programs.step)]


@pytest.mark.slow
@pytest.mark.usefixtures("either_cache")
def test_a_batch_shrinks_and_a_draft_model_sleeps_and_wakes_without_loss(monkeypatch, calls):
    force(monkeypatch, [4, 1, 1, 4, 4])
    llm = new_llm(draft_model_uri=MODEL, batch_size=2)
    llm.speculative_sampling.drafter.drafters[-1]._set(pass_cost=np.float32(0))
    start = prompts_of([70])[0]
    prompts, budgets = [start + end for end in prompts_of([1, 9, 5, 3])], [5, 20, 9, 90]
    results = llm.generate(prompts, budgets, temperature=0.9, seed=0)
    assert_plain(results, prompts, budgets, temperature=0.9)
    assert set(steps(calls)) == {(2, 4), (2, 1), (1, 4), (1, 1)}
    # The draft is the target, so only a fault in its cache could make its first guess miss.
    assert min(result.stats.acceptance_by_depth[0] for result in results) > 0.85


def test_one_drafting_program_serves_every_size(monkeypatch, calls):
    force(monkeypatch, [8, 2])
    prompts = prompts_of([30])
    assert_plain(new_llm().generate(prompts, 40), prompts, [40])
    assert set(steps(calls)) == {(1, 8), (1, 2)}
    assert len(set(variants(calls, programs.draft))) == 1


@pytest.mark.slow
def test_the_tuner_itself_changes_no_token_and_compiles_in_the_background(monkeypatch, calls):
    monkeypatch.setattr(ProgramCache, "seconds_for", lambda *_: 0.0)
    monkeypatch.setattr(decoding, "_RUN_SECONDS", 0)
    llm, prompts = new_llm(), prompts_of([100])
    for _ in range(2):
        assert_plain(llm.generate(prompts, 150), prompts, [150])
    worker(llm).compiler.finish()
    assert len(compiled_steps(llm)) > 1


@pytest.mark.parametrize(("prompt", "nodes"), [([1, 2, 3], 1), ([1, 2, 3] * 2, 8)])
def test_a_short_job_compiles_one_step_with_drafts_if_there_is_text_to_copy(prompt, nodes):
    llm = new_llm()
    llm.generate(prompt, 8)
    assert compiled_steps(llm) == [(1, nodes)] and len(compiled(llm, programs.prefill)) == 1


def test_plain_decoding_notices_when_the_text_begins_to_repeat(monkeypatch):
    cycle = jspec.models.from_function(lambda _, tokens: jax.nn.one_hot((tokens + 1) % 3, 4), ())
    monkeypatch.setattr(Tuner, "_worth_compiling", lambda *_: None)
    llm = LLM(cycle, tokenizer=tiny.Ids())
    result = llm.generate([3], 100)
    assert result.stats.drafted == 0 and worker(llm).drafting.tuner._acceptance.tokens()[3] > 4


@pytest.mark.parametrize(
    ("text", "length"),
    [([5], 0), ([5, 6], 0), ([5, 5], 1), ([5, 6, 7, 6], 1), ([5, 6, 7, 5, 6], 2), ([5] * 40, 16)],
)
def test_repeat_length(text, length):
    assert estimates.repeat_length(np.array(text)) == length


@pytest.mark.usefixtures("dense")
def test_short_prompts_are_read_together_beside_running_rows(calls):
    llm = new_llm(drafter=None, batch_size=8, tune=False)
    prompts = prompts_of([5, 1, 9, 17, 140, 3, 12, 8, 6, 2, 11, 4, 9, 7, 3])
    budgets = [30] + [4] * 14
    assert_plain(llm.generate(prompts, budgets), prompts, budgets)
    reads = variants(calls, programs.prefill)
    assert reads.count(8) == 2 and reads.count(1) == 1 + 3 + 1


@pytest.mark.usefixtures("either_cache")
def test_the_samples_of_a_prompt_share_its_reading(calls):
    llm, prompts = (
        new_llm(drafter=None, batch_size=2, prefix_bytes=0, tune=False),
        prompts_of([9, 5]),
    )
    samples = llm.generate(prompts, 12, temperature=1.0, seed=0, n=3)
    assert len(variants(calls, programs.prefill)) == 2
    assert [one.stats.cached_tokens for one in samples[0]] == [0, 8, 8]
    assert_plain([group[0] for group in samples], prompts, [12, 12], temperature=1.0)
    assert len({tuple(one.token_ids) for group in samples for one in group}) == 6


def test_short_prompts_share_the_lanes_of_a_pass(calls):
    llm, prompts = new_llm(drafter=None, tune=False), prompts_of([5, 1, 9, 17, 3, 18, 8, 6])
    assert_plain(llm.generate(prompts, 4), prompts, [4] * 8)
    assert variants(calls, programs.prefill) == [4, 4]


def test_a_sample_drafts_from_its_siblings():
    def steps(prompts):
        llm = new_llm(batch_size=1, tune=False)
        return llm.generate(prompts, 60, temperature=5.0, seed=[0, 0])[1].stats.steps

    assert steps([[1, 2, 3], [1, 2, 3]]) <= 12 and steps([[4, 2, 3], [1, 2, 3]]) > 14


def test_text_is_handled_while_the_next_step_is_under_way(monkeypatch, calls):
    monkeypatch.setattr(decoding, "_RUN_SECONDS", 0)
    ahead, catch_up = [], Transcript.catch_up

    def watched(self):
        catch_up(self)
        ahead.append(len(variants(calls, programs.step)) - self.steps)

    monkeypatch.setattr(Transcript, "catch_up", watched)
    llm, prompts = new_llm(drafter=None), [[1, 2, 3], [4]]
    llm.generate(prompts, 5, stop="never")
    assert ahead == [1] * 8 + [0] * 2
    # Alone, a late stop would waste a run. Under other rules it could change the others' tokens.
    for settings in {"prompt": prompts[0]}, {"prompt": prompts, "rule": jspec.rules.TargetOnly()}:
        ahead.clear(), calls.clear()
        llm.generate(**settings, max_new_tokens=5, stop="never")
        assert set(ahead) == {0}


@pytest.mark.usefixtures("either_cache")
def test_warming_up_leaves_nothing_to_compile(compilations, monkeypatch):
    llm = new_llm(drafter=jspec.drafters.DraftModel(MODEL, 1), batch_size=2, compile_cache=False)
    llm.warmup(2)
    force(monkeypatch, [2, 1], pick_rows=max)
    compilations.clear()
    prompts = [prompts_of([70])[0] + end for end in prompts_of([1, 9, 5])]
    llm.generate(prompts, [5, 9, 30], temperature=0.5, top_k=3, seed=0)
    assert not compilations
