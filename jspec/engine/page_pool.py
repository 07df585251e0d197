"""The arrays of a paged KV cache. All batches that run the same models share one pool.

A program is compiled for a pool of one size, so the size changes seldom, and in large steps.
"""

import bisect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jspec import _device, _memory, _mesh
from jspec._types import Cache, PyTree
from jspec.engine import page_tables, programs
from jspec.engine.batch_spec import BatchSpec
from jspec.engine.compile import shape_of
from jspec.engine.kv_cache import KVCache, Usage
from jspec.engine.page_tables import PageTables
from jspec.engine.pages import Pages
from jspec.engine.request import power_of_two
from jspec.models import packing
from jspec.models.paged import FULL, WINDOW

_SHARE_OF_FREE_MEMORY = 0.8


class PagePool:
    """
    Attributes:
        leaves: those of the target's cache, then the draft model's. A recurrent one is a blank row.
        kinds: the kind of page of each.
        sizes: the pages of each kind that the arrays have. This list is changed in place.
        users: the batches that are using it.
        warm_size: the size that `warmup` has compiled for, or 0.
    """

    def __init__(self, spec: BatchSpec, kv_cache: KVCache) -> None:
        self._kv_cache, self.jax_settings = kv_cache, spec.key.jax_settings
        self._programs = spec.programs.compiler.programs_for((), self.jax_settings)
        self._is_lazy = packing.is_packed(spec.models.target)
        plan, draft = _device.plan(), page_tables.paged_draft(spec.drafter)
        arguments = spec.target_argument, None if draft is None else spec.drafter_argument
        caches = spec.programs.run(
            programs.first_page, 1, *arguments, size=plan.page_size, draft=draft
        )
        self._blank = jax.tree.leaves(caches)
        self._target_structure, self._draft_structure = map(jax.tree.structure, caches)
        layout = page_tables.layout_of(spec.model, caches[0])
        self.layout = PageTables((), layout.kinds, draft)
        self.kinds = [*layout.kinds, *[FULL] * len(jax.tree.leaves(caches[1]))]

        def bytes_of(kind: int | None) -> int:
            return _memory.size_of(
                [x for x, own in zip(self._blank, self.kinds, strict=True) if own == kind]
            )

        page_bytes = [bytes_of(FULL), *[bytes_of(WINDOW)] * bool(layout.window)]
        self.state_bytes = bytes_of(None)
        self.pages = Pages(
            plan.page_size, page_bytes, kv_cache.prefix_limit, layout.window, self.state_bytes
        )
        mesh = _mesh.mesh_of(spec.model)
        self._shards = mesh.size if mesh and not _device.is_cpu() else 1
        self._weight_bytes = _memory.size_of((spec.models.target, spec.drafter))
        self.leaves, self.sizes = list(self._blank), [0] * len(page_bytes)
        self.users: set[Any] = set()
        self.size = self.warm_size = self._largest = 0
        self._most_window_pages = self._window_pages_for(spec) if layout.window else 0
        self._first_prefix_size = self.prefix_size

    def target_cache(self, states: list[PyTree]) -> Cache:
        """With `states` for its recurrent leaves."""
        own, pairs = iter(states), zip(self.leaves, self.layout.kinds, strict=False)
        return jax.tree.unflatten(
            self._target_structure, [next(own) if k is None else x for x, k in pairs]
        )

    def store_target_cache(self, cache: Cache) -> list[PyTree]:
        """Returns its recurrent leaves."""
        states = []
        for index, leaf in enumerate(jax.tree.leaves(cache)):
            if self.kinds[index] is None:
                states.append(leaf)
            else:
                self.leaves[index] = leaf
        return states

    def draft_cache(self) -> Cache:
        return jax.tree.unflatten(self._draft_structure, self.leaves[len(self.layout.kinds) :])

    @property
    def prefix_size(self) -> int:
        """The size that the prefix cache alone needs."""
        wanted = self._kv_cache.prefix_limit.wanted_blocks(
            sum(x.page_bytes for x in self.pages.kinds)
        )
        return power_of_two(max(wanted, 2))

    def usage(self) -> Usage:
        return Usage(self.bytes_at(self.size), self.pages.held_bytes, self.pages.cached_bytes)

    def bytes_at(self, size: int) -> int:
        return sum(
            n * kind.page_bytes
            for n, kind in zip(self.sizes_at(size), self.pages.kinds, strict=True)
        )

    def bytes_for(self, tokens: int) -> int:
        """The bytes of the smallest pool that holds a text of that length."""
        return self.bytes_at(self.pages.count(tokens) + 1)

    def sizes_at(self, size: int) -> list[int]:
        return [size, min(size, self._most_window_pages)][: len(self.sizes)]

    def most_bytes(self) -> float:
        others = self._kv_cache.usage(besides=self).bytes
        if self._kv_cache.most_bytes is not None:
            return self._kv_cache.most_bytes - others
        # What else is on the device may be a trainer's. Processes must agree, so they can't ask.
        in_use = _memory.bytes_in_use() * self._shards if jax.process_count() == 1 else 0
        taken = max(self._weight_bytes + others, in_use - self.bytes_at(self.size))
        return _SHARE_OF_FREE_MEMORY * (_memory.device_bytes() * self._shards - taken)

    def expect(self, pages: int) -> None:
        """Grows ahead for that many pages, and at least to the last size, which is compiled."""
        wanted = self.warm_size or max(power_of_two(pages), self.prefix_size, self._largest)
        if wanted > self.size:
            self.grow(wanted)

    def grow(self, size: int) -> bool:
        """As far towards `size` as memory allows. Returns whether it grew."""
        self._kv_cache.drop_unused(besides=self)
        fitting = bisect.bisect_right(range(size + 1), self.most_bytes(), key=self.bytes_at) - 1
        if self._kv_cache.most_bytes is None and fitting < size:
            # Free memory varies a little from call to call, and each size has its own programs.
            fitting -= fitting % max(power_of_two(max(fitting, 1)) // 16, 1)
        if fitting <= max(self.size, 1):
            return False
        self._resize(fitting)
        self._largest = max(self._largest, fitting)
        return True

    def copy_page(self, spec: BatchSpec, sources: list[int], targets: list[int]) -> None:
        """One of each kind."""
        copied = self._copy_page(spec.programs.run, sources, targets)
        for (index, _), leaf in zip(self._places(), copied, strict=True):
            self.leaves[index] = leaf

    def rest(self) -> None:
        """While the engine is idle, a trainer may need the memory that the prefix cache doesn't."""
        self.pages.trim()
        if not self.pages.cached_bytes:
            self.drop()
            return
        size = self.prefix_size
        touched = self.pages.kinds[FULL].touched if self._is_lazy else self.size
        # Main memory is plentiful, and slow to copy.
        is_small = _device.is_cpu() and self.bytes_at(touched) < _memory.device_bytes() / 10
        has_program = not self.warm_size or size == self._first_prefix_size
        if self._kv_cache.most_bytes is None and touched > size and has_program and not is_small:
            self._resize(size)

    def drop(self) -> None:
        """Frees all of its memory."""
        self.pages = self.pages.emptied()
        self.leaves, self.size, self.sizes[:] = list(self._blank), 0, [0] * len(self.sizes)

    def warm_up(self, spec: BatchSpec) -> None:
        """Precompiles copying a page, shrinking the idle pool, and growing it back."""
        self._copy_page(spec.programs.precompile, [0] * len(self.sizes), [0] * len(self.sizes))
        resting = self.sizes_at(min(self._first_prefix_size, self.size))
        for index, kind in self._places():
            full = shape_of(self.leaves[index])
            shrunk = full.update(shape=(resting[kind], *full.shape[1:]))
            for before, after in (full, shrunk), (shrunk, full), (self._blank[index], full):
                self._resized(self._programs.precompile, before, after.shape[0])
        self._programs.wait_for_all()

    def _window_pages_for(self, spec: BatchSpec) -> int:
        """A window for each row and as many for the prefix cache, within half of the memory."""
        pages, (full, window) = self.pages, self.pages.kinds
        in_a_row = pages.count(pages.window + spec.nodes) + 2
        in_a_pass = pages.count(_device.plan().prefill_chunk) + 1
        wanted = 2 * (spec.row_counts[-1] * in_a_row + in_a_pass)
        if self._kv_cache.most_bytes is not None and full.page_bytes:
            wanted = min(wanted, self._kv_cache.most_bytes // 2 // window.page_bytes)
        return max(wanted, in_a_row + in_a_pass)

    def _resize(self, size: int) -> None:
        """A leaf at a time, so that it needs little more memory than the larger size."""
        sizes = self.sizes_at(size)
        self.pages.resize(sizes)
        for index, kind in self._places():
            if self.leaves[index].shape[0] != sizes[kind]:
                resized = self._resized(self._programs.run, self.leaves[index], sizes[kind])
                self.leaves[index] = jax.block_until_ready(resized)
        self.size, self.sizes[:] = size, [n * (kind in self.kinds) for kind, n in enumerate(sizes)]

    def _resized(self, do: Callable[..., PyTree], leaf: Cache, size: int) -> Cache:
        variant = f"{size} pages", leaf.shape, leaf.dtype, self._is_lazy
        return do(programs.resize_pool, variant, leaf, size=size, lazily=self._is_lazy)

    def _copy_page(
        self, do: Callable[..., PyTree], sources: list[int], targets: list[int]
    ) -> Cache:
        indices, kinds = zip(*self._places(), strict=True)
        leaves, pages = [self.leaves[n] for n in indices], np.array([sources, targets], np.int32)
        return do(programs.copy_page, 1, leaves, pages, kinds=kinds)

    def _places(self) -> Iterator[tuple[int, int]]:
        return ((index, kind) for index, kind in enumerate(self.kinds) if kind is not None)
