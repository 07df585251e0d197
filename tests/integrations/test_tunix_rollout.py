"""The rollout engine beside Tunix's sampler, and under its learner. Run with `make test-tunix`."""

import concurrent.futures
import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

pytest.importorskip("tunix")

import tunix
from flax import nnx
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

import jspec
from jspec.engine.drafts.speculation import drafter_names
from jspec.integrations.tunix import SpeculativeRollout
from tests.integrations.test_tunix_models import (
    BOS,
    EOS,
    PAD,
    Letters,
    mesh_of,
    rollout_of,
    tiny,
    tunixs_settings,  # noqa: F401
    with_lora,
)

pytestmark = [pytest.mark.tunix, pytest.mark.usefixtures("tunixs_settings")]

PROMPTS = ["one two one", "^started", "a_pad", "x"]
LENGTH, STEPS = 12, 3
# The trainer would mask a padding id in a completion, so that ends one too.
SAMPLED = tunix.RolloutConfig(
    seed=0,
    max_prompt_length=16,
    max_tokens_to_generate=LENGTH,
    kv_cache_size=48,
    temperature=0.7,
    top_k=12,
    top_p=0.9,
    eos_tokens=[EOS, PAD],
    return_logprobs=True,
)
GREEDY = dataclasses.replace(SAMPLED, top_p=None)
# The tuner compiles when it likes, and a program read from disk would not count as compiled.
SETTINGS = {"tune": False, "compile_cache": False, "batch_size": 4}


def policy():
    return tiny(num_layers=1)


@pytest.fixture(scope="module")
def rollout():
    return rollout_of(policy(), **SETTINGS)


def vanilla():
    cache = tunix.CacheConfig(cache_size=48, num_layers=1, num_kv_heads=2, head_dim=8)
    return VanillaRollout(policy(), Letters(), cache)


def rows(output):
    return [row.tolist() for row in output.tokens]


def assert_same_output(ours, theirs):
    assert (ours.text, rows(ours)) == (theirs.text, rows(theirs))
    for name in ("left_padded_prompt_tokens", "prompt_lengths"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), strict=True)
    for own, expected in zip(ours.logprobs, theirs.logprobs, strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-4)


def test_without_top_p_it_gives_the_greedy_output_of_tunixs_sampler(rollout):
    late = rows(rollout.generate(PROMPTS, GREEDY))[0][3]
    config, theirs = dataclasses.replace(GREEDY, eos_tokens=[late, PAD]), vanilla()
    output = rollout.generate(PROMPTS, config)
    assert_same_output(output, theirs.generate(PROMPTS, config))
    assert len(output.tokens[0]) <= 3 < max(map(len, output.tokens))

    ids = [[5, PAD, 6], [BOS, BOS, 7], [8], [9] * 19]  # as they are, and one past the limit
    assert_same_output(
        rollout.generate(None, config, prompt_token_ids=ids),
        theirs.generate(None, config, prompt_token_ids=ids),
    )


@pytest.mark.parametrize("only_the_best", [{"top_k": 1}, {"top_k": -1, "top_p": 1e-6}], ids=str)
def test_logprobs_come_after_temperature_and_before_the_filters(rollout, only_the_best):
    config = dataclasses.replace(SAMPLED, **only_the_best)
    output = rollout.generate(PROMPTS, config)
    assert_same_output(output, vanilla().generate(PROMPTS, config))
    assert np.concatenate(output.logprobs).max() < 0


def test_by_default_it_ends_at_the_tokenizers_end_and_returns_no_logprobs(rollout):
    config = dataclasses.replace(SAMPLED, temperature=9.0, top_k=None, top_p=1.0, eos_tokens=None)
    output = rollout.generate(PROMPTS * 4, dataclasses.replace(config, return_logprobs=False))
    text = "".join(output.text)
    assert "_" in text and "$" not in text and min(map(len, output.tokens)) < LENGTH
    assert output.logprobs is None


def test_a_seed_decides_the_samples_and_none_is_fresh_each_time(rollout):
    def sample(seed):
        return rows(rollout.generate(["same"] * 4, dataclasses.replace(SAMPLED, seed=seed)))

    assert sample(None) != sample(None) != sample(0) != sample(7)
    assert sample(7) == sample(jax.random.key(7)) == sample(jax.random.PRNGKey(7))
    assert len(set(map(tuple, sample(7)))) == 4


def test_per_token_logps_are_those_of_tunixs_sampler(rollout):
    prompts, completions = np.array([[PAD, 4, 5], [6, 7, 8]]), np.array([[9, 10], [11, PAD]])
    np.testing.assert_allclose(
        rollout.get_per_token_logps(prompts, completions),
        vanilla().get_per_token_logps(prompts, completions),
        atol=1e-5,
    )


def test_a_draft_head_joins_the_drafters_and_changes_no_token(rollout, tmp_path):
    jspec.heads.save(jspec.heads.create(jax.random.key(0), rollout.llm.model, "eagle3"), tmp_path)
    with_head = rollout_of(policy(), draft_model_uri=tmp_path, **SETTINGS)
    assert_same_output(with_head.generate(PROMPTS, SAMPLED), rollout.generate(PROMPTS, SAMPLED))
    assert "DraftHead" in drafter_names(with_head.llm.speculative_sampling.drafter)


def test_threads_may_generate_at_once(rollout):
    def sample(seed):
        rollout.release_for_training()
        return rows(rollout.generate(PROMPTS, dataclasses.replace(SAMPLED, seed=seed)))

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(sample, range(8))) == list(map(sample, range(8)))


def test_releasing_frees_its_own_weights_and_none_of_the_actors():
    actor = policy()
    rollout = rollout_of(actor)
    weights = jax.tree.leaves(rollout.llm.model)
    rollout.release_for_training()
    assert all(weight.is_deleted() for weight in weights)
    kept = jax.tree.leaves((nnx.state(actor), nnx.state(rollout.model()), rollout.llm.model))
    assert all(np.isfinite(weight).all() for weight in kept)


def test_it_works_under_a_mesh_that_the_caller_has_set(rollout):
    mesh = mesh_of(fsdp=2, tp=2)
    with jax.set_mesh(mesh):
        output = rollout_of(policy(), mesh, **SETTINGS).generate(PROMPTS, SAMPLED)
    assert_same_output(output, rollout.generate(PROMPTS, SAMPLED))


@pytest.mark.parametrize(
    ("changes", "ids", "cause"),
    [
        ({"beam_size": 4}, [[4]], "beam_size=None, got 4"),
        ({"num_logprobs": 5}, [[4]], "num_logprobs=1, got 5"),
        ({"return_logits": True}, [[4]], "return_logits=False"),
        ({}, None, "exactly one"),
    ],
)
def test_bad_requests_are_refused(rollout, changes, ids, cause):
    with pytest.raises(ValueError, match=cause):
        rollout.generate(None, dataclasses.replace(SAMPLED, **changes), prompt_token_ids=ids)


def test_a_prompt_that_fails_is_no_empty_rollout(rollout):
    with pytest.raises(jspec.GenerationError, match=r"prompt 1 of 2 failed: .* from 0 to 29"):
        rollout.generate(None, SAMPLED, prompt_token_ids=[[4], [99]])


def test_weights_that_have_diverged_are_an_error():
    actor = policy()
    actor.final_norm.w[...] *= np.nan
    with pytest.raises(jspec.GenerationError, match="NaN"):
        rollout_of(actor, **SETTINGS).generate(PROMPTS, SAMPLED)


class Watched(SpeculativeRollout):
    """Notes what its own calls compile, since the trainer compiles too."""

    def __init__(self, compilations, **arguments):
        self.compilations, self.compiled = compilations, []
        super().__init__(**arguments)

    def generate(self, *arguments):
        self.output = self.watch(super().generate, *arguments)
        return self.output

    def update_params(self, *arguments):
        self.watch(super().update_params, *arguments)

    def watch(self, method, *arguments):
        before = len(self.compilations)
        result = method(*arguments)
        self.compiled += self.compilations[before:]
        return result


def trainers_logprobs(graph, weights, output):
    completions = np.array([np.pad(row, (0, LENGTH - len(row))) for row in output.tokens])
    prompts = output.left_padded_prompt_tokens
    logprobs = tunix.rl.common.compute_per_token_logps(
        graph, weights, prompts, completions, PAD, EOS, temperature=SAMPLED.temperature
    )
    return np.asarray(logprobs)[completions != PAD]


@pytest.mark.parametrize(
    ("lora", "actor_mesh", "rollout_mesh", "offload"),
    [
        pytest.param(False, {}, {}, False, id="full"),
        pytest.param(True, {}, {}, False, id="LoRA"),
        pytest.param(False, {"fsdp": 2, "tp": 2}, {"fsdp": 2, "tp": 2}, False, id="full, sharded"),
        pytest.param(True, {}, {"first": 2, "fsdp": 1, "tp": 2}, True, id="LoRA, apart, offloaded"),
    ],
)
def test_rollouts_follow_the_trainer_through_grpo_and_compile_nothing_again(
    lora, actor_mesh, rollout_mesh, offload, compilations, monkeypatch
):
    # When Tunix closes its logger, it removes everybody's listeners.
    monkeypatch.setattr(jax.monitoring, "clear_event_listeners", lambda: None)
    actor = with_lora(policy()) if lora else policy()
    graph = nnx.graphdef(actor)
    cluster = tunix.ClusterConfig(
        role_to_mesh={
            tunix.Role.ACTOR: mesh_of(**actor_mesh),
            tunix.Role.ROLLOUT: mesh_of(**rollout_mesh),
        },
        rollout_engine=functools.partial(Watched, compilations, **SETTINGS),
        rollout_config=SAMPLED,
        training_config=tunix.RLTrainingConfig(
            actor_optimizer=optax.adam(0.03), max_steps=STEPS, eval_every_n_steps=STEPS
        ),
        offload_to_cpu=offload,
    )
    engine, steps = tunix.RLEngine(actor=actor, tokenizer=Letters(), cluster_config=cluster), []
    # Two things compile on their first use, whatever the weights: moving those between meshes, and
    # reusing what a drafter has learned.
    engine.generate(PROMPTS)
    engine.sync_weights(increment_global_steps=False)

    def reward(completions, **_):
        """The learner calls this between a step's rollout and its update."""
        weights = jax.device_get(nnx.state(engine.actor_trainer.model))
        steps.append((engine.rollout.output, weights, len(engine.rollout.compiled)))
        return [float(sum(map(ord, text)) % 7) for text in completions]

    learner = tunix.GRPOLearner(engine, tunix.GRPOConfig(num_generations=2, beta=0.0), reward)
    learner.train([{"prompts": np.array(PROMPTS[:2])}] * STEPS)

    assert len(steps) == STEPS
    earlier_weights = None
    for output, weights, _ in steps:
        logprobs = np.concatenate(output.logprobs)
        np.testing.assert_allclose(logprobs, trainers_logprobs(graph, weights, output), atol=1e-4)
        if earlier_weights is not None:
            assert np.abs(logprobs - trainers_logprobs(graph, earlier_weights, output)).max() > 0.05
        earlier_weights = weights
    _, _, before_any_update = steps[0]
    assert compilations and engine.rollout.compiled[before_any_update:] == []
