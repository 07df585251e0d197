"""The pool of guesses that drafters add to, and from which a step's tree is chosen."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal._pytree import Pytree, static
from jspec._internal._types import PyTree
from jspec.context import Context
from jspec.drafters.calibration import Calibration, Votes
from jspec.tree import NO_NODE, ROOT, ResolvedTree, Tree, first_true

Method = TypeVar("Method", bound=Callable[..., PyTree])

# Below 1, so that a child always ranks under its parent and is never chosen without it.
_HIGHEST_CHANCE = 0.999


def _for_each_row(method: Method) -> Method:
    """Lets a method that is written for one row take a batch too."""

    @functools.wraps(method)
    def wrapper(self: "Draft", *arguments: PyTree, **keywords: PyTree) -> PyTree:
        if self.tokens.ndim == 1:
            return method(self, *arguments, **keywords)
        axes = jax.tree.map(lambda x: None if isinstance(x, int) else 0, (arguments, keywords))
        mapped = jax.vmap(lambda row, given: method(row, *given[0], **given[1]), (0, axes))
        return mapped(self, (arguments, keywords))

    return cast(Method, wrapper)


class Draft(Pytree):
    """P candidate nodes for each of B rows, without duplicate siblings. Node 0 is the root.

    Under `jax.vmap` it is one row, and its methods take and return arrays without the B.

    Attributes:
        tokens: [B, P].
        parents: [B, P] an earlier node, or -1.
        chances: [B, P] the estimated probability of acceptance, given the parent's; 0 is unused.
        sources: [B, P] which drafter of a `Combined` first proposed each node.
        logits: [B, M, V] the draft logits of the nodes that have any, or None.
        logit_rows: [B, P] each node's row of `logits`, or -1.
        depth: the most drafts on one path.
        source: the drafter whose turn it is.
        ancestors: [B, P, depth + 1] each node, its parent and so on up to the root, then -1.
        depths: [B, P] each node's distance from the root.
        scores: [B, P] the log-probability that a node's whole path is accepted; -inf if the
            node is unused or too deep.
        votes: in an `LLM`, what it needs to calibrate the chances that drafters give; else None.
    """

    tokens: Array
    parents: Array
    chances: Array
    sources: Array
    logits: Array | None
    logit_rows: Array
    depth: int = static()
    source: int = static()
    ancestors: Array = dataclasses.field(init=False)
    depths: Array = dataclasses.field(init=False)
    scores: Array = dataclasses.field(init=False)
    votes: Votes | None = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self._set(ancestors=None, depths=None, scores=None, votes=None)
        self._set(**vars(self._relinked()))

    @classmethod
    def start(cls, roots: Array, depth: int) -> Self:
        """A pool that holds only the `roots` ([B]), for paths of up to `depth` drafts."""
        none = jnp.full((len(roots), 1), NO_NODE, jnp.int32)
        return cls(roots[:, None], none, jnp.ones(none.shape, "f"), none, None, none, depth, 0)

    def calibrated(self, calibration: Calibration, context: Context) -> Self:
        """A pool from `start` whose chances will go through `calibration`. An `LLM` calls it."""
        return self._with(votes=Votes.start(calibration, context))

    @property
    def size(self) -> int:
        """P."""
        return self.tokens.shape[-1]

    def replace(self, **fields: PyTree) -> Self:
        """A copy with some fields changed. `ancestors`, `depths` and `scores` follow."""
        changed = self._with(**fields)
        if "source" in fields and changed.votes:
            changed = changed._with(votes=changed.votes.next_turn(changed.chances))
        if fields.keys() & {"parents", "depth"}:
            return changed._relinked()
        return changed._rescored() if "chances" in fields else changed

    @_for_each_row
    def merge(self, tree: Tree, chances: Array) -> Self:
        """Adds a tree of guesses. Guesses that agree become one likelier node.

        Args:
            tree: [B, M]; its root stands for this draft's root.
            chances: [B, M] as in the attribute. They need only be rough.
        """
        ancestors, tokens = _ancestors(tree.parents, self.depth + 1)[1:], tree.tokens[1:]
        rooted = (ancestors[:, : tree.longest_path] == ROOT).any(1)
        chances = jnp.where(rooted & (tokens >= 0) & (chances[1:] > 0), chances[1:], 0.0)
        ancestors = jnp.where(ancestors > ROOT, ancestors + self.size - 1, ancestors)
        return self._append(tokens, chances, ancestors)._deduplicated(self.size)

    @_for_each_row
    def reserve(self, count: int) -> Self:
        """Adds `count` unused nodes, for `add` to fill inside a loop."""
        alone = jnp.full((count, self.depth + 1), NO_NODE, jnp.int32)
        return self._append(jnp.zeros(count, jnp.int32), jnp.zeros(count, jnp.float32), alone)

    @_for_each_row
    def add(self, nodes: Array, tokens: Array, parents: Array, chances: Array) -> Self:
        """Fills the reserved `nodes` with new children of nodes in use. All are [B, M].

        A probability of 0 or NaN, or a parent of -1, leaves a node unused.
        """
        nodes = jnp.where((chances > 0) & (parents >= 0), nodes, self.size).astype(jnp.int32)
        new = {
            "tokens": tokens,
            "parents": parents,
            "chances": chances,
            "ancestors": jnp.concatenate([nodes[:, None], self.ancestors[parents, :-1]], axis=1),
            "depths": self.depths[parents] + 1,
        }
        for name, values in new.items():
            old = getattr(self, name)
            new[name] = old.at[nodes].set(values.astype(old.dtype), mode="drop")
        is_new = jnp.zeros(self.size, bool).at[nodes].set(True, mode="drop")
        return self._with(**new)._voted(is_new, new["chances"])

    @_for_each_row
    def revise(self, chances: Array, trust: Array) -> Self:
        """Takes this drafter's opinion of the guesses that earlier ones made.

        Args:
            chances: [B, P] its own estimates, with NaN where it has none.
            trust: [B] how far the nodes' chances move towards those, from 0 to 1.
        """
        is_voted = (self.chances > 0) & (self.parents >= 0) & ~jnp.isnan(chances)
        revised = self.chances + trust * (chances - self.chances)
        return self._with(chances=jnp.where(is_voted, revised, self.chances))._voted(
            is_voted, chances
        )

    @_for_each_row
    def chain_scores(self) -> Array:
        """`scores`, with -inf off the path that always takes the likeliest child."""
        siblings = self.parents[None] == self.parents[:, None]
        eldest = jnp.where(siblings, self.scores[None], -jnp.inf).argmax(1)
        beaten = self._along_paths(eldest != jnp.arange(self.size)).any(1)
        return jnp.where(beaten, -jnp.inf, self.scores)

    @_for_each_row
    def best(self, nodes: int, vocab_size: int, branching: bool = True) -> tuple[Tree, Array]:
        """The tree of the likeliest `nodes` nodes, best first, and their [B, N] places here.

        Nodes at or below a token outside the vocabulary become padding.
        """
        pool = self.reserve(nodes - self.size) if nodes > self.size else self
        scores, origins = lax.top_k(pool.scores if branching else pool.chain_scores(), nodes)
        tokens, depths, node = pool.tokens[origins], pool.depths[origins], jnp.arange(nodes)
        rises = depths[:, None] - depths[None]
        reached = pool.ancestors.at[origins[:, None], rises].get(mode="clip") == origins[None]
        usable = (node == ROOT) | ((scores > -jnp.inf) & (tokens >= 0) & (tokens < vocab_size))
        mask = reached & (rises >= 0) & (node[None] <= node[:, None]) & usable[None]
        whole = usable & (mask.sum(1) == depths + 1)
        tree = ResolvedTree(
            tokens=tokens,
            parents=first_true(mask & (rises == 1) & whole[:, None]),
            longest_path=min(self.depth + 1, nodes),
            known_depths=jnp.where(whole, depths, -1),
            known_mask=jnp.where(whole[:, None], mask, jnp.eye(nodes, dtype=bool)),
        )
        return tree, origins

    @_for_each_row
    def logits_at(self, nodes: Array) -> Array | None:
        """[B, N, V] for `verify`, which takes NaN to mean that a node has no draft logits."""
        if self.logits is None:
            return None
        rows = self.logit_rows[nodes]
        return jnp.where(rows[:, None] >= 0, self.logits[rows], jnp.nan)

    def _with(self, **fields: PyTree) -> Self:
        return super().replace(**fields)

    def _append(self, tokens: Array, chances: Array, ancestors: Array) -> Self:
        none = jnp.full_like(tokens, NO_NODE)
        new = {
            "tokens": tokens,
            "parents": ancestors[:, 1] if self.depth else none,
            "chances": chances.astype(jnp.float32),
            "sources": jnp.full_like(tokens, self.source),
            "logit_rows": none,
            "ancestors": ancestors,
            "depths": _depths(ancestors),
        }
        joined = {name: jnp.concatenate([getattr(self, name), new[name]]) for name in new}
        votes = self.votes and self.votes.with_more_nodes(len(tokens))
        return self._with(**joined, votes=votes)._rescored()

    def _voted(self, is_voted: Array, own: Array) -> Self:
        """After the rough chances of some nodes have changed, by a drafter's `own` estimates."""
        if self.votes is None:
            return self._rescored()
        votes = self.votes.cast(is_voted, own, self.chances)
        votes, chances = votes.counted(self.source, self.tokens, self.parents, self.depths)
        chances = jnp.where(votes.own > 0, chances, self.chances)
        return self._with(votes=votes, chances=chances)._rescored()

    def _along_paths(self, values: Array) -> Array:
        """[P, depth + 1] the `values` of each node's `ancestors`, then zeros."""
        return jnp.where(self.ancestors >= 0, values[self.ancestors], jnp.zeros((), values.dtype))

    @_for_each_row
    def _relinked(self) -> Self:
        ancestors = _ancestors(self.parents, self.depth + 1)
        return self._with(ancestors=ancestors, depths=_depths(ancestors))._rescored()

    @_for_each_row
    def _rescored(self) -> Self:
        logs = jnp.log(jnp.minimum(self.chances, _HIGHEST_CHANCE))
        # XLA would otherwise take each logarithm again for every path that it lies on.
        logs = lax.optimization_barrier(jnp.where(jnp.arange(self.size) == ROOT, 0.0, logs))
        terms = self._along_paths(logs)
        # `sum` adds in an order of the device's own. Rounding breaks a sampled tree's ties, and
        # the order of its nodes decides what a seed gives under rules that toss coins.
        while terms.shape[1] > 1:
            terms = jnp.pad(terms, ((0, 0), (0, terms.shape[1] % 2)))
            terms = terms[:, 0::2] + terms[:, 1::2]
        rooted = (self.ancestors == ROOT).any(1)
        return self._with(scores=jnp.where(rooted, terms[:, 0], -jnp.inf))

    def _deduplicated(self, old: int) -> Self:
        """Each node after the first `old` gives way to an earlier one that has the same path."""
        # Equal paths have equal hashes. A collision costs speed, never correctness.
        mixed = (self.tokens * 1031 + self.depths).astype(jnp.uint32)
        for multiplier in (0x85EBCA6B, 0xC2B2AE35):
            mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(multiplier)
        hashes, live = self._along_paths(mixed).sum(1), self.scores > -jnp.inf
        node = jnp.arange(self.size, dtype=jnp.int32)
        same = (hashes[old:, None] == hashes[None]) & live[None]
        twins = jnp.where(same, node[None], self.size).min(1)  # far quicker than `argmax` on a CPU
        first = jnp.where(live, jnp.append(node[:old], twins), NO_NODE)
        kept, misses = first == node, 1 - jnp.minimum(self.chances, 1)
        of_first = jnp.ones_like(misses).at[jnp.where(live, first, self.size)[old:]]
        new_miss = of_first.multiply(misses[old:], mode="drop")
        all_miss = jnp.where(node < old, misses, 1.0) * new_miss

        def renamed(nodes: Array, kept: Array) -> Array:
            return jnp.where(kept & (nodes >= 0), first[nodes], NO_NODE)

        return self._with(
            parents=renamed(self.parents, kept),
            ancestors=renamed(self.ancestors, kept[:, None]),
            chances=jnp.where(kept, 1 - all_miss, 0.0),
        )._voted(kept & (new_miss < 1), 1 - new_miss)


def _ancestors(parents: Array, length: int) -> Array:
    """[P, length] each node and those above it, then -1. Each round doubles the known length."""
    node = jnp.arange(len(parents), dtype=jnp.int32)
    above = jnp.where((parents >= 0) & (parents < node), parents, NO_NODE)
    known = jnp.stack([node, above], axis=1)
    while known.shape[1] < length:
        top = known[:, -1:]
        known = jnp.concatenate([known, jnp.where(top >= 0, known[top[:, 0], 1:], NO_NODE)], axis=1)
    return known[:, :length]


def _depths(ancestors: Array) -> Array:
    return (ancestors > ROOT).sum(1, dtype=jnp.int32)
