"""The drafter's state: what outlives a batch, and what is kept in step with its rows."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jspec import _memory, _program
from jspec._types import DrafterState, PyTree
from jspec.drafters.combined import members
from jspec.drafters.network_drafter import NetworkDrafter
from jspec.drafters.protocol import (
    Memory,
    follows_rows,
    memory_of,
    observer_of,
    reads_cache,
    with_memory,
)
from jspec.engine import programs
from jspec.engine.batch_spec import BatchSpec
from jspec.engine.kv_cache import shared_length
from jspec.engine.request import EngineRequest, Rows, occupied
from jspec.engine.scheduler import Siblings
from jspec.engine.speculation import Speculation
from jspec.engine.tuner import Sizer, Tuner
from jspec.tree import NO_TOKEN

logger = logging.getLogger("jspec")

_PLAIN_RUNS = 4  # in a row, before drafting counts as off
_USUAL_SIBLINGS = 8  # with more, a row searches those that started last
_MOST_SIBLING_TOKENS = 2**14  # that a row searches
_LEAD = 8  # of the prompt's last tokens, so that the first words of an answer match too


class Drafting:
    """What the engine has learned about drafting, from batch to batch.

    Attributes:
        memory: the drafter's own, such as `Recycle`'s table.
        off_because: why the latest steps had no drafts, or None.
    """

    def __init__(self, speculation: Speculation | None) -> None:
        drafters = members(speculation.drafter if speculation else None)
        self.tuner: Sizer = Tuner(any(isinstance(one, NetworkDrafter) for one in drafters))
        self.memory: Memory = ()
        self.off_because = None if speculation else "the LLM has no drafter"
        self._plain_runs = _PLAIN_RUNS

    def note_run(self, why_plain: str | None) -> None:
        self._plain_runs = self._plain_runs + 1 if why_plain else 0
        reason = why_plain if self._plain_runs >= _PLAIN_RUNS else None
        if reason != self.off_because:
            logger.info("drafting is %s", f"off: {reason}" if reason else "on")
        self.off_because = reason


class DraftState:
    """A drafter with a state for each row misses the plain steps, and catches up afterwards.

    Attributes:
        is_free: whether it has nothing to catch up on, and costs next to nothing.
        is_drafting: whether it prefills new prompts at once.
    """

    def __init__(self, spec: BatchSpec, cache: Any, memory: Memory) -> None:
        """`cache` is the batch's, which holds a draft model's pages if it has any."""
        self._spec, self._cache, self._first_memory = spec, cache, memory
        self._is_paged = spec.tables.draft is not None
        self._state: DrafterState = None  # without those pages
        self.is_free, self.is_drafting = False, True
        self._seen: list[int] = []  # the tokens of each row
        self._last_text = np.zeros(0, np.int32)  # the last prompt that it prefilled
        self._single: DrafterState = (
            None  # the state of one row after that, unless the batch has just one
        )
        # A head never falls behind, nor does a drafter that reads the target's cache.
        lagging = [one for one in members(spec.drafter) if not reads_cache(one)]
        paused = _memory.size_of(lagging) - _memory.size_of(observer_of(spec.drafter))
        self._share_of_target = paused / max(_memory.size_of(spec.target_argument), 1)

    @property
    def state(self) -> DrafterState:
        """The drafter's, or None if there is no drafter."""
        return self._with_pages(self._state)

    @state.setter
    def state(self, state: DrafterState) -> None:
        self._state = self._without_pages(state)

    @property
    def memory(self) -> Memory:
        return self._first_memory if self._state is None else memory_of(self._state)

    def allocate(self, rows: int) -> None:
        """Starts anew with that many empty rows, and the same memory."""
        self._seen, self._single, self._last_text = [0] * rows, None, self._last_text[:0]
        if self._spec.drafter is not None:
            memory, self._state = self.memory, self._idle([None] * rows)
            if memory:  # a copy, since steps donate their state
                self._state = with_memory(self._state, jax.tree.map(jnp.copy, memory))
            self.is_free = self._spec.is_automatic and not follows_rows(self._state)

    @functools.cached_property
    def can_move_rows(self) -> bool:
        arguments = self._spec.drafter_argument, self._state, np.zeros(1, np.int32)
        try:
            _program.shapes_of(programs.select_drafter_rows, *arguments)
        except NotImplementedError:
            return False
        return True

    def move_rows(self, kept: Sequence[int]) -> None:
        if follows_rows(self._state):
            arguments = self._spec.drafter_argument, self._state, np.array(kept, np.int32)
            variant = len(self._seen), len(kept)
            self._state = self._spec.programs.run(programs.select_drafter_rows, variant, *arguments)
        self._seen = [self._seen[row] for row in kept]
        if len(kept) == 1 or self._single is None:  # a batch of one is its own single row
            self._single, self._last_text = None, self._last_text[:0]

    def admit(self, rows: Rows, row: int) -> None:
        """Prefills the drafter for `row`, reusing any prefix shared with the last prompt."""
        self._seen[row], request = 0, rows[row]
        if request is None or not (self._needs_text and self.is_drafting):
            return
        kept = [
            self._cache.drafted(request)
            if self._is_paged
            else shared_length(self._last_text, request.prefix_key)
        ]
        if len(rows) == 1:
            self._state = self._caught_up(rows, self._state, kept)
        else:
            single = self._idle([request]) if self._single is None else self._single
            self._single = self._caught_up([request], single, kept)
            arguments = self._spec.drafter_argument, self._state, np.int32(row), self._single
            self._state = self._spec.programs.run(programs.take_drafter_row, len(rows), *arguments)
        self._last_text, self._seen[row] = request.prefix_key, request.length
        jax.block_until_ready(self._state)
        if self._is_paged:
            self._cache.note_drafted(request, request.length)

    def release(self, row: int, request: EngineRequest) -> None:
        """Notes how much of its pages the draft model has filled, for whoever reuses them."""
        if self._is_paged and request.is_prefilled and self._seen[row]:
            self._cache.note_drafted(request, self._fed()[row])

    def close(self) -> None:
        self._state = self._single = None

    def has_seen(self, rows: Rows) -> None:
        """After steps with drafts."""
        for row, request in occupied(rows):
            self._seen[row] = request.length

    def set_drafting(self, drafting: bool, rows: Rows) -> None:
        self.is_drafting = drafting
        if drafting and self._missed_tokens(rows):
            kept = [seen if request else 0 for request, seen in zip(rows, self._seen, strict=True)]
            if self._is_paged:
                fed = self._fed()
                for row, request in occupied(rows):
                    kept[row] = max(min(kept[row], fed[row]), self._cache.drafted(request))
            self._state = jax.block_until_ready(self._caught_up(rows, self._state, kept))
            if len(rows) == 1:
                self._last_text = self._last_text[:0]  # the row may have had another prompt since

    def resume_seconds(self, rows: Rows) -> float:
        """A guess, from the pace at which the target prefilled these prompts."""
        if not (missed := self._missed_tokens(rows)):
            return 0.0
        chunk, requests = self._spec.chunk, [request for _, request in occupied(rows)]
        seconds = sum(request.timings.prefill_seconds for request in requests)
        read = sum(len(request.prompt) - (request.cached_tokens or 0) for request in requests)
        return self._share_of_target * max(missed, chunk) * len(rows) * seconds / max(read, chunk)

    def longest_chain(self, rows: Rows) -> int:
        """The most drafts that any row's `Schedule` asks for, or 0 if there is none."""
        if not (self._spec.speculation and self._spec.speculation.scheduler):
            return 0
        chains = programs.fetch(self._state.k)
        return max(int(chains[row]) for row, _ in occupied(rows))

    def warm_up(self, may_sleep: bool) -> None:
        """Compiles what admitting a request and resuming the drafter need at this size."""
        rows = len(self._seen)
        if self._needs_text and rows > 1:
            single = self._caught_up([None], self._idle([None]), [0])
            arguments = self._spec.drafter_argument, self._state, np.int32(0), single
            self._state = self._spec.programs.run(programs.take_drafter_row, rows, *arguments)
        if self._needs_text and (may_sleep or rows == 1):
            self._state = self._caught_up([None] * rows, self._state, [0] * rows)

    @property
    def _needs_text(self) -> bool:
        return self._spec.drafter is not None and not self.is_free

    def _missed_tokens(self, rows: Rows) -> int:
        """The most in any row."""
        missed = [request.length - self._seen[row] for row, request in occupied(rows)]
        return max(missed) if self._needs_text else 0

    def _fed(self) -> list[int]:
        return programs.fetch(self._spec.tables.draft_progress(self._state).fed).tolist()

    def _with_pages(self, state: DrafterState) -> DrafterState:
        if not self._is_paged:
            return state
        return self._spec.tables.with_draft_progress(state, cache=self._cache.draft_arrays)

    def _without_pages(self, state: DrafterState) -> DrafterState:
        if self._is_paged:
            self._cache.draft_arrays = self._spec.tables.draft_progress(state).cache
        return self._spec.tables.with_draft_progress(state, cache=None)

    def _idle(self, rows: Rows) -> DrafterState:
        return self._run(programs.idle_drafter, rows, self._spec.tables.blank(len(rows)))

    def _caught_up(self, rows: Rows, state: DrafterState, kept: Sequence[int]) -> DrafterState:
        arguments = self._cache.tables(rows), self._with_pages(state), np.array(kept, np.int32)
        return self._without_pages(self._run(programs.catch_up, rows, *arguments))

    def _run(
        self, function: Callable[..., DrafterState], rows: Rows, *more: PyTree
    ) -> DrafterState:
        spec = self._spec
        arguments = spec.target_argument, spec.text_of(rows), spec.drafter_argument, *more
        return spec.programs.run(function, len(rows), *arguments, backend=spec.backend)


def sibling_width(spec: BatchSpec) -> int:
    """Only the default drafter searches the other samples of a prompt."""
    return min(_USUAL_SIBLINGS * spec.slots, _MOST_SIBLING_TOKENS) * spec.is_automatic


def sibling_corpus(siblings: Siblings, rows: Rows, width: int) -> np.ndarray | None:
    """[B, width] for each row, the outputs of its prompt with -1 around them."""
    if not width:
        return None
    corpus, texts = np.full((len(rows), width), NO_TOKEN, np.int32), {}
    for row, request in occupied(rows):
        if (family := request.prompt_hash) not in texts:
            start = max(len(request.prompt) - _LEAD, 0)
            outputs = [np.append(one.text[start:], [NO_TOKEN]) for one in siblings.of(request)]
            texts[family] = np.concatenate(outputs)[-width:]
        corpus[row, : len(texts[family])] = texts[family]
    return corpus
