"""Gemma 4's assistant.

It has queries but no keys: each layer attends to the text through the keys and values of the
target's last layer of its kind. A node takes its token and its parent's output, or at the root the
target's last state. All nodes stand at the root's position, and none sees another.
"""

from collections.abc import Callable
from typing import TypeAlias, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jspec._internal import _memory
from jspec._internal._flax import nnx
from jspec._internal._operands import AttentionSettings
from jspec._internal._pytree import Pytree, put, take
from jspec.heads.config import AssistantOptions, HeadConfig
from jspec.heads.head import Chains, Head
from jspec.heads.nodes import Nodes, Root
from jspec.heads.targets import compute_dtype
from jspec.models.attention import portable_attention
from jspec.models.attention.cache import read_cache
from jspec.models.attention.paged import map_cache
from jspec.models.attention.tree_attention import attend
from jspec.models.config import Config
from jspec.models.decoder import Decoder
from jspec.models.layers import rope
from jspec.models.layers.attention_layer import KeysAndValues, swapped
from jspec.models.layers.basic import Linear, rows_of
from jspec.models.layers.block import Block
from jspec.models.observed import Kept
from jspec.models.protocol import Model, TappedModel

# Gives queries ([B, T, N, D]) what they gather from a lending layer, from the first slots on.
_Gather: TypeAlias = Callable[[Array, int, Array], Array]


class _AssistantNotes(Pytree):
    states: Array  # [B, S, Ht]
    lent: dict[int, KeysAndValues]  # by the target's layer


class AssistantHead(Head):
    """Its taps are the inputs of the layers that lend it keys, and last the final state."""

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        assert isinstance(config.options, AssistantOptions)
        self.options, layer = config.options, config.layer
        self.into = Linear(2 * config.target_size, layer.hidden_size)
        self.blocks = nnx.List([Block(layer, one) for one in layer.layers])
        self.out_of = Linear(layer.hidden_size, config.target_size)
        clusters = self.options.clusters
        self.centroids = Linear(layer.hidden_size, clusters) if clusters else None

    def require_target(self, target: Model) -> None:
        super().require_target(target)
        config = as_gemma4(target).config
        for layer in self.config.layer.layers:
            lender = config.layers[layer.keys_from or 0]
            ours, theirs = ((one.kv_heads, one.head_size) for one in (layer, lender))
            if ours != theirs or not lender.kv_matrices:
                raise ValueError(
                    f"this assistant reads key heads of count and size {ours} from layer "
                    f"{layer.keys_from}, but the target has no such keys there"
                )

    def pass_bytes(self, target: TappedModel) -> int:
        share = self.options.chosen_clusters / self.options.clusters if self.centroids else 1
        layers = self.into, self.blocks, self.out_of, self.centroids
        return _memory.size_of(layers) + int(share * _memory.size_of(self.output))

    def init_notes(self, target: TappedModel, batch: int, capacity: int) -> _AssistantNotes:
        self.require_target(target)
        dtype, own = self._notes_dtype(target), target.init_cache(batch, capacity)
        states = jnp.zeros((batch, capacity, self.config.target_size), dtype)
        return _AssistantNotes(states, {n: _once_each(target, n, own[n]) for n in self.taps[:-1]})

    def observe(self, target: TappedModel, notes: _AssistantNotes, kept: Kept) -> _AssistantNotes:
        positions = kept.start[:, None] + jnp.arange(kept.tokens.shape[1])[None]
        new = _AssistantNotes(kept.taps[:, :, -1], self._lent(target, kept.taps, positions))
        return map_cache(kept.write, notes, new)

    def begin(self, root: Root, places: int) -> tuple[Array, Array]:
        shape, dtype = (len(root.tokens), places), compute_dtype(root.target)
        start = read_cache(root.notes.states, root.positions[:, None] - 1).astype(dtype)
        return start, jnp.zeros((*shape, self.config.target_size), dtype)

    def expand(self, root: Root, start: Array, nodes: Nodes) -> tuple[Array, Array]:
        def gather(queries: Array, lender: int, first_slots: Array) -> Array:
            cache = root.notes.lent[lender]
            blank = jnp.zeros((*cache[0].shape[:2], 1, cache[0].shape[3]), queries.dtype)
            no_keys = portable_attention.KVBlock(
                blank, blank, jnp.zeros((*positions.shape, 1), bool)
            )
            return attend(
                queries, no_keys, cache, first_slots, root.positions, self._settings, "jnp"
            )

        positions = jnp.broadcast_to(root.positions[:, None], nodes.tokens.shape)
        states = nodes.from_parents(nodes.states, start)
        return self._run(root.target, nodes.tokens, states, positions, gather)

    def chains(
        self, target: TappedModel, tokens: Array, taps: Array, roots: Array, depth: int
    ) -> Chains:
        taps, slots = taps.astype(compute_dtype(target)), jnp.arange(tokens.shape[1])[None]
        lent = self._lent(target, taps, slots)

        def gather(queries: Array, lender: int, first_slots: Array) -> Array:
            visible = (slots[None] >= first_slots[..., None]) & (slots[None] < roots[..., None])
            text = portable_attention.KVBlock(*lent[lender], visible)
            return attend(queries, text, None, first_slots, None, self._settings, "jnp")

        states, levels = take(taps[:, :, -1], roots - 1), []
        for level in range(depth):
            logits, states = self._run(target, take(tokens, roots + level), states, roots, gather)
            levels.append(logits)
        return Chains(jnp.stack(levels, axis=2))

    @property
    def _settings(self) -> AttentionSettings:
        return AttentionSettings(self.config.layer.attention_scale, cap=None, slot_axis=2)

    def _lent(self, target: TappedModel, taps: Array, positions: Array) -> dict[int, KeysAndValues]:
        """The target's keys and values, made again from what entered their layers."""
        lent, gemma = {}, as_gemma4(target)
        for tap, index in enumerate(self.taps[:-1]):
            block, rotary = gemma.blocks[index], gemma.config.layers[index].rope
            assert block.attention is not None and rotary is not None
            assert block.attention_norm is not None
            normed = block.attention_norm(taps[:, :, tap])
            projections = block.attention.project(normed, rope.rotation(rotary, positions))
            assert projections.keys_and_values is not None
            lent[index] = _once_each(target, index, swapped(projections.keys_and_values))
        return lent

    def _run(
        self, target: TappedModel, tokens: Array, states: Array, positions: Array, gather: _Gather
    ) -> tuple[Array, Array]:
        """The logits of some nodes, and the states that they hand to their children."""
        x = self.into(jnp.concatenate([self._embed(target, tokens), states], axis=-1))
        for block, layer in zip(self.blocks, self.config.layer.layers, strict=True):
            assert layer.rope is not None and layer.keys_from is not None
            rotation = rope.rotation(layer.rope, positions)
            queries = block.attention.project(x, rotation, block.attention_norm).queries
            # As in transformers, the window counts the keys before the text's last.
            reach = positions if layer.window is None else layer.window + 1
            mixed = gather(queries, layer.keys_from, jnp.maximum(positions - reach, 0))
            x, _ = block.finish(block.add_attended(x, block.attention.output(mixed, None)))
        normed = self.norm(x)
        logits = self._clustered_logits(normed) if self.centroids else self._logits(target, normed)
        return logits, self.out_of(normed)

    def _clustered_logits(self, normed: Array) -> Array:
        """Scores only the tokens of the likeliest clusters."""
        assert self.centroids is not None and self.output is not None
        members = np.frombuffer(self.options.ordering, np.int32).reshape(self.options.clusters, -1)
        rows = normed.reshape(-1, normed.shape[-1])
        _, clusters = lax.top_k(self.centroids(rows), self.options.chosen_clusters)
        tokens = jnp.asarray(members)[clusters].reshape(len(rows), -1)
        vectors = rows_of(self.output[...], tokens).astype(rows.dtype)
        scores = jnp.einsum("nch,nh->nc", vectors, rows, preferred_element_type=jnp.float32)
        logits = put(jnp.full((len(rows), members.size), -jnp.inf, jnp.float32), tokens, scores)
        return logits.reshape(*normed.shape[:-1], -1)


def _once_each(target: Model, layer: int, pair: KeysAndValues) -> KeysAndValues:
    """Without the copies of key heads that a mesh has, which may outnumber its own query heads."""
    config = as_gemma4(target).config
    copies = pair[0].shape[1] // config.sized_for(config.layers[layer]).kv_heads
    return pair[0][:, ::copies], pair[1][:, ::copies]


def as_gemma4(target: Model) -> Decoder:
    config = getattr(target, "config", None)
    if not (isinstance(config, Config) and config.value_norm):
        raise ValueError("an assistant reads a Gemma 4 model's keys, and the target is no Gemma 4")
    return cast(Decoder, target)
