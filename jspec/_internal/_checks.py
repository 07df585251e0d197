"""Argument checks. Shapes and types are always checked, values wherever they are concrete."""

import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

INT32_MAX = 2**31 - 1

Numbers: TypeAlias = ArrayLike  # an array, a scalar or nested lists


def concrete(value: object) -> np.ndarray | None:
    """`value` on the host, or None if it is traced or partly lives in another process."""
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True):
            return None
    return np.asarray(value)


def require(
    name: str, value: object, valid: Callable[[np.ndarray], np.ndarray], expected: str
) -> None:
    """Raises unless `valid` holds for every entry of `value`."""
    known = concrete(value)
    if known is not None and not np.all(good := valid(known)):
        culprit = np.broadcast_to(known, np.shape(good))[~np.asarray(good)].flat[0]
        raise ValueError(f"{name} must be {expected}, got {culprit!s}")


def as_array(name: str, value: object) -> Any:
    if isinstance(value, Array):
        return value
    try:
        return jnp.asarray(value) if concrete(value) is None else np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} must be a rectangular array; pad its rows") from None


def integers(name: str, value: object) -> Array:
    """`value` as int32, from any integer type."""
    array = as_array(name, value)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        got = repr(value) if isinstance(value, str) else array.dtype
        raise TypeError(f"{name} must hold integers, got {got}")
    if not np.can_cast(array.dtype, np.int32):
        require(name, array, lambda x: (x >= -INT32_MAX) & (x <= INT32_MAX), "within 32 bits")
    return array.astype(np.int32)


def floats(name: str, value: object) -> Array:
    """`value` as float32, from any real type."""
    array = as_array(name, value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    with np.errstate(over="ignore"):  # too large a value becomes inf, which the caller judges
        return array.astype(np.float32)


def fraction(name: str, value: object) -> Array:
    """`value` as float32 from 0 to 1."""
    array = floats(name, value)
    require(name, array, lambda x: (x >= 0) & (x <= 1), "from 0 to 1")
    return array


def count(name: str, value: object, low: int = 1, high: int = INT32_MAX) -> int:
    """A static size from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a static integer, got {value!r}")
    if not low <= int(value) <= high:
        bounds = f"at least {low}" if int(value) < low and high == INT32_MAX else None
        raise ValueError(f"{name} must be {bounds or f'from {low} to {high}'}, got {value}")
    return int(value)


def per_row(name: str, value: Array, batch: int) -> Array:
    """A scalar or [B] as [B]."""
    if np.shape(value) not in ((), (1,), (batch,)):
        raise ValueError(f"{name} must be a scalar or have shape ({batch},), got {np.shape(value)}")
    return jnp.broadcast_to(value, (batch,))
