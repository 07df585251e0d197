"""Giving a model other weights."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

M = TypeVar("M")


def with_params(model: M, params: Any) -> M:
    """`model` with other weights. Nothing is copied, and nothing compiles again.

    Args:
        model: any `Model`.
        params: a pytree with the model's leaves in the model's order: the `params` of
            `from_function`, an `nnx.State` of the model, or a model of the same kind.
    """
    named, structure = jax.tree.flatten_with_path(model)
    leaves = jax.tree.leaves(params)
    if len(leaves) != len(named):
        raise ValueError(f"the model has {len(named)} weights, but params has {len(leaves)}")
    for (path, old), new in zip(named, leaves, strict=True):
        expected, given = ((jnp.shape(x), jnp.result_type(x).name) for x in (old, new))
        if expected != given:
            raise ValueError(f"weight {jax.tree_util.keystr(path)} is {expected}, got {given}")
    return jax.tree.unflatten(structure, leaves)
