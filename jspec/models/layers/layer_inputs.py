"""Gemma 4's per-layer inputs: a small embedding of each token for every block."""

import jax.numpy as jnp
from jax import Array

from jspec._internal._flax import nnx
from jspec.models.config import Config
from jspec.models.layers.basic import ACTIVATIONS, Linear, Norm, rows_of, weight


class LayerInputs(nnx.Module):
    matrices = ("embedding",)

    def __init__(self, config: Config) -> None:
        self.size = config.layer_input_size
        width = len(config.layers) * self.size
        self.embedding = weight(config.vocab_size, width)
        self.projection = Linear(config.hidden_size, width)
        self.norm = Norm(self.size, config)

    def __call__(self, tokens: Array, embedded: Array) -> tuple[Array, ...]:
        """[B, T, size] for each block, from its own table and from the main embedding."""
        shape = (*tokens.shape, -1, self.size)
        own = rows_of(self.embedding[...], tokens).astype(embedded.dtype) * self.size**0.5
        projected = self.projection(embedded) * embedded.shape[-1] ** -0.5
        return jnp.unstack(
            (own.reshape(shape) + self.norm(projected.reshape(shape))) * 0.5**0.5, axis=2
        )


class InputMixer(nnx.Module):
    """What a block adds to the residual stream for its input."""

    def __init__(self, config: Config) -> None:
        self.activation = config.activation
        self.gate = Linear(config.hidden_size, config.layer_input_size)
        self.out = Linear(config.layer_input_size, config.hidden_size)
        self.norm = Norm(config.hidden_size, config)

    def __call__(self, x: Array, layer_input: Array) -> Array:
        return self.norm(self.out(ACTIVATIONS[self.activation](self.gate(x)) * layer_input))
