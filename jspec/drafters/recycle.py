"""Drafts from what the target has already said about each token."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _checks
from jspec._internal._pytree import Pytree, put, static
from jspec.drafters.draft import Draft
from jspec.drafters.protocol import Outcome, Request, Shared
from jspec.drafters.ranking import top_tokens
from jspec.tree import MAX_NODES, NO_NODE, NO_TOKEN, ROOT, Tree

# How a successor's probability in one context carries over to the next, fitted on chat prompts.
_CARRIED, _BASE_CHANCE = 0.2, 0.03


class _Table(Pytree):
    """A token's entry lies at an offset that is its row's salt, and only that salt may read it."""

    successors: Array  # [V, width], or -1
    probs: Array  # [V, width]
    salts: Array  # [V] of the row that wrote each entry
    popularity: Array  # [V] the probability that each token has had, summed over unsalted rows

    def entries(self, tokens: Array, salts: Array) -> Array:
        return (tokens + salts) % len(self.salts)


class Recycle(Pytree):
    """Token Recycling (Luo et al., arXiv 2408.08696). Needs no second model and no training.

    It keeps the target's likeliest successors of every token that was scored, at rejected nodes
    too, and grows a tree from that table. A token that it hasn't seen is followed by the most
    popular ones, unless the row has a `cache_salt`. Pass `Generation.memory` to the next `generate`
    to keep the table; an `LLM` does.

    Attributes:
        k: the tree's depth.
        width: the successors kept for each token, and the nodes expanded at each depth.
        nodes: the tree's size, root included.
    """

    k: int = static()
    width: int = static()
    nodes: int = static()

    sampled = False

    def __init__(self, k: int = 4, *, width: int = 4, nodes: int = 8) -> None:
        self._set(
            k=_checks.count("k", k, 1, 15),
            width=_checks.count("width", width, 1, 8),
            nodes=_checks.count("nodes", nodes, 2, MAX_NODES),
        )

    @property
    def depth(self) -> int:
        """The most drafts on one path."""
        return self.k

    def init(self, request: Request) -> Shared:
        shape = (request.vocab_size, min(self.width, request.vocab_size))
        zeros = jnp.zeros(shape, jnp.float32)
        successors, salts = jnp.full(shape, NO_TOKEN, jnp.int32), jnp.zeros(shape[0], jnp.int32)
        return Shared(_Table(successors, zeros, salts, zeros[:, 0]))

    def propose(self, state: Shared, request: Request, draft: Draft) -> tuple[Shared, Draft]:
        table, depth = state.value, min(self.k, draft.depth)
        width = table.successors.shape[1]
        weights, popular = top_tokens(table.popularity, width)
        popular_chances = weights / jnp.maximum(table.popularity.sum(), 1.0)

        def grow(root: Array, salt: Array) -> tuple[Array, Array, Array]:
            levels = [(root[None], jnp.array([NO_NODE]), jnp.ones(1, jnp.float32))]
            frontier, scores, nodes, size = root[None], levels[0][2], jnp.array([ROOT]), 1
            # They come from unsalted text, and a caller can ask to see its rejected drafts.
            usual = jnp.where(salt == 0, popular, NO_TOKEN)
            for _ in range(depth):
                entries = table.entries(frontier, salt)
                seen = (table.successors[entries] >= 0) & (table.salts[entries] == salt)[:, None]
                tokens = jnp.where(seen, table.successors[entries], usual[None]).ravel()
                chances = _BASE_CHANCE + _CARRIED * table.probs[entries]
                chances = jnp.where(seen, chances, popular_chances[None])
                levels.append((tokens, jnp.repeat(nodes, width), chances.ravel()))
                scores, best = lax.top_k((scores[:, None] * chances).ravel(), width)
                frontier, nodes, size = tokens[best], size + best, size + len(tokens)
            return jax.tree.map(lambda *parts: jnp.concatenate(parts), *levels)

        tokens, parents, chances = jax.vmap(grow)(request.context.last_token, _salts(request))
        return state, draft.merge(Tree(tokens, parents, depth + 1), chances)

    def update(self, state: Shared, outcome: Outcome) -> Shared:
        table, tree = state.value, outcome.tree
        vocab_size, width = table.successors.shape
        backend = outcome.packed.backend if outcome.packed else "jnp"
        logits, successors = outcome.map_logits(
            lambda logits: top_tokens(logits.astype(jnp.float32), width, backend)
        )
        probs = jax.nn.softmax(logits)
        real = (tree.parents >= 0) | (jnp.arange(tree.size)[None] == ROOT)
        usable = real & outcome.request.active[:, None] & ~jnp.isnan(probs[..., 0])
        path = outcome.verdict.indices
        accepted = put(jnp.zeros_like(usable), path, jnp.ones(path.shape, bool)) & usable

        # Of the nodes that have one entry, only one writes it. An accepted node comes first,
        # since its context is real.
        salts = jnp.broadcast_to(_salts(outcome.request)[:, None], usable.shape)
        entries = table.entries(tree.tokens, salts)
        order = jnp.arange(usable.size, dtype=jnp.int32).reshape(usable.shape)
        rank = jnp.where(usable, jnp.where(accepted, usable.size, 0) + order, -1)
        best = jnp.full(vocab_size, -1, jnp.int32).at[entries].max(rank)
        writes = usable & (rank == best[entries])
        rows = jnp.where(writes, entries, vocab_size)
        mass = jnp.where((accepted & (salts == 0))[..., None], probs, 0.0)
        return Shared(
            _Table(
                table.successors.at[rows].set(successors, mode="drop"),
                table.probs.at[rows].set(probs, mode="drop"),
                table.salts.at[rows].set(salts, mode="drop"),
                table.popularity.at[successors].add(mass),
            )
        )


def _salts(request: Request) -> Array:
    context = request.context
    return jnp.zeros_like(context.lengths) if context.salts is None else context.salts
