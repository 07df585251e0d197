"""The layer that heads with keys of their own are built from."""

import jax.numpy as jnp
from jax import Array

from jspec._flax import nnx
from jspec._pytree import Pytree, static
from jspec.cpu.library import CPU_KERNELS
from jspec.models import rope
from jspec.models.attention import attend
from jspec.models.attention_layer import Attention, KeysAndValues, swapped
from jspec.models.config import Config
from jspec.models.feed_forward import feed_forward
from jspec.models.layers import Norm
from jspec.models.portable_attention import KVBlock
from jspec.pallas.attention import AttentionSettings


class Earlier(Pytree):
    """M keys that are in no cache: a tree's earlier nodes, or in training the text."""

    layers: list[KeysAndValues]  # [B, kv_heads, M, head_size] each
    positions: Array  # [B, M]
    visible: Array  # [B, T, M]


class Scope(Pytree):
    """What T new tokens attend to. Windows are left to the layers."""

    positions: Array  # [B, T]
    among: Array  # [B, T, T]
    earlier: tuple[Earlier, ...] = ()
    cache: list[KeysAndValues] | None = None
    lengths: Array | None = None  # [B] the slots of the cache
    backend: str = static(default="jnp")
    first_slot: int = static(default=0)  # of the cache, which holds position 0


def repeated(mask: Array, batch: int) -> Array:
    return jnp.broadcast_to(mask, (batch, *mask.shape))


class HeadLayer(nnx.Module):
    """The parts of a pre-norm layer. Each kind of head joins them in its own way."""

    def __init__(self, config: Config, index: int, input_size: int | None = None) -> None:
        self.config, self.index, size = config, index, config.hidden_size
        self.attention_norm, self.attention = Norm(size, config), Attention(config, input_size)
        self.mlp_norm, self.mlp = Norm(size, config), feed_forward(config, config.layers[index])

    def project(self, x: Array, positions: Array) -> tuple[Array, Array | None, KeysAndValues]:
        """The queries, their gates, and the keys and values as a cache holds them."""
        rotary = self.config.layers[self.index].rope
        rotation = rope.rotation(rotary, positions) if rotary else None
        queries, gates, own = self.attention.project(x, rotation)
        assert own is not None
        return queries, gates, swapped(own)

    def attend(self, x: Array, scope: Scope) -> tuple[Array, KeysAndValues]:
        """Attention's output for normed `x`, and the keys and values of `x`."""
        queries, gates, own = self.project(x, scope.positions)
        parts = [(*part.layers[self.index], part.visible) for part in scope.earlier]
        keys, values, visible = (
            jnp.concatenate(arrays, axis=2)
            for arrays in zip(*parts, (*own, scope.among), strict=True)
        )
        first_slots = jnp.zeros_like(scope.positions)
        if window := self.config.layers[self.index].window:
            places = jnp.hstack([*(part.positions for part in scope.earlier), scope.positions])
            visible &= abs(scope.positions[..., None] - places[:, None]) < window
            first_slots = jnp.maximum(scope.positions - window + 1, 0)
        first_slots += scope.first_slot
        cache = scope.cache[self.index] if scope.cache else None
        settings = AttentionSettings(self.config.attention_scale, cap=None, slot_axis=2)
        tree = KVBlock(keys, values, visible)
        backend = CPU_KERNELS if self.attention.qkv.is_packed else scope.backend
        mixed = attend(queries, tree, cache, first_slots, scope.lengths, settings, backend)
        return self.attention.output(mixed, gates), own
