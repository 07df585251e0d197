"""The recurrent layer of Qwen3.5: a short convolution, then the gated delta rule."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from jspec._internal import _control, _mesh
from jspec._internal._flax import nnx
from jspec._internal._pytree import Pytree, select, static, take
from jspec.models.attention import delta_packed, delta_rule
from jspec.models.attention.cache import Path
from jspec.models.config import Config
from jspec.models.layers.basic import ACTIVATIONS, Linear, Norm, weight
from jspec.models.layers.view import View
from jspec.models.packed import PackedInputs, PackedView
from jspec.models.training.texts import TextView
from jspec.pallas.delta_steps import Changes, Paths, Steps

_LENGTH_EPSILON = 1e-6
_FORGETS_ALL = -1e4  # a log-decay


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

    inputs: Array  # [T, C] of the convolution
    changes: Changes
    backend: str = static()

    @jax.jit  # traced once for all the layers
    def keep(self, cache: Recurrent, inputs: PackedInputs, kept: Array) -> Recurrent:
        """`kept` ([T]) are the tokens that stay."""
        paths = delta_packed.paths_through(inputs, kept, most=len(inputs.segment_rows))
        return Recurrent(
            delta_packed.keep(cache.state, self.changes, paths, self.backend),
            self._recent_after(cache.recent, paths),
        )

    def _recent_after(self, recent: Array, paths: Paths) -> Array:
        depths = paths.lengths[:, None] + jnp.arange(-recent.shape[1], 0)[None]
        tokens = paths.token(jnp.arange(len(depths))[:, None], jnp.maximum(depths, 0))
        latest = _inputs_at(self.inputs, recent, paths.rows, tokens, depths)
        rows = jnp.where(paths.lengths > 0, paths.rows, len(recent))
        return recent.at[rows].set(latest.astype(recent.dtype), mode="drop")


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
        self, x: Array, view: View | PackedView | TextView, cache: Recurrent | None
    ) -> tuple[Array, DeltaPass | PackedDeltaPass | None]:
        cache = cache or self.init_cache(len(x), 0, x.dtype, None)
        readers = {View: self._read_rows, PackedView: self._read_packed, TextView: self._read_texts}
        read: Any = readers[type(view)]
        gated, after = read(self.qkv(x), self.gates(x), view, cache)
        return self.out(gated.astype(x.dtype)), after

    def _read_texts(
        self, inputs: Array, gates: Array, view: TextView, blank: Recurrent
    ) -> tuple[Array, None]:
        """A text's first token lets the state of the text before it fade to nothing."""
        wide, positions = inputs.astype(jnp.float32), view.positions
        windows = [
            jnp.where(positions[..., None] >= back, jnp.roll(wide, back, axis=1), 0)
            for back in range(self.sizes.conv_size)
        ]
        tokens = self._tokens(windows, gates)
        log_decays = jnp.where(positions[:, None, :, None] > 0, tokens.log_decays, _FORGETS_ALL)
        outputs, _ = delta_rule.read_text(blank.state, tokens._replace(log_decays=log_decays))
        return self._gated(outputs.swapaxes(1, 2), gates), None

    def _read_rows(
        self, inputs: Array, gates: Array, view: View, cache: Recurrent
    ) -> tuple[Array, DeltaPass]:
        batch, length, _ = inputs.shape
        sees = jnp.broadcast_to(view.tree_mask[..., -length:].astype(bool), (batch, length, length))
        tokens = self._tokens(_windows(inputs, cache.recent, sees), gates)
        tokens = jax.tree.map(lambda part: jnp.where(view.real[:, None, :, None], part, 0), tokens)
        if view.tentative or length <= delta_rule.CHUNK:
            outputs, changes = delta_rule.read(cache.state, tokens, sees)
        else:
            outputs, changes = delta_rule.read_text(cache.state, tokens)
            outputs = select(_is_chain(sees, view.real), outputs, jnp.full_like(outputs, jnp.nan))
        return self._gated(outputs.swapaxes(1, 2), gates), DeltaPass(cache, inputs, changes)

    def _read_packed(
        self, inputs: Array, gates: Array, view: PackedView, cache: Recurrent
    ) -> tuple[Array, PackedDeltaPass]:
        """Before and after the recurrence, each token is a row of its own."""
        packed, backend = view.inputs, view.chosen_backend
        inputs, gates, size = inputs[0], gates[0], len(packed.tokens)

        def steps_of(gates: Array, rows: Array, tokens: Array, depths: Array) -> Steps:
            windows = _inputs_at(inputs, cache.recent, rows, tokens, depths)
            return _as_steps(self._tokens(jnp.unstack(windows[:, None], axis=2), gates[:, None]))

        def gated(outputs: Array, gates: Array) -> Array:
            return self._gated(outputs[:, None], gates[:, None])[:, 0]

        depths = packed.depths[:, None] - jnp.arange(self.sizes.conv_size)[None]
        windows = packed.rows, packed.ancestors(jnp.arange(size), depths), depths
        steps = _control.map_live(steps_of, packed.live_count, gates, *windows)
        # Or XLA might compute the keys again for `keep`, and round them differently.
        steps = lax.optimization_barrier(steps)
        paths = delta_packed.paths_through(packed, packed.real, most=size)
        outputs, updates = delta_packed.read(steps, cache.state, paths, packed.real, backend)
        outputs = _control.map_live(gated, packed.live_count, outputs, gates)
        # On a mesh, states are split only by head, and products by token too.
        outputs = _mesh.constrain(outputs, _mesh.mesh_of(outputs), [_mesh.DATA, _mesh.MODEL])
        changes = Changes(steps.keys, updates, steps.decays)
        return outputs[None], PackedDeltaPass(inputs, changes, backend)

    def _gated(self, outputs: Array, gates: Array) -> Array:
        """[B, T, value_heads * value_size], from [B, T, value_heads, value_size]."""
        outputs = lax.collapse(self.norm(outputs), 2)
        output_gates, _, _ = self._split(gates, self.sizes.gate_shares)
        return outputs * jax.nn.silu(output_gates.reshape(outputs.shape))

    def _convolve(self, windows: Sequence[Array]) -> Array:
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

    def _tokens(self, windows: Sequence[Array], gates: Array) -> delta_rule.Tokens:
        sizes = self.sizes

        def by_value_head(array: Array) -> Array:
            return array.reshape(*array.shape[:2], sizes.value_heads, -1).swapaxes(1, 2)

        def direction(array: Array) -> Array:
            array *= lax.rsqrt(jnp.square(array).sum(-1, keepdims=True) + _LENGTH_EPSILON)
            return by_value_head(array.repeat(sizes.value_heads // sizes.key_heads, axis=2))

        queries, keys, values = self._split(self._convolve(windows), sizes.qkv_shares)
        _, rates, decays = self._split(gates, sizes.gate_shares)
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


def _inputs_at(inputs: Array, recent: Array, rows: Array, tokens: Array, depths: Array) -> Array:
    """[M, N, C] the `inputs` of `tokens`, or the rows' `recent` ones at negative `depths`."""
    # XLA may skip a cast to 16 bits and back, and then only what was stored would be rounded.
    own = jnp.finfo(inputs.dtype)
    in_pass = lax.reduce_precision(inputs[tokens].astype(jnp.float32), own.nexp, own.nmant)
    before_pass = recent[rows[:, None], recent.shape[1] + jnp.minimum(depths, -1)]
    return select(depths >= 0, in_pass, before_pass.astype(jnp.float32))


def _as_steps(tokens: delta_rule.Tokens) -> Steps:
    """For rows of one token."""
    queries, keys, values, rates, log_decays = (field[:, :, 0] for field in tokens)
    overlaps = (queries * keys).sum(-1)
    return Steps(queries, keys, values, rates[..., 0], jnp.exp(log_decays[..., 0]), overlaps)


def _windows(inputs: Array, recent: Array, sees: Array) -> list[Array]:
    """[B, T, C] each token's input, then its parent's, and so on into its row's `recent` ones."""
    length, count = inputs.shape[1], recent.shape[1]
    inputs, recent = inputs.astype(jnp.float32), recent.astype(jnp.float32)
    parents = jnp.where(jnp.tril(sees, -1), jnp.arange(length)[None, None], -1).max(-1)
    windows, older = [inputs], jnp.unstack(recent[:, None], axis=2)
    for back in range(1, count + 1):
        # A token's window is its parent's, one place further on.
        before_pass = jnp.broadcast_to(older[count - back], inputs.shape)
        windows.append(select(parents >= 0, take(windows[-1], parents), before_pass))
    return windows


def _is_chain(sees: Array, real: Array) -> Array:
    """[B]. A long tree that isn't marked as tentative must fail, rather than be read as a text."""
    return ~jnp.tril(real[:, :, None] & real[:, None] & ~sees).any((1, 2))
