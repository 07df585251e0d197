"""One pass over chosen rows of [B, N, V] arrays: the kernel behind every rule.

A pass computes terms for each token and reduces them. The kernel gives each block of threads one
slice of one row, so a single request fills a GPU, and writes a few numbers a slice.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jspec._internal._mesh import by_vocabulary
from jspec._internal._pytree import take
from jspec._internal._types import PyTree, Ref
from jspec.cpu.library import or_jnp
from jspec.pallas import examples
from jspec.pallas.launch import LANES, launch
from jspec.pallas.trial import tried_first

SLICE = 2048  # 16 elements a thread, which leaves Threefry room in the registers

# (params, token ids, one float32 slice of each array) -> the vectors for each reducer
Terms = Callable[..., Sequence[PyTree]]

_LOWEST = float(np.finfo(np.float32).min)
_NO_ID = np.iinfo(np.int32).max


class Reducer(NamedTuple):
    identity: float
    reduce: Callable[[Array, PyTree], PyTree]  # the ids and terms of a slice
    merge: Callable[[PyTree], PyTree]  # the results of a row's slices, on the axis after the nodes'


def _argmax(ids: Array, terms: Array) -> tuple[Array, Array]:
    peak = jnp.max(terms)
    return peak, jnp.min(jnp.where(terms == peak, ids, _NO_ID))


def _merge_argmax(slices: tuple[Array, Array]) -> Array:
    peaks, ids = slices
    best = jnp.where(peaks == peaks.max(-1, keepdims=True), ids, _NO_ID).min(-1)
    return jnp.where(best == _NO_ID, 0, best)


def _exp_sum(ids: Array, terms: Array) -> tuple[Array, Array]:
    peak = jnp.maximum(jnp.max(terms), _LOWEST)
    return peak, jnp.sum(jnp.exp(terms - peak))


def _merge_exp_sum(slices: tuple[Array, Array]) -> tuple[Array, Array]:
    peaks, totals = slices
    peak = peaks.max(-1)
    return peak, jnp.log(jnp.sum(totals * jnp.exp(peaks - peak[..., None]), -1))


def _merge_sums(slices: Sequence[Array]) -> Array:
    return jnp.stack(slices, axis=-1).sum(-2)


SUMS = Reducer(0.0, lambda ids, terms: list(map(jnp.sum, terms)), _merge_sums)  # of a list
SUM = Reducer(0.0, lambda ids, terms: jnp.sum(terms), lambda sums: sums.sum(-1))
ARGMAX = Reducer(-np.inf, _argmax, _merge_argmax)  # ties go to the lowest id
LOG_SUM_EXP = Reducer(-np.inf, _exp_sum, _merge_exp_sum)  # (peak, log of the sum below the peak)


def sweep(
    terms: Terms,
    reducers: Sequence[Reducer],
    arrays: Sequence[Array],
    nodes: Array,
    params: PyTree,
    backend: str,
) -> list[PyTree]:
    """Reduces `terms` over the rows `array[b, nodes[b]]`.

    Args:
        terms: computes a vector for each reducer.
        reducers: how to reduce each.
        arrays: [B, N, V] each, or [B, 1, V] for one row that serves every node.
        nodes: [B] or [B, R].
        params: a pytree of 32-bit arrays shaped like `nodes`; `terms` sees scalars.
        backend: a resolved backend, or `CPU_KERNELS`.

    Returns:
        Each reducer's result, shaped like `nodes`.
    """

    def own_slices(first_id: Array | None, arrays: PyTree, nodes: Array, params: PyTree) -> PyTree:
        given = arrays, nodes, _with_first_id(first_id, nodes, params)
        if or_jnp(backend) != "jnp":
            return _slices(terms, reducers, *given, backend)
        each = (functools.partial(_whole_rows, terms, reducers, n) for n in range(len(reducers)))
        return [_unfused(one, *given) for one in each]

    partial = by_vocabulary(own_slices, nodes.ndim, arrays, nodes, params)
    return [_unfused(one.merge, part) for one, part in zip(reducers, partial, strict=True)]


def _with_first_id(first_id: Array | None, nodes: Array, params: PyTree) -> PyTree:
    return None if first_id is None else jnp.broadcast_to(first_id, nodes.shape), params


def _token_ids(columns: Array, first_id: Array | None) -> Array:
    return columns if first_id is None else first_id + columns


def _unfused(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """XLA chooses a sum's order by what it is fused with. Apart, it is the same in any program."""
    return lax.optimization_barrier(function(*lax.optimization_barrier(arguments)))


def _whole_rows(
    terms: Terms,
    reducers: Sequence[Reducer],
    index: int,
    arrays: PyTree,
    nodes: Array,
    params: PyTree,
) -> PyTree:
    """The result of one of the reducers, for each row as one slice."""
    columns = jnp.arange(arrays[0].shape[-1], dtype=jnp.int32)

    def row(scalars: PyTree, rows: Sequence[Array]) -> PyTree:
        ids = _token_ids(columns, scalars[0])
        vectors = terms(scalars[1], ids, *(values.astype(jnp.float32) for values in rows))
        return jax.tree.map(lambda x: x[None], reducers[index].reduce(ids, vectors[index]))

    for _ in nodes.shape:
        row = jax.vmap(row)
    return row(params, take(arrays, nodes))


class _Slicing(NamedTuple):
    """The last slice ends with the row, overlapping the one before, so no load is masked."""

    vocab_size: int

    @property
    def size(self) -> int:
        return max(LANES, min(SLICE, 1 << (self.vocab_size.bit_length() - 1)))

    @property
    def parts(self) -> int:
        return -(-self.vocab_size // self.size)

    def pad(self, array: Array) -> Array:
        short = self.size - self.vocab_size
        return jnp.pad(array, ((0, 0), (0, 0), (0, short))) if short > 0 else array

    def load(self, arrays: PyTree, request: Array | int, node: Array, index: Array) -> PyTree:
        """Slice `index`: its ids, which of them are its own, and each array's values."""
        start = jnp.minimum(index * self.size, max(self.vocab_size - self.size, 0))
        ids = start + lax.iota(jnp.int32, self.size)
        own = (ids >= index * self.size) & (ids < self.vocab_size)
        rows = [jnp.minimum(jnp.maximum(node, 0), array.shape[1] - 1) for array in arrays]
        span = jax.ds(start, self.size)
        values = [array[request, row, span] for array, row in zip(arrays, rows, strict=True)]
        return ids, own, [value.astype(jnp.float32) for value in values]


@tried_first(examples.sweep_slice)
def _slices(
    terms: Terms,
    reducers: Sequence[Reducer],
    arrays: PyTree,
    nodes: Array,
    params: PyTree,
    backend: str,
) -> list[PyTree]:
    slicing = _Slicing(arrays[0].shape[-1])
    scalars, structure = jax.tree.flatten((nodes, params))
    scalars = [scalar if nodes.ndim == 2 else scalar[:, None] for scalar in scalars]

    def sweep_slice(index: tuple[Array, ...], *refs: Ref) -> list[PyTree]:
        request, row, part = index
        loaded = [ref[request, row] for ref in refs[len(arrays) :]]
        node, (first_id, own_params) = jax.tree.unflatten(structure, loaded)
        columns, own, values = slicing.load(refs[: len(arrays)], request, node, part)
        ids = _token_ids(columns, first_id)
        return [
            reducer.reduce(ids, _masked(own, vectors, reducer.identity))
            for reducer, vectors in zip(reducers, terms(own_params, ids, *values), strict=True)
        ]

    grid = (*scalars[0].shape, slicing.parts)
    partial = launch(sweep_slice, grid, *map(slicing.pad, arrays), *scalars, backend=backend)
    return jax.tree.map(lambda part: part.reshape(*nodes.shape, *part.shape[2:]), partial)


def _masked(own: Array, vectors: PyTree, identity: float) -> PyTree:
    return jax.tree.map(lambda vector: jnp.where(own, vector, identity), vectors)


def draw(
    weights: Callable[..., Array],
    arrays: Sequence[Array],
    nodes: Array,
    params: PyTree,
    coins: Array,
    backend: str,
) -> tuple[Array, Array]:
    """Samples a token from each request's row of unnormalised `weights`, by inverse CDF.

    A sweep finds the slice, so only that slice needs a cumulative sum. `nodes` and `coins`
    are [B]. Returns the tokens, and the total weights.
    """

    def own_sums(first_id: Array | None, arrays: PyTree, nodes: Array, params: PyTree) -> Array:
        given = arrays, nodes, _with_first_id(first_id, nodes, params), or_jnp(backend)
        return _slices(lambda *args: [weights(*args)], [SUM], *given)[0]

    def own_tokens(first_id: Array | None, arrays: PyTree, *by_request: PyTree) -> Array:
        slicing = _Slicing(arrays[0].shape[-1])

        def request(rows: PyTree, node: Array, scalars: PyTree, part: Array, goal: Array) -> Array:
            padded = [slicing.pad(row[None]) for row in rows]
            columns, own, values = slicing.load(padded, 0, node, part % slicing.parts)
            ids = _token_ids(columns, first_id)
            return ids[_invert(jnp.where(own, weights(scalars, ids, *values), 0.0), goal)[0], None]

        return jax.vmap(request)(arrays, *by_request)

    sums = by_vocabulary(own_sums, 1, arrays, nodes, params)
    parts, goals = jax.vmap(_invert)(sums, coins * sums.sum(-1))
    # Each device of a mesh draws from its own slice of that number, and the slice's owner counts.
    tokens = by_vocabulary(own_tokens, 1, arrays, nodes, params, parts, goals)
    return take(tokens, parts * tokens.shape[1] // sums.shape[1]), sums.sum(-1)


def _invert(weights: Array, goal: Array) -> tuple[Array, Array]:
    """The first positive entry whose cumulative weight exceeds `goal`, and what is left of it.

    If rounding leaves none, the last positive entry.
    """
    cumulative, positive = jnp.cumsum(weights), weights > 0
    beyond = positive & (cumulative > goal)
    last = jnp.max(jnp.where(positive, jnp.arange(len(weights)), 0))
    place = jnp.where(beyond.any(), beyond.argmax(), last).astype(jnp.int32)
    return place, goal - jnp.where(place > 0, cumulative[place - 1], 0.0)
