"""One block of the decoder."""

from typing import TypeAlias

from jax import Array

from jspec._internal._flax import nnx
from jspec._internal._types import Cache
from jspec.models.config import Config, Layer
from jspec.models.layers.attention_layer import Attention, AttentionPass, KeysAndValues
from jspec.models.layers.basic import Norm, weight
from jspec.models.layers.delta_layer import DeltaLayer, DeltaPass, PackedDeltaPass, Recurrent
from jspec.models.layers.feed_forward import Mixture, SideExperts, feed_forward
from jspec.models.layers.layer_inputs import InputMixer
from jspec.models.layers.routing import RoutingInputs
from jspec.models.layers.view import View
from jspec.models.packed import PackedView
from jspec.models.training.texts import TextView

# None in a block that borrows its keys and values.
BlockCache: TypeAlias = KeysAndValues | Recurrent | None
BlockPass: TypeAlias = AttentionPass | DeltaPass | PackedDeltaPass | None


class Block(nnx.Module):
    """Attention or the delta rule, then a feed-forward layer. Most have none of the other parts."""

    def __init__(self, config: Config, layer: Layer) -> None:
        config, size = config.sized_for(layer), config.hidden_size
        self.attention_norm = Norm(size, config) if config.input_norms else None
        self.attention = None if layer.recurrent else Attention(config, layer=layer)
        self.delta = DeltaLayer(config) if layer.recurrent else None
        self.mlp_norm = Norm(size, config) if config.input_norms else None
        self.mlp = feed_forward(config, layer)
        has_side = layer.routed and config.routing and config.routing.beside_mlp
        self.side = SideExperts(config) if has_side else None
        self.attention_output_norm = Norm(size, config) if config.output_norms else None
        self.mlp_output_norm = Norm(size, config) if config.output_norms else None
        self.input_mixer = InputMixer(config) if config.layer_input_size else None
        self.scale = weight(1) if config.block_scales else None

    @property
    def cache_owner(self) -> Attention | DeltaLayer:
        owner = self.attention or self.delta
        assert owner is not None
        return owner

    def __call__(
        self,
        x: Array,
        view: View | PackedView | TextView,
        cache: Cache,
        borrowed: AttentionPass | None,
        layer_input: Array | None,
        routed: Array | None = None,
    ) -> tuple[Array, BlockPass, Array | None]:
        """The stream after it, what its cache is to keep, and the [B, T, K] experts that it used.

        `cache` is its `cache_owner`'s, or None in a pass that has no cache. `routed` is
        `RoutingInputs.forced`.
        """
        owner, norm = self.cache_owner, self.attention_norm
        after: BlockPass
        if isinstance(owner, DeltaLayer):
            y, after = owner(norm(x) if norm else x, view, cache)
            x = self.add_attended(x, y)
        elif self.attention_output_norm:
            y, after = owner(x, view, cache, borrowed, norm)
            x = self.add_attended(x, y)
        else:
            x, after = owner(x, view, cache, borrowed, norm, residual=x)
        x, chosen = self.finish(x, layer_input, view.routing_inputs(routed))
        return x, after, chosen

    def add_attended(self, x: Array, attended: Array) -> Array:
        norm = self.attention_output_norm
        return x + (norm(attended) if norm else attended)

    def finish(
        self, x: Array, layer_input: Array | None = None, routing: RoutingInputs = RoutingInputs()
    ) -> tuple[Array, Array | None]:
        """All that follows attention, and any experts that it used."""
        residual = None if self.side or self.mlp_output_norm else x  # which the product then adds
        if isinstance(self.mlp, Mixture):
            y, chosen = self.mlp.routed(x, self.mlp_norm, residual, routing)
        else:
            y, chosen = self.mlp(x, self.mlp_norm, residual), None
        if self.side:
            y, chosen = self.side(x, y, routing)
        y = self.mlp_output_norm(y) if self.mlp_output_norm else y
        x = x + y if residual is None else y
        if self.input_mixer and layer_input is not None:
            x += self.input_mixer(x, layer_input)
        return x if self.scale is None else x * self.scale[...][0].astype(x.dtype), chosen
