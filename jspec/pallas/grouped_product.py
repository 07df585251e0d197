"""Kernels for `models/products/grouped_product.py`. Each skips the tiles that have no load.

A TPU has JAX's own. JAX's for Hopper takes no quantised weights, and it has none for Ampere.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal._operands import group_sizes
from jspec._internal._types import Ref
from jspec.encoded import Matrix, is_encoded
from jspec.pallas import hopper_product
from jspec.pallas.hopper_product import BLOCK, ProductRings
from jspec.pallas.launch import call_kernel, mosaic_kernel, tpu_interpreter, triton_kernel
from jspec.pallas.weight_words import Coding, Words

_NAME = "jspec_grouped_product"
_TPU_LANES = 128
_TPU_BLOCK_BYTES = 2**21  # of weights; two such blocks and the rows' fit any TPU's vector memory


def multiply_on_hopper(
    rows: Array, matrix: Matrix, owners: Array, loads: Array, interpret: bool
) -> Array:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    words, outputs, size = Words.of(rows, matrix), matrix.shape[1], len(rows) // len(loads)
    result = jax.ShapeDtypeStruct((outputs, len(rows)), rows.dtype)
    body = functools.partial(_multiply_tile_on_hopper, Coding.of(matrix))
    scratch = [plgpu.SMEM((BLOCK, size), rows.dtype), ProductRings.types(words, size)]
    grid = len(loads), outputs // BLOCK
    kernel = mosaic_kernel(body, grid, result, _NAME, interpret, scratch)
    return call_kernel(kernel, owners, loads, words).T


def _multiply_tile_on_hopper(
    coding: Coding,
    index: Sequence[Array],
    owners: Ref,
    loads: Ref,
    words: Words,
    result: Ref,
    staged: Ref,
    rings: ProductRings,
) -> None:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    (tile, block), size = index, rings.inputs.shape[2]

    @pl.when(loads[tile] > 0)
    def multiply() -> None:
        tokens, outputs = pl.ds(tile * size, size), pl.ds(block * BLOCK, BLOCK)
        own, steps = (owners[tile], outputs), words.weights.shape[-1] // BLOCK
        total = hopper_product.sum_tile(words, coding, rings, tokens, own, 0, steps)
        # A thread's 16-bit sums are too few to be stored to main memory directly.
        staged[...] = total.astype(staged.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged, result.at[outputs, tokens])
        plgpu.wait_smem_to_gmem(0)


def triton_covers(rows: Array, matrix: Matrix) -> bool:
    """Ampere has no FP8."""
    return hopper_product.covers(rows, matrix) and getattr(matrix, "kind", None) != "fp8"


def multiply_on_triton(
    rows: Array, matrix: Matrix, owners: Array, loads: Array, interpret: bool
) -> Array:
    result = jax.ShapeDtypeStruct((len(rows), matrix.shape[1]), rows.dtype)
    body = functools.partial(_multiply_tile_on_triton, Coding.of(matrix))
    kernel = triton_kernel(body, (len(loads), matrix.shape[1] // BLOCK), result, _NAME, interpret)
    return call_kernel(kernel, owners, loads, Words.of(rows, matrix))


def _multiply_tile_on_triton(
    coding: Coding, index: Sequence[Array], owners: Ref, loads: Ref, words: Words, result: Ref
) -> None:
    from jax.experimental import pallas as pl

    tile, block = index
    size, owner = result.shape[0] // loads.shape[0], owners[tile]
    tokens, outputs = pl.ds(tile * size, size), pl.ds(block * BLOCK, BLOCK)
    # So that a step's words have one scale, unless they would be too few for a product.
    depth = max(math.gcd(BLOCK, coding.group_words), 16)

    def spread(by_group: Ref, step: Array) -> Array:
        """For each of a step's words, the value of its group."""
        first = lax.div(step * depth, jnp.int32(coding.group_words))
        values = by_group[owner, first, outputs].astype(jnp.float32)[:, None]
        if coding.group_words >= depth:
            return values
        second = by_group[owner, first + 1, outputs].astype(jnp.float32)[:, None]
        return jnp.where(lax.iota(jnp.int32, depth)[None] < coding.group_words, values, second)

    def add_words(step: Array, total: Array) -> Array:
        span = pl.ds(step * depth, depth)
        stored = words.weights[owner, outputs, span]
        scale = None if words.scales is None else spread(words.scales, step)
        zero = 0 if words.zeros is None else spread(words.zeros, step)
        for plane in range(coding.planes):
            weights = stored if scale is None else coding.weights(stored, plane, zero, scale)
            inputs = words.inputs[plane, tokens, span]
            total += jnp.dot(inputs, weights.astype(inputs.dtype).T, preferred_element_type="f")
        return total

    @pl.when(loads[tile] > 0)
    def multiply() -> None:
        steps, zeros = words.weights.shape[-1] // depth, jnp.zeros((size, BLOCK), jnp.float32)
        total = lax.fori_loop(jnp.int32(0), jnp.int32(steps), add_words, zeros)
        result[tokens, outputs] = total.astype(result.dtype)


def tpu_covers(rows: Array, matrix: Matrix) -> bool:
    is_plain = not is_encoded(matrix) and matrix.dtype == rows.dtype
    is_whole = not any(size % _TPU_LANES for size in matrix.shape[1:])
    return is_plain and is_whole and rows.dtype.name in ("bfloat16", "float32")


def multiply_on_tpu(
    rows: Array, matrix: Array, owners: Array, loads: Array, interpret: bool
) -> Array:
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    # Where a block spans the inputs, an expert's second tile finds its weights still there.
    depth = _divisor(matrix.shape[2], most=2048)
    width = _divisor(matrix.shape[1], most=_TPU_BLOCK_BYTES // depth // matrix.dtype.itemsize)
    tiling, mode = (len(rows) // len(loads), depth, width), interpret and tpu_interpreter()

    def kernel(rows: Array, matrix: Array, sizes: Array) -> Array:
        return gmm(rows, matrix, sizes, rows.dtype, tiling, transpose_rhs=True, interpret=mode)

    return call_kernel(kernel, rows, matrix, group_sizes(len(rows), len(matrix), owners, loads))


def _divisor(size: int, most: int) -> int:
    return max(part for part in range(_TPU_LANES, most + 1, _TPU_LANES) if size % part == 0)
