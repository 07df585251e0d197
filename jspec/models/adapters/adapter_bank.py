"""Many adapters in slots of one size, so that one program serves them all."""

from collections.abc import Collection
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jspec._internal._pytree import Pytree, static
from jspec.models.adapters.adapter import Adapter, Site, sites_of
from jspec.models.adapters.low_rank import StackedFactors, TokenAdapters
from jspec.models.attention.kv_copies import repeated_rows

M = TypeVar("M")


class AdapterBank(Pytree):
    """The factors of S adapters, stacked for each matrix.

    Attributes:
        factors: by the place of each matrix that it has room for, among the model's `sites_of`.
        slots: S.
        rank: the highest that fits.
    """

    factors: dict[int, StackedFactors]
    slots: int = static()
    rank: int = static()

    @property
    def shape(self) -> tuple[int, ...]:
        """All that a program needs to know of it, for one model."""
        return self.slots, self.rank, *self.factors

    def attached(self, model: M, slots: Array, logit_slots: Array) -> M:
        """For one pass, whose tokens and rows of logits use those slots, or none at -1."""
        from jspec._internal._flax import nnx

        copy: Any = jax.tree.map(lambda leaf: leaf, model)
        sites = sites_of(copy)
        for place, factors in self.factors.items():
            site = sites[place]
            own = slots if site.path else logit_slots
            is_qkv = site.path[2:] == ("attention", "qkv")
            outputs = repeated_rows(copy, int(site.path[1])) if is_qkv else None
            adapters = TokenAdapters(factors, own, outputs, copy.is_packed)
            site.layer_in(copy).adapters = nnx.data(adapters)
        return copy


def places_of(adapter: Adapter, sites: Collection[Site]) -> set[int]:
    """Of the matrices that it changes."""
    names = adapter.factors.keys()
    return {place for place, site in enumerate(sites) if names & site.modules.keys()}


def one_slot(site: Site, adapter: Adapter | None, rank: int, dtype: np.dtype) -> StackedFactors:
    """On the host, where `adapter` must be too."""
    modules, outputs = site.modules, site.weight.shape[0]
    downs = np.zeros((1, len(modules), rank, site.inputs), dtype)
    ups, ranks = np.zeros((1, rank, outputs), dtype), np.zeros((1, len(modules)), np.int32)
    ends = np.cumsum(list(modules.values()))
    for part, (name, size) in enumerate(modules.items()):
        if adapter and name in adapter.factors:
            a, b = adapter.factors[name]
            b = site.fused([b]) if len(modules) == 1 else b  # as GPT-2's one for q, k and v
            downs[0, part, : len(a)], ranks[0, part] = a, len(a)
            ups[0, : len(a), ends[part] - size : ends[part]] = b.T * adapter.scale(name)
    groups = site.weight.grouping.count if site.weight.grouping and len(modules) > 1 else 1
    return StackedFactors(downs, ups, ranks, tuple(size // groups for size in modules.values()))
