"""Rates given continuations. They take rows, and are read a chunk at a time after their prompts."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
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


class Rating(NamedTuple):
    logprobs: list[float]
    is_greedy: bool
    cached_tokens: int


@dataclasses.dataclass(eq=False, kw_only=True)
class Lane(Sample):
    """Continuations of one prompt that differ only in their last token, which is never read.

    Attributes:
        indices: of the K pairs.
        tokens: [T, K], a column for each.
        logprobs: [T, K], filled in as they are rated.
        are_greedy: likewise.
    """

    indices: list[int]
    tokens: np.ndarray
    logprobs: np.ndarray = dataclasses.field(init=False)
    are_greedy: np.ndarray = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.logprobs = np.zeros(self.tokens.shape, np.float32)
        self.are_greedy = np.zeros(self.tokens.shape, bool)

    @property
    def unrated(self) -> np.ndarray:
        return self.tokens[self.emitted :]

    def rate(self, logprobs: np.ndarray, are_greedy: np.ndarray) -> None:
        piece = self.unrated[: len(logprobs)]
        count, columns = piece.shape
        places = slice(self.emitted, self.emitted + count)
        self.logprobs[places] = logprobs[:count, :columns]
        self.are_greedy[places] = are_greedy[:count, :columns]
        self.append(Step(piece[:, 0].tolist(), [], [], [], 0))

    def ratings(self) -> Iterator[tuple[int, Rating]]:
        for column, index in enumerate(self.indices):
            logprobs = self.logprobs[:, column].tolist()
            is_greedy = bool(self.are_greedy[:, column].all())
            is_copy = column > 0 and self.emitted > 0
            cached_tokens = len(self.job.ids) - 1 if is_copy else self.cached_tokens
            yield index, Rating(logprobs, is_greedy, cached_tokens)


def rated(engine: Engine, pairs: Sequence[Pair]) -> Iterator[tuple[int, Rating]]:
    """Yields each pair's index and rating, as they finish."""
    by_prompt = collections.defaultdict(list)
    for index, pair in enumerate(pairs):
        by_prompt[pair.prompt.tobytes()].append(index)
    lanes, greedy, no_keys = {}, Sampling(), np.zeros((1, 2), np.uint32)
    # In this order prompts that begin alike are neighbours, so their prefix is still kept.
    for _, indices in sorted(by_prompt.items()):
        continuations = {index: pairs[index].continuation for index in indices}
        longest = max(map(len, continuations.values()))
        job = Job(indices[0], pairs[indices[0]].prompt, longest, greedy, no_keys)
        lanes[job] = list(_lanes(job, continuations))
    for jobs in buckets.by_length(engine.target, list(lanes)):
        for lane in _run(engine, [lane for job in jobs for lane in lanes[job]]):
            yield from lane.ratings()


def _lanes(job: Job, continuations: Mapping[int, np.ndarray]) -> Iterator[Lane]:
    alike = collections.defaultdict(list)
    for index, tokens in continuations.items():
        alike[len(tokens), tokens[:-1].tobytes()].append(index)
    for number, indices in enumerate(alike.values()):
        columns = [continuations[index] for index in indices]
        yield Lane(job, number, indices=indices, tokens=np.stack(columns, axis=1))


def _run(engine: Engine, lanes: Sequence[Lane]) -> Iterator[Lane]:
    yield from (lane for lane in lanes if not len(lane.unrated))
    if not (waiting := collections.deque(lane for lane in lanes if len(lane.unrated))):
        return
    jobs = [lane.job for lane in waiting]
    setup = Setup(engine, Work(jobs, 1, Coupled(), "raw", np.zeros(0, np.int32), scores=True))
    reader = Reader(setup, engine.prefixes(setup.model))
    usual = int(np.median([len(lane.unrated) for lane in waiting]))
    width = min(buckets.power_of_two(usual), reader.width(setup.rows))
    columns = buckets.power_of_two(max(len(lane.indices) for lane in waiting))

    cache, rows = reader.start(), dict[int, Lane]()
    while waiting or rows:
        free = [row for row in range(setup.rows) if row not in rows]
        new = {row: waiting.popleft() for row in free[: len(waiting)]}
        rows |= new
        seats = [rows.get(row) for row in range(setup.rows)]
        cache = reader.admit(cache, seats, new, charge=lambda *_: None, keeps=True)
        cache = _rate_chunk(setup, cache, rows, width, columns)
        yield from [rows.pop(row) for row, lane in list(rows.items()) if not len(lane.unrated)]


def _rate_chunk(setup: Setup, cache: Any, rows: dict[int, Lane], width: int, columns: int) -> Any:
    tokens = np.zeros((setup.rows, width), np.int32)
    following = np.zeros((setup.rows, width, columns), np.int32)
    start, ends = np.zeros((2, setup.rows), np.int32)
    for row, lane in rows.items():
        piece = lane.unrated[:width]
        tokens[row, : len(piece)] = np.append(lane.text[-1], piece[:-1, 0])
        following[row, : len(piece), : len(lane.indices)] = piece
        start[row], ends[row] = lane.length - 1, lane.length - 1 + len(piece)
    arguments = setup.target, cache, tokens, following, start, ends
    static = {"slots": setup.slots, "backend": setup.backend}
    cache, ratings = setup.kit.run(programs.score, following.shape, *arguments, **static)
    logprobs, are_greedy = jax.device_get(ratings)
    for row, lane in rows.items():
        lane.rate(logprobs[row], are_greedy[row])
    return cache
