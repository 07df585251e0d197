"""One warpgroup's part of a product on Hopper's tensor cores: 64 outputs for a tile of tokens.

The weights are the left operand, which may come from registers, so quantised ones are widened
there and never written out. Tiles of them stream through a ring of buffers.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jspec._internal._types import Index, Ref
from jspec.encoded import Matrix, is_encoded
from jspec.pallas.launch import MAX_ELEMENTS
from jspec.pallas.weight_words import Coding, Words
from jspec.quantized import Quantized

BLOCK = 64  # outputs, and words of each, in a tile
MOST_TOKENS = 64  # in a tile; more would spill registers
_LEAST_GROUP = 32
_STAGES = 3


def covers(rows: Array, matrix: Matrix) -> bool:
    """Whether the kernel is written for these types and sizes."""
    span, (outputs, inputs) = BLOCK * Coding.of(matrix).planes, matrix.shape[-2:]
    if isinstance(matrix, Quantized):
        is_nested = 0 in (span % matrix.group, matrix.group % span)
        is_readable = is_nested and inputs % matrix.group == matrix.group % _LEAST_GROUP == 0
    else:
        is_readable = not is_encoded(matrix) and matrix.dtype == rows.dtype
    return (
        is_readable
        and rows.dtype.name in ("bfloat16", "float16")
        and outputs % BLOCK == inputs % span == 0
        and math.prod(matrix.shape) <= MAX_ELEMENTS
    )


class ProductRings(NamedTuple):
    """In shared memory."""

    weights: Ref
    inputs: Ref
    ready: Ref

    @classmethod
    def types(cls, words: Words, tokens: int) -> "ProductRings":
        from jax.experimental.pallas import mosaic_gpu as plgpu

        planes = len(words.inputs)
        return cls(
            plgpu.SMEM((_STAGES, BLOCK, BLOCK), words.weights.dtype),
            plgpu.SMEM((_STAGES, planes, tokens, BLOCK), words.inputs.dtype),
            plgpu.Barrier(num_arrivals=1 + planes, num_barriers=_STAGES),
        )


def sum_tile(
    words: Words,
    coding: Coding,
    rings: ProductRings,
    tokens: Index,
    outputs: tuple[Index, ...],
    first_step: Array | int,
    steps: int,
) -> Array:
    """[BLOCK, tokens] float32 sums over `steps` tiles of words. `outputs` begin with any expert."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    *expert, own_outputs = outputs

    def first_word(step: Array) -> Array:
        return (first_step + step) * BLOCK

    def fetch(step: Array) -> None:
        @pl.when(step < steps)
        def copy() -> None:
            stage, span = lax.rem(step, jnp.int32(_STAGES)), pl.ds(first_word(step), BLOCK)
            source, ready = words.weights.at[(*outputs, span)], rings.ready.at[stage]
            plgpu.copy_gmem_to_smem(source, rings.weights.at[stage], ready)
            for plane in range(coding.planes):
                source = words.inputs.at[plane, tokens, span]
                plgpu.copy_gmem_to_smem(source, rings.inputs.at[stage, plane], ready)

    def spread(by_group: Ref, step: Array) -> Array:
        """[BLOCK, BLOCK] for each word of a tile, the value of its group."""
        size, layout, tile = coding.group_words, plgpu.Layout.WGMMA.reduce(1), None
        first = lax.div(first_word(step), jnp.int32(size))
        for group in range(max(BLOCK // size, 1)):
            place = by_group.at[(*expert, first + group, own_outputs)]
            values = plgpu.load(place, layout=layout, optimized=False).astype(jnp.float32)  # type: ignore[call-arg]
            values = lax.broadcast_in_dim(values, (BLOCK, BLOCK), [0])
            word = lax.broadcasted_iota(jnp.int32, (BLOCK, BLOCK), 1)
            tile = values if tile is None else jnp.where(word >= group * size, values, tile)
        assert tile is not None
        return tile

    def add_tile(step: Array, total: Array) -> Array:
        stage = lax.rem(step, jnp.int32(_STAGES))
        scale = None if words.scales is None else spread(words.scales, step)
        zero = 0 if words.zeros is None else spread(words.zeros, step)
        plgpu.barrier_wait(rings.ready.at[stage])
        tile = rings.weights.at[stage]
        if scale is not None:
            tile = plgpu.load(tile, layout=plgpu.Layout.WGMMA)  # type: ignore[call-arg]

        def add_planes(accumulator: Ref) -> None:
            for plane in range(coding.planes):
                weights, inputs = tile, rings.inputs.at[stage, plane]
                if scale is not None:
                    weights = coding.weights(tile, plane, zero, scale).astype(inputs.dtype)
                plgpu.wgmma(accumulator, weights, inputs.transpose((1, 0)))

        total = pl.run_state(add_planes)(plgpu.ACC.init(total))
        plgpu.commit_smem()  # orders the read of the weights before the copy that overwrites them
        fetch(step + _STAGES)
        return total

    for step in range(_STAGES):
        fetch(jnp.int32(step))
    total = jnp.zeros((BLOCK, rings.inputs.shape[2]), jnp.float32)
    return lax.fori_loop(jnp.int32(0), jnp.int32(steps), add_tile, total)
