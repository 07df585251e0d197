"""Filling and tidying the cache of any model."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec import _control, _device, _mesh
from jspec.models.protocol import Inputs, Model, Scores
from jspec.tree import Tree


def write_cache(leaf: Array, slots: Array, values: Array) -> Array:
    """Writes `values` ([B, ..., T, D]) into `leaf` ([B, ..., S, D]) at `Inputs.slots` ([B, T])."""

    def row(leaf: Array, start: Array, values: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(leaf, values, start, leaf.ndim - 2)

    return jax.vmap(row)(leaf, slots[:, 0], values.astype(leaf.dtype))


def move(cache: Any, sources: Array, start: Array) -> Any:
    """Copies each row's slots `sources` ([B, M]) to the M slots from `start` ([B])."""

    def leaf(array: Array) -> Array:
        moved = jax.vmap(lambda row, at: jnp.take(row, at, axis=-2, mode="clip"))(array, sources)
        # Fused with the write, the read would make XLA copy the whole leaf.
        return write_cache(array, start[:, None], lax.optimization_barrier(moved))

    return jax.tree.map(leaf, cache)


def score(model: Model, inputs: Inputs, cache: Any) -> Scores:
    """Scores `inputs`. Padding and drafts past the model's limits are made harmless first."""
    last = None if model.max_length is None else model.max_length - 1
    safe = inputs.replace(
        tokens=jnp.clip(inputs.tokens, 0, model.vocab_size - 1),
        positions=jnp.clip(inputs.positions, 0, last),
    )
    scores = model.score(safe, cache)
    expected = (*inputs.tokens.shape, model.vocab_size)
    if scores.logits.shape != expected:
        raise ValueError(f"the model's logits must be {expected}, got {scores.logits.shape}")
    return scores


def visible(start: Array, extra: Array, capacity: int) -> Array:
    """The [B, T, S] mask of every slot below `start` ([B]), then `extra` ([B, T, M])."""
    offset = jnp.arange(capacity)[None] - start[:, None]
    chosen = jnp.take_along_axis(extra, jnp.clip(offset, 0, extra.shape[-1] - 1)[:, None], axis=2)
    return (offset < 0)[:, None] | (chosen & (offset < extra.shape[-1])[:, None])


def tree_inputs(tree: Tree, start: Array, capacity: int) -> Inputs:
    """The inputs that put each tree's root at position and slot `start` ([B])."""
    return Inputs(
        tokens=tree.tokens,
        positions=start[:, None] + jnp.maximum(tree.depths(), 0),
        slots=start[:, None] + jnp.arange(tree.size, dtype=jnp.int32)[None],
        mask=visible(start, tree.mask(), capacity),
    )


def empty_cache(model: Model, batch: int, capacity: int) -> Any:
    cache = model.init_cache(batch, capacity)
    for path, leaf in jax.tree.leaves_with_path(cache):
        if leaf.ndim < 3 or (leaf.shape[0], leaf.shape[-2]) != (batch, capacity):
            raise ValueError(
                f"cache layout: every leaf must be [batch, ..., slots, features], here "
                f"[{batch}, ..., {capacity}, _], but cache{jax.tree_util.keystr(path)} is "
                f"{list(leaf.shape)}"
            )
    return _mesh.constrain(cache, _mesh.mesh_of(model), [_mesh.DATA])


def prefill(model: Model, tokens: Array, lengths: Array, capacity: int) -> Any:
    """A new cache that holds `tokens[b, :lengths[b]]`.

    Chunks keep memory linear in the length, and work stops with the longest row.
    """
    batch, width = tokens.shape
    # On a CPU longer chunks only add padding, and 48 tokens cost AVX-512 as much as 64.
    size = min(width, 64 if _device.is_cpu() else 512)

    def feed(chunk: Array, cache: Any) -> Any:
        start = jnp.minimum(chunk * size, width - size)
        slots = jnp.broadcast_to(start + jnp.arange(size), (batch, size)).astype(jnp.int32)
        mask = jnp.arange(capacity)[None, None] <= slots[..., None]
        inputs = Inputs(lax.dynamic_slice_in_dim(tokens, start, size, axis=1), slots, slots, mask)
        return score(model, inputs, cache).cache

    chunks = (lengths.max() + size - 1) // size
    return _control.fori_loop(chunks, feed, empty_cache(model, batch, capacity))
