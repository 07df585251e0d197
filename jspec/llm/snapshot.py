"""Tells whether a model still has the same arrays."""

import weakref

import jax

from jspec._internal._types import PyTree


class Snapshot:
    """Recognises weights that an optimiser may replace in place, without keeping them alive."""

    def __init__(self, model: PyTree) -> None:
        leaves, structure = jax.tree.flatten(model)
        self._structure: object = structure
        self._leaves = [weakref.ref(x) if isinstance(x, jax.Array) else x for x in leaves]

    def is_of(self, model: PyTree) -> bool:
        def same(old: object, new: object) -> bool:
            return (old() if isinstance(old, weakref.ref) else old) is new

        leaves, structure = jax.tree.flatten(model)
        return self._structure == structure and all(map(same, self._leaves, leaves))
