"""Heads that draft a block of tokens in one pass: DFlash, DSpark, DFlash 2 and JetSpec.

The block holds the root and then mask tokens. It attends to keys that are made straight from the
target's states. A slot's logits don't depend on the drafts before it, but for a small correction.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal import _memory
from jspec._internal._flax import nnx
from jspec._internal._pytree import Pytree, take
from jspec.heads.config import BlockOptions, HeadConfig
from jspec.heads.corrections import Convolution, Markov, Selector
from jspec.heads.head import BlockPass, Chains, Head
from jspec.heads.layers import Earlier, HeadLayer, Scope, repeated
from jspec.heads.nodes import Nodes, Root
from jspec.heads.targets import compute_dtype
from jspec.models.attention.paged import map_cache
from jspec.models.config import Config
from jspec.models.layers.attention_layer import KeysAndValues
from jspec.models.layers.basic import Linear, Norm, soft_cap
from jspec.models.observed import Kept
from jspec.models.protocol import TappedModel

_LEAST_PASS_SHARE = 8  # a pass costs about one part in this many of the block's, in ranking alone


class _Blocks(Pytree):
    """R blocks of each row, with K slots that predict."""

    slots: Array  # [B, R, K, H] normed
    logits: Array  # [B, R, K, Vd] before any correction
    state: Array  # [B, R, rank] from which DSpark's recurrence starts


class _BlockNodeState(Pytree):
    recurrence: Array  # [B, M, rank]
    confidence: Array | None  # [B, M] a logit


class _BlockHeadLayer(HeadLayer):
    def __init__(self, config: Config, index: int, options: BlockOptions) -> None:
        super().__init__(config, index)
        self.causal, size = options.causal[index], config.hidden_size
        self.attention_conv = Convolution(options, size) if options.conv_size else None
        self.mlp_conv = Convolution(options, size) if options.conv_size else None

    def __call__(self, x: Array, scope: Scope) -> Array:
        if self.causal:
            in_order = scope.positions[..., None] >= scope.positions[:, None]
            scope = scope.replace(among=scope.among & in_order)
        x += _around(
            self.attention_conv, lambda z: self.attend(z, scope)[0], self.attention_norm(x)
        )
        return x + _around(self.mlp_conv, self.mlp, self.mlp_norm(x))


def _around(convolve: Convolution | None, sublayer: Callable[[Array], Array], x: Array) -> Array:
    if convolve is None:
        return sublayer(x)
    before, after = convolve.kernels(x)
    return convolve(sublayer(convolve(x, before)), after)


class BlockHead(Head):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        assert isinstance(config.options, BlockOptions)
        self.options = options = config.options
        layer = config.layer
        size, vocab_size = layer.hidden_size, layer.vocab_size
        self.fc = Linear(len(config.taps) * config.target_size, size)
        self.state_norm = Norm(size, layer)
        self.blocks = nnx.List(
            [_BlockHeadLayer(layer, n, options) for n in range(len(layer.layers))]
        )
        drafts, inputs = self.draft_vocab_size, options.confidence_inputs
        self.markov = Markov(options, size, vocab_size, drafts) if options.markov_rank else None
        shape = size, options.selector_rank, options.selector_top_k, vocab_size
        self.selector = Selector(*shape) if options.selector_rank else None
        self.confidence = Linear(inputs, 1, bias=True) if inputs else None

    @property
    def most_drafts(self) -> int:
        return self.options.size - (not self.options.shifted)

    def pass_bytes(self, target: TappedModel) -> int:
        readout = _memory.size_of(self.markov.readout) if self.markov else 0
        return max(readout, super().pass_bytes(target) // _LEAST_PASS_SHARE)

    def init_notes(self, target: TappedModel, batch: int, capacity: int) -> list[KeysAndValues]:
        self.require_target(target)
        return self._empty_keys(target, batch, capacity)

    def observe(
        self, target: TappedModel, notes: list[KeysAndValues], kept: Kept
    ) -> list[KeysAndValues]:
        positions = kept.start[:, None] + jnp.arange(kept.tokens.shape[1], dtype=jnp.int32)[None]
        return map_cache(kept.write, notes, self._keys_of(kept.taps, positions))

    def block(self, root: Root, depth: int) -> BlockPass:
        blocks = self._block_at(root)
        return BlockPass(blocks.slots[:, 0, :depth], blocks.logits[:, 0, :depth])

    def begin(self, root: Root, places: int) -> tuple[_Blocks, _BlockNodeState]:
        blocks = self._block_at(root)
        recurrence = jnp.zeros_like(blocks.state).repeat(places, axis=1)
        confidence = jnp.zeros(recurrence.shape[:2], jnp.float32) if self.confidence else None
        return blocks, _BlockNodeState(recurrence, confidence)

    def expand(self, root: Root, start: _Blocks, nodes: Nodes) -> tuple[Array, _BlockNodeState]:
        slots, logits = take((start.slots[:, 0], start.logits[:, 0]), nodes.depths)
        state = nodes.from_parents(nodes.states.recurrence, start.state)
        logits, state = self._corrected(logits, slots, nodes.tokens, state)
        return logits, _BlockNodeState(state, self._confidence(slots, nodes.tokens))

    def confidence_in(self, states: _BlockNodeState) -> Array | None:
        return None if states.confidence is None else jax.nn.sigmoid(states.confidence)

    def chains(
        self, target: TappedModel, tokens: Array, taps: Array, roots: Array, depth: int
    ) -> Chains:
        positions = repeated(jnp.arange(tokens.shape[1], dtype=jnp.int32), len(tokens))
        keys = self._keys_of(taps.astype(compute_dtype(target)), positions)
        before_root = (positions[:, None] < roots[..., None]).repeat(self.options.size, axis=1)
        text = Earlier(keys, positions, before_root)
        blocks = self._blocks(target, take(tokens, roots), roots, earlier=(text,))

        previous = take(tokens, roots[..., None] + jnp.arange(depth)[None, None])
        slots, state, levels = blocks.slots[:, :, :depth], blocks.state, []
        for k in range(depth):
            given = blocks.logits[:, :, k], slots[:, :, k], previous[:, :, k]
            logits, state = self._corrected(*given, state)
            levels.append(logits)
        block_logits = blocks.logits[:, :, :depth] if self.selector else None
        confidence = self._confidence(slots, previous)
        return Chains(jnp.stack(levels, axis=2), confidence, block_logits=block_logits)

    def _block_at(self, root: Root) -> _Blocks:
        text = {"cache": root.notes, "lengths": root.positions, "backend": root.backend}
        return self._blocks(root.target, root.tokens[:, None], root.positions[:, None], **text)

    def _keys_of(self, taps: Array, positions: Array) -> list[KeysAndValues]:
        context = self.state_norm(self.fc(taps.reshape(*taps.shape[:2], -1)))
        return [block.project(context, positions)[-1] for block in self.blocks]

    def _blocks(self, target: TappedModel, tokens: Array, roots: Array, **text: Any) -> _Blocks:
        """One pass from `tokens` at the positions `roots` ([B, R]). `text` is for a `Scope`."""
        options, (batch, count) = self.options, roots.shape
        slot = jnp.arange(options.size, dtype=jnp.int32)[None, None]
        inputs = jnp.where(slot == 0, tokens[..., None], options.mask_token).reshape(batch, -1)
        owner = jnp.arange(count).repeat(options.size)
        same_block = repeated(owner[:, None] == owner[None], batch)
        scope = Scope((roots[..., None] + slot).reshape(batch, -1), same_block, **text)
        x = self._embed(target, inputs)
        for block in self.blocks:
            x = block(x, scope)
        slots = self.norm(x).reshape(batch, count, options.size, -1)

        state = jnp.zeros((batch, count, max(options.markov_rank, 1)), x.dtype)
        if not options.shifted:
            if self.markov:  # its recurrence runs through the root's slot too
                _, state = self.markov(slots[:, :, 0], tokens, state)
            slots = slots[:, :, 1:]
        logits = self._logits(target, slots) * options.output_multiplier
        return _Blocks(slots, soft_cap(logits, self.config.layer.logit_cap), state)

    def _corrected(
        self, logits: Array, slots: Array, previous: Array, state: Array
    ) -> tuple[Array, Array]:
        if self.markov:
            bias, state = self.markov(slots, previous, state)
            logits += bias
        if self.selector:
            logits = self.selector(logits, slots, previous, self.vocabulary)
        return logits, state

    def _confidence(self, slots: Array, previous: Array) -> Array | None:
        if self.confidence is None:
            return None
        if self.markov and self.options.confidence_inputs > slots.shape[-1]:
            slots = jnp.concatenate([slots, self.markov.embed(previous, slots)], axis=-1)
        return self.confidence(slots)[..., 0].astype(jnp.float32)
