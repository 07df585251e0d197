"""Moves arrays between shardings, from device to device.

`jax.device_put` assembles an array on the host unless the shards that it wants exist already.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from jspec._internal import _mesh
from jspec._internal._types import PyTree

T = TypeVar("T")


def moved(array: Array, sharding: Sharding) -> Array:
    """`array` in `sharding`. If the devices have their parts already, they aren't copied."""
    if isinstance(array, jax.core.Tracer):
        return jax.device_put(array, sharding)
    if array.sharding == sharding:
        return array
    if _has_shards_for(array, sharding):
        own = {shard.device: shard.data for shard in array.addressable_shards}
        shards = [own[device] for device in sharding.addressable_devices]
        return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)
    if not isinstance(array.sharding, NamedSharding) or array.sharding.num_devices == 1:
        return jax.device_put(array, sharding)

    # The devices that have it make the new shards among themselves, and then hand them over.
    array = _mesh.automatic(array)
    devices = array.sharding.mesh.devices.ravel()  # type: ignore[attr-defined]
    if isinstance(sharding, NamedSharding) and len(devices) % sharding.num_devices == 0:
        names, sizes = sharding.mesh.axis_names, sharding.mesh.axis_sizes
        alike = Mesh(devices.reshape(-1, *sizes), ("copies", *names))
        array = _resharded(array, NamedSharding(alike, sharding.spec))
        has_them = _has_shards_for(array, sharding)
        return moved(array, sharding) if has_them else jax.device_put(array, sharding)
    whole = _resharded(array, NamedSharding(Mesh(devices, "copies"), P()))
    return jax.device_put(whole.addressable_data(0), sharding)


def only_split_by_model(values: T) -> T:
    """With a whole copy at each place along the other axes, which a trainer may have split."""

    def leaf(array: PyTree) -> PyTree:
        sharding = getattr(array, "sharding", None)
        if not isinstance(sharding, NamedSharding):
            return array
        return moved(array, sharding.update(spec=model_spec(array)))

    return jax.tree.map(leaf, values)


def model_spec(array: Array) -> P:
    """How the model axes alone split it."""

    def among_model_axes(names: str | tuple[str, ...] | None) -> _mesh.Axis | None:
        names = (names,) if isinstance(names, str) else names or ()
        return tuple(name for name in names if name in _mesh.MODEL) or None

    return P(*map(among_model_axes, getattr(array.sharding, "spec", ())))


def _has_shards_for(array: Array, sharding: Sharding) -> bool:
    own, wanted = (one.devices_indices_map(array.shape) for one in (array.sharding, sharding))
    is_in_that_memory = array.sharding.memory_kind == sharding.memory_kind
    return is_in_that_memory and all(own.get(device) == part for device, part in wanted.items())


def _resharded(array: Array, sharding: NamedSharding) -> Array:
    """It waits, since CPU devices deadlock behind a long queue of collectives."""
    with jax.set_mesh(None):  # the caller's may have other axes
        return jax.block_until_ready(_identity(sharding)(array))


@functools.lru_cache(maxsize=64)
def _identity(sharding: NamedSharding) -> Callable[[Array], Array]:
    return jax.jit(lambda array: array, out_shardings=sharding)
