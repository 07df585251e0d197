"""The adapters that an engine has on its devices, and the slot of each."""

import dataclasses
import functools
import math
from collections.abc import Collection, Hashable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, Sharding

from jspec._internal._program import Argument
from jspec.models.adapters.adapter import Adapter, Site, sites_of
from jspec.models.adapters.adapter_bank import AdapterBank, one_slot, places_of
from jspec.models.adapters.low_rank import StackedFactors
from jspec.models.weights import packing


@dataclasses.dataclass(frozen=True, eq=False)
class HeldAdapter:
    """One version of an `LLM`'s adapter.

    Attributes:
        weights: on the host, and never changed.
        version: what `weight_versions` says of it.
        serial: above 0, and new for each that is set.
        identity: the serial of the first under its name. It keeps one slot for life.
        lineage: the serial of the latest that dropped its running requests' KV cache.
    """

    weights: Adapter
    version: int
    serial: int
    identity: int
    lineage: int


class AdapterRoom(NamedTuple):
    """What is set aside for adapters from the start, in every matrix that can have one."""

    slots: int = 0
    rank: int = 1


class AdapterSlots:
    """Its bank grows to fit, and only that needs a new forward program.

    Attributes:
        bank: None while it has no slots.
    """

    def __init__(self, room: AdapterRoom, mesh: Mesh | None) -> None:
        self._room, self._mesh = room, mesh
        self._slots: dict[int, int] = {}  # by identity
        self._written: dict[int, HeldAdapter] = {}  # by slot
        self._set_bank(None)

    def for_pass(self, requests: Iterable[Any], rows: int) -> tuple[Hashable, tuple[Any, ...]]:
        """The bank's shape, and the last arguments of `forward`: the bank, and each row's slot."""
        shape, bank = self._for_programs  # in one read, since another thread may be rehearsing
        if shape is None:
            return None, ()
        slots = np.full(rows, -1, np.int32)
        for request in requests:
            if request.adapter:
                slots[request.row] = self._slots[request.adapter.identity]
        return shape, (bank, slots)

    def hold(self, adapters: Collection[HeldAdapter], target: Any) -> None:
        """Those and no others. Steps that are in flight keep what they were launched with."""
        wanted = {adapter.identity: adapter for adapter in adapters}
        slots = {identity: slot for identity, slot in self._slots.items() if identity in wanted}
        free = (slot for slot in range(len(wanted)) if slot not in slots.values())
        slots |= dict(zip([one for one in wanted if one not in slots], free, strict=False))
        if not (wanted or self._room.slots):
            self._slots, self._written = {}, {}
            return self._set_bank(None)

        new = [one for one in wanted.values() if self._written.get(slots[one.identity]) is not one]
        with jax.set_mesh(None):  # the caller's may be a trainer's
            bank, written = self._bank_for(new, len(wanted), target), self._written
            if bank is not self.bank:
                new, written = list(wanted.values()), {}
            try:
                for adapter in new:
                    _write(bank, slots[adapter.identity], adapter.weights, sites_of(target))
                    written[slots[adapter.identity]] = adapter
            except BaseException:
                self._written = {}  # a slot may be half written
                self._set_bank(self.bank)
                raise
        self._slots, self._written = slots, {slot: written[slot] for slot in slots.values()}
        self._set_bank(bank)

    def _set_bank(self, bank: AdapterBank | None) -> None:
        self.bank, self._for_programs = bank, (bank and bank.shape, Argument.split(bank))

    def _bank_for(self, new: list[HeldAdapter], count: int, target: Any) -> AdapterBank:
        """The present one if it has room, or else a blank one."""
        sites, old = sites_of(target), self.bank or AdapterBank({}, *self._room)
        places = set(range(len(sites)) if self._room.slots else old.factors)
        places = places.union(*(places_of(one.weights, sites) for one in new))
        rank = max([old.rank, *(one.weights.rank for one in new)])
        slots = old.slots if count <= old.slots else 2 ** math.ceil(math.log2(count))
        if (slots, rank, *sorted(places)) == old.shape:
            return old
        dtype = np.dtype(np.float32) if packing.is_packed(target) else target.compute_dtype
        zeros = functools.partial(_zeros, slots=slots, sharding=self._sharding(target))
        factors = {
            place: jax.tree.map(zeros, one_slot(sites[place], None, rank, dtype))
            for place in sorted(places)
        }
        bank = AdapterBank(factors, slots, rank)
        _write(bank, 0, None, sites)  # so that setting an adapter compiles nothing
        return bank

    def _sharding(self, target: Any) -> Sharding | None:
        """Each device has all of every adapter."""
        sharding = getattr(jax.tree.leaves(target)[0], "sharding", None)  # NumPy's have none
        if self._mesh is not None and self._mesh.size == 1:
            return jax.sharding.make_single_device_sharding(self._mesh.devices.item())
        mesh = self._mesh or getattr(sharding, "mesh", None)
        return NamedSharding(mesh, jax.P()) if mesh else sharding


def _zeros(one: np.ndarray, slots: int, sharding: Sharding | None) -> Array:
    return jnp.zeros((slots, *one.shape[1:]), one.dtype, device=sharding)


def _write(bank: AdapterBank, slot: int, adapter: Adapter | None, sites: list[Site]) -> None:
    for place, factors in bank.factors.items():
        own = one_slot(sites[place], adapter, bank.rank, factors.ups.dtype)
        bank.factors[place] = _with_slot(factors, own, np.int32(slot))


@functools.partial(jax.jit, donate_argnums=0)
def _with_slot(factors: StackedFactors, own: StackedFactors, slot: Array) -> StackedFactors:
    write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=slot, axis=0)
    return jax.tree.map(write, factors, own)
