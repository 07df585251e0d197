"""Masked attention over the filled part of a cache."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jspec import _control, _device

CPU_CHUNK = 128  # slots


def windowed(mask: Array, window: int | None) -> Array:
    """Keeps each token's last `window` visible slots, which hold its last `window` positions."""
    if window is None or window >= mask.shape[-1]:
        return mask
    return mask & (lax.cumsum(mask.astype(jnp.int32), mask.ndim - 1, reverse=True) <= window)


def filled_length(mask: Array) -> Array | None:
    """How many leading slots any token sees, or None where it is better to read them all.

    On an accelerator a loop of unknown length costs a wait for the host in every layer.
    """
    if not _device.is_cpu() or mask.shape[-1] <= CPU_CHUNK:
        return None
    return jnp.max(jnp.where(mask.any((0, 1)), jnp.arange(mask.shape[-1]) + 1, 0))


def _scores(queries: Array, keys: Array) -> Array:
    if not _device.is_cpu():
        return jnp.einsum("bhqd,bhsd->bhqs", queries, keys, preferred_element_type=jnp.float32)
    # The larger operand goes on the left, as in `layers.project`.
    scores = jnp.einsum("bhsd,bhqd->bhsq", keys, queries, preferred_element_type=jnp.float32)
    return lax.optimization_barrier(scores).swapaxes(2, 3)


def attend(
    queries: Array, keys: Array, values: Array, mask: Array, filled: Array | None, cap: float | None
) -> Array:
    """Grouped-query attention.

    Args:
        queries: [B, H, G, T, D], already scaled; G query heads share each of H key heads.
        keys: [B, H, S, D].
        values: [B, H, S, D].
        mask: [B, T, S].
        filled: read only this many leading slots, in chunks. None reads all, differentiably.
        cap: bounds the scores softly.

    Returns:
        [B, H, G, T, D].
    """
    batch, heads, group, length, _ = queries.shape
    capacity = keys.shape[2]
    flat = queries.reshape(batch, heads, group * length, -1)

    def absorb(running: Any, keys: Array, values: Array, mask: Array) -> Any:
        peak, total, output = running
        scores = _scores(flat, keys)
        if cap is not None:
            scores = cap * jnp.tanh(scores / cap)
        scores = jnp.where(jnp.tile(mask, (1, group, 1))[:, None], scores, -jnp.inf)
        new_peak = lax.stop_gradient(jnp.maximum(peak, scores.max(-1, keepdims=True)))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        # A hidden slot may hold anything, and 0 times NaN is NaN.
        values = jnp.where(jnp.isfinite(values), values, 0)
        mixed = jnp.matmul(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
        return new_peak, total * decay + weights.sum(-1, keepdims=True), output * decay + mixed

    def absorb_chunk(index: Array, running: Any) -> Any:
        start = jnp.minimum(index * CPU_CHUNK, capacity - CPU_CHUNK)
        k, v, m = (lax.dynamic_slice_in_dim(x, start, CPU_CHUNK, 2) for x in (keys, values, mask))
        unseen = start + jnp.arange(CPU_CHUNK) >= index * CPU_CHUNK
        return absorb(running, k, v, m & unseen[None, None])

    zeros = jnp.zeros(flat.shape, jnp.float32)
    nothing = (zeros[..., :1] + jnp.finfo(jnp.float32).min, zeros[..., :1], zeros)
    if filled is None:
        _, total, output = absorb(nothing, keys, values, mask)
    else:
        chunks = (filled + CPU_CHUNK - 1) // CPU_CHUNK
        _, total, output = _control.fori_loop(chunks, absorb_chunk, nothing)
    return (output / total).astype(queries.dtype).reshape(queries.shape)
