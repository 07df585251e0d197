"""Attention for a packed pass on a GPU, in three launches: older keys, recent ones, their merge.

A query's row of a tensor-core product depends on no other row. Its keys come in an order that
only its position decides, and so do its partial results. So its bits are the same in any pass.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal._operands import Pass, Scoring
from jspec._internal._types import Carry, Ref
from jspec.pallas import online_softmax, packed_on_hopper, packed_on_triton
from jspec.pallas.launch import (
    LANES,
    RESIDENT_BLOCKS,
    call_kernel,
    mosaic_kernel,
    split_by_key_head,
    triton_kernel,
)
from jspec.pallas.online_softmax import BLOCK, Attended
from jspec.pallas.packed_gpu_work import Older, Partials, Recent, list_pieces

_INTERPRETED_BLOCKS = 3  # an interpreter takes them in turn, and an idle one costs as much
_MERGED_HEADS = 8  # at most, in one block of threads
_MERGED_SPANS = 4  # at a time, so that their loads overlap


def covers(given: Pass) -> bool:
    """Whether the kernels are written for these types and sizes."""
    return (
        online_softmax.takes(given.queries, given.keys, given.values)
        and given.keys.shape[2] == BLOCK
        and given.group <= BLOCK
    )


def attend(given: Pass, scoring: Scoring, interpret: bool, on_triton: bool) -> Array:
    """[T, H * G, D], with zeros for padding."""
    return split_by_key_head(lambda own: _attend(own, scoring, interpret, on_triton), given)


def _attend(given: Pass, scoring: Scoring, interpret: bool, on_triton: bool) -> Array:
    (tokens, heads, size), group = given.queries.shape, given.group
    kernels = packed_on_triton if on_triton else packed_on_hopper
    columns = max(size, LANES)  # the merge's vectors hold one for each thread at least
    older, partials = older_operands(given, scoring.window)
    recent, settings = _recent_operands(given, scoring.window), scoring.settings

    def floats(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    spans, key_heads = len(partials.first_tokens), len(older.queries)
    shapes = Attended(
        floats(spans, *older.queries.shape[:2], columns), floats(spans, tokens, key_heads, BLOCK)
    )
    blocks = _INTERPRETED_BLOCKS if interpret else RESIDENT_BLOCKS
    of_older = call_kernel(kernels.older(older, group, blocks, shapes, settings, interpret), older)

    tiles = key_heads // kernels.recent_key_heads(key_heads, group)
    shapes = Attended(floats(tokens, tiles, BLOCK, columns), floats(tokens, tiles, BLOCK))
    of_recent = call_kernel(kernels.recent(recent, group, shapes, settings, interpret), recent)

    merged = max(count for count in range(1, _MERGED_HEADS + 1) if group % count == 0)
    merge = (triton_kernel if on_triton else mosaic_kernel)(
        functools.partial(_merge, merged),
        (tokens, key_heads, group // merged),
        jax.ShapeDtypeStruct((tokens, heads, columns), given.queries.dtype),
        "jspec_packed_attention_merge",
        interpret,
    )
    return call_kernel(merge, of_older, of_recent, recent.counts, partials)[..., :size]


def _with_spare_tile(array: Array, axis: int = 0) -> Array:
    """A tile may start at any query."""
    return jnp.pad(array, [(0, BLOCK * (axis == own)) for own in range(array.ndim)])


def older_operands(given: Pass, window: int | None) -> tuple[Older, Partials]:
    (tokens, _, size), group = given.queries.shape, given.group
    starts, stops = given.older_slots(window)
    rows = jnp.clip(given.rows, 0, len(given.table) - 1)
    pieces, count, partials = list_pieces(given.table, rows, starts, stops, BLOCK // group)
    by_head = given.queries.reshape(tokens, -1, group, size).swapaxes(0, 1)
    queries = _with_spare_tile(lax.collapse(by_head, 1, 3), axis=1)
    starts, stops = (_with_spare_tile(limits.repeat(group)) for limits in (starts, stops))
    older = Older(queries, given.keys, given.values, given.table, starts, stops, pieces, count)
    return older, partials


def _recent_operands(given: Pass, window: int | None) -> Recent:
    slots, counts = given.recent[:, :window], given.recent_counts(window)
    pages = given.table.at[given.rows[:, None], slots // BLOCK].get(mode="clip")
    queries = _with_spare_tile(lax.collapse(given.queries, 0, 2))
    return Recent(queries, given.keys, given.values, pages, slots % BLOCK, counts)


def _merge(
    merged: int,
    index: Sequence[Array],
    older: Attended,
    recent: Attended,
    counts: Ref,
    partials: Partials,
    outputs: Ref,
) -> None:
    """For `merged` of a token's heads: the recent result, then each span's in ascending order."""
    from jax.experimental import pallas as pl

    token, key_head, part = index
    heads, columns = outputs.shape[1:]
    group = heads // older.outputs.shape[1]
    tile_heads = jnp.int32(heads // recent.outputs.shape[1])
    members = [part * merged + place for place in range(merged)]  # of the key head's group
    first_span, end_span = partials.first_spans[token], partials.end_spans[token]

    def of_recent(member: Array) -> Carry:
        head = key_head * group + member
        place = token, lax.div(head, tile_heads), lax.rem(head, tile_heads)
        return recent.log_totals[place], jnp.float32(1), recent.outputs[place]

    def of_span(span: Array, member: Array) -> tuple[Array, Array]:
        """Past the last span, that one again with no weight."""
        there = jnp.minimum(span, end_span - 1)
        first = partials.first_tokens[there, token]
        log_total = older.log_totals[there, first, key_head, (token - first) * group + member]
        output = older.outputs[there, key_head, token * group + member]
        return jnp.where(span < end_span, log_total, -jnp.inf), output

    def absorb(step: Array, running: Carry) -> Carry:
        spans = [first_span + step * _MERGED_SPANS + place for place in range(_MERGED_SPANS)]
        loaded = [[of_span(span, member) for span in spans] for member in members]
        return list(map(_add_partials, running, loaded))

    @pl.when(counts[token] > 0)
    def merge() -> None:
        steps = lax.div(end_span - first_span + (_MERGED_SPANS - 1), jnp.int32(_MERGED_SPANS))
        results = lax.fori_loop(jnp.int32(0), steps, absorb, list(map(of_recent, members)))
        for member, (_, total, output) in zip(members, results, strict=True):
            outputs[token, key_head * group + member] = (output / total).astype(outputs.dtype)

    @pl.when(counts[token] == 0)
    def clear() -> None:
        for member in members:
            outputs[token, key_head * group + member] = jnp.zeros(columns, outputs.dtype)


def _add_partials(running: Carry, partials: Sequence[tuple[Array, Array]]) -> Carry:
    peak, total, output = running
    new_peak = functools.reduce(jnp.maximum, (log_total for log_total, _ in partials), peak)
    decay = jnp.exp2(peak - new_peak)
    total, output = total * decay, output * decay
    for log_total, partial in partials:
        weight = jnp.exp2(log_total - new_peak)
        total, output = total + weight, output + weight * partial
    return new_peak, total, output
