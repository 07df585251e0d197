"""The layer that heads with keys of their own are built from."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jspec._internal._flax import nnx
from jspec._internal._operands import AttentionSettings
from jspec._internal._pytree import Pytree, static
from jspec.cpu.library import CPU_KERNELS
from jspec.models.attention.portable_attention import KVBlock
from jspec.models.attention.tree_attention import attend
from jspec.models.config import Config
from jspec.models.layers import rope
from jspec.models.layers.attention_layer import Attention, KeysAndValues, swapped
from jspec.models.layers.basic import Norm
from jspec.models.layers.feed_forward import feed_forward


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


class ChainScope(Pytree):
    """What one node of each of T chains attends to, in training: the text, and its own chain."""

    positions: Array  # [B, T]
    text: Earlier
    above: tuple[list[KeysAndValues], ...] = ()  # [B, kv_heads, T, head_size], from the root down

    def below(self, entries: list[KeysAndValues]) -> "ChainScope":
        """That of each node's child."""
        return ChainScope(self.positions + 1, self.text, (*self.above, entries))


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

    def attend(self, x: Array, scope: Scope | ChainScope) -> tuple[Array, KeysAndValues]:
        """Attention's output for normed `x`, and the keys and values of `x`."""
        queries, gates, own = self.project(x, scope.positions)
        if isinstance(scope, ChainScope):
            return self.attention.output(self._along_chains(queries, own, scope), gates), own
        return self.attention.output(self._over_scope(queries, own, scope), gates), own

    def _over_scope(self, queries: Array, own: KeysAndValues, scope: Scope) -> Array:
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
        return attend(queries, tree, cache, first_slots, scope.lengths, settings, backend)

    def _along_chains(self, queries: Array, own: KeysAndValues, scope: ChainScope) -> Array:
        """A chain's own keys take one dot product each, in place of a T by T product and a mask."""
        chain, visible = [*(level[self.index] for level in scope.above), own], scope.text.visible
        if window := self.config.layers[self.index].window:
            chain = chain[-window:]
            visible &= scope.positions[..., None] - scope.text.positions[:, None] < window
        (batch, length, _, size), (keys, values) = queries.shape, scope.text.layers[self.index]
        grouped = queries.reshape(batch, length, self.config.kv_heads, -1, size)
        grouped = grouped.transpose(0, 2, 3, 1, 4) * self.config.attention_scale

        scores = jnp.einsum("bhgtd,bhsd->bhgts", grouped, keys, preferred_element_type=jnp.float32)
        scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
        near = [(grouped * key[:, :, None]).sum(-1, jnp.float32, keepdims=True) for key, _ in chain]
        peak = lax.stop_gradient(functools.reduce(jnp.maximum, near, scores.max(-1, keepdims=True)))
        weights = jnp.exp(scores - peak)
        mixed = jnp.einsum("bhgts,bhsd->bhgtd", weights.astype(values.dtype), values)
        total = weights.sum(-1, keepdims=True)
        for score, (_, value) in zip(near, chain, strict=True):
            mixed += jnp.exp(score - peak) * value[:, :, None]
            total += jnp.exp(score - peak)
        return (mixed / total).transpose(0, 3, 1, 2, 4).reshape(queries.shape).astype(queries.dtype)
