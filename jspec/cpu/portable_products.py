"""What a product with a packed matrix means, in jnp. It shares no code with the kernel."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jspec._internal._pytree import Pytree, static
from jspec.cpu.matrices import GROUP, Coded, PackedMatrix

_HIGHEST_INPUT = {"int4": 127, "int8": 63}  # by the weights' kind: two products must fit in 16 bits

_tanh_gelu = functools.partial(jax.nn.gelu, approximate=True)
_GATES: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu_new": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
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
        gate: one of `products.GATES`. It acts on each even output, which then multiplies the next.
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
    """The jnp twin of `products.multiply`."""
    x, matrix = product.x.astype(jnp.float32), product.matrix
    x = product.norm(x) if product.norm else x
    x = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7) if product.in_bfloat16 else x
    if isinstance(matrix, Coded):
        x = _rounded(x, _HIGHEST_INPUT[matrix.kind]) if matrix.rounds_inputs else x
        matrix = matrix.replace(dtype=np.dtype(np.float32))  # its weights aren't rounded to 16 bits
    y = jnp.einsum("ri,oi->ro", x, matrix.decoded().astype(jnp.float32), precision="highest")
    y = y if product.bias is None else y + jnp.atleast_2d(product.bias).astype(jnp.float32)
    y = _GATES[product.gate](y[:, ::2]) * y[:, 1::2] if product.gate else y
    y *= product.scale
    y = y if product.residual is None else y + product.residual.astype(jnp.float32)
    return y.astype(product.x.dtype)


def _rounded(x: Array, highest: int) -> Array:
    groups = jnp.pad(x, ((0, 0), (0, -x.shape[1] % GROUP))).reshape(len(x), -1, GROUP)
    peaks = abs(groups).max(-1, keepdims=True)
    codes = jnp.round(groups * jnp.where(peaks > 0, highest / peaks, 0))
    return (codes * (peaks / highest)).reshape(len(x), -1)[:, : x.shape[1]]
