"""A linear-attention model, whose recurrent state takes in only the accepted path of a tree.

A token turns the state S into `decay * S + key ⊗ value`, and reads it with its query. A pass works
out what each node would read and leaves S alone, so no node needs a copy of it.
"""

import jax
import jax.numpy as jnp
from flax import nnx

import jspec
from jspec.models import CacheAxes, Scores

DECAY = 0.8


class LinearAttention(nnx.Module):
    vocab_size, max_length, eos_ids = 16, None, ()
    cache_axes = CacheAxes(batch=0, slot=None)

    def __init__(self, size, rngs):
        self.qkv = nnx.Param(rngs.normal((self.vocab_size, 3, size)))
        self.head = nnx.Linear(size, self.vocab_size, rngs=rngs)

    def init_cache(self, batch, capacity):
        size = self.head.in_features
        return jnp.zeros((batch, size, size))

    def score(self, inputs, state):
        q, k, v = jnp.unstack(self.qkv[...][inputs.tokens], axis=2)
        steps = inputs.tree_mask.sum(-1)  # from the state to each node
        decays = jnp.where(inputs.tree_mask, DECAY ** (steps[..., None] - steps[:, None]), 0)
        read = DECAY ** steps[..., None] * (q @ state) + (decays * (q @ k.mT)) @ v
        return Scores(self.head(jnp.tanh(read)), (state, k, v))

    def keep_path(self, scored, path):
        state, k, v = scored
        k, v = (jnp.take_along_axis(x, path.nodes[..., None], axis=1) for x in (k, v))
        later = path.lengths[:, None] - 1 - jnp.arange(k.shape[1])[None]
        decays = jnp.where(later >= 0, DECAY**later, 0)
        return DECAY ** path.lengths[:, None, None] * state + (decays[..., None] * k).mT @ v

    def __call__(self, tokens):
        """The recurrence itself, token by token."""

        def step(state, token):
            q, k, v = jnp.unstack(self.qkv[...][token], axis=1)
            state = DECAY * state + k[..., None] * v[:, None]
            return state, jnp.einsum("bi,bij->bj", q, state)

        _, read = jax.lax.scan(step, self.init_cache(len(tokens), 0), tokens.T)
        return self.head(jnp.tanh(read.swapaxes(0, 1)))


if __name__ == "__main__":
    model = LinearAttention(8, nnx.Rngs(0))
    prompts, drafter = jnp.array([[1, 2, 3]]), jspec.drafters.Recycle()
    out = jspec.generate(jax.random.key(0), model, prompts, max_new_tokens=48, drafter=drafter)
    text = jnp.concatenate([prompts, out.tokens], axis=1)
    assert (model(text)[:, 2:-1].argmax(-1) == out.tokens).all()
    print(f"{out.lengths[0]} tokens in {out.steps[0]} steps")
