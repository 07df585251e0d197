"""Sharding by convention: the batch over the mesh's "data" axis, heads over its "model" axis."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias, TypeVar

import jax
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jspec._types import PyTree

T = TypeVar("T")

DATA = "data"
MODEL = "model"
HEADS = (MODEL, DATA)  # of pages, which have no rows to split

Axis: TypeAlias = str | tuple[str, ...]


def mesh_of(*values: PyTree) -> AbstractMesh | None:
    """The mesh that XLA would partition `values` over; None on one device or in `shard_map`."""
    arrays = [leaf for leaf in jax.tree.leaves(values) if isinstance(leaf, Array)]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    return None if mesh is None or mesh.size == 1 or mesh.manual_axes else mesh


def spans_processes(values: PyTree) -> bool:
    return not all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(values))


def split(mesh: Mesh | AbstractMesh, axis: Axis, size: int) -> Axis | None:
    """`axis`, if the mesh has it and it divides `size`. Of several, as many as do together."""
    if isinstance(axis, str):
        return axis if axis in mesh.shape and size % mesh.shape[axis] == 0 else None
    used: tuple[str, ...] = ()
    for name in axis:
        used += (name,) * bool(split(mesh, name, size // shards(mesh, used)))
    return used or None


def shards(mesh: Mesh | AbstractMesh, axes: Axis | None) -> int:
    names = (axes,) if isinstance(axes, str) else axes or ()
    return math.prod(mesh.shape[name] for name in names)


def constrain(values: T, mesh: AbstractMesh | None, axes: Sequence[Axis | None]) -> T:
    """Shards leading dimensions of each leaf over `axes`, and leaves None and the rest to XLA."""
    if mesh is None or mesh.explicit_axes:
        return values

    def leaf(array: Array) -> Array:
        sizes = zip(axes, array.shape, strict=False)
        leading = [split(mesh, axis, size) if axis else P.UNCONSTRAINED for axis, size in sizes]
        spec = P(*leading, *[P.UNCONSTRAINED] * (array.ndim - len(leading)))
        return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))

    return jax.tree.map(leaf, values)


def partitioned(function: Callable[..., T]) -> Callable[..., T]:
    """Leaves the sharding inside `function` to XLA even on a mesh with explicit axes.

    There, results come back replicated. Only positional arguments may hold arrays.
    """

    @functools.wraps(function)
    def wrapper(*args: PyTree, **static: Hashable) -> T:
        bound = functools.partial(function, **static)
        mesh = mesh_of(args)
        if mesh is None or not mesh.explicit_axes:
            return bound(*args)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(bound, out_sharding=P())(*args)

    return wrapper


def replicate(values: T, mesh: AbstractMesh | None) -> T:
    """Gives every device, and so every process, all of `values`."""
    if mesh is None:
        return values
    return jax.lax.with_sharding_constraint(values, NamedSharding(mesh, P()))


def automatic(values: T) -> T:
    """`values` with the same shards, on a mesh whose axes are left to XLA.

    State can then pass from one program to the next without being replicated.
    """

    def leaf(array: PyTree) -> PyTree:
        sharding = getattr(array, "sharding", None)
        if not (isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes):
            return array
        mesh = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
        shards = [shard.data for shard in array.addressable_shards]
        relabeled = NamedSharding(mesh, sharding.spec)
        return jax.make_array_from_single_device_arrays(array.shape, relabeled, shards)

    return jax.tree.map(leaf, values)
