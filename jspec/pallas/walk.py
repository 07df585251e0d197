"""Walks down trees given as first-child and next-sibling links, one block a request."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _control
from jspec._internal._types import Carry, PyTree, Ref
from jspec.pallas import examples
from jspec.pallas.launch import launch, vector_size
from jspec.pallas.trial import tried_first

# (node, child, running sum) -> (whether the child is accepted, the new sum)
_Test = Callable[[Array, Array, Array], tuple[Array, Array]]


def _walk(request: Array, first_child: Ref, next_sibling: Ref, length: int, test: _Test) -> Array:
    """The path from the root through the first accepted child of each node, then -1."""
    size = first_child.shape[1]
    place = lax.iota(jnp.int32, vector_size(length))

    def proceed(carry: Carry) -> Array:
        _, _, child, depth, tried, _ = carry
        # A sound tree offers each node once, so counting ends the walk on links that loop.
        return (child >= 0) & (child < size) & (depth < length) & (tried < size)

    def try_child(carry: Carry) -> Carry:
        path, node, child, depth, tried, total = carry
        accepted, total = test(node, child, total)
        return (
            jnp.where(place == jnp.where(accepted, depth, -1), child, path),
            jnp.where(accepted, child, node),
            jnp.where(accepted, first_child[request, child], next_sibling[request, child]),
            jnp.where(accepted, depth + 1, depth),
            tried + 1,
            jnp.where(accepted, 0.0, total),
        )

    root, one = jnp.int32(0), jnp.int32(1)
    # Inside `shard_map` a bare load is typed as varying, unlike all that the kernel computes.
    eldest = jnp.maximum(first_child[request, 0], -1)
    start = (jnp.where(place == 0, root, jnp.int32(-1)), root, eldest, one, root)
    return _control.while_loop(proceed, try_child, (*start, jnp.float32(0)))[0]


@tried_first(examples.walk_picks)
@functools.partial(jax.jit, static_argnames=("length", "backend"))
def follow_picks(
    tokens: Array, first_child: Array, next_sibling: Array, picks: Array, length: int, backend: str
) -> Array:
    """[B, length] the path on which each token is its parent's pick. All arrays are [B, N]."""

    def walk_picks(
        index: Sequence[Array], tokens: Ref, first_child: Ref, next_sibling: Ref, picks: Ref
    ) -> PyTree:
        (request,) = index

        def test(node: Array, child: Array, total: Array) -> tuple[Array, Array]:
            return tokens[request, child] == picks[request, node], total

        return _walk(request, first_child, next_sibling, length, test)

    operands = (tokens, first_child, next_sibling, picks)
    return launch(walk_picks, tokens.shape[:1], *operands, backend=backend)[:, :length]


@tried_first(examples.walk_coins)
@functools.partial(jax.jit, static_argnames=("length", "backend", "legacy_rule"))
def follow_coins(
    tokens: Array,
    first_child: Array,
    next_sibling: Array,
    coins: Array,
    probs: Array,
    thresholds: Array,
    length: int,
    backend: str,
    legacy_rule: bool = False,
) -> Array:
    """[B, length] the path of SGLang's target-only sampling.

    `probs` is [B, N, V], `thresholds` [B, 2] (single, accumulated), and the rest [B, N].
    """
    vocab_size = probs.shape[-1]

    def walk_coins(
        index: Sequence[Array],
        tokens: Ref,
        first_child: Ref,
        next_sibling: Ref,
        coins: Ref,
        probs: Ref,
        thresholds: Ref,
    ) -> Array:
        (request,) = index
        single, accumulated = thresholds[request, 0], jnp.maximum(thresholds[request, 1], 1e-9)

        def test(node: Array, child: Array, total: Array) -> tuple[Array, Array]:
            token = tokens[request, child]
            inside = jnp.minimum(jnp.maximum(token, 0), vocab_size - 1)
            prob = jnp.where(token == inside, probs[request, node, inside], 0.0)
            total = total + prob
            coin, bound = coins[request, node], total / accumulated
            if legacy_rule:
                by_coin = (prob > 0) & (coin <= bound)
                return (token == inside) & (by_coin | (prob >= single)), total
            return (prob > 0) & ((coin < bound) | (prob >= single)), total

        return _walk(request, first_child, next_sibling, length, test)

    operands = (tokens, first_child, next_sibling, coins, probs, thresholds)
    return launch(walk_coins, tokens.shape[:1], *operands, backend=backend)[:, :length]
