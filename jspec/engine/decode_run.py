"""A run of steps while the device works on it, and what it reports afterwards."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jspec.decode import Finish
from jspec.decode.logprobs import TopLogprobs
from jspec.engine.estimates import RunSummary, Shape
from jspec.engine.programs import Report
from jspec.engine.request import Rows, Step, occupied
from jspec.engine.runner import LaunchedRun, Output

_FINISH_REASONS = {
    Finish.RUNNING: None,
    Finish.EOS: "eos",
    Finish.LENGTH: "length",
    Finish.CONTEXT: "context",
    Finish.BAD_LOGITS: "error",
}


@dataclasses.dataclass
class DecodeRun(LaunchedRun):
    shape: Shape
    clock: Callable[[], float]
    record: Callable[["DecodeRun", float], Iterator[Output]]
    began: float
    resume_seconds: float
    is_disturbed: bool  # by compiling, a program's first run or the host, and so not worth timing
    reports: list[Report] = dataclasses.field(default_factory=list)
    path_probs: list[jax.Array] = dataclasses.field(default_factory=list)
    guess: np.ndarray | None = None  # of `path_probs`, until drafting is compiled
    draft_seconds: float = 0.0
    host_seconds: float = 0.0

    @contextlib.contextmanager
    def meanwhile(self) -> Iterator[None]:
        began = self.clock()
        yield
        self.host_seconds = self.clock() - began

    def outputs(self) -> Iterator[Output]:
        was_idle = self.reports[-1].finish.is_ready()  # type: ignore[attr-defined]
        self.reports = jax.device_get(self.reports)
        seconds = self.clock() - self.began
        if was_idle and self.host_seconds > seconds / 4:
            self.is_disturbed, seconds = True, seconds - self.host_seconds
        return self.record(self, seconds)

    def summary(self, seconds: float) -> RunSummary:
        steps, active = len(self.reports), np.stack([one.emitted > 0 for one in self.reports])
        paths, count = np.stack([one.path for one in self.reports])[active], max(active.sum(), 1)
        hits = np.bincount(paths[paths >= 0], minlength=self.shape.nodes) / count
        path_probs = (
            np.stack(self.path_probs)[active].sum(0) / count if self.path_probs else self.guess
        )
        step = None if self.is_disturbed else (seconds - self.draft_seconds) / steps
        times = step, self.draft_seconds, self.resume_seconds
        return RunSummary(self.shape, steps, hits, path_probs, *times)


def outputs_of(report: Report, rows: Rows, names: Sequence[str], version: int) -> Iterator[Output]:
    """`names` are those of the sources of drafts, and `version` is that of the weights."""
    by_row = list(zip(*(np.asarray(field).tolist() for field in report[:-1]), strict=True))
    for row, request in occupied(rows):
        tokens, logprobs, path, sources, emitted, accepted, depth, finish = by_row[row]
        step = Step(
            tokens[:emitted],
            logprobs[:emitted],
            _likeliest(report.top, row, emitted, request.top_logprobs),
            guessers=[names[sources[node]] for node in path[1 : accepted + 1]],
            offered=[names[source] for source in sources if source >= 0],
            depth=depth,
            weight_version=version,
        )
        yield Output(request, step, _FINISH_REASONS[finish])


def _likeliest(
    top: TopLogprobs | None, row: int, tokens: int, count: int
) -> list[dict[int, float]]:
    if top is None or not count:
        return []
    ids, logprobs = (x[row, :tokens, :count].tolist() for x in (top.tokens, top.logprobs))
    places = (zip(*place, strict=True) for place in zip(ids, logprobs, strict=True))
    return [{token: p for token, p in place if p > -math.inf} for place in places]
