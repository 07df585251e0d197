"""Bookkeeping after verification. These ops run as jnp whatever the `backend`."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal import _checks
from jspec._internal._checks import Numbers
from jspec.pallas.backends import resolve
from jspec.sgl import arguments


def fill_bonus_tokens(
    accept_tokens: Numbers,
    accept_lens: Numbers,
    bonus_tokens: Numbers,
    accept_stride: int,
    *,
    backend: str = "auto",
) -> Array:
    """Each request's last accepted token. Returns `bonus_tokens`, [B].

    `accept_tokens` is [B, accept_stride], or that flat. `accept_lens` ([B]) counts the bonus token.
    """
    resolve(backend)
    stride = _checks.count("accept_stride", accept_stride)
    lengths = arguments.indices("accept_lens", accept_lens, (None,), 1, stride)
    batch = len(lengths)
    shape = (batch, stride) if np.ndim(accept_tokens) == 2 else (batch * stride,)
    tokens = arguments.buffer("accept_tokens", accept_tokens, shape).reshape(batch, stride)
    old = arguments.buffer("bonus_tokens", bonus_tokens, (batch,))
    return arguments.read(tokens, (jnp.arange(batch), lengths - 1), old)


def fill_accept_out_cache_loc(
    accept_index: Numbers,
    out_cache_loc: Numbers,
    accept_out_cache_loc: Numbers,
    *,
    backend: str = "auto",
) -> Array:
    """Moves the slots of the accepted nodes, in order, to the front of `accept_out_cache_loc`.

    `accept_index` is [B, S], or that flat, with -1 for no node. The other two are flat.
    """
    resolve(backend)
    slots = arguments.buffer("out_cache_loc", out_cache_loc, (None,))
    old = arguments.buffer("accept_out_cache_loc", accept_out_cache_loc, (None,))
    shape = (None, None) if np.ndim(accept_index) == 2 else (None,)
    places = arguments.indices("accept_index", accept_index, shape, -1, len(slots) - 1).ravel()
    accepted = places != -1
    arguments.at_most("the entries that accept_out_cache_loc must hold", accepted.sum(), len(old))
    valid = (places >= 0) & (places < len(slots))
    kept = arguments.read(slots, places, jnp.zeros((), old.dtype))
    return arguments.write(old, jnp.where(valid, accepted.cumsum() - 1, -1), kept)


def rotate_input_ids(
    input_ids: Numbers,
    extend_start_loc: Numbers,
    extend_seq_lens: Numbers,
    topk_index: Numbers,
    select_index: Numbers | None = None,
    *,
    backend: str = "auto",
) -> Array:
    """Shifts each request's segment of the flat `input_ids` left by one, and writes a new token.

    `topk_index[b]` goes to the segment's last place, or to `select_index[b]` inside it. All but
    `input_ids` are [B]. An empty segment is skipped. Returns `input_ids`.
    """
    resolve(backend)
    ids = arguments.buffer("input_ids", input_ids, (None,))
    starts = arguments.indices("extend_start_loc", extend_start_loc, (None,), 0, len(ids))
    lengths = arguments.indices("extend_seq_lens", extend_seq_lens, starts.shape, 0)
    arguments.at_most("extend_start_loc + extend_seq_lens", starts + lengths, len(ids))
    shape = (len(starts), 1) if np.ndim(topk_index) == 2 else starts.shape
    tokens = arguments.buffer("topk_index", topk_index, shape).ravel()

    usable = (lengths > 0) & (starts >= 0) & (lengths <= len(ids) - starts)
    places = last = starts + lengths - 1
    if select_index is not None:
        places = arguments.indices("select_index", select_index, starts.shape)
        outside = jnp.where(usable, places - jnp.clip(places, starts, last), 0)
        _checks.require("select_index's distance from its segment", outside, lambda n: n == 0, "0")
    edges = jnp.zeros(len(ids) + 1, jnp.int32)
    edges = edges.at[starts].add(usable.astype(jnp.int32)).at[last].add(-usable.astype(jnp.int32))
    shifted = jnp.where(edges.cumsum()[:-1] > 0, jnp.roll(ids, -1), ids)
    inside = usable & (places >= starts) & (places <= last)
    return arguments.write(shifted, jnp.where(inside, places, -1), tokens)
