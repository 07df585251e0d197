"""How a weight is sharded over a mesh."""

import math

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jspec._internal import _mesh
from jspec._internal._types import PyTree
from jspec.encoded import Adjusted
from jspec.models.checkpoints.fusing import Weight
from jspec.quantized import Quantized


def placed(value: PyTree, weight: Weight, mesh: Mesh | None) -> PyTree:
    """`value` is an array or a quantised matrix, which every process has whole."""
    if mesh is None:
        return jax.device_put(value)

    def place(leaf: jax.Array | np.ndarray, sharding: NamedSharding) -> jax.Array:
        return jax.make_array_from_callback(leaf.shape, sharding, np.asarray(leaf).__getitem__)

    return jax.tree.map(place, value, shardings_of(value, weight, mesh))


def shardings_of(value: PyTree, weight: Weight, mesh: Mesh) -> PyTree:
    """One for each array in `value`."""
    whole, grouping = NamedSharding(mesh, P()), weight.grouping
    if grouping is None or grouping.axis >= len(weight.shape):  # as in the bias of an output
        return jax.tree.map(lambda _: whole, value)
    if grouping.stacked:
        by_expert = NamedSharding(mesh, P(_mesh.split(mesh, _mesh.MODEL, weight.shape[0])))
        return jax.tree.map(lambda _: by_expert, value)

    def along(axis: int, leaf: jax.Array | np.ndarray) -> NamedSharding:
        parts = math.gcd(grouping.count * grouping.parts, leaf.shape[axis])
        split = _mesh.split(mesh, _mesh.MODEL, parts)
        return NamedSharding(mesh, P(*[None] * axis, split))

    if isinstance(value, Adjusted):
        small = jax.tree.map(lambda _: whole, value)
        return small.replace(base=shardings_of(value.base, weight, mesh))
    if isinstance(value, Quantized):  # whose scales have the last two axes swapped
        swapped = 2 * len(weight.shape) - 3 - grouping.axis
        by_group = jax.tree.map(lambda leaf: along(swapped, leaf), value.replace(codes=None))
        return by_group.replace(codes=along(grouping.axis, value.codes))
    return along(grouping.axis, value)
