"""A product's operands as the GPU kernels read them, whether its weights are plain or quantised.

A word of int4 holds four inputs, so a tile of words is four products, each with every fourth input.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jspec._internal._types import Ref
from jspec.encoded import Matrix
from jspec.quantized import NIBBLES, Quantized


class Coding(NamedTuple):
    planes: int = 1  # the inputs in a word
    group_words: int = 0  # that share a scale

    @classmethod
    def of(cls, matrix: Matrix) -> "Coding":
        if not isinstance(matrix, Quantized):
            return cls()
        planes = NIBBLES if matrix.kind == "int4" else 1
        return cls(planes, matrix.group // planes)

    def weights(self, words: Array, plane: int, zero: Array | int, scale: Array) -> Array:
        """In float32."""
        codes = (words.astype(jnp.int32) >> 4 * plane & 15) - 8 if self.planes > 1 else words
        return (codes.astype(jnp.float32) - zero) * scale


class Words(NamedTuple):
    """Arrays outside a kernel, and references inside. The matrix may be a stack."""

    inputs: Ref  # [planes, rows, words]
    weights: Ref  # [..., outputs, words]
    scales: Ref | None = None  # [..., groups, outputs]
    zeros: Ref | None = None

    @classmethod
    def of(cls, rows: Array, matrix: Matrix) -> "Words":
        inputs = jnp.moveaxis(rows.reshape(len(rows), -1, Coding.of(matrix).planes), 2, 0)
        if isinstance(matrix, Quantized):
            return cls(inputs, matrix.codes, matrix.scales, matrix.zeros)
        return cls(inputs, matrix)
