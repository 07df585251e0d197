"""Loops that also work inside `shard_map`.

There a carry must vary over the same mesh axes from the start, which constants don't.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
from jax import Array, lax

from jspec._types import PyTree

T = TypeVar("T")


def varying_axes(*values: PyTree) -> frozenset[Hashable]:
    """The manual mesh axes over which any leaf of `values` differs."""
    leaves = jax.tree.leaves(values)
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in leaves))


def vary(value: Array, axes: frozenset[Hashable]) -> Array:
    """Marks `value` as differing over `axes`."""
    missing = tuple(axes - varying_axes(value))
    return lax.pcast(value, missing, to="varying") if missing else value


def _settle(body: Callable[[T], T], carry: T) -> T:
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
    return lax.while_loop(proceed, body, _settle(body, carry))


def fori_loop(count: int | Array, body: Callable[[Any, T], T], carry: T, unroll: bool = False) -> T:
    carry = _settle(lambda value: body(0, value), carry)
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
