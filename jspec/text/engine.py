"""Runs any number of prompts through a fixed number of rows, refilling each as it finishes."""

import collections
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jspec import _memory
from jspec.decode import Finish, State
from jspec.decode.start import Prompts, require_room, start
from jspec.decode.stepping import check_options
from jspec.drafters.protocol import with_memory
from jspec.models.protocol import Model
from jspec.text import buckets, programs, tuning
from jspec.text.jobs import Call, Job
from jspec.text.speculation import Speculation, for_rule
from jspec.text.transcript import Transcript

_RUN_SECONDS = 0.5  # between trips to the host, when nobody is waiting for the text
_SCHEDULED_SIZES = (2, 4, 8, 16, 33)
_PREFILL, _WAKE = "prefill", "wake"


@dataclasses.dataclass
class Engine:
    """What lasts from call to call."""

    target: Model
    speculation: Speculation | None
    batch_size: int
    backend: str
    remembers: bool
    memory: Any = ()
    # For each number of rows: a tuner for each `tuning.repeat_length`.
    tuners: dict[int, list[tuning.Tuner]] = dataclasses.field(default_factory=dict)
    # For each kind of batch: the seconds that each program, or tree size, took to compile.
    compiled: dict[Any, dict[Any, float]] = dataclasses.field(default_factory=dict)

    @property
    def compile_seconds(self) -> float:
        return sum(sum(seconds.values()) for seconds in self.compiled.values())


@dataclasses.dataclass(frozen=True)
class Sample:
    job: Job
    number: int
    transcript: Transcript


class Batch:
    """The rows of one call."""

    def __init__(
        self, engine: Engine, call: Call, jobs: Sequence[Job], ends: Sequence[int]
    ) -> None:
        """`ends` are tokens that end a row besides the call's own."""
        self.engine, self.call, self.jobs = engine, call, jobs
        self.speculation = for_rule(engine.speculation, call.rule)
        self.drafter = self.speculation.drafter if self.speculation else None
        self.target = target = engine.target
        self.backend = self._options(1).backend  # also refuses a rule that doesn't suit the drafter

        self.rows = buckets.rows_for(target, len(jobs) * call.samples, engine.batch_size)
        self.capacity = buckets.capacity_for(target, jobs, self.rows)
        own_ends = target.eos_ids if call.eos_ids is None else call.eos_ids
        self.eos_ids = np.array([*own_ends, *ends], np.int32)
        # What the drafter learned earlier may shape only the speed, never the output.
        self.remembers = engine.remembers and self.speculation is engine.speculation

        self.sizes = self._sizes()
        self.draft_share = _memory.size_of(self.drafter) / max(_memory.size_of(target), 1)
        # Processes have different clocks, and must all run the same programs.
        self.tuner, self.follows_repeats = None, False
        if self.speculation and self.speculation.tune and jax.process_count() == 1:
            costs = tuning.Costs(self.rows, self.sizes, self.draft_share)
            fresh = [tuning.Tuner(costs) for _ in range(3)]
            self.tuner = engine.tuners.setdefault(self.rows, fresh)[0]
            # A draft model would have to catch up after every plain step.
            free = self.speculation.automatic and not self.draft_share
            slow = tuning.tunes_every_step(self.rows, _memory.size_of(target))
            self.follows_repeats = free and slow
        kind = jax.tree.structure((call.rule, self.drafter)), call.logprobs, len(self.eos_ids)
        self.compiled = engine.compiled.setdefault((self.rows, self.capacity, kind), {})
        self.samples: list[Sample | None] = [None] * self.rows
        self.state: State | None = None
        self.drafter_asleep = False  # it has missed some of the text

    def _sizes(self) -> Sequence[int]:
        if self.speculation is None:
            return [1]
        if self.speculation.scheduler:
            return _SCHEDULED_SIZES
        sizes = tuning.sizes_for(self.rows, self.speculation.drafter.nodes)
        if self.speculation.tune and jax.process_count() == 1:
            return sizes
        if self.speculation.automatic:
            return [tuning.first_size(self.rows, sizes)]
        return [self.speculation.drafter.nodes]

    def _options(self, size: int) -> Any:
        call = self.call
        return check_options(self.drafter, call.rule, size, call.logprobs, self.engine.backend)[1]

    def run(self, new_transcript: Callable[[Job], Transcript], eager: bool) -> Iterator[Sample]:
        """Yields each sample whenever it has grown or finished; after every step if `eager`."""
        waiting = collections.deque((job, n) for job in self.jobs for n in range(self.call.samples))
        steps, prefilled = 1, None
        while waiting or any(self.samples):
            while waiting and None in self.samples:
                job, number = waiting.popleft()
                sample = Sample(job, number, new_transcript(job))
                prefilled = self._admit(sample, prefilled if number else None)
                steps = 1  # its first token is timed, and shown at once
            size = self._next_size()
            self._compile(size)
            if size > 1 and self.drafter_asleep:
                self._wake()
            self.drafter_asleep = size == 1
            step_seconds = self._advance(size, steps)
            if not (eager or self.follows_repeats or self.sizes is _SCHEDULED_SIZES):
                steps = int(np.clip(_RUN_SECONDS / step_seconds, 2, programs.MAX_STEPS))
                steps = steps if jax.process_count() == 1 else programs.MAX_STEPS
            for row, grown in enumerate(self.samples):
                if grown is not None:
                    if grown.transcript.finish_reason is not None:
                        self.samples[row] = None
                    yield grown

    def compile_all(self, transcript: Transcript) -> None:
        self._admit(Sample(self.jobs[0], 0, transcript), None)
        for size in self.sizes:
            self._compile(size)
        if self.tuner is not None:
            self._wake()

    def _prompts(self, job: Job) -> Prompts:
        tokens = np.pad(job.ids, (0, self.capacity - len(job.ids)))[None]
        mask = np.arange(self.capacity)[None] < len(job.ids)
        key = jax.random.wrap_key_data(jnp.asarray(job.key_data[:1]), impl="threefry2x32")
        fields: Any = (tokens, mask, np.int32(job.budget), job.sampling, self.eos_ids)
        return Prompts(self.capacity, key, *fields)

    def _prefill(self, job: Job) -> State:
        drafting = (self.tuner.size if self.tuner else max(self.sizes)) > 1
        self.drafter_asleep |= not drafting
        arguments = (self.target, self._prompts(job), self.drafter, None, np.bool_(drafting))
        return jax.block_until_ready(start(*arguments, backend=self.backend))

    def _idle_batch(self, single: State) -> State:
        return programs.idle_batch(self.target, single, self.drafter, rows=self.rows)

    def _insert(self, batch: State, single: State, row: int, key_data: np.ndarray) -> State:
        return programs.insert(self.target, batch, self.drafter, single, np.int32(row), key_data)

    def _wake(self) -> None:
        def wake(rows: np.ndarray) -> None:
            woken = programs.wake(self.target, self.state, self.drafter, rows, backend=self.backend)
            self.state = jax.block_until_ready(woken)

        self._once(_WAKE, lambda: wake(np.zeros(self.rows, bool)))
        began = time.perf_counter()
        wake(np.array([sample is not None for sample in self.samples]))
        self._charge("decode_seconds", time.perf_counter() - began)

    def _charge(self, field: str, seconds: float) -> None:
        for sample in filter(None, self.samples):
            sample.transcript.seconds[field] += seconds

    def _admit(self, sample: Sample, prefilled: State | None) -> State | None:
        """Gives `sample` a free row. Returns its prompt's prefill, for the next sample to share."""
        job, row = sample.job, self.samples.index(None)
        self.samples[row] = sample
        self._once(_PREFILL, lambda: self._compile_prefill(job))
        began = time.perf_counter()
        prefilled = prefilled or self._prefill(job)
        if self.rows == self.call.samples == 1:
            self.state, prefilled = self._remembering(prefilled), None
        else:
            state = self.state or self._remembering(self._idle_batch(prefilled))
            inserted = self._insert(state, prefilled, row, job.key_data[sample.number])
            self.state = jax.block_until_ready(inserted)
        seconds = time.perf_counter() - began
        sample.transcript.seconds["prefill_seconds"] = seconds
        for waiting in self._before_first_token():
            waiting.seconds["time_to_first_token"] += seconds
        return prefilled

    def _before_first_token(self) -> list[Transcript]:
        transcripts = [sample.transcript for sample in self.samples if sample]
        return [one for one in transcripts if not one.steps]

    def _remembering(self, state: State) -> State:
        """`state` with what the drafter has learned; a copy, since runs donate their state."""
        if not (self.remembers and self.engine.memory):
            return state
        memory = jax.tree.map(jnp.copy, self.engine.memory)
        return state.replace(drafter_state=with_memory(state.drafter_state, memory))

    def _compile_prefill(self, job: Job) -> None:
        rows = self.rows + (self.rows > 1)  # a prompt is read in a row of its own
        require_room(self.target, self.drafter, rows, self.capacity, "lower batch_size or ")
        prefilled = self._prefill(dataclasses.replace(job, ids=job.ids[:1]))
        if self.rows > 1:
            self._insert(self._idle_batch(prefilled), prefilled, 0, job.key_data[0])

    def _compile(self, size: int) -> None:
        self._once(size, functools.partial(self._run, size, 0))

    def _once(self, program: int | str, compile_: Callable[[], Any]) -> None:
        """Runs a program with no work to do, so that compiling is timed apart."""
        if program not in self.compiled:
            began = time.perf_counter()
            compile_()
            self.compiled[program] = time.perf_counter() - began
            self._charge("compile_seconds", self.compiled[program])

    def _next_size(self) -> int:
        if self.follows_repeats and (only := self.samples[0]):
            text = [*only.job.ids, *only.transcript.ids]
            self.tuner = self.engine.tuners[self.rows][tuning.repeat_length(text)]
        if self.tuner is not None:
            prefill = sum(s.transcript.seconds["prefill_seconds"] for s in self.samples if s)
            ready = [size for size in self.sizes if size in self.compiled]
            return self.tuner.choose(ready, max(self.compiled.values()), prefill * self.draft_share)
        if len(self.sizes) == 1:
            return self.sizes[0]
        assert self.state is not None
        ks = zip(programs.fetch(self.state.drafter_state.k), self.samples, strict=True)
        longest = max(k for k, sample in ks if sample)
        return next(size for size in self.sizes if size > longest)

    def _run(self, size: int, steps: int) -> Any:
        stopped = np.array([sample is None for sample in self.samples])
        arguments = (
            self.target,
            self.state,
            self.drafter,
            self.call.rule,
            stopped,
            np.int32(steps),
        )
        self.state, report = programs.run(*arguments, options=self._options(size))
        return jax.device_get(report)

    def _advance(self, size: int, steps: int) -> float:
        """One run, dealt out to the transcripts. Returns the seconds that a step took."""
        began = time.perf_counter()
        taken, infos, depths, finish = self._run(size, steps)
        seconds = time.perf_counter() - began
        for waiting in self._before_first_token():
            waiting.seconds["time_to_first_token"] += seconds
        for row, sample in enumerate(self.samples):
            if sample is None:
                continue
            for step in np.flatnonzero(infos.emitted[:taken, row]):
                info = jax.tree.map(lambda leaf: leaf[step, row], infos)  # noqa: B023
                sample.transcript.add(info, depths[step, row])
            sample.transcript.finish(Finish(finish[row]))
        self._charge("decode_seconds", seconds)
        if self.tuner is not None and taken:
            self.tuner.record(seconds, int(taken), infos.verdict.indices[infos.emitted > 0])
        assert self.state is not None
        if self.remembers and any(s.transcript.finish_reason for s in self.samples if s):
            self.engine.memory = jax.tree.map(jnp.copy, self.state.memory)
        return seconds / max(taken, 1)
