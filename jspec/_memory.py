"""Refuses work that plainly can't fit, before it swaps or is killed."""

import math
import os
from pathlib import Path
from typing import Any

import jax

from jspec import _device

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def size_of(values: Any) -> int:
    """The bytes in a pytree of arrays or shapes."""
    leaves = [leaf for leaf in jax.tree.leaves(values) if hasattr(leaf, "shape")]
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)


def device_bytes() -> float:
    """The memory of one device, or infinity if it is unknown."""
    if not _device.is_cpu():
        return (_device.current().memory_stats() or {}).get("bytes_limit", math.inf)
    try:
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):
        return math.inf
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else ""
    return min(total, int(limit)) if limit.isdigit() else total


def require_room(what: str, size: int, mesh: Any = None, advice: str = "") -> None:
    available = device_bytes() * (1 if mesh is None else mesh.size)
    if size > available:
        raise MemoryError(
            f"{what} need {size / 1e9:.1f} GB, and there is {available / 1e9:.1f} GB in all: "
            f"{advice or 'use a smaller model, a narrower dtype or more devices'}"
        )
