"""One configurable transformer decoder, for every supported architecture."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jspec import _device, _mesh
from jspec._pytree import Pytree
from jspec.models import attention, rope
from jspec.models.cache import write_cache
from jspec.models.config import Config, Layer
from jspec.models.layers import ACTIVATIONS, Linear, Norm, project, weight
from jspec.models.protocol import Inputs, Scores

KeysAndValues = tuple[Array, Array]  # [B, kv_heads, S, head_size] each


class _View(Pytree):
    """What one kind of layer needs to know about a pass, worked out once."""

    slots: Array
    mask: Array
    filled: Array | None
    rotation: tuple[Array, Array] | None


class Attention(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.config = config
        size = config.head_size
        # Rows are grouped by key head (its queries, key, value), so shards hold whole groups.
        self.qkv = Linear(
            config.hidden_size, (config.heads + 2 * config.kv_heads) * size, config.qkv_bias
        )
        self.out = Linear(config.heads * size, config.hidden_size, config.out_bias)
        self.q_norm = Norm(size, config) if config.qk_norm else None
        self.k_norm = Norm(size, config) if config.qk_norm else None

    def __call__(self, x: Array, view: _View, cache: KeysAndValues | None) -> tuple[Array, Any]:
        config, (batch, length, _) = self.config, x.shape
        qkv = self.qkv(x).reshape(batch, length, config.kv_heads, -1, config.head_size)
        qkv = qkv.transpose(0, 2, 3, 1, 4)
        q, k, v = qkv[:, :, :-2], qkv[:, :, -2:-1], qkv[:, :, -1]
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if view.rotation is not None:
            q, k = rope.rotate(q, *view.rotation), rope.rotate(k, *view.rotation)
        # Attention zeroes broken values, so the key must carry the fault to whoever sees it.
        k = jnp.where(jnp.isfinite(v), k[:, :, 0], jnp.nan)
        if cache is not None:
            k, v = write_cache(cache[0], view.slots, k), write_cache(cache[1], view.slots, v)
        q = q * config.attention_scale
        mixed = attention.attend(q, k, v, view.mask, view.filled, config.attention_cap)
        return self.out(mixed.transpose(0, 3, 1, 2, 4).reshape(batch, length, -1)), (k, v)


class MLP(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.activation, self.gated = config.activation, config.gated_mlp
        # Gate and up rows alternate, so shards hold whole pairs.
        self.up = Linear(config.hidden_size, config.mlp_size * (1 + self.gated), config.mlp_bias)
        self.down = Linear(config.mlp_size, config.hidden_size, config.mlp_bias)

    def __call__(self, x: Array) -> Array:
        hidden, activate = self.up(x), ACTIVATIONS[self.activation]
        if not self.gated:
            return self.down(activate(hidden))
        pairs = hidden.reshape(*x.shape[:-1], -1, 2)
        return self.down(activate(pairs[..., 0]) * pairs[..., 1])


class Block(nnx.Module):
    def __init__(self, config: Config) -> None:
        size = config.hidden_size
        self.attention_norm, self.attention = Norm(size, config), Attention(config)
        self.mlp_norm, self.mlp = Norm(size, config), MLP(config)
        self.attention_output_norm = Norm(size, config) if config.output_norms else None
        self.mlp_output_norm = Norm(size, config) if config.output_norms else None

    def __call__(self, x: Array, view: _View, cache: KeysAndValues | None) -> tuple[Array, Any]:
        y, cache = self.attention(self.attention_norm(x), view, cache)
        x += self.attention_output_norm(y) if self.attention_output_norm else y
        y = self.mlp(self.mlp_norm(x))
        return x + (self.mlp_output_norm(y) if self.mlp_output_norm else y), cache


# Layers are unrolled, since a scan would copy each one's weights. This traces them only once.
_run_block = jax.jit(Block.__call__)


class Decoder(nnx.Module):
    """A `Model`, as `jspec.models.load` returns it. Calling it is the forward pass for training."""

    def __init__(self, config: Config) -> None:
        self.config = config
        size = config.hidden_size
        self.embedding = weight(config.vocab_size, size)
        self.positions = weight(config.max_length, size) if config.learned_positions else None
        self.blocks = nnx.List([Block(config) for _ in config.layers])
        self.norm = Norm(size, config)
        self.head = None if config.tied_head else weight(config.vocab_size, size)

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def max_length(self) -> int:
        return self.config.max_length

    @property
    def eos_ids(self) -> tuple[int, ...]:
        return self.config.eos_ids

    def init_cache(self, batch: int, capacity: int) -> list[KeysAndValues]:
        shape = (batch, self.config.kv_heads, capacity, self.config.head_size)
        dtype = self.embedding.dtype
        cache = [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in self.blocks]
        return _mesh.constrain(cache, _mesh.mesh_of(self), [_mesh.DATA, _mesh.MODEL])

    def score(self, inputs: Inputs, cache: list[KeysAndValues]) -> Scores:
        return self._forward(inputs, cache, attention.filled_length(inputs.mask))

    def __call__(self, tokens: Array) -> Array:
        """[B, L, V] float32 logits for right-padded `tokens` ([B, L]), with no cache."""
        tokens = jnp.asarray(tokens)
        if tokens.ndim != 2 or tokens.shape[1] > self.max_length:
            raise ValueError(f"tokens must be [B, L <= {self.max_length}], got {tokens.shape}")
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        mask = positions[:, None] <= positions[..., None]
        inputs = Inputs(tokens, positions, positions, mask)
        forward = _mesh.partitioned(Decoder._forward)
        return forward(self, inputs, [None] * len(self.blocks), None).logits

    def _forward(self, inputs: Inputs, cache: list[Any], filled: Array | None) -> Scores:
        # Accelerators round float32 products to fewer bits by default, which would flip near ties.
        exact = self.embedding.dtype == jnp.float32 and not _device.is_cpu()
        precision = jax.default_matmul_precision.value or ("highest" if exact else None)
        with jax.default_matmul_precision(precision):
            return self._layers(inputs, cache, filled)

    def _layers(self, inputs: Inputs, cache: list[Any], filled: Array | None) -> Scores:
        config = self.config

        def view(layer: Layer) -> _View:
            rotation = layer.rope and rope.rotation(layer.rope, inputs.positions)
            mask = attention.windowed(inputs.mask, layer.window)
            # The barrier keeps XLA from recomputing the sines in every layer.
            return jax.lax.optimization_barrier(_View(inputs.slots, mask, filled, rotation or None))

        views = {layer: view(layer) for layer in dict.fromkeys(config.layers)}
        x = self.embedding[...][inputs.tokens] * config.embedding_scale
        if self.positions is not None:
            x += self.positions[...][inputs.positions]
        written = []
        for block, layer, entry in zip(self.blocks, config.layers, cache, strict=True):
            x, entry = _run_block(block, x, views[layer], entry)
            written.append(entry)
        head = self.embedding if self.head is None else self.head
        logits = project(self.norm(x), head[...]).astype(jnp.float32)
        if config.logit_cap is not None:
            logits = config.logit_cap * jnp.tanh(logits / config.logit_cap)
        return Scores(logits, written)
