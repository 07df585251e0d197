"""Refuses work that plainly can't fit, before it swaps or is killed."""

import functools
import logging
import math
import os
from typing import Any

import jax
import psutil
from jax.sharding import AbstractMesh, Mesh

from jspec._internal import _cgroup, _device, _mesh
from jspec._internal._pytree import Pytree
from jspec._internal._types import PyTree

logger = logging.getLogger("jspec")

_FRACTION_ADVICE = "JAX takes 75% of a card's memory, unless XLA_CLIENT_MEM_FRACTION says more"
_FRACTION_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"


class RequestTooLong(MemoryError):
    """A request's text doesn't fit in the KV cache, even alone."""


def size_of(values: PyTree) -> int:
    """The bytes in a pytree of arrays or shapes."""

    def size(leaf: Any) -> int:
        if isinstance(leaf, Pytree):
            return leaf.nbytes  # type: ignore[attr-defined]
        return math.prod(leaf.shape) * leaf.dtype.itemsize if hasattr(leaf, "shape") else 0

    def knows_its_size(node: object) -> bool:
        return isinstance(node, Pytree) and hasattr(type(node), "nbytes")

    return sum(map(size, jax.tree.leaves(values, is_leaf=knows_its_size)))


def active_size_of(weights: PyTree) -> int:
    """The bytes that one token reads. A part that it reads only some of has `active_bytes`."""

    def is_sparse(part: object) -> bool:
        return hasattr(type(part), "active_bytes")

    sparse = filter(is_sparse, jax.tree.leaves(weights, is_leaf=is_sparse))
    return size_of(weights) - sum(size_of(part) - part.active_bytes for part in sparse)


def size_on_a_device(values: PyTree) -> int:
    """The bytes of one shard of each array or shape."""

    def shard(leaf: Any) -> Any:
        if (sharding := getattr(leaf, "sharding", None)) is None:
            return leaf
        return jax.ShapeDtypeStruct(sharding.shard_shape(leaf.shape), leaf.dtype)

    return size_of(list(map(shard, jax.tree.leaves(values))))


def device_bytes() -> float:
    """The memory that one device has for arrays, those that exist included. It may be infinity."""
    if not _device.is_cpu():
        return _stats().get("bytes_limit", math.inf)
    if not (groups := _cgroup.limited_below(_host_bytes())):
        return _host_bytes()
    if jax.process_count() > 1:  # they must agree, and what is in use differs
        return min(group.limit for group in groups)
    arrays = bytes_in_use()  # which callers count themselves
    return max(min(group.limit - max(group.bytes_in_use() - arrays, 0) for group in groups), 0)


def bytes_in_use() -> int:
    """This process's arrays on one device. It is 0 if unknown, and on a CPU with no limit."""
    if not (_device.is_cpu() and _cgroup.limited_below(_host_bytes())):
        return _stats().get("bytes_in_use", 0)
    arrays = sum(array.nbytes for array in jax.live_arrays("cpu"))
    pages = psutil.Process().memory_info()
    return min(arrays, pages.rss - pages.shared)  # a pool's pages take memory only once written


@functools.cache
def _host_bytes() -> int:
    return psutil.virtual_memory().total


def _stats() -> dict[str, int]:
    return getattr(_device.current(), "memory_stats", dict)() or {}  # an abstract device has none


def as_memory_error(error: Exception) -> Exception:
    """For XLA's report of a failed allocation. A program that has run before gives a ValueError."""
    is_from_xla = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    if not (is_from_xla and "RESOURCE_EXHAUSTED" in str(error)):
        return error
    translated = MemoryError(f"{error}: lower batch_size, or shorten the prompts")
    translated.__cause__ = error
    return translated


def require_room(
    what: str, *, weights: int, cache: int = 0, mesh: Mesh | AbstractMesh | None, advice: str
) -> None:
    """At best, weights are split over a mesh's model axis, and the cache over all of it."""
    needed: float = weights + cache
    if mesh is not None and not _device.is_cpu():  # CPU devices share one memory
        needed = weights / _mesh.shards(mesh, _mesh.MODEL) + cache / mesh.size
    if needed > (available := device_bytes()):
        advice += f". {_FRACTION_ADVICE}" if _has_usual_fraction() else ""
        raise MemoryError(
            f"{what} need {needed / 1e9:.1f} GB on a device that has {available / 1e9:.1f} GB: "
            f"{advice}"
        )


@functools.cache  # once in a process
def note_full_kv_cache() -> None:
    """For one that has taken what the device had free."""
    if _has_usual_fraction():
        logger.warning("requests are waiting for room in the KV cache. %s", _FRACTION_ADVICE)


def _has_usual_fraction() -> bool:
    is_gpu = _device.current().platform not in ("cpu", "tpu")
    return is_gpu and not any(map(os.environ.get, _FRACTION_VARIABLES))
