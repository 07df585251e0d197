"""What EAGLE-3 and MTP heads share.

Entry t pairs the target's state at position t with the token at t + 1, and predicts the token at
t + 2. So the root's entry comes one position before the root. Below the root there is no state of
the target's, and an entry takes its parent's output instead.
"""

import abc

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal._pytree import Pytree, take
from jspec.heads.head import Chains, Head
from jspec.heads.layers import ChainScope, Earlier, Scope, repeated
from jspec.heads.nodes import Nodes, Root
from jspec.heads.targets import compute_dtype
from jspec.models.attention.cache import read_cache
from jspec.models.attention.paged import map_cache
from jspec.models.layers.attention_layer import KeysAndValues
from jspec.models.observed import Kept
from jspec.models.protocol import TappedModel


class _ShiftedNotes(Pytree):
    """An entry lies in its token's slot, so that a slot depends on no later token."""

    states: Array  # [B, S, H]
    entries: list[KeysAndValues]


class _NodeState(Pytree):
    output: Array  # [B, M, H]
    entries: list[KeysAndValues]  # [B, M, kv_heads, head_size] each
    position: Array  # [B, M]


class ShiftedHead(Head):
    @property
    def paged_rounds(self) -> int:
        return len(self.blocks)  # a layer's entries depend on earlier tokens' in the layer below

    def init_notes(self, target: TappedModel, batch: int, capacity: int) -> _ShiftedNotes:
        self.require_target(target)
        shape = (batch, capacity, self.config.layer.hidden_size)
        states = jnp.zeros(shape, self._notes_dtype(target))
        return _ShiftedNotes(states, self._empty_keys(target, batch, capacity))

    def observe(self, target: TappedModel, notes: _ShiftedNotes, kept: Kept) -> _ShiftedNotes:
        states = kept.write(notes.states, self._fuse(kept.taps))
        batch, length = kept.tokens.shape
        positions = kept.start[:, None] - 1 + jnp.arange(length, dtype=jnp.int32)[None]
        # The first token of a text has no state before it, so nothing else sees its entry.
        causal = jnp.tri(length, dtype=bool)[None] & (positions >= 0)[:, None]
        among = causal | repeated(jnp.eye(length, dtype=bool), batch)
        scope = Scope(positions, among, cache=notes.entries, lengths=kept.start, first_slot=1)
        _, entries = self._run(target, kept.tokens, read_cache(states, positions), scope)
        return _ShiftedNotes(states, map_cache(kept.write, notes.entries, entries))

    def begin(self, root: Root, places: int) -> tuple[Array, _NodeState]:
        layer, dtype = self.config.layer, compute_dtype(root.target)
        shape = (len(root.tokens), places)
        keys = jnp.zeros((*shape, layer.kv_heads, layer.head_size), dtype)
        outputs = jnp.zeros((*shape, layer.hidden_size), dtype)
        blank = _NodeState(outputs, [(keys, keys)] * len(self.blocks), jnp.zeros(shape, jnp.int32))
        return read_cache(root.notes.states, root.positions[:, None] - 1), blank

    def expand(self, root: Root, start: Array, nodes: Nodes) -> tuple[Array, _NodeState]:
        (batch, width), before = nodes.tokens.shape, jnp.maximum(root.positions - 1, 0)
        scope = Scope(
            positions=before[:, None] + nodes.depths,
            among=repeated(jnp.eye(width, dtype=bool), batch),
            earlier=(Earlier(_swapped(nodes.states.entries), nodes.states.position, nodes.above),),
            cache=root.notes.entries,
            lengths=root.positions,
            backend=root.backend,
            first_slot=1,
        )
        states = nodes.from_parents(nodes.states.output, start)
        outputs, entries = self._run(root.target, nodes.tokens, states, scope)
        logits, outputs = self._read_out(root.target, outputs)
        return logits, _NodeState(outputs, _swapped(entries), scope.positions)

    def chains(
        self, target: TappedModel, tokens: Array, taps: Array, roots: Array, depth: int
    ) -> Chains:
        states, scope = self._read_text(target, tokens, taps, roots)
        levels = []
        for level in range(depth):
            outputs, entries = self._run(target, take(tokens, roots + level), states, scope)
            scope = scope.below(entries)
            logits, states = self._read_out(target, outputs)
            levels.append(logits)
        return Chains(jnp.stack(levels, axis=2))

    def _read_text(
        self, target: TappedModel, tokens: Array, taps: Array, roots: Array
    ) -> tuple[Array, ChainScope]:
        """For `chains`: the [B, R, H] states before `roots`, and what the roots' entries see."""
        (batch, length), states = tokens.shape, self._fuse(taps.astype(compute_dtype(target)))
        positions = repeated(jnp.arange(length, dtype=jnp.int32), batch)
        scope = Scope(positions, repeated(jnp.tri(length, dtype=bool), batch))
        _, entries = self._run(target, take(tokens, positions + 1), states, scope)
        text = Earlier(entries, positions, positions[:, None] < roots[..., None] - 1)
        return take(states, roots - 1), ChainScope(roots - 1, text)

    @abc.abstractmethod
    def _fuse(self, taps: Array) -> Array:
        """[B, T, H] from the target's [B, T, M, Ht]."""

    @abc.abstractmethod
    def _run(
        self, target: TappedModel, tokens: Array, states: Array, scope: Scope | ChainScope
    ) -> tuple[Array, list[KeysAndValues]]:
        """The outputs of some entries, and their keys and values. XLA drops what isn't used."""

    @abc.abstractmethod
    def _read_out(self, target: TappedModel, outputs: Array) -> tuple[Array, Array]:
        """The logits, and the state that each entry hands to its children."""


def _swapped(entries: list[KeysAndValues]) -> list[KeysAndValues]:
    """Between a cache's order of axes and that of node states."""
    return jax.tree.map(lambda leaf: leaf.swapaxes(1, 2), entries)
