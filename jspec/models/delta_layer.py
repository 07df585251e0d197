"""The recurrent layer of Qwen3.5: a short convolution, then the gated delta rule."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from jspec import _mesh
from jspec._flax import nnx
from jspec._pytree import Pytree, select, take
from jspec.models import delta_rule
from jspec.models.cache import Path
from jspec.models.config import Config
from jspec.models.layers import ACTIVATIONS, Linear, Norm, weight
from jspec.models.packed import PackedInputs, PackedView
from jspec.models.view import View

_LENGTH_EPSILON = 1e-6


class Recurrent(Pytree):
    """The layer's part of the cache. It has no slots."""

    state: Array  # [B, value_heads, key_size, value_size] float32
    recent: Array  # [B, conv_size - 1, C] the convolution's last inputs


class DeltaPass(Pytree):
    """The cache as it was, and what each token of a pass would add to it."""

    cache: Recurrent
    inputs: Array  # [B, T, C] of the convolution
    changes: delta_rule.StateUpdates

    def keep(self, path: Path) -> Recurrent:
        state, recent = self.cache.state, self.cache.recent
        is_kept = jnp.arange(path.nodes.shape[1])[None] < path.lengths[:, None]

        def on_path(array: Array) -> Array:
            picked = take(array.swapaxes(1, 2), path.nodes)
            return select(is_kept, picked, jnp.zeros_like(picked)).swapaxes(1, 2)

        inputs = jnp.concatenate([recent, take(self.inputs, path.nodes)], 1, dtype=recent.dtype)
        return Recurrent(
            delta_rule.advance(state, jax.tree.map(on_path, self.changes)),
            take(inputs, path.lengths[:, None] + jnp.arange(recent.shape[1])[None]),
        )


class PackedDeltaPass(Pytree):
    """What each token of a packed pass would add to its row's cache."""

    recent: Array  # [T, conv_size - 1, C] as in `Recurrent`, after each token
    changes: delta_rule.StateUpdates

    def keep(self, cache: Recurrent, inputs: PackedInputs, kept: Array) -> Recurrent:
        """`kept` ([T]) are the tokens that stay."""
        segments = jnp.arange(len(inputs.segment_rows))
        members = (inputs.segments[None] == segments[:, None]) & kept[None]
        last = jnp.where(members, jnp.arange(len(kept))[None], -1).max(1)
        rows = jnp.where(last >= 0, inputs.segment_rows, len(cache.state))
        before = cache.state.at[rows].get(mode="clip")
        state = delta_rule.advance_packed(before, self.changes, members)
        return Recurrent(
            cache.state.at[rows].set(state, mode="drop"),
            cache.recent.at[rows].set(self.recent[last].astype(cache.recent.dtype), mode="drop"),
        )


class DeltaLayer(nnx.Module):
    def __init__(self, config: Config) -> None:
        assert config.delta is not None
        self.sizes, self.activation = config.delta, config.activation
        sizes, hidden = self.sizes, config.hidden_size
        # Rows are grouped by key head, as in `Attention`.
        channels = sizes.key_heads * sum(sizes.qkv_shares)
        self.qkv = Linear(hidden, channels)
        self.convolution = weight(channels, 1, sizes.conv_size)
        self.gates = Linear(hidden, sizes.value_heads * sum(sizes.gate_shares))
        self.log_decay_speeds = weight(sizes.value_heads)
        self.decay_biases = weight(sizes.value_heads)
        self.norm = Norm(sizes.value_size, dataclasses.replace(config, norm_offset=0.0))
        self.out = Linear(sizes.value_heads * sizes.value_size, hidden)

    def init_cache(
        self, batch: int, capacity: int, dtype: DTypeLike, mesh: AbstractMesh | None
    ) -> Recurrent:
        sizes = self.sizes
        state = jnp.zeros((batch, sizes.value_heads, sizes.key_size, sizes.value_size), jnp.float32)
        recent = jnp.zeros((batch, sizes.conv_size - 1, self.convolution.shape[0]), dtype)
        return Recurrent(
            _mesh.constrain(state, mesh, [_mesh.DATA, _mesh.MODEL]),
            _mesh.constrain(recent, mesh, [_mesh.DATA, None, _mesh.MODEL]),
        )

    @jax.named_scope("delta_rule")
    def __call__(
        self, x: Array, view: View | PackedView, cache: Recurrent | None
    ) -> tuple[Array, DeltaPass | PackedDeltaPass]:
        batch, length, _ = x.shape
        cache = cache or self.init_cache(batch, 0, x.dtype, None)
        output_gates, rates, decays = self._split(self.gates(x), self.sizes.gate_shares)
        read: Any = self._read_packed if isinstance(view, PackedView) else self._read_rows
        outputs, after = read(self.qkv(x), rates, decays, view, cache)
        outputs = self.norm(outputs.swapaxes(1, 2)).reshape(batch, length, -1)
        gated = outputs * jax.nn.silu(output_gates.reshape(outputs.shape))
        return self.out(gated.astype(x.dtype)), after

    def _read_rows(
        self, inputs: Array, rates: Array, decays: Array, view: View, cache: Recurrent
    ) -> tuple[Array, DeltaPass]:
        batch, length, _ = inputs.shape
        sees = jnp.broadcast_to(view.tree_mask[..., -length:].astype(bool), (batch, length, length))
        windows = _windows(inputs, cache.recent[:, None], sees)
        tokens = self._tokens(windows, rates, decays, view.real)
        if view.tentative or length <= delta_rule.CHUNK:
            outputs, changes = delta_rule.read(cache.state, tokens, sees)
        else:
            outputs, changes = delta_rule.read_text(cache.state, tokens)
            outputs = select(_is_chain(sees, view.real), outputs, jnp.full_like(outputs, jnp.nan))
        return outputs, DeltaPass(cache, inputs, changes)

    def _read_packed(
        self, inputs: Array, rates: Array, decays: Array, view: PackedView, cache: Recurrent
    ) -> tuple[Array, PackedDeltaPass]:
        rows, sees = view.inputs.rows, view.inputs.sees()[None]
        windows = _windows(inputs, cache.recent[rows][None], sees)
        tokens = self._tokens(windows, rates, decays, view.inputs.real[None])
        outputs, changes = delta_rule.read_packed(cache.state, rows, tokens, sees)
        return outputs, PackedDeltaPass(jnp.stack(windows[:-1][::-1], axis=2)[0], changes)

    def _convolve(self, windows: list[Array]) -> Array:
        taps = jnp.unstack(self.convolution[...][:, 0].astype(jnp.float32), axis=1)[::-1]
        total = jnp.zeros(windows[0].shape, jnp.float32)
        for tap, inputs in zip(taps, windows, strict=True):
            total += tap[None, None] * inputs
        return ACTIVATIONS[self.activation](total)

    def _split(self, rows: Array, shares: tuple[int, ...]) -> list[Array]:
        """The [B, T, key_heads, ...] parts of a fused projection, in float32."""
        groups = rows.astype(jnp.float32).reshape(*rows.shape[:2], self.sizes.key_heads, -1)
        unit = groups.shape[-1] // sum(shares)
        return list(lax.split(groups, [unit * share for share in shares], axis=3))

    def _tokens(
        self, windows: list[Array], rates: Array, decays: Array, real: Array
    ) -> delta_rule.Tokens:
        sizes = self.sizes

        def by_value_head(array: Array) -> Array:
            return array.reshape(*array.shape[:2], sizes.value_heads, -1).swapaxes(1, 2)

        def direction(array: Array) -> Array:
            array *= lax.rsqrt(jnp.square(array).sum(-1, keepdims=True) + _LENGTH_EPSILON)
            return by_value_head(array.repeat(sizes.value_heads // sizes.key_heads, axis=2))

        queries, keys, values = self._split(self._convolve(windows), sizes.qkv_shares)
        log_speeds, biases = (
            vector[...].astype(jnp.float32).reshape(1, -1, 1, 1)
            for vector in (self.log_decay_speeds, self.decay_biases)
        )
        tokens = delta_rule.Tokens(
            queries=direction(queries) * sizes.key_size**-0.5,
            keys=direction(keys),
            values=by_value_head(values),
            rates=jax.nn.sigmoid(by_value_head(rates)),
            log_decays=-jnp.exp(log_speeds) * jax.nn.softplus(by_value_head(decays) + biases),
        )
        return jax.tree.map(lambda part: jnp.where(real[:, None, :, None], part, 0), tokens)


def _windows(inputs: Array, recent: Array, sees: Array) -> list[Array]:
    """[B, T, C] each token's input, then its parent's, and so on into its `recent` ones.

    Those are [B, T or 1, conv_size - 1, C].
    """
    length, count = inputs.shape[1], recent.shape[2]
    inputs, recent = inputs.astype(jnp.float32), recent.astype(jnp.float32)
    parents = jnp.where(jnp.tril(sees, -1), jnp.arange(length)[None, None], -1).max(-1)
    windows, older = [inputs], jnp.unstack(recent, axis=2)
    for back in range(1, count + 1):
        # A token's window is its parent's, one place further on.
        before_pass = jnp.broadcast_to(older[count - back], inputs.shape)
        windows.append(select(parents >= 0, take(windows[-1], parents), before_pass))
    return windows


def _is_chain(sees: Array, real: Array) -> Array:
    """[B]. A long tree that isn't marked as tentative must fail, rather than be read as a text."""
    return ~jnp.tril(real[:, :, None] & real[:, None] & ~sees).any((1, 2))
