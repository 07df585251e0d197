"""Rematerialising a block: its gradient keeps only its input and what attention gathered."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _device
from jspec._internal._types import PyTree
from jspec.models.attention.text_attention import ATTENDED

T = TypeVar("T")


def rematerialised(run: Callable[..., T]) -> Callable[..., T]:
    """For a function of a block, its [B, L, H] input, and any other pytrees."""
    saving = jax.checkpoint(run, policy=jax.checkpoint_policies.save_only_these_names(ATTENDED))

    @jax.jit
    def run_block(block: PyTree, x: Array, *others: PyTree) -> T:
        plan = _device.plan()
        if plan.schedules_for_memory or x.shape[0] * x.shape[1] <= plan.text_block:
            return saving(block, x, *others)
        return _backward_in_one_piece(saving, block, x, *others)

    return run_block


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _backward_in_one_piece(function: Callable[..., T], *arguments: PyTree) -> T:
    """XLA starts a CPU's work as early as it can, and so would recompute all blocks at once.

    It can't move work out of a branch, which waits for the gradient of the block above.
    """
    return function(*arguments)


def _pull_back_in_a_branch(_: object, pull_back: Any, cotangents: PyTree) -> PyTree:
    def pulled() -> PyTree:
        gradients = pull_back(cotangents)
        return jax.tree.map(
            lambda leaf: None if leaf.dtype == jax.dtypes.float0 else leaf, gradients
        )

    def never() -> PyTree:
        return jax.tree.map(jnp.zeros_like, pulled())

    return lax.cond(lax.optimization_barrier(True), pulled, never)


_backward_in_one_piece.defvjp(jax.vjp, _pull_back_in_a_branch)
