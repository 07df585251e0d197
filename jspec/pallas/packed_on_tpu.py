"""Attention for a packed pass on a TPU: one kernel, which copies the pages in use from the pool.

A step of its grid takes a tile of tokens and some key heads. It keeps their running softmax, which
takes each token's recent positions and then its older blocks in ascending order. A query's row of
a product depends on no other row, and a hidden block changes no bit. So its bits are the same in
any pass.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _mesh
from jspec._internal._operands import NO_PEAK, Pass, Scoring
from jspec._internal._types import Carry, Ref
from jspec.pallas import packed_tpu_work
from jspec.pallas.launch import split_by_key_head, tpu_interpreter
from jspec.pallas.packed_tpu_work import (
    BLOCK_PAGES,
    BLOCK_SLOTS,
    PAGE_SLOTS,
    Fetches,
    TileWork,
    tile_tokens,
)

_LANES, _SUBLANES = 128, 16  # of a register of bfloat16
# These keep a step inside the 16 MiB of vector memory and the 1 MiB of scalar memory of a TPU v4.
_MOST_SLOT_BYTES = 2048  # of one slot's keys, for all of a step's heads
_MOST_QUERIES = 256  # of a tile, for one key head
_MOST_TABLE_ENTRIES = 2**16  # of a tile


class _TileInputs(NamedTuple):
    """A step's part of the operands: n tokens, and h key heads with Q = n * G queries each."""

    pages: Ref  # [n, width], in scalar memory
    queries: Ref  # [h, Q, D]
    starts: Ref  # [Q, 1] of the older slots that each query sees
    stops: Ref  # [Q, 1]
    recent_columns: Ref  # [n, W, 1] each token's recent slots
    recent_rows: Ref  # [n, 1, W] the same, which saves a transpose
    pools: tuple[Ref, Ref]  # the keys and the values, where they lie


class _TileScratch(NamedTuple):
    blocks: tuple[Ref, Ref]  # [2, 8, h, 64, D] of keys and values: one in use, and one on its way
    arrivals: Ref  # [2, 2] the semaphores of those copies
    recent: tuple[Ref, Ref]  # [h, W, D] one token's keys and values, nearest first
    peaks: Ref  # [h, Q, 1] the highest score so far
    totals: Ref  # [h, Q, 1] of the weights
    sums: Ref  # [h, Q, D] of the weighted values


class _BlockVisit(NamedTuple):
    """The slots from `start` up to `stop` of a token's row, which lie in one block."""

    token: Array
    start: Array
    stop: Array
    stage: Array  # which of the two buffers takes them

    @classmethod
    def at(cls, fetches: Fetches, token: Array, start: Array, stage: Array) -> "_BlockVisit":
        end_of_block = start - lax.rem(start, BLOCK_SLOTS) + BLOCK_SLOTS
        return cls(token, start, jnp.minimum(fetches.stops[token], end_of_block), stage)

    def following(self, fetches: Fetches) -> "_BlockVisit":
        goes_on = self.stop < fetches.stops[self.token]
        token = jnp.where(goes_on, self.token, fetches.upcoming[self.token + 1])
        start = jnp.where(goes_on, self.stop, fetches.starts[token])
        return self.at(fetches, token, start, 1 - self.stage)

    def for_each_page(self, use: Callable[[Array], None]) -> None:
        """`use` takes the page's column in the table."""
        first, end = lax.div(self.start, PAGE_SLOTS), lax.div(self.stop - 1, PAGE_SLOTS) + 1
        lax.fori_loop(first, end, lambda column, _: use(column), None)

    def slots(self, shape: tuple[int, int], axis: int) -> Array:
        """All those of the block, along `axis`."""
        return self.start - lax.rem(self.start, BLOCK_SLOTS) + _iota(shape, axis)


def covers(given: Pass) -> bool:
    """A head must fill whole registers, or a page couldn't be copied as it lies in the pool."""
    (_, _, page_size, size), tokens = given.keys.shape, tile_tokens(given.group)
    types = {array.dtype.name for array in (given.queries, given.keys, given.values)}
    return (
        types <= {"bfloat16", "float32"}
        and page_size == PAGE_SLOTS
        and size % _LANES == 0
        and size * given.keys.dtype.itemsize <= _MOST_SLOT_BYTES
        and tokens * given.group <= _MOST_QUERIES
        and tokens * given.table.shape[1] <= _MOST_TABLE_ENTRIES
    )


def attend(given: Pass, scoring: Scoring, interpret: bool) -> Array:
    """[T, H * G, D], with zeros for padding."""
    if interpret and (mesh := _mesh.mesh_of(given)) and mesh.size >= jax.device_count():
        # Each device blocks a thread of the CPU's runtime, whose copies then wait for a free one.
        raise ValueError(
            'backend="interpret-tpu" can hang on a mesh of all the devices: leave one out, or '
            "raise jax_num_cpu_devices"
        )
    attend_tiles = functools.partial(_attend, scoring=scoring, interpret=interpret)
    return split_by_key_head(attend_tiles, packed_tpu_work.whole_tiles(given))[: len(given.rows)]


def _heads_in_a_step(pool: Array) -> int:
    _, heads, _, size = pool.shape
    most = _MOST_SLOT_BYTES // (size * pool.dtype.itemsize)
    return max(count for count in range(1, most + 1) if heads % count == 0)


def _attend(given: Pass, scoring: Scoring, interpret: bool) -> Array:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    (_, heads, _, size), group = given.keys.shape, given.group
    pages, own_heads = packed_tpu_work.tile_pages(given), _heads_in_a_step(given.keys)
    (tiles, tokens, _), queries = pages.shape, tile_tokens(group) * group
    recent = pl.cdiv(given.recent.shape[1], _SUBLANES) * _SUBLANES
    slots = packed_tpu_work.recent_slots(given, scoring.window, recent).reshape(tiles, tokens, -1)
    starts, stops = given.older_slots(scoring.window)
    by_tile = given.queries.reshape(tiles, tokens, heads, group, size)
    by_head = lax.collapse(by_tile.swapaxes(1, 2), 2, 4)
    inputs = _TileInputs(
        pages=pages,
        queries=by_head,
        starts=starts.repeat(group).reshape(tiles, queries, 1),
        stops=stops.repeat(group).reshape(tiles, queries, 1),
        recent_columns=slots[:, :, :, None],
        recent_rows=slots[:, :, None, :],
        pools=(given.keys, given.values),
    )

    def of_tile(array: Array, memory: Any = None) -> pl.BlockSpec:
        rest = (0,) * (array.ndim - 1)
        shape = None, *array.shape[1:]
        return pl.BlockSpec(shape, lambda tile, *_: (tile, *rest), memory_space=memory)

    def floats(*shape: int) -> Any:
        return pltpu.VMEM((own_heads, *shape), jnp.float32)

    of_heads = pl.BlockSpec((None, own_heads, queries, size), lambda *step: (*step[:2], 0, 0))
    specs = _TileInputs(
        pages=of_tile(pages, pltpu.SMEM),
        queries=of_heads,
        starts=of_tile(inputs.starts),
        stops=of_tile(inputs.stops),
        recent_columns=of_tile(inputs.recent_columns),
        recent_rows=of_tile(inputs.recent_rows),
        pools=(pl.BlockSpec(memory_space=pl.ANY),) * 2,
    )
    scratch = _TileScratch(
        blocks=(pltpu.VMEM((2, BLOCK_PAGES, own_heads, PAGE_SLOTS, size), given.keys.dtype),) * 2,
        arrivals=pltpu.SemaphoreType.DMA((2, 2)),
        recent=(floats(recent, size),) * 2,
        peaks=floats(queries, 1),
        totals=floats(queries, 1),
        sums=floats(queries, size),
    )
    output = pl.pallas_call(
        functools.partial(_attend_tile, scoring),
        jax.ShapeDtypeStruct(by_head.shape, by_head.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(tiles, heads // own_heads),
            in_specs=[specs],
            out_specs=of_heads,
            scratch_shapes=[scratch],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        interpret=tpu_interpreter() if interpret else False,
        name="jspec_packed_attention_tpu",
    )(packed_tpu_work.list_work(given, scoring.window), inputs)
    return output.reshape(tiles, heads, tokens, -1).swapaxes(1, 2).reshape(given.queries.shape)


def _attend_tile(
    scoring: Scoring, work: TileWork, inputs: _TileInputs, output: Ref, scratch: _TileScratch
) -> None:
    from jax.experimental import pallas as pl

    scratch.peaks[...] = jnp.full(scratch.peaks.shape, NO_PEAK, jnp.float32)
    scratch.totals[...] = jnp.zeros(scratch.totals.shape, jnp.float32)
    scratch.sums[...] = jnp.zeros(scratch.sums.shape, jnp.float32)
    first_token, first_head = pl.program_id(0) * len(inputs.pages), pl.program_id(1) * len(output)
    step = _GridStep(scoring, work, inputs, scratch, first_token, first_head)
    step.visit_blocks(work.recent, step.attend_recent)
    step.visit_blocks(work.older, step.attend_older)
    for head in range(len(output)):
        total = scratch.totals[head]
        output[head] = (scratch.sums[head] / jnp.where(total == 0, 1.0, total)).astype(output.dtype)


class _GridStep(NamedTuple):
    scoring: Scoring
    work: TileWork
    inputs: _TileInputs
    scratch: _TileScratch
    first_token: Array
    first_head: Array

    def visit_blocks(self, fetches: Fetches, use: Callable[[_BlockVisit], None]) -> None:
        """Uses each block that the tile's tokens fetch, while the next is on its way."""
        from jax.experimental import pallas as pl

        def is_in_tile(visit: _BlockVisit) -> Array:
            return visit.token < self.first_token + len(self.inputs.pages)

        def start_copies(visit: _BlockVisit) -> None:
            pl.when(is_in_tile(visit))(lambda: self._each_copy(visit, lambda copy: copy.start()))

        def take_turn(visit: _BlockVisit) -> Carry:
            following = visit.following(fetches)
            start_copies(following)
            self._each_copy(visit, lambda copy: copy.wait())
            use(visit)
            return following

        token = fetches.upcoming[self.first_token]
        first = _BlockVisit.at(fetches, token, fetches.starts[token], jnp.int32(0))
        start_copies(first)
        lax.while_loop(is_in_tile, take_turn, first)

    def _each_copy(self, visit: _BlockVisit, act: Callable[[Any], None]) -> None:
        from jax.experimental import pallas as pl
        from jax.experimental.pallas import tpu as pltpu

        heads = pl.ds(self.first_head, len(self.inputs.queries))

        def of_page(column: Array) -> None:
            page = self.inputs.pages[visit.token - self.first_token, column]
            for kind, pool in enumerate(self.inputs.pools):
                target = self.scratch.blocks[kind].at[visit.stage, lax.rem(column, BLOCK_PAGES)]
                arrival = self.scratch.arrivals.at[kind, visit.stage]
                act(pltpu.make_async_copy(pool.at[page, heads], target, arrival))

        visit.for_each_page(of_page)

    def attend_recent(self, visit: _BlockVisit) -> None:
        """Picks out a token's recent slots, and attends to them once it has them all."""
        from jax.experimental import pallas as pl

        visit.for_each_page(functools.partial(self._pick_recent, visit))

        @pl.when(visit.stop == self.work.recent.stops[visit.token])
        def attend() -> None:
            keys, values = self.scratch.recent
            shape = self.inputs.queries.shape[1], keys.shape[1]
            visible = self._queries_of(visit.token, visit.token + 1, shape)
            visible &= _iota(shape, 1) < self.work.recent_counts[visit.token]
            for head in range(len(keys)):
                self._absorb(head, keys[head], values[head], visible)

    def _pick_recent(self, visit: _BlockVisit, column: Array) -> None:
        """A copy can't address one slot of 16-bit floats. A product with zeros and ones can."""
        place, count = visit.token - self.first_token, self.inputs.recent_columns.shape[1]
        offsets = self.inputs.recent_columns[place] - column * PAGE_SLOTS
        picks = jnp.where(offsets == _iota((count, PAGE_SLOTS), 1), 1.0, 0.0)
        across = self.inputs.recent_rows[place] - column * PAGE_SLOTS
        picked_by = jnp.where(across == _iota((PAGE_SLOTS, count), 0), 1.0, 0.0)
        size = self.inputs.queries.shape[2]
        is_picked = jnp.broadcast_to(picked_by.max(1, keepdims=True), (PAGE_SLOTS, size)) > 0
        is_found = jnp.broadcast_to(picks.max(1, keepdims=True), (count, size)) > 0
        for block, recent in zip(self.scratch.blocks, self.scratch.recent, strict=True):
            for head in range(len(recent)):
                page = _only(is_picked, block[visit.stage, lax.rem(column, BLOCK_PAGES), head])
                recent[head] = jnp.where(is_found, self._product(picks, page), recent[head])

    def attend_older(self, visit: _BlockVisit) -> None:
        """For the token that fetched the block, and for those after it that share it."""
        end_token = lax.while_loop(
            lambda token: visit.start < self.work.shared[token], lambda t: t + 1, visit.token + 1
        )
        heads, queries, size = self.inputs.queries.shape
        slots = visit.slots((queries, BLOCK_SLOTS), axis=1)
        visible = self._queries_of(visit.token, end_token, slots.shape)
        visible &= (slots >= self.inputs.starts[...]) & (slots < self.inputs.stops[...])
        slots = visit.slots((BLOCK_SLOTS, size), axis=0)
        is_fetched = (slots >= visit.start) & (slots < visit.stop)
        for head in range(heads):
            keys, values = (x[visit.stage, :, head].reshape(-1, size) for x in self.scratch.blocks)
            self._absorb(head, keys, _only(is_fetched, values), visible)

    def _queries_of(self, first_token: Array, end_token: Array, shape: tuple[int, ...]) -> Array:
        group = self.inputs.queries.shape[1] // len(self.inputs.pages)
        queries = self.first_token * group + _iota(shape, 0)
        return (queries >= first_token * group) & (queries < end_token * group)

    def _absorb(self, head: int, keys: Array, values: Array, visible: Array) -> None:
        peaks, totals, sums = self.scratch.peaks, self.scratch.totals, self.scratch.sums
        products = self._product(self.inputs.queries[head], keys, right_axis=1)
        scores = jnp.where(visible, self.scoring.settings.scores(products), -jnp.inf)
        old_peak = peaks[head]
        peaks[head] = peak = jnp.maximum(old_peak, scores.max(1, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        totals[head] = totals[head] * decay + weights.sum(1, keepdims=True)
        sums[head] = sums[head] * decay + self._product(weights, values)

    def _product(self, left: Array, right: Array, right_axis: int = 0) -> Array:
        """Of factors in the queries' type, summed in float32."""
        dtype = self.inputs.queries.dtype
        return lax.dot_general(
            left.astype(dtype),
            right.astype(dtype),
            (((1,), (right_axis,)), ((), ())),
            lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT,
            preferred_element_type=jnp.float32,
        )


def _only(mask: Array, slots: Array) -> Array:
    """Clears the rest, since 0 times NaN would be NaN. Not every TPU selects 16-bit floats."""
    return jnp.where(mask, slots.astype(jnp.float32), 0.0)


def _iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)
