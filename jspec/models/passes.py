"""Running any model: one pass over a tree, or the passes of a prefill."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal import _control, _device
from jspec._internal._pytree import take
from jspec._internal._types import Cache
from jspec.models.attention import cache as caches
from jspec.models.attention.cache import Path
from jspec.models.inputs import Inputs
from jspec.models.protocol import Model, Scores, can_branch, defines
from jspec.tree import Tree


def score(model: Model, inputs: Inputs, cache: Cache) -> Scores:
    """Scores `inputs`. Padding and drafts past the model's limits are made harmless first."""
    last = None if model.max_length is None else model.max_length - 1
    safe = inputs.replace(
        tokens=jnp.clip(inputs.tokens, 0, model.vocab_size - 1),
        positions=jnp.clip(inputs.positions, 0, last),
    )
    scores = model.score(safe, cache)
    is_decoder = defines(model, "logit_count")
    expected = (*inputs.tokens.shape, model.logit_count if is_decoder else model.vocab_size)  # type: ignore[attr-defined]
    if scores.logits.shape != expected:
        raise ValueError(f"the model's logits must be {expected}, got {scores.logits.shape}")
    return scores


def tree_inputs(
    model: Model,
    tree: Tree,
    start: Array,
    capacity: int,
    active: Array | bool = True,
    backend: str = "auto",
) -> Inputs:
    """Puts each root at position and slot `start` ([B]), for a pass before `keep_path`."""
    real = (tree.depths() >= 0) & jnp.reshape(active, (-1, 1))
    tentative = tree.size > 1 and defines(model, "keep_path")
    settings: dict[str, Any] = {"real": real, "tentative": tentative, "backend": backend}
    return Inputs.after(start, tree.tokens, tree.mask(), capacity, **settings)


def extend(model: Model, inputs: Inputs, cache: Cache) -> Scores:
    """A pass whose real tokens come first, and all stay."""
    scores, real = score(model, inputs, cache), inputs.real
    path = Path.leading(inputs.slots[:, 0], real.sum(1, dtype=jnp.int32), real.shape[1])
    return scores.replace(cache=caches.keep_path(model, scores.cache, path))


def chunks_for(width: int) -> tuple[int, int]:
    """How many equal chunks cover `width` tokens, and their size."""
    count = -(-width // _device.plan().prefill_chunk)
    return count, -(-width // count)


def capacity_for(model: Model, width: int, slots: int) -> int:
    """At least `slots`, with room for the last chunk of a prefill of `width` tokens."""
    count, size = chunks_for(width)
    # A model that can't branch may have no real cache, and compute every slot.
    multiple = _device.plan().slot_multiple if can_branch(model) else 1
    return -(-max(slots, count * size) // multiple) * multiple


def chunk_inputs(tokens: Array, start: Array, ends: Array, capacity: int, backend: str) -> Inputs:
    """For `tokens` ([B, T]) from position `start`, as far as `ends` (both [B])."""
    batch, size = tokens.shape
    causal = jnp.broadcast_to(jnp.tri(size, dtype=bool), (batch, size, size))
    real = jnp.arange(size)[None] < (ends - start)[:, None]
    return Inputs.after(start, tokens, causal, capacity, real=real, backend=backend)


@jax.named_scope("prefill")
def read(
    model: Model,
    cache: Cache,
    tokens: Array,
    start: Array,
    ends: Array,
    capacity: int,
    backend: str,
) -> Cache:
    """Prefills one chunk."""
    return extend(model, chunk_inputs(tokens, start, ends, capacity, backend), cache).cache


def prefill(model: Model, tokens: Array, lengths: Array, capacity: int, backend: str) -> Cache:
    """A new cache that holds `tokens[b, :lengths[b]]`. `capacity` is from `capacity_for`.

    Chunks keep memory linear in the length, and work stops with the longest row.
    """
    batch, width = tokens.shape
    count, size = chunks_for(width)
    chunks = jnp.pad(tokens, ((0, 0), (0, count * size - width))).reshape(batch, count, size)

    def feed(index: Array, cache: Cache) -> Cache:
        start = jnp.full(batch, index * size, jnp.int32)
        return read(model, cache, chunks[:, index], start, lengths, capacity, backend)

    needed = (lengths.max() + size - 1) // size
    return _control.fori_loop(needed, feed, caches.empty_cache(model, batch, capacity))


def resume(
    model: Model,
    cache: Cache,
    tokens: Array,
    kept: Array,
    lengths: Array,
    capacity: int,
    backend: str,
) -> Cache:
    """As `prefill`, for a cache of slots alone that holds the first `kept` ([B]) already."""
    _, size = chunks_for(tokens.shape[1])

    def feed(index: Array, cache: Cache) -> Cache:
        # A chunk that would pass the cache's end moves back, and writes some slots anew.
        start = jnp.minimum(jnp.minimum(kept + index * size, lengths), capacity - size)
        chunk = take(tokens, start[:, None] + jnp.arange(size)[None])
        return read(model, cache, chunk, start, lengths, capacity, backend)

    return _control.fori_loop(((lengths - kept).max() + size - 1) // size, feed, cache)
