"""Distils a draft from its target's own samples, and shows acceptance before and after."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from own_model import Transformer

import jspec

TEMPERATURE = 0.3
target, draft = Transformer(64, nnx.Rngs(0)), Transformer(24, nnx.Rngs(1))
prompts = jnp.arange(128)[:, None] % target.vocab_size
optimizer = optax.adam(1e-2)


def sample(draft, seed):
    out = jspec.generate(
        jax.random.key(seed),
        target,
        prompts,
        max_new_tokens=16,
        drafter=jspec.drafters.DraftModel(draft, k=3),
        sampling=jspec.Sampling(TEMPERATURE),
    )
    return jnp.concatenate([prompts, out.tokens], axis=1), out.accepted.sum() / out.drafted.sum()


@jax.jit
def train_step(draft, optimizer_state, texts, wanted):
    def loss(draft):
        return optax.softmax_cross_entropy(draft(texts) / TEMPERATURE, wanted).mean()

    updates, optimizer_state = optimizer.update(jax.grad(loss)(draft), optimizer_state)
    return optax.apply_updates(draft, updates), optimizer_state


held_out, before = sample(draft, seed=0)
texts, _ = sample(draft, seed=1)
wanted, optimizer_state = jax.nn.softmax(target(texts) / TEMPERATURE), optimizer.init(draft)
for _ in range(100):
    draft, optimizer_state = train_step(draft, optimizer_state, texts, wanted)
again, after = sample(draft, seed=0)

print(f"drafts accepted: {before:.0%} before, {after:.0%} after")
assert after > 2 * before and (again == held_out).all()  # faster, and the very same samples
