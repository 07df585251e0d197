"""The jnp twin of the grouped product, which also has its gradients.

XLA has a ragged product only for TPUs. Elsewhere it would multiply every row by every expert, so
there a loop takes a tile at a time.
"""

import functools
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _control, _device
from jspec._internal._operands import group_sizes
from jspec.encoded import EncodedMatrix, Matrix, as_array, is_encoded
from jspec.models.layers.basic import project, rows_of
from jspec.models.weights.packing import with_live_rows

_BY_STACK = lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])


def multiply(rows: Array, matrix: Matrix, owners: Array, loads: Array) -> Array:
    if _device.tpu_generation():
        return multiply_ragged(rows, matrix, owners, loads)
    # Inside `shard_map`, the weights' gradients differ wherever the tokens do.
    matrix = jax.tree.map(lambda leaf: _control.vary(leaf, _control.varying_axes(rows)), matrix)
    tiles = rows.reshape(len(loads), -1, rows.shape[1])
    return _tile_by_tile(tiles, matrix, owners, loads).reshape(len(rows), -1)


def multiply_ragged(rows: Array, matrix: Matrix, owners: Array, loads: Array) -> Array:
    sizes, stack = group_sizes(len(rows), len(matrix), owners, loads), as_array(matrix)
    ragged = functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=_BY_STACK)
    meshes = (jax.typeof(operand).sharding.mesh for operand in (rows, stack))
    # JAX infers no sharding for it, even on one device.
    if mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None):
        ragged = jax.sharding.auto_axes(ragged, out_sharding=jax.NamedSharding(mesh, jax.P()))
    return ragged(rows, stack.astype(rows.dtype), sizes)


def _of_expert(matrix: Matrix, owner: Array) -> Matrix:
    return matrix.of_expert(owner) if isinstance(matrix, EncodedMatrix) else rows_of(matrix, owner)


def _rounds(loads: Array) -> Array | int:
    return (loads > 0).sum() if _device.plan().cheap_loops else len(loads)


@jax.custom_vjp
def _tile_by_tile(tiles: Array, matrix: Matrix, owners: Array, loads: Array) -> Array:
    def add_tile(index: Array, products: Array) -> Array:
        own = with_live_rows(_of_expert(matrix, owners[index]), loads[index])
        return products.at[index].set(project(tiles[index], own))

    zeros = jnp.zeros((*tiles.shape[:2], matrix.shape[1]), tiles.dtype)
    return _control.fori_loop(_rounds(loads), add_tile, zeros)


_Operands: TypeAlias = tuple[Array, Matrix, Array, Array]
_Gradients: TypeAlias = tuple[Array, Array | None]


def _forward(tiles: Array, matrix: Matrix, owners: Array, loads: Array) -> tuple[Array, _Operands]:
    return _tile_by_tile(tiles, matrix, owners, loads), (tiles, matrix, owners, loads)


def _backward(saved: _Operands, cotangents: Array) -> tuple[Array | None, ...]:
    """The same loop, since JAX can't reverse one of unknown length. Codes get no gradient."""
    tiles, matrix, owners, loads = saved

    def add_tile(index: Array, totals: _Gradients) -> _Gradients:
        of_tiles, of_matrix = totals
        own, cotangent = as_array(_of_expert(matrix, owners[index])), cotangents[index]
        of_tiles = of_tiles.at[index].set(cotangent @ own.astype(cotangent.dtype))
        if of_matrix is None:
            return of_tiles, None
        part = (cotangent.T @ tiles[index]).astype(of_matrix.dtype)
        return of_tiles, of_matrix.at[owners[index]].add(part)

    zeros = jax.tree.map(jnp.zeros_like, (tiles, None if is_encoded(matrix) else matrix))
    return *_control.fori_loop(_rounds(loads), add_tile, zeros), None, None


_tile_by_tile.defvjp(_forward, _backward)
