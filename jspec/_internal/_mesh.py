"""Sharding by convention: the batch over a mesh's data axes, and weights over its model axes.

An axis has its role by its name. `split` gives the names that a mesh has for a role, which are what
a `PartitionSpec` or a collective takes.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jspec._internal._types import PyTree

T = TypeVar("T")

Axis: TypeAlias = tuple[str, ...]  # a role, or some of a mesh's own names

DATA: Axis = ("data", "dp", "fsdp", "batch", "replica")
MODEL: Axis = ("model", "tp", "tensor", "expert", "ep")
HEADS = MODEL + DATA  # of pages, which have no rows to split

_ROLES = {"data": DATA, "model": MODEL}


def with_known_axes(mesh: Mesh | None, roles: Mapping[str, str] | None) -> Mesh | None:
    """The same devices in the same order, where each axis in `roles` is named for its role."""
    names = list(mesh.axis_names) if mesh else []
    for name, role in (roles or {}).items():
        if mesh is None or name not in mesh.axis_names:
            raise ValueError(f"mesh_axes names {name!r}, but the mesh has the axes {names}")
        if role not in _ROLES:
            raise ValueError(f'mesh_axes must map {name!r} to "data" or "model", got {role!r}')
        if name not in _ROLES[role]:
            unused = [one for one in _ROLES[role] if one not in names]
            if not unused:
                raise ValueError(f"a mesh can have at most {len(_ROLES[role])} {role} axes")
            names[mesh.axis_names.index(name)] = unused[0]
    if mesh is None:
        return None
    if not set(names) & set(HEADS):
        raise ValueError(
            f'mesh must have an axis "data" or "model", got {mesh.axis_names}: say what those '
            f'mean, as in mesh_axes={{"{names[-1] if names else "x"}": "model"}}'
        )
    return Mesh(mesh.devices, tuple(names), mesh.axis_types)


def mesh_of(*values: PyTree) -> AbstractMesh | None:
    """The mesh that XLA would partition `values` over; None on one device or in `shard_map`."""
    arrays = [leaf for leaf in jax.tree.leaves(values) if isinstance(leaf, Array)]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    return None if mesh is None or mesh.size == 1 or mesh.manual_axes else mesh


def is_on_a_mesh(values: PyTree) -> bool:
    """Whether any of these arrays lies on several devices."""
    return any(isinstance(x, Array) and x.sharding.num_devices > 1 for x in jax.tree.leaves(values))


def spans_processes(values: PyTree) -> bool:
    return not all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(values))


def split(mesh: Mesh | AbstractMesh, axis: Axis, size: int) -> Axis | None:
    """As many of the mesh's axes among `axis` as together divide `size`, or None."""
    used: Axis = ()
    for name in axis:
        if name in mesh.shape and size % shards(mesh, (*used, name)) == 0:
            used += (name,)
    return used or None


def shards(mesh: Mesh | AbstractMesh | None, axis: Axis | None) -> int:
    """The devices along those of `axis` that the mesh has."""
    return math.prod(mesh.shape.get(name, 1) for name in axis or ()) if mesh else 1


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


def by_vocabulary(function: Callable[..., T], axis: int, logits: PyTree, *rest: PyTree) -> T:
    """`function(first_id, logits, *rest)` on each device's own tokens, so that no logits cross.

    Args:
        function: gives arrays of one shape. `first_id` is None if nothing is split.
        axis: along which the devices' results are joined.
        logits: arrays with the vocabulary last.
        *rest: more arrays, with the same rows first.
    """
    mesh, shape = mesh_of(logits), jax.tree.leaves(logits)[0].shape
    tokens = split(mesh, MODEL, shape[-1]) if mesh else None
    if mesh is None or mesh.explicit_axes or (count := shards(mesh, tokens)) == 1:
        return function(None, logits, *rest)
    rows = split(mesh, DATA, shape[0])
    joined = jax.shard_map(
        lambda first_ids, *own: function(first_ids[0], *own),
        mesh=mesh,
        in_specs=(P(tokens), P(rows, *[None] * (len(shape) - 2), tokens), *[P(rows)] * len(rest)),
        out_specs=P(rows, *[None] * (axis - 1), tokens),
        check_vma=False,
    )(np.arange(count, dtype=np.int32) * (shape[-1] // count), logits, *rest)
    return _gathered_by_type(joined, NamedSharding(mesh, P(None, rows)))


def blank_logits(shape: tuple[int, ...], beside: Array) -> Array:
    """Zeros on the mesh of `beside`, if it has one, split by vocabulary."""
    if not isinstance(sharding := beside.sharding, NamedSharding):
        return jnp.zeros(shape, jnp.float32)
    spec = P(*[None] * (len(shape) - 1), split(sharding.mesh, MODEL, shape[-1]))
    return jnp.zeros(shape, jnp.float32, device=NamedSharding(sharding.mesh, spec))


def _gathered_by_type(values: T, sharding: NamedSharding) -> T:
    """Arrays of one type are stacked, so that one collective serves them all."""
    leaves, structure = jax.tree.flatten(values)
    gathered = {}
    for dtype in dict.fromkeys(leaf.dtype for leaf in leaves):
        stack = jnp.stack([leaf for leaf in leaves if leaf.dtype == dtype])
        gathered[dtype] = iter(jnp.unstack(jax.lax.with_sharding_constraint(stack, sharding)))
    return jax.tree.unflatten(structure, [next(gathered[leaf.dtype]) for leaf in leaves])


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
