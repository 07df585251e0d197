"""What outlives any one job: programs, the prefix cache, history, and what drafting has taught."""

import contextlib
import logging
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from jax.sharding import Mesh

from jspec._internal import _device, _memory
from jspec._internal._jax_settings import JaxSettings
from jspec.engine.adapters import AdapterSlots
from jspec.engine.compile import Compiler, ProgramCache, signature_of
from jspec.engine.drafts.history import History
from jspec.engine.drafts.planner import Experience
from jspec.engine.kv import pool_size
from jspec.engine.kv.pool import Pool, PoolSize, PoolUsage
from jspec.engine.layout import (
    EngineLayout,
    EngineSettings,
    layout_of,
    spans_context,
    usual_drafter,
)
from jspec.engine.models import Models
from jspec.engine.placement import placed
from jspec.engine.request import EngineRequest, power_of_two
from jspec.engine.runner import Runner
from jspec.engine.scheduler import too_long
from jspec.engine.step_timer import StepTimer
from jspec.models.attention.paged import FULL
from jspec.models.protocol import can_branch
from jspec.rules import Coupled

logger = logging.getLogger("jspec")

_SHORT = 1024  # tokens; up to here, longer rows are cheaper than more programs
_SMALLER = 0.6  # of the pool's size, each time that the device runs out of memory
_MOST_SHRINKS = 4


class _Purpose(NamedTuple):
    """What a pool is made for."""

    shapes: Hashable  # of the models
    jax_settings: JaxSettings
    length: int


class Worker:
    """Opens runners. It holds the weights only while the engine has requests.

    Attributes:
        mesh: its own devices, or None for wherever the weights lie.
    """

    def __init__(
        self, models: Models, compiler: Compiler, settings: EngineSettings, mesh: Mesh | None = None
    ) -> None:
        self.mesh = mesh
        self.compiler, self.settings, self._programs = compiler, settings, ProgramCache(compiler)
        speculation = models.speculation_for(Coupled())
        self.experience = Experience(speculation)
        drafted_from = _device.plan().history_tokens if speculation and speculation.automatic else 0
        self.history = History(drafted_from, settings.history_bytes)
        self.weight_version, self._stamp = models.version, models.stamp
        self.pool: Pool | None = None
        self.adapters = AdapterSlots(settings.adapter_room, mesh)
        self._limit = pool_size.prefix_limit(models.target, settings.prefix_bytes)
        self._models: Models | None = None
        self._purpose: _Purpose | None = None
        self._layouts: dict[Hashable, EngineLayout] = {}
        self._sizes: dict[EngineLayout, PoolSize] = {}  # that have programs
        self._warm_lengths: set[int] = set()
        self._shrinks = 0

    def is_stale(self, models: Models) -> bool:
        """Whether what is cached was computed with other weights than these."""
        return models.stamp is not self._stamp

    def is_continued_by(self, models: Models) -> bool:
        """Whether running requests are to keep their KV cache under these."""
        lineage = self._models and self._models.lineage
        return lineage is not None and lineage is models.lineage

    def load(self, models: Models, keeps_pool: bool = False) -> None:
        if self.is_stale(models) and not keeps_pool:
            self.free()
        self._models, self._stamp, self.weight_version = models, models.stamp, models.version

    def in_order(self, requests: Sequence[EngineRequest]) -> Sequence[EngineRequest]:
        """Where a long request lengthens every row, the short ones go first."""
        requests = self.history.longest_first(requests)
        if self._models is None or spans_context(self._models):
            return requests
        return sorted(requests, key=lambda one: max(power_of_two(one.most_tokens), _SHORT))

    def suits(self, running: Sequence[EngineRequest]) -> bool:
        """Whether the open runner can take all of these."""
        wanted = running[0].key.jax_settings, self._length_for(running)
        return self._purpose is not None and self._purpose[1:] == wanted

    def open(self, running: Sequence[EngineRequest]) -> Runner:
        """Under the JAX settings of these requests."""
        models = placed(self._loaded, self.mesh)
        weights = models.target, usual_drafter(models)
        purpose = _Purpose(
            signature_of(weights), running[0].key.jax_settings, self._length_for(running)
        )
        if self.pool is None or purpose != self._purpose:
            self.free()
            if purpose not in self._layouts:
                self._layouts[purpose] = layout_of(models, self.settings, purpose.length)
            layout = self._layouts[purpose]
            longest = max(running, key=lambda request: request.most_tokens)
            size = self._size_for(models, layout, longest)
            programs = self._programs.narrowed(weights, purpose.jax_settings, layout, size)
            self.pool, self._purpose = (
                Pool(layout, size, self._limit, programs, self.adapters),
                purpose,
            )
        return Runner(models, self.pool, self.experience)

    def warm_up(self, example: EngineRequest) -> None:
        self.open([example]).warm_up(example)
        self._warm_lengths.add(self._length_for([example]))

    @contextlib.contextmanager
    def timed_steps(self, waits: bool) -> Iterator[StepTimer]:
        """For an engine that is idle at the start and at the end."""
        self.experience.memory.parts = None  # or the drafters would know earlier answers
        self.history.forget()
        self.compiler.timer = timer = StepTimer(self.compiler.clock, waits)
        try:
            yield timer
        finally:
            self.compiler.timer = None
        self.compiler.finish()  # compiling would slow whatever is timed next

    def usage(self) -> PoolUsage:
        """From any thread."""
        pool = self.pool
        return pool.usage() if pool else PoolUsage()

    def free(self) -> None:
        """No runner may be open."""
        if self.pool:
            self.pool.pages.forget_states()
        self.pool = self._purpose = None

    def forget(self) -> None:
        """After a failure, since what was computed from a failed result would fail in turn."""
        self.free()
        self.experience.memory.clear()

    def shrink(self, running: Sequence[EngineRequest]) -> bool:
        """Makes the next pool smaller, unless that was tried enough or would fail a request."""
        needed = max((min(2 * one.length, one.most_tokens) for one in running), default=0)
        pool = self.pool
        is_roomy = pool is None or _SMALLER * pool.size.pages[FULL] > pool.pages.count(needed) + 2
        if has_shrunk := is_roomy and self._shrinks < _MOST_SHRINKS:
            self._resize(self._shrinks + 1)
        return has_shrunk

    def regrow(self) -> None:
        """Once the request that ran out of memory has been found."""
        self._resize(0)

    def rest(self) -> None:
        """Lets go of the weights, so that an optimiser can replace them, and of spare memory."""
        models, self._models, pool = self._models, None, self.pool
        if models is None or pool is None or self._purpose is None:
            return
        if self._shrinks:  # the shortage may have passed
            self._resize(self._shrinks - 1)
            return self.free()
        pool.pages.trim()
        if not (models.keeps_prefixes and pool.pages.cached_bytes):
            return self.free()
        # Main memory is plentiful, and slow to copy.
        is_small = _device.is_cpu() and pool.touched_bytes < _memory.device_bytes() / 4
        if self.settings.kv_cache_bytes is None and not is_small:
            try:
                with self._purpose.jax_settings.applied():
                    pool.rest()
            except Exception:  # shrinking takes memory too
                logger.info("the KV cache can't be shrunk, so it is freed", exc_info=True)
                self.free()

    def _resize(self, shrinks: int) -> None:
        if shrinks != self._shrinks:
            self._shrinks, self._sizes = shrinks, {}

    @property
    def _loaded(self) -> Models:
        assert self._models is not None
        return self._models

    def _length_for(self, running: Sequence[EngineRequest]) -> int:
        """The room in a row: the whole context, unless something dense is as long as that."""
        models = self._loaded
        limit = models.target.max_length or math.inf
        if spans_context(models):
            return int(limit)
        needed = min(max(request.most_tokens for request in running), limit)
        # Spare slots cost little, unless the model has no cache and computes them all.
        least, close = (256, _SHORT) if can_branch(models.target) else (32, 0)
        fitted = int(min(max(least, power_of_two(int(needed))), limit))
        current = self._purpose.length if self._purpose else 0
        is_in_use = any(request.page_table for request in running)
        if needed <= current and (is_in_use or current <= close):
            return current
        return min((length for length in self._warm_lengths if length >= needed), default=fitted)

    def _size_for(self, models: Models, layout: EngineLayout, longest: EngineRequest) -> PoolSize:
        weights, most = (models.target, usual_drafter(models)), self.settings.kv_cache_bytes
        footprint = pool_size.footprint_of(layout, models, self.compiler)
        _memory.require_room(
            f"the weights and {layout.rows} rows",
            weights=footprint.weights,
            cache=footprint.rows + int(footprint.page_share * sum(layout.page_bytes)),
            mesh=None,
            advice="lower batch_size, or quantise the model",
        )
        free = footprint.free_bytes()
        most_bytes = pool_size.usual_bytes(layout, weights, free)
        if most is not None:
            most_bytes = min(pool_size.stated_bytes(layout, most), free)
        if not spans_context(models):
            one_row = layout.table_width * sum(layout.page_bytes) + 4 * layout.rows * layout.length
            if one_row > free:
                raise too_long(longest, longest.most_tokens, one_row, free)
        known = self._sizes.get(layout)
        if known is None or pool_size.bytes_of(layout, known.pages) > 0.95 * free:
            known = pool_size.pool_size(layout, weights, self._limit, most_bytes)
            if self._shrinks:
                smaller = pool_size.bytes_of(layout, known.pages) * _SMALLER**self._shrinks
                known = pool_size.pool_size(layout, weights, self._limit, smaller)
        self._sizes[layout] = known
        return known
