"""Takes steps on a batch's rows, a few at a time, in the shape that a sizer chooses."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jspec.decode import State
from jspec.engine import programs, repeats, sizing
from jspec.engine.drafting import Drafting
from jspec.engine.programs import Report
from jspec.engine.rows import Sample, charge_first_tokens, deal, occupied
from jspec.engine.setup import Setup
from jspec.engine.siblings import Siblings
from jspec.engine.sizing import Choice, Run, Shape, Situation, Sizer
from jspec.engine.stepper import Stepper
from jspec.engine.tuner import Tuner

# Steps are queued for this long at once, so that the device seldom waits for the host.
_RUN_SECONDS = 0.04
_MOST_STEPS = 16
_LONG_JOB = 2048  # steps


@dataclasses.dataclass
class Flight:
    """A run that the device is working on."""

    shape: Shape
    clock: Callable[[], float]
    began: float
    wake_seconds: float
    is_disturbed: bool  # by compiling, a program's first run or the caller, and so not worth timing
    reports: list[Report] = dataclasses.field(default_factory=list)
    chances: list[jax.Array] = dataclasses.field(default_factory=list)
    guess: np.ndarray | None = None  # of the chances, while there is no program to draft with
    draft_seconds: float = 0.0
    away_seconds: float = 0.0

    @contextlib.contextmanager
    def away(self) -> Iterator[None]:
        """For work that the caller does meanwhile."""
        left = self.clock()
        yield
        self.away_seconds = self.clock() - left

    def finish(self) -> float:
        """Waits for the reports. Returns the seconds that the device took."""
        was_idle = self.reports[-1].finish.is_ready()  # type: ignore[attr-defined]
        self.reports = jax.device_get(self.reports)
        seconds = self.clock() - self.began
        if was_idle and self.away_seconds > seconds / 4:
            self.is_disturbed = True
            return seconds - self.away_seconds
        return seconds

    def summary(self, seconds: float) -> Run:
        steps, active = len(self.reports), np.stack([one.emitted > 0 for one in self.reports])
        paths, count = np.stack([one.path for one in self.reports])[active], max(active.sum(), 1)
        hits = np.bincount(paths[paths >= 0], minlength=self.shape.nodes) / count
        chances = np.stack(self.chances)[active].sum(0) / count if self.chances else self.guess
        step = None if self.is_disturbed else (seconds - self.draft_seconds) / steps
        return Run(self.shape, steps, hits, chances, step, self.draft_seconds, self.wake_seconds)


class Runner:
    """Owns what is on the device between runs.

    Attributes:
        samples: one or None for each row. The rows get fewer once no sample is left to seat.
        cache: the target's.
    """

    def __init__(
        self,
        setup: Setup,
        cache: Any,
        drafting: Drafting,
        siblings: Siblings,
        tuner: Tuner,
        waited: float,
    ) -> None:
        """`waited` is how long the compiler had held things up before this batch."""
        self._setup, self._kit, self._siblings, self._waited = setup, setup.kit, siblings, waited
        self.samples: list[Sample | None] = [None] * setup.rows
        self.cache, self.drafting = cache, drafting
        self._text: State | None = None  # on the device, until a row changes hands
        self._step_seconds = math.inf
        self._tokens_waiting = setup.work.samples * sum(job.budget for job in setup.work.jobs)
        self.stepper = Stepper(setup, self._state(), siblings.width)
        self._sizer, first = self._first_choices(tuner)
        ready, _, _ = self.stepper.shapes(setup.rows, setup.rows)
        for shape in () if ready else first:
            self.stepper.order(shape, setup.rows)
        drafting.is_awake = self._sizer.expects_drafts(ready or first)

    def seat(self, row: int, sample: Sample | None) -> None:
        self.samples[row], self._text = sample, None
        if sample is not None:
            self._tokens_waiting -= sample.job.budget
            self._step_seconds = math.inf  # so that its first token is timed, and shown at once

    def launch(self) -> Flight:
        situation, kit = self._situation(), self._kit
        choice = self._sizer.choose(situation)
        self._shrink(choice.shape.rows)
        woke = kit.clock()
        self.drafting.set_awake(choice.shape.nodes > 1, self.samples)
        began, first_runs = kit.clock(), kit.first_runs
        flight = Flight(choice.shape, kit.clock, began, began - woke, kit.is_compiling)
        self._queue_steps(flight, choice, situation)
        flight.is_disturbed |= kit.first_runs > first_runs or choice.compile is not None
        if choice.compile is not None:
            self.stepper.order(choice.compile, choice.shape.rows)
        return flight

    def land(self, flight: Flight) -> list[Sample]:
        """Deals a run out to the samples that haven't been stopped meanwhile, and returns those."""
        grown = [sample for _, sample in occupied(self.samples) if sample.running]
        if not grown:
            return []
        seconds = flight.finish()
        self._step_seconds = max(seconds / len(flight.reports), 1e-9)
        charge_first_tokens(self.samples, flight.wake_seconds + seconds)
        for report in flight.reports:
            deal(report, self.samples)
        waited, self._waited = self._waited, self._kit.compiler.waited
        for sample in grown:
            sample.seconds["decode_seconds"] += flight.wake_seconds + seconds
            sample.seconds["compile_seconds"] += self._waited - waited
            if flight.shape.nodes > 1:
                sample.seen_by_drafter = sample.length
        if self._setup.is_tuned:
            self._sizer.record(flight.summary(seconds))
        return grown

    def rehearse(self, shape: Shape) -> None:
        """Takes two steps on empty rows: a program's first run is slow, and the second is timed."""
        state, proposal = self._state(), None
        for _ in range(2):
            if shape.nodes > 1:
                siblings = self._siblings.corpus(self.samples)
                state, proposal = jax.block_until_ready(
                    self.stepper.draft(shape, state, self.samples, siblings)
                )
            began = self._kit.clock()
            state, _ = jax.block_until_ready(
                self.stepper.step(shape, state, self.samples, proposal)
            )
        self._sizer.calibrate(shape, self._kit.clock() - began)
        self.cache, self.drafting.state = state.cache, state.drafter_state

    def _first_choices(self, tuner: Tuner) -> tuple[Sizer, list[Shape]]:
        """The sizer, and the shapes to compile at once."""
        setup, sizes = self._setup, self.stepper.sizes(self._setup.rows)
        if setup.is_tuned:
            tuner.begin_job()
            if self.drafting.is_free and repeats.promise_little(setup):
                return tuner, [Shape(setup.rows, 1)]
            # A long job will want plain steps to compare with, and begins with them if it can.
            plain = [Shape(setup.rows, 1)] * (self._steps_left() >= _LONG_JOB)
            return tuner, [*plain, sizing.nearly_free(setup.rows, setup.nodes)]
        if len(sizes) == 1:
            return Sizer(Shape(setup.rows, sizes[0])), [Shape(setup.rows, sizes[0])]
        assert setup.speculation is not None and setup.speculation.k is not None
        first = sizing.holding(setup.rows, setup.speculation.k)
        return sizing.Scheduled(setup.rows, self._longest_chain), [first]

    def _longest_chain(self) -> int:
        ks = programs.fetch(self.drafting.state.k)
        return max(int(ks[row]) for row, _ in occupied(self.samples))

    def _steps_left(self) -> float:
        in_rows = [sample.job.budget - sample.emitted for _, sample in occupied(self.samples)]
        return max(in_rows, default=0) + self._tokens_waiting / len(self.samples)

    def _situation(self) -> Situation:
        rows = sum(map(bool, self.samples)), len(self.samples)
        while not (shapes := self.stepper.shapes(*rows))[0]:
            self._kit.wait_for_one()
        ready, ordered, missing = shapes
        compiling = math.inf if ordered else self._kit.seconds_to_compile(programs.step)
        waking = self.drafting.wake_seconds(self.samples)
        return Situation(ready, missing, compiling, self._steps_left(), waking)

    def _state(self) -> State:
        text = self._text or self._setup.text(self.samples)
        return text.replace(cache=self.cache, drafter_state=self.drafting.state)

    def _queue_steps(self, flight: Flight, choice: Choice, situation: Situation) -> None:
        state, steps, stepper = self._state(), self._run_length(situation), self.stepper
        # When steps are slow, it costs nothing to look at each draft before choosing its size.
        looks = steps == 1 and self._setup.is_tuned
        revises = looks and not choice.firm and self._setup.is_automatic
        can_draft = stepper.can_draft(choice.shape)
        drafts = choice.shape.nodes > 1 or (revises and can_draft and self.drafting.is_free)
        siblings = self._siblings.corpus(self.samples) if drafts else None
        for _ in range(steps):
            proposal = None
            if drafts:
                state, proposal = stepper.draft(choice.shape, state, self.samples, siblings)
                flight.chances.append(proposal.chances)
            if drafts and looks:
                chances = np.asarray(flight.chances[0])[list(dict(occupied(self.samples)))]
                flight.draft_seconds = flight.clock() - flight.began
                if revises:
                    flight.shape = self._sizer.revise(self._sizes(situation), chances.mean(0))
            state, report = stepper.step(flight.shape, state, self.samples, proposal)
            flight.reports.append(report)
        jax.copy_to_host_async((flight.reports, flight.chances))
        if self.drafting.is_free and self._setup.is_tuned and not can_draft:
            texts = [sample.text for _, sample in occupied(self.samples)]
            flight.guess = repeats.chances(texts, self._setup.nodes)
        self.cache, self.drafting.state = state.cache, state.drafter_state
        self._text = state.replace(cache=None, drafter_state=None)

    def _sizes(self, situation: Situation) -> Sequence[Shape]:
        """Those that can follow a draft. A drafter with a state must learn what became of it."""
        rows, least = len(self.samples), 1 if self.drafting.is_free else 2
        return [shape for shape in situation.ready if shape.rows == rows and shape.nodes >= least]

    def _run_length(self, situation: Situation) -> int:
        needs_host = self._setup.is_constrained or isinstance(self._sizer, sizing.Scheduled)
        if needs_host or not self._setup.follows_clock:
            return 1
        steps = min(_RUN_SECONDS / self._step_seconds, situation.steps_left, _MOST_STEPS)
        return max(int(steps), 1)

    def _shrink(self, rows: int) -> None:
        for fewer in self.stepper.row_counts:
            if rows <= fewer < len(self.samples):
                kept = sorted(range(len(self.samples)), key=lambda row: not self.samples[row])
                state = self.stepper.with_fewer_rows(self._state(), len(kept), kept[:fewer])
                self.cache, self.drafting.state = jax.block_until_ready(state)
                self.samples, self._text = [self.samples[row] for row in kept[:fewer]], None
