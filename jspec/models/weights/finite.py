"""Finds the weights that hold NaN or infinity."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal._types import PyTree
from jspec.encoded import is_encoded


def nonfinite_weights(tree: PyTree) -> set[str]:
    """Their names. It compiles nothing on a CPU, and elsewhere one small program for each shape."""
    checks = {
        jax.tree_util.keystr(path, simple=True, separator="."): [
            _is_finite(array) for array in jax.tree.leaves(weight) if _holds_floats(array)
        ]
        for path, weight in jax.tree.leaves_with_path(tree, is_encoded)
    }
    return {name for name, finite in jax.device_get(checks).items() if not all(finite)}


def _holds_floats(leaf: object) -> bool:
    return isinstance(leaf, Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _is_finite(array: Array | np.ndarray) -> Array | bool:
    if isinstance(array, np.ndarray):
        return bool(np.isfinite(array).all())
    if array.is_fully_addressable and all(device.platform == "cpu" for device in array.devices()):
        return all(_is_finite(jax.device_get(shard.data)) for shard in array.addressable_shards)
    return _is_finite_on_device(array)


@jax.jit
def _is_finite_on_device(array: Array) -> Array:
    return jnp.isfinite(array).all()
