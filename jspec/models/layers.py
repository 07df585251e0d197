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
    """`x @ matrix.T` for a matrix stored [out, in].

    For the few rows of a decoding pass, XLA on a CPU is several times faster with the weights on
    the left, since it then streams them without repacking. The barriers stop it from undoing that.
    """
    if not _device.is_cpu():
        return jnp.einsum("...i,oi->...o", x, matrix)
    rows = lax.optimization_barrier(x.reshape(-1, x.shape[-1]))
    columns = lax.optimization_barrier(lax.dot_general(matrix, rows, (((1,), (1,)), ((), ()))))
    return columns.T.reshape(*x.shape[:-1], -1)


def _last_axis(vector: Array, like: Array) -> Array:
    return jnp.expand_dims(vector, range(like.ndim - 1))


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        self.weight = weight(outputs, inputs)
        self.bias = weight(outputs) if bias else None

    def __call__(self, x: Array) -> Array:
        y = project(x, self.weight[...])
        return y if self.bias is None else y + _last_axis(self.bias[...], y)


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
