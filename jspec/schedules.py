"""How the length of a chain of drafts changes from step to step."""

import math
import numbers

import jax.numpy as jnp
from jax import Array

from jspec._internal import _checks
from jspec._internal._pytree import Pytree, static

__all__ = ["MAX_K", "Schedule"]

MAX_K = 32


class Schedule(Pytree):
    """Lengthens a chain after a step that kept all of it, and shortens it otherwise.

    Attributes:
        k: the drafts in the first step, from 1 to `MAX_K` (32).
        scheduler: after a fully accepted step k grows by floor(k * scheduler). Otherwise it shrinks
            by (k - accepted - 1) // scheduler. It stays from 1 to `MAX_K`; 0 keeps it fixed.
    """

    k: int = static()
    scheduler: float = static()

    def __init__(self, k: int = 5, scheduler: float = 2) -> None:
        if isinstance(scheduler, bool) or not isinstance(scheduler, numbers.Real):
            raise TypeError(f"scheduler must be a number, got {scheduler!r}")
        if not 0 <= float(scheduler) < math.inf:
            raise ValueError(f"scheduler must be finite and at least 0, got {scheduler}")
        self._set(k=_checks.count("k", k, 1, MAX_K), scheduler=scheduler)

    def next(self, k: Array, accepted: Array) -> Array:
        """The next step's k, after one that drafted `k` and kept `accepted`, both [B]."""
        if self.scheduler == 0:
            return jnp.asarray(k)
        # Tables made in Python, since float32 rounds the other way for settings such as 0.1.
        counts = range(MAX_K + 1)
        growth = jnp.array([int(min(n * self.scheduler, MAX_K)) for n in counts], jnp.int32)
        shrink = jnp.array([int(min(n // self.scheduler, MAX_K)) for n in counts], jnp.int32)
        changed = jnp.where(accepted >= k, k + growth[k], k - shrink[k - accepted - 1])
        return jnp.clip(changed, 1, MAX_K)
