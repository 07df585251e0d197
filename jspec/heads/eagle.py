"""EAGLE-3 and 3.1."""

import jax.numpy as jnp
from jax import Array

from jspec._internal._flax import nnx
from jspec.heads.config import EagleOptions, HeadConfig
from jspec.heads.layers import ChainScope, HeadLayer, Scope
from jspec.heads.shifted import ShiftedHead
from jspec.models.inputs import FINAL
from jspec.models.layers.attention_layer import KeysAndValues
from jspec.models.layers.basic import Linear, Norm
from jspec.models.protocol import TappedModel


class EagleHead(ShiftedHead):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        assert isinstance(config.options, EagleOptions)
        self.options, layer = config.options, config.layer
        size, joined = layer.hidden_size, len(config.taps) * config.target_size
        per_tap = config.taps if self.options.fc_norm else ()
        self.tap_norms = nnx.List([Norm(config.target_size, layer) for _ in per_tap])
        self.input_norm = Norm(joined, layer) if self.options.norm_before_fc else None
        self.fc = None if config.taps == (FINAL,) else Linear(joined, size)
        self.state_norm = Norm(size, layer)
        self.blocks = nnx.List(
            [HeadLayer(layer, n, size if n else 2 * size) for n in range(len(layer.layers))]
        )

    def _fuse(self, taps: Array) -> Array:
        if len(self.tap_norms):
            taps = jnp.stack([norm(taps[:, :, n]) for n, norm in enumerate(self.tap_norms)], axis=2)
        joined = taps.reshape(*taps.shape[:2], -1)
        joined = self.input_norm(joined) if self.input_norm else joined
        return self.fc(joined) if self.fc else joined

    def _run(
        self, target: TappedModel, tokens: Array, states: Array, scope: Scope | ChainScope
    ) -> tuple[Array, list[KeysAndValues]]:
        embedded = self._embed(target, tokens)
        states = states.astype(embedded.dtype)
        normed, entries = self.state_norm(states), list[KeysAndValues]()
        x = normed if self.options.norm_before_residual else states
        for block in self.blocks:
            if entries:
                inputs = block.attention_norm(x)
            else:
                inputs = jnp.concatenate([block.attention_norm(embedded), normed], axis=-1)
            attended, own = block.attend(inputs, scope)
            x += attended
            x += block.mlp(block.mlp_norm(x))
            entries.append(own)
        return x, entries

    def _read_out(self, target: TappedModel, outputs: Array) -> tuple[Array, Array]:
        normed = self.norm(outputs)
        return self._logits(target, normed), normed if self.options.norm_output else outputs
