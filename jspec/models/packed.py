"""What the decoder is given for a packed pass: a flat list of tokens from any requests."""

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal._pytree import Pytree, static
from jspec.cpu.library import CPU_KERNELS
from jspec.models.attention.packed_attention import Reach
from jspec.models.config import Layer
from jspec.models.layers import rope
from jspec.models.layers.routing import RoutingInputs
from jspec.pallas.backends import resolve


class PackedInputs(Pytree):
    """T tokens in up to S segments. A segment is one row's tree, or a chunk of its text.

    Attributes:
        tokens: [T] ids inside the vocabulary.
        rows: [T] as in `Reach`.
        positions: [T] likewise; -1 at padding.
        recent: [T, W] likewise.
        segments: [T] the segment that each token is in.
        segment_rows: [S] each segment's row, or -1 if it has no real token.
        segment_offsets: [S] where in the pass it begins.
        wanted: [T] the tokens whose logits are wanted. Only the first `wanted_count` count.
        wanted_count: a scalar.
    """

    tokens: Array
    rows: Array
    positions: Array
    recent: Array
    segments: Array
    segment_rows: Array
    segment_offsets: Array
    wanted: Array
    wanted_count: Array

    @property
    def real(self) -> Array:
        return self.positions >= 0

    @property
    def slots(self) -> Array:
        """[T] where each token's keys and values go in its row."""
        return self.recent[:, 0]

    @property
    def live_count(self) -> Array:
        """All tokens after this many are padding."""
        return count_through_last(self.real)

    def sees(self) -> Array:
        """[T, T] the tokens of this pass that each attends to: itself, and those above it."""
        back = self.positions[:, None] - self.positions[None]
        slots = jnp.take_along_axis(self.recent, jnp.maximum(back, 0), axis=1, mode="clip")
        is_above = (back >= self.recent.shape[1]) | ((back > 0) & (slots == self.slots[None]))
        together = (self.rows[:, None] == self.rows[None]) & self.real[None]
        return (together & is_above) | jnp.eye(len(self.tokens), dtype=bool)

    @property
    def depths(self) -> Array:
        """[T] how many tokens of this pass each real one follows."""
        return self.positions - self.positions[self.segment_offsets[self.segments]]

    def ancestors(self, tokens: Array, depths: Array) -> Array:
        """[M, N] for each of M `tokens`, the one at each of its `depths`, or 0 if there is none."""
        is_at_depth = self.depths[None, None] == depths[..., None]
        return (self.sees()[tokens, None] & is_at_depth).argmax(-1)

    def leading(self, size: int) -> "PackedInputs":
        """A smaller pass, if the rest is padding."""
        return jax.tree.map(lambda leaf: leaf[:size] if leaf.ndim else leaf, self)


def count_through_last(mask: Array) -> Array:
    """The length of `mask` without the false entries at its end."""
    return jnp.where(mask, jnp.arange(1, len(mask) + 1, dtype=jnp.int32), 0).max()


class PackedView(Pytree):
    """As `View`, for a packed pass. Layers take its tokens as a batch of one row.

    `backend` is resolved. Ops with a TPU kernel too take the one that was chosen.
    """

    inputs: PackedInputs
    rotation: rope.Rotation | None
    query_scale: Array | None
    window: int | None = static()
    backend: str = static()
    chosen_backend: str = static()

    @classmethod
    def of(cls, inputs: PackedInputs, layer: Layer, positions: Array, backend: str) -> "PackedView":
        rotation, query_scale = rope.placement(layer.rope, positions)
        # The barrier keeps XLA from recomputing the sines in every layer.
        rotation = jax.lax.optimization_barrier(rotation)
        resolved = backend if backend == CPU_KERNELS else resolve(backend)
        return cls(inputs, rotation, query_scale, layer.window, resolved, backend)

    def reach(self, table: Array) -> Reach:
        inputs = self.inputs
        return Reach(
            table=table, rows=inputs.rows, positions=inputs.positions, recent=inputs.recent
        )

    def routing_inputs(self, forced: Array | None) -> RoutingInputs:
        return RoutingInputs(self.inputs.real[None], forced, self.chosen_backend)
