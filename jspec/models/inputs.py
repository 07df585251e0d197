"""What a model is given for one pass."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jspec._internal._pytree import Pytree, static
from jspec._internal._types import PyTree

FINAL = -1  # the tap after the last norm, from which the logits come


class Inputs(Pytree):
    """T new tokens for each of B rows, against a cache of S slots.

    What a token attends to is given twice: as the dense `mask`, and as `prefix_lengths` with
    `tree_mask`. Use either, and XLA never computes the other.

    Attributes:
        tokens: [B, T] ids inside the vocabulary.
        positions: [B, T] each token's place in its sequence. Siblings share one.
        slots: [B, T] where each token goes in the cache: consecutive, and always in range.
        mask: [B, T, S] the slots that each token attends to, its own among them. In slot order
            they hold positions 0, 1, 2 and so on.
        real: [B, T] false at padding, which no real token sees and no path keeps.
        tentative: whether these are drafts, most of which the model's own `keep_path` will drop,
            so that it pays to write nothing before then. A recurrent model may take any other
            pass for a chain. Static.
        backend: for `tree_attention`. Static.
        taps: the hidden states that are wanted in `Scores.taps`; usually none. Tap b is the
            residual stream as it enters layer b, counted from 0, and with L layers tap L is what
            leaves the last. -1 is the normed state from which the logits come. Static.
    """

    tokens: Array
    positions: Array
    slots: Array
    mask: Array
    real: Array
    tentative: bool = static()
    backend: str = static()
    taps: tuple[int, ...] = static()
    _structure: tuple[Array, Array] | None = dataclasses.field(init=False, repr=False)

    def __init__(
        self,
        tokens: Array,
        positions: Array,
        slots: Array,
        mask: Array,
        *,
        real: Array | None = None,
        tentative: bool = False,
        backend: str = "auto",
        taps: tuple[int, ...] = (),
    ) -> None:
        real = jnp.ones(jnp.shape(tokens), bool) if real is None else real
        self._set(tokens=tokens, positions=positions, slots=slots, mask=mask, real=real)
        self._set(tentative=tentative, backend=backend, taps=taps, _structure=None)

    @classmethod
    def after(
        cls,
        prefix_lengths: Array,
        tokens: Array,
        tree_mask: Array,
        capacity: int,
        *,
        start: Array | None = None,
        **settings: Any,
    ) -> Self:
        """The inputs that put `tokens` after each row's prefix.

        Args:
            prefix_lengths: [B].
            tokens: [B, T].
            tree_mask: as in the attribute.
            capacity: S.
            start: [B] the first token's slot, if that isn't right after the prefix.
            **settings: `real`, `tentative`, `backend` and `taps`.
        """
        length = tokens.shape[1]
        start = prefix_lengths if start is None else start
        slot = jnp.arange(capacity, dtype=jnp.int32)[None]

        def spread(columns: Array, first: Array) -> Array:
            offset = (slot - first[:, None])[:, None]
            inside = (offset >= 0) & (offset < columns.shape[-1])
            return inside & jnp.take_along_axis(columns, offset, axis=2, mode="clip")

        mask = (slot < prefix_lengths[:, None])[:, None] | spread(tree_mask[..., -length:], start)
        if tree_mask.shape[-1] > length:
            mask |= spread(tree_mask[..., :-length], prefix_lengths)
        positions = prefix_lengths[:, None] + tree_mask.sum(-1, dtype=jnp.int32) - 1
        inputs = cls(tokens, positions, start[:, None] + slot[:, :length], mask, **settings)
        return inputs.replace(_structure=(prefix_lengths, tree_mask))

    @property
    def prefix_lengths(self) -> Array:
        """[B] how many leading slots all of a row's new tokens see."""
        if self._structure is not None:
            return self._structure[0]
        return jnp.zeros(len(self.tokens), jnp.int32)

    @property
    def tree_mask(self) -> Array:
        """[B, T, T] the new tokens that each one sees: itself and its ancestors.

        In a draft model that branches, M more columns come first. They stand for the M slots
        after the prefix, which hold the drafts of earlier passes. Inputs that were made from a
        dense mask have no prefix, and M is S.
        """
        if self._structure is not None:
            return self._structure[1]
        slot, slots = jnp.arange(self.mask.shape[-1])[None], jnp.asarray(self.slots)
        is_old = (slot < slots[:, :1]) | (slot > slots[:, -1:])
        among_new = jnp.take_along_axis(self.mask, slots[:, None], axis=2)
        return jnp.concatenate([self.mask & is_old[:, None], among_new], axis=2)

    def replace(self, **fields: PyTree) -> Self:
        """A copy with some fields changed. `prefix_lengths` and `tree_mask` follow a new mask."""
        if fields.keys() & {"mask", "slots"}:
            fields["_structure"] = None
        return super().replace(**fields)
