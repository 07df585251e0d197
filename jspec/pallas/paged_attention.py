"""Tree attention over pages, on Hopper's tensor cores and on Ampere's.

A product takes 64 queries, and one row seldom has that many. So neighbouring rows fill a tile
together. A tile visits each of its rows' pages, and a page that several of them share only once.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jspec._internal import _mesh
from jspec._internal._operands import AttentionSettings, TreeOperands
from jspec._internal._types import Index
from jspec.pallas import attention
from jspec.pallas.attention import Visit, Visits
from jspec.pallas.launch import on_each_device, triton_kernel
from jspec.pallas.online_softmax import (
    BLOCK,
    Attended,
    Features,
    RunningSoftmax,
    add_values_on_triton,
    multiply_keys_on_triton,
)

_MOST_ROWS = 16  # in a tile


def covers(operands: TreeOperands, settings: AttentionSettings) -> bool:
    return operands.keys.shape[2] == BLOCK and attention.covers(operands, settings)


def attend(
    operands: TreeOperands,
    table: Array,
    settings: AttentionSettings,
    on_triton: bool,
    interpret: bool,
) -> Array:
    """[B, H, Q, D]. The cache in `operands` is a pool, [N, H, 64, D], and `table` is [B, W]."""
    by_head = None, _mesh.HEADS
    axes = (by_head, by_head, by_head, (), by_head, by_head, (), (), ())

    def run(*arrays: Array) -> Array:
        own, table = TreeOperands(*arrays[:-1]), arrays[-1]
        batch, heads, count, size = own.queries.shape
        rows = rows_in_a_tile(batch, count, own.tree_keys.shape[2])
        visits, tiled = _visits(own, table, rows), _tiled(own, rows)
        kernel = _on_triton if on_triton else attention.on_hopper
        output = attention.split_kv(kernel, tiled, visits, table.shape[1], settings, interpret)
        by_tile = output.reshape(batch // rows, heads, rows, count, size)
        return by_tile.swapaxes(1, 2).reshape(own.queries.shape)

    return on_each_device(run, (*operands, table), axes, by_head)(*operands, table)


def rows_in_a_tile(batch: int, queries: int, tree_keys: int) -> int:
    most = min(BLOCK // max(queries, tree_keys), _MOST_ROWS)
    return max((rows for rows in range(1, most + 1) if batch % rows == 0), default=1)


def _tiled(operands: TreeOperands, rows: int) -> TreeOperands:
    """With that many rows as one, whose trees don't see each other."""
    tiles, (_, count, keys) = len(operands.queries) // rows, operands.visible.shape

    def joined(array: Array) -> Array:
        _, heads, _, size = array.shape
        return (
            array.reshape(tiles, rows, heads, -1, size)
            .swapaxes(1, 2)
            .reshape(tiles, heads, -1, size)
        )

    own_row = np.eye(rows, dtype=bool)[None, :, None, :, None]
    visible = operands.visible.reshape(tiles, rows, count, 1, keys) & own_row
    return operands._replace(
        queries=joined(operands.queries),
        tree_keys=joined(operands.tree_keys),
        tree_values=joined(operands.tree_values),
        visible=visible.reshape(tiles, rows * count, rows * keys),
        first_slots=operands.first_slots.reshape(tiles, -1),
    )


def _visits(operands: TreeOperands, table: Array, rows: int) -> Visits:
    """The same for all layers of a kind, so XLA works them out once."""
    tiles, width = len(table) // rows, table.shape[1]

    def by_tile(array: Array) -> Array:
        """[tiles, W, rows]."""
        return jnp.broadcast_to(array, table.shape).reshape(tiles, rows, width).swapaxes(1, 2)

    starts = BLOCK * jnp.arange(width, dtype=jnp.int32)[None]
    pages, first_slots = by_tile(table), by_tile(starts)
    filled = by_tile(jnp.clip(operands.lengths[:, None] - starts, 0, BLOCK))
    in_window = by_tile(starts + BLOCK > operands.first_slots.min(1, keepdims=True))
    names = jnp.where((filled > 0) & in_window, pages * (BLOCK + 1) + filled, -1)
    bits = (1 << np.arange(rows)).astype(np.int32)[None, None]
    is_alike = names[..., None] == names[..., None, :]
    readers = jnp.where(is_alike, bits[None], 0).sum(-1, dtype=jnp.int32)
    is_first = ((names >= 0) & (readers & (bits - 1) == 0)).reshape(tiles, -1)

    counted = is_first.cumsum(1, dtype=jnp.int32)
    places = jnp.where(is_first, counted - 1, rows * width)
    entries = jnp.stack(Visit(pages, first_slots, filled, readers), -1).reshape(
        tiles, rows * width, -1
    )
    listed = jnp.zeros_like(entries).at[np.arange(tiles)[:, None], places].set(entries, mode="drop")
    return Visits(listed, counted[:, -1], bits.ravel().repeat(operands.queries.shape[2]))


def _on_triton(
    grid: Sequence[int],
    outputs: Attended,
    operands: TreeOperands,
    settings: AttentionSettings,
    interpret: bool,
) -> Any:
    body = functools.partial(_attend_split, settings, operands.queries.shape[-1] // grid[-1])
    return triton_kernel(body, grid, outputs, "jspec_paged_attention", interpret)


def _attend_split(
    settings: AttentionSettings,
    columns: int,
    index: Sequence[Array],
    given: TreeOperands,
    visits: Visits,
    attended: Attended,
) -> None:
    """As the kernel for Hopper, with the loads and the products left to Triton."""
    from jax.experimental import pallas as pl

    outputs, log_totals = attended
    row, head, split, tile, part = index
    splits = jnp.int32(outputs.shape[2])
    own_queries, own_columns = pl.ds(tile * BLOCK, BLOCK), pl.ds(part * columns, columns)
    bits, size = visits.query_bits[own_queries], given.queries.shape[-1]
    window_starts, slots = given.first_slots[row, own_queries], lax.iota(jnp.int32, BLOCK)

    def queries(span: Index) -> Array:
        return given.queries[row, head, own_queries, span]

    def absorb(
        softmax: RunningSoftmax, keys: Features, values: Array, visible: Array
    ) -> RunningSoftmax:
        exponents = settings.exponents(multiply_keys_on_triton(queries, keys, size), visible)
        return softmax.absorb(exponents, functools.partial(add_values_on_triton, values))

    def absorb_page(step: Array, softmax: RunningSoftmax) -> RunningSoftmax:
        visit = visits.at(row, split + step * splits)
        starts = jnp.where(bits & visit.readers != 0, window_starts - visit.first_slot, BLOCK)
        visible = (slots[None] >= starts[:, None]) & (slots < visit.filled)[None]
        values = given.values[visit.page, head, :, own_columns]
        values = jnp.where((slots < visit.filled)[:, None], values, jnp.zeros_like(values))
        return absorb(softmax, lambda span: given.keys[visit.page, head, :, span], values, visible)

    def absorb_tree(step: Array, softmax: RunningSoftmax) -> RunningSoftmax:
        nodes = pl.ds(step * BLOCK, BLOCK)
        values = given.tree_values[row, head, nodes, own_columns]
        visible = given.visible[row, own_queries, nodes] != 0
        return absorb(
            softmax, lambda span: given.tree_keys[row, head, nodes, span], values, visible
        )

    page_steps = lax.div(visits.counts[row] - split + splits - 1, splits)
    tree_steps = (split == splits - 1).astype(jnp.int32) * (given.tree_keys.shape[2] // BLOCK)
    softmax = lax.fori_loop(
        jnp.int32(0), page_steps, absorb_page, RunningSoftmax.empty(BLOCK, columns)
    )
    output, log_total = lax.fori_loop(jnp.int32(0), tree_steps, absorb_tree, softmax).result()
    outputs[row, head, split, own_queries, own_columns] = output.astype(outputs.dtype)

    @pl.when(part == 0)
    def store_log_total() -> None:
        log_totals[row, head, split, own_queries] = log_total
