"""Which sample each row of a batch holds. The host's copy of the text is the true one."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jspec.context import Context
from jspec.decode import Finish, State
from jspec.decode.logprobs import TopLogprobs
from jspec.engine.jobs import Job
from jspec.engine.programs import Report
from jspec.grammar import Parser


class Step(NamedTuple):
    """What one step did for one sample. Drafters go by their place in a `Combined`."""

    tokens: list[int]
    logprobs: list[float]
    guessers: list[int]  # of the accepted drafts
    offered: list[int]  # the drafter of each draft that was scored
    depth: int  # of the tree
    top_logprobs: Sequence[dict[int, float]] = ()  # for each token, if they were asked for


@dataclasses.dataclass(eq=False)
class Sample:
    """One output of one prompt.

    Attributes:
        unread: the steps that the caller has yet to take off it.
        seconds: by field of `Stats`.
    """

    job: Job
    number: int
    unread: collections.deque[Step] = dataclasses.field(default_factory=collections.deque)
    seconds: dict[str, float] = dataclasses.field(default_factory=collections.Counter)  # type: ignore[arg-type]
    finish: Finish = Finish.RUNNING
    cached_tokens: int = 0
    length: int = 0  # of the prompt and the output
    seen_by_drafter: int = 0  # tokens
    parser: Parser | None = None  # of its job's grammar
    _text: np.ndarray = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self._text, self.length = np.asarray(self.job.ids, np.int32), len(self.job.ids)

    @property
    def text(self) -> np.ndarray:
        return self._text[: self.length]

    @property
    def emitted(self) -> int:
        return self.length - len(self.job.ids)

    @property
    def running(self) -> bool:
        return self.finish == Finish.RUNNING

    def stop(self) -> None:
        """Ends it from outside, as a stop string does."""
        if self.running:
            self.finish = Finish.LENGTH

    def append(self, step: Step) -> None:
        end = self.length + len(step.tokens)
        if end > len(self._text):
            self._text = np.pad(self._text, (0, end))
        self._text[self.length : end], self.length = step.tokens, end
        self.unread.append(step)


def deal(report: Report, samples: Sequence[Sample | None]) -> None:
    """Gives each running sample its row of one step."""
    by_row = (np.asarray(field).tolist() for field in report[:-1])
    for row, (sample, *fields) in enumerate(zip(samples, *by_row, strict=True)):
        tokens, logprobs, path, sources, emitted, accepted, depth, finish = fields
        if sample is None or not sample.running:
            continue
        if emitted:
            guessers = [sources[node] for node in path[1 : accepted + 1]]
            offered = [source for source in sources if source >= 0]
            top = [_likeliest(report.top, row, n) for n in range(emitted)] if report.top else ()
            sample.append(Step(tokens[:emitted], logprobs[:emitted], guessers, offered, depth, top))
        sample.finish = Finish(finish)


def _likeliest(top: TopLogprobs, row: int, place: int) -> dict[int, float]:
    pairs = zip(top.tokens[row, place].tolist(), top.logprobs[row, place].tolist(), strict=True)
    return {token: logprob for token, logprob in pairs if logprob > -np.inf}


def charge_first_tokens(samples: Sequence[Sample | None], seconds: float) -> None:
    """To the samples whose turn has come, and that have no token yet."""
    for _, sample in occupied(samples):
        if sample.seconds["prefill_seconds"] and not sample.emitted:
            sample.seconds["time_to_first_token"] += seconds


def occupied(samples: Sequence[Sample | None]) -> Iterator[tuple[int, Sample]]:
    return ((row, sample) for row, sample in enumerate(samples) if sample is not None)


def text_of(samples: Sequence[Sample | None], idle: Job, slots: int, eos_ids: np.ndarray) -> State:
    """The state without a cache or a drafter. Empty rows have finished, and `idle`'s settings."""
    jobs = [sample.job if sample else idle for sample in samples]
    tokens, keys = np.zeros((len(jobs), slots), np.int32), np.zeros((len(jobs), 2), np.uint32)
    lengths, prompt_lengths = np.ones((2, len(jobs)), np.int32)
    finish = np.full(len(jobs), Finish.LENGTH.value, np.int32)
    for row, sample in occupied(samples):
        tokens[row, : sample.length], keys[row] = sample.text, sample.job.key_data[sample.number]
        lengths[row], prompt_lengths[row] = sample.length, len(sample.job.ids)
        finish[row] = sample.finish.value
    context = Context(
        keys=jax.random.wrap_key_data(jax.device_put(keys), impl="threefry2x32"),
        tokens=jax.device_put(tokens),
        lengths=lengths,  # type: ignore[arg-type]
        prompt_lengths=prompt_lengths,  # type: ignore[arg-type]
        sampling=jax.tree.map(lambda *values: np.stack(values), *(job.sampling for job in jobs)),
        eos_ids=np.tile(eos_ids, (len(jobs), 1)),  # type: ignore[arg-type]
    )
    budgets = np.array([job.budget for job in jobs], np.int32)
    return State(context, budgets, finish, None, None)  # type: ignore[arg-type]
