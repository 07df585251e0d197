"""jspec's own block head, whose tree grows by look-ups.

It reads the text as an EAGLE-3 head does, and its first slot is that head's entry for the root. The
other slots start from the same token and state, each through a matrix of its own, so one pass
gives them all. A selector then scores each depth's few candidates after each of those above.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal._pytree import take
from jspec.heads.config import HeadConfig, SelectorOptions
from jspec.heads.corrections import Selector
from jspec.heads.eagle import EagleHead
from jspec.heads.head import BlockPass, Chains
from jspec.heads.layers import Scope, repeated
from jspec.heads.nodes import Nodes, Root
from jspec.models.attention.cache import read_cache
from jspec.models.layers.basic import Linear
from jspec.models.protocol import TappedModel


class SelectorHead(EagleHead):
    selector: Selector

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        assert isinstance(config.options, SelectorOptions)
        options, size = config.options, config.layer.hidden_size
        self.block_size = options.block_size
        self.later_slots = Linear(2 * size, (options.block_size - 1) * size)
        shape = size, options.selector_rank, options.selector_top_k, config.layer.vocab_size
        self.selector = Selector(*shape, vocabulary=config.vocabulary, bias=True)

    @property
    def most_drafts(self) -> int:
        return self.block_size

    def block(self, root: Root, depth: int) -> BlockPass:
        before = root.positions[:, None] - 1
        tokens, state = root.tokens[:, None], read_cache(root.notes.states, before)
        scope = Scope(
            positions=jnp.maximum(before, 0) + jnp.arange(depth, dtype=jnp.int32)[None],
            among=repeated(jnp.tri(depth, dtype=bool), len(tokens)),
            cache=root.notes.entries,
            lengths=root.positions,
            backend=root.backend,
            first_slot=1,
        )
        states = self._slot_states(root.target, tokens, state)[:, 0, :depth]
        outputs, _ = self._run(root.target, tokens.repeat(depth, axis=1), states, scope)
        logits, slots = self._read_out(root.target, outputs)
        return BlockPass(slots, logits)

    def begin(self, root: Root, places: int) -> tuple[Any, Any]:
        return self.block(root, self.block_size), None

    def expand(self, root: Root, start: Any, nodes: Nodes) -> tuple[Array, Any]:
        slots, logits = take(start, nodes.depths)
        return self.selector(logits, slots, nodes.tokens, self.vocabulary), None

    def chains(
        self, target: TappedModel, tokens: Array, taps: Array, roots: Array, depth: int
    ) -> Chains:
        states, scope = self._read_text(target, tokens, taps, roots)
        root_tokens = take(tokens, roots)
        states, levels = self._slot_states(target, root_tokens, states), []
        for level in range(depth):
            outputs, entries = self._run(target, root_tokens, states[:, :, level], scope)
            scope = scope.below(entries)
            logits, slots = self._read_out(target, outputs)
            selected = self.selector(logits, slots, take(tokens, roots + level), self.vocabulary)
            levels.append(Chains(selected, block_logits=logits))
        return jax.tree.map(lambda *parts: jnp.stack(parts, axis=2), *levels)

    def _slot_states(self, target: TappedModel, tokens: Array, states: Array) -> Array:
        """[B, R, K, H] from R roots' tokens, and the states before them."""
        embedded = self.blocks[0].attention_norm(self._embed(target, tokens))
        states = states.astype(embedded.dtype)
        later = self.later_slots(jnp.concatenate([embedded, self.state_norm(states)], axis=-1))
        return jnp.concatenate([states, later], axis=-1).reshape(*tokens.shape, self.block_size, -1)
