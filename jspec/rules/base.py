"""What a rule is given and returns, and the tree walking that rules share."""

import abc
from collections.abc import Callable
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jspec import noise
from jspec._internal import _control
from jspec._internal._pytree import Pytree, put, take
from jspec._internal._types import Carry
from jspec.logits import Logits, Normalizer
from jspec.tree import NO_NODE, ROOT, Tree

Notes = TypeVar("Notes")


class Trial(Pytree):
    """A batch of resolved trees, with their logits and keys."""

    keys: Array  # [B]
    position: Array  # [B] tokens emitted so far
    tree: Tree
    target: Logits
    draft: Logits | None

    def roots(self) -> Array:
        return jnp.full_like(self.position, ROOT)

    def children(self, nodes: Array) -> Array:
        """[B, N] whether each node is a child of its row's entry of `nodes`."""
        return (self.tree.parents == nodes[:, None]) & (nodes[:, None] >= 0)

    def repeats(self) -> Array:
        """[B, N] whether an earlier sibling holds the same token."""
        tokens, parents = self.tree.tokens, self.tree.parents
        twins = (tokens[:, None] == tokens[..., None]) & (parents[:, None] == parents[..., None])
        return jnp.tril(twins, -1).any(-1)

    def token_mask(self, marked: Array) -> Array:
        """[B, 1, V] one at the tokens of the `marked` ([B, N]) nodes, for a sweep to skip."""
        batch, _, vocab_size = self.target.values.shape
        zeros = jnp.zeros((batch, vocab_size), self.target.values.dtype)
        tokens = jnp.where(marked, self.tree.tokens, -1)
        return put(zeros, tokens, jnp.ones(tokens.shape, zeros.dtype))[:, None]

    def coins(self) -> tuple[Array, Array]:
        """Uniforms on [0, 1): [B, N] for the nodes, and [B] for the final token."""
        keys = noise.step_keys(self.keys, self.position, noise.COINS)
        coins = jax.vmap(lambda key: jax.random.uniform(key, (self.tree.size + 1,), "f"))(keys)
        return coins[:, 1:], coins[:, 0]


class Ruling(Pytree):
    """Where a rule's walk ended."""

    leaf: Array  # [B] the last accepted node
    token: Array  # [B] the target's own token after it
    normalizers: Normalizer  # [B, N], filled in at least along the accepted path


class Rule(Pytree, abc.ABC):
    """The base class of jspec's rules, for type annotations."""

    reads_draft_logits: ClassVar[bool] = False
    needs_sampled_drafts: ClassVar[bool] = False

    @abc.abstractmethod
    def judge(self, trial: Trial) -> Ruling: ...


def blank_notes(trial: Trial, one_node: Callable[[Array], Notes]) -> Notes:
    """[B, N] zeros for each [B] leaf that `one_node` returns."""
    shapes = jax.eval_shape(one_node, trial.roots())
    return jax.tree.map(lambda leaf: jnp.zeros(trial.tree.tokens.shape, leaf.dtype), shapes)


def descend(trial: Trial, visit: Callable[[Array], tuple[Array, Notes]]) -> tuple[Array, Notes]:
    """Walks down from the roots, reading only the rows on the way.

    `visit(nodes)` returns the child to go on to, or -1, and notes with [B] leaves. Returns the
    [B] nodes where the walks ended, and the notes by node, [B, N].
    """
    visit = jax.jit(visit)  # traced once for the shapes and the loop

    def step(carry: Carry) -> Carry:
        nodes, leaf, notes = carry
        child, found = visit(nodes)
        child = jnp.where(nodes >= 0, child, NO_NODE)
        return child, jnp.maximum(leaf, child), put(notes, nodes, found)

    start = (trial.roots(), trial.roots(), blank_notes(trial, lambda nodes: visit(nodes)[1]))
    _, leaf, notes = _control.while_loop(lambda carry: (carry[0] >= 0).any(), step, start)
    return leaf, notes


def token_of(trial: Trial, nodes: Array) -> Array:
    return take(trial.tree.tokens, nodes)
