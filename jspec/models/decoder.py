"""One configurable transformer decoder, for every supported architecture."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jspec import _device, _mesh
from jspec._pytree import Pytree, static
from jspec.models import rope
from jspec.models.attention import quarantine, tree_attention
from jspec.models.cache import Path, write_cache
from jspec.models.config import Config, Layer
from jspec.models.inputs import FINAL, Inputs
from jspec.models.layers import ACTIVATIONS, Linear, Norm, project, soft_cap, weight
from jspec.models.protocol import Scores

KeysAndValues = tuple[Array, Array]  # [B, kv_heads, S, head_size] each


class _Pending(Pytree):
    """A layer's cache, and the keys and values of a pass that it doesn't hold yet."""

    cache: KeysAndValues
    new: KeysAndValues


class _View(Pytree):
    """What one kind of layer needs to know about a pass, worked out once."""

    slots: Array
    prefix_lengths: Array
    tree_mask: Array
    rotation: tuple[Array, Array] | None
    window: int | None = static()
    tentative: bool = static()
    backend: str = static()


class Attention(nnx.Module):
    def __init__(self, config: Config, input_size: int | None = None) -> None:
        self.config = config
        size, input_size = config.head_size, input_size or config.hidden_size
        # Rows are grouped by key head (its queries, key, value), so shards hold whole groups.
        self.qkv = Linear(input_size, (config.heads + 2 * config.kv_heads) * size, config.qkv_bias)
        self.out = Linear(config.heads * size, config.hidden_size, config.out_bias)
        self.q_norm = Norm(size, config) if config.qk_norm else None
        self.k_norm = Norm(size, config) if config.qk_norm else None

    def project(self, x: Array, rotation: tuple[Array, Array] | None) -> tuple[Array, Array, Array]:
        """The queries, keys and values of `x` ([B, T, inputs]), each [B, T, heads, head_size]."""
        config, (batch, length, _) = self.config, x.shape
        qkv = self.qkv(x).reshape(batch, length, config.kv_heads, -1, config.head_size)
        q = qkv[:, :, :, :-2].reshape(batch, length, config.heads, config.head_size)
        k, v = qkv[:, :, :, -2], qkv[:, :, :, -1]
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotation is not None:
            q, k = rope.rotate(q, *rotation), rope.rotate(k, *rotation)
        return q, k, v

    @jax.named_scope("attention")
    def __call__(self, x: Array, view: _View, cache: KeysAndValues | None) -> tuple[Array, Any]:
        config, (batch, length, _) = self.config, x.shape
        q, k, v = self.project(x, view.rotation)
        new = quarantine(k.swapaxes(1, 2), v.swapaxes(1, 2))
        if cache is not None and not view.tentative:
            cache = (
                write_cache(cache[0], view.slots, new[0]),
                write_cache(cache[1], view.slots, new[1]),
            )
        mixed = tree_attention(
            *(q, k, v, cache, view.prefix_lengths, view.tree_mask),
            scale=config.attention_scale,
            window=view.window,
            cap=config.attention_cap,
            backend=view.backend,
        )
        after = _Pending(cache, new) if cache is not None and view.tentative else cache
        return self.out(mixed.reshape(batch, length, -1)), after


class MLP(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.activation, self.gated = config.activation, config.gated_mlp
        # Gate and up rows alternate, so shards hold whole pairs.
        self.up = Linear(config.hidden_size, config.mlp_size * (1 + self.gated), config.mlp_bias)
        self.down = Linear(config.mlp_size, config.hidden_size, config.mlp_bias)

    @jax.named_scope("mlp")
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

    @classmethod
    def blank(cls, config: Config) -> "Decoder":
        """A decoder whose weights are only shapes."""
        return jax.eval_shape(lambda: cls(config))

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def max_length(self) -> int:
        return self.config.max_length

    @property
    def eos_ids(self) -> tuple[int, ...]:
        return self.config.eos_ids

    @property
    def layer_count(self) -> int:
        return len(self.blocks)

    @property
    def embedding_matrix(self) -> Array:
        return self.embedding[...]

    @property
    def output_matrix(self) -> Array:
        return (self.embedding if self.head is None else self.head)[...]

    @property
    def compute_dtype(self) -> np.dtype:
        """The type of activations, and on an accelerator of the cache."""
        return jnp.dtype(self.config.compute_dtype or self.embedding.dtype)

    def init_cache(self, batch: int, capacity: int) -> list[KeysAndValues]:
        shape = (batch, self.config.kv_heads, capacity, self.config.head_size)
        least = jnp.float32 if _device.plan().wide_cache else self.compute_dtype
        zeros = functools.partial(jnp.zeros, shape, jnp.promote_types(self.compute_dtype, least))
        cache = [(zeros(), zeros()) for _ in self.blocks]
        return _mesh.constrain(cache, _mesh.mesh_of(self), [_mesh.DATA, _mesh.MODEL])

    def score(self, inputs: Inputs, cache: list[KeysAndValues]) -> Scores:
        return self._forward(inputs, cache)

    def keep_path(self, cache: list[KeysAndValues | _Pending], path: Path) -> list[KeysAndValues]:
        def layer(entry: KeysAndValues | _Pending) -> KeysAndValues:
            if isinstance(entry, _Pending):
                return jax.tree.map(path.write, entry.cache, entry.new)
            return jax.tree.map(path.move, entry)

        return list(map(layer, cache))

    def __call__(self, tokens: ArrayLike, attention_mask: ArrayLike | None = None) -> Array:
        """[B, L, V] float32 logits for `tokens` ([B, L]), with no cache.

        Args:
            tokens: ids. Padding on the right needs no mask.
            attention_mask: [B, L] non-zero at real tokens, wherever the padding is.
        """
        tokens = jnp.asarray(tokens)
        if tokens.ndim != 2 or tokens.shape[1] > self.max_length:
            raise ValueError(f"tokens must be [B, L <= {self.max_length}], got {tokens.shape}")
        if attention_mask is not None and np.shape(attention_mask) != tokens.shape:
            raise ValueError(
                f"attention_mask must be {tokens.shape}, got {np.shape(attention_mask)}"
            )
        real = (
            jnp.ones(tokens.shape, bool)
            if attention_mask is None
            else jnp.asarray(attention_mask) != 0
        )
        return _mesh.partitioned(Decoder._uncached)(self, tokens, real)

    def _uncached(self, tokens: Array, real: Array) -> Array:
        batch, length = tokens.shape
        causal, itself = jnp.tri(length, dtype=bool)[None], jnp.eye(length, dtype=bool)[None]
        mask = (causal & real[:, None]) | itself
        start, tokens = jnp.zeros(batch, jnp.int32), jnp.where(real, tokens, 0)
        inputs = Inputs.after(start, tokens, mask, length, real=real, backend="jnp")
        return self._forward(inputs, [None] * len(self.blocks)).logits

    def _forward(self, inputs: Inputs, cache: list[Any]) -> Scores:
        # Rounded float32 products would flip near ties.
        exact = self.compute_dtype == jnp.float32 and _device.plan().rounds_float32
        precision = jax.default_matmul_precision.value or ("highest" if exact else None)
        with jax.default_matmul_precision(precision):
            return self._layers(inputs, cache)

    def _layers(self, inputs: Inputs, cache: list[Any]) -> Scores:
        config, dtype = self.config, self.compute_dtype

        def view(layer: Layer) -> _View:
            rotation = rope.rotation(layer.rope, inputs.positions) if layer.rope else None
            # The barrier keeps XLA from recomputing the sines in every layer.
            slots, lengths, mask, rotation = jax.lax.optimization_barrier(
                (inputs.slots, inputs.prefix_lengths, inputs.tree_mask, rotation)
            )
            settings = layer.window, inputs.tentative, inputs.backend
            return _View(slots, lengths, mask, rotation, *settings)

        views = {layer: view(layer) for layer in dict.fromkeys(config.layers)}
        x = self.embedding[...][inputs.tokens].astype(dtype) * config.embedding_scale
        if self.positions is not None:
            x += self.positions[...][inputs.positions].astype(dtype)
        after, states = [], {0: x}
        for block, layer, entry in zip(self.blocks, config.layers, cache, strict=True):
            x, entry = _run_block(block, x, views[layer], entry)
            after.append(entry)
            states[len(after)] = x
        with jax.named_scope("logits"):
            states[FINAL] = self.norm(x)
            logits = project(states[FINAL], self.output_matrix).astype(jnp.float32)
        taps = jnp.stack([states[tap] for tap in inputs.taps], axis=2) if inputs.taps else None
        return Scores(soft_cap(logits, config.logit_cap), after, taps)
