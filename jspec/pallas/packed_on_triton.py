"""As `packed_on_hopper`, with the loads and the products left to Triton."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jspec._internal._operands import AttentionSettings
from jspec.pallas.launch import Program, triton_kernel, unravel
from jspec.pallas.online_softmax import (
    BLOCK,
    MAX_COLUMNS,
    Attended,
    RunningSoftmax,
    add_values_on_triton,
    multiply_keys_on_triton,
)
from jspec.pallas.packed_gpu_work import Older, Piece, Recent

_LEAST_QUERIES = 16  # in a product
_RECENT_BLOCK = 32


def older(
    given: Older,
    group: int,
    blocks: int,
    outputs: Attended,
    settings: AttentionSettings,
    interpret: bool,
) -> Program:
    body = functools.partial(_attend_older, settings, group, blocks)
    return triton_kernel(body, [blocks], outputs, "jspec_packed_attention_older", interpret)


def _attend_older(
    settings: AttentionSettings,
    group: int,
    blocks: int,
    index: Sequence[Array],
    given: Older,
    attended: Attended,
) -> None:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import triton

    (block,), (outputs, log_totals) = index, attended
    _, heads, _, size = given.keys.shape
    columns, places = min(size, MAX_COLUMNS), lax.iota(jnp.int32, BLOCK)
    grid = given.pieces.shape[0], heads, size // columns

    def do_job(turn: Array, _: None) -> None:
        place, head, part = unravel(block + turn * blocks, grid)
        piece, own_columns = Piece.at(given.pieces, place), pl.ds(part * columns, columns)
        tile = pl.ds(piece.first_token * group, BLOCK)
        starts, stops = given.starts[tile], given.stops[tile]

        def absorb_page(column: Array, softmax: RunningSoftmax) -> RunningSoftmax:
            page, slots = given.table[piece.row, column], column * BLOCK + places
            products = multiply_keys_on_triton(
                lambda span: given.queries[head, tile, span],
                lambda span: given.keys[page, head, :, span],
                size,
            )
            visible = (slots[None] >= starts[:, None]) & (slots[None] < stops[:, None])
            is_seen = (slots >= piece.start) & (slots < piece.stop)
            values = given.values[page, head, :, own_columns]
            values = jnp.where(is_seen[:, None], values, jnp.zeros_like(values))
            exponents = settings.exponents(products, visible)
            return softmax.absorb(exponents, functools.partial(add_values_on_triton, values))

        empty = RunningSoftmax.empty(BLOCK, columns)
        softmax = lax.fori_loop(piece.first_page, piece.end_page, absorb_page, empty)
        output, log_total = softmax.result()
        is_own = places < (piece.end_token - piece.first_token) * group
        triton.store(outputs.at[piece.span, head, tile, own_columns], output, mask=is_own[:, None])

        @pl.when(part == 0)
        def store_log_totals() -> None:
            log_totals[piece.span, piece.first_token, head] = log_total

    jobs = given.piece_count[0] * (grid[1] * grid[2])
    turns = lax.div(jobs - block + (blocks - 1), jnp.int32(blocks))
    lax.fori_loop(jnp.int32(0), turns, do_job, None)


def recent_key_heads(heads: int, group: int) -> int:
    return 1


def recent(
    given: Recent, group: int, outputs: Attended, settings: AttentionSettings, interpret: bool
) -> Program:
    grid = len(given.counts), given.keys.shape[1]
    body = functools.partial(_attend_recent, settings, group)
    return triton_kernel(body, grid, outputs, "jspec_packed_attention_recent", interpret)


def _attend_recent(
    settings: AttentionSettings,
    group: int,
    index: Sequence[Array],
    given: Recent,
    attended: Attended,
) -> None:
    """One token's queries for one key head."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import triton

    (token, head), (outputs, log_totals) = index, attended
    (_, heads, _, size), count = given.keys.shape, given.counts[token]
    rows = max(pl.next_power_of_2(group), _LEAST_QUERIES)

    @pl.when(count > 0)
    def attend() -> None:
        queries = given.queries[pl.ds((token * heads + head) * group, rows)]

        def absorb_block(step: Array, softmax: RunningSoftmax) -> RunningSoftmax:
            distances = step * _RECENT_BLOCK + lax.iota(jnp.int32, _RECENT_BLOCK)
            seen = jnp.minimum(distances, count - 1)
            pages, offsets = given.pages[token, seen], given.offsets[token, seen]
            place = pages[:, None], head, offsets[:, None], lax.iota(jnp.int32, size)[None]
            keys, values = given.keys[place], given.values[place]
            products = jnp.dot(queries, keys.T, preferred_element_type=jnp.float32)
            exponents = settings.exponents(products, (distances < count)[None])
            return softmax.absorb(exponents, functools.partial(add_values_on_triton, values))

        steps = lax.div(count + (_RECENT_BLOCK - 1), jnp.int32(_RECENT_BLOCK))
        softmax = lax.fori_loop(jnp.int32(0), steps, absorb_block, RunningSoftmax.empty(rows, size))
        output, log_totals[token, head, :rows] = softmax.result()
        is_own = lax.iota(jnp.int32, rows) < group
        triton.store(outputs.at[token, head, :rows, :size], output, mask=is_own[:, None])
