"""A product with quantised weights that have a scale for each group, on Hopper's tensor cores.

The weights are the left operand, which may come from registers, so they are widened there and
never written out. One warpgroup takes 64 outputs and a share of the inputs, and streams tiles of
codes through a ring of buffers. A word of int4 holds four inputs, so its tile is four products,
each with every fourth input.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._types import Ref
from jspec.pallas.launch import RESIDENT_BLOCKS, call_kernel, mosaic_kernel
from jspec.quantized import NIBBLES, Quantized

BLOCK = 64  # outputs, and words of each, in a tile
_MOST_TOKENS = 64  # in a tile; more would spill registers
_LEAST_GROUP = 32
_MOST_SHARES = 4  # each writes out sums of its own
_STAGES = 3


def covers(rows: Array, matrix: Quantized) -> bool:
    """Whether the kernel is written for these types and sizes."""
    span, (outputs, inputs) = BLOCK * _planes(matrix), matrix.shape
    return (
        rows.dtype.name in ("bfloat16", "float16")
        and outputs % BLOCK == inputs % span == inputs % matrix.group == 0
        and matrix.group % _LEAST_GROUP == 0
        and 0 in (span % matrix.group, matrix.group % span)
    )


def shares_of_the_inputs(tokens: int, matrix: Quantized) -> int:
    """The split-K factor: how many thread blocks share the inputs."""
    unshared = matrix.shape[0] // BLOCK * -(-tokens // _MOST_TOKENS)
    wanted = min(max(RESIDENT_BLOCKS // unshared, 1), _MOST_SHARES)
    return math.gcd(1 << wanted.bit_length() - 1, matrix.codes.shape[1] // BLOCK)


def multiply(rows: Array, matrix: Quantized, interpret: bool) -> Array:
    """[R, outputs]."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    count, outputs, planes = len(rows), matrix.shape[0], _planes(matrix)
    tokens = min(-(-count // 8) * 8, _MOST_TOKENS)
    padded = jnp.pad(rows, ((0, -count % tokens), (0, 0)))
    by_plane = jnp.moveaxis(padded.reshape(len(padded), -1, planes), 2, 0)
    shares = shares_of_the_inputs(count, matrix)

    grid = len(padded) // tokens, outputs // BLOCK, shares
    scratch_types = [
        plgpu.SMEM((_STAGES, BLOCK, BLOCK), matrix.codes.dtype),
        plgpu.SMEM((_STAGES, planes, tokens, BLOCK), rows.dtype),
        plgpu.Barrier(num_arrivals=1 + planes, num_barriers=_STAGES),
    ]
    sums = jax.ShapeDtypeStruct((shares, outputs, len(padded)), jnp.float32)
    body = functools.partial(_multiply_share, planes, matrix.group // planes)
    kernel = mosaic_kernel(body, grid, [sums], "jspec_quantized_product", interpret, scratch_types)
    zeros = [] if matrix.zeros is None else [matrix.zeros]
    (result,) = call_kernel(kernel, [by_plane, matrix.codes, matrix.scales, *zeros])
    return result[:, :, :count].sum(0).T.astype(rows.dtype)


def _planes(matrix: Quantized) -> int:
    return NIBBLES if matrix.kind == "int4" else 1


def _multiply_share(
    planes: int, group_words: int, index: Sequence[Array], refs: Sequence[Ref]
) -> None:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    inputs, codes, scales, *zeros, sums, code_ring, input_ring, ready = refs
    token_tile, output_tile, share = index
    tokens, steps = input_ring.shape[2], codes.shape[1] // BLOCK // sums.shape[0]
    own_tokens, own_outputs = pl.ds(token_tile * tokens, tokens), pl.ds(output_tile * BLOCK, BLOCK)

    def first_word(step: Array) -> Array:
        return (share * steps + step) * BLOCK

    def fetch(step: Array) -> None:
        @pl.when(step < steps)
        def copy() -> None:
            stage, words = lax.rem(step, jnp.int32(_STAGES)), pl.ds(first_word(step), BLOCK)
            plgpu.copy_gmem_to_smem(
                codes.at[own_outputs, words], code_ring.at[stage], ready.at[stage]
            )
            for plane in range(planes):
                source = inputs.at[plane, own_tokens, words]
                plgpu.copy_gmem_to_smem(source, input_ring.at[stage, plane], ready.at[stage])

    def spread(by_group: Ref, step: Array) -> Array:
        """[BLOCK, BLOCK] for each word of a tile, the value of its group."""
        first, tile = lax.div(first_word(step), jnp.int32(group_words)), None
        for group in range(max(BLOCK // group_words, 1)):
            place, layout = by_group.at[first + group, own_outputs], plgpu.Layout.WGMMA.reduce(1)
            values = plgpu.load(place, layout=layout, optimized=False).astype(jnp.float32)  # type: ignore[call-arg]
            values = lax.broadcast_in_dim(values, (BLOCK, BLOCK), [0])
            word = lax.broadcasted_iota(jnp.int32, (BLOCK, BLOCK), 1)
            tile = values if tile is None else jnp.where(word >= group * group_words, values, tile)
        assert tile is not None
        return tile

    def add_tile(step: Array, total: Array) -> Array:
        stage, scale = lax.rem(step, jnp.int32(_STAGES)), spread(scales, step)
        zero = (spread(zeros[0], step) if zeros else 0) + (8 if planes > 1 else 0)
        plgpu.barrier_wait(ready.at[stage])
        words = plgpu.load(code_ring.at[stage], layout=plgpu.Layout.WGMMA)  # type: ignore[call-arg]

        def add_planes(accumulator: Ref) -> None:
            for plane in range(planes):
                own = words.astype(jnp.int32) >> 4 * plane & 15 if planes > 1 else words
                weights = ((own.astype(jnp.float32) - zero) * scale).astype(input_ring.dtype)
                plgpu.wgmma(accumulator, weights, input_ring.at[stage, plane].transpose((1, 0)))

        total = pl.run_state(add_planes)(plgpu.ACC.init(total))
        plgpu.commit_smem()  # orders the read of the codes before the copy that overwrites them
        fetch(step + _STAGES)
        return total

    for step in range(_STAGES):
        fetch(jnp.int32(step))
    total = jnp.zeros((BLOCK, tokens), jnp.float32)
    sums[share, own_outputs, own_tokens] = lax.fori_loop(
        jnp.int32(0), jnp.int32(steps), add_tile, total
    )
