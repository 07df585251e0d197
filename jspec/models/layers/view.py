"""What a layer needs to know about a pass, worked out once for all layers of its kind."""

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal._pytree import Pytree, static
from jspec.models.attention.cache import Path
from jspec.models.config import Layer
from jspec.models.inputs import Inputs
from jspec.models.layers import rope
from jspec.models.layers.routing import RoutingInputs


class View(Pytree):
    """The fields are those of `Inputs`, and of the layer's `Rope`."""

    slots: Array
    prefix_lengths: Array
    tree_mask: Array
    real: Array
    rotation: rope.Rotation | None
    query_scale: Array | None  # [B, T, 1, 1]
    everything: Path  # all the pass's tokens, padding too
    window: int | None = static()
    tentative: bool = static()
    backend: str = static()

    @classmethod
    def of(cls, inputs: Inputs, layer: Layer) -> "View":
        rotation, query_scale = rope.placement(layer.rope, inputs.positions)
        # The barrier keeps XLA from recomputing the sines in every layer.
        slots, lengths, mask, rotation = jax.lax.optimization_barrier(
            (inputs.slots, inputs.prefix_lengths, inputs.tree_mask, rotation)
        )
        batch, length = slots.shape
        everything = Path.leading(slots[:, 0], jnp.full(batch, length), length)
        everything = everything.replace(backend=inputs.backend)
        settings = layer.window, inputs.tentative, inputs.backend
        return cls(slots, lengths, mask, inputs.real, rotation, query_scale, everything, *settings)

    def routing_inputs(self, forced: Array | None) -> RoutingInputs:
        return RoutingInputs(self.real, forced, self.backend)
