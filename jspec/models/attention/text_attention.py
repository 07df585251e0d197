"""Causal attention over whole texts, and its gradient, a pair of blocks at a time.

This is FlashAttention's algorithm in jnp. The backward pass computes each pair's weights again
from the queries' log-sum-exps, so no [L, L] array exists. Pairs that lie above the diagonal, behind
a window or in different texts are skipped.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jspec._internal import _control, _device
from jspec._internal._operands import AttentionSettings
from jspec.models.attention.portable_attention import OnlineSoftmax
from jspec.models.attention.tree_attention import quarantine

ATTENDED = "attended"  # names the results that a rematerialised layer should keep

_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class _QueryBlock(NamedTuple):
    """S places, or with a leading axis all N blocks of them. A key head has G query heads."""

    number: Array
    first_block: Array  # of keys that any of them sees
    first_seen: Array  # [B, S]
    queries: Array  # [B, H, G * S, D]

    def scores(self, keys: Array, key_block: Array | int, settings: AttentionSettings) -> Array:
        """[B, H, G * S, S] for one block of `keys` ([B, H, S, D]), and -inf where hidden."""
        size = keys.shape[2]
        key_places = key_block * size + jnp.arange(size)[None, None]
        places = self.number * size + jnp.arange(size)[None, :, None]
        visible = (self.first_seen[..., None] <= key_places) & (key_places <= places)
        visible = jnp.tile(visible, (1, self.queries.shape[2] // size, 1))
        scores = settings.scores(_einsum("bhqd,bhkd->bhqk", self.queries, keys))
        return jnp.where(visible[:, None], scores, -jnp.inf)


def attend_texts(
    queries: Array, keys: Array, values: Array, first_seen: Array, settings: AttentionSettings
) -> Array:
    """[B, L, heads, D], where a token sees those from `first_seen` ([B, L]) to itself."""
    (batch, length, _, size), kv_heads = queries.shape, keys.shape[2]
    count = -(-length // _device.plan().text_block)
    block = length if count == 1 else _device.plan().text_block

    def in_blocks(heads: Array) -> Array:
        padded = jnp.pad(heads, ((0, 0), (0, count * block - length), (0, 0), (0, 0)))
        grouped = padded.reshape(batch, count, block, kv_heads, -1, size)
        return grouped.transpose(1, 0, 3, 4, 2, 5).reshape(count, batch, kv_heads, -1, size)

    first_seen = jnp.pad(first_seen, ((0, 0), (0, count * block - length)), mode="edge")
    first_seen = first_seen.reshape(batch, count, block).swapaxes(0, 1)
    first_blocks = first_seen.min((1, 2)) // block
    blocks = _QueryBlock(jnp.arange(count), first_blocks, first_seen, in_blocks(queries))
    keys, values = map(in_blocks, quarantine(keys.astype(queries.dtype), values))
    attend = _attend_at_once if count == 1 else _attend_in_blocks
    output = attend(blocks, keys, values, settings).reshape(count, batch, kv_heads, -1, block, size)
    return output.transpose(1, 0, 4, 2, 3, 5).reshape(batch, count * block, -1, size)[:, :length]


def _mix(weights: Array, values: Array) -> Array:
    return _einsum("bhqk,bhkd->bhqd", weights.astype(values.dtype), values)


def _attend_at_once(
    blocks: _QueryBlock, keys: Array, values: Array, settings: AttentionSettings
) -> Array:
    """One block needs no loop, which is quicker to compile."""
    block = jax.tree.map(lambda leaf: leaf[0], blocks)
    softmax, weights = OnlineSoftmax.empty(block.queries).extend(block.scores(keys[0], 0, settings))
    return softmax._replace(output=_mix(weights, values[0])).result(block.queries)[None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _attend_in_blocks(
    blocks: _QueryBlock, keys: Array, values: Array, settings: AttentionSettings
) -> Array:
    return _forward(blocks, keys, values, settings)[0]


def _forward(
    blocks: _QueryBlock, keys: Array, values: Array, settings: AttentionSettings
) -> tuple[Array, tuple[_QueryBlock, Array, Array, Array, Array]]:
    def attend(block: _QueryBlock) -> tuple[Array, Array]:
        def absorb(step: Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
            at = block.first_block + step
            softmax, weights = softmax.extend(block.scores(keys[at], at, settings))
            return softmax._replace(output=softmax.output + _mix(weights, values[at]))

        steps = block.number + 1 - block.first_block
        softmax = _control.fori_loop(steps, absorb, OnlineSoftmax.empty(block.queries))
        return softmax.result(block.queries), softmax.peak + jnp.log(softmax.total)

    outputs, log_totals = (checkpoint_name(one, ATTENDED) for one in lax.map(attend, blocks))
    return outputs, (blocks, keys, values, outputs, log_totals)


def _backward(
    settings: AttentionSettings,
    saved: tuple[_QueryBlock, Array, Array, Array, Array],
    d_outputs: Array,
) -> tuple[_QueryBlock, Array, Array]:
    blocks, keys, values, outputs, log_totals = saved

    def pull_back(
        sums: tuple[Array, Array], own: tuple[_QueryBlock, Array, Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        block, output, log_total, d_output = own
        mean_d_weight = (output.astype(jnp.float32) * d_output).sum(-1, keepdims=True)

        def add_pair(step: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            at, (d_queries, d_keys, d_values) = block.first_block + step, sums
            scores = block.scores(keys[at], at, settings)
            weights = jnp.exp(scores - log_total)
            d_scores = weights * (_einsum("bhqd,bhkd->bhqk", d_output, values[at]) - mean_d_weight)
            if settings.cap is not None:
                d_scores *= 1 - jnp.square(jnp.maximum(scores / settings.cap, -1))
            d_products = (d_scores * settings.scale).astype(keys.dtype)
            d_own_keys = _einsum("bhqk,bhqd->bhkd", d_products, block.queries)
            d_own_values = _einsum("bhqk,bhqd->bhkd", weights.astype(keys.dtype), d_output)
            d_queries += _mix(d_products, keys[at])
            return d_queries, d_keys.at[at].add(d_own_keys), d_values.at[at].add(d_own_values)

        steps, zeros = block.number + 1 - block.first_block, jnp.zeros_like(output, jnp.float32)
        d_queries, d_keys, d_values = _control.fori_loop(steps, add_pair, (zeros, *sums))
        return (d_keys, d_values), d_queries.astype(keys.dtype)

    zeros = jnp.zeros_like(keys, jnp.float32)
    each = blocks, outputs, log_totals, d_outputs
    (d_keys, d_values), d_queries = lax.scan(pull_back, (zeros, zeros), each)
    d_blocks = _QueryBlock(None, None, None, d_queries)  # type: ignore[arg-type]
    return d_blocks, d_keys.astype(keys.dtype), d_values.astype(values.dtype)


_attend_in_blocks.defvjp(_forward, _backward)
