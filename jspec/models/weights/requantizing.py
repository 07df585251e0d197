"""Keeps a quantised matrix's form when it gets new weights, so that nothing compiles again."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal import _resharding
from jspec.cpu.matrices import Coded
from jspec.encoded import Adjusted, Matrix, as_array
from jspec.quantized import Quantized, quantize_matrix


def form_of(matrix: object) -> str | None:
    """All that a compiled program knows of a matrix's quantisation, in words. None if plain."""
    if isinstance(matrix, Adjusted):
        order = "" if matrix.order is None else ", reordered"
        rank = (
            f", with an adapter of rank {matrix.low_rank[0].shape[-1]}" if matrix.low_rank else ""
        )
        return f"{form_of(matrix.base) or 'plain'}{order}{rank}"
    if not isinstance(matrix, Quantized | Coded):
        return None
    zeros = "" if matrix.zeros is None else " and a zero point"
    return (
        f"{matrix.kind} with a {_scale_dtype(matrix)} scale{zeros} for each {matrix.group} inputs"
    )


def is_quantized_matrix(matrix: object) -> bool:
    return isinstance(matrix.base if isinstance(matrix, Adjusted) else matrix, Quantized | Coded)


def with_dtype(matrix: Any, dtype: np.dtype) -> Any:
    """The same quantised matrix, standing for an array of `dtype`."""
    if matrix.dtype == dtype:
        return matrix
    if not isinstance(matrix, Adjusted):
        return matrix.replace(dtype=dtype) if form_of(matrix) else as_array(matrix).astype(dtype)
    low_rank = jax.tree.map(lambda factor: factor.astype(dtype), matrix.low_rank)
    return matrix.replace(base=with_dtype(matrix.base, dtype), low_rank=low_rank)


def quantized_like(old: Any, values: Array) -> Matrix:
    """`values` in the form of `old`. Its adapter and order stay, and the codes hold the rest."""
    if isinstance(old, Adjusted):
        rest = _unadjusted(values, old.order, old.low_rank)
        return old.replace(base=quantized_like(old.base, rest))
    if not form_of(old):
        return values.astype(old.dtype)
    new = quantize_matrix(values, old.kind, old.group)
    new = new.replace(
        scales=new.scales.astype(_scale_dtype(old)),
        zeros=None if old.zeros is None else jnp.zeros_like(new.scales, jnp.int8),
        dtype=old.dtype,
    )
    is_concrete = isinstance(old, Quantized) and not isinstance(old.codes, jax.core.Tracer)
    if is_concrete and getattr(old.codes, "committed", False):
        return jax.tree.map(lambda leaf, like: _resharding.moved(leaf, like.sharding), new, old)
    return new


@jax.jit
def _unadjusted(values: Array, order: Array | None, low_rank: tuple[Array, Array] | None) -> Array:
    """The inverse of `Adjusted.decoded`."""
    if low_rank is not None:
        values -= jnp.matmul(*low_rank, precision="highest", preferred_element_type=jnp.float32)
    if order is None:
        return values
    return jnp.take_along_axis(values, jnp.broadcast_to(order[..., None, :], values.shape), axis=-1)


def _scale_dtype(matrix: Quantized | Coded) -> np.dtype:
    return matrix.scale_dtype if isinstance(matrix, Coded) else matrix.scales.dtype
