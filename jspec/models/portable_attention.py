"""Tree attention in jnp, for any device and type. It makes no copy of the cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec import _control, _device
from jspec.pallas.attention import Operands, Settings

CHUNK = 128  # slots


class _Softmax(NamedTuple):
    """Attention over the keys so far, not yet normalised."""

    peak: Array  # [B, H, Q, 1]
    total: Array  # [B, H, Q, 1]
    output: Array  # [B, H, Q, D]

    def extend(self, scores: Array) -> tuple["_Softmax", Array]:
        """Takes in more scores. Returns their weights too, for the caller to add the values."""
        peak = lax.stop_gradient(jnp.maximum(self.peak, scores.max(-1, keepdims=True)))
        weights, decay = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        total = self.total * decay + weights.sum(-1, keepdims=True)
        return _Softmax(peak, total, self.output * decay), weights

    def add(self, weights: Array, values: Array) -> "_Softmax":
        return self._replace(output=self.output + _mix(weights, values))

    def result(self, like: Array) -> Array:
        return (self.output / jnp.where(self.total == 0, 1, self.total)).astype(like.dtype)


def attend_tree(
    queries: Array, keys: Array, values: Array, visible: Array, settings: Settings
) -> Array:
    """With no cache. Differentiable."""
    return _over_tree(queries, keys, values, visible, settings).result(queries)


def attend(operands: Operands, settings: Settings, short: bool) -> Array:
    """[B, H, Q, D]. A `short` pass is one that a wait for the host in each layer would slow."""
    softmax = _over_tree(*operands[:4], settings)
    capacity = operands.keys.shape[settings.slot_axis]
    if capacity <= CHUNK:
        softmax = _over_span(softmax, operands, settings, 0, capacity)
    elif short and not _device.plan().cheap_loops and capacity % CHUNK == 0:
        softmax = _over_all_chunks(softmax, operands, settings)
    else:
        softmax = _over_filled_chunks(softmax, operands, settings)
    return softmax.result(operands.queries)


def read(leaf: Array, slots: Array, settings: Settings) -> Array:
    """[B, H, M, D] at each row's `slots` ([B, M]) of a cache leaf."""
    return _pick(_heads_first(leaf, settings), slots)


def _pick(array: Array, index: Array) -> Array:
    """`array[b, :, index[b]]`. Each head has its own index, or a TPU would lay `array` out anew."""
    by_head = jnp.broadcast_to(index[:, None], (*array.shape[:2], *index.shape[1:]))
    return jax.vmap(jax.vmap(lambda rows, at: rows.at[at].get(mode="clip")))(array, by_head)


def _heads_first(leaf: Array, settings: Settings) -> Array:
    return leaf.swapaxes(settings.slot_axis, 2)


def _scores(queries: Array, keys: Array, visible: Array, settings: Settings) -> Array:
    if _device.plan().weights_left:
        products = jnp.einsum("bhsd,bhqd->bhsq", keys, queries, preferred_element_type=jnp.float32)
        products = lax.optimization_barrier(products).swapaxes(2, 3)
    else:
        products = jnp.einsum("bhqd,bhsd->bhqs", queries, keys, preferred_element_type=jnp.float32)
    return jnp.where(visible[:, None], settings.scores(products), -jnp.inf)


def _mix(weights: Array, values: Array) -> Array:
    return jnp.matmul(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)


def _over_tree(
    queries: Array, keys: Array, values: Array, visible: Array, settings: Settings
) -> _Softmax:
    zeros = jnp.zeros(queries.shape, jnp.float32)
    nothing = _Softmax(zeros[..., :1] + jnp.finfo(jnp.float32).min, zeros[..., :1], zeros)
    softmax, weights = nothing.extend(_scores(queries, keys, visible, settings))
    return softmax.add(weights, values)


def _visible(operands: Operands, slots: Array) -> Array:
    """[B, Q, M] which of `slots` ([M]) are filled and inside each query's window."""
    slots = slots[None, None]
    return (slots >= operands.first_slots[..., None]) & (slots < operands.lengths[:, None, None])


def _over_span(
    softmax: _Softmax, operands: Operands, settings: Settings, start: Array | int, size: int
) -> _Softmax:
    """A span that would pass the cache's end moves back, and hides the slots that it gains."""
    first = jnp.minimum(start, operands.keys.shape[settings.slot_axis] - size)
    keys, values = (
        _heads_first(lax.dynamic_slice_in_dim(leaf, first, size, settings.slot_axis), settings)
        for leaf in (operands.keys, operands.values)
    )
    slots = first + jnp.arange(size)
    visible = _visible(operands, slots) & (slots >= start)[None, None]
    softmax, weights = softmax.extend(_scores(operands.queries, keys, visible, settings))
    filled = slots[None] < operands.lengths[:, None]
    return softmax.add(weights, jnp.where(filled[:, None, :, None], values, 0))


def _over_filled_chunks(softmax: _Softmax, operands: Operands, settings: Settings) -> _Softmax:
    """Loops from the earliest window's start to the longest row's end."""
    start = operands.first_slots.min()

    def over_chunk(index: Array, softmax: _Softmax) -> _Softmax:
        return _over_span(softmax, operands, settings, start + index * CHUNK, CHUNK)

    chunks = (operands.lengths.max() - start + CHUNK - 1) // CHUNK
    return _control.fori_loop(chunks, over_chunk, softmax)


def _over_all_chunks(softmax: _Softmax, operands: Operands, settings: Settings) -> _Softmax:
    """Reads the whole capacity, with no loop.

    Clearing the stale values would copy the cache. So each chunk has a product of its own, only
    those of full chunks count, and the chunk in which a row ends is read again and cleared.
    """
    keys, values = (_heads_first(leaf, settings) for leaf in (operands.keys, operands.values))
    batch, heads, capacity, size = values.shape
    visible = _visible(operands, jnp.arange(capacity))
    softmax, weights = softmax.extend(_scores(operands.queries, keys, visible, settings))

    chunks, (full_chunks, left) = capacity // CHUNK, jnp.divmod(operands.lengths, CHUNK)
    weights = weights.reshape(batch, heads, -1, chunks, CHUNK).swapaxes(2, 3)
    values = values.reshape(batch, heads, chunks, CHUNK, size)
    is_full = (jnp.arange(chunks)[None] < full_chunks[:, None])[:, None, :, None, None]
    output = softmax.output + jnp.where(is_full, _mix(weights, values), 0).sum(2)

    is_filled = (jnp.arange(CHUNK)[None] < left[:, None])[:, None, :, None]
    last_values = jnp.where(is_filled, _pick(values, full_chunks), 0)
    return softmax._replace(output=output).add(_pick(weights, full_chunks), last_values)
