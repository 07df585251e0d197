"""The asynchronous sampler, alone and under Tunix's manager. Run with `make test-tunix`."""

import asyncio
import dataclasses
import functools
import threading

import jax
import numpy as np
import pytest

pytest.importorskip("tunix")

from flax import nnx
from tunix import RolloutConfig
from tunix.dist_rl.common.datatypes import RolloutRequest, WeightSyncRequest
from tunix.dist_rl.rollout.manager import RolloutManager
from tunix.dist_rl.rollout.sampler import Sampler, SamplingParams, SamplingRequest
from tunix.dist_rl.rollout.vanilla_sampler import VanillaSampler
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl.agentic.agents.model_agent import ModelAgent

from jspec import LLM
from jspec.integrations.tunix import SpeculativeSampler
from tests.integrations.test_tunix_agents import (
    ENDLESS,
    LENGTH,
    SETTINGS,
    TEMPERATURE,
    TURNS,
    Joined,
    Quiz,
    logprobs_of,
    pause_midway,
    policy,
    wait_until,
)
from tests.integrations.test_tunix_models import (
    Letters,
    mesh_of,
    randomize,
    tunixs_settings,  # noqa: F401
    with_lora,
)

pytestmark = [pytest.mark.tunix, pytest.mark.usefixtures("tunixs_settings")]


def in_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(asyncio.wait_for(test(*arguments, **fixtures), 300))

    return run


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


def sampler_of(actor=None, **changes):
    config = dataclasses.replace(ENDLESS, **changes)
    return SpeculativeSampler("tiny", config, actor or policy(), Letters(), **SETTINGS)


def request(prompt="same", **params):
    params = {"max_tokens": LENGTH, "temperature": TEMPERATURE} | params
    return SamplingRequest(prompt=prompt, sampling_params=SamplingParams(**params))


def weights_of(actor, version=1, kind=nnx.Param):
    return WeightSyncRequest(policy_version=version, weights=nnx.state(actor, kind))


async def assert_samples_from(sampler, actor):
    response = await sampler.sample(request())
    expected = logprobs_of(actor, response.prompt_token_ids, response.token_ids)
    np.testing.assert_allclose(response.logprobs, expected, atol=1e-4)


def manager_of(sampler):
    return RolloutManager(
        sampler,
        TokenizerAdapter(Letters()),
        Joined(),
        env_factory=functools.partial(Quiz, max_steps=TURNS),
        agent_factory=functools.partial(ModelAgent, "be brief"),
        config=sampler.config,
    )


def episodes(count):
    settings = {"max_tokens": LENGTH, "temperature": TEMPERATURE}
    return [RolloutRequest(group_index=n, generation_kwargs=settings) for n in range(count)]


def errors(episode, actor):
    """Of the logprobs of the tokens that the model wrote."""
    own = episode.traj
    expected = logprobs_of(actor, own["prompt_tokens"], own["conversation_tokens"])
    return np.abs(own["old_logprobs"] - expected)[own["conversation_masks"] > 0]


@in_a_loop
async def test_it_gives_the_greedy_answer_of_tunixs_sampler_and_keeps_the_end_token():
    asked = [SamplingRequest(prompt=text) for text in ("one two one", "x")]
    end = int((await sampler_of(top_p=None).sample(asked[0])).token_ids[3])
    sampler = sampler_of(top_p=None, eos_tokens=[end], kv_cache_size=32)
    assert isinstance(sampler, Sampler)
    vanilla = VanillaSampler("vanilla", sampler.config, policy(), Letters())
    answers = await sampler.sample(asked)
    assert answers[0].finish_reason == "stop"
    for ours, theirs in zip(answers, await vanilla.sample(asked), strict=True):
        kept = len(theirs.token_ids)
        reason, ending = ("length", []) if kept == LENGTH else ("stop", [end])
        assert (ours.request_id, ours.text) == (theirs.request_id, theirs.text)
        assert (ours.finish_reason, list(ours.token_ids)) == (reason, [*theirs.token_ids, *ending])
        np.testing.assert_array_equal(ours.prompt_token_ids, theirs.prompt_token_ids, strict=True)
        np.testing.assert_allclose(ours.logprobs[:kept], theirs.logprobs, atol=1e-4)


@in_a_loop
async def test_each_request_has_its_own_settings():
    sampler, greedy = sampler_of(return_logprobs=False), request(temperature=0.0)
    short = dataclasses.replace(request(return_logprobs=True), max_tokens=2)
    asked = [greedy, request(top_k=1), request(top_p=1e-6), request(), short]
    *best, free, cut = await sampler.sample(asked)
    assert {one.text for one in best} == {best[0].text} != {free.text}
    assert free.logprobs is None and cut.logprobs.shape == (2,)
    assert (await sampler.sample(request(), temperature=0.0)).text == best[0].text


@in_a_loop
async def test_seeds():
    async def texts(asked, **changes):
        return [one.text for one in await sampler_of(**changes).sample(asked)]

    asked = [request()] * 4
    assert len({*await texts(asked, seed=None), *await texts(asked, seed=None)}) == 8
    by_config = await texts(asked, seed=0)
    assert len(set(by_config)) == 4
    assert by_config == await texts(asked, seed=0) != await texts(asked, seed=1)
    first, again, other = await texts([request(seed=5), request(seed=5), request(seed=6)])
    assert first == again != other
    # At this temperature only the noise decides, and a later turn must not repeat it.
    turns = [request(prompt, seed=5, temperature=1e6) for prompt in ("one", "one two")]
    assert len(set(await texts(turns))) == 2


@in_a_loop
async def test_the_managers_episodes_run_together_and_have_the_actors_logprobs():
    sampler = sampler_of()
    await sampler.pause()
    running = asyncio.create_task(manager_of(sampler).generate(episodes(4)))
    await until(lambda: sampler.llm.stats().waiting == 4)
    assert (await sampler.get_load_info()).num_requests_waiting == 4
    await sampler.resume()
    finished = await running
    assert len({tuple(one.traj["conversation_tokens"]) for one in finished}) == 4
    for episode in finished:
        assert episode.traj["assistant_turn_lengths"] == [LENGTH] * TURNS
        assert errors(episode, policy()).max() < 1e-4


@pytest.mark.parametrize("commits", [True, False])
@in_a_loop
async def test_a_partial_rollout_goes_on_under_the_weights_that_a_sync_leaves(commits, monkeypatch):
    sampler, old, new = sampler_of(partial_rollout=True), policy(), policy(seed=1)
    manager, sync = manager_of(sampler), weights_of(new, version=3)
    pause_midway(monkeypatch, sampler.llm)
    running = asyncio.create_task(manager.generate(episodes(1)))
    await until(lambda: sampler.llm.stats().paused)
    sampler.llm.pause()  # which waits for the step in flight
    early, load = sampler.llm.stats().generated_tokens, await sampler.get_load_info()
    assert 0 < early < LENGTH and load.num_requests_running == 1 and load.kv_cache_usage_perc > 0

    await manager.bind_weight_sync()
    await manager.pre_weight_sync(sync)
    assert await manager.weight_sync(sync) == 3
    await (manager.post_weight_sync if commits else manager.abort_weight_sync)(sync)
    (episode,) = await running
    assert sampler.policy_version == (3 if commits else 0)
    assert errors(episode, old)[:early].max() < 1e-4
    assert errors(episode, new if commits else old)[early:].max() < 1e-4


@in_a_loop
async def test_an_abort_goes_back_to_the_last_commit_even_if_the_trainer_has_donated_it():
    sampler, committed = sampler_of(), policy(seed=1)
    await sampler.pre_weight_sync()
    assert sampler.llm.stats().paused
    await sampler.weight_sync(weights_of(committed))
    await sampler.post_weight_sync()
    for weight in jax.tree.leaves(nnx.state(committed)):
        weight.delete()
    for _ in range(2):  # a coordinator may repeat a phase
        await sampler.weight_sync(weights_of(policy(seed=2), version=2))
    await sampler.abort_weight_sync()
    assert sampler.policy_version == 1
    await assert_samples_from(sampler, policy(seed=1))


@in_a_loop
async def test_it_takes_adapters_alone_and_refuses_weights_that_do_not_fit():
    actor = with_lora(policy())
    sampler = sampler_of(actor)
    shapes = jax.eval_shape(lambda: nnx.state(actor, nnx.Param))
    assert jax.tree.leaves(sampler.get_target_state()) == jax.tree.leaves(shapes)
    for weights, cause in [
        ({"final_norm": {"w": np.zeros(3)}}, r"final_norm.w has the shape \(16,\), got \(3,\)"),
        ({"last_norm": {"w": np.zeros(16)}}, "no weight last_norm.w"),
        ({}, "no weights"),
        (None, "WeightSyncRequest.weights"),
    ]:
        with pytest.raises(ValueError, match=cause):
            await sampler.weight_sync(WeightSyncRequest(policy_version=9, weights=weights))
    assert sampler.policy_version == 0
    await sampler.weight_sync(weights_of(randomize(actor, nnx.LoRAParam), kind=nnx.LoRAParam))
    await assert_samples_from(sampler, actor)


@in_a_loop
async def test_a_noop_sync_only_counts():
    sampler = sampler_of(weight_sync_mode="noop")
    assert await sampler.weight_sync(WeightSyncRequest(policy_version=4)) == 4
    assert sampler.policy_version == 4 and await sampler.get_mesh()


@in_a_loop
async def test_cancelling_an_episode_frees_its_row(monkeypatch):
    sampler = sampler_of()
    pause_midway(monkeypatch, sampler.llm)
    running = asyncio.create_task(manager_of(sampler).generate(episodes(1)))
    await until(lambda: sampler.llm.stats().paused)
    running.cancel()
    await asyncio.wait([running])
    await sampler.resume()
    await until(lambda: sampler.llm.stats().cancelled == 1)
    assert sampler.llm.stats().kv_cache_used_bytes == 0


@pytest.mark.parametrize("slow", ["submit", "pause", "set_params", "resume", "close"])
@in_a_loop
async def test_the_loop_goes_on_while_the_llm_blocks_and_a_cancel_is_not_lost(slow, monkeypatch):
    sampler, entered, may_go = sampler_of(), threading.Event(), threading.Event()
    await sampler.pause()
    original = getattr(LLM, slow)

    def blocked(*arguments, **keywords):
        assert threading.current_thread() is not threading.main_thread()
        entered.set()
        may_go.wait(120)
        return original(*arguments, **keywords)

    monkeypatch.setattr(LLM, slow, blocked)
    calls = {
        "submit": lambda: sampler.sample(request()),
        "pause": sampler.pre_weight_sync,
        "set_params": lambda: sampler.weight_sync(weights_of(policy(seed=1))),
        "resume": sampler.post_weight_sync,
        "close": sampler.stop,
    }
    task = asyncio.create_task(calls[slow]())
    await until(lambda: entered.is_set() or task.done())
    assert task.cancel()
    await asyncio.wait([task])
    may_go.set()
    await sampler.abort_weight_sync()
    await until(lambda: sampler.llm.stats().cancelled == (slow == "submit"))
    assert sampler.policy_version == 0 and sampler.llm.stats().generated_tokens == 0


@in_a_loop
async def test_stopping_cancels_requests_and_refuses_more_until_it_starts():
    sampler = sampler_of()
    await sampler.pause()
    running = asyncio.create_task(sampler.sample(request()))
    await until(lambda: sampler.llm.stats().waiting)
    await sampler.stop()
    assert (await running).finish_reason == "cancelled"
    with pytest.raises(RuntimeError, match="tiny is stopped"):
        await sampler.sample(request())
    await sampler.start()
    await assert_samples_from(sampler, policy())


@in_a_loop
async def test_a_bad_request_is_refused_by_name_and_takes_its_calls_others_along():
    sampler = sampler_of()
    await sampler.pause()
    for bad, cause in [
        (request(beam_size=2), "beam_size=None, got 2"),
        (request(return_logits=True), "return_logits=False"),
        (SamplingRequest(prompt="x", images=np.zeros((2, 2))), "images=None"),
        (SamplingRequest(prompt="x", audios=np.zeros(2)), "audios=None"),
        (request([{"role": "user", "content": "x"}]), "text or a row of token ids"),
        (request([99]), "from 0 to 29"),
        ("x", "SamplingRequests, got a str"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            await sampler.sample([request(), bad])
    await until(lambda: sampler.llm.stats().waiting == 0)


@in_a_loop
async def test_what_it_cannot_do_is_refused_by_name():
    sampler = sampler_of()
    for call, cause in [
        (sampler.sample(request(), echo=True), "no setting 'echo'"),
        (sampler.pause(mode="abort"), "mode='keep', got 'abort'"),
        (sampler.migrate_kv_cache("a", "b", [1], route_key="c"), "no migrate_kv_cache"),
        (sampler.get_transfer_status("a"), "no get_transfer_status"),
        (sampler.get_weight_sync_metadata(), "no get_weight_sync_metadata"),
    ]:
        with pytest.raises((ValueError, NotImplementedError), match=cause):
            await call
    with pytest.raises(ValueError, match=r"weight_sync_mode .* got 'raiden'"):
        SpeculativeSampler("x", RolloutConfig(weight_sync_mode="raiden"), policy(), Letters())


@in_a_loop
async def test_weights_that_have_diverged_fail_the_episode():
    actor = policy()
    actor.final_norm.w[...] *= np.nan
    (failure,) = await manager_of(sampler_of(actor)).generate(episodes(1))
    assert "NaN" in failure.error_message


@in_a_loop
async def test_it_runs_on_the_mesh_that_the_actor_lies_on():
    actor, mesh = policy(), mesh_of(first=1)
    nnx.update(actor, jax.device_put(nnx.state(actor), jax.NamedSharding(mesh, jax.P())))
    sampler = sampler_of(actor)
    assert await sampler.get_mesh() == mesh
    assert sampler.llm.model.embedding[...].devices() == {jax.devices()[1]}
