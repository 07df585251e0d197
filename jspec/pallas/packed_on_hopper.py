"""The two kernels of `packed_on_gpu` that read keys, in Mosaic GPU."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jspec._internal._operands import AttentionSettings
from jspec._internal._types import Carry, Ref
from jspec.pallas.launch import Program, mosaic_kernel, unravel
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
)
from jspec.pallas.packed_gpu_work import Older, Piece, Recent

_MOST_KEY_HEADS = 8  # in a block of recent keys


class _RingPlace(NamedTuple):
    """The next page to fetch. It runs ahead of the products, into the next job too."""

    job: Array
    page: Array  # among the job's
    stage: Array


def older(
    given: Older,
    group: int,
    blocks: int,
    outputs: Attended,
    settings: AttentionSettings,
    interpret: bool,
) -> Program:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    staged = plgpu.SMEM((BLOCK, min(given.queries.shape[-1], MAX_COLUMNS)), jnp.float32)
    scratch = Rings.types(given.queries), staged
    body = functools.partial(_attend_older, settings, group, blocks)
    return mosaic_kernel(
        body, [blocks], outputs, "jspec_packed_attention_older", interpret, scratch
    )


def _attend_older(
    settings: AttentionSettings,
    group: int,
    blocks: int,
    index: Sequence[Array],
    given: Older,
    attended: Attended,
    rings: Rings,
    staged: Ref,
) -> None:
    """A job is a piece, a key head and a part of its columns. The blocks take them in turns."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    (block,), (outputs, log_totals) = index, attended
    stages, _, columns = rings.values.shape
    heads, parts = given.keys.shape[1], given.keys.shape[3] // columns
    jobs = given.piece_count[0] * (heads * parts)

    def job_at(job: Array) -> tuple[Piece, Array, Array]:
        place, head, part = unravel(job, (given.pieces.shape[0], heads, parts))
        return Piece.at(given.pieces, place), head, part

    def next_stage(stage: Array) -> Array:
        return lax.rem(stage + 1, jnp.int32(stages))

    def fetch(cursor: _RingPlace) -> _RingPlace:
        (piece, head, part), stage = job_at(cursor.job), cursor.stage
        column = piece.first_page + cursor.page

        @pl.when(cursor.job < jobs)
        def copy() -> None:
            page = given.table[piece.row, column]
            keys = given.keys.at[page, head]
            values = given.values.at[page, head, :, pl.ds(part * columns, columns)]
            plgpu.copy_gmem_to_smem(keys, rings.keys.at[stage], rings.keys_ready.at[stage])
            plgpu.copy_gmem_to_smem(values, rings.values.at[stage], rings.values_ready.at[stage])

        is_last = column + 1 >= piece.end_page
        job = jnp.where(is_last, cursor.job + blocks, cursor.job)
        return _RingPlace(job, jnp.where(is_last, 0, cursor.page + 1), next_stage(stage))

    def do_job(turn: Array, cursor: _RingPlace) -> _RingPlace:
        piece, head, part = job_at(block + turn * blocks)
        tile = pl.ds(piece.first_token * group, BLOCK)
        queries = load(given.queries.at[head, tile], plgpu.Layout.WGMMA)
        starts = load(given.starts.at[tile], plgpu.Layout.WGMMA.reduce(1))
        stops = load(given.stops.at[tile], plgpu.Layout.WGMMA.reduce(1))

        def absorb_page(column: Array, carry: Carry) -> Carry:
            softmax, cursor = carry
            stage, first = cursor.stage, column * BLOCK  # the ring is full, so this is its oldest

            def add_values(weights: Array, output: Array) -> Array:
                plgpu.barrier_wait(rings.values_ready.at[stage])
                clear_values_on_hopper(rings.values, stage, piece.start - first, piece.stop - first)
                return add_values_on_hopper(rings.values.at[stage], weights, output)

            plgpu.barrier_wait(rings.keys_ready.at[stage])
            products = multiply_keys_on_hopper(queries, rings.keys.at[stage])
            slots = lax.broadcasted_iota(jnp.int32, products.shape, 1)
            visible = slots >= by_query(starts - first, slots)
            visible &= slots < by_query(stops - first, slots)
            return softmax.absorb(settings.exponents(products, visible), add_values), fetch(cursor)

        carry = RunningSoftmax.empty(BLOCK, columns), cursor
        softmax, cursor = lax.fori_loop(piece.first_page, piece.end_page, absorb_page, carry)
        output, log_total = softmax.result()

        def store_token(place: Array, _: None) -> None:
            own = pl.ds((piece.first_token + place) * group, group)
            target = outputs.at[piece.span, head, own, pl.ds(part * columns, columns)]
            plgpu.copy_smem_to_gmem(staged.at[pl.ds(place * group, group)], target)

        # The tile's other queries belong to other pieces, so only shared memory takes all of it.
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        staged[...] = output
        plgpu.commit_smem()
        lax.fori_loop(jnp.int32(0), piece.end_token - piece.first_token, store_token, None)

        @pl.when(part == 0)
        def store_log_totals() -> None:
            log_totals[piece.span, piece.first_token, head] = log_total

        return cursor

    cursor = _RingPlace(block, jnp.int32(0), jnp.int32(0))
    for _ in range(stages):
        cursor = fetch(cursor)
    turns = lax.div(jobs - block + (blocks - 1), jnp.int32(blocks))
    lax.fori_loop(jnp.int32(0), turns, do_job, cursor)
    plgpu.wait_smem_to_gmem(0)


def recent_key_heads(heads: int, group: int) -> int:
    """How many one block of threads takes: a power of two whose queries fit in a tile."""
    return math.gcd(heads, _MOST_KEY_HEADS, 1 << (BLOCK // group).bit_length() - 1)


def recent(
    given: Recent, group: int, outputs: Attended, settings: AttentionSettings, interpret: bool
) -> Program:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    (_, heads, _, size), dtype = given.keys.shape, given.keys.dtype
    own_heads, columns = recent_key_heads(heads, group), min(size, MAX_COLUMNS)
    scratch = [
        Rings.types(given.queries, copies=BLOCK // own_heads),
        plgpu.SMEM((BLOCK, size), dtype),
        plgpu.SMEM((BLOCK, columns), dtype),
    ]
    grid = len(given.counts), heads // own_heads, size // columns
    body = functools.partial(_attend_recent, settings, group, own_heads)
    return mosaic_kernel(body, grid, outputs, "jspec_packed_attention_recent", interpret, scratch)


def _attend_recent(
    settings: AttentionSettings,
    group: int,
    heads: int,
    index: Sequence[Array],
    given: Recent,
    attended: Attended,
    rings: Rings,
    keys: Ref,
    values: Ref,
) -> None:
    """One token's queries for several key heads.

    One copy fetches a slot for all of those heads. So a block's keys go by slot and then by head,
    and a query sees only those of its own head.
    """
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    (token, tile, part), (outputs, log_totals) = index, attended
    (stages, _, columns), block_slots = rings.values.shape, BLOCK // heads
    own_heads, own_columns = pl.ds(tile * heads, heads), pl.ds(part * columns, columns)
    count = given.counts[token]
    steps = lax.div(count + (block_slots - 1), jnp.int32(block_slots))

    def fetch(step: Array) -> None:
        stage = lax.rem(step, jnp.int32(stages))

        def copy_slot(place: Array, _: None) -> None:
            # A hidden key repeats one that the token sees, so that its value is finite.
            distance = jnp.minimum(step * block_slots + place, count - 1)
            slot = given.pages[token, distance], own_heads, given.offsets[token, distance]
            target = stage, pl.ds(place * heads, heads)
            for source, ring, ready in (
                (given.keys.at[slot], rings.keys, rings.keys_ready),
                (given.values.at[(*slot, own_columns)], rings.values, rings.values_ready),
            ):
                plgpu.copy_gmem_to_smem(source, ring.at[target], ready.at[stage])

        @pl.when(step < steps)
        def copy_block() -> None:
            lax.fori_loop(jnp.int32(0), jnp.int32(block_slots), copy_slot, None)

    def swizzle(source: Ref, ready: Ref, target: Ref) -> None:
        """Into the tensor cores' layout, which a copy of under eight rows can't write."""
        layout = plgpu.Layout.SMEM_GMEM_COPY(target.shape, target.dtype, swizzle=128)
        plgpu.barrier_wait(ready)
        target[...] = load(source, layout)

    @pl.when(count > 0)
    def attend() -> None:
        for step in range(stages):
            fetch(jnp.int32(step))
        first_query = (token * given.keys.shape[1] + tile * heads) * group
        queries = load(given.queries.at[pl.ds(first_query, BLOCK)], plgpu.Layout.WGMMA)

        def absorb_block(step: Array, softmax: RunningSoftmax) -> RunningSoftmax:
            stage = lax.rem(step, jnp.int32(stages))
            swizzle(rings.keys.at[stage], rings.keys_ready.at[stage], keys)
            swizzle(rings.values.at[stage], rings.values_ready.at[stage], values)
            plgpu.commit_smem()
            fetch(step + stages)
            products = multiply_keys_on_hopper(queries, keys)
            query, key = (lax.broadcasted_iota(jnp.int32, products.shape, axis) for axis in (0, 1))
            member = query - (key & (heads - 1)) * group  # of the key's group
            visible = (member >= 0) & (member < group) & (key < count * heads - step * BLOCK)
            exponents = settings.exponents(products, visible)
            return softmax.absorb(exponents, functools.partial(add_values_on_hopper, values))

        softmax = lax.fori_loop(
            jnp.int32(0), steps, absorb_block, RunningSoftmax.empty(BLOCK, columns)
        )
        output, log_total = softmax.result()
        outputs[token, tile, :, own_columns] = output

        @pl.when(part == 0)
        def store_log_totals() -> None:
            log_totals[token, tile] = log_total
