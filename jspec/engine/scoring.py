"""Scoring is a request that generates nothing: its output is given, and prefilled in chunks."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jspec.decode.logprobs import TopLogprobs
from jspec.engine import programs
from jspec.engine.request import BatchKey, EngineRequest, Rows, Step, occupied, power_of_two
from jspec.engine.runner import LaunchedRun, Output, Runner


class Pair(NamedTuple):
    prompt: np.ndarray
    continuation: np.ndarray
    cache_salt: str | None = None


@dataclasses.dataclass(eq=False, kw_only=True)
class ScoreRequest(EngineRequest):
    """K continuations of one prompt that differ only in their last token, which is never read.

    Attributes:
        indices: of the K pairs.
        continuations: [T, K], a column for each.
        pass_shape: the tokens and columns that a pass of its call should have room for.
        scores: [T, K] the logprobs, filled in as they are computed.
        are_greedy: likewise.
        likeliest: likewise the `top_logprobs` likeliest tokens at each place.
    """

    indices: list[int]
    continuations: np.ndarray
    pass_shape: tuple[int, int] = (1, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.scores = np.zeros(self.continuations.shape, np.float32)
        self.are_greedy = np.zeros(self.continuations.shape, bool)
        self.likeliest: list[dict[int, float]] = []

    @property
    def reusable(self) -> np.ndarray:
        return self.prefix_key[: len(self.prompt) - 1]

    def preempt(self) -> None:
        """It starts again, so that one set of weights gives all of a score."""
        super().preempt()
        self.length = len(self.prompt)


def score_requests(pairs: Sequence[Pair], top_logprobs: int = 0) -> list[ScoreRequest]:
    """In an order that makes neighbours of prompts that begin alike, so their prefix is cached."""
    alike = collections.defaultdict(list)
    for index, (prompt, continuation, salt) in enumerate(pairs):
        alike[prompt.tobytes(), salt, len(continuation), continuation[:-1].tobytes()].append(index)
    key, call, requests = BatchKey(scores=True), object(), []
    prompts = {pair.prompt.tobytes(): pair.prompt for pair in pairs}  # one array, as samples have
    for (name, salt, *_), indices in sorted(alike.items(), key=lambda item: item[0][0]):
        columns = np.stack([pairs[index].continuation for index in indices], axis=1)
        shared: dict[str, Any] = {"key": key, "call": call, "prompt": prompts[name]}
        shared |= {"top_logprobs": top_logprobs, "cache_salt": salt}
        requests.append(
            ScoreRequest(**shared, budget=len(columns), indices=indices, continuations=columns)
        )
    if lengths := [request.budget for request in requests if request.budget]:
        most_columns = max(len(request.indices) for request in requests)
        shape = power_of_two(int(np.median(lengths))), power_of_two(most_columns)
        for request in requests:
            request.pass_shape = shape
    return requests


class ScoreRunner(Runner):
    @property
    def _tokens_a_step(self) -> int:
        return self._spec.pass_width(len(self._rows))

    def launch(self) -> LaunchedRun:
        spec, rows = self._spec, self._active
        width, columns = np.max([request.pass_shape for _, request in _scored(rows)], axis=0)
        width = min(width, spec.pass_width(len(rows)))
        tokens = np.zeros((len(rows), width), np.int32)
        following = np.zeros((len(rows), width, columns), np.int32)
        start, ends = np.zeros((2, len(rows)), np.int32)
        for row, request in _scored(rows):
            piece = request.continuations[request.emitted :][:width]
            tokens[row, : len(piece)] = np.append(request.text[-1], piece[:-1, 0])
            following[row, : len(piece), : piece.shape[1]] = piece
            start[row], ends[row] = request.length - 1, request.length - 1 + len(piece)
        arguments = (
            spec.target_argument,
            self._cache.arrays,
            self._cache.tables(rows),
            tokens,
            following,
            start,
            ends,
        )
        top = max(request.top_logprobs for _, request in _scored(rows))
        top = top and min(power_of_two(top), spec.model.vocab_size)
        static = {"slots": spec.slots, "backend": spec.backend, "top_logprobs": top}
        self._cache.arrays, results = spec.programs.run(
            programs.score, (following.shape, top), *arguments, **static
        )
        return _ScoreRun(rows, results)


@dataclasses.dataclass
class _ScoreRun(LaunchedRun):
    rows: Rows
    results: tuple[jax.Array, jax.Array, TopLogprobs | None]

    def outputs(self) -> Iterator[Output]:
        logprobs, are_greedy, top = jax.device_get(self.results)
        for row, request in _scored(self.rows):
            places = slice(request.emitted, request.emitted + logprobs.shape[1])
            count, columns = (piece := request.continuations[places]).shape
            request.scores[places] = logprobs[row, :count, :columns]
            request.are_greedy[places] = are_greedy[row, :count, :columns]
            if request.top_logprobs:
                own = row, slice(count), slice(request.top_logprobs)
                each = zip(top.tokens[own].tolist(), top.logprobs[own].tolist(), strict=True)
                request.likeliest[request.emitted :] = [
                    dict(zip(*place, strict=True)) for place in each
                ]
            is_last = request.emitted + count == request.budget
            yield Output(request, Step(piece[:, 0].tolist()), "length" if is_last else None)


def _scored(rows: Rows) -> Iterator[tuple[int, ScoreRequest]]:
    return ((row, request) for row, request in occupied(rows) if isinstance(request, ScoreRequest))
