"""The multi-token prediction layer that Qwen3.5's checkpoints hold, used again at each depth."""

import jax.numpy as jnp
from jax import Array

from jspec._internal._flax import nnx
from jspec.heads.config import HeadConfig
from jspec.heads.layers import ChainScope, HeadLayer, Scope
from jspec.heads.shifted import ShiftedHead
from jspec.models.layers.attention_layer import KeysAndValues
from jspec.models.layers.basic import Linear, Norm
from jspec.models.protocol import TappedModel


class MtpHead(ShiftedHead):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        layer, size = config.layer, config.layer.hidden_size
        self.embedding_norm, self.state_norm = Norm(size, layer), Norm(size, layer)
        self.fc = Linear(2 * size, size)
        self.blocks = nnx.List([HeadLayer(layer, 0)])

    def _fuse(self, taps: Array) -> Array:
        return taps[:, :, 0]

    def _run(
        self, target: TappedModel, tokens: Array, states: Array, scope: Scope | ChainScope
    ) -> tuple[Array, list[KeysAndValues]]:
        embedded, block = self.embedding_norm(self._embed(target, tokens)), self.blocks[0]
        x = self.fc(jnp.concatenate([embedded, self.state_norm(states.astype(embedded.dtype))], -1))
        attended, own = block.attend(block.attention_norm(x), scope)
        x += attended
        return x + block.mlp(block.mlp_norm(x)), [own]

    def _read_out(self, target: TappedModel, outputs: Array) -> tuple[Array, Array]:
        normed = self.norm(outputs)
        return self._logits(target, normed), normed
