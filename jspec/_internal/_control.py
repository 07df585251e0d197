"""Loops that also work inside `shard_map`.

There a carry must vary over the same mesh axes from the start, which constants don't.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _device
from jspec._internal._types import PyTree

T = TypeVar("T")


def varying_axes(*values: PyTree) -> frozenset[Hashable]:
    """The manual mesh axes over which any leaf of `values` differs."""
    leaves = jax.tree.leaves(values)
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in leaves))


def vary(value: Array, axes: frozenset[Hashable]) -> Array:
    """Marks `value` as differing over `axes`."""
    missing = tuple(axes - varying_axes(value))
    return lax.pcast(value, missing, to="varying") if missing else value


def _varying_as_the_body_makes_it(body: Callable[[T], T], carry: T) -> T:
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return carry
    while True:
        wanted = jax.make_jaxpr(body)(carry).out_avals
        leaves, structure = jax.tree.flatten(carry)
        axes = [aval.manual_axis_type.varying for aval in wanted]
        if all(new <= varying_axes(leaf) for leaf, new in zip(leaves, axes, strict=True)):
            return carry
        carry = jax.tree.unflatten(structure, map(vary, leaves, axes))


def while_loop(proceed: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
    return lax.while_loop(proceed, body, _varying_as_the_body_makes_it(body, carry))


def fori_loop(count: int | Array, body: Callable[[Any, T], T], carry: T, unroll: bool = False) -> T:
    carry = _varying_as_the_body_makes_it(lambda value: body(0, value), carry)
    return lax.fori_loop(0, count, body, carry, unroll=unroll or None)


def when(name: str, rows: Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """Work that is skipped unless one of `rows` needs it. A profile shows it under `name`."""
    with jax.named_scope(name):
        return cond(rows.any(), then, otherwise)


def cond(predicate: Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return lax.cond(predicate, then, otherwise)
    both = jax.make_jaxpr(lambda: (then(), otherwise()))().out_avals
    axes = frozenset().union(*(aval.manual_axis_type.varying for aval in both))

    def widened(branch: Callable[[], T]) -> Callable[[], T]:
        return lambda: jax.tree.map(lambda leaf: vary(leaf, axes), branch())

    return lax.cond(predicate, widened(then), widened(otherwise))


def map_live(function: Callable[..., T], count: Array, *batches: PyTree) -> T:
    """`function(*batches)`, of which only the first `count` rows matter.

    Where loops are cheap it takes those one at a time, and the other rows' results are zeros.
    """
    if not _device.plan().cheap_loops:
        return function(*batches)

    @jax.jit  # traced once for the shapes and the loop
    def one_row(index: Array) -> T:
        return function(*jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index, 1), batches))

    def add_row(index: Array, results: T) -> T:
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=index, axis=0)
        return jax.tree.map(write, results, one_row(index))

    size, shapes = len(jax.tree.leaves(batches)[0]), jax.eval_shape(one_row, count)
    zeros = jax.tree.map(lambda one: jnp.zeros((size, *one.shape[1:]), one.dtype), shapes)
    return lax.fori_loop(jnp.zeros_like(count), count, add_row, zeros)
