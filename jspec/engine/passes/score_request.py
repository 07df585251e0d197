"""Scoring is a request that generates nothing: its output is given, and prefilled in chunks."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal import _control, _mesh
from jspec.decode.logprobs import TopLogprobs
from jspec.drafters.ranking import top_tokens
from jspec.engine.adapters import HeldAdapter
from jspec.engine.passes.segments import PassContents
from jspec.engine.request import BatchKey, EngineRequest, StepOutput, power_of_two
from jspec.logits import Logits
from jspec.sampling import Sampling, per_row

_USUAL_COLUMNS = 8  # of a `ScoreRequest`


class Pair(NamedTuple):
    prompt: np.ndarray
    continuation: np.ndarray
    cache_salt: str | None = None
    adapter: HeldAdapter | None = None


@dataclasses.dataclass(eq=False, kw_only=True)
class ScoreRequest(EngineRequest):
    """K continuations of one prompt that differ only in their last token, which is never read.

    Attributes:
        indices: of the K pairs.
        continuations: [T, K], a column for each.
        scores: [T, K] the logprobs, filled in as they are computed.
        are_greedy: likewise.
        top_ids: [T, top_logprobs] likewise, the likeliest tokens at each place.
        top_scores: their logprobs.
        ranks: [T, K] with those, each given token's place among all, from 1.
    """

    is_scored = True

    indices: list[int]
    continuations: np.ndarray
    temperature: float = 1.0

    def __post_init__(self) -> None:
        self._tokens = np.append(self.prompt, self.continuations[:, 0]).astype(np.int32)
        self.length = len(self._tokens)
        self.scores = np.zeros(self.continuations.shape, np.float32)
        self.are_greedy = np.zeros(self.continuations.shape, bool)
        self.top_ids = np.zeros((len(self.continuations), self.top_logprobs), np.int32)
        self.top_scores = np.zeros(self.top_ids.shape, np.float32)
        self.ranks = np.zeros(self.continuations.shape, np.int32)

    @property
    def first_scored(self) -> int:
        """It starts again when it is preempted, so that one set of weights gives all of a score."""
        return len(self.prompt) - 1

    def record(self, places: slice, scored: "ScoredTokens") -> StepOutput:
        """`places` are in its continuations."""
        columns = self.continuations.shape[1]
        self.scores[places] = scored.logprobs[:, :columns]
        self.are_greedy[places] = scored.are_greedy[:, :columns]
        if scored.top is not None and scored.ranks is not None and self.top_logprobs:
            self.ranks[places] = scored.ranks[:, :columns]
            self.top_ids[places] = scored.top.tokens[:, : self.top_logprobs]
            self.top_scores[places] = scored.top.logprobs[:, : self.top_logprobs]
        return StepOutput(self, None, "length" if places.stop == self.budget else None)


def score_requests(
    pairs: Sequence[Pair], top_logprobs: int = 0, temperature: float = 1.0
) -> list[ScoreRequest]:
    """In an order that makes neighbours of prompts that begin alike, so their prefix is cached."""
    alike = collections.defaultdict(list)
    for index, (prompt, continuation, salt, adapter) in enumerate(pairs):
        read = len(continuation), continuation[:-1].tobytes()
        alike[prompt.tobytes(), salt, adapter, read].append(index)
    key, call, requests = BatchKey(), object(), []
    prompts = {pair.prompt.tobytes(): pair.prompt for pair in pairs}  # one array, as samples have
    for (name, salt, adapter, _), indices in sorted(alike.items(), key=lambda item: item[0][0]):
        columns = np.stack([pairs[index].continuation for index in indices], axis=1)
        shared: dict[str, Any] = {"key": key, "call": call, "prompt": prompts[name]}
        shared |= {"top_logprobs": top_logprobs, "cache_salt": salt, "adapter": adapter}
        shared["temperature"] = temperature
        requests.append(
            ScoreRequest(**shared, budget=len(columns), indices=indices, continuations=columns)
        )
    return requests


class ScoredTokens(NamedTuple):
    """For each of a pass's rows of logits, K given tokens."""

    logprobs: Array  # [T, K]; NaN if the logits aren't finite, which fails the pair
    are_greedy: Array  # [T, K]
    top: TopLogprobs | None
    ranks: Array | None  # [T, K], along with `top`


def launch_scoring(
    contents: PassContents, logits: Array, run: Callable[..., ScoredTokens], backend: str
) -> ScoredTokens | None:
    """Runs `score` for the chunks of a pass that have given tokens, if any has."""
    if not (chunks := [one for one in contents.chunks if one.end > one.request.first_scored]):
        return None
    requests = [cast(ScoreRequest, chunk.request) for chunk in chunks]
    columns = power_of_two(max(_USUAL_COLUMNS, *(len(one.indices) for one in requests)))
    top = max(request.top_logprobs for request in requests)
    top = top and min(power_of_two(top), logits.shape[1])
    following, count = np.zeros((logits.shape[0], columns), np.int32), sum(contents.nodes)
    temperatures = np.ones(len(following), np.float32)
    for request, (_, start, end) in zip(requests, chunks, strict=True):
        first = request.first_scored
        piece = request.continuations[max(start - first, 0) : end - first]
        following[count : count + len(piece), : piece.shape[1]] = piece
        temperatures[count : count + len(piece)] = request.temperature
        count += len(piece)
    is_tempered = bool((temperatures != 1).any())
    given = logits, np.int32(count), following, temperatures if is_tempered else None
    return run(score, (columns, top, is_tempered), *given, top_logprobs=top, backend=backend)


def score(
    logits: Array,
    count: Array,
    following: Array,
    temperatures: Array | None,
    *,
    top_logprobs: int,
    backend: str,
) -> ScoredTokens:
    """Of the first `count` rows of `logits` ([T, V]), by the very sums that sampling uses."""

    def scored(values: Array, following: Array, temperatures: Array | None) -> ScoredTokens:
        raw = Logits(values[:, None], per_row(Sampling(), len(values)), backend)
        nodes = jnp.zeros(len(values), jnp.int32)
        best, normalizer = raw.pick(nodes, jax.random.split(jax.random.key(0), len(values)), nodes)
        log_total = jnp.where(normalizer.ok, normalizer.log_total, jnp.nan)
        if temperatures is not None:
            heated = raw.replace(sampling=raw.sampling.replace(temperature=temperatures))
            tempered, is_raw = heated.tempered(nodes), (temperatures == 1) | ~normalizer.ok

        def log_prob(tokens: Array) -> Array:
            plain = raw.at(nodes, tokens) - normalizer.peak[:, None] - log_total[:, None]
            if temperatures is None:
                return plain
            return jnp.where(is_raw[:, None], plain, raw.log_prob(tempered, nodes, tokens))

        logprobs, top, ranks = log_prob(following), None, None
        if top_logprobs:
            _, likeliest = top_tokens(values, top_logprobs, backend)
            top = TopLogprobs(likeliest, log_prob(likeliest))
            ranks = 1 + (values[:, None] > raw.at(nodes, following)[..., None]).sum(-1)
        are_greedy = (best[:, None] == following) & jnp.isfinite(logprobs)
        return ScoredTokens(logprobs, are_greedy, top, ranks)

    return _mesh.replicate(
        _control.map_live(scored, count, logits, following, temperatures), _mesh.mesh_of(logits)
    )
