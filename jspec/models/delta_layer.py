"""The recurrent layer of Qwen3.5: a short convolution, then the gated delta rule."""

import dataclasses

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
    def __call__(self, x: Array, view: View, cache: Recurrent | None) -> tuple[Array, DeltaPass]:
        batch, length, _ = x.shape
        cache = cache or self.init_cache(batch, 0, x.dtype, None)
        sees = jnp.broadcast_to(view.tree_mask[..., -length:].astype(bool), (batch, length, length))
        inputs = self.qkv(x)
        output_gates, rates, decays = self._split(self.gates(x), self.sizes.gate_shares)
        tokens = self._tokens(self._convolve(inputs, cache.recent, sees), rates, decays)
        tokens = jax.tree.map(lambda part: jnp.where(view.real[:, None, :, None], part, 0), tokens)

        if view.tentative or length <= delta_rule.CHUNK:
            outputs, changes = delta_rule.read(cache.state, tokens, sees)
        else:
            outputs, changes = delta_rule.read_text(cache.state, tokens)
            outputs = select(_is_chain(sees, view.real), outputs, jnp.full_like(outputs, jnp.nan))

        outputs = self.norm(outputs.swapaxes(1, 2)).reshape(batch, length, -1)
        gated = outputs * jax.nn.silu(output_gates.reshape(outputs.shape))
        return self.out(gated.astype(x.dtype)), DeltaPass(cache, inputs, changes)

    def _convolve(self, inputs: Array, recent: Array, sees: Array) -> Array:
        """Each token with its nearest ancestors, which go on into `recent`."""
        (batch, length, _), count = inputs.shape, recent.shape[1]
        history = jnp.concatenate([recent, inputs], axis=1, dtype=jnp.float32)
        parents = jnp.where(jnp.tril(sees, -1), jnp.arange(length)[None, None], -1).max(-1)
        before = jnp.hstack([jnp.tile(jnp.arange(count)[None] - 1, (batch, 1)), count + parents])

        places = jnp.tile(count + jnp.arange(length)[None], (batch, 1))
        total = jnp.zeros(inputs.shape, jnp.float32)
        for tap in jnp.unstack(self.convolution[...][:, 0].astype(jnp.float32), axis=1)[::-1]:
            total += tap[None, None] * take(history, places)
            places = take(before, places)
        return ACTIVATIONS[self.activation](total)

    def _split(self, rows: Array, shares: tuple[int, ...]) -> list[Array]:
        """The [B, T, key_heads, ...] parts of a fused projection, in float32."""
        groups = rows.astype(jnp.float32).reshape(*rows.shape[:2], self.sizes.key_heads, -1)
        unit = groups.shape[-1] // sum(shares)
        return list(lax.split(groups, [unit * share for share in shares], axis=3))

    def _tokens(self, convolved: Array, rates: Array, decays: Array) -> delta_rule.Tokens:
        sizes = self.sizes

        def by_value_head(array: Array) -> Array:
            return array.reshape(*array.shape[:2], sizes.value_heads, -1).swapaxes(1, 2)

        def direction(array: Array) -> Array:
            array *= lax.rsqrt(jnp.square(array).sum(-1, keepdims=True) + _LENGTH_EPSILON)
            return by_value_head(array.repeat(sizes.value_heads // sizes.key_heads, axis=2))

        queries, keys, values = self._split(convolved, sizes.qkv_shares)
        log_speeds, biases = (
            vector[...].astype(jnp.float32).reshape(1, -1, 1, 1)
            for vector in (self.log_decay_speeds, self.decay_biases)
        )
        return delta_rule.Tokens(
            queries=direction(queries) * sizes.key_size**-0.5,
            keys=direction(keys),
            values=by_value_head(values),
            rates=jax.nn.sigmoid(by_value_head(rates)),
            log_decays=-jnp.exp(log_speeds) * jax.nn.softplus(by_value_head(decays) + biases),
        )


def _is_chain(sees: Array, real: Array) -> Array:
    """[B]. A long tree that isn't marked as tentative must fail, rather than be read as a text."""
    return ~jnp.tril(real[:, :, None] & real[:, None] & ~sees).any((1, 2))
