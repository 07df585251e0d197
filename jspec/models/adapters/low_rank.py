"""A matrix's adapters in a pass whose tokens each use another. An update is a bias for a token."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal._pytree import Pytree, static
from jspec.cpu import low_rank as cpu_kernels


class StackedFactors(Pytree):
    """S adapters' factors for a matrix that fuses P modules, padded with zeros to one rank.

    Attributes:
        downs: [S, P, rank, inputs].
        ups: [S, rank, outputs], scaled, with the modules end to end.
        ranks: [S, P] without the padding.
        shares: the matrix's outputs lie in groups, with this many of each module's in each.
    """

    downs: Any
    ups: Any
    ranks: Any
    shares: tuple[int, ...] = static()


class TokenAdapters(Pytree):
    """One matrix's stacked factors, and which of them each token of a pass uses.

    Attributes:
        slots: each token's place among the S, or -1 for none.
        outputs: which of the factors' outputs each of the matrix's is, if it repeats some.
        on_kernels: whether the model runs on the CPU kernels.
    """

    factors: StackedFactors
    slots: Array
    outputs: np.ndarray | None
    on_kernels: bool = static()

    def biases(self, x: Array, norm: Any, bias: Array | None, live_rows: Array | None) -> Array:
        """[..., outputs] in float32: `bias` plus each token's update for `norm(x)`."""
        rows, factors = x.reshape(-1, x.shape[-1]), self.factors
        if self.on_kernels:
            rms = norm and norm.as_rms
            rows = norm(rows) if norm and not rms else rows
            arrays = factors.downs, factors.ups, factors.ranks
            y = cpu_kernels.add_low_rank(
                rows, rms, live_rows, self.slots, arrays, factors.shares, bias
            )
        else:
            y = updates_in_jnp(norm(rows) if norm else rows, self.slots, factors)
            y = y if self.outputs is None else y[:, self.outputs]
            y = y if bias is None else y + bias[None].astype(jnp.float32)
        return y.reshape(*x.shape[:-1], -1)


def updates_in_jnp(rows: Array, slots: Array, factors: StackedFactors) -> Array:
    """Every token meets every slot, so products have one shape, and the others add exact zeros."""
    hidden = jnp.einsum("ti,spri->ptsr", rows, factors.downs, preferred_element_type=jnp.float32)
    is_own = slots[:, None] == jnp.arange(len(factors.downs))[None]
    hidden = jnp.where(is_own[None, ..., None], hidden, 0).astype(rows.dtype)
    groups = factors.ups.shape[-1] // sum(factors.shares)
    ups = jnp.split(factors.ups, groups * np.cumsum(factors.shares[:-1], dtype=int), axis=-1)
    parts = [
        jnp.einsum("tsr,sro->to", own, up, preferred_element_type=jnp.float32)
        for own, up in zip(hidden, ups, strict=True)
    ]
    grouped = [part.reshape(len(rows), groups, -1) for part in parts]
    return jnp.concatenate(grouped, axis=-1).reshape(len(rows), -1)
