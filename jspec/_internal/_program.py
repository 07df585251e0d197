"""Compiled programs whose arguments include users' models and drafters."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import jax

from jspec._internal import _mesh
from jspec._internal._pytree import Pytree, static
from jspec._internal._types import PyTree

T = TypeVar("T")


class Argument(Pytree):
    """A pytree, split into the leaves to trace and those that are fixed."""

    traced: list[PyTree]
    fixed: tuple[tuple[int, Hashable], ...] = static()  # each with its place among the leaves
    structure: jax.tree_util.PyTreeDef = static()

    @classmethod
    def split(cls, tree: PyTree) -> "Argument":
        """Flattening a model takes a millisecond, so call this once, outside the loop."""
        if isinstance(tree, Argument):
            return tree
        leaves, structure = jax.tree.flatten(tree)
        fixed = tuple((place, leaf) for place, leaf in enumerate(leaves) if _is_fixed(leaf))
        return cls([leaf for leaf in leaves if not _is_fixed(leaf)], fixed, structure)

    def join(self) -> PyTree:
        leaves = list(self.traced)
        for place, leaf in self.fixed:
            leaves.insert(place, leaf)
        return self.structure.unflatten(leaves)


def traced_leaves(tree: PyTree) -> list[PyTree]:
    """`Argument.split(tree).traced`, sooner."""
    if isinstance(tree, Argument):
        return tree.traced
    return [leaf for leaf in jax.tree.leaves(tree) if not _is_fixed(leaf)]


def _is_fixed(leaf: object) -> bool:
    return callable(leaf) or isinstance(leaf, (int, str))


def program(
    static_argnames: Sequence[str] = (), donate_argnums: Sequence[int] = ()
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`jax.jit` on any mesh. Arrays go by position, and static arguments by keyword.

    Leaves that are functions, Python integers or strings are static too, since Equinox's modules
    hold their activations and sizes that way.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        def joined(*arguments: Argument, **settings: Hashable) -> T:
            return function(*(argument.join() for argument in arguments), **settings)

        joined.__name__ = joined.__qualname__ = function.__name__  # for profiles
        jitted = jax.jit(
            _mesh.partitioned(joined),
            static_argnames=static_argnames,
            donate_argnums=donate_argnums,
        )

        @functools.wraps(function)
        def call(*arguments: PyTree, **settings: Hashable) -> T:
            return jitted(*map(Argument.split, arguments), **settings)

        return call

    return decorate


def without_gradient(tree: T) -> T:
    """`lax.stop_gradient` for a pytree whose leaves aren't all arrays."""
    argument = Argument.split(tree)
    return argument.replace(traced=jax.lax.stop_gradient(argument.traced)).join()


def shapes_of(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`jax.eval_shape` for such pytrees."""
    split = [Argument.split(argument) for argument in arguments]
    return jax.eval_shape(lambda parts: function(*(part.join() for part in parts)), split)
