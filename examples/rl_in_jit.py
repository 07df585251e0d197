"""REINFORCE with Optax, sampling speculatively while the policy changes. It learns to count."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from own_model import Transformer

import jspec

BATCH, LENGTH = 64, 16
optimizer = optax.adam(1e-2)


@jax.jit  # rollout and update are one program, compiled once
def train_step(policy, optimizer_state, memory, key):
    prompt_key, rollout_key = jax.random.split(key)
    prompts = jax.random.randint(prompt_key, (BATCH, 1), 0, policy.vocab_size)
    out = jspec.generate(
        rollout_key,
        policy,
        prompts,
        max_new_tokens=LENGTH,
        drafter=jspec.drafters.Recycle(),  # its table follows the policy, so it never goes stale
        memory=memory,
        sampling=jspec.Sampling(1.0),
    )
    before = jnp.concatenate([prompts, out.tokens[:, :-1]], axis=1)
    rewards = out.tokens == (before + 1) % policy.vocab_size

    def loss(policy):
        surprise = optax.softmax_cross_entropy_with_integer_labels(policy(before), out.tokens)
        return jnp.mean((rewards - rewards.mean()) * surprise)

    updates, optimizer_state = optimizer.update(jax.grad(loss)(policy), optimizer_state)
    figures = rewards.mean(), out.lengths.sum() / out.steps.sum()
    return optax.apply_updates(policy, updates), optimizer_state, out.memory, figures


policy = Transformer(32, nnx.Rngs(0))
optimizer_state = optimizer.init(policy)
memory = jspec.init(
    jax.random.key(0), policy, [[0]], max_new_tokens=0, drafter=jspec.drafters.Recycle()
).memory
for step, key in enumerate(jax.random.split(jax.random.key(0), 31)):
    policy, optimizer_state, memory, (reward, speed) = train_step(
        policy, optimizer_state, memory, key
    )
    if step % 10 == 0:
        print(f"step {step:2}: reward {reward:.2f}, {speed:.2f} tokens a step")
assert reward > 0.5 and speed > 2
