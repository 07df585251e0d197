"""The programs that make up a step of each shape: which are compiled, and their arguments."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jspec import _program
from jspec._types import PyTree
from jspec.decode import State
from jspec.decode.logprobs import KINDS, PER_ROW
from jspec.decode.proposal import Proposal
from jspec.decode.stepping import StepOptions
from jspec.drafters.combined import members
from jspec.drafters.protocol import follows_rows, reads_cache
from jspec.engine import constraints, programs, tuner
from jspec.engine.batch_spec import BatchSpec
from jspec.engine.compile import Program, shape_of
from jspec.engine.estimates import Shape
from jspec.engine.page_tables import PageTables
from jspec.engine.request import Features, Rows, occupied
from jspec.models.observed import only_notes
from jspec.models.protocol import can_branch
from jspec.processors import LogitBias, Processors
from jspec.tree import NO_TOKEN


@dataclasses.dataclass(frozen=True)
class StepPrograms:
    """Drafting is a program of its own, so that one serves every size that the tuner may choose.

    Attributes:
        sibling_width: the tokens of its siblings' text that each row searches for drafts.
    """

    spec: BatchSpec
    is_tuned: bool
    features: Features
    sibling_width: int

    def replace(self, features: Features, sibling_width: int) -> "StepPrograms":
        return StepPrograms(self.spec, self.is_tuned, features, sibling_width)

    def sizes(self, rows: int) -> Sequence[int]:
        """The numbers of nodes that a step may have."""
        spec = self.spec
        if spec.speculation and spec.speculation.scheduler:
            return tuner.SCHEDULED_SIZES
        if self.is_tuned:
            return tuner.sizes_for(rows, spec.nodes)
        return [tuner.nearly_free(rows, spec.nodes).nodes if spec.is_automatic else spec.nodes]

    def by_readiness(self, least: int, rows: int) -> tuple[list[Shape], list[Shape], list[Shape]]:
        """The shapes of `least` to `rows` rows that are ready, being compiled, and missing."""
        ready, compiling, missing = [], [], []
        for count in (count for count in self.spec.row_counts if least <= count <= rows):
            for shape in (Shape(count, nodes) for nodes in self.sizes(count)):
                needed = self._needed(shape, rows)
                if None in needed:
                    missing.append(shape)
                elif all(program and program.is_ready for program in needed):
                    ready.append(shape)
                else:
                    compiling.append(shape)
        return ready, compiling, missing

    def has_step(self, rows: int) -> bool:
        """Whether a step of any tree size is compiled or compiling."""
        variants = (self.step_variant(Shape(rows, nodes)) for nodes in self.sizes(rows))
        return any(self.spec.programs.find(programs.step, variant) for variant in variants)

    def can_draft(self, shape: Shape) -> bool:
        program = self.spec.programs.find(programs.draft, self.draft_variant(shape))
        return program is not None and program.is_ready

    def precompile(self, shape: Shape, example: State) -> list[Program]:
        """Starts compiling what a batch like `example` needs to take a step of `shape`."""
        for _, after in self.spec.moves(len(example.finish), shape.rows):
            example = self.precompile_move(example, after)
        bound = RowSteps(
            self,
            [None] * shape.rows,
            self.spec.tables.blank(shape.rows),
            self.spec.programs.precompile,
        )
        compiling, proposal = [], None
        if shape.nodes > 1:
            corpus = np.zeros((shape.rows, self.sibling_width), np.int32)
            compiling.append(bound.call_draft(shape, example, corpus))
            _, proposal = compiling[0].results
        return [*compiling, bound.step(shape, example, proposal)]

    def precompile_in_background(self, shape: Shape, example: State) -> None:
        """Tracing takes as long as compiling, and steps don't wait for either."""

        frozen = dataclasses.replace(self, spec=self.spec.frozen())

        def precompile() -> None:
            with self.spec.key.jax_settings.applied():
                frozen.precompile(shape, example)

        self.spec.programs.compiler.in_background(f"step({shape})", precompile)

    def precompile_move(self, example: State, rows: int) -> State:
        """Returns the shapes of the state after it."""
        spec, kept, variant = self.spec, np.zeros(rows, np.int32), (len(example.finish), rows)

        def moved(function: Callable[..., PyTree], owner: PyTree, arrays: PyTree) -> PyTree:
            spec.programs.precompile(function, variant, owner, arrays, kept)
            shapes = _program.shapes_of(function, owner, arrays, kept)
            return jax.tree.map(lambda new, old: new.update(sharding=old.sharding), shapes, arrays)

        tables, cache, own = spec.tables, example.cache, example.drafter_state
        if spec.is_paged:  # only a recurrent state has rows
            cache = tables.map(
                lambda x, kind: x.update(shape=(rows, *x.shape[1:])) if kind is None else x, cache
            )
        else:
            cache = moved(programs.select_rows, spec.target_argument, cache)
        if follows_rows(own):
            pages = None if tables.draft is None else tables.draft_progress(own).cache
            own = tables.with_draft_progress(own, cache=None)
            own = moved(programs.select_drafter_rows, spec.drafter_argument, own)
            own = tables.with_draft_progress(own, cache=pages)
        text = jax.tree.map(shape_of, spec.text_of([None] * rows))
        return text.replace(cache=cache, drafter_state=own)

    def for_rows(self, rows: Rows, tables: PageTables) -> "RowSteps":
        return RowSteps(self, rows, tables, self.spec.programs.run)

    def step_variant(self, shape: Shape) -> Hashable:
        return shape, self.features

    def draft_variant(self, shape: Shape) -> Hashable:
        features = self.features
        return self.drafted(shape), self.sibling_width, features.biases, features.grammar

    def drafted(self, shape: Shape) -> Shape:
        """A user's own drafter may rely on an exact size."""
        return Shape(shape.rows, max(self.sizes(shape.rows))) if self.spec.is_automatic else shape

    def _needed(self, shape: Shape, rows: int) -> list[Program | None]:
        """The programs that take `rows` to a step of `shape`; None for each not yet begun."""
        needs: list[tuple[Callable[..., PyTree], Hashable]] = [
            (programs.step, self.step_variant(shape))
        ]
        needs += [(programs.draft, self.draft_variant(shape))] * (shape.nodes > 1)
        if not self.spec.is_paged:
            needs += [(programs.select_rows, move) for move in self.spec.moves(rows, shape.rows)]
        return [self.spec.programs.find(*need) for need in needs]


class RowSteps:
    """Hands a step's programs the settings of these rows. `do` runs or precompiles."""

    def __init__(
        self, steps: StepPrograms, rows: Rows, tables: PageTables, do: Callable[..., PyTree]
    ) -> None:
        self._tables = tables
        self._steps, self._spec, self._rows, self._do = steps, steps.spec, rows, do
        self._processors, features = self._spec.processors, steps.features
        if features.biases:
            biases = [request.bias if request else None for request in rows]
            self._processors = self._processors.then(_joined(biases, features.biases))
        self._logprob_kinds = None
        if features.logprobs == PER_ROW:
            self._logprob_kinds = np.zeros(len(rows), np.int32)
            for row, request in occupied(rows):
                self._logprob_kinds[row] = KINDS.index(request.logprobs)

    def draft(
        self, shape: Shape, state: State, corpus: np.ndarray | None
    ) -> tuple[State, Proposal]:
        spec = self._spec
        drafter_state, proposal = self.call_draft(shape, state, corpus)
        # Other rules may need the tree as it was drawn. Its forbidden drafts are merely rejected.
        if constraints.apply_to(self._rows) and not spec.key.drafts_shape_output:
            source = len(members(spec.drafter))
            proposal = constraints.fitted(proposal, self._rows, source, can_branch(spec.model))
        return state.replace(drafter_state=drafter_state), proposal

    def call_draft(self, shape: Shape, state: State, corpus: np.ndarray | None) -> Any:
        spec, steps = self._spec, self._steps
        cache = state.cache if reads_cache(spec.drafter) else only_notes(state.cache)
        return self._do(
            programs.draft,
            steps.draft_variant(shape),
            spec.target_argument,
            state.replace(cache=cache, drafter_state=None),
            spec.drafter_argument,
            state.drafter_state,
            self._tables,
            spec.rule_argument,
            self._processors_for(None, 1),
            np.int32(shape.nodes) if spec.is_automatic else None,
            corpus if steps.sibling_width else None,
            options=StepOptions(steps.drafted(shape).nodes, spec.backend, "raw"),
        )

    def step(self, shape: Shape, state: State, proposal: Proposal | None) -> Any:
        """Returns the next state and a `Report`."""
        spec, features, has_drafts = self._spec, self._steps.features, shape.nodes > 1
        proposal = proposal if has_drafts else None
        return self._do(
            programs.step,
            self._steps.step_variant(shape),
            spec.target_argument,
            state,
            self._tables,
            spec.drafter_argument if has_drafts else None,
            spec.rule_argument,
            self._processors_for(proposal, shape.nodes),
            proposal,
            self._logprob_kinds,
            options=StepOptions(
                shape.nodes, spec.backend, features.logprobs, features.top_logprobs
            ),
        )

    def _processors_for(self, proposal: Proposal | None, nodes: int) -> Processors:
        if not self._steps.features.grammar:
            return self._processors
        masks = constraints.masks(self._rows, proposal, nodes, self._spec.model.vocab_size)
        return self._processors.then(masks)


def _joined(biases: Sequence[LogitBias | None], width: int) -> LogitBias:
    """One for a batch, from those of its rows."""
    ids = np.full((len(biases), width), NO_TOKEN, np.int32)
    values = np.zeros(ids.shape, np.float32)
    for row, own in enumerate(biases):
        if own is not None:
            ids[row, : own.ids.size], values[row, : own.ids.size] = own.ids[0], own.biases[0]
    return LogitBias({}).replace(ids=ids, biases=values)
