"""Runs any number of prompts through a few rows, refilling each as it finishes."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jspec.engine.drafting import Drafting
from jspec.engine.engine import Engine
from jspec.engine.jobs import Work
from jspec.engine.reader import Reader
from jspec.engine.rows import Sample, charge_first_tokens, occupied
from jspec.engine.runner import Runner
from jspec.engine.setup import Setup
from jspec.engine.siblings import Siblings
from jspec.engine.sizing import Shape
from jspec.grammar import Parser


class Batch:
    def __init__(self, engine: Engine, work: Work) -> None:
        """Checks the work. Nothing is compiled or allocated before it runs."""
        self._engine, self.setup = engine, Setup(engine, work)
        self._reader = Reader(self.setup, engine.prefixes(self.setup.model))
        self._siblings, self._is_cancelled = Siblings(self.setup), False
        self._waiting = collections.deque(
            Sample(job, number) for job in work.jobs for number in range(work.samples)
        )

    def cancel(self) -> None:
        """Drops the samples that are waiting, and stops the rest where they are."""
        self._waiting.clear()
        self._is_cancelled = True

    def run(self, collect: Callable[[Sample, Any, int], None] | None = None) -> Iterator[Sample]:
        """Yields each sample whenever it has grown or finished.

        The device takes its next steps while the caller deals with the text of the last ones.
        `collect` is shown each sample as it leaves, with the target's cache and its row there.
        """
        runner, grown = self._start(), list[Sample]()
        while True:
            # Under other rules a stop that came a step late could change the other rows' tokens.
            later = [sample for sample in grown if sample.running and self.setup.is_coupled]
            yield from [sample for sample in grown if sample not in later]
            self._release(runner, collect)
            yield from self._admit(runner)
            if not any(runner.samples):
                break
            flight = runner.launch()
            with flight.away():
                yield from later
            grown = runner.land(flight)
        if self.setup.remembers:
            self._engine.memory = runner.drafting.memory

    def warm_up(self) -> None:
        """Compiles all that such a job could use before its batch shrinks, and times the steps."""
        runner, rows = self._start(), self.setup.rows
        shapes = [Shape(rows, nodes) for nodes in runner.stepper.sizes(rows)]
        for shape in shapes:
            runner.stepper.order(shape, rows)
        self._reader.rehearse(runner.cache)
        runner.drafting.rehearse()
        self.setup.kit.wait_for_all()
        for shape in shapes:
            runner.rehearse(shape)

    def _start(self) -> Runner:
        """Orders programs as they will be needed, so that reading overlaps the step's compiling."""
        setup, waited = self.setup, self._engine.compiler.waited
        cache = self._reader.start()
        drafting = Drafting(setup, self._engine.memory)
        return Runner(setup, cache, drafting, self._siblings, self._engine.tuner, waited)

    def _release(self, runner: Runner, collect: Callable[[Sample, Any, int], None] | None) -> None:
        for row, sample in occupied(runner.samples):
            if self._is_cancelled:
                sample.stop()
            if not sample.running:
                if collect:
                    collect(sample, runner.cache, row)
                self._reader.keep(runner.cache, len(runner.samples), row, sample)
                self._siblings.retire(sample)
                runner.seat(row, None)

    def _admit(self, runner: Runner) -> Iterator[Sample]:
        """Fills the free rows. Yields the samples that need none, having no budget."""
        new, samples = {}, runner.samples
        while self._waiting and None in samples:
            sample = self._waiting.popleft()
            self._siblings.add(sample)
            if sample.job.grammar and (lexicon := self.setup.work.lexicon):
                sample.parser = Parser(sample.job.grammar, lexicon)
            if sample.job.budget:
                new[row := samples.index(None)] = sample
                runner.seat(row, sample)
            else:
                sample.stop()
                self._siblings.retire(sample)
                yield sample

        def charge(read: Sequence[Sample], seconds: float) -> None:
            for sample in read:
                sample.seconds["prefill_seconds"] += seconds / len(read)
            charge_first_tokens(samples, seconds)

        runner.cache = self._reader.admit(runner.cache, samples, new, charge, bool(self._waiting))
        for row, sample in new.items():
            began = self.setup.kit.clock()
            runner.drafting.admit(samples, row)
            charge([sample], self.setup.kit.clock() - began)
