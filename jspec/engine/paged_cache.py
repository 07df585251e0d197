"""A batch's KV cache as pages of a pool, which its requests share with each other and with others.

A request takes pages as its text grows. Only a recurrent layer's state belongs to a row.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jspec import _device
from jspec._types import Cache, PyTree
from jspec.decode.start import require_memory
from jspec.drafters.combined import members
from jspec.drafters.protocol import observer_of
from jspec.engine import programs
from jspec.engine.batch_spec import BatchSpec
from jspec.engine.kv_cache import KVCache, OutOfPages, RequestTooLong, shared_length
from jspec.engine.page_pool import PagePool
from jspec.engine.page_tables import PageTables
from jspec.engine.pages import Hit, Table
from jspec.engine.request import EngineRequest, Rows, occupied
from jspec.engine.scheduler import PREFILL_CHUNKS, Batch
from jspec.models.paged import FULL, WINDOW

_LIKELY_FILLED = 2048  # tokens; with a larger budget, most of it usually goes unused


@dataclasses.dataclass
class _Held:
    """What a request has of the KV cache."""

    table: Table
    length: int  # of its text that has been prefilled, or that lanes have been planned for
    state: PyTree = None  # of its recurrent layers, until it is prefilled


class _Lane(NamedTuple):
    """A few tokens of one prompt in a prefill pass."""

    row: int
    request: EngineRequest
    start: int


class PagedCache:
    """A prefill pass has several lanes, of which a prompt takes as many as it needs.

    A layer writes all lanes' keys before it attends, so each lane sees the ones before it.
    """

    can_move_rows = True

    def __init__(self, spec: BatchSpec, kv_cache: KVCache, batch: Batch) -> None:
        self._spec, self._kv_cache, self._batch = spec, kv_cache, batch
        kv_cache.drop_unused(besides=kv_cache.pools.get(spec.prefix_space))
        if spec.prefix_space not in kv_cache.pools:
            kv_cache.pools[spec.prefix_space] = PagePool(spec, kv_cache)
        self._pool: PagePool = kv_cache.pools[spec.prefix_space]
        self._pool.users.add(self)
        self._held: dict[EngineRequest, _Held] = {}
        self._states: list[PyTree] = []  # the recurrent leaves, with a row for each of the batch's
        self._rows = 0

        # A draft model writes its guesses after the text. The target writes only what it keeps.
        self._overhang = 0
        if self._pool.layout.draft is not None:
            draft: Any = members(spec.drafter)[self._pool.layout.draft]
            self._overhang = (draft.k + 1) * draft.width + 1
        width = self._pool.pages.count(spec.slots + self._overhang)
        tables = tuple(np.zeros((1, width), np.int32) for _ in self._pool.sizes)
        spec.tables, spec.pool_sizes = self._pool.layout.replace(tables=tables), self._pool.sizes

        plan, observers = _device.plan(), map(observer_of, members(spec.drafter))
        in_order = self._pool.state_bytes or any(
            getattr(x, "_observes_in_order", 0) for x in observers
        )
        self._lane_width = spec.chunk if in_order else plan.prefill_lane
        self._lanes = 1 if in_order else plan.prefill_chunk // plan.prefill_lane

    @property
    def arrays(self) -> Cache:
        """The target's cache."""
        return self._pool.target_cache(self._states)

    @arrays.setter
    def arrays(self, cache: Cache) -> None:
        self._states = self._pool.store_target_cache(cache)

    @property
    def draft_arrays(self) -> Cache:
        return self._pool.draft_cache()

    @draft_arrays.setter
    def draft_arrays(self, cache: Cache) -> None:
        self._pool.leaves[len(self._pool.layout.kinds) :] = jax.tree.leaves(cache)

    def tables(self, rows: Rows) -> PageTables:
        tables = self._spec.tables.blank(len(rows))
        for row, request in occupied(rows):
            for table, pages in zip(tables.tables, self._held[request].table, strict=True):
                table[row, : len(pages)] = pages
        return tables

    def require_memory(self, rows: int) -> None:
        """Pages are checked as they are taken."""
        spec = self._spec
        require_memory(spec.model, spec.drafter, rows, 0, rows * self._pool.state_bytes, "lower ")

    def allocate(self, rows: int) -> None:
        """Starts anew with that many empty rows."""
        self._states, self._rows = self._blank_state(), 1
        self.move_rows([0] * rows)
        if self._pool.size:  # so that prefill compiles while the rest is set up
            self._pass(self._spec.programs.precompile, [], self._blank_state())

    def move_rows(self, kept: Sequence[int]) -> None:
        """Row i becomes what row `kept[i]` was."""
        self._states, self._rows = self._selected(self._states, kept), len(kept)
        self._expect()

    def prefill(
        self, rows: Rows, pending: Mapping[int, EngineRequest], chunks: float
    ) -> Iterator[Mapping[int, EngineRequest]]:
        """Of the `pending` rows, prefills all short prompts and `chunks` of the long ones.

        Yields the rows that each piece of work was for.
        """
        tokens, short = chunks * self._spec.chunk, PREFILL_CHUNKS * self._spec.chunk
        lanes: list[_Lane] = []
        for row, request in pending.items():
            text = request.prefix_key[:-1]
            if request not in self._held:
                if self._should_wait(text, hit := self._pool.pages.find(text)):
                    yield from self._flush(lanes)
                    hit = self._pool.pages.find(text)
                if self._should_wait(text, hit) or (tokens <= 0 and len(text) - hit.length > short):
                    continue
                if not self._start(request, hit):
                    yield from self._flush(lanes)
                    self._out_of_pages(request, request.length)
                    continue
            held = self._held[request]
            is_short = len(text) - held.length <= short
            if held.length == len(text):
                self._finish_prefill(row, request)
                yield {row: request}
            while held.length < len(text) and (is_short or tokens > 0 or lanes):
                end = min(held.length + self._lane_width, len(text))
                if not self._extend(held.table, end):
                    yield from self._flush(lanes)  # which gives pages back
                    if not self._extend(held.table, end):
                        self._out_of_pages(request, end)
                        break
                lanes.append(_Lane(row, request, held.length))
                held.length, tokens = end, tokens - self._lane_width
                if len(lanes) == self._lanes:
                    yield from self._flush(lanes)
        yield from self._flush(lanes)

    def reserve(self, tokens: int) -> None:
        """Gives each prefilled request, oldest first, pages for that many more tokens."""
        for request in self._batch.running:
            if request.is_prefilled and not request.finish_reason:
                table, end = self._held[request].table, self._end_after(request, tokens)
                self._pool.pages.give_back(table, request.length - 1)
                has_room = self._extend(table, end)
                if not (has_room and self._extend(table, end + self._overhang, [FULL])):
                    self._out_of_pages(request, end + self._overhang)

    def try_to_reserve(self, tokens: int) -> bool:
        """As `reserve`, in the pool as it is."""
        for request in (request for request in self._batch.running if request.is_prefilled):
            table, end = self._held[request].table, self._end_after(request, tokens)
            ends = [end + self._overhang, end][: len(table)]
            if not all(self._pool.pages.extend(table, kind, own) for kind, own in enumerate(ends)):
                return False
        return True

    def drafted(self, request: EngineRequest) -> int:
        """The tokens of its text that the draft model's pages hold."""
        pages, length = self._pool.pages, 0
        for page in self._held[request].table[FULL]:
            length += pages.drafted[page]
            if pages.drafted[page] < pages.page_size:
                break
        return min(length, request.length - 1)

    def note_drafted(self, request: EngineRequest, length: int) -> None:
        pages, length = self._pool.pages, min(length, request.length - 1)
        for index, page in enumerate(self._held[request].table[FULL][: pages.count(length)]):
            filled = min(length - index * pages.page_size, pages.page_size)
            pages.drafted[page] = max(pages.drafted[page], filled)

    def wait(self) -> None:
        jax.block_until_ready((self._pool.leaves, self._states))

    def keep_prefix(self, row: int, request: EngineRequest) -> None:
        """A prompt was kept as it was prefilled. This adds the output."""
        if request.is_prefilled and request.emitted and len(request.reusable) == request.length - 1:
            state = self._selected(self._states, [row]) or None
            self._pool.pages.keep(self._held[request].table, request.reusable, state)

    def release(self, row: int, request: EngineRequest) -> None:
        if request not in self._held:
            return
        self.keep_prefix(row, request)
        self._pool.pages.release(self._held.pop(request).table)
        # Another sample of the prompt should find it, however small the prefix cache.
        waiting = self._batch.waiting
        if not (waiting and waiting.first().prompt is request.prompt):
            self._pool.pages.trim()

    def close(self) -> None:
        for held in self._held.values():
            self._pool.pages.release(held.table)
        self._held, self._states = {}, []
        self._pool.users.discard(self)

    def expect_warmup(self, rows: int) -> None:
        """Sizes the pool for that many full rows, and keeps it so."""
        pool = self._pool
        pages = rows * pool.pages.count(self._spec.length + self._overhang) + len(pool.sizes) + 1
        pool.grow(max(pages, pool.prefix_size, pool.warm_size))
        pool.warm_size = pool.size

    def warm_up(self, shares_passes: bool) -> None:
        """Compiles what prefill and the prefix cache could need at this number of rows."""
        self._pool.warm_up(self._spec)
        if self._states:
            single = self._selected(self._selected(self._states, [0]), [0])
            self._states = self._spec.programs.run(
                programs.take_state, self._rows, self._states, np.int32(0), single
            )
            for rows in self._spec.row_counts:
                self._selected(self._states, [0] * rows)

    def _start(self, request: EngineRequest, hit: Hit) -> bool:
        """Takes pages for all of its text, and shares those that are cached."""
        pool, pages = self._pool, self._pool.pages
        self._expect()
        if self._could_never_fit(request.length):
            return False
        table, is_partial = pages.share(hit), hit.length % pages.page_size > 0
        # A partly filled page is copied, since the request will write to it.
        sources = [[own.pop()] if is_partial else [] for own in table]
        has_room = self._extend(table, hit.length) and self._extend(table, request.length, [FULL])
        if has_room and is_partial:
            index = hit.length // pages.page_size
            pool.copy_page(self._spec, [own[0] for own in sources], [own[index] for own in table])
            drafted = min(pages.drafted[sources[FULL][0]], hit.length % pages.page_size)
            pages.drafted[table[FULL][index]] = drafted
        pages.release(sources)
        if not has_room:
            pages.release(table)
            # The page to copy from may have been the one that was missing.
            return is_partial and not self._held and self._start(request, Hit())
        state = self._selected(hit.state or self._blank_state(), [0])
        self._held[request] = _Held(table, hit.length, state)
        self._kv_cache.count_prompt(request, hit.length)
        return True

    def _should_wait(self, text: np.ndarray, hit: Hit) -> bool:
        """Whether a prompt that is being prefilled will save it a lane or more."""
        for other in self._held:
            if not other.is_prefilled and not other.finish_reason:
                shared = shared_length(other.prefix_key[:-1], text)
                if shared - hit.length >= max(min(self._lane_width, len(text) - hit.length), 1):
                    return True
        return False

    def _flush(self, lanes: list[_Lane]) -> Iterator[Mapping[int, EngineRequest]]:
        if not lanes:
            return
        group, first = {lane.row: lane.request for lane in lanes}, self._held[lanes[0].request]
        first.state = self._pool.store_target_cache(
            self._pass(self._spec.programs.run, lanes, first.state)
        )
        lanes.clear()
        for row, request in group.items():
            held = self._held[request]
            if held.length == request.length - 1:
                self._finish_prefill(row, request)
            else:
                self._pool.pages.keep(held.table, request.prefix_key[: held.length])
            self._pool.pages.give_back(held.table, held.length)
        yield group

    def _finish_prefill(self, row: int, request: EngineRequest) -> None:
        held, request.is_prefilled = self._held[request], True
        self._pool.pages.keep(held.table, request.prefix_key[:-1], held.state or None)
        if held.state:
            arguments = self._states, np.int32(row), held.state
            self._states = self._spec.programs.run(programs.take_state, self._rows, *arguments)
        held.state = None

    def _pass(self, do: Callable[..., Cache], lanes: Sequence[_Lane], state: list[PyTree]) -> Cache:
        spec, tokens = self._spec, np.zeros((self._lanes, self._lane_width), np.int32)
        start, ends = np.zeros((2, self._lanes), np.int32)
        for index, lane in enumerate(lanes):
            piece = lane.request.text[lane.start : -1][: self._lane_width]
            tokens[index, : len(piece)] = piece
            start[index], ends[index] = lane.start, lane.start + len(piece)
        requests = [lane.request for lane in lanes]
        tables = self.tables([*requests, *[None] * (self._lanes - len(lanes))])
        arguments = (
            spec.target_argument,
            self._pool.target_cache(state),
            tables,
            tokens,
            start,
            ends,
        )
        return do(programs.prefill, self._lanes, *arguments, slots=spec.slots, backend=spec.backend)

    def _end_after(self, request: EngineRequest, tokens: int) -> int:
        end = min(request.length - 1 + tokens, request.most_tokens - 1, self._spec.length)
        return max(end, request.length)

    def _extend(self, table: Table, tokens: int, kinds: Sequence[int] = (FULL, WINDOW)) -> bool:
        pool = self._pool
        for kind in kinds[: len(table)]:
            while not pool.pages.extend(table, kind, tokens):
                factor = 2 if self._spec.length <= _LIKELY_FILLED else 4
                larger = factor * pool.size
                is_capped = pool.sizes_at(larger)[kind] == pool.sizes_at(pool.size)[kind]
                if is_capped or not pool.grow(larger):
                    return False
        return True

    def _expect(self) -> None:
        if self._spec.length > _LIKELY_FILLED:
            prompts = {request.prompt_hash: request.length for request in self._batch.running}
            self._pool.expect(sum(map(self._pool.pages.count, prompts.values())) + 2 * self._rows)
        else:
            self._pool.expect(self._rows * self._pool.pages.count(self._spec.length))

    def _could_never_fit(self, tokens: int) -> bool:
        pool = self._pool
        if pool.pages.count(tokens) < pool.size:
            return False
        return pool.bytes_for(tokens) > pool.most_bytes() + self._kv_cache.usage(pool).bytes

    def _out_of_pages(self, request: EngineRequest, tokens: int) -> None:
        """Fails a request that can't fit alone. Otherwise another must be preempted."""
        pool, others = self._pool, self._kv_cache.usage(besides=self._pool).bytes
        holders = {holder for user in pool.users for holder in user._held}
        if (others or holders - {request}) and not self._could_never_fit(tokens):
            raise OutOfPages
        message = (
            f"a request of {tokens:,} tokens ({len(request.prompt):,} in its prompt) needs "
            f"{pool.bytes_for(tokens):,} bytes of KV cache, and there is room for "
            f"{max(int(pool.most_bytes() + others), 0):,}: raise kv_cache_bytes, lower "
            "max_new_tokens, or shorten the prompt"
        )
        request.finish("error", RequestTooLong(message))

    def _blank_state(self) -> list[PyTree]:
        return [
            x for x, kind in zip(self._pool.leaves, self._pool.kinds, strict=True) if kind is None
        ]

    def _selected(self, states: list[PyTree], rows: Sequence[int]) -> list[PyTree]:
        """A copy of those rows of the recurrent leaves."""
        if not states:
            return []
        variant = len(states[0]), len(rows)
        return self._spec.programs.run(
            programs.select_states, variant, states, np.array(rows, np.int32)
        )
