"""Builds trees, one block a node. Each block sees its request's nodes as one vector."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _control
from jspec._internal._types import Carry, Ref
from jspec.pallas import examples
from jspec.pallas.launch import launch, vector_size
from jspec.pallas.trial import tried_first


def _padded(array: Array, fill: int) -> Array:
    size = array.shape[-1]
    widths = [(0, 0)] * (array.ndim - 1) + [(0, vector_size(size) - size)]
    return jnp.pad(array.astype(jnp.int32), widths, constant_values=fill)


def _lowest(matches: Array) -> Array:
    """The lowest true index, or -1."""
    (size,) = matches.shape
    lowest = jnp.min(jnp.where(matches, lax.iota(jnp.int32, size), size))
    return jnp.where(lowest < size, lowest, -1)


@tried_first(examples.build_node)
@functools.partial(jax.jit, static_argnames=("topk", "backend"))
def trace_ancestors(
    selected: Array, parent_list: Array, topk: int, backend: str
) -> tuple[Array, Array, Array]:
    """Each node's parent ([B, N], -1 if it has none), depth ([B, N]) and ancestors ([B, N, N]).

    `selected` is [B, N - 1] and `parent_list` [B, P], as EAGLE's draft leaves them.
    """
    batch, size = selected.shape[0], selected.shape[1] + 1
    groups = parent_list.shape[1]

    def build_node(
        index: Sequence[Array], selected: Ref, parent_list: Ref
    ) -> tuple[Array, Array, Array]:
        request, node = index
        choices = selected[request]
        place = lax.iota(jnp.int32, len(choices))

        def parent_of(child: Array) -> Array:
            choice = selected[request, child]
            group = lax.div(jnp.maximum(choice, 0), jnp.int32(topk))
            wanted = parent_list[request, jnp.minimum(group, groups)]
            found = _lowest((choices == wanted) & (choices >= 0))
            return jnp.where(choice < 0, -1, jnp.where(group == 0, 0, found))

        def climb(carry: Carry) -> Carry:
            at, depth, path = carry
            return parent_of(at), depth + 1, jnp.where(place == at, 1, path)

        # The bound ends the climb if parents form a cycle.
        start = (node, jnp.int32(0), jnp.where(place == 0, jnp.int32(1), jnp.int32(0)))
        _, depth, path = _control.while_loop(lambda c: (c[0] > 0) & (c[1] < size), climb, start)
        return parent_of(node), depth, path

    with_root = _padded(jnp.pad(selected, ((0, 0), (1, 0)), constant_values=-1), -1)
    with_end = jnp.pad(parent_list, ((0, 0), (0, 1)), constant_values=-1)
    parents, depths, paths = launch(build_node, (batch, size), with_root, with_end, backend=backend)
    return parents, depths, paths[..., :size] > 0


@tried_first(examples.read_mask_row)
@functools.partial(jax.jit, static_argnames="backend")
def read_mask(mask: Array, backend: str) -> tuple[Array, Array]:
    """The [B, N] parents and depths in a [B, N, N] mask of ancestors."""

    def read_mask_row(index: Sequence[Array], mask: Ref) -> tuple[Array, Array]:
        request, node = index
        row = mask[request, node]
        place = lax.iota(jnp.int32, len(row))
        above = jnp.where(place < node, row, 0)
        return jnp.max(jnp.where(above > 0, place, -1)), jnp.sum(above, dtype=jnp.int32)

    return launch(read_mask_row, mask.shape[:2], _padded(mask, 0), backend=backend)


@tried_first(examples.link_node)
@functools.partial(jax.jit, static_argnames="backend")
def link(parents: Array, backend: str) -> tuple[Array, Array]:
    """Each node's first child and next sibling in rising order, or -1. All are [B, N]."""

    def link_node(index: Sequence[Array], parents: Ref) -> tuple[Array, Array]:
        request, node = index
        row, parent = parents[request], parents[request, node]
        later = lax.iota(jnp.int32, len(row)) > node
        return _lowest(row == node), _lowest((row == parent) & (row >= 0) & later)

    return launch(link_node, parents.shape, _padded(parents, -1), backend=backend)
