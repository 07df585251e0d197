"""A product with quantised weights that have a scale for each group, on Hopper's tensor cores.

One warpgroup takes a tile of tokens, 64 outputs and a share of the inputs.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal._types import Ref
from jspec.pallas import hopper_product
from jspec.pallas.hopper_product import BLOCK, MOST_TOKENS, ProductRings
from jspec.pallas.launch import RESIDENT_BLOCKS, call_kernel, mosaic_kernel
from jspec.pallas.weight_words import Coding, Words
from jspec.quantized import Quantized

_MOST_SPLITS = 4  # each writes out sums of its own


def splits_of_the_inputs(tokens: int, matrix: Quantized) -> int:
    """The split-K factor: how many thread blocks share the inputs."""
    unsplit = matrix.shape[0] // BLOCK * -(-tokens // MOST_TOKENS)
    wanted = min(max(RESIDENT_BLOCKS // unsplit, 1), _MOST_SPLITS)
    return math.gcd(1 << wanted.bit_length() - 1, matrix.codes.shape[1] // BLOCK)


def multiply(rows: Array, matrix: Quantized, interpret: bool) -> Array:
    """[R, outputs]."""
    count, outputs = len(rows), matrix.shape[0]
    tokens = min(-(-count // 8) * 8, MOST_TOKENS)
    padded = jnp.pad(rows, ((0, -count % tokens), (0, 0)))
    words, splits = Words.of(padded, matrix), splits_of_the_inputs(count, matrix)

    grid = len(padded) // tokens, outputs // BLOCK, splits
    sums = jax.ShapeDtypeStruct((splits, outputs, len(padded)), jnp.float32)
    body = functools.partial(_multiply_split, Coding.of(matrix))
    rings = ProductRings.types(words, tokens)
    kernel = mosaic_kernel(body, grid, sums, "jspec_quantized_product", interpret, [rings])
    return call_kernel(kernel, words)[:, :, :count].sum(0).T.astype(rows.dtype)


def _multiply_split(
    coding: Coding, index: Sequence[Array], words: Words, sums: Ref, rings: ProductRings
) -> None:
    from jax.experimental import pallas as pl

    (token_tile, output_tile, split), tokens = index, rings.inputs.shape[2]
    own_tokens, own_outputs = pl.ds(token_tile * tokens, tokens), pl.ds(output_tile * BLOCK, BLOCK)
    steps = words.weights.shape[1] // BLOCK // sums.shape[0]
    sums[split, own_outputs, own_tokens] = hopper_product.sum_tile(
        words, coding, rings, own_tokens, (own_outputs,), split * steps, steps
    )
