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
from jspec.pallas import backends, examples
from jspec.pallas import packed_attention as gpu_kernels
from jspec.pallas.launch import only_on_cuda
from jspec.pallas.online_softmax import AttentionSettings
from jspec.pallas.trial import tried_first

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
        backend: which implementation to use. The GPU kernels take 16-bit floats, D of 64, 128 or
            256, and pages of 64 slots. All else takes jnp there.
    """
    places = reach.table, reach.rows, reach.positions, reach.recent
    if backend == CPU_KERNELS:
        return cpu_kernels.attend_packed(queries, pools, *places, scale, window, cap)
    given = gpu_kernels.Pass(queries, *pools, *places)
    has_kernels = backends.paged_attention_compiler(backend) and gpu_kernels.covers(given)
    return _attend(given, portable.Scoring(scale, window, cap), backend if has_kernels else "jnp")


@tried_first(examples.packed_attention, tolerance=0.03)
def _attend(given: gpu_kernels.Pass, scoring: portable.Scoring, backend: str) -> Array:
    in_jnp = functools.partial(_attend_in_jnp, scoring=scoring)
    if backend == "jnp":
        return in_jnp(given)
    fused = functools.partial(
        gpu_kernels.attend,
        settings=AttentionSettings(scoring.scale, scoring.cap, slot_axis=2),
        window=scoring.window,
        on_triton=backends.paged_attention_compiler(backend) == "triton",
        interpret=backend.startswith("interpret"),
    )
    return only_on_cuda(backend, fused, in_jnp)(given)


def _attend_in_jnp(given: gpu_kernels.Pass, scoring: portable.Scoring) -> Array:
    reach = Reach(given.table, given.rows, given.positions, given.recent)
    arguments = given.queries, (given.keys, given.values), reach, scoring
    softmax = portable.attend_older(*arguments).merge(portable.attend_recent(*arguments))
    return softmax.result().astype(given.queries.dtype)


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
