"""A product with a packed matrix, together with the small steps before and after it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jspec.cpu import library
from jspec.cpu.matrices import GROUP, Coded, Exact, PackedMatrix
from jspec.cpu.portable_products import Product, RmsNorm

GATES = {"silu": 1, "swish": 1, "gelu_new": 2, "gelu_pytorch_tanh": 2}  # `Gate` in kernels.h


@jax.jit
def multiply(product: Product) -> Array:
    x, matrix = product.x, product.matrix
    (y,) = library.call(
        "jspec_multiply",
        [(len(x), matrix.shape[0] // (2 if product.gate else 1))],
        x.astype(jnp.float32),
        library.floats(product.norm.weight if product.norm else None, 1),
        library.count(matrix.live_rows, len(x)),
        library.floats(product.residual, 2),
        bias_rows(product.bias),
        np.int32(0) if matrix.index is None else matrix.index,
        *operands_of(matrix),
        steps=steps_around(x, product.norm, product.gate, product.scale),
    )
    return y.astype(x.dtype)


def bias_rows(bias: Array | None) -> ArrayLike:
    return library.floats(None if bias is None else jnp.atleast_2d(bias), 2)


def operands_of(matrix: PackedMatrix) -> list[ArrayLike]:
    """As `StoredMatrices` in stored_matrices.h reads them."""
    lower_words = matrix.lower_words if isinstance(matrix, Exact) else None
    coded = matrix if isinstance(matrix, Coded) else None
    scales, zeros = (coded.scales, coded.zeros) if coded else (None, None)

    def in_panels(values: Array | None, dtype: DTypeLike) -> ArrayLike:
        return np.zeros((0,) * 4, dtype) if values is None or values.dtype != dtype else values

    return [
        matrix.words,
        in_panels(lower_words, np.uint32),
        in_panels(scales, jnp.bfloat16),
        in_panels(scales, jnp.float32),
        in_panels(zeros, jnp.bfloat16),
        matrix.format,
        np.int32(-(-coded.group // GROUP) * GROUP if coded else GROUP),
        np.int32(coded is not None and coded.rounds_inputs),
    ]


def steps_around(
    x: Array, norm: RmsNorm | None, gate: str | None, scale: float = 1.0
) -> dict[str, np.generic]:
    """The `Steps` of product_handlers.cc."""
    return {
        "epsilon": np.float32(norm.epsilon if norm else 0),
        "offset": np.float32(norm.offset if norm else 0),
        "in_bfloat16": np.bool_(x.dtype == jnp.bfloat16),
        "gate": np.int32(GATES[gate] if gate else 0),
        "scale": np.float32(scale),
    }
