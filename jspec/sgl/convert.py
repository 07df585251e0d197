"""Between `jspec.Tree` and SGLang's first-child and next-sibling arrays."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal._checks import Numbers
from jspec._internal._pytree import take
from jspec.sgl import arguments
from jspec.tree import NO_NODE, ROOT, Tree, first_true, path_sum


class Links(NamedTuple):
    """A tree as the verification ops take it, in their order. Each is [B, N]."""

    candidates: Array
    retrive_index: Array
    retrive_next_token: Array
    retrive_next_sibling: Array


def from_tree(tree: Tree) -> Links:
    """SGLang's [B, N] arrays for `tree`. Padding is linked from nowhere."""
    return Links(tree.tokens, flat_places(*tree.tokens.shape), *tree.links())


def to_tree(
    candidates: Numbers, retrive_next_token: Numbers, retrive_next_sibling: Numbers
) -> tuple[Tree, Array]:
    """The `Tree` of SGLang's arrays, all [B, N].

    In a `Tree` parents precede children and siblings rise, so a request whose links run backwards
    is renumbered. Also returns `order`: node n of the tree was node `order[b, n]`.
    """
    tokens = arguments.indices("candidates", candidates, (None, None))
    links = checked_links(tokens, retrive_next_token, retrive_next_sibling)
    parents, order = _renumber(*links)
    return Tree(take(tokens, order), parents), order


def checked_links(tokens: Array, next_token: Numbers, next_sibling: Numbers) -> tuple[Array, Array]:
    last = tokens.shape[1] - 1
    return (
        arguments.indices("retrive_next_token", next_token, tokens.shape, NO_NODE, last),
        arguments.indices("retrive_next_sibling", next_sibling, tokens.shape, NO_NODE, last),
    )


def flat_places(batch: int, size: int) -> Array:
    return jnp.arange(batch * size, dtype=jnp.int32).reshape(batch, size)


@jax.jit
def parents_and_ranks(first_child: Array, next_sibling: Array) -> tuple[Array, Array]:
    """[B, N] each node's parent, or -1, and its place among its siblings."""
    size = first_child.shape[1]
    node = jnp.arange(size)[None, :, None]
    eldest_of = first_true(first_child[:, None, :] == node)
    elder = jnp.where(eldest_of >= 0, NO_NODE, first_true(next_sibling[:, None, :] == node))
    # Along a run of siblings only the eldest knows the parent.
    parents = path_sum(eldest_of + 1, elder, size) - 1
    return parents.at[:, ROOT].set(NO_NODE), path_sum(jnp.ones_like(elder), elder, size) - 1


@jax.jit
def _renumber(first_child: Array, next_sibling: Array) -> tuple[Array, Array]:
    size = first_child.shape[1]
    node = jnp.arange(size, dtype=jnp.int32)[None]
    parents, ranks = parents_and_ranks(first_child, next_sibling)
    depths = path_sum(jnp.ones_like(parents), parents, size)
    in_order = (parents < node) & ((next_sibling < 0) | (next_sibling > node))
    by_level = jnp.argsort(depths * size + ranks, axis=1, stable=True).astype(jnp.int32)
    order = jnp.where(in_order.all(1, keepdims=True), node, by_level)
    renumbered = first_true(order[:, None] == take(parents, order)[..., None])
    return jnp.where(renumbered < node, renumbered, NO_NODE), order
