"""What a head is told when it drafts."""

import jax.numpy as jnp
from jax import Array

from jspec._internal._pytree import Pytree, select, static, take
from jspec._internal._types import Notes, PyTree
from jspec.models.protocol import TappedModel


class Root(Pytree):
    """Where each of B rows' trees begins."""

    target: TappedModel
    notes: Notes  # the head's, on the text before the root
    tokens: Array  # [B]
    positions: Array  # [B]
    backend: str = static()


class Nodes(Pytree):
    """W nodes whose children are wanted. Those that earlier passes scored lie in M places."""

    tokens: Array  # [B, W]
    above: Array  # [B, W, M] the places of each one's ancestors, which ascend with depth
    states: PyTree  # [B, M, ...]

    @property
    def depths(self) -> Array:
        return self.above.sum(-1, dtype=jnp.int32)

    def from_parents(self, by_place: Array, for_root: Array) -> Array:
        """[B, W, F] each parent's entry in `by_place` ([B, M, F]), or `for_root` ([B, 1, F])."""
        parents = jnp.where(self.above, jnp.arange(self.above.shape[-1])[None, None], -1).max(-1)
        return select(parents >= 0, take(by_place, parents), for_root)
