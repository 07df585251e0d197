"""A leaf of a KV cache whose rows are made of pages from a pool, which rows may share.

Position p of a row lies in slot `p % P` of page `table[p // P]`. Page 0 stands wherever a row has
no page: it takes masked writes, and nothing that is read from it counts.
"""

from collections.abc import Callable
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jspec._internal._pytree import Pytree
from jspec._internal._types import Cache, PyTree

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
        place = self._locate(jnp.maximum(positions, 0))
        if self.ndim == 3:
            return self.pages.at[place].get(mode="clip")
        return gather_by_head(self.pages, *place).swapaxes(0, 1)

    def write(self, positions: Array, values: Array) -> "Paged":
        """`values` are [B, ..., M, D]. Negative positions write nothing that counts."""
        place, values = self._locate(positions), values.astype(self.dtype)
        if self.ndim == 3:
            return self.replace(pages=self.pages.at[place].set(values, mode="clip"))
        return self.replace(
            pages=scatter_by_head(self.pages, *place, values.swapaxes(0, 1), "clip")
        )

    def _locate(self, positions: Array) -> tuple[Array, Array]:
        """The page of each position, and its slot there."""
        columns, slots = jnp.divmod(positions, self.page_size)
        pages = jnp.take_along_axis(
            self.table, columns, axis=1, mode="fill", fill_value=0, wrap_negative_indices=False
        )
        return pages, slots.astype(pages.dtype)


def is_paged(node: object) -> TypeGuard[Paged]:
    return isinstance(node, Paged)


def map_cache(function: Callable[..., PyTree], cache: Cache, *rest: PyTree) -> Cache:
    """`jax.tree.map`, for which a `Paged` is a leaf."""
    return jax.tree.map(function, cache, *rest, is_leaf=is_paged)


def gather_by_head(pool: Array, *place: Array) -> Array:
    """[H, ...] from a pool of [N, H, P, D], at some pages, or at some pages and offsets."""
    index, indexed = _for_each_head(pool, *place), (0, 2)[: len(place)]
    whole = pool.shape[1 + len(place) :]
    axes = lax.GatherDimensionNumbers(
        offset_dims=tuple(index.ndim - 1 + axis for axis in range(len(whole))),
        collapsed_slice_dims=indexed,
        start_index_map=indexed,
        operand_batching_dims=(1,),
        start_indices_batching_dims=(0,),
    )
    return lax.gather(pool, index, axes, (1,) * (1 + len(place)) + whole, mode="clip")


def scatter_by_head(pool: Array, pages: Array, offsets: Array, values: Array, mode: str) -> Array:
    """Writes what `gather_by_head` would read there."""
    axes = lax.ScatterDimensionNumbers(
        update_window_dims=(values.ndim - 1,),
        inserted_window_dims=(0, 2),
        scatter_dims_to_operand_dims=(0, 2),
        operand_batching_dims=(1,),
        scatter_indices_batching_dims=(0,),
    )
    index = _for_each_head(pool, pages, offsets)
    return lax.scatter(pool, index, values.astype(pool.dtype), axes, mode=mode)


def _for_each_head(pool: Array, *place: Array) -> Array:
    """An index of [H, ..., len(place)], in which the heads are a batch axis.

    Then nothing crosses a mesh that splits them. `vmap` would transpose the pool to the same end,
    and an index that the heads shared would make a TPU change its layout.
    """
    index = jnp.stack(place, axis=-1)
    return jnp.broadcast_to(index, (pool.shape[1], *index.shape))
