"""A complete Flax model with a cache and trees: the whole `jspec.models.Model` protocol."""

import jax
import jax.numpy as jnp
from flax import nnx

import jspec


class Transformer(nnx.Module):
    vocab_size, max_length, eos_ids = 16, 64, ()

    def __init__(self, size, rngs):
        self.embed = nnx.Embed(self.vocab_size, size, rngs=rngs)
        self.place = nnx.Embed(self.max_length, size, rngs=rngs)
        self.qkv = nnx.Linear(size, 3 * size, rngs=rngs)
        self.hidden = nnx.Linear(size, 4 * size, rngs=rngs)
        self.head = nnx.Linear(4 * size, self.vocab_size, rngs=rngs)

    def init_cache(self, batch, capacity):
        # Every leaf has the batch first and the slot second to last.
        return [jnp.zeros((batch, capacity, self.embed.features)) for _ in "kv"]

    def score(self, inputs, cache):
        x = self.embed(inputs.tokens) + self.place(inputs.positions)
        x /= x.std(-1, keepdims=True)
        q, *new = jnp.split(self.qkv(x), 3, axis=-1)
        k, v = (
            jspec.models.write_cache(old, inputs.slots, part)
            for old, part in zip(cache, new, strict=True)
        )
        scores = q @ k.mT / q.shape[-1] ** 0.5
        x += jax.nn.softmax(jnp.where(inputs.mask, scores, -jnp.inf)) @ v
        return jspec.models.Scores(self.head(jax.nn.gelu(self.hidden(x))), [k, v])

    def __call__(self, tokens):
        """For training: one causal pass from an empty cache."""
        places = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        inputs = jspec.models.Inputs(tokens, places, places, places[:, None] <= places[..., None])
        return self.score(inputs, self.init_cache(*tokens.shape)).logits


if __name__ == "__main__":
    model = Transformer(32, nnx.Rngs(0))
    jspec.models.check(model)  # says what is wrong, if anything is

    key, prompts = jax.random.key(0), jnp.array([[1, 2, 3]])
    plain = jspec.generate(key, model, prompts, max_new_tokens=48)
    fast = jspec.generate(key, model, prompts, max_new_tokens=48, drafter=jspec.drafters.Recycle())
    assert (fast.tokens == plain.tokens).all()
    print(f"{fast.lengths[0]} tokens in {fast.steps[0]} steps")
