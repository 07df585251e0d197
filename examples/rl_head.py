"""A draft head that trains beside an RL policy, on its rollouts, while a frozen one goes stale."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from own_model import Transformer

import jspec
from jspec.drafters import DraftHead

BATCH, LENGTH, WARM_UP, STEPS = 64, 16, 60, 61
policy_optimizer, head_optimizer = optax.adam(3e-3), jspec.heads.optimizer(2e-2)


@jax.jit  # the heads' weights are arguments, so new ones compile nothing
def roll_out(policy, head, key):
    prompt_key, key = jax.random.split(key)
    prompts = jax.random.randint(prompt_key, (BATCH, 1), 0, policy.vocab_size)
    drafter, sampling = DraftHead(head, 3, width=1), jspec.Sampling(1.0)
    out = jspec.generate(
        key, policy, prompts, max_new_tokens=LENGTH, drafter=drafter, sampling=sampling
    )
    return jnp.concatenate([prompts, out.tokens], axis=1), out.lengths.sum() / out.steps.sum()


@jax.jit
def update_head(head, state, policy, texts):
    is_answer = jnp.ones(texts.shape, bool).at[:, 0].set(False)
    gradients, _ = jax.grad(jspec.heads.loss, has_aux=True)(head, policy, texts, is_answer)
    updates, state = head_optimizer.update(gradients, state)
    return optax.apply_updates(head, updates), state


@jax.jit
def update_policy(policy, state, texts):
    """REINFORCE, with a reward for counting."""
    before, after = texts[:, :-1], texts[:, 1:]
    rewards = after == (before + 1) % policy.vocab_size

    def loss(policy):
        surprise = optax.softmax_cross_entropy_with_integer_labels(policy(before), after)
        return jnp.mean((rewards - rewards.mean()) * surprise)

    updates, state = policy_optimizer.update(jax.grad(loss)(policy), state)
    return optax.apply_updates(policy, updates), state, rewards.mean()


policy = Transformer(32, nnx.Rngs(0))
head = jspec.heads.create(jax.random.key(0), policy)
policy_state, head_state = policy_optimizer.init(policy), head_optimizer.init(head)

for step in range(-WARM_UP, STEPS):  # the head first learns the policy as it starts
    key = jax.random.key(WARM_UP + step)
    texts, fresh = roll_out(policy, head, key)
    head, head_state = update_head(head, head_state, policy, texts)
    if step < 0:
        frozen = head
        continue
    if step % 10 == 0:
        same_texts, stale = roll_out(policy, frozen, key)
        assert (same_texts == texts).all()
        print(f"step {step:2}: {fresh:.2f} tokens a step, and {stale:.2f} with the frozen head")
    policy, policy_state, reward = update_policy(policy, policy_state, texts)

assert reward > 0.5 and fresh > 2.5 and fresh > 1.5 * stale
