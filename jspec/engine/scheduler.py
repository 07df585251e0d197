"""Who waits, who runs, and what the next step holds. Nothing here touches the device."""

import collections
import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jspec._internal._memory import RequestTooLong
from jspec.engine.drafts.history import History
from jspec.engine.kv.pages import PrefixHit
from jspec.engine.kv.pool import Join, Pool
from jspec.engine.kv.prefixes import shared_length
from jspec.engine.queue import FairQueue
from jspec.engine.request import BatchKey, EngineRequest
from jspec.models.attention.paged import FULL

PREFILL_PASSES = 2  # in a step, for each call that has prompts to read
_ROOM_TO_GROW = 2048  # tokens for each request, unless its budget or recent outputs are shorter
_NEIGHBOURS = 8  # the next prompts, which a recurrent state is kept for if they begin alike


class Chunk(NamedTuple):
    """A span of a request's text to prefill or score."""

    request: EngineRequest
    start: int
    end: int


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """One step, for requests that have one key.

    Attributes:
        repaged: the requests whose page tables have changed, whatever their key.
        started: all with this key that have pages.
        steps_left: in the job at most, were it decoded plainly.
    """

    key: BatchKey
    joins: list[Join]
    repaged: list[EngineRequest]
    started: list[EngineRequest]
    decoding: list[EngineRequest]
    chunks: list[Chunk]
    steps_left: float

    @property
    def requests(self) -> list[EngineRequest]:
        return [*self.decoding, *(chunk.request for chunk in self.chunks)]


class Scheduler:
    """Makes each step's plan, and hands out rows and pages.

    A request leaves the queue for a row, and keeps it until it ends. Its pages come and go.

    Attributes:
        pool: that of the engine's runner, while it has one.
        running: those that have a row, oldest first.
        prompt_tokens: in the prompts that have been started on.
        cached_tokens: those of them that were not read again.
        has_lacked_pages: whether a request has had to wait for pages, or to give its own up.
    """

    pool: Pool

    def __init__(self, rows: int, history: History) -> None:
        self.prompt_tokens = self.cached_tokens = self.preemptions = 0
        self.has_lacked_pages = False
        self._rows, self._history, self._usual_output = rows, history, float(_ROOM_TO_GROW)
        self._cache_epoch = 0
        self._start_anew()

    def _start_anew(self) -> None:
        self.waiting, self.running = FairQueue(), list[EngineRequest]()
        self._free_rows = list(range(self._rows))
        self._turns: collections.OrderedDict[BatchKey, list[EngineRequest]]
        self._turns = collections.OrderedDict()  # the running ones by key, next first
        self._repaged: dict[EngineRequest, None] = {}
        # All that have pages, each with its `_resume_points`.
        self._started: dict[EngineRequest, list[int]] = {}

    def add(self, request: EngineRequest) -> None:
        self.waiting.append(request)
        self._history.add(request)

    def remove(self, request: EngineRequest) -> None:
        """Its text stays in the prefix cache. No step may be in flight for it."""
        self._history.remove(request)
        if request in self.waiting:
            return self.waiting.remove(request)
        self._release(request)
        self._leave_turns(request)
        self.running.remove(request)
        self._free_rows.append(request.row)
        if request.finish_reason in ("eos", "stop", "length"):
            self._usual_output += 0.05 * (request.emitted - self._usual_output)

    def fill_rows(self) -> bool:
        """Returns whether any joined. One under other JAX settings waits for the rest to end."""
        before = len(self.running)
        self._free_rows.sort(reverse=True)
        while self.waiting and self._free_rows:
            settings = self.waiting.first().key.jax_settings
            if self.running and settings != self.running[0].key.jax_settings:
                break
            request = self.waiting.pop()
            request.row = self._free_rows.pop()
            self.running.append(request)
            self._turns.setdefault(request.key, []).append(request)
        return len(self.running) > before

    def isolate(self, request: EngineRequest) -> None:
        """From now on it takes its steps alone."""
        self._leave_turns(request)
        request.key = dataclasses.replace(request.key, owner=request)
        self._turns[request.key] = [request]

    def detach(self) -> None:
        """The runner's memory is gone, so every request is to be prefilled again."""
        for request in self.running:
            self._note_preempted(request)
            self._clear(request)
        vars(self).pop("pool", None)

    def save_routes(self, request: EngineRequest) -> None:
        """While it has its pages, since a later prefill may be under other weights.

        Until a token has come of them they don't count, since that prefill's would give the first.
        """
        end = request.length - 1 if request.is_prefilled else request.prefilled
        if (log := request.routes) and request.emitted and request.page_table and log.length < end:
            (routes,) = self.pool.route_pages
            log.add(self.pool.read_slots(routes, request.page_table[FULL], log.length, end))

    def save_notes(self, request: EngineRequest) -> None:
        """Those of an observer that has one leaf, on all but the request's last token."""
        if request.keeps_notes and request.page_table and request.is_prefilled and request.emitted:
            notes, table = self.pool.cache.pages[-1], request.page_table[FULL]
            request.notes = self.pool.read_slots(notes, table, 0, request.length - 1)

    def outdate_cache(self) -> None:
        """Requests keep their pages, but none that starts later shares them, or any cached ones.

        Scores start again, so that one set of weights gives all of each. No step may be in flight.
        """
        self._cache_epoch += 1
        self.restart([request for request in self.running if request.is_scored])

    def restart(self, requests: Collection[EngineRequest]) -> None:
        """They are to be prefilled again. No step may be in flight for them."""
        for request in requests:
            self._note_preempted(request)
            self._release(request)

    def abandon(self) -> list[EngineRequest]:
        """Takes out every request, from whatever state an interrupt has left it in."""
        requests = self.running
        while self.waiting:
            requests.append(self.waiting.pop())
        self._start_anew()
        self._history.abandon()
        return requests

    @property
    def has_requests(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def keys(self) -> Collection[BatchKey]:
        return self._turns

    @property
    def is_starved(self) -> bool:
        """Whether a request that keeps losing its KV cache has yet to get a token out of it."""
        return any(one.preemptions > 1 and not one.finish_reason for one in self._started)

    def schedule(self) -> StepPlan | None:
        """For the key that has waited longest. None if a step in flight must end first."""
        for key in list(self._turns):
            self._turns.move_to_end(key)
            if (decoding := self._decoding(self._turns[key])) is None:
                return None
            joins, chunks = self._prefill(self._turns[key], len(decoding))
            # One whose whole prompt was cached can decode at once.
            decoding += [join.request for join in joins if self._has_pages_to_decode(join.request)]
            if decoding or joins or chunks:
                return self._plan(key, joins, decoding, chunks)
        if not any(one.steps_in_flight or one.finish_reason for one in self.running):
            self._preempt_for(self.running[0])  # or nothing would ever move
        return None

    def launched(self, plan: StepPlan) -> None:
        """The device works in order, so what it is to prefill can be shared from now on."""
        for request in plan.requests:
            request.steps_in_flight += 1
        for request, _, end in plan.chunks:
            request.prefilled, cached = end, min(end, request.first_scored)
            request.is_prefilled = end == request.length - 1 and not request.is_scored
            state = self.pool.save_state(request.row) if end in self._started[request] else None
            self.pool.pages.keep(request.page_table or [], self._prefix(request, cached), state)

    # Decoding

    def _decoding(self, requests: list[EngineRequest]) -> list[EngineRequest] | None:
        """Those that have pages for another step. Older ones take them from the youngest."""
        decoding = []
        for request in requests:
            if request.length + request.steps_in_flight >= request.most_tokens:
                continue
            while request.is_prefilled and not request.finish_reason:
                if self._has_pages_to_decode(request):
                    decoding.append(request)
                    break
                if any(one.steps_in_flight or one.finish_reason for one in self.running):
                    return None
                self._preempt_for(request)
        return [request for request in decoding if request.is_prefilled]

    def _has_pages_to_decode(self, request: EngineRequest) -> bool:
        """Takes those that it lacks, for all that the steps in flight and the next could write."""
        if not (request.page_table and request.is_prefilled):
            return False
        layout = self.pool.layout
        length = request.length + request.steps_in_flight * layout.most_emitted
        end = min(length, request.most_tokens - 1, layout.length) - 1 + layout.overhang
        has_them = end <= len(request.page_table[-1]) * self.pool.pages.page_size
        return has_them or self._extend(request, request.length - 1, end)

    def _extend(self, request: EngineRequest, start: int, end: int) -> bool:
        """Pages for the slots up to `end`, less those that nothing from `start` on can see."""
        table, self._repaged[request] = request.page_table or [], None
        self.pool.pages.give_back(table, start)
        return all(self.pool.pages.extend(table, kind, end) for kind in range(len(table)))

    def _preempt_for(self, request: EngineRequest) -> None:
        """Preempts the youngest. If `request` has the KV cache to itself, it fails instead."""
        started, self.has_lacked_pages = [one for one in self.running if one.page_table], True
        if started and started != [request]:
            self.restart(started[-1:])
        else:
            self._refuse(request)
            self._release(request)

    def _refuse(self, request: EngineRequest) -> None:
        kinds, tokens = self.pool.pages.kinds, request.length
        pages = self.pool.pages.count(tokens - 1 + self.pool.layout.overhang) + 1
        room = sum(kind.size * kind.page_bytes for kind in kinds)
        needed = room + max(pages - kinds[FULL].size, 1) * max(one.page_bytes for one in kinds)
        request.finish("error", too_long(request, tokens, needed, room))

    # Prefill

    def _prefill(self, requests: list[EngineRequest], roots: int) -> tuple[list[Join], list[Chunk]]:
        """Each call gets a share, so that a long prompt holds up no other caller."""
        joins, chunks, size = [], [], self.pool.layout.scorer.pass_tokens
        budgets: dict[object, int] = collections.defaultdict(
            lambda: PREFILL_PASSES * size - roots % size
        )
        is_full = False
        for request in requests:
            if request.is_prefilled or request.finish_reason or not budgets[request.call]:
                continue
            if not request.page_table:
                if is_full or (is_full := not self._leaves_room_to_grow(request, 0)):
                    continue
                prefix = self._prefix(request, request.first_scored)
                if self._should_wait(prefix, hit := self.pool.pages.find(prefix)):
                    continue
                if (join := self._start(request, hit)) is None:
                    is_full = not request.finish_reason
                    continue
                joins.append(join)
            start = request.prefilled
            points = [point for point in self._started[request] if point > start]
            end = min([request.length - 1, start + budgets[request.call], *points])
            if start < end and self._extend(request, start, end):
                chunks.append(Chunk(request, start, end))
                budgets[request.call] -= end - start
        self.has_lacked_pages |= is_full
        return joins, chunks

    def _should_wait(self, prefix: np.ndarray, hit: PrefixHit) -> bool:
        """Whether a prompt that is being prefilled will save it more than a few tokens."""
        worthwhile = max(min(self._few_tokens, len(prefix) - hit.length), 1)
        for other in self._started:
            if other.prefilled < other.first_scored and not other.is_prefilled:
                shared = shared_length(self._prefix(other, other.first_scored), prefix)
                if shared > other.prefilled and shared - hit.length >= worthwhile:
                    return not other.finish_reason
        return False

    def _start(self, request: EngineRequest, hit: PrefixHit) -> Join | None:
        """Takes pages for all of its text, and shares those that are cached."""
        pages, index = self.pool.pages, hit.length // self.pool.pages.page_size
        if pages.count(request.length) >= pages.kinds[FULL].size:
            self._refuse(request)
            return None
        table, is_partial = pages.share(hit), hit.length % pages.page_size > 0
        # A partly filled page is copied, since the request will write to it.
        sources = [[own.pop()] if is_partial else [] for own in table]
        has_room = self._leaves_room_to_grow(request, pages.count(request.length) - index)
        ends = request.length, hit.length
        has_room = has_room and all(pages.extend(table, n, ends[n]) for n in range(len(table)))
        pages.release(sources)
        if not has_room:
            pages.release(table)
            # The page to copy from may have been the one that was missing.
            return self._start(request, PrefixHit()) if is_partial and not self._started else None

        copies = [
            (source[0], own[index]) for source, own in zip(sources, table, strict=True) if source
        ]
        if copies:
            source, own = copies[FULL]
            pages.drafted[own] = min(pages.drafted[source], hit.length % pages.page_size)
        request.cache_tag = self._cache_tag(request)
        request.page_table, request.prefilled, self._repaged[request] = table, hit.length, None
        request.is_prefilled = hit.length == request.length - 1 and not request.is_scored
        self._started[request] = self._resume_points(request, hit)
        if request.cached_tokens is None:  # a prefill after preemption isn't counted
            request.cached_tokens = hit.length
            self.prompt_tokens += len(request.prompt)
            self.cached_tokens += hit.length
        return Join(request, hit.state, copies, self._history.outputs_for(request))

    def _leaves_room_to_grow(self, request: EngineRequest, new_pages: int) -> bool:
        """Preempting costs a prefill, so a request joins only if the others can go on growing."""
        full, size = self.pool.pages.kinds[FULL], self.pool.pages.page_size
        usual = min(self._usual_output, _ROOM_TO_GROW, full.size * size / 8)
        # Those that have written that much already end about as fast as the rest grow.
        growth = sum(
            min(one.most_tokens - one.length, max(usual - one.emitted, usual / 4))
            for one in [*self._started, request]
        )
        return not self._started or full.available >= new_pages + growth / size

    def _resume_points(self, request: EngineRequest, hit: PrefixHit) -> list[int]:
        """Where later texts are likely to part from this one, if only states let them resume."""
        if not self.pool.pages.state_bytes:
            return []
        end, prefix = request.first_scored, self._prefix(request, request.first_scored)
        unstarted = [one for one in self.running if not one.page_table][:_NEIGHBOURS]
        shared = [shared_length(self._prefix(one, one.first_scored), prefix) for one in unstarted]
        worthwhile = hit.length + self._few_tokens
        common = min((length for length in shared if length >= worthwhile), default=0)
        points = [
            point for point in (hit.matched, common, request.resume_at) if point >= worthwhile
        ]
        return [end, *(point for point in points if point < end)]

    @property
    def _few_tokens(self) -> int:
        return max(self.pool.pages.page_size // 4, 1)

    # Pages

    def _plan(
        self, key: BatchKey, joins: list[Join], decoding: list[EngineRequest], chunks: list[Chunk]
    ) -> StepPlan:
        started = [request for request in self._turns[key] if request.page_table]
        if len(self._started) == len(self.running):  # or one may yet want what is evicted
            self.pool.pages.trim()
        repaged, self._repaged = list(self._repaged), {}
        longest = max((one.most_tokens - one.length for one in decoding), default=0)
        steps_left = longest + self.waiting.budget / self.pool.layout.rows
        return StepPlan(key, joins, repaged, started, decoding, chunks, steps_left)

    def _prefix(self, request: EngineRequest, length: int) -> np.ndarray:
        """What a text is cached under. With a salt in its first token, no other salt's matches.

        Other rules may draft with other weights, which decide their tokens, so they are apart too.
        """
        prefix = request.token_ids[:length].astype(np.int64)
        is_apart = request.key.drafts_shape_output and self.pool.layout.draft_structure is not None
        tag = request.cache_tag if request.page_table else self._cache_tag(request)
        prefix[:1] += request.salt_digest + (is_apart << 40) + tag
        return prefix

    def _cache_tag(self, request: EngineRequest) -> int:
        """60 bits that stand for the weights under which it would start now."""
        return hash((self._cache_epoch, request.adapter.serial if request.adapter else 0)) % 2**60

    def _release(self, request: EngineRequest) -> None:
        self.save_routes(request)
        if table := request.page_table:
            if request.is_prefilled and request.prefilled < request.length - 1:
                state = self.pool.save_state(request.row)
                self.pool.pages.keep(table, self._prefix(request, request.length - 1), state)
            self.pool.pages.note_drafted(table, min(request.drafted, request.length - 1))
            self.pool.pages.release(table)
        self._clear(request)

    def _clear(self, request: EngineRequest) -> None:
        request.page_table, request.is_prefilled = None, False
        request.prefilled = request.drafted = request.steps_in_flight = 0
        self._repaged.pop(request, None)
        self._started.pop(request, None)

    def _note_preempted(self, request: EngineRequest) -> None:
        if request.page_table and not request.finish_reason:
            self.preemptions += request.is_prefilled
            request.preemptions += 1

    def _leave_turns(self, request: EngineRequest) -> None:
        self._turns[request.key].remove(request)
        if not self._turns[request.key]:
            del self._turns[request.key]


def too_long(request: EngineRequest, tokens: int, needed: float, room: float) -> RequestTooLong:
    return RequestTooLong(
        f"a request of {tokens:,} tokens ({len(request.prompt):,} in its prompt) needs "
        f"{int(needed):,} bytes of KV cache, and there is room for {max(int(room), 0):,}: raise "
        "kv_cache_bytes, lower max_new_tokens, or shorten the prompt"
    )
