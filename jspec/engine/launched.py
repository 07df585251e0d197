"""A step while the device works on it, and what it reports afterwards."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax import Array

from jspec.decode import Finish
from jspec.decode.logprobs import TopLogprobs
from jspec.decode.proposal import Proposal
from jspec.engine.drafts.tuner import StepSummary
from jspec.engine.passes.score_request import ScoredTokens, ScoreRequest
from jspec.engine.passes.segments import PassContents, RowBlock
from jspec.engine.passes.verify import Judged, PassReport
from jspec.engine.request import EngineRequest, ScoredDraft, StepOutput, StepRecord
from jspec.engine.scheduler import StepPlan
from jspec.tree import NO_TOKEN, ROOT

_FINISH_REASONS = {
    Finish.RUNNING: None,
    Finish.EOS: "eos",
    Finish.LENGTH: "length",
    Finish.CONTEXT: "context",
    Finish.BAD_LOGITS: "error",
}


@dataclasses.dataclass
class StepDrafts:
    """What a step's drafter did. In a plain step it has no requests."""

    together: Sequence[RowBlock] = ()  # the requests, in groups that must each share a pass
    work: float = 0.0  # as in `DraftRunner.work_for`
    nodes: dict[EngineRequest, int] = dataclasses.field(default_factory=dict)  # to be scored
    are_pooled: bool = False  # whether the device shares each pass's nodes out anew
    on_host: Proposal | None = None  # the trees, if a grammar needed them there
    seconds: float = 0.0  # if the host waited for it
    resume_seconds: float = 0.0


@dataclasses.dataclass
class LaunchedPass:
    """`fed` tells, for each block that drafted, how much of its rows a draft model has read."""

    contents: PassContents
    segments: np.ndarray | Array
    logits: Array | None
    report: PassReport | None = None
    judged: Judged | None = None
    scored: ScoredTokens | None = None
    fed: list[tuple[RowBlock, Any]] = dataclasses.field(default_factory=list)

    def start_fetching(self) -> None:
        """The logits are large, so they stay only if there is nothing else to wait for."""
        self.logits = None if self.report else self.logits
        jax.copy_to_host_async((self.report, self.scored, [fed for _, fed in self.fed]))

    def fetch(self) -> None:
        jax.block_until_ready(self.logits)
        self.report, self.scored = jax.tree.map(np.asarray, (self.report, self.scored))
        for block, fed in self.fed:
            lengths = None if fed is None else np.asarray(fed).tolist()
            for request in block:
                request.drafted = lengths[request.row % len(lengths)] if lengths else request.length

    def outputs(self, names: Sequence[str], version: int) -> Iterator[StepOutput]:
        """`names` are those of the sources of drafts, and `version` is that of the weights."""
        if self.report is not None:
            yield from self._decoded(self.report, names, version)
        first = sum(self.contents.nodes)
        for request, start, end in self.contents.chunks:
            places = slice(max(start - request.first_scored, 0), end - request.first_scored)
            if (count := places.stop - places.start) > 0:
                own = jax.tree.map(lambda leaf: leaf[first : first + count], self.scored)  # noqa: B023
                yield cast(ScoreRequest, request).record(places, own)
                first += count

    def _decoded(
        self, report: PassReport, names: Sequence[str], version: int
    ) -> Iterator[StepOutput]:
        requests = self.contents.decoding
        emitted, accepted, depths, finish = report.counts[:, : len(requests)].tolist()
        places = slice(len(requests)), slice(max(emitted))
        tokens, logprobs = report.tokens[places].tolist(), report.logprobs[places].tolist()
        paths, sources = report.path[: len(requests)], report.sources[: len(requests)]
        sizes = np.where(sources >= 0, np.arange(sources.shape[1])[None] + 1, 1).max(1).tolist()
        for index, request in enumerate(requests):
            count, guessers, offered = emitted[index], (), ()
            if sizes[index] > 1:
                own = sources[index, : sizes[index]].tolist()
                path = paths[index, 1 : accepted[index] + 1].tolist()
                guessers = tuple(names[own[node]] for node in path)
                offered = tuple(names[source] for source in own if source >= 0)
            top = request.top_logprobs and _likeliest(
                report.top, index, count, request.top_logprobs
            )
            own_tokens = tokens[index][:count], logprobs[index][:count], top or ()
            drafts = _scored_drafts(report, index, names) if request.keeps_drafts else ()
            own_version = request.adapter.version if request.adapter else version
            kept = (
                _kept_tokens(report, index, count, request.kept_tokens)
                if request.kept_tokens
                else ()
            )
            step = StepRecord(
                *own_tokens, guessers, offered, depths[index], own_version, drafts, kept
            )
            yield StepOutput(request, step if count else None, _FINISH_REASONS[finish[index]])


@dataclasses.dataclass
class LaunchedStep:
    """A plan whose passes are queued on the device.

    Attributes:
        began: by the compiler's clock.
        is_disturbed: by compiling or a program's first run, and so not worth timing.
        must_be_awaited: whether the next step will need its tokens on the host.
    """

    plan: StepPlan
    passes: list[LaunchedPass]
    drafts: StepDrafts
    sources: Sequence[str]
    began: float
    is_disturbed: bool
    must_be_awaited: bool

    def summary(self, seconds: float) -> StepSummary:
        """For the tuner, once it has been fetched."""
        own = [
            one.report.path_probs[: len(one.contents.nodes)] for one in self.passes if one.report
        ]
        return StepSummary(
            rows=len(self.plan.decoding),
            tokens=sum(sum(one.contents.nodes) for one in self.passes),
            path_probs=np.concatenate(own) if self.drafts.together else None,
            seconds=None if self.is_disturbed or self.plan.chunks else seconds,
            draft_seconds=self.drafts.seconds,
            draft_work=self.drafts.work,
        )


def _scored_drafts(report: PassReport, row: int, names: Sequence[str]) -> list[ScoredDraft]:
    """The other nodes may be left over from another request, and so must never be shown."""
    nodes = np.flatnonzero(report.sources[row] >= 0)
    places = {ROOT: -1} | {node: place for place, node in enumerate(nodes.tolist())}
    fields = report.drafts, report.parents, report.sources, report.path_probs
    columns, path = (field[row, nodes].tolist() for field in fields), report.path[row].tolist()
    return [
        ScoredDraft(token, places[parent], names[source], path_prob, node in path)
        for node, token, parent, source, path_prob in zip(nodes.tolist(), *columns, strict=True)
    ]


def _kept_tokens(report: PassReport, row: int, tokens: int, most: int) -> list[np.ndarray]:
    """A set of more than `most` is all -1, since a part of it would renormalise wrongly."""
    assert report.kept_tokens is not None
    ids = np.asarray(report.kept_tokens)[row, :tokens]
    ids = np.pad(ids, ((0, 0), (0, max(most - ids.shape[1], 0))), constant_values=NO_TOKEN)
    return list(np.where((ids[:, most:] >= 0).any(1, keepdims=True), NO_TOKEN, ids[:, :most]))


def _likeliest(
    top: TopLogprobs | None, row: int, tokens: int, count: int
) -> list[dict[int, float]]:
    assert top is not None
    ids, logprobs = (x[row, :tokens, :count].tolist() for x in (top.tokens, top.logprobs))
    places = (zip(*place, strict=True) for place in zip(ids, logprobs, strict=True))
    return [{token: p for token, p in place if p > -math.inf} for place in places]
