"""The arrays that an engine keeps on the device: pages, recurrent states, and its rows.

They are made once, at one size, so nothing is compiled or copied as a job grows.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jspec._internal import _mesh
from jspec._internal._program import Argument
from jspec._internal._pytree import set_row
from jspec._internal._types import PyTree
from jspec.cpu import attention as cpu_kernels
from jspec.drafters.protocol import Drafter
from jspec.engine.adapters import AdapterSlots
from jspec.engine.compile import Program, ProgramCache, donating
from jspec.engine.kv import rows as row_programs
from jspec.engine.kv.pages import PageManager
from jspec.engine.kv.prefixes import PrefixLimit
from jspec.engine.kv.rows import TABLES_AT_ONCE, Rows
from jspec.engine.layout import EngineLayout, blank_page
from jspec.engine.passes.routes import write_routes
from jspec.engine.passes.scorer import KVCache, LaidOutPass
from jspec.engine.request import EngineRequest, power_of_two
from jspec.models.attention.paged import FULL
from jspec.models.protocol import Model
from jspec.quantized import by_group
from jspec.tree import NO_TOKEN

PAGES_AT_ONCE = 32  # that one program reads


class PoolSize(NamedTuple):
    """How many pages a `Pool` has.

    Attributes:
        pages: of each kind.
        is_lazy: whether a page takes memory only once it is written.
    """

    pages: tuple[int, ...]
    is_lazy: bool


class Join(NamedTuple):
    """A request that takes up its row."""

    request: EngineRequest
    state: PyTree  # of its recurrent layers, from the prefix cache
    copies: list[tuple[int, int]]  # a partly filled page of each kind that it shares, and its own
    earlier: np.ndarray  # the outputs of its prompt's samples that have ended


class PoolUsage(NamedTuple):
    bytes: int = 0  # allotted
    used_bytes: int = 0  # by running requests
    prefix_bytes: int = 0


class Pool:
    """An engine's arrays on the device, with the `PageManager` that says whose they are.

    Attributes:
        cache: the target's.
        draft_pages: the leaves of a paged draft model's cache.
        route_pages: one array for a mixture's routes, or none.
        programs: those that depend on these arrays' shapes, and on the target's.
        adapters: which outlive it.
        families: [R] the hash of each row's latest prompt.
    """

    cache: KVCache
    draft_pages: list[Array]
    route_pages: list[Array]
    rows: Rows

    def __init__(
        self,
        layout: EngineLayout,
        size: PoolSize,
        limit: PrefixLimit,
        programs: ProgramCache,
        adapters: AdapterSlots,
    ) -> None:
        self.adapters = adapters
        self.layout, self.size, self.programs, scorer = layout, size, programs, layout.scorer
        self.run, self._limit = programs.run, limit
        self.families = np.arange(layout.rows, dtype=np.int64)
        self.pages = PageManager(
            scorer.page_size, layout.page_bytes, limit, scorer.window, layout.state_bytes
        )
        draft_leaves = layout.draft_structure.num_leaves if layout.draft_structure else 0
        self._kinds = (*scorer.page_kinds, *[FULL] * (draft_leaves + bool(layout.routed)))
        self._blank_state: list[Array] = []
        self._resting: list[Array] | None = None
        self.is_awake = False

    def wake(self, model: Argument, drafter: Argument) -> None:
        if self.is_awake:
            return
        arrays = self.run(allocate, (), model, drafter, layout=self.layout, size=self.size)
        self.cache, self.draft_pages, self._blank_state, self.rows, self.route_pages = arrays
        if self._resting is not None:
            variant = tuple(leaf.shape[0] for leaf in self._resting)
            self._leaves = self.run(restore, variant, self._leaves, self._resting)
        self.pages.grow(self.size.pages)
        self._resting, self.is_awake = None, True

    def rest(self) -> None:
        """Keeps only the prefix cache, since a trainer may need the memory."""
        if self.is_awake:
            kept = [np.array(own, np.int32) for own in self.pages.compact(self._resting_sizes())]
            self._resting = self.run(gather, len(kept[FULL]), self._leaves, kept, kinds=self._kinds)
            self._blank_state, self.is_awake = [], False
            del self.cache, self.draft_pages, self.rows, self.route_pages

    @property
    def touched_bytes(self) -> int:
        kinds = self.pages.kinds
        return sum((x.touched if self.size.is_lazy else x.size) * x.page_bytes for x in kinds)

    def usage(self) -> PoolUsage:
        """From any thread."""
        allotted = sum(kind.size * kind.page_bytes for kind in self.pages.kinds)
        return PoolUsage(allotted, self.pages.held_bytes, self.pages.cached_bytes)

    def join(self, join: Join) -> None:
        # A scored text may be one longer, but its last token is never read.
        tokens, row = join.request.token_ids[: self.layout.length], np.int32(join.request.row)
        text = np.zeros(self.layout.length, np.int32)
        text[: len(tokens)] = tokens
        earlier = np.full(self.rows.earlier.shape[1], NO_TOKEN, np.int32)
        earlier[: len(join.earlier)] = join.earlier[-len(earlier) :]
        self.families[row] = join.request.prompt_hash
        own = row, text, np.int32(len(tokens)), earlier
        self.rows = self.run(row_programs.join, (), self.rows, *own)
        if join.copies and self._kinds:
            copies = np.array(join.copies, np.int32)
            self._leaves = self.run(copy_page, (), self._leaves, copies, kinds=self._kinds)
        if self.cache.states:
            state = join.state or self._blank_state
            states = self.run(load_state, (), self.cache.states, row, state)
            self.cache = self.cache.replace(states=states)

    def write_tables(self, requests: Sequence[EngineRequest]) -> None:
        for first in range(0, len(requests), TABLES_AT_ONCE):
            rows = np.full(TABLES_AT_ONCE, self.layout.rows, np.int32)
            pages = np.zeros((len(self.size.pages), len(rows), self.layout.table_width), np.int32)
            for place, request in enumerate(requests[first:][: len(rows)]):
                rows[place] = request.row
                for kind, own in enumerate(request.page_table or ()):
                    pages[kind, place, : len(own)] = own
            tables = self.run(row_programs.set_tables, (), self.rows.tables, rows, pages)
            self.rows = self.rows.replace(tables=tables)

    def save_state(self, row: int) -> list[Array]:
        return self.cache.states and self.run(copy_state, (), self.cache.states, np.int32(row))

    def write_routes(self, laid: LaidOutPass, routes: Array, kept: ArrayLike) -> None:
        (pages,) = self.route_pages
        self.route_pages = [self.run(write_routes, laid.shape, pages, laid, routes, kept)]

    def read_slots(self, leaf: Array, table: Sequence[int], start: int, end: int) -> np.ndarray:
        """A text's part of a [pages, slots, width] leaf, from `start` up to `end`."""
        size = self.pages.page_size
        own = np.array(table[start // size : self.pages.count(end)], np.int32)
        each = [self.take_pages(leaf, pages) for pages in by_group(own, PAGES_AT_ONCE)]
        slots = np.concatenate(jax.device_get(each))
        return slots.reshape(-1, slots.shape[-1])[start % size :][: end - start]

    def take_pages(self, leaf: Array, pages: np.ndarray) -> Array:
        return self.run(take_pages, (leaf.shape, leaf.dtype), leaf, pages)

    def for_rehearsal(self, rehearsed: list[Program]) -> "Pool":
        """One that will have shapes for arrays, and only compile what it is asked to run."""
        programs = dataclasses.replace(self.programs, rehearsed=rehearsed)
        return Pool(self.layout, self.size, self._limit, programs, self.adapters)

    @property
    def _leaves(self) -> list[Array]:
        return [*self.cache.pages, *self.draft_pages, *self.route_pages]

    @_leaves.setter
    def _leaves(self, leaves: list[Array]) -> None:
        own, end = len(self.cache.pages), len(leaves) - len(self.route_pages)
        self.cache = self.cache.replace(pages=leaves[:own])
        self.draft_pages, self.route_pages = leaves[own:end], leaves[end:]

    def _resting_sizes(self) -> list[int]:
        """They follow the prefix cache in large steps, since each has programs of its own."""
        page_bytes, cached = max(sum(self.layout.page_bytes), 1), len(self.pages.kinds[FULL].cached)
        wanted = max(self._limit.wanted_blocks(page_bytes), power_of_two(cached + 1))
        size = max(min(wanted, self._limit.most_blocks(page_bytes)), 2)
        return [min(size, most) for most in self.size.pages]


def allocate(
    model: Model, drafter: Drafter | None, *, layout: EngineLayout, size: PoolSize
) -> tuple[KVCache, list[Array], list[Array], Rows, list[Array]]:
    """The target's cache, a draft model's pages, one row's blank states, the rows, any routes."""
    blank, draft = blank_page(model, drafter, layout.scorer)

    def repeated(leaf: Array, count: int) -> Array:
        return jnp.broadcast_to(leaf, (count, *leaf.shape[1:]))

    def pages(leaf: Array, kind: int) -> Array:
        if size.is_lazy and leaf.dtype == jnp.float32:
            return cpu_kernels.allocate((size.pages[kind], *leaf.shape[1:]))
        return repeated(leaf, size.pages[kind])

    cache = KVCache(
        pages=list(map(pages, blank.pages, layout.scorer.page_kinds)),
        states=[repeated(leaf, layout.rows) for leaf in blank.states],
    )
    rows = Rows.empty(layout.rows, layout.length, layout.table_width, len(size.pages))
    draft_pages = [pages(leaf, FULL) for leaf in jax.tree.leaves(draft)]
    mesh = _mesh.mesh_of(model)
    placed = layout.scorer.placed((cache, draft_pages, blank.states), mesh)
    routes = [layout.routed.blank_page(layout.scorer.page_size)] if layout.routed else []
    return *placed, *_mesh.replicate((rows, [pages(leaf, FULL) for leaf in routes]), mesh)


@donating(0)
def copy_page(leaves: list[Array], copies: Array, *, kinds: tuple[int, ...]) -> list[Array]:
    """`copies` ([kinds, 2]) are a source and a target for each kind."""

    def copied(leaf: Array, kind: int) -> Array:
        # Fused with the write, the read would make XLA copy the whole pool.
        page = lax.optimization_barrier(lax.dynamic_slice_in_dim(leaf, copies[kind, 0], 1))
        return lax.dynamic_update_slice_in_dim(leaf, page, copies[kind, 1], 0)

    return list(map(copied, leaves, kinds))


def take_pages(leaf: Array, pages: Array) -> Array:
    return _mesh.replicate(leaf[pages], _mesh.mesh_of(leaf))


def copy_state(states: list[Array], row: Array) -> list[Array]:
    return [leaf[row][None] for leaf in states]


@donating(0)
def load_state(states: list[Array], row: Array, single: list[Array]) -> list[Array]:
    return set_row(states, row, single)


def gather(leaves: list[Array], pages: list[Array], *, kinds: tuple[int, ...]) -> list[Array]:
    return [leaf[pages[kind]] for leaf, kind in zip(leaves, kinds, strict=True)]


@donating(0)
def restore(leaves: list[Array], first_pages: list[Array]) -> list[Array]:
    write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=0, axis=0)
    return jax.tree.map(write, leaves, first_pages)
