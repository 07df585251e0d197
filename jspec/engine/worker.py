"""What outlives any one batch: the weights, the programs, the prefix cache and what was learned."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from jspec import _device, _memory
from jspec.engine.batch_spec import BatchSpec
from jspec.engine.compile import Compiler
from jspec.engine.decoding import DecodeRunner
from jspec.engine.draft_state import Drafting
from jspec.engine.kv_cache import KVCache, PrefixLimit
from jspec.engine.request import EngineRequest, power_of_two
from jspec.engine.runner import Runner
from jspec.engine.scheduler import Batch
from jspec.engine.scoring import ScoreRunner
from jspec.engine.weights import Models
from jspec.models.protocol import Model, can_branch
from jspec.rules import Coupled

_SHORT = 1024  # tokens; up to here, sharing a batch is cheaper than running another
_LEAST_PREFIX_BYTES = 2**28


class _Bounds(NamedTuple):
    rows: int
    length: int


class Worker:
    """Opens a runner for each batch. It holds the weights only while the engine has requests."""

    def __init__(
        self,
        models: Models,
        compiler: Compiler,
        batch_size: int,
        backend: str = "auto",
        prefix_bytes: int | None = None,
        kv_cache_bytes: int | None = None,
    ) -> None:
        self.compiler, self.batch_size, self._backend = compiler, batch_size, backend
        limit = _prefix_limit(models.target, prefix_bytes)
        self.kv_cache = KVCache(kv_cache_bytes, limit, _device.plan().prefix_block)
        self.drafting = Drafting(models.speculation_for(Coupled()))
        self.weight_version, self._stamp = models.version, models.stamp
        self._models: Models | None = None
        self._warmups: collections.deque[tuple[EngineRequest, int]] = collections.deque(maxlen=16)
        self._warmed: set[_Bounds] = set()
        self._lengths: dict[bool, set[int]] = collections.defaultdict(set)  # by `BatchKey.scores`

    def is_stale(self, models: Models) -> bool:
        """Whether what is cached was computed with other weights than these."""
        return models.stamp is not self._stamp

    def load(self, models: Models) -> None:
        if self.is_stale(models):
            self.kv_cache.clear_prefixes()
        self._models, self._stamp, self.weight_version = models, models.stamp, models.version

    def open(self, batch: Batch) -> Runner:
        assert self._models is not None
        spec = BatchSpec(self._models, batch, self.batch_size, self._backend, self.compiler)
        if batch.key.scores:
            return ScoreRunner(spec, batch, self.kv_cache)
        return DecodeRunner(spec, batch, self.kv_cache, self.drafting)

    def warm_up(self, example: EngineRequest, count: int) -> None:
        def warm_sizes() -> list[int]:
            return [pool.warm_size for pool in self.kv_cache.pools.values() if pool.warm_size]

        before = warm_sizes()
        self._warm_up(example, count)
        if warm_sizes()[: len(before)] != before:  # the earlier programs are for a smaller pool
            for earlier in self._warmups:
                self._warm_up(*earlier)
        self._warmups.append((example, count))

    def _warm_up(self, example: EngineRequest, count: int) -> None:
        length = self._rounded_length(example.most_tokens, count)
        with example.key.jax_settings.applied():
            runner = self.open(Batch(example.key, length=length))
            assert isinstance(runner, DecodeRunner)
            try:
                runner.warm_up(example, count)
            finally:
                runner.close()
        self._warmed.add(_Bounds(min(power_of_two(count), self.batch_size), length))

    def length_for(self, requests: Sequence[EngineRequest]) -> int:
        """The room in a row for any of `requests`: if possible, one that has programs already."""
        assert self._models is not None
        target, key = self._models.target, requests[0].key
        needed = max(request.most_tokens for request in requests)
        needed, rows = min(needed, target.max_length or needed), min(len(requests), self.batch_size)
        warmed = [one for one in self._warmed if one.rows >= rows and one.length >= needed]
        if warmed and not key.scores:
            # The one with the most rows, since others may join.
            return min(warmed, key=lambda one: (-one.rows, one.length)).length
        used = self._lengths[key.scores] if can_branch(target) and self._models.remembers else set()
        known = [length for length in used if needed <= length <= length_class(needed)]
        used.add(length := min(known, default=self._rounded_length(needed, len(requests))))
        return length

    def forget(self) -> None:
        self.kv_cache.free()
        self.drafting.memory = ()

    def forget_lengths(self) -> None:
        self._lengths.clear()

    def rest(self) -> None:
        """Lets go of the weights, so that an optimiser can replace them, and of spare memory."""
        if self._models is None:
            return
        if not self._models.keeps_prefixes:
            self.kv_cache.clear_prefixes()
        try:
            for pool in self.kv_cache.pools.values():
                with pool.jax_settings.applied():
                    pool.rest()
        except Exception:  # shrinking takes memory too
            self.kv_cache.free()
        self._models = None

    def _rounded_length(self, needed: int, count: int) -> int:
        assert self._models is not None
        target = self._models.target
        # Spare slots cost little, unless the model has no cache and computes them all.
        least = (512 if min(count, self.batch_size) == 1 else 256) if can_branch(target) else 32
        length = max(least, power_of_two(needed))
        return min(length, target.max_length or length)


def length_class(length: int) -> int:
    """Requests share a batch only within one."""
    return max(power_of_two(length), _SHORT)


def _prefix_limit(target: Model, most_bytes: int | None) -> PrefixLimit:
    first = max(_memory.size_of(target) // 4, _LEAST_PREFIX_BYTES)
    if most_bytes is not None:
        return PrefixLimit(first, most_bytes, is_fixed=True)
    return PrefixLimit(first, int(min(_memory.device_bytes() / 10, 2**63)), is_fixed=False)
