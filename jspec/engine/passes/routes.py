"""The experts that each token of a mixture went to.

They lie in pages beside its keys and values, for under 1% of their size. So they follow drafts and
reused prefixes, and any request can ask for them.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal import _memory, _mesh
from jspec.engine.compile import donating
from jspec.engine.passes.scorer import LaidOutPass
from jspec.models.attention.paged import FULL
from jspec.models.protocol import Model, defines

UNKNOWN = -1


class RoutedLayers(NamedTuple):
    """What the engine must know of a mixture.

    Attributes:
        layers: how many have experts.
        experts: in each.
        chosen: of them, by a token.
        share: of the bytes that a pass of one token reads, the part that is experts'.
    """

    layers: int
    experts: int
    chosen: int
    share: float

    @classmethod
    def of(cls, model: Model) -> "RoutedLayers | None":
        """None for a dense model, or one that isn't jspec's decoder."""
        decoder: Any = model
        if routes_shape(model) is None:
            return None
        routing, layers = decoder.config.routing, decoder.config.routed_layers
        experts = [
            (block.side or block.mlp).experts for block in (decoder.blocks[n] for n in layers)
        ]
        stacks = _memory.size_of([(one.up, one.down) for one in experts])
        others = _memory.size_of((decoder.blocks, decoder.tables[1])) - stacks
        read = stacks * routing.chosen / routing.experts
        return cls(len(layers), routing.experts, routing.chosen, round(read / (read + others), 2))

    def blank_page(self, page_size: int) -> Array:
        dtype = np.min_scalar_type(self.experts - 1)
        return jnp.zeros((1, page_size, self.layers * self.chosen), dtype)

    def reads(self, tokens: np.ndarray) -> np.ndarray:
        """The bytes that passes of `tokens` read, against one token's, if each chose at random."""
        chance = self.chosen / self.experts
        return 1 - self.share + self.share * (1 - (1 - chance) ** tokens) / chance


def routes_shape(model: Any) -> tuple[int, int] | None:
    """`Config.routes_shape`, or None for a model that isn't jspec's decoder."""
    return model.config.routes_shape if defines(model, "score_packed") else None


@donating(0)
def write_routes(pages: Array, laid: LaidOutPass, routes: Array, kept: Array) -> Array:
    """Puts the `routes` of the `kept` tokens at their positions."""
    inputs, kept = laid.inputs.leading(len(routes)), kept[: len(routes)]
    columns, slots = jnp.divmod(inputs.positions, pages.shape[1])
    own = jnp.where(kept & inputs.real, laid.tables[FULL][inputs.rows, columns], len(pages))
    values = routes.reshape(len(routes), -1).astype(pages.dtype)
    return _mesh.replicate(pages.at[own, slots].set(values, mode="drop"), _mesh.mesh_of(pages))


class RouteLog:
    """A request's routes on the host. The first that were read stand, whatever is prefilled again.

    Attributes:
        length: the leading tokens that it has them for.
    """

    def __init__(self, shape: tuple[int, int]) -> None:
        self._parts, self.length = [np.zeros((0, *shape), np.int16)], 0

    def add(self, routes: np.ndarray) -> None:
        self._parts.append(routes.reshape(-1, *self._parts[0].shape[1:]).astype(np.int16))
        self.length += len(routes)

    def first(self, tokens: int) -> np.ndarray:
        """[tokens, routed layers, K]."""
        known = np.concatenate(self._parts)[:tokens]
        return np.pad(known, ((0, tokens - len(known)), (0, 0), (0, 0)), constant_values=UNKNOWN)
