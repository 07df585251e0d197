"""The rollout engine under many threads, and an agentic learner. Run with `make test-tunix`."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import time

import jax
import numpy as np
import optax
import pytest

pytest.importorskip("tunix")

import tunix
from flax import nnx
from tunix.rl.agentic.environments.base_environment import BaseTaskEnv, EnvStepResult

from jspec.engine.engine import Engine
from jspec.engine.worker import Worker
from jspec.integrations.tunix import SpeculativeRollout
from tests.integrations.test_tunix_models import (
    EOS,
    PAD,
    Letters,
    mesh_of,
    rollout_of,
    tiny,
    tunixs_settings,  # noqa: F401
)

pytestmark = [pytest.mark.tunix, pytest.mark.usefixtures("tunixs_settings")]

TEMPERATURE, LENGTH, STEPS, TURNS = 0.7, 12, 3, 3
# No token has this id, so every answer runs to its full length.
ENDLESS = tunix.RolloutConfig(
    seed=0,
    max_tokens_to_generate=LENGTH,
    temperature=TEMPERATURE,
    eos_tokens=[-1],
    return_logprobs=True,
)
SETTINGS = {"tune": False, "batch_size": 4, "drafter": None}  # drafts would double the compiling


def policy(seed=0):
    return tiny(seed=seed, num_layers=1)


class Quiz(BaseTaskEnv):
    def _initial_observation(self):
        return {"prompts": "say it"}

    def _step_impl(self, action):
        reward = float(sum(map(ord, action)) % 7)
        return EnvStepResult("again", reward, done=self.step_count == TURNS, info={})


class Joined:
    """A chat parser for `Letters`."""

    def parse(self, messages, add_generation_prompt=False, is_first_msg=False):
        return "^" * is_first_msg + "".join(f" {message['content']}" for message in messages)

    def update_assistant_end_tokens(self, tokens):
        return tokens, 0


@nnx.jit
def _all_logprobs(actor, tokens):
    positions, causal = np.arange(len(tokens))[None], np.tri(len(tokens), dtype=bool)[None]
    logits, _ = actor(tokens[None], positions, None, causal)
    return jax.nn.log_softmax(logits[0] / TEMPERATURE)


def logprobs_of(actor, prompt, completion):
    """From Tunix's own forward pass."""
    text = np.concatenate([prompt, completion]).astype(np.int32)
    logprobs = _all_logprobs(actor, np.pad(text, (0, 128 - len(text))))
    return np.asarray(logprobs)[np.arange(len(prompt), len(text)) - 1, completion]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def pause_midway(monkeypatch, llm):
    """Pauses the engine once, as soon as a step has given it a token."""
    step, before = Engine.step, llm.stats().generated_tokens

    def step_and_pause(engine):
        step(engine)
        if engine.stats().generated_tokens > before:
            monkeypatch.setattr(Engine, "step", step)
            engine.pause()

    monkeypatch.setattr(Engine, "step", step_and_pause)


@pytest.fixture
def rollout():
    rollout = rollout_of(policy(), **SETTINGS)
    yield rollout
    rollout.close()


@pytest.fixture
def threads(rollout):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        yield pool
        rollout.close()  # or a test that failed while it was paused would hang


def turn(rollout, context=contextlib.nullcontext, **changes):
    with context():
        return rollout.generate(["same"], dataclasses.replace(ENDLESS, **changes))


def test_calls_of_one_prompt_share_a_batch_whatever_their_meshes(rollout, threads, monkeypatch):
    batches, open_batch = [], Worker.open

    def note(worker, running):
        batches.append(len(running))
        return open_batch(worker, running)

    monkeypatch.setattr(Worker, "open", note)
    mesh, llm = mesh_of(), rollout.llm
    contexts = contextlib.nullcontext, lambda: mesh, lambda: jax.set_mesh(mesh), lambda: mesh_of(1)
    llm.pause()
    calls = [
        threads.submit(turn, rollout, context, max_tokens_to_generate=5 + place)
        for place, context in enumerate(contexts)
    ]
    wait_until(lambda: llm.stats().waiting == 4)
    llm.resume()
    assert [len(call.result().tokens[0]) for call in calls] == [5, 6, 7, 8]
    assert batches == [4]


@pytest.mark.parametrize("seed", [None, 7])
def test_each_of_an_agents_calls_has_its_own_noise(rollout, threads, seed):
    def text():
        return turn(rollout, seed=seed).text[0]

    one_by_one = [threads.submit(text).result() for _ in range(4)]
    rollout.update_params(nnx.state(policy()))  # Tunix may send the same weights amid a group
    at_once = [call.result() for call in [threads.submit(text) for _ in range(4)]]
    assert len({*one_by_one, *at_once}) == 8
    assert len({text(), text(), one_by_one[0]}) == (3 if seed is None else 1)


@pytest.mark.parametrize("memory_kind", ["device", "pinned_host"])
def test_a_running_call_survives_a_release_and_goes_on_under_new_weights(
    rollout, threads, monkeypatch, memory_kind
):
    llm, old, new = rollout.llm, policy(), policy(seed=1)
    params = tunix.rl.utils.put_params_on_memory_kind(nnx.state(new), memory_kind)
    pause_midway(monkeypatch, llm)
    call = threads.submit(turn, rollout)
    wait_until(lambda: llm.stats().paused)
    llm.pause()  # which waits for the step in flight
    early = llm.stats().generated_tokens
    rollout.release_for_training()
    assert llm.stats().kv_cache_used_bytes > 0
    with jax.transfer_guard_host_to_device("disallow_explicit"):  # as in `RLEngine.sync_weights`
        rollout.update_params(params)
    llm.resume()

    output = call.result()
    text = Letters().encode("^same"), output.tokens[0]
    expected = np.append(logprobs_of(old, *text)[:early], logprobs_of(new, *text)[early:])
    assert 0 < early < LENGTH
    np.testing.assert_allclose(output.logprobs[0], expected, atol=1e-4)


def test_it_generates_while_another_thread_has_offloaded_some_weights(rollout):
    queries = rollout.model().layers[0].attn.q_proj
    nnx.update(queries, tunix.rl.utils.put_params_on_memory_kind(nnx.state(queries), "pinned_host"))
    output = turn(rollout)
    expected = logprobs_of(policy(), Letters().encode("^same"), output.tokens[0])
    np.testing.assert_allclose(output.logprobs[0], expected, atol=1e-4)


def test_closing_fails_a_running_call_rather_than_cut_it_short(rollout, threads):
    rollout.llm.pause()
    call = threads.submit(turn, rollout)
    wait_until(lambda: rollout.llm.stats().waiting)
    rollout.close()
    with pytest.raises(RuntimeError, match="closed"):
        call.result()


def test_an_agentic_learners_rollouts_have_its_trainers_logprobs(monkeypatch):
    # When Tunix closes its logger, it removes everybody's listeners.
    monkeypatch.setattr(jax.monitoring, "clear_event_listeners", lambda: None)
    budget, groups = 96, []
    config = dataclasses.replace(
        ENDLESS, max_prompt_length=16, max_tokens_to_generate=budget, eos_tokens=list(range(7))
    )
    cluster = tunix.ClusterConfig(
        role_to_mesh=dict.fromkeys([tunix.Role.ACTOR, tunix.Role.ROLLOUT], mesh_of()),
        rollout_engine=functools.partial(SpeculativeRollout, tune=False, batch_size=2),
        rollout_config=config,
        training_config=tunix.RLTrainingConfig(
            actor_optimizer=optax.adam(0.03), max_steps=STEPS, eval_every_n_steps=STEPS
        ),
    )
    engine = tunix.RLEngine(actor=policy(), tokenizer=Letters(), cluster_config=cluster)

    class Watched(tunix.AgenticGRPOLearner):
        def _process_results(self, *arguments, **keywords):
            """Between a group's rollouts and the update that they lead to."""
            (example,) = super()._process_results(*arguments, **keywords)
            turns = [one.traj["assistant_turn_lengths"] for one in keywords["trajectories"]]
            groups.append((example, turns, jax.device_get(nnx.state(engine.actor_trainer.model))))
            return [example]

    algorithm = tunix.AgenticGRPOConfig(num_generations=4, beta=0.0, max_response_length=budget)
    learner = Watched(
        engine, algorithm, chat_parser=Joined(), env_class=Quiz, env_kwargs={"max_steps": TURNS}
    )
    learner.train([{"prompts": np.array(["unused"])}] * STEPS)

    def errors(example, weights):
        logprobs = tunix.rl.common.compute_per_token_logps(
            *(nnx.graphdef(engine.actor_trainer.model), weights),
            *(example.prompt_ids, example.completion_ids, PAD, EOS),
            temperature=TEMPERATURE,
        )
        return np.abs(logprobs - example.old_per_token_logps)[example.completion_mask > 0]

    assert len(groups) == STEPS
    for step, (example, turns, weights) in enumerate(groups):
        assert any(len(lengths) == TURNS and lengths[-1] for lengths in turns)
        assert len(np.unique(example.completion_ids, axis=0)) > 1
        assert errors(example, weights).max() < 1e-4
        assert step == 0 or errors(example, groups[step - 1][2]).max() > 0.05
