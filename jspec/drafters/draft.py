"""The pool of guesses that drafters add to, and from which a step's tree is chosen."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._pytree import Pytree, put, static, take
from jspec.tree import NO_NODE, ROOT, Tree, first_true, path_sum

# Below 1, so that a child always ranks under its parent and is never chosen without it.
_HIGHEST_CHANCE = 0.999


class Draft(Pytree):
    """P candidate nodes for each of B rows, without duplicate siblings. Node 0 is the root.

    Attributes:
        tokens: [B, P].
        parents: [B, P] an earlier node, or -1.
        chances: [B, P] the estimated chance of acceptance if the parent is accepted; 0 is unused.
        sources: [B, P] which drafter of a `Combined` first proposed each node.
        logits: [B, M, V] the draft logits of the nodes that have any, or None.
        logit_rows: [B, P] each node's row of `logits`, or -1.
        depth: the most drafts on one path.
        source: the drafter whose turn it is.
    """

    tokens: Array
    parents: Array
    chances: Array
    sources: Array
    logits: Array | None
    logit_rows: Array
    depth: int = static()
    source: int = static()

    @classmethod
    def _start(cls, roots: Array, depth: int) -> Self:
        none = jnp.full((len(roots), 1), NO_NODE, jnp.int32)
        return cls(roots[:, None], none, jnp.ones(none.shape, "f"), none, None, none, depth, 0)

    def merge(self, tree: Tree, chances: Array) -> Self:
        """Adds a tree of guesses. Guesses that agree become one node, with a higher chance.

        Args:
            tree: [B, M]; its root stands for this draft's root.
            chances: [B, M] as in the attribute. They need only be rough.
        """
        size, parents = self.tokens.shape[1], tree.sanitized().parents[:, 1:]
        known = (parents >= 0) & (tree.tokens[:, 1:] >= 0)
        added = self._reserve(tree.size - 1)._write(
            jnp.full(len(parents), size),
            tree.tokens[:, 1:],
            jnp.where(parents > ROOT, parents + size - 1, parents),
            jnp.where(known, chances[:, 1:], 0.0),
        )
        return added._deduplicate()

    def _reserve(self, count: int) -> Self:
        def pad(array: Array, value: int) -> Array:
            return jnp.pad(array, ((0, 0), (0, count)), constant_values=value)

        return self.replace(
            tokens=pad(self.tokens, 0),
            parents=pad(self.parents, NO_NODE),
            chances=pad(self.chances, 0),
            sources=pad(self.sources, self.source),
            logit_rows=pad(self.logit_rows, -1),
        )

    def _write(self, start: Array, tokens: Array, parents: Array, chances: Array) -> Self:
        """Fills reserved nodes from `start` ([B]) on. A chance of 0 or NaN writes nothing."""
        nodes = jnp.where(chances > 0, start[:, None] + jnp.arange(tokens.shape[1])[None], -1)
        tokens, parents, chances = put(
            (self.tokens, self.parents, self.chances),
            nodes,
            (tokens.astype(jnp.int32), parents.astype(jnp.int32), chances.astype(jnp.float32)),
        )
        return self.replace(tokens=tokens, parents=parents, chances=chances)

    def _path_sum(self, values: Array) -> Array:
        return path_sum(values, self.parents, self.depth + 2)

    def _depths(self) -> Array:
        return self._path_sum(jnp.ones_like(self.parents)) - 1

    def _scores(self) -> Array:
        """[B, P] the log of the chance that a node's whole path is accepted."""
        logs = jnp.log(jnp.minimum(self.chances, _HIGHEST_CHANCE)).at[:, ROOT].set(0.0)
        return jnp.where(self._depths() <= self.depth, self._path_sum(logs), -jnp.inf)

    def _deduplicate(self) -> Self:
        # Equal paths have equal hashes. A chance collision costs speed, never correctness.
        depths = self._depths()
        mixed = (self.tokens * 1031 + depths).astype(jnp.uint32)
        for multiplier in (0x85EBCA6B, 0xC2B2AE35):
            mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(multiplier)
        hashes, live = self._path_sum(mixed), self._scores() > -jnp.inf
        same = (hashes[:, None] == hashes[..., None]) & live[:, None] & live[..., None]
        first = first_true(same)
        kept = first == jnp.arange(first.shape[1])[None]
        all_miss = jnp.where(same, 1 - jnp.minimum(self.chances, 1)[:, None], 1.0).prod(-1)
        return self.replace(
            parents=jnp.where(kept & (self.parents >= 0), take(first, self.parents), NO_NODE),
            chances=jnp.where(kept, 1 - all_miss, 0.0),
        )

    def _best_chain(self, scores: Array) -> Array:
        """`scores`, with -inf off the path that always takes the likeliest child."""
        index = jnp.broadcast_to(jnp.arange(scores.shape[1]), scores.shape)
        siblings = self.parents[:, None] == self.parents[..., None]
        beaten = jnp.where(siblings, scores[:, None], -jnp.inf).argmax(-1) != index
        return jnp.where(self._path_sum(beaten.astype(jnp.int32)) > 0, -jnp.inf, scores)

    def _best(self, nodes: int, branching: bool) -> tuple[Tree, Array]:
        """The tree of the likeliest `nodes` nodes, best first, and their [B, N] places here."""
        pool = self._reserve(max(nodes - self.tokens.shape[1], 0))
        scores = pool._scores() if branching else pool._best_chain(pool._scores())
        scores, origins = lax.top_k(scores, nodes)
        wanted = take(pool.parents, origins)
        parents = first_true(origins[:, None] == wanted[..., None])
        parents = jnp.where(scores > -jnp.inf, parents, NO_NODE)
        return Tree(take(pool.tokens, origins), parents, self.depth + 1), origins

    def _logits_at(self, origins: Array) -> Array | None:
        """[B, N, V] for `verify`, which takes NaN to mean that a node has no draft logits."""
        if self.logits is None:
            return None
        rows = take(self.logit_rows, origins)
        return jnp.where(rows[..., None] >= 0, take(self.logits, rows), jnp.nan)


def top_tokens(scores: Array, count: int) -> tuple[Array, Array]:
    """`lax.top_k` over a vocabulary, looking closely only at the blocks with the highest peaks."""
    block, size = 128, scores.shape[-1]
    if size <= 4 * block * count:
        return tuple(lax.top_k(scores, count))  # type: ignore[return-value]

    def row(scores: Array) -> tuple[Array, Array]:
        blocks = jnp.pad(scores, (0, -size % block), constant_values=-jnp.inf).reshape(-1, block)
        chosen = jnp.sort(lax.top_k(blocks.max(-1), count)[1])
        values, places = lax.top_k(blocks[chosen].ravel(), count)
        return values, chosen[places // block] * block + places % block

    for _ in scores.shape[:-1]:
        row = jax.vmap(row)
    return row(scores)
