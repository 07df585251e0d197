"""The small layers of the decoder. They start as shapes, and a checkpoint fills them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jspec import _device
from jspec.models.config import Config

_tanh_gelu = functools.partial(jax.nn.gelu, approximate=True)
ACTIVATIONS: dict[str, Any] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
}


def weight(*shape: int) -> nnx.Param:
    return nnx.Param(jnp.zeros(shape))


def project(x: Array, matrix: Array) -> Array:
    """`x @ matrix.T` in the type of `x`, for a matrix stored [out, in]."""
    plan, rows = _device.plan(), x.reshape(-1, x.shape[-1])
    if plan.splits_activations and (x.dtype, matrix.dtype) == (jnp.float32, jnp.bfloat16):
        product = _project_in_three_terms(rows, matrix)
    elif plan.weights_left:
        # The barriers stop XLA from swapping the operands back.
        columns = jnp.einsum("oi,ri->or", matrix.astype(x.dtype), lax.optimization_barrier(rows))
        product = lax.optimization_barrier(columns).T
    else:
        product = jnp.einsum("ri,oi->ro", rows, matrix.astype(x.dtype))
    return product.reshape(*x.shape[:-1], -1)


def _project_in_three_terms(rows: Array, matrix: Array) -> Array:
    """A float32 product that reads bfloat16 weights as they are, with no widened copy.

    Three bfloat16 terms hold all 24 bits of a float32, and each term's products are exact.
    """
    terms = []
    for _ in range(3):
        # XLA may drop a cast there and back, but must keep this rounding.
        terms.append(lax.reduce_precision(rows, exponent_bits=8, mantissa_bits=7))
        rows -= terms[-1]
    narrow = jnp.stack(terms).astype(jnp.bfloat16)
    exact: Any = {"precision": "default", "preferred_element_type": jnp.float32}
    return jnp.einsum("tri,oi->tro", narrow, matrix, **exact).sum(0)


def _last_axis(vector: Array, like: Array) -> Array:
    return jnp.expand_dims(vector, range(like.ndim - 1))


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        self.weight = weight(outputs, inputs)
        self.bias = weight(outputs) if bias else None

    def __call__(self, x: Array) -> Array:
        y = project(x, self.weight[...])
        return y if self.bias is None else y + _last_axis(self.bias[...].astype(y.dtype), y)


class Norm(nnx.Module):
    """RMS or layer normalisation, computed in float32."""

    def __init__(self, size: int, config: Config) -> None:
        self.epsilon, self.offset = config.norm_epsilon, config.norm_offset
        self.weight = weight(size)
        self.bias = weight(size) if config.layer_norm else None

    def __call__(self, x: Array) -> Array:
        y = x.astype(jnp.float32)
        if self.bias is not None:
            y -= y.mean(-1, keepdims=True)
        y *= lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon)
        y *= _last_axis(self.weight[...].astype(jnp.float32) + self.offset, y)
        if self.bias is not None:
            y += _last_axis(self.bias[...].astype(jnp.float32), y)
        return y.astype(x.dtype)
