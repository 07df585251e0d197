"""Tree attention over pages in jnp, for any device and type. It gathers a chunk at a time."""

import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _control, _device
from jspec._internal._operands import AttentionSettings, TreeOperands
from jspec.models.attention.paged import gather_by_head
from jspec.models.attention.portable_attention import CHUNK, KVBlock, OnlineSoftmax

_LONG_CHUNK = 512  # slots, where each round of a loop may wait for the host


def attend(operands: TreeOperands, table: Array, settings: AttentionSettings) -> Array:
    """[B, H, Q, D]. The cache in `operands` is a pool, [N, H, P, D], and `table` is [B, W].

    The chunks that all rows begin with are read once, for the queries of all rows together.
    """
    queries, lengths, page_size = operands.queries, operands.lengths, operands.keys.shape[2]
    wanted = CHUNK if _device.plan().cheap_loops else _LONG_CHUNK
    pages_a_chunk = min(max(wanted // page_size, 1), table.shape[1])
    chunk = pages_a_chunk * page_size
    table = jnp.pad(table, ((0, 0), (0, -table.shape[1] % pages_a_chunk)))
    has_text = lengths > 0
    first = jnp.where(has_text[:, None], operands.first_slots, lengths.max()).min() // chunk

    def block_at(index: Array, table: Array, lengths: Array, first_slots: Array) -> KVBlock:
        pages = lax.dynamic_slice_in_dim(table, index * pages_a_chunk, pages_a_chunk, axis=1)
        keys, values = (_gathered(pool, pages) for pool in (operands.keys, operands.values))
        slots = index * chunk + jnp.arange(chunk)
        filled = slots[None] < lengths[:, None]
        visible = filled[:, None] & (slots[None, None] >= first_slots[..., None])
        return KVBlock(keys, jnp.where(visible.any(1)[:, None, :, None], values, 0), visible)

    softmax, shared = OnlineSoftmax.empty(queries), first
    if len(queries) > 1:
        leader = table[lengths.argmax()]
        shared = jnp.maximum(
            _shared_pages(table, leader, lengths, page_size) // pages_a_chunk, first
        )
        # A row with no text sees none of them.
        starts = jnp.where(has_text[:, None], operands.first_slots, lengths.max()).reshape(1, -1)
        together = _as_one_row(queries)

        def absorb_shared(index: Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
            block = block_at(first + index, leader[None], lengths.max()[None], starts)
            return softmax.absorb(together, block, settings)

        joint = _control.fori_loop(shared - first, absorb_shared, OnlineSoftmax.empty(together))
        softmax = OnlineSoftmax(*(_as_rows(part, len(queries)) for part in joint))

    def absorb_own(index: Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
        block = block_at(shared + index, table, lengths, operands.first_slots)
        return softmax.absorb(queries, block, settings)

    softmax = _control.fori_loop(-(-lengths.max() // chunk) - shared, absorb_own, softmax)
    tree = KVBlock(operands.tree_keys, operands.tree_values, operands.visible)
    return softmax.absorb(queries, tree, settings).result(queries)


def _shared_pages(table: Array, leader: Array, lengths: Array, page_size: int) -> Array:
    """How many full pages every row with text begins with."""
    is_full = jnp.arange(table.shape[1])[None] < lengths[:, None] // page_size
    is_shared = ((is_full & (table == leader[None])) | (lengths == 0)[:, None]).all(0)
    return jnp.minimum(jnp.cumprod(is_shared.astype(jnp.int32)).sum(), lengths.max() // page_size)


def _gathered(pool: Array, pages: Array) -> Array:
    """[B, H, M * P, D] from each row's `pages` ([B, M])."""
    return lax.collapse(gather_by_head(pool, pages), 2, 4).swapaxes(0, 1)


def _as_one_row(array: Array) -> Array:
    """[1, H, B * Q, F] from [B, H, Q, F]."""
    return array.swapaxes(0, 1).reshape(1, array.shape[1], -1, array.shape[3])


def _as_rows(array: Array, rows: int) -> Array:
    return array.reshape(array.shape[1], rows, -1, array.shape[3]).swapaxes(0, 1)
