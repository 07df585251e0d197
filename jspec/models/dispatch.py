"""Runs each token through its chosen experts, and reads no other expert's weights.

Tokens are sorted by expert into tiles of one size, and a loop takes a tile at a time. XLA's own
ragged product won't do: on a CPU it multiplies every token by every expert.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jspec import _control, _device
from jspec.encoded import EncodedMatrix, Matrix, is_encoded
from jspec.models.layers import rows_of
from jspec.models.packing import live_rows_of, with_live_rows

Weights: TypeAlias = tuple[Matrix, ...]  # one expert's, or with a leading axis those of all
Expert: TypeAlias = Callable[[Weights, Array], Array]  # from [M, H] to [M, H]


class _Tiles(NamedTuple):
    owners: Array  # [tiles] the expert of each
    used: Array  # how many tiles hold any tokens; those come first
    loads: Array  # [tiles] the tokens in each


def dispatch(expert: Expert, weights: Weights, rows: Array, chosen: Array) -> Array:
    """[N, K, H] the outputs for `rows` ([N, H]) of the experts in `chosen` ([N, K])."""
    plan, experts, (count, each) = _device.plan(), len(weights[0]), chosen.shape
    reads_most = count <= plan.free_tokens and chosen.size >= experts
    if reads_most and not (plan.cheap_loops or any(map(is_encoded, weights))):
        # Most experts are chosen anyway, and reading them takes longer than the arithmetic.
        outputs = jax.vmap(expert, (0, None), 1)(weights, rows)
        return jnp.take_along_axis(outputs, chosen[..., None], axis=1)

    size = min(count, max(plan.free_tokens, chosen.size // experts))
    if (live := live_rows_of(weights[0])) is not None:
        chosen = jnp.where(jnp.arange(count)[:, None] < live, chosen, experts)
    tiles, places = _arrange(chosen.ravel(), experts, size)
    inputs = jnp.zeros((len(tiles.owners) * size, rows.shape[1]), rows.dtype)
    inputs = inputs.at[places].set(rows.repeat(each, axis=0), unique_indices=True)
    # Inside `shard_map`, the weights' gradients differ wherever the tokens do.
    weights = jax.tree.map(lambda one: _control.vary(one, _control.varying_axes(inputs)), weights)
    outputs = _run(expert, weights, inputs.reshape(-1, size, rows.shape[1]), tiles)
    return outputs.reshape(inputs.shape)[places].reshape(count, each, -1)


def _arrange(chosen: Array, experts: int, size: int) -> tuple[_Tiles, Array]:
    """The tiles, and the place in them of each of `chosen`. Who chooses `experts` gets none."""
    loads = jnp.bincount(chosen, length=experts)
    tile_counts = (loads + size - 1) // size
    ends = tile_counts.cumsum()
    among_all = jnp.zeros_like(chosen).at[jnp.argsort(chosen)].set(jnp.arange(len(chosen)))
    among_own = among_all - (loads.cumsum() - loads)[chosen]

    # An expert's first token opens a tile, and each further tile takes `size` more.
    busy = min(experts, len(chosen))
    most = busy + (len(chosen) - busy) // size
    owners = jnp.searchsorted(ends[:-1], jnp.arange(most), side="right", method="compare_all")
    firsts = ends - tile_counts
    tile_loads = jnp.clip(loads[owners] - (jnp.arange(most) - firsts[owners]) * size, 0, size)
    past_all = most * size + among_all
    places = jnp.where(chosen < experts, firsts[chosen] * size + among_own, past_all)
    return _Tiles(owners, ends[-1], tile_loads), places


def _rounds(tiles: _Tiles) -> Array | int:
    return tiles.used if _device.plan().cheap_loops else len(tiles.owners)


def _of_one(weights: Weights, owner: Array) -> Weights:
    return tuple(
        one.of_expert(owner) if isinstance(one, EncodedMatrix) else rows_of(one, owner)
        for one in weights
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(expert: Expert, weights: Weights, inputs: Array, tiles: _Tiles) -> Array:
    def tile(index: Array, outputs: Array) -> Array:
        own = with_live_rows(_of_one(weights, tiles.owners[index]), tiles.loads[index])
        return outputs.at[index].set(expert(own, inputs[index]))

    return _control.fori_loop(_rounds(tiles), tile, jnp.zeros_like(inputs))


_Saved: TypeAlias = tuple[Weights, Array, _Tiles]
_Gradients: TypeAlias = tuple[Weights, Array]


def _run_and_save(
    expert: Expert, weights: Weights, inputs: Array, tiles: _Tiles
) -> tuple[Array, _Saved]:
    return _run(expert, weights, inputs, tiles), (weights, inputs, tiles)


def _run_backward(expert: Expert, saved: _Saved, cotangents: Array) -> tuple[Weights, Array, None]:
    """The same loop, since JAX can't reverse one of unknown length."""
    weights, inputs, tiles = saved

    def tile(index: Array, totals: _Gradients) -> _Gradients:
        owner = tiles.owners[index]
        _, pull_back = jax.vjp(expert, _of_one(weights, owner), inputs[index])
        of_weights, of_inputs = pull_back(cotangents[index])
        summed = jax.tree.map(lambda total, part: total.at[owner].add(part), totals[0], of_weights)
        return summed, totals[1].at[index].set(of_inputs)

    zeros = jax.tree.map(jnp.zeros_like, (weights, inputs))
    of_weights, of_inputs = _control.fori_loop(_rounds(tiles), tile, zeros)
    return of_weights, of_inputs, None


_run.defvjp(_run_and_save, _run_backward)
