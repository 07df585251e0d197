"""Products that a CPU differentiates about twice as fast as it does plain ones.

XLA's CPU products are quick only if neither operand is transposed, and only then do they use
bfloat16 instructions. So each transposition is made beforehand, where XLA can't fold it back in.
"""

from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jspec._internal import _device
from jspec.cpu import library
from jspec.encoded import EncodedMatrix, flatten, is_encoded
from jspec.models.weights.packing import matrix_places

M = TypeVar("M")


def transposed(x: Array) -> Array:
    """With its last two axes swapped."""
    x = x.swapaxes(-1, -2)
    return lax.optimization_barrier(x.ravel()).reshape(x.shape) if _device.is_cpu() else x


def rough_product(left: Array, right: Array) -> Array:
    """`left @ right` in float32, from operands rounded to bfloat16 if that is faster."""
    if _device.is_cpu() and library.instruction_set() == "avx512_bf16":
        left, right = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
        return jnp.matmul(left, right, precision="default", preferred_element_type=jnp.float32)
    return left @ right


class BothWays(EncodedMatrix):
    """A matrix beside its transpose: one for the forward pass, and one for the backward pass."""

    by_output: Array  # [outputs, inputs]
    by_input: Array  # [inputs, outputs], through which the gradient flows

    @classmethod
    def of(cls, matrix: Array) -> Self:
        matrix = matrix.astype(jnp.float32)
        return cls(lax.stop_gradient(matrix), transposed(matrix))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.by_output.shape

    @property
    def dtype(self) -> np.dtype:
        return self.by_output.dtype

    def decoded(self) -> Array:
        return self.by_input.T

    def rows(self, indices: Array) -> Array:
        return self.decoded()[indices]

    def times(self, rows: Array) -> Array:
        return _product(rows.astype(self.dtype), self.by_input, self.by_output).astype(rows.dtype)


def roughened(module: M) -> M:
    """With its plain matrices `BothWays`, on a CPU."""
    if not _device.is_cpu():
        return module
    leaves, structure = flatten(module)
    for place in matrix_places(module):
        if not is_encoded(leaves[place]) and leaves[place].ndim == 2:
            leaves[place] = BothWays.of(leaves[place])
    return structure.unflatten(leaves)


def is_rough(module: object) -> bool:
    return any(isinstance(leaf, BothWays) for leaf in flatten(module)[0])


@jax.custom_vjp
def _product(rows: Array, by_input: Array, by_output: Array) -> Array:
    return rough_product(rows, by_input)


def _forward(rows: Array, by_input: Array, by_output: Array) -> tuple[Array, tuple[Array, Array]]:
    return rough_product(rows, by_input), (rows, by_output)


def _backward(kept: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array, None]:
    rows, by_output = kept
    return rough_product(cotangent, by_output), rough_product(transposed(rows), cotangent), None


_product.defvjp(_forward, _backward)
