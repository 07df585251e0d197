"""Which devices each engine has, and its models as they lie there."""

import dataclasses
import math
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jspec._internal import _mesh, _resharding
from jspec._internal._types import PyTree
from jspec.engine.models import Models
from jspec.models.attention.kv_copies import is_own_decoder, with_kv_copies
from jspec.models.protocol import Model

T = TypeVar("T")


def replica_meshes(target: Model) -> list[Mesh | None]:
    """The model axes at each place along the others. Or None, for one engine on all the devices.

    That is for a user's model, whose code may name any axis, and for several processes, whose
    engines have no threads.
    """
    if _mesh.mesh_of(target) is None or jax.process_count() > 1 or not is_own_decoder(target):
        return [None]
    meshes = (getattr(getattr(x, "sharding", None), "mesh", None) for x in jax.tree.leaves(target))
    if not isinstance(mesh := next(filter(None, meshes), None), Mesh):
        return [None]
    names = tuple(name for name in mesh.axis_names if name in _mesh.MODEL)
    places = [mesh.axis_names.index(name) for name in names]
    devices = np.moveaxis(mesh.devices, places, range(-len(names), 0))
    shape = [mesh.shape[name] for name in names]
    return [Mesh(np.reshape(own, shape), names) for own in devices.reshape(-1, math.prod(shape))]


def on_replica(values: T, mesh: Mesh) -> T:
    """Weights that lie on the whole mesh are there already, and are not copied."""

    def leaf(array: PyTree) -> PyTree:
        if not isinstance(array, jax.Array):
            return array
        if mesh.size == 1:
            return _resharding.moved(
                array, jax.sharding.make_single_device_sharding(mesh.devices.item())
            )
        return _resharding.moved(array, NamedSharding(mesh, _resharding.model_spec(array)))

    return jax.tree.map(leaf, values)


def placed(models: Models, mesh: Mesh | None) -> Models:
    """As an engine on `mesh` decodes with them."""
    speculation = models.speculation
    networks: PyTree = models.target, speculation and speculation.drafter, models.quantized
    networks = networks if mesh is None else on_replica(networks, mesh)
    if _mesh.mesh_of(networks[0]) and is_own_decoder(networks[0]):
        networks = with_kv_copies(networks)
    target, drafter, quantized = networks
    speculation = speculation and dataclasses.replace(speculation, drafter=drafter)
    return dataclasses.replace(models, target=target, speculation=speculation, quantized=quantized)
