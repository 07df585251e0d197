"""Decodes a batch's rows, a run of steps at a time, in the shape that a sizer chooses."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from jspec import _device, _memory
from jspec.decode import State
from jspec.engine import constraints, estimates, programs, tuner
from jspec.engine.batch_spec import BatchSpec
from jspec.engine.compile import ProgramCache, shape_of
from jspec.engine.decode_run import DecodeRun, outputs_of
from jspec.engine.draft_state import Drafting, DraftState, sibling_corpus, sibling_width
from jspec.engine.estimates import Shape
from jspec.engine.kv_cache import KVCache
from jspec.engine.paged_cache import PagedCache
from jspec.engine.request import EngineRequest, Features, occupied
from jspec.engine.runner import LaunchedRun, Output, Runner
from jspec.engine.scheduler import Batch
from jspec.engine.speculation import GRAMMAR, drafter_names
from jspec.engine.step_programs import StepPrograms
from jspec.engine.tuner import Candidates, Choice, Sizer
from jspec.models.protocol import has_low_precision

# Steps are queued for this long at once, so that the device seldom waits for the host.
_RUN_SECONDS = 0.04
_MOST_STEPS = 16
_LONG_JOB = 2048  # steps
_SHRINK_PATIENCE = 6  # times as long as it took to grow, so that it doesn't thrash


class DecodeRunner(Runner):
    def __init__(self, spec: BatchSpec, batch: Batch, kv_cache: KVCache, drafting: Drafting):
        super().__init__(spec, batch, kv_cache)
        self._drafting = drafting
        # What the drafter learned earlier may shape only the speed, never the output.
        self._remembers = spec.models.remembers and not spec.key.drafts_shape_output
        self._draft_state = DraftState(
            spec, self._cache, drafting.memory if self._remembers else ()
        )
        self._may_follow_clock = _may_follow_clock(spec)
        wants_tuning = spec.speculation.tune if spec.speculation else spec.models.tune
        self._is_tuned = self._may_follow_clock and wants_tuning
        self._sizer = self._new_sizer()
        self._steps = StepPrograms(spec, self._is_tuned, Features(), 0)
        self._sources = [*drafter_names(spec.drafter), GRAMMAR]
        self._text: State | None = None  # on the device, until a row gets another request
        self._step_seconds = math.inf
        self._grow_seconds = self._crowded_at = 0.0
        self._awaited: tuple[Features, int] | None = (
            None  # the step for held requests, and its rows
        )

    def assign_rows(self) -> None:
        """Newcomers that need another step are held until it is compiled, and the others go on."""
        current, running = self._steps, self._batch.running
        self._held = set()
        if self._may_follow_clock and any(self._active) and current.has_step(len(self._rows)):
            covered = current.features
            self._held = {
                one for one in self._batch.prefilling if covered | one.features != covered
            }
        super().assign_rows()
        if self._held:
            steps = current.replace(_features_of(running), self._steps.sibling_width)
            rows = len(self._rows)
            is_ready = bool(steps.by_readiness(rows, rows)[0])
            if not is_ready and self._awaited != (steps.features, rows):
                self._awaited = steps.features, rows
                steps.precompile_in_background(self._first_shapes(steps)[-1], self._example())
            # If nothing is compiling, that has failed, and the next step will say why.
            if is_ready or not self._programs.compiler.compiling:
                self._held, self._awaited = set(), None

    def launch(self) -> LaunchedRun:
        self._fit_features()
        self._look_for_siblings()
        candidates = self._candidates()
        choice = self._sizer.choose(candidates)
        self._move(choice.shape.rows)
        woke = self._clock()
        self._draft_state.set_drafting(choice.shape.nodes > 1, self._active)
        began, first_runs = self._clock(), self._programs.first_runs
        is_disturbed = bool(self._programs.compiler.compiling) or choice.compile is not None
        run = DecodeRun(choice.shape, self._clock, self._record, began, began - woke, is_disturbed)
        self._queue_steps(run, choice, candidates)
        run.is_disturbed |= self._programs.first_runs > first_runs
        if choice.compile is not None:
            self._steps.precompile_in_background(choice.compile, self._example())
        self._drafting.note_run(self._why_plain(run.shape, candidates))
        return run

    def release(self, request: EngineRequest) -> None:
        if request.is_prefilled:
            self._draft_state.release(self._rows.index(request), request)
            self._text = None
        super().release(request)

    def close(self) -> None:
        super().close()
        if self._remembers:
            self._drafting.memory = self._draft_state.memory
        self._draft_state.close()
        self._text = None

    def warm_up(self, example: EngineRequest, count: int) -> None:
        """Compiles and times all that up to `count` such requests could need."""
        top = self._rows_for(min(count, self.capacity(count)))
        counts = [rows for rows in self._spec.row_counts if rows <= top]
        if isinstance(self._cache, PagedCache):
            self._cache.expect_warmup(top)
        widths = {0, sibling_width(self._spec)} if count > 1 else {0}
        variants = [self._steps.replace(example.features, width) for width in sorted(widths)]

        def each_size() -> Iterator[list[Shape]]:
            """Smaller batches get only the likeliest trees, or there would be too many programs."""
            for rows in counts:
                self._rows = [None] * rows
                self._allocate()
                shapes = [Shape(rows, nodes) for nodes in self._steps.sizes(rows)]
                likeliest = 1, max(tuner.nearly_free(rows, self._spec.nodes).nodes, 2)
                is_trimmed = self._is_tuned and rows < top
                yield [shape for shape in shapes if shape.nodes in likeliest or not is_trimmed]

        for shapes in each_size():
            rows, state = len(self._rows), self._example()
            for steps in variants:
                for shape in shapes:
                    steps.precompile(shape, state)
            if self._can_move(rows):
                for _, after in self._spec.moves(rows, top)[:1] + self._spec.moves(rows, 1)[:1]:
                    self._steps.precompile_move(state, after)
            self._cache.warm_up(shares_passes=rows == top)
            self._draft_state.warm_up(may_sleep=self._is_tuned)
        self._programs.wait_for_all()
        self._steps = variants[0]
        for shapes in each_size():
            for shape in shapes:
                self._sizer.calibrate(shape, self._time(shape))
        self._programs.mark_warm(top)

    @property
    def _programs(self) -> ProgramCache:
        return self._spec.programs

    @property
    def _tokens_a_step(self) -> int:
        return min(self._spec.nodes, getattr(self._spec.drafter, "depth", 0) + 1)

    # Rows

    def _start(self, row: int) -> None:
        self._text = None
        self._step_seconds = math.inf  # so that its first token is timed, and shown at once
        self._draft_state.admit(self._active, row)

    def _rows_for(self, requests: int) -> int:
        """A batch that is somewhat larger will do, if only that one has been compiled."""
        least = super()._rows_for(requests)
        most = max(2 * least, _device.plan().free_tokens) if self._is_tuned else least
        counts = (count for count in self._spec.row_counts if least <= count <= most)
        steps = self._steps.replace(self._wanted_features(), 0)
        return next((n for n in counts if steps.has_step(n) and self._has_room_for(n)), least)

    def _grow(self, rows: int) -> None:
        began, was_running = self._clock(), any(self._active)
        self._steps = self._steps.replace(
            self._steps.features, sibling_width(self._spec) * self._batch.siblings.exist
        )
        super()._grow(rows)
        if was_running:
            self._cache.wait()
            self._grow_seconds = self._clock() - began
        # Begun now, so that the step compiles during prefill.
        self._fit_features()
        shapes = self._steps.by_readiness(rows, rows)[0] or self._precompile_first_shapes()
        if not any(self._active):
            self._draft_state.is_drafting = self._sizer.expects_drafts(shapes)

    def _allocate(self) -> None:
        super()._allocate()
        self._draft_state.allocate(len(self._rows))
        self._text = None

    def _can_move(self, rows: int) -> bool:
        return self._draft_state.can_move_rows and super()._can_move(rows)

    def _move_rows(self, kept: Sequence[int]) -> None:
        super()._move_rows(kept)
        self._draft_state.move_rows(kept)
        self._cache.wait()
        self._text = None

    def _fewest_rows(self) -> int:
        """The fewest rows that the batch may shrink to now."""
        rows, least = len(self._rows), super()._rows_for(len(self._batch.running))
        if least == rows or self._batch.waiting or self._batch.prefilling:
            self._crowded_at = self._clock()
            return rows
        has_settled = self._clock() >= self._crowded_at + _SHRINK_PATIENCE * self._grow_seconds
        return least if self._is_tuned and has_settled and self._can_move(rows // 2) else rows

    # The choice of shape

    def _new_sizer(self) -> Sizer:
        speculation = self._spec.speculation
        if self._is_tuned:
            self._drafting.tuner.begin_job()
            return self._drafting.tuner
        if speculation and speculation.scheduler:
            return tuner.Scheduled()
        return Sizer()

    def _wanted_features(self) -> Features:
        return _features_of(one for one in self._batch.running if one not in self._held)

    def _fit_features(self) -> None:
        """Features that nobody needs any more stay, until there are programs without them."""
        current, wanted = self._steps, self._wanted_features()
        if wanted != current.features:
            fitted, rows = current.replace(wanted, current.sibling_width), len(self._rows)
            is_enough = (current.features | wanted) == current.features and current.has_step(rows)
            self._steps = current if is_enough and not fitted.has_step(rows) else fitted

    def _look_for_siblings(self) -> None:
        """Samples that join a running batch draft from each other only if no compile is needed."""
        if self._is_tuned and self._batch.siblings.exist and not self._steps.sibling_width:
            searching = self._steps.replace(self._steps.features, sibling_width(self._spec))
            if searching.can_draft(Shape(len(self._rows), 2)):
                self._steps = searching

    def _precompile_first_shapes(self) -> list[Shape]:
        """The first of them is waited for."""
        for shape in (shapes := self._first_shapes(self._steps)):
            self._steps.precompile(shape, self._example())
        return shapes

    def _first_shapes(self, steps: StepPrograms) -> list[Shape]:
        rows, speculation = len(self._rows), self._spec.speculation
        if speculation and speculation.scheduler and speculation.k:
            return [tuner.holding(rows, speculation.k)]
        if not self._is_tuned:
            return [Shape(rows, steps.sizes(rows)[0])]
        # A grammar forces some text, which is as good as a draft.
        if (
            self._draft_state.is_free
            and not steps.features.grammar
            and self._is_too_short_for_drafts()
        ):
            return [Shape(rows, 1)]
        # A long job will want plain steps to compare with, and begins with them.
        plain = [Shape(rows, 1)] * (self._steps_left() >= _LONG_JOB)
        return [*plain, tuner.nearly_free(rows, self._spec.nodes)]

    def _is_too_short_for_drafts(self) -> bool:
        prompts = [request.text for request in self._batch.running]
        model_bytes = _memory.size_of(self._spec.target_argument)
        return estimates.too_short_for_drafts(model_bytes, prompts)

    def _candidates(self) -> Candidates:
        rows, least = len(self._rows), self._fewest_rows()
        ready, compiling, missing = self._steps.by_readiness(least, rows)
        if not ready:
            first = self._steps.precompile(self._precompile_first_shapes()[0], self._example())
            self._programs.compiler.wait(first)
            ready, compiling, missing = self._steps.by_readiness(least, rows)
        is_busy = bool(compiling or self._programs.compiler.compiling)
        return Candidates(
            rows=rows,
            ready=ready,
            missing=[] if self._programs.is_warm(rows) else missing,
            compile_seconds=math.inf if is_busy else self._programs.seconds_for(programs.step),
            steps_left=self._steps_left(),
            resume_seconds=self._draft_state.resume_seconds(self._active),
            longest_chain=self._draft_state.longest_chain(self._active),
        )

    def _steps_left(self) -> float:
        in_rows = [request.budget - request.emitted for request in self._batch.running]
        return max(in_rows, default=0) + self._batch.waiting.budget / len(self._rows)

    def _why_plain(self, shape: Shape, candidates: Candidates) -> str | None:
        if shape.nodes > 1:
            return None
        if self._spec.drafter is None:
            return "the LLM has no drafter"
        if not self._is_tuned:
            return f"{shape.rows} rows leave the device no room for drafts"
        if any(one.rows == shape.rows and one.nodes > 1 for one in candidates.ready):
            return f"plain steps have been faster at a batch size of {shape.rows}"
        return "drafts have not yet promised to repay their compiling; warmup compiles them"

    # Steps

    def _state(self) -> State:
        text = self._text or self._spec.text_of(self._active)
        return text.replace(cache=self._cache.arrays, drafter_state=self._draft_state.state)

    def _example(self) -> State:
        return jax.tree.map(shape_of, self._state())

    def _keep(self, state: State) -> None:
        self._cache.arrays, self._draft_state.state = state.cache, state.drafter_state
        self._text = state.replace(cache=None, drafter_state=None)

    def _queue_steps(self, run: DecodeRun, choice: Choice, candidates: Candidates) -> None:
        steps, rows, is_free = self._steps, self._active, self._draft_state.is_free
        count, state = self._run_length(choice.shape, candidates), self._state()
        # When steps are slow, it costs nothing to look at each draft before choosing its size.
        looks = count == 1 and self._is_tuned
        revises = looks and not choice.firm and self._spec.is_automatic
        can_draft = steps.can_draft(choice.shape)
        drafts = choice.shape.nodes > 1 or (revises and can_draft and is_free)
        corpus = sibling_corpus(self._batch.siblings, rows, steps.sibling_width * drafts)
        bound = steps.for_rows(rows, self._cache.tables(rows))
        for _ in range(count):
            proposal = None
            if drafts:
                state, proposal = bound.draft(choice.shape, state, corpus)
                run.path_probs.append(proposal.path_probs)
            if drafts and looks:
                path_probs = np.asarray(run.path_probs[0])[list(dict(occupied(rows)))]
                run.draft_seconds = run.clock() - run.began
                if revises:
                    # A drafter with a state must learn what became of its draft.
                    sizes = [one for one in candidates.ready if one.nodes > 1 or is_free]
                    sizes = [one for one in sizes if one.rows == len(rows)]
                    run.shape = self._sizer.revise(sizes, path_probs.mean(0))
            state, report = bound.step(run.shape, state, proposal)
            run.reports.append(report)
        jax.copy_to_host_async((run.reports, run.path_probs))
        if is_free and self._is_tuned and not can_draft:
            texts = [request.text for _, request in occupied(rows)]
            run.guess = estimates.copy_path_probs(texts, self._spec.nodes)
        self._keep(state)

    def _run_length(self, shape: Shape, candidates: Candidates) -> int:
        needs_host = constraints.apply_to(self._rows) or isinstance(self._sizer, tuner.Scheduled)
        steps = int(min(_RUN_SECONDS / self._step_seconds, candidates.steps_left, _MOST_STEPS))
        if steps <= 1 or needs_host or not self._may_follow_clock:
            return 1
        tokens = steps * min(shape.nodes, self._tokens_a_step)
        return steps if self._cache.try_to_reserve(tokens) else 1

    def _record(self, run: DecodeRun, seconds: float) -> Iterator[Output]:
        rows, now = self._active, self._clock()
        self._step_seconds = max(seconds / len(run.reports), 1e-9)
        waited, self._waited = self._waited, self._programs.compiler.waited
        for request in self._batch.running:
            request.timings.compile_seconds += self._waited - waited
        for _, request in occupied(rows):
            request.timings.decode_seconds += run.resume_seconds + seconds
            if not request.emitted:
                request.timings.time_to_first_token = now - (request.began_at or now)
        if self._is_tuned:
            self._sizer.record(run.summary(seconds))
        for report in run.reports:
            yield from outputs_of(report, rows, self._sources, self._spec.models.version)
        if run.shape.nodes > 1:
            self._draft_state.has_seen(rows)

    def _time(self, shape: Shape) -> float:
        """Takes two steps on empty rows: a program's first run is slow, and the second is timed."""
        bound = self._steps.for_rows(self._rows, self._cache.tables(self._rows))
        state, proposal = self._state(), None
        for _ in range(2):
            if shape.nodes > 1:
                state, proposal = jax.block_until_ready(bound.draft(shape, state, None))
            began = self._clock()
            state, _ = jax.block_until_ready(bound.step(shape, state, proposal))
        self._keep(state)
        return self._clock() - began


def _features_of(requests: Iterable[EngineRequest]) -> Features:
    each = {request.features for request in requests}
    return functools.reduce(Features.__or__, each or [Features()])


def _may_follow_clock(spec: BatchSpec) -> bool:
    """Whether timings may choose the shapes: if tuning is on, or if they can't change a token.

    Processes have different clocks, and must all run the same programs.
    """
    is_exact = not (spec.key.drafts_shape_output or has_low_precision(spec.models.target))
    wants_tuning = bool(spec.speculation and spec.speculation.tune)
    return jax.process_count() == 1 and (is_exact or wants_tuning)
