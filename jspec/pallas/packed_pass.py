"""What every implementation of attention for a packed pass is given."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _mesh
from jspec.pallas.launch import on_each_device
from jspec.pallas.online_softmax import AttentionSettings


class Scoring(NamedTuple):
    scale: float
    window: int | None
    cap: float | None

    @property
    def settings(self) -> AttentionSettings:
        return AttentionSettings(self.scale, self.cap, slot_axis=2)


class Pass(NamedTuple):
    """T tokens, with G query heads for each of H key heads. The last four are a `Reach`.

    A token's last W positions are its *recent* ones, and those before them are *older*.
    """

    queries: Array  # [T, H * G, D]
    keys: Array  # [N, H, P, D]
    values: Array
    table: Array
    rows: Array
    positions: Array
    recent: Array

    @property
    def group(self) -> int:
        return self.queries.shape[1] // self.keys.shape[1]

    def recent_counts(self, window: int | None) -> Array:
        """[T] how many of its recent positions each token sees, which is 0 for padding."""
        return jnp.clip(self.positions + 1, 0, self.recent[:, :window].shape[1])

    def older_slots(self, window: int | None) -> tuple[Array, Array]:
        """[T] each. A token sees the slots from the first up to the second, if there are any."""
        stops = jnp.maximum(self.positions + 1 - self.recent.shape[1], 0)
        if window is None:
            return jnp.zeros_like(stops), stops
        return jnp.maximum(self.positions + 1 - window, 0), stops


def split_by_key_head(attend: Callable[[Pass], Array], given: Pass) -> Array:
    """`attend(given)`. On a mesh each device takes its own key heads, so nothing crosses."""
    shape, by_head = given.queries.shape, (None, _mesh.HEADS)

    def attend_own(grouped: Array, *rest: Array) -> Array:
        return attend(Pass(lax.collapse(grouped, 1, 3), *rest)).reshape(grouped.shape)

    arrays = given.queries.reshape(shape[0], -1, given.group, shape[2]), *given[1:]
    axes = [by_head] * 3 + [()] * 4
    return on_each_device(attend_own, arrays, axes, by_head)(*arrays).reshape(shape)
