"""Attention for a pass of packed tokens, over a pool of pages, [N, H, P, D].

A layer writes all of the pass's keys and values, and then attends. The order of a token's sums
depends only on its position, so its result is the same to the bit in a plain step, a tree or a
prefill, beside any neighbours. `backend` is as the user chose it, or `CPU_KERNELS`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array

from jspec._internal._operands import Pass, Scoring
from jspec.cpu import attention as cpu_kernels
from jspec.cpu.library import CPU_KERNELS
from jspec.models.attention import portable_packed_attention as portable
from jspec.models.attention.reach import Reach
from jspec.pallas import backends, examples, packed_on_gpu, packed_on_tpu
from jspec.pallas.launch import only_on
from jspec.pallas.trial import tried_first

__all__ = ["IMPLEMENTATIONS", "Reach", "attend", "move", "write"]


class AttentionImplementation(NamedTuple):
    """One way to `attend`.

    Attributes:
        serves: whether a backend asks for it, on the current device.
        covers: whether it is written for a pass's types and sizes.
        attend: takes the pass and its `Scoring`. A Pallas kernel also takes `interpret`.
        platform: that a Pallas kernel is compiled for. There it is first tried against jnp.
    """

    serves: Callable[[str], bool]
    covers: Callable[[Pass], bool]
    attend: Callable[..., Array]
    platform: str = ""


# The first that serves the backend and covers the pass is taken.
IMPLEMENTATIONS = {
    "cpu": AttentionImplementation(
        serves=lambda backend: backend == CPU_KERNELS,
        covers=lambda given: True,
        attend=cpu_kernels.attend_packed,
    ),
    "hopper": AttentionImplementation(
        serves=lambda backend: backends.paged_attention_compiler(backend) == "mosaic",
        covers=packed_on_gpu.covers,
        attend=functools.partial(packed_on_gpu.attend, on_triton=False),
        platform="cuda",
    ),
    "triton": AttentionImplementation(
        serves=lambda backend: backends.paged_attention_compiler(backend) == "triton",
        covers=packed_on_gpu.covers,
        attend=functools.partial(packed_on_gpu.attend, on_triton=True),
        platform="cuda",
    ),
    "tpu": AttentionImplementation(
        serves=backends.runs_tpu_kernels,
        covers=packed_on_tpu.covers,
        attend=packed_on_tpu.attend,
        platform="tpu",
    ),
    "jnp": AttentionImplementation(
        serves=lambda backend: True,
        covers=lambda given: True,
        attend=portable.attend,
    ),
}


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
        backend: picks one of `IMPLEMENTATIONS`.
    """
    given = Pass(queries, *pools, reach.table, reach.rows, reach.positions, reach.recent)
    scoring = Scoring(scale, window, cap)
    chosen = next(x for x in IMPLEMENTATIONS.values() if x.serves(backend) and x.covers(given))
    if not chosen.platform:
        return chosen.attend(given, scoring)
    return _attend_in_pallas(chosen, given, scoring, backend)


@tried_first(examples.packed_attention, tolerance=0.03)
def _attend_in_pallas(
    kernel: AttentionImplementation, given: Pass, scoring: Scoring, backend: str
) -> Array:
    """The trial calls this with "jnp" for what to expect, and after the kernel has failed."""
    in_jnp = functools.partial(portable.attend, scoring=scoring)
    if backend == "jnp":
        return in_jnp(given)
    interpret = backend.startswith("interpret")
    fused = functools.partial(kernel.attend, scoring=scoring, interpret=interpret)
    return only_on(kernel.platform, backend, fused, in_jnp)(given)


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
