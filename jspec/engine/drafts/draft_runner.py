"""Runs the drafter for a group's rows."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jspec._internal import _device
from jspec._internal._types import DrafterState, PyTree
from jspec.drafters.calibration import Calibration
from jspec.drafters.protocol import Memory, Prices, follows_rows
from jspec.engine import constraints
from jspec.engine.drafts import draft_programs
from jspec.engine.drafts.draft_programs import DraftInputs, DraftOptions, HeldState
from jspec.engine.drafts.tuner import DraftBudget
from jspec.engine.group import RequestGroup, on_device
from jspec.engine.kv.prefixes import shared_length
from jspec.engine.kv.rows import empty_bias, write_bias
from jspec.engine.launched import LaunchedPass
from jspec.engine.passes.segments import RowBlock
from jspec.engine.request import EngineRequest
from jspec.processors import Restrictions

_USUAL_BIASES = 32
_SIBLINGS = 7  # that a row searches, of those that are running


@dataclasses.dataclass
class DrafterMemory:
    """What outlives a job. Programs write over it, so it has one home.

    Attributes:
        parts: the drafter's own, such as `Recycle`'s table.
    """

    parts: Memory | None = None
    calibration: Calibration | None = None

    def clear(self) -> None:
        self.parts = self.calibration = None


class DraftRunner:
    """Launches the drafter's programs, a block of rows at a time, and holds its state.

    A drafter that has a state for each row misses the plain steps, and catches up afterwards.

    Attributes:
        current: the requests whose text it has seen all of.
    """

    def __init__(self, group: RequestGroup, options: DraftOptions, memory: DrafterMemory) -> None:
        self._group, self.options, self._memory = group, options, memory
        self._block_work = math.sqrt(options.block_size) if _device.plan().pays_for_padding else 1
        self._blocks: dict[int, DrafterState] = {}
        self._unrestricted: dict[int, Restrictions] = {}
        self.current: set[EngineRequest] = set()
        self._single: list[DrafterState] = []  # a row's own state, once one has caught up
        self._last: tuple[int, np.ndarray] = 0, np.zeros(0, np.int32)  # that one's salt and text

    def work_for(self, requests: Sequence[EngineRequest]) -> float:
        """Roughly how many times as long as one row alone they take to draft."""
        return self._block_work * len({one.row // self.options.block_size for one in requests})

    def blocks_of(self, requests: Sequence[EngineRequest]) -> list[RowBlock]:
        """`requests` are in the order of their rows."""
        size = self.options.block_size
        return [list(own) for _, own in itertools.groupby(requests, lambda one: one.row // size)]

    def by_request(self, blocks: Sequence[RowBlock], by_place: Sequence[Array]) -> np.ndarray:
        """Waits for an array with G rows for each block, and joins the rows of its requests."""
        each = zip(blocks, jax.device_get(by_place), strict=True)
        return np.concatenate([x[[one.row % len(x) for one in block]] for block, x in each])

    def catch_up(self, block: RowBlock) -> None:
        for request in block:
            if request not in self.current and follows_rows(self._held(block).block):
                self._catch_up(request)
        self.current.update(block)

    def wait(self) -> None:
        jax.block_until_ready(self._single)

    def draft(self, block: RowBlock, wanted: int | None, budget: DraftBudget) -> Array:
        """Returns [G, N] path probabilities."""
        group, rows = self._group, self._by_place(block, [request.row for request in block])
        siblings = np.full((len(rows), _SIBLINGS), -1, np.int32)
        if self.options.is_automatic:
            siblings = _siblings_of(rows, group.pool.families)
        processors = group.processors.replace(restrictions=self._restrictions(block))
        streams = budget.streams * self._block_work if budget.streams else len(block)
        prices = Prices(*np.float32([budget.least_prob, streams]))  # type: ignore[arg-type, misc]
        how = np.int32(wanted or group.nodes), prices, self._calibration()
        given = group.trees, group.pool.cache, processors, rows, siblings, *how
        group.trees, path_probs = self._run(draft_programs.draft, block, *given)
        return path_probs

    def learn(self, launched: LaunchedPass) -> None:
        """Tells each block of a pass what became of its drafts."""
        first, outcome = 0, (launched.segments, launched.logits, launched.judged)
        for block in self.blocks_of(launched.contents.decoding):
            fed, segments = None, self._by_place(block, first + np.arange(len(block)))
            if (calibration := self._calibration()) or jax.tree.leaves(self._held(block)):
                given = calibration, self._group.trees, *outcome, segments
                self._memory.calibration, fed = self._run(draft_programs.learn, block, *given)
            launched.fed.append((block, fed))
            first += len(block)

    def _calibration(self) -> Calibration | None:
        """None where drafts shape the output, which must not depend on other rows or calls."""
        if self._memory.calibration is None and self._group.trees.evidence:
            drafters = len(self._group.sources) - 1  # the last is the grammar
            self._memory.calibration = on_device(Calibration.unfitted(drafters))
        return self._memory.calibration

    @property
    def variant(self) -> Hashable:
        return self.options, self._group.features.end_tokens, self._most_biases

    @property
    def _most_biases(self) -> int:
        """Under the default rule a bias that is left out costs only speed, and compiles nothing."""
        group = self._group
        return max(_USUAL_BIASES, group.features.biases if group.key.drafts_shape_output else 0)

    @property
    def _shared_arguments(self) -> tuple[PyTree, ...]:
        group = self._group
        inputs = DraftInputs(group.pool.rows, group.settings.replace(bias=None), group.rule)
        return group.model, group.drafter, inputs

    def _run(self, program: Callable[..., PyTree], block: RowBlock, *given: PyTree) -> list[PyTree]:
        """One that changes what is held for `block`. Returns its other results."""
        arguments = *self._shared_arguments, self._held(block), *given
        held, *rest = self._group.programs.run(
            program, self.variant, *arguments, options=self.options
        )
        index = block[0].row // self.options.block_size
        self._blocks[index], self._memory.parts, self._group.pool.draft_pages = held
        return rest

    def _by_place(self, block: RowBlock, values: ArrayLike) -> np.ndarray:
        """[G] with -1 for the rows that take no part."""
        placed = np.full(self.options.block_size, -1, np.int32)
        placed[[request.row % len(placed) for request in block]] = values
        return placed

    def _restrictions(self, block: RowBlock) -> Restrictions:
        restricted = [
            one for one in block if one.bias is not None or (one.constraint and one.is_bound)
        ]
        if not restricted and self._most_biases in self._unrestricted:
            return self._unrestricted[self._most_biases]
        size, vocab_size = self.options.block_size, self._group.vocab_size
        rows, bias = np.zeros(size, bool), empty_bias(size, self._most_biases)
        root_bits = constraints.masks([], [], None, size, vocab_size)
        for request in restricted:
            rows[place := request.row % size] = True
            write_bias(bias, place, request)
            root_bits[place] = constraints.masks([request], [1], None, 1, vocab_size)[0]
        restrictions = jax.device_put(Restrictions(rows, bias, root_bits))  # type: ignore[arg-type]
        if not restricted:
            self._unrestricted[self._most_biases] = restrictions
        return restrictions

    def _first_state(self, size: int) -> DrafterState:
        options, run = dataclasses.replace(self.options, block_size=size), self._group.programs.run
        arguments = (self.variant, size), *self._shared_arguments
        state, memory = run(draft_programs.first_state, *arguments, options=options)
        if self._memory.parts is None:
            self._memory.parts = memory
        return state

    def _held(self, block: RowBlock) -> HeldState:
        index = block[0].row // self.options.block_size
        if index not in self._blocks or self._memory.parts is None:
            self._blocks[index] = self._first_state(self.options.block_size)
        return HeldState(
            self._blocks[index], self._memory.parts or (), self._group.pool.draft_pages
        )

    def _catch_up(self, request: EngineRequest) -> None:
        group, pages, table = self._group, self._group.pool.pages, request.page_table
        salt, last_text = self._last
        kept = shared_length(last_text, request.token_ids) if salt == request.salt_digest else 0
        if group.pool.draft_pages and table:
            kept = max(pages.drafted_length(table), request.drafted)
            pages.note_drafted(table, request.length - 1)
        single = self._single.pop() if self._single else self._first_state(1)
        place = np.int32(request.row), np.int32(min(kept, request.length - 1))
        self._single = self._run(draft_programs.catch_up, [request], single, *place)
        self._last = request.salt_digest, request.token_ids
        request.drafted = request.length - 1


def _siblings_of(rows: np.ndarray, families: np.ndarray) -> np.ndarray:
    """[G, M] for each of `rows`, the next others whose latest request had the same prompt."""
    order = np.argsort(families, kind="stable")
    first, end = (
        np.searchsorted(families[order], families[rows], side) for side in ("left", "right")
    )
    rank, size = np.argsort(order)[rows] - first, end - first
    step = np.arange(1, _SIBLINGS + 1)[None]
    others = order[first[:, None] + (rank[:, None] + step) % size[:, None]]
    return np.where(step < size[:, None], others, -1).astype(np.int32)
