"""The feed-forward half of a block: one MLP, or a mixture of experts."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal._flax import nnx
from jspec.models.config import Config, Layer
from jspec.models.layers.basic import ACTIVATIONS, Linear, Norm, last_axis, unit_rms, weight
from jspec.models.layers.experts import Experts
from jspec.models.layers.routing import RoutingInputs


def feed_forward(config: Config, layer: Layer) -> "MLP | Mixture":
    is_replaced = layer.routed and config.routing and not config.routing.beside_mlp
    return Mixture(config) if is_replaced else MLP(config)


class MLP(nnx.Module):
    """Gate and up rows alternate, so shards hold whole pairs."""

    def __init__(self, config: Config) -> None:
        self.activation, self.gated = config.activation, config.gated_mlp
        self.up = Linear(config.hidden_size, config.mlp_size * (1 + self.gated), config.mlp_bias)
        self.down = Linear(
            config.mlp_size, config.hidden_size, config.mlp_bias, config.residual_scale
        )

    @jax.named_scope("mlp")
    def __call__(self, x: Array, norm: Norm | None = None, residual: Array | None = None) -> Array:
        hidden = self.up(x, norm=norm, gate=self.activation if self.gated else None)
        hidden = hidden if self.gated else ACTIVATIONS[self.activation](hidden)
        return self.down(hidden, residual=residual)


class Mixture(nnx.Module):
    """Experts in place of the MLP, perhaps with a shared one that every token passes through."""

    def __init__(self, config: Config) -> None:
        self.experts, self.scale = Experts(config), config.residual_scale
        size = self.experts.routing.shared_size
        self.shared = MLP(dataclasses.replace(config, mlp_size=size)) if size else None
        self.shared_gate = Linear(config.hidden_size, 1) if size else None

    def __call__(self, x: Array, norm: Norm | None = None, residual: Array | None = None) -> Array:
        return self.routed(x, norm, residual, RoutingInputs())[0]

    def routed(
        self, x: Array, norm: Norm | None, residual: Array | None, inputs: RoutingInputs
    ) -> tuple[Array, Array]:
        """Its output, and each token's experts."""
        gates, chosen = self.experts.route(x, norm, inputs)
        if self.shared and self.shared_gate:
            shared = jax.nn.sigmoid(self.shared_gate(x, norm=norm)) * self.shared(x, norm)
            residual = shared if residual is None else residual + shared
        return self.experts(x, gates * self.scale, chosen, inputs, norm, residual), chosen


class SideExperts(nnx.Module):
    """Experts beside the MLP, as in Gemma 4. They read the residual stream through own norms."""

    def __init__(self, config: Config) -> None:
        size, self.epsilon = config.hidden_size, config.norm_epsilon
        self.experts = Experts(config)
        self.router_scale, self.expert_scales = weight(size), weight(self.experts.routing.experts)
        self.input_norm, self.output_norm = Norm(size, config), Norm(size, config)
        self.dense_norm = Norm(size, config)

    def __call__(self, x: Array, dense: Array, inputs: RoutingInputs) -> tuple[Array, Array]:
        """`dense`, the MLP's output, plus the experts' for the stream `x`; and who was chosen."""
        scale = last_axis(self.router_scale[...], x).astype(jnp.float32) * x.shape[-1] ** -0.5
        scaled = (unit_rms(x, self.epsilon) * scale).astype(x.dtype)
        gates, chosen = self.experts.route(scaled, None, inputs)
        gates *= self.expert_scales[...][chosen]
        routed = self.experts(x, gates, chosen, inputs, self.input_norm)
        return self.dense_norm(dense) + self.output_norm(routed), chosen
