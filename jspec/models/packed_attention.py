"""Attention for a pass of packed tokens, over a pool of pages, [N, H, P, D].

A layer writes all of the pass's keys and values, and then attends. The order of a token's sums
depends only on its position, so its result is the same to the bit in a plain step, a tree or a
prefill, beside any neighbours. `backend` is a resolved backend or `CPU_KERNELS`.
"""

import functools

import jax
from jax import Array

from jspec.cpu import attention as cpu_kernels
from jspec.cpu.library import CPU_KERNELS
from jspec.models import portable_packed_attention as portable
from jspec.models.reach import Reach

__all__ = ["Reach", "attend", "move", "write"]


@functools.partial(jax.jit, static_argnames="backend")
def write(pool: Array, reach: Reach, values: Array, backend: str) -> Array:
    """Puts `values` ([T, H, D]) in each token's own slot, in place. Padding writes nothing."""
    if backend == CPU_KERNELS:
        return cpu_kernels.write_slots(pool, reach.table, reach.rows, reach.own_slots, values)
    return portable.write_slots(pool, reach.table, reach.rows, reach.own_slots, values)


@functools.partial(jax.jit, static_argnames=("scale", "window", "cap", "backend"))
@jax.named_scope("packed_attention")
def attend(
    queries: Array,
    pools: tuple[Array, Array],
    reach: Reach,
    *,
    scale: float,
    window: int | None,
    cap: float | None,
    backend: str,
) -> Array:
    """Grouped-query attention of each token over its own position and those before it.

    A slot that a token doesn't see may hold anything. Except on the CPU kernels, what is written
    must have been through `quarantine`. They leave the results of padding unwritten.

    Args:
        queries: [T, heads, D], as is the result. A key head serves adjacent query heads.
        pools: the keys and the values.
        reach: where each token's keys lie.
        scale: of the scores.
        window: how many positions a token sees, its own included.
        cap: bounds the scores softly, to `cap * tanh(score / cap)`.
        backend: which implementation to use.
    """
    if backend == CPU_KERNELS:
        places = reach.table, reach.rows, reach.positions, reach.recent
        return cpu_kernels.attend_packed(queries, pools, *places, scale, window, cap)
    scoring = portable.Scoring(scale, window, cap)
    older = portable.attend_older(queries, pools, reach, scoring)
    recent = portable.attend_recent(queries, pools, reach, scoring)
    return older.merge(recent).result().astype(queries.dtype)


@functools.partial(jax.jit, static_argnames="backend")
def move(
    pool: Array, table: Array, rows: Array, sources: Array, targets: Array, backend: str
) -> Array:
    """Copies slot `sources[m]` of row `rows[m]` to `targets[m]`, in place, unless that is negative.

    Within a row the targets must ascend, and none may lie after its source.
    """
    if backend == CPU_KERNELS:
        return cpu_kernels.move_slots(pool, table, rows, sources, targets)
    return portable.move_slots(pool, table, rows, sources, targets)
