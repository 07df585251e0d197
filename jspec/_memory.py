"""Refuses work that plainly can't fit, before it swaps or is killed."""

import math
import os
from pathlib import Path
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from jspec import _device, _mesh
from jspec._pytree import Pytree
from jspec._types import PyTree

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def size_of(values: PyTree) -> int:
    """The bytes in a pytree of arrays or shapes."""

    def size(leaf: Any) -> int:
        if isinstance(leaf, Pytree):
            return leaf.nbytes  # type: ignore[attr-defined]
        return math.prod(leaf.shape) * leaf.dtype.itemsize if hasattr(leaf, "shape") else 0

    def knows_its_size(node: object) -> bool:
        return isinstance(node, Pytree) and hasattr(type(node), "nbytes")

    return sum(map(size, jax.tree.leaves(values, is_leaf=knows_its_size)))


def device_bytes() -> float:
    """The memory of one device, or infinity if it is unknown."""
    if not _device.is_cpu():
        return _stats().get("bytes_limit", math.inf)
    try:
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):
        return math.inf
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else ""
    return min(total, int(limit)) if limit.isdigit() else total


def bytes_in_use() -> int:
    """What this process has allocated on one accelerator, or 0 if that is unknown."""
    return _stats().get("bytes_in_use", 0)


def _stats() -> dict[str, int]:
    return getattr(_device.current(), "memory_stats", dict)() or {}  # an abstract device has none


def require_room(
    what: str, *, weights: int, cache: int = 0, mesh: Mesh | AbstractMesh | None, advice: str
) -> None:
    """At best, weights are split over a mesh's model axis, and the cache over all of it."""
    needed: float = weights + cache
    if mesh is not None and not _device.is_cpu():  # CPU devices share one memory
        needed = weights / mesh.shape.get(_mesh.MODEL, 1) + cache / mesh.size
    if needed > (available := device_bytes()):
        if _device.current().platform not in ("cpu", "tpu"):
            advice += ". JAX takes 75% of a card's memory, unless XLA_CLIENT_MEM_FRACTION says more"
        raise MemoryError(
            f"{what} need {needed / 1e9:.1f} GB on a device that has {available / 1e9:.1f} GB: "
            f"{advice}"
        )
