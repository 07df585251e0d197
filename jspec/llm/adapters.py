"""An `LLM`'s adapters, by name."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jspec.engine.adapters import HeldAdapter
from jspec.models.adapters.adapter import Adapter, require_fit
from jspec.models.checkpoints.shards import on_host
from jspec.models.protocol import require_alive

_serials = itertools.count(1)


class NamedAdapters:
    """One state of them, which never changes.

    Attributes:
        default: the name for calls that give none.
    """

    def __init__(
        self, by_name: dict[str, HeldAdapter] | None = None, default: str | None = None
    ) -> None:
        self.by_name, self.default = by_name or {}, default
        self.by_identity = {adapter.identity: adapter for adapter in self.by_name.values()}

    def find(self, name: object) -> HeldAdapter:
        if not isinstance(name, str):
            raise TypeError(
                f"adapter must be a name that set_adapter was given, got a {type(name).__name__}"
            )
        if name not in self.by_name:
            names = ", ".join(map(repr, self.by_name))
            known = f"it has {names:.200}" if names else "give it one with set_adapter"
            raise ValueError(f"this LLM has no adapter {name!r:.200}: {known}")
        return self.by_name[name]

    def with_one(
        self, name: str, weights: Adapter, version: int | None, keeps_kv_cache: bool, default: bool
    ) -> "NamedAdapters":
        serial = next(_serials)
        if old := self.by_name.get(name):
            version = old.version + 1 if version is None else version
            lineage = old.lineage if keeps_kv_cache else serial
            new = HeldAdapter(weights, version, serial, old.identity, lineage)
        else:
            new = HeldAdapter(weights, version or 0, serial, serial, serial)
        return NamedAdapters(self.by_name | {name: new}, name if default else self.default)

    def without(self, name: str) -> "NamedAdapters":
        removed = self.find(name)
        rest = {other: one for other, one in self.by_name.items() if one is not removed}
        return NamedAdapters(rest, None if self.default == name else self.default)


def checked_copy(adapter: Any, target: Any) -> Adapter:
    """On the host, so that a trainer may donate or change its own."""
    require_fit(target, adapter)
    require_alive("the adapter", adapter)
    copy = jax.tree.map(lambda leaf: np.array(on_host(leaf), np.float32), adapter)
    largest = float(jnp.finfo(target.compute_dtype).max)
    for name, (a, b) in copy.factors.items():
        if not (abs(a).max() <= largest and float(abs(b).max()) * copy.scale(name) <= largest):
            raise ValueError(f"the adapter's {name} holds NaN or infinity")
    return copy
