"""The checks and the writes that the ops share. In a shape, None is any size."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal import _checks
from jspec._internal._checks import Numbers
from jspec._internal._types import PyTree

Shape = tuple[int | None, ...]


def typed(name: str, value: Numbers, kind: type, shape: Shape) -> Array:
    """`value` unconverted, if its type is of `kind` and it has `shape`."""
    array = _checks.as_array(name, value)
    if array.size and not jnp.issubdtype(array.dtype, kind):
        raise TypeError(f"{name} must have dtype {kind.__name__}, got {array.dtype}")
    fits = all(size in (None, actual) for size, actual in zip(shape, array.shape, strict=False))
    if array.ndim != len(shape) or not fits:
        expected = ", ".join("_" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{expected}], got {list(array.shape)}")
    return array


def buffer(name: str, value: Numbers, shape: Shape) -> Array:
    """An integer buffer, which keeps its type."""
    array = typed(name, value, np.integer, shape)
    if not isinstance(array, Array):
        _checks.integers(name, array)  # JAX would wrap 64-bit values silently
    return jnp.asarray(array)


def indices(
    name: str, value: Numbers, shape: Shape, low: int | None = None, high: int = _checks.INT32_MAX
) -> Array:
    """`value` as int32. If it is concrete, each entry must be from `low` to `high`."""
    array = _checks.integers(name, typed(name, value, np.integer, shape))
    if low is not None:
        bounds = f"at least {low}" if high == _checks.INT32_MAX else f"from {low} to {high}"
        _checks.require(name, array, lambda x: (x >= low) & (x <= high), bounds)
    return jnp.asarray(array)


def at_most(what: str, value: Numbers, high: int) -> None:
    _checks.require(what, value, lambda x: x <= high, f"at most {high}")


def read(source: Array, index: Any, otherwise: Any) -> Array:
    """`source[index]`, and `otherwise` wherever the index is negative or too high."""
    index = jnp.broadcast_arrays(*(index if isinstance(index, tuple) else (index,)))
    if source.size == 0:
        return jnp.broadcast_to(otherwise, index[0].shape)
    inside = [(at >= 0) & (at < size) for at, size in zip(index, source.shape, strict=True)]
    values = source.at[tuple(index)].get(mode="clip").astype(jnp.result_type(otherwise))
    return jnp.where(functools.reduce(jnp.logical_and, inside), values, otherwise)


def write(target: Array, index: Array | tuple[Array, ...], values: Array) -> Array:
    """Sets `target[index]`. An index that is negative or too high writes nothing."""
    if target.size == 0:
        return target
    values = values.astype(target.dtype)
    return target.at[index].set(values, mode="drop", wrap_negative_indices=False)


def on_jnp(op: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """SGLang's `_cpu` namesake of `op`."""
    namesake = functools.partial(op, backend="jnp")
    vars(namesake).update(
        __name__=f"{op.__name__}_cpu",
        __doc__=f'`{op.__name__}` with `backend="jnp"`: the same arguments and shapes.',
    )
    return namesake
