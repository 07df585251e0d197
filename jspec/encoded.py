"""Matrices that are not plain arrays. Only `project` and `rows_of` look inside one."""

from types import EllipsisType
from typing import TYPE_CHECKING, Self, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal import _memory
from jspec._internal._pytree import Pytree
from jspec._internal._types import Index, PyTree


class EncodedMatrix(Pytree):
    """Represents an array of `shape` and `dtype`: [outputs, inputs], or a stack of experts'."""

    if TYPE_CHECKING:  # a subclass has each as a field or as a property

        @property
        def shape(self) -> tuple[int, ...]: ...
        @property
        def dtype(self) -> np.dtype: ...

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: EllipsisType) -> Self:
        """Only `[...]`, which is how Flax takes a value out of its `Param`."""
        if key is not Ellipsis:
            raise TypeError(f"a {type(self).__name__} matrix can't be indexed: use rows or decoded")
        return self

    def of_expert(self, index: Array) -> Self:
        """One matrix of a stack."""
        return jax.tree.map(lambda leaf: leaf[index], self)

    def rows(self, indices: Array) -> Array:
        """`matrix[indices]`."""
        raise NotImplementedError

    def decoded(self) -> Array:
        """The plain array that it represents."""
        raise NotImplementedError

    def times(self, rows: Array) -> Array:
        """`rows @ matrix.T`, for a kind that `project` doesn't know."""
        raise NotImplementedError


Matrix: TypeAlias = Array | EncodedMatrix


class Adjusted(EncodedMatrix):
    """A matrix with corrections that aren't merged into it, as codes would round them away.

    Attributes:
        base: whose columns are the inputs in `order`.
        order: [..., inputs] which puts the inputs of each group side by side, or None.
        low_rank: an adapter's factors, [..., outputs, rank] and [..., rank, inputs], or None.
    """

    base: Matrix
    order: Array | None
    low_rank: tuple[Array, Array] | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    @property
    def nbytes(self) -> int:
        return _memory.size_of((self.base, self.order, self.low_rank))

    def rows(self, indices: Array) -> Array:
        base = self.base
        rows = base.rows(indices) if isinstance(base, EncodedMatrix) else base[indices]
        return self._adjusted(rows, indices)

    def decoded(self) -> Array:
        return self._adjusted(as_array(self.base), ...)

    def _adjusted(self, rows: Array, indices: Index) -> Array:
        if self.order is not None:
            places = jnp.argsort(self.order)[..., None, :]
            rows = jnp.take_along_axis(rows, jnp.broadcast_to(places, rows.shape), axis=-1)
        if self.low_rank is not None:
            up, down = self.low_rank
            rows += jnp.matmul(up[indices], down, precision="highest").astype(rows.dtype)
        return rows


def is_encoded(node: object) -> TypeGuard[EncodedMatrix]:
    return isinstance(node, EncodedMatrix)


def flatten(tree: PyTree) -> tuple[list[PyTree], jax.tree_util.PyTreeDef]:
    """`jax.tree.flatten`, where an encoded matrix is one leaf, as the array it stands for is."""
    return jax.tree.flatten(tree, is_leaf=is_encoded)


def as_array(matrix: Matrix) -> Array:
    return matrix.decoded() if isinstance(matrix, EncodedMatrix) else matrix
