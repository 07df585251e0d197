"""Tree attention on Hopper's tensor cores.

One warpgroup takes 64 queries that share a key head, and a split of the row's filled slots. It
streams blocks of keys and values through a ring of buffers, fetching ahead of the products. The
last split also takes the tree's own keys, and the splits are merged by their log-sum-exps.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _mesh
from jspec._internal._operands import AttentionSettings, TreeOperands
from jspec._internal._types import Index, Ref
from jspec.pallas.launch import RESIDENT_BLOCKS, call_kernel, mosaic_kernel, on_each_device
from jspec.pallas.online_softmax import (
    BLOCK,
    MAX_COLUMNS,
    Attended,
    Rings,
    RunningSoftmax,
    add_values_on_hopper,
    by_query,
    clear_values_on_hopper,
    load,
    multiply_keys_on_hopper,
    takes,
)

MAX_NEW_TOKENS = 64
_MAX_TREE_KEYS = 256
_MAX_SPLITS = 32


class Visit(NamedTuple):
    """One block of the cache, as a tile of queries takes it."""

    page: Array
    first_slot: Array  # in its rows
    filled: Array  # its slots that hold text
    readers: Array  # a bit for each of the tile's rows that has it


class Visits(NamedTuple):
    """For a paged cache, the blocks that each tile takes."""

    listed: Ref  # [B, K, 4], with the fields of `Visit`
    counts: Ref  # [B]
    query_bits: Ref  # [Q] the bit of each query's row

    def at(self, tile: Array, place: Array) -> Visit:
        return Visit(*(self.listed[tile, place, field] for field in range(len(Visit._fields))))


def covers(operands: TreeOperands, settings: AttentionSettings) -> bool:
    """Whether the kernel is written for these types and sizes."""
    return (
        takes(operands.queries, operands.keys, operands.values)
        and operands.tree_keys.shape[2] <= _MAX_TREE_KEYS
        and operands.keys.shape[settings.slot_axis] % BLOCK == 0
    )


def attend(operands: TreeOperands, settings: AttentionSettings, interpret: bool) -> Array:
    """[B, H, Q, D]. On a mesh, each device takes its own rows and heads."""
    by_row, by_head = (_mesh.DATA,), (_mesh.DATA, _mesh.MODEL)
    cache = by_head if settings.slot_axis == 2 else (_mesh.DATA, None, _mesh.MODEL)
    axes = (by_head, by_head, by_head, by_row, cache, cache, by_row, by_row)

    def run(*arrays: Array) -> Array:
        own = TreeOperands(*arrays)
        blocks = own.keys.shape[settings.slot_axis] // BLOCK
        return split_kv(on_hopper, own, None, blocks, settings, interpret)

    return on_each_device(run, operands, axes, by_head)(*operands)


def splits_of_a_row(operands: TreeOperands, blocks: int) -> int:
    """The split-K factor: how many thread blocks share a row's `blocks`. One needs no merge."""
    batch, heads, count, size = operands.queries.shape
    unsplit = batch * heads * -(-count // BLOCK) * size // min(size, MAX_COLUMNS)
    return max(min(RESIDENT_BLOCKS // unsplit, blocks // 2, _MAX_SPLITS), 1)


def split_kv(
    build: Callable[..., Any],
    operands: TreeOperands,
    visits: Visits | None,
    blocks: int,
    settings: AttentionSettings,
    interpret: bool,
) -> Array:
    """Runs the kernel that `build` makes, on rows of up to `blocks`, and merges its splits."""
    batch, heads, count, size = operands.queries.shape
    dtype, tiles = operands.queries.dtype, -(-count // BLOCK)
    splits = splits_of_a_row(operands, blocks)

    padded = operands._replace(
        queries=_whole_blocks(operands.queries, 2),
        tree_keys=_whole_blocks(operands.tree_keys, 2),
        tree_values=_whole_blocks(operands.tree_values, 2),
        visible=_whole_blocks(operands.visible.astype(jnp.int32), 1, 2),
        first_slots=_whole_blocks(operands.first_slots, 1),
    )
    shape = (batch, heads, splits, tiles * BLOCK)
    grid = batch, heads, splits, tiles, size // min(size, MAX_COLUMNS)
    shapes = Attended(
        jax.ShapeDtypeStruct((*shape, size), dtype if splits == 1 else jnp.float32),
        jax.ShapeDtypeStruct(shape, jnp.float32),
    )
    if visits is None:
        route: Array | Visits = operands.first_slots.min(1) // BLOCK
    else:
        route = visits._replace(query_bits=_whole_blocks(visits.query_bits, 0))
    results = call_kernel(build(grid, shapes, padded, settings, interpret), padded, route)
    outputs, log_totals = (result[:, :, :, :count] for result in results)
    if splits == 1:
        return outputs[:, :, 0]
    # Split by split, this is one launch. As reductions it would be up to three.
    totals, parts = jnp.unstack(log_totals[..., None], axis=2), jnp.unstack(outputs, axis=2)
    peak = functools.reduce(jnp.maximum, totals)
    weights = [jnp.exp2(total - peak) for total in totals]
    mixed = functools.reduce(jnp.add, map(jnp.multiply, weights, parts))
    return (mixed / functools.reduce(jnp.add, weights)).astype(dtype)


def on_hopper(
    grid: Sequence[int],
    outputs: Attended,
    operands: TreeOperands,
    settings: AttentionSettings,
    interpret: bool,
) -> Any:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    queries = plgpu.SMEM((BLOCK, operands.queries.shape[-1]), operands.queries.dtype)
    scratch = Rings.types(operands.queries), queries, plgpu.Barrier()
    body = functools.partial(_attend_split, settings)
    return mosaic_kernel(body, grid, outputs, "jspec_tree_attention", interpret, scratch)


def _whole_blocks(array: Array, *axes: int) -> Array:
    return jnp.pad(array, [(0, -n % BLOCK * (axis in axes)) for axis, n in enumerate(array.shape)])


def _attend_split(
    settings: AttentionSettings,
    index: Sequence[Array],
    given: TreeOperands,
    route: Ref | Visits,
    attended: Attended,
    rings: Rings,
    queries: Ref,
    queries_ready: Ref,
) -> None:
    """For a dense cache, `route` is the first block that each row sees."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    outputs, log_totals = attended
    visits = route if isinstance(route, Visits) else None
    row, head, split, tile, part = index
    splits, stages = jnp.int32(outputs.shape[2]), rings.keys.shape[0]
    columns = rings.values.shape[-1]
    own_queries, own_columns = pl.ds(tile * BLOCK, BLOCK), pl.ds(part * columns, columns)

    # Splits take the row's blocks in turns, so that they stay even at any length.
    if visits is None:
        length, first_block = given.lengths[row], route[row] + split
        end_block = lax.div(length + (BLOCK - 1), jnp.int32(BLOCK))
    else:
        first_block, end_block = split, visits.counts[row]
    cache_steps = lax.div(jnp.maximum(end_block - first_block + splits - 1, 0), splits)
    tree_steps = jnp.int32(given.tree_keys.shape[2] // BLOCK)
    steps = cache_steps + jnp.where(split == splits - 1, tree_steps, 0)

    def visit_at(step: Array) -> Visit:
        """A dense row is one long page."""
        block = first_block + step * splits
        if visits is not None:
            return visits.at(row, block)
        return Visit(row, block * BLOCK, length - block * BLOCK, jnp.int32(1))

    def tree_span(step: Array) -> Any:
        return pl.ds((step - cache_steps) * BLOCK, BLOCK)

    def stage_of(step: Array) -> Array:
        return lax.rem(step, jnp.int32(stages))

    def fetch(step: Array) -> None:
        def copy(keys: Ref, values: Ref, *place: Index) -> None:
            stage = stage_of(step)
            plgpu.copy_gmem_to_smem(
                keys.at[place], rings.keys.at[stage], rings.keys_ready.at[stage]
            )
            values = values.at[(*place, own_columns)]
            plgpu.copy_gmem_to_smem(values, rings.values.at[stage], rings.values_ready.at[stage])

        @pl.when(step < cache_steps)
        def from_cache() -> None:
            visit = visit_at(step)
            span = pl.ds(visit.first_slot if visits is None else 0, BLOCK)
            place = (head, span) if settings.slot_axis == 2 else (span, head)
            copy(given.keys, given.values, visit.page, *place)

        @pl.when((step >= cache_steps) & (step < steps))
        def from_tree() -> None:
            copy(given.tree_keys, given.tree_values, row, head, tree_span(step))

    def absorb(
        step: Array, softmax: RunningSoftmax, visible: Array, filled: Array | None
    ) -> RunningSoftmax:
        """Values past `filled` may be NaN."""
        stage = stage_of(step)

        def add_values(weights: Array, output: Array) -> Array:
            plgpu.barrier_wait(rings.values_ready.at[stage])
            if filled is not None:
                clear_values_on_hopper(rings.values, stage, 0, filled)
            return add_values_on_hopper(rings.values.at[stage], weights, output)

        plgpu.barrier_wait(rings.keys_ready.at[stage])
        products = multiply_keys_on_hopper(queries, rings.keys.at[stage])
        softmax = softmax.absorb(settings.exponents(products, visible), add_values)
        fetch(step + stages)
        return softmax

    def absorb_cache(step: Array, softmax: RunningSoftmax) -> RunningSoftmax:
        # Counted from the block's start, the slots are constants and take no registers.
        slots = lax.broadcasted_iota(jnp.int32, (BLOCK, BLOCK), 1)
        _, first_slot, filled, readers = visit_at(step)
        starts = window_starts - first_slot
        if visits is not None:
            starts = jnp.where(query_bits & readers != 0, starts, BLOCK)
        return absorb(step, softmax, (slots >= by_query(starts, slots)) & (slots < filled), filled)

    def absorb_tree(step: Array, softmax: RunningSoftmax) -> RunningSoftmax:
        visible = load(given.visible.at[row, own_queries, tree_span(step)], plgpu.Layout.WGMMA)
        return absorb(step, softmax, visible != 0, None)

    plgpu.copy_gmem_to_smem(given.queries.at[row, head, own_queries], queries, queries_ready)  # type: ignore[arg-type]
    for step in range(stages):
        fetch(jnp.int32(step))
    window_starts = load(given.first_slots.at[row, own_queries], plgpu.Layout.WGMMA.reduce(1))
    if visits is not None:
        query_bits = load(visits.query_bits.at[own_queries], plgpu.Layout.WGMMA.reduce(1))
    plgpu.barrier_wait(queries_ready)

    softmax = lax.fori_loop(
        jnp.int32(0), cache_steps, absorb_cache, RunningSoftmax.empty(BLOCK, columns)
    )
    output, log_total = lax.fori_loop(cache_steps, steps, absorb_tree, softmax).result()
    result = outputs.at[row, head, split, own_queries, own_columns]
    if outputs.dtype == jnp.float32:
        result[...] = output
    else:  # a thread's 16-bit results are too scattered to store directly
        rings.values[0] = output.astype(outputs.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(rings.values.at[0], result)
        plgpu.wait_smem_to_gmem(0)

    @pl.when(part == 0)
    def store_log_total() -> None:
        log_totals[row, head, split, own_queries] = log_total
