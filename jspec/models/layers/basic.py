"""The small layers of the decoder. They start as shapes, and a checkpoint fills them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jspec._internal import _device
from jspec._internal._flax import nnx
from jspec.cpu import products
from jspec.cpu.matrices import PackedMatrix
from jspec.encoded import Adjusted, EncodedMatrix, Matrix
from jspec.models.adapters.low_rank import TokenAdapters
from jspec.models.config import Config
from jspec.models.products import quantized_product
from jspec.models.weights.packing import live_rows_of, with_live_rows
from jspec.quantized import Quantized

_LIVE_BLOCK = 8  # rows
_BFLOAT16_ROWS = 16  # which cost a CPU no more than two
_tanh_gelu = functools.partial(jax.nn.gelu, approximate=True)
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
}


def weight(*shape: int) -> nnx.Param:
    return nnx.Param(jnp.zeros(shape))


def rows_of(table: Matrix, indices: Array) -> Array:
    """`table[indices]`, for a table that is far larger than the rows."""
    if isinstance(table, EncodedMatrix):
        return table.rows(indices)
    if table.dtype.itemsize == 2 and _device.plan().wide_cache:
        # A CPU widens the rows to pick them. In a loop, it would widen the whole table beforehand.
        held, at = lax.optimization_barrier((table, indices))
        return held[at]
    return table[indices]


def project(
    x: Array,
    matrix: Matrix,
    *,
    norm: "Norm | None" = None,
    bias: Array | None = None,
    gate: str | None = None,
    scale: float = 1.0,
    residual: Array | None = None,
) -> Array:
    """`residual + scale * gate(norm(x) @ matrix.T + bias)` in the type of `x`.

    The matrix is [out, in], and `bias` is [out] or has a row for each of `x`'s. `gate` names an
    activation for each even output, which then multiplies the next. With a packed matrix, one
    kernel does all of that.
    """
    if isinstance(matrix, PackedMatrix) and (gate is None or gate in products.GATES):
        if norm and not norm.as_rms:
            x, norm = norm(x), None
        rows, bias, added = jax.tree.map(as_rows, (x, bias, residual))
        rms = norm.as_rms if norm else None
        product = products.Product(rows, matrix, rms, bias, added, gate, scale)
        return products.multiply(product).reshape(*x.shape[:-1], -1)

    steps = functools.partial(_project_in_steps, norm=norm, gate=gate, scale=scale)
    if live_rows_of(matrix) is None:
        return steps(x, matrix, bias, residual)
    return _over_live_blocks(steps, x, matrix, bias, residual)


def as_rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def _project_in_steps(
    x: Array,
    matrix: Matrix,
    bias: Array | None,
    residual: Array | None,
    *,
    norm: "Norm | None",
    gate: str | None,
    scale: float,
) -> Array:
    y = _times(norm(x) if norm else x, matrix)
    y = y if bias is None else y + jnp.broadcast_to(bias.astype(y.dtype), y.shape)
    y = gated(y, gate) if gate else y
    y = y if scale == 1 else y * scale
    return y if residual is None else residual + y


def gated(y: Array, activation: str) -> Array:
    """Each even output is activated, and multiplies the next."""
    gates, values = jnp.unstack(y.reshape(*y.shape[:-1], -1, 2), axis=-1)
    return ACTIVATIONS[activation](gates) * values


def _over_live_blocks(
    steps: Callable[[Array, Matrix, Array | None, Array | None], Array],
    x: Array,
    matrix: Matrix,
    bias: Array | None,
    residual: Array | None,
) -> Array:
    """`steps` for a few rows at a time, since those in jnp would otherwise compute every row."""
    bias = None if bias is None else jnp.broadcast_to(bias, (*x.shape[:-1], len(matrix)))
    rows, *added = jax.tree.map(as_rows, (x, bias, residual))
    live, size = jnp.clip(live_rows_of(matrix), 0, len(rows)), min(_LIVE_BLOCK, len(rows))

    def add_block(index: Array, y: Array) -> Array:
        start = jnp.minimum(index * size, len(rows) - size)
        part = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        block = steps(part(rows), with_live_rows(matrix, live - start), *jax.tree.map(part, added))
        return lax.dynamic_update_slice_in_dim(y, block, start, 0)

    result = jax.eval_shape(steps, rows, matrix, *added)
    y = lax.fori_loop(0, -(-live // size), add_block, lax.empty(result.shape, result.dtype))
    return y.reshape(*x.shape[:-1], -1)


def _times(x: Array, matrix: Any) -> Array:
    rows = x.reshape(-1, x.shape[-1])
    if isinstance(matrix, PackedMatrix):
        product = project(rows, matrix)
    elif isinstance(matrix, Quantized):
        product = quantized_product.multiply(rows, matrix)
    elif isinstance(matrix, Adjusted):
        product = _times(rows if matrix.order is None else rows[:, matrix.order], matrix.base)
        if matrix.low_rank is not None:
            product += _times(_times(rows, matrix.low_rank[1]), matrix.low_rank[0])
    elif isinstance(matrix, EncodedMatrix):
        product = matrix.times(rows)
    elif (x.dtype, matrix.dtype) == (jnp.float32, jnp.bfloat16):
        product = _project_in_three_terms(rows, matrix)
    else:
        product = _product(rows, matrix.astype(x.dtype), x.dtype)
    return product.reshape(*x.shape[:-1], -1)


def _product(rows: Array, matrix: Array, dtype: DTypeLike) -> Array:
    plan = _device.plan()
    is_long = len(rows) > plan.text_block and rows.dtype == jnp.float32  # transposing costs more
    if is_long or not plan.weights_left:
        return jnp.einsum("ri,oi->ro", rows, matrix, preferred_element_type=dtype)
    count, wide = len(rows), jnp.promote_types(dtype, jnp.float32)
    if rows.dtype == jnp.bfloat16:
        # With one row, or a 16-bit result, XLA would widen the matrix first: 15 times slower.
        rows = jnp.pad(rows, ((0, -count % _BFLOAT16_ROWS), (0, 0)))
    # The barriers stop XLA from swapping the operands back.
    rows = lax.optimization_barrier(rows)
    columns = jnp.einsum("oi,ri->or", matrix, rows, preferred_element_type=wide)
    return lax.optimization_barrier(columns).T[:count].astype(dtype)


def _project_in_three_terms(rows: Array, matrix: Array) -> Array:
    """A float32 product that reads bfloat16 weights as they are, with no widened copy.

    Three bfloat16 terms hold all 24 bits of a float32, and each term's products are exact.
    """
    terms = []
    for _ in range(3):
        # XLA may drop a cast there and back, but must keep this rounding.
        terms.append(lax.reduce_precision(rows, exponent_bits=8, mantissa_bits=7))
        rows -= terms[-1]
    narrow = jnp.stack(terms, axis=1).reshape(-1, rows.shape[1]).astype(jnp.bfloat16)
    with jax.default_matmul_precision("default"):
        return _product(narrow, matrix, jnp.float32).reshape(len(rows), 3, -1).sum(1)


def soft_cap(logits: Array, cap: float | None) -> Array:
    return logits if cap is None else cap * jnp.tanh(logits / cap)


def last_axis(vector: Array, like: Array) -> Array:
    return jnp.expand_dims(vector, range(like.ndim - 1))


def unit_rms(x: Array, epsilon: float) -> Array:
    """In float32."""
    y = x.astype(jnp.float32)
    return y * lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + epsilon)


class Linear(nnx.Module):
    matrices = ("weight",)  # see `packing`
    adapters: TokenAdapters | None = None  # only within a pass; see `AdapterBank`

    def __init__(self, inputs: int, outputs: int, bias: bool = False, scale: float = 1.0) -> None:
        self.scale = scale  # of its outputs
        self.weight = weight(outputs, inputs)
        self.bias = weight(outputs) if bias else None

    @property
    def is_packed(self) -> bool:
        return isinstance(self.weight.get_value(), PackedMatrix)

    @property
    def live_rows(self) -> Array | None:
        return live_rows_of(self.weight.get_value())

    def __call__(
        self,
        x: Array,
        *,
        norm: "Norm | None" = None,
        gate: str | None = None,
        residual: Array | None = None,
    ) -> Array:
        bias = None if self.bias is None else self.bias[...]
        if self.adapters:
            bias = self.adapters.biases(x, norm, bias, self.live_rows)
        return project(
            x,
            self.weight[...],
            norm=norm,
            bias=bias,
            gate=gate,
            scale=self.scale,
            residual=residual,
        )


class Norm(nnx.Module):
    """RMS or layer normalisation, computed in float32."""

    def __init__(self, size: int, config: Config) -> None:
        self.epsilon, self.offset = config.norm_epsilon, config.norm_offset
        self.weight = weight(size)
        self.bias = weight(size) if config.layer_norm else None

    @property
    def as_rms(self) -> products.RmsNorm | None:
        """For a kernel. None for layer normalisation."""
        is_rms = self.bias is None
        return products.RmsNorm(self.weight[...], self.epsilon, self.offset) if is_rms else None

    def __call__(self, x: Array) -> Array:
        y = x.astype(jnp.float32)
        if self.bias is not None:
            y -= y.mean(-1, keepdims=True)
        y = unit_rms(y, self.epsilon)
        y *= last_axis(self.weight[...].astype(jnp.float32) + self.offset, y)
        if self.bias is not None:
            y += last_axis(self.bias[...].astype(jnp.float32), y)
        return y.astype(x.dtype)
