"""Tree attention in jnp, for any device and type. It makes no copy of the cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _control, _device
from jspec._internal._operands import AttentionSettings, TreeOperands
from jspec.models.attention.paged import Paged

CHUNK = 128  # slots
_LARGE_TREE = 48  # keys that are worth a round of the loop to themselves


class KVBlock(NamedTuple):
    """M keys and their values, which are finite even where no query sees them."""

    keys: Array  # [B, H, M, D]
    values: Array  # [B, H, M, D]
    visible: Array  # [B, Q, M]


class OnlineSoftmax(NamedTuple):
    """Attention over the blocks so far, not yet normalised."""

    peak: Array  # [B, H, Q, 1]
    total: Array  # [B, H, Q, 1]
    output: Array  # [B, H, Q, D]

    @classmethod
    def empty(cls, queries: Array) -> "OnlineSoftmax":
        zeros = jnp.zeros(queries.shape, jnp.float32)
        return cls(zeros[..., :1] + jnp.finfo(jnp.float32).min, zeros[..., :1], zeros)

    def extend(self, scores: Array) -> tuple["OnlineSoftmax", Array]:
        """Takes in more scores. Returns their weights too, for the caller to add the values."""
        peak = lax.stop_gradient(jnp.maximum(self.peak, scores.max(-1, keepdims=True)))
        weights, decay = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        total = self.total * decay + weights.sum(-1, keepdims=True)
        return OnlineSoftmax(peak, total, self.output * decay), weights

    def absorb(
        self, queries: Array, block: KVBlock, settings: AttentionSettings
    ) -> "OnlineSoftmax":
        softmax, weights = self.extend(_scores(queries, block.keys, block.visible, settings))
        return softmax._replace(output=softmax.output + _mix(weights, block.values))

    def result(self, queries: Array) -> Array:
        return (self.output / jnp.where(self.total == 0, 1, self.total)).astype(queries.dtype)


def attend_block(queries: Array, block: KVBlock, settings: AttentionSettings) -> Array:
    """Dense attention. Differentiable."""
    return OnlineSoftmax.empty(queries).absorb(queries, block, settings).result(queries)


def attend(operands: TreeOperands, settings: AttentionSettings, short: bool) -> Array:
    """[B, H, Q, D]. A `short` pass is one that a wait for the host in each layer would slow."""
    tree = KVBlock(operands.tree_keys, operands.tree_values, operands.visible)
    capacity = operands.keys.shape[settings.slot_axis]
    if capacity <= CHUNK:
        return _over_one_chunk(operands, tree, settings)
    if short and not _device.plan().cheap_loops and capacity % CHUNK == 0:
        return _over_all_chunks(operands, tree, settings)
    return _over_filled_chunks(operands, tree, settings)


def read(leaf: Array | Paged, slots: Array, settings: AttentionSettings) -> Array:
    """[B, H, M, D] at each row's `slots` ([B, M]) of a cache leaf."""
    if isinstance(leaf, Paged):
        return leaf.read(slots)
    return _pick(_heads_first(leaf, settings), slots)


def _pick(array: Array, index: Array) -> Array:
    """`array[b, :, index[b]]`. Each head has its own index, or a TPU would lay `array` out anew."""
    by_head = jnp.broadcast_to(index[:, None], (*array.shape[:2], *index.shape[1:]))
    return jax.vmap(jax.vmap(lambda rows, at: rows.at[at].get(mode="clip")))(array, by_head)


def _heads_first(leaf: Array, settings: AttentionSettings) -> Array:
    return leaf.swapaxes(settings.slot_axis, 2)


def _scores(queries: Array, keys: Array, visible: Array, settings: AttentionSettings) -> Array:
    if _device.plan().weights_left:
        products = jnp.einsum("bhsd,bhqd->bhsq", keys, queries, preferred_element_type=jnp.float32)
        products = lax.optimization_barrier(products).swapaxes(2, 3)
    else:
        products = jnp.einsum("bhqd,bhsd->bhqs", queries, keys, preferred_element_type=jnp.float32)
    return jnp.where(visible[:, None], settings.scores(products), -jnp.inf)


def _mix(weights: Array, values: Array) -> Array:
    return jnp.matmul(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)


def _visible(operands: TreeOperands, slots: Array) -> Array:
    """[B, Q, M] which of `slots` ([M]) are filled and inside each query's window."""
    slots = slots[None, None]
    return (slots >= operands.first_slots[..., None]) & (slots < operands.lengths[:, None, None])


def _cached(
    operands: TreeOperands, settings: AttentionSettings, start: Array | int, size: int
) -> KVBlock:
    """A block that would pass the cache's end moves back, and hides the slots that it gains."""
    first = jnp.clip(start, 0, operands.keys.shape[settings.slot_axis] - size)
    keys, values = (
        _heads_first(lax.dynamic_slice_in_dim(leaf, first, size, settings.slot_axis), settings)
        for leaf in (operands.keys, operands.values)
    )
    slots = first + jnp.arange(size)
    filled = (slots[None] < operands.lengths[:, None])[:, None, :, None]
    visible = _visible(operands, slots) & (slots >= start)[None, None]
    return KVBlock(keys, jnp.where(filled, values, 0), visible)


def _joined(one: KVBlock, other: KVBlock) -> KVBlock:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=2), one, other)


def _over_one_chunk(operands: TreeOperands, tree: KVBlock, settings: AttentionSettings) -> Array:
    cached = _cached(operands, settings, 0, operands.keys.shape[settings.slot_axis])
    return attend_block(operands.queries, _joined(cached, tree), settings)


def _over_filled_chunks(
    operands: TreeOperands, tree: KVBlock, settings: AttentionSettings
) -> Array:
    """Loops from the earliest window's start to the longest row's end.

    The tree goes through the loop too, since a second set of products would be slow to compile.
    """
    start, tree_size = operands.first_slots.min(), tree.keys.shape[2]
    is_large = _LARGE_TREE <= tree_size <= operands.keys.shape[settings.slot_axis]
    size = tree_size if is_large else CHUNK
    chunks = jnp.maximum(operands.lengths.max() - start + size - 1, 0) // size

    def absorb(index: Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
        block = _cached(operands, settings, start + index * size, size)
        if is_large:
            block = jax.tree.map(lambda *both: jnp.where(index == chunks, *both), tree, block)
        else:
            block = _joined(block, tree._replace(visible=tree.visible & (index == 0)))
        return softmax.absorb(operands.queries, block, settings)

    rounds = chunks + 1 if is_large else jnp.maximum(chunks, 1)
    return _control.fori_loop(rounds, absorb, OnlineSoftmax.empty(operands.queries)).result(
        operands.queries
    )


def _over_all_chunks(operands: TreeOperands, tree: KVBlock, settings: AttentionSettings) -> Array:
    """Reads the whole capacity, with no loop.

    Clearing the stale values would copy the cache. So each chunk has a product of its own, only
    those of full chunks count, and the chunk in which a row ends is read again and cleared.
    """
    queries = operands.queries
    keys, values = (_heads_first(leaf, settings) for leaf in (operands.keys, operands.values))
    batch, heads, capacity, size = values.shape
    scores = _scores(queries, keys, _visible(operands, jnp.arange(capacity)), settings)
    softmax, weights = OnlineSoftmax.empty(queries).absorb(queries, tree, settings).extend(scores)

    chunks, (full_chunks, left) = capacity // CHUNK, jnp.divmod(operands.lengths, CHUNK)
    weights = weights.reshape(batch, heads, -1, chunks, CHUNK).swapaxes(2, 3)
    values = values.reshape(batch, heads, chunks, CHUNK, size)
    is_full = (jnp.arange(chunks)[None] < full_chunks[:, None])[:, None, :, None, None]
    from_full = jnp.where(is_full, _mix(weights, values), 0).sum(2)

    is_filled = (jnp.arange(CHUNK)[None] < left[:, None])[:, None, :, None]
    from_last = _mix(
        _pick(weights, full_chunks), jnp.where(is_filled, _pick(values, full_chunks), 0)
    )
    return softmax._replace(output=softmax.output + from_full + from_last).result(queries)
