"""The gated delta rule on a tree of tokens, with one state for the whole tree.

A token lets the state S fade, corrects what S holds for its key, and reads S with its query:

    S = decay * S;  update = rate * (value - key @ S);  S = S + key ⊗ update;  output = query @ S

So the state at any node is the first state and its ancestors' `key ⊗ update`, each faded by the
decays since. The updates depend on one another through a triangular system, which `read` solves
for all nodes at once. No node's state is ever built, and `advance` adds only the path that is kept.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jspec._internal import _control

CHUNK = 64  # tokens of a text that are read at once; the work grows with the cube of this

_dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class Tokens(NamedTuple):
    """T tokens for each of H heads, in float32. A token that is all zeros changes nothing."""

    queries: Array  # [B, H, T, K]
    keys: Array  # [B, H, T, K]
    values: Array  # [B, H, T, V]
    rates: Array  # [B, H, T, 1]
    log_decays: Array  # [B, H, T, 1]


class StateUpdates(NamedTuple):
    """What each of T tokens would do to the state, after its ancestors."""

    keys: Array  # [B, H, T, K]
    updates: Array  # [B, H, T, V]
    log_decays: Array  # [B, H, T, 1]


def read(state: Array, tokens: Tokens, sees: Array) -> tuple[Array, StateUpdates]:
    """The [B, H, T, V] outputs of a tree that follows `state` ([B, H, K, V]).

    `sees` ([B, T, T]) marks each token's ancestors, which precede it, and itself.
    """
    both = jnp.concatenate([tokens.queries, tokens.keys], axis=2)
    state_for_query, state_for_key = jnp.split(_dot(both, state), 2, axis=2)

    # A hidden token still meets a weight of 0, and 0 times NaN is NaN. So NaN is taken out first,
    # and given afterwards to the tokens that see it.
    parts = state_for_query, state_for_key, *tokens
    is_sound = jnp.isfinite(jnp.concatenate(parts, axis=-1)).all(-1, keepdims=True)
    state_for_query, state_for_key, queries, keys, values, rates, log_decays = (
        jnp.where(is_sound, part, 0) for part in parts
    )
    sees = sees[:, None]
    is_spoilt = (sees & ~is_sound.mT).any(-1, keepdims=True)

    # Each span of decays has a sum of its own: a difference of running sums would lose digits.
    on_path = jnp.where(sees, log_decays.mT, 0)
    since_state = jnp.exp(on_path.sum(-1, keepdims=True))
    since_token = jnp.where(sees, jnp.exp(_dot(on_path, (~sees).mT.astype(jnp.float32))), 0)

    both = jnp.concatenate([queries, keys], axis=2)
    key_for_query, key_for_key = jnp.split(_dot(both, keys.mT), 2, axis=2)
    errors = rates * (values - since_state * state_for_key)
    updates = _dot(_unit_triangle_inverse(rates * since_token * key_for_key), errors)
    outputs = since_state * state_for_query + _dot(since_token * key_for_query, updates)

    outputs, updates = (jnp.where(is_spoilt, jnp.nan, x) for x in (outputs, updates))
    return outputs, StateUpdates(keys, updates, log_decays)


def advance(state: Array, changes: StateUpdates) -> Array:
    """The state after a chain of tokens."""
    keys, updates, log_decays = changes
    following = jnp.pad(log_decays[:, :, 1:], ((0, 0), (0, 0), (0, 1), (0, 0)))
    faded = keys * jnp.exp(lax.cumsum(following, axis=2, reverse=True))
    return jnp.exp(log_decays.sum(2, keepdims=True)) * state + _dot(faded.mT, updates)


def read_text(state: Array, tokens: Tokens) -> tuple[Array, StateUpdates]:
    """As `read` for a chain of any length, a chunk at a time."""
    batch, heads, length, _ = tokens.keys.shape
    causal = jnp.tri(CHUNK, dtype=bool)[None]

    def in_chunks(array: Array) -> Array:
        padded = jnp.pad(array, ((0, 0), (0, 0), (0, -length % CHUNK), (0, 0)))
        return jnp.moveaxis(padded.reshape(batch, heads, -1, CHUNK, array.shape[-1]), 2, 0)

    def joined(chunks: Array) -> Array:
        return jnp.moveaxis(chunks, 0, 2).reshape(batch, heads, -1, chunks.shape[-1])[:, :, :length]

    def step(state: Array, chunk: Tokens) -> tuple[Array, tuple[Array, StateUpdates]]:
        outputs, changes = read(state, chunk, causal)
        return advance(state, changes), (outputs, changes)

    state = _control.vary(state, _control.varying_axes(tokens))
    return jax.tree.map(joined, lax.scan(step, state, jax.tree.map(in_chunks, tokens))[1])


def _unit_triangle_inverse(matrix: Array) -> Array:
    """The inverse of the identity plus what `matrix` ([..., T, T]) has below its diagonal.

    The inverses of neighbouring diagonal blocks are merged until one is left. That is stable, and
    takes only products, which XLA can split over a mesh.
    """
    size = matrix.shape[-1]
    leading = (None,) * (matrix.ndim - 2)
    inverse = jnp.broadcast_to(jnp.eye(size, dtype=matrix.dtype), matrix.shape)
    for level in range((size - 1).bit_length()):
        block = np.arange(size) >> level
        is_joint = (block[:, None] % 2 == 1) & (block[:, None] == block[None] + 1)
        inverse -= _dot(_dot(inverse, jnp.where(is_joint[leading], matrix, 0)), inverse)
    return inverse
