"""The feed-forward half of a block: one MLP, or a mixture of experts."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._flax import nnx
from jspec.models.config import Config, Layer
from jspec.models.dispatch import Weights, dispatch
from jspec.models.layers import ACTIVATIONS, Linear, Norm, last_axis, project, unit_rms, weight


def feed_forward(config: Config, layer: Layer) -> "MLP | Mixture":
    is_replaced = layer.routed and config.routing and not config.routing.beside_mlp
    return Mixture(config) if is_replaced else MLP(config)


class MLP(nnx.Module):
    """Gate and up rows alternate, so shards hold whole pairs."""

    def __init__(self, config: Config) -> None:
        self.activation, self.gated = config.activation, config.gated_mlp
        self.up = Linear(config.hidden_size, config.mlp_size * (1 + self.gated), config.mlp_bias)
        self.down = Linear(config.mlp_size, config.hidden_size, config.mlp_bias)

    @jax.named_scope("mlp")
    def __call__(self, x: Array, norm: Norm | None = None, residual: Array | None = None) -> Array:
        hidden = self.up(x, norm=norm, gate=self.activation if self.gated else None)
        hidden = hidden if self.gated else ACTIVATIONS[self.activation](hidden)
        return self.down(hidden, residual=residual)


class Experts(nnx.Module):
    """Gated MLPs, and the router that chooses among them."""

    matrices = ("up", "down")

    def __init__(self, config: Config) -> None:
        assert config.routing is not None
        self.routing, self.activation = config.routing, config.activation
        count, size = self.routing.experts, self.routing.expert_size
        self.router = Linear(config.hidden_size, count)
        self.up = weight(count, 2 * size, config.hidden_size)
        self.down = weight(count, config.hidden_size, size)

    def route(self, x: Array) -> tuple[Array, Array]:
        """The [B, T, K] weights of each token's experts, and their indices."""
        probs = jax.nn.softmax(self.router(x).astype(jnp.float32))
        gates, chosen = lax.top_k(probs, self.routing.chosen)
        return gates / gates.sum(-1, keepdims=True) if self.routing.normalized else gates, chosen

    @jax.named_scope("experts")
    def __call__(self, x: Array, gates: Array, chosen: Array) -> Array:
        activation, rows = self.activation, x.reshape(-1, x.shape[-1])

        def expert(weights: Weights, rows: Array) -> Array:
            up, down = weights
            return project(project(rows, up, gate=activation), down)

        weights = self.up[...], self.down[...]
        outputs = dispatch(expert, weights, rows, chosen.reshape(len(rows), -1))
        return (outputs.reshape(*gates.shape, -1) * gates[..., None]).sum(-2).astype(x.dtype)


class Mixture(nnx.Module):
    """Experts in place of the MLP, perhaps with a shared one that every token passes through."""

    def __init__(self, config: Config) -> None:
        self.experts = Experts(config)
        size = self.experts.routing.shared_size
        self.shared = MLP(dataclasses.replace(config, mlp_size=size)) if size else None
        self.shared_gate = Linear(config.hidden_size, 1) if size else None

    def __call__(self, x: Array, norm: Norm | None = None, residual: Array | None = None) -> Array:
        x = norm(x) if norm else x
        y = self.experts(x, *self.experts.route(x))
        if self.shared and self.shared_gate:
            y += jax.nn.sigmoid(self.shared_gate(x)) * self.shared(x)
        return y if residual is None else residual + y


class SideExperts(nnx.Module):
    """Experts beside the MLP, as in Gemma 4. They read the residual stream through own norms."""

    def __init__(self, config: Config) -> None:
        size, self.epsilon = config.hidden_size, config.norm_epsilon
        self.experts = Experts(config)
        self.router_scale, self.expert_scales = weight(size), weight(self.experts.routing.experts)
        self.input_norm, self.output_norm = Norm(size, config), Norm(size, config)
        self.dense_norm = Norm(size, config)

    def __call__(self, x: Array, dense: Array) -> Array:
        """Adds the experts' output for the stream `x` to `dense`, the MLP's."""
        scale = last_axis(self.router_scale[...], x).astype(jnp.float32) * x.shape[-1] ** -0.5
        gates, chosen = self.experts.route((unit_rms(x, self.epsilon) * scale).astype(x.dtype))
        routed = self.experts(self.input_norm(x), gates * self.expert_scales[...][chosen], chosen)
        return self.dense_norm(dense) + self.output_norm(routed)
