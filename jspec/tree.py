"""Batches of token trees."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal import _checks, _control
from jspec._internal._checks import Numbers
from jspec._internal._pytree import Pytree, put, select, static, take

ROOT = 0
NO_NODE = -1
NO_TOKEN = -1
MAX_NODES = 1024


class Tree(Pytree):
    """Guessed continuations of B sequences, N nodes each.

    Node 0 is the root, the last token that was emitted. Parents precede their children.

    Attributes:
        tokens: [B, N] the token at each node.
        parents: [B, N] each node's parent. -1 marks the root, and padding anywhere else.
            Everything below padding is padding too. It may be given as [N], for all rows.
        longest_path: D, the most nodes on a path, root included. Static; N unless given.
            Deeper nodes count as padding.
    """

    tokens: Array
    parents: Array
    longest_path: int = static()

    def __init__(self, tokens: Numbers, parents: Numbers, longest_path: int | None = None) -> None:
        tokens, parents = _checks.integers("tokens", tokens), _checks.integers("parents", parents)
        if tokens.ndim != 2 or parents.shape not in (tokens.shape, tokens.shape[1:]):
            raise ValueError(
                "tokens must be [B, N], and parents [B, N] or [N]; "
                f"got {tokens.shape} and {parents.shape}"
            )
        size = _checks.count("the number of nodes", tokens.shape[1], 1, MAX_NODES)
        _checks.require(
            "parents",
            parents,
            lambda parent: (parent >= NO_NODE) & (parent < np.arange(size)),
            "-1 or the index of an earlier node",
        )
        longest = size if longest_path is None else _checks.count("longest_path", longest_path)
        self._set(
            tokens=jnp.asarray(tokens),
            parents=jnp.broadcast_to(jnp.asarray(parents), tokens.shape),
            longest_path=min(longest, size),
        )

    @classmethod
    def chain(cls, tokens: Numbers) -> "Tree":
        """The tree without branches through `tokens` ([B, N], root first)."""
        tokens = _checks.integers("tokens", tokens)
        if tokens.ndim != 2:
            raise ValueError(f"tokens must be [B, N], got {tokens.shape}")
        return cls(tokens, np.arange(tokens.shape[1]) - 1)

    def links(self) -> tuple[Array, Array]:
        """Each node's first child and next sibling, or -1: two [B, N] arrays."""
        parents = self.sanitized().parents
        node = jnp.arange(self.size)[None]
        children = parents[:, None, :] == node[..., None]
        siblings = (parents[:, None, :] == parents[..., None]) & (parents[..., None] >= 0)
        return first_true(children), first_true(siblings & (node[:, None] > node[..., None]))

    @property
    def size(self) -> int:
        """N."""
        return self.tokens.shape[-1]

    def depths(self) -> Array:
        """[B, N] each node's distance from the root, or -1 for padding."""
        node = jnp.arange(self.size)[None]
        linked = jnp.where(self.parents < node, self.parents, NO_NODE)
        # The top of any path that doesn't start at the root makes it too long.
        steps = jnp.where(node == ROOT, 0, jnp.where(linked < 0, self.longest_path, 1))
        depths = path_sum(steps.astype(jnp.int32), linked, self.longest_path)
        return jnp.where(depths < self.longest_path, depths, -1)

    def mask(self) -> Array:
        """[B, N, N] booleans: `mask[b, n, m]` is whether m is n or one of its ancestors."""
        return resolved(self).mask()

    def sanitized(self, vocab_size: int | None = None) -> "Tree":
        """The same tree with parent -1 at all padding, and at tokens outside the vocabulary."""
        return _sanitize(self, vocab_size)[0]

    def render(
        self, accepted: Numbers | None = None, *, row: int = 0, label: Callable[[int], str] = str
    ) -> str:
        """Draws one row.

        Args:
            accepted: [B, D] nodes to mark with a star, such as `Verdict.indices`.
            row: which row of the batch.
            label: names a token, such as a tokenizer's `decode`.
        """
        tokens = np.asarray(self.tokens[row])
        parents = np.asarray(self.sanitized().parents[row])
        marked = [] if accepted is None else np.asarray(accepted)[row].tolist()

        def lines(node: int, lead: str, indent: str) -> Iterator[str]:
            yield lead + label(int(tokens[node])) + (" *" if node in marked else "")
            children = np.flatnonzero(parents == node).tolist()
            for child in children:
                branch, below = ("└─ ", "   ") if child == children[-1] else ("├─ ", "│  ")
                yield from lines(child, indent + branch, indent + below)

        return "\n".join(lines(ROOT, "", ""))

    def __str__(self) -> str:
        if _checks.concrete([self.tokens, self.parents]) is None:
            return repr(self)
        return "\n\n".join(self.render(row=row) for row in range(len(self.tokens)))


class ResolvedTree(Tree):
    """A sanitized tree that keeps its depths and ancestors, so that a step works them out once."""

    known_depths: Array
    known_mask: Array

    def depths(self) -> Array:
        return self.known_depths

    def mask(self) -> Array:
        return self.known_mask

    def sanitized(self, vocab_size: int | None = None) -> Tree:
        """A plain `Tree`, whose fields can be replaced."""
        tree = Tree(self.tokens, self.parents, self.longest_path)
        return tree if vocab_size is None else tree.sanitized(vocab_size)


def _sanitize(tree: Tree, vocab_size: int | None) -> tuple[Tree, Array]:
    if vocab_size is not None:
        known = (tree.tokens >= 0) & (tree.tokens < vocab_size)
        tree = tree.replace(parents=jnp.where(known, tree.parents, NO_NODE))
    depths = tree.depths()
    return tree.replace(parents=jnp.where(depths > 0, tree.parents, NO_NODE)), depths


def resolved(tree: Tree, vocab_size: int | None = None) -> ResolvedTree:
    """Sanitizes a plain tree, and works out its depths and ancestors."""
    tree, depths = _sanitize(tree, vocab_size)
    itself = jnp.broadcast_to(jnp.eye(tree.size, dtype=jnp.int8), (*depths.shape, tree.size))
    mask = path_sum(itself, tree.parents, tree.longest_path) > 0
    return ResolvedTree(tree.tokens, tree.parents, tree.longest_path, depths, mask)


def path_to(tree: Tree, leaf: Array) -> Array:
    """[B, D] the nodes from the root down to each row's `leaf`, then -1."""
    nodes = jnp.broadcast_to(jnp.arange(tree.size, dtype=jnp.int32), tree.tokens.shape)
    depths = jnp.where(take(tree.mask(), leaf), tree.depths(), -1)
    return put(jnp.full((len(nodes), tree.longest_path), NO_NODE, jnp.int32), depths, nodes)


def first_true(mask: Array) -> Array:
    """The lowest true index along the last axis, or -1."""
    return jnp.where(mask.any(-1), mask.argmax(-1), NO_NODE).astype(jnp.int32)


@functools.partial(jax.jit, static_argnames="longest_path")
def path_sum(values: Array, parents: Array, longest_path: int) -> Array:
    """Sums `values` ([B, N, ...]) over each node and its ancestors, by pointer jumping."""

    def jump(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        sums, above = carry
        reached = select(above >= 0, take(carry, above), (jnp.zeros_like(sums), above))
        return sums + reached[0], reached[1]

    return _control.fori_loop((longest_path - 1).bit_length(), jump, (values, parents))[0]
