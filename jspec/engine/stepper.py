"""The programs that make up a step of each shape, and the move to fewer rows."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jspec import _program
from jspec.decode import State
from jspec.decode.proposal import Proposal
from jspec.decode.start import require_room
from jspec.drafters.combined import members
from jspec.engine import buckets, constraints, programs, sizing
from jspec.engine.compiler import Program, shape_of
from jspec.engine.programs import Report
from jspec.engine.rows import Sample
from jspec.engine.setup import Setup
from jspec.engine.sizing import Shape
from jspec.models.observed import only_notes
from jspec.models.protocol import can_branch
from jspec.processors import Processors

Rows = Sequence[Sample | None]


class Stepper:
    """Drafting is a program of its own, so that one serves every size when the tuner chooses.

    Attributes:
        row_counts: those that the batch may pass through, in falling order.
    """

    def __init__(self, setup: Setup, state: State, sibling_width: int) -> None:
        self._setup, self._kit, self._sibling_width = setup, setup.kit, sibling_width
        self._example = jax.tree.map(shape_of, state)
        self.row_counts = self._row_counts() if setup.is_tuned else [setup.rows]

    def sizes(self, rows: int) -> Sequence[int]:
        setup = self._setup
        if setup.speculation and setup.speculation.scheduler:
            return sizing.SCHEDULED_SIZES
        if setup.is_tuned:
            return sizing.sizes_for(rows, setup.nodes)
        return [sizing.nearly_free(rows, setup.nodes).nodes if setup.is_automatic else setup.nodes]

    def shapes(self, least: int, rows: int) -> tuple[list[Shape], list[Shape], list[Shape]]:
        """Those of `least` to `rows` rows that are ready, being compiled, and not yet ordered."""
        ready, ordered, missing = [], [], []
        for count in (count for count in self.row_counts if least <= count <= rows):
            for shape in (Shape(count, nodes) for nodes in self.sizes(count)):
                needed = self._needed(shape, rows)
                if None in needed:
                    missing.append(shape)
                elif all(program and program.ready for program in needed):
                    ready.append(shape)
                else:
                    ordered.append(shape)
        return ready, ordered, missing

    def order(self, shape: Shape, rows: int) -> None:
        for before, after in zip(self.row_counts, self.row_counts[1:], strict=False):
            if shape.rows < before <= rows:
                arguments = self._selection(self._example_of(before), np.zeros(after, np.int32))
                self._kit.order(programs.select_rows, before, *arguments)
        state, proposal, nobody = self._example_of(shape.rows), None, [None] * shape.rows
        if shape.nodes > 1:
            siblings = np.zeros((shape.rows, self._sibling_width), np.int32)
            _, proposal = self._draft(self._kit.order, shape, state, nobody, siblings).results
        self._step(self._kit.order, shape, state, nobody, proposal)

    def can_draft(self, shape: Shape) -> bool:
        program = self._kit.find(programs.draft, self._draft_variant(shape))
        return program is not None and program.ready

    def draft(
        self, shape: Shape, state: State, samples: Rows, siblings: np.ndarray | None
    ) -> tuple[State, Proposal]:
        setup = self._setup
        drafter_state, proposal = self._draft(self._kit.run, shape, state, samples, siblings)
        # Other rules may need the tree as it was drawn. Its forbidden drafts are merely rejected.
        if setup.is_constrained and setup.is_coupled:
            source = len(members(setup.drafter))
            proposal = constraints.fitted(proposal, samples, source, can_branch(setup.model))
        return state.replace(drafter_state=drafter_state), proposal

    def step(
        self, shape: Shape, state: State, samples: Rows, proposal: Proposal | None
    ) -> tuple[State, Report]:
        return self._step(
            self._kit.run, shape, state, samples, proposal if shape.nodes > 1 else None
        )

    def with_fewer_rows(self, state: State, rows: int, kept: Sequence[int]) -> tuple[Any, Any]:
        """The cache and the drafter's state, from `rows` to the next count down."""
        arguments = self._selection(state, np.array(kept, np.int32))
        return self._kit.run(programs.select_rows, rows, *arguments)

    def _needed(self, shape: Shape, rows: int) -> list[Program | None]:
        """For a batch of `rows` to take a step of `shape`; None for each that isn't ordered."""
        needs: list[tuple[Callable[..., Any], Hashable]] = [(programs.step, shape)]
        needs += [(programs.draft, self._draft_variant(shape))] * (shape.nodes > 1)
        needs += [(programs.select_rows, n) for n in self.row_counts if shape.rows < n <= rows]
        return [self._kit.find(*need) for need in needs]

    def _draft_variant(self, shape: Shape) -> tuple[int, int, int]:
        """Rows, nodes, and the siblings' tokens. Other drafters may rely on an exact size."""
        shared = self._setup.is_automatic
        return (
            shape.rows,
            max(self.sizes(shape.rows)) if shared else shape.nodes,
            self._sibling_width,
        )

    def _draft(
        self,
        do: Callable[..., Any],
        shape: Shape,
        state: State,
        samples: Rows,
        siblings: np.ndarray | None,
    ) -> Any:
        setup, variant = self._setup, self._draft_variant(shape)
        return do(
            programs.draft,
            variant,
            *(setup.target, state.replace(cache=only_notes(state.cache), drafter_state=None)),
            *(setup.split_drafter, state.drafter_state, setup.rule),
            self._processors(samples, None, 1),
            np.int32(shape.nodes) if setup.is_automatic else None,
            siblings if self._sibling_width else None,
            options=setup.options(variant[1]),
        )

    def _step(
        self,
        do: Callable[..., Any],
        shape: Shape,
        state: State,
        samples: Rows,
        proposal: Proposal | None,
    ) -> Any:
        setup = self._setup
        drafter = setup.split_drafter if shape.nodes > 1 else None
        processors = self._processors(samples, proposal, shape.nodes)
        arguments = setup.target, state, drafter, setup.rule, processors, proposal
        return do(programs.step, shape, *arguments, options=setup.options(shape.nodes))

    def _processors(self, samples: Rows, proposal: Proposal | None, nodes: int) -> Processors:
        setup, processors = self._setup, self._setup.processors(samples)
        if not setup.is_constrained:
            return processors
        return processors.then(constraints.masks(samples, proposal, nodes, setup.model.vocab_size))

    def _selection(self, state: State, rows: np.ndarray) -> tuple[Any, ...]:
        setup = self._setup
        return setup.target, state.cache, setup.split_drafter, state.drafter_state, rows

    def _example_of(self, rows: int) -> State:
        """The shapes of the state at that many rows."""
        if rows == self._setup.rows:
            return self._example
        selection = self._selection(self._example, np.zeros(rows, np.int32))
        cache, drafter_state = jax.tree.map(
            lambda new, old: new.update(sharding=old.sharding),
            _program.shapes_of(programs.select_rows, *selection),
            (self._example.cache, self._example.drafter_state),
        )
        return self._setup.text([None] * rows).replace(cache=cache, drafter_state=drafter_state)

    def _row_counts(self) -> list[int]:
        setup = self._setup
        fewer = {
            buckets.rows_for(setup.model, 2**n, setup.rows) for n in range(setup.rows.bit_length())
        }
        # It takes room for both batches, and a model and a drafter whose rows can be found.
        with contextlib.suppress(MemoryError, NotImplementedError):
            if fewer := fewer - {setup.rows}:
                require_room(setup.model, setup.drafter, setup.rows + max(fewer), setup.slots, "")
                self._example_of(max(fewer))
            return [setup.rows, *sorted(fewer, reverse=True)]
        return [setup.rows]
