"""What an op's kernels and its twin in jnp are all given, so that none imports another."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

NO_PEAK = -1e30  # finite, so that a query that has seen nothing yet makes no NaN


@dataclasses.dataclass(frozen=True)
class AttentionSettings:
    scale: float
    cap: float | None
    slot_axis: int  # of the cache: 1 or 2

    def scores(self, products: Array) -> Array:
        if self.cap is None:
            return products * self.scale
        return self.cap * jnp.tanh(products * (self.scale / self.cap))

    def exponents(self, products: Array, visible: Array) -> Array:
        """The scores in base 2, and minus infinity where a key is hidden."""
        return jnp.where(visible, self.scores(products) * math.log2(math.e), -jnp.inf)


class TreeOperands(NamedTuple):
    """Q queries for each of H key heads, against a cache of S slots and M keys of a tree."""

    queries: Array  # [B, H, Q, D]
    tree_keys: Array  # [B, H, M, D]
    tree_values: Array  # [B, H, M, D], finite
    visible: Array  # [B, Q, M]
    keys: Array  # [B, H, S, D] or [B, S, H, D]
    values: Array
    first_slots: Array  # [B, Q] where each query's window starts
    lengths: Array  # [B] the filled slots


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


def group_sizes(rows: int, experts: int, owners: Array, loads: Array) -> Array:
    """[experts] the rows of each one's tiles."""
    is_own = (owners[:, None] == jnp.arange(experts)[None]) & (loads > 0)[:, None]
    return is_own.sum(0, jnp.int32) * (rows // len(loads))
