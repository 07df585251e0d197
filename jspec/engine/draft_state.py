"""The drafter's state for a group's rows, and the calls that change it."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from jspec._program import Argument
from jspec._types import DrafterState
from jspec.drafters.protocol import Memory, follows_rows
from jspec.engine import constraints, draft_programs
from jspec.engine.draft_programs import DraftOptions, Held
from jspec.engine.group import Group
from jspec.engine.prefixes import shared_length
from jspec.engine.request import EngineRequest
from jspec.engine.rows import RowSettings, empty_bias, write_bias
from jspec.engine.verify import Judged
from jspec.processors import Restrictions

_USUAL_BIASES = 32
_SIBLINGS = 7  # that a row searches, of those that are running

Block = Sequence[EngineRequest]  # those of a block's rows that take part in a step


@dataclasses.dataclass
class SharedMemory:
    """The drafter's own, such as `Recycle`'s table. Programs write over it, so it has one home."""

    parts: Memory | None = None


class DraftState:
    """A drafter that has a state for each row misses the plain steps, and catches up afterwards.

    Attributes:
        current: the requests whose text it has seen all of.
    """

    def __init__(
        self, group: Group, model: Argument, options: DraftOptions, memory: SharedMemory
    ) -> None:
        self._group, self._model, self.options, self._memory = group, model, options, memory
        self._blocks: dict[int, DrafterState] = {}
        self._unrestricted: dict[int, Restrictions] = {}
        self.current: set[EngineRequest] = set()
        self._single: list[DrafterState] = []  # a row's own state, once one has caught up
        self._last: tuple[int, np.ndarray] = 0, np.zeros(0, np.int32)  # that one's salt and text

    def catch_up(self, block: Block) -> None:
        for request in block:
            if request not in self.current and follows_rows(self._held(block).block):
                self._catch_up(request)
        self.current.update(block)

    def wait(self) -> None:
        jax.block_until_ready(self._single)

    def draft(self, block: Block, families: np.ndarray, wanted: int) -> Array:
        """Returns [G, N] path probabilities. `families` ([R]) tell each row's prompt."""
        group, size = self._group, self.options.block_size
        rows, siblings = np.full(size, -1, np.int32), np.full((size, _SIBLINGS), -1, np.int32)
        places = [request.row % size for request in block]
        rows[places] = [request.row for request in block]
        if self.options.is_automatic:
            siblings = _siblings_of(rows, families)
        processors = group.processors.replace(restrictions=self._restrictions(block))
        held, group.trees, path_probs = group.run(
            draft_programs.draft,
            self.variant,
            *(self._model, group.drafter, self._held(block), group.trees, group.pool.cache),
            *(group.pool.rows, self._settings, group.rule, processors),
            *(rows, siblings, np.int32(wanted)),
            options=self.options,
        )
        self._store(block, held)
        return path_probs

    def learn(
        self, block: Block, first: int, segments: np.ndarray, logits: Array, judged: Judged
    ) -> Array | None:
        """Its trees were the segments from `first` on. Returns [G] what a draft model has read."""
        group, size = self._group, self.options.block_size
        if not jax.tree.leaves(self._held(block)):
            return None
        own_segments = np.full(size, -1, np.int32)
        own_segments[[request.row % size for request in block]] = first + np.arange(len(block))
        held, fed = group.run(
            draft_programs.learn,
            self.variant,
            *(self._model, group.drafter, self._held(block), group.trees, group.pool.rows),
            *(self._settings, group.rule, segments, logits, judged, own_segments),
            options=self.options,
        )
        self._store(block, held)
        return fed

    @property
    def variant(self) -> object:
        return self.options, self._group.features.end_tokens, self._most_biases

    def hollow(self, group: Group, model: Argument) -> "DraftState":
        """As `Pool.hollow`. It starts with no state."""
        return DraftState(group, model, self.options, SharedMemory())

    @property
    def _settings(self) -> RowSettings:
        return self._group.settings.replace(bias=None)

    @property
    def _most_biases(self) -> int:
        """Under the default rule a bias that is left out costs only speed, and compiles nothing."""
        group = self._group
        return max(_USUAL_BIASES, group.features.biases * group.key.drafts_shape_output)

    def _restrictions(self, block: Block) -> Restrictions:
        restricted = [one for one in block if one.bias is not None or one.parser is not None]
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
        group, options = self._group, dataclasses.replace(self.options, block_size=size)
        arguments = self._model, group.drafter, group.pool.rows, self._settings
        state, memory = group.run(
            draft_programs.first_state, (self.variant, size), *arguments, options=options
        )
        if self._memory.parts is None:
            self._memory.parts = memory
        return state

    def _held(self, block: Block) -> Held:
        index = block[0].row // self.options.block_size
        if index not in self._blocks or self._memory.parts is None:
            self._blocks[index] = self._first_state(self.options.block_size)
        return Held(self._blocks[index], self._memory.parts or (), self._group.pool.draft_pages)

    def _store(self, block: Block, held: Held) -> None:
        index = block[0].row // self.options.block_size
        self._blocks[index], self._memory.parts, self._group.pool.draft_pages = held

    def _catch_up(self, request: EngineRequest) -> None:
        group, pages, table = self._group, self._group.pool.pages, request.page_table
        salt, last_text = self._last
        kept = shared_length(last_text, request.token_ids) * (salt == request.salt_digest)
        if group.pool.draft_pages and table:
            kept = max(pages.drafted_length(table), request.drafted)
            pages.note_drafted(table, request.length - 1)
        single = self._single.pop() if self._single else self._first_state(1)
        held, single = group.run(
            draft_programs.catch_up,
            self.variant,
            *(self._model, group.drafter, self._held([request]), single, group.pool.rows),
            *(self._settings, np.int32(request.row), np.int32(min(kept, request.length - 1))),
            options=self.options,
        )
        self._store([request], held)
        self._single, self._last = [single], (request.salt_digest, request.token_ids)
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
