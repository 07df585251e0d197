"""Frozen pytree dataclasses, and indexing of pytrees whose leaves share a batch axis."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal._types import PyTree

T = TypeVar("T")


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """A field that is part of a pytree's structure: changing it compiles again."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Pytree:
    """Subclasses are frozen dataclasses and pytrees.

    JAX rebuilds pytrees around placeholders, so unflattening bypasses the constructor, which is
    then free to validate and convert its arguments.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, init="__init__" not in vars(cls))(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        traced = [field.name for field in fields if field.name not in fixed]

        def flatten(node: Pytree) -> tuple[list[PyTree], tuple[Hashable, ...]]:
            children = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in traced]
            return children, tuple(getattr(node, name) for name in fixed)

        def unflatten(structure: Any, children: Any) -> Any:
            node = object.__new__(cls)
            node._set(**dict(zip(fixed + traced, (*structure, *children), strict=True)))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def _set(self, **fields: PyTree) -> None:
        vars(self).update(fields)

    def replace(self, **fields: PyTree) -> Self:
        """A copy with some fields changed. The new values are not validated."""
        if unknown := fields.keys() - vars(self).keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}")
        copy = object.__new__(type(self))
        copy._set(**vars(self) | fields)
        return copy


def align(values: Array, like: Array) -> Array:
    """Appends axes to `values`, so that it broadcasts against `like` from the left."""
    return jnp.expand_dims(values, range(values.ndim, like.ndim))


def select(rows: Array, new: T, old: T) -> T:
    """`new` where `rows` ([B], or more leading axes) is true, and `old` elsewhere."""
    return jax.tree.map(lambda a, b: jnp.where(align(rows, a), a, b), new, old)


def take(table: T, nodes: Array) -> T:
    """`leaf[b, nodes[b]]` of each [B, N, ...] leaf. Negative nodes read node 0."""
    row = jax.vmap(lambda leaf, index: jnp.take(leaf, index, axis=0, mode="clip"))
    return jax.tree.map(lambda leaf: row(leaf, nodes), table)


def put(table: T, nodes: Array, values: T) -> T:
    """Sets `leaf[b, nodes[b]]` of each [B, N, ...] leaf. Nodes out of range write nothing."""

    def row(leaf: Array, index: Array, value: Array) -> Array:
        return leaf.at[index].set(value, mode="drop", wrap_negative_indices=False)

    return jax.tree.map(lambda leaf, value: jax.vmap(row)(leaf, nodes, value), table, values)


def set_row(batch: T, row: Array, single: T) -> T:
    """`batch` with `single`, whose leaves are [1, ...], at index `row`."""
    return jax.tree.map(lambda rows, new: rows.at[row].set(new[0]), batch, single)
