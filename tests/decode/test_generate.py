import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec import Finish, Sampling
from jspec.drafters import DraftModel, Ngram
from tests import backends, tiny
from tests.tiny import KEY

TARGET = tiny.decoder(layers=1)
PROMPTS, LENGTHS = tiny.prompts([2, 6])
generate = functools.partial(
    jspec.generate, max_new_tokens=10, drafter=Ngram(3), sampling=Sampling(0.8)
)


@pytest.mark.slow
def test_works_inside_jit_scan_and_vmap_and_new_weights_trace_nothing():
    models, keys = [TARGET, tiny.decoder(1, layers=1)], jax.random.split(KEY)
    expected = [
        generate(key, model, PROMPTS, LENGTHS) for key, model in zip(keys, models, strict=True)
    ]
    chex.assert_shape([expected[0].tokens, expected[0].logprobs, expected[0].mask], (2, 10))

    jitted = jax.jit(chex.assert_max_traces(lambda *args: generate(*args), n=1))
    for key, model, out in zip(keys, models, expected, strict=True):
        chex.assert_trees_all_close(jitted(key, model, PROMPTS, LENGTHS), out, atol=1e-5)

    def one(pair):
        return generate(*pair, PROMPTS, LENGTHS)

    stacked, both = (jax.tree.map(lambda *x: jnp.stack(x), *pair) for pair in (models, expected))
    chex.assert_trees_all_close(jax.vmap(one)((keys, stacked)), both, atol=1e-5)
    chex.assert_trees_all_close(jax.lax.map(one, (keys, stacked)), both, atol=1e-5)


@pytest.mark.slow
def test_no_gradient_flows_through_it():
    grads = jax.grad(lambda model: generate(KEY, model, PROMPTS, LENGTHS).logprobs.sum())(TARGET)
    assert not any(leaf.any() for leaf in jax.tree.leaves(grads))


@pytest.mark.slow
def test_init_and_step_give_what_generate_gives_at_any_tree_size():
    drafter = DraftModel(TARGET, 3)
    state = jspec.init(
        KEY, TARGET, PROMPTS, LENGTHS, max_new_tokens=10, drafter=drafter, sampling=Sampling(0.8)
    )
    emitted = []
    for nodes in (1, 1, 1, 4, 4, 4):
        state, info = jspec.step(TARGET, state, drafter=drafter, nodes=nodes)
        emitted += info.tokens[1, : info.emitted[1]].tolist()
        assert info.emitted[1] == min(nodes, 10 - len(emitted) + info.emitted[1])
    assert emitted == tiny.rows(generate(KEY, TARGET, PROMPTS, LENGTHS))[1]
    assert not state.running.any()


@pytest.mark.parametrize("backend", backends.KERNELS[:1] + backends.KERNELS[2:])
def test_the_kernels_give_the_same_tokens(backend):
    run = functools.partial(generate, KEY, TARGET, PROMPTS, LENGTHS)
    chex.assert_trees_all_close(run(backend=backend), run(backend="jnp"), atol=1e-5)


def test_left_padding_with_an_attention_mask():
    shifted = np.stack([np.roll(row, 6 - n) for row, n in zip(PROMPTS, LENGTHS, strict=True)])
    mask = np.arange(6)[None] >= 6 - LENGTHS[:, None]
    out = generate(KEY, TARGET, np.where(mask, shifted, 9999), attention_mask=mask.astype(int))
    chex.assert_trees_all_equal(out, generate(KEY, TARGET, PROMPTS, LENGTHS))


def test_one_key_gives_copies_of_a_prompt_independent_samples():
    assert len({tuple(row) for row in tiny.rows(generate(KEY, TARGET, np.ones((8, 6), int)))}) == 8


def test_processed_logprobs_are_those_of_the_distribution_sampled():
    sampling = Sampling([0.5, 0], top_k=5, frequency_penalty=0.3)
    out = generate(KEY, TARGET, PROMPTS, LENGTHS, sampling=sampling, logprobs="processed")
    new = tiny.rows(out)[0]
    logits = tiny.forward(TARGET, [*PROMPTS[0, :2], *new])[1:]
    for n, token in enumerate(new):
        penalized = logits[n] - 0.3 * np.bincount(new[:n], minlength=tiny.VOCAB)
        assert out.logprobs[0, n] == pytest.approx(
            tiny.filtered(penalized, 0.5, 5)[token], abs=1e-4
        )
    assert not out.logprobs[1].any()


@pytest.mark.slow
def test_the_program_holds_no_weights_and_copies_no_cache(optimized):
    def run(model, drafter):
        return jspec.generate(KEY, model, PROMPTS[:1], max_new_tokens=200, drafter=drafter)

    with jax.default_device("cpu"):
        lowered = jax.jit(run).lower(TARGET, Ngram())
    loop, entry = lowered.compile().as_text().split("\nENTRY")
    assert "f32[1,4,214,8]" in loop
    assert not [
        line for line in loop.splitlines() if "= f32[1,4,214,8]" in line and " copy(" in line
    ]
    assert not [
        line
        for line in (loop + entry).splitlines()
        if "= f32[80,16]" in line and (" copy(" in line or " constant(" in line)
    ]


def test_a_bad_traced_prompt_fails_alone():
    prompts, lengths = np.array([[1, 2], [1, 99], [1, 2]]), np.array([2, 2, 0])
    out = jax.jit(lambda *args: generate(KEY, TARGET, *args, drafter=None))(prompts, lengths)
    assert out.finish.tolist() == [Finish.LENGTH, Finish.BAD_PROMPT, Finish.BAD_PROMPT]
    assert out.lengths.tolist() == [10, 0, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": [0, 6]}, "not empty"),
        ({"lengths": [2, 7]}, "at most L = 6"),
        ({"lengths": [2]}, "lengths must have shape"),
        ({"prompts": np.ones((2, 300), int), "lengths": [2, 257]}, "context of 256"),
        ({"prompts": PROMPTS + 20}, "token ids from 0 to 23"),
        ({"prompts": [[1], [1, 2]]}, "pad its rows"),
        ({"prompts": [1, 2]}, r"\[B, L\]"),
        ({"attention_mask": np.ones((2, 6))}, "not both"),
        ({"budgets": [1, 11]}, "budgets must be from 0 to 10"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"eos_ids": [9999]}, "eos_ids must be below the vocabulary's size of 24, got 9999"),
        ({"logprobs": "warm"}, "logprobs"),
        ({"drafter": Ngram}, "drafter must be an instance"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        generate(KEY, TARGET, **{"prompts": PROMPTS, "lengths": LENGTHS} | changes)
