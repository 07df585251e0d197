"""A leaf of a KV cache whose rows are made of pages from a pool, which rows may share.

Position p of a row lies in slot `p % P` of page `table[p // P]`. Page 0 stands wherever a row has
no page: it takes masked writes, and nothing that is read from it counts.
"""

from collections.abc import Callable
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._pytree import Pytree
from jspec._types import Cache, Index, PyTree

FULL, WINDOW = 0, 1  # the kinds of page: those that a row keeps, and those that it gives back


class Paged(Pytree):
    """Represents a dense leaf of [B, ..., W * P, D].

    Attributes:
        pages: [N, ..., P, D].
        table: [B, W].
    """

    pages: Array
    table: Array

    @property
    def page_size(self) -> int:
        return self.pages.shape[-2]

    @property
    def shape(self) -> tuple[int, ...]:
        (rows, width), (_, *heads, size, features) = self.table.shape, self.pages.shape
        return rows, *heads, width * size, features

    @property
    def ndim(self) -> int:
        return self.pages.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.pages.dtype

    def read(self, positions: Array) -> Array:
        """[B, ..., M, D] at each row's `positions` ([B, M])."""
        return self.pages.at[self._index(jnp.maximum(positions, 0))].get(mode="clip")

    def write(self, positions: Array, values: Array) -> "Paged":
        """`values` are [B, ..., M, D]. Negative positions write nothing that counts."""
        written = self.pages.at[self._index(positions)].set(values.astype(self.dtype), mode="clip")
        return self.replace(pages=written)

    def _index(self, positions: Array) -> tuple[Index, ...]:
        """An index for each head, since a shared one makes a TPU change the pool's layout."""
        columns, slots = jnp.divmod(positions, self.page_size)
        pages = jnp.take_along_axis(
            self.table, columns, axis=1, mode="fill", fill_value=0, wrap_negative_indices=False
        )
        if self.ndim == 3:
            return pages, slots
        return pages[:, None], jnp.arange(self.pages.shape[1])[None, :, None], slots[:, None]


def is_paged(node: object) -> TypeGuard[Paged]:
    return isinstance(node, Paged)


def map_cache(function: Callable[..., PyTree], cache: Cache, *rest: PyTree) -> Cache:
    """`jax.tree.map`, for which a `Paged` is a leaf."""
    return jax.tree.map(function, cache, *rest, is_leaf=is_paged)
