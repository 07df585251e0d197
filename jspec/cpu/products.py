"""A product with a packed matrix, together with the small steps before and after it."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jspec._internal._pytree import Pytree, static
from jspec.cpu import library
from jspec.cpu.matrices import GROUP, Coded, Exact, PackedMatrix

_HIGHEST_INPUT = {"int4": 127, "int8": 63}  # by the weights' kind: two products must fit in 16 bits

GATES = {"silu": 1, "swish": 1, "gelu_new": 2, "gelu_pytorch_tanh": 2}
_GATE_FUNCTIONS: dict[int, Callable[[Array], Array]] = {
    1: jax.nn.silu,
    2: functools.partial(jax.nn.gelu, approximate=True),
}


class RmsNorm(Pytree):
    weight: Array
    epsilon: float = static()
    offset: float = static(default=0.0)  # added to the weight

    def __call__(self, x: Array) -> Array:
        scale = jnp.broadcast_to(self.weight.astype(jnp.float32) + self.offset, x.shape)
        return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon) * scale


class Product(Pytree):
    """`residual + scale * gate(norm(x) @ matrix.T + bias)`, in the type of `x`.

    Sums are in float32. If the matrix `rounds_inputs`, each group of them is first rounded to
    bytes. Rows past its `live_rows` hold anything afterwards.

    Attributes:
        x: [rows, inputs].
        bias: [outputs], or [rows, outputs].
        gate: one of `GATES`. It acts on each even output, which then multiplies the next.
    """

    x: Array
    matrix: PackedMatrix
    norm: RmsNorm | None = None
    bias: Array | None = None
    residual: Array | None = None
    gate: str | None = static(default=None)
    scale: float = static(default=1.0)

    @property
    def in_bfloat16(self) -> bool:
        return self.x.dtype == jnp.bfloat16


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


@jax.jit
def multiply_in_jnp(product: Product) -> Array:
    """The jnp twin of `multiply`."""
    x, matrix = product.x.astype(jnp.float32), product.matrix
    x = product.norm(x) if product.norm else x
    x = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7) if product.in_bfloat16 else x
    if isinstance(matrix, Coded):
        x = _rounded(x, _HIGHEST_INPUT[matrix.kind]) if matrix.rounds_inputs else x
        matrix = matrix.replace(dtype=np.dtype(np.float32))  # its weights aren't rounded to 16 bits
    y = jnp.einsum("ri,oi->ro", x, matrix.decoded().astype(jnp.float32), precision="highest")
    y = y if product.bias is None else y + bias_rows(product.bias)
    y = _GATE_FUNCTIONS[GATES[product.gate]](y[:, ::2]) * y[:, 1::2] if product.gate else y
    y *= product.scale
    y = y if product.residual is None else y + product.residual.astype(jnp.float32)
    return y.astype(product.x.dtype)


def _rounded(x: Array, highest: int) -> Array:
    groups = jnp.pad(x, ((0, 0), (0, -x.shape[1] % GROUP))).reshape(len(x), -1, GROUP)
    peaks = abs(groups).max(-1, keepdims=True)
    codes = jnp.round(groups * jnp.where(peaks > 0, highest / peaks, 0))
    return (codes * (peaks / highest)).reshape(len(x), -1)[:, : x.shape[1]]
