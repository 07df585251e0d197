"""Bookkeeping of the pool that maps each request's positions to cache slots.

`req_to_token` is [R, pool_len], and request b's row is `req_to_token[req_pool_indices[b]]`.
These ops are a gather or a scatter each, and run as jnp whatever the `backend`.
"""

import jax.numpy as jnp
from jax import Array

from jspec._internal import _checks
from jspec._internal._checks import Numbers
from jspec.pallas.backends import resolve
from jspec.sgl import arguments


def assign_req_to_token_pool(
    req_pool_indices: Numbers,
    req_to_token: Numbers,
    start_offset: Numbers,
    end_offset: Numbers,
    out_cache_loc: Numbers,
    pool_len: int,
    *,
    backend: str = "auto",
) -> Array:
    """Each request's `row[start:end]` takes the next entries of the flat `out_cache_loc`.

    The indices and offsets are [B]. Returns `req_to_token`, [R, pool_len].
    """
    rows, pool = _pool(req_pool_indices, req_to_token, pool_len, backend)
    slots = arguments.buffer("out_cache_loc", out_cache_loc, (None,))
    return arguments.write(pool, _spans(rows, start_offset, end_offset, pool_len, slots), slots)


def assign_extend_cache_locs(
    req_pool_indices: Numbers,
    req_to_token: Numbers,
    start_offset: Numbers,
    end_offset: Numbers,
    out_cache_loc: Numbers,
    pool_len: int,
    *,
    backend: str = "auto",
) -> Array:
    """Every request's `row[start:end]`, joined, goes to the front of the flat `out_cache_loc`.

    The indices and offsets are [B]. Returns `out_cache_loc`.
    """
    rows, pool = _pool(req_pool_indices, req_to_token, pool_len, backend)
    slots = arguments.buffer("out_cache_loc", out_cache_loc, (None,))
    return arguments.read(pool, _spans(rows, start_offset, end_offset, pool_len, slots), slots)


def assign_draft_cache_locs_contiguous(
    req_pool_indices: Numbers,
    req_to_token: Numbers,
    seq_lens: Numbers,
    out_cache_loc: Numbers,
    pool_len: int,
    topk: int,
    num_steps: int,
    *,
    backend: str = "auto",
) -> Array:
    """Each request's `topk * num_steps` entries from `seq_lens[b]` on.

    The indices and lengths are [B]. Returns `out_cache_loc`, [B * topk * num_steps].
    """
    rows, pool = _pool(req_pool_indices, req_to_token, pool_len, backend)
    lengths, count = _draft_span(rows, seq_lens, topk, num_steps, pool_len)
    slots = arguments.buffer("out_cache_loc", out_cache_loc, (len(rows) * count,))
    columns = lengths[:, None] + jnp.arange(count)[None]
    return arguments.read(pool, (rows[:, None], columns), slots.reshape(columns.shape)).ravel()


def build_draft_decode_metadata(
    req_to_token: Numbers,
    req_pool_indices: Numbers,
    seq_lens: Numbers,
    topk: int,
    num_steps: int,
    pool_len: int,
    *,
    backend: str = "auto",
) -> Array:
    """[B * topk, pool_len] the slots that each branch attends to.

    Line `b * topk + j` is the request's `row[:seq_lens[b]]`, then branch j's `num_steps` entries,
    then zeros. The indices and lengths are [B].
    """
    rows, pool = _pool(req_pool_indices, req_to_token, pool_len, backend)
    lengths = _draft_span(rows, seq_lens, topk, num_steps, pool_len)[0][:, None, None]
    column, branch = jnp.arange(pool_len)[None, None], jnp.arange(topk)[None, :, None]
    drafted = jnp.where(column < lengths + num_steps, column + branch * num_steps, -1)
    columns = jnp.where(column < lengths, column, drafted)
    lines = arguments.read(pool, (rows[:, None, None], columns), jnp.zeros((), pool.dtype))
    return lines.reshape(-1, pool_len)


def _pool(
    indices: Numbers, req_to_token: Numbers, pool_len: int, backend: str
) -> tuple[Array, Array]:
    resolve(backend)
    pool = arguments.buffer("req_to_token", req_to_token, (None, None))
    if _checks.count("pool_len", pool_len) != pool.shape[1]:
        raise ValueError(f"pool_len must be req_to_token's width, {pool.shape[1]}; got {pool_len}")
    return arguments.indices("req_pool_indices", indices, (None,), 0, len(pool) - 1), pool


def _spans(
    rows: Array, start: Numbers, end: Numbers, pool_len: int, slots: Array
) -> tuple[Array, Array]:
    """The pool's row and column for each of `slots`; row -1 after the last span."""
    start = arguments.indices("start_offset", start, rows.shape, 0, pool_len)
    end = arguments.indices("end_offset", end, rows.shape, 0, pool_len)
    _checks.require("end_offset - start_offset", end - start, lambda n: n >= 0, "at least 0")
    lengths = jnp.clip(end - start, 0, pool_len)
    arguments.at_most("the entries that out_cache_loc must hold", lengths.sum(), len(slots))
    entry, ends = jnp.arange(len(slots), dtype=jnp.int32), lengths.cumsum()
    request = jnp.searchsorted(ends, entry, side="right")
    shift = arguments.read(start - (ends - lengths), request, jnp.int32(0))
    return arguments.read(rows, request, jnp.int32(-1)), entry + shift


def _draft_span(
    rows: Array, seq_lens: Numbers, topk: int, num_steps: int, pool_len: int
) -> tuple[Array, int]:
    count = _checks.count("topk", topk) * _checks.count("num_steps", num_steps, 0)
    return arguments.indices("seq_lens", seq_lens, rows.shape, 0, pool_len - count), count
