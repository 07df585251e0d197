"""The gated delta rule, a token at a time: what its kernels and their twin in jnp share.

Every path starts from its row's state and takes the same step for each token. So a token's bits
depend only on the tokens before it, however those were cut into passes.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

HEAD_SIZE = 128  # of keys and of values, in the kernels

Recall = Callable[[Array, Array, Array], tuple[Array, Array]]  # `query @ state, key @ state`


class Paths(NamedTuple):
    """Up to P ways through a pass, each from a segment's first token down to a leaf.

    Attributes:
        used: [1] how many there are. The rest of the P have no tokens.
        rows: [P] the state that each starts from.
        lengths: [P] in tokens.
        shared: [P] how many of its first tokens an earlier path has too.
        first_tokens: [W + 1, P]. Only a chunk of text has more, and those lie side by side.
    """

    used: Array
    rows: Array
    lengths: Array
    shared: Array
    first_tokens: Array

    def token(self, path: Array, depth: Array) -> Array:
        listed = jnp.minimum(depth, self.first_tokens.shape[0] - 1)
        return self.first_tokens[listed, path] + (depth - listed)


class Steps(NamedTuple):
    """T tokens for each of H heads, in float32."""

    queries: Array  # [T, H, K]
    keys: Array  # [T, H, K]
    values: Array  # [T, H, V]
    rates: Array  # [T, H]
    decays: Array  # [T, H]
    overlaps: Array  # [T, H] the product of the query and the key


class Changes(NamedTuple):
    """What each token does to the state that its parent leaves."""

    keys: Array  # [T, H, K]
    updates: Array  # [T, H, V]
    decays: Array  # [T, H]


def _sum_products(queries: Array, keys: Array, state: Array) -> tuple[Array, Array]:
    return (queries * state).sum(0), (keys * state).sum(0)


def step(
    state: Array, token: Steps, recall: Recall = _sum_products
) -> tuple[Array, tuple[Array, Array]]:
    """The state after one token, and the token's output and update.

    `state` is one head's, or some of its columns. The query and the key are columns too.
    """
    for_query, for_key = recall(token.queries, token.keys, state)
    update = token.rates * (token.values - _unfused(token.decays * for_key, token.decays))
    output = token.decays * for_query + token.overlaps * update
    return advance(state, Changes(token.keys, update, token.decays)), (output, update)


def advance(state: Array, token: Changes) -> Array:
    """`decay * state + key ⊗ update`, with the same bits in every program."""
    added = token.keys * lax.broadcast_in_dim(token.updates, state.shape, [1])
    return _unfused(token.decays * state, token.decays) + _unfused(added, token.decays)


def _unfused(product: Array, decay: Array) -> Array:
    """Rounded before the next sum, which a compiler could fuse it with in only some programs.

    It is added to a zero that the compiler can't foresee. Fusing it with that changes nothing.
    """
    return product + (decay - decay)
