"""Rates given continuations. Each takes a row, and is read a chunk at a time after its prompt."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jspec.engine import buckets, programs
from jspec.engine.engine import Engine
from jspec.engine.jobs import Job, Work
from jspec.engine.reader import Reader
from jspec.engine.rows import Sample, Step
from jspec.engine.setup import Setup
from jspec.rules import Coupled
from jspec.sampling import Sampling


class Pair(NamedTuple):
    prompt: np.ndarray
    continuation: np.ndarray


@dataclasses.dataclass(eq=False, kw_only=True)
class Lane(Sample):
    """A sample whose output is given. Its `number` is its pair's index."""

    unrated: np.ndarray
    logprobs: list[float] = dataclasses.field(default_factory=list)
    is_greedy: bool = True

    def rate(self, logprobs: np.ndarray, are_greedy: np.ndarray) -> None:
        tokens, self.unrated = np.split(self.unrated, [len(logprobs)])
        self.append(Step(tokens.tolist(), [], [], [], 0))
        self.logprobs += logprobs[: len(tokens)].tolist()
        self.is_greedy &= bool(are_greedy[: len(tokens)].all())


def rated(engine: Engine, pairs: Sequence[Pair]) -> Iterator[Lane]:
    """Yields the pairs' lanes as they finish."""
    by_prompt = collections.defaultdict(list)
    for index, pair in enumerate(pairs):
        by_prompt[pair.prompt.tobytes()].append(index)
    lanes, greedy, no_keys = {}, Sampling(), np.zeros((1, 2), np.uint32)
    # In this order prompts that begin alike are neighbours, so their prefix is still kept.
    for _, indices in sorted(by_prompt.items()):
        longest = max(len(pairs[index].continuation) for index in indices)
        job = Job(indices[0], pairs[indices[0]].prompt, longest, greedy, no_keys)
        lanes[job] = [Lane(job, index, unrated=pairs[index].continuation) for index in indices]
    for jobs in buckets.by_length(engine.target, list(lanes)):
        yield from _run(engine, [lane for job in jobs for lane in lanes[job]])


def _run(engine: Engine, lanes: Sequence[Lane]) -> Iterator[Lane]:
    yield from (lane for lane in lanes if not len(lane.unrated))
    if not (waiting := collections.deque(lane for lane in lanes if len(lane.unrated))):
        return
    jobs = [lane.job for lane in waiting]
    setup = Setup(engine, Work(jobs, 1, Coupled(), "raw", np.zeros(0, np.int32), scores=True))
    reader = Reader(setup, engine.prefixes(setup.model))
    usual = int(np.median([len(lane.unrated) for lane in waiting]))
    width = min(buckets.power_of_two(usual), reader.width(setup.rows))

    cache, rows = reader.start(), dict[int, Lane]()
    while waiting or rows:
        free = [row for row in range(setup.rows) if row not in rows]
        new = {row: waiting.popleft() for row in free[: len(waiting)]}
        rows |= new
        seats = [rows.get(row) for row in range(setup.rows)]
        cache = reader.admit(cache, seats, new, charge=lambda *_: None, keeps=True)
        cache = _rate_chunk(setup, cache, rows, width)
        yield from [rows.pop(row) for row, lane in list(rows.items()) if not len(lane.unrated)]


def _rate_chunk(setup: Setup, cache: Any, rows: dict[int, Lane], width: int) -> Any:
    text = np.zeros((setup.rows, width + 1), np.int32)
    start, ends = np.zeros((2, setup.rows), np.int32)
    for row, lane in rows.items():
        piece = np.append(lane.text[-1], lane.unrated[:width])
        text[row, : len(piece)] = piece
        start[row], ends[row] = lane.length - 1, lane.length + len(piece) - 2
    arguments = setup.target, cache, text, start, ends
    static = {"slots": setup.slots, "backend": setup.backend}
    cache, ratings = setup.kit.run(programs.score, text.shape, *arguments, **static)
    logprobs, are_greedy = jax.device_get(ratings)
    for row, lane in rows.items():
        lane.rate(logprobs[row], are_greedy[row])
    return cache
