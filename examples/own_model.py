"""A complete Flax model with a cache, trees and taps: the whole `jspec.models.Model` protocol."""

import jax
import jax.numpy as jnp
from flax import nnx

import jspec
from jspec.models import CacheAxes, Inputs, Scores, tree_attention, write_cache


class Transformer(nnx.Module):
    vocab_size, max_length, eos_ids = 16, 64, ()
    cache_axes = CacheAxes(batch=0, slot=1)  # [B, S, H, D]
    heads, layer_count = 2, 1

    def __init__(self, size, rngs):
        self.embed = nnx.Embed(self.vocab_size, size, rngs=rngs)
        self.place = nnx.Embed(self.max_length, size, rngs=rngs)
        self.qkv = nnx.LinearGeneral(size, (3, self.heads, size // self.heads), rngs=rngs)
        self.up = nnx.Linear(size, 4 * size, rngs=rngs)
        self.down = nnx.Linear(4 * size, size, rngs=rngs)
        self.output = nnx.Embed(self.vocab_size, size, rngs=rngs)

    # These two, `layer_count` and the taps below are only for draft heads.
    @property
    def embedding_matrix(self):
        return self.embed.embedding[...]

    @property
    def output_matrix(self):
        return self.output.embedding[...]

    def init_cache(self, batch, capacity):
        shape = (batch, capacity, self.heads, self.embed.features // self.heads)
        return jnp.zeros(shape), jnp.zeros(shape)

    def score(self, inputs, cache):
        x = self.embed(inputs.tokens) + self.place(inputs.positions)
        x /= x.std(-1, keepdims=True)
        q, k, v = jnp.unstack(self.qkv(x), axis=2)
        cache = tuple(
            write_cache(old, inputs.slots, new, self.cache_axes)
            for old, new in zip(cache, (k, v), strict=True)
        )
        seen = inputs.prefix_lengths, inputs.tree_mask
        mixed = tree_attention(q, k, v, cache, *seen, layout="BSHD", backend=inputs.backend)
        y = x + mixed.reshape(x.shape)
        y += self.down(jax.nn.gelu(self.up(y)))
        states = {0: x, 1: y, -1: y / y.std(-1, keepdims=True)}
        taps = jnp.stack([states[tap] for tap in inputs.taps], axis=2) if inputs.taps else None
        return Scores(self.output.attend(states[-1]), cache, taps)

    def __call__(self, tokens):
        """For training: one causal pass from an empty cache."""
        batch, length = tokens.shape
        causal = jnp.broadcast_to(jnp.tri(length, dtype=bool), (batch, length, length))
        inputs = Inputs.after(jnp.zeros(batch, int), tokens, causal, length)
        return self.score(inputs, self.init_cache(batch, length)).logits


if __name__ == "__main__":
    model = Transformer(32, nnx.Rngs(0))
    jspec.models.check(model)  # says what is wrong, if anything is

    key, prompts = jax.random.key(0), jnp.array([[1, 2, 3]])
    plain = jspec.generate(key, model, prompts, max_new_tokens=48)
    fast = jspec.generate(key, model, prompts, max_new_tokens=48, drafter=jspec.drafters.Recycle())
    assert (fast.tokens == plain.tokens).all()
    print(f"{fast.lengths[0]} tokens in {fast.steps[0]} steps")
