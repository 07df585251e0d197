"""The decoder's attention, with its projections and its part of the cache."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from jspec._internal import _mesh
from jspec._internal._flax import nnx
from jspec._internal._operands import AttentionSettings
from jspec._internal._pytree import Pytree
from jspec._internal._types import Cache
from jspec.cpu import attention as cpu_kernels
from jspec.cpu.library import CPU_KERNELS
from jspec.models.attention import packed_attention
from jspec.models.attention.cache import Path, write_cache
from jspec.models.attention.paged import Paged, map_cache
from jspec.models.attention.text_attention import attend_texts
from jspec.models.attention.tree_attention import attention_after_drafts, quarantine, tree_attention
from jspec.models.config import Config, Layer
from jspec.models.layers import rope
from jspec.models.layers.basic import Linear, Norm, unit_rms
from jspec.models.layers.view import View
from jspec.models.packed import PackedView
from jspec.models.training.texts import TextView

KeysAndValues = tuple[Array, Array]  # [B, kv_heads, S, head_size] each


class AttentionPass(Pytree):
    """A layer's KV cache, and a pass's keys and values, which a tentative pass hasn't written."""

    cache: KeysAndValues | None
    new: KeysAndValues

    def keep(self, path: Path) -> KeysAndValues:
        return map_cache(path.write, self.cache, self.new)


class Projections(NamedTuple):
    """[B, T, heads, head_size] each."""

    queries: Array
    gates: Array | None
    keys_and_values: tuple[Array, Array] | None  # None in a layer that borrows them


class Attention(nnx.Module):
    def __init__(
        self, config: Config, input_size: int | None = None, layer: Layer = Layer()
    ) -> None:
        self.config, self.kv_matrices = config, layer.kv_matrices
        size, input_size = config.head_size, input_size or config.hidden_size
        # Rows are grouped by key head (its queries, key, value), so shards hold whole groups.
        rows = config.kv_heads * sum(config.qkv_shares(layer)) * size
        self.qkv = Linear(input_size, rows, config.qkv_bias)
        self.out = Linear(
            config.heads * size, config.hidden_size, config.out_bias, config.residual_scale
        )
        spans = (config.heads, config.kv_heads) if config.qk_norm_spans_heads else (1, 1)
        self.q_norm = Norm(spans[0] * size, config) if config.qk_norm else None
        self.k_norm = Norm(spans[1] * size, config) if config.qk_norm and self.kv_matrices else None

    def init_cache(
        self, batch: int, capacity: int, dtype: DTypeLike, mesh: AbstractMesh | None
    ) -> KeysAndValues | None:
        if not self.kv_matrices:
            return None
        shape = (batch, self.config.kv_heads, capacity, self.config.head_size)
        cache = jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)
        return _mesh.constrain(cache, mesh, [_mesh.DATA, _mesh.MODEL])

    def project(
        self, x: Array, rotation: rope.Rotation | None, norm: Norm | None = None
    ) -> Projections:
        config, (batch, length, _) = self.config, x.shape
        groups = self.qkv(x, norm=norm).reshape(
            batch, length, config.kv_heads, -1, config.head_size
        )
        q_norm, k_norm = self.q_norm, self.k_norm
        if config.qk_norm_spans_heads:
            groups, q_norm, k_norm = self._normed_across_heads(groups), None, None
        is_unusual = (
            config.attention_gate or config.value_norm or (config.layer_norm and config.qk_norm)
        )
        if self.qkv.is_packed and self.kv_matrices == 2 and not is_unusual:
            q_rms, k_rms = (one.as_rms if one else None for one in (q_norm, k_norm))
            queries, keys, values = cpu_kernels.split_heads(
                groups, q_rms, k_rms, rotation, self.qkv.live_rows
            )
            return Projections(queries, None, swapped((keys, values)))

        def placed(heads: Array, norm: Norm | None) -> Array:
            heads = norm(heads) if norm else heads
            return heads if rotation is None else rope.rotate(heads, *rotation)

        first_key = groups.shape[3] - self.kv_matrices
        queries, gates = groups[:, :, :, :first_key].reshape(batch, length, config.heads, -1), None
        if config.attention_gate:
            queries, gates = jnp.split(queries, 2, axis=-1)
        queries = placed(queries, q_norm)
        if not self.kv_matrices:
            return Projections(queries, gates, None)
        keys, values = groups[:, :, :, first_key], groups[:, :, :, -1]
        if config.value_norm:
            values = unit_rms(values, config.norm_epsilon).astype(values.dtype)
        return Projections(queries, gates, (placed(keys, k_norm), values))

    def _project_tokens_as_rows(
        self, x: Array, rotation: rope.Rotation | None, norm: Norm | None
    ) -> Projections:
        """For a batch of one. The CPU kernel then lays keys and values out as pages take them."""
        transposed = functools.partial(jax.tree.map, lambda leaf: leaf.swapaxes(0, 1))
        return transposed(self.project(transposed(x), transposed(rotation), norm))

    def _normed_across_heads(self, groups: Array) -> Array:
        """`groups` are [B, T, kv_heads, G + 2, D]: each key head's queries, key and value."""
        assert self.q_norm and self.k_norm
        wide, (heads, parts, size) = groups.astype(jnp.float32), groups.shape[2:]
        # Both norms at once, since on a CPU slicing the parts apart costs more than the arithmetic.
        squares = jnp.square(wide).mean((2, 4), keepdims=True)
        part = jnp.arange(parts).reshape(1, 1, 1, parts, 1)
        of_queries = squares[:, :, :, :-2].mean(3, keepdims=True)
        factors = lax.rsqrt(jnp.where(part < parts - 2, of_queries, squares) + self.q_norm.epsilon)
        weights = self.q_norm.weight[...], self.k_norm.weight[...], jnp.ones(heads * size)
        by_head = [one.astype(jnp.float32).reshape(1, 1, heads, -1, size) for one in weights]
        normed = wide * factors * jnp.concatenate(by_head, axis=3)
        return jnp.where(part < parts - 1, normed.astype(groups.dtype), groups)

    def output(self, mixed: Array, gates: Array | None, residual: Array | None = None) -> Array:
        """[B, T, H] from what each head has gathered."""
        mixed = mixed if gates is None else mixed * jax.nn.sigmoid(gates)
        return self.out(mixed.reshape(*mixed.shape[:2], -1), residual=residual)

    @jax.named_scope("attention")
    def __call__(
        self,
        x: Array,
        view: View | PackedView | TextView,
        cache: Cache,
        borrowed: AttentionPass | None,
        norm: Norm | None,
        residual: Array | None = None,
    ) -> tuple[Array, AttentionPass | None]:
        """`borrowed` is the pass of the layer whose keys and values this one reads, if any.

        A tentative pass may follow others, and `cache` then has their keys and values beside it.
        """
        is_flat = isinstance(view, PackedView) and self.qkv.is_packed
        project = self._project_tokens_as_rows if is_flat else self.project
        queries, gates, new = project(x, view.rotation, norm)
        if view.query_scale is not None:
            queries *= view.query_scale.astype(queries.dtype)
        if isinstance(view, TextView):
            mixed, own = self._attend_texts(queries, new, view, borrowed)
        elif isinstance(view, PackedView):
            mixed, own = self._attend_packed(queries, new, view, cache, borrowed)
        else:
            mixed, own = self._attend_rows(queries, new, view, cache, borrowed)
        return self.output(mixed, gates, residual), own

    def _attend_texts(
        self,
        queries: Array,
        new: tuple[Array, Array] | None,
        view: TextView,
        borrowed: AttentionPass | None,
    ) -> tuple[Array, AttentionPass | None]:
        own = None if new is None else AttentionPass(None, swapped(new))
        owner = own or borrowed
        assert owner is not None
        settings = AttentionSettings(self.config.attention_scale, self.config.attention_cap, 2)
        return attend_texts(queries, *swapped(owner.new), view.first_seen, settings), own

    def _attend_packed(
        self,
        queries: Array,
        new: tuple[Array, Array] | None,
        view: PackedView,
        cache: tuple[Paged, Paged] | None,
        borrowed: AttentionPass | None,
    ) -> tuple[Array, AttentionPass | None]:
        """All the pass's keys and values are written first, and then read from their pages."""
        pools: Cache = borrowed.cache if borrowed else cache
        reach, backend = view.reach(pools[0].table), view.chosen_backend
        # On a mesh, products are split by token too, and pages only by head.
        mesh, by_token = _mesh.mesh_of(queries), [None, _mesh.DATA, _mesh.MODEL]
        by_head = [
            None,
            None,
            _mesh.split(mesh, _mesh.HEADS, self.config.kv_heads) if mesh else None,
        ]
        queries, new = _mesh.constrain(
            _mesh.constrain((queries, new), mesh, by_token), mesh, by_head
        )
        if new is not None:
            new = new if backend == CPU_KERNELS else quarantine(*new)
            pools = tuple(
                pool.replace(pages=packed_attention.write(pool.pages, reach, values[0], backend))
                for pool, values in zip(pools, new, strict=True)
            )
        mixed = packed_attention.attend(
            queries[0],
            (pools[0].pages, pools[1].pages),
            reach,
            scale=self.config.attention_scale,
            window=view.window,
            cap=self.config.attention_cap,
            backend=backend,
        )
        mixed = _mesh.constrain(_mesh.constrain(mixed[None], mesh, by_head), mesh, by_token)
        return mixed, None if new is None else AttentionPass(pools, swapped(new))

    def _attend_rows(
        self,
        queries: Array,
        new: tuple[Array, Array] | None,
        view: View,
        cache: KeysAndValues | AttentionPass | None,
        borrowed: AttentionPass | None,
    ) -> tuple[Array, AttentionPass | None]:
        if new is None:
            assert borrowed is not None
            cache, new, own = borrowed.cache, swapped(borrowed.new), None
        else:
            sound = swapped(new) if view.backend == CPU_KERNELS else quarantine(*swapped(new))
            if isinstance(cache, AttentionPass):
                sound = jax.tree.map(lambda *both: jnp.concatenate(both, axis=2), cache.new, sound)
                cache, new = cache.cache, swapped(sound)
            elif cache is not None and not view.tentative:
                cache = map_cache(functools.partial(_write_all, view), cache, sound)
            own = AttentionPass(cache, sound)
        follows_drafts = new[0].shape[1] > queries.shape[1]
        attention: Any = attention_after_drafts if follows_drafts else tree_attention
        mixed = attention(
            *(queries, *new, cache, view.prefix_lengths, view.tree_mask),
            scale=self.config.attention_scale,
            window=view.window,
            cap=self.config.attention_cap,
            backend=view.backend,
        )
        return mixed, own


def _write_all(view: View, leaf: Array, values: Array) -> Array:
    if view.backend == CPU_KERNELS:
        return view.everything.write(leaf, values)
    return write_cache(leaf, view.slots, values)


def swapped(pair: tuple[Array, Array]) -> tuple[Array, Array]:
    """Transposes between [B, T, heads, D] and the KV cache's [B, heads, T, D]."""
    return pair[0].swapaxes(1, 2), pair[1].swapaxes(1, 2)
