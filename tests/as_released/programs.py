"""A model and a drafter as they were written against release 30c55a2. Do not update them."""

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


@jax.tree_util.register_static
class Bigrams:
    """Guesses two paths from what has followed each token, and doubts them late in a text."""

    nodes, depth, sampled = 5, 3, False

    def init(self, request):
        table = jnp.zeros(request.vocab_size, jnp.int32)
        return jspec.drafters.Shared(table), jnp.zeros_like(request.context.lengths)

    def propose(self, state, request, draft):
        table, root = state[0].value, request.context.last_token
        first = table[root]
        tokens = jnp.stack([root, first, (first + 1) % 16, table[first], table[table[first]]], 1)
        parents = jnp.tile(jnp.array([-1, 0, 0, 1, 3]), (len(root), 1))
        draft = draft.merge(jspec.Tree(tokens, parents), jnp.full(tokens.shape, 0.5))
        doubted = (state[1] > 5)[:, None] & (draft.tokens == first[:, None])
        draft = draft.replace(chances=jnp.where(doubted, 0.1, draft.chances))
        fields = (draft.tokens, draft.parents, draft.chances, draft.sources)
        rebuilt = jspec.drafters.Draft(*fields, None, draft.logit_rows, draft.depth, draft.source)
        return state, rebuilt

    def update(self, state, outcome):
        real = (outcome.tree.depths() == 0) & outcome.request.active[:, None]
        tokens = jnp.where(real, outcome.tree.tokens, 99)[0]
        table = state[0].value.at[tokens].set(outcome.logits[0].argmax(-1), mode="drop")
        return jspec.drafters.Shared(table), state[1] + outcome.verdict.num_accepted
