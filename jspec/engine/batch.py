"""Runs any number of prompts through a few rows, refilling each as it finishes."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jspec import _memory
from jspec.decode.proposal import Proposal
from jspec.decode.start import require_room
from jspec.engine import programs, sizing
from jspec.engine.drafting import Drafting
from jspec.engine.engine import Engine
from jspec.engine.jobs import Work
from jspec.engine.programs import Report
from jspec.engine.reader import Reader
from jspec.engine.rows import Sample, deal, occupied
from jspec.engine.setup import Setup
from jspec.engine.siblings import Siblings
from jspec.engine.sizing import Run, Shape, Situation, Sizer
from jspec.engine.stepper import Stepper

_RUN_SECONDS = (
    0.04  # of steps that are queued at once, so that the device seldom waits for the host
)
_MOST_STEPS = 16
_LONG_JOB = 2048  # steps


@dataclasses.dataclass
class _Flight:
    """A run that the device is working on."""

    shape: Shape
    reports: list[Report]
    chances: list[jax.Array]
    began: float
    draft_seconds: float
    wake_seconds: float
    disturbed: bool
    away_seconds: float = 0.0  # that the caller spent meanwhile


class Batch:
    def __init__(self, engine: Engine, work: Work) -> None:
        self._engine, self.setup = engine, Setup(engine, work)
        self._kit, self._reader = self.setup.kit, Reader(self.setup, engine.prefixes())
        self._siblings = Siblings(work.jobs, work.samples, self.setup.is_automatic)
        self._waiting = collections.deque(
            Sample(job, number) for job in work.jobs for number in range(work.samples)
        )
        self._tokens_waiting = work.samples * sum(job.budget for job in work.jobs)
        self._samples: list[Sample | None] = [None] * self.setup.rows
        self._step_seconds = math.inf
        self._read_seconds = 0.0  # for each token of a prompt
        self._compile_wait = engine.compiler.waited

    def run(self) -> Iterator[Sample]:
        """Yields each sample whenever it has grown or finished.

        The device takes its next steps while the caller deals with the text of the last ones.
        """
        self._start()
        grown: list[Sample] = []
        while True:
            # Under other rules a stop that came a step late could change the other rows' tokens.
            if not self.setup.is_coupled or not all(sample.running for sample in grown):
                yield from grown
                grown = []
            self._release()
            if self._waiting and None in self._samples:
                yield from self._admit()
                continue
            if not any(self._samples):
                break
            flight = self._launch()
            left = self._kit.clock()
            yield from grown
            flight.away_seconds = self._kit.clock() - left
            grown = self._land(flight)
        if self.setup.remembers:
            self._engine.memory = self._drafting.memory

    def compile_all(self) -> None:
        """Every program that such a job could use."""
        self._start()
        for rows in self._stepper.row_counts:
            for nodes in self._stepper.sizes(rows):
                self._stepper.order(Shape(rows, nodes), self.setup.rows)
            example = self._stepper.example_of(rows)
            self._reader.rehearse(example.cache, rows)
            self._drafting.rehearse(example.drafter_state, rows)
        self._drafting.admit([self._waiting[0], *self._samples[1:]], 0)
        self._kit.wait_for_all()

    def _start(self) -> None:
        setup = self.setup
        rows = setup.rows + (not setup.in_place)
        require_room(setup.model, setup.drafter, rows, setup.slots, "lower batch_size or ")
        single = self._reader.empty_cache(1)
        self._reader.prepare(single)
        cache = single if setup.in_place else self._reader.empty_cache(setup.rows)
        self._drafting = Drafting(setup, self._samples, self._engine.memory)
        state = setup.text(self._samples).replace(cache=cache, drafter_state=self._drafting.state)
        self._state = state.replace(drafter_state=None)
        self._stepper = Stepper(setup, state, self._drafting.is_free, self._siblings.width)
        self._sizer, first = self._first_choices()
        self._is_drafting = first[0].nodes > 1
        if not self._shapes(setup.rows)[0]:
            for shape in first:
                self._stepper.order(shape, setup.rows)

    def _first_choices(self) -> tuple[Sizer, list[Shape]]:
        """The sizer, and the shapes to compile at once."""
        setup, sizes = self.setup, self._stepper.sizes(self.setup.rows)
        if setup.is_tuned:
            self._engine.tuner.begin_job()
            # A long job will want plain steps as a yardstick, and begins with them if they're first.
            plain = [Shape(setup.rows, 1)] * (self._steps_left() >= _LONG_JOB)
            return self._engine.tuner, [sizing.nearly_free(setup.rows, setup.nodes), *plain]
        if len(sizes) == 1:
            return Sizer(Shape(setup.rows, sizes[0])), [Shape(setup.rows, sizes[0])]
        assert setup.speculation is not None and setup.speculation.k is not None
        first = sizing.holding(setup.rows, setup.speculation.k)
        return sizing.Scheduled(setup.rows, self._longest_chain), [first]

    def _longest_chain(self) -> int:
        ks = programs.fetch(self._drafting.state.k)
        return max(int(ks[row]) for row, _ in occupied(self._samples))

    def _release(self) -> None:
        for row, sample in occupied(self._samples):
            if not sample.running:
                self._reader.keep(self._state.cache, len(self._samples), row, sample)
                self._siblings.retire(sample)
                self._samples[row], self._text_is_stale = None, True

    def _admit(self) -> Iterator[Sample]:
        """Fills the free rows. Yields the samples that need none."""
        new = {}
        while self._waiting and None in self._samples:
            sample = self._waiting.popleft()
            self._tokens_waiting -= sample.job.budget
            self._siblings.add(sample)
            if sample.job.budget:
                row = self._samples.index(None)
                new[row] = self._samples[row] = sample
            else:
                sample.stop()
                self._siblings.retire(sample)
                yield sample
        cache, self._state = self._state.cache, self._state.replace(cache=None)
        cache = self._reader.admit(
            cache, self._samples, new, self._charge_prefill, any(self._waiting)
        )
        self._state = self._state.replace(cache=cache)
        for row, sample in new.items():
            if self._is_drafting:
                began = self._kit.clock()
                self._drafting.admit(self._samples, row)
                self._charge_prefill([sample], self._kit.clock() - began)
            unread = max(sample.length - sample.cached_tokens, self.setup.chunk)
            self._read_seconds = sample.seconds["prefill_seconds"] / unread or self._read_seconds
        # The first token is timed, and shown at once.
        self._text_is_stale, self._step_seconds = True, math.inf

    def _charge_prefill(self, samples: Sequence[Sample], seconds: float) -> None:
        for sample in samples:
            sample.seconds["prefill_seconds"] += seconds / len(samples)
        self._charge_first_tokens(seconds)

    def _charge_first_tokens(self, seconds: float) -> None:
        for _, sample in occupied(self._samples):
            if sample.seconds["prefill_seconds"] and not sample.emitted:
                sample.seconds["time_to_first_token"] += seconds

    def _shapes(self, least_rows: int) -> tuple[list[Shape], list[Shape], list[Shape]]:
        """Those with enough rows that are ready, being compiled, and not yet ordered."""
        ready, ordered, missing = [], [], []
        for rows in self._stepper.row_counts:
            if least_rows <= rows <= len(self._samples):
                for shape in (Shape(rows, nodes) for nodes in self._stepper.sizes(rows)):
                    found = self._stepper.found(shape, len(self._samples))
                    if None in found:
                        missing.append(shape)
                    else:
                        (ready if all(one and one.ready for one in found) else ordered).append(
                            shape
                        )
        return ready, ordered, missing

    def _steps_left(self) -> float:
        in_rows = [sample.job.budget - sample.emitted for _, sample in occupied(self._samples)]
        return max(in_rows, default=0) + self._tokens_waiting / len(self._samples)

    def _situation(self) -> Situation:
        least_rows = len(self._samples) if self._waiting else sum(map(bool, self._samples))
        while not (shapes := self._shapes(least_rows))[0]:
            self._kit.wait_for_one()
        ready, ordered, missing = shapes
        compile_seconds = math.inf if ordered else self._kit.seconds_to_compile(programs.step)
        missed = self._drafting.missed_tokens(self._samples) * len(self._samples)
        share = missed and _memory.size_of(self.setup.split_drafter) / self._target_bytes()
        wake_seconds = missed * share * self._read_seconds
        return Situation(ready, missing, compile_seconds, self._steps_left(), wake_seconds)

    def _target_bytes(self) -> int:
        return max(_memory.size_of(self.setup.target), 1)

    def _launch(self) -> _Flight:
        situation = self._situation()
        choice = self._sizer.choose(situation)
        shape, clock = choice.shape, self._kit.clock
        self._shrink(shape.rows)
        if self._text_is_stale:
            self._state = self.setup.text(self._samples).replace(cache=self._state.cache)
            self._text_is_stale = False

        woke, self._is_drafting = clock(), shape.nodes > 1
        if self._is_drafting and self._drafting.missed_tokens(self._samples):
            self._drafting.wake(self._samples)
        began, first_runs = clock(), self._kit.first_runs
        flight = _Flight(shape, [], [], began, 0.0, began - woke, self._kit.is_compiling)
        steps = self._run_length(situation)
        state = self._state.replace(drafter_state=self._drafting.state)
        # When steps are slow, it costs nothing to look at each draft before choosing its size.
        revises = steps == 1 and not choice.firm and self.setup.is_automatic
        drafts = shape.nodes > 1 or (
            revises and self._drafting.is_free and self._stepper.can_draft(shape)
        )
        siblings = self._siblings.corpus(self._samples) if drafts else None
        for _ in range(steps):
            proposal = None
            if drafts:
                state, proposal = self._stepper.draft(shape, state, siblings)
                flight.chances.append(proposal.chances)
                if revises:
                    self._revise(flight, proposal, situation.ready)
            state, report = self._stepper.step(flight.shape, state, proposal)
            flight.reports.append(report)
        self._state, self._drafting.state = state.replace(drafter_state=None), state.drafter_state
        jax.copy_to_host_async((flight.reports, flight.chances))
        flight.disturbed |= self._kit.first_runs > first_runs
        if choice.compile is not None:
            self._stepper.order(choice.compile, shape.rows)
            flight.disturbed = True
        return flight

    def _run_length(self, situation: Situation) -> int:
        if not self.setup.follows_clock or isinstance(self._sizer, sizing.Scheduled):
            return 1
        most = min(_MOST_STEPS, situation.steps_left)
        return max(int(min(_RUN_SECONDS / self._step_seconds, most)), 1)

    def _revise(self, flight: _Flight, proposal: Proposal, ready: Sequence[Shape]) -> None:
        chances = np.asarray(proposal.chances)[[row for row, _ in occupied(self._samples)]]
        flight.draft_seconds = self._kit.clock() - flight.began
        least = 1 if self._drafting.is_free else 2
        shapes = [one for one in ready if one.rows == flight.shape.rows and one.nodes >= least]
        flight.shape = self._sizer.revise(shapes, chances.mean(0))

    def _shrink(self, rows: int) -> None:
        for fewer in self._stepper.row_counts:
            if rows <= fewer < len(self._samples):
                by_use = sorted(range(len(self._samples)), key=lambda r: not self._samples[r])
                state = self._state.replace(drafter_state=self._drafting.state)
                state = self._stepper.with_fewer_rows(state, len(self._samples), by_use[:fewer])
                self._state = jax.block_until_ready(state).replace(drafter_state=None)
                self._drafting.state = state.drafter_state
                self._samples = [self._samples[row] for row in by_use[:fewer]]
                self._text_is_stale = True

    def _land(self, flight: _Flight) -> list[Sample]:
        """Deals a run out to the samples that haven't been stopped meanwhile, and returns those."""
        grown = [sample for _, sample in occupied(self._samples) if sample.running]
        if not grown:
            return []
        was_idle = flight.reports[-1].finish.is_ready()
        reports = jax.device_get(flight.reports)
        seconds = self._kit.clock() - flight.began
        if was_idle and flight.away_seconds > seconds / 4:  # the caller was the slower
            seconds, flight.disturbed = seconds - flight.away_seconds, True
        self._step_seconds = max(seconds / len(reports), 1e-9)
        self._charge_first_tokens(flight.wake_seconds + seconds)
        for report in reports:
            deal(report, self._samples)
        waited, self._compile_wait = self._compile_wait, self._kit.compiler.waited
        for sample in grown:
            sample.seconds["decode_seconds"] += flight.wake_seconds + seconds
            sample.seconds["compile_seconds"] += self._compile_wait - waited
            if flight.shape.nodes > 1:
                sample.seen_by_drafter = sample.length
        if self.setup.is_tuned and (run := _summary(flight, reports, seconds)):
            self._sizer.record(run)
        return grown


def _summary(flight: _Flight, reports: Sequence[Report], seconds: float) -> Run | None:
    active = np.stack([report.emitted > 0 for report in reports])
    if not active.any():
        return None
    paths = np.stack([report.path for report in reports])[active]
    hits = np.bincount(paths[paths >= 0], minlength=flight.shape.nodes) / len(paths)
    chances = np.stack(jax.device_get(flight.chances))[active].mean(0) if flight.chances else None
    step_seconds = None if flight.disturbed else (seconds - flight.draft_seconds) / len(reports)
    times = step_seconds, flight.draft_seconds, flight.wake_seconds
    return Run(flight.shape, len(reports), hits, chances, *times)
