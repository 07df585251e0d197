"""A batch's rows on the device. `decoding` and `scoring` add what is done after prefill."""

import abc
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jspec.engine.batch_spec import BatchSpec
from jspec.engine.dense_cache import DenseCache
from jspec.engine.kv_cache import KVCache
from jspec.engine.paged_cache import PagedCache
from jspec.engine.request import EngineRequest, Step, occupied
from jspec.engine.scheduler import Batch


class Output(NamedTuple):
    """What one step did for one request."""

    request: EngineRequest
    step: Step
    finish_reason: str | None


class LaunchedRun(abc.ABC):
    """Steps that the device is working on."""

    @contextlib.contextmanager
    def meanwhile(self) -> Iterator[None]:
        """For the host's own work."""
        yield

    @abc.abstractmethod
    def outputs(self) -> Iterable[Output]:
        """Waits for them."""


class Runner(abc.ABC):
    """
    Attributes:
        length: the tokens that each row has room for.
    """

    def __init__(self, spec: BatchSpec, batch: Batch, kv_cache: KVCache) -> None:
        self.length, self._spec, self._batch, self._kv_cache = spec.length, spec, batch, kv_cache
        self._waited = spec.programs.compiler.waited
        self._cache = (PagedCache if spec.is_paged else DenseCache)(spec, kv_cache, batch)
        self._rows: list[EngineRequest | None] = []
        self._held: set[EngineRequest] = set()  # these have a row, but may not start yet
        self._clock = spec.programs.compiler.clock

    def capacity(self, wanted: int) -> int:
        """The rows that it can have, up to the first size that holds `wanted` requests."""
        rows = len(self._rows)
        for count in (count for count in self._spec.row_counts if count > len(self._rows)):
            if rows >= wanted:
                break
            try:
                self._cache.require_memory(count)
            except MemoryError:
                if rows or (not self._spec.is_paged and self._kv_cache.usage().bytes):
                    break
                raise
            rows = count
        return rows

    def assign_rows(self) -> None:
        """Gives each newly admitted request the lowest free row."""
        running = self._batch.running
        if len(running) > len(self._rows):
            self._grow(self._rows_for(len(running)))
        admitted = set(self._rows)
        for request in running:
            if request not in admitted:
                self._rows[self._rows.index(None)] = request

    def prefill(self, chunks: float) -> None:
        """Chunked prefill: all short prompts, and about `chunks` of the long ones."""
        row_of = {request: row for row, request in occupied(self._rows)}
        pending = {row_of[one]: one for one in self._batch.prefilling if one not in self._held}
        began = self._clock()
        for group in self._cache.prefill(self._rows, pending, chunks):
            for row, request in group.items():
                if request.is_prefilled:
                    self._start(row)
            self._cache.wait()
            ended = self._clock()
            for request in group.values():
                request.began_at = request.began_at or began
                request.timings.prefill_seconds += (ended - began) / len(group)
            began = ended

    def reserve(self) -> None:
        """Takes the pages for the next step. Like `prefill`, it may raise `OutOfPages`."""
        self._cache.reserve(self._tokens_a_step)

    @abc.abstractmethod
    def launch(self) -> LaunchedRun:
        """For the requests that are prefilled."""

    def release(self, request: EngineRequest) -> None:
        """Frees its row. Its text stays in the prefix cache."""
        if request in self._rows:
            self._cache.release(row := self._rows.index(request), request)
            self._rows[row] = None

    def keep_prefixes(self) -> None:
        """Ahead of `close`, so that the next prefills hit the prefix cache."""
        for row, request in occupied(self._rows):
            self._cache.keep_prefix(row, request)

    def close(self) -> None:
        self._cache.close()

    @property
    def _active(self) -> list[EngineRequest | None]:
        """The rows, with None for a request that is still prefilling."""
        return [request if request and request.is_prefilled else None for request in self._rows]

    @property
    @abc.abstractmethod
    def _tokens_a_step(self) -> int:
        """The most that a step adds to a row."""

    def _start(self, row: int) -> None:  # noqa: B027
        """Its request has just been prefilled."""

    def _rows_for(self, requests: int) -> int:
        return next(count for count in self._spec.row_counts if count >= requests)

    def _grow(self, rows: int) -> None:
        if self._rows and (self._spec.is_paged or any(self._active)) and self._can_move(rows):
            self._move(rows)
            return
        for row, request in occupied(self._active):
            self._cache.release(row, request)
            request.preempt()
        self._rows += [None] * (rows - len(self._rows))
        self._allocate()

    def _allocate(self) -> None:
        self._cache.allocate(len(self._rows))

    def _can_move(self, rows: int) -> bool:
        """It takes room for both batches at once."""
        return self._cache.can_move_rows and self._has_room_for(len(self._rows) + rows)

    def _has_room_for(self, rows: int) -> bool:
        try:
            self._cache.require_memory(rows)
        except MemoryError:
            return False
        return True

    def _move(self, rows: int) -> None:
        """To a batch of another size, by way of the sizes between, which have programs."""
        for before, after in self._spec.moves(len(self._rows), rows):
            by_use = sorted(range(before), key=lambda row: self._rows[row] is None)[:after]
            self._rows = [self._rows[row] for row in by_use] + [None] * (after - before)
            self._move_rows(by_use + [0] * (after - before))

    def _move_rows(self, kept: Sequence[int]) -> None:
        self._cache.move_rows(kept)
